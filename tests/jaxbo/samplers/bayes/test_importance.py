import numpy as np
import pytest

from jaxbo import Choice, Float, Problem
from jaxbo.core.trials import DONE, FAILED, Trials
from jaxbo.samplers.bayes.importance import compute_importances

SPACE = {"pair": Float(0, 1, shape=(2,)), "kind": Choice([*"ab"]), "unused": Float(0, 1)}
PROBLEM = Problem(SPACE, maximize="value")


@pytest.fixture
def trials():
    points = PROBLEM.space.cube.snap_points(np.random.default_rng(0).random((90, 4)))
    # The pair contributes a variance of 2 * 9 / 12, and the kind 1 / 4.
    scores = 3 * points[:, 0] - 3 * points[:, 1] + (points[:, 2] > 0.5)
    return Trials.create_empty(90, 4)._replace(points=points, scores=scores, status=np.full(90, DONE))


def test_importances_equal_variance_fractions_despite_failure_penalty_and_lower_budget(trials):
    trials.scores[0], trials.status[0] = -np.inf, FAILED
    trials.scores[1] = -1e12
    trials.scores[40:], trials.budgets[40:] = 50 * trials.points[40:, 3], 0.1
    importances = compute_importances(PROBLEM, trials)
    assert importances == pytest.approx({"pair": 6 / 7, "kind": 1 / 7, "unused": 0}, abs=0.02)
    assert sum(importances.values()) == pytest.approx(1)


def test_constant_or_missing_scores_raise(trials):
    with pytest.raises(ValueError, match="same value"):
        compute_importances(PROBLEM, trials._replace(scores=np.ones(90)))
    with pytest.raises(ValueError, match="no trial has succeeded"):
        compute_importances(PROBLEM, Trials.create_empty(4, 4))
