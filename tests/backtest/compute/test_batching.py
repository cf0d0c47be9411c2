"""The choice of devices, lane counts and jobs, on emulated machines."""

import os
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

import backtest
from backtest import loops
from backtest.compute import batching, estimates
from backtest.compute.batching import Placement, schedule_jobs
from backtest.runs import backtester
from backtest.tracing.strategy import trace_strategy
from tests.support.gpu import FakeGpu
from tests.support.markets import make_stop_parameter_sets, trade_cross_with_stops

METRICS = ["sharpe", "total_return", "max_drawdown", "trades"]
SEVERAL_DEVICES_SCRIPT = """
import jax
before = dict(jax.config.values)
import backtest, jaxbo, pandas as pd
from backtest import run, sweep, tune
assert jax.config.values == before
jax.config.update("jax_num_cpu_devices", 3)  # It raises once a back end has started.

from backtest.runs import backtester
from tests.support.markets import trade_cross_with_stops, make_stop_parameter_sets

used, run_batch = set(), backtester.run_batch
def record_devices(*arguments):
    results = run_batch(*arguments)
    used.update(shard.device for shard in results["sharpe"].addressable_shards)
    return results
backtester.run_batch = record_devices

bars, sets, metrics = backtest.synthetic_bars(600), make_stop_parameter_sets(3500), ["sharpe", "trades"]
several = sweep(trade_cross_with_stops, bars, sets, metrics=metrics)
assert len(used) == 3
used.clear()
with jax.default_device(jax.devices()[2]):
    one = sweep(trade_cross_with_stops, bars, sets, metrics=metrics)
pd.testing.assert_frame_equal(several, one, rtol=1e-11, atol=1e-13)
assert used == {jax.devices()[2]}

# An array on another device, in a strategy that is checked for look-ahead; and a lazy result.
from tests.support.markets import make_bars
weights = jax.device_put(jax.numpy.full(2, 0.25), jax.devices()[1])
def hold_weight(bars, p):
    return weights.sum() * p["size"][0] * bars.close.cumsum() / bars.close.cumsum()
used.clear()
with jax.default_device(jax.devices()[2]):
    result = run(hold_weight, make_bars(1, 1, 1, 1, 1, 2), {"size": 4 * weights})
weights = 0 * weights
assert abs(result.gross_return - 0.5) < 1e-12
assert used == {jax.devices()[2]}

search = jaxbo.Search(jaxbo.Problem({"x": jaxbo.Float(0, 1)}, minimize="value"), jaxbo.TPE(), 16)
def find_best_value(key):
    return search.best(search.run(key, lambda p: (p["x"] - 0.3) ** 2)).value
keys = jax.random.split(jax.random.key(0), 7)
values, indices = jaxbo.map_seeds(lambda key: (find_best_value(key), jax.lax.axis_index("seeds")), keys)
assert values.tolist() == jax.lax.map(find_best_value, keys).tolist()
assert set(indices.tolist()) == {0, 1, 2}
"""


@pytest.mark.slow
def test_several_devices_equal_one_device_and_importing_changes_no_setting(pytestconfig):
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run(
        [sys.executable, "-c", SEVERAL_DEVICES_SCRIPT], check=True, cwd=pytestconfig.rootpath, env=settings
    )


@pytest.fixture
def machine(monkeypatch):
    """A function that emulates two cores and GPUs with these memory statistics, with or without a `cpu`."""

    def emulate_gpus(*stats, cpu=True):
        gpus = [SimpleNamespace(**asdict(FakeGpu()), memory_stats=lambda x=x: x) for x in stats]

        def list_devices(backend=None):
            if backend == "cpu" and not cpu:
                raise RuntimeError("Unknown backend cpu")
            return list_real_devices(backend=backend) if backend == "cpu" else gpus

        monkeypatch.setattr(jax, "local_devices", list_devices)

    list_real_devices = jax.local_devices
    for module in (batching, estimates):
        monkeypatch.setattr(module, "count_cores", lambda: 2)
    return emulate_gpus


def make_stats(limit, used=0):
    return {"bytes_limit": limit << 30, "bytes_in_use": used << 30}


def schedule_sweep(set_count, set_bytes=0, bar_count=50_000, program=None):
    """Return the platform, the lane count and the device count that a sweep gets."""
    program = program or SimpleNamespace(shape=(bar_count,), workspace_bytes=set_bytes)
    shape, jobs = schedule_jobs(Placement.create_from_settings(), program, set_count)
    assert np.concatenate(jobs).tolist() == list(range(set_count))
    assert all(0 < len(job) <= shape.chunk_count * shape.lane_count for job in jobs)
    return shape.devices[0].platform, shape.lane_count, len(shape.devices)


@pytest.mark.parametrize("set_count", [1, 2, 63, 64, 65, 1000, 20_001])
@pytest.mark.parametrize("set_bytes", [0, 10 << 20, 1 << 30])
def test_chunk_fits_in_memory_and_each_set_is_in_one_job(set_count, set_bytes):
    lane_count = schedule_sweep(set_count, set_bytes)[1]
    assert lane_count == 1 or lane_count * set_bytes <= 2 << 30


@pytest.mark.parametrize(
    ("stats", "lane_count"),
    [
        ([make_stats(60)], 4096),
        ([make_stats(6)], 512),
        ([make_stats(60, used=59)], 64),
        ([make_stats(60), make_stats(6)], 2 * 512),
        ([None], 512),
    ],
)
def test_lane_count_follows_the_gpu_with_least_free_memory(machine, stats, lane_count):
    machine(*stats, cpu=False)
    assert schedule_sweep(100_000, 1 << 20) == ("gpu", lane_count, len(stats))


def test_gpu_is_chosen_only_for_wide_chunks(machine):
    machine(make_stats(60))
    assert [schedule_sweep(count, bar_count=5_000_000)[0] for count in (1, 64, 4095)] == ["cpu"] * 3
    assert [schedule_sweep(count, bar_count=5_000_000)[:2] for count in (4096, 50_000)] == [
        ("gpu", 4096),
        ("gpu", 65_536),
    ]
    assert schedule_sweep(50_000, 8 << 20, bar_count=5_000_000)[0] == "cpu"
    assert (
        schedule_sweep(50_000, bar_count=10_000)[0] == "cpu"
    )  # The CPU finishes before the GPU has compiled.


def test_xla_out_of_memory_shrinks_the_chunk_and_then_moves_to_the_cpu(machine, market, monkeypatch):
    def record_schedule(*arguments):
        shape, jobs = schedule_jobs(*arguments)
        shapes.append(shape)
        return shape, jobs

    def prepare_or_exhaust_memory(self, sets, device, start):
        if device.platform != "cpu":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return prepare_inputs(self, sets, device, start)

    shapes, prepare_inputs, sets = [], backtester.Backtester.prepare_inputs, make_stop_parameter_sets(5000)
    expected = backtest.sweep(trade_cross_with_stops, market, sets, metrics=METRICS)
    machine(make_stats(60))
    monkeypatch.setattr(Placement, "kernel_gpus", ())
    monkeypatch.setattr(batching, "is_xla_faster_on_gpu", lambda *_: True)
    monkeypatch.setattr(backtester, "schedule_jobs", record_schedule)
    monkeypatch.setattr(backtester.Backtester, "prepare_inputs", prepare_or_exhaust_memory)
    pd.testing.assert_frame_equal(
        backtest.sweep(trade_cross_with_stops, market, sets, metrics=METRICS), expected
    )
    assert [x.lane_count for x in shapes if x.devices[0].platform == "gpu"] == [16_384, 4096]


def test_kernel_estimate_depends_on_size_and_float64_throughput(monkeypatch):
    def is_faster(set_count, gpu):
        return estimates.estimate_sweep(set_count, (100_000,), [gpu]).saved_seconds > 0

    monkeypatch.setattr(estimates, "count_cores", lambda: 16)
    h100, rtx_3060 = FakeGpu(), FakeGpu(compute_capability="8.6", core_count=28)
    assert [is_faster(count, h100) for count in (1, 256, 4096, 10**6)] == [False, False, True, True]
    assert not any(is_faster(count, rtx_3060) for count in (1, 256, 4096, 10**6))


def test_memory_estimate_of_a_wide_portfolio_includes_its_orders(machine):
    machine(make_stats(8), cpu=False)
    with jax.enable_x64():
        program, _ = trace_strategy(
            lambda b, p: p["x"] * b.close, (999, 100), ["close"], {"x": np.ones(1)}, {}
        )
    lane_count = schedule_sweep(100_000, program=program)[1]
    assert 64 < lane_count < (2 << 30) / (8 * loops.BLOCK_SIZE * 100)


def test_requested_device_is_used_for_any_set_count(machine):
    machine(make_stats(60), make_stats(60))
    with jax.default_device("gpu"):
        assert schedule_sweep(1) == ("gpu", 1, 1)
    with jax.default_device("cpu"):
        assert schedule_sweep(50_000)[0] == "cpu"
