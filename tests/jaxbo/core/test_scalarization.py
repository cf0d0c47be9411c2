import jax
import numpy as np

from jaxbo.core.scalarization import scalarize_goals
from jaxbo.core.trials import DONE, Trials


def test_cost_that_grows_with_budget_does_not_determine_ranking():
    x, budgets = np.tile(np.linspace(0, 1, 20), 2), np.array([0.5, 1.0])
    trials = Trials.create_empty(40, 1, 0, 2)._replace(used=np.int32(40), budgets=budgets.repeat(20))
    trials.status[:] = DONE
    trials.goals[:] = np.stack([x + 10 * trials.budgets, -x - 10 * trials.budgets], axis=1)
    keys = np.arange(400, dtype=np.uint32).reshape(-1, 2)
    scores = jax.jit(jax.vmap(scalarize_goals, (None, 0, None)))(trials, keys, budgets).scores
    # The front is symmetric, so each half of it should win half of the time at either budget.
    winners = np.asarray(scores).reshape(-1, 2, 20).argmax(axis=2)
    np.testing.assert_allclose((winners < 10).mean(axis=0), 0.5, atol=0.12)
