"""Which device `training.choose_fit_device` chooses, on mock hardware."""

from types import SimpleNamespace

import jax
import pytest

from jaxbo.gp.standalone import training
from jaxbo.gp.standalone.training import choose_fit_device
from jaxbo.runtime import workload
from jaxbo.runtime.devices import get_cpu

H100 = SimpleNamespace(platform="gpu", core_count=132, compute_capability="9.0")
RTX_4090 = SimpleNamespace(platform="gpu", core_count=128, compute_capability="8.9")
RTX_3060 = SimpleNamespace(platform="gpu", core_count=28, compute_capability="8.6")


def set_hardware(monkeypatch, gpus, core_count):
    monkeypatch.setattr(workload, "list_gpus", lambda: gpus)
    monkeypatch.setattr(training, "count_cores", lambda: core_count)


@pytest.mark.parametrize(
    ("gpus", "core_count", "row_count", "expected"),
    [
        ((H100,), 1, 1_000, None),
        ((H100,), 16, 2_000, None),
        ((H100,), 16, 10_000, H100),
        ((H100,), 128, 10_000, H100),
        ((RTX_3060, H100), 16, 100_000, H100),
        ((RTX_4090,), 8, 10_000, RTX_4090),
        ((RTX_3060,), 16, 1_000_000, None),
        ((), 16, 100_000, None),
    ],
)
def test_gpu_is_chosen_only_for_large_fit_and_high_throughput(
    monkeypatch, gpus, core_count, row_count, expected
):
    set_hardware(monkeypatch, gpus, core_count)
    assert choose_fit_device(row_count).device == (expected or get_cpu())


def test_requested_device_overrides_size(monkeypatch):
    set_hardware(monkeypatch, (H100,), 16)
    with jax.default_device(get_cpu()):
        assert choose_fit_device(100_000).device == get_cpu()
    monkeypatch.setattr(workload, "is_device_requested", lambda: True)
    monkeypatch.setattr(workload, "get_host_device", lambda: RTX_3060)
    assert choose_fit_device(10).device == RTX_3060
