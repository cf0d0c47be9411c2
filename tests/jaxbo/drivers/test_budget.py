import time

import numpy as np
import pytest

import jaxbo

RANDOM = {"sampler": jaxbo.Random()}


def create_scripted_objective(values):
    values = iter(values)
    return lambda p: next(values)


@pytest.mark.parametrize(("search", "sign"), [(jaxbo.minimize, 1), (jaxbo.maximize, -1)])
def test_search_stops_at_first_value_that_reaches_target(square, search, sign):
    result = search(
        create_scripted_objective(sign * np.array([5, np.nan, 7, 2, 1])), square, target=sign * 2, **RANDOM
    )
    assert result.stopped == "target"
    assert result.best_so_far.tolist() == [5 * sign, 5 * sign, 5 * sign, 2 * sign]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1, 1e9)])
def test_patience_is_scale_invariant_and_ignores_tiny_improvements(square, scale, offset):
    values = np.array([9, 8, 10, 5, 6, 1, 0.9999, 7, 0.9998, 0, 0]) * scale + offset
    result = jaxbo.minimize(create_scripted_objective(values), square, patience=3, **RANDOM)
    assert (result.stopped, len(result.trials)) == ("patience", 9)


def test_search_stops_when_seconds_have_elapsed(square, monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def advance_clock(p):
        now[0] += 1000
        return p["x"]

    result = jaxbo.minimize(advance_clock, square, seconds=3500, **RANDOM)
    assert (result.stopped, len(result.trials)) == ("seconds", 4)


def test_callback_runs_after_each_batch_and_can_stop_search(square, bowl):
    trial_counts = []

    def record_count(result):
        trial_counts.append(len(result.trials))
        return len(trial_counts) == 3

    assert jaxbo.minimize(bowl, square, batch=4, callback=record_count, **RANDOM).stopped == "callback"
    assert trial_counts == [4, 8, 12]


@pytest.mark.parametrize(
    "options", [{"seconds": 0}, {"target": float("nan")}, {"patience": 0.5}, {"callback": 3}]
)
def test_invalid_stopping_option_raises_with_its_name(square, bowl, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jaxbo.minimize(bowl, square, **options)
