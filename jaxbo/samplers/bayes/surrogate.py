"""The surrogate model: a Gaussian process for each goal and limit, and the acquisition built on them."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core.problem import Problem
from jaxbo.core.trials import Trials
from jaxbo.gp.acquisitions import EI, Acquisition, compute_log_cdf
from jaxbo.gp.fantasies import Fantasies
from jaxbo.gp.inference import Data, Posterior, Process, fit_hyperparameters
from jaxbo.gp.model import Model
from jaxbo.numerics.minimizers import OptaxMinimizer
from jaxbo.samplers.bayes import observations as training
from jaxbo.samplers.bayes.transforms import convert_to_features, estimate_knee
from jaxbo.space.space import UnitCube

# Expected improvement stays high where trials fail, since nothing is learnt there. Weighting it by the
# probability of success would not keep the search away, but this power of that probability does.
_SUCCESS_EXPONENT = 20.0
# Once no gain is likely anywhere, its log is in the thousands. This applies where over 20% of trials fail.
_FAILURE_EXPONENT = 1e4
_STEP_EXPONENT = 3.0  # Likewise for a pass-or-fail limit, whose violations are less informative.
_BOUNDARY_SLACK = 0.5  # In root mean squares of the slacks.
_MARGIN = 0.03  # As a fraction of a typical difference between scores.

Moments: TypeAlias = tuple[Array, ...]  # Starts with a mean and a standard deviation.
Utility: TypeAlias = Callable[[Array], Array]  # The log acquisition value at each point of the unit cube.


class Surrogate(NamedTuple):
    """The fitted processes, and the best trial according to them."""

    observations: training.Observations
    processes: tuple[Process, ...]  # One for each goal, then one for each limit.
    fitted: tuple[Array, ...]  # Their posterior means at the observations.
    best_row: Array  # The feasible row with the best posterior mean, or else the nearest to being feasible.
    incumbent: Array  # The mean to improve on; minus infinity while no trial is feasible.
    eligible: Array  # A mask of the observations of which `incumbent` is the best.

    @property
    def goal_count(self) -> int:
        """The number of processes that model goals."""
        return len(self.observations.goals)

    @property
    def step_sizes(self) -> Array:
        """A natural step along each input: the shortest lengthscale of any goal."""
        sizes = jnp.full(self.processes[0].model.input_count, 2.0)
        for model, _, posterior in self.processes[: self.goal_count]:
            for name, values in model.unpack_hyperparameters(posterior.hyperparameters).items():
                if name.endswith("lengthscale") and values.ndim:
                    sizes = jnp.minimum(sizes, values[: model.input_count])
        return sizes

    def compute_failure_penalty(self, features: Array) -> Array:
        """Return the log weight that keeps the search away from failures and penalties."""
        log_success = training.compute_log_success(self.observations, features)
        shortfall = jnp.minimum(log_success - math.log(0.8), 0.0)
        return _SUCCESS_EXPONENT * log_success + _FAILURE_EXPONENT * shortfall

    def compute_log_feasibility(self, slacks: Sequence[Moments]) -> Array | float:
        """Return the log probability that a trial meets every limit, including observation noise."""
        limits = zip(self.processes[self.goal_count :], self.observations.is_step, slacks, strict=True)
        return sum(
            compute_log_cdf(mean * lax.rsqrt(deviation * deviation + process.posterior.hyperparameters[-1]))
            * jnp.where(is_step, _STEP_EXPONENT, 1.0)
            for process, is_step, (mean, deviation, *_) in limits
        )

    def evaluate_acquisition(
        self, acquisition: Acquisition, best: Array, moments: Sequence[Moments]
    ) -> Array:
        """Return the log `acquisition` over `best`, weighted by feasibility (Gelbart et al. 2014).

        Until there is a feasible trial, the result is the log probability of feasibility alone.
        """
        (mean, deviation, *_), *slacks = moments
        value = acquisition(mean, deviation, jnp.where(best > -np.inf, best, 0.0) if slacks else best)
        if (shape := jnp.shape(value)) not in (mean.shape, deviation.shape):
            raise ValueError(f"acquisition must return one number per mean, shape {mean.shape}, got {shape}")
        if not slacks:
            return value
        return jnp.where(best > -np.inf, value, 0.0) + self.compute_log_feasibility(slacks)

    def compute_margin(self, acquisition: Acquisition, trials: Trials) -> Array | float:
        """Return the minimum improvement over the incumbent that the next trial aims for.

        Plain expected improvement would refine one local optimum indefinitely. Every second trial therefore
        requires a significant gain, which an exhausted basin cannot offer.
        """
        if acquisition != EI():
            return 0.0
        margin = jnp.minimum(_MARGIN * self.observations.typical_gain, 1.0) * (trials.used % 2)
        for slack, is_step in zip(self.observations.slacks, self.observations.is_step, strict=True):
            # At the boundary of a pass-or-fail limit, only violating points promise a larger gain.
            margin *= ~(is_step & (slack.values[self.eligible.argmax()] < _BOUNDARY_SLACK))
        return margin

    def build_single_utility(self, acquisition: Acquisition, cube: UnitCube, trials: Trials) -> Utility:
        """Return the utility of each point as the only next trial."""
        best = self.incumbent + self.compute_margin(acquisition, trials)
        return self.build_utility(lambda moments: self.evaluate_acquisition(acquisition, best, moments), cube)

    def build_utility(
        self, evaluate: Callable, cube: UnitCube, fantasies: Sequence[Fantasies] = ()
    ) -> Utility:
        """Return a utility that passes each process's moments to `evaluate`, and adds the failure penalty.

        With `fantasies`, one for each process, the moments are conditioned on the earlier points of a batch.
        """

        def compute_utility(points: Array) -> Array:
            features = convert_to_features(cube, points)
            moments = [
                fantasies[index].predict_moments(process, features)
                if fantasies
                else process.predict_moments(features)
                for index, process in enumerate(self.processes)
            ]
            return evaluate(moments) + self.compute_failure_penalty(features)

        return compute_utility


class WarmStart(NamedTuple):
    """The result of one fit, from which the next fit starts. Journals hash the field names."""

    logs: tuple  # The log hyperparameters of each goal's process, then of each limit's.
    knee: Any  # Of the score's warp.


def _fit_processes(
    model: Model, optimizer: OptaxMinimizer | None, datasets: Sequence[Data], starts: Sequence[Array]
) -> list[tuple[Array, Process, Array]]:
    """Return the log hyperparameters, the process and its means at the data for each of `datasets`.

    Several fits run in one loop, so that only one is compiled.
    """

    def fit_process(data: Data, start: Array) -> tuple[Array, Posterior, Array]:
        prior = model.build_prior(data.values.dtype)
        logs, posterior = fit_hyperparameters(model, prior, data, start, optimizer)
        return logs, posterior, posterior.compute_fitted_means(data)

    inputs = list(zip(datasets, starts, strict=True))
    if len(inputs) > 1:
        stacked = lax.map(lambda pair: fit_process(*pair), jax.tree.map(lambda *x: jnp.stack(x), *inputs))
        fits = [jax.tree.map(itemgetter(index), stacked) for index in range(len(inputs))]
    else:
        fits = [fit_process(*pair) for pair in inputs]
    pairs = zip(datasets, fits, strict=True)
    return [(logs, Process(model, data, posterior), means) for data, (logs, posterior, means) in pairs]


def fit_surrogate(
    models: Sequence[Model],
    optimizer: OptaxMinimizer | None,
    start: WarmStart,
    key: Array,
    problem: Problem,
    trials: Trials,
) -> tuple[WarmStart, Surrogate]:
    """Fit the first of two `models` to each goal, and the second to the slack of each limit."""
    if trials.capacity > training.MAX_MODELLED_ROWS:
        rows = training.select_modelled_rows(trials, key)
        observations = training.build_observations(problem, trials.take_rows(rows), start.knee)
        observations = observations._replace(rows=rows[observations.rows])
    else:
        observations = training.build_observations(problem, trials, start.knee)
    goals, slacks, pending = observations.goals, observations.slacks, observations.pending
    if models[0] == models[1]:
        if slacks and goals[0].errors is None:  # The data of one loop must have one pytree structure.
            goals = tuple(data._replace(errors=jnp.zeros_like(data.values)) for data in goals)
        fits = _fit_processes(models[0], optimizer, goals + slacks, start.logs)
    else:
        fits = _fit_processes(models[0], optimizer, goals, start.logs[: len(goals)])
        fits += _fit_processes(models[1], optimizer, slacks, start.logs[len(goals) :])
    logs, processes, fitted = zip(*fits, strict=True)
    means, observed = fitted[0], goals[0].observed
    feasible, merit = observed, jnp.where(observed, means, -np.inf)
    if problem.limits:
        min_slack = jnp.min(jnp.stack(fitted[len(goals) :]), axis=0)
        feasible, pending = observed & trials.feasible[observations.rows], pending & (min_slack >= 0)
        proximity = jnp.where(slacks[0].observed, min_slack, -np.inf)
        merit = jnp.where(feasible.any(), jnp.where(feasible, means, -np.inf), proximity)
    # Pending trials are assumed to match their predictions (kriging believer), which repels the next trial.
    eligible = feasible | pending
    incumbent, best_row = jnp.max(jnp.where(eligible, means, -np.inf)), observations.rows[merit.argmax()]
    knee = start.knee
    if not problem.pareto_goals:
        knee = estimate_knee(observations.regret, observed, processes[0].posterior.whiten_rows)
    surrogate = Surrogate(observations, processes, fitted, best_row, incumbent, eligible)
    return WarmStart(logs, knee.astype(start.knee.dtype)), surrogate
