"""Warm time and peak memory at a usual size, and with ten times as much of one thing. A new process each.

The work itself grows tenfold, except under `Bayes`, whose exact model costs between the square and the cube
of the trials. Give workloads, such as `sweep tune`, to run only those.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import jaxbo
from benchmarks import backtests, searches
from benchmarks.launching import call_in_process
from benchmarks.table import format_duration, format_size, print_table
from benchmarks.timing import measure_workload

# The workload, its baseline size, and the sizes to scale.
CASES = {
    "run": (backtests.prepare_run, {"bars": 100_000}, ["bars"]),
    "sweep": (backtests.prepare_sweep, {"bars": 10_000, "sets": 512}, ["bars", "sets"]),
    "portfolio": (backtests.prepare_sweep, {"bars": 5_000, "sets": 128, "assets": 5}, ["assets"]),
    "tune": (backtests.prepare_tune, {"bars": 10_000, "trials": 30, "folds": 3}, ["bars", "trials", "folds"]),
    "suggestion": (searches.prepare_suggestion, {"trials": 100, "dimensions": 10}, ["trials", "dimensions"]),
    "TPE": (
        partial(searches.prepare_optimize, sampler=jaxbo.TPE()),
        {"trials": 200, "dimensions": 10},
        ["trials"],
    ),
}


def measure_size(workload: Callable, size: dict[str, int]) -> tuple[float, float, float]:
    """Return the first call's seconds, a warm call's, and the peak MB."""
    with tempfile.TemporaryDirectory() as cache:
        process = call_in_process(measure_workload, partial(workload, **size), cache=cache)
    return process.result.first, process.result.warm, process.peak_megabytes


def generate_rows(name: str) -> Iterator[list[str]]:
    workload, size, scaled_names = CASES[name]
    baseline, formatters = measure_size(workload, size), (format_duration, format_duration, "{:.0f}".format)
    for scaled_name in scaled_names:
        pairs = zip(
            formatters,
            baseline,
            measure_size(workload, size | {scaled_name: 10 * size[scaled_name]}),
            strict=True,
        )
        cells = [
            f"{formatter(small)} to {formatter(large)}: {large / small:.1f}x"
            for formatter, small, large in pairs
        ]
        yield [name, format_size(size), scaled_name, *cells]


if __name__ == "__main__":
    header = ["Workload", "Usual size", "Ten times the", "First call", "Warm", "Peak MB"]
    print_table(header, (row for name in sys.argv[1:] or CASES for row in generate_rows(name)))
