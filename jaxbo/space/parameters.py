"""The parameter interface, and the numeric parameters `Float` and `Int`.

A parameter occupies one column of the unit cube for each of its elements. The *coordinate* of a column is the
value itself if the parameter is continuous, and otherwise the zero-based index of its step or option.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from fractions import Fraction
from functools import cached_property
from numbers import Integral, Number, Real
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

AnyArray: TypeAlias = Any  # A NumPy array on the host, or a JAX array under a transformation.

_MAX_MAGNITUDE = 2**40
_MAX_TABULATED_STEPS = 4096
_GRID_TOLERANCE = 1e-6  # In steps: the distance from the grid that is attributed to rounding error.


class _UnhashableKey:
    """A key for an unhashable value, which compares by identity and then by equality."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: Any) -> bool:
        try:
            return isinstance(other, _UnhashableKey) and (
                self.value is other.value or (self.value == other.value) is True
            )
        except (TypeError, ValueError):  # Raised by values that contain arrays.
            return False


def compute_value_key(value: Any, typed: bool = True) -> Hashable:
    """Return a hashable key that is equal for equal Python values, including containers, arrays and NaN.

    If `typed` is true, 1, 1.0 and True have different keys, because some APIs distinguish them.
    """
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        key = compute_value_key(value.tolist(), typed)
        return (np.ndarray, key) if value.shape else key
    if isinstance(value, list | tuple):
        return isinstance(value, list), tuple(compute_value_key(item, typed) for item in value)
    if isinstance(value, Mapping):
        return Mapping, frozenset((name, compute_value_key(item, typed)) for name, item in value.items())
    if isinstance(value, Number):
        return type(value) if typed else Number, value if value == value else "nan"
    try:
        hash(value)
    except TypeError:
        return _UnhashableKey(value)
    return object, value


def cast_integers(xp: Any, integers: Any, subject: Any) -> np.ndarray:
    """Cast `integers` to the integer type of the array namespace `xp`, or raise an error naming `subject`.

    JAX would silently wrap a value that overflows.
    """
    result = np.asarray(integers).astype(int if xp is np else jax.dtypes.canonicalize_dtype(int))
    if (result != integers).any():
        raise ValueError(f"{subject} overflows 32-bit integers; run the search under jax.enable_x64()")
    return result


class Axis(NamedTuple):
    """The range and scale of one column's coordinates. In a `UnitCube`, each field is an array by column."""

    low: AnyArray
    high: AnyArray
    discrete: AnyArray = False
    unordered: AnyArray = False
    log: AnyArray = False
    offset: AnyArray = 0.0  # Added to a coordinate before its logarithm is taken.
    default: AnyArray = 0.5  # The column's position on the unit interval while it is inactive.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Parameter(ABC):
    """The base class of `Float`, `Int` and `Choice`. Parameters are immutable and compare by value."""

    when: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_setting(
            isinstance(self.when, Mapping | None), "when must be a dict such as {'solver': 'sgd'}"
        )
        vars(self)["when"] = dict(self.when or {}) or None

    def _check_setting(self, is_valid: Any, message: str) -> None:
        """Raise a `ValueError` unless `is_valid`. Its text starts with every setting that was received."""
        if not is_valid:
            raise ValueError(f"{self}: {message}")

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of the parameter's coordinates; empty for a scalar."""
        return ()

    @property
    @abstractmethod
    def axis(self) -> Axis:
        """The range and scale that all of the parameter's columns share."""

    @abstractmethod
    def decode_array(self, coordinates: AnyArray) -> Any:
        """Return the value at `coordinates` in the form that traced code receives, keeping batch axes."""

    @abstractmethod
    def decode_value(self, coordinates: np.ndarray) -> Any:
        """Return the value at `coordinates` in the form that ordinary Python code receives."""

    @abstractmethod
    def encode_value(self, value: Any) -> np.ndarray | None:
        """Return the coordinates of `value`, or `None` if it is outside the parameter's domain."""

    @cached_property
    def _key(self) -> Hashable:
        return type(self), compute_value_key([getattr(self, field.name) for field in fields(self)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        when, *others = (f"{field.name}={getattr(self, field.name)!r}" for field in fields(self))
        settings = (text for text in (*others, when) if text.partition("=")[2] not in ("None", "()"))
        return f"{type(self).__name__}({', '.join(settings)})"


def _is_finite(number: Any) -> bool:
    return isinstance(number, Real) and math.isfinite(number)


@dataclass(frozen=True, eq=False, repr=False)
class _Range(Parameter):
    """The validation and encoding that `Float` and `Int` share."""

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    shape: int | tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check, step = self._check_setting, self.step
        check(_is_finite(self.low) and _is_finite(self.high), "low and high must be finite numbers")
        check(self.low <= self.high, "low must not exceed high; swap them")
        check(not self.log or self.low > 0, "log=True requires low > 0; raise low or pass log=False")
        check(step is None or (_is_finite(step) and step > 0), "step must be a positive finite number")
        is_shape = all(isinstance(length, Integral) and int(length) > 0 for length in self.array_shape)
        check(is_shape, "shape must contain positive integers, such as (100,)")
        vars(self).update(log=bool(self.log), shape=tuple(map(int, self.array_shape)))

    def _normalize_bounds(self, number_type: type) -> None:
        """Convert `low`, `high` and `step` to `number_type`, and check that the steps end on `high`."""
        step = self.step and number_type(self.step)
        vars(self).update(low=number_type(self.low), high=number_type(self.high), step=step)
        if step is None:
            return
        steps = (self.high - self.low) / step
        self._check_setting(steps <= _MAX_MAGNITUDE, "the step count exceeds 2**40; increase or omit step")
        remainder = (self.high - self.low) % step
        if remainder if number_type is int else not self._is_on_grid(steps, max(self._step_count, 1)):
            bounds = (self.low + count * step for count in (math.floor(steps), math.ceil(steps)) if count)
            hint = " or ".join(f"{bound:.15g}" for bound in bounds)
            raise ValueError(f"{self}: step must divide high - low; set high to {hint}, or change step")

    @cached_property
    def array_shape(self) -> tuple[int, ...]:
        return tuple(self.shape) if isinstance(self.shape, tuple | list) else (self.shape,)

    @property
    def _spacing(self) -> float | None:
        """The distance between adjacent values, or `None` if the parameter is continuous."""
        return self.step

    @property
    def _step_count(self) -> int:
        return round((self.high - self.low) / (self._spacing or math.inf))

    def _is_on_grid(self, steps: AnyArray, rounded_steps: AnyArray) -> bool:
        rounding_error = 1e-15 * max(-self.low, self.high) / (self._spacing or 1)
        return bool(np.all(np.abs(steps - rounded_steps) <= _GRID_TOLERANCE + rounding_error))

    @cached_property
    def axis(self) -> Axis:
        if self._spacing is None:
            return Axis(self.low, self.high, log=self.log)
        return Axis(0, self._step_count, True, log=self.log, offset=self.log * self.low / self._spacing)

    def decode_value(self, coordinates: np.ndarray) -> Any:
        value = self.decode_array(coordinates)
        return np.array(value) if self.shape else value.item()

    def encode_value(self, value: Any) -> np.ndarray | None:
        try:
            values = np.asarray(float(value) if isinstance(value, Real) else value)
        except (ValueError, OverflowError):
            return None
        if values.dtype.kind not in "biuf" or values.shape != self.shape or not np.isfinite(values).all():
            return None
        coordinates, axis = values.astype(float), self.axis
        if self._spacing is not None:
            steps = (coordinates - self.low) / self._spacing
            if not self._is_on_grid(steps, coordinates := np.round(steps)):
                return None
        return coordinates if ((axis.low <= coordinates) & (coordinates <= axis.high)).all() else None


@dataclass(frozen=True, eq=False, repr=False)
class Float(_Range):
    """A real parameter from `low` to `high`, both included.

    Args:
        log: search on a logarithmic scale, so that each factor of ten is equally likely.
        step: restrict the values to `low`, `low + step` and so on up to `high`.
        shape: make the parameter an array of this shape, with the same range for each element.
        when: the values of other parameters for which this one is active, such as `{"solver": "sgd"}`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting(self.low != self.high, "low equals high; widen the range, or use a constant")
        self._normalize_bounds(float)

    @cached_property
    def _fraction(self) -> tuple[float, float, float]:
        """The numerators of `low` and `step` and their denominator, so that 3 steps of 0.1 equal 0.3."""
        low, high = Fraction(repr(self.low)), Fraction(repr(self.high))
        step = (high - low) / self._step_count
        denominator = math.lcm(low.denominator, step.denominator)
        if max(-self.low, self.high, 1) * denominator > 2**53:
            denominator = 1
        return float(low * denominator), float(step * denominator), float(denominator)

    def decode_array(self, coordinates: AnyArray) -> AnyArray:
        if self.step is None:
            return coordinates
        if coordinates.dtype == np.float32 and self._step_count <= _MAX_TABULATED_STEPS:
            # A GPU's float32 division is not correctly rounded, so the values are computed in NumPy.
            table = self.decode_array(np.arange(self._step_count + 1.0))
            return coordinates.__array_namespace__().asarray(table, np.float32)[coordinates.astype(int)]
        low, step, denominator = self._fraction
        # XLA would multiply by the rounded reciprocal of a constant, so the denominator is made variable.
        values = (low + step * coordinates) / (denominator + 0.0 * coordinates)
        return values.clip(self.low, self.high)


@dataclass(frozen=True, eq=False, repr=False)
class Int(_Range):
    """An integer parameter from `low` to `high`, both included. The other arguments are those of `Float`."""

    low: int
    high: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1 or self._spacing % 1:
            raise ValueError(f"{self}: low, high and step must be integers; use Float for fractions")
        if max(-self.low, self.high) > _MAX_MAGNITUDE:
            raise ValueError(f"{self}: low and high must be in [-2**40, 2**40]; use Float for a wider range")
        self._normalize_bounds(int)

    @property
    def _spacing(self) -> float:
        return self.step or 1

    def decode_array(self, coordinates: AnyArray) -> AnyArray:
        xp = coordinates.__array_namespace__()
        low, _, step_count = cast_integers(xp, [self.low, self.high, self._step_count], self)
        # With very many steps, float32 may have rounded the last coordinate upwards.
        return low + self._spacing * xp.minimum(coordinates.astype(int), step_count)
