"""Run an independent search on each training window, select its winner, and resume it from its journal.

A journal directory is named after the settings and the code that determine which trial comes next. A score
can also depend on state that no name captures, such as a global that a custom metric reads. So a resumed
search backtests every stored trial again, and restarts if any result differs.
"""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import version
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxbo
from backtest.compute.batching import ParameterSets, map_in_threads
from backtest.compute.executors import WorkerPool, serialize_job
from backtest.runs.backtester import compute_trace_digest
from backtest.runs.look_ahead import check_look_ahead
from backtest.tracing.cache_keys import compute_digest
from backtest.tuning.objective import SCORE, SCORE_ERROR, find_pareto_incumbents, select_pareto_point
from backtest.tuning.record import WalkForwardRecord, trade_window
from backtest.tuning.scoring import Outcomes, SearchProcedure, TrialGroup, build_reference_set
from jaxbo.study.journal.description import describe_problem

ProgressCallback = Callable[[int, int], None]

_RESCORING_TOLERANCE = 1e-10  # Sweeps of different widths differ by far less.
_MIN_WIDE_SWEEP_SIZE = 20_000_000  # Trials x bars, above which one wide sweep repays its compilation.
_journal_locks: dict[Path, Any] = {}


class Winner(NamedTuple):
    """The parameters that a search selected.

    Attributes:
        params: The value of every parameter, including inactive ones.
        score, sharpe: Their objective and Sharpe ratio on the whole training window.
        is_usable: False if no trial traded, avoided ruin and met the limits.
    """

    params: dict[str, Any]
    score: float
    sharpe: float
    is_usable: bool


class WindowSearch:
    """A `jaxbo.Study` on one training window. It shares no trial with any other search.

    Attributes:
        procedure: The settings of the search.
        train: The ranges of training rows.
        params: The parameters of each trial so far, including inactive ones.
        remaining_trials: The number of trials that are still to be scored.
    """

    def __init__(
        self, procedure: SearchProcedure, train: Sequence[range], seed: int, journal: Path | None = None
    ) -> None:
        self.procedure, self.train = procedure, train
        self.study = jaxbo.Study(
            procedure.problem, sampler=procedure.sampler, seed=seed, trials=procedure.trials, journal=journal
        )
        space, table = procedure.problem.space, self.study.result().table
        stored = (space.select_active(space.decode_values(x), x) for x in table.points[: table.used])
        self.params = list(map(space.completed, stored))
        self._budget_fractions = list(map(procedure.restore_budget_fraction, table.budgets[: table.used]))
        self._pending = {trial.number: trial for trial in self.study.pending}
        self.remaining_trials = procedure.trials - len(self.params) + len(self._pending)

    def group_trials(self, trials: Iterable[int] | None = None) -> list[TrialGroup]:
        """Divide the numbered `trials`, by default all so far, into groups that each run as one sweep."""
        groups: dict[Any, dict[int, ParameterSets]] = defaultdict(dict)
        for trial in range(len(self.params)) if trials is None else trials:
            sets = ParameterSets.create_from_params(self.params[trial])
            groups[self._budget_fractions[trial], sets.branch_key][trial] = sets
        return [
            TrialGroup(
                list(members), ParameterSets.create_from_parts([*members.values()]), self.train, fraction
            )
            for (fraction, _), members in groups.items()
        ]

    def ask_batch(self) -> list[TrialGroup]:
        """Return the next batch of trials. Pass every group to `tell_group` before asking again."""
        if not self._pending:
            for trial in self._propose_trials():
                self._pending[trial.number] = trial
                self.params.append(self.procedure.problem.space.fill_defaults(trial.params))
                self._budget_fractions.append(self.procedure.get_budget_fraction(trial.budget))
        # An interrupted batch runs again in full, since a sweep of another width may round differently.
        return self.group_trials(self.study.last_batch if self._pending else ())

    def _propose_trials(self) -> list[jaxbo.Trial]:
        try:
            if self.remaining_trials:
                return self.study.ask_many(
                    self.study.compute_batch_size(self.procedure.batch, self.remaining_trials)
                )
        except jaxbo.SpaceExhausted:
            if not self.params:
                raise
        self.remaining_trials = 0
        return []

    def tell_group(self, group: TrialGroup, outcomes: Outcomes) -> None:
        """Record the `outcomes` of those trials of `group` that are pending."""
        for index, number in enumerate(group.trials):
            if trial := self._pending.pop(number, None):
                self.study.tell(trial, {name: values[index] for name, values in outcomes.items()})
                self.remaining_trials -= 1

    @cached_property
    def result(self) -> jaxbo.Result:
        """The result of the finished study."""
        return self.study.result()

    @cached_property
    def scores(self) -> np.ndarray:
        """Each trial's score, or -inf unless it met the limits at the full budget."""
        trials = self.result.trials
        is_eligible = (trials.status == "done") & (np.array(self._budget_fractions) == 1)
        is_eligible &= trials.feasible if self.procedure.problem.limits else True
        return np.where(is_eligible, trials[SCORE], -np.inf)

    @cached_property
    def goals(self) -> np.ndarray:
        """Each trial's goals, signed so that higher is better, with shape (trials, goals)."""
        return np.stack([sign * self.result.trials[name] for name, sign in self.procedure.problem.goals], 1)

    @cached_property
    def incumbents(self) -> dict[int, int]:
        """For each trial that changed the best trial so far, the new best trial. Plateaus are ignored."""
        scores = self.scores
        if self.procedure.objective.other_goals:
            sharpes = self.result.trials["sharpe"].to_numpy()
            return find_pareto_incumbents(np.flatnonzero(np.isfinite(scores)), self.goals, sharpes)
        improvements = np.flatnonzero(scores > np.maximum.accumulate(np.append(-np.inf, scores[:-1])))
        return {trial: trial for trial in improvements.tolist()}

    @cached_property
    def best_trial(self) -> int:
        """The number of the best trial or, with several goals, of the selected Pareto point."""
        if self.procedure.objective.other_goals and len(front := self.result.pareto):
            return int(front.index[select_pareto_point(self.goals[front.index], front["sharpe"].to_numpy())])
        return self.result.table.find_best_row()

    @cached_property
    def winner(self) -> Winner:
        """The parameters that `procedure.choose` selects."""
        procedure, problem = self.procedure, self.procedure.problem
        use_plateau = procedure.choose == "plateau" and np.isfinite(self.scores).any()
        params = self.find_plateau() if use_plateau else self.params[self.best_trial]
        # A sampler with budgets may have scored these parameters on only part of the window.
        scored = procedure.score_sets(ParameterSets.create_from_params(params), self.train)
        outcomes = {name: values.item() for name, values in scored.items()}
        meets_limits = all(slack >= 0 for slack in problem.convert_to_measurement(outcomes).slack)
        is_usable = meets_limits and all(np.isfinite(outcomes[name]) for name, _ in problem.goals)
        return Winner(params, outcomes[SCORE], outcomes["sharpe"], is_usable)

    @cached_property
    def in_sample(self) -> WalkForwardRecord:
        """The record of the winner on the whole history. It is in sample for the final search only."""
        history = self.procedure.history
        return trade_window(history, history.rows, self.winner.params, self.winner.is_usable)

    def find_plateau(self) -> dict[str, Any]:
        """Return the parameters of the trial with the best posterior mean, given each score's standard error.

        The Gaussian process then attributes an isolated peak to noise. The standard error is that of the
        Sharpe ratio, scaled to the units of the objective.
        """
        trials, problem = self.result.trials, self.procedure.problem
        done = trials[trials.status == "done"]
        scale = np.nan_to_num(done[SCORE].std() / (done["sharpe"].std() or np.nan), nan=1.0)
        study = jaxbo.Study(problem, trials=self.procedure.trials)
        study.add_all(trials.assign(**{SCORE_ERROR: scale * trials["sharpe_error"]}))
        return problem.space.completed(study.result().recommended)


def run_searches(
    procedure: SearchProcedure,
    trains: Sequence[Sequence[range]],
    seed: int | Sequence[int],
    progress: ProgressCallback | None = None,
    workers: WorkerPool | None = None,
    journal_directory: Path | None = None,
) -> list[WindowSearch]:
    """Run a search on each training window in `trains`, and return the finished searches.

    All searches advance by one batch at a time, so that an interrupt takes effect promptly. The first trial
    of each branch of the strategy, and each winner, is checked for look-ahead.
    """
    seeds = np.random.SeedSequence(seed).generate_state(len(trains)).tolist()
    backtesters, total_trials, searches = procedure.history.backtesters, procedure.trials * len(trains), []
    checked_branches: set[Hashable] = set()

    def check_first_trials(groups: Iterable[TrialGroup]) -> None:
        for group in groups:
            checked_branches.add(group.sets.branch_key)
            check_look_ahead(backtesters, group.sets.take_rows(np.array([0])))

    with ExitStack() as resources:
        if journal_directory:  # A thread waits here for an identical call in another thread, and resumes it.
            resources.enter_context(_journal_locks.setdefault(journal_directory, threading.RLock()))
        for number, (train, search_seed) in enumerate(zip(trains, seeds, strict=True)):
            journal = journal_directory and journal_directory / f"search-{number}.jsonl"
            search = WindowSearch(procedure, train, search_seed, journal)
            resources.enter_context(search.study)
            if journal and search.params and not _has_reproducible_trials(search, workers):
                search.study.close()
                journal.unlink()
                search = WindowSearch(procedure, train, search_seed, journal)
                resources.enter_context(search.study)
            searches.append(search)
            check_first_trials(search.group_trials())  # The earlier run may have ended on look-ahead.
        while True:
            groups = _advance_searches(procedure, searches, workers)
            check_first_trials(group for group in groups if group.sets.branch_key not in checked_branches)
            remaining_trials = sum(search.remaining_trials for search in searches)
            if progress:
                progress(total_trials - remaining_trials, total_trials)
            if not remaining_trials:
                break
    for winner in map_in_threads(lambda search: search.winner, searches):
        check_look_ahead(backtesters, ParameterSets.create_from_params(winner.params))
    return searches


def _advance_searches(
    procedure: SearchProcedure, searches: Sequence[WindowSearch], workers: WorkerPool | None
) -> list[TrialGroup]:
    """Run one batch of each search, and return its groups. Only the backtests go to the `workers`."""

    def run_batch(search: WindowSearch) -> list[tuple[WindowSearch, TrialGroup]]:
        groups = search.ask_batch()
        for x in groups if workers is None else ():
            search.tell_group(x, procedure.score_sets(x.sets, x.train, x.budget_fraction, len(searches)))
        return [(search, group) for group in groups]

    pairs = [pair for batch in map_in_threads(run_batch, searches) for pair in batch]
    groups = [group for _, group in pairs]
    if workers is not None:
        for (search, group), outcomes in zip(pairs, procedure.score_groups(groups, workers), strict=True):
            search.tell_group(group, outcomes)
    return groups


def get_journal_directory(root: Path, procedure: SearchProcedure, trains: Sequence[Any], seed: int) -> Path:
    """Return the subdirectory of `root` for these searches' journals, which an identical call shares."""
    problem, objective, history = procedure.problem, procedure.objective, procedure.history
    name = compute_digest(
        describe_problem(problem, ()),
        problem.constraint and problem.constraint.trace_key,
        (objective.weights, objective.other_goals, list(objective.metrics)),
        _describe_sampler(procedure.sampler),
        [int(x) for x in (procedure.trials, procedure.batch, procedure.windows, seed)],
        trains,
        (jax.default_backend(), [version(name) for name in ("jax", "jaxlib", "numpy", "scipy")]),
        compute_trace_digest(history.backtesters, build_reference_set(problem)),
        # Rescoring would detect a change in these. They keep one run from replacing another's journals.
        (history.data_hash, *history.account_settings),
    )
    return root / "journals" / name[:16]


def _describe_sampler(value: Any) -> Any:
    """Return a sampler's settings, including the values that a schedule or other function closes over."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {x.name: _describe_sampler(getattr(value, x.name)) for x in dataclasses.fields(value)}
        return type(value).__qualname__, fields
    if isinstance(value, tuple | list):
        return list(map(_describe_sampler, value))
    return value if isinstance(value, Number | str | None) else serialize_job(value)


def _has_reproducible_trials(search: WindowSearch, workers: WorkerPool | None) -> bool:
    """Backtest the finished trials of a resumed `search` again, and return whether all results match."""
    procedure, stored = search.procedure, search.study.result().trials
    trials = np.flatnonzero(stored.status != "pending").tolist()
    if not trials:
        return True
    size = len(trials) * sum(np.prod(market.shape) for market in procedure.history.markets)
    step = len(trials) if size > _MIN_WIDE_SWEEP_SIZE else procedure.batch
    batches = (trials[first : first + step] for first in range(0, len(trials), step))
    groups = [group for batch in batches for group in search.group_trials(batch)]
    results, order = list(procedure.score_groups(groups, workers)), [x for y in groups for x in y.trials]
    actual = {name: np.concatenate([outcomes[name] for outcomes in results]) for name in results[0]}
    is_done = np.isfinite([actual[name] for name in procedure.problem.required_outcomes]).all(axis=0)
    actual[SCORE] = np.where(is_done, actual[SCORE], np.nan)
    return all(_is_close(values, stored[name].to_numpy()[order]) for name, values in actual.items())


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    magnitudes = np.abs(expected[np.isfinite(expected)])
    scale = np.median(magnitudes) if len(magnitudes) else 0.0
    return np.allclose(actual, expected, _RESCORING_TOLERANCE, _RESCORING_TOLERANCE * scale, equal_nan=True)
