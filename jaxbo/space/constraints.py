"""The known constraint between parameters that a user passes as `where=`, and its residual.

`where` is a boolean function, which gives no search direction where it is false. Its *residual* does: it is
zero at a point that satisfies the constraint, and otherwise the distance from satisfying the comparisons in
the function's trace. This is the branch distance of search-based testing (Korel 1990).
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.numerics.trace_keys import TraceKey, compute_jaxpr_key, wrap_uncached
from jaxbo.runtime.devices import use_host_device
from jaxbo.space.choice import Choice
from jaxbo.space.feasible_region import FeasibleRegion, find_anchors
from jaxbo.space.space import Params, Space

Predicate: TypeAlias = Callable[[Params], Any]

# A grid up to this size is enumerated before it is reported as exhausted; other spaces get this many draws.
MAX_ENUMERATED_POINTS = 2**22
_CHECKED_POINTS = 256
_MIN_FEASIBLE_POINTS = 3  # Among the checked points; with fewer, samplers walk in the feasible region.
_REGION_DRAWS, _MAX_BRANCH_LEVELS = 1024, 16
_FILL_POINTS, _FILL_DRAWS = 12, 2**18  # The draws are counted in columns, not points.

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_REARRANGEMENTS = ("broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "stack", "transpose")
_MIN_DISTANCE = 1e-12  # Keeps `a < b` violated where `a == b`.


@dataclass(frozen=True)
class ParameterConstraint:
    """A validated `where` function over a space. Build one with `create_from_predicate`.

    Two constraints are equal if they trace to the same program. A lambda that is written twice therefore
    compiles once, and one whose closure has changed never reuses a stale program.

    A point satisfies the constraint if `function` is true for some values of its inactive parameters. With
    the defaults alone, a constraint on one branch's parameters could exclude every other branch.

    Attributes:
        fill_points: the points from which inactive columns take their values; `None` without conditions.
        region: the region in which samplers walk, or `None` if uniform draws are feasible often enough.
    """

    function: Predicate = field(compare=False)
    space: Space = field(hash=False, repr=False)
    trace_key: TraceKey = field(repr=False)
    fill_points: np.ndarray | None = field(default=None, compare=False, repr=False)
    region: FeasibleRegion | None = field(default=None, compare=False, repr=False)

    @classmethod
    def create_from_predicate(cls, where: Predicate, space: Space) -> "ParameterConstraint":
        """Trace and validate `where`, and locate its feasible region if that is small."""
        if not callable(where):
            raise ValueError(f"where must be a function such as lambda p: p['a'] < p['b'], got {where!r}")
        with use_host_device():
            key = _trace_predicate(wrap_uncached(where), space)
            if key != _trace_predicate(where, space):  # It calls a `jit` function with a stale cached trace.
                where = wrap_uncached(where, token=key)
            with jax.core.eval_context():  # A problem may be built under `jit`.
                _check_choice_usage(where, space)
                constraint = cls(where, space, key)
                if space.cube.is_conditional.any():
                    constraint = replace(constraint, fill_points=constraint._draw_fill_points())
                return replace(constraint, region=_locate_region(constraint))

    def is_satisfied(self, points: jax.Array) -> jax.Array:
        """Return whether each row of `points` satisfies the constraint."""
        if self.fill_points is None:
            return jax.vmap(self._evaluate_point)(points)
        filled = self._fill_inactive(points)
        satisfied = jax.vmap(self._evaluate_point)(filled.reshape(-1, self.space.dimensions))
        return satisfied.reshape(filled.shape[:2]).any(axis=0)

    def compute_residuals(self, points: jax.Array) -> jax.Array:
        """Return the residual of each row of `points`, in the units of the constraint's comparisons."""
        filled = self._fill_inactive(self.space.cube.snap_points(points))
        return jax.vmap(jax.vmap(partial(compute_residual, self._evaluate_point)))(filled).min(axis=0)

    def _evaluate_point(self, point: jax.Array) -> jax.Array:
        return jnp.asarray(self.function(self.space.decode_arrays(point)))

    def _fill_inactive(self, points: jax.Array) -> jax.Array:
        """Return `points` with each fill point's values in their inactive columns, along a new first axis."""
        if self.fill_points is None:
            return points[None]
        return jnp.where(self.space.cube.is_active(points), points, self.fill_points[:, None])

    def _draw_fill_points(self) -> np.ndarray:
        """Return the default point, the two extreme corners, and some points that satisfy the constraint."""
        cube = self.space.cube
        draws = np.random.default_rng(0).random((_FILL_DRAWS // cube.dimensions + 1, cube.dimensions))
        feasible = draws[np.asarray(jax.jit(self.is_satisfied)(draws))]
        corners = np.zeros(cube.dimensions), np.ones(cube.dimensions)
        return np.vstack([cube.default_point, *corners, feasible[:_FILL_POINTS]])


def _trace_predicate(where: Predicate, space: Space) -> TraceKey:
    """Return the key of the trace of `where`, translating tracing errors into messages for the user."""
    try:
        traced = jax.make_jaxpr(lambda point: where(space.decode_arrays(point)))(np.zeros(space.dimensions))
    except KeyError as error:
        raise ValueError(f"where reads {error}, which is not a parameter; use {list(space.names)}") from error
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "where must be traceable by JAX: write (a < b) & (b < c), with &, | and ~ instead of and, or, "
            "not, if, in and chained comparisons, and jax.numpy instead of math or numpy"
        ) from error
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"where cannot be traced ({error}); it receives JAX arrays, and a Choice with non-numeric "
            "options supports only ==, != and .map(function)"
        ) from error
    if [(output.shape, output.dtype) for output in traced.out_avals] != [((), bool)]:
        raise ValueError(f"where must return one boolean, as p['a'] < p['b'] does, got {traced.out_avals}")
    return compute_jaxpr_key(traced)


def _check_choice_usage(where: Predicate, space: Space) -> None:
    """Reject `is None`, `isinstance` and similar tests of a choice, which a traced value cannot intercept.

    They are detected at random points, as a result that differs between traced choices and Python options.
    """

    def is_consistent(arrays: Params, options: Params) -> bool | None:
        """Return whether substituting `options` into `arrays` keeps the result; `None` if `where` raises."""
        try:
            with warnings.catch_warnings(action="ignore"):
                # `~` turns Python booleans into -1 and -2, whose lowest bit is still the result.
                return bool(where(arrays)) == int(where(arrays | options)) & 1
        except Exception:  # `where` supports only the traced form, as when it calls `.map`.
            return None

    names = [name for name, parameter, _ in space.iterate_parameters() if isinstance(parameter, Choice)]
    for point in np.random.default_rng(0).random((_CHECKED_POINTS * bool(names), space.dimensions)):
        arrays, values = space.decode_arrays(point), space.decode_values(point)
        options = {name: values[name] for name in names}
        consistent = is_consistent(arrays, options)
        if consistent is None and len(names) > 1:  # The other choices can still be checked.
            consistent = all(is_consistent(arrays, {name: values[name]}) is not False for name in names)
        if consistent is False:
            raise ValueError(
                f"where returns a different result for {options} when compiled; test a Choice with == or != "
                "(including == None), not with is, isinstance, str or ~(a == b), or use p[name].map(function)"
            )


def _list_branches(space: Space, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the column of each branch, and which `points` are on each, in shape (branches, points).

    A branch is one value of an unordered choice, or of a parameter that a `when` names.
    """
    cube = space.cube
    is_branching = (cube.axes.unordered | cube.is_parent) & (cube.levels <= _MAX_BRANCH_LEVELS)
    columns, levels = np.nonzero(np.arange(_MAX_BRANCH_LEVELS) < (cube.levels * is_branching)[:, None])
    members = (
        (cube.convert_to_coordinates(points)[:, columns] == levels) & cube.is_active(points)[:, columns]
    ).T
    return columns[members.any(axis=1)], members[members.any(axis=1)]


def _is_often_feasible(where: Predicate, space: Space, points: np.ndarray) -> bool:
    """Return whether enough `points` satisfy `where`, on every branch. NumPy inputs avoid compilation."""
    members, is_feasible = _list_branches(space, points)[1], np.zeros(len(points), bool)
    with suppress(Exception), np.errstate(all="ignore"):
        for index, point in enumerate(points):
            is_feasible[index] = where(space.decode_arrays(point))
            if is_feasible.sum() >= _MIN_FEASIBLE_POINTS and (members & is_feasible).any(axis=1).all():
                return True
    return False


@lru_cache(maxsize=16)
def _locate_region(constraint: ParameterConstraint) -> FeasibleRegion | None:
    """Return the feasible region, or `None` if uniform draws or enumeration reach each of its branches."""
    space = constraint.space
    if space.cube.size <= MAX_ENUMERATED_POINTS:
        return None
    points = space.cube.snap_points(np.random.default_rng(0).random((_REGION_DRAWS, space.dimensions)))
    if _is_often_feasible(constraint.function, space, points[:_CHECKED_POINTS]):
        return None
    residuals = np.asarray(jax.jit(constraint.compute_residuals)(points))
    is_free = np.ones(space.dimensions, bool)
    if np.mean(residuals == 0) >= _MIN_FEASIBLE_POINTS / _CHECKED_POINTS:
        for column, members in zip(*_list_branches(space, points), strict=True):
            # If several points share the minimum residual, the constraint excludes the branch itself.
            minimum = residuals[members].min()
            is_free[column] &= minimum == 0 or np.sum(residuals[members] == minimum) > 1
        if is_free.all():
            return None
    return FeasibleRegion(find_anchors(constraint.compute_residuals, is_free), is_free)


def compute_residual(predicate: Callable[[jax.Array], Any], point: jax.Array) -> jax.Array:
    """Return zero if `predicate(point)` is true, and otherwise the positive distance from making it true."""
    ((is_true, distance),) = _evaluate_jaxpr(jax.make_jaxpr(predicate)(point), [(point, None)])
    return jnp.where(is_true, 0.0, jnp.nan_to_num(distance, nan=jnp.inf))


def _evaluate_jaxpr(traced: Any, arguments: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Evaluate a closed jaxpr on pairs of a value and, for a boolean, its distance from the other value."""
    from jax.extend.core import Literal  # Slow to import.

    jaxpr = traced.jaxpr
    pairs = dict(zip(jaxpr.invars, arguments, strict=True))
    pairs |= {variable: (value, None) for variable, value in zip(jaxpr.constvars, traced.consts, strict=True)}

    def read_variable(variable: Any) -> tuple[Any, Any]:
        value, distance = (variable.val, None) if isinstance(variable, Literal) else pairs[variable]
        return value, jnp.ones(jnp.shape(value)) if distance is None else distance

    for equation in jaxpr.eqns:
        inputs, primitive = list(map(read_variable, equation.invars)), equation.primitive
        if primitive.name == "jit":
            outputs = _evaluate_jaxpr(equation.params["jaxpr"], inputs)
        else:
            result = primitive.bind(*(x for x, _ in inputs), **primitive.get_bind_params(equation.params))
            if primitive.multiple_results:
                outputs = [(value, None) for value in result]
            else:
                outputs = [(result, _compute_distance(equation, inputs, result))]
        pairs.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_variable, jaxpr.outvars))


def _compute_distance(equation: Any, inputs: Sequence[tuple[Any, Any]], result: jax.Array) -> Any:
    """Return how far the inputs of `equation` are from changing its boolean `result`; `None` if unknown."""
    name = equation.primitive.name
    if not inputs or result.dtype != bool:
        return None
    values, distances = zip(*inputs, strict=True)
    if name in _COMPARISONS:
        return abs(jnp.asarray(values[0], float) - jnp.asarray(values[1], float)) + _MIN_DISTANCE
    if name in ("not", "convert_element_type"):
        return distances[0]
    if name in _REARRANGEMENTS:
        return equation.primitive.bind(*distances, **equation.params)
    if name in ("and", "or"):
        value, distance = (jnp.stack(jnp.broadcast_arrays(*each)) for each in (values, distances))
        axes = (0,)
    elif name in ("reduce_and", "reduce_or"):
        value, distance, axes = values[0], distances[0], equation.params["axes"]
    else:
        return None
    # A false conjunction changes only if all its false operands do; a true one changes with any operand.
    absorbing_value = name.endswith("or")
    total = jnp.where(value == absorbing_value, distance, 0.0).sum(axes)
    # Unlike a minimum, this still gives a direction when the nearest operand cannot change.
    smooth_minimum = 1.0 / (1.0 / distance).sum(axes)
    return jnp.where(result == absorbing_value, total, smooth_minimum)
