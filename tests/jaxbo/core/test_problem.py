import math

import pytest

from jaxbo import Float, Problem

SPACE = {"a": Float(0, 1), "b": Float(0, 1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": {}}, "non-empty"),
        ({"space": {"a": (0, 1)}}, r"'a' must be Float.*got \(0, 1\)"),
        ({"space": {1: Float(0, 1)}}, "string"),
        ({"space": {"status": Float(0, 1)}}, "'status' is a column"),
        ({"minimize": None}, "name a goal"),
        ({"minimize": ["gain", "gain"]}, "must be unique"),
        ({"maximize": "gain", "standard_error": "error"}, "standard_error='error' requires one goal"),
        ({"minimize": "a"}, "'a' is a column"),
        ({"where": "a < b"}, "must be a function"),
        ({"where": lambda p: p["c"] > 0}, "reads 'c'"),
        ({"where": lambda p: p["a"] - p["b"]}, "one boolean"),
        ({"where": lambda p: 0.1 < p["a"] < p["b"]}, "with &"),
        ({"where": lambda p: math.sqrt(p["a"]) < 1}, "jax.numpy"),
    ],
)
def test_invalid_argument_raises(changes, message):
    with pytest.raises(ValueError, match=message):
        Problem(**{"space": SPACE, "minimize": "loss"} | changes)
