"""Exact inference on a table of fixed size: the posterior, the likelihood and the hyperparameter fit.

Everything here is traceable. Equation numbers refer to Rasmussen and Williams, "Gaussian Processes for
Machine Learning". Only `Posterior` knows how the covariance is factored; all other code uses its methods.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Scalar

from jaxbo.gp.model import Model, Prior
from jaxbo.numerics.linalg import (
    compute_inverse_cholesky,
    compute_jittered_cholesky,
    compute_squared_distances,
    multiply_rows,
    preserve_layout,
)
from jaxbo.numerics.minimizers import Hessian, OptaxMinimizer, minimize_newton

# In nats, from a small table to a large one, where a nat changes the model less. The last step is not
# evaluated but starts the next fit, so a warm fit is often one evaluation.
_TOLERANCE_RANGE = (0.2, 1.0)
_TOLERANCE_PER_ROW = 0.01


class Data(NamedTuple):
    """A padded table: observed rows first, then rows that are only visited, then padding.

    A visited row, such as a pending trial, has no value: it removes the uncertainty at its point and does not
    change the mean. In this order, the Cholesky factor of the observed rows is the leading block of the whole
    factor, so one factorisation serves both.
    """

    points: Float[Array, "n d"]
    values: Float[Array, " n"]  # Zero unless observed.
    observed: Bool[Array, " n"]
    visited: Bool[Array, " n"]  # Includes the observed rows.
    errors: Float[Array, " n"] | None = None  # Known standard errors, in addition to the learned noise.

    def compute_noise(self, hyperparameters: Array) -> Array:
        """Return the noise variance of each observation, or one for all."""
        return hyperparameters[-1] if self.errors is None else hyperparameters[-1] + self.errors * self.errors


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior:
    """The result of conditioning on `Data` whose covariance, with the noise, is K. It is a pytree."""

    hyperparameters: Float[Array, " p"]  # The kernel's, then the noise variance.
    _inverse_factor: Float[Array, "n n"]  # The upper triangular U for which U Uᵀ = K⁻¹.
    weights: Float[Array, " n"]  # K⁻¹ times the residuals; zero unless observed.
    mean: Scalar  # The constant prior mean.
    _whitened_residuals: Float[Array, " n"]  # The residuals times U; zero unless observed.

    def whiten_rows(self, rows: Float[Array, "m n"]) -> Array:
        """Return `rows` in a basis in which the inner product of two rows a and b is aᵀK⁻¹b.

        Column j of the result depends only on the first j + 1 rows of the data, so multiplying the result by
        `data.observed` restricts K to the observed rows.
        """
        return multiply_rows(rows, self._inverse_factor)

    def restrict_rows(self, observed: Array) -> "Posterior":
        """Return a copy for `whiten_rows` and `compute_precision`, whose K has only the `observed` rows."""
        return replace(self, _inverse_factor=self._inverse_factor * observed)

    def compute_precision(self) -> Array:
        """Return K⁻¹."""
        return jnp.inner(self._inverse_factor, self._inverse_factor)

    def compute_negative_log_likelihood(self, data: Data) -> Scalar:
        """Return the negative log marginal likelihood of the observed rows of `data` (eq. 2.30)."""
        misfit = 0.5 * (data.values - self.mean) * self.weights
        complexity = 0.5 * math.log(2 * math.pi) - jnp.log(jnp.diagonal(self._inverse_factor))
        return jnp.sum(jnp.where(data.observed, misfit + complexity, 0.0))

    def compute_fitted_means(self, data: Data) -> Float[Array, " n"]:
        """Return the posterior mean at the visited rows of `data`, without evaluating the kernel."""
        # A row whose value equals its prediction has a whitened residual of zero, so unwhitening predicts it.
        factor = self._inverse_factor.T
        residuals = lax.linalg.triangular_solve(factor, self._whitened_residuals, left_side=True, lower=True)
        denoised = data.values - data.compute_noise(self.hyperparameters) * self.weights
        return jnp.where(data.observed, denoised, self.mean + residuals)


def compute_jitter(model: Model, hyperparameters: Array, points: Array) -> Array:
    """Return the noise variance of visited `points`. More would leave uncertainty that attracts trials."""
    noise, variance = hyperparameters[-1], model.compute_variance(hyperparameters, points)
    return 1e-3 * noise + 1e3 * jnp.finfo(noise.dtype).eps * variance


def compute_data_covariance(model: Model, hyperparameters: Array, data: Data) -> Float[Array, "n n"]:
    """Return K, the covariance of the rows of `data` with their noise."""
    covariance = model.compute_covariance(hyperparameters, data.points, data.points)
    covariance = jnp.where(data.visited[:, None] & data.visited, covariance, 0.0)
    noise, jitter = data.compute_noise(hyperparameters), compute_jitter(model, hyperparameters, data.points)
    # Padding becomes rows of the identity, which affect no other row.
    diagonal = jnp.where(data.observed, noise, jnp.where(data.visited, jitter, 1.0))
    return covariance + jnp.eye(len(diagonal), dtype=bool) * diagonal


def compute_posterior(model: Model, hyperparameters: Array, data: Data) -> Posterior:
    """Condition `model` on `data` (section 2.2), with a constant mean from generalised least squares.

    The result holds NaN if the covariance cannot be factored.
    """
    factor = compute_inverse_cholesky(compute_data_covariance(model, hyperparameters, data))
    values, ones = (vector @ factor * data.observed for vector in (data.values, 1.0 * data.observed))
    mean = jnp.sum(values * ones) / jnp.sum(ones * ones)
    residuals = values - mean * ones
    return Posterior(hyperparameters, factor, factor @ residuals, mean, residuals)


class Projection(NamedTuple):
    """Points, with what `Process.compute_covariance` needs of each. Every leaf has a row for each point."""

    points: Float[Array, "m d"]
    whitened_covariance: Float[Array, "m n"]  # With the data. Only `Process` reads it.


class Process(NamedTuple):
    """A model conditioned on data. Its predictions are of the function itself, without the noise."""

    model: Model
    data: Data
    posterior: Posterior

    def predict_moments(self, points: Float[Array, "m d"]) -> tuple[Array, Array]:
        """Return the posterior mean and standard deviation at each row of `points`."""
        return self.project_points(points)[:2]

    def project_points(self, points: Float[Array, "m d"]) -> tuple[Array, Array, Projection]:
        """Return the results of `predict_moments`, and the `Projection` of `points`."""
        model, data, posterior = self
        covariance = model.compute_covariance(posterior.hyperparameters, points, data.points) * data.visited
        whitened = posterior.whiten_rows(covariance)
        prior_variance = model.compute_variance(posterior.hyperparameters, points)
        floor = prior_variance * jnp.finfo(whitened.dtype).eps
        deviation = jnp.sqrt(jnp.maximum(prior_variance - jnp.sum(whitened * whitened, axis=1), floor))
        return posterior.mean + covariance @ posterior.weights, deviation, Projection(points, whitened)

    def allocate_projection(self, count: int) -> Projection:
        """Return a finite placeholder for the projection of `count` points."""
        points = self.data.points
        return Projection(jnp.tile(points[0], (count, 1)), jnp.zeros((count, len(points)), points.dtype))

    def compute_covariance(self, left: Projection, right: Projection) -> Float[Array, "m n"]:
        """Return the posterior covariance between two sets of projected points."""
        prior = self.model.compute_covariance(self.posterior.hyperparameters, left.points, right.points)
        return prior - jnp.inner(left.whitened_covariance, right.whitened_covariance)

    def draw_samples(self, points: Float[Array, "m d"], normals: Float[Array, "s m"]) -> Float[Array, "s m"]:
        """Return one joint draw of the function at `points` for each row of the standard normal `normals`."""
        mean, _, projection = self.project_points(points)
        scale = jnp.max(self.model.compute_variance(self.posterior.hyperparameters, points))
        factor = compute_jittered_cholesky(self.compute_covariance(projection, projection), scale)
        return mean + jnp.inner(normals, factor)


def _differentiate_radial_kernel(model: Model, posterior: Posterior, data: Data, precision: Array) -> tuple:
    """Return the kernel's columns of `changes` and of `traces`, in closed form.

    For a lengthscale, K' is the derivative of the correlation times -2(zᵢ - zⱼ)² in the scaled points z.
    Expanding that square turns every sum into a matrix product, at about half the cost of differentiating
    through the Cholesky factor. Columns that share a lengthscale add their terms.
    """
    kernel: Any = model.kernel
    values, a = model.unpack_hyperparameters(posterior.hyperparameters), posterior.weights[:, None]
    z = kernel.scale_points(values, data.points, data.points[0])
    distances = compute_squared_distances(z, z)
    slope = jax.jvp(kernel.compute_correlation, (distances,), (jnp.ones_like(distances),))[1]
    slope = slope * (values["variance"] * data.observed)
    powers = jnp.concatenate([z * z, z, jnp.ones_like(a)], axis=1)

    def sum_squared_differences(moments: Array) -> Array:
        """Return -2 Σⱼ wᵢⱼ (zᵢ - zⱼ)², given the product of w and `powers`."""
        column_count = z.shape[1]
        sums = moments[:, :column_count] - 2.0 * z * moments[:, column_count:-1] + z * z * moments[:, -1:]
        if model.input_indices is not None:
            sums = sums @ np.eye(model.input_count, dtype=z.dtype)[[*model.input_indices]]
        return -2.0 * sums

    noise = data.compute_noise(posterior.hyperparameters)
    variance_change = data.values - posterior.mean - noise * posterior.weights
    variance_trace = data.observed - noise * jnp.diagonal(precision)
    return (
        [sum_squared_differences(slope @ (a * powers)), variance_change[:, None]],
        [sum_squared_differences((precision * slope) @ powers), variance_trace[:, None]],
    )


def _differentiate_any_kernel(model: Model, posterior: Posterior, data: Data, precision: Array) -> tuple:
    """Return those columns by automatic differentiation, one hyperparameter at a time to bound the memory."""

    def compute_columns(tangent: Array) -> tuple[Array, Array]:
        _, slope = jax.jvp(
            lambda values: model.compute_covariance(values, data.points, data.points),
            (posterior.hyperparameters,),
            (tangent,),
        )
        return slope @ posterior.weights, jnp.sum(precision * slope, axis=1)

    changes, traces = lax.map(compute_columns, jnp.diag(posterior.hyperparameters)[:-1])
    return [changes.T], [traces.T]


def compute_likelihood_derivatives(model: Model, posterior: Posterior, data: Data) -> tuple[Array, Array]:
    """Differentiate the negative log likelihood with respect to the p log hyperparameters.

    With covariance K, weights a, and K' the derivative of K in one hyperparameter, the gradient is
    (trace(K⁻¹K') - aᵀK'a) / 2 (eq. 5.9), and the average-information Hessian is (K'a)ᵀK⁻¹(K'a) / 2. Each
    hyperparameter has a column of `changes`, which is K'a, and one of `traces`, which sums to the trace.

    Returns:
        The gradient, and a matrix of shape (p, rows) whose product with its transpose is that Hessian.
    """
    a, noise = posterior.weights[:, None], posterior.hyperparameters[-1]
    restricted = posterior.restrict_rows(data.observed)
    precision = restricted.compute_precision()
    differentiate = _differentiate_radial_kernel if model.kernel.is_radial else _differentiate_any_kernel
    changes, traces = differentiate(model, posterior, data, precision)
    changes = jnp.concatenate([*changes, noise * a], axis=1)
    traces = jnp.concatenate([*traces, noise * jnp.diagonal(precision)[:, None]], axis=1)
    root = math.sqrt(0.5) * restricted.whiten_rows(preserve_layout(changes.T))
    return 0.5 * jnp.sum(traces - a * changes, axis=0), root


def compute_prior_penalty(prior: Prior, log_values: Array) -> Scalar:
    """Return the negative log prior density of the log hyperparameters `log_values`, up to a constant."""
    return (0.5 * prior.deviation**-2 * (log_values - prior.centre) ** 2).sum()


def compute_loss(prior: Prior, log_values: Array, posterior: Posterior, data: Data) -> Scalar:
    """Return what a fit minimises: the negative log posterior density of `log_values`, up to a constant."""
    return posterior.compute_negative_log_likelihood(data) + compute_prior_penalty(prior, log_values)


def _may_have_fixed_values(prior: Prior) -> bool:
    """Return whether a hyperparameter is fixed, or `prior` is traced so that one could be."""
    return not (isinstance(prior.free_mask, np.ndarray) and prior.free_mask.all())


def add_prior_derivatives(
    prior: Prior, log_values: Array, gradient: Array, root: Array, damping_weight: float = 1.0
) -> tuple[Array, Hessian]:
    """Return the gradient and the damped Hessian of the loss, given `compute_likelihood_derivatives`."""
    precision = prior.deviation**-2
    # The gradient's magnitude damps steps far from the optimum, where the Hessian is unreliable.
    damping = precision + damping_weight * abs(gradient)
    gradient = gradient + precision * (log_values - prior.centre)
    if _may_have_fixed_values(prior):
        gradient, root = gradient * prior.free_mask, root * prior.free_mask[:, None]
    return gradient, Hessian(damping, root)


def fit_with_optax(model: Model, minimizer: OptaxMinimizer, prior: Prior, data: Data, start: Array) -> Array:
    """Return the log hyperparameters that `minimizer` finds from `start`. Fixed ones do not change."""

    def evaluate_loss(log_values: Array) -> Array:
        return compute_loss(prior, log_values, compute_posterior(model, jnp.exp(log_values), data), data)

    lower, upper = (jnp.where(prior.free_mask > 0, bound, start) for bound in (prior.lower, prior.upper))
    return minimizer.find_minimum(evaluate_loss, start, lower, upper)[0]


def fit_hyperparameters(
    model: Model,
    prior: Prior,
    data: Data,
    start: Float[Array, " p"],
    minimizer: OptaxMinimizer | None = None,
    tolerance: ArrayLike | None = None,
    max_evaluations: int = 30,
) -> tuple[Float[Array, " p"], Posterior]:
    """Find the hyperparameters of highest posterior density, by Newton's method or with `minimizer`.

    Args:
        start: the initial log hyperparameters.
        tolerance: the predicted gain in nats below which Newton's method stops; by default from 0.2 to 1.

    Returns:
        The log hyperparameters from which to start the next fit, and the posterior.
    """
    if _may_have_fixed_values(prior):  # Discards any jitter that an earlier fit added to a fixed noise.
        start = jnp.where(prior.free_mask > 0, start, prior.start)

    def differentiate_loss(log_values: Array) -> tuple[Array, Array, Hessian, Posterior]:
        posterior = compute_posterior(model, jnp.exp(log_values), data)
        gradient, root = compute_likelihood_derivatives(model, posterior, data)
        derivatives = add_prior_derivatives(prior, log_values, gradient, root)
        return compute_loss(prior, log_values, posterior, data), *derivatives, posterior

    if minimizer is not None:
        start = fit_with_optax(model, minimizer, prior, data, start)
        tolerance = np.inf  # Newton's method then only adds jitter, if the covariance cannot be factored.
    if tolerance is None:
        tolerance = jnp.clip(_TOLERANCE_PER_ROW * data.observed.sum(), *_TOLERANCE_RANGE)
    matrix = jnp.zeros(data.values.shape * 2, start.dtype)
    next_start, posterior = minimize_newton(
        differentiate_loss,
        start,
        (prior.lower, prior.upper),
        recovery_step=prior.recovery_step,
        tolerance=tolerance,
        max_evaluations=max_evaluations,
        auxiliary_like=Posterior(start, matrix, data.values, start[0], data.values),
    )
    return next_start if minimizer is None else jnp.log(posterior.hyperparameters), posterior
