import jax
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor

from jaxbo.gp.fantasies import Fantasies
from jaxbo.gp.inference import Process, compute_posterior


def test_fantasies_equal_scikit_learn_given_drawn_values(float64, model, data, log_values, sklearn_kernel):
    generator, data = np.random.default_rng(2), data._replace(visited=data.observed)
    chosen, points, normals = generator.random((2, 3)), generator.random((9, 3)), np.eye(3, 4)

    @jax.jit
    def draw_fantasies(data):
        process = Process(model, data, compute_posterior(model, np.exp(log_values), data))
        fantasies, first = Fantasies.create_empty(process, jax.numpy.array(normals)).add_point(
            process, 0, chosen[0]
        )
        fantasies, second = fantasies.add_point(process, 1, chosen[1])
        return (
            process.posterior.mean,
            jax.numpy.stack([first, second]),
            *fantasies.predict_moments(process, points),
        )

    constant, drawn, means, deviation = map(np.asarray, draw_fantasies(data))
    before = GaussianProcessRegressor(sklearn_kernel.k1, alpha=0.02, optimizer=None)
    mean, covariance = before.fit(data.points[:30], data.values[:30] - constant).predict(
        chosen, return_cov=True
    )
    residuals = drawn - constant - mean[:, None]
    np.testing.assert_allclose(residuals @ residuals.T, covariance, atol=1e-4)

    after = GaussianProcessRegressor(sklearn_kernel.k1, alpha=np.r_[[0.02] * 30, 2e-5, 2e-5], optimizer=None)
    after.fit(np.r_[data.points[:30], chosen], np.r_[data.values[:30], drawn[:, 0]] - constant)
    expected, expected_deviation = after.predict(points, return_std=True)
    np.testing.assert_allclose(means[:, 0], constant + expected, atol=1e-3)
    np.testing.assert_allclose(deviation[:, 0], expected_deviation, atol=1e-8)
