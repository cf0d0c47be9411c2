"""Batches of eight against BoTorch's qLogEI: the time of one batch, and regret over paired seeds.

The peer's regrets do not depend on the machine, so they are stored; delete the file to measure them again.
"""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.launching import call_in_process
from benchmarks.optimisers import Jaxbo, add_initial_points
from benchmarks.problems import TASKS, evaluate_hartmann6
from benchmarks.regret import format_comparison, load_or_compute
from benchmarks.suite.peers import suggest_with_botorch
from benchmarks.table import print_table
from benchmarks.timing import Timing, time_repeatedly

BATCH_SIZE = 8
SEEDS = range(9)
ROUNDS = {"Branin": 3, "Hartmann-6": 5}
HISTORIES = (50, 200)
WARM_BATCHES = 3
CACHE_PATH = Path(__file__).with_name("peer_batch_regrets.json")

Function = Callable[[np.ndarray], float]


class BatchJaxbo(Jaxbo):
    def run_batch(self, function: Function) -> list[float]:
        trials = self.study.ask_many(BATCH_SIZE)
        values = [function(np.array([*trial.params.values()])) for trial in trials]
        for trial, value in zip(trials, values, strict=True):
            self.study.tell(trial, value)
        return values


class BoTorch:
    """Its qLogEI, on one thread."""

    def __init__(self, columns: list, seed: int) -> None:
        import torch

        torch.set_num_threads(1)  # Faster than more, on tables this small.
        torch.manual_seed(seed)
        self.points: list[np.ndarray] = []
        self.values: list[float] = []

    def add(self, point: np.ndarray, value: float) -> None:
        self.points.append(point)
        self.values.append(value)

    def run_batch(self, function: Function) -> list[float]:
        for point in suggest_with_botorch(self.points, self.values, BATCH_SIZE):
            self.add(point, function(point))
        return self.values[-BATCH_SIZE:]


def create_optimiser(name: str, task: str, seed: int) -> BatchJaxbo | BoTorch:
    return (BatchJaxbo if name == "jaxbo" else BoTorch)(TASKS[task].columns, seed)


def compute_regret(name: str, task: str, seed: int) -> float:
    values = add_initial_points(optimiser := create_optimiser(name, task, seed), TASKS[task], seed)
    for _ in range(ROUNDS[task]):
        values += optimiser.run_batch(TASKS[task].function)
    return min(values) - TASKS[task].minimum


def time_batches(name: str, history: int) -> Timing:
    add_initial_points(optimiser := create_optimiser(name, "Hartmann-6", 0), TASKS["Hartmann-6"], 0, history)
    first, *warm = time_repeatedly(partial(optimiser.run_batch, evaluate_hartmann6), 1 + WARM_BATCHES)
    return Timing(first, statistics.median(warm))


def generate_time_rows() -> Iterator[list[str]]:
    for history in HISTORIES:
        with tempfile.TemporaryDirectory() as cache:
            ours, peer = (
                call_in_process(time_batches, name, history, cache=cache).result
                for name in ("jaxbo", "botorch")
            )
        warm = [f"{1e3 * timing.warm:.0f}" for timing in (ours, peer)]
        first = f"{ours.first:.1f} / {peer.first:.1f}"
        yield [f"{history}, 6", *warm, f"{peer.warm / ours.warm:.0f}x", first]


def generate_regret_rows() -> Iterator[list[str]]:
    for task, rounds in ROUNDS.items():
        ours = np.array([compute_regret("jaxbo", task, seed) for seed in SEEDS])
        label = f"{task}, {rounds} batches of {BATCH_SIZE}"
        peer_regrets = load_or_compute(
            CACHE_PATH,
            f"botorch {version('botorch')}, {label}",
            SEEDS,
            partial(compute_regret, "botorch", task),
        )
        yield [label, *format_comparison(ours, peer_regrets)]


if __name__ == "__main__":
    first = "First batch, s: ours / BoTorch"
    print_table(["Trials, dimensions", "Warm ms", "BoTorch ms", "Ratio", first], generate_time_rows())
    print_table(
        ["Problem", "Our median regret", "BoTorch's", "Our wins", "p (we are worse)"], generate_regret_rows()
    )
