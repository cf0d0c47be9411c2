import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from jaxbo.gp.inference import (
    Data,
    Process,
    compute_likelihood_derivatives,
    compute_posterior,
    fit_hyperparameters,
)
from jaxbo.gp.kernels import RBF, Matern32, Matern52, Periodic
from jaxbo.gp.model import Fixed, Model


@jax.jit(static_argnums=0)
def evaluate_likelihood(model, log_values, data):
    posterior = compute_posterior(model, jnp.exp(log_values), data)
    derivatives = compute_likelihood_derivatives(model, posterior, data)
    return posterior.compute_negative_log_likelihood(data), *derivatives, posterior


@jax.jit(static_argnums=0)
def predict_moments(model, data, posterior, points):
    moments = Process(model, data, posterior).predict_moments(points)
    return posterior.mean, posterior.compute_fitted_means(data), *moments


def test_value_gradient_and_hessian_equal_scikit_learn(float64, model, data, log_values, sklearn_kernel):
    value, gradient, root, posterior = evaluate_likelihood(model, log_values, data)
    points, residuals = data.points[:30], data.values[:30] - float(posterior.mean)
    reference = GaussianProcessRegressor(sklearn_kernel, alpha=0, optimizer=None).fit(points, residuals)
    expected, expected_gradient = reference.log_marginal_likelihood(log_values, eval_gradient=True)
    np.testing.assert_allclose(value, -expected, rtol=1e-10)
    np.testing.assert_allclose(gradient, -expected_gradient, rtol=1e-8)

    covariance, slopes = sklearn_kernel(points, eval_gradient=True)
    changes = np.einsum("ijp,j->ip", slopes, reference.alpha_)
    np.testing.assert_allclose(
        root @ root.T, 0.5 * changes.T @ np.linalg.solve(covariance, changes), rtol=1e-8
    )


@pytest.mark.parametrize(
    "kernel", [Matern32(), RBF() * Periodic(period=0.7) + Matern52()], ids=["radial", "composite"]
)
def test_gradient_equals_autodiff_with_standard_errors(float64, data, kernel):
    model, data = Model(kernel, None, 3), data._replace(errors=np.linspace(0, 0.3, 40))
    log_values = model.build_prior().start

    def compute_value(log_values):
        return compute_posterior(model, jnp.exp(log_values), data).compute_negative_log_likelihood(data)

    expected = jax.jit(jax.grad(compute_value))(log_values)
    np.testing.assert_allclose(evaluate_likelihood(model, log_values, data)[1], expected, rtol=1e-9)


def test_shared_lengthscale_gradient_equals_isotropic_scikit_learn_kernel(float64, data):
    log_values, model = np.log([0.6, 1.5, 0.02]), Model(Matern52(), None, 1, input_indices=(0, 0, 0))
    _, gradient, _, posterior = evaluate_likelihood(model, log_values, data)
    reference = GaussianProcessRegressor(
        Matern(nu=2.5) * ConstantKernel() + WhiteKernel(), alpha=0, optimizer=None
    )
    reference.fit(data.points[:30], data.values[:30] - float(posterior.mean))
    np.testing.assert_allclose(gradient, -reference.log_marginal_likelihood(log_values, True)[1], rtol=1e-8)


def test_posterior_equals_scikit_learn(float64, model, data, log_values, sklearn_kernel):
    points = np.random.default_rng(1).random((50, 3))
    posterior = evaluate_likelihood(model, log_values, data)[-1]
    constant, fitted_means, mean, deviation = map(np.asarray, predict_moments(model, data, posterior, points))
    noise = np.where(data.observed, 0.02, 0.02e-3)

    def fit_reference(row_count):
        regressor = GaussianProcessRegressor(sklearn_kernel.k1, alpha=noise[:row_count], optimizer=None)
        return regressor.fit(data.points[:row_count], data.values[:row_count] - constant)

    solved = np.linalg.solve(sklearn_kernel(data.points[:30]), np.ones(30))
    np.testing.assert_allclose(constant, solved @ data.values[:30] / solved.sum(), atol=1e-10)
    np.testing.assert_allclose(mean, constant + fit_reference(30).predict(points), atol=1e-10)
    np.testing.assert_allclose(
        fitted_means[:34], constant + fit_reference(30).predict(data.points[:34]), atol=1e-10
    )
    # Visited rows affect only the variance.
    expected = fit_reference(34).predict(points, return_std=True)[1] ** 2
    np.testing.assert_allclose(deviation**2, expected, atol=1e-10)


@jax.jit(static_argnums=0)
def run_fit(model, data, start):
    return fit_hyperparameters(model, model.build_prior(start.dtype), data, start)


def test_fit_is_within_half_a_nat_of_scipy_optimum(float64, model, data):
    prior = model.build_prior()

    def compute_loss(log_values, mean):
        *lengthscales, variance, noise = np.exp(log_values)
        covariance = variance * Matern(lengthscales, nu=2.5)(data.points[:30]) + noise * np.eye(30)
        residuals = data.values[:30] - mean
        misfit = residuals @ np.linalg.solve(covariance, residuals)
        likelihood = -0.5 * (misfit + np.linalg.slogdet(2 * np.pi * covariance)[1])
        return 0.5 * np.sum(((log_values - prior.centre) / prior.deviation) ** 2) - likelihood

    best = optimize.minimize(lambda vector: compute_loss(vector[:-1], vector[-1]), [0, 0, 0, 0, -4, 0])
    log_values, posterior = run_fit(model, data, prior.start)
    assert compute_loss(prior.start, 0.0) > best.fun + 5
    assert compute_loss(np.asarray(log_values), float(posterior.mean)) < best.fun + 0.5


@pytest.mark.parametrize(
    "model",
    [Model(Matern52(), None, 2), Model(RBF(Fixed(0.02), Fixed(3000)), Fixed(0), 2)],
    ids=["learned", "fixed"],
)
def test_float32_fit_recovers_from_start_that_cannot_be_factored(model):
    points = 0.9 + 1e-4 * np.random.default_rng(0).random((100, 2))
    points[0] = 0
    data = Data(points, np.sin(np.arange(100.0)), np.ones(100, bool), np.ones(100, bool))
    log_values, posterior = run_fit(model, data, np.array([-4.0, -4, 8, -13]))
    assert log_values.dtype == np.float32
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((log_values, posterior)))
    assert posterior.hyperparameters[-1] > 1e-3
