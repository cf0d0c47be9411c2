"""Dense linear algebra, arranged so that matrix products do most of the work.

The first three functions control how JAX compiles and differentiates. Of those, `preserve_layout` and
`compute_if_needed` help only XLA's CPU back end, and no result depends on them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxbo.runtime.devices import is_cpu_default

_MAX_DIRECT_INVERSION_SIZE = 128


def preserve_layout(array: Array) -> Array:
    """Return `array`, and stop the CPU compiler from simplifying away the transpose or reshape that made it.

    The usual case is a left factor: XLA's fast matrix products accept none that is yet to be transposed.
    """
    return lax.optimization_barrier(array) if is_cpu_default() else array


def compute_if_needed(is_needed: Array, compute: Callable[[], Array], default: Array) -> Array:
    """Return `compute()`, except that a CPU returns `default` without computing unless `is_needed`.

    A GPU always computes, since a branch would make it wait for the host.
    """
    return lax.cond(is_needed, compute, lambda: default) if is_cpu_default() else compute()


def attach_derivative(function: Callable[[Array], tuple[Array, Array]]) -> Callable[[Array], Array]:
    """Turn an elementwise `function` that returns a value and its derivative into one that returns the value.

    JAX then differentiates it with that derivative. Use this where automatic differentiation is unstable.
    """

    def compute_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, derivative = function(*primals)
        return value, derivative * tangents[0]

    wrapped = jax.custom_jvp(functools.wraps(function)(lambda x: function(x)[0]))
    wrapped.defjvp(compute_jvp)
    return wrapped


def compute_squared_distances(left: Float[Array, "m d"], right: Float[Array, "n d"]) -> Float[Array, "m n"]:
    """Return the squared Euclidean distance between each row of `left` and each row of `right`.

    Centre the points first, to limit cancellation. Rounding can leave a tiny negative value.
    """
    norms = jnp.sum(left * left, axis=1)[:, None] + jnp.sum(right * right, axis=1)
    # A CPU loop that overwrites its input is not vectorised, and it cannot overwrite one of another shape.
    return norms - 2.0 * preserve_layout((left @ right.T).ravel()).reshape(norms.shape)


@jax.custom_vjp
def multiply_rows(rows: Float[Array, "m n"], matrix: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """Return `rows @ matrix`, with a gradient that is fast when there are few rows.

    A CPU copies a right factor in order to transpose it, so the gradient keeps `matrix` on the left.
    """
    return rows @ matrix


def _compute_product_vjp(factors: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    rows, matrix = factors
    return preserve_layout(jnp.inner(matrix, cotangent)).T, rows.T @ cotangent


multiply_rows.defvjp(lambda rows, matrix: (rows @ matrix, (rows, matrix)), _compute_product_vjp)


def compute_inverse_cholesky(matrix: Float[Array, "n n"]) -> Array:
    """Return the upper triangular U for which U Uᵀ is the inverse of the symmetric `matrix`.

    U holds NaN if `matrix` is not positive definite. It is upper triangular because XLA's fast CPU products
    take no transposed left operand, and because LAPACK's column-major lower factor then needs no copy.
    """
    size = len(matrix)
    if size <= _MAX_DIRECT_INVERSION_SIZE or not is_cpu_default():
        factor = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        identity = jnp.eye(size, dtype=matrix.dtype)
        return preserve_layout(lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True).T)
    # A triangular solve cannot exploit the zeros of the identity; recursing on halves skips most of them.
    half = size // 2
    top = compute_inverse_cholesky(matrix[:half, :half])
    cross = matrix[half:, :half] @ top
    bottom = compute_inverse_cholesky(matrix[half:, half:] - jnp.inner(cross, cross))
    return jnp.block([[top, -jnp.inner(top, cross) @ bottom], [jnp.zeros_like(cross), bottom]])


def compute_jittered_cholesky(matrix: Float[Array, "n n"], scale: Array, exponent: float = 0.75) -> Array:
    """Return the lower Cholesky factor of a covariance that may be singular, adding the least jitter needed.

    Args:
        scale: the magnitude of the numbers that `matrix` was computed from, for all rows or for each.
        exponent: the first jitter is `scale` times the machine epsilon to this power. Each retry adds ten
            times as much.
    """

    def attempt_factorization(state: tuple[Array, Array]) -> tuple[Array, Array]:
        jittered = matrix + state[1] * scale * jnp.eye(len(matrix), dtype=matrix.dtype)
        return lax.linalg.cholesky(jittered, symmetrize_input=False), 10.0 * state[1]

    def should_retry(state: tuple[Array, Array]) -> Array:
        return jnp.isnan(state[0][-1, -1]) & (state[1] < 10.0)

    initial = jnp.full_like(matrix, jnp.nan), jnp.array(jnp.finfo(matrix.dtype).eps ** exponent, matrix.dtype)
    return lax.while_loop(should_retry, attempt_factorization, initial)[0]


def factor_correlation(covariance: Float[Array, "n n"], scale: Array) -> Array:
    """Return the lower factor of the correlation matrix of `covariance`, which may be singular.

    Its rows have unit length, so the jitter adds no variance to samples. `scale` is as in
    `compute_jittered_cholesky`.
    """
    factor = compute_jittered_cholesky(covariance, jnp.where(scale > 0, scale, 1.0), exponent=1.0)
    return factor / jnp.linalg.norm(factor, axis=1, keepdims=True)
