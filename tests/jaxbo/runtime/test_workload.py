import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxbo.runtime import workload
from jaxbo.runtime.workload import Workload, choose_device, estimate_traced_workload

LARGE = Workload(operation_count=2e11, launch_count=1e5)


def estimate_workload(function, *arguments):
    return estimate_traced_workload(jax.make_jaxpr(function)(*arguments).jaxpr)


def test_large_workload_uses_gpu(mock_gpu):
    assert choose_device(LARGE).device == mock_gpu


@pytest.mark.parametrize(
    "size", [Workload(1e9, 1e3), LARGE._replace(launch_count=1e8)], ids=["small", "sequential"]
)
def test_workload_that_cannot_repay_compilation_uses_cpu(mock_gpu, size):
    assert choose_device(size).device == "cpu"


@pytest.mark.parametrize(
    ("lane_count", "cpu_count", "expects_gpu"), [(32, 1, False), (1024, 1, True), (1024, 16, False)]
)
def test_many_lanes_use_gpu_unless_many_cpu_devices_share_them(mock_gpu, lane_count, cpu_count, expects_gpu):
    short_search = Workload(6e7, 2e4)
    assert choose_device(short_search, lane_count, cpu_count).device == (mock_gpu if expects_gpu else "cpu")


def test_gpu_with_low_float64_throughput_is_used_only_in_float32(mock_gpu, monkeypatch):
    monkeypatch.setattr(workload, "estimate_float64_throughput", lambda gpu: 5e10)
    assert choose_device(LARGE).device == "cpu"
    assert choose_device(LARGE, is_float64=False).device == mock_gpu


def test_machine_without_gpu_uses_cpu(monkeypatch):
    monkeypatch.setattr(workload, "list_gpus", tuple)
    assert choose_device(LARGE) == ("cpu", "JAX has no GPU")


def test_traced_workload_multiplies_nested_loop_lengths():
    def iterate(function, count):
        return jax.jit(lambda x: lax.scan(lambda x, _: (function(x), None), x, length=count)[0])

    nested = estimate_workload(iterate(iterate(lax.sin, 7), 11), np.ones(100))
    assert nested == (7 * 11 * 100, 7 * 11 * estimate_workload(lax.sin, np.ones(100)).launch_count)


def test_traced_workload_counts_larger_branch():
    def branch(is_double, x):
        return lax.cond(is_double, lambda: lax.sin(lax.sin(x)), lambda: lax.cos(x))

    assert estimate_workload(branch, True, np.ones(1000)).operation_count == pytest.approx(2000, abs=2)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jnp.matmul, [(30, 50), (50, 70)]),
        (lambda x, kernel: lax.conv(x, kernel, (1,), "VALID"), [(2, 3, 40), (5, 3, 7)]),
    ],
)
def test_traced_workload_of_products_is_proportional_to_xla_flop_count(function, shapes):
    arguments = [np.ones(shape, np.float32) for shape in shapes]
    with jax.default_device("cpu"):
        multiply_add_count = jax.jit(function).lower(*arguments).cost_analysis()["flops"] / 2
    operation_count = estimate_workload(function, *arguments).operation_count
    assert operation_count == multiply_add_count * workload.MATRIX_OPERATION_WEIGHT
