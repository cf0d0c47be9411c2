import jax
import numpy as np
import pytest
from scipy import stats

from jaxbo.numerics.sampling import compute_latin_cell, compute_sobol_point, draw_uniform, permute_index

DESIGN_KEY = np.array([3, 4], np.uint32)
COMPILED_DRAW = jax.jit(draw_uniform, static_argnums=1)


def draw_sample(key=(0, 0), stream=0):
    return np.asarray(COMPILED_DRAW(np.array(key, np.uint32), (50_000,), stream))


def test_draws_are_uniform_and_serially_independent():
    draws = draw_sample()
    assert 0 <= draws.min() < draws.max() < 1
    assert stats.kstest(draws, "uniform").pvalue > 1e-3
    pair_counts = np.histogram2d(draws[::2], draws[1::2], bins=16)[0]
    assert stats.chisquare(pair_counts.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(("key", "stream"), [((0, 0), 1), ((1, 0), 0), ((0, 1), 0)])
def test_adjacent_keys_and_streams_are_uncorrelated(key, stream):
    base, other = draw_sample(), draw_sample(key, stream)
    assert abs(np.corrcoef(base, other)[0, 1]) < 0.02
    assert len(np.intersect1d(base, other)) < 300  # About 150 coincide by chance.


def test_permuted_indices_are_permutations_and_uncorrelated_across_batch():
    key = np.array([5, 6], np.uint32)
    permute_indices = jax.jit(lambda indices, size: permute_index(key, indices, size, (40,)))
    for size in (1, 2, 3, 16, 17, 100, 257):
        permutations = np.asarray(permute_indices(np.arange(300)[:, None] % size, size))[:size]
        assert (np.sort(permutations, axis=0) == np.arange(size)[:, None]).all()
        if size >= 16:
            # Between independent permutations, a correlation has a variance of 1 / (size - 1).
            correlations = np.corrcoef(permutations.T)[np.triu_indices(40, 1)]
            assert 0.75 < np.mean(correlations**2) * (size - 1) < 1.3


def test_sobol_points_equal_scipy_under_digital_shift():
    points = jax.jit(jax.vmap(lambda index: compute_sobol_point(DESIGN_KEY, index, 7)))(np.arange(256))
    digits = (np.asarray(points) * 2**24).astype(int)
    expected = (stats.qmc.Sobol(7, scramble=False).random(256) * 2**24).astype(int)
    assert digits[0].all()
    assert set(map(tuple, digits ^ digits[0])) == set(map(tuple, expected))


def test_latin_hypercube_has_one_point_in_each_stratum_of_each_axis():
    compute_cells = jax.jit(jax.vmap(lambda index: compute_latin_cell(DESIGN_KEY, index, 10, 5)))
    cells = np.asarray(compute_cells(np.arange(10)))
    assert (np.sort(cells, axis=0) == np.arange(10)[:, None]).all()
    assert len(set(map(tuple, cells.T))) == 5
