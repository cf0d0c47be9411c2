"""`evaluate_sweep`: the verdict on the best row of a sweep."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backtest.compute.batching import ParameterSets
from backtest.market.costs import Costs
from backtest.runs.backtester import DEFAULT_CASH, DEFAULT_COSTS, AnyBars, build_backtesters, build_markets
from backtest.runs.look_ahead import check_look_ahead
from backtest.runs.scoring import MetricsArgument, resolve_metrics
from backtest.runs.sweep import convert_to_table, sweep_table
from backtest.storage.ledger import EVALUATION, Ledger, record_search, record_sweep
from backtest.tracing.strategy import Strategy
from backtest.tuning.design import evaluate_table
from backtest.tuning.objective import Goal, Objective
from backtest.tuning.record import trade_window
from backtest.tuning.verdict import Verdict, compute_verdict
from backtest.tuning.windows import MarketHistory, align_markets

_OBJECTIVE_COLUMN = "__objective__"


@dataclass(frozen=True, kw_only=True)
class SweepVerdict(Verdict):
    """The `Verdict` on a sweep. Its metrics are the best row's on all bars, and so are biased upward.

    Attributes:
        best_params: That row's parameters.
        table: What `sweep` returns.
        ranking: The positions in `table` of the rows that were not ruined, best first and NaN last.
    """

    best_params: dict[str, Any] = field(compare=False)
    table: pd.DataFrame = field(compare=False, repr=False)
    ranking: np.ndarray = field(compare=False, repr=False)


def evaluate_sweep(
    strategy: Strategy,
    bars: AnyBars,
    sets: pd.DataFrame,
    *,
    objective: Goal = "sharpe",
    costs: Costs = DEFAULT_COSTS,
    metrics: MetricsArgument = None,
    cash: float = DEFAULT_CASH,
    delay: int = 0,
    trusted_columns: str | Iterable[str] = (),
    out: str | Path | None = None,
    executor: Executor | None = None,
) -> SweepVerdict:
    """Sweep `sets`, and test whether the best row is an edge or merely the best of them by chance.

    The rule is that of `tune`, with the best row in place of the walk-forward record. Pass all the rows that
    were tried, not only the good ones. The arguments that are not listed here are those of `sweep`.

    Args:
        objective: The metric, or function of the returns, that ranks the rows.
    """
    sets, resolved = convert_to_table(sets), resolve_metrics(metrics)
    if not len(sets):
        raise ValueError("sets must have at least one row to evaluate, got 0")
    if not (isinstance(objective, str) or callable(objective)):
        raise ValueError(f"objective must be a metric's name or a function of the returns, got {objective!r}")
    ((name, sign),) = Objective.parse(objective).weights.items()
    ledger, markets = None if out is None else Ledger(out), build_markets(bars)
    settings = costs, cash, delay, trusted_columns
    backtesters = build_backtesters(strategy, markets, *settings)
    # A function has a column of its own, since one of `metrics` may have the same name.
    ranked_by = {_OBJECTIVE_COLUMN: objective} if callable(objective) else resolve_metrics([objective])
    table, search = sweep_table(
        backtesters, sets, ranked_by | resolve_metrics(["ruined"]) | resolved, executor
    )
    scores = sign * table[next(iter(ranked_by))].to_numpy(float)
    if np.isnan(scores).all():
        raise ValueError(f"objective must be a number for at least one row, got NaN from {name} for all")
    ranking = np.argsort(-scores, kind="stable")
    ranking = ranking[table["ruined"].to_numpy()[ranking] == 0]
    best_params = {key: _convert_cell(x.iloc[ranking[0] if len(ranking) else 0]) for key, x in sets.items()}

    if len(markets) > 1:
        backtesters = build_backtesters(strategy, align_markets(markets), *settings)
    history = MarketHistory(backtesters)
    design, record = evaluate_table(history, sets), trade_window(history, history.rows, best_params)
    check_look_ahead(backtesters, ParameterSets.create_from_params(best_params))
    search = search._replace(event=EVALUATION, tries=design.tries)
    others = record_search(search, markets, ledger)
    record_sweep(search, markets, None)
    verdict = compute_verdict(design, record, others, row_count=len(sets))
    table = table[[*sets.columns, *resolved]]
    return SweepVerdict(**vars(verdict), best_params=best_params, table=table, ranking=ranking)


def _convert_cell(cell: Any) -> Any:
    return cell.item() if isinstance(cell, np.generic) else cell
