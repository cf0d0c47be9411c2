"""Exponential averages. Each is a recurrence that depends on its window, so a sweep stores one per set."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from backtest.indicators.marking import mark_indicator, mask_unlisted
from backtest.indicators.rolling import lag
from backtest.loops import scan_recurrence, select_tree

Update = Callable[[Array, Array, Array], Array]
"""A function from an average, a new value and the count of values before it, to the next average."""


@mark_indicator
def ema(series: Array, window: Array) -> Array:
    """Return the exponential average with weight 2 / (window + 1); NaN until it has `window` values.

    It starts at the first value and skips missing ones, as pandas' `ewm(span=window, adjust=False,
    ignore_na=True, min_periods=window)` does.
    """
    weight = 2.0 / (window + 1)
    return smooth_series(
        series, window, lambda old, new, count: jnp.where(count == 0, new, old + weight * (new - old))
    )


@mark_indicator
def wilder(series: Array, window: Array) -> Array:
    """Return the exponential average with weight 1 / window, started at the mean of the first window."""
    return smooth_series(series, window, make_wilder_update(window))


def atr(high: ArrayLike, low: ArrayLike, close: ArrayLike, window: ArrayLike) -> Array:
    """Return Wilder's average true range, in units of price. Divide it by the close to use it as a stop."""
    previous_close = lag(close)
    return wilder(jnp.maximum(high, previous_close) - jnp.minimum(low, previous_close), window)


def make_wilder_update(window: Array) -> Update:
    """Return the `Update` of `wilder`."""
    weight = 1.0 / window
    return lambda old, new, count: old + jnp.maximum(weight, 1 / (count + 1)) * (new - old)


def smooth_series(
    series: Array,
    window: Array,
    update: Update,
    split_value: Callable[[Array], list[Array]] = lambda value: [value],
    combine_averages: Callable[..., Array] = lambda average: average,
) -> Array:
    """Fold `update`, from zero, over the finite values of `series`; NaN until there have been `window`.

    Each component that `split_value` returns has its own average. Only the result of `combine_averages` is
    stored, since storing takes most of a sweep's time here.
    """

    def add_value(state: tuple[list[Array], Array, Array], value: Array) -> tuple[list[Array], Array, Array]:
        (averages, count, _), is_valid = state, jnp.isfinite(value)
        updated = [update(old, new, count) for old, new in zip(averages, split_value(value), strict=True)]
        averages, count = select_tree(is_valid, updated, averages), count + is_valid
        return averages, count, jnp.where(count >= window, combine_averages(*averages), jnp.nan)

    zero = jnp.zeros_like(series[0])
    initial_state = [zero for _ in split_value(zero)], zero, zero
    # Missing values are skipped, so a delisted asset would otherwise keep its last average.
    return mask_unlisted(scan_recurrence(add_value, initial_state, series)[2])
