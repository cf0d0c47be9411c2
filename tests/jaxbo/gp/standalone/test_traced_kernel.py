"""A fit uses the values that a user's kernel reads at that moment, and keeps them."""

import pickle
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct

from jaxbo import GP
from jaxbo.gp.model import Model
from jaxbo.gp.standalone import traced_kernel
from jaxbo.gp.standalone.traced_kernel import trace_kernel
from jaxbo.kernels import Custom, Fixed, Kernel

X = np.linspace(0, 2, 30)[:, None]
Y = X[:, 0] ** 2
SETTINGS = {"power": 1}


def compute_polynomial(x, y):
    return (1 + x @ y) ** SETTINGS["power"]


@dataclass  # Not frozen, and so not hashable.
class Weighted(Kernel):
    weights: np.ndarray

    def build_priors(self, spans, variance):
        return {}

    def compute_matrix(self, values, left, right):
        return (left * self.weights) @ right.T


class White(Weighted):
    def compute_matrix(self, values, left, right):
        return jnp.eye(len(left), len(right))


def test_each_fit_keeps_value_of_global_at_time_of_fit(monkeypatch):
    model, fits = GP(Custom(compute_polynomial), noise=Fixed(0.01)), {}
    fits[1] = model.fit(X, Y)
    serialized = pickle.dumps(fits[1])
    np.testing.assert_array_equal(pickle.loads(serialized).predict(X), fits[1].predict(X))
    monkeypatch.setitem(SETTINGS, "power", 2)
    fits[2] = model.fit(X, Y)
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(serialized)
    monkeypatch.setitem(SETTINGS, "power", 3)
    for power, fitted in fits.items():
        mean = fitted.hyperparameters["mean"]
        expected = GaussianProcessRegressor(DotProduct(1) ** power, alpha=0.01, optimizer=None)
        expected.fit(X, Y - mean)
        assert fitted.log_likelihood == pytest.approx(expected.log_marginal_likelihood_value_)
        assert fitted.predict([3])[0] == pytest.approx(expected.predict([[3]]) + mean)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_trace_is_unaffected_by_modifying_array_in_place(float64, monkeypatch, shape):
    monkeypatch.setattr(traced_kernel, "_MAX_PAIR_COUNT", 900 if shape else 210)
    kernel = Weighted(np.full(shape, 2.0))
    traced = trace_kernel(kernel, 1)
    assert len({traced, trace_kernel(kernel, 1)}) == 1
    kernel.weights += 1
    assert trace_kernel(kernel, 1) != traced
    np.testing.assert_allclose(traced.compute_matrix({}, X, X), 2 * X @ X.T)


def test_jitted_kernel_reads_current_value_of_global(float64, monkeypatch):
    kernel, point = Custom(jax.jit(compute_polynomial)), np.ones((1, 1))
    for power in (1, 2):
        monkeypatch.setitem(SETTINGS, "power", power)
        for variant in (kernel, trace_kernel(kernel, 1)):
            assert jax.jit(Model(variant, None, 1).compute_covariance)(np.ones(1), point, point) == 2**power


def test_kernel_that_depends_on_row_position_is_rejected():
    with pytest.raises(ValueError, match="only on its two points"):
        GP(White(np.ones(1))).fit(X, Y)
