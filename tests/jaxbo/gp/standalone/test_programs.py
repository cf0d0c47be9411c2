from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxbo import GP
from jaxbo.gp.standalone import programs, regression
from jaxbo.gp.standalone.programs import run_with_cpu_fallback
from jaxbo.gp.standalone.training import Trainer
from jaxbo.kernels import RBF
from jaxbo.runtime.devices import get_cpu, use_device
from jaxbo.runtime.workload import DeviceChoice

GPU = SimpleNamespace(platform="gpu")


@pytest.fixture
def mock_default_device(monkeypatch):
    """Run on the CPU whatever is sent to a mock GPU."""
    monkeypatch.setattr(programs, "use_device", lambda device: use_device(get_cpu()))


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 763MiB"),
        jax.errors.JaxRuntimeError("INTERNAL: cuSolver internal error"),
        ValueError("RESOURCE_EXHAUSTED: Out of memory"),
    ],
)
def test_fit_falls_back_to_cpu_when_gpu_is_out_of_memory(monkeypatch, mock_default_device, error):
    x = np.linspace(0, 1, 30)
    expected, fit_solver = GP(RBF()).fit(x, np.sin(x)).predict(x), Trainer.fit_solver

    def fit_unless_on_gpu(trainer):
        if trainer.device is GPU:
            raise error
        return fit_solver(trainer)

    monkeypatch.setattr(Trainer, "fit_solver", fit_unless_on_gpu)
    monkeypatch.setattr(
        regression,
        "choose_fit_device",
        lambda row_count: DeviceChoice(GPU if row_count == len(x) else get_cpu(), ""),
    )
    with pytest.warns(UserWarning, match="runs on the CPU"):
        fitted = GP(RBF()).fit(x, np.sin(x))
    np.testing.assert_array_equal(fitted.predict(x), expected)


def test_input_error_on_gpu_is_not_retried(mock_default_device):
    devices = []

    def reject_input(device):
        devices.append(device)
        raise ValueError("invalid kernel")

    with pytest.raises(ValueError, match="invalid kernel"):
        run_with_cpu_fallback(reject_input, GPU)
    assert devices == [GPU]
