"""`Study`, the ask-and-tell interface, for objectives that the caller evaluates in any way."""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.search import Sampler, SearchLoop
from jaxbo.core.trials import PENDING
from jaxbo.numerics.sampling import check_count
from jaxbo.samplers.bayes import Bayes
from jaxbo.space.mutable_options import OptionGuard
from jaxbo.space.space import Params
from jaxbo.study.fingerprint import Fingerprint
from jaxbo.study.journal.events import Journal
from jaxbo.study.result import Result
from jaxbo.study.step import choose_capacity, choose_study_device, get_program, run_step
from jaxbo.study.table import HostTable, TableRow, TrialRecord
from jaxbo.study.warm_start import read_earlier_rows


class SpaceExhausted(ValueError):
    """Every point that the problem allows has been proposed."""


@dataclass(frozen=True)
class Trial:
    """A set of params to evaluate.

    Attributes:
        number: the trial's row in `result.trials`.
        budget: under a sampler with budgets, the one to evaluate it at.
        parent: under such a sampler, the number of the trial that this one continues.
    """

    number: int
    params: Params
    budget: float | None = None
    parent: int | None = None
    _study_id: int = field(default=0, compare=False, repr=False)


class Study:
    """A search that you drive: `ask` for a trial, evaluate it anywhere, and `tell` its value.

    Several trials may be pending at once. Use a study from one thread at a time.

    Args:
        problem: the space and the goal.
        sampler: `Bayes()` by default.
        seed: the same seed, arguments and calls give the same trials.
        trials: how many trials to expect. It is not a limit: it avoids compiling for smaller tables, and lets
            a long study use a GPU. `Grid()`, `LatinHypercube()` and a first bracket of halving are sized
            to it.
        journal: a file that records every ask and tell. If it exists, the study resumes from its trials, and
            those that were never told are in `pending`. Other processes cannot write to it until `close`.
    """

    def __init__(
        self,
        problem: Problem,
        *,
        sampler: Sampler | None = None,
        seed: int = 0,
        trials: int | None = None,
        journal: str | os.PathLike | None = None,
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be an integer of at least 0, got {seed!r}")
        expected_count = None if trials is None else check_count("trials", trials)
        sampler = Bayes() if sampler is None else sampler
        search = SearchLoop(problem, sampler, choose_capacity(1, expected_count, sampler))
        state = search.create_host_state(np.random.SeedSequence(seed).generate_state(2), expected_count)
        self.problem, self.budgets = problem, search.budgets
        self.journal = None if journal is None else Journal(journal, search, seed, state.memory)
        self.table = HostTable(search, state, expected_count)
        self.last_batch = range(0)  # The numbers of the trials that the latest call asked for or added.
        self.fingerprint: Fingerprint = None  # Of the objective, which only `optimize` knows.
        self._is_exhausted, self._max_batch_size = False, 1
        self._added_count = 0  # Of the trials that were evaluated elsewhere.
        self._id = uuid.uuid4().int  # Unlike id(), it stays valid when a trial is sent to another process.
        self._running_trials: dict[int, Trial] = {}  # By number; only those on an executor.
        if self.journal:
            self._id, history = self.journal.study_id, self.journal.history
            self.table.append_rows(history.rows, self.journal.resumed_memory)
            self._max_batch_size, self.last_batch = history.max_batch_size, history.last_batch
            self._added_count, self.fingerprint = len(history.added_numbers), history.fingerprint

    @property
    def pending(self) -> list[Trial]:
        """The trials that have been asked for and not told, in order."""
        return list(map(self.get_trial, np.flatnonzero(self.table.state.trials.status == PENDING).tolist()))

    @cached_property
    def _option_guard(self) -> OptionGuard:
        return OptionGuard()

    def ask(self, params: Mapping[str, Any] | None = None) -> Trial:
        """Return a trial that differs from every finished or pending one, or else the trial of `params`.

        A trial of `params` has the full budget. Raises `SpaceExhausted` if there is no new point.
        """
        return (self.ask_many(1) if params is None else self.ask_all([params]))[0]

    def ask_all(self, points: Iterable[Mapping[str, Any]]) -> list[Trial]:
        """Return a trial for each dict of params in `points`, at the full budget."""
        encoded = map(self.problem.encode_params, points)
        rows = [TableRow(TrialRecord(params, {}), point) for params, point in encoded]
        return list(map(self.get_trial, self.append_rows(rows)))

    def ask_many(self, count: int) -> list[Trial]:
        """Return `count` trials that are chosen together, or as many as the space still has."""
        count, table, space = check_count("count", count), self.table, self.problem.space
        table.reserve_capacity(count)
        # A shorter batch is a prefix of a longer one, which avoids compiling for its size.
        batch_size = 1 if count == 1 else max(count, self._max_batch_size)
        planned_count = self._count_planned_trials(table.search, batch_size)
        points, fractions, memory, _ = run_step(table.search, table.state, count, batch_size, planned_count)
        self._is_exhausted = not len(points)
        if self._is_exhausted:
            raise SpaceExhausted(self._describe_exhaustion())
        rows = [
            TableRow(TrialRecord(space.select_active(space.decode_values(point), point), {}), point, fraction)
            for point, fraction in zip(points, fractions, strict=True)
        ]
        return list(map(self.get_trial, self._commit_rows(rows, memory, max(count, self._max_batch_size))))

    def _count_planned_trials(self, search: SearchLoop, batch_size: int = 1) -> int:
        """Return how many trials the program for `search` and `batch_size` is expected to propose."""
        if batch_size < self._max_batch_size:  # A single trial in a study of batches, such as its last one.
            return 1
        return self.table.count_planned_trials(search, self._added_count)

    def _describe_exhaustion(self) -> str:
        if self.budgets and self.pending:
            return "no point is new and no trial can be promoted yet; tell the trials in study.pending first"
        if count := len(self.table.records):
            return f"the space is exhausted: every allowed point is among the {count} trials so far"
        return "no point was found that satisfies where; relax where, widen the ranges or pass first="

    def compute_batch_size(self, batch: int, remaining_count: int) -> int:
        """Return how many trials to ask for now, at most `batch`, when `remaining_count` are left."""
        if hasattr(sampler := self.table.search.sampler, "limit_batch_size"):
            state = self.table.state
            batch = sampler.limit_batch_size(state.memory, state.trials, batch, remaining_count)
        return min(batch, remaining_count)

    def prepare_compilation(self, search: SearchLoop) -> Callable[[], object]:
        """Return a function that compiles `ask` for a `table.get_future_search`. Any thread may call it."""
        device = choose_study_device(search, 1, self._count_planned_trials(search)).device
        return partial(get_program, search, 1, device)

    def tell(self, trial: Trial, value: Any) -> None:
        """Finish a trial with a number, or a dict of numbers that contains the goal.

        NaN, an infinity or an exception object fails the trial, and the search then avoids its params.
        """
        records, journal = self.table.records, self.journal
        # A later study of the same journal has the same id, and trials that this one lacks.
        if not isinstance(trial, Trial) or trial._study_id != self._id or trial.number >= len(records):
            raise ValueError(f"trial must come from this study's ask, got {trial!r}; otherwise use add")
        if records[number := trial.number].outcomes:
            raise ValueError(f"trial {number} has already been told; use add to record a repeated evaluation")
        self.restore_options(trial)
        record = TrialRecord.create_from_value(self.problem, records[number].params, value)
        with journal.record_result(number, record, self.fingerprint) if journal else nullcontext():
            self.table.finish_row(number, record)

    def add(self, params: Mapping[str, Any], value: Any) -> None:
        """Record a result obtained elsewhere, at the full budget, as `tell` would. It may repeat a point.

        Inactive parameters may be omitted, and are ignored if given.
        """
        params, point = self.problem.encode_params(params)
        self.append_rows([TableRow(TrialRecord.create_from_value(self.problem, params, value), point)])

    def add_all(self, earlier: Any) -> int:
        """Record the finished trials of a `Result` or of its `trials`, and return how many were added.

        Trials that are outside this space, violate `where` or exceed the full budget are skipped.
        """
        return len(self.append_rows(read_earlier_rows(self.problem, earlier, self.budgets)))

    def append_rows(self, rows: Sequence[TableRow]) -> range:
        """Append rows that the sampler did not propose, all pending or all finished; return their numbers."""
        return self._commit_rows(rows, self.table.memory, self._max_batch_size)

    def _commit_rows(self, rows: Sequence[TableRow], memory: Any, max_batch_size: int) -> range:
        """Write `rows` to the journal and then to the table, and return their numbers."""
        numbers, journal = range(start := len(self.table.records), start + len(rows)), self.journal
        if rows:
            arguments = start, rows, memory, max_batch_size, self.fingerprint
            with journal.record_rows(*arguments) if journal else nullcontext():
                self.table.append_rows(rows, memory)
                self._max_batch_size, self.last_batch = max_batch_size, numbers
                self._added_count += len(rows) if rows[0].record.outcomes else 0
        return numbers

    def result(self) -> Result:
        """Return the trials so far. Later trials do not change the returned object."""
        snapshot = self.table.take_snapshot(self._count_planned_trials(self.table.search))
        return Result(snapshot, "exhausted" if self._is_exhausted else None, self.fingerprint)

    def close(self) -> None:
        """Release the journal's lock, so that other processes can write. Leaving a `with` block does too."""
        if self.problem.space.mutable_choices:
            self._option_guard.restore_all()
        if self.journal:
            self.journal.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_trial(self, number: int) -> Trial:
        """Return the trial with this `number`, finished or not."""
        params = self.table.records[number].params
        if not self.budgets:
            return self.create_trial(number, params)
        trials = self.table.state.trials
        parent = int(trials.find_parent(number))
        return self.create_trial(number, params, trials.budgets[number], None if parent < 0 else parent)

    def create_trial(
        self, number: int, params: Params, fraction: float = 1.0, parent: int | None = None
    ) -> Trial:
        """Return a `Trial` for the objective, at `fraction` of the full budget. Nothing is recorded."""
        space, budgets = self.problem.space, self.budgets
        copied_params = space.copy_params(params)
        for name in space.mutable_choices:
            if copied_params.get(name) is params.get(name):
                self._option_guard.save_option(params.get(name))
        budget = min(budgets, key=lambda budget: abs(budget - fraction * budgets[-1]), default=None)
        return Trial(number, copied_params, budget, parent, self._id)

    def restore_options(self, trial: Trial) -> None:
        """Undo what the objective changed in the `Choice` options of `trial`. `tell` does this too.

        An option that another running trial shares is restored when the last of them finishes.
        """
        self._running_trials.pop(trial.number, None)
        shared_ids = {id(value) for other in self._running_trials.values() for value in other.params.values()}
        for name in self.problem.space.mutable_choices:
            if id(option := trial.params.get(name)) not in shared_ids:
                self._option_guard.restore_option(option)

    def mark_running(self, trial: Trial) -> None:
        """Record that another thread uses the options of `trial` until it is told."""
        if self.problem.space.mutable_choices:
            self._running_trials[trial.number] = trial
