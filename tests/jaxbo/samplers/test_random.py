import numpy as np
import pytest
from scipy import stats

from jaxbo import LatinHypercube, Random, Sobol, minimize


def test_random_points_are_uniform(square, bowl):
    trials = minimize(bowl, square, sampler=Random(), trials=256).trials
    assert stats.chisquare(np.histogram2d(trials.x, trials.y, bins=4)[0].ravel()).pvalue > 1e-3


def test_sobol_places_one_point_in_each_cell(square, bowl):
    trials = minimize(bowl, square, sampler=Sobol(), trials=64).trials
    assert (np.histogram2d(trials.x, trials.y, bins=8, range=[(0, 1), (0, 1)])[0] == 1).all()


@pytest.mark.parametrize(
    ("size", "trial_count", "interval_count"), [(None, 37, 37), (None, 1, 1), (8, 24, 8)]
)
def test_latin_hypercube_fills_each_interval_once_per_design(square, bowl, size, trial_count, interval_count):
    points = minimize(bowl, square, sampler=LatinHypercube(size), trials=trial_count).trials[["x", "y"]]
    cells = (points.to_numpy() * interval_count).astype(int).reshape(-1, interval_count, 2)
    assert (np.sort(cells, axis=1) == np.arange(interval_count)[:, None]).all()
    assert len({frozenset(map(tuple, design)) for design in cells}) == len(cells)


def test_trials_needed_matches_reference_values_and_rejects_percentage():
    expected = {(0.05, 0.95): 59, (0.05, 0.99): 90, (0.01, 0.95): 299, (0.5, 0.875): 3, (0.1, 0.19): 2}
    assert {arguments: Random.trials_needed(*arguments) for arguments in expected} == expected
    with pytest.raises(ValueError, match=r"top must be a fraction.*got 5"):
        Random.trials_needed(5)
