"""`GP` and `FittedGP`, the public interface of standalone Gaussian process regression."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxbo.gp.kernels import Matern52
from jaxbo.gp.model import Kernel, Model, Setting, check_kernel, parse_setting
from jaxbo.gp.standalone.inputs import InputSchema, read_observations
from jaxbo.gp.standalone.programs import run_with_cpu_fallback
from jaxbo.gp.standalone.scaling import measure_scale, prepare_model
from jaxbo.gp.standalone.solver import Solver, Table
from jaxbo.gp.standalone.traced_kernel import has_user_code
from jaxbo.gp.standalone.training import Trainer, choose_fit_device
from jaxbo.numerics.minimizers import OptaxMinimizer, compute_optimizer_key
from jaxbo.numerics.sampling import check_count
from jaxbo.runtime.devices import Device, get_cpu, get_requested_devices

_KERNEL_CHECK_ROWS = 32
_MAX_SAMPLE_POINTS = 10_000  # A joint draw factors their covariance.


@dataclass(frozen=True, eq=False, repr=False)
class FittedGP:
    """A Gaussian process that `GP.fit` has fitted. It predicts on the device that fitted it."""

    _solver: Solver
    _offset: float
    _schema: InputSchema
    _reference_points: np.ndarray  # Where an unpickled model must predict as this one does.

    def __reduce__(self) -> tuple:
        # A JAX array would be unpickled as float32.
        fields = jax.device_get(self._solver), self._offset, self._schema, self._reference_points
        is_traced = has_user_code(self._solver.model.kernel)
        return FittedGP, fields, self._predict_moments(self._reference_points) if is_traced else None

    def __setstate__(self, expected: np.ndarray) -> None:
        """Raise if a user-defined kernel, which unpickling traces again, has changed since the fit."""
        error = abs(self._predict_moments(self._reference_points) - expected).max()
        if not error <= 1e-4 * abs(expected).max():
            raise ValueError(
                f"kernel={self._solver.model.kernel} has changed since this model was fitted; "
                "restore its code and the values that it reads, or call fit again"
            )

    @property
    def log_likelihood(self) -> float:
        """The log marginal likelihood of the data."""
        return float(np.asarray(self._solver.summary.log_likelihood))

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The kernel's hyperparameters by name, the variance of the "noise", and the constant "mean"."""
        values, mean, _ = map(np.array, self._solver.summary)
        kernel_values = self._solver.model.unpack_hyperparameters(values)
        return kernel_values | {"noise": values[-1], "mean": mean + self._offset}

    def predict(self, x: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of the function at each row of `x`, without the noise."""
        mean, deviation = self._predict_moments(self._schema.encode_points(x))
        return mean + self._offset, deviation

    def sample(self, x: ArrayLike, count: int = 1, *, seed: int = 0) -> np.ndarray:
        """Return `count` joint draws of the function at up to 10,000 rows `x`, of shape (count, rows)."""
        points = self._schema.encode_points(x)
        if len(points) > _MAX_SAMPLE_POINTS:
            raise ValueError(
                f"x must have at most {_MAX_SAMPLE_POINTS:,} points for sample, got {len(points):,} points; "
                "pass fewer, or use predict"
            )
        normals = np.random.default_rng(seed).normal(size=(check_count("count", count), len(points)))
        return self._run_on_device(self._solver.draw_samples, points, normals) + self._offset

    def _predict_moments(self, points: np.ndarray) -> np.ndarray:
        return self._run_on_device(self._solver.predict_moments, points)

    def _run_on_device(self, method: Callable, *arguments: np.ndarray) -> np.ndarray:
        """Call a method of the solver on the requested device, or else on the one that holds its arrays."""
        mean = self._solver.summary.mean
        resident = mean.device if isinstance(mean, jax.Array) else get_cpu()
        device = (*get_requested_devices(), resident)[0]
        return run_with_cpu_fallback(partial(method, *arguments), device)


@dataclass(frozen=True)
class GP:
    """Gaussian process regression in your own units, from NumPy to NumPy, computed in float64.

    Args:
        kernel: the covariance function, from `jaxbo.kernels`.
        noise: the noise variance, which is learned. A number sets its starting value, and `Fixed(number)`
            holds it constant.
        optimizer: an optax optimiser that takes `optimizer_steps` steps instead of Newton's method. Above
            10,000 points it fits a subset, and Newton's method refines its result.

    Example:
        mean, deviation = GP().fit(x, y).predict(new_x)
    """

    kernel: Kernel = field(default_factory=Matern52)
    _: KW_ONLY
    noise: Setting = None
    optimizer: Any = None
    optimizer_steps: int = 100

    def __post_init__(self) -> None:
        check_kernel(self.kernel)
        OptaxMinimizer.create_from_settings(self.optimizer, self.optimizer_steps)
        vars(self).update(noise=parse_setting("noise", self.noise))

    def fit(self, x: ArrayLike, y: ArrayLike, *, standard_error: ArrayLike = 0.0) -> FittedGP:
        """Return a new model that is fitted to the inputs `x` and the outputs `y`.

        The model is exact up to 10,000 points; above that it uses inducing points and spatial blocks. A large
        fit runs on a GPU if that is faster, unless `jax.default_device` names another device.

        Args:
            x: of shape (points, inputs), or flat for one input. It may hold dates, times or durations, and it
                may be a table, whose columns later calls match by name.
            y: of shape (points,). A pandas `y` or `standard_error` is aligned with the index of `x`.
            standard_error: the known noise, for each point or for all, in addition to the learned noise.
        """
        schema = InputSchema.create_from_inputs(x)
        points = schema.encode_points(x)
        table = Table(points, *read_observations(x, y, standard_error, len(points)))
        scale = measure_scale(table)
        table = table._replace(values=table.values - scale.mean)
        check_points = points[scale.rows[:_KERNEL_CHECK_ROWS]]
        source = Model(schema.convert_durations(self.kernel), self.noise, points.shape[1])
        device = choose_fit_device(_KERNEL_CHECK_ROWS).device
        model, priors = prepare_model(source, table, scale, check_points, device)
        if scale.rows[0]:  # Kernels measure distances from the first row, which must not be a remote outlier.
            table = Table(*(np.roll(column, -scale.rows[0], axis=0) for column in table))
        key = compute_optimizer_key(self.optimizer)
        minimizer = OptaxMinimizer(self.optimizer, self.optimizer_steps, key) if key else None

        def fit_on_device(device: Device) -> Solver:
            solver = Trainer(model, priors, minimizer, table, scale.spans, device).fit_solver()
            return jax.device_get(solver) if device.platform == "cpu" else solver

        solver = run_with_cpu_fallback(fit_on_device, choose_fit_device(len(points)).device)
        # Between rows, where a prediction depends on the kernel even without noise.
        reference_points = 0.7 * check_points + 0.3 * np.roll(check_points, 1, axis=0)
        return FittedGP(solver, scale.mean, schema, reference_points)
