"""A cost model of a sweep on the CPU and as a GPU kernel, which chooses between the two."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from backtest.codegen.writer import MAX_UNROLLED_ITERATIONS
from jaxbo.runtime.devices import Device, count_cores, estimate_float64_throughput

# These costs are per asset and bar. `python -m benchmarks gpu` times the sweeps that they predict.
_CORE_SECONDS = 4e-9  # One set on one core.
_STORED_ROWS_FACTOR = 3  # The CPU's slowdown if it stores a column for each set, as for `ema`.
_THREAD_SECONDS = 3e-7  # One thread's latency, which no number of multiprocessors shortens.
_FLOAT64_OPERATIONS = 100  # One thread's, divergent branches included.
_LOCAL_MEMORY_FACTOR = 8  # A thread's slowdown once its portfolio no longer fits in registers.

_LAUNCH_SECONDS = 1e-3
_CPU_LANE_COUNT = 8  # Fewer sets than this take a core about as long.
_SAFETY_FACTOR = 1.5  # The estimates are rough, and the CPU is the default.
_MAX_LAUNCH_SECONDS = 0.5  # So that Ctrl-C responds, and a GPU that drives a display is not reset.

_BUILD_SECONDS = 1.0  # To generate, compile and verify a kernel.
_OVERLAPPED_BUILD_SECONDS = 0.02  # The extra time if XLA must compile the CPU's program anyway.
_XLA_SLOWDOWN = 12  # XLA's loop on a GPU, against a generated kernel.
_XLA_COMPILATION_SECONDS = 4.0


class Workload(NamedTuple):
    """The larger computation that a sweep is part of.

    Attributes:
        concurrency: How many such sweeps can run at once: one for each market, and in `tune` for each fold.
        round_count: In `tune`, how many such sweeps run in sequence.
    """

    concurrency: int = 1
    round_count: int | None = None


class SweepEstimate(NamedTuple):
    """The run times in seconds without compilation, and the number of sets for one GPU launch."""

    cpu_seconds: float
    gpu_seconds: float
    chunk_size: int

    @property
    def saved_seconds(self) -> float:
        """A conservative estimate of the time that the GPU saves; negative if the CPU is faster."""
        return self.cpu_seconds - _SAFETY_FACTOR * self.gpu_seconds


def is_kernel_build_justified(saved_seconds: float, is_overlapped: bool) -> bool:
    """Return whether `saved_seconds` exceed a kernel's build time, which `is_overlapped` if XLA compiles."""
    return saved_seconds >= (_OVERLAPPED_BUILD_SECONDS if is_overlapped else _BUILD_SECONDS)


def is_xla_faster_on_gpu(set_count: int, bar_count: int, gpus: Sequence[Device]) -> bool:
    """Return whether a sweep that has no generated kernel is still faster on the GPU, at its first call."""
    cpu_seconds, gpu_seconds, _ = estimate_sweep(set_count, (bar_count,), gpus)
    return cpu_seconds >= _XLA_SLOWDOWN * gpu_seconds + _XLA_COMPILATION_SECONDS


def estimate_sweep(
    set_count: int, shape: Sequence[int], gpus: Sequence[Device], stores_rows: bool = False
) -> SweepEstimate:
    """Estimate a sweep of `set_count` sets over prices of `shape`: bars, or bars x assets.

    `stores_rows` says that the strategy has a recurrence which depends on a parameter.
    """
    cell_count = math.prod(shape)
    sets_per_core = max(set_count / count_cores(), _CPU_LANE_COUNT)
    cpu_seconds = cell_count * sets_per_core * _CORE_SECONDS * (_STORED_ROWS_FACTOR if stores_rows else 1)
    is_in_registers = math.prod(shape[1:]) <= MAX_UNROLLED_ITERATIONS
    cell_count *= 1 if is_in_registers else _LOCAL_MEMORY_FACTOR
    seconds_per_set = cell_count * _FLOAT64_OPERATIONS / min(map(estimate_float64_throughput, gpus))
    latency_seconds = cell_count * _THREAD_SECONDS
    gpu_seconds = _LAUNCH_SECONDS + latency_seconds + seconds_per_set * set_count / len(gpus)
    chunk_size = math.ceil(max(_MAX_LAUNCH_SECONDS, 2 * latency_seconds) / seconds_per_set)
    return SweepEstimate(cpu_seconds, gpu_seconds, chunk_size)
