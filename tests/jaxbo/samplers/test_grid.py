import itertools

import numpy as np
import pytest

from jaxbo import Choice, Float, Grid, Int, Problem, Study, minimize


def run_grid(space, resolution=None, **options):
    """Return the sorted points that a grid search evaluates, and the reason that it stopped."""
    calls = []
    result = minimize(lambda p: calls.append((*p.values(),)) or 0, space, sampler=Grid(resolution), **options)
    return sorted(calls), result.stopped


def test_resolution_applies_to_numbers_on_their_scale_but_not_to_choices():
    space = {"a": Float(1e-3, 1, log=True), "b": Int(0, 900), "c": Int(1, 2), "d": Choice(range(5), True)}
    points, stopped = run_grid(space, 4, trials=200)
    expected = itertools.product([1e-3, 1e-2, 0.1, 1], [0, 300, 600, 900], [1, 2], range(5))
    np.testing.assert_allclose(points, [*expected], 1e-12)
    assert stopped == "exhausted"


def test_integers_on_log_scale_are_distinct():
    points, _ = run_grid({"a": Int(1, 20, log=True)}, 10)
    assert np.ravel(points).tolist() == [1, 2, 3, 4, 5, 6, 7, 10, 14, 20]


def test_default_resolution_provides_trial_count(square):
    expected = [*itertools.product(np.linspace(0, 1, 6), np.linspace(0, 1, 5))]
    np.testing.assert_allclose(run_grid(square, trials=30)[0], expected)
    assert len(run_grid(square, trials=31)[0]) == 31
    assert np.unique(run_grid(square, {"x": 2}, trials=10)[0]).tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_default_resolution_counts_only_allowed_points():
    points, _ = run_grid({"a": Int(1, 9), "b": Int(1, 9)}, trials=36, where=lambda p: p["a"] < p["b"])
    assert points == [*itertools.combinations(range(1, 10), 2)]


def test_grid_size_is_sum_of_branch_sizes():
    space = {"kind": Choice(range(20))} | {f"x{k}": Float(0, 1, when={"kind": k}) for k in range(20)}
    assert run_grid(space, trials=60)[0] == [*itertools.product(range(20), [0, 0.5, 1])]


def test_noisy_problem_does_not_repeat_grid(square):
    assert run_grid(square, 2, noisy=True) == ([(0, 0), (0, 1), (1, 0), (1, 1)], "exhausted")


def test_grid_too_large_to_enumerate_is_sampled_in_every_column():
    study = Study(Problem({"w": Float(0, 9, shape=30)}, minimize="value"), sampler=Grid())
    points = np.array([study.ask().params["w"] for _ in range(200)])
    np.testing.assert_allclose(points, points.round(), atol=1e-12)
    assert all(len(set(column)) == 10 for column in points.T)


def test_invalid_resolution_raises():
    for resolution in (1, 2.5, [3], {"x": 0}):
        with pytest.raises(ValueError, match="resolution must"):
            Grid(resolution)
    for name, message in (("y", "keys among.*got 'y'"), ("kind", "every value")):
        with pytest.raises(ValueError, match=message):
            run_grid({"kind": Choice([1, 2, 3])}, {name: 2})
