"""Calling the user's objective, and detecting when it has changed or fails regardless of its params."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.search import has_trial_argument
from jaxbo.core.trials import DONE, FAILED
from jaxbo.space.mutable_options import copy_containers
from jaxbo.study.ask_tell import Study, Trial
from jaxbo.study.fingerprint import compute_fingerprint, find_difference, mask_changes

Objective = Callable[..., Any]

_MIN_STREAK_LENGTH = 5
_SIGNIFICANCE = 1e-3  # A streak less likely than this, at the failure rate before it, is checked.
_ENVIRONMENT_ERRORS = (OSError, MemoryError)  # `ConnectionError` is an `OSError`.


class ObjectiveCaller:
    """Calls `objective` once per trial, or once per batch and budget if it is vectorized.

    The *value* of a trial is what the objective returned for it, or the exception that it raised.
    """

    def __init__(self, objective: Objective, problem: Problem, is_vectorized: bool) -> None:
        if not callable(objective):
            raise ValueError(f"objective must be a function of a dict of params, got {objective!r}")
        self.objective, self._problem, self.is_vectorized = objective, problem, is_vectorized
        self._has_trial_argument = has_trial_argument(objective)

    def evaluate_trials(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Any]]:
        """Yield each trial with its value, evaluated in this thread."""
        groups = defaultdict(list)
        for trial in trials:
            groups[trial.budget if self.is_vectorized else trial.number].append(trial)
        for group in groups.values():
            call = self._bind_arguments(group)
            try:
                output = call()
            except Exception as error:
                output = error
            yield from zip(group, self.split_output(output, len(group)), strict=True)

    def evaluate_trial(self, trial: Trial) -> Any:
        """Return the value of one trial, evaluated in this thread."""
        return next(self.evaluate_trials([trial]))[1]

    def bind_trial(self, trial: Trial) -> Callable[[], Any]:
        """Return the call for one trial on an executor. It can be pickled if the objective can."""
        names = trial.params.keys() & self._problem.space.mutable_choices
        copies = {name: copy_containers(trial.params[name]) for name in names}
        return self._bind_arguments([replace(trial, params=trial.params | copies)])

    def _bind_arguments(self, trials: list[Trial]) -> Callable[[], Any]:
        """Return the call for one trial, or for several of one budget if the objective is vectorized."""
        params, budget, space = trials[0].params, trials[0].budget, self._problem.space
        if self.is_vectorized:
            params = {
                name: _stack_values([trial.params.get(name, default) for trial in trials])
                for name, default in space.decode_values(space.cube.default_point).items()
            }
        keywords = {"trial": trials if self.is_vectorized else trials[0]} if self._has_trial_argument else {}
        return partial(self.objective, params, *[] if budget is None else [budget], **keywords)

    def split_output(self, output: Any, trial_count: int) -> list[Any]:
        """Return the value of each trial, from what one call of the objective returned or raised."""
        if not self.is_vectorized or isinstance(output, BaseException):
            return [output] * trial_count
        is_named = isinstance(output, Mapping) or hasattr(output, "columns")
        items = output.items() if is_named else [(None, output)]
        columns = {name: np.asarray(column) for name, column in items}
        for name, column in columns.items():
            if column.shape[:1] != (trial_count,):
                error = ValueError(
                    f"with vectorized=True, objective must return a value for each of {trial_count} trials, "
                    f"got shape {column.shape} for {name or 'its result'}"
                )
                return [error] * trial_count
        if not is_named:
            return list(columns[None])
        names = [name for name, column in columns.items() if column.ndim == 1 and column.dtype.kind in "biuf"]
        return [{name: columns[name][row] for name in names} for row in range(trial_count)]


def _stack_values(values: list[Any]) -> np.ndarray:
    """Stack numbers and arrays. Other options stay the original objects, in an object array."""
    if len(set(map(type, values))) == 1 and isinstance(values[0], int | float | np.ndarray):
        return np.array(values)
    return np.fromiter(values, object, len(values))


class ObjectiveProbe:
    """Keeps the objective's fingerprint in `study`, and evaluates diagnostic trials that are not recorded.

    Args:
        evaluate: returns the value of one trial, in this thread or on the executor.

    Attributes:
        initial_fingerprint: that of the objective before it has run.
        changed_names: the path to the first value that differs from the journal's fingerprint, or `None`.
    """

    def __init__(self, study: Study, objective: Objective, evaluate: Callable[[Trial], Any]) -> None:
        space: Any = study.problem.space
        options = {name: space.parameters[space.names.index(name)].options for name in space.mutable_choices}
        self.study, self._evaluate = study, evaluate
        self._compute_fingerprint = partial(compute_fingerprint, objective, options)
        self.initial_fingerprint = self._compute_fingerprint()
        self.changed_names = find_difference(study.fingerprint, self.initial_fingerprint)
        if study.fingerprint is None or self.changed_names is not None:
            study.fingerprint = self.initial_fingerprint

    def mask_mutable_state(self) -> None:
        """Exclude from the fingerprint what the objective has changed by running, such as a counter."""
        self.study.fingerprint = mask_changes(self.study.fingerprint, self._compute_fingerprint())

    def evaluate_trial(self, trial: Trial) -> Any:
        """Return the value of `trial` without recording it. No other trial may be running."""
        value = self._evaluate(trial)
        self.study.restore_options(trial)
        return value


class OutageDetector:
    """Tracks the current streak of exceptions, to detect an outage such as a lost connection.

    A streak is an outage if a trial that once succeeded now raises too.
    """

    def __init__(self, probe: ObjectiveProbe) -> None:
        self._probe, self._journal = probe, probe.study.journal
        status = probe.study.table.state.trials.status
        done_numbers = np.flatnonzero(status == DONE).tolist()
        self._last_success = max(done_numbers, default=None)
        self._success_count, self._failure_count = len(done_numbers), int(np.sum(status == FAILED))
        self._streak: dict[int, Exception] = {}  # By trial number.

    def record_trial(self, number: int, value: Any, is_done: bool) -> None:
        """Count a finished trial, for which the objective returned or raised `value`."""
        if is_done:
            self._reset_failure_count()
            self._last_success, self._success_count = number, self._success_count + 1
        elif isinstance(value, Exception):
            self._streak[number] = value

    @property
    def is_suspected(self) -> bool:
        """Whether the streak is too long for chance, so that no trial should start before `check_streak`."""
        length = len(self._streak)
        return self._last_success is not None and length >= _MIN_STREAK_LENGTH and self._is_improbable(length)

    def _is_improbable(self, streak_length: int) -> bool:
        """Return whether so long a streak is improbable at the failure rate before it."""
        failure_rate = (self._failure_count + 1) / (self._failure_count + self._success_count + 2)
        return failure_rate**streak_length < _SIGNIFICANCE

    def check_streak(self, is_final: bool) -> None:
        """Raise the objective's error if the streak is an outage. No trial may be running.

        If no trials remain (`is_final`), a shorter streak with an `OSError` or a `MemoryError` is checked.
        One that intermittent failures could explain is only reopened in the journal, and nothing is raised.
        """
        # After a timeout, the check could wait for a worker that never becomes free.
        errors = [error for error in self._streak.values() if not isinstance(error, TimeoutError)]
        has_environment_error = any(isinstance(error, _ENVIRONMENT_ERRORS) for error in errors)
        is_due = self.is_suspected or (is_final and has_environment_error)
        is_significant = self._is_improbable(len(self._streak) + 1)  # If the check fails too.
        if not is_due or self._last_success is None or not (is_significant or self._journal):
            return
        error = self._probe.evaluate_trial(self._probe.study.get_trial(self._last_success))
        # Repeating a trial can raise a different error, such as `FileExistsError` for its output directory.
        is_recurring = type(error) in map(type, self._streak.values())
        if is_recurring or isinstance(error, ConnectionError | TimeoutError):
            self.reopen_streak()
            if is_significant:
                error.add_note(
                    f"The search stopped: {len(self._streak)} consecutive trials raised, and so did trial "
                    f"{self._last_success}, which had succeeded. The error does not depend on the params."
                )
                raise error
        self._reset_failure_count()

    def reopen_streak(self) -> None:
        """Make the streak's trials pending in the journal, so that resuming runs them again."""
        if self._journal and self._streak:
            self._journal.reopen_trials(list(self._streak))

    def _reset_failure_count(self) -> None:
        self._failure_count += len(self._streak)
        self._streak = {}
