"""How often `tune` and `evaluate_sweep` say "edge" on markets whose truth is known.

The arguments select tables: null, narrowed, power, seeds and faded.
"""

import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import backtest
import jaxbo
from backtest.storage import ledger
from benchmarks.markets import TRIALS, map_markets
from benchmarks.table import print_table
from benchmarks.verdict_cases import FAMILIES, RISING, Family, make_bars

MARKET_COUNT, SWEEP_SIZE, SEED_COUNT = 300, 3400, 5
QUICK_SEARCH = {"trials": 16, "sampler": jaxbo.Sobol(), "batch": 16, "choose": "best"}


class Case(NamedTuple):
    family: str
    market: dict
    fee: float = 0.0
    narrowing: float = 0.0  # The factor on each side of a sweep's winner to which the ranges are narrowed.


NULL_CASES = {
    "Trend, noise": Case("cross", {}),
    "Trend, a pattern eaten by fees": Case("cross", {"edge": 0.13}, fee=0.06),
    "Trend, long only, rising": Case("long cross", RISING),
    "Slow trend, long only, rising": Case("slow long cross", RISING),
    "Slow trend, long only, 10 rising assets": Case("slow long cross", RISING | {"asset_count": 10}),
    "Trend with stops, clustering": Case("guarded cross", {"clustering": True}),
    "Contrarian, skewed": Case("reversion", {"skew": -2.0}),
    "Long below a price, noise": Case("below level", {}),
    "Long above a price, rising": Case("above level", RISING),
    "Long above a price, 10 rising assets": Case("above level", RISING | {"asset_count": 10}),
    "Long the cheapest, 30 assets": Case("cheapest", {"asset_count": 30}),
    "Long the strongest, 10 rising assets": Case("strongest", RISING | {"asset_count": 10}),
}
NARROWED_CASES = {
    "Trend, to 10%": Case("cross", {}, narrowing=1.1),
    "Trend, to half and double": Case("cross", {}, narrowing=2.0),
    "Contrarian, to 10%": Case("reversion", {}, narrowing=1.1),
    "Six parameters, to 10%": Case("guarded cross", {}, narrowing=1.1),
}
POWER_CASES = {
    "Weak": Case("cross", {"edge": 0.12}),
    "Medium": Case("cross", {"edge": 0.15}),
    "Strong": Case("cross", {"edge": 0.18}),
    "Strong, 6 parameters": Case("guarded cross", {"edge": 0.18}),
    "Strong, 21 parameters": Case("ensemble", {"edge": 0.18}),
}
FADED_CASES = {
    f"Edge of {x}, dead halfway": Case("cross", {"edge": x, "dies_halfway": True}) for x in (0.3, 0.5)
}
FADED_CASES["Edge of 0.3, alive"] = Case("cross", {"edge": 0.3})
CASES = NULL_CASES | NARROWED_CASES | POWER_CASES | FADED_CASES


@cache
def sample_sets(family_name: str, count: int) -> pd.DataFrame:
    _, space, where = FAMILIES[family_name]
    problem = jaxbo.Problem(space, maximize="value", where=where)
    points = problem.space.cube.snap_points(np.random.default_rng(1).random((2 * count, len(space))))
    return pd.DataFrame(map(problem.space.decode_values, points[problem.is_allowed_on_host(points)][:count]))


def tune_family(family: Family, bars, fee: float, seed: int, **options):
    settings = {"where": family.where, "holdout": 0, "costs": backtest.Costs(backtest.Unchecked(fee))}
    return backtest.tune(family.strategy, bars, family.space, seed=seed, **settings | options).verdict


def evaluate_null(kind: str, seed: int) -> dict:
    name, market, fee, _ = CASES[kind]
    verdict = tune_family(FAMILIES[name], make_bars(seed, **market), fee, seed, **QUICK_SEARCH)
    return {"edge": verdict.edge, "is_significant": verdict.p_value <= 0.05, "faded": verdict.faded}


def evaluate_narrowed(kind: str, seed: int) -> dict:
    """Evaluate a sweep, and then tune near its winner: in the same process, and as if in another."""
    name, market, _, factor = CASES[kind]
    family, bars, costs = FAMILIES[name], make_bars(seed, **market), backtest.Costs(0.0)
    swept = backtest.evaluate_sweep(
        family.strategy, bars, sample_sets(name, SWEEP_SIZE), costs=costs, metrics=[]
    )
    space = {}
    for key, parameter in family.space.items():
        low, high = np.clip(
            swept.best_params[key] * np.array([1 / factor, factor]), parameter.low, parameter.high
        )
        bounds = (
            (int(low), int(np.ceil(high))) if isinstance(parameter, jaxbo.Int) else (float(low), float(high))
        )
        space[key] = replace(parameter, low=bounds[0], high=bounds[1])
    results = {"sweep": swept.edge}
    for column in ("same_process", "new_process"):
        results[column] = tune_family(family._replace(space=space), bars, 0.0, seed, **QUICK_SEARCH).edge
        ledger._process_sweeps.clear()
    return results


def evaluate_power(kind: str, seed: int) -> dict:
    name, market, *_ = CASES[kind]
    family, bars, sets = FAMILIES[name], make_bars(seed, **market), sample_sets(name, 256)
    verdict = tune_family(family, bars, 0.0, seed, trials=TRIALS)
    swept = backtest.evaluate_sweep(
        family.strategy, bars, sets, costs=backtest.Costs(0.0), metrics=["sharpe"]
    )
    ledger._process_sweeps.clear()
    t_statistics = swept.table.sharpe * np.sqrt(swept.years)
    return {
        "edge": verdict.edge,
        "faded": verdict.faded,
        "sweep": swept.edge,
        "t": t_statistics.round(3).tolist(),
    }


def evaluate_seeds(kind: str, seed: int) -> dict:
    name, market, *_ = CASES[kind]
    bars = make_bars(seed, **market)
    verdicts = [tune_family(FAMILIES[name], bars, 0.0, n, trials=TRIALS) for n in range(SEED_COUNT)]
    return {
        "same_verdict": len({x.edge for x in verdicts}) == 1,
        "same_p_value": len({x.p_value for x in verdicts}) == 1,
    }


# The function that evaluates a market, its cases, the first seed, and the heading of each column.
TABLES = {
    "null": (evaluate_null, NULL_CASES, 300_000, {"edge": "Edge", "is_significant": "p at most 0.05"}),
    "narrowed": (
        evaluate_narrowed,
        NARROWED_CASES,
        500_000,
        {"sweep": "The sweep", "same_process": "Tuned, same process", "new_process": "Tuned, new process"},
    ),
    "power": (
        evaluate_power,
        POWER_CASES,
        700_000,
        {"edge": "tune", "sweep": "evaluate_sweep", "limit": "The limit", "faded": "Called faded"},
    ),
    "seeds": (evaluate_seeds, ["Weak"], 800_000, {"same_verdict": "Same verdict", "same_p_value": "Same p"}),
    "faded": (evaluate_null, FADED_CASES, 900_000, {"edge": "Edge", "faded": "Called faded"}),
}


def format_row(kind: str, results: pd.DataFrame, columns) -> list[str]:
    if "t" in results:  # The limit is a t-test of the set that is best on average, as if known in advance.
        t_statistics = np.array(results.t.tolist())
        results = results.assign(limit=t_statistics[:, t_statistics.mean(axis=0).argmax()] > 1.645)
    return [kind, *(f"{results[column].mean():.1%}" for column in columns)]


if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        evaluate, kinds, first_seed, headings = TABLES[table]
        rows = map_markets(evaluate, list(kinds), MARKET_COUNT, f"verdict-{table}", first_seed)
        header = [f"{MARKET_COUNT} markets of", *headings.values()]
        print_table(header, (format_row(*x, headings) for x in rows.groupby(level=0, sort=False)))
