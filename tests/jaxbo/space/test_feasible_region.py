import numpy as np
import pytest

from jaxbo import TPE, Bayes, Choice, Float, Grid, Problem, Random, minimize

WEIGHTS = {"w": Float(0, 1, shape=(12,))}


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Random()},
        {"sampler": Random(), "first": [{"w": np.full(12, 0.05)}]},
        *(
            pytest.param({"sampler": sampler}, marks=pytest.mark.slow, id=type(sampler).__name__)
            for sampler in (Bayes(), Grid(), TPE())
        ),
    ],
)
def test_weights_with_bounded_sum_run_every_trial(options):
    result = minimize(lambda p: -p["w"][0], WEIGHTS, where=lambda p: p["w"].sum() <= 1, trials=40, **options)
    weights = np.stack(result.trials.w)
    assert (len(np.unique(weights, axis=0)), result.stopped) == (40, "trials")
    assert weights.sum(axis=1).max() <= 1 + 1e-12
    if options["sampler"] == Random():  # On a simplex each weight is Beta(1, 12).
        assert (weights.mean(), weights.std()) == pytest.approx((1 / 13, (12 / 14) ** 0.5 / 13), rel=0.15)


def test_small_continuous_region_runs_every_trial(square):
    options = {"sampler": Random(), "trials": 20, "where": lambda p: p["x"] + p["y"] < 0.01}
    trials = minimize(lambda p: 0, square, **options).trials
    assert (trials.x + trials.y < 0.01).sum() == trials.x.nunique() == 20


@pytest.mark.slow
def test_branch_with_small_feasible_region_is_searched():
    space = {"kind": Choice(["a", "b"]), "x": Float(0, 1), "w": Float(0, 1, shape=(12,), when={"kind": "b"})}
    result = minimize(lambda p: 0, space, where=lambda p: p["w"].sum() <= 1, trials=40, sampler=Random())
    sums = np.stack(result.trials.w.dropna()).sum(axis=1)
    assert (len(sums) >= 5, sums.max() <= 1 + 1e-12) == (True, True)


def test_region_is_located_for_small_branch_but_not_for_excluded_option():
    space = {"solver": Choice(["adam", "sgd", None]), "bias": Choice([True, False]), "x": Float(0, 1)}
    problem = Problem(
        space | WEIGHTS, minimize="value", where=lambda p: (p["solver"] != "sgd") | (p["w"].sum() <= 1)
    )
    anchors = list(map(problem.space.decode_values, problem.small_region.anchors))
    assert {p["w"].sum() <= 1 for p in anchors if p["solver"] == "sgd"} == {True}
    problem = Problem(space, minimize="value", where=lambda p: (p["solver"] != "sgd") & (p["x"] < 0.5))
    assert problem.small_region is None
