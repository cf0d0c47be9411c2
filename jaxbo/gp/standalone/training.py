"""How `GP.fit` chooses a device and a solver and finds the hyperparameters, by the number of rows.

Up to `SUBSET_SIZE` rows, one program fits all rows from several starts. A larger table runs those starts on a
subset, and refines the best result on all rows: with the exact solver up to `MAX_EXACT_ROWS`, and with the
inducing-point solver above.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.gp import inference
from jaxbo.gp.inference import Data
from jaxbo.gp.model import Model, Prior
from jaxbo.gp.standalone.inducing_solver import OPERATIONS_PER_ROW, BlockedTable, InducingPrograms
from jaxbo.gp.standalone.programs import Program, limit_blas_threads
from jaxbo.gp.standalone.solver import (
    Evaluation,
    ExactSolver,
    FitSummary,
    Solver,
    Table,
    compile_exact_solver,
    evaluate_exact_likelihood,
    pad_indices,
    summarize_posterior,
)
from jaxbo.numerics.minimizers import Hessian, OptaxMinimizer, minimize_newton
from jaxbo.runtime.devices import Device, count_cores, get_cpu
from jaxbo.runtime.workload import DeviceChoice, choose_faster_device

SUBSET_SIZE = 1024
MAX_EXACT_ROWS = 10_000

_ROW_MULTIPLE = 32  # Tables are padded to a multiple of this, so that one more row seldom compiles anything.
_START_COUNT = 3
_CLUSTER_COUNT = 4  # Together they hold a quarter of a subset.
# Newton's method stops when its next step would gain less than this many nats.
_SMALL_TABLE_TOLERANCE, _SEARCH_TOLERANCE, _REFINEMENT_TOLERANCE = 1e-4, 0.3, 0.5
_MAX_EVALUATIONS = 100
# On noise-free data the likelihood rises until the covariance cannot be factored. Steps along that boundary
# change no prediction, so the search ends after this many have crossed it.
_MAX_FAILED_STEPS = 2
_DAMPING_WEIGHT = 0.1  # The Hessian of a large table is reliable enough for nearly undamped steps.
# The priors suit a few trials. On a large, smooth table they would hold the variance and the lengthscales far
# below their most likely values, which raises the test error by about a fifth.
_PRIOR_WIDENING = 4.0
# The gain in log likelihood, plus half a nat for each hyperparameter, at which the user's starts are dropped.
_RESCALING_MARGIN = 2.0
_PROBE_COUNT = 32  # Rows at which the kernel's sensitivity to each input is measured.

# The cost model's constants are estimates, not measurements.
_TYPICAL_SEARCH_EVALUATIONS, _TYPICAL_REFINEMENT_EVALUATIONS = 40, 6
_CORE_THROUGHPUT = 1.2e10  # In float64 multiply-adds per second.
_MAX_USEFUL_CORES = 32
_GPU_EFFICIENCY = 0.7  # The fraction of its peak throughput that large matrix products reach.
_GPU_STARTUP_SECONDS = 6.0  # Compilation and the loading of cuBLAS and cuSOLVER, in excess of the CPU's.


def choose_fit_device(row_count: int) -> DeviceChoice:
    """Return the device on which `GP.fit` fits `row_count` rows, and the reason. It never uses a timing.

    A device that the user has requested takes precedence. Otherwise it is the fastest GPU if that should
    finish even a first fit, which compiles, sooner than the CPU. Up to `SUBSET_SIZE` rows it never should.
    """
    evaluation = 1.5 * row_count**3 if row_count <= MAX_EXACT_ROWS else row_count * OPERATIONS_PER_ROW
    search = _TYPICAL_SEARCH_EVALUATIONS * 1.5 * SUBSET_SIZE**3
    operations = search + _TYPICAL_REFINEMENT_EVALUATIONS * evaluation
    cpu_seconds = operations / (_CORE_THROUGHPUT * min(count_cores(), _MAX_USEFUL_CORES))
    device, reason = choose_faster_device(
        cpu_seconds if row_count > SUBSET_SIZE else 0.0,
        _GPU_STARTUP_SECONDS,
        lambda throughput: operations / (_GPU_EFFICIENCY * throughput),
    )
    return DeviceChoice(get_cpu() if device == "cpu" else device, reason)


def draw_subset(points: np.ndarray, size: int) -> np.ndarray:
    """Return `size` distinct row indices: clusters of nearest neighbours of random rows, then random rows.

    The clusters show how the function varies at the spacing of the whole table, which random rows alone would
    mistake for noise. The choice ignores the outputs, so the subset's marginal likelihood is a valid one.
    """
    generator, cluster_size = np.random.default_rng(1), size // (4 * _CLUSTER_COUNT)
    centres = points[generator.choice(len(points), _CLUSTER_COUNT)]
    distances = np.einsum("nd,nd->n", points, points) - 2.0 * centres @ points.T
    clusters = np.argpartition(distances, cluster_size - 1)[:, :cluster_size]
    candidates = np.append(clusters, generator.choice(len(points), size, replace=False))
    first_occurrences = np.sort(np.unique(candidates, return_index=True)[1])
    return candidates[first_occurrences[:size]]


class _Optimum(NamedTuple):
    loss: float
    summary: FitSummary
    next_start: Any = None  # The log hyperparameters after one more Newton step, which was not evaluated.
    solver: Any = None  # As in `Evaluation`.


@partial(jax.jit, static_argnums=(0, 1))
def _fit_small_table(model: Model, minimizer: OptaxMinimizer | None, prior: Prior, data: Data) -> FitSummary:
    """Fit from each start in one program, and return the best result."""

    def fit_from_start(index: Array) -> tuple[Array, FitSummary]:
        start = prior.start + index * prior.restart_step
        _, posterior = inference.fit_hyperparameters(
            model, prior, data, start, minimizer, _SMALL_TABLE_TOLERANCE, _MAX_EVALUATIONS
        )
        loss = inference.compute_loss(prior, jnp.log(posterior.hyperparameters), posterior, data)
        return loss, summarize_posterior(posterior, data)

    losses, summaries = lax.map(fit_from_start, jnp.arange(_START_COUNT))
    return jax.tree.map(lambda leaf: leaf[jnp.nanargmin(losses)], summaries)


_fit_with_optax = jax.jit(inference.fit_with_optax, static_argnums=(0, 1))


def _measure_increments(model: Model, hyperparameters: Array, points: Array, steps: Array) -> Array:
    """Return the prior variance of the function's change over each row of `steps`, averaged over `points`."""

    def measure_increment(point: Array, step: Array) -> Array:
        pair = jnp.stack([point, point + step])
        covariance = model.compute_covariance(hyperparameters, pair, pair)
        return covariance[0, 0] + covariance[1, 1] - 2.0 * covariance[0, 1]

    return jax.vmap(jax.vmap(measure_increment, (None, 0)), (0, None))(points, steps).mean(axis=0)


class Trainer(NamedTuple):
    """The inputs of one fit. Call `fit_solver` under `use_device(device)`."""

    model: Model
    # The second, if any, replaces the first if it fits clearly better, as when the user's starts are far from
    # the data's scale.
    priors: list[Prior]
    minimizer: OptaxMinimizer | None
    table: Table
    spans: np.ndarray  # The range of each input; one if the input is constant.
    device: Device

    def fit_solver(self) -> Solver:
        """Return the solver that suits the table, at the hyperparameters of highest posterior density."""
        row_count = len(self.table.values)
        if row_count > SUBSET_SIZE:
            with limit_blas_threads(self.device):
                return self._fit_inducing_solver() if row_count > MAX_EXACT_ROWS else self._fit_exact_solver()
        data = self._pad_table()
        compile_exact_solver(self.model, self.device, data)

        def fit_all_rows(prior: Prior) -> _Optimum:
            summary = jax.device_get(_fit_small_table(self.model, self.minimizer, prior, data))
            return _Optimum(-summary.log_likelihood, summary)

        _, optimum = self._choose_prior(fit_all_rows, widening=1.0)
        return ExactSolver.create_from_summary(self.model, optimum.summary, data, self.device)

    def _choose_prior(self, optimize: Callable[[Prior], _Optimum], widening: float) -> tuple[Prior, _Optimum]:
        """Return the prior that fits best, with `widening` times its deviation, and its optimum."""
        results = []
        for index, prior in enumerate(self.priors):
            prior = prior._replace(deviation=widening * prior.deviation)
            optimum = optimize(prior)
            margin = index * (_RESCALING_MARGIN + 0.5 * prior.free_mask.sum())
            score = float(optimum.summary.log_likelihood) - margin
            results.append((score if _is_valid_optimum(prior, optimum) else -np.inf, prior, optimum))
        _, prior, optimum = max(results, key=lambda result: result[0])
        return prior, self._check_optimum(prior, optimum)

    def _fit_exact_solver(self) -> Solver:
        subset, data = self._draw_subset(), self._pad_table()
        # Start every compilation before waiting for the first.
        self._compile_evaluation(subset)
        self._compile_evaluation(data)
        compile_exact_solver(self.model, self.device, data)
        prior, start = self._search_subset(subset)
        optimum = self._minimize_exact_loss(prior, data, start, _REFINEMENT_TOLERANCE)
        self._check_optimum(prior, optimum)
        return ExactSolver.create_from_summary(self.model, optimum.summary, data, self.device)

    def _fit_inducing_solver(self) -> Solver:
        subset, steps = self._draw_subset(), 0.01 * self.spans
        probes = subset.points[-_PROBE_COUNT:], np.diag(steps)
        self._compile_evaluation(subset)
        measure = Program(_measure_increments, self.model, self.device, self.priors[0].start, *probes)
        programs = InducingPrograms(self.model, self.device)
        prior, start = self._search_subset(subset)
        # For a Matérn or RBF kernel these are proportional to 1 / lengthscale.
        scales = np.sqrt(np.maximum(np.asarray(measure(np.exp(start), *probes)), 0.0)) / steps
        evaluate = partial(programs.evaluate_likelihood, BlockedTable.create_from_table(self.table, scales))
        return self._check_optimum(prior, _run_newton(evaluate, prior, start, _REFINEMENT_TOLERANCE)).solver

    def _pad_table(self) -> Data:
        return self.table.select_rows(pad_indices(np.arange(len(self.table.values)), _ROW_MULTIPLE))

    def _draw_subset(self) -> Data:
        points = (self.table.points - self.table.points[0]) / self.spans
        return self.table.select_rows(draw_subset(points, SUBSET_SIZE))

    def _compile_evaluation(self, data: Data) -> Program:
        return Program(evaluate_exact_likelihood, self.model, self.device, data, self.priors[0].start)

    def _search_subset(self, subset: Data) -> tuple[Prior, np.ndarray]:
        """Return the best prior for `subset`, and the best log hyperparameters under it."""

        def minimize_from_each_start(prior: Prior) -> _Optimum:
            starts = (prior.start + index * prior.restart_step for index in range(_START_COUNT))
            optima = [self._minimize_exact_loss(prior, subset, start, _SEARCH_TOLERANCE) for start in starts]
            return min(optima, key=lambda optimum: np.nan_to_num(optimum.loss, nan=np.inf))

        prior, best = self._choose_prior(minimize_from_each_start, _PRIOR_WIDENING)
        # A fixed noise returns to its value, in case the subset needed jitter.
        return prior, np.where(prior.free_mask > 0, best.next_start, prior.start)

    def _minimize_exact_loss(self, prior: Prior, data: Data, start: np.ndarray, tolerance: float) -> _Optimum:
        evaluate = partial(self._compile_evaluation(data), jax.device_put(data, self.device))
        if self.minimizer is None:
            return _run_newton(evaluate, prior, start, tolerance)
        start = np.asarray(_fit_with_optax(self.model, self.minimizer, prior, data, start))
        # Newton's method only adds jitter, if the covariance cannot be factored.
        return _run_newton(evaluate, prior, start, np.inf)._replace(next_start=start)

    def _check_optimum(self, prior: Prior, optimum: _Optimum) -> _Optimum:
        if not _is_valid_optimum(prior, optimum):
            raise ValueError(
                f"the covariance or its gradient is not finite for kernel={self.model.kernel}; "
                "keep the arguments of its square roots and its divisors away from zero"
            )
        return optimum


def _is_valid_optimum(prior: Prior, optimum: _Optimum) -> bool:
    """Return whether the loss is finite, and not only because the noise has reached its upper bound."""
    noise = np.asarray(optimum.summary.hyperparameters)[-1]
    return np.isfinite(optimum.loss) and np.log(noise) < prior.upper[-1] - 1


def _run_newton(evaluate: Callable[..., Evaluation], prior: Prior, start: Any, tolerance: float) -> _Optimum:
    """Minimise the loss in a loop on the host, so that the device compiles only `evaluate`."""
    has_succeeded, failed_step_count = False, 0

    def differentiate_loss(log_values: Any) -> tuple[Any, Any, Hessian, _Optimum]:
        nonlocal has_succeeded, failed_step_count
        summary, gradient, root, solver = evaluate(np.exp(log_values))
        log_likelihood, gradient, root = jax.device_get((summary.log_likelihood, gradient, root))
        gradient, hessian = inference.add_prior_derivatives(
            prior, log_values, gradient, root, _DAMPING_WEIGHT
        )
        loss: Any = inference.compute_prior_penalty(prior, log_values) - log_likelihood
        if np.isfinite(loss + gradient.sum()):
            has_succeeded = True
        else:
            loss, failed_step_count = np.nan, failed_step_count + has_succeeded
        if failed_step_count >= _MAX_FAILED_STEPS:
            gradient = 0.0 * gradient  # Newton's method stops at the next point that it accepts.
        return loss, gradient, hessian, _Optimum(loss, summary, solver=solver)

    next_start, optimum = minimize_newton(
        differentiate_loss,
        start,
        (prior.lower, prior.upper),
        recovery_step=prior.recovery_step,
        tolerance=tolerance,
        max_evaluations=_MAX_EVALUATIONS,
        xp=np,
    )
    return optimum._replace(next_start=next_start)
