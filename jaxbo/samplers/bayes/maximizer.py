"""Maximisation of the acquisition function: rate random candidates, then optimise locally from the best.

Local optimisation follows the gradient in continuous and fine-grained columns, and hill-climbs over the
steps and options of the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core.problem import Problem
from jaxbo.core.search import is_available
from jaxbo.core.trials import Trials
from jaxbo.numerics.minimizers import OptaxMinimizer, minimize_bfgs
from jaxbo.samplers.bayes.surrogate import Utility
from jaxbo.space.space import UnitCube

Bounds: TypeAlias = tuple[Any, Any]  # The lower and the upper corner of a box.

UNIT_BOUNDS = (0.0, 1.0)
START_COUNT = 8
GLOBAL_COUNT = LOCAL_COUNT = 128  # The candidates that are uniform, and those that are near a centre.
_TOLERANCE, _MAX_EVALUATIONS = 1e-2, 24
_PERTURBED_COLUMNS = 20  # A local candidate changes about this many, in any dimension (arXiv 2502.09198).
_TRUST_REGION_DIMENSIONS, _TRUST_REGION_RADIUS, _TRIALS_TO_DOUBLE = 20, 0.25, 10
_MOVES_PER_ITERATION, _MAX_CLIMB_ITERATIONS, _MAX_CLIMBED_LEVELS = 31, 4, 16


def compute_trust_region(cube: UnitCube, trials: Trials, best_row: Array) -> Bounds:
    """Return a box around the best trial in many dimensions (after Eriksson et al. 2019), else the cube.

    Nearly all of a high-dimensional cube is unexplored, and would always look promising. For every second
    trial the box grows with the age of the best trial, so that the search can leave a local optimum.
    """
    if cube.dimensions < _TRUST_REGION_DIMENSIONS:
        return UNIT_BOUNDS
    growth = (trials.used % 2) * (trials.used - 1 - best_row) / _TRIALS_TO_DOUBLE
    radius = _TRUST_REGION_RADIUS * cube.dimensions ** (-1 / 3) * (1 + growth)
    radius = jnp.where(cube.axes.unordered, 1.0, jnp.maximum(radius, cube.max_step))
    centre = trials.points[best_row]
    return jnp.maximum(centre - radius, 0.0), jnp.minimum(centre + radius, 1.0)


def generate_candidates(cube: UnitCube, centre: Array, draws: Array, global_count: int) -> Array:
    """Return the first `global_count` uniform `draws`, then a local point for each two of the others.

    The local points lie at increasing distances from `centre`, which is one point or one for each.
    """
    uniform, steps, selectors = jnp.split(draws, [global_count, (global_count + len(draws)) // 2])
    radius = np.geomspace(0.003, 0.5, len(steps))[:, None]
    rate = min(1.0, _PERTURBED_COLUMNS / cube.dimensions)
    local = jnp.clip(centre + (2.0 * steps - 1.0) * radius * (selectors < rate), 0.0, 1.0)
    if cube.axes.unordered.any():  # Options are equidistant, so the radius is the probability of a new draw.
        local = jnp.where(cube.axes.unordered, jnp.where(selectors < rate * radius, steps, centre), local)
    if cube.is_conditional.any():  # The centre carries no information about its inactive parameters.
        local = jnp.where(cube.is_active(centre), local, steps)
    return jnp.concatenate([uniform, local])


def maximize_utility(
    utility: Utility,
    problem: Problem,
    trials: Trials,
    candidates: Array,
    step_sizes: Array,
    optimizer: OptaxMinimizer | None = None,
    bounds: Bounds = UNIT_BOUNDS,
) -> tuple[Array, Array]:
    """Return the snapped `candidates` followed by `START_COUNT` local maxima, and the utility at each.

    The candidates are split into `START_COUNT` equal groups, and the best of each is a starting point.

    Args:
        step_sizes: a natural step along each column, by which the gradient search is scaled.
        optimizer: a user's optimiser, or `None` for BFGS.
    """
    cube, (low, high) = problem.space.cube, bounds

    def compute_allowed_utility(points: Array) -> Array:
        return jnp.where(problem.is_allowed(points), utility(points), -np.inf)

    def compute_available_utility(points: Array) -> Array:
        """Exclude earlier trials too: on a grid, a climb would often end on one of them."""
        return jnp.where(is_available(problem, trials, points), utility(points), -np.inf)

    def maximize_by_gradient(starts: Array, is_free: Array | None = None) -> tuple[Array, Array]:
        """Return the local maxima over the free columns of each start, or over all, and their values."""

        def compute_loss(scaled: Array, rows: slice | Array = slice(None)) -> Array:
            points = low + scaled * step_sizes
            if is_free is not None:
                points = jnp.where(is_free[rows], points, starts[rows])
            return -compute_allowed_utility(points)

        scaled, upper = (starts - low) / step_sizes, (high - low) / step_sizes
        if optimizer is None:
            ends, losses = minimize_bfgs(
                compute_loss, scaled, upper, tolerance=_TOLERANCE, max_evaluations=_MAX_EVALUATIONS
            )
        else:  # Each start has its own state, so that no line search depends on another start's value.
            ends, losses = jax.vmap(
                lambda row: optimizer.find_minimum(
                    lambda x: compute_loss(x[None], row)[0], scaled[row], 0.0, upper
                )
            )(jnp.arange(len(starts)))
        # Unscaling can leave a maximum on a face of the box a rounding error short of it.
        return jnp.where(ends >= upper, high, low + ends * step_sizes), -losses

    candidates = cube.snap_points(jnp.clip(candidates, low, high))
    values = compute_allowed_utility(candidates)
    groups = values.reshape(START_COUNT, -1)
    starts = candidates[groups.argmax(axis=1) + groups.shape[1] * np.arange(START_COUNT)]
    if cube.axes.discrete.any():
        climb = partial(_run_local_search, compute_available_utility, cube, trials.used)
        maxima, max_values = _optimize_mixed(maximize_by_gradient, climb, cube, starts)
    else:
        maxima, max_values = maximize_by_gradient(starts)
    return jnp.concatenate([candidates, maxima]), jnp.concatenate([values, max_values])


def _get_gradient_columns(cube: UnitCube) -> np.ndarray:
    """Return a mask of the ordered columns with more values than hill climbing can cross."""
    return (cube.levels > _MAX_CLIMBED_LEVELS) & ~cube.axes.unordered & ~cube.is_parent


def _optimize_mixed(maximize_by_gradient: Callable, climb: Callable, cube: UnitCube, starts: Array) -> tuple:
    """Follow the gradient, then hill-climb. If that changed the best point's options, refit its floats."""
    is_continuous, has_gradient = ~cube.axes.discrete, _get_gradient_columns(cube)
    if not has_gradient.any():
        return climb(starts)

    def run_round(state: tuple) -> tuple:
        points, values, _, round_index = state
        is_free = cube.is_active(points) & jnp.where(round_index == 0, has_gradient, is_continuous)
        ends, end_values = climb(jnp.where(is_free, maximize_by_gradient(points, is_free)[0], points))
        has_moved = jnp.any((jnp.abs(ends - points) > 1e-5)[end_values.argmax()] & ~has_gradient)
        ends = jnp.where((end_values > values)[:, None], ends, points)
        return ends, jnp.fmax(end_values, values), has_moved & (round_index == 0), round_index + 1

    initial = starts, jnp.full_like(starts[:, 0], -np.inf), True, np.int32(0)
    if has_gradient.all() or not is_continuous.any():
        return run_round(initial)[:2]
    return lax.while_loop(lambda state: state[2], run_round, initial)[:2]


def _list_moves(cube: UnitCube) -> np.ndarray:
    """Return rows of a column and a change to its coordinate: to each other option, or by a few steps."""
    moves, has_gradient = [], _get_gradient_columns(cube)
    for column in np.flatnonzero(cube.axes.discrete).tolist():
        levels = cube.levels[column]
        steps = (1, -1) if has_gradient[column] else (1, -1, 3, -3)
        changes = range(1, levels) if cube.axes.unordered[column] else steps
        moves += [(column, change) for change in changes if abs(change) < levels]
    return np.random.default_rng(0).permutation(np.array(moves or [(0, 0)], np.int32))


def _list_neighbours(cube: UnitCube, points: Array, iteration: Array) -> Array:
    """Return each point followed by the snapped points one move away: shape (points, neighbours, columns).

    If there are too many moves, each point and each `iteration` gets a different subset.
    """
    moves = _list_moves(cube)
    count = min(len(moves), _MOVES_PER_ITERATION)
    index = (iteration * len(points) + jnp.arange(len(points))[:, None]) * count + jnp.arange(count + 1)
    column, change = (jnp.asarray(field)[index % len(moves), None] for field in moves.T)
    is_moved = (column == jnp.arange(cube.dimensions)) & (jnp.arange(count + 1)[:, None] > 0) & (change != 0)
    moved, last = cube.convert_to_coordinates(points)[:, None] + change, cube.levels - 1.0
    moved = jnp.where(cube.axes.unordered & (moved > last), moved - last - 1.0, moved).clip(0.0, last)
    return cube.snap_points(jnp.where(is_moved, cube.convert_to_points(moved), points[:, None]))


def _run_local_search(utility: Utility, cube: UnitCube, trial_index: Array, points: Array) -> tuple:
    """Move each point to its best neighbour until the best point stays. Returns snapped points and values."""

    def take_step(state: tuple) -> tuple:
        points, _, _, iteration = state
        neighbours = _list_neighbours(cube, points, trial_index * _MAX_CLIMB_ITERATIONS + iteration)
        values = utility(neighbours.reshape(-1, cube.dimensions)).reshape(neighbours.shape[:2])
        best, maxima = jnp.argmax(values, axis=1), values.max(axis=1)
        return neighbours[np.arange(len(points)), best], maxima, best[maxima.argmax()] > 0, iteration + 1

    initial = points, jnp.zeros_like(points[:, 0]), True, np.int32(0)
    return lax.while_loop(lambda state: state[2] & (state[3] < _MAX_CLIMB_ITERATIONS), take_step, initial)[:2]
