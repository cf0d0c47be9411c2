"""Bayes, at each batch size, against brute force through `sweep` in the same time. Warm, on one core.

One core is the share of one of `tune`'s searches. Each seed has its own hourly market, and trains on the
first two thirds of it. Bayes stops at the default 100 trials, so the last rows give Sobol just the time that
those took. Give numbers of parameters, such as `2 6`, to run only those.
"""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.stats import qmc

import backtest
import jaxbo
from backtest.compute.batching import ParameterSets
from backtest.indicators import sma
from backtest.runs.backtester import DEFAULT_CASH, build_backtesters, build_markets
from backtest.strategies import ensemble, sma_cross
from backtest.tuning.objective import SCORE, Objective
from backtest.tuning.scoring import SearchProcedure
from backtest.tuning.search import WindowSearch
from backtest.tuning.windows import MarketHistory
from benchmarks.suite.real import PRICES
from benchmarks.table import print_table
from jaxbo import Float

FILES = ("binance_BTCUSDT_perp_1h.csv.gz", "binance_BTCUSDT_spot_1h.json.gz", "EURUSD_1h.csv.gz")
BARS, TRAIN, COSTS = 36_000, 24_000, backtest.Costs(fee=0.0002)
BATCHES, SECONDS = (1, 4, 8, 16, 64), (0.2, 0.6)
TRIALS, SWEEP = 100, 128


def trade_banded_cross(bars, p):
    gap = sma(bars.close, p["fast"]) / sma(bars.close, p["slow"]) - 1
    position = jnp.sign(gap) * (jnp.abs(gap) > p["band"])
    return backtest.Orders(position, p["stop"], p["target"], p["trail"])


EXITS = {name: Float(0.002, 0.5, log=True) for name in ("stop", "target", "trail")}
CASES = {
    2: (sma_cross, sma_cross.space, sma_cross.where),
    6: (trade_banded_cross, sma_cross.space | EXITS | {"band": Float(1e-4, 0.05, log=True)}, sma_cross.where),
    21: (ensemble, ensemble.space, None),
}


def search_with_bayes(procedure: SearchProcedure, seed: int) -> Iterator[tuple[int, float, dict]]:
    """Yield each batch's size, and its best score and parameters."""
    search = WindowSearch(procedure, [range(TRAIN)], seed)
    while search.remaining_trials:
        for group in search.ask_batch():
            outcomes = procedure.score_sets(group.sets, group.train)
            search.tell_group(group, outcomes)
            yield summarize_batch(outcomes[SCORE], group.sets)


def search_with_sobol(procedure: SearchProcedure, seed: int) -> Iterator[tuple[int, float, dict]]:
    backtester, space, constraint = (
        procedure.history.backtesters[0],
        procedure.problem.space,
        procedure.problem.constraint,
    )
    bars, design = backtester.market.frames[None][:TRAIN], qmc.Sobol(space.dimensions, seed=seed)
    while True:
        sets = pd.DataFrame(space.decode_arrays(design.random(SWEEP)))
        sets = sets[constraint.function(sets)] if constraint else sets
        table = backtest.sweep(
            backtester.strategy, bars, sets, costs=COSTS, metrics=["sharpe", "trades", "ruined"]
        )
        scores = table.sharpe.where((table.trades > 0) & (table.ruined == 0)).to_numpy()
        yield summarize_batch(
            scores, ParameterSets(len(sets), {name: x.to_numpy() for name, x in sets.items()}, {})
        )


def summarize_batch(scores: np.ndarray, sets: ParameterSets) -> tuple[int, float, dict]:
    scores = np.nan_to_num(scores, nan=-np.inf)
    return len(scores), scores.max(), sets.get_params(scores.argmax())


def record_timeline(steps: Iterator[tuple[int, float, dict]], seconds: float) -> pd.DataFrame:
    rows, start = [], time.perf_counter()
    for step in steps:
        rows.append((time.perf_counter() - start, *step))
        if rows[-1][0] > seconds:
            break
    return pd.DataFrame(rows, columns=["seconds", "trials", "score", "params"])


def evaluate_timeline(procedure: SearchProcedure, steps: pd.DataFrame, seconds: float) -> list[float]:
    """Return the trials, seconds and both Sharpe ratios of the steps within `seconds`, or of the first."""
    steps = steps[steps.seconds <= max(seconds, steps.seconds[0])]
    best = steps.loc[steps.score.idxmax()]
    test_sharpe = procedure.score_sets(ParameterSets.create_from_params(best.params), [range(TRAIN, BARS)])[
        "sharpe"
    ].item()
    return [steps.trials.sum(), steps.seconds.max(), best.score, test_sharpe]


def record_timelines(method, procedures: list[SearchProcedure], seconds: float) -> list[pd.DataFrame]:
    for procedure in procedures:  # Compile, and prepare each market.
        next(method(procedure, 0))
    return [record_timeline(method(procedure, seed), seconds) for seed, procedure in enumerate(procedures)]


def summarize_runs(procedures: list[SearchProcedure], runs: list[pd.DataFrame], seconds: float) -> list[str]:
    outcomes = pd.DataFrame(
        [evaluate_timeline(*pair, seconds) for pair in zip(procedures, runs, strict=True)]
    )
    trials, used, in_sample, out_of_sample = outcomes.mean()
    return [
        f"{trials:.0f}",
        f"{used:.2f}",
        f"{in_sample:.2f}",
        f"{out_of_sample:.2f} ± {outcomes[3].sem():.2f}",
    ]


def compare_methods(parameters: int, frames: list[pd.DataFrame]) -> Iterator[list[object]]:
    (strategy, space, where), objective = CASES[parameters], Objective.parse("sharpe", None, None)
    histories = [
        MarketHistory(build_backtesters(strategy, build_markets(bars), COSTS, DEFAULT_CASH, 0))
        for bars in frames
    ]
    problem = objective.build_problem(space, where)
    procedures = [
        SearchProcedure(x, problem, objective, jaxbo.Bayes(), TRIALS, 1, 1, "best") for x in histories
    ]
    middle = ParameterSets.create_from_params(problem.space.decode_values(problem.space.cube.default_point))
    for count in {*BATCHES, *(TRIALS % batch or batch for batch in BATCHES)}:  # Each width of sweep.
        procedures[0].score_sets(middle.take_rows(np.zeros(count, int)), [range(TRAIN)])
    runs = {
        n: record_timelines(search_with_bayes, [replace(x, batch=n) for x in procedures], np.inf)
        for n in BATCHES
    }
    elapsed = {n: np.mean([run.seconds.max() for run in batch_runs]) for n, batch_runs in runs.items()}
    sobol_runs = record_timelines(search_with_sobol, procedures, max(*SECONDS, *elapsed.values()))
    for seconds in SECONDS:
        yield [f"{seconds} s", "Sobol through `sweep`", *summarize_runs(procedures, sobol_runs, seconds)]
        for batch, batch_runs in runs.items():
            yield [f"{seconds} s", f"Bayes, batch {batch}", *summarize_runs(procedures, batch_runs, seconds)]
    for batch, batch_runs in runs.items():
        yield [f"{TRIALS} trials", f"Bayes, batch {batch}", *summarize_runs(procedures, batch_runs, np.inf)]
        yield ["That time", "Sobol through `sweep`", *summarize_runs(procedures, sobol_runs, elapsed[batch])]


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    frames = [backtest.read_bars(PRICES / name)[-BARS:] for name in FILES]
    for parameters in map(int, sys.argv[1:] or CASES):
        header = [
            f"{parameters} parameters",
            "Method",
            "Trials",
            "Seconds used",
            "Best Sharpe",
            "Out of sample",
        ]
        print_table(header, compare_methods(parameters, frames))
