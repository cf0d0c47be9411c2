"""Several goals: hypervolume and time against Optuna's GPSampler and NSGA-II, over paired seeds.

The problems are modified from Zitzler, Deb and Thiele (2000) and Deb et al. (2005): the distance from the
front is a quadratic around 0.3, off the cube's centre and faces.
Goals are minimised; "excess" must be at most 0.
"""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxbo
from benchmarks.regret import load_or_compute
from benchmarks.suite.cases import make_unit_space
from benchmarks.suite.peers import to_distributions
from benchmarks.table import print_table
from benchmarks.timing import time_repeatedly
from jaxbo.numerics.pareto import compute_hypervolume

SEEDS, TRIALS, TIMED = range(5), 60, 6
CACHE_PATH = Path(__file__).with_name("peer_hypervolumes.json")


def evaluate_zdt(shape, x):
    g = 1 + 9 * np.mean((x[1:] - 0.3) ** 2)
    return {"f0": x[0], "f1": g * shape(x[0] / g, x[0])}


def evaluate_dtlz2(goals, x):
    angles, radius = x[: goals - 1] * np.pi / 2, 1 + np.sum((x[goals - 1 :] - 0.3) ** 2)
    values = radius * np.cumprod([1, *np.cos(angles)]) * [*np.sin(angles), 1]
    return {f"f{index}": value for index, value in enumerate(values)}


def evaluate_c2_dtlz2(x):
    """Only the middle and the ends of the front are allowed (Jain and Deb 2014)."""
    outcomes = evaluate_dtlz2(2, x)
    distances = np.sum(([*outcomes.values()] - np.array([[1, 0], [0, 1], [0.5**0.5] * 2])) ** 2, axis=1)
    return outcomes | {"excess": distances.min() - 0.2**2}


class Task(NamedTuple):
    function: Callable[[np.ndarray], dict]
    dimensions: int
    reference: list[float]


TASKS = {
    "ZDT1": Task(partial(evaluate_zdt, lambda h, _: 1 - h**0.5), 6, [1.1, 1.5]),
    "ZDT3": Task(partial(evaluate_zdt, lambda h, x: 1 - h**0.5 - h * np.sin(10 * np.pi * x)), 4, [1.1, 1.5]),
    "DTLZ2, 3 goals": Task(partial(evaluate_dtlz2, 3), 6, [1.2] * 3),
    "C2-DTLZ2, with a limit": Task(evaluate_c2_dtlz2, 5, [1.2] * 2),
}


def prepare_jaxbo(task: Task, seed: int) -> Callable[[], dict]:
    """Return a function that runs one more trial."""
    limits = {"excess": 0} if task.function is evaluate_c2_dtlz2 else {}
    goals = [f"f{index}" for index in range(len(task.reference))]
    study = jaxbo.Study(
        jaxbo.Problem(make_unit_space(task.dimensions), minimize=goals, at_most=limits), seed=seed
    )

    def run_trial():
        asked = study.ask()
        study.tell(asked, outcomes := task.function(np.array([*asked.params.values()])))
        return outcomes

    return run_trial


def prepare_optuna(sampler: str, settings: dict, task: Task, seed: int) -> Callable[[], dict]:
    import optuna
    import torch

    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    limit = (lambda trial: [trial.user_attrs["excess"]]) if task.function is evaluate_c2_dtlz2 else None
    study = optuna.create_study(
        sampler=getattr(optuna.samplers, sampler)(seed=seed, constraints_func=limit, **settings),
        directions=["minimize"] * len(task.reference),
    )

    def run_trial():
        asked = study.ask(to_distributions(make_unit_space(task.dimensions)))
        outcomes = task.function(np.array([*asked.params.values()]))
        asked.set_user_attr("excess", outcomes.get("excess"))
        study.tell(asked, [*outcomes.values()][: len(task.reference)])
        return outcomes

    return run_trial


PEERS = {
    "GPSampler": partial(prepare_optuna, "GPSampler", {"deterministic_objective": True}),
    # Its default population of 50 would complete only one generation.
    "NSGA-II": partial(prepare_optuna, "NSGAIISampler", {"population_size": 10}),
}


def measure_hypervolume(optimiser, task: Task, seed: int) -> float:
    trial, goals = optimiser(task, seed), len(task.reference)
    rows = [[*x.values()][:goals] for x in (trial() for _ in range(TRIALS)) if x.get("excess", 0) <= 0]
    return compute_hypervolume(task.reference - np.reshape(rows, (-1, goals)))


def measure_trial_milliseconds(optimiser, task: Task) -> float:
    """Return the median time of trials in the middle of a search."""
    seconds = time_repeatedly(optimiser(task, 0), TRIALS // 2 + TIMED)
    return 1e3 * statistics.median(seconds[-TIMED:])


def generate_rows() -> Iterator[list[str]]:
    for name, task in TASKS.items():
        volumes = [np.array([measure_hypervolume(prepare_jaxbo, task, seed) for seed in SEEDS])] + [
            load_or_compute(
                CACHE_PATH,
                f"{peer} {version('optuna')}, {name}",
                SEEDS,
                partial(measure_hypervolume, optimiser, task),
            )
            for peer, optimiser in PEERS.items()
        ]
        cells = [f"{x.mean():.3f} ± {x.std(ddof=1) / len(x) ** 0.5:.3f}" for x in volumes]
        our_time, peer_time = (
            measure_trial_milliseconds(optimiser, task) for optimiser in (prepare_jaxbo, PEERS["GPSampler"])
        )
        yield [name, *cells, f"{our_time:.1f} / {peer_time:.0f}", f"{peer_time / our_time:.0f}x"]


if __name__ == "__main__":
    print_table(["Problem", "Ours", *PEERS, "Warm ms: ours / GPSampler", "Ratio"], generate_rows())
