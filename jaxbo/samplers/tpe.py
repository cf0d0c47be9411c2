"""The tree-structured Parzen estimator (Bergstra et al. 2011), with one kernel over all parameters."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core.problem import Problem
from jaxbo.core.search import Proposal
from jaxbo.core.trials import DONE, EMPTY, FAILED, Trials
from jaxbo.numerics.sampling import check_count
from jaxbo.space.space import UnitCube

_GOOD_FRACTION, _MAX_GOOD = 0.15, 25
_BANDWIDTH_SCALE, _MIN_BANDWIDTH_SCALE, _RESAMPLE_SCALE = 0.7, 2.2, 2.5


class _ParzenKernel(NamedTuple):
    """A density around a trial, relative to the uniform density. It is flat in inactive columns."""

    mean: Array  # Of the good trials.
    bandwidth: Array  # The standard deviation of the normal density in each ordered column.
    resample_rate: Array  # The probability that an unordered column takes a random option, not the trial's.

    @classmethod
    def create_from_trials(cls, cube: UnitCube, good: Array, weights: Array, count: Array) -> "_ParzenKernel":
        """Fit the bandwidth to the spread of the `good` points.

        A lower bound that decreases with the trial `count` prevents premature convergence.
        """
        weights = weights[:, None] * cube.is_active(good) + 1e-9
        mean = jnp.average(good, axis=0, weights=weights)
        deviation = jnp.sqrt(jnp.average((good - mean) ** 2, axis=0, weights=weights))
        minimum = jnp.maximum(_MIN_BANDWIDTH_SCALE / (count + 5), 0.4 / cube.levels)
        resample_rate = jnp.clip(_RESAMPLE_SCALE * count**-0.5, 0.02, 0.5)
        return cls(mean, jnp.maximum(_BANDWIDTH_SCALE * deviation, minimum), resample_rate)

    def draw_points(self, cube: UnitCube, centres: Array, draws: Array, uniform_points: Array) -> Array:
        """Turn uniform `draws` into a sample around each of `centres`, reflected at the cube's faces."""
        moved = centres + self.bandwidth * math.sqrt(2) * lax.erf_inv(jnp.clip(2 * draws - 1, min=-1 + 1e-6))
        moved = jnp.where(cube.axes.unordered, centres, jnp.clip(1 - abs(1 - abs(moved)), 0, 1))
        is_resampled = ~cube.is_active(centres) | (cube.axes.unordered & (draws < self.resample_rate))
        return jnp.where(is_resampled, uniform_points, moved)

    def compute_log_density(self, cube: UnitCube, points: Array, centres: Array, weights: Array) -> Array:
        """Return the unnormalised log density of a mixture at `points`.

        The mixture has a weighted kernel at each of `centres`, and a uniform density of weight one.
        """
        unordered = cube.axes.unordered
        point_mask, centre_mask = cube.is_active(points), cube.is_active(centres)
        # The squares are expanded, so that one matrix product sums them over the columns.
        u, v = (points - self.mean) / self.bandwidth, (centres - self.mean) / self.bandwidth
        point_terms = -0.5 * u**2 - jnp.log(math.sqrt(2 * math.pi) * self.bandwidth)
        point_terms = jnp.where(unordered, jnp.log(self.resample_rate), point_terms)
        left = jnp.hstack([point_terms, u * ~unordered, jnp.ones_like(u) * ~unordered])
        right = jnp.hstack([jnp.ones_like(v), v, -0.5 * v**2])
        logs = (left * jnp.tile(point_mask, 3)) @ (right * jnp.tile(centre_mask, 3)).T
        if unordered.any():
            # The options of inactive columns match nothing.
            point_options = jnp.where(point_mask, cube.convert_to_coordinates(points), -1)[:, unordered].T
            centre_options = jnp.where(centre_mask, cube.convert_to_coordinates(centres), -2)[:, unordered].T
            match_gains = jnp.log1p((1 / self.resample_rate - 1) * cube.levels[unordered])

            def add_column(logs: Array, column: tuple) -> tuple[Array, None]:
                return logs + (column[0][:, None] == column[1]) * column[2], None

            logs = lax.scan(add_column, logs, (point_options, centre_options, match_gains))[0]
        # Single precision is sufficient for a preference, and its exponential is several times as fast.
        logs = (logs + jnp.log(weights)).astype(np.float32)
        return jnp.logaddexp(jax.nn.logsumexp(logs, axis=1), 0.0).astype(float)


def _select_good_rows(trials: Trials) -> tuple[Array, Array]:
    """Return the best rows in order, and their weights: one on average, and zero after the last good row."""
    is_done = trials.status == DONE
    count = jnp.minimum(jnp.ceil(_GOOD_FRACTION * is_done.sum()).astype(int), _MAX_GOOD)
    # Infeasible trials count as good only while there is no feasible one.
    count = jnp.where(trials.feasible.any(), jnp.minimum(count, trials.feasible.sum()), count)

    def take_best(rank: Array, state: tuple) -> tuple:
        row = trials.find_best_among(state[1])
        return state[0].at[rank].set(row), state[1].at[row].set(False)

    rows, _ = lax.fori_loop(0, count, take_best, (jnp.zeros(_MAX_GOOD, int), is_done))
    weights = jnp.maximum(count - jnp.arange(_MAX_GOOD), 0)
    return rows, weights * count / jnp.maximum(weights.sum(), 1)


@dataclass(frozen=True, kw_only=True)
class TPE:
    """Draw candidates near the best trials, and take the one that is least similar to the other trials.

    The other trials include failed and pending ones, and those that violate a limit. The time of a
    suggestion is linear in the number of trials.

    Args:
        initial: the number of trials that must finish before proposals stop being random.
        candidates: the number of candidates for each trial. More make the search greedier.
    """

    initial: int = 10
    candidates: int = 24

    has_linear_cost: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("initial", self.initial)
        check_count("candidates", self.candidates)

    def propose(self, memory: Any, key: Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose candidates from the density of the good trials, rated by its ratio to that of the rest."""
        cube, status = problem.space.cube, trials.status
        finished_count = jnp.sum((status == DONE) | (status == FAILED))
        rows, weights = _select_good_rows(trials)
        good, is_ready = trials.points[rows], (finished_count >= self.initial) & (weights[0] > 0)
        kernel = _ParzenKernel.create_from_trials(
            cube, good, weights, jnp.maximum(finished_count, 1).astype(float)
        )

        selectors, draws, uniform = jnp.split(trials.draw_points(key, 3 * self.candidates), 3)
        # The last component of the mixture is the uniform density.
        component = jnp.sum(selectors[:, :1] * (weights.sum() + 1) >= jnp.cumsum(weights), axis=1)
        local = kernel.draw_points(cube, good[component % _MAX_GOOD], draws, uniform)
        if problem.small_region:
            uniform = problem.draw_feasible(trials, key, self.candidates)
            walked = problem.draw_feasible(trials, key, self.candidates, 1, good[component % _MAX_GOOD])
            local = jnp.where(problem.is_allowed(cube.snap_points(local))[:, None], local, walked)
        candidates = cube.snap_points(jnp.where(is_ready & (component < _MAX_GOOD)[:, None], local, uniform))

        other_weights = (status != EMPTY).at[rows].min(weights == 0).astype(float)
        # Unvisited regions then have the odds of an average trial; at even odds they would outrank most.
        log_good = kernel.compute_log_density(cube, candidates, good, weights / _GOOD_FRACTION)
        log_other = kernel.compute_log_density(cube, candidates, trials.points, other_weights)
        preference = jnp.where(is_ready, log_good - log_other, 0.0)
        return None, Proposal(candidates, preference, trials.find_best_row())
