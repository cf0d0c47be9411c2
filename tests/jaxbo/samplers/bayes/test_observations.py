import jax
import numpy as np
import pytest

from jaxbo import Study
from jaxbo.core.trials import DONE, FAILED, PENDING, Trials
from jaxbo.samplers.bayes import observations
from jaxbo.samplers.bayes.observations import MAX_MODELLED_ROWS, compute_log_success

KEY = np.zeros(2, np.uint32)
build_observations = jax.jit(observations.build_observations, static_argnums=0)


def select_rows(trials):
    return np.asarray(jax.jit(observations.select_modelled_rows)(trials, KEY))


def create_large_table(goal_count=0, done_count=3000):
    trials = Trials.create_empty(4096, 2, 0, goal_count)._replace(used=np.int32(4000))
    trials.points[:4000], trials.status[:4000] = np.random.default_rng(0).random((4000, 2)), PENDING
    trials.status[:done_count] = DONE
    trials.scores[:done_count] = -np.sum((trials.points[:done_count] - 0.2) ** 2, axis=1)
    return trials


def test_standard_errors_are_warped_like_scores(float64, limited_problem):
    scores, errors = np.array([9.0, 7, 4, 3.001, 3, -5, -5.001, -40]), np.full(8, 0.001)
    table = Trials.create_empty(8, 2, 1)._replace(scores=scores, errors=errors, status=np.full(8, DONE))
    (data,) = jax.device_get(build_observations(limited_problem, table).goals)
    np.testing.assert_allclose(data.errors[[3, 5]], -np.diff(data.values)[[3, 5]], rtol=1e-3)


def test_penalty_is_detected_in_sparse_rows_of_very_large_table(problem):
    table = Trials.create_empty(200_000, 2)._replace(used=np.int32(64))
    table.scores[30:64:4], table.status[30:64:4] = [-1e12, *range(8)], DONE
    result = jax.device_get(build_observations(problem, table))
    assert result.rows[result.avoided].tolist() == [30]


def test_best_feasible_trial_is_not_classified_as_penalty(float64, limited_problem):
    scores, slacks = np.array([3e-3, 2e-3, 1e-3, 0, -1, -2, -3, -1e12]), np.repeat([[-1.0], [1]], 4, axis=0)
    table = Trials.create_empty(8, 2, 1)._replace(scores=scores, slacks=slacks, status=np.full(8, DONE))
    assert build_observations(limited_problem, table).avoided.tolist() == [False] * 7 + [True]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_success_probability_depends_on_nearest_success_and_failure(float64, monkeypatch, problem, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    tried, points = np.split(np.random.default_rng(0).random((20, 2)), [8])
    table = Trials.create_empty(8, 2)._replace(points=tried, scores=np.arange(8.0), status=np.full(8, DONE))
    log_success = jax.jit(lambda observed: compute_log_success(observed, points))
    assert not np.asarray(log_success(build_observations(problem, table))).any()
    table.scores[5:], table.status[5:] = -np.inf, FAILED
    weights = (np.sum((points[:, None] - tried) ** 2, axis=2) + 1e-5) ** -3
    success, failure = weights[:, :5].max(axis=1), weights[:, 5:].max(axis=1)
    actual = np.exp(log_success(build_observations(problem, table)))
    np.testing.assert_allclose(actual, success / (success + failure))


@pytest.mark.parametrize("done_count", [3000, 40])
def test_modelled_rows_include_early_best_and_distant_trials(done_count):
    trials = create_large_table(done_count=done_count)
    rows = select_rows(trials)
    assert len(set(rows)) == MAX_MODELLED_ROWS
    assert {*range(10), *np.argsort(-trials.scores)[:40]} <= set(rows) <= set(range(4000))
    assert 15 < np.sum((trials.points[rows] > 0.5).all(axis=1)) < 50


def test_modelled_rows_cover_pareto_front():
    trials = create_large_table(goal_count=2)
    x, y = trials.points.T
    trials.goals[:] = np.stack([x, -x - y], axis=1)
    rows = select_rows(trials)
    assert np.histogram(x[rows][y[rows] < 0.05], 5, (0, 1))[0].min() > 10


def test_modelled_rows_for_several_goals_include_latest_pending_trials_despite_other_budgets():
    trials = create_large_table(goal_count=2)
    trials.goals[:], trials.budgets[:1000] = trials.points, 0.5
    assert set(range(3950, 4000)) <= set(select_rows(trials.filter_by_budget(1.0)))


@pytest.mark.slow
def test_study_above_row_limit_improves_and_recommends_best_trial(problem, bowl):
    study = Study(problem)
    for x, y in np.random.default_rng(0).random((1500, 2)):
        study.add({"x": x, "y": y}, bowl({"x": x, "y": y}))
    previous_best = study.result().best_value
    study.tell(trial := study.ask(), bowl(trial.params))
    assert study.result().best_value < previous_best / 10
    assert study.result().recommended == trial.params
