"""A study's trial table on the host, where it grows as needed and keeps each trial in the user's terms."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.search import SearchLoop, State
from jaxbo.core.trials import PENDING, Measurement, Trials
from jaxbo.space.space import Params
from jaxbo.study.step import choose_capacity


class TrialRecord(NamedTuple):
    """One trial's exact params, which the unit cube would round, and its result.

    Attributes:
        outcomes: the numbers that the objective returned, by name; empty while the trial is pending.
        failure: why the trial failed, or `None`.
    """

    params: Params
    outcomes: dict[str, float]
    failure: str | None = None

    @classmethod
    def create_from_value(cls, problem: Problem, params: Params, value: Any) -> "TrialRecord":
        """Build the record of what the objective returned or raised. A failure needs no other outcome."""
        goal = problem.goal
        if isinstance(value, BaseException):
            return cls(params, {goal: math.nan}, f"{type(value).__name__}: {value}")
        values = value if isinstance(value, Mapping) else {goal: value}
        outcomes = {str(name): _convert_to_float(name, number) for name, number in values.items()}
        for name in problem.required_outcomes:
            if not math.isfinite(outcomes.get(name, 0.0)):
                suffix = "" if name == goal else f" for {name!r}"
                failure = f"the objective returned {outcomes[name]}{suffix}"
                return cls(params, outcomes | {goal: math.nan}, failure)
        return cls(params, dict(problem.parse_outcomes(outcomes)))


def _convert_to_float(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError):
            return float(value)
    raise ValueError(f"objective must return a number or a dict of numbers, got {value!r} for {name!r}")


class TableRow(NamedTuple):
    """A trial's record, its point on the unit cube, and its budget as a fraction of the full budget."""

    record: TrialRecord
    point: np.ndarray
    budget_fraction: float = 1.0


def are_rows_allowed(problem: Problem, rows: Sequence[TableRow]) -> np.ndarray:
    """Return a boolean for each of `rows`: whether its params satisfy the problem's `where`."""
    points = np.array([row.point for row in rows])
    return problem.are_params_allowed([row.record.params for row in rows], points)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A study's table at one moment. It copies nothing until it is read, so every trial can have one.

    The study keeps writing to the shared columns and lists, but only to append a row or to finish one. So a
    copy made at any later time can be rolled back to this moment.
    """

    search: SearchLoop
    _state: State
    _records: Sequence[TrialRecord]
    _finish_order: Sequence[int] = ()
    _finished_count: int = 0
    planned_trial_count: int = 1  # For `run_step`, so that it reuses the study's program.

    @cached_property
    def state(self) -> State:
        """The state of the pure loop, in NumPy arrays."""
        trials = self._state.trials.copy_with_capacity(self.search.trials)
        # Read after the copy, since another thread may be finishing trials.
        rows = [row for row in self._finish_order[self._finished_count :] if row < trials.used]
        trials.status[rows], trials.scores[rows] = PENDING, -np.inf
        trials.errors[rows] = trials.slacks[rows] = trials.goals[rows] = 0.0
        return self._state._replace(trials=trials)

    @cached_property
    def records(self) -> list[TrialRecord]:
        """The record of each trial, in order."""
        trials = self.state.trials
        records = list(self._records[: trials.used])
        for row in np.flatnonzero(trials.status == PENDING):
            records[row] = TrialRecord(records[row].params, {})
        return records


class HostTable:
    """The mutable table behind a study. Its columns are written in place, so keep a snapshot, not `state`.

    Changes are buffered and written together when `state` is read. Buffering is a sequence of plain
    assignments, which Ctrl-C cannot split, and an interrupted write is repeated.

    Args:
        search: its `trials` is the initial capacity.
        empty_state: the state of `search` before any trial.
        expected_count: how many trials to expect in all, if known.
    """

    def __init__(self, search: SearchLoop, empty_state: State, expected_count: int | None = None) -> None:
        self.search, self._expected_count = search, expected_count
        self._key, self._trials, self.memory = empty_state
        self.records: list[TrialRecord] = []
        self._buffered_rows: list[TableRow] = []
        self._finish_order: list[int] = []  # The number of every finished trial.
        self._written_count = 0  # How many of those the columns hold.
        self._first_row_by_capacity: dict[int, int] = {}

    def get_future_search(self, extra_count: int) -> SearchLoop:
        """Return the search whose capacity fits `extra_count` more trials. Each is compiled once."""
        if (row_count := len(self.records) + extra_count) <= self.search.trials:
            return self.search
        capacity = choose_capacity(row_count, self._expected_count, self.search.sampler)
        return replace(self.search, trials=capacity)

    def count_planned_trials(self, search: SearchLoop, added_count: int) -> int:
        """Return how many trials the program for `search`'s capacity can be expected to propose.

        `added_count` rows were evaluated elsewhere. A study that has exceeded its expected number of trials,
        or has none, is assumed to continue for a tenth of the trials that it asked for at smaller capacities.
        If it stops at once, the compilation that this assumption paid for is then a small part of its time.
        """
        capacity, expected_count = search.trials, self._expected_count
        if (first_row := self._first_row_by_capacity.get(capacity)) is None:
            key = partial(choose_capacity, expected_count=expected_count, sampler=search.sampler)
            first_row = bisect_left(range(1, capacity + 1), capacity, key=key)
            self._first_row_by_capacity[capacity] = first_row
        if expected_count is None or first_row >= expected_count:
            return max((first_row - added_count) // 10, 1)
        return max(min(expected_count, capacity) - max(first_row, added_count), 1)

    def reserve_capacity(self, extra_count: int) -> None:
        """Grow the table, if necessary, to fit `extra_count` more trials."""
        if (search := self.get_future_search(extra_count)) is not self.search:
            self.search, self._trials = search, self._trials.copy_with_capacity(search.trials)

    def append_rows(self, rows: Sequence[TableRow], memory: Any) -> None:
        """Append pending or finished rows. `memory` is the sampler's after them."""
        self.reserve_capacity(len(rows))
        records = [row.record for row in rows]
        finished = [number for number, record in enumerate(records, len(self.records)) if record.outcomes]
        self.records += records
        self._buffered_rows += rows
        self._finish_order += finished
        self.memory = memory

    def finish_row(self, number: int, record: TrialRecord) -> None:
        """Replace the record of a pending trial with its finished one."""
        self.records[number] = record
        self._finish_order += [number]

    @property
    def state(self) -> State:
        """The state of the pure loop, with every buffered change written."""
        if self._buffered_rows:
            self._trials, self._buffered_rows = self._write_new_rows(), []
        if numbers := self._finish_order[self._written_count :]:
            self._write_results(numbers)
            self._written_count = len(self._finish_order)
        return State(self._key, self._trials, self.memory)

    def take_snapshot(self, planned_trial_count: int = 1) -> Snapshot:
        """Return the table as it is now, in constant time."""
        order = self._finish_order
        return Snapshot(self.search, self.state, self.records, order, len(order), planned_trial_count)

    def _write_new_rows(self) -> Trials:
        trials, rows = self._trials, slice(self._trials.used, len(self.records))
        _, trials.points[rows], trials.budgets[rows] = zip(*self._buffered_rows, strict=True)
        trials.fingerprints[rows] = self.search.problem.space.cube.hash_points(trials.points[rows])
        trials.status[rows] = PENDING
        return trials._replace(used=np.int32(rows.stop))

    def _write_results(self, numbers: list[int]) -> None:
        problem, records = self.search.problem, [self.records[number] for number in numbers]
        columns = {
            name: np.array([math.nan if record.failure else record.outcomes[name] for record in records])
            for name in problem.required_outcomes
        }
        score, error, slack, goals = problem.convert_to_measurement(columns)
        measurement = Measurement(score, error, np.transpose(slack), np.transpose(goals))
        trials, rows = self._trials, np.array(numbers)
        trials.write_rows(rows, trials.take_rows(rows).record_results(slice(None), measurement))
