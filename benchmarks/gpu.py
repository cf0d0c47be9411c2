"""Default calls on a machine with a GPU, against the same calls under `JAX_PLATFORMS=cpu`.

Each call has a new process with no compilation cache, so its first time includes starting JAX's back ends.
The benchmark fails if the results disagree. Adaptive searches are timed but not compared, since a last digit
can redirect one. BoTorch runs on the same GPU if it is installed; it fits anew each time, from its defaults.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import jaxbo
from benchmarks import backtests, searches
from benchmarks.launching import Process, call_in_process
from benchmarks.suite.peers import suggest_with_botorch
from benchmarks.table import format_duration, format_size, print_table
from benchmarks.timing import Timing, Workload, measure_workload
from jaxbo.runtime.devices import list_gpus

TOLERANCE = 1e-9
HEADER = ["Case", "Size", "CPU only, first", "Default, first", "CPU only, warm", "Default, warm"]
HEADER += ["Warm speed-up", "Peak MB", "BoTorch, warm", "Difference"]


class Case(NamedTuple):
    name: str
    workload: Callable
    size: dict[str, int]
    compared: bool = True


SMA_SHAPES = [(10_000, 1_024), (10_000, 16_384), (100_000, 4_096), (10_000, 65_536), (10_000, 262_144)]
sweep_ema = partial(backtests.prepare_cross_sweep, average="ema")
tune_batches = partial(backtests.prepare_tune, sampler=jaxbo.Sobol(), choose="best", batch=1024)
CASES = [
    *(Case("sma", backtests.prepare_cross_sweep, {"bars": bars, "sets": sets}) for bars, sets in SMA_SHAPES),
    Case("ema", sweep_ema, {"bars": 10_000, "sets": 65_536}),
    Case("dips", backtests.prepare_sweep, {"bars": 30_000, "sets": 70_000}),
    *(
        Case("portfolio", backtests.prepare_sweep, {"bars": 5_000, "sets": 20_000, "assets": n})
        for n in (4, 20)
    ),
    Case("run", backtests.prepare_run, {"bars": 100_000}),
    Case("tune", backtests.prepare_tune, {"bars": 20_000, "trials": 100, "folds": 5}),
    Case("tune-sobol", tune_batches, {"bars": 200_000, "trials": 2_048, "folds": 5}),
    Case("minimize", searches.prepare_optimize, {"trials": 100, "dimensions": 6}),
    Case("suggestion", searches.prepare_suggestion, {"trials": 50, "dimensions": 6}, compared=False),
    Case("suggestion", searches.prepare_suggestion, {"trials": 200, "dimensions": 20}, compared=False),
]


def get_gpu_name() -> str | None:
    return next((gpu.device_kind for gpu in list_gpus()), None)


def measure_warm_call(workload: Workload) -> Timing:
    return measure_workload(workload, repeats=9)


def time_botorch(sizes: dict[int, dict[str, int]]) -> dict[int, float]:
    """Return the warm seconds of a suggestion on the GPU at each size, under the same keys."""
    import torch

    def prepare_suggestion(trials: int, dimensions: int, batch: int = 1) -> Callable:
        return partial(suggest_with_botorch, *searches.sample_history(trials, dimensions), batch, "cuda")

    if not torch.cuda.is_available():
        return {}
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Faster than more, on tables this small.
    return {
        index: measure_workload(partial(prepare_suggestion, **size)).warm for index, size in sizes.items()
    }


def run_in_process(platforms: str, function: Callable, *arguments: object) -> Process:
    """Call `function` in a new process, with `JAX_PLATFORMS` set to `platforms`; "" is JAX's default."""
    return call_in_process(function, *arguments, cache="", JAX_PLATFORMS=platforms)


def compute_difference(expected: Any, actual: Any) -> float:
    """Return the largest difference: relative above 1, absolute below, infinite if shapes or NaNs differ."""
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    finite = np.isfinite(expected)
    if expected.shape != actual.shape or not np.array_equal(
        expected[~finite], actual[~finite], equal_nan=True
    ):
        return np.inf
    differences = abs(expected[finite] - actual[finite]) / np.maximum(abs(expected[finite]), 1)
    return differences.max() if differences.size and np.isfinite(differences).all() else np.inf


def compare_cases(
    cases: Sequence[Case], run_case: Callable[[str, Case], Process], peer: dict[int, float]
) -> None:
    """Print a row for each case as it finishes, and exit with an error if any results disagree."""
    disagreeing = []

    def make_row(index: int, case: Case) -> list[str]:
        processes = [run_case(platforms, case) for platforms in ("cpu", "")]
        cpu, default = (process.result for process in processes)
        difference = compute_difference(cpu.result, default.result) if case.compared else 0.0
        if difference > TOLERANCE:
            disagreeing.append(f"{case.name} ({format_size(case.size)})")
        return [
            *(case.name, format_size(case.size)),
            *map(format_duration, (cpu.first, default.first, cpu.warm, default.warm)),
            f"{cpu.warm / default.warm:.1f}x",
            " and ".join(f"{process.peak_megabytes:,.0f}" for process in processes),
            f"{format_duration(peer[index])}: {peer[index] / default.warm:.0f}x" if index in peer else "",
            f"{difference:.0e}" if case.compared else "",
        ]

    print_table(HEADER, (make_row(index, case) for index, case in enumerate(cases)))
    if disagreeing:
        sys.exit(f"The CPU and the GPU differ by more than {TOLERANCE:g} in {', '.join(disagreeing)}.")


def main(arguments: Sequence[str]) -> None:
    names = dict.fromkeys(case.name for case in CASES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    selected = parser.parse_args(arguments).names or names
    if unknown := set(selected) - set(names):
        parser.error(f"unknown case name: {', '.join(sorted(unknown))}")
    if not (gpu_name := run_in_process("", get_gpu_name).result):
        print("JAX finds no GPU. `pip install -e '.[cuda]'` adds NVIDIA's libraries.")
        return
    print(f"GPU: {gpu_name}\n", flush=True)
    cases = [case for case in CASES if case.name in selected]
    sizes = {
        index: case.size for index, case in enumerate(cases) if case.workload is searches.prepare_suggestion
    }
    peer = run_in_process("cpu", time_botorch, sizes).result if sizes and find_spec("botorch") else {}

    def run_case(platforms: str, case: Case) -> Process:
        return run_in_process(platforms, measure_warm_call, partial(case.workload, **case.size))

    compare_cases(cases, run_case, peer)


if __name__ == "__main__":
    main(sys.argv[1:])
