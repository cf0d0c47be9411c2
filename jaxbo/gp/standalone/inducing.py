"""The linear algebra of the scalable solver: inducing points plus exact covariances within spatial blocks.

This is the partially independent conditional (PIC) approximation of Snelson and Ghahramani, "Local and global
sparse Gaussian process approximations" (2007). The function is Φu + r, where u is standard normal and the
features Φ = K(x, inducing) W reproduce the kernel at the inducing points. The residual r has the remaining
covariance K - ΦΦᵀ within a block, and is independent between blocks. That is a Gaussian process in its own
right, so its likelihood, predictions and samples are consistent with one another.

Every function here is traceable and handles one group of blocks; `inducing_solver` loops over the groups.
Each public one takes the model first, as `Program` requires.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from jaxbo.gp.inference import Data
from jaxbo.gp.model import Model
from jaxbo.numerics.linalg import compute_inverse_cholesky, factor_correlation, preserve_layout

_INDUCING_JITTER = 1e-10  # Relative to the prior variance. What it removes from ΦΦᵀ moves to the residual.
_EPSILON = np.finfo(float).eps


class Basis(NamedTuple):
    """The parameters that define the features Φ."""

    hyperparameters: Float[Array, " p"]
    inducing_points: Float[Array, "m d"]
    whitener: Float[Array, "m m"]  # W; times its transpose, the inducing points' inverse covariance.


class BlockFactor(NamedTuple):
    """One block's rows and their factorisation."""

    data: Data
    features: Float[Array, "b m"]  # Zero in rows of padding.
    whitener: Float[Array, "b b"]  # U; times its transpose, the inverse covariance of residual plus noise.


class Statistics(NamedTuple):
    """Sums over blocks, which are sufficient for the posterior of u and the likelihood."""

    gram: Float[Array, "m+2 m+2"]  # Of the columns of Uᵀ[Φ, values, ones].
    log_normalizer: Scalar  # Half the log determinant of 2π (UUᵀ)⁻¹.


class FeaturePosterior(NamedTuple):
    """The posterior of the feature weights u, under the most likely constant mean."""

    weights: Float[Array, " m"]
    root: Float[Array, "m m"]  # Times its transpose, the covariance of u.
    mean: Scalar
    log_likelihood: Scalar


class DerivativeSums(NamedTuple):
    """Sums over blocks for `finish_derivatives`, in the notation of `add_derivatives`."""

    gradient: Float[Array, " p"]  # Without the term of the inducing points' own covariance.
    inducing_cotangent: Float[Array, "m m"]  # ΦᵀR.
    local_gram: Float[Array, "p p"]  # lᵀD⁻¹l.
    local_projection: Float[Array, "p m"]  # lᵀD⁻¹Φ.
    global_change: Float[Array, "p m"]  # c.


class BlockPrediction(NamedTuple):
    """Within a block the posterior covariance is K - EEᵀ + LLᵀ, and between blocks it is LLᵀ."""

    mean: Float[Array, " c"]
    deviation: Float[Array, " c"]
    projections: Float[Array, "c m+b"]  # E.
    loadings: Float[Array, "c m"]  # L.


def build_basis(model: Model, hyperparameters: Array, inducing_points: Array) -> tuple[Basis, Array]:
    """Return the basis, and the derivative of the inducing points' covariance in each log hyperparameter."""

    def compute_covariance(values: Array) -> Array:
        jitter = _INDUCING_JITTER * jnp.mean(model.compute_variance(values, inducing_points))
        covariance = model.compute_covariance(values, inducing_points, inducing_points)
        return covariance + jitter * jnp.eye(len(covariance))

    covariance, differentiate = jax.linearize(compute_covariance, hyperparameters)
    basis = Basis(hyperparameters, inducing_points, compute_inverse_cholesky(covariance))
    return basis, lax.map(differentiate, jnp.diag(hyperparameters))


def _compute_features(model: Model, basis: Basis, points: Array) -> Array:
    return model.compute_covariance(basis.hyperparameters, points, basis.inducing_points) @ basis.whitener


def _map_blocks(function: Callable, *groups: Any) -> Any:
    """Apply `function` along the leading axis. A CPU's batched products are slow, even for a batch of one."""
    if len(jax.tree.leaves(groups)[0]) > 1:
        return jax.vmap(function)(*groups)
    return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], groups)))


def factor_blocks(model: Model, basis: Basis, group: Data) -> BlockFactor:
    """Return the features and the factored residual covariance of each block of `group`."""

    def factor_block(data: Data) -> BlockFactor:
        features = _compute_features(model, basis, data.points) * data.observed[:, None]
        covariance = model.compute_covariance(basis.hyperparameters, data.points, data.points)
        residual = covariance * (data.observed[:, None] & data.observed) - jnp.inner(features, features)
        # Padding becomes rows of the identity, which affect no other row.
        diagonal = jnp.where(data.observed, data.compute_noise(basis.hyperparameters), 1.0)
        whitener = compute_inverse_cholesky(residual + jnp.eye(len(diagonal)) * diagonal)
        return BlockFactor(data, features, whitener)

    return _map_blocks(factor_block, group)


def add_statistics(model: Model, total: Statistics, factors: BlockFactor) -> Statistics:
    """Return `total` plus the statistics of a group of blocks."""

    def whiten_columns(factor: BlockFactor) -> Array:
        columns = jnp.column_stack([factor.features, factor.data.values, factor.data.observed])
        return preserve_layout(columns.T) @ factor.whitener

    whitened = jnp.hstack(_map_blocks(whiten_columns, factors))
    pivots = jnp.diagonal(factors.whitener, axis1=1, axis2=2)
    log_normalizer = jnp.sum((0.5 * math.log(2 * math.pi) - jnp.log(pivots)) * factors.data.observed)
    return Statistics(total.gram + jnp.inner(whitened, whitened), total.log_normalizer + log_normalizer)


def solve_weights(model: Model, total: Statistics) -> FeaturePosterior:
    """Apply Woodbury's identity and the matrix determinant lemma, as in Rasmussen and Williams, eq. A.9."""
    count = len(total.gram) - 2
    root = compute_inverse_cholesky(total.gram[:count, :count] + jnp.eye(count))
    projected = total.gram[count:, :count] @ root
    # The products of the values and the ones through the inverse covariance of all rows.
    products = total.gram[count:, count:] - jnp.inner(projected, projected)
    # With almost no noise that difference is rounding error; the floor then keeps the mean near zero.
    mean = products[0, 1] / jnp.maximum(products[1, 1], 1e3 * _EPSILON * total.gram[-1, -1])
    misfit = 0.5 * (products[0, 0] - 2.0 * mean * products[0, 1] + mean * mean * products[1, 1])
    log_likelihood = jnp.sum(jnp.log(jnp.diagonal(root))) - total.log_normalizer - misfit
    return FeaturePosterior(root @ (projected[0] - mean * projected[1]), root, mean, log_likelihood)


def add_derivatives(
    model: Model,
    total: DerivativeSums,
    basis: Basis,
    inducing_slopes: Array,
    posterior: FeaturePosterior,
    factors: BlockFactor,
) -> DerivativeSums:
    """Add a group's terms of the gradient and the average-information Hessian, as `inference` defines them.

    The covariance of all rows is C = ΦΦᵀ + D, where D is block diagonal. With a = C⁻¹(values - mean) and
    S = C⁻¹ - aaᵀ, the gradient is trace(SC') / 2. Within a block C' is the kernel's own derivative. Between
    blocks it is that of ΦΦᵀ, which enters through R = (S without its diagonal blocks) Φ. The Hessian needs
    C'a = l + Φc, where l is local to each block and c is a sum over blocks.
    """
    hyperparameters, inducing_points, whitener = basis
    weight_covariance = jnp.inner(posterior.root, posterior.root)

    def differentiate_block(factor: BlockFactor) -> tuple[Array, ...]:
        data, features = factor.data, factor.features
        precision = jnp.inner(factor.whitener, factor.whitener) * data.observed  # D⁻¹.
        solved = precision @ features
        a = precision @ (data.values - posterior.mean - features @ posterior.weights)
        marginal_solved = solved @ weight_covariance  # C⁻¹Φ.
        s = precision - jnp.inner(marginal_solved, solved) - jnp.outer(a, a)
        r = marginal_solved - jnp.outer(a, posterior.weights) - s @ features
        cross_cotangent = jnp.inner(r, whitener)
        # K(x, inducing) times these is the contribution to ΦΦᵀa of this block, and of all others.
        block_weights = whitener @ (a @ features)
        other_weights = whitener @ posterior.weights - block_weights

        def compute_covariances(values: Array) -> tuple[Array, Array]:
            within = model.compute_covariance(values, data.points, data.points) + values[-1] * jnp.eye(len(a))
            return within, model.compute_covariance(values, data.points, inducing_points)

        differentiate = jax.linearize(compute_covariances, hyperparameters)[1]

        def contract_slopes(tangent: Array) -> tuple[Array, Array, Array]:
            within, cross = differentiate(tangent)
            row_terms = 0.5 * jnp.sum(s * within, axis=1) + jnp.sum(cross_cotangent * cross, axis=1)
            return jnp.sum(row_terms), within @ a + cross @ other_weights, a @ cross

        gradient, local, inducing_change = lax.map(contract_slopes, jnp.diag(hyperparameters))
        change = (inducing_change - inducing_slopes @ block_weights) @ whitener
        local = local - jnp.inner(change, features)
        return features, r, gradient, jnp.inner(local @ precision, local), local @ solved, change

    features, r, gradient, *others = _map_blocks(differentiate_block, factors)
    inducing_cotangent = preserve_layout(jnp.vstack(features).T) @ jnp.vstack(r)
    terms = DerivativeSums(gradient.sum(axis=0), inducing_cotangent, *(term.sum(axis=0) for term in others))
    return jax.tree.map(jnp.add, total, terms)


def finish_derivatives(
    model: Model, total: DerivativeSums, basis: Basis, inducing_slopes: Array, posterior: FeaturePosterior
) -> tuple[Array, Array]:
    """Return the gradient and the Hessian of the negative log likelihood in the log hyperparameters."""
    cotangent = jnp.inner(basis.whitener @ total.inducing_cotangent, basis.whitener)
    gradient = total.gradient - 0.5 * jnp.tensordot(inducing_slopes, cotangent)
    change = total.global_change
    correction = (total.local_projection - change) @ posterior.root
    return gradient, 0.5 * (total.local_gram + jnp.inner(change, change) - jnp.inner(correction, correction))


def predict_blocks(
    model: Model, basis: Basis, posterior: FeaturePosterior, factors: BlockFactor, batches: Array
) -> BlockPrediction:
    """Predict at `batches`, of shape (blocks, points, inputs), whose points lie in the matching blocks."""

    def predict_block(factor: BlockFactor, points: Array) -> BlockPrediction:
        data, features = factor.data, _compute_features(model, basis, points)
        covariance = model.compute_covariance(basis.hyperparameters, points, data.points) * data.observed
        local = (covariance - jnp.inner(features, factor.features)) @ factor.whitener
        # Given u, the residual is an exact regression on the block's rows, with these coefficients.
        coefficients = jnp.inner(local, factor.whitener)
        remainder = features - coefficients @ factor.features
        mean = posterior.mean + coefficients @ (data.values - posterior.mean) + remainder @ posterior.weights
        projections, loadings = jnp.hstack([features, local]), remainder @ posterior.root
        prior_variance = model.compute_variance(basis.hyperparameters, points)
        variance = jnp.maximum(prior_variance - jnp.sum(projections**2, axis=1), _EPSILON * prior_variance)
        return BlockPrediction(mean, jnp.sqrt(variance + jnp.sum(loadings**2, axis=1)), projections, loadings)

    return _map_blocks(predict_block, factors, batches)


def draw_samples(
    model: Model, hyperparameters: Array, points: Array, blocks: Array, prediction: Any, normals: Array
) -> Array:
    """Return a joint draw for each row of `normals`, given each point's block index and `BlockPrediction`."""
    mean, deviation, projections, loadings = prediction
    residual = model.compute_covariance(hyperparameters, points, points) - jnp.inner(projections, projections)
    covariance = residual * (blocks[:, None] == blocks) + jnp.inner(loadings, loadings)
    factor = factor_correlation(covariance, model.compute_variance(hyperparameters, points))
    return mean + deviation * jnp.inner(normals, factor)
