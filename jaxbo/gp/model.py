"""A Gaussian process without data: hyperparameter settings and priors, the kernel interface, and `Model`.

Every hyperparameter is positive, and is fitted as its logarithm. The built-in kernels are in `kernels`.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxbo.gp.times import DURATION, convert_to_days, read_times
from jaxbo.numerics.trace_keys import bypass_trace_caches


class Duration(float):
    """A setting that was given as a timedelta, in days. A fit converts it to the unit of its input."""


@dataclass(frozen=True)
class Fixed:
    """A hyperparameter value that the fit does not change, as in `RBF(lengthscale=Fixed(0.3))`."""

    value: float | Sequence[float]

    def __post_init__(self) -> None:
        vars(self).update(value=_parse_numbers("Fixed", self.value))


# What a user passes for a hyperparameter. A number starts the fit and centres the prior; with `None`, both
# follow the scale of the data.
Setting: TypeAlias = float | Sequence[float] | Fixed | None
Hyperparameters: TypeAlias = Mapping[str, Array]


def _parse_numbers(name: str, value: Any) -> Any:
    """Return `value` as a float or a tuple of floats, with each timedelta as a `Duration`."""
    if isinstance(value, Duration):
        return value
    if isinstance(value, list | tuple) and not any(map(np.ndim, value)):
        return tuple(_parse_numbers(name, element) for element in value)
    if (times := read_times(np.ravel(value))) and times.kind == DURATION and not np.isnat(times.values).any():
        durations = tuple(map(Duration, convert_to_days(times.values)))
        return durations if np.ndim(value) else durations[0]
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "iuf" or numbers.ndim > 1 or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be given a finite number or a list of finite numbers, got {value!r}")
    return tuple(map(float, numbers)) if numbers.ndim else float(numbers)


def _get_setting_value(setting: Setting) -> Any:
    """Return the number or numbers of `setting`, whether or not it is `Fixed`."""
    return setting.value if isinstance(setting, Fixed) else setting


def map_setting(function: Callable, setting: Setting) -> Setting:
    """Return `setting` with `function` applied to its value. It stays `None` or `Fixed` if it is."""
    if isinstance(setting, Fixed):
        return Fixed(function(setting.value))
    return None if setting is None else function(setting)


def parse_setting(name: str, setting: Setting, *, per_input: bool = False) -> Setting:
    """Validate the `setting` of the hyperparameter `name`, and return it in a hashable form.

    Values must be positive, except that "noise" may be zero. With `per_input`, a list is accepted too.
    """
    if setting is None:
        return None
    parsed = setting if isinstance(setting, Fixed) else _parse_numbers(name, setting)
    numbers = np.asarray(_get_setting_value(parsed))
    if numbers.ndim and not per_input:
        raise ValueError(f"{name} must be a single number, got {setting!r}")
    if np.any(numbers < 0 if name == "noise" else numbers <= 0):
        raise ValueError(f"{name} must be {'at least 0' if name == 'noise' else 'positive'}, got {setting!r}")
    return parsed


class Prior(NamedTuple):
    """Independent truncated normal distributions over log hyperparameters, and the settings of their fit.

    Each field has one element for each hyperparameter, in log units.
    """

    centre: np.ndarray
    deviation: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray
    free_mask: np.ndarray  # One, or zero if the hyperparameter is `Fixed`.
    restart_step: np.ndarray  # Is added to `start` for each further start of a multi-start fit.
    recovery_step: np.ndarray  # Is added for as long as the covariance cannot be factored.


def build_prior(
    name: str,
    setting: Setting,
    default: Any,
    deviation: float,
    bounds: tuple[Any, Any],
    restart_step: float = 0.0,
    recovery_step: float = 0.0,
) -> Prior:
    """Return a log-normal prior for the hyperparameter `name`, centred on `setting` or else on `default`.

    Args:
        default: a number for one hyperparameter, or an array for one hyperparameter for each input.
        deviation: the standard deviation of the logarithm.
        bounds: the lowest and the highest value. They are widened to include `setting`.
        restart_step, recovery_step: see `Prior`.
    """
    centre, (lower, upper) = np.log(default), map(np.log, bounds)
    if setting is not None:
        log_value = np.log(_get_setting_value(setting))
        if log_value.shape not in ((), centre.shape):
            raise ValueError(
                f"{name} must be one number, or {centre.size} (one for each input), "
                f"got {log_value.size} numbers: {setting!r}"
            )
        centre, restart_step = log_value + 0.0 * centre, 0.0
        lower, upper = np.minimum(lower, centre - 2.0), np.maximum(upper, centre + 2.0)
    free = float(not isinstance(setting, Fixed))
    fields = centre, deviation, lower, upper, centre, free, restart_step, recovery_step * free
    return Prior(*np.broadcast_arrays(*fields))


def _build_noise_prior(setting: Setting, variance: float, dtype: np.dtype | type) -> Prior:
    """Return the prior of the noise variance. Even a fixed noise grows, as jitter, if factorisation fails."""
    floor = 1e3 * float(np.finfo(dtype).eps) * variance
    setting = map_setting(lambda value: max(value, floor), setting)
    bounds = max(1e-6 * variance, floor), 1e12 * variance
    prior = build_prior("noise", setting, math.exp(-8.0) * variance, 3.0, bounds, restart_step=-2.0)
    # A first fit starts at a high noise, since the likelihood is flat at a low one.
    return prior._replace(start=prior.start + 5.0 * (setting is None), recovery_step=np.array(2.0))


class Kernel(ABC):
    """A covariance function with named, positive hyperparameters. Combine kernels with `+` and `*`.

    A kernel holds only settings; the values of its hyperparameters are passed to each call. A subclass
    implements `build_priors` and `compute_matrix`.
    """

    is_radial: ClassVar[bool] = False  # See `kernels.Radial`.

    @abstractmethod
    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        """Return each hyperparameter's prior by name, given each input's range and the outputs' variance."""

    @abstractmethod
    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Float[Array, "m n"]:
        """Return the covariance of each row of `left`, of shape (m, inputs), with each of `right`."""

    def compute_diagonal(self, values: Hyperparameters, points: Array) -> Array:
        """Return the variance at each row of `points`, or a scalar if it is the same everywhere."""
        return jax.vmap(lambda point: self.compute_matrix(values, point[None], point[None])[0, 0])(points)

    @property
    def is_built_in(self) -> bool:
        """Whether this is a single kernel that runs no user code, so that it can be its own cache key."""
        return type(self).__module__ == "jaxbo.gp.kernels"

    def __add__(self, other: "Kernel") -> "Kernel":
        return _Composite(self, check_kernel(other), operator.add)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return _Composite(self, check_kernel(other), operator.mul)


def check_kernel(kernel: Kernel) -> Kernel:
    """Return `kernel`, or raise a `ValueError` if it is not an instance of `Kernel`."""
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a Kernel instance like RBF() or Custom(function), got {kernel!r}")
    return kernel


@dataclass(frozen=True)
class _Composite(Kernel):
    """A sum or product. Its hyperparameters are those of both operands, prefixed "left." and "right."."""

    left: Kernel
    right: Kernel
    combine: Callable[[Array, Array], Array]

    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        # Two identical terms with equal starts would stay equal. A product needs the variance only once.
        scale = (spans / 3, variance) if self.combine is operator.add else (spans, 1.0)
        sides = {"left": self.left.build_priors(spans, variance), "right": self.right.build_priors(*scale)}
        return {f"{side}.{name}": prior for side, priors in sides.items() for name, prior in priors.items()}

    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        def compute_operand(kernel: Kernel, prefix: str) -> Array:
            selected = {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}
            return kernel.compute_matrix(selected, left, right)

        return self.combine(compute_operand(self.left, "left."), compute_operand(self.right, "right."))


def list_leaves(kernel: Kernel) -> list[Kernel]:
    """Return the kernels that `kernel` combines with `+` and `*`, or `kernel` itself."""
    if not isinstance(kernel, _Composite):
        return [kernel]
    return list_leaves(kernel.left) + list_leaves(kernel.right)


def map_leaves(function: Callable[[Any], Any], kernel: Kernel) -> Kernel:
    """Return `kernel` with `function` applied to each of `list_leaves(kernel)`."""
    if not isinstance(kernel, _Composite):
        return function(kernel)
    return _Composite(map_leaves(function, kernel.left), map_leaves(function, kernel.right), kernel.combine)


@dataclass(frozen=True)
class Model:
    """A kernel plus Gaussian noise, with all hyperparameters in one vector whose last element is the noise.

    Args:
        noise: the setting of the noise variance.
        input_count: the number of inputs, each of which has its own lengthscale.
        input_indices: the input that each column of the data encodes, if some inputs have several columns,
            as a one-hot choice does.
    """

    kernel: Kernel
    noise: Setting
    input_count: int
    input_indices: tuple[int, ...] | None = None

    def build_prior(
        self, dtype: np.dtype | type = np.float64, spans: np.ndarray | None = None, variance: float = 1.0
    ) -> Prior:
        """Return the prior of the whole vector; by default, for outputs of unit variance on the unit cube."""
        spans = np.ones(self.input_count) if spans is None else spans
        priors = [*self.kernel.build_priors(spans, variance).values()]
        priors.append(_build_noise_prior(self.noise, variance, dtype))
        return Prior(*(np.hstack(field).astype(dtype) for field in zip(*priors, strict=True)))

    def check_covariance(self, prior: Prior, points: np.ndarray) -> None:
        """Raise a `ValueError` if the kernel is no valid covariance at `points`. A fit would hide that."""
        if not self.kernel.is_radial:
            with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
                matrix = jax.jit(self.compute_covariance)(np.exp(prior.start), points, points)
            self.check_matrix(np.asarray(matrix))

    def check_matrix(self, matrix: np.ndarray) -> None:
        """Raise unless the kernel's `matrix` is finite, symmetric and positive semidefinite."""
        tolerance = 1e-3 * abs(matrix).max()
        is_symmetric = 0 < tolerance < np.inf and abs(matrix - matrix.T).max() < tolerance
        if not (is_symmetric and np.linalg.eigvalsh(matrix)[0] > -tolerance):
            raise ValueError(
                f"kernel must give a finite, symmetric and positive semidefinite matrix, got {self.kernel}; "
                "check its formula"
            )

    @cached_property
    def _vector_indices(self) -> dict[str, Any]:
        indices, offset = {}, 0
        for name, prior in self.kernel.build_priors(np.ones(self.input_count), 1.0).items():
            columns: Any = slice(offset, offset + self.input_count)
            if self.input_indices is not None:
                columns = np.add(offset, self.input_indices)
            indices[name] = columns if prior.centre.ndim else offset
            offset += prior.centre.size
        return indices

    def unpack_hyperparameters(self, hyperparameters: Any) -> dict[str, Array]:
        """Return the kernel's hyperparameters by name. A per-input one has an element for each column."""
        return {name: hyperparameters[index] for name, index in self._vector_indices.items()}

    def compute_covariance(self, hyperparameters: Array, left: Array, right: Array) -> Float[Array, "m n"]:
        """Return the prior covariance between the rows of `left` and of `right`, without the noise."""
        with self._bypass_stale_traces():
            return self.kernel.compute_matrix(self.unpack_hyperparameters(hyperparameters), left, right)

    def compute_variance(self, hyperparameters: Array, points: Array) -> Array:
        """Return the prior variance at each row of `points`, or one for all, without the noise."""
        with self._bypass_stale_traces():
            return self.kernel.compute_diagonal(self.unpack_hyperparameters(hyperparameters), points)

    def _bypass_stale_traces(self) -> AbstractContextManager:
        """Bypass JAX's trace caches if evaluating the kernel runs a user's Python code."""
        leaves = list_leaves(self.kernel)
        is_immutable = all(leaf.is_built_in or hasattr(leaf, "trace_key") for leaf in leaves)
        return nullcontext() if is_immutable else bypass_trace_caches()
