"""Timing a call."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Prepares its inputs, untimed, and returns the call to time.
Workload = Callable[[], Callable[[], Any]]


class Timing(NamedTuple):
    first: float
    warm: float
    result: Any = None


def time_once(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that the call takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def time_repeatedly(call: Callable[[], Any], count: int) -> list[float]:
    return [time_once(call)[0] for _ in range(count)]


def measure_best_time(call: Callable[[], Any], repeats: int = 2, seconds: float = 0.5) -> Timing:
    """Return the first call's time, and the best of at least `repeats` more that fill at least `seconds`."""
    times: list[float] = []
    gc.collect()
    while len(times) <= repeats or sum(times[1:]) < seconds:
        elapsed, result = time_once(call)
        times.append(elapsed)
    return Timing(times[0], min(times[1:]), result)


def measure_workload(workload: Workload, repeats: int = 5, timeout: float = 0.5) -> Timing:
    """Return the first call's time, and the median of up to `repeats` more, within `timeout` seconds.

    Unlike `measure_best_time`, it suits calls that differ, such as the suggestions of a growing study.
    """
    call, times = workload(), []
    first, result = time_once(call)
    while len(times) < repeats and sum(times) < timeout:
        times.append(time_once(call)[0])
    return Timing(first, statistics.median(times or [float("nan")]), result)
