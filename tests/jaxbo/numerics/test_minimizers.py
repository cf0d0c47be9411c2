import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from jaxbo.numerics.minimizers import Hessian, minimize_bfgs, minimize_newton

pytestmark = pytest.mark.usefixtures("float64")

STARTS = np.array([[0.1, 0.9], [0.5, 0.1], [0.0, 0.0]])
BOUNDS = (np.array([-5.0, -5.0]), np.array([5.0, 1.0]))
CENTRE = np.array([2.0, 3.0])


def compute_rosenbrock(points):
    return 100 * (points[..., 1] - points[..., 0] ** 2) ** 2 + (1 - points[..., 0]) ** 2


@jax.jit
def run_bfgs(upper, is_ramp, tolerance):
    """Minimise Rosenbrock's function, or a ramp that is NaN above 0.6. All cases share one program."""

    def evaluate_points(points):
        ramp = jnp.where(points[:, 0] > 0.6, np.nan, -points[:, 0])
        return jnp.where(is_ramp, ramp, compute_rosenbrock(points))

    return minimize_bfgs(evaluate_points, STARTS, upper, tolerance=tolerance, max_evaluations=200)


@pytest.mark.parametrize("upper", [(2.0, 2.0), (0.7, 2.0)])
def test_bfgs_reaches_scipy_minimum_from_every_start(upper):
    bounds = [(0, bound) for bound in upper]
    expected = optimize.minimize(compute_rosenbrock, STARTS[0], bounds=bounds, tol=1e-12)
    points, values = run_bfgs(np.array(upper), False, 1e-12)
    np.testing.assert_allclose(points, np.tile(expected.x, (3, 1)), atol=1e-4)
    np.testing.assert_allclose(values, expected.fun, atol=1e-8)


def test_bfgs_stops_at_boundary_of_nan_region():
    points = np.asarray(run_bfgs(np.ones(2), True, 1e-6)[0])
    assert ((points[:, 0] > 0.59) & (points[:, 0] <= 0.6)).all()


@jax.jit
def run_newton(nan_below, has_wrong_gradient):
    """Minimise a sum of cosh terms, or a paraboloid whose gradient is wrong. All cases share one program."""

    def differentiate_function(point):
        half = jnp.cosh(point - CENTRE) / 2
        value = jnp.where(point[0] < nan_below, np.nan, 2 * half.sum())
        correct = value, jnp.sinh(point - CENTRE), Hessian(half, jnp.diag(half**0.5))
        wrong = jnp.sum(point**2), np.ones(2), Hessian(np.ones(2), np.zeros((2, 2)))
        return *jax.tree.map(lambda *pair: jnp.where(has_wrong_gradient, *pair), wrong, correct), point

    settings = {"recovery_step": np.array([1.0, 0]), "tolerance": 1e-14, "max_evaluations": 50}
    return minimize_newton(
        differentiate_function, np.zeros(2), BOUNDS, auxiliary_like=np.zeros(2), **settings
    )


def test_newton_finds_minimum_on_bound():
    np.testing.assert_allclose(run_newton(-np.inf, False), [[2, 1], [2, 1]], atol=1e-6)


def test_newton_recovers_from_nan_start():
    point = np.asarray(run_newton(2.5, False)[0])
    assert 2.5 <= point[0] < 2.6


def test_newton_returns_auxiliary_of_best_point_when_line_search_fails():
    point, auxiliary = run_newton(-np.inf, True)
    assert point.tolist() == auxiliary.tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_hessian_inverse_equals_dense_solve(shape):
    generator = np.random.default_rng(0)
    (diagonal, vector), root = generator.random((2, shape[0])), generator.normal(size=shape)
    expected = np.linalg.solve(np.diag(diagonal) + root @ root.T, vector)
    np.testing.assert_allclose(jax.jit(Hessian.apply_inverse)(Hessian(diagonal, root), vector), expected)
