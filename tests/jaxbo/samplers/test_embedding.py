from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbo import Choice, Embedded, Float, Hyperband, Int, Problem, minimize
from jaxbo.core.search import Proposal, is_available
from jaxbo.core.trials import DONE, Trials

KEY = np.zeros(2, np.uint32)
GROUP_POINTS = np.linspace(0.03, 0.97, 16)[:, None]
SPACE = {
    "kind": Choice(["plain", "rich"]),
    "x": Float(0, 1),
    "extra": Float(0, 1, shape=(5,), when={"kind": "rich"}),
    "flags": Int(0, 1, shape=(3,)),
}


@dataclass(frozen=True)
class SpySampler:
    """Proposes `GROUP_POINTS`, and returns as its memory the points and masks that it was given."""

    def propose(self, memory, key, problem, trials):
        candidates = jnp.asarray(GROUP_POINTS)
        memory = trials.points, problem.is_allowed(candidates), is_available(problem, trials, trials.points)
        return memory, Proposal(candidates, candidates[:, 0], 0)


@pytest.fixture(scope="module")
def spied_values():
    """The `x` of each proposed trial, and the spy's memory once those trials are in the table."""
    problem = Problem(SPACE, minimize="value", where=lambda p: p["x"] < 0.3)
    propose = jax.jit(lambda trials: Embedded(SpySampler(), dimensions=1).propose(None, KEY, problem, trials))
    trials = Trials.create_empty(len(GROUP_POINTS), problem.space.dimensions)
    points = problem.space.cube.snap_points(np.asarray(propose(trials)[1].candidates, float))
    finished = trials._replace(points=points, status=np.full_like(trials.status, DONE))
    return problem.space.decode_arrays(points)["x"], *jax.device_get(propose(finished)[0])


def test_projection_recovers_proposal_despite_inactive_and_rounded_parameters(spied_values):
    _, projected, _, available = spied_values
    np.testing.assert_allclose(projected, GROUP_POINTS, atol=1e-4)
    assert not available.any()


def test_inner_problem_applies_where_constraint(spied_values):
    x, _, allowed, _ = spied_values
    assert allowed.sum() == 5
    np.testing.assert_array_equal(allowed, x < 0.3)


def test_embedded_search_stays_in_subspace_and_optimizes_relevant_parameters():
    def compute_loss(p):
        return np.sum((p["w"][[7, 40, 93]] - [0.2, 0.9, 0.7]) ** 2)

    space, sampler = {"w": Float(0, 1, shape=(100,))}, Embedded(dimensions=12)
    results = [minimize(compute_loss, space, trials=50, sampler=sampler, seed=seed) for seed in range(3)]
    assert np.median([result.best_value for result in results]) < 1e-3
    assert np.linalg.matrix_rank(np.stack(results[0].trials.w) - 0.5, tol=1e-9) == 12


def test_inner_sampler_with_budgets_raises():
    with pytest.raises(ValueError, match=r"pass Hyperband\(Embedded"):
        Embedded(Hyperband(max_budget=9))
