"""Built-in strategies, each short enough to copy, with a default search space in `strategy.space`.

Each takes `(bars, p)`, where `p` maps parameter names to values. In a portfolio, each divides the account
equally among the listed assets.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from backtest.bars import Bars
from backtest.indicators import atr, donchian, hold, lag, returns, sma, volatility, zscore
from backtest.orders import Orders
from jaxbo import Choice, Float, Int

__all__ = ["breakout", "ensemble", "mean_reversion", "momentum", "sma_cross", "switch"]
Function = TypeVar("Function")


def _attach_space(space: Mapping[str, Any], where: Callable | None = None) -> Callable[[Function], Function]:
    """Return a decorator that sets `strategy.space` and `strategy.where`, the defaults of `tune`."""

    def set_attributes(strategy: Function) -> Function:
        vars(strategy).update(space=space, where=where)
        return strategy

    return set_attributes


def _split_equally(side: Array, bars: Bars) -> Array:
    """Return `side` for one market. In a portfolio, divide it among the listed assets to stay unlevered."""
    return side if side.ndim == 1 else side / (bars.close > 0).sum(axis=1, keepdims=True)


@_attach_space(
    {"fast": Int(2, 100, log=True), "slow": Int(10, 400, log=True)}, where=lambda p: p["fast"] < p["slow"]
)
def sma_cross(bars: Bars, p: dict[str, Any]) -> Orders:
    """Long while the fast average is above the slow one, short while below. The stops are optional."""
    position = _split_equally(jnp.sign(sma(bars.close, p["fast"]) - sma(bars.close, p["slow"])), bars)
    return Orders(position, p.get("stop_loss"), p.get("take_profit"), p.get("trailing_stop"))


@_attach_space({"lookback": Int(2, 400, log=True), "threshold": Float(0.0, 1.5)})
def momentum(bars: Bars, p: dict[str, Any]) -> Array:
    """Follow the move over `lookback` bars when it exceeds `threshold` deviations of a random walk."""
    move = returns(bars.close, p["lookback"])
    noise = volatility(bars.close, jnp.maximum(p["lookback"], 2)) * jnp.sqrt(p["lookback"])
    side = jnp.where(jnp.abs(move) > p.get("threshold", 0.0) * noise, jnp.sign(move), 0.0)
    return _split_equally(side, bars)


@_attach_space(
    {"entry": Int(5, 400, log=True), "exit": Int(2, 200, log=True), "atrs": Float(1.0, 10.0, log=True)},
    where=lambda p: p["exit"] <= p["entry"],
)
def breakout(bars: Bars, p: dict[str, Any]) -> Orders:
    """Follow a close beyond the last `entry` bars, until one beyond the last `exit` bars or a stop."""
    high, low, close = lag(bars.high), lag(bars.low), bars.close
    outer, inner = donchian(high, low, p["entry"]), donchian(high, low, p["exit"])
    side = hold(close > outer.upper, close < inner.lower, close < outer.lower, close > inner.upper)
    stop_loss = p["atrs"] * (atr(bars.high, bars.low, close, 14) / close)
    return Orders(_split_equally(side, bars), stop_loss)


@_attach_space({"window": Int(5, 400, log=True), "stretch": Float(0.5, 3.0)})
def mean_reversion(bars: Bars, p: dict[str, Any]) -> Array:
    """Trade against a close `stretch` deviations from its mean, until it is back at the mean."""
    z = zscore(bars.close, p["window"])
    return _split_equally(hold(z < -p["stretch"], z >= 0, z > p["stretch"], z <= 0), bars)


@_attach_space(
    {
        "style": Choice(["momentum", "mean_reversion"]),
        "lookback": Int(2, 400, log=True, when={"style": "momentum"}),
        "threshold": Float(0.0, 1.5, when={"style": "momentum"}),
        "window": Int(5, 400, log=True, when={"style": "mean_reversion"}),
        "stretch": Float(0.5, 3.0, when={"style": "mean_reversion"}),
    }
)
def switch(bars: Bars, p: dict[str, Any]) -> Array:
    """Momentum or mean reversion, as `style` says."""
    styles = {"momentum": momentum, "mean_reversion": mean_reversion}
    if p["style"] not in styles:
        raise ValueError(f"style must be {' or '.join(map(repr, styles))}, got {p['style']!r}")
    return styles[p["style"]](bars, p)


_HORIZONS = {"short": (4, 16), "medium": (16, 64), "long": (64, 200), "longest": (200, 400)}
_ENSEMBLE_SPACE = {
    f"{horizon}_{name}": parameter
    for horizon, (low, high) in _HORIZONS.items()
    for name, parameter in {
        "fast": Int(low // 4, low - 1),
        "slow": Int(low, high),
        "cross_weight": Float(-1.0, 1.0),
        "lookback": Int(low, high),
        "move_weight": Float(-1.0, 1.0),
    }.items()
}


@_attach_space(_ENSEMBLE_SPACE | {"quorum": Float(0.0, 1.0)})
def ensemble(bars: Bars, p: dict[str, Any]) -> Array:
    """A weighted vote of a cross and a move at each of four horizons. A negative weight fades its signal."""
    vote = jnp.zeros(())
    for horizon in _HORIZONS:
        cross = sma(bars.close, p[f"{horizon}_fast"]) - sma(bars.close, p[f"{horizon}_slow"])
        move = returns(bars.close, p[f"{horizon}_lookback"])
        vote += p[f"{horizon}_cross_weight"] * jnp.sign(cross) + p[f"{horizon}_move_weight"] * jnp.sign(move)
    return _split_equally(jnp.where(jnp.abs(vote) > p["quorum"], jnp.sign(vote), 0.0), bars)
