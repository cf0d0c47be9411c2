"""Strategies and synthetic markets whose truth is known, for the `verdict` benchmark.

They use only names that the first release has, so that it can be measured on the same markets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import backtest
from backtest import strategies
from backtest.indicators import rank, returns, sma, volatility
from jaxbo import Float, Int

BAR_COUNT, VOLATILITY = 1500, 0.03
RISING = {"drift": VOLATILITY / 365.25**0.5, "clustering": True}  # Each asset has a Sharpe ratio of 1.


class Family(NamedTuple):
    """A strategy with its search space."""

    strategy: Callable
    space: dict[str, Any]
    where: Callable | None = None


def is_fast_below_slow(p):
    return p["fast"] < p["slow"]


def trade_long_cross(bars, p):
    return jnp.maximum(strategies.sma_cross(bars, p).position, 0.0)


def trade_guarded_cross(bars, p):
    gap = sma(bars.close, p["fast"]) / sma(bars.close, p["slow"]) - 1
    side = jnp.where(jnp.abs(gap) > p["band"] * volatility(bars.close, p["window"]), jnp.sign(gap), 0.0)
    return backtest.Orders(side, p["stop"], p["target"])


def trade_below_level(bars, p):
    return (sma(bars.close, p["window"]) < p["level"]) / bars.close[0].size


def trade_above_level(bars, p):
    return (sma(bars.close, p["window"]) > p["level"]) / bars.close[0].size


def trade_cheapest(bars, p):
    return jnp.where(rank(sma(bars.close, p["window"])) < p["cut"], 0.5, -0.5) / bars.close.shape[1]


def trade_strongest(bars, p):
    return (rank(returns(bars.close, p["window"])) > p["cut"]) / bars.close.shape[1]


CROSS_SPACE = {"fast": Int(2, 50, log=True), "slow": Int(10, 200, log=True)}
GUARDS = {"band": Float(0, 2), "window": Int(10, 100), "stop": Float(0.03, 0.4), "target": Float(0.1, 0.9)}
LEVEL_SPACE = {"window": Int(1, 50, log=True), "level": Float(30, 300, log=True)}
RANK_SPACE = {"window": Int(2, 200, log=True), "cut": Float(0.2, 0.8)}
FAMILIES = {
    "cross": Family(strategies.sma_cross, CROSS_SPACE, is_fast_below_slow),
    "long cross": Family(trade_long_cross, CROSS_SPACE, is_fast_below_slow),
    "slow long cross": Family(trade_long_cross, {"fast": Int(20, 100), "slow": Int(150, 500)}),
    "guarded cross": Family(trade_guarded_cross, CROSS_SPACE | GUARDS, is_fast_below_slow),
    "ensemble": Family(strategies.ensemble, strategies.ensemble.space),
    "reversion": Family(strategies.mean_reversion, strategies.mean_reversion.space),
    "below level": Family(trade_below_level, LEVEL_SPACE),
    "above level": Family(trade_above_level, LEVEL_SPACE),
    "cheapest": Family(trade_cheapest, RANK_SPACE),
    "strongest": Family(trade_strongest, RANK_SPACE),
}


def make_bars(seed: int, asset_count: int = 1, dies_halfway: bool = False, **settings):
    """Return one market or a portfolio. With `dies_halfway`, the second half has no planted edge."""
    if asset_count > 1:
        return backtest.Portfolio({str(n): make_bars(100 * seed + n, **settings) for n in range(asset_count)})
    bars = backtest.synthetic_bars(BAR_COUNT, seed=seed, volatility=VOLATILITY, **settings)
    if dies_halfway:
        noise = backtest.synthetic_bars(BAR_COUNT, seed=seed, volatility=VOLATILITY)
        half, prices = BAR_COUNT // 2, ["open", "high", "low", "close"]
        scaled = noise[prices] * (bars.close.iloc[half - 1] / noise.close.iloc[half - 1])
        bars[prices] = np.concatenate([bars[prices][:half], scaled[half:]])
    return bars.assign(declared_split=1.0)  # It turns off split detection, which a planted trend can trigger.
