import math

import jax
import numpy as np
import pytest

from jaxbo import Float, Int, Problem, Random, Search, Study
from jaxbo.space.space import Space


@pytest.mark.parametrize(
    ("parameter_type", "low", "high", "log", "message"),
    [
        (Float, 2, 1, False, "low must not exceed high"),
        (Int, 2, 1, False, "low must not exceed high"),
        (Float, 1, 1, False, "low equals high"),
        (Float, 0, 1, True, "low > 0"),
        (Int, 0, 9, True, "low > 0"),
        (Float, 0, math.inf, False, "finite"),
        (Float, math.nan, 1, False, "finite"),
        (Float, "0", 1, False, "numbers"),
        (Int, 0.5, 3, False, "must be integers"),
        (Int, 0, 2**60, False, "wider range"),
    ],
)
def test_invalid_bounds_raise(parameter_type, low, high, log, message):
    with pytest.raises(ValueError, match=message):
        parameter_type(low, high, log=log)


def test_bounds_are_converted_to_python_numbers():
    assert repr(Int(np.int64(2), 1e3, log=True)) == "Int(low=2, high=1000, log=True)"
    assert repr(Float(np.float32(0.5), 1)) == "Float(low=0.5, high=1.0, log=False)"


@pytest.mark.parametrize(
    ("parameter_type", "settings", "message"),
    [
        (Float, {"step": 0.7}, "set high to 9.8 or 10.5"),
        (Float, {"step": 1e8}, "step must divide"),
        (Int, {"step": 3}, "set high to 9 or 12"),
        (Int, {"step": 2.5}, "must be integers"),
        (Int, {"step": 0}, "positive"),
        (Float, {"step": 1e-20}, "increase or omit step"),
        (Float, {"shape": (3, 0)}, "shape must"),
        (Float, {"shape": 2.5}, "shape must"),
        (Float, {"when": "sgd"}, "must be a dict"),
    ],
)
def test_invalid_setting_raises(parameter_type, settings, message):
    with pytest.raises(ValueError, match=message):
        parameter_type(0, 10, **settings)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        (Float(-0.35, 0.7, step=0.07), [float(f"{cents}e-2") for cents in range(-35, 71, 7)]),
        (Float(0.1, 3.4, step=1.1, log=True), [0.1, 1.2, 2.3, 3.4]),
        (Int(10**9, 10**9 + 6, step=3), [10**9, 10**9 + 3, 10**9 + 6]),
    ],
)
def test_stepped_values_equal_decimal_literals(parameter, expected, x64):
    space, points = Space.create_from_parameters({"x": parameter}), np.linspace(0, 1, 200)[:, None]
    assert sorted({space.decode_values(point)["x"] for point in points}) == expected
    assert [space.completed({"x": value})["x"] for value in expected] == expected
    with jax.enable_x64(x64):
        compiled = np.unique(jax.jit(space.decode_arrays)(points)["x"])
    assert (compiled == np.array(expected, compiled.dtype)).all()


def test_float32_steps_are_decoded_without_division():
    parameter = Float(-0.35, 0.7, step=0.07)
    assert "div" not in str(jax.make_jaxpr(parameter.decode_array)(np.arange(16, dtype=np.float32)))


@pytest.mark.parametrize(
    "params", [{"x": 0.25}, {"x": 1.1}, {"w": [1, 2]}, {"w": [[1, 2.5]]}, {"w": [[1, 4]]}]
)
def test_value_off_grid_or_of_wrong_shape_raises(params):
    space = Space.create_from_parameters({"x": Float(0, 1, step=0.1), "w": Int(0, 3, shape=(1, 2))})
    assert space.completed({"x": 0.1 * 3, "w": [[1, 2]]})["x"] == 0.3
    with pytest.raises(ValueError, match="is outside"):
        space.completed({"x": 0.3, "w": [[1, 2]]} | params)


def test_integer_that_overflows_32_bits_raises():
    search = Search(Problem({"n": Int(0, 2**33)}, minimize="value"), sampler=Random())
    with pytest.raises(ValueError, match="enable_x64"):
        jax.eval_shape(lambda key: search.run(key, lambda p: p["n"]), jax.random.key(0))


def test_mutating_returned_array_does_not_change_recorded_params():
    study = Study(Problem({"w": Int(1, 9, shape=(2, 3))}, minimize="value"), sampler=Random())
    trial = study.ask()
    original = trial.params["w"].copy()
    assert (type(original), original.shape, original.dtype) == (np.ndarray, (2, 3), int)
    study.tell(trial, 0)
    for returned in (trial.params["w"], study.result().best_params["w"], study.result().trials.w[0]):
        returned[:] = 0
    assert (study.result().best_params["w"] == original).all()


def test_program_length_does_not_grow_with_array_length():
    def count_equations(length):
        space = {"w": Float(-1, 1, shape=length), "n": Int(0, 3, shape=length)}
        search = Search(Problem(space, minimize="value"), trials=16)
        return str(jax.make_jaxpr(search.step)(search.create_host_state(np.zeros(2, np.uint32)))).count(" = ")

    assert count_equations(500) <= count_equations(20)
