"""A `jaxbo.Study` that is synchronised with an Optuna study."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from jaxbo.core.problem import Problem
from jaxbo.gp.model import Fixed
from jaxbo.optuna.distributions import create_converter
from jaxbo.optuna.history import History
from jaxbo.samplers.bayes import Bayes
from jaxbo.space.space import Params
from jaxbo.study.ask_tell import SpaceExhausted, Study, Trial

_MAX_PLACEHOLDER_TRIALS = 64
# A study cannot delete a pending trial that was never run. It is rebuilt without such orphans once it has
# grown by this fraction, so the amortised cost for each trial is constant.
_REBUILD_GROWTH = 1 / 8


class ProblemSignature(NamedTuple):
    """The search space and constraints of a `StudyAdapter`. A change in them requires a new adapter."""

    space: dict[str, BaseDistribution]
    constraint_names: list[str]
    is_partial: bool  # Other parameters vary too, so the same point may give another value.

    @classmethod
    def create_from_history(
        cls, history: History, space: Mapping[str, BaseDistribution]
    ) -> "ProblemSignature":
        """Return the signature for modelling `space` in the study that `history` summarises."""
        return cls(
            dict(space), sorted(history.constraint_names), bool(history.parameter_names - space.keys())
        )


class StudyAdapter:
    """Tells a `jaxbo.Study` the trials in `history`, and converts its proposals to Optuna's params."""

    def __init__(self, history: History, signature: ProblemSignature, seed: int, deterministic: bool) -> None:
        self.signature, self._history, self._seed = signature, history, seed
        converters = {name: create_converter(distribution) for name, distribution in signature.space.items()}
        names = sorted(converters, key=lambda name: (repr(converters[name].parameter), name))
        self._columns = [(f"x{index}", name, converters[name]) for index, name in enumerate(names)]
        self._sampler = Bayes(
            initial=1, noise=Fixed(0.0) if deterministic and not signature.is_partial else None
        )
        self._allows_repeats = signature.is_partial
        self._proposed: dict[int, Params] = {}  # By Optuna's trial number, in its units.
        self._reset_study()

    def _reset_study(self) -> None:
        problem = Problem(
            {column: converter.parameter for column, _, converter in self._columns},
            minimize=self._history.goals,
            at_most=dict.fromkeys(self.signature.constraint_names, 0.0),
            noisy=self._allows_repeats,
        )
        self._study = Study(problem, sampler=self._sampler, seed=self._seed)
        self._pending: dict[int, tuple[Params, Trial]] = {}
        self._told_count, self._rebuild_at = 0, math.inf

    def suggest_params(self, number: int) -> Params:
        """Return params for Optuna's trial `number` that differ from those of the other running trials."""
        if len(self._history.finished) >= self._rebuild_at:
            self._reset_study()
        try:
            self._synchronize_trials()
            for other in self._list_unsampled_trials(number):
                self._propose_params(other)
            return dict(self._propose_params(number))
        except SpaceExhausted:
            if self._allows_repeats:
                raise
            # Optuna has asked for more trials than the space has points.
            self._allows_repeats = True
            self._reset_study()
            return self.suggest_params(number)

    def _list_unsampled_trials(self, number: int) -> list[int]:
        """Return the numbers of earlier running trials whose params are not in the storage yet.

        Their workers see the same history, and will choose much as this one would. So each is given the
        point that it is likely to take, and workers that ask at the same moment get different ones.
        """
        return [
            trial.number
            for trial in self._history.running
            if trial.number != number
            and (trial.number < number or trial.params)
            and not trial.params.keys() >= self.signature.space.keys()
        ][-_MAX_PLACEHOLDER_TRIALS:]

    def _propose_params(self, number: int) -> Params:
        if number not in self._pending:
            trial = self._study.ask()
            params = {
                name: converter.convert_to_optuna(trial.params[column])
                for column, name, converter in self._columns
            }
            self._proposed[number], self._pending[number] = params, (self._convert_from_optuna(params), trial)
        return self._proposed.get(number, {})  # An enqueued trial may have all its params already.

    def _synchronize_trials(self) -> None:
        history = self._history
        for finished in history.finished[self._told_count :]:
            # One that ended before it drew any parameter says nothing of the point proposed for it.
            point = self._get_point(finished) if finished.params else None
            if trial := self._ensure_pending_trial(finished.number, point):
                self._study.tell(trial, history.get_outcomes(finished))
            self._pending.pop(finished.number, None)
            self._told_count += 1
        for running in history.running:
            if running.number not in self._pending or running.params.keys() >= self.signature.space.keys():
                self._ensure_pending_trial(running.number, self._get_point(running))

    def _ensure_pending_trial(self, number: int, point: Params | None) -> Trial | None:
        """Return the pending trial for Optuna's trial `number`, creating it unless one exists at `point`."""
        if number in self._pending and self._pending[number][0] != point:
            del self._pending[number]
            self._rebuild_at = min(self._rebuild_at, (1 + _REBUILD_GROWTH) * len(self._history.finished))
        if point is None:
            return None
        if number not in self._pending:
            self._pending[number] = point, self._study.ask(point)
        return self._pending[number][1]

    def _get_point(self, trial: FrozenTrial) -> Params | None:
        """Return the trial's actual or proposed params; `None` if they are unknown or outside the space."""
        params = self._proposed.get(trial.number, {}) | trial.params
        if not params.keys() >= self.signature.space.keys():
            return None
        point = self._convert_from_optuna(params)
        return None if None in point.values() else point

    def _convert_from_optuna(self, params: Mapping[str, Any]) -> Params:
        return {
            column: converter.convert_from_optuna(params[name]) for column, name, converter in self._columns
        }
