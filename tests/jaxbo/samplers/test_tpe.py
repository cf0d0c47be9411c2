import jax
import numpy as np
import pytest
from scipy import stats

from jaxbo import TPE, Choice, Float, Int, Problem, Study, minimize, optimize
from jaxbo.samplers.tpe import _ParzenKernel


def collect_late_trials(objective, space, **options):
    """Return the last 40 of 80 trials, for each of three seeds."""
    return [
        minimize(objective, space, sampler=TPE(), trials=80, seed=s, **options).trials[40:] for s in range(3)
    ]


def test_tpe_converges_on_quadratic(square, bowl):
    # The best of 80 random points is about 0.003.
    assert np.median([trials.value.min() for trials in collect_late_trials(bowl, square)]) < 3e-4


@pytest.fixture
def bimodal_study(problem):
    """A study with results that show equal minima at (0.2, 0.2) and (0.8, 0.8)."""
    study = Study(problem, sampler=TPE())
    for x, y in np.random.default_rng(0).random((80, 2)):
        for p in ({"x": x, "y": y}, {"x": 1 - x, "y": 1 - y}):
            study.add(p, min(np.hypot(x - centre, y - centre) for centre in (0.2, 0.8)))
    return study


def test_parameters_are_modelled_jointly(bimodal_study):
    # Each marginal has two equal modes, so independent models would mix the modes half of the time.
    proposals = [bimodal_study.ask().params for _ in range(20)]
    assert sum((p["x"] < 0.5) == (p["y"] < 0.5) for p in proposals) >= 18


@pytest.mark.parametrize("pending_centre", [0.2, 0.8])
def test_proposals_avoid_pending_trials(bimodal_study, pending_centre):
    for x, y in np.random.default_rng(1).normal(pending_centre, 0.05, (40, 2)):
        bimodal_study.ask({"x": x, "y": y})
    assert all(abs(bimodal_study.ask().params["x"] - pending_centre) > 0.3 for _ in range(8))


def test_mixture_density_equals_sum_of_products_of_marginals(float64):
    space = {"kind": Choice(["a", "b", "c"]), "x": Float(0, 1), "y": Float(0, 1, when={"kind": "a"})}
    space["sub"] = Choice([1, 2], when={"kind": ["a", "b"]})
    cube, generator = Problem(space, minimize="value").space.cube, np.random.default_rng(0)
    points, centres, weights = *cube.snap_points(generator.random((2, 12, 4))), generator.random(12)
    kernel = _ParzenKernel(np.full(4, 0.4), np.array([1, 0.1, 0.3, 1]), 0.2)

    def compute_density(p, c):
        options = [0.2 + 0.8 * count * same for count, same in zip((3, 2), (p == c)[[0, 3]], strict=True)]
        x, y = stats.norm.pdf(p, c, kernel.bandwidth)[1:3]
        last = max(p[0], c[0])
        return options[0] * x * (y if last < 1 / 3 else 1) * (options[1] if last < 2 / 3 else 1)

    expected = [np.log1p(weights @ [compute_density(p, c) for c in centres]) for p in points]
    actual = jax.jit(lambda *arrays: kernel.compute_log_density(cube, *arrays))(points, centres, weights)
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_tpe_converges_within_best_branch():
    space = {
        "solver": Choice(["adam", "sgd", "lion"]),
        "momentum": Float(0, 1, when={"solver": "sgd"}),
        "beta": Float(0, 1, when={"solver": "adam"}),
        "depth": Int(1, 30),
    }

    def compute_loss(p):
        branch_loss = abs(p["momentum"] - 0.9) if p["solver"] == "sgd" else 0.5 + p.get("beta", 0.2)
        return branch_loss + abs(p["depth"] - 20) / 30

    # One random point in a thousand is as good.
    assert np.median([trials.value.min() for trials in collect_late_trials(compute_loss, space)]) < 0.03


def test_tpe_avoids_failing_region(square, bowl):
    runs = collect_late_trials(lambda p: np.nan if p["x"] > 0.5 else bowl(p), square)
    assert np.mean([trials.status == "failed" for trials in runs]) < 0.15


def test_tpe_finds_small_feasible_region_that_opposes_goal(square, bowl):
    runs = collect_late_trials(lambda p: {"value": -p["x"], "gap": bowl(p)}, square, at_most={"gap": 0.05**2})
    assert np.mean([trials.feasible for trials in runs]) > 0.2  # The region is under 1% of the square.


def test_scalarized_goals_spread_trials_along_pareto_front(square):
    def compute_goals(p):
        return {"gain": p["x"], "cost": p["x"] + 4 * (p["y"] - 0.3) ** 2}

    problem = Problem(square, maximize="gain", minimize="cost")
    trials = optimize(compute_goals, problem, trials=150, sampler=TPE()).trials[50:]
    assert abs(trials.y - 0.3).median() < 0.1
    assert trials.x.std() > 0.2
