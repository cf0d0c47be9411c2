import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from jaxbo import Choice, Float
from jaxbo.samplers.bayes.transforms import convert_to_features, estimate_knee
from jaxbo.space.space import Space

SPACE = Space.create_from_parameters(
    {"kind": Choice([*"abcde"]), "size": Choice([1, 10, 1000], True), "x": Float(0, 1, when={"kind": "a"})}
)


def compute_distances(all_params):
    return pdist(
        convert_to_features(SPACE.cube, np.array([SPACE.encode_params(params)[1] for params in all_params]))
    )


def test_unordered_options_are_equidistant():
    distances = compute_distances({"kind": kind, "size": 1, "x": 0.5} for kind in "abcde")
    assert distances.min() == distances.max() > 0


def test_ordered_options_are_evenly_spaced():
    distances = compute_distances({"kind": "b", "size": size} for size in (1, 10, 1000))
    np.testing.assert_allclose(distances, [1 / 3, 2 / 3, 1 / 3], rtol=1e-6)


def test_only_active_parameters_add_distance():
    assert compute_distances({"kind": "b", "size": 1, "x": x} for x in (0, 1)) == 0
    assert compute_distances({"kind": "a", "size": 1, "x": x} for x in (0, 1)) == 1


@jax.jit
def estimate_dense_knee(regret, whitener):
    return estimate_knee(regret, jax.numpy.ones(len(regret), bool), lambda values: values @ whitener)


@pytest.mark.parametrize(("warp", "low", "high"), [(np.exp, -5, -1), (lambda x: x, 2, 5)])
def test_estimated_knee_inverts_known_warp_of_gaussian_process(float64, warp, low, high):
    x = np.linspace(0, 1, 40)
    factor = np.linalg.cholesky(np.exp(-0.5 * (x[:, None] - x) ** 2 / 0.1**2) + 1e-6 * np.eye(40))
    losses = warp(3 * factor @ np.random.default_rng(0).normal(size=40))
    regret = (losses - losses.min()) / np.median(losses - losses.min())
    assert low < float(estimate_dense_knee(regret, np.linalg.inv(factor).T)) < high
