"""The time of one suggestion (refit and acquisition search) after a history of random trials.

Each figure comes from a process of its own, which asks and tells in a running loop.
"""

import statistics
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.launching import call_in_process
from benchmarks.optimisers import ADAPTER, PEERS, create_optimiser, get_environment
from benchmarks.problems import TASKS, evaluate_stacked_hartmann, sample_points
from benchmarks.table import print_table
from benchmarks.timing import Timing, time_once

# Trials, then a number of floats or the name of a task.
Size = tuple[int, int | str]
SIZES = ((50, 6), (200, 6), (200, 20), (500, 50), (1000, 20), (50, "Mixed Hartmann"), (200, "Mixed Hartmann"))
WARM_ASKS = 11
# A slow optimiser stops after this many warm seconds, once it has three warm timings.
WARM_TIMEOUT = 12.0


def time_suggestions(name: str, trials: int, space: int | str) -> Timing:
    function, columns = (
        TASKS[space][:2] if space in TASKS else (evaluate_stacked_hartmann, [None] * int(space))
    )
    optimiser, seconds = create_optimiser(name, columns, seed=0), []
    for point in sample_points(np.random.default_rng(1), trials, columns):
        optimiser.add(point, function(point))
    while len(seconds) <= WARM_ASKS and (len(seconds) <= 3 or sum(seconds[1:]) < WARM_TIMEOUT):
        elapsed, point = time_once(optimiser.ask)
        seconds.append(elapsed)
        assert all(0 <= x <= 1 if item is None else x in item for x, item in zip(point, columns, strict=True))
        optimiser.tell(function(point))
    return Timing(seconds[0], statistics.median(seconds[1:]))


def generate_rows(sizes: tuple[Size, ...] = SIZES) -> Iterator[list[str]]:
    for size in sizes:
        with tempfile.TemporaryDirectory() as cache:
            ours, cached, adapter, *peers = (
                call_in_process(time_suggestions, name, *size, cache=cache, **get_environment(name))
                for name in ("jaxbo", "jaxbo", ADAPTER, *PEERS)
            )
        peer = min(peers, key=lambda item: item.result.warm)
        yield [
            f"{size[0]}, {size[1]}",
            f"{1e3 * ours.result.warm:.1f}",
            f"{1e3 * peer.result.warm:.0f}",
            f"{peer.result.warm / ours.result.warm:.0f}x",
            f"{1e3 * adapter.result.warm:.1f}",
            f"{peer.result.warm / adapter.result.warm:.0f}x",
            f"{ours.result.first:.1f} / {cached.result.first:.1f} / {peer.result.first:.1f}",
            f"{ours.peak_megabytes:.0f} / {peer.peak_megabytes:.0f}",
        ]


if __name__ == "__main__":
    first, peak = "First ask, s: ours / cached / Optuna", "Peak MB: ours / Optuna"
    warm = ["Warm ms", "Optuna ms", "Ratio", "JaxboSampler ms", "Its ratio"]
    print_table(["Trials, dimensions", *warm, first, peak], generate_rows())
