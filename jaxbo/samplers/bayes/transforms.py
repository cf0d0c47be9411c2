"""The input and output transforms that make trials suitable for a Gaussian process.

Points become *features*, in which unordered options are one-hot encoded. Outcomes are *warped* to a unit
scale, whatever their own scale and offset, and their tails are compressed.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.space.parameters import AnyArray
from jaxbo.space.space import UnitCube

# The distance between two unordered options, relative to the length of a numeric range. Each choice learns
# its own lengthscale only if the best point's other options are tried, which requires them to start close.
_OPTION_DISTANCE = 0.1
# The candidate knees, where the warp turns from linear to logarithmic: logs of a regret over the median one.
_KNEES = np.log([0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0])
_KNEE_PRECISION = 0.3
# The reference point lies this factor beyond the Pareto front and the worst trial, whose regret is capped at
# this many typical differences.
_REFERENCE_MARGIN, _MAX_REFERENCE_REGRET = 1.3, 4.0


def _list_options(cube: UnitCube) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and the coordinate of every unordered option."""
    counts = cube.levels * cube.axes.unordered
    return np.repeat(np.arange(cube.dimensions), counts), np.concatenate([*map(np.arange, counts)])


def get_feature_columns(cube: UnitCube) -> tuple[int, ...] | None:
    """Return the column, and so the lengthscale, of each feature; `None` if the features are the columns."""
    return (*range(cube.dimensions), *_list_options(cube)[0].tolist()) if cube.axes.unordered.any() else None


def convert_to_features(cube: UnitCube, points: AnyArray) -> AnyArray:
    """Return the ordered columns of `points` unchanged, followed by an indicator for each unordered option.

    The inactive columns of snapped points hold their defaults, so they add no distance within a branch.
    """
    if not cube.axes.unordered.any():
        return points
    xp, (columns, coordinates) = points.__array_namespace__(), _list_options(cube)
    is_selected = xp.floor(points[:, columns] * cube.levels[columns]) == coordinates
    indicators = xp.where(is_selected, _OPTION_DISTANCE / math.sqrt(2), 0.0)
    return xp.concatenate([xp.where(cube.axes.unordered, 0.5, points), indicators], axis=1)


def compute_lower_tercile(values: Array, mask: Array) -> Array:
    """Return the 1/3 quantile of the `values` in `mask`."""
    return jnp.sort(jnp.where(mask, values, np.inf))[mask.sum() // 3]


def compute_typical_size(differences: Array, is_early: Array) -> Array:
    """Return a robust magnitude of `differences`: a low quantile of those of the early trials.

    Neither a heavy tail nor the convergence of the search changes it.
    """
    sizes = abs(differences)
    mask = is_early & (sizes > 0)
    return jnp.where(mask.any(), compute_lower_tercile(sizes, mask), jnp.where(sizes.any(), sizes.max(), 1.0))


def warp_score(regret: Array, observed: Array, knee: AnyArray) -> tuple[Array, Array]:
    """Return the warped scores, at zero mean and unit variance, and the slope of the warp at each.

    The warp is linear in `regret` up to `exp(knee)` and logarithmic beyond it. It compresses the worse
    trials, so that the model is most accurate near the optimum.
    """
    count, threshold = observed.sum(), jnp.exp(knee)
    values = -jnp.log1p(regret / threshold)
    values = (values - jnp.sum(values) / count) * observed
    scale = lax.rsqrt(jnp.sum(values * values) / count + 1e-30)
    return values * scale, scale / (threshold + regret)


def estimate_knee(regret: Array, observed: Array, whiten: Callable[[Array], Array]) -> Array:
    """Return the posterior mean of the knee under a fitted covariance, with a free mean and scale.

    `whiten` decorrelates each row of its argument under that covariance. The Jacobian of each warp makes
    their likelihoods comparable (Snelson et al. 2004).
    """
    thresholds = np.exp(_KNEES).astype(regret.dtype)[:, None]
    logs = jnp.log1p(regret / thresholds)
    whitened = whiten(jnp.concatenate([1.0 * observed[None], thresholds * logs])) * observed
    ones, values = whitened[0], whitened[1:]
    residual = jnp.sum(jnp.square(values - (values @ ones / (ones @ ones))[:, None] * ones), axis=1)
    log_likelihood = -0.5 * observed.sum() * jnp.log(residual + 1e-30) - logs.sum(axis=1)
    return jnp.nan_to_num(jax.nn.softmax(log_likelihood - 0.5 * _KNEE_PRECISION * _KNEES**2) @ _KNEES)


def warp_slack(slack: Array, is_done: Array, is_early: Array) -> Array:
    """Warp a limit's `slack` to unit mean square: linearly near zero, and logarithmically far from it."""
    values = jnp.arcsinh(
        jnp.clip(slack * is_done / compute_typical_size(slack * is_done, is_early), -1e6, 1e6)
    )
    # A count or a flag can equal its bound and so meet it, where a model would predict a probability of 0.5.
    step = jnp.min(jnp.where(values != 0, abs(values), 1.0))
    values = jnp.where(is_done & (values == 0), 0.5 * step, values)
    return values * lax.rsqrt(jnp.sum(values * values) / is_done.sum())


def warp_goal(goal: Array, is_done: Array, is_early: Array, front: Array) -> Array:
    """Warp one of several goals to unit variance, with the hypervolume's reference point at zero.

    Hypervolumes are in the user's units, so the warp is linear over the Pareto `front` plus a margin.
    """
    regret = jnp.where(is_done, 0.5 * jnp.max(goal, where=front, initial=-np.inf) - 0.5 * goal, 0.0)
    front_extent = jnp.max(regret, where=front, initial=0.0)
    worst = jnp.minimum(jnp.max(abs(regret)), _MAX_REFERENCE_REGRET * compute_typical_size(regret, is_early))
    relative = regret / (_REFERENCE_MARGIN * jnp.maximum(front_extent, worst) + 1e-30 * (worst == 0))
    linear = relative.clip(-1.0, 2.0)
    values = (1.0 - linear - jnp.arcsinh(relative - linear).clip(-3.0, 3.0)) * is_done
    return values * lax.rsqrt(jnp.var(values, where=is_done) + 1e-6)
