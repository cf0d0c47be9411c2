"""Many synthetic markets, one process a core, resumed if the benchmark is interrupted."""

import json
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
from scipy.stats import binomtest

import backtest
from jaxbo import Int

BARS, TRIALS = 1500, 40
CROSS = {"fast": Int(2, 50, log=True), "slow": Int(10, 200, log=True)}
DRIFT = 0.03 / 365.25**0.5  # A buy-and-hold Sharpe ratio of 1.


def make_market(seed: int, length: int = BARS, **settings) -> pd.DataFrame:
    # `declared_split` turns off split detection, which a planted trend can trigger.
    return backtest.synthetic_bars(length, seed=seed, volatility=0.03, **settings).assign(declared_split=1.0)


def tune_strategy(strategy, bars, space=CROSS, fee=0.0, **options):
    settings = {"trials": TRIALS, "holdout": 0, "costs": backtest.Costs(backtest.Unchecked(fee))} | options
    return backtest.tune(strategy, bars, space, where=is_fast_below_slow, **settings)


def is_fast_below_slow(p):
    return p["fast"] < p["slow"]


def map_markets(
    evaluate: Callable[[str, int], dict], kinds: Sequence[str], count: int, name: str, first_seed: int = 0
) -> pd.DataFrame:
    """Return `evaluate(kind, seed)` for `count` seeds of each kind. No two kinds share a seed."""
    checkpoint_path = Path(".benchmarks") / f"{name}.jsonl"
    checkpoint_path.parent.mkdir(exist_ok=True)
    rows = list(map(json.loads, checkpoint_path.read_text().splitlines())) if checkpoint_path.exists() else []
    done = {row["seed"] for row in rows}
    jobs = [
        (evaluate, kind, first_seed + 10_000 * k + n) for n in range(count) for k, kind in enumerate(kinds, 1)
    ]
    with (
        multiprocessing.get_context("spawn").Pool(initializer=_pin_to_one_core) as pool,
        checkpoint_path.open("a") as file,
    ):
        for row in pool.imap_unordered(_run_job, [job for job in jobs if job[2] not in done]):
            rows.append(row)
            print(json.dumps(row), file=file, flush=True)
    checkpoint_path.unlink()
    return pd.DataFrame(rows).set_index("kind").loc[list(kinds)]


def format_pass_rate(passed: pd.Series) -> list[str]:
    """Return the fraction that passed, and the binomial p-value of its being above 5%."""
    above = binomtest(int(passed.sum()), len(passed), 0.05, alternative="greater").pvalue
    return [f"{passed.mean():.1%}", f"{above:.2f}"]


def _pin_to_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        number = int(multiprocessing.current_process().name.rpartition("-")[2])
        os.sched_setaffinity(0, {cores[number % len(cores)]})


def _run_job(job) -> dict:
    warnings.simplefilter("ignore")  # Targets of 300%, and searches that find nothing to trade, are intended.
    evaluate, kind, seed = job
    return {"kind": kind, "seed": seed} | evaluate(kind, seed)
