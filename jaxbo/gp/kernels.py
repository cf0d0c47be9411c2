"""The built-in covariance functions (Rasmussen and Williams, chapter 4). Combine them with `+` and `*`.

Each hyperparameter is learned. A number sets its starting value, and `Fixed(number)` holds it constant.

To add a kernel, define its class in this file, and add a case to `REFERENCE_KERNELS` in
tests/jaxbo/gp/test_kernels.py. `jaxbo.kernels` exports every public kernel class that is defined here.

- A function of the distance alone subclasses `Radial` and defines `compute_correlation`, as `RBF` does.
- A kernel with a further hyperparameter is a frozen dataclass that subclasses `Stationary`, as `Periodic` is.
  Its `__post_init__` validates the new field with `parse_setting`, and stores it through `vars(self)`.
  `build_priors` adds a prior of the same name, from `build_prior`. `compute_matrix` usually starts from
  `compute_scaled_distances`, and the fit differentiates it.
- Any other kernel is a frozen dataclass that subclasses `Kernel`, with those same two methods.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbo.gp.model import Fixed, Hyperparameters, Kernel, Prior, Setting, build_prior, parse_setting
from jaxbo.numerics.linalg import attach_derivative, compute_squared_distances


def build_variance_prior(setting: Setting, variance: float) -> Prior:
    """Return the prior of a kernel's variance, for outputs whose variance is `variance`."""
    bounds = math.exp(-5) * variance, math.exp(8) * variance
    return build_prior("variance", setting, variance, 1.0, bounds, recovery_step=-1.0)


@dataclass(frozen=True)
class Stationary(Kernel):
    """The base class of kernels that have a lengthscale for each input and a constant variance.

    Args:
        lengthscale: the distance over which the function varies; one number, or one for each input.
        variance: the prior variance of the function.
    """

    lengthscale: Setting = None
    variance: Setting = None
    # The hyperparameter that has the unit of the inputs, and so may be given as a timedelta.
    distance_name: ClassVar[str] = "lengthscale"

    def __post_init__(self) -> None:
        vars(self).update(
            lengthscale=parse_setting("lengthscale", self.lengthscale, per_input=True),
            variance=parse_setting("variance", self.variance),
        )

    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        # Lengthscales grow as the root of the dimension, as distances do (Hvarfner et al., arXiv 2402.02229).
        default, bounds = 0.2 * math.sqrt(len(spans)) * spans, (0.01 * spans, 1e3 * spans)
        lengthscale = build_prior("lengthscale", self.lengthscale, default, 1.5, bounds, restart_step=-1.5)
        return {"lengthscale": lengthscale, "variance": build_variance_prior(self.variance, variance)}

    def compute_diagonal(self, values: Hyperparameters, points: Array) -> Array:
        return values["variance"]

    @staticmethod
    def scale_points(values: Hyperparameters, points: Array, origin: Array) -> Array:
        """Return `points` relative to `origin`, in lengthscales."""
        # XLA would hoist each use of a constant difference out of a fit's loop, and then miss that the
        # likelihood and its gradient share one matrix. So the origin is made to depend on the lengthscale.
        return (points - (origin + 0.0 * values["lengthscale"])) / values["lengthscale"]

    def compute_scaled_distances(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        """Return the squared distances in lengthscales between the rows of `left` and of `right`."""
        scaled = (self.scale_points(values, points, right[0]) for points in (left, right))
        return compute_squared_distances(*scaled)


class Radial(Stationary):
    """The base class of kernels that are `variance` times a function of the distance in lengthscales.

    Unless it is part of a sum or product, such a kernel is fitted with a fast closed-form gradient, which
    covers no hyperparameters other than `lengthscale` and `variance`.
    """

    is_radial = True

    @staticmethod
    @abstractmethod
    def compute_correlation(squared_distance: Array) -> Array:
        """Return the correlation, element by element. At zero it must be one and have a finite derivative.

        The derivative of a square root is infinite there, so a formula with one needs `attach_derivative`.
        """

    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        distances = self.compute_scaled_distances(values, left, right)
        return values["variance"] * self.compute_correlation(distances)


class RBF(Radial):
    """The squared exponential kernel (eq. 4.9), whose sample paths are infinitely differentiable."""

    @staticmethod
    def compute_correlation(squared_distance: Array) -> Array:
        return jnp.exp(-0.5 * squared_distance)


class Matern32(Radial):
    """The Matérn kernel with smoothness 3/2 (eq. 4.17), whose sample paths are once differentiable."""

    @staticmethod
    @attach_derivative
    def compute_correlation(squared_distance: Array) -> tuple[Array, Array]:
        r = jnp.sqrt(3.0 * jnp.maximum(squared_distance, 0.0))
        decay = jnp.exp(-r)
        return (1.0 + r) * decay, -1.5 * decay


class Matern52(Radial):
    """The default: the Matérn kernel with smoothness 5/2 (eq. 4.17), with twice differentiable paths."""

    @staticmethod
    @attach_derivative
    def compute_correlation(squared_distance: Array) -> tuple[Array, Array]:
        r = jnp.sqrt(5.0 * jnp.maximum(squared_distance, 0.0))
        decay = jnp.exp(-r)
        return (1.0 + r + r * r / 3.0) * decay, -5.0 / 6.0 * (1.0 + r) * decay


@dataclass(frozen=True)
class Periodic(Stationary):
    """The kernel `variance * exp(-2 Σ sin²(π Δ / period) / lengthscale²)`, where Σ is over the inputs.

    The likelihood has many local maxima in the period, so a fit searches only near the `period` given. The
    lengthscale is in radians of the cycle, whatever the units of the inputs.
    """

    _: KW_ONLY
    period: Setting
    distance_name = "period"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.period is None:
            raise ValueError("period must be an initial estimate, as in Periodic(period=12), got None")
        vars(self).update(period=parse_setting("period", self.period, per_input=True))

    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        period = build_prior("period", self.period, spans, 0.5, (spans, spans))
        return super().build_priors(np.full(len(spans), 2 * np.pi), variance) | {"period": period}

    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        def map_to_circles(points: Array) -> Array:
            angles = 2 * np.pi * (points - right[0]) / values["period"]
            return jnp.hstack([function(angles) / values["lengthscale"] for function in (jnp.cos, jnp.sin)])

        distances = compute_squared_distances(map_to_circles(left), map_to_circles(right))
        return values["variance"] * RBF.compute_correlation(distances)


@dataclass(frozen=True, init=False)
class Custom(Kernel):
    """A kernel from your own `function(x, y, **hyperparameters)`, the covariance of two points in JAX.

    Each hyperparameter is one positive number, given here as a starting value or as `Fixed`.

    Example:
        Custom(lambda x, y, slope: slope * (x @ y), slope=1.0)
    """

    function: Callable[..., Array]
    settings: tuple[tuple[str, Setting], ...]
    is_built_in = False

    def __init__(self, function: Callable[..., Array], /, **hyperparameters: float | Fixed) -> None:
        if not callable(function):
            raise ValueError(f"the function of Custom must be a callable of two points, got {function!r}")
        if "noise" in hyperparameters:
            raise ValueError("the hyperparameter name 'noise' is reserved for the model; rename it in Custom")
        settings = tuple((name, parse_setting(name, setting)) for name, setting in hyperparameters.items())
        vars(self).update(function=function, settings=settings)

    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        return {name: build_prior(name, setting, 1.0, 2.0, (1e-12, 1e12)) for name, setting in self.settings}

    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        keywords = {name: values[name] for name, _ in self.settings}

        def compute_entry(x: Array, y: Array, keywords: Hyperparameters) -> Array:
            if jnp.ndim(covariance := self.function(x, y, **keywords)):
                raise ValueError(
                    f"the function of Custom must return a scalar, got shape {covariance.shape}; "
                    "sum over the inputs"
                )
            return jnp.asarray(covariance, x.dtype)

        def compute_row(x: Array) -> Array:
            # The gradient of a distance is NaN at zero. If that occurs, equal points are offset slightly.
            arguments = jax.lax.stop_gradient((x, x, keywords))
            gradients = jax.tree.leaves(jax.grad(compute_entry, (0, 2))(*arguments))
            offset = jnp.finfo(x.dtype).eps * (abs(x) + 1e-6) * ~jnp.isfinite(jnp.hstack(gradients)).all()
            return jax.vmap(lambda y: compute_entry(x, y + offset * (x == y).all(), keywords))(right)

        return jax.vmap(compute_row)(left)
