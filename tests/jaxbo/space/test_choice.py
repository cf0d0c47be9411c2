import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbo import Choice, Problem, Random, Study, minimize
from jaxbo.space.space import Space


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "no options"),
        ((["a", "b", "a"],), "'a' is repeated"),
        (([[1, 2], [1, 2]],), "is repeated"),
        (([math.nan, float("nan")],), "is repeated"),
        (([2, np.int64(2)],), "is repeated"),
        (("abc",), "must be a list"),
        (({"a", "b"},), "must be a list"),
        ((3,), "must be a list"),
        ((["a"], "b"), "in one list"),
    ],
)
def test_invalid_options_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        Choice(*arguments)


def test_objective_and_result_receive_options_by_identity():
    def create_options():
        return ["a", None, True, 1, 1.0, (1, 2), [1, 2], {"k": [1]}, {3}, np.arange(2), math.sin]

    # The second search shares the first one's program, but must not receive its objects.
    for options in (create_options(), create_options()):
        calls = []
        space = {"c": Choice(options)}
        result = minimize(lambda p, calls=calls: calls.append(p["c"]) or 0, space, sampler=Random())
        assert sorted(map(id, calls)) == sorted(map(id, options))
        assert list(map(id, result.trials.c)) == list(map(id, calls))
        assert result.best_params["c"] is calls[0]


def test_added_value_resolves_to_equal_option():
    options = [1, 1.0, 32, [4, 5]]
    study = Study(Problem({"c": Choice(options)}, minimize="value"))
    for value in [np.int64(1), 1.0, 32.0, [4, 5]]:
        study.add({"c": value}, 0)
    assert list(map(id, study.result().trials.c)) == list(map(id, options))
    with pytest.raises(ValueError, match="c='32' is outside"):
        study.add({"c": "32"}, 0)


@pytest.mark.parametrize(
    ("options", "operation", "expected"),
    [
        ([32, 64.5], lambda c: 2 * c, [64, 129]),
        ([True, False], lambda c: ~c, [False, True]),
        ([np.ones(2), np.arange(2)], lambda c: c.sum(), [2, 1]),
        (["a", None], lambda c: c != "a", [False, True]),
        ([None, 3], lambda c: np.int64(3) == c, [False, True]),
        ([jnp.square, jnp.negative], lambda c: c(3.0), [9, -3]),
        ([(1, "x"), (5, "y")], lambda c: c[0] + ([*c][1] == "x"), [2, 5]),
        ([(8,), (8, 8)], lambda c: c.map(len), [1, 2]),
    ],
)
def test_compiled_code_supports_each_option_type(options, operation, expected):
    space = Space.create_from_parameters({"c": Choice(options)})
    compiled = jax.jit(jax.vmap(lambda point: operation(space.decode_arrays(point)["c"])))
    assert compiled(np.array([[0.2], [0.8]])).tolist() == expected


def test_traced_choices_compare_by_option_not_by_index():
    space = Space.create_from_parameters({"a": Choice(["x", "y"]), "b": Choice(["y", "z", "x"])})
    params = space.decode_arrays(np.array([[a, b] for a in (0.2, 0.8) for b in (0.1, 0.5, 0.9)]))
    assert (params["a"] == params["b"]).tolist() == [a == b for a in "xy" for b in "yzx"]
