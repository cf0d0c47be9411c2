"""A fit finds the data's scale, despite distant starts and rows with a huge standard error."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxbo import GP
from jaxbo.kernels import RBF, Custom

X = np.linspace(0, 6, 30)


@pytest.mark.parametrize("slope", [3000, 1e-9, 1e12])
def test_custom_kernel_finds_scale_of_outputs(slope):
    x = np.arange(50, 250, 10)
    fitted = GP(Custom(lambda x, y, scale: scale * (1 + x @ y), scale=1.0)).fit(x, slope * x)
    assert fitted.predict([240])[0] / slope == pytest.approx(240, rel=1e-4)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 100), (1e5, 1e6), (1e-4, 1e-8)])
def test_custom_kernel_without_variance_gets_amplitude(x_unit, y_unit):
    kernel = Custom(lambda x, y, rate: jnp.exp(-rate * jnp.sum((x - y) ** 2)), rate=1.0)
    fitted = GP(kernel).fit(x_unit * X, y_unit * np.sin(X))
    assert fitted.predict([x_unit * 2.0])[0] / y_unit == pytest.approx(np.sin(2), abs=1e-3)


def test_remote_first_row_with_huge_standard_error_is_ignored():
    fitted = GP(RBF()).fit([1e9, *X], [99999, *np.sin(X)], standard_error=[1e9] + 30 * [0])
    assert fitted.predict([2.0])[0] == pytest.approx(np.sin(2), abs=1e-3)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e4, 1e6), (1e-5, 1e-7)])
def test_starts_far_from_scale_of_data_are_replaced(x_unit, y_unit):
    fitted = GP(RBF(lengthscale=1, variance=1), noise=0.1).fit(x_unit * X, y_unit * np.sin(X))
    np.testing.assert_allclose(
        fitted.predict(x_unit * (X[1:] - 0.1))[0] / y_unit, np.sin(X[1:] - 0.1), atol=1e-3
    )


@pytest.mark.parametrize("error", [1e6, 1e9])
@pytest.mark.parametrize("rows", [[0], [10], [*range(1, 29, 2), 2, 14, 20]], ids=["first", "one", "majority"])
def test_rows_with_huge_standard_error_do_not_change_predictions(rows, error):
    is_precise = ~np.isin(np.arange(30), rows)
    y, errors = np.where(is_precise, np.sin(X), 99999), np.where(is_precise, 0.05, error)
    expected = GP(RBF()).fit(X[is_precise], y[is_precise], standard_error=0.05).predict(X)
    np.testing.assert_allclose(GP(RBF()).fit(X, y, standard_error=errors).predict(X), expected, atol=1e-4)
    np.testing.assert_allclose(expected[0], np.sin(X), atol=0.05)
