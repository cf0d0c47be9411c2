"""Workloads for `backtest`. Each prepares its inputs, untimed, and returns the call to time."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd

from backtest import Costs, Orders, Portfolio, indicators, run, sweep, synthetic_bars, tune
from benchmarks import backtesters
from benchmarks.dip_strategy import buy_dips, space

COSTS = Costs(fee=0.0002, slippage=0.0001)
PARAMS = {"trend": 120, "window": 14, "level": 30.0, "trail": 0.03}


def make_market(bars: int, seed: int = 0) -> pd.DataFrame:
    return synthetic_bars(bars, seed=seed, volatility=0.002, clustering=True, interval="15min")


def sample_parameter_sets(count: int) -> pd.DataFrame:
    draw = np.random.default_rng(2).uniform
    columns = {name: draw(parameter.low, parameter.high, count) for name, parameter in space.items()}
    return pd.DataFrame(columns).astype({"trend": int, "window": int})


def prepare_run(bars: int) -> Callable:
    prices = make_market(bars)

    def run_backtest() -> np.ndarray:
        result = run(buy_dips, prices, PARAMS, costs=COSTS)
        return np.hstack([result.equity, result.trades.exit_price, *result.metrics.values()])

    return run_backtest


def prepare_sweep(bars: int, sets: int, assets: int = 1) -> Callable:
    frames = {f"asset {seed}": make_market(bars, seed) for seed in range(assets)}
    prices = Portfolio(frames) if assets > 1 else frames["asset 0"]
    return partial(sweep, buy_dips, prices, sample_parameter_sets(sets), costs=COSTS)


def prepare_cross_sweep(bars: int, sets: int, average: str = "sma") -> Callable:
    """A cross of two of the indicator `average`, with a stop and a target, for four metrics."""
    compute_average = getattr(indicators, average)

    def trade_cross(bars, p):
        position = jnp.sign(compute_average(bars.close, p["fast"]) - compute_average(bars.close, p["slow"]))
        return Orders(position, stop_loss=p["stop"], take_profit=p["target"])

    prices, table = backtesters.make_minute_bars(bars), backtesters.sample_parameter_sets(sets)
    return partial(
        backtesters.sweep_with_backtest, prices, table, [*backtesters.METRICS, "trades"], trade_cross
    )


def prepare_tune(bars: int, trials: int, folds: int, **options) -> Callable:
    prices = make_market(bars)
    return lambda: tune(buy_dips, prices, space, costs=COSTS, trials=trials, folds=folds, **options).returns
