import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sklearn_kernels

from jaxbo import GP
from jaxbo.kernels import RBF, Custom, Fixed, Matern32, Periodic

GENERATOR = np.random.default_rng(0)
X, TEST_X = 500 + 40 * GENERATOR.random((30, 1)), np.linspace(495, 545, 7)[:, None]
Y = 1000 + 30 * np.sin(X[:, 0] / 3) + 3 * GENERATOR.normal(size=30)
ERRORS = 4 * GENERATOR.random(30)


def compute_linear_covariance(x, y, slope):
    return slope * jnp.sum(x * y)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (Matern32(Fixed(5), Fixed(400)), 400 * sklearn_kernels.Matern(5, nu=1.5)),
        (
            RBF(Fixed(50), Fixed(200)) * Periodic(Fixed(1.5), Fixed(2), period=Fixed(19))
            + Custom(compute_linear_covariance, slope=Fixed(0.01)),
            400 * sklearn_kernels.RBF(50) * sklearn_kernels.ExpSineSquared(1.5, 19)
            + 0.01 * sklearn_kernels.DotProduct(1e-9),
        ),
    ],
    ids=["matern", "composite"],
)
def test_fixed_models_equal_scikit_learn(kernel, reference):
    fitted = GP(kernel, noise=Fixed(2)).fit(X, Y, standard_error=ERRORS)
    constant = fitted.hyperparameters["mean"]
    expected = GaussianProcessRegressor(reference, alpha=2 + ERRORS**2, optimizer=None).fit(X, Y - constant)
    mean, covariance = expected.predict(TEST_X, return_cov=True)
    np.testing.assert_allclose(
        fitted.predict(TEST_X), [mean + constant, np.diag(covariance) ** 0.5], rtol=1e-7
    )
    dense_points = np.linspace(495, 545, 600)[:, None]
    np.testing.assert_allclose(
        fitted.predict(dense_points)[0], expected.predict(dense_points) + constant, rtol=1e-7
    )
    assert fitted.log_likelihood == pytest.approx(expected.log_marginal_likelihood_value_)
    if isinstance(kernel, Matern32):
        draws = fitted.sample(TEST_X, 40_000)
        np.testing.assert_allclose(draws.mean(axis=0), mean + constant, atol=0.4)
        np.testing.assert_allclose(np.cov(draws.T), covariance, rtol=0.03, atol=3)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["newton", "lbfgs"])
def test_fit_is_close_to_scikit_learn_maximum_likelihood(optimizer):
    fitted = GP(RBF(), optimizer=optimizer, optimizer_steps=30).fit(X, Y)
    kernel = 400 * sklearn_kernels.RBF(5) + sklearn_kernels.WhiteKernel(9)
    expected = GaussianProcessRegressor(kernel).fit(X, Y - fitted.hyperparameters["mean"])
    assert fitted.log_likelihood == pytest.approx(expected.log_marginal_likelihood_value_, abs=0.5)
    assert fitted.hyperparameters["lengthscale"] == pytest.approx(
        expected.kernel_.k1.k2.length_scale, rel=0.2
    )


def test_predictions_do_not_depend_on_units():
    expected = np.array(GP(RBF()).fit(X, Y).predict(TEST_X))
    scaled = GP(RBF()).fit(1.7e9 + 60 * X, 1e-30 * Y).predict(1.7e9 + 60 * TEST_X)
    np.testing.assert_allclose(scaled, 1e-30 * expected, rtol=1e-4)


@pytest.mark.parametrize(("x", "y"), [([3], [5]), ([1, 2, 3], [5, 5, 5]), ([3] * 30, [4, 6] * 15)])
def test_degenerate_data_are_fitted(x, y):
    assert GP(RBF()).fit(np.float32(x), np.float32(y)).predict([3] * 7)[0] == pytest.approx(5)


def test_custom_kernel_with_unguarded_norm_reaches_scikit_learn_likelihood():
    def compute_exponential_covariance(x, y, variance, lengthscale):
        return variance * jnp.exp(-jnp.linalg.norm((x - y) / lengthscale))

    fitted = GP(Custom(compute_exponential_covariance, variance=100, lengthscale=30), noise=Fixed(9)).fit(
        X, Y
    )
    expected = GaussianProcessRegressor(400 * sklearn_kernels.Matern(5, nu=0.5), alpha=9)
    expected.fit(X, Y - fitted.hyperparameters["mean"])
    assert fitted.log_likelihood == pytest.approx(expected.log_marginal_likelihood_value_, abs=0.3)


def test_samples_have_deviation_of_predictions_at_noise_free_rows():
    fitted = GP(RBF(), noise=Fixed(0)).fit(X, np.sin(X[:, 0] / 10))
    mean, deviation = fitted.predict(X[:7])
    errors = fitted.sample(X[:7], 40_000) - mean
    np.testing.assert_allclose(np.sqrt(np.mean(errors**2, axis=0)), deviation, rtol=0.02)


@pytest.mark.parametrize("initial_period", [12, 17, 30])
def test_initial_period_is_refined(initial_period):
    fitted = GP(Periodic(period=initial_period)).fit(X, Y)
    assert fitted.hyperparameters["period"] == pytest.approx(6 * np.pi, rel=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GP(RBF), "kernel must be a Kernel instance"),
        (lambda: RBF() + 1, "kernel must be a Kernel instance"),
        (lambda: RBF(lengthscale=0), "lengthscale must be positive"),
        (lambda: RBF(variance=[1, 2]), "variance must be a single number"),
        (lambda: GP(noise="low"), "noise must be given a finite number"),
        (lambda: GP(optimizer="adam"), "optax"),
        (lambda: GP(RBF([1, 2])).fit(X, Y), "got 2 numbers"),
        (lambda: GP().fit(X, Y[1:]), r"y must have shape \(30,\).*got \(29,\)"),
        (lambda: GP().fit(X, Y * np.nan), "y must hold finite.*got nan"),
        (lambda: GP().fit(X, Y, standard_error=-1), "standard_error must.*got -1"),
        (lambda: GP(RBF()).fit(X, Y).predict(np.ones((2, 3))), r"shape \(points, 1\)"),
        (lambda: GP(RBF()).fit(X, Y).sample(np.ones(10_001)), "10,001 points.*use predict"),
        (lambda: GP(Custom(lambda x, y: x * y)).fit(X, Y), "must return a scalar"),
        (lambda: GP(Custom(lambda x, y: abs(x - y).sum())).fit(X, Y), "positive semidefinite"),
    ],
)
def test_invalid_arguments_raise_descriptive_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_new_starts_and_fixed_values_compile_nothing(compilations):
    GP(RBF()).fit(X, Y).predict(TEST_X)
    compilations.clear()
    GP(RBF(Fixed(7), 123), noise=Fixed(4)).fit(X, Y).predict(TEST_X)
    assert not compilations
