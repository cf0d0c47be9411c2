"""Training data for the Gaussian processes, from the trial table.

Failures and *penalties* (arbitrary, very bad values that an objective returns for invalid params) are left
out of the data, and steer the search through `compute_log_success` instead. The *regret* of a trial is its
distance below the best score. The *early* trials are the first to finish, which are spread over the space.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core.problem import Problem
from jaxbo.core.scalarization import compute_chebyshev_losses, compute_ranks
from jaxbo.core.trials import DONE, EMPTY, PENDING, KeyOffset, Trials
from jaxbo.gp.inference import Data
from jaxbo.numerics.linalg import compute_if_needed, compute_squared_distances
from jaxbo.numerics.sampling import draw_uniform
from jaxbo.samplers.bayes import transforms
from jaxbo.samplers.bayes.transforms import compute_typical_size, convert_to_features

MAX_MODELLED_ROWS = 512  # The cost of a fit is cubic in its row count.
_RANDOM_ROWS, _NEAR_ROWS_PER_GOOD_ROW, _WEIGHT_VECTORS = 96, 3, 64
_PENALTY_RATIO = 100.0  # A score is a penalty if its regret is this many times that of the next better one.
# The trials that are not penalties must include some early ones. Otherwise they are only a converged cluster,
# next to which every other trial would look like a penalty.
_EARLY_TRIALS, _MIN_EARLY_TRIALS = 10, 3
_MAX_EXCESS = 10.0  # An infeasible score is capped at this many typical differences above the best feasible.
_CREDIBLE_ERRORS = 3.0  # A score less this many standard errors is a credible lower bound.
_MAX_STEP_LEVELS = 4
# The boundary may lie anywhere between two trials, so a signed distance has this relative standard error.
_DISTANCE_ERROR = 0.5


class Observations(NamedTuple):
    """The warped training data of each goal and limit. All have the same rows, observed ones first."""

    goals: tuple[Data, ...]  # A single goal's rows are in descending order of score.
    slacks: tuple[Data, ...]  # One for each limit, which is met above zero.
    is_step: Any  # For each limit, whether its slack was replaced by a signed distance.
    rows: Array  # The row of the trial table for each row of the data.
    pending: Array
    avoided: Array  # Failures and penalties.
    front: Any = None  # With several goals, which rows are on the Pareto front.
    regret: Any = None  # With one goal, the regret of each row over the median regret.
    typical_gain: Any = 0.0  # With one goal, a typical difference between warped scores near the best.


def _get_early_mask(trials: Trials) -> Array:
    is_done = trials.status == DONE
    return is_done & (is_done.cumsum() <= _EARLY_TRIALS)


def select_modelled_rows(trials: Trials, key: Array) -> Array:
    """Return `MAX_MODELLED_ROWS` rows of a larger table, in ascending order.

    They are the early trials, a random sample, the best trials, and those nearest to the best one. With
    several goals, the last two groups are replaced by the trials nearest to the Pareto front.
    """
    is_done, visited = trials.status == DONE, trials.status != EMPTY
    if trials.goals.shape[1]:
        losses = compute_chebyshev_losses(trials, key, _WEIGHT_VECTORS, 0)
        losses += trials.capacity * ~trials.feasible
        rank = jnp.min(losses - losses.min(axis=1, keepdims=True), axis=0)
        is_recent = visited.sum() - visited.cumsum() < _RANDOM_ROWS
        rank = jnp.where(is_done, rank, jnp.where(is_recent, 0, np.inf))
    else:
        distances = jnp.sum(
            jnp.square(trials.points - trials.points[trials.find_best_among(is_done)]), axis=1
        )
        by_score = _NEAR_ROWS_PER_GOOD_ROW * compute_ranks(jnp.where(trials.feasible, -trials.scores, np.inf))
        by_distance = compute_ranks(jnp.where(visited, distances, np.inf))
        rank = jnp.where(trials.feasible, jnp.minimum(by_distance, by_score), by_distance)
    is_sampled = draw_uniform(key + KeyOffset.SUBSET, (trials.capacity,)) * visited.sum() < _RANDOM_ROWS
    rank = jnp.where(is_sampled | _get_early_mask(trials), -1.0, rank)
    return jnp.sort(jnp.lexsort((rank, ~visited))[:MAX_MODELLED_ROWS])


def _count_before_penalties(regret: Array, is_done: Array, is_early: Array, kept_row: Any) -> Array:
    """Return how many rows of an ascending `regret` precede the first penalty, which follows `kept_row`."""
    index, early_count = jnp.arange(len(is_done)), is_early.cumsum()
    better, worse = regret[:-1], regret[1:]
    is_jump = (worse > _PENALTY_RATIO * better) & (better > 0)
    is_jump = is_jump & (early_count[:-1] >= _MIN_EARLY_TRIALS) & (index[1:] > kept_row)
    return jnp.min(jnp.where(is_jump | ~is_done[1:], index[1:], len(is_done)), initial=len(is_done))


def _compute_max_excess(trials: Trials, best: Array, is_early: Array) -> Array:
    """Return how far above the score `best` another score can plausibly be."""
    differences = jnp.where(trials.status == DONE, trials.scores - best, 0.0)
    return _MAX_EXCESS * compute_typical_size(differences, is_early)


def _remove_outliers(problem: Problem, trials: Trials, is_early: Array) -> Array:
    """Return the scores without high outliers, which would flatten the rest: the warp starts at the highest.

    A score that only a huge standard error lifts above the best credible score is replaced by that. An
    infeasible score, such as a ratio over one trade, is capped.
    """
    if problem.standard_error is not None:
        row = jnp.argmax(trials.scores - _CREDIBLE_ERRORS * trials.errors)
        best = trials.scores[row]
        cap = best + _CREDIBLE_ERRORS * trials.errors[row] + _compute_max_excess(trials, best, is_early)
        trials = trials._replace(scores=jnp.where(trials.scores > cap, best, trials.scores))
    if not problem.limits:
        return trials.scores
    best = jnp.max(jnp.where(trials.feasible | ~trials.feasible.any(), trials.scores, -np.inf))
    return jnp.minimum(trials.scores, best + _compute_max_excess(trials, best, is_early))


def _is_step_function(slack: Array, is_done: Array) -> Array:
    """Return whether `slack` has both signs and only a few values, as a flag or a count of violations has."""
    value_count, level = jnp.array(0), jnp.min(slack, where=is_done, initial=np.inf)
    for _ in range(_MAX_STEP_LEVELS + 1):
        value_count += level < np.inf
        level = jnp.min(slack, where=is_done & (slack > level), initial=np.inf)
    has_both_signs = jnp.any(is_done & (slack >= 0)) & jnp.any(is_done & (slack < 0))
    return has_both_signs & (value_count <= jnp.clip(is_done.sum() // 2, 2, _MAX_STEP_LEVELS))


def _compute_signed_distances(slack: Array, is_done: Array, points: Array) -> Array:
    """Return each trial's distance to the nearest on the other side of the limit; negative if it violates it.

    A Gaussian process fits a step with a short lengthscale, and then rates the gaps between violating trials
    as likely to be feasible. The signed distance has the same boundary, and is continuous.
    """
    is_met = slack >= 0
    is_opposite = is_done & (is_met[:, None] != is_met)
    squares = compute_squared_distances(points - 0.5, points - 0.5)
    squares = jnp.where(is_opposite, squares, np.inf).min(axis=1)
    return jnp.where(is_done, jnp.where(is_met, 1.0, -1.0) * jnp.sqrt(jnp.maximum(squares, 1e-12)), 0.0)


def _build_slack_data(trials: Trials, data: Data, is_early: Array) -> tuple[tuple[Data, ...], Any]:
    """Return the data of each limit, and which limits are step functions.

    They are at the points of the score's `data`, including penalties, and without its known errors.
    """
    if not trials.slacks.shape[1]:
        return (), ()
    is_done = trials.status == DONE

    def smooth_slack(slack: Array) -> tuple[Array, Array]:
        is_step = _is_step_function(slack, is_done)
        slack = lax.cond(
            is_step, lambda: _compute_signed_distances(slack, is_done, data.points), lambda: slack
        )
        return slack, is_step

    slacks, is_step = lax.map(smooth_slack, trials.slacks.T)
    values = jax.vmap(transforms.warp_slack, (0, None, None))(slacks, is_done, is_early)
    pairs = zip(values, _DISTANCE_ERROR * abs(values) * is_step[:, None], strict=True)
    return tuple(
        data._replace(values=value, observed=is_done, errors=error) for value, error in pairs
    ), is_step


def _assemble_observations(trials: Trials, rows: Array, is_early: Array, *goals: Data) -> Observations:
    """Add the data of the limits to that of the `goals`. `trials` is already in the order of `rows`."""
    slacks, is_step = _build_slack_data(trials, goals[0], is_early)
    pending = trials.status == PENDING
    avoided = goals[0].visited & ~goals[0].observed & ~pending
    return Observations(goals, slacks, is_step, rows, pending, avoided)


def build_observations(problem: Problem, trials: Trials, knee: Any = 0.0) -> Observations:
    """Sort the trials, exclude failures and penalties, and warp the remaining scores and the slacks."""
    is_early = _get_early_mask(trials)
    if problem.pareto_goals:
        return _build_pareto_observations(problem, trials, is_early)
    scores = _remove_outliers(problem, trials, is_early)
    rows = jnp.argsort(-scores, stable=True)
    scores, trials, is_early = scores[rows], trials.take_rows(rows), is_early[rows]
    regret = 0.5 * scores[0] - 0.5 * scores  # Halved, so that it cannot overflow.
    best_feasible_row = jnp.argmax(trials.feasible) if problem.limits else 0
    count = _count_before_penalties(regret, trials.status == DONE, is_early, best_feasible_row)
    observed = jnp.arange(len(rows)) < count
    median, worst = regret[count // 2], regret[count - 1]
    unit = jnp.where(median > 0, median, jnp.where(worst > 0, worst, 1.0))
    regret = jnp.where(observed, jnp.minimum(regret / unit, 1e30), 0.0)
    values, slope = transforms.warp_score(regret, observed, knee)
    data = Data(
        convert_to_features(problem.space.cube, trials.points), values, observed, trials.status != EMPTY
    )
    if problem.standard_error is not None:
        data = data._replace(errors=jnp.minimum(0.5 * trials.errors / unit * slope, 1e3) * observed)
    gain = slope[0] * transforms.compute_lower_tercile(regret, is_early & observed)
    return _assemble_observations(trials, rows, is_early, data)._replace(regret=regret, typical_gain=gain)


def _build_pareto_observations(problem: Problem, trials: Trials, is_early: Array) -> Observations:
    """Implement `build_observations` for several goals. A penalty in any goal excludes the trial."""

    def is_above_penalties(goal: Array) -> Array:
        rows = jnp.argsort(jnp.where(is_done, -goal, np.inf))
        regret, kept_row = 0.5 * goal[rows[0]] - 0.5 * goal[rows], jnp.argmax(trials.feasible[rows])
        return (
            goal >= goal[rows[_count_before_penalties(regret, is_done[rows], is_early[rows], kept_row) - 1]]
        )

    is_done = trials.status == DONE
    observed = is_done & jax.vmap(is_above_penalties)(trials.goals.T).all(axis=0)
    # Goals can conflict so strongly that every trial looks like a penalty in one of them.
    observed = jnp.where((observed & is_early).sum() >= _MIN_EARLY_TRIALS, observed, is_done)
    rows = jnp.argsort(2 - 1 * is_done - observed, stable=True)
    trials, is_early, observed = trials.take_rows(rows), is_early[rows], observed[rows]
    eligible = observed & (trials.feasible | ~(trials.feasible & observed).any())
    gaps = trials.goals[:, None] - trials.goals
    front = eligible & ~jnp.any((gaps <= 0).all(axis=2) & (gaps < 0).any(axis=2) & eligible, axis=1)
    features, visited = convert_to_features(problem.space.cube, trials.points), trials.status != EMPTY
    values = jax.vmap(transforms.warp_goal, (1, None, None, None))(trials.goals, observed, is_early, front)
    goals = (Data(features, value, observed, visited) for value in values)
    return _assemble_observations(trials, rows, is_early, *goals)._replace(front=front)


def compute_log_success(observations: Observations, features: Array) -> Array:
    """Return the log probability that a trial succeeds at each row, from its nearest success and failure.

    Distances are not scaled by lengthscales: a parameter that the score ignores may still cause failures.
    """
    data, avoided, constant = observations.goals[0], observations.avoided, lax.stop_gradient(features)

    def find_nearest() -> Array:
        distances = compute_squared_distances(constant - 0.5, data.points - 0.5)
        masks = jnp.stack([data.observed, avoided])[:, None]
        return data.points[jnp.argmin(jnp.where(masks, distances, np.inf), axis=2)]

    neighbours = compute_if_needed(avoided.any(), find_nearest, jnp.stack([constant, constant]))
    to_success, to_failure = jnp.sum(jnp.square(features - neighbours), axis=2) + 1e-5
    return -jnp.log1p((to_success / to_failure) ** 3) * avoided.any()
