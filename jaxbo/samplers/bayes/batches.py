"""Selection of several trials from one fitted surrogate, each conditioned on those before it.

`BatchSelector` has one method for each case: Monte Carlo acquisition for small batches, Thompson sampling for
large ones, and expected hypervolume improvement for several goals, at any batch size.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core.problem import Problem
from jaxbo.core.search import is_available
from jaxbo.core.trials import KeyOffset, Trials
from jaxbo.gp.acquisitions import Acquisition, build_exact_hypervolume_gain, build_scalarized_hypervolume_gain
from jaxbo.gp.fantasies import Fantasies
from jaxbo.numerics.sampling import draw_uniform
from jaxbo.samplers.bayes.maximizer import LOCAL_COUNT, generate_candidates
from jaxbo.samplers.bayes.surrogate import Moments, Surrogate
from jaxbo.samplers.bayes.transforms import convert_to_features

MAX_MONTE_CARLO_BATCH = 16
_SAMPLE_COUNT = 2 * MAX_MONTE_CARLO_BATCH
_POOL_SIZE_RANGE, _POOL_SIZE_PER_TRIAL = (512, 4096), 3
_RAY_COUNT = 64


def _generate_normals(row_count: int, seed: int) -> np.ndarray:
    """Return rows with exactly the mean, variance and correlations of independent standard normal samples."""
    half = _SAMPLE_COUNT // 2
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(half, half)))[0]
    return math.sqrt(half) * np.hstack([rotation, -rotation])[:row_count]


class BatchSelector(NamedTuple):
    """The inputs of one batch of `size` trials. Each method returns points in shape (size, dimensions).

    `maximize(utility, trials, centres=None)` returns the available point that maximises a utility.
    """

    surrogate: Surrogate
    maximize: Callable[..., Array]
    key: Array
    problem: Problem
    trials: Trials
    size: int

    def _select_greedily(self, normals: np.ndarray, best: Array, select: Callable, update: Callable) -> Array:
        """Select points sequentially, each conditioned on values that are sampled at those before it.

        Args:
            normals: the standard normal samples, in shape (processes, size, samples).
            best: the values that a point must improve on.
            select: returns the next point from `(trials, fantasies, best)`.
            update: returns the new `best` from `(best, index, values)`, with a row of values per process.
        """
        cube, processes = self.problem.space.cube, self.surrogate.processes

        def add_point(carry: tuple, index: Array) -> tuple[tuple, Array]:
            trials, fantasies, best = carry
            point = select(trials, fantasies, best)
            features = convert_to_features(cube, point[None])[0]
            pairs = zip(fantasies, processes, strict=True)
            added = [fantasy.add_point(process, index, features) for fantasy, process in pairs]
            best = update(best, index, jnp.stack([values for _, values in added]))
            return (trials.append_pending(cube, point), [fantasy for fantasy, _ in added], best), point

        empty = list(map(Fantasies.create_empty, processes, jnp.asarray(normals, self.trials.points.dtype)))
        return lax.scan(add_point, (self.trials, empty, best), jnp.arange(self.size))[1]

    def select_by_monte_carlo(self, acquisition: Acquisition) -> Array:
        """Greedily maximise the joint acquisition value of the batch (Wilson et al. 2018); with EI, qEI.

        The values of the earlier points are sampled jointly and that of the new point is integrated exactly,
        which needs few samples and keeps the utility smooth.
        """
        surrogate, cube = self.surrogate, self.problem.space.cube

        def select_next(trials: Trials, fantasies: list[Fantasies], best: Array) -> Array:
            target = best + surrogate.compute_margin(acquisition, trials)

            def average_samples(moments: Sequence[Moments]) -> Array:
                return jax.nn.logsumexp(surrogate.evaluate_acquisition(acquisition, target, moments), axis=1)

            return self.maximize(surrogate.build_utility(average_samples, cube, fantasies), trials)

        def update_best(best: Array, _: Array, values: Array) -> Array:
            return jnp.maximum(best, jnp.where((values[1:] >= 0).all(axis=0), values[0], -np.inf))

        normals = np.stack([_generate_normals(self.size, seed) for seed in range(len(surrogate.processes))])
        incumbents = jnp.full(_SAMPLE_COUNT, surrogate.incumbent)
        return self._select_greedily(normals, incumbents, select_next, update_best)

    def select_by_thompson(self, maximizer: Array) -> Array:
        """Take the best of one candidate pool under each of `size` joint samples, which share one factor.

        The pool is densest around the best trial and around `maximizer`, the acquisition's maximum. Each
        sample also sets a threshold on a candidate's probability of succeeding and meeting the limits.
        """
        surrogate, _, key, problem, trials, size = self
        cube, count = problem.space.cube, int(np.clip(_POOL_SIZE_PER_TRIAL * size, *_POOL_SIZE_RANGE))
        global_count, local_count = count // 4, count - count // 4
        draws = draw_uniform(key + KeyOffset.POOL, (count + local_count, cube.dimensions), trials.used)
        quantiles = draw_uniform(key + KeyOffset.POOL_SAMPLES, (size, count + 1), trials.used).clip(2.0**-24)
        centres = jnp.where(np.arange(local_count)[:, None] % 2, maximizer, trials.points[surrogate.best_row])
        if problem.small_region:
            spread = problem.draw_feasible(trials, key, global_count, 2)
            pool = jnp.concatenate([spread, problem.draw_feasible(trials, key, local_count, 3, centres)])
        else:
            pool = generate_candidates(cube, centres, draws, global_count)
        pool = cube.snap_points(pool.at[0].set(maximizer))
        features, (score, *slacks) = convert_to_features(cube, pool), surrogate.processes
        samples = score.draw_samples(features, math.sqrt(2) * lax.erf_inv(2.0 * quantiles[:, 1:] - 1.0))
        moments = [process.predict_moments(features) for process in slacks]
        log_odds = surrogate.compute_failure_penalty(features) + surrogate.compute_log_feasibility(moments)
        ids = jnp.arange(count) if problem.noisy else cube.hash_points(pool)

        def take_best(available: Array, draw: tuple[Array, Array]) -> tuple[Array, Array]:
            sample, threshold = draw
            likely = available & (log_odds > jnp.log(threshold))
            # Until a trial is feasible, the score is irrelevant.
            value = jnp.where(likely, jnp.where(surrogate.incumbent > -np.inf, sample, 0.0), -np.inf)
            best = jnp.argmax(jnp.where(likely.any(), value, jnp.where(available, log_odds, -np.inf)))
            return available & (ids != ids[best]), jnp.where(available.any(), pool[best], np.nan)

        return lax.scan(take_best, is_available(problem, trials, pool), (samples, quantiles[:, 0]))[1]

    def select_by_hypervolume(self) -> Array:
        """Greedily maximise the expected hypervolume improvement, with earlier points at their predictions.

        One point in `goal_count` uses a reference point behind all trials, and so extends the Pareto front.
        The others use one just behind the front, and so fill its gaps.
        """
        surrogate, maximize, key, problem, _, size = self
        goal_count, front = surrogate.goal_count, surrogate.observations.front
        means = jnp.where(surrogate.eligible[:, None], jnp.stack(surrogate.fitted[:goal_count], axis=1), 0.0)
        # A quantile ignores points that are marginally best in one goal and far behind in another.
        edge = jnp.sort(jnp.where(front[:, None], means, np.inf), axis=0)[front.sum() // 10]
        nadir = jnp.maximum(edge - 0.1 * means.max(axis=0), 0.0)

        def select_next(trials: Trials, fantasies: list[Fantasies], means: Array) -> Array:
            draws = draw_uniform(key + KeyOffset.FRONT, (LOCAL_COUNT, goal_count + 1), trials.used)
            origin = nadir * (trials.used % goal_count > 0)
            shifted = means - origin
            gain = (
                build_exact_hypervolume_gain(shifted)
                if goal_count == 2
                else build_scalarized_hypervolume_gain(shifted, draws[:_RAY_COUNT, 1:])
            )

            def evaluate_gain(moments: Sequence[Moments]) -> Array:
                mean, deviation = map(jnp.hstack, zip(*moments[:goal_count], strict=True))
                slacks = [(x[:, 0], y[:, 0]) for x, y in moments[goal_count:]]
                log_odds = surrogate.compute_log_feasibility(slacks)
                return jnp.where(surrogate.eligible.any(), gain(mean - origin, deviation), 0.0) + log_odds

            members = jnp.searchsorted(
                front.cumsum(), draws[:, 0] * front.sum(), "right", method="compare_all"
            )
            centres = trials.points[surrogate.observations.rows[members]]
            utility = surrogate.build_utility(evaluate_gain, problem.space.cube, fantasies)
            return maximize(utility, trials, centres)

        def append_means(means: Array, index: Array, values: Array) -> Array:
            return means.at[index - size].set(values[:goal_count, 0] * (values[goal_count:] >= 0).all())

        normals, padded = np.zeros((len(surrogate.processes), size, 1)), jnp.pad(means, ((0, size), (0, 0)))
        return self._select_greedily(normals, padded, select_next, append_means)
