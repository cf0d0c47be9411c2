"""The sign-flip test: how often it passes with nothing to time, and the time of a draw beside the peers'."""

import sys
import time
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd

import backtest
from backtest.tuning.sign_flip import FlippedSearch
from benchmarks.markets import CROSS, DRIFT, TRIALS, format_pass_rate, make_market, map_markets, tune_strategy
from benchmarks.plateau import STOPS, trade_cross
from benchmarks.table import print_table
from jaxbo import Choice, Random

MARKETS, FEE, SPACE = 200, 0.001, CROSS | STOPS
KINDS = {
    "Stops; drift and clustering": ({"drift": DRIFT, "clustering": True}, SPACE),
    "Skewed returns": ({"skew": -2.0}, CROSS),
}
# Each maps the closes to a supplied column: a price level for `trade_level`, or else a position.
COLUMNS = {
    "Level: the 50-bar mean": lambda close: close.rolling(50).mean(),
    "Level: last month's close": lambda close: close.iloc[::21].reindex(close.index).ffill(),
    "Position: long below the mean so far": lambda close: np.sign(close.expanding().mean() - close),
    "Position: long below the first close": lambda close: np.sign(close.iloc[0] - close),
    "Position: 200-bar mean above 50-bar": lambda x: np.sign(x.rolling(200).mean() - x.rolling(50).mean()),
    "Position: unrelated to the prices": lambda close: np.sign(np.sin(np.arange(len(close)) / 20)),
}


def evaluate_market(kind: str, seed: int) -> dict:
    settings, space = KINDS[kind]
    tuned = tune_strategy(
        trade_cross,
        make_market(seed, **settings),
        space,
        FEE,
        folds=1,
        seed=seed,
        permutations=99,
        choose="best",
    )
    return {"passed": tuned.verdict.timing_p_value <= 0.05}


def trade_level(bars, p):
    return p["size"] * jnp.sign(bars.close - bars.supplied)


def trade_position(bars, p):
    return p["size"] * bars.supplied


def evaluate_column(kind: str, seed: int) -> dict:
    """Return whether a supplied column is refused, and whether noise would pass if it were not."""
    bars = make_market(seed)
    procedure = backtest.tune(
        trade_position if kind.startswith("Position") else trade_level,
        bars.assign(supplied=COLUMNS[kind](bars.close)),
        {"size": Choice([0.25, 0.5])},
        sampler=Random(),
        trials=2,
        folds=1,
        holdout=0,
        choose="best",
    ).procedure
    passed = FlippedSearch(procedure, seed, checks_data=False).compute_p_value(99, None, None) <= 0.05
    try:
        FlippedSearch(procedure, seed)
    except ValueError:
        return {"unchecked": passed, "refused": True, "passed": False}
    return {"unchecked": passed, "refused": False, "passed": passed}


def search_with_peers(bars: pd.DataFrame, seed: int) -> float:
    import optuna

    from benchmarks.backtesters import MINUTES_PER_YEAR, sweep_with_vectorbt

    def evaluate_trial(trial) -> float:
        fast, slow = (trial.suggest_int(name, x.low, x.high, log=True) for name, x in CROSS.items())
        stop, target = (trial.suggest_float(name, x.low, x.high, log=True) for name, x in STOPS.items())
        sets = pd.DataFrame([{"fast": min(fast, slow - 1), "slow": slow, "stop": stop, "target": target}])
        return (
            sweep_with_vectorbt(bars.tz_localize(None), sets).sharpe.item()
            * (365.25 / MINUTES_PER_YEAR) ** 0.5
        )

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(evaluate_trial, TRIALS)
    return study.best_value


def print_speed() -> None:
    """One draw at a time, after one to warm up. The peers' time excludes the sign flips."""
    import torch

    torch.set_num_threads(1)  # As GPSampler's documentation advises.
    bars = make_market(0, edge=0.17)
    procedure = tune_strategy(trade_cross, bars, SPACE, FEE, folds=1).procedure
    searches = {
        "One compiled program": lambda seed: FlippedSearch(procedure, seed).run_draw(0),
        "Optuna's GPSampler and vectorbt": partial(search_with_peers, bars),
    }
    rows = []
    for name, search in searches.items():
        search(0)
        start = time.perf_counter()
        best = np.mean([search(seed) for seed in range(1, 6)])
        rows.append([name, (time.perf_counter() - start) / 5, best])
    header = [f"A draw of {TRIALS} trials", "Seconds", "Times as fast", "Mean best Sharpe"]
    print_table(
        header, ([name, f"{s:.3f}", f"{rows[-1][1] / s:.0f}", f"{best:.2f}"] for name, s, best in rows)
    )


def print_false_positives() -> None:
    results = map_markets(evaluate_market, list(KINDS), MARKETS, "flips").groupby(level=0, sort=False).passed
    rows = ([kind, *format_pass_rate(group)] for kind, group in results)
    print_table([f"{MARKETS} markets of", "Timing p at most 0.05", "p (above 5%)"], rows)


def print_columns() -> None:
    results = map_markets(evaluate_column, list(COLUMNS), MARKETS, "flip_columns")
    rates = results.groupby(level=0, sort=False)[["unchecked", "refused", "passed"]].mean()
    header = [f"{MARKETS} noise markets; the column", "Passes unchecked", "Refused", "Passes"]
    print_table(header, ([kind, *(f"{x:.1%}" for x in row)] for kind, row in rates.iterrows()))


if __name__ == "__main__":
    parts = {"speed": print_speed, "false_positives": print_false_positives, "columns": print_columns}
    for part in sys.argv[1:] or parts:
        parts[part]()
