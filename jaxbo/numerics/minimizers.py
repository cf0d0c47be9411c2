"""Three minimisers for box constraints, each of which compiles to a single loop.

`minimize_bfgs` maximises acquisition functions and `minimize_newton` fits hyperparameters. `OptaxMinimizer`
replaces either with a user's optax optimiser.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Scalar

from jaxbo.numerics.linalg import preserve_layout
from jaxbo.numerics.sampling import check_count
from jaxbo.numerics.trace_keys import bypass_trace_caches, compute_trace_key

_BFGS_INITIAL_STEP = 0.1
_BFGS_EPSILON = 1e-18
_NEWTON_MAX_STEP = 1.5
_NEWTON_BACKTRACKING_FACTOR = 0.35
_NEWTON_MIN_STEP_FRACTION = 0.02


class _BfgsState(NamedTuple):
    """Each array has a row for each start. Scalars are columns, so that they broadcast against vectors."""

    point: Array
    value: Array
    gradient: Array
    updates: Array  # (starts, evaluations, 2, dimensions): of the inverse Hessian, in units of `scale`.
    scale: Array
    has_curvature: Array
    step: Array
    is_done: Array
    evaluation_count: Array


def _compute_row_products(left: Array, right: Array) -> Array:
    return jnp.sum(left * right, axis=-1, keepdims=True)


def _apply_inverse_hessian(updates: Array, vectors: Array) -> Array:
    """Multiply by the identity plus u sᵀ + s uᵀ for each update, without forming a square matrix."""
    projections = _compute_row_products(updates, vectors[:, None, None])
    return vectors + jnp.sum(updates * projections[:, :, ::-1], axis=(1, 2))


def minimize_bfgs(
    function: Callable[[Float[Array, "m d"]], Float[Array, " m"]],
    starts: Float[Array, "m d"],
    upper: Float[Array, " d"],
    *,
    tolerance: float,
    max_evaluations: int,
) -> tuple[Float[Array, "m d"], Float[Array, " m"]]:
    """Minimise a row-wise `function` between zero and `upper`, and return each start's best point and value.

    This is projected BFGS, in the notation of Nocedal and Wright, chapter 6. The line search is part of the
    main loop, so `function` is compiled once and no start waits for another's backtracking. A point at which
    `function` is NaN or infinite is never accepted. `tolerance` is in the units of `function`.
    """

    def take_step(state: _BfgsState) -> _BfgsState:
        """Evaluate each start's step. Compute a new step where it improved, and shorten it elsewhere."""
        point = jnp.clip(state.point + state.step, 0.0, upper)
        value, compute_vjp = jax.vjp(function, point)
        (gradient,), value = compute_vjp(jnp.ones_like(value)), value[:, None]
        is_accepted = value < state.value
        s = point - state.point
        y = jnp.where(is_accepted & (s != 0), gradient - state.gradient, 0.0)
        sy, yy = _compute_row_products(s, y), _compute_row_products(y, y)
        is_convex = sy > 1e-8 * yy + _BFGS_EPSILON
        is_free = jnp.where(gradient > 0, point > 0, point < upper)
        projected = gradient * is_free

        # Until a start has measured a positive curvature, it takes gradient steps that grow threefold.
        length = jnp.maximum(3.0 * jnp.sqrt(_compute_row_products(s, s)), _BFGS_INITIAL_STEP)
        gradient_scale = length * lax.rsqrt(_compute_row_products(projected, projected) + _BFGS_EPSILON)
        scale = state.scale * jnp.where(is_accepted & ~is_convex, 3.0, 1.0)
        scale = jnp.where(state.has_curvature, scale, jnp.where(is_convex, sy / yy, gradient_scale))
        rho = jnp.where(is_convex, 1.0 / sy, 0.0)
        hy = _apply_inverse_hessian(state.updates, y)
        u = jnp.where(
            is_convex, rho * (0.5 * (1.0 / scale + rho * _compute_row_products(y, hy)) * s - hy), 0.0
        )
        update = jnp.stack([u, s], axis=1)
        updates = lax.dynamic_update_index_in_dim(state.updates, update, state.evaluation_count, 1)
        step = -scale * _apply_inverse_hessian(updates, projected) * is_free
        step = step / jnp.maximum(1.0, jnp.max(jnp.abs(step) / upper, axis=1, keepdims=True))

        has_converged = (state.value - value < tolerance) & (
            -_compute_row_products(projected, step) < 2.0 * tolerance
        )
        has_stalled = ~(jnp.abs(_compute_row_products(state.gradient, s)) > 0.1 * tolerance)
        return _BfgsState(
            point=jnp.where(is_accepted, point, state.point),
            value=jnp.where(is_accepted, value, state.value),
            gradient=jnp.where(is_accepted, gradient, state.gradient),
            updates=updates,
            scale=scale,
            has_curvature=state.has_curvature | is_convex,
            step=jnp.where(is_accepted, step, 0.3 * state.step),
            is_done=state.is_done | jnp.where(is_accepted, has_converged, has_stalled),
            evaluation_count=state.evaluation_count + 1,
        )

    start_count, dimensions = starts.shape
    zeros, all_false = jnp.zeros_like(starts), jnp.zeros((start_count, 1), bool)
    state = _BfgsState(
        point=starts,
        value=jnp.full((start_count, 1), np.inf, starts.dtype),
        gradient=zeros,
        updates=jnp.zeros((start_count, max_evaluations, 2, dimensions), starts.dtype),
        scale=jnp.ones((start_count, 1), starts.dtype),
        has_curvature=all_false,
        step=zeros,
        is_done=all_false,
        evaluation_count=jnp.array(0, np.int32),
    )
    state = lax.while_loop(
        lambda state: (state.evaluation_count < max_evaluations) & ~state.is_done.all(), take_step, state
    )
    return state.point, state.value[:, 0]


class Hessian(NamedTuple):
    """The matrix `diag(diagonal) + root @ root.T`, where `diagonal` is positive."""

    diagonal: Float[Array, " d"]
    root: Float[Array, "d n"]

    def apply_inverse(self, vector: Float[Array, " d"], xp: ModuleType = jnp) -> Float[Array, " d"]:
        """Return the inverse of this matrix times `vector`. `xp` is `jax.numpy` or `numpy`.

        Woodbury's identity is used if it leaves a smaller matrix to factor.
        """
        diagonal, root = self
        if len(root) <= root.shape[1]:
            return _solve_system(xp.inner(root, root) + np.eye(len(root), dtype=bool) * diagonal, vector, xp)
        scaled = root / diagonal[:, None]
        transposed = root.T if xp is np else preserve_layout(root.T)
        capacitance = transposed @ scaled + xp.eye(root.shape[1], dtype=root.dtype)
        return vector / diagonal - scaled @ _solve_system(capacitance, vector @ scaled, xp)


def _solve_system(matrix: Array, vector: Array, xp: ModuleType) -> Array:
    """Solve a positive definite system. A singular `matrix` gives NaN, which `minimize_newton` handles."""
    if xp is np:
        try:
            return xp.linalg.solve(matrix, vector)
        except np.linalg.LinAlgError:
            return np.nan * vector
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    vector = lax.linalg.triangular_solve(factor, vector, left_side=True, lower=True)
    return lax.linalg.triangular_solve(factor, vector, left_side=True, lower=True, transpose_a=True)


class _NewtonState(NamedTuple):
    point: Array
    value: Array
    step: Array
    step_fraction: Array
    evaluation_count: Array
    is_done: Array
    auxiliary: Any


def minimize_newton(
    function: Callable[[Array], tuple[Array, Array, Hessian, Any]],
    start: Float[Array, " d"],
    bounds: tuple[np.ndarray, np.ndarray],
    *,
    recovery_step: np.ndarray,
    tolerance: ArrayLike,
    max_evaluations: int,
    auxiliary_like: Any = None,
    xp: ModuleType = jnp,
) -> tuple[Float[Array, " d"], Any]:
    """Minimise an expensive `function` by Newton's method with backtracking.

    Args:
        function: returns a value, its gradient, a `Hessian` and any pytree of auxiliary results.
        bounds: the lower and the upper bounds.
        recovery_step: is added to a `start` at which `function` is NaN, until it is finite.
        tolerance: the search stops when the next step's predicted decrease is below this.
        auxiliary_like: a pytree with the shapes of the auxiliary results; not needed on the host.
        xp: with `numpy` the loop runs on the host and compiles nothing, so `function` need not be traceable.

    Returns:
        The point after that last, unevaluated step, which is the best start for a similar problem, and the
        auxiliary results from before it.
    """
    lower, upper = bounds

    def take_step(state: _NewtonState) -> _NewtonState:
        fraction = state.step_fraction
        point = xp.clip(state.point + fraction * state.step, lower, upper)
        value, gradient, hessian, auxiliary = function(point)
        is_free = xp.where(gradient > 0, point > lower, point < upper)
        gradient = gradient * is_free
        step = hessian._replace(root=hessian.root * is_free[:, None]).apply_inverse(-gradient, xp)
        decrease = -0.5 * xp.sum(gradient * step)
        step = step / xp.maximum(1.0, xp.max(xp.abs(step)) / _NEWTON_MAX_STEP)

        # A failed line search evaluates the best point again, so the state holds one auxiliary, not two.
        has_stalled = (fraction == 0) & (state.evaluation_count > 0)
        is_accepted = ((value < state.value) | has_stalled) & xp.isfinite(value + decrease)
        is_last = state.evaluation_count + 1 >= max_evaluations
        should_abort = is_last | (fraction < _NEWTON_MIN_STEP_FRACTION)
        reduced_fraction = xp.where(should_abort, 0.0, _NEWTON_BACKTRACKING_FACTOR * fraction)
        is_recovering = ~is_accepted & xp.isinf(state.value)
        return _NewtonState(
            point=xp.where(is_accepted | is_recovering, point, state.point),
            value=xp.where(is_accepted, value, state.value),
            step=xp.where(is_accepted, step * ~has_stalled, state.step),
            step_fraction=xp.where(is_accepted | is_recovering, 1.0, reduced_fraction),
            evaluation_count=state.evaluation_count + 1,
            is_done=xp.where(
                is_recovering, is_last, has_stalled | (is_accepted & (is_last | (decrease < tolerance)))
            ),
            auxiliary=auxiliary,
        )

    state = _NewtonState(
        point=start,
        value=xp.array(np.inf, start.dtype),
        step=xp.asarray(recovery_step, start.dtype),
        step_fraction=xp.array(0, start.dtype),
        evaluation_count=xp.array(0, np.int32),
        is_done=xp.array(False),
        auxiliary=jax.tree.map(xp.zeros_like, auxiliary_like),
    )
    if xp is np:
        with np.errstate(invalid="ignore", over="ignore"):
            while not state.is_done:
                state = take_step(state)
    else:
        state = lax.while_loop(lambda state: ~state.is_done, take_step, state)
    return xp.clip(state.point + state.step, lower, upper), state.auxiliary


@dataclass(frozen=True)
class OptaxMinimizer:
    """Runs an optax `optimizer` for `step_count` steps, projecting each step onto a box."""

    optimizer: Any
    step_count: int
    # From `compute_optimizer_key`, where this is a static argument: a schedule may read a mutable global.
    trace_key: Hashable = None

    @classmethod
    def create_from_settings(cls, optimizer: Any, step_count: int) -> "OptaxMinimizer | None":
        """Validate a user's settings. Without an `optimizer`, return `None` for the built-in method."""
        check_count("optimizer_steps", step_count)
        if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer must be an optax optimiser like optax.adam(0.1), got {optimizer!r}")
        return None if optimizer is None else cls(optimizer, step_count)

    def find_minimum(
        self, function: Callable[[Array], Array], start: Array, lower: ArrayLike, upper: ArrayLike
    ) -> tuple[Float[Array, " d"], Scalar]:
        """Return the best point evaluated and its value. Non-finite values and gradients are ignored."""
        import optax  # Slow to import.

        optimizer = optax.with_extra_args_support(self.optimizer)

        def evaluate_in_box(point: Array) -> Array:
            # Unlike jnp.clip, this keeps the full gradient at a bound.
            return function(jnp.where(point < lower, lower, jnp.where(point > upper, upper, point)))

        def take_step(_: Array, carry: tuple) -> tuple:
            point, state, best_point, best_value = carry
            value, gradient = jax.value_and_grad(function)(point)
            is_blocked = jnp.where(gradient > 0, point <= lower, point >= upper)
            gradient = jnp.where(jnp.isfinite(gradient) & ~is_blocked, gradient, 0.0)
            with bypass_trace_caches():
                step, state = optimizer.update(
                    gradient, state, point, value=value, grad=gradient, value_fn=evaluate_in_box
                )
            next_point = jnp.clip(point + jnp.nan_to_num(step), lower, upper).astype(point.dtype)
            best_point = jnp.where(value < best_value, point, best_point)
            return next_point, state, best_point, jnp.fmin(value, best_value)

        initial = start, optimizer.init(start), start, jnp.array(np.inf, start.dtype)
        return lax.fori_loop(0, self.step_count + 1, take_step, initial)[2:]


def compute_optimizer_key(optimizer: Any) -> Hashable:
    """Return a cache key of the steps that an optax `optimizer` now takes, or `None` without one."""
    if optimizer is None:
        return None
    find_minimum = OptaxMinimizer(optimizer, 1).find_minimum
    return compute_trace_key(lambda start: find_minimum(lambda x: x @ x, start, 0.0, 1.0), np.zeros(2))
