from statistics import NormalDist

import jax
import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

from jaxbo import acquisitions
from jaxbo.gp.acquisitions import (
    EI,
    PI,
    UCB,
    build_exact_hypervolume_gain,
    build_scalarized_hypervolume_gain,
    compute_log_cdf,
    compute_log_improvement,
)
from jaxbo.numerics.pareto import compute_hypervolume

# z, log(φ(z) + zΦ(z)) and its derivative, by mpmath at 120 digits.
REFERENCE = [
    (5, 1.609437923126, 0.1999999405),
    (0, -0.918938533205, 1.253314137),
    (-1, -2.485121025713, 1.904271233),
    (-5, -16.74430116266, 5.361816241),
    (-10, -55.55312203612, 10.19438303),
    (-20, -206.9178385094, 20.09926281),
    (-40, -808.2985683566, 40.04990666),
    (-100, -5010.129578800, 100.0199940),
    (-1000, -500014.7344521, 1000.002000),
    (-1e6, -500000000028.55, 1000000.000002),
]


@pytest.mark.parametrize(("x64", "tolerances"), [(True, (1e-11, 1e-9)), (False, (1e-5, 2e-4))])
def test_log_improvement_and_derivative_equal_reference_values(x64, tolerances):
    z, *expected = np.array(REFERENCE).T
    with jax.enable_x64(x64):
        actual = jax.jit(jax.vmap(jax.value_and_grad(compute_log_improvement)))(z)
    for computed, reference, tolerance in zip(actual, expected, tolerances, strict=True):
        np.testing.assert_allclose(computed, reference, rtol=tolerance)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-10), (False, 1e-3)])
def test_log_improvement_equals_mpmath_across_series_threshold(x64, tolerance):
    grid = np.arange(-18, 3, 0.125)
    with mpmath.workdps(60):
        expected = [float(mpmath.log(mpmath.npdf(z) + z * mpmath.ncdf(z))) for z in grid.tolist()]
    with jax.enable_x64(x64):
        np.testing.assert_allclose(jax.jit(compute_log_improvement)(grid), expected, atol=tolerance, rtol=0)


def test_ei_equals_log_of_numerical_integral(float64):
    expected = integrate.quad(lambda value: (value - 1.5) * NormalDist(0.2, 3.0).pdf(value), 1.5, np.inf)[0]
    actual = jax.jit(EI(xi=0.5))(0.2, 3.0, 1.0)
    assert np.exp(actual) == pytest.approx(expected)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-9), (False, 2e-3)])
def test_log_cdf_and_derivative_equal_scipy(x64, tolerance):
    z = np.array([-300, -40, -15.1, -14.9, -6.1, -5.9, -1, 0, 2, 30])
    with jax.enable_x64(x64):
        value, slope = jax.jit(jax.vmap(jax.value_and_grad(compute_log_cdf)))(z)
    np.testing.assert_allclose(value, stats.norm.logcdf(z), rtol=tolerance, atol=tolerance)
    expected = np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))
    np.testing.assert_allclose(slope, expected, rtol=10 * tolerance, atol=tolerance)


def test_pi_equals_log_of_survival_function(float64):
    assert np.exp(jax.jit(PI(xi=0.5))(0.2, 3.0, 1.0)) == pytest.approx(stats.norm(0.2, 3.0).sf(1.5))


@pytest.mark.parametrize(("ucb", "kappa"), [(UCB(0.5), 0.5), (UCB(lambda count: 12 / count), 3.0)])
def test_ucb_ranks_points_as_confidence_bound_does(float64, ucb, kappa):
    mean, deviation = np.random.default_rng(0).random((2, 100))
    utility = jax.jit(ucb.bind_result_count(4))(mean, deviation, 1.0)
    assert np.argsort(utility).tolist() == np.argsort(mean + kappa * deviation).tolist()


@pytest.mark.parametrize(("acquisition_type", "value"), [(EI, -1), (PI, np.nan), (UCB, "2")])
def test_invalid_settings_raise_value_error(acquisition_type, value):
    with pytest.raises(ValueError, match=f"at least 0, got {value!r}"):
        acquisition_type(value)


def test_public_module_exports_every_acquisition_class():
    assert {"EI", "PI", "UCB", "Thompson", "Acquisition"} <= set(acquisitions.__all__)
    assert "Real" not in acquisitions.__all__


def compute_grid_volumes(fronts):
    """Return the hypervolume of each of `fronts`, by summing the covered cells between its coordinates."""
    edges = np.sort(np.maximum(fronts, 0), axis=1)
    widths, axes = np.diff(edges, axis=1, prepend=0), np.arange(fronts.shape[2])
    cells = np.indices(fronts.shape[1:2] * len(axes)).reshape(len(axes), -1).T
    is_covered = (fronts[:, None] >= edges[:, cells, axes][:, :, None]).all(axis=3).any(axis=2)
    return np.sum(is_covered * widths[:, cells, axes].prod(axis=2), axis=1)


def simulate_gains(front, means, deviations):
    normals = np.random.default_rng(0).normal(size=(400, front.shape[1]))
    points = means[:, None] + deviations[:, None] * np.concatenate([normals, -normals])
    fronts = np.broadcast_to(front, (800, *front.shape))
    volumes = [compute_grid_volumes(np.concatenate([fronts, draws[:, None]], axis=1)) for draws in points]
    return np.mean(volumes, axis=1) - compute_hypervolume(front)


def test_exact_gain_equals_monte_carlo_estimate(float64):
    front = np.array([[1, 3], [2, 2], [2, 2], [1, 1], [4, 0.5], [-1, 9], [0, 0]])
    means, deviations = np.array([[3, 3], [2, 2], [5, 0.2]]), np.array([[1e-6, 1e-6], [0.5, 1], [1, 0.3]])
    gains = np.exp(
        jax.jit(lambda front, *moments: build_exact_hypervolume_gain(front)(*moments))(
            front, means, deviations
        )
    )
    np.testing.assert_allclose(gains[0], 9 - (3 + 2 + 0.5), rtol=1e-6)
    np.testing.assert_allclose(gains, simulate_gains(front, means, deviations), rtol=0.1)


def test_scalarized_gain_is_approximately_proportional_to_monte_carlo_estimate(float64):
    front, draws = np.eye(3) * 2 + 1, np.random.default_rng(0).random((512, 3))
    means = np.array([[2, 2, 2], [1.2, 1.2, 1.2], [2, 2, 0.8], [1.6, 1.6, 1.6], [1, 1, 1]])
    deviations = np.full((5, 3), 0.3)
    gains = np.exp(
        jax.jit(lambda *moments: build_scalarized_hypervolume_gain(front, draws)(*moments))(means, deviations)
    )
    ratios = gains / simulate_gains(front, means, deviations)
    assert ratios.max() < 2.5 * ratios.min()
