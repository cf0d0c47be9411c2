"""Diagnostics of overfitting and of parameter stability. They accompany the verdict and never affect it."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backtest.compute.batching import map_in_threads
from backtest.compute.executors import create_worker_pool
from backtest.tuning.record import WalkForwardRecord, join_records, trade_window
from backtest.tuning.scoring import SearchProcedure
from backtest.tuning.search import WindowSearch, run_searches
from backtest.validation import statistics
from backtest.validation.splits import CombinatorialPurged
from jaxbo.space.space import Space

_BOUNDARY_MARGIN = 0.02  # A fraction of a parameter's range, on its own scale.
_BLOCK_COUNT = 12


@dataclass(frozen=True)
class Checks:
    """The diagnostics that need no further search. A value is NaN where it is undefined.

    Attributes:
        probabilistic_sharpe: The confidence that the walk-forward Sharpe ratio is above zero.
        years_to_trust: The length at which a record like this one would bring that confidence to 95%.
        sharpe_interval: A 90% block-bootstrap interval of the walk-forward Sharpe ratio.
        deflated_sharpe: The confidence that the final search's in-sample ratio exceeds the best that
            `trials` trials would reach by chance.
        trials: The number of trials of the final search, and of every other search or sweep of these
            prices that the verdict counts.
        fold_spread: For each parameter, 0 if all folds selected one value, and about 1 if they selected at
            random.
        at_edge: The parameters whose final value is at a bound of their range.
    """

    probabilistic_sharpe: float
    years_to_trust: float
    sharpe_interval: tuple[float, float]
    deflated_sharpe: float
    trials: int
    fold_spread: dict[str, float]
    at_edge: tuple[str, ...]


def compute_checks(searches: Sequence[WindowSearch], record: WalkForwardRecord, other_trials: int) -> Checks:
    """Return the diagnostics of a call of `tune`.

    Args:
        searches: The final search, followed by that of each fold.
        record: The walk-forward record.
        other_trials: The number of trials of the other searches and sweeps of these prices.
    """
    final_search, *fold_searches = searches
    trials, bars_per_year = final_search.result.trials, record.bars_per_year
    variance = (trials.loc[trials.status == "done", "sharpe"] / math.sqrt(bars_per_year)).var()
    trial_count, space = len(trials) + other_trials, final_search.procedure.problem.space
    training = statistics.SharpeEstimate.create_from_returns(final_search.in_sample.returns)
    test = statistics.SharpeEstimate.create_from_returns(np.empty(0) if record.is_ruined else record.returns)
    return Checks(
        probabilistic_sharpe=test.compute_probabilistic_sharpe(),
        years_to_trust=test.compute_min_track_record() / bars_per_year,
        sharpe_interval=record.sharpe_interval,
        deflated_sharpe=training.compute_deflated_sharpe(trial_count, np.nan_to_num(variance)),
        trials=trial_count,
        fold_spread=compute_spread(space, [x.winner.params for x in fold_searches if x.winner.is_usable]),
        at_edge=find_boundary_parameters(space, final_search.winner.params),
    )


def compute_spread(space: Space, param_sets: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return each parameter's mean distance between two of `param_sets`, over that between random values."""
    cube = space.cube
    points = np.reshape([space.encode_params(params)[1] for params in param_sets], (-1, space.dimensions))
    is_active = cube.is_active(points)
    is_pair = is_active[:, None] & is_active & ~np.eye(len(points), dtype=bool)[..., None]
    distances = np.abs(points[:, None] - points)
    distances = np.where(cube.axes.unordered, distances > 1e-9, distances)
    expected = np.where(cube.axes.unordered, 1 - 1 / cube.levels, (1 - 1.0 / cube.levels**2) / 3)
    with np.errstate(invalid="ignore", divide="ignore"):
        spreads = np.sum(distances * is_pair, axis=(0, 1)) / is_pair.sum(axis=(0, 1)) / expected
    return {name: float(spreads[x].mean()) for name, _, x in space.iterate_parameters()}


def find_boundary_parameters(space: Space, params: dict[str, Any]) -> tuple[str, ...]:
    """Return the active, ordered parameters with over two values whose value is at or near a bound."""
    cube, point = space.cube, space.encode_params(params)[1]
    level, is_near_bound = cube.convert_to_coordinates(point), np.abs(point - 0.5) >= 0.5 - _BOUNDARY_MARGIN
    is_at_bound = is_near_bound | (level == cube.axes.low) | (level == cube.axes.high)
    is_at_bound &= cube.is_active(point) & ~cube.axes.unordered & (cube.levels > 2)
    return tuple(name for name, _, x in space.iterate_parameters() if is_at_bound[x].any())


def compute_learning_curve(fold_searches: Sequence[WindowSearch], record: WalkForwardRecord) -> pd.DataFrame:
    """Return the Sharpe ratio of the best trial so far, in and out of sample, as the mean over the folds."""

    def compute_fold_curve(fold: int) -> pd.DataFrame:
        search, rows = fold_searches[fold], record.windows[fold].rows
        trials = list(search.incumbents.values())
        tests = (trade_window(record.history, rows, search.params[trial]) for trial in trials)
        table = pd.DataFrame(index=pd.Index(list(search.incumbents), int, name="trial"))
        table["in_sample"] = search.result.trials["sharpe"].to_numpy()[trials]
        table["out_of_sample"] = [statistics.compute_sharpe(x.returns, x.bars_per_year) for x in tests]
        return table.reindex(range(search.procedure.trials)).ffill()

    return pd.concat(map_in_threads(compute_fold_curve, range(len(fold_searches)))).groupby(level=0).mean()


def run_cross_validation(
    procedure: SearchProcedure, splitter: CombinatorialPurged, seed: int, executor: Executor | None
) -> pd.DataFrame:
    """Run a new search for each split of `splitter`, and return a row of metrics for each path."""
    history, folds = procedure.history, splitter.build_folds(procedure.history.index)
    trains, workers = [fold.train for fold in folds], create_worker_pool(executor, procedure)
    winners = [search.winner for search in run_searches(procedure, trains, [seed, 1], workers=workers)]
    groups = sorted({rows for fold in folds for rows in fold.test}, key=lambda rows: rows.start)
    table = []
    for path in splitter.build_paths():
        pairs = zip(groups, (winners[fold] for fold in path), strict=True)
        record = join_records([trade_window(history, rows, x.params, x.is_usable) for rows, x in pairs])
        table.append((record.sharpe, record.total_return, record.trade_count))
    return pd.DataFrame(table, columns=["sharpe", "total_return", "trades"]).rename_axis("path")


def estimate_overfitting(net_returns: np.ndarray) -> float:
    """Return the probability of backtest overfitting, or NaN for fewer than two parameter sets.

    `net_returns` are those of the design, since a search's trials were selected with knowledge of every bar.
    """
    block_count = min(_BLOCK_COUNT, net_returns.shape[1] // 10 * 2)
    sums = [statistics.compute_block_sums(returns, block_count) for returns in net_returns]
    return statistics.compute_overfitting_probability(np.stack(sums, axis=-1)) if len(sums) > 1 else math.nan
