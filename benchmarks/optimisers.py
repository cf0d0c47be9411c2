"""jaxbo and Optuna behind one interface. Each imports its library only when it is created."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from benchmarks.problems import Column, Task, sample_points

SHARED_POINTS = 10


class Optimiser(Protocol):
    def add(self, point: np.ndarray, value: float) -> None: ...
    def ask(self) -> np.ndarray: ...
    def tell(self, value: float) -> None: ...


def _build_space(
    columns: list[Column], real: Callable, integer: Callable, category: Callable
) -> dict[str, Any]:
    """The columns by name, in a library's own three kinds of parameter."""

    def parameter(column: Column) -> Any:
        if column is None:
            return real(0, 1)
        return integer(column[0], column[-1]) if isinstance(column, range) else category(column)

    return {f"x{index:03}": parameter(column) for index, column in enumerate(columns)}


class Jaxbo:
    """`Study` with its defaults, and no hint of the number of trials."""

    def __init__(self, columns: list[Column], seed: int) -> None:
        import jaxbo

        self.space = _build_space(columns, jaxbo.Float, jaxbo.Int, jaxbo.Choice)
        self.study = jaxbo.Study(jaxbo.Problem(self.space, minimize="value"), seed=seed)

    def add(self, point: np.ndarray, value: float) -> None:
        self.study.add(dict(zip(self.space, point, strict=True)), value)

    def ask(self) -> np.ndarray:
        self.trial = self.study.ask()
        return np.array([self.trial.params[name] for name in self.space])

    def tell(self, value: float) -> None:
        self.study.tell(self.trial, value)


class Optuna:
    """`GPSampler`, optionally told that the objective has no noise; or `ours` in its place."""

    def __init__(
        self, columns: list[Column], seed: int, deterministic: bool = False, ours: bool = False
    ) -> None:
        import warnings

        import greenlet  # noqa: F401  Without it Optuna falls back to a slower acquisition search.
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        self.create_trial = optuna.trial.create_trial
        kinds = optuna.distributions
        self.space = _build_space(
            columns, kinds.FloatDistribution, kinds.IntDistribution, kinds.CategoricalDistribution
        )
        kind = import_module("jaxbo.optuna").JaxboSampler if ours else optuna.samplers.GPSampler
        sampler = kind(seed=seed, deterministic_objective=deterministic)
        self.study = optuna.create_study(sampler=sampler)

    def add(self, point: np.ndarray, value: float) -> None:
        params = {
            name: kind.to_external_repr(x)
            for (name, kind), x in zip(self.space.items(), point.tolist(), strict=True)
        }
        self.study.add_trial(self.create_trial(params=params, distributions=self.space, value=value))

    def ask(self) -> np.ndarray:
        self.trial = self.study.ask(self.space)
        params = self.trial.params
        return np.array([params[name] for name in self.space])

    def tell(self, value: float) -> None:
        self.study.tell(self.trial, value)


def create_optimiser(name: str, columns: list[Column], seed: int) -> Optimiser:
    if name == "jaxbo":
        return Jaxbo(columns, seed)
    if name == ADAPTER:
        return Optuna(columns, seed, ours=True)
    return Optuna(columns, seed, deterministic=PEERS[name])


ADAPTER = "jaxbo-in-optuna"
# The peer's two documented settings for these objectives. Every table compares us with the better one.
PEERS = {"optuna": False, "optuna-deterministic": True}


def get_environment(name: str) -> dict[str, str]:
    """Return an optimiser's environment variables: one thread for the peer, as its documentation advises."""
    return {"OMP_NUM_THREADS": "1"} if name in PEERS else {}


def add_initial_points(
    optimiser: Optimiser, task: Task, seed: int, count: int = SHARED_POINTS
) -> list[float]:
    """Tell the optimiser `count` random points, the same for every optimiser, and return their values."""
    # Another stream than the optimiser's own, or its random candidates would repeat these points.
    points, values = sample_points(np.random.default_rng([seed, 1]), count, task.columns), []
    for point in points:
        values.append(task.function(point))
        optimiser.add(point, values[-1])
    return values


def compute_final_regret(optimiser: Optimiser, task: Task, seed: int, trials: int) -> float:
    values = add_initial_points(optimiser, task, seed)
    while len(values) < trials:
        values.append(task.function(optimiser.ask()))
        optimiser.tell(values[-1])
    return min(values) - task.minimum
