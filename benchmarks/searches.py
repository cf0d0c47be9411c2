"""Workloads for `jaxbo`. Each prepares its inputs, untimed, and returns the call to time."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import jax
import numpy as np

import jaxbo
from jaxbo.kernels import Fixed, Matern52


def evaluate_dixon_price(params: dict):
    """Dixon and Price's valley, which no default was tuned on. It takes Python's numbers or JAX's."""
    x = [5 * params[name] - 2 for name in sorted(params)]
    return (x[0] - 1) ** 2 + sum(i * (2 * b**2 - a) ** 2 for i, (a, b) in enumerate(pairwise(x), 2))


def make_problem(dimensions: int) -> jaxbo.Problem:
    return jaxbo.Problem(dict.fromkeys(list_parameter_names(dimensions), jaxbo.Float(0, 1)), minimize="value")


def list_parameter_names(dimensions: int) -> list[str]:
    return [f"x{index:03}" for index in range(dimensions)]


def sample_history(trials: int, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random points and their values."""
    points = np.random.default_rng(3).random((trials, dimensions))
    return points, evaluate_dixon_price(dict(enumerate(points.T)))


def _build_search_function(trials: int, dimensions: int) -> Callable:
    search = jaxbo.Search(make_problem(dimensions), sampler=jaxbo.Bayes(), trials=trials)
    return lambda key: search.best(search.run(key, evaluate_dixon_price)).value


def prepare_pure_loop(trials: int, dimensions: int) -> Callable:
    program, key = jax.jit(_build_search_function(trials, dimensions)), jax.random.key(0)
    return lambda: float(program(key))


def prepare_map_seeds(seeds: int, trials: int, dimensions: int) -> Callable:
    program = jax.jit(partial(jaxbo.map_seeds, _build_search_function(trials, dimensions)))
    keys = jax.random.split(jax.random.key(0), seeds)
    return lambda: np.asarray(program(keys))


def prepare_ask_tell(trials: int, dimensions: int) -> Callable:
    """The study is not told how many trials to expect, so its table grows."""

    def run_workload() -> float:
        study = jaxbo.Study(make_problem(dimensions), seed=0)
        for _ in range(trials):
            trial = study.ask()
            study.tell(trial, evaluate_dixon_price(trial.params))
        return study.result().trials.value.min()

    return run_workload


def prepare_optimize(trials: int, dimensions: int, **options) -> Callable:
    search = partial(
        jaxbo.optimize, evaluate_dixon_price, make_problem(dimensions), trials=trials, seed=0, **options
    )
    return lambda: search().best_value


def prepare_optuna(trials: int, dimensions: int) -> Callable:
    import optuna

    from jaxbo.optuna import JaxboSampler

    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def evaluate_trial(trial) -> float:
        return evaluate_dixon_price(
            {name: trial.suggest_float(name, 0, 1) for name in list_parameter_names(dimensions)}
        )

    def run_workload() -> float:
        study = optuna.create_study(sampler=JaxboSampler(seed=0))
        study.optimize(evaluate_trial, trials)
        return study.best_value

    return run_workload


def prepare_suggestion(trials: int, dimensions: int, batch: int = 1) -> Callable:
    """After a history of random trials, each call asks for a batch and tells its values."""
    study = jaxbo.Study(make_problem(dimensions), seed=0)
    for point, value in zip(*sample_history(trials, dimensions), strict=True):
        study.add(dict(zip(list_parameter_names(dimensions), point, strict=True)), value)

    def run_workload() -> None:
        for trial in study.ask_many(batch):
            study.tell(trial, evaluate_dixon_price(trial.params))

    return run_workload


def prepare_model(trials: int, dimensions: int) -> Callable:
    """A posterior and its log expected improvement at 1,000 points.

    The hyperparameters are fixed, since rounding can change the step at which a fit stops.
    """
    points, values = sample_history(trials + 1000, dimensions)
    scores = (values.mean() - values[:trials]) / values.std()
    model = jaxbo.GP(Matern52(Fixed(1.0), Fixed(1.0)), noise=Fixed(1e-3))
    acquisition = jax.jit(jaxbo.acquisitions.EI())

    def run_workload() -> np.ndarray:
        mean, deviation = model.fit(points[:trials], scores).predict(points[trials:])
        with jax.enable_x64():
            return np.array([mean, deviation, acquisition(mean, deviation, scores.max())])

    return run_workload
