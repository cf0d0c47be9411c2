"""The trial budget of one `optimize` call, and the rules that stop it early."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from jaxbo.core.trials import DONE, EMPTY
from jaxbo.drivers.objective import ObjectiveProbe, OutageDetector
from jaxbo.numerics.sampling import check_count
from jaxbo.study.ask_tell import SpaceExhausted, Trial
from jaxbo.study.result import Result

# A gain is an improvement if it is this fraction of the distance from the median early trial to the best one.
_MIN_IMPROVEMENT, _EARLY_TRIAL_COUNT = 1e-3, 10
_MAX_FAILURES = 10  # With no success after so many trials, the objective probably has a bug.
_MAX_RETRIES = 3  # With fewer, external kills would too often be attributed to a trial.


class Crashed(RuntimeError):
    """The failure of a trial that repeatedly kills its process. Journals store this class's name."""


def check_seconds(name: str, seconds: float | None) -> None:
    """Raise `ValueError` unless the argument called `name` is a positive number or `None`."""
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
        raise ValueError(f"{name} must be a positive number, got {seconds!r}")


@dataclass(frozen=True)
class StoppingRules:
    """The arguments of `optimize` that end a search early. The clock starts at construction."""

    seconds: float | None
    target: float | None
    patience: int | None
    callback: Callable[[Result], Any] | None
    start_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        check_seconds("seconds", self.seconds)
        if self.target is not None and not (isinstance(self.target, Real) and math.isfinite(self.target)):
            raise ValueError(f"target must be a finite number, got {self.target!r}")
        if self.patience is not None:
            check_count("patience", self.patience)
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function that takes a Result, got {self.callback!r}")

    def find_reason(self, result: Result, added_count: int) -> str | None:
        """Return the rule that is met, if any. The first `added_count` trials are from `earlier`."""
        if self.callback is not None and self.callback(result):
            return "callback"
        if self.target is not None and result.scores.max() >= result.problem.sign * self.target:
            return "target"
        if self.patience is not None:
            # A trial at a lower budget cannot be an improvement, so it does not count towards `patience`.
            is_full_budget = result.table.filter_by_budget(1.0).status[: result.table.used] != EMPTY
            if _has_stalled(result.scores[is_full_budget], self.patience, is_full_budget[:added_count].sum()):
                return "patience"
        if self.seconds is not None and time.monotonic() - self.start_time >= self.seconds:
            return "seconds"
        return None


def _has_stalled(scores: np.ndarray, window_size: int, added_count: int) -> bool:
    """Return whether the last `window_size` scores, all after the added trials, brought no improvement."""
    previous = scores[:-window_size]
    if len(previous) < added_count or not np.isfinite(previous).any():
        return False
    baseline = np.median(scores[np.isfinite(scores)][:_EARLY_TRIAL_COUNT])
    return bool(scores.max() - previous.max() <= _MIN_IMPROVEMENT * (scores.max() - baseline))


class TrialBudget:
    """Asks `probe.study` for up to `trial_count` trials, less those that its journal already holds.

    Args:
        first: params to try before any others, each with its point on the unit cube.
        added_numbers: the trials that were evaluated elsewhere, which do not count.
        report_progress: called with the result so far and the number of finished trials.

    Attributes:
        retry_trials: the trials that an earlier process left pending, and that have a retry left.
    """

    def __init__(
        self,
        probe: ObjectiveProbe,
        stopping: StoppingRules,
        trial_count: int,
        first: list[tuple[Mapping[str, Any], np.ndarray]],
        added_numbers: Sequence[int],
        report_progress: Callable[[Result, int], None] | None,
    ) -> None:
        self.study = study = probe.study
        self._probe, self._stopping, self._report_progress = probe, stopping, report_progress
        self._retry_counts = study.journal.history.retry_counts if study.journal else Counter()
        for trial in study.pending:
            if self._retry_counts[trial.number] >= _MAX_RETRIES:
                study.tell(trial, Crashed(f"the process died {_MAX_RETRIES + 1} times while this trial ran"))
        self.retry_trials, self._outage = study.pending, OutageDetector(probe)
        table = study.table.state.trials
        numbers = np.delete(np.arange(table.used), list(added_numbers))
        # A point that is listed twice in `first` is tried twice.
        tried_counts, self._first = Counter(table.fingerprints[numbers].tolist()), []
        for params, point in first:
            tried_counts[key := int(study.problem.space.cube.hash_points(point))] -= 1
            self._first += [params] if tried_counts[key] < 0 else []
        self._trial_count, self._added_count = trial_count, len(added_numbers)
        self._asked_count, self._finished_count = len(numbers), len(numbers) - len(self.retry_trials)
        self.has_success, self._is_state_masked = bool((table.status[numbers] == DONE).any()), False
        self._first_error: Exception | None = None
        self._stop_reason: str | None = None
        if report_progress:
            report_progress(study.result(), self._finished_count)

    @property
    def remaining_count(self) -> int:
        """How many more trials may be asked for now. It is zero while an outage is suspected."""
        is_broken = self._first_error and not self.has_success and self._finished_count >= _MAX_FAILURES
        is_paused = self._stop_reason or is_broken or self._outage.is_suspected
        return 0 if is_paused else max(self._trial_count - self._asked_count, 0)

    def is_last_retry(self, trial: Trial) -> bool:
        """Return whether `trial` must run alone, so that a crash is attributed to no other trial."""
        return self._retry_counts[trial.number] == _MAX_RETRIES - 1

    def begin_retry(self, trial: Trial) -> Trial:
        """Count a retry of one of `retry_trials`, and return it. Call this just before it runs."""
        if self.study.journal:
            self.study.journal.record_retry(trial.number)
        return trial

    def check_outage(self) -> None:
        """Raise the objective's error if it does not depend on the params. No trial may be running."""
        self._outage.check_streak(is_final=self._asked_count >= self._trial_count)

    def choose_batch_size(self, max_size: int) -> int:
        """Return how many trials to ask for next."""
        count = self.remaining_count
        return min(max_size, count) if self._first else self.study.compute_batch_size(max_size, count)

    def ask_trials(self, count: int) -> list[Trial]:
        """Return up to `count` trials; none if the space is exhausted, at least until pending ones finish."""
        try:
            trials = self.study.ask_all(self._first[:count]) if self._first else self.study.ask_many(count)
        except SpaceExhausted:
            if not self._asked_count and not self._added_count:
                raise
            if self._finished_count == self._asked_count:
                self._stop_reason = "exhausted"
            return []
        self._first, self._asked_count = self._first[count:], self._asked_count + len(trials)
        return trials

    def record_value(self, trial: Trial, value: Any) -> None:
        """Finish `trial` with what the objective returned or raised."""
        error = value if isinstance(value, Exception) else None
        if not self._is_state_masked:
            self.study.restore_options(trial)
            self._probe.mask_mutable_state()
            self._is_state_masked = error is None  # It may have raised before changing its state.
        try:
            self.study.tell(trial, value)
        except ValueError as value_error:
            # A non-numeric value is a bug to report at once, unless that would lose successful trials.
            if not self.has_success:
                raise
            self.study.tell(trial, value_error)
        self._finished_count += 1
        self._first_error = self._first_error or error
        is_done = not self.study.table.records[trial.number].failure
        self.has_success |= is_done
        self._outage.record_trial(trial.number, value, is_done)

    def apply_stopping_rules(self) -> None:
        """Report progress, and stop asking for trials if a stopping rule is met."""
        result = self.study.result()
        if self._report_progress:
            self._report_progress(result, self._finished_count)
        if self._finished_count and not self._stop_reason:
            self._stop_reason = self._stopping.find_reason(result, self._added_count)

    def store_fingerprint(self) -> None:
        """Mask the objective's state that only later trials changed, in the journal too."""
        if self._is_state_masked:
            self._probe.mask_mutable_state()
            if self.study.journal:
                self.study.journal.record_fingerprint(self.study.fingerprint)

    def get_result(self) -> Result:
        """Return the final result. If no trial succeeded, raise the objective's first error instead."""
        result = self.study.result()
        if self.has_success or not self._asked_count or (self._added_count and not self._first_error):
            return replace(result, stopped=self._stop_reason or "trials")
        self._outage.reopen_streak()
        if self._first_error:
            raise self._first_error
        error = ValueError(f"every trial failed; the first failure was: {result.trials.failure.iloc[0]}")
        if journal := self.study.journal:
            error.add_note(f"The journal {journal.path} keeps these failures; delete it to restart.")
        raise error
