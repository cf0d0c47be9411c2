"""Oscillators: the strength and direction of recent price changes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from backtest.indicators.exponential import Update, ema, make_wilder_update, smooth_series, wilder
from backtest.indicators.marking import convert_to_column, mark_indicator
from backtest.indicators.rolling import donchian, lag, sma


class Macd(NamedTuple):
    """The fast average less the slow one, the `signal` average of that `line`, and their difference."""

    line: Array
    signal: Array
    histogram: Array


class Stochastic(NamedTuple):
    """The slow %K line and its average, %D, both from 0 to 100."""

    k: Array
    d: Array


def macd(series: ArrayLike, fast: ArrayLike = 12, slow: ArrayLike = 26, signal: ArrayLike = 9) -> Macd:
    """Return the moving average convergence divergence. `fast`, `slow` and `signal` are windows of `ema`."""
    line = ema(series, fast) - ema(series, slow)
    average = ema(line, signal)
    return Macd(line, average, line - average)


def rsi(series: ArrayLike, window: ArrayLike) -> Array:
    """Return Wilder's relative strength index, from 0 to 100; 50 while the series has not changed."""
    return _compute_rsi(convert_to_column(series) - lag(series), window)


def stochastic(
    high: ArrayLike, low: ArrayLike, close: ArrayLike, window: ArrayLike, k: ArrayLike = 3, d: ArrayLike = 3
) -> Stochastic:
    """Return the close as a percentage of the window's range, averaged over `k` bars and again over `d`."""
    lower, _, upper = donchian(high, low, window)
    slow = sma(_convert_to_percentage(jnp.asarray(close) - lower, upper - lower), k)
    return Stochastic(slow, sma(slow, d))


def adx(high: ArrayLike, low: ArrayLike, window: ArrayLike) -> Array:
    """Return Wilder's average directional index, from 0 to 100.

    The true range cancels out of the formula, so it needs no close.
    """
    up, down = high - lag(high), lag(low) - low
    plus, minus = (jnp.where(a <= b, 0.0, jnp.maximum(a, 0.0)) for a, b in ((up, down), (down, up)))
    return wilder(jnp.abs(2.0 * _compute_direction(plus - minus, window) - 100.0), window)


@mark_indicator
def _compute_rsi(changes: Array, window: Array) -> Array:
    return _smooth_gain_percentage(changes, window, make_wilder_update(window))


@mark_indicator
def _compute_direction(changes: Array, window: Array) -> Array:
    """Return `_compute_rsi` by Wilder's smoothed sum instead, which TA-Lib starts from one value fewer."""
    decay = 1.0 - 1.0 / window
    return _smooth_gain_percentage(
        changes, window, lambda old, new, count: jnp.where(count < window - 1, old, decay * old) + new
    )


def _smooth_gain_percentage(changes: Array, window: Array, update: Update) -> Array:
    """Return the smoothed gains as a percentage of the smoothed absolute changes."""
    return smooth_series(
        changes, window, update, lambda x: [jnp.maximum(x, 0.0), jnp.abs(x)], _convert_to_percentage
    )


def _convert_to_percentage(part: Array, total: Array) -> Array:
    return jnp.where(total == 0, 50.0, 100.0 * part / total)
