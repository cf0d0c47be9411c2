"""The `backtest devices` command: list devices and the placement of workloads, and time a sweep."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

import backtest
import jaxbo
from backtest.cli.options import Flags
from backtest.cli.output import print_lines, print_table
from backtest.compute.batching import Placement
from backtest.compute.estimates import estimate_sweep, is_kernel_build_justified
from backtest.strategies import sma_cross
from jaxbo.gp.standalone.training import choose_fit_device
from jaxbo.runtime.devices import Device, count_cores, estimate_float64_throughput, get_cpu, list_gpus
from jaxbo.runtime.workload import DeviceChoice
from jaxbo.study.step import choose_capacity, choose_study_device

_SWEEP_SHAPES = ((10_000, 1_000), (10_000, 20_000), (1_000_000, 100), (100_000, 100_000))  # Bars, sets.
_STUDY_SHAPES = ((100, 6, 1), (2_000, 100, 1), (10_000, 100, 256))  # Trials, dimensions, batch size.
_FIT_ROW_COUNTS = (500, 10_000)
_TIMED_BAR_COUNT, _TIMED_SETS_PER_CORE = 10_000, 2048


def report_devices(flags: Flags) -> dict[str, Any]:
    """Run `backtest devices`, and return its JSON result."""
    cpu = get_cpu()
    devices = [*([cpu] if cpu else []), *list_gpus()]
    report = {
        "devices": [
            {"name": _format_device_name(device), "details": _describe_device(device)} for device in devices
        ],
        "placement": [
            {"work": workload, "device": _format_device_name(choice.device), "reason": choice.reason}
            for workload, choice in _list_placements()
        ],
    }
    if not flags.as_json:
        print_lines(f"Found by jax {jax.__version__}")
        print_table([list(row.values()) for row in report["devices"]], 2)
        if not list_gpus():
            print_lines(
                "  No GPU. For one from NVIDIA, install the `cuda` extra and leave JAX_PLATFORMS unset."
            )
        print_lines("", "Where work runs")
        print_table([list(row.values()) for row in report["placement"]], 3)
    set_count = _TIMED_SETS_PER_CORE * count_cores()
    print_lines("", f"Timing a sweep of {set_count:,} sets on {_TIMED_BAR_COUNT:,} bars")
    timings = list(_time_sweeps(devices, set_count))
    if not flags.as_json:
        rows = (
            [name, f"{first_seconds:.2f} s", f"{1e3 * warm_seconds:.1f} ms", f"{difference:.0e}"]
            for name, first_seconds, warm_seconds, difference in map(dict.values, timings)
        )
        print_table([["", "first call", "warm", "largest difference"], *rows], 1)
    return report | {"timings": timings}


def _format_device_name(device: Device | str) -> str:
    return "CPU" if getattr(device, "platform", device) == "cpu" else f"GPU {device.id}"  # type: ignore[union-attr]


def _describe_device(device: Device) -> str:
    if device.platform == "cpu":
        return f"{count_cores()} cores"
    return (
        f"{device.device_kind}, compute capability {device.compute_capability}, {device.core_count} "
        f"multiprocessors, about {2e-12 * estimate_float64_throughput(device):.1f} TFLOPS in float64"
    )


def _list_placements() -> Iterator[tuple[str, DeviceChoice]]:
    """Yield a description of each typical workload, with the device chosen for it and the reason."""
    yield "run, and tune one trial at a time", _choose_sweep_device(100_000, 1)
    for bar_count, set_count in _SWEEP_SHAPES:
        yield f"sweep, {set_count:,} sets on {bar_count:,} bars", _choose_sweep_device(bar_count, set_count)
    for trial_count, dimension_count, batch_size in _STUDY_SHAPES:
        problem = jaxbo.Problem({"x": jaxbo.Float(0, 1, shape=(dimension_count,))}, minimize="value")
        search = jaxbo.Search(problem, jaxbo.Bayes(), choose_capacity(trial_count, trial_count))
        workload = f"Bayes, {trial_count:,} trials in {dimension_count} dimensions, batch {batch_size}"
        yield workload, choose_study_device(search, batch_size, trial_count)
    for row_count in _FIT_ROW_COUNTS:
        yield f"GP.fit, {row_count:,} rows", choose_fit_device(row_count)


def _choose_sweep_device(bar_count: int, set_count: int) -> DeviceChoice:
    placement = Placement.create_from_settings()
    default, gpus = placement.small_batch_devices[0], placement.kernel_gpus
    if default.platform != "cpu":
        return DeviceChoice(default, "JAX_PLATFORMS excludes the CPU")
    if not gpus:
        return DeviceChoice(default, "JAX has no GPU")
    estimate = estimate_sweep(set_count, (bar_count,), gpus)
    reason = (
        f"about {1e3 * estimate.cpu_seconds:,.0f} ms on the CPU, {1e3 * estimate.gpu_seconds:,.0f} on a GPU"
    )
    if not is_kernel_build_justified(estimate.saved_seconds, is_overlapped=True):
        return DeviceChoice(default, reason)
    is_immediate = is_kernel_build_justified(estimate.saved_seconds, is_overlapped=False)
    return DeviceChoice(
        gpus[0], reason + "; with a compilation cache, only once repeated" * (not is_immediate)
    )


def _time_sweeps(devices: list[Device], set_count: int) -> Iterator[dict[str, Any]]:
    """Run one sweep twice on each device, and compare its metrics with those of the first device."""
    bars, rng = backtest.synthetic_bars(_TIMED_BAR_COUNT, interval="1h"), np.random.default_rng(0)
    sets = pd.DataFrame({"fast": rng.integers(5, 50, set_count), "slow": rng.integers(50, 400, set_count)})
    tables = []
    for device in devices:
        durations = []
        for _ in range(2):
            start = time.perf_counter()
            with jax.default_device(device):
                table = backtest.sweep(sma_cross, bars, sets, metrics=["sharpe", "max_drawdown", "trades"])
            durations.append(time.perf_counter() - start)
        tables.append(table)
        yield {
            "device": _format_device_name(device),
            "first_seconds": durations[0],
            "warm_seconds": durations[1],
            "difference": float((table - tables[0]).abs().to_numpy().max()),
        }
