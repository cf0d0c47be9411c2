"""Strategies and settings that the tests of `tune` share, so that they compile few programs.

Each distinct strategy, list of metrics, structure of costs, delay and search space is a compilation.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import backtest
import jaxbo
from backtest.runs.backtester import build_backtesters, build_markets
from backtest.strategies import sma_cross
from backtest.tuning.objective import Objective
from backtest.tuning.scoring import SearchProcedure
from backtest.tuning.windows import MarketHistory

STORED_DIRECTORY = Path(__file__).parents[1] / "backtest" / "storage" / "stored"
RANDOM_SEARCH = {"trials": 6, "folds": 2, "sampler": jaxbo.Random(), "choose": "best"}
BAYES_SEARCH = {"trials": 20, "folds": 3}
WEIGHTS = {"sharpe": 1, "max_drawdown": -1, "fees": -1e-4}
SIZE_SPACE = {"size": jaxbo.Float(0.5, 1)}
ON_OFF_SPACE = {"size": jaxbo.Choice([0.0, 1.0])}
GLOBAL_FACTORS = {"side": 1.0, "weight": 1.0}  # Tests patch these to change a strategy or a metric.


def follow_signal(bars, p):
    """Hold `size` times the signal column. Unless `uses_global` is False, a global flips the side."""
    side = np.array([GLOBAL_FACTORS["side"] if p.get("uses_global", True) else 1.0])
    return backtest.Orders(p["size"] * bars.signal * side, rebalance=bars.rebalance)


def add_signal(bars, signal=1.0, rebalance=False):
    """Return `bars` with the columns that `follow_signal` reads."""
    return bars.assign(signal=signal, rebalance=rebalance)


def compute_cross_signal(bars, fast, slow):
    """Return the position of `sma_cross`, computed by pandas. It is zero during the warm-up."""
    return np.sign(bars.close.rolling(int(fast)).mean() - bars.close.rolling(int(slow)).mean()).fillna(0.0)


def run_cross_from(bars, params, start=0):
    """Return the `Run` of a moving-average cross that stays flat before row `start`, with warm averages."""
    signal = compute_cross_signal(bars, params["fast"], params["slow"]) * (np.arange(len(bars)) >= start - 1)
    return backtest.run(follow_signal, add_signal(bars, signal), {"size": 1.0})


def compute_weighted_mean(returns):
    return GLOBAL_FACTORS["weight"] * returns.mean()


def build_funded_account(bars, funding_rate=1e-4, fee=0.002):
    """Return the `costs` and `delay` arguments of an account that pays every type of cost."""
    return {"costs": backtest.Costs(fee, 0.001, 0.05, pd.Series(funding_rate, bars.index)), "delay": 1}


def build_history(strategy, bars, costs=None, delay=0, trusted_columns=()):
    markets = build_markets(bars)
    return MarketHistory(
        build_backtesters(strategy, markets, costs or backtest.Costs(), 10_000, delay, trusted_columns)
    )


def build_procedure(history, space, where=None, objective="sharpe", trials=6, choose="best"):
    """Return a random search of `history`. Running it alone compiles less than a call of `tune` does."""
    objective = Objective.parse(objective)
    problem = objective.build_problem(space, where)
    return SearchProcedure(history, problem, objective, jaxbo.Random(), trials, 1, 1, choose)


def tune_cross(bars, **options):
    """Tune `sma_cross` with a short random search."""
    return backtest.tune(sma_cross, bars, **RANDOM_SEARCH | options)


def tune_size(bars, space=SIZE_SPACE, **options):
    """Tune `follow_signal` with a short random search."""
    return backtest.tune(follow_signal, bars, space, **RANDOM_SEARCH | options)


def replace_prices_from(row, bars):
    """Return `bars` with unrelated prices from `row` on."""
    other = backtest.synthetic_bars(len(bars), seed=77, volatility=0.05)
    return pd.concat([bars.iloc[:row], other.iloc[row:] * (bars.close.iloc[row] / other.close.iloc[row])])
