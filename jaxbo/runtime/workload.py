"""A cost model that chooses between the CPU and a GPU from the size of a computation.

It never measures time: the two devices round differently, and a resumed search must be reproducible.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxbo.runtime.devices import (
    Device,
    estimate_float64_throughput,
    get_host_device,
    is_device_requested,
    list_gpus,
)

# Estimates from a few timings of suggestions and whole searches, on an H100 and the 16 Xeon cores beside it.
_CPU_OPERATIONS_PER_SECOND = 1e10
_CPU_SECONDS_PER_LAUNCH = 5e-7
_GPU_OPERATIONS_PER_SECOND = 2e11  # Where float64 units are not the limit.
_GPU_SECONDS_PER_LAUNCH = 5e-6
_GPU_COMPILATION_SECONDS = 4.0  # In excess of the CPU's.
_FLOAT64_INSTRUCTIONS_PER_OPERATION = 8  # Assumed: no GPU with few float64 units has been timed.
_SAFETY_FACTOR = 2.0  # The GPU must save this multiple of its extra compilation time.
MATRIX_OPERATION_WEIGHT = 1 / 16  # The cost of a multiply-add in a matrix product, which both do faster.


class Workload(NamedTuple):
    """The approximate size of a computation."""

    operation_count: float  # In elementwise operations; see `MATRIX_OPERATION_WEIGHT`.
    launch_count: float  # Fused kernels that run one after another.

    def repeat(self, count: float) -> "Workload":
        """Return the workload of `count` sequential runs."""
        return Workload(count * self.operation_count, count * self.launch_count)


class DeviceChoice(NamedTuple):
    """A value for `jax.default_device`, and a sentence that explains why it was chosen."""

    device: Device | str
    reason: str


def choose_faster_device(
    cpu_seconds: float, gpu_overhead_seconds: float, estimate_gpu_seconds: Callable[[float], float]
) -> DeviceChoice:
    """Return the fastest GPU if it would finish a computation before the CPU does, and otherwise "cpu".

    A device that the user has requested overrides this. A short computation starts no back end.

    Args:
        cpu_seconds: the estimated time on the CPU.
        gpu_overhead_seconds: what any GPU adds, such as its longer compilation.
        estimate_gpu_seconds: maps a GPU's `estimate_float64_throughput` to its time without that overhead.
    """
    if is_device_requested():
        return DeviceChoice(get_host_device(), "jax.default_device or JAX_PLATFORMS requests it")
    if cpu_seconds <= gpu_overhead_seconds:
        return DeviceChoice("cpu", "no GPU would repay its compilation and kernel launches")
    if not (gpus := list_gpus()):
        return DeviceChoice("cpu", "JAX has no GPU")
    gpu = max(gpus, key=estimate_float64_throughput)
    if cpu_seconds <= gpu_overhead_seconds + estimate_gpu_seconds(estimate_float64_throughput(gpu)):
        return DeviceChoice("cpu", "the GPU's throughput at this precision would not repay its compilation")
    return DeviceChoice(gpu, f"the GPU repays its compilation: the CPU would take about {cpu_seconds:.0f} s")


def choose_device(
    workload: Workload, lane_count: int = 1, cpu_count: int = 1, is_float64: bool = True
) -> DeviceChoice:
    """Return `choose_faster_device` for a search, with the times estimated from its `workload`.

    Args:
        lane_count: the number of independent runs of `workload`. A GPU runs them in the same launches.
        cpu_count: the number of CPU devices, each of which runs its share of the lanes in sequence.
        is_float64: whether the GPU's float64 throughput limits the work.
    """
    operation_count, launch_count = workload

    def estimate_gpu_seconds(throughput: float) -> float:
        float64_rate = throughput / _FLOAT64_INSTRUCTIONS_PER_OPERATION if is_float64 else math.inf
        return lane_count * operation_count / min(_GPU_OPERATIONS_PER_SECOND, float64_rate)

    lane_seconds = operation_count / _CPU_OPERATIONS_PER_SECOND + launch_count * _CPU_SECONDS_PER_LAUNCH
    overhead_seconds = launch_count * _GPU_SECONDS_PER_LAUNCH + _SAFETY_FACTOR * _GPU_COMPILATION_SECONDS
    cpu_seconds = math.ceil(lane_count / cpu_count) * lane_seconds
    return choose_faster_device(cpu_seconds, overhead_seconds, estimate_gpu_seconds)


_WHILE_TRIP_COUNT = 4  # Assumed, since a trace does not show when a `while_loop` ends.
_EQUATIONS_PER_LAUNCH = 8  # XLA fuses elementwise operations.


def estimate_traced_workload(jaxpr: Any) -> Workload:
    """Return the workload of one run of a jaxpr, with its loops and nested calls."""
    from jax.extend.core import jaxprs_in_params  # Slow to import.

    operation_count = launch_count = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        nested = list(map(estimate_traced_workload, jaxprs_in_params(equation.params)))
        if not nested:
            nested = [Workload(_count_operations(equation), 1 / _EQUATIONS_PER_LAUNCH)]
        trip_count = (
            _WHILE_TRIP_COUNT if name == "while" else equation.params["length"] if name == "scan" else 1
        )
        for workload in [max(nested)] if name == "cond" else nested:
            operation_count += trip_count * workload.operation_count
            launch_count += trip_count * workload.launch_count
    return Workload(operation_count, launch_count)


def _count_operations(equation: Any) -> float:
    """Return the arithmetic operations of a jaxpr equation that has no nested jaxpr."""
    shapes: list[Any] = [
        getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)
    ]
    output_size = math.prod(shapes[-1]) if shapes else 0
    match equation.primitive.name:
        case "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            return MATRIX_OPERATION_WEIGHT * output_size * math.prod(shapes[0][i] for i in contracted_axes)
        case "conv_general_dilated":
            output_feature_axis = equation.params["dimension_numbers"].rhs_spec[0]
            window_size = math.prod(shapes[1]) / shapes[1][output_feature_axis]
            return MATRIX_OPERATION_WEIGHT * output_size * window_size
        case "cholesky" | "triangular_solve":
            return output_size * shapes[0][-1] / 6
        case "dynamic_update_slice":  # It writes in place.
            return math.prod(shapes[1])
        case name if name.startswith(("reduce", "arg")):
            return math.prod(shapes[0])
    return output_size
