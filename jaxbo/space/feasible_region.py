"""Sampling a feasible region that is too small for uniform draws to hit.

Twelve weights with a sum of at most 1 fill two billionths of their cube. Such a region is located once, on
the host, by random walks that descend the constraint's residual. Samplers then draw by short Metropolis
walks from those *anchors*, which stay inside the region and are uniform on it in the limit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbo.numerics.sampling import draw_uniform

ResidualFunction: TypeAlias = Callable[[jax.Array], jax.Array]  # By row; zero for a feasible point.

_ANCHOR_COUNT = 128
_STEPS_PER_ROUND = 256
_MAX_DESCENT_ROUNDS, _MAX_MIXING_ROUNDS = 24, 16
_MIN_STEP = 1e-3


class FeasibleRegion(NamedTuple):
    """A feasible region, or a branch of one, that uniform draws seldom hit."""

    anchors: np.ndarray  # Feasible points; no rows if none was found.
    is_free: np.ndarray  # False for a column that a walk holds fixed, so as to stay on a small branch.


def run_random_walk(
    residual: ResidualFunction,
    starts: jax.Array,
    anchors: jax.Array,
    is_free: np.ndarray,
    key: jax.Array,
    step_count: int,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Return the end of a walk from each of `starts`, in the free columns, that never increases `residual`.

    A step moves one column, transfers an amount between two, or adds a share of the difference between two
    `anchors`, which adapts to the region's shape (ter Braak 2006). An infeasible point also contracts towards
    the cube's diagonal. With `scale`, a factor for each row's steps, the walk is local and can end on a face
    of the cube.
    """
    count, dimensions = starts.shape
    columns = jnp.arange(dimensions)

    def take_step(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        points, residuals = state
        kind, first, second, size, sign = draw_uniform(key, (5, count, 1), index)
        length = jnp.where(sign < 0.5, -1.0, 1.0) * _MIN_STEP ** (size * size)
        source, target = (columns == (each * dimensions).astype(int) for each in (first, second))
        head, tail = (anchors[(each[:, 0] * len(anchors)).astype(int)] for each in (first, second))
        direction = jnp.where(kind < 0.4, head - tail, 1.0 * source - (target & (kind > 0.7)))
        moved = points + length * direction * (1.0 if scale is None else scale)
        is_outside = residuals[:, None] > 0
        contracted = points + abs(length) * ((3.0 * first - 1.0).clip(0.0, 1.0) - points)
        moved = jnp.where(is_free, jnp.where(is_outside & (kind < 0.1), contracted, moved), points)
        # Clipping would put mass on the faces, so a uniform walk rejects a step that leaves the cube.
        clipped = moved.clip(0.0, 1.0)
        is_valid = is_outside[:, 0] | (clipped == moved).all(axis=1) | (scale is not None)
        moved_residuals = residual(clipped)
        is_accepted = is_valid & (moved_residuals <= residuals)
        return (
            jnp.where(is_accepted[:, None], clipped, points),
            jnp.where(is_accepted, moved_residuals, residuals),
        )

    return jax.lax.fori_loop(0, step_count, take_step, (starts, residual(starts)))[0]


def find_anchors(residual: ResidualFunction, is_free: np.ndarray) -> np.ndarray:
    """Return points that are spread over the region where `residual` is zero; no rows if none is found."""

    @jax.jit
    def run_round(points: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        points = run_random_walk(residual, points, points, is_free, key, _STEPS_PER_ROUND)
        return points, residual(points) == 0

    dimensions = len(is_free)
    generator = np.random.default_rng(0)
    draw_key = partial(generator.integers, 2**32, size=2, dtype=np.uint32)
    points = generator.random((_ANCHOR_COUNT, dimensions))
    for _ in range(_MAX_DESCENT_ROUNDS):
        points, is_feasible = map(np.asarray, run_round(points, draw_key()))
        if is_feasible.all() or (is_free.all() and is_feasible.mean() > 0.5):
            break
    if not is_feasible.any():
        return points[:0]
    points = np.resize(points[is_feasible], points.shape)
    for _ in range(min(dimensions, _MAX_MIXING_ROUNDS)):
        points = np.asarray(run_round(points, draw_key())[0])
    return points
