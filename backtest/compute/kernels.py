"""Sweeps as generated GPU kernels, in which one thread runs one parameter set's strategy and engine.

A kernel is used only after it has matched the CPU on a sample of the sets. Whenever it cannot be built,
verified or launched, the sweep falls back to XLA.
"""

import logging
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from backtest.codegen.arrays import MAX_STORED_AXIS
from backtest.codegen.kernel import Kernel, generate_kernel
from backtest.codegen.writer import UnsupportedError
from backtest.compute import batching, programs
from backtest.compute.batching import BatchShape, ParameterSets, Placement
from backtest.compute.estimates import SweepEstimate, Workload, estimate_sweep, is_kernel_build_justified
from backtest.compute.programs import VALIDITY_RESULTS, BatchSpec, Inputs, Results, needs_compilation
from backtest.loops import gpu_thread_tracing
from backtest.orders import is_bar_count
from backtest.tracing.strategy import Strategy, TracedStrategy
from jaxbo.runtime.devices import Device, get_cpu

TOLERANCE = 1e-9  # Against the CPU: relative above 1, and absolute below.
_MIN_SAMPLE_SIZE = 8
_MIN_CHUNK_SIZE = 32  # If fewer sets than this exhaust a GPU's memory, the prices are the cause.


@dataclass(eq=False)
class KernelCacheEntry:
    """This process's state of the kernel for one strategy, list of metrics and market shape.

    Attributes:
        kernel: The generated code, once it exists.
        verified: The loaded kernel on each GPU where it has matched the CPU.
        rejection: The reason why it is never used, if there is one.
        forgone_seconds: The time that it would have saved in sweeps too short to justify building it.
    """

    kernel: Kernel | None = None
    verified: dict[Device, Any] = field(default_factory=dict)
    rejection: str | None = None
    forgone_seconds: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(maxsize=64)
def _get_cache_entry(*key: Any) -> KernelCacheEntry:
    return KernelCacheEntry()


@dataclass(frozen=True, eq=False)
class KernelSweep:
    """The built-in `metrics` of `sets` on one market, computed on `placement.kernel_gpus`.

    Attributes:
        program: The trace of `strategy` for the CPU.
        inputs: That program's inputs, on the CPU.
        evaluate_on_cpu: The reference implementation. It returns the metrics of some sets, in jobs of the
            optional `shape=`, and raises the error for any invalid order.
    """

    strategy: Strategy
    program: TracedStrategy
    inputs: Inputs
    sets: ParameterSets
    metrics: tuple[str, ...]
    lag: int
    placement: Placement
    workload: Workload
    evaluate_on_cpu: Callable[..., Results]

    def should_use_gpu(self) -> bool:
        """Return whether the user requested the GPU, or it saves more time than the kernel's build takes."""
        if self.placement.small_batch_devices[0].platform == "gpu":
            return True
        if (saved_seconds := self._estimate.saved_seconds) <= 0:
            return False
        if self.workload.round_count:  # Rounding can redirect a search, so its device ignores the cache.
            return is_kernel_build_justified(saved_seconds * self.workload.round_count, is_overlapped=False)
        entry = self._entry
        entry.forgone_seconds += saved_seconds / self.workload.concurrency
        spec = BatchSpec.create_from_names(self.program, self.metrics, self.lag, self._cpu_shape)
        is_justified = is_kernel_build_justified(entry.forgone_seconds, needs_compilation(spec))
        return is_justified or bool(entry.verified)

    def compute_metrics(self) -> Results | None:
        """Return what `evaluate_on_cpu(sets)` would, or `None` if the kernel cannot be used."""
        entry, gpus = self._entry, self.placement.kernel_gpus
        try:
            with entry.lock:
                if not (entry.rejection or all(gpu in entry.verified for gpu in gpus)):
                    self._build_and_verify()
            if entry.rejection:
                return None
            results, failed_rows = self._launch_kernel(self.sets, [entry.verified[gpu] for gpu in gpus])
        except UnsupportedError as error:
            entry.rejection = str(error)
            logging.getLogger(__name__).info("no GPU kernel can be generated, since %s", error)
        except MemoryError:
            warnings.warn(
                f"the GPU has too little free memory for prices of shape {self.program.shape}, so this sweep "
                "runs on the CPU; free some GPU memory to use it",
                stacklevel=2,
            )
        except (ImportError, RuntimeError) as error:
            entry.rejection = str(error)
            hint = "; install this package with its `cuda` extra" * isinstance(error, ImportError)
            warnings.warn(f"the generated GPU kernel is not used: {error}{hint}", stacklevel=2)
        else:
            if len(failed_rows):  # Mostly invalid orders, for which the CPU raises the error.
                for name, values in self.evaluate_on_cpu(self.sets.take_rows(failed_rows)).items():
                    results[name][failed_rows] = values
            return results
        return None

    @cached_property
    def _entry(self) -> KernelCacheEntry:
        shapes = jax.tree.map(np.shape, self.inputs.market)
        return _get_cache_entry(self.program, self.metrics, self.lag, shapes)

    @cached_property
    def _estimate(self) -> SweepEstimate:
        set_count = self.sets.count * self.workload.concurrency
        shape = (self.inputs.stop - self.inputs.start, *self.program.shape[1:])
        return estimate_sweep(set_count, shape, self.placement.kernel_gpus, self.program.workspace_bytes > 0)

    @cached_property
    def _cpu_shape(self) -> BatchShape:
        """The shape for all `sets`, so that the verification compiles the program that a fallback needs."""
        cpu = (get_cpu(),)
        return batching.schedule_jobs(Placement(cpu, cpu), self.program, self.sets.count)[0]

    def _generate_kernel(self) -> Kernel:
        """Return the kernel of `run_set`, which is the function that XLA compiles for the CPU."""
        numbers, (bar_count, *asset_axis) = self.sets.numbers, self.program.shape
        if (asset_count := math.prod(asset_axis)) > MAX_STORED_AXIS:
            raise UnsupportedError(
                f"a portfolio must have at most {MAX_STORED_AXIS} assets, got {asset_count}"
            )

        def run_thread(arrays: list[Any], scalars: list[Any], row: list[Any]) -> tuple[list[Any], Any]:
            inputs = jax.tree.unflatten(jax.tree.structure(self.inputs), arrays + scalars)
            params = dict(zip(numbers, row, strict=True))
            results = programs.run_set(program, self.metrics + VALIDITY_RESULTS, self.lag, inputs, params)
            has_failed = results["has_invalid_order"] | ~is_bar_count(results["window"])
            return [results[name] for name in self.metrics], has_failed

        with programs.use_engine_settings(get_cpu()), gpu_thread_tracing(True):
            program, constants = programs.retrace_strategy(self.strategy, self.program, self.sets, bar_count)
            actual = [*map(np.shape, constants), *program.column_inputs]
            if actual != (expected := [*map(np.shape, self.inputs.constants), *self.inputs.columns]):
                raise UnsupportedError(f"each trace must read the same arrays, got {expected}, then {actual}")
            return generate_kernel(run_thread, *_split_inputs(self.inputs), [x[0] for x in numbers.values()])

    def _build_and_verify(self) -> None:
        """Build the kernel while XLA compiles the CPU's program, and compare the two on a sample."""
        entry, gpus = self._entry, self.placement.kernel_gpus
        sample_size = max(self._cpu_shape.lane_count, _MIN_SAMPLE_SIZE)
        sample = self.sets.take_rows(np.unique(np.linspace(0, self.sets.count - 1, sample_size).astype(int)))

        def build_and_launch() -> list[tuple[Any, Results, np.ndarray]]:
            entry.kernel = entry.kernel or self._generate_kernel()
            return [(x, *self._launch_kernel(sample, [x])) for x in load_kernel(entry.kernel, gpus)]

        with ThreadPoolExecutor(1) as pool:
            launches = pool.submit(build_and_launch)
            expected = self.evaluate_on_cpu(sample, shape=self._cpu_shape)
        for gpu, (loaded, actual, failed_rows) in zip(gpus, launches.result(), strict=True):
            if len(failed_rows):
                raise UnsupportedError("the strategy reads the rows of a recurrence out of order")
            for name in self.metrics:
                is_close = np.isclose(actual[name], expected[name], TOLERANCE, TOLERANCE, equal_nan=True)
                if not is_close.all():
                    row = int(np.argmin(is_close))
                    raise RuntimeError(
                        f"{name} must match the CPU's {expected[name][row]} within {TOLERANCE}, got "
                        f"{actual[name][row]} (parameters: {sample.get_params(row)})"
                    )
            entry.verified[gpu] = loaded

    def _launch_kernel(self, sets: ParameterSets, loaded: Sequence[Any]) -> tuple[Results, np.ndarray]:
        """Return the metrics and the failed rows. Each GPU runs an equal shard of `sets`, in chunks."""
        kernel = self._entry.kernel
        assert kernel is not None
        with programs.use_engine_settings(get_cpu()):
            shared = kernel.compute_shared(*_split_inputs(self.inputs))
        outputs = [np.empty(sets.count, dtype) for dtype in (*kernel.output_dtypes, bool)]

        def run_shard(index: int) -> None:
            start, stop = (sets.count * n // len(loaded) for n in (index, index + 1))
            chunk_size = self._estimate.chunk_size
            while start < stop:
                rows = slice(start, min(start + chunk_size, stop))
                columns = {name: np.ascontiguousarray(x[rows]) for name, x in sets.numbers.items()}
                order = batching.sort_by_locality(self.program, ParameterSets(rows.stop - start, columns, {}))
                arguments = order.astype(np.int32), [*shared, *columns.values()], [x[rows] for x in outputs]
                try:
                    loaded[index].launch(*arguments, self.workload.concurrency)
                    start = rows.stop
                except MemoryError:
                    if (chunk_size := len(order) // 2) < _MIN_CHUNK_SIZE:
                        raise

        batching.map_in_threads(run_shard, range(len(loaded)))
        return dict(zip(self.metrics, outputs, strict=False)), np.flatnonzero(outputs[-1])


def load_kernel(kernel: Kernel, gpus: Sequence[Device]) -> list[Any]:
    """Compile `kernel` once for each compute capability among `gpus`, and return it loaded on each GPU."""
    from backtest.codegen import cuda  # Only the `cuda` extra installs what it imports.

    binaries = {x: cuda.compile_kernel(kernel.source, x) for x in {gpu.compute_capability for gpu in gpus}}
    return [cuda.LoadedKernel(binaries[gpu.compute_capability], gpu) for gpu in gpus]


def _split_inputs(inputs: Inputs) -> tuple[list[Any], list[Any]]:
    """Return the array leaves (constants, columns, prices) and the scalar leaves (rates, range of bars)."""
    return jax.tree.leaves(inputs[:3]), jax.tree.leaves(inputs[3:])
