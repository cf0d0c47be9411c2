"""`TPE` against Optuna's, plain and multivariate: regret over paired seeds, and the time of a suggestion.

The peers' regrets do not depend on the machine, so they are stored; delete the file to measure them again.
"""

import statistics
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

import jaxbo
from benchmarks.optimisers import Jaxbo, Optimiser, Optuna, add_initial_points, compute_final_regret
from benchmarks.problems import TASKS, Column, Task
from benchmarks.regret import format_comparison, load_or_compute
from benchmarks.table import print_table
from benchmarks.timing import time_repeatedly

PEERS = {"plain": False, "multivariate": True}
SEEDS = range(20)
TRIALS, WARM_ASKS = 100, 30
CACHE_PATH = Path(__file__).with_name("tpe_regrets.json")


def evaluate_rosenbrock(point: np.ndarray) -> float:
    x = 15 * point - 5
    return float(np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (x[:-1] - 1) ** 2))


def evaluate_rastrigin(point: np.ndarray) -> float:
    """With the minimum moved off the centre."""
    x = 10.24 * (point - np.linspace(0.2, 0.7, len(point)))
    return float(np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x)))


PROBLEMS = {
    **{name: TASKS[name] for name in ("Branin", "Hartmann-6", "Mixed Branin", "Mixed Hartmann")},
    "Rosenbrock-4": Task(evaluate_rosenbrock, [None] * 4, TRIALS, 0.0),
    "Rastrigin-10": Task(evaluate_rastrigin, [None] * 10, TRIALS, 0.0),
}


def create_tpe(name: str, columns: list[Column], seed: int) -> Optimiser:
    if name == "jaxbo":
        ours = Jaxbo(columns, seed)
        ours.study = jaxbo.Study(ours.study.problem, sampler=jaxbo.TPE(), seed=seed)
        return ours
    import optuna

    peer = Optuna(columns, seed)
    peer.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=PEERS[name]))
    return peer


def compute_regret(name: str, task: Task, seed: int) -> float:
    return compute_final_regret(create_tpe(name, task.columns, seed), task, seed, TRIALS)


def generate_regret_rows() -> Iterator[list[str]]:
    for problem, task in PROBLEMS.items():
        ours = np.array([compute_regret("jaxbo", task, seed) for seed in SEEDS])
        for peer in PEERS:
            key = f"optuna {version('optuna')} {peer}, {problem}, {TRIALS} trials"
            yield [
                problem,
                peer,
                *format_comparison(
                    ours, load_or_compute(CACHE_PATH, key, SEEDS, partial(compute_regret, peer, task))
                ),
            ]


def time_suggestion(name: str, task: Task, trials: int) -> float:
    """Return the median time of an ask and its tell, after one that may compile."""
    add_initial_points(optimiser := create_tpe(name, task.columns, 0), task, 0, trials)
    times = time_repeatedly(lambda: optimiser.tell(task.function(optimiser.ask())), WARM_ASKS + 1)
    return statistics.median(times[1:])


def generate_speed_rows() -> Iterator[list[str]]:
    for problem in ("Branin", "Hartmann-6", "Mixed Hartmann"):
        for trials in (100, 2000):
            ours, *peers = (time_suggestion(name, PROBLEMS[problem], trials) for name in ("jaxbo", *PEERS))
            times = [f"{1e3 * seconds:.2f}" for seconds in (ours, *peers)]
            yield [f"{problem}, {trials} trials", *times, f"{min(peers) / ours:.1f}x"]


if __name__ == "__main__":
    medians = ["Our median regret", "Its median"]
    print_table(
        [f"Problem, {TRIALS} trials", "Peer", *medians, "Our wins", "p (we are worse)"],
        generate_regret_rows(),
    )
    print_table(
        ["History", "Our ms", "Plain ms", "Multivariate ms", "Ratio to the faster"], generate_speed_rows()
    )
