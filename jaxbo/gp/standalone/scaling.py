"""Scaling the priors of a standalone fit to its data.

The priors of built-in kernels follow the range of each input and the variance of the outputs. The units of a
user-defined kernel's hyperparameters are unknown, so a grid search on a few rows finds their magnitudes. A
similar search refines a period.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxbo.gp.kernels import Stationary, build_variance_prior
from jaxbo.gp.model import Fixed, Hyperparameters, Kernel, Model, Prior, Setting, map_leaves
from jaxbo.gp.standalone.programs import run_program
from jaxbo.gp.standalone.solver import Table
from jaxbo.gp.standalone.traced_kernel import check_pairwise_kernel, has_user_code, trace_model
from jaxbo.runtime.devices import Device, use_device

# In log units, beyond the bounds of `Bayes`: a data set may be denser and less noisy than a few trials.
_BOUND_WIDENING = 5.0
_MAX_VARIANCE_RATIO = 25.0  # A row whose variance exceeds the most precise row's by more sets no scale.
_VARIANCE_RATIO_RANGE = 1e-8, 30.0  # Of the data to a kernel whose variance is constant.
_DIFFERENCE_STEP = 1e-4
_PERIOD_RANGE = 1.75  # A factor of 2 would include twice a correct start, which fits equally well.
_MAX_PERIOD_CANDIDATES = 2000
_SCAN_ROW_COUNT = 64
_SCAN_STEPS = np.outer([0.5, 1, 2, 3, 4.5, 6, 8, 10, 12, 14, 17, 20, 24, 28, 34, 40], [-1, 1]).ravel()
_SHIFT_PENALTY = 0.02  # Nats for each unit of a log hyperparameter, so that an irrelevant one does not move.
_NOISE_RATIOS = np.logspace(-12, 2, 29)[:, None]  # To the kernel's mean variance.


class DataScale(NamedTuple):
    """The location and spread of the rows that are informative about the function."""

    rows: np.ndarray  # Their indices.
    spans: np.ndarray  # The range of each input; one if the input is constant.
    mean: float
    variance: float


def _select_informative_rows(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the indices of the rows whose standard error is not far above the function's variation.

    That variation is the maximum-likelihood variance v of the random-effects model y ~ N(mean, v + error²).
    """
    error_variances = errors**2
    if error_variances.max() <= _MAX_VARIANCE_RATIO * error_variances.min() or not np.ptp(values):
        return np.arange(len(values))

    def compute_deviance(variance: float) -> float:
        weights = 1.0 / (variance + error_variances)
        residuals = values - np.average(values, weights=weights)
        return weights @ residuals**2 - np.log(weights).sum()

    gaps = np.diff(np.unique(values))
    deviations = np.geomspace(max(gaps.min() / 10, 1e-140), max(gaps.sum(), 1e-140), 64)
    with np.errstate(over="ignore"):
        totals = min(deviations**2, key=compute_deviance) + error_variances
    return np.flatnonzero(totals <= _MAX_VARIANCE_RATIO * totals.min())


def measure_scale(table: Table) -> DataScale:
    """Return the scale of `table`, ignoring rows with a huge standard error."""
    rows = _select_informative_rows(table.values, table.errors)
    if not np.ptp(table.values[rows]):  # Such as one exact row: the next most precise ones show the scale.
        others = np.flatnonzero(table.values != table.values[rows[0]])
        if len(others) > 1:
            selected = _select_informative_rows(table.values[others], table.errors[others])
            rows = np.union1d(rows, others[selected])
    values, spans = table.values[rows], np.ptp(table.points[rows], axis=0)
    variance = values.var() if np.ptp(values) else 1.0
    return DataScale(rows, np.where(spans > 0, spans, 1.0), values.mean(), variance)


def _build_scaled_prior(model: Model, scale: DataScale) -> Prior:
    """Return the prior of `model` for data of this `scale`, centred on any start that the user gave."""
    prior = model.build_prior(np.float64, scale.spans, scale.variance)
    return prior._replace(lower=prior.lower - _BOUND_WIDENING, upper=prior.upper + _BOUND_WIDENING)


def _drop_start(setting: Setting) -> Setting:
    return setting if isinstance(setting, Fixed) else None


def _drop_starts(kernel: Kernel) -> Kernel:
    if not (kernel.is_built_in and isinstance(kernel, Stationary)):
        return kernel
    return replace(kernel, lengthscale=_drop_start(kernel.lengthscale), variance=_drop_start(kernel.variance))


def _compute_profile_loss(covariance: np.ndarray, table: Table, fit_amplitude: bool) -> tuple[float, float]:
    """Return the negative log likelihood at the best mean and noise, and the factor on `covariance`.

    That factor is the most likely one if `fit_amplitude`, and otherwise one.
    """
    variance = np.mean(np.diagonal(covariance))
    if not (np.isfinite(covariance).all() and 1e-250 < variance < 1e250):
        return np.inf, 1.0
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / variance)
    if eigenvalues[0] < -1e-8:
        return np.inf, 1.0
    noise = _NOISE_RATIOS if fit_amplitude else _NOISE_RATIOS * table.values.var() / variance
    spectra = np.maximum(eigenvalues, 1e-14) + noise
    values, ones = table.values @ eigenvectors, eigenvectors.sum(axis=0)
    means = np.sum(values * ones / spectra, axis=1) / np.sum(ones * ones / spectra, axis=1)
    misfits = np.mean((values - means[:, None] * ones) ** 2 / spectra, axis=1)
    amplitudes = misfits if fit_amplitude else np.full_like(misfits, variance)
    losses = 0.5 * np.sum(np.log(amplitudes[:, None] * spectra) + (misfits / amplitudes)[:, None], axis=1)
    best = np.argmin(np.nan_to_num(losses, nan=np.inf))
    return np.nan_to_num(losses[best], nan=np.inf), amplitudes[best] / variance


def _search_line(compute_loss: Callable, start: np.ndarray, steps: np.ndarray, direction: Any) -> np.ndarray:
    """Return the point of lowest loss among `start` and `start + step * direction` for each of `steps`."""
    return min([start, *(start + np.outer(steps, direction))], key=compute_loss)


class _ScaleSearch(NamedTuple):
    """Finds the order of magnitude of the hyperparameters of a traced model, on the host."""

    model: Model
    sample: Table  # Up to `_SCAN_ROW_COUNT` informative rows.
    scale: DataScale
    device: Device

    def compute_covariance(self, log_values: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the prior covariance of `points`. They are padded, so that all calls share one program."""
        count, padded = len(points), np.resize(points, (_SCAN_ROW_COUNT, points.shape[1]))
        arguments = np.exp(log_values), padded, padded
        return run_program(Model.compute_covariance, self.model, self.device, *arguments)[:count, :count]

    def find_scales(self, start: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Return log hyperparameters that suit the data, moving from `start` only along `axes`.

        The likelihood is flat where a scale is far off, so this scans a wide grid and uses no gradient.
        """
        candidates = start, self._convert_units(start, axes)
        return min((self._scan_scales(candidate, axes) for candidate in candidates), key=self._compute_loss)

    def scan_periods(self, log_values: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Return `log_values` with the period on each row of `axes` at its most likely nearby value."""
        compute_loss = partial(self._compute_loss, fit_amplitude=True)
        for axis in axes:
            # Peaks of the likelihood are about one cycle over the range of the input apart.
            cycle_count = self.scale.spans.max() / np.exp(log_values @ axis)
            count = int(np.clip(8 * cycle_count, 16, _MAX_PERIOD_CANDIDATES))
            steps = np.log(_PERIOD_RANGE) * np.linspace(-1, 1, count)
            log_values = _search_line(compute_loss, log_values, steps, axis)
        return log_values

    def _compute_loss(self, log_values: np.ndarray, fit_amplitude: bool = False) -> float:
        covariance = self.compute_covariance(log_values, self.sample.points)
        return _compute_profile_loss(covariance, self.sample, fit_amplitude)[0]

    def _solve_direction(self, change: np.ndarray, log_values: np.ndarray, axes: Any, points: Any) -> Any:
        """Return the direction along `axes` in which the covariance's derivative is closest to `change`."""
        compute, steps = self.compute_covariance, _DIFFERENCE_STEP * axes
        slopes = [compute(log_values + step, points) - compute(log_values - step, points) for step in steps]
        jacobian = np.reshape(slopes, (len(axes), -1)).T / (2 * _DIFFERENCE_STEP)
        if not (np.isfinite(jacobian).all() and np.isfinite(change).all()):
            return np.zeros_like(log_values)
        return np.linalg.lstsq(jacobian, change.ravel(), rcond=1e-9)[0] @ axes

    def _convert_units(self, log_values: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Return `log_values` in the data's units, assuming that they suit data of unit scale."""
        spans, points = self.scale.spans, self.sample.points
        compute, unit_points = partial(self.compute_covariance, log_values), points * (1 / spans)
        # Dimensional analysis: the change in the hyperparameters that offsets a change in each unit.
        change = np.log(self.scale.variance) * compute(unit_points)
        for span, step in zip(spans, _DIFFERENCE_STEP * np.eye(len(spans)), strict=True):
            slope = compute(points * (np.exp(step) / spans)) - compute(points * (np.exp(-step) / spans))
            change = change - np.log(span) * slope / (2 * _DIFFERENCE_STEP)
        return log_values + self._solve_direction(change, log_values, axes, unit_points)

    def _scan_scales(self, start: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Find the kernel's shape at the best amplitude, then the hyperparameters with that amplitude."""
        log_values = self._scan_directions(start, [axes.sum(axis=0), *axes], fit_amplitude=True)
        covariance = self.compute_covariance(log_values, self.sample.points)
        factor = _compute_profile_loss(covariance, self.sample, fit_amplitude=True)[1]
        direction = self._solve_direction(covariance, log_values, axes, self.sample.points)
        best = min(log_values, log_values + np.log(factor) * direction, key=self._compute_loss)
        return self._scan_directions(best, axes, fit_amplitude=False)

    def _scan_directions(self, start: np.ndarray, directions: Any, *, fit_amplitude: bool) -> np.ndarray:
        def compute_penalized_loss(log_values: np.ndarray) -> float:
            penalty = _SHIFT_PENALTY * abs(log_values - start).sum()
            return self._compute_loss(log_values, fit_amplitude) + penalty

        best = start
        for direction in directions:
            best = _search_line(compute_penalized_loss, best, _SCAN_STEPS, direction)
        return best


@dataclass(frozen=True)
class _Amplified(Kernel):
    """`kernel` times a learned "amplitude", for a kernel that has no hyperparameter for its variance."""

    kernel: Kernel

    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        return self.kernel.build_priors(spans, 1.0) | {"amplitude": build_variance_prior(None, variance)}

    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        return values["amplitude"] * self.kernel.compute_matrix(values, left, right)


def _needs_amplitude(search: _ScaleSearch, prior: Prior) -> bool:
    """Return whether the kernel's variance is far from the data's, and no hyperparameter changes it.

    A fit would then explain all the data as noise. A model without a free hyperparameter is left unchanged.
    """
    has_amplitude = "amplitude" in search.model.unpack_hyperparameters(prior.start)
    if has_amplitude or not has_user_code(search.model.kernel) or not prior.free_mask.any():
        return False
    variance, *shifted = (
        np.diagonal(search.compute_covariance(log_values, search.sample.points)).mean()
        for log_values in (prior.start, *(prior.start + np.eye(len(prior.start))))
    )
    lower, upper = _VARIANCE_RATIO_RANGE
    is_constant = variance > 0 and np.allclose(shifted, variance, rtol=1e-3, atol=0)
    return is_constant and not lower < search.scale.variance / variance < upper


def _build_rescaled_prior(model: Model, search: _ScaleSearch) -> Prior:
    """Return a prior that is centred on the data's scale, whatever starts `model` has. `Fixed` ones stay."""
    default_model = Model(map_leaves(_drop_starts, model.kernel), _drop_start(model.noise), model.input_count)
    prior = _build_scaled_prior(default_model, search.scale)
    indices = np.arange(len(prior.start))
    is_period = np.zeros(len(indices), bool)
    for name, index in search.model.unpack_hyperparameters(indices).items():
        is_period[index] = name.rpartition(".")[2] == "period"
    axes, is_free = np.eye(len(indices)), (prior.free_mask > 0) & (indices < indices[-1])
    # A wide scan of a period would find its aliases. Built-in kernels scale their own priors.
    period_axes = axes[is_free & is_period]
    scale_axes = axes[is_free & ~is_period & has_user_code(model.kernel)]
    if not np.ptp(search.sample.values):
        return prior
    with np.errstate(all="ignore"):
        log_values = search.scan_periods(prior.start, period_axes)
        log_values = search.find_scales(log_values, scale_axes) if len(scale_axes) else log_values
    shift = log_values - prior.start
    shifted = {name: getattr(prior, name) + shift for name in ("centre", "start", "lower", "upper")}
    return prior._replace(**shifted)


def prepare_model(
    source: Model, table: Table, scale: DataScale, check_points: np.ndarray, device: Device
) -> tuple[Model, list[Prior]]:
    """Trace `source`, validate its kernel at `check_points`, and scale its priors to `table`.

    Returns:
        The traced model, and a list of the prior around the user's starts and, if it differs, one that is
        centred on the data's scale.
    """
    model, prior = trace_model(source), _build_scaled_prior(source, scale)
    rows = np.random.default_rng(0).permutation(scale.rows)[:_SCAN_ROW_COUNT]
    search = _ScaleSearch(model, Table(*(column[rows] for column in table)), scale, device)
    with use_device(device):
        if not model.kernel.is_radial:
            matrix = search.compute_covariance(prior.start, check_points)
            check_pairwise_kernel(source, np.exp(prior.start), check_points, matrix)
            model.check_matrix(matrix)
        if np.ptp(table.values[scale.rows]) and _needs_amplitude(search, prior):
            amplified = replace(source, kernel=_Amplified(source.kernel))
            return prepare_model(amplified, table, scale, check_points, device)
        rescaled = _build_rescaled_prior(source, search)
    return model, [prior] if np.array_equal(rescaled.start, prior.start) else [prior, rescaled]
