"""Fits of large tables through `GP`, with the size limits lowered so that a small table counts as large."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from scipy.linalg import cholesky
from scipy.spatial import KDTree
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF as ReferenceRBF
from sklearn.gaussian_process.kernels import DotProduct, ExpSineSquared, Matern, WhiteKernel

from jaxbo import GP
from jaxbo.gp.model import Model
from jaxbo.gp.standalone import inducing_solver, training
from jaxbo.gp.standalone.solver import Table
from jaxbo.kernels import RBF, Custom, Fixed, Matern52, Periodic
from jaxbo.numerics import linalg

EXACT_ROW_COUNT, TRAINING_ROW_COUNT = 300, 1500
ADAM = optax.adam(0.1)  # One object and one step count, so that the tests share its programs.
TRUE_KERNEL = 4.0 * Matern([0.05, 0.15], nu=2.5)
TRUE_NOISE, TRUE_MEAN = 0.09, 50.0


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(training, "SUBSET_SIZE", 96)
    monkeypatch.setattr(training, "MAX_EXACT_ROWS", EXACT_ROW_COUNT)
    monkeypatch.setattr(inducing_solver, "INDUCING_COUNT", 48)
    monkeypatch.setattr(inducing_solver, "BLOCK_SIZE", 128)
    monkeypatch.setattr(linalg, "_MAX_DIRECT_INVERSION_SIZE", 160)  # One level of recursion compiles sooner.


@pytest.fixture(scope="module")
def dataset():
    """Inputs, function values and noisy outputs from a known Gaussian process; half are test rows."""
    generator = np.random.default_rng(0)
    x = generator.random((2 * TRAINING_ROW_COUNT, 2))
    covariance = 4.0 * TRUE_KERNEL.k2(x)
    covariance[np.diag_indices(len(x))] += 1e-9
    factor = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
    function = TRUE_MEAN + factor @ generator.normal(size=len(x))
    return x, function, function + TRUE_NOISE**0.5 * generator.normal(size=len(x))


def build_dense_covariance(kernel, blocks, points):
    """Return the prior covariance of the inducing-point model from a scikit-learn kernel."""
    inducing_points, labels = blocks.inducing_points, blocks.partition.locate_blocks(points)
    cross, inducing_covariance = kernel(inducing_points, points), kernel(inducing_points)
    jitter = 1e-10 * inducing_covariance.diagonal().mean() * np.eye(len(inducing_points))
    low_rank = cross.T @ np.linalg.solve(inducing_covariance + jitter, cross)
    return np.where(labels[:, None] == labels, kernel(points), low_rank)


def compute_linear_covariance(x, y, slope):
    return slope * jnp.sum(x * y)


@pytest.mark.parametrize(
    ("kernel", "reference", "input_count"),
    [
        (Matern52(Fixed([0.05, 0.15]), Fixed(4)), TRUE_KERNEL, 2),
        (
            RBF(Fixed(0.02), Fixed(2)) * Periodic(Fixed(1.5), Fixed(2), period=Fixed(0.1))
            + Custom(compute_linear_covariance, slope=Fixed(3)),
            4 * ReferenceRBF(0.02) * ExpSineSquared(1.5, 0.1) + 3 * DotProduct(1e-9),
            1,
        ),
    ],
    ids=["matern", "composite"],
)
def test_inducing_solver_equals_dense_algebra(dataset, kernel, reference, input_count):
    x, y, count = dataset[0][:1300, :input_count], dataset[2][:500], 500
    errors = np.linspace(0, 0.5, count)
    fitted = GP(kernel, noise=Fixed(0.1)).fit(x[:count], y, standard_error=errors)

    prior = build_dense_covariance(reference, fitted._solver.blocks, x)
    observed, cross = prior[:count, :count] + np.diag(0.1 + errors**2), prior[count:, :count]
    precision = np.linalg.inv(observed)
    constant = precision.sum(axis=0) @ y / precision.sum()
    mean = constant + cross @ precision @ (y - constant)
    covariance = prior[count:, count:] - cross @ precision @ cross.T
    expected_likelihood = stats.multivariate_normal(
        cov=stats.Covariance.from_cholesky(np.linalg.cholesky(observed))
    ).logpdf(y - constant)
    assert fitted.hyperparameters["mean"] == pytest.approx(constant, rel=1e-8)
    assert fitted.hyperparameters["noise"] == pytest.approx(0.1)
    assert fitted.log_likelihood == pytest.approx(expected_likelihood, rel=1e-8)
    np.testing.assert_allclose(fitted.predict(x[count:]), [mean, covariance.diagonal() ** 0.5], rtol=1e-6)
    if input_count == 2:
        # With the identity as normal numbers, the draws are the columns of a root of the covariance.
        with jax.enable_x64():
            root = fitted._solver.draw_samples(x[count : count + 60], np.eye(60), jax.devices()[0])
        root = root - (mean[:60] - y.mean())
        np.testing.assert_allclose(root.T @ root, covariance[:60, :60], atol=1e-7)
        np.testing.assert_allclose(fitted.sample(x[count : count + 60], 60).mean(axis=0), mean[:60], atol=0.5)


@pytest.mark.parametrize("group_size", [1, 3], ids=["cpu", "gpu"])
def test_inducing_derivatives_equal_finite_differences(float64, monkeypatch, dataset, group_size):
    device = jax.devices()[0]
    monkeypatch.setitem(inducing_solver.GROUP_SIZES, device.platform, group_size)
    x, y, errors = dataset[0][:450], dataset[2][:450] - 49, np.linspace(0, 0.5, 450)
    blocks, log_values = (
        inducing_solver.BlockedTable.create_from_table(Table(x, y, errors), np.ones(2)),
        np.log([0.1, 0.3, 2, 0.2]),
    )
    programs = inducing_solver.InducingPrograms(Model(Matern52(), None, 2), device)
    summary, gradient, root, solver = programs.evaluate_likelihood(blocks, np.exp(log_values))

    def build_covariance(log_values):
        *lengthscales, variance, noise = np.exp(log_values)
        kernel = variance * Matern(lengthscales, nu=2.5)
        return build_dense_covariance(kernel, blocks, x) + np.diag(noise + errors**2)

    slopes = np.array(
        [
            build_covariance(log_values + step) - build_covariance(log_values - step)
            for step in 1e-5 * np.eye(4)
        ]
    )
    slopes, precision = slopes / 2e-5, np.linalg.inv(build_covariance(log_values))
    weights = precision @ (y - float(summary.mean))
    changes = slopes @ weights
    np.testing.assert_allclose(gradient, (np.tensordot(slopes, precision) - changes @ weights) / 2, rtol=1e-5)
    np.testing.assert_allclose(root @ root.T, changes @ precision @ changes.T / 2, rtol=1e-5)
    covariance = build_covariance(log_values) - np.diag(0.2 + errors**2)
    np.testing.assert_allclose(
        solver.predict_moments(x, device)[0], float(summary.mean) + covariance @ weights
    )


@pytest.mark.parametrize("optimizer", [None, ADAM], ids=["newton", "adam"])
def test_refined_exact_fit_reaches_maximum_likelihood(dataset, optimizer):
    x, y = dataset[0][:EXACT_ROW_COUNT], dataset[2][:EXACT_ROW_COUNT]
    fitted = GP(optimizer=optimizer, optimizer_steps=50).fit(x, y)
    values = fitted.hyperparameters
    kernel = values["variance"] * Matern(values["lengthscale"], nu=2.5) + WhiteKernel(values["noise"])
    reference = GaussianProcessRegressor(kernel, optimizer=None).fit(x, y - values["mean"])
    best = GaussianProcessRegressor(kernel).fit(x, y - values["mean"])
    assert fitted.log_likelihood == pytest.approx(reference.log_marginal_likelihood_value_, rel=1e-8)
    assert fitted.log_likelihood > best.log_marginal_likelihood_value_ - 1
    np.testing.assert_allclose(
        fitted.predict(dataset[0][-9:])[0], reference.predict(dataset[0][-9:]) + values["mean"]
    )


@pytest.mark.parametrize(
    ("row_count", "optimizer"),
    [(EXACT_ROW_COUNT, None), (TRAINING_ROW_COUNT, None), (TRAINING_ROW_COUNT, ADAM)],
    ids=["exact", "inducing", "inducing-adam"],
)
def test_intervals_cover_95_percent_where_model_is_correct(dataset, row_count, optimizer):
    x, function, y = dataset
    fitted = GP(optimizer=optimizer, optimizer_steps=50).fit(x[:row_count], y[:row_count])
    values, test = fitted.hyperparameters, slice(TRAINING_ROW_COUNT, None)
    mean, deviation = fitted.predict(x[test])
    assert 0.93 < np.mean(abs(y[test] - mean) < 1.96 * np.sqrt(deviation**2 + values["noise"])) < 0.97
    if row_count == TRAINING_ROW_COUNT:
        assert 0.93 < np.mean(abs(function[test] - mean) < 1.96 * deviation) < 0.97
        np.testing.assert_allclose(
            [*values["lengthscale"], values["noise"]], [0.05, 0.15, TRUE_NOISE], rtol=0.15
        )


@pytest.mark.parametrize("noise", [None, Fixed(0)], ids=["learned", "zero"])
def test_inducing_solver_interpolates_noise_free_repeated_rows(dataset, noise):
    x = np.tile(dataset[0][:400], (2, 1))
    fitted = GP(noise=noise).fit(x, np.sin(3 * x[:, 0]) + x[:, 1])
    test = 0.1 + 0.8 * dataset[0][-100:]
    np.testing.assert_allclose(fitted.predict(test)[0], np.sin(3 * test[:, 0]) + test[:, 1], atol=1e-3)


@pytest.mark.parametrize("row_count", [EXACT_ROW_COUNT, 500], ids=["exact", "inducing"])
def test_refinement_learns_noise_that_subset_does_not_contain(monkeypatch, dataset, row_count):
    monkeypatch.setattr(training, "draw_subset", lambda points, size: np.arange(size))
    x = dataset[0][:row_count]
    noise = np.random.default_rng(0).normal(size=row_count) * (np.arange(row_count) >= training.SUBSET_SIZE)
    assert GP().fit(x, 10 * x[:, 0] + noise).hyperparameters["noise"] == pytest.approx(noise.var(), rel=0.1)


@pytest.mark.parametrize("row_count", [EXACT_ROW_COUNT, 500], ids=["exact", "inducing"])
def test_large_fit_ignores_huge_standard_error_and_samples_match_predictions(dataset, row_count):
    x, is_precise = dataset[0][:row_count], np.arange(row_count) % 50 > 0
    y = np.sin(3 * x[:, 0]) + x[:, 1]
    fitted = GP().fit(x, np.where(is_precise, y, 99999), standard_error=np.where(is_precise, 0, 1e9))
    mean, deviation = fitted.predict(x[:60])
    np.testing.assert_allclose(mean, y[:60], atol=1e-3)
    assert np.mean(((fitted.sample(x[:60], 60) - mean) / deviation) ** 2) == pytest.approx(1, abs=0.2)


def test_inducing_fit_does_not_depend_on_units(dataset):
    x, y = dataset[0][:600], dataset[2][:500]
    expected = np.array(GP().fit(x[:500], y).predict(x[500:]))
    rescaled = [1.7e9, 0] + [6e4, 1e-9] * x
    np.testing.assert_allclose(
        GP().fit(rescaled[:500], 1e-30 * y).predict(rescaled[500:]), 1e-30 * expected, 1e-4
    )


@pytest.mark.parametrize("row_count", [EXACT_ROW_COUNT, 500], ids=["exact", "inducing"])
def test_constant_inputs_and_outputs_are_fitted(row_count):
    fitted = GP().fit(np.ones((row_count, 2)), np.full(row_count, 5.0))
    assert fitted.predict([[1, 1]])[0] == pytest.approx(5)


def test_pickled_model_keeps_float64_from_device_arrays(dataset):
    fitted = GP().fit(dataset[0][:500], dataset[2][:500])
    with jax.enable_x64():
        on_device = replace(fitted, _solver=jax.device_put(fitted._solver))
    restored = pickle.loads(pickle.dumps(on_device))
    np.testing.assert_array_equal(restored.predict(dataset[0][-9:]), fitted.predict(dataset[0][-9:]))


def test_kernel_with_undefined_gradient_is_rejected(dataset):
    def compute_covariance(x, y, variance):
        return jnp.exp(-jnp.sum((x - y) ** 2)) * (1 + jnp.sqrt(variance - variance))

    with pytest.raises(ValueError, match="gradient is not finite"):
        GP(Custom(compute_covariance, variance=1)).fit(dataset[0][:100], dataset[2][:100])


def test_subset_has_distinct_rows_at_both_short_and_long_range():
    points = np.random.default_rng(0).random((50_000, 2))
    indices = training.draw_subset(points, 256)
    spacings = KDTree(points[indices]).query(points[indices], 2)[0][:, 1]
    assert len(set(indices)) == 256
    assert np.sum(spacings < 0.005) >= 50  # About 5 for random rows.
    assert np.median(spacings) > 0.015
