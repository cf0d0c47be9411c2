import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbo import Choice, Float, Int, Problem, Random, minimize
from jaxbo.space.constraints import compute_residual

SPACE = {"solver": Choice(["adam", "sgd", None]), "bias": Choice([True, False]), "x": Float(0, 1)}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (lambda p: p["solver"] == "sdg", "'sdg' is not among"),
        (lambda p: p["solver"] in ("adam", "sgd"), "with &"),
        (lambda p: (p["solver"] is None) | (p["x"] > 0.5), "== None"),
        (lambda p: (p["bias"] is True) | (p["x"] > 0.5), "not with is"),
        (lambda p: (p["solver"].index > 0) & (p["bias"] is True), "not with is"),
        (lambda p: isinstance(p["solver"], str), "isinstance"),
        (lambda p: p["solver"] > "b", "not the option itself"),
        (lambda p: bool(p["solver"]), "not the option itself"),
        (lambda p: p["solver"].startswith("s"), r"\.map"),
    ],
)
def test_untraceable_operation_on_choice_raises(where, message):
    with pytest.raises(ValueError, match=message):
        Problem(SPACE, minimize="value", where=where)


def test_constraints_on_different_options_are_unequal():
    space = {"c": Choice([f"option {index}" for index in range(1200)])}
    first, second = (
        Problem(space, minimize="value", where=lambda p, name=name: p["c"].map(lambda option: option == name))
        for name in ("option 600", "option 601")
    )
    assert first != second


def test_constraints_compare_by_trace():
    space, bound = {"a": Float(0, 1), "b": Float(0, 1)}, 0.5

    def is_below_bound(p):
        return p["a"] < bound

    first = Problem(space, minimize="loss", where=is_below_bound)
    assert first == Problem(space, minimize="loss", where=lambda p: p["a"] < 0.5)
    bound = 0.5 + 1e-12
    assert first != Problem(space, minimize="loss", where=is_below_bound)


@pytest.mark.parametrize("size", [2, 5000])
def test_jitted_constraints_with_different_constants_are_unequal(size):
    def create_problem(bound):
        bounds = np.append(np.ones(size), bound)
        return Problem({"x": Float(0, 1)}, minimize="value", where=jax.jit(lambda p: (p["x"] < bounds).all()))

    assert create_problem(0.3) == create_problem(0.3) != create_problem(0.4)


def test_jitted_constraint_reads_current_value_of_closure():
    bounds = {}
    where = jax.jit(lambda p: p["x"] < bounds["x"])
    for bounds["x"] in (0.4, 0.6):
        problem = Problem({"x": Float(0, 1)}, minimize="value", where=where)
        assert problem.is_allowed_on_host(np.array([[0.5]]))[0] == (bounds["x"] > 0.5)


def test_constraint_on_one_branch_does_not_exclude_other_branches():
    """Neither the defaults nor the bounds of `a` and `b` satisfy this constraint."""
    space = {"mode": Choice(["on", "off"])} | dict.fromkeys("ab", Int(0, 20, when={"mode": "on"}))
    calls = []
    minimize(lambda p: calls.append(p) or 0, space, sampler=Random(), where=lambda p: p["a"] * p["b"] == 91)
    assert {tuple(p.values()) for p in calls} == {("off",), ("on", 7, 13), ("on", 13, 7)}


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (lambda x: x.sum() <= 7, 0),
        (lambda x: (x.sum() <= 1) & (x[0] > 3), 6 + 2),
        (lambda x: (x.sum() <= 1) | (x[0] > 3), 1 / (1 / 6 + 1 / 2)),
        (lambda x: jnp.all(jnp.diff(x) < 0), 1 + 2),
        (jax.jit(lambda x: ~(x > 1.5).any()), 0.5 + 2.5),
    ],
)
def test_residual_is_distance_from_satisfying_comparisons(predicate, expected):
    residual = jax.jit(lambda point: compute_residual(predicate, point))(np.array([1.0, 2.0, 4.0]))
    assert float(residual) == pytest.approx(expected)
