"""`JaxboSampler`, which implements Optuna's sampler interface with `jaxbo.Bayes`."""

import logging
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from jaxbo.optuna.history import History, drop_constants
from jaxbo.optuna.study_adapter import ProblemSignature, StudyAdapter

_logger = logging.getLogger("optuna.jaxbo")  # So that Optuna's handler and verbosity apply.


@dataclass
class _StudyCache:
    """The sampler's state for one study. All of it can be rebuilt from the storage."""

    history: History
    adapter: StudyAdapter | None = None
    warned_names: set[str] = field(default_factory=set)


class JaxboSampler(BaseSampler):
    """`jaxbo.Bayes`, with the arguments of Optuna's `GPSampler`.

    It models the parameters that every complete trial drew from one distribution, and avoids
    running and failed trials. A pruned trial counts as the final value estimated from its reports. It
    supports several objectives and `trial.set_constraint`.

    Args:
        seed: the same seed gives the same serial study. Workers on one storage may share it.
        independent_sampler: for the first trials, and for parameters that are conditional or change their
            range. By default these are drawn at random.
        n_startup_trials: how many trials must be complete, or pruned after a report, before the model
            takes over.
        deterministic_objective: the model assumes no noise, and does not learn it.
        constraints_func: gives numbers for a finished trial, which is feasible if none is above zero.
        warn_independent_sampling: log once each parameter that the model leaves to `independent_sampler`.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        independent_sampler: BaseSampler | None = None,
        n_startup_trials: int = 10,
        deterministic_objective: bool = False,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
        warn_independent_sampling: bool = True,
    ) -> None:
        seed = _generate_seed() if seed is None else seed
        for name, value in (("seed", seed), ("n_startup_trials", n_startup_trials)):
            if not isinstance(value, Integral) or value < 0:
                raise ValueError(f"{name} must be a non-negative integer, got {value!r}")
        if not isinstance(independent_sampler, BaseSampler | None):
            raise ValueError(
                f"independent_sampler must be a sampler from optuna.samplers, got {independent_sampler!r}"
            )
        if not (constraints_func is None or callable(constraints_func)):
            raise ValueError(
                f"constraints_func must be a function of a finished trial, got {constraints_func!r}"
            )
        self._seed = int(seed)
        self._independent, self._startup_trial_count = independent_sampler, n_startup_trials
        self._deterministic, self._warn = deterministic_objective, warn_independent_sampling
        # Only Optuna's own samplers may store these constraints with a trial. This one does nothing else.
        self._constraints = constraints_func and TPESampler(constraints_func=constraints_func)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_studies")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock = threading.Lock()
        self._studies: WeakKeyDictionary[optuna.Study, _StudyCache] = WeakKeyDictionary()

    @contextmanager
    def _lock_cache(self, study: optuna.Study) -> Iterator[_StudyCache]:
        """Yield the study's updated cache under the lock. An exception discards it, as it may be partial."""
        with self._lock:
            study = _unwrap_study(study)
            cache = self._studies.pop(study, None) or _StudyCache(History(study))
            cache.history.update(study)
            yield cache
            self._studies[study] = cache

    def _is_ready(self, history: History) -> bool:
        return (
            history.complete_count + history.reported_pruned_count >= self._startup_trial_count
            and history.has_variation
        )

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        with self._lock_cache(study) as cache:
            return dict(cache.history.space)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        space = drop_constants(search_space)
        with self._lock_cache(study) as cache:
            if space and self._is_ready(cache.history):
                signature = ProblemSignature.create_from_history(cache.history, space)
                if cache.adapter is None or cache.adapter.signature != signature:
                    cache.adapter = StudyAdapter(cache.history, signature, self._seed, self._deterministic)
                return cache.adapter.suggest_params(trial.number)
        if self._independent is not None:
            # It may read the params and attributes that the trial has so far, as Optuna calls it in turn.
            return {}
        return {
            name: self._sample_parameter(study, trial, name, distribution)
            for name, distribution in space.items()
        }

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        cache = self._studies.get(_unwrap_study(study))
        if self._warn and cache and self._is_ready(cache.history) and param_name not in cache.warned_names:
            cache.warned_names.add(param_name)
            _logger.warning(
                "JaxboSampler does not model %r, since some trials omit it or change its range. Suggest "
                "it with one range in every trial, or pass independent_sampler=optuna.samplers.TPESampler(). "
                "warn_independent_sampling=False hides this message.",
                param_name,
            )
        return self._sample_parameter(study, trial, param_name, param_distribution)

    def _sample_parameter(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        sampler = self._independent
        if sampler is None:
            # A stream for each trial, or workers with one seed would all begin with the same points.
            seed_sequence = np.random.SeedSequence(
                self._seed, spawn_key=(trial.number, zlib.crc32(name.encode()))
            )
            sampler = RandomSampler(int(seed_sequence.generate_state(1)[0]))
        return sampler.sample_independent(study, trial, name, distribution)

    def reseed_rng(self) -> None:
        self._seed = _generate_seed()
        if self._independent is not None:
            self._independent.reseed_rng()

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if self._independent is not None:
            self._independent.before_trial(study, trial)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        for sampler in filter(None, (self._constraints, self._independent)):
            sampler.after_trial(study, trial, state, values)


def _generate_seed() -> int:
    return int(np.random.SeedSequence().generate_state(1)[0])


def _unwrap_study(study: optuna.Study) -> optuna.Study:
    """Return the study behind the per-bracket view that `HyperbandPruner` creates on every call.

    Optuna has no public accessor for it. Without it, the model would be rebuilt for each trial.
    """
    return getattr(study, "_study", study)
