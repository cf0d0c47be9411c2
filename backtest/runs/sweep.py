"""`sweep`: the metrics of many parameter sets, on this machine or on an executor's workers."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.compute.batching import ParameterSets, merge_results, sort_by_locality, split_into_branches
from backtest.compute.estimates import Workload
from backtest.compute.executors import WorkerPool, create_worker_pool
from backtest.market.costs import Costs
from backtest.runs.backtester import (
    DEFAULT_CASH,
    DEFAULT_COSTS,
    AnyBars,
    Backtester,
    build_backtesters,
    build_markets,
    check_trace_digest,
    compute_trace_digest,
)
from backtest.runs.checks import check_not_search_space
from backtest.runs.look_ahead import check_look_ahead, select_sets_to_check
from backtest.runs.scoring import MetricsArgument, ResolvedMetrics, Scores, resolve_metrics, score_markets
from backtest.storage.ledger import SWEEP, Ledger, SearchRecord, record_sweep
from backtest.tracing.cache_keys import compute_digest
from backtest.tracing.strategy import Strategy, TracedStrategy

_MIN_TASK_SIZE, _MAX_TASK_COUNT = 512, 1024
_SAMPLE_SIZE = 509
_TRIES_PER_PARAMETER = 6  # About what the verdict measures for each parameter of the built-in strategies.


def sweep(
    strategy: Strategy,
    bars: AnyBars,
    sets: pd.DataFrame,
    *,
    costs: Costs = DEFAULT_COSTS,
    metrics: MetricsArgument = None,
    cash: float = DEFAULT_CASH,
    delay: int = 0,
    trusted_columns: str | Iterable[str] = (),
    out: str | Path | None = None,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Backtest each row of `sets`, and return those rows with a new column for each metric.

    Memory does not grow with the number of sets. With a dict of markets, each metric is the mean over them.
    The arguments that are not listed here are those of `run`.

    Args:
        sets: One parameter set per row, and one parameter per column.
        metrics: Names, and functions of an array of per-bar returns. By default, every built-in metric.
            Fewer metrics run faster.
        out: An output directory, in whose ledger the sweep counts against later verdicts on these prices. It
            always counts in this process.
        executor: Its workers share the sets. By default this machine's cores or devices do.
    """
    sets, resolved, ledger = (
        convert_to_table(sets),
        resolve_metrics(metrics),
        None if out is None else Ledger(out),
    )
    backtesters = build_backtesters(strategy, build_markets(bars), costs, cash, delay, trusted_columns)
    table, search = sweep_table(backtesters, sets, resolved, executor)
    if len(sets):
        record_sweep(search, [backtester.market for backtester in backtesters], ledger)
    return table


def convert_to_table(sets: Any) -> pd.DataFrame:
    """Return the user's `sets`, which may also be a dict of columns or one set, as a frame."""
    if isinstance(sets, pd.DataFrame):
        return sets
    check_not_search_space(sets, "pass a row per set: pd.DataFrame({'fast': [5, 10], 'slow': [50, 90]})")
    is_single_set = isinstance(sets, Mapping) and all(map(np.isscalar, sets.values()))
    return pd.DataFrame([sets] if is_single_set else sets)


def sweep_table(
    backtesters: list[Backtester], sets: pd.DataFrame, resolved: ResolvedMetrics, executor: Executor | None
) -> tuple[pd.DataFrame, SearchRecord]:
    """Return `sets` with their metrics, and what the sweep counts as against a later verdict."""
    if conflicts := [name for name in resolved if name in sets.columns]:
        raise ValueError(f"{conflicts[0]!r} is both a column of sets and a metric; rename or drop the column")
    if not sets.columns.is_unique:
        name = sets.columns[sets.columns.duplicated()][0]
        raise ValueError(f"sets must have distinct column names, got {name!r} twice; rename or drop one")
    indexed = list(split_into_branches(sets)) if len(sets) else []
    branches = [branch for _, branch in indexed]
    backtesters[0].check_parameter_names(branches, optional_names=sets.columns)  # Any may be a label.
    job = _SweepJob(backtesters, resolved, [branch.choices for branch in branches])
    pool = None if executor is None else create_worker_pool(executor, job)
    branch_scores = job.score_on_workers(pool, branches) if pool else map(job.score_branch, branches)
    columns = {} if branches else {name: np.empty(0) for name in resolved}
    tries = 0.0
    for (rows, branch), scores in zip(indexed, branch_scores, strict=True):
        tries += _estimate_tries(backtesters[0].get_plan(branch).program, branch, scores)
        if not job.is_causal(branch):
            check_look_ahead(backtesters, select_sets_to_check(branch, scores))
        for name in resolved:
            if len(branches) == 1:
                columns[name] = scores[name]
            else:
                columns.setdefault(name, np.empty(len(sets), scores[name].dtype))[rows] = scores[name]
    table = pd.concat([sets, pd.DataFrame(columns, sets.index, copy=False)], axis=1)
    run_id = _compute_sweep_id(backtesters, branches)
    return table, SearchRecord(SWEEP, run_id, len(sets), run_id, tries)


def _compute_sweep_id(backtesters: list[Backtester], branches: list[ParameterSets]) -> str:
    """Return a hash of the strategy, of its sets in any order, and of the data that it reads."""
    branch_ids, column_names = [], set()
    for sets in branches:
        plan = backtesters[0].get_plan(sets)
        sums = [
            sets.numbers[name].view(np.uint64).sum() for name in sorted(plan.program.used_params, key=str)
        ]
        branch_ids.append(f"{plan.digest} {sets.count} {sums}")
        column_names |= plan.program.column_inputs.keys() - PRICES
    assets = [(x.market, asset) for x in backtesters for asset in x.market.frames]
    closes = [market.get_frame_column(asset, "close")[[0, -1]] for market, asset in assets]
    columns = [
        market.get_frame_column(asset, name) for market, asset in assets for name in sorted(column_names)
    ]
    return compute_digest(sorted(branch_ids), int(backtesters[0].delay), closes, columns)[:12]


def _estimate_tries(program: TracedStrategy, sets: ParameterSets, scores: Scores) -> float:
    """Estimate how many independent tries `sets` amount to, without another backtest.

    That is a few for each varying parameter, or more if the scores of neighbouring sets are unrelated.
    """
    rows = np.arange(0, sets.count, sets.count // _SAMPLE_SIZE | 1)
    sample = sets.take_rows(rows)
    varying_count = sum(
        (sample.numbers[x] != sets.numbers[x][-1]).any(axis=0).sum() for x in program.used_params
    )
    tries = min(_TRIES_PER_PARAMETER ** int(varying_count), sets.count)
    if tries == sets.count or not scores:
        return tries
    name = next(x for x in ("sharpe", "total_return", *scores) if x in scores)
    values = scores[name][rows[sort_by_locality(program, sample)]]
    if len(values := values[np.isfinite(values)]) < 2 or not (variance := values.var()):
        return tries
    roughness = min(np.mean(np.diff(values) ** 2) / (2 * variance), 1.0)  # 1 for independent scores.
    return max(tries, float(sets.count**roughness))


class _SweepJob(NamedTuple):
    """What all tasks of a sweep share."""

    backtesters: list[Backtester]
    metrics: ResolvedMetrics
    choices: list[dict]  # By branch. They are pickled with the strategy, which may compare them with `is`.

    def is_causal(self, sets: ParameterSets) -> bool:
        return all(backtester.get_plan(sets).is_causal for backtester in self.backtesters)

    def score_branch(self, sets: ParameterSets) -> Scores:
        # The most profitable set is the likeliest to look ahead, so the check needs the total return.
        metrics = self.metrics if self.is_causal(sets) else {"total_return": None} | self.metrics
        return score_markets([(backtester, 1) for backtester in self.backtesters], sets, metrics, Workload())

    def score_on_workers(self, pool: WorkerPool, branches: list[ParameterSets]) -> Iterator[Scores]:
        """Yield `score_branch` of each branch, computed in tasks of similar sets."""
        task_rows = list(map(self.split_into_tasks, branches))
        tasks = (
            (index, sets.take_rows(rows)._replace(choices={}), compute_trace_digest(self.backtesters, sets))
            for index, sets in enumerate(branches)
            for rows in task_rows[index]
        )
        results = pool.map_tasks(_SweepJob.score_task, tasks)
        return (merge_results(islice(results, len(rows)), rows) for rows in task_rows)

    def split_into_tasks(self, sets: ParameterSets) -> list[np.ndarray]:
        order = sort_by_locality(self.backtesters[0].get_plan(sets).program, sets)
        return np.array_split(order, np.clip(sets.count // _MIN_TASK_SIZE, 1, _MAX_TASK_COUNT))

    def score_task(self, task: tuple[int, ParameterSets, str]) -> Scores:
        branch_index, sets, expected_digest = task
        sets = sets._replace(choices=self.choices[branch_index])
        check_trace_digest(self.backtesters, sets, expected_digest)
        return self.score_branch(sets)
