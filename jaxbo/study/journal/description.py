"""A problem as JSON. A journal stores it to recognise the same problem in any process and release."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.runtime.devices import use_host_device
from jaxbo.space.choice import Choice
from jaxbo.space.parameters import Float, Int
from jaxbo.space.space import resolve_conditions
from jaxbo.study.fingerprint import hash_bytes
from jaxbo.study.journal.codec import label_options

_RANGE_FIELDS = ("low", "high", "log", "step")
_CONSTRAINT_POINT_COUNT = 1024


def describe_problem(problem: Problem, budgets: Sequence[float]) -> dict[str, Any]:
    """Return everything that determines the meaning of a trial, including the sampler's `budgets`."""
    space = dict(zip(problem.space.names, problem.space.parameters, strict=True))
    conditions = resolve_conditions(space)
    return {
        "space": {name: _describe_parameter(space[name], conditions[name]) for name in space},
        "goals": {name: "maximize" if sign > 0 else "minimize" for name, sign in problem.goals},
        "at_least": {name: bound for name, side, bound in problem.limits if side > 0},
        "at_most": {name: bound for name, side, bound in problem.limits if side < 0},
        "standard_error": problem.standard_error,
        "noisy": problem.noisy,
        "where": _hash_constraint(problem),
        "budgets": list(budgets),
    }


def _describe_parameter(parameter: Any, conditions: Any) -> dict[str, Any]:
    when = {"when": {parent: sorted(levels) for parent, levels in conditions.items()}}
    if isinstance(parameter, Choice):
        return {"kind": "Choice", "options": label_options(parameter), "ordered": parameter.ordered, **when}
    fields = {name: getattr(parameter, name) for name in _RANGE_FIELDS} | {"shape": list(parameter.shape)}
    return {"kind": "Int" if isinstance(parameter, Int) else "Float", **fields, **when}


def _hash_constraint(problem: Problem) -> str | None:
    """Hash the values of `where` at fixed points. Its traced program would change with JAX's version."""
    if problem.constraint is None:
        return None
    # NumPy has frozen this generator's stream.
    points = np.random.RandomState(0).random_sample((_CONSTRAINT_POINT_COUNT, problem.space.dimensions))
    with use_host_device():
        params = jax.tree.map(jnp.asarray, problem.space.decode_arrays(points))
        is_feasible = jax.vmap(problem.constraint.function)(params)
    return hash_bytes(np.packbits(np.asarray(is_feasible)).tobytes())


def describe_difference(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Return a phrase that names the first difference between two descriptions, or `None` if they match."""
    if list(stored["space"]) != list(current["space"]):
        return f"its parameters are {list(stored['space'])}, not {list(current['space'])}"
    if stored["where"] != current["where"] and stored["space"] == current["space"]:
        return "its where constraint allows different points"
    comparisons = [
        (f"{field} of {name!r}", value, current["space"][name].get(field))
        for name, fields in stored["space"].items()
        for field, value in fields.items()
    ] + [(name, value, current[name]) for name, value in stored.items()]
    for name, stored_value, current_value in comparisons:
        # Compared as text, since 1, 1.0 and True are equal in Python.
        if json.dumps(stored_value, sort_keys=True) != json.dumps(current_value, sort_keys=True):
            return f"it has {stored_value!r} for {name}, not {current_value!r}"
    return None


def rebuild_problem(stored: dict[str, Any]) -> Problem:
    """Return a problem with which to read stored trials. It has no `where`, and its options are labels."""
    space: dict[str, Any] = {}
    for name, fields in stored["space"].items():
        if fields["kind"] == "Choice":
            space[name] = Choice(fields["options"], fields["ordered"])
        else:
            kind = Int if fields["kind"] == "Int" else Float
            space[name] = kind(**{field: fields[field] for field in (*_RANGE_FIELDS, "shape")})
    for name, fields in stored["space"].items():
        when = {
            parent: [space[parent].decode_value(np.array(level)) for level in levels]
            for parent, levels in fields["when"].items()
        }
        space[name] = dataclasses.replace(space[name], when=when)
    options = {name: stored[name] for name in ("at_least", "at_most", "standard_error", "noisy")}
    for name, direction in stored["goals"].items():
        options.setdefault(direction, []).append(name)
    return Problem(space, **options)
