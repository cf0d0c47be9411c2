"""The `Bayes` sampler: its settings, its initial design, and the stages of one proposal."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core import search
from jaxbo.core.problem import Problem
from jaxbo.core.search import Proposal, Sampler, select_point
from jaxbo.core.trials import DONE, EMPTY, KeyOffset, Trials
from jaxbo.gp.acquisitions import EI, PI, UCB, Acquisition, Thompson
from jaxbo.gp.kernels import Kernel, Matern52
from jaxbo.gp.model import Model, Setting, check_kernel, parse_setting
from jaxbo.numerics.minimizers import OptaxMinimizer, compute_optimizer_key
from jaxbo.numerics.sampling import check_count, compute_latin_cell, draw_uniform
from jaxbo.numerics.trace_keys import compute_trace_key, wrap_uncached
from jaxbo.runtime.workload import Workload
from jaxbo.samplers.bayes import maximizer
from jaxbo.samplers.bayes.batches import MAX_MONTE_CARLO_BATCH, BatchSelector
from jaxbo.samplers.bayes.maximizer import GLOBAL_COUNT, LOCAL_COUNT, START_COUNT
from jaxbo.samplers.bayes.observations import MAX_MODELLED_ROWS
from jaxbo.samplers.bayes.surrogate import Surrogate, Utility, WarmStart, fit_surrogate
from jaxbo.samplers.bayes.transforms import convert_to_features, get_feature_columns

_DESIGN_SIZE_RANGE = (6, 10)
_DESIGN_WIDTH = 0.8  # The initial design avoids the faces of the cube, since users give generous ranges.
_DESIGN_CANDIDATES, _FALLBACK_COUNT = 64, 3
_DRAW_COUNT = GLOBAL_COUNT + 2 * LOCAL_COUNT


class Memory(NamedTuple):
    """The state between proposals. Journals hash the field names."""

    start: WarmStart
    design: Any  # The memory of the sampler of the initial design.


@dataclass(frozen=True, kw_only=True)
class Bayes:
    """Refit a Gaussian process before each trial, and propose the point of highest expected improvement.

    The model sees the unit cube and warped scores of unit variance, so hyperparameters are in those units.

    Args:
        initial: the number of trials, including earlier and pending ones, before the model is used. By
            default it is the parameter count plus two for each goal, clipped to between 6 and 10.
        design: the sampler of those trials, such as `Sobol()`; by default the centre and a Latin hypercube.
        kernel: the kernel of the score's model, from `jaxbo.kernels`. Limits always use the default.
        noise: the noise variance, which is learned. A number is its initial value, unless it is `Fixed`.
        acquisition: one of `jaxbo.acquisitions`, or a function that returns the log utility of a point from
            its posterior mean, its standard deviation and the incumbent mean.
        fit_optimizer, acquisition_optimizer: optax optimisers that take `optimizer_steps` steps, and replace
            Newton's method and BFGS respectively.
    """

    initial: int | None = None
    design: Sampler | None = None
    kernel: Kernel = field(default_factory=Matern52)
    noise: Setting = None
    acquisition: Acquisition | UCB | Thompson = field(default_factory=EI)
    fit_optimizer: Any = None
    acquisition_optimizer: Any = None
    optimizer_steps: int = 100

    def __post_init__(self) -> None:
        if self.initial is not None:
            check_count("initial", self.initial)
        check_kernel(self.kernel)
        vars(self).update(noise=parse_setting("noise", self.noise))
        for optimizer in (self.fit_optimizer, self.acquisition_optimizer):
            OptaxMinimizer.create_from_settings(optimizer, self.optimizer_steps)
        design, acquisition = self.design, self.acquisition
        if design is not None:
            search.check_sampler(design, "design")
        if hasattr(design, "budgets"):
            raise ValueError(f"design must be a sampler without budgets, such as Sobol(), got {design!r}")
        is_function = callable(acquisition) or hasattr(acquisition, "bind_result_count")
        if isinstance(acquisition, type) or not (is_function or isinstance(acquisition, Thompson)):
            raise ValueError(
                f"acquisition must be a function or an instance such as EI(), got {acquisition!r}"
            )

    def _build_models(self, problem: Problem) -> tuple[Model, Model]:
        """Return the model of each goal and the model of each limit."""
        inputs = problem.space.dimensions, get_feature_columns(problem.space.cube)
        return Model(self.kernel, self.noise, *inputs), Model(Matern52(), None, *inputs)

    def compute_program_key(self, problem: Problem) -> Hashable:
        """Return the settings, with each that may hold a user's code replaced by its trace."""
        return search.create_field_key(
            self,
            design=search.compute_program_key(self.design, problem),
            kernel=_compute_kernel_key(self._build_models(problem)[0]),
            acquisition=_compute_acquisition_key(self.acquisition),
            fit_optimizer=compute_optimizer_key(self.fit_optimizer),
            acquisition_optimizer=compute_optimizer_key(self.acquisition_optimizer),
        )

    def init(self, problem: Problem) -> Memory:
        """Validate the settings against `problem`, and return the initial memory."""
        if self.acquisition != EI():
            hint = "omit it to use expected hypervolume improvement"
            problem.check_single_goal(f"acquisition={self.acquisition!r}", hint)
        models, cube = self._build_models(problem), problem.space.cube
        goal_prior, limit_prior = (model.build_prior() for model in models)
        test_points = np.random.default_rng(0).random((32, cube.dimensions))
        models[0].check_covariance(goal_prior, convert_to_features(cube, test_points))
        logs = (goal_prior.start,) * len(problem.goals) + (limit_prior.start,) * len(problem.limits)
        design = search.init_memory(self.design, problem, self._get_design_size(problem))
        return Memory(WarmStart(logs, np.zeros(())), design)

    def estimate_workload(self, problem: Problem, capacity: int, batch_size: int) -> Workload:
        """Return the size of one proposal. The coefficients are fitted to measured times, to about 30%."""
        row_count, model_count = min(capacity, MAX_MODELLED_ROWS), len(problem.goals) + len(problem.limits)
        single = Workload(row_count * (500 * row_count + 1500 * problem.space.dimensions + 150_000), 800)
        if problem.pareto_goals or batch_size <= MAX_MONTE_CARLO_BATCH:
            return single.repeat(model_count * (1 + batch_size) / 2)  # One fit, and a maximisation per trial.
        return single.repeat(model_count * (1.5 + batch_size / 128))  # One maximisation, then sampling.

    def propose(
        self, memory: Memory, key: Array, problem: Problem, trials: Trials
    ) -> tuple[Memory, Proposal]:
        """Propose the next point of the initial design, or once there is data, the acquisition's maxima."""
        if self.design is not None or isinstance(self.acquisition, Thompson) or problem.pareto_goals:
            memory, batch = self.propose_batch(memory, key, problem, trials, 1)
            return memory, jax.tree.map(lambda field: field[0], batch)
        cube, draws = problem.space.cube, trials.draw_points(key, _DRAW_COUNT)

        def propose_from_model() -> tuple[Memory, Proposal]:
            fitted, surrogate = self._fit_surrogate(memory, key, problem, trials)
            utility = surrogate.build_single_utility(self._get_acquisition(trials), cube, trials)
            return fitted, self._propose_maxima(surrogate, utility, key, problem, trials, draws)

        def propose_from_design() -> tuple[Memory, Proposal]:
            count = GLOBAL_COUNT + LOCAL_COUNT + START_COUNT  # Both branches must return the same shape.
            return memory, self._propose_latin(key, problem, trials, draws[:count])

        return lax.cond(self._has_enough_data(problem, trials), propose_from_model, propose_from_design)

    def propose_batch(
        self, memory: Memory, key: Array, problem: Problem, trials: Trials, size: int
    ) -> tuple[Memory, Proposal]:
        """Propose `size` trials from one fit, each followed by random fallbacks in case it is unavailable.

        For one goal, up to 16 maximise a Monte Carlo acquisition such as qEI, and more are Thompson samples.
        """

        def select_from_model() -> tuple[Memory, Array, Array]:
            fitted, surrogate = self._fit_surrogate(memory, key, problem, trials)

            def select_maximum(utility: Utility, table: Trials, centres: Array | None = None) -> Array:
                draws = table.draw_points(key, _DRAW_COUNT)
                proposal = self._propose_maxima(surrogate, utility, key, problem, table, draws, centres)
                return select_point(problem, table, proposal, key)[0]

            selector = BatchSelector(surrogate, select_maximum, key, problem, trials, size)
            acquisition, is_thompson = self._get_acquisition(trials), isinstance(self.acquisition, Thompson)
            if problem.pareto_goals:
                points = selector.select_by_hypervolume()
            elif 1 < size <= MAX_MONTE_CARLO_BATCH and not is_thompson:
                points = selector.select_by_monte_carlo(acquisition)
            else:
                utility = surrogate.build_single_utility(acquisition, problem.space.cube, trials)
                point = select_maximum(utility, trials)
                points = selector.select_by_thompson(point) if size > 1 or is_thompson else point[None]
            return fitted, points, surrogate.best_row

        def add_design_point(carry: tuple[Any, Trials], _: None) -> tuple[tuple[Any, Trials], Array]:
            """Return the next point of the initial design, or NaN once the design is exhausted."""
            design, table = carry
            if self.design is None:
                draws = table.draw_points(key, _DESIGN_CANDIDATES)
                proposal = self._propose_latin(key, problem, table, draws)
            else:
                design, proposal = self.design.propose(design, key, problem, table)
            point, found = select_point(problem, table, proposal, key, self.design)
            return (design, table.append_pending(problem.space.cube, point)), jnp.where(found, point, jnp.nan)

        def select_from_design() -> tuple[Memory, Array, Array]:
            (design, _), points = lax.scan(add_design_point, (memory.design, trials), length=size)
            return memory._replace(design=design), points, trials.find_best_row()

        has_data = self._has_enough_data(problem, trials)
        memory, points, row = lax.cond(has_data, select_from_model, select_from_design)
        shape = size, _FALLBACK_COUNT, points.shape[1]
        fallbacks = draw_uniform(key + KeyOffset.FALLBACKS, shape, trials.used)
        candidates = jnp.concatenate([points[:, None], fallbacks], axis=1)
        preference = jnp.tile(-jnp.arange(_FALLBACK_COUNT + 1, dtype=points.dtype), (size, 1))
        return memory, Proposal(candidates, preference, jnp.full(size, row), jnp.ones(size, points.dtype))

    def _get_design_size(self, problem: Problem) -> int:
        default = (problem.space.dimensions + 2) * len(problem.goals)
        return self.initial or int(np.clip(default, *_DESIGN_SIZE_RANGE))

    def _propose_latin(self, key: Array, problem: Problem, trials: Trials, draws: Array) -> Proposal:
        """Propose uniform `draws`, with the first replaced by the centre and later by a Latin hypercube."""
        size = self._get_design_size(problem)
        latin = (compute_latin_cell(key, trials.used, size, draws.shape[1]) + draws) / size
        shrunk = 0.5 + (latin - 0.5) * _DESIGN_WIDTH * (trials.used > 0)
        design = jnp.where(problem.space.cube.axes.unordered, latin, shrunk)
        is_replaced = (jnp.arange(len(draws))[:, None] == 0) & (trials.used < size)
        return Proposal.create_from_ranked(jnp.where(is_replaced, design, draws), trials)

    def _has_enough_data(self, problem: Problem, trials: Trials) -> Array:
        """Return whether the design is complete and two results differ; otherwise a fit favours corners."""
        is_done = trials.status == DONE
        varies = jnp.any(is_done & (trials.scores < trials.scores.max()))
        if problem.pareto_goals:
            varies = jnp.any(is_done[:, None] & (trials.goals != trials.goals[is_done.argmax()]))
        if trials.slacks.shape[1]:
            max_slacks = jnp.max(jnp.where(is_done[:, None], trials.slacks, -np.inf), axis=0)
            # A limit gives a direction only if some trial violates it.
            slack_varies = jnp.any(is_done[:, None] & (trials.slacks < jnp.minimum(max_slacks, 0.0)))
            varies = (varies & trials.feasible.any()) | slack_varies
        return varies & (jnp.sum(trials.status != EMPTY) >= self._get_design_size(problem))

    def _get_acquisition(self, trials: Trials) -> Acquisition:
        """Return the current acquisition function. For Thompson sampling, EI places the candidates."""
        acquisition: Any = EI() if isinstance(self.acquisition, Thompson) else self.acquisition
        if hasattr(acquisition, "bind_result_count"):
            acquisition = wrap_uncached(acquisition.bind_result_count)(jnp.sum(trials.status == DONE))
        return acquisition if type(acquisition) in (EI, PI) else wrap_uncached(acquisition)

    def _fit_surrogate(self, memory: Memory, key: Array, problem: Problem, trials: Trials) -> tuple:
        models = self._build_models(problem)
        optimizer = OptaxMinimizer.create_from_settings(self.fit_optimizer, self.optimizer_steps)
        start, surrogate = fit_surrogate(models, optimizer, memory.start, key, problem, trials)
        return memory._replace(start=start), surrogate

    def _propose_maxima(
        self,
        surrogate: Surrogate,
        utility: Utility,
        key: Array,
        problem: Problem,
        trials: Trials,
        draws: Array,
        centres: Array | None = None,
    ) -> Proposal:
        """Maximise from candidates that are uniform or near `centres`; by default, in the trust region."""
        optimizer = OptaxMinimizer.create_from_settings(self.acquisition_optimizer, self.optimizer_steps)
        cube, bounds = problem.space.cube, maximizer.UNIT_BOUNDS
        if centres is None:
            bounds = maximizer.compute_trust_region(cube, trials, surrogate.best_row)
            centres = trials.points[surrogate.best_row]
        candidates = maximizer.generate_candidates(cube, centres, draws, GLOBAL_COUNT)
        if problem.small_region:
            spread = problem.draw_feasible(trials, key, GLOBAL_COUNT)
            local = problem.draw_feasible(trials, key, LOCAL_COUNT, 1, centres)
            is_allowed = problem.is_allowed(cube.snap_points(jnp.clip(candidates, *bounds)))
            candidates = jnp.where(is_allowed[:, None], candidates, jnp.concatenate([spread, local]))
        rated = maximizer.maximize_utility(
            utility, problem, trials, candidates, surrogate.step_sizes, optimizer, bounds
        )
        return Proposal(*rated, surrogate.best_row)


def _compute_kernel_key(model: Model) -> Hashable:
    """Return a key of the covariance and priors that `model.kernel` now gives; a built-in is its own key."""
    if model.kernel.is_built_in:
        return model.kernel
    prior = model.build_prior()
    points = np.zeros((2, len(model.input_indices or ()) or model.input_count))

    def evaluate_kernel(hyperparameters: Array, points: Array) -> Any:
        covariance = model.compute_covariance(hyperparameters, points, points)
        return covariance, model.compute_variance(hyperparameters, points)

    # A search reads the names of lengthscales, and fits a radial kernel differently.
    structure = tuple(model.unpack_hyperparameters(np.exp(prior.start))), model.kernel.is_radial
    return structure, np.stack(prior).tobytes(), compute_trace_key(evaluate_kernel, prior.start, points)


def _compute_acquisition_key(acquisition: Any) -> Hashable:
    """Return a key of the function that `acquisition` now is, after any number of results."""
    is_constant_ucb = type(acquisition) is UCB and not callable(acquisition.kappa)
    if type(acquisition) in (EI, PI) or isinstance(acquisition, Thompson) or is_constant_ucb:
        return acquisition

    def evaluate_acquisition(count: Array, *moments: Array) -> Array:
        is_scheduled = hasattr(acquisition, "bind_result_count")
        return (acquisition.bind_result_count(count) if is_scheduled else acquisition)(*moments)

    return compute_trace_key(evaluate_acquisition, np.int64(1), np.zeros(2), np.ones(2), np.float64(0))
