"""Analysis of finished trials: a regression in their own units, and the importance of each parameter."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.trials import DONE, Trials
from jaxbo.gp.standalone.regression import GP, FittedGP
from jaxbo.runtime.devices import use_host_device
from jaxbo.samplers.bayes.observations import MAX_MODELLED_ROWS, build_observations
from jaxbo.samplers.bayes.transforms import convert_to_features
from jaxbo.space.space import UnitCube

_SAMPLE_COUNT_RANGE, _TOTAL_SAMPLE_COUNT = (256, 2048), 2**17  # For each parameter, and for all of them.
_MIN_TRIALS = 20


class CubeRegression(NamedTuple):
    """A Gaussian process over the unit cube, on the host. Unlike the sampler's, it models unwarped values."""

    cube: UnitCube
    fitted: FittedGP
    unit: float  # The values are divided by this before the fit.

    @classmethod
    def fit(
        cls, cube: UnitCube, points: np.ndarray, values: np.ndarray, errors: np.ndarray | None = None
    ) -> "CubeRegression":
        """Fit to `values` with standard `errors` at `points`, or to a fixed random sample of very many."""
        rows, unit = np.random.default_rng(0).permutation(len(points))[:MAX_MODELLED_ROWS], abs(values).max()
        standard_error = 0.0 if errors is None else errors[rows] / unit
        features = convert_to_features(cube, cube.snap_points(points[rows]))
        with use_host_device():
            return cls(cube, GP().fit(features, values[rows] / unit, standard_error=standard_error), unit)

    def predict(self, points: np.ndarray) -> np.ndarray:
        """Return the means and the standard deviations at `points`, in shape (2, points)."""
        features = convert_to_features(self.cube, self.cube.snap_points(points))
        with use_host_device():
            return self.unit * np.stack(self.fitted.predict(features))


def fit_score_model(problem: Problem, trials: Trials) -> tuple[Trials, np.ndarray, CubeRegression]:
    """Return the table at one budget, its rows without failures or penalties, and a model of their scores.

    The budget is the highest that has enough results, or else the one with the most.
    """
    budgets, counts = np.unique(trials.budgets[trials.status == DONE], return_counts=True)
    if not len(budgets):
        raise ValueError(
            "a model of the scores requires results, but no trial has succeeded; run more trials"
        )
    trials = trials.filter_by_budget(budgets[counts >= min(_MIN_TRIALS, counts.max())].max())
    with use_host_device():
        observations = jax.device_get(jax.jit(build_observations, static_argnums=0)(problem, trials))
    rows = observations.rows[observations.goals[0].observed]
    scores = trials.scores[rows]
    if scores.min() == scores.max():
        raise ValueError(
            f"a model of the scores requires distinct values, but all {len(rows)} usable trials have the "
            "same value; run more trials, or widen the ranges"
        )
    model = CubeRegression.fit(problem.space.cube, trials.points[rows], scores, trials.errors[rows])
    return trials, rows, model


def compute_importances(problem: Problem, trials: Trials) -> dict[str, float]:
    """Return importances that sum to one, by parameter name, from a NumPy table of any sampler's trials.

    They are the total-effect Sobol indices (Jansen's estimator) of a Gaussian process fitted to the scores:
    the change in the score when only that parameter is resampled, over the whole allowed space. They thus
    include interactions. Failures and penalties are excluded, and limits are ignored.
    """
    space, generator = problem.space, np.random.default_rng(1)
    trials, rows, model = fit_score_model(problem, trials)

    def predict_mean(points: np.ndarray) -> np.ndarray:
        return model.predict(points)[0] / model.unit

    def is_allowed(points: np.ndarray) -> np.ndarray:
        return problem.is_allowed_on_host(space.cube.snap_points(points))

    count = int(np.clip(_TOTAL_SAMPLE_COUNT // len(space.names), *_SAMPLE_COUNT_RANGE))
    base, resampled = generator.random((2, count, space.dimensions))
    if is_allowed(base).mean() < 0.1:  # In a small feasible region, the trials are known to be allowed.
        base, resampled = trials.points[generator.choice(rows, (2, count))]
    base_means, base_allowed, effects = predict_mean(base), is_allowed(base), []
    for columns in space.columns:
        moved = base.copy()
        moved[:, columns] = resampled[:, columns]
        changes = (predict_mean(moved) - base_means)[base_allowed & is_allowed(moved)]
        effects.append(np.sum(changes**2) / max(len(changes), 1))
    if not sum(effects):
        raise ValueError(
            "importances are undefined: where lets no parameter change alone; relax the constraint"
        )
    return {name: float(effect / sum(effects)) for name, effect in zip(space.names, effects, strict=True)}
