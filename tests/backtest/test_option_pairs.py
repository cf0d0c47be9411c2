"""`run`, `sweep` and `tune` over every pair of their options, in a child process, since XLA can abort it."""

import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import backtest
import jaxbo
from backtest.indicators import ema, sma

OPTIONS = {
    "market": ("frame", "dict", "portfolio"),
    "sampler": ("random", "bayes", "hyperband"),
    "objective": ("sharpe", "function", "several"),
    "permutations": (0, 19),
    "orders": ("position", "stops"),
    "costs": ("fee", "all"),
    "delay": (0, 2),
    "cash": (10_000, 3),
    "batch": (1, 3),
    "windows": (1, 2),
    "folds": ("count", "rolling"),
    "holdout": (0.2, 0),
    "choose": ("best", None),
    **dict.fromkeys(("where", "limits", "executor", "out"), (False, True)),
}

# A covering array, in which each digit indexes the values of one of `OPTIONS`. Of the arrays with ten rows,
# simulated annealing found this one to need few distinct compiled programs.
COVERING_ARRAY = (
    "21201110010111011",
    "02000111001011010",
    "11100111110001010",
    "02201000111000110",
    "20010011110000010",
    "22110100101110101",
    "01011001001100100",
    "00101000000111001",
    "12001000010010101",
    "10210111001101101",
)
CASES = [
    {name: OPTIONS[name][int(n)] for name, n in zip(OPTIONS, row, strict=True)} for row in COVERING_ARRAY
]


def run_case(case, directory):
    def trade_crossover(bars, p):
        position = 0.5 * (ema(bars.close, p["fast"]) > sma(bars.close, p["slow"]))
        stops = {
            "stop_loss": 0.05,
            "take_profit": 0.1,
            "trailing_stop": 0.04,
            "max_bars": 9,
            "rebalance": False,
        }
        return backtest.Orders(position, **stops) if case["orders"] == "stops" else position

    first, second = (backtest.synthetic_bars(400, seed=seed) for seed in (1, 2))
    frames = {"first": first, "second": second.iloc[30:]}
    bars = {"frame": first, "dict": frames, "portfolio": backtest.Portfolio(frames)}[case["market"]]
    rates = (0.001, 0.0005, 0.05, pd.Series(1e-4, first.index))
    account = {"costs": backtest.Costs(*rates[: 4 if case["costs"] == "all" else 1])}
    account |= {"delay": case["delay"], "cash": case["cash"]}
    executor = ThreadPoolExecutor(2) if case["executor"] else None
    samplers = {"random": jaxbo.Random(), "bayes": jaxbo.Bayes()}
    samplers["hyperband"] = jaxbo.Hyperband(jaxbo.Random(), min_budget=1, max_budget=3)
    tuned = backtest.tune(
        trade_crossover,
        bars,
        {"fast": jaxbo.Int(2, 12), "slow": jaxbo.Int(8, 30)},
        where=(lambda p: p["fast"] < p["slow"]) if case["where"] else None,
        objective={"sharpe": "sharpe", "function": np.mean, "several": ["sharpe", "max_drawdown"]}[
            case["objective"]
        ],
        at_least={"trades": 1} if case["limits"] else None,
        choose=None if case["objective"] == "several" else case["choose"],
        sampler=samplers[case["sampler"]],
        trials=8,
        folds=2 if case["folds"] == "count" else backtest.WalkForward(2, train=100),
        out=directory if case["out"] else None,
        executor=executor,
        **{name: case[name] for name in ("batch", "permutations", "windows", "holdout")},
        **account,
    )
    assert 0 <= tuned.verdict.p_value <= 1
    assert (tuned.verdict.timing_p_value is None) == (not case["permutations"])
    metrics = (
        ["sharpe", np.mean]
        if case["objective"] == "function"
        else ["sharpe", "sharpe_error", "trades", "ruined"]
    )
    run = backtest.run(trade_crossover, bars, tuned.best_params, metrics=metrics, **account)
    table = backtest.sweep(
        trade_crossover, bars, tuned.best_params, metrics=metrics, executor=executor, **account
    )
    assert table.iloc[0, 2:].to_dict() == pytest.approx(run.metrics, rel=1e-9)


def test_cases_contain_every_pair_of_option_values():
    for a, b in itertools.combinations(OPTIONS, 2):
        assert {(case[a], case[b]) for case in CASES} == set(itertools.product(OPTIONS[a], OPTIONS[b]))


@pytest.mark.slow
def test_no_pair_of_options_aborts_and_run_equals_sweep(tmp_path):
    environment = os.environ | {"XLA_FLAGS": ""}  # The emitters that users get.
    command = [sys.executable, __file__, tmp_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
    for index, case in enumerate(CASES):
        print(case, flush=True)
        run_case(case, os.path.join(sys.argv[1], str(index)))
