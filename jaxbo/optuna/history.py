"""An incremental summary of an Optuna study's trials, which reads each finished trial once."""

import math
from bisect import bisect_left
from collections import defaultdict

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState


class History:
    """The trials of one Optuna study, and the search space that they have in common.

    Outcomes are named "goal 0", "limit memory" and so on, and lower is better in each.

    Attributes:
        finished: complete, failed and pruned trials, in the order that they were found.
        space: the parameters that every complete trial drew from one distribution of several values.
        parameter_names: the parameters that any complete trial drew from several values.
        reported_pruned_count: the number of pruned trials with an intermediate value.
        has_variation: whether two complete trials differ in an outcome. Until then there is nothing to model.
    """

    def __init__(self, study: optuna.Study) -> None:
        self._signs = [1 if direction == StudyDirection.MINIMIZE else -1 for direction in study.directions]
        self.goals = [f"goal {index}" for index in range(len(self._signs))]
        self.constraint_names: set[str] = set()
        self.finished: list[FrozenTrial] = []
        self.running: list[FrozenTrial] = []
        self.space: dict[str, BaseDistribution] = {}
        self.parameter_names: set[str] = set()
        self.complete_count, self.reported_pruned_count, self.has_variation = 0, 0, False
        # By step: what each complete trial reported there, and its final value.
        self._curves: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
        self._minima: dict[str, float] = {}
        self._unfinished_numbers: list[int] = []
        self._trial_count = 0

    def update(self, study: optuna.Study) -> None:
        """Read the trials that are new, or were unfinished at the last update."""
        trials = study.get_trials(deepcopy=False)
        count = trials[-1].number + 1 if trials else 0
        numbers, self._unfinished_numbers, self.running = (
            [*self._unfinished_numbers, *range(self._trial_count, count)],
            [],
            [],
        )
        self._trial_count = count
        for number in numbers:
            # A database may show a trial before another process has committed an earlier one.
            trial = trials[bisect_left(trials, number, key=lambda trial: trial.number)]
            if trial.number == number and trial.state.is_finished():
                self._add_finished_trial(trial)
                continue
            self._unfinished_numbers.append(number)
            if trial.number == number and trial.state == TrialState.RUNNING:
                self.running.append(trial)

    def _add_finished_trial(self, trial: FrozenTrial) -> None:
        self.finished.append(trial)
        self.reported_pruned_count += trial.state == TrialState.PRUNED and bool(trial.intermediate_values)
        if trial.state != TrialState.COMPLETE:
            return
        for step, report in trial.intermediate_values.items():
            if math.isfinite(report) and math.isfinite(trial.values[0]):
                self._curves[step].append((report, trial.values[0]))
        distributions = drop_constants(dict(sorted(trial.distributions.items())))
        previous_space = self.space if self.complete_count else distributions
        self.space = {
            name: previous_space[name]
            for name in previous_space
            if distributions.get(name) == previous_space[name]
        }
        self.parameter_names.update(distributions)
        self.complete_count += 1
        outcomes = self._read_outcomes(trial)
        self.constraint_names.update(outcomes.keys() - self.goals)
        for name, value in outcomes.items():
            if math.isfinite(value):
                self.has_variation |= self._minima.setdefault(name, value) != value
                self._minima[name] = min(self._minima[name], value)

    def _read_outcomes(self, trial: FrozenTrial) -> dict[str, float]:
        goals = zip(self.goals, self._signs, trial.values, strict=True)
        return {goal: sign * value for goal, sign, value in goals} | _read_constraints(trial)

    def _estimate_final_value(self, trial: FrozenTrial) -> float:
        """Estimate a pruned trial's final value from its z-score among the complete trials' reports.

        The estimate is never better than the best complete trial, and is NaN if none reported at its steps.
        """
        reports = trial.intermediate_values
        shared_steps = [step for step in reports if step in self._curves]
        if not shared_steps or not all(
            math.isfinite(reports[step]) for step in (max(shared_steps), max(reports))
        ):
            return math.nan
        reports_at_step, final_values = np.transpose(self._curves[max(shared_steps)])
        slope = (
            final_values.std() / reports_at_step.std()
            if np.ptp(reports_at_step) and np.ptp(final_values)
            else 1.0
        )
        value = final_values.mean() + slope * (reports[max(shared_steps)] - reports_at_step.mean())
        return max(self._signs[0] * float(value), self._minima[self.goals[0]])

    def get_outcomes(self, trial: FrozenTrial) -> dict[str, float]:
        """Return a finished trial's outcomes for `Study.tell`, which treats NaN or infinity as a failure.

        An infinitely good number counts as the best finite one. A constraint that a complete trial never set
        is met, as in Optuna.
        """
        defaults = dict.fromkeys(sorted(self.constraint_names), 0.0)
        if trial.state == TrialState.COMPLETE:
            outcomes = defaults | self._read_outcomes(trial)
        elif trial.state == TrialState.PRUNED and self.constraint_names <= _read_constraints(trial).keys():
            outcomes = dict.fromkeys(self.goals, self._estimate_final_value(trial)) | _read_constraints(trial)
        else:
            outcomes = defaults | dict.fromkeys(self.goals, math.nan)
        for name in [name for name, value in outcomes.items() if value == -math.inf]:
            outcomes[name] = min(self._minima.get(name, math.inf), defaults.get(name, math.inf))
        return outcomes


def drop_constants(space: dict[str, BaseDistribution]) -> dict[str, BaseDistribution]:
    """Return `space` without the distributions that have a single value."""
    return {name: distribution for name, distribution in space.items() if not distribution.single()}


def _read_constraints(trial: FrozenTrial) -> dict[str, float]:
    return {f"limit {name}": float(value) for name, value in trial.constraints.items()}
