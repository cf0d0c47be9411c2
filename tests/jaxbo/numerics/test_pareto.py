import itertools

import numpy as np
import pytest

from jaxbo.numerics.pareto import compute_hypervolume, find_compromise_row, find_non_dominated


@pytest.mark.parametrize("goal_count", [1, 2, 3, 4])
def test_front_and_volume_equal_enumeration_on_integer_grid(goal_count):
    for scores in np.random.default_rng(goal_count).integers(-1, 6, (10, 12, goal_count)):
        is_dominated = [
            any((other >= row).all() and (other > row).any() for other in scores) for row in scores
        ]
        assert find_non_dominated(scores).tolist() == np.flatnonzero(~np.array(is_dominated)).tolist()
        cells = itertools.product(range(5), repeat=goal_count)
        assert compute_hypervolume(1.0 * scores) == sum((scores > cell).all(axis=1).any() for cell in cells)


def test_compromise_row_does_not_depend_on_units():
    front = np.array([[0.0, 1], [0.6, 0.7], [0.9, 0.1], [1, 0]])
    assert find_compromise_row(front) == find_compromise_row(front * [1e6, 1] - 5) == 1
