"""A search space: named parameters, their `when` conditions, and their encoding on the unit cube.

Three representations appear throughout the package:

- *params* are the user's values, in a dict by parameter name;
- *coordinates* have one number for each column: a continuous value, or the index of a step or an option;
- a *point* is those coordinates scaled to the unit cube, which is all that samplers see.

`Space` converts between params and points, and `UnitCube` between coordinates and points.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbo.space.choice import Choice
from jaxbo.space.mutable_options import copy_estimator, is_estimator
from jaxbo.space.parameters import AnyArray, Axis, Parameter

Params: TypeAlias = dict[str, Any]
Conditions: TypeAlias = dict[str, frozenset[int]]  # The coordinates that each ancestor must have, by name.

# Floats that differ by less than their range over this count are duplicates. It is far from a power of two,
# or the differences between Sobol points would leave most bits of a fingerprint unused.
_FLOAT_LEVELS = 3_999_998


def _encode_condition(child: str, name: str, parent: Parameter, expected: Any) -> frozenset[int]:
    """Return the coordinates of `parent` that satisfy the condition `when={name: expected}` of `child`."""
    prefix = f"parameter {child!r} has when={{{name!r}: {expected!r}}}, but {name!r} is"
    if not parent.axis.discrete or parent.array_shape:
        raise ValueError(f"{prefix} {parent}; name a Choice or a scalar Int instead")
    is_collection = isinstance(expected, list | tuple | set | frozenset | range) or (
        isinstance(expected, np.ndarray) and expected.ndim > 0
    )
    coordinates = set()
    # A tuple or a list may be an option itself.
    for value in expected if is_collection and parent.encode_value(expected) is None else [expected]:
        if (coordinate := parent.encode_value(value)) is None:
            raise ValueError(f"{prefix} never {value!r}; use a value of {parent}")
        coordinates.add(int(coordinate))
    return frozenset(coordinates)


def resolve_conditions(parameters: Mapping[str, Parameter]) -> dict[str, Conditions]:
    """Return the conditions under which each parameter is active, including those of its ancestors."""
    resolved: dict[str, Conditions] = {}

    def resolve_parameter(child: str, path: tuple[str, ...]) -> Conditions:
        if child in path:
            cycle = " -> ".join(map(repr, (*path[path.index(child) :], child)))
            raise ValueError(f"the when conditions form a cycle, {cycle}; remove one of them")
        if child in resolved:
            return resolved[child]
        conditions: Conditions = {}
        when = parameters[child].when or {}
        for name, expected in when.items():
            if name not in parameters:
                raise ValueError(
                    f"when of {child!r} has the unknown key {name!r}; use one of {list(parameters)}"
                )
            inherited = resolve_parameter(name, (*path, child))
            direct = {name: _encode_condition(child, name, parameters[name], expected)}
            for ancestor, allowed in (inherited | direct).items():
                conditions[ancestor] = conditions.get(ancestor, allowed) & allowed
                if not conditions[ancestor]:
                    raise ValueError(
                        f"parameter {child!r} is never active: no value of {ancestor!r} satisfies "
                        f"when={when}; relax the condition"
                    )
        return resolved.setdefault(child, conditions)

    return {name: resolve_parameter(name, ()) for name in parameters}


class UnitCube:
    """The unit cube that samplers search, with one column for each of `axes`.

    The methods take NumPy or JAX arrays whose last axis is the columns, and return the same kind of array,
    so the host compiles nothing. They process all columns at once, so a parameter with a thousand elements
    compiles as fast as a scalar.

    Args:
        conditions: maps a parent column and a set of its coordinates to the columns that require them.

    Attributes:
        levels: the number of distinct values of each column.
        size: the product of the levels if all columns are discrete, and otherwise infinity.
        is_conditional, is_parent: whether each column can be inactive, and whether it can deactivate others.
        depth: the number of conditions on each column; a parent has fewer than its children.
        default_point, default_coordinates: the values that inactive columns take.
    """

    def __init__(self, axes: Sequence[Axis], conditions: Mapping[tuple[int, frozenset], list[int]]) -> None:
        self.dimensions = len(axes)
        self.axes = axis = Axis._make(map(np.array, zip(*axes, strict=True)))
        self.levels = np.where(axis.discrete, axis.high, _FLOAT_LEVELS).astype(np.int64) + 1
        self.size = math.prod(self.levels.tolist()) if axis.discrete.all() else math.inf

        # A margin of half a step gives the first and last values a full share of the unit interval.
        lower_margin = 0.5 * axis.discrete * np.where(axis.log, np.minimum(axis.offset, 1.0), 1.0)
        bounds = np.stack([axis.low - lower_margin, axis.high + 0.5 * axis.discrete]) + axis.offset
        bounds[:, axis.log] = np.log(bounds[:, axis.log])
        self._start, self._end = bounds

        columns = np.arange(self.dimensions)
        self._conditions = [
            (parent, np.array(sorted(allowed), float), np.isin(columns, children))
            for (parent, allowed), children in conditions.items()
        ]
        self.depth = sum((children for *_, children in self._conditions), np.zeros_like(columns))
        self.is_conditional = self.depth > 0
        self.is_parent = np.isin(columns, [parent for parent, _ in conditions])
        self.default_point = self._round_to_grid(axis.default)
        self.default_coordinates = self.convert_to_coordinates(self.default_point)
        odd_numbers = np.random.SeedSequence(0).generate_state(self.dimensions) | 1
        self._hash_weights = (self.strides if self.size <= 2**32 else odd_numbers).astype(np.uint32)

    @property
    def strides(self) -> np.ndarray:
        """The increase in a point's flat index for one step in each column of a finite space."""
        return np.cumprod([1, *self.levels[:-1]])

    @property
    def max_step(self) -> np.ndarray:
        """The largest distance between adjacent values of each column; zero for a continuous column."""
        low = self.axes.low.astype(float)
        return np.where(
            self.axes.discrete, self.convert_to_points(low + 1) - self.convert_to_points(low), 0.0
        )

    def convert_to_coordinates(self, points: AnyArray) -> AnyArray:
        """Return the coordinates of `points`, rounded in discrete columns and clipped to the bounds."""
        xp, axis = points.__array_namespace__(), self.axes
        low, high = axis.low.astype(float), axis.high.astype(float)
        values = self._start * (1 - points) + self._end * points
        if axis.log.any():
            values = xp.where(axis.log, xp.exp(values * axis.log) - axis.offset, values)
            values = xp.where(points <= 0, low, xp.where(points >= 1, high, values))
        return xp.clip(xp.where(axis.discrete, xp.round(values), values), low, high)

    def convert_to_points(self, coordinates: AnyArray) -> AnyArray:
        """Return the points at `coordinates`; the inverse of `convert_to_coordinates`."""
        xp, axis = coordinates.__array_namespace__(), self.axes
        if axis.log.any():
            logs = xp.log(xp.where(axis.log, coordinates + axis.offset, 1.0))
            coordinates = xp.where(axis.log, logs, coordinates)
        return (coordinates - self._start) / (self._end - self._start)

    def is_active(self, points: AnyArray) -> AnyArray:
        """Return whether the conditions of each column of each point are satisfied."""
        active = points.__array_namespace__().ones(points.shape, bool)
        coordinates = self.convert_to_coordinates(points) if self._conditions else points
        for parent, allowed, children in self._conditions:
            active &= (coordinates[..., parent, None] == allowed).any(axis=-1, keepdims=True) | ~children
        return active

    def _round_to_grid(self, points: AnyArray) -> AnyArray:
        if not self.axes.discrete.any():
            return points
        xp = points.__array_namespace__()
        return xp.where(
            self.axes.discrete, self.convert_to_points(self.convert_to_coordinates(points)), points
        )

    def snap_points(self, points: AnyArray) -> AnyArray:
        """Return the canonical form of `points`: on the grid, with the default in each inactive column.

        All points that decode to the same active params have the same canonical form.
        """
        if not self._conditions:
            return self._round_to_grid(points)
        xp = points.__array_namespace__()
        return xp.where(self.is_active(points), self._round_to_grid(points), self.default_point)

    def hash_points(self, points: AnyArray) -> AnyArray:
        """Return a `uint32` fingerprint of each snapped point, so that a duplicate costs one comparison.

        It is collision-free on a grid of up to 2**32 points. Elsewhere about one pair in four billion
        collides, and then a candidate is skipped unnecessarily.
        """
        xp = points.__array_namespace__()
        level = xp.round(points * _FLOAT_LEVELS)
        if self.axes.discrete.any():
            level = xp.where(self.axes.discrete, self.convert_to_coordinates(points) % 2.0**32, level)
        return xp.sum(level.astype(np.uint32) * self._hash_weights, axis=-1, dtype=np.uint32)


@dataclass(frozen=True)
class Space:
    """An ordered, hashable set of named parameters. Build one with `create_from_parameters`.

    Attributes:
        columns: the columns of the unit cube that each parameter occupies.
    """

    names: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    columns: tuple[slice, ...] = field(compare=False, repr=False)
    _cubes: tuple[UnitCube, UnitCube] = field(compare=False, repr=False)

    @classmethod
    def create_from_parameters(cls, space: "Mapping[str, Parameter] | Space") -> "Space":
        """Validate a user's dict of parameters and return its `Space`. A `Space` is returned unchanged."""
        if isinstance(space, Space):
            return space
        if not isinstance(space, Mapping) or not space:
            raise ValueError(f"space must be a non-empty dict such as {{'x': Float(0, 1)}}, got {space!r}")
        axes: list[Axis] = []
        columns = {}
        for name, parameter in space.items():
            if not isinstance(name, str):
                raise ValueError(f"each parameter name in space must be a string, got {name!r}")
            if not isinstance(parameter, Parameter):
                expected = "Float(low, high), Int(low, high) or Choice(options)"
                raise ValueError(f"parameter {name!r} must be {expected}, got {parameter!r}")
            width = math.prod(parameter.array_shape)
            columns[name] = slice(len(axes), len(axes) + width)
            axes += [parameter.axis] * width
        children = defaultdict[Any, list[int]](list)
        for name, conditions in resolve_conditions(space).items():
            for parent, allowed in conditions.items():
                children[columns[parent].start, allowed] += range(len(axes))[columns[name]]
        cubes = UnitCube(axes, children), UnitCube(axes, children)
        return cls(tuple(space), tuple(space.values()), tuple(columns.values()), cubes)

    @property
    def cube(self) -> UnitCube:
        """The unit cube. Each precision has its own, as JAX 0.10 caches a constant at its first precision."""
        return self._cubes[jax.enable_x64.value]

    @property
    def dimensions(self) -> int:
        """The number of columns of the unit cube."""
        return self.cube.dimensions

    @cached_property
    def _array_names(self) -> list[str]:
        return [name for name, parameter, _ in self.iterate_parameters() if parameter.array_shape]

    @cached_property
    def mutable_choices(self) -> list[str]:
        """The names of the choices that have an option which an objective could mutate."""
        return [
            name
            for name, parameter, _ in self.iterate_parameters()
            if isinstance(parameter, Choice)
            and not all(isinstance(option, str | int | float | None) for option in parameter.options)
        ]

    def iterate_parameters(self) -> Iterator[tuple[str, Parameter, slice]]:
        """Yield the name, the definition and the columns of each parameter."""
        return zip(self.names, self.parameters, self.columns, strict=True)

    def _split_coordinates(self, coordinates: AnyArray) -> Iterator[tuple[str, Parameter, AnyArray]]:
        for name, parameter, columns in self.iterate_parameters():
            if shape := parameter.array_shape:
                yield name, parameter, coordinates[..., columns].reshape(coordinates.shape[:-1] + shape)
            else:
                yield name, parameter, coordinates[..., columns.start]

    def decode_arrays(self, points: AnyArray) -> Params:
        """Return the params of one point or a batch as arrays for traced code, including inactive ones."""
        parts = self._split_coordinates(self.cube.convert_to_coordinates(points))
        return {name: parameter.decode_array(part) for name, parameter, part in parts}

    def decode_values(self, point: np.ndarray) -> Params:
        """Return the params of one point as Python values, including inactive ones."""
        parts = self._split_coordinates(self.cube.convert_to_coordinates(point))
        return {name: parameter.decode_value(part) for name, parameter, part in parts}

    def select_active(self, params: Params, point: np.ndarray) -> Params:
        """Return the entries of `params` whose parameters are active at `point`."""
        if not self.cube.is_conditional.any():
            return params
        active = self.cube.is_active(point)
        return {name: params[name] for name, _, columns in self.iterate_parameters() if active[columns.start]}

    def copy_arrays(self, params: Params) -> Params:
        """Return `params` with a copy of each array-valued parameter."""
        return params | {name: params[name].copy() for name in self._array_names if name in params}

    def copy_params(self, params: Params) -> Params:
        """Return `params` for a user's code: arrays and estimators are copied, other options are shared."""
        names = (name for name in self.mutable_choices if is_estimator(params.get(name)))
        return self.copy_arrays(params) | {name: copy_estimator(name, params) for name in names}

    def completed(self, params: Mapping[str, Any]) -> Params:
        """Return `params` in the order of the space, with a fixed default for each inactive parameter.

        The default is the midpoint of a range, on its own scale, or the first option. Params outside the
        space raise a `ValueError`.
        """
        return self.fill_defaults(self.encode_params(params)[0])

    def fill_defaults(self, params: Mapping[str, Any]) -> Params:
        """Return `completed(params)` without validation, for params that a study proposed itself."""
        parts = self._split_coordinates(self.cube.default_coordinates)
        return {name: params[name] if name in params else x.decode_value(part) for name, x, part in parts}

    def encode_params(self, params: Mapping[str, Any]) -> tuple[Params, np.ndarray]:
        """Validate a user's `params`, ignoring inactive ones.

        Returns the active params as the objective would receive them, and their snapped point.
        """
        if not isinstance(params, Mapping) or not set(params) <= set(self.names):
            raise ValueError(f"params must be a dict with keys among {list(self.names)}, got {params!r}")
        coordinates, valid = self.cube.default_coordinates.copy(), {}
        for name, parameter, columns in self.iterate_parameters():
            if name in params and (part := parameter.encode_value(params[name])) is not None:
                coordinates[columns], valid[name] = part.ravel(), parameter.decode_value(part)
        point = self.cube.snap_points(self.cube.convert_to_points(coordinates))
        required = self.select_active(dict(zip(self.names, self.parameters, strict=True)), point)
        # Invalid values are reported first: under an invalid parent, a child may only appear to be missing.
        for name in sorted(required.keys() - valid.keys(), key=lambda name: (name not in params, name)):
            if name in params:
                raise ValueError(f"{name}={params[name]!r} is outside {required[name]}; pass a value in it")
            raise ValueError(f"params has no {name!r}, which is active; pass a value of {required[name]}")
        return {name: valid[name] for name in required}, point
