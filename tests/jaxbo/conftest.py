"""Shared fixtures. Most tests search the same unit square, so that they share one compiled program."""

import jax
import pytest

import jaxbo
from jaxbo.runtime.devices import use_single_blas_thread
from tests.support.fork_server import run_forked  # noqa: F401


@pytest.fixture
def square():
    return {"x": jaxbo.Float(0, 1), "y": jaxbo.Float(0, 1)}


@pytest.fixture
def problem(square):
    return jaxbo.Problem(square, minimize="value")


@pytest.fixture
def bowl():
    """A quadratic with its minimum of zero at (0.3, 0.6). The best of 25 random points is about 0.01."""
    return lambda p: (p["x"] - 0.3) ** 2 + (p["y"] - 0.6) ** 2


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def optimized_compilation():
    """Compile with XLA's optimisations, for a program that would otherwise run longer than it compiles."""
    previous = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture
def single_blas_thread():
    """For `Search.run` with `Bayes`, in which idle BLAS threads would spin for ten times the useful work."""
    with use_single_blas_thread():
        yield


@pytest.fixture
def compilations():
    """A list that gains an item for each program compiled, eager operations included."""
    events = []

    def record_compilation(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture
def compilation_devices():
    """A list that gains the value of `jax.default_device` each time that a program is lowered."""
    devices = []

    def record_device(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            devices.append(jax.default_device.value)

    jax.monitoring.register_event_duration_secs_listener(record_device)
    yield devices
    jax.monitoring.unregister_event_duration_listener(record_device)


@pytest.fixture
def mock_gpu(monkeypatch):
    """Offer the CPU's `Device` object as an H100. Work that stays on the CPU uses the string "cpu"."""
    device = jax.local_devices(backend="cpu")[0]
    for module in ("jaxbo.runtime.workload", "jaxbo.drivers.seeds"):
        monkeypatch.setattr(f"{module}.list_gpus", lambda: (device,))
    monkeypatch.setattr("jaxbo.runtime.workload.estimate_float64_throughput", lambda gpu: 1.4e13)
    return device
