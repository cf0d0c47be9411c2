"""Acquisition functions: the utility of evaluating a point, given the model's mean and deviation there.

An acquisition is an elementwise `function(mean, deviation, incumbent)`, where `incumbent` is the mean to
exceed. It returns the log of the utility, so that adding the log probability of meeting the limits weights
it. All three arguments are in standard deviations of the warped scores, and higher is better. An acquisition
that changes during the search instead has a method `bind_result_count(count)`, which returns such a function.

`jaxbo.acquisitions` exports every public class that is defined here. The last two functions serve problems
with several goals.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxbo.numerics.linalg import attach_derivative

Acquisition: TypeAlias = Callable[[Array, Array, Array], Array]

_UCB_SMOOTHING = 0.01


def _compute_log_improvement_and_slope(z: Array) -> tuple[Array, Array]:
    # φ(z) and zΦ(z) cancel in the left tail, so an asymptotic series in 1/z² is used there.
    threshold = -15.0 if z.dtype == jnp.float64 else -6.0
    body, tail = jnp.maximum(z, threshold), jnp.minimum(z, threshold)
    cdf = 0.5 * lax.erfc(-body / math.sqrt(2))
    direct = jnp.exp(-0.5 * body * body) / math.sqrt(2 * math.pi) + body * cdf
    w = 1.0 / (tail * tail)
    series = w * (1 + w * (-3 + w * (15 + w * (-105 + w * (945 + w * (-10395 + w * 135135))))))
    is_body = z > threshold
    log_density = -0.5 * tail * tail - 0.5 * math.log(2 * math.pi)
    value = jnp.log(jnp.where(is_body, direct, series)) + jnp.where(is_body, 0.0, log_density)
    return value, jnp.where(is_body, cdf / direct, (series - 1.0) / (tail * series))


@attach_derivative
def compute_log_improvement(z: Array) -> tuple[Array, Array]:
    """Return log(φ(z) + zΦ(z)): the log of the expected positive part of a unit normal with mean `z`."""
    return _compute_log_improvement_and_slope(z)


@attach_derivative
def compute_log_cdf(z: Array) -> tuple[Array, Array]:
    """Return log Φ(z), the log of the standard normal CDF. It is finite far into the left tail."""
    # Φ is the derivative of h = φ + zΦ. Its own derivative uses φ = h - zΦ, since in the left tail the logs
    # of φ and Φ are too large to subtract.
    value, slope = _compute_log_improvement_and_slope(z)
    return value + jnp.log(slope), 1.0 / slope - z


def _compute_log_excess(mean: Array, deviation: Array, level: Array) -> Array:
    """Return the log of the expected excess of a normal variable over `level`."""
    return compute_log_improvement((mean - level) / deviation) + jnp.log(deviation)


def _check_non_negative(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")


@dataclass(frozen=True)
class EI:
    """The expected improvement by more than `xi`, in standard deviations of the warped scores.

    It is computed as a logarithm, which keeps a gradient far from the incumbent (Ament et al. 2023).
    """

    xi: float = 0.0

    def __post_init__(self) -> None:
        _check_non_negative("xi", self.xi)

    def __call__(self, mean: Array, deviation: Array, incumbent: Array) -> Array:
        return _compute_log_excess(mean, deviation, incumbent + self.xi)


@dataclass(frozen=True)
class PI:
    """The probability of improvement by more than `xi`. With `xi=0`, a search takes ever smaller steps."""

    xi: float = 0.01

    def __post_init__(self) -> None:
        _check_non_negative("xi", self.xi)

    def __call__(self, mean: Array, deviation: Array, incumbent: Array) -> Array:
        return compute_log_cdf((mean - (incumbent + self.xi)) / deviation)


@dataclass(frozen=True)
class UCB:
    """The upper confidence bound: the mean plus `kappa` standard deviations.

    `kappa` may be a traceable function of the number of results so far, such as an optax schedule.
    """

    kappa: float | Callable[[Array], Any] = 2.0

    def __post_init__(self) -> None:
        if not callable(self.kappa):
            _check_non_negative("kappa", self.kappa)

    def bind_result_count(self, count: Array) -> Acquisition:
        """Return the acquisition function to use after `count` results."""
        kappa = self.kappa(count) if callable(self.kappa) else self.kappa
        # The smoothed excess over the incumbent ranks points as the bound does, and is positive, so that a
        # probability can weight it.
        return lambda mean, deviation, incumbent: compute_log_improvement(
            (mean + kappa * deviation - incumbent) / _UCB_SMOOTHING
        )


@dataclass(frozen=True)
class Thompson:
    """Thompson sampling: choose the best of several hundred candidates under one joint posterior draw."""


def build_exact_hypervolume_gain(front: Float[Array, "n 2"]) -> Callable:
    """Return the log expected hypervolume improvement for two goals (Emmerich et al. 2016).

    The result is a function of the means and the standard deviations of independent normal goals, each of
    shape (points, goals). Higher is better, the origin is the reference point, and `front` may include
    dominated points. The improvement is a sum over the vertical strips above the steps of the front.
    """
    edges, heights = jnp.maximum(front[jnp.argsort(front[:, 0])], 0.0).T
    edges, floors = jnp.append(0.0, edges), jnp.append(lax.cummax(heights, reverse=True), 0.0)

    def compute_log_gain(mean: Array, deviation: Array) -> Array:
        log_excess = _compute_log_excess(mean[:, :1], deviation[:, :1], edges)
        # The last strip has no right edge.
        log_ratios = jnp.diff(log_excess, axis=1, append=log_excess[:, -1:] - 50.0)
        log_widths = log_excess + jnp.log(-jnp.expm1(jnp.minimum(log_ratios, -1e-12)))
        log_areas = log_widths + _compute_log_excess(mean[:, 1:], deviation[:, 1:], floors)
        return jax.nn.logsumexp(log_areas, axis=1, where=jnp.diff(edges, append=np.inf) > 0)

    return compute_log_gain


def build_scalarized_hypervolume_gain(front: Float[Array, "n k"], draws: Float[Array, "s k"]) -> Callable:
    """Approximate `build_exact_hypervolume_gain` for k goals, up to an additive constant.

    It averages the gain along s rays from the origin, whose directions come from the uniform `draws`. A
    point's radius along a ray is a Chebyshev scalarisation, and the mean of its kth power is the hypervolume
    (Golovin and Zhang 2020). The radius beyond the front is the minimum of k excesses. Each is approximated
    as exponential, so that their rates add.
    """
    scale = jnp.maximum(front.max(axis=0), 1e-6)
    rays = math.sqrt(2) * lax.erf_inv(draws.clip(1e-3, 1 - 1e-6))
    rays = scale * rays / jnp.linalg.norm(rays, axis=1, keepdims=True)
    radii = jnp.min(front[:, None] / rays, axis=2).max(axis=0).clip(1e-2)

    def compute_log_gain(mean: Array, deviation: Array) -> Array:
        z = (mean[:, None] - radii[:, None] * rays) / deviation[:, None]
        log_cdfs = compute_log_cdf(z)
        log_rates = log_cdfs - compute_log_improvement(z) + jnp.log(rays) - jnp.log(deviation)[:, None]
        log_excess = log_cdfs.sum(axis=2) - jax.nn.logsumexp(log_rates, axis=2)
        return jax.nn.logsumexp(log_excess + (front.shape[1] - 1) * jnp.log(radii), axis=1)

    return compute_log_gain
