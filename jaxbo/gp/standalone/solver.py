"""The training table, the interface between a fitted `GP` and its linear algebra, and the exact solver."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float, Scalar

from jaxbo.gp import inference
from jaxbo.gp.inference import Data, Posterior
from jaxbo.gp.model import Model
from jaxbo.gp.standalone.programs import Program, describe_array
from jaxbo.numerics.linalg import compute_jittered_cholesky, factor_correlation
from jaxbo.runtime.devices import Device

_PREDICTION_BATCH_SIZE = 256  # One fixed shape compiles once and bounds the memory.


class Table(NamedTuple):
    """The training data, as NumPy arrays with one row for each observation."""

    points: np.ndarray
    values: np.ndarray
    errors: np.ndarray  # Known standard errors.

    def select_rows(self, indices: np.ndarray) -> Data:
        """Return the rows at `indices`, which may have any shape. An index of -1 gives a row of padding."""
        is_real = indices >= 0
        rows = np.where(is_real, indices, 0)
        values = self.values[rows] * is_real
        return Data._make((self.points[rows], values, is_real, is_real, self.errors[rows]))


def pad_indices(indices: np.ndarray, multiple: int) -> np.ndarray:
    """Append -1 to `indices` until their count is divisible by `multiple`."""
    return np.append(indices, np.full(-len(indices) % multiple, -1))


class FitSummary(NamedTuple):
    """The numbers that describe a fitted model."""

    hyperparameters: Float[Array, " p"]  # The kernel's, then the noise variance.
    mean: Scalar  # The constant prior mean.
    log_likelihood: Scalar  # The log marginal likelihood of all rows.


class Solver(Protocol):
    """A Gaussian process conditioned on a table. It is a pytree, whose factorisation is private to it.

    Its methods take and return NumPy arrays, and are called under `use_device(device)`.
    """

    model: Model
    summary: FitSummary

    def predict_moments(self, points: np.ndarray, device: Device) -> np.ndarray:
        """Return the posterior mean and standard deviation of the function, of shape (2, points)."""

    def draw_samples(self, points: np.ndarray, normals: np.ndarray, device: Device) -> np.ndarray:
        """Return one joint draw of the function for each row of the standard normal numbers `normals`."""


class Evaluation(NamedTuple):
    """A model at some hyperparameters, with the derivatives of its negative log likelihood in their logs."""

    summary: FitSummary
    gradient: Float[Array, " p"]
    root: Float[Array, "p k"]  # Times its transpose, the average-information Hessian.
    solver: Any = None  # The `Solver`, if the evaluation yields one at no further cost.


def summarize_posterior(posterior: Posterior, data: Data) -> FitSummary:
    """Return the summary of the `posterior` of `data`."""
    log_likelihood = -posterior.compute_negative_log_likelihood(data)
    return FitSummary(posterior.hyperparameters, posterior.mean, log_likelihood)


def evaluate_exact_likelihood(model: Model, data: Data, hyperparameters: Array) -> Evaluation:
    """Condition on `data` and differentiate the likelihood. A failed factorisation gives NaN."""
    posterior = inference.compute_posterior(model, hyperparameters, data)
    summary = summarize_posterior(posterior, data)
    return Evaluation(summary, *inference.compute_likelihood_derivatives(model, posterior, data))


def _factor_covariance(model: Model, data: Data, summary: FitSummary) -> tuple[Array, Array]:
    """Return the `factor` and the `weights` of an `ExactSolver`."""
    covariance = inference.compute_data_covariance(model, summary.hyperparameters, data)
    factor = compute_jittered_cholesky(covariance, jnp.diagonal(covariance), exponent=1.0)
    return factor, cho_solve((factor, True), (data.values - summary.mean) * data.observed)


def _project_points(model: Model, solver: "ExactSolver", points: Array) -> tuple[Array, Array, Array]:
    """Return the posterior mean, the prior variance, and E such that conditioning subtracts EᵀE."""
    hyperparameters, mean, _ = solver.summary
    covariance = model.compute_covariance(hyperparameters, points, solver.data.points) * solver.data.observed
    whitened = solve_triangular(solver.factor, covariance.T, lower=True)
    return mean + covariance @ solver.weights, model.compute_variance(hyperparameters, points), whitened


def _predict_batch(model: Model, solver: "ExactSolver", points: Array) -> tuple[Array, Array]:
    mean, variance, whitened = _project_points(model, solver, points)
    floor = np.finfo(float).eps * variance
    return mean, jnp.sqrt(jnp.maximum(variance - jnp.sum(whitened**2, axis=0), floor))


def _correlate_normals(model: Model, solver: "ExactSolver", points: Array, normals: Array) -> Array:
    """Return joint draws with the posterior's correlations, zero mean and unit variance."""
    _, variance, whitened = _project_points(model, solver, points)
    prior = model.compute_covariance(solver.summary.hyperparameters, points, points)
    return jnp.inner(normals, factor_correlation(prior - whitened.T @ whitened, variance))


def compile_exact_solver(model: Model, device: Device, data: Data) -> tuple[Program, Program]:
    """Start compiling the factorisation and the prediction of `ExactSolver`, for `data` of this shape."""
    summary = FitSummary(describe_array(len(model.build_prior().start)), describe_array(), describe_array())
    factor_covariance = Program(_factor_covariance, model, device, data, summary)
    solver = ExactSolver(model, summary, data, *factor_covariance.output_types)
    points = describe_array(_PREDICTION_BATCH_SIZE, model.input_count)
    return factor_covariance, Program(_predict_batch, model, device, solver, points)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class ExactSolver:
    """A `Solver` that holds the Cholesky factor of the whole covariance: quadratic memory, no approximation.

    The fit multiplies by an explicit inverse factor, which is faster. With almost no noise, its rounding
    error would exceed the posterior variance, so predictions solve with the factor itself.
    """

    model: Model = field(metadata={"static": True})
    summary: FitSummary
    data: Data
    factor: Float[Array, "n n"]  # Lower triangular.
    weights: Float[Array, " n"]  # The inverse covariance times the residuals.

    @classmethod
    def create_from_summary(
        cls, model: Model, summary: FitSummary, data: Data, device: Device
    ) -> "ExactSolver":
        """Factor the covariance of `data` at the hyperparameters of `summary`."""
        factor_covariance = compile_exact_solver(model, device, data)[0]
        return cls(model, summary, data, *jax.block_until_ready(factor_covariance(data, summary)))

    def predict_moments(self, points: np.ndarray, device: Device) -> np.ndarray:
        solver, size = jax.device_put(self, device), _PREDICTION_BATCH_SIZE
        predict_batch = compile_exact_solver(self.model, device, solver.data)[1]
        batches = (points[first : first + size] for first in range(0, len(points), size))
        moments = [predict_batch(solver, np.resize(batch, (size, points.shape[1]))) for batch in batches]
        return np.hstack(jax.device_get(moments))[:, : len(points)]

    def draw_samples(self, points: np.ndarray, normals: np.ndarray, device: Device) -> np.ndarray:
        arguments = jax.device_put(self, device), points, normals
        correlate_normals = Program(_correlate_normals, self.model, device, *arguments)
        mean, deviation = self.predict_moments(points, device)  # Runs while that program compiles.
        return mean + deviation * np.asarray(correlate_normals(*arguments))
