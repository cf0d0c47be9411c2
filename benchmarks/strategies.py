"""Each built-in strategy and each kind of order beside vectorbt, in million bars (of each asset) a second."""

import sys
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd

import backtest
import jaxbo
from backtest import strategies
from backtest.indicators import rank, returns, sma, volatility
from benchmarks.backtesters import FEE, METRICS, make_minute_bars
from benchmarks.table import print_table
from benchmarks.timing import measure_best_time, time_once
from benchmarks.vectorbt_strategies import VectorbtSweep
from jaxbo import Float, Int

BARS, SETS, ASSETS = 40_000, 1024, 20
CROSS = {"fast": Int(10, 70), "slow": Int(80, 400)}


def trade_volatility_sized_cross(bars, p):
    """A cross sized by volatility, so that every bar of every set trades."""
    side = jnp.sign(sma(bars.close, p["fast"]) - sma(bars.close, p["slow"]))
    return side * (p["risk"] / volatility(bars.close, p["slow"]))


def trade_rotation(bars, p):
    """Equal weights in the assets that have risen most."""
    return (rank(returns(bars.close, p["lookback"])) > p["cut"]) / ASSETS


CASES = {
    **{name: (strategy := getattr(strategies, name), strategy.space) for name in strategies.__all__},
    "trailing": (strategies.sma_cross, CROSS | {"trailing_stop": Float(0.005, 0.03)}),
    "fractional": (trade_volatility_sized_cross, CROSS | {"risk": Float(1e-4, 5e-4)}),
    "rotation": (trade_rotation, {"lookback": Int(20, 400), "cut": Float(0.5, 0.9)}),
}


def sample_parameter_sets(space, where, count: int) -> pd.DataFrame:
    problem = jaxbo.Problem(space, maximize="sharpe", where=where)
    study = jaxbo.Study(problem, sampler=jaxbo.Random(), trials=count)
    return pd.DataFrame([problem.space.completed(study.ask().params) for _ in range(count)])


def check_peer_agreement(name: str, run_sweep, bars, sets: pd.DataFrame) -> None:
    """With no fee and unreachable stops, since vectorbt sizes before fees and lets a stop drop a signal."""
    sets = sets[sets.entry > 14] if name == "breakout" else sets  # We wait for the stop's warm-up too.
    sets = sets[:8].assign(
        **{stop: distance for stop, distance in {"atrs": 500.0, "trailing_stop": 0.9}.items() if stop in sets}
    )
    our_result = run_sweep(sets, costs=backtest.Costs(0.0))
    assert (our_result.max_drawdown > 0).any()
    np.testing.assert_allclose(
        VectorbtSweep(bars, 0.0).sweep(name, sets)[METRICS[1:]], our_result[METRICS[1:]], atol=1e-6
    )


def measure_row(name: str) -> list[str]:
    strategy, space = CASES[name]
    bars, market, length, count, assets = *[make_minute_bars(BARS)] * 2, BARS, SETS, 1
    if name == "rotation":
        length, count, assets = BARS // 8, SETS // 2, ASSETS
        bars = {f"asset {seed}": make_minute_bars(length, seed) for seed in range(assets)}
        market = backtest.Portfolio(bars)
    sets = sample_parameter_sets(space, getattr(strategy, "where", None), count)
    run_sweep = partial(backtest.sweep, strategy, market, costs=backtest.Costs(FEE), metrics=METRICS)
    our_result = measure_best_time(partial(run_sweep, sets))
    check_peer_agreement(name, run_sweep, bars, sets)  # It also warms the peer up.
    peer, _ = time_once(lambda: VectorbtSweep(bars, FEE).sweep(name, sets))
    work = length * count * assets / 1e6
    speeds = [
        f"{work / our_result.warm:.0f}",
        f"{work / peer:.1f}",
        f"{peer / our_result.warm:.0f}x",
        f"{our_result.first:.1f}",
    ]
    return [name, " x ".join(f"{n:,}" for n in (length, count, assets) if n > 1), *speeds]


if __name__ == "__main__":
    header = ["Strategy", "Bars x sets", "Ours", "vectorbt", "Ratio", "Our first call, s"]
    print_table(header, map(measure_row, sys.argv[1:] or CASES))
