"""The design: a fixed sample of parameter sets that stands for a whole search space or a whole sweep.

It depends on no seed and on no result. Its backtests give the verdict the best alpha in the space, and the
number of independent tries that the space amounts to.
"""

from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxbo
from backtest.compute.batching import (
    ParameterSets,
    merge_results,
    schedule_jobs,
    split_into_branches,
)
from backtest.compute.programs import VALIDITY_RESULTS, Results
from backtest.loops import BLOCK_SIZE
from backtest.orders import is_bar_count
from backtest.runs.backtester import Backtester
from backtest.runs.look_ahead import check_look_ahead
from backtest.runs.run import RUN_RESULT_NAMES
from backtest.tracing.cache_keys import compute_digest
from backtest.tuning.blocks import (
    BAR_RESULTS,
    CHECKPOINT_RESULTS,
    AccountBlocks,
    average_accounts,
    find_block_starts,
)
from backtest.tuning.ranges import Constraint, RangeWidths
from backtest.tuning.windows import MarketHistory
from backtest.validation.alpha import BlockReturns, SpaceTest, compute_t_statistic
from jaxbo.runtime.devices import use_host_device

_MIN_TRIES = 10  # For choices that no range shows, such as a number in the strategy's code.
_SPACE_SAMPLE_SIZE, _SWEEP_SAMPLE_SIZE, _DRAW_COUNT = 128, 256, 8192
_MIN_FEASIBLE_DRAWS = 4 * _SPACE_SAMPLE_SIZE  # With this many, few distinct sets mean that few exist.
_MAX_PROGRAMS = 16  # Each is a compilation.
_LONG_HISTORY = 64_000  # From this many bars, a program that runs many sets at once repays its compilation.
_PRIOR_FRACTION = 0.07  # It keeps a set's first trade from being hedged away as its baseline position.


class Design(NamedTuple):
    """The backtests of a design on a whole history, and their test.

    Attributes:
        test: The test of whether any of its sets has alpha.
        net_returns: The returns after costs, with a row for each tested set and a column for each block.
        widened_test: The same test with its narrow ranges widened, or `test` if there are none.
        ranges: The widths of its numeric ranges.
    """

    test: SpaceTest
    net_returns: np.ndarray
    widened_test: SpaceTest
    ranges: RangeWidths

    @property
    def tries(self) -> float:
        """The number of independent tries that it counts as."""
        return max(self.test.tries, self.widened_test.tries, _MIN_TRIES)

    @property
    def selection_factor(self) -> float:
        """The number of spaces like this one among which it may have been selected, on the same prices."""
        return max(self.ranges.selection_factor, self.tries / self.test.tries)

    @property
    def p_value(self) -> float:
        """The p-value of `test`, allowing for ranges that may have been narrowed around a chance winner.

        Either the widened ranges pass as well, or the alpha is too large even for the best narrow ones.
        """
        original, widened = self.test.p_value, self.widened_test.p_value * self.ranges.centring_factor
        return min(max(original * self._min_factor, widened), original * self.selection_factor)

    @property
    def _min_factor(self) -> float:
        return max(_MIN_TRIES / self.test.tries, 1.0)

    @property
    def digest(self) -> str:
        """A hash of the results, which is equal for searches that differ only in how they search."""
        return compute_digest(self.net_returns.sum(axis=1).astype(np.float32))[:12]


def evaluate_space(history: MarketHistory, problem: jaxbo.Problem) -> Design:
    """Backtest the design of the search space of `problem`."""
    points = sample_points(problem)
    sets = pd.DataFrame(map(problem.space.decode_values, points), dtype=object)
    corners = (problem.space.decode_values(np.full(problem.space.dimensions, x)) for x in (0.0, 1.0))
    extent = pd.concat([sets, pd.DataFrame(corners, dtype=object)])

    def is_allowed(table: pd.DataFrame) -> np.ndarray:
        return problem.are_params_allowed(
            table.to_dict("records"), points[np.arange(len(table)) % len(points)]
        )

    return _evaluate_design(history, sets, extent, is_allowed)


def evaluate_table(history: MarketHistory, sets: pd.DataFrame) -> Design:
    """Backtest the design of a sweep of `sets`."""
    rows = np.random.default_rng(0).choice(len(sets), min(len(sets), _SWEEP_SAMPLE_SIZE), replace=False)
    sample = sets.iloc[rows]
    return _evaluate_design(history, sample, sample, lambda table: np.ones(len(table), bool))


def _evaluate_design(
    history: MarketHistory, sets: pd.DataFrame, extent: pd.DataFrame, where: Constraint
) -> Design:
    """Test `sets`, and if the ranges of the rows `extent` are narrow, a wider sample within `where`."""
    branches = _list_branches(history, sets)
    rows, returns = _backtest_sets(history, branches)
    if len(rows):  # No search need have tried the best set, or its branch.
        best = sets.iloc[[rows[compute_t_statistic(returns.hedged).argmax()]]]
        check_look_ahead(history.backtesters, next(split_into_branches(best))[1])
    test = widened_test = SpaceTest.create_from_returns(returns)
    used_names = {
        name for _, x in branches for name in history.backtesters[0].get_plan(x).program.used_params
    }
    ranges = RangeWidths.create_from_sets(extent.loc[:, extent.columns.isin(used_names)])
    if ranges.narrow_names:
        repeated = sets.iloc[np.arange(max(len(sets), _SPACE_SAMPLE_SIZE)) % len(sets)]
        widened_branches = _list_branches(history, ranges.widen_sets(repeated, where))
        widened_test = SpaceTest.create_from_returns(_backtest_sets(history, widened_branches)[1])
    return Design(test, returns.net, widened_test, ranges)


def sample_points(problem: jaxbo.Problem) -> np.ndarray:
    """Return up to 128 distinct random points that satisfy the constraint of `problem`."""
    # Rejection sampling comes first, since a study takes longer to compile than these sets take to backtest.
    cube = problem.space.cube
    points = cube.snap_points(np.random.default_rng(0).random((_DRAW_COUNT, cube.dimensions)))
    if problem.constraint is not None:
        with use_host_device():  # One program compiles in an eighth of the time of its separate operations.
            points = points[np.asarray(jax.jit(problem.is_allowed)(points))]
    distinct = np.unique(cube.hash_points(points), return_index=True)[1]
    if len(distinct) >= _SPACE_SAMPLE_SIZE or len(points) >= _MIN_FEASIBLE_DRAWS:
        return points[np.sort(distinct)[:_SPACE_SAMPLE_SIZE]]
    study = jaxbo.Study(problem.forbid_repeats(), sampler=jaxbo.Random(), seed=0)
    with suppress(jaxbo.SpaceExhausted):
        for _ in range(_SPACE_SAMPLE_SIZE):
            study.ask()
    table = study.result().table
    return np.asarray(table.points[: table.used])


def _list_branches(history: MarketHistory, sets: pd.DataFrame) -> list[tuple[np.ndarray, ParameterSets]]:
    """Return the rows and the sets of the first branches, up to a limit on their distinct programs."""
    programs, branches = set(), []
    for rows, branch in split_into_branches(sets):
        programs.add(history.backtesters[0].get_plan(branch).program)
        if len(programs) > _MAX_PROGRAMS:
            break
        branches.append((rows, branch))
    return branches


def _backtest_sets(
    history: MarketHistory, branches: list[tuple[np.ndarray, ParameterSets]]
) -> tuple[np.ndarray, BlockReturns]:
    """Return the rows of the sets in `branches` that are valid and trade, and their returns."""
    is_long = [len(market.index) >= _LONG_HISTORY for market in history.markets]
    # Markets have different checkpoints, so a block must hold several to keep their correlation.
    min_block_size = (4 if len(is_long) > 1 else 1) * BLOCK_SIZE if any(is_long) else 1
    block_starts = find_block_starts(history.times[1:], min_block_size)
    indices, branch_sets = zip(*branches, strict=True)
    accounts = []
    for backtester, uses_checkpoints in zip(history.backtesters, is_long, strict=True):
        blocks = AccountBlocks(backtester, 1, block_starts, uses_checkpoints)
        accounts.append(
            merge_results([_backtest_branch(backtester, blocks, x) for x in branch_sets], indices)
        )
    is_usable = np.all([x["is_valid"] for x in accounts], 0) & np.any([x["trades"] for x in accounts], 0)
    returns = average_accounts([BlockReturns(*x["returns"][is_usable].swapaxes(0, 1)) for x in accounts])
    return np.sort(np.concatenate(indices))[is_usable], returns


def _backtest_branch(backtester: Backtester, blocks: AccountBlocks, sets: ParameterSets) -> Results:
    names = CHECKPOINT_RESULTS if blocks.uses_checkpoints else BAR_RESULTS

    def reduce_results(batch: Results) -> Results:
        leaves, structure = jax.tree.flatten({name: batch[name] for name in names})
        sums = (blocks.sum_results(jax.tree.unflatten(structure, row)) for row in zip(*leaves, strict=True))
        with np.errstate(all="ignore"):  # Widened sets may be invalid.
            returns = np.array([x.subtract_hedge(_PRIOR_FRACTION) for x in sums])
            is_valid = is_bar_count(batch["window"]) & np.isfinite(returns).all(axis=(1, 2))
        returns[batch["ruined"] > 0, 1:] = 0.0  # A few large gains could outweigh the one loss of 100%.
        return {
            "returns": returns,
            "is_valid": is_valid & ~batch["has_invalid_order"],
            "trades": batch["trades"],
        }

    if blocks.uses_checkpoints:
        return backtester.evaluate_sets(
            sets, (*names, "trades", "ruined", *VALIDITY_RESULTS), 1, reduce_results
        )
    # One set at a time, in the program that the walk-forward record needs anyway.
    shape = schedule_jobs(backtester.placement, backtester.get_plan(sets).program, 1, True)[0]
    return backtester.evaluate_sets(
        sets, (*RUN_RESULT_NAMES, *VALIDITY_RESULTS), 1, reduce_results, shape=shape
    )
