import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxbo import Int, Problem, Random, maximize, minimize, optimize


def test_maximize_finds_maximum(square, bowl):
    result = maximize(lambda p: 1 - bowl(p), square, trials=25)
    assert result.best_value == result.trials.value.max() == pytest.approx(1, abs=1e-5)
    assert result.stopped == "trials"


def test_each_returned_outcome_becomes_column(square):
    problem = Problem(square, minimize="error")
    result = optimize(lambda p: {"size": p["y"], "error": p["x"]}, problem, trials=9, sampler=Random())
    table = result.trials
    assert table.columns.tolist() == ["x", "y", "error", "size", "value", "status", "failure"]
    assert table.error.tolist() == table.value.tolist() == table.x.tolist()
    assert result.best_value == table.x.min()


def test_search_stops_when_space_is_exhausted():
    result = minimize(
        lambda p: p["a"] + p["b"], {"a": Int(1, 3), "b": Int(1, 3)}, trials=16, sampler=Random()
    )
    assert (len(result.trials), result.stopped, result.best_value) == (9, "exhausted", 2)


def test_exception_fails_only_its_trial(square):
    table = minimize(lambda p: math.sqrt(0.7 - p["x"]) + p["x"], square, trials=15).trials
    assert ((table.status == "failed") == (table.x > 0.7)).all()
    assert table.failure.str.startswith("ValueError").sum() == (table.x > 0.7).sum() > 0


def test_objective_error_is_raised_when_first_ten_trials_fail(square):
    calls = []
    with pytest.raises(KeyError, match="typo") as caught:
        minimize(lambda p: calls.append(p) or p["typo"], square, trials=60)
    assert caught.traceback[-1].name == "<lambda>"
    assert len(calls) == 10


def test_search_raises_when_every_value_is_nan(square):
    with pytest.raises(ValueError, match="every trial failed"):
        minimize(lambda p: math.nan, square, trials=12)


def test_none_value_raises_only_before_first_success(square):
    with pytest.raises(ValueError, match="must return a number"):
        minimize(lambda p: None, square, trials=60)
    values = iter([1.0, None, 2.0])
    assert minimize(lambda p: next(values), square, trials=3).trials.status.tolist() == [
        "done",
        "failed",
        "done",
    ]


def test_objective_runs_at_user_precision(square):
    assert minimize(lambda p: jnp.asarray(p["x"]).dtype.itemsize, square, trials=2).best_value == 4


def test_keyboard_interrupt_carries_partial_result(square):
    values = [2.0, 1.0]

    def evaluate_params(p):
        if not values:
            raise KeyboardInterrupt
        return values.pop()

    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(evaluate_params, square, sampler=Random())
    assert caught.value.result.trials.status.tolist() == ["done", "done", "pending"]


def test_noisy_result_prints_recommended_params_first(square, bowl):
    generator = np.random.default_rng(0)
    result = minimize(lambda p: bowl(p) + 0.1 * generator.normal(), square, trials=40)
    assert result.best_value < 0
    assert result.recommended != result.best_params
    assert repr(result).startswith(f"Result(recommended={result.recommended}, ")
    assert f"{result.recommended['x']:.6g}" in result._repr_html_().split("<tr><td>")[1]
