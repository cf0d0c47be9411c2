"""Batches, and several goals. The Pareto front of `compute_goals` is at y = 0.3, with hypervolume 0.5."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from jaxbo import Bayes, Choice, Int, Problem, Random, Search, Study, minimize, optimize
from jaxbo.acquisitions import UCB

REFERENCE = {"gain": 0, "cost": 1}


def stack_params(trials):
    return np.array([[*trial.params.values()] for trial in trials])


def compute_goals(p):
    return {"gain": p["x"], "cost": p["x"] + 4 * (p["y"] - 0.3) ** 2, "size": p["x"], "bonus": p["y"]}


@pytest.fixture
def pareto_problem(square):
    return Problem(square, maximize="gain", minimize="cost")


@pytest.mark.parametrize(("batch", "trial_count", "max_regret"), [(8, 40, 1e-4), (100, 200, 1e-5)])
def test_batches_converge_without_duplicates(square, bowl, batch, trial_count, max_regret):
    results = [minimize(bowl, square, batch=batch, trials=trial_count, seed=seed) for seed in range(3)]
    assert np.median([result.best_value for result in results]) < max_regret
    assert not any(result.trials.duplicated(["x", "y"]).any() for result in results)


def test_batch_points_are_separated_from_each_other_and_from_pending_trials(problem):
    study = Study(problem, trials=28)
    for x, y in np.random.default_rng(0).random((12, 2)):
        study.add({"x": x, "y": y}, np.sin(9 * x) * np.cos(7 * y))
    first, second = stack_params(study.ask_many(8)), stack_params(study.ask_many(8))
    assert min(pdist(first).min(), cdist(first, second).min()) > 0.02


@pytest.mark.slow
def test_batches_converge_to_optimum_on_limit_in_float32(single_blas_thread, square, bowl):
    search = Search(Problem(square, minimize="value", at_least={"size": 0.5}), trials=40)
    run = jax.jit(lambda key: search.best(search.run(key, lambda p: {"value": bowl(p), "size": p["x"]}, 4)))
    assert 0.04 - 1e-6 < float(run(jax.random.key(0)).value) < 0.043


def test_large_batches_meet_limit_without_duplicates():
    result = minimize(
        lambda p: {"value": p["a"] + len(p["c"]), "size": p["a"]},
        {"a": Int(1, 50), "c": Choice(["x", "yy", "zzz"])},
        at_least={"size": 26},
        batch=20,
        trials=128,
    )
    assert not result.trials.duplicated(["a", "c"]).any()
    assert result.trials.feasible[20:60].mean() > 0.85
    assert result.trials.value[:40][result.trials.feasible].min() == 27


@pytest.mark.parametrize("penalty", [np.nan, 1e12])
def test_batches_avoid_region_of_failures_or_penalties(square, bowl, penalty):
    def compute_value(p):
        return penalty if p["x"] > 2 / 3 else bowl(p)

    results = [minimize(compute_value, square, batch=8, trials=40, seed=seed) for seed in range(3)]
    assert np.mean([result.trials.x[16:] > 2 / 3 for result in results]) < 0.1
    assert max(result.best_value for result in results) < 1e-3


@pytest.mark.parametrize("penalty", [None, np.nan, 1e12])
def test_hypervolume_converges_despite_failures_or_penalties(pareto_problem, penalty):
    def compute_outcomes(p):
        return compute_goals(p) | ({"cost": penalty} if penalty and p["y"] > 0.7 else {})

    assert 0.47 < optimize(compute_outcomes, pareto_problem, trials=40).hypervolume(REFERENCE) < 0.5


def test_hypervolume_is_independent_of_goal_units(pareto_problem):
    def compute_outcomes(p):
        return {"gain": 1e-9 * p["x"], "cost": 1e9 * compute_goals(p)["cost"]}

    assert optimize(compute_outcomes, pareto_problem, trials=40).hypervolume({"gain": 0, "cost": 1e9}) > 0.47


def test_aligned_goals_give_single_pareto_point(pareto_problem, bowl):
    result = optimize(lambda p: {"gain": -bowl(p), "cost": bowl(p)}, pareto_problem, trials=40)
    assert len(result.pareto) == 1
    assert bowl(result.recommended) < 1e-3


@pytest.mark.slow
def test_batches_for_three_goals_meet_limit_and_beat_random_search(square):
    problem = Problem(square, maximize=["gain", "bonus"], minimize="cost", at_most={"size": 0.5})
    bayes, random = (
        optimize(compute_goals, problem, trials=40, batch=5, sampler=x) for x in (Bayes(), Random())
    )
    assert bayes.trials.feasible[10:].mean() > 0.75
    assert bayes.pareto.feasible.all()
    assert bayes.hypervolume(REFERENCE | {"bonus": 0}) > 1.05 * random.hypervolume(REFERENCE | {"bonus": 0})


def test_pareto_front_and_hypervolume_match_known_trials(square):
    problem = Problem(square, maximize="gain", minimize="cost", at_least={"size": 0})
    study = Study(problem, sampler=Random())
    assert (len(study.result().pareto), study.result().hypervolume(REFERENCE)) == (0, 0)
    rows = [(1, 1, 0), (3, 2, 0), (2, 3, 0), (9, 0, -1), (9, np.nan, 0), (4, 5, 0), (3, 2, 0)]
    for index, outcomes in enumerate(rows):
        study.add({"x": index / 10, "y": 0}, dict(zip(["gain", "cost", "size"], outcomes, strict=True)))
    result = study.result()
    assert result.pareto.index.tolist() == [0, 1, 5, 6]
    assert result.hypervolume({"gain": 0, "cost": 6}) == 5 + 2 * 4 + 1
    assert result.recommended == {"x": 0.1, "y": 0}
    for name in ("best_params", "best_value", "best_so_far"):
        with pytest.raises(ValueError, match=r"result\.pareto"):
            getattr(result, name)
    with pytest.raises(ValueError, match="reference must map each"):
        result.hypervolume({"gain": 0})


def test_single_goal_features_raise_for_several_goals(pareto_problem):
    with pytest.raises(ValueError, match="acquisition"):
        Study(pareto_problem, sampler=Bayes(acquisition=UCB()))
    with pytest.raises(ValueError, match=r"Search\.best requires one goal"):
        Search(pareto_problem).best(None)
