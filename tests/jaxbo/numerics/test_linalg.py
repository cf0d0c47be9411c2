import jax
import numpy as np
import pytest

from jaxbo.numerics.linalg import compute_inverse_cholesky, multiply_rows


@pytest.mark.parametrize("size", [5, 301])
def test_inverse_cholesky_equals_numpy(float64, size):
    root = np.random.default_rng(0).normal(size=(size, size))
    matrix = root @ root.T + np.eye(size)
    expected = np.linalg.inv(np.linalg.cholesky(matrix)).T
    np.testing.assert_allclose(jax.jit(compute_inverse_cholesky)(matrix), expected, atol=1e-11)


def test_row_product_has_gradient_matrix_gradient_product(float64):
    rows, matrix, cotangent = (np.random.default_rng(0).random(shape) for shape in ((2, 5), (5, 3), (2, 3)))
    rows_gradient, matrix_gradient = jax.jit(lambda *factors: jax.vjp(multiply_rows, *factors)[1](cotangent))(
        rows, matrix
    )
    np.testing.assert_allclose(rows_gradient, cotangent @ matrix.T)
    np.testing.assert_allclose(matrix_gradient, rows.T @ cotangent)
