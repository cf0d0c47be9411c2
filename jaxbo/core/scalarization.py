"""Random scalarisation of several goals into one score, so that every sampler supports several goals."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core.trials import DONE, KeyOffset, Trials
from jaxbo.numerics.sampling import draw_uniform
from jaxbo.space.parameters import AnyArray

_AUGMENTATION = 0.05


def compute_ranks(losses: jax.Array) -> jax.Array:
    """Return, for each of `losses`, the number of losses that are strictly lower."""
    return jnp.searchsorted(jnp.sort(losses), losses)


def compute_chebyshev_losses(trials: Trials, key: jax.Array, count: int, stream: AnyArray) -> jax.Array:
    """Return each row's augmented Chebyshev loss (Knowles 2006) under `count` random weight vectors.

    The result has shape (count, capacity). The losses are computed from ranks, so that neither the units of
    a goal nor a penalty value can dominate the other goals.
    """
    losses = jnp.where((trials.status == DONE)[:, None], -trials.goals, np.inf).T
    weights = -jnp.log(draw_uniform(key + KeyOffset.WEIGHTS, (count, len(losses), 1), stream).clip(1e-9))
    weighted = jax.vmap(compute_ranks)(losses) * weights / weights.sum(axis=1, keepdims=True)
    return weighted.max(axis=1) + _AUGMENTATION * weighted.sum(axis=1)


def scalarize_goals(trials: Trials, key: jax.Array, budgets: np.ndarray) -> Trials:
    """Return `trials` with scores from a weighting of the goals that is drawn again for each new trial.

    Each of the fractional `budgets` is ranked separately, or a goal that worsens with the budget would
    determine the whole ranking.
    """

    def compute_scores(budget: AnyArray) -> jax.Array:
        rung = trials.filter_by_budget(budget)
        is_done = rung.status == DONE
        return jnp.where(is_done, -compute_chebyshev_losses(rung, key, 1, trials.used)[0], -np.inf)

    return trials._replace(scores=jax.vmap(compute_scores)(budgets).max(axis=0))
