"""Parameter sets, and their division into batches for devices and threads.

A sweep's table is divided four times:

1. A *branch* holds the sets whose non-numeric values are equal. They run as one compiled program.
2. A *job* is one call of that program, on one thread.
3. A job runs its *chunks* one after another, in the same memory.
4. A chunk has one vector *lane* for each set. Several devices share the lanes of each chunk.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import pandas as pd

from backtest.compute.estimates import is_xla_faster_on_gpu
from backtest.loops import BLOCK_SIZE
from backtest.tracing.strategy import TracedStrategy
from jaxbo.runtime.devices import Device, count_cores, get_cpu, get_requested_devices, use_device

Result = TypeVar("Result")
Devices = tuple[Device, ...]

# Each lane count is a compilation, so there are few. It maps to the sets per thread that justify it.
_CPU_LANE_COUNTS = {64: 33, 32: 17, 8: 3, 1: 0}
_CPU_MEMORY_BUDGET, _DEFAULT_GPU_MEMORY_BUDGET = 256 << 20, 2 << 30  # Bytes for one chunk.
_CHUNKS_PER_JOB = 16
_SMALL_BATCH_SIZE = 8  # Up to this many sets stay on one device, and share the program of a single run.
_SHORT_HISTORY = 8192  # Up to this many bars, empty lanes cost less than compiling another lane count.
_ROW_BYTES = 32  # Approximately, per bar: one asset's orders, or an equity curve and its copies.
_MAX_SORT_KEYS, _BIN_COUNT = 4, 1024

_GPU_LANE_COUNTS = (1, 64, 512, 4096, 16_384, 65_536, 262_144)
# A core runs about this many sets through a bar while XLA launches that bar's kernels on a GPU.
_GPU_LANES_PER_CORE = 2048


class ParameterSets(NamedTuple):
    """The parameter sets of one branch.

    Attributes:
        count: The number of sets.
        numbers: The numeric parameters, each with one row per set. They are inputs of the compiled program.
        choices: The other parameters, which all the sets share. They are constants of the trace.
    """

    count: int  # type: ignore[assignment]
    numbers: dict[str, np.ndarray]
    choices: dict[str, Any]

    @classmethod
    def create_from_params(cls, params: Mapping[str, Any]) -> "ParameterSets":
        """Return the single set `params`."""
        if not isinstance(params, Mapping | pd.Series):
            raise ValueError(
                f"params must be a dict of values by name, such as {{'fast': 10}}, got {params!r}"
            )
        numbers = {
            name: _convert_to_64_bits(np.asarray(x)[None]) for name, x in params.items() if is_numeric(x)
        }
        return cls(1, numbers, {name: value for name, value in params.items() if name not in numbers})

    @classmethod
    def create_from_parts(cls, parts: Sequence["ParameterSets"]) -> "ParameterSets":
        """Return the concatenation of `parts`, which must have equal `branch_key`s."""
        numbers = {name: np.concatenate([part.numbers[name] for part in parts]) for name in parts[0].numbers}
        return cls(sum(part.count for part in parts), numbers, parts[0].choices)

    @property
    def branch_key(self) -> Hashable:
        """A key that is equal for sets that run as one program."""
        return (
            *((name, _get_choice_key(choice)) for name, choice in self.choices.items()),
            *((name, values.dtype, values.shape[1:]) for name, values in self.numbers.items()),
        )

    def take_rows(self, rows: np.ndarray) -> "ParameterSets":
        """Return the sets at the indices `rows`."""
        return ParameterSets(len(rows), {name: x[rows] for name, x in self.numbers.items()}, self.choices)

    def get_params(self, row: int) -> dict[str, Any]:
        """Return one set as a dict of plain Python values."""
        return {name: values[row].tolist() for name, values in self.numbers.items()} | self.choices


def split_into_branches(table: pd.DataFrame) -> Iterator[tuple[np.ndarray, ParameterSets]]:
    """Yield the row indices and the sets of each branch of `table`, which has one set per row."""
    numbers, objects = {}, {}
    for name, column in table.items():
        values = column.to_numpy()
        if is_numeric(values):
            numbers[name] = _convert_to_64_bits(values)
        else:
            objects[name] = column.to_numpy(object)
    if not objects:
        yield np.arange(len(table)), ParameterSets(len(table), numbers, {})
        return
    rows_by_key: dict = {}
    for row, cells in enumerate(zip(*objects.values(), strict=True)):
        # A column such as [None, 0.05, 0.1] makes two branches: one with a choice, one with numbers.
        key = tuple(np.shape(cell) if is_numeric(cell) else _get_choice_key(cell) for cell in cells)
        rows_by_key.setdefault(key, []).append(row)
    for rows in map(np.asarray, rows_by_key.values()):
        first = ParameterSets.create_from_params({name: cells[rows[0]] for name, cells in objects.items()})
        columns = {name: values[rows] for name, values in numbers.items()}
        columns |= {name: _convert_to_64_bits(np.stack(list(objects[name][rows]))) for name in first.numbers}
        yield rows, ParameterSets(len(rows), columns, first.choices)


def _get_choice_key(choice: Any) -> tuple[type, Any]:
    """Return a hashable key that distinguishes choices. An unhashable choice is compared by identity."""
    try:
        hash(choice)
    except TypeError:
        return type(choice), id(choice)
    return type(choice), choice


def is_numeric(value: Any) -> bool:
    """Return whether a parameter's `value` is an input of the compiled program, and not a choice."""
    if isinstance(value, np.ndarray | jax.Array):
        return value.dtype.kind in "iuf"
    return isinstance(value, Integral | Real) and not isinstance(value, bool)


def _convert_to_64_bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.int64 if values.dtype.kind in "iu" else np.float64, copy=False)


def sort_by_locality(program: TracedStrategy, sets: ParameterSets) -> np.ndarray:
    """Return an order of `sets` along a Z curve through the quantiles of the position's parameters.

    Similar sets trade on the same bars, so the lanes of a chunk, or the threads of a warp, branch together.
    The key has 16 bits, for which NumPy's stable sort takes linear time.
    """
    columns = [x for name in program.position_params if (x := sets.numbers[name]).ndim == 1][:_MAX_SORT_KEYS]
    if not columns or sets.count <= max(_CPU_LANE_COUNTS):
        return np.arange(sets.count)
    keys, bit_count = np.zeros(sets.count, np.uint16), 16 // len(columns)
    stride = sets.count // _BIN_COUNT + 1
    for offset, column in enumerate(columns):
        sample = column[::stride]
        low, high = (float(end(sample[np.isfinite(sample)], initial=sample[0])) for end in (np.min, np.max))
        with np.errstate(all="ignore"):  # Any order is correct, so NaN and overflow may fall in any bin.
            bins = ((column - low) * ((_BIN_COUNT - 1) / (high - low or 1))).astype(np.intp)
        counts = np.bincount(bins[::stride].clip(0, _BIN_COUNT - 1), minlength=_BIN_COUNT)
        quantiles = ((counts.cumsum() - counts) << bit_count) // (len(sample) + 1)
        interleaved = sum((quantiles >> bit & 1) << (bit * len(columns) + offset) for bit in range(bit_count))
        keys |= np.asarray(interleaved, np.uint16).take(bins, mode="clip")
    return np.argsort(keys, kind="stable")


class Placement(NamedTuple):
    """The devices for a few parameter sets, and those that a large sweep may use."""

    small_batch_devices: Devices
    large_batch_devices: Devices

    @classmethod
    def create_from_settings(cls) -> "Placement":
        """Return the devices that the user has requested from JAX, or else the CPU and the default kind."""
        if requested := get_requested_devices():
            return cls(requested, requested)
        return cls(tuple(jax.local_devices(backend="cpu")), tuple(jax.local_devices()))

    @property
    def kernel_gpus(self) -> Devices:
        """The GPUs that may run a generated kernel, whose shared inputs and verification need the CPU."""
        devices = self.large_batch_devices
        return devices if devices[0].platform == "gpu" and get_cpu() else ()


class BatchShape(NamedTuple):
    """The shape of one job: up to `chunk_count` chunks of `lane_count` sets, divided among `devices`."""

    chunk_count: int
    lane_count: int
    devices: Devices


def schedule_jobs(
    placement: Placement,
    program: TracedStrategy,
    set_count: int,
    keeps_records: bool = False,
    max_gpu_lanes: float = math.inf,
) -> tuple[BatchShape, list[np.ndarray]]:
    """Choose the devices and the shape of XLA's jobs. Return that shape and the set indices of each job.

    Args:
        keeps_records: Whether a result has a row per bar. A job then has one chunk, to bound its output.
        max_gpu_lanes: A limit on the lane count on GPUs, after a wider job ran out of memory.
    """
    (small, large), (bar_count, *asset_axis) = placement, program.shape
    # One set needs memory for its strategy, a block of its orders, and any per-bar record.
    row_count = BLOCK_SIZE * math.prod(asset_axis) + keeps_records * bar_count
    set_bytes, is_gpu_requested = program.workspace_bytes + _ROW_BYTES * row_count, small[0].platform != "cpu"
    if is_gpu_requested or (large != small and is_xla_faster_on_gpu(set_count, bar_count, large)):
        shape = _choose_gpu_shape(large, set_count, set_bytes, max_gpu_lanes)
        if is_gpu_requested or min(set_count, shape.lane_count) >= _GPU_LANES_PER_CORE * count_cores():
            return shape, np.split(np.arange(set_count), range(0, set_count, shape.lane_count)[1:])
    return _schedule_cpu_jobs(small, set_count, bar_count, set_bytes, 1 if keeps_records else _CHUNKS_PER_JOB)


def _choose_gpu_shape(gpus: Devices, set_count: int, set_bytes: int, max_lanes: float) -> BatchShape:
    """Return the fewest chunks that fit in memory, since each launches the same kernels at any width."""
    budget, gpus = _get_gpu_memory_budget(gpus), gpus if set_count > _SMALL_BATCH_SIZE else gpus[:1]
    max_width = max(min(budget // set_bytes, max_lanes / len(gpus)), 1)
    widths = [width * len(gpus) for width in _GPU_LANE_COUNTS if width <= max_width]
    return BatchShape(1, next((width for width in widths if width >= set_count), widths[-1]), gpus)


def _get_gpu_memory_budget(gpus: Devices) -> int:
    """Return the maximum chunk size in bytes: 25% of the lowest free memory among `gpus`."""
    stats = [gpu.memory_stats() or {} for gpu in gpus]
    free_bytes = [x["bytes_limit"] - x["bytes_in_use"] for x in stats if x.get("bytes_limit")]
    return min(free_bytes) // 4 if free_bytes else _DEFAULT_GPU_MEMORY_BUDGET


def _schedule_cpu_jobs(
    devices: Devices, set_count: int, bar_count: int, set_bytes: int, max_chunks: int
) -> tuple[BatchShape, list[np.ndarray]]:
    """Divide the widest justified chunks that fit in memory evenly into a whole number of jobs per thread."""
    thread_count, is_short = count_cores(), set_count > 1 and bar_count <= _SHORT_HISTORY
    sets_per_thread = set_count / max(thread_count, len(devices))
    widths = (n for n, minimum in _CPU_LANE_COUNTS.items() if is_short or sets_per_thread >= minimum)
    width = next(n for n in widths if n == 1 or n * set_bytes <= _CPU_MEMORY_BUDGET)
    devices = devices if set_count > max(width, _SMALL_BATCH_SIZE) else devices[:1]
    lane_count, thread_count = width * len(devices), max(thread_count // len(devices), 1)
    chunk_count = math.ceil(set_count / lane_count)
    job_count = min(chunk_count, thread_count * math.ceil(chunk_count / (max_chunks * thread_count)))
    edges = lane_count * (np.arange(1, job_count) * chunk_count // job_count)
    return BatchShape(max_chunks, lane_count, devices), np.split(np.arange(set_count), edges)


def map_in_threads(function: Callable[[Any], Result], jobs: Iterable) -> list[Result]:
    """Return `function(job)` for each job, with one thread per core and the caller's default device.

    XLA runs a loop on one core and releases the GIL meanwhile, so threads are enough to use every core.
    """
    jobs, device = list(jobs), jax.default_device.value

    def run_job(job: Any) -> Result:
        with use_device(device):
            return function(job)

    if len(jobs) == 1:
        return [run_job(jobs[0])]
    with ThreadPoolExecutor(count_cores()) as pool:  # After an error, `map` cancels the jobs still queued.
        return list(pool.map(run_job, jobs))


def merge_results(parts: Iterable[Result], rows: Sequence[np.ndarray]) -> Result:
    """Concatenate the pytrees `parts`, which are for the set indices `rows`, in the sets' original order."""
    inverse_order = np.argsort(np.concatenate(rows))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[inverse_order], *parts)
