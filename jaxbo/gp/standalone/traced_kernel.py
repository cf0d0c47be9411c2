"""Snapshots of user-defined kernels, which later changes to a global or an attribute do not affect.

A compiled program is cached under its kernel, and a fitted model compiles more programs when it predicts. If
those read the user's Python object, a new fit could run a stale program and an old fit a new kernel. So each
fit traces the user's code once, and everything after that evaluates the trace.
"""

import copy
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxbo.gp.model import Hyperparameters, Kernel, Model, Prior, Setting, list_leaves, map_leaves
from jaxbo.numerics.trace_keys import compute_jaxpr_key, wrap_uncached
from jaxbo.runtime.devices import use_host_device

# Pairs of points in one vectorised evaluation, which may hold an array of (pairs, inputs).
_MAX_PAIR_COUNT = 2**20


@dataclass(frozen=True, repr=False)
class TracedKernel(Kernel):
    """The computation of the kernel `source` at the time it was traced. Equal traces make equal kernels."""

    trace_key: Hashable
    source: Kernel = field(compare=False)
    input_count: int
    unit_priors: dict[str, Prior] = field(compare=False)
    compute_covariance: Callable[[Hyperparameters, Array, Array], Array] = field(compare=False)
    compute_variance: Callable[[Hyperparameters, Array], Array] = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.source)

    def __reduce__(self) -> tuple:
        # A trace cannot be pickled. `FittedGP` verifies that the new trace gives the same predictions.
        return trace_kernel, (self.source, self.input_count)

    def __deepcopy__(self, memo: dict) -> "TracedKernel":
        return self

    def build_priors(self, spans: np.ndarray, variance: float) -> dict[str, Prior]:
        """Return the priors at unit scale, for their names and shapes. A fit uses those of `source`."""
        return self.unit_priors

    def compute_matrix(self, values: Hyperparameters, left: Array, right: Array) -> Array:
        def compute_row(point: Array) -> Array:
            return jax.vmap(self.compute_covariance, (None, None, 0))(values, point, right)

        if len(left) * len(right) <= _MAX_PAIR_COUNT:
            return jax.vmap(compute_row)(left)
        return lax.map(compute_row, left, batch_size=_MAX_PAIR_COUNT // len(right))

    def compute_diagonal(self, values: Hyperparameters, points: Array) -> Array:
        return jax.vmap(self.compute_variance, (None, 0))(values, points)


def _trace_function(function: Callable, token: object, *example: Any) -> tuple[Callable, Hashable]:
    """Return a function that evaluates the current trace of `function`, and a key of that trace."""
    from jax.extend.core import Literal, jaxpr_as_fun  # Slow to import.

    traced = jax.make_jaxpr(wrap_uncached(function, token))(*example)
    # The constants share memory with the user's arrays, which may be modified in place.
    traced = traced.replace(consts=[np.array(constant) for constant in traced.consts])
    for operand in (variable for equation in traced.eqns for variable in equation.invars):
        if isinstance(operand, Literal) and not getattr(operand.aval, "weak_type", False):
            operand.val = np.array(operand.val)

    def evaluate_trace(*arguments: Any) -> Array:
        return jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))[0]

    return evaluate_trace, compute_jaxpr_key(traced)


def _trace_leaf(kernel: Kernel, input_count: int) -> Kernel:
    if kernel.is_built_in:
        return kernel
    priors, x = kernel.build_priors(np.ones(input_count), 1.0), np.zeros(input_count)
    values = {name: np.ones(prior.centre.shape) for name, prior in priors.items()}
    token = object()  # The second trace reuses the first one's inner traces, which nearly halves the time.
    compute_covariance, covariance_key = _trace_function(
        lambda values, a, b: kernel.compute_matrix(values, a[None], b[None])[0, 0], token, values, x, x
    )
    compute_variance, variance_key = _trace_function(
        lambda values, a: jnp.reshape(kernel.compute_diagonal(values, a[None]), ()), token, values, x
    )
    source = kernel
    with suppress(Exception):  # Only pickling needs the copy, and what cannot be copied cannot be pickled.
        source = copy.deepcopy(kernel)
    key = tuple(priors), covariance_key, variance_key
    return TracedKernel(key, source, input_count, priors, compute_covariance, compute_variance)


def trace_kernel(kernel: Kernel, input_count: int) -> Kernel:
    """Return a hashable, immutable `kernel` for float64 points with `input_count` inputs."""
    with use_host_device():
        return map_leaves(lambda leaf: _trace_leaf(leaf, input_count), kernel)


@dataclass(frozen=True)
class _TracedModel(Model):
    """A model that is compared by its `structure`, so that a new start or `Fixed` value compiles nothing.

    Those settings reach a compiled program only through the prior, which is one of its arguments.
    """

    kernel: Kernel = field(compare=False)
    noise: Setting = field(compare=False)
    structure: Hashable = None


def trace_model(source: Model) -> Model:
    """Return `source` with its kernel traced, for use as a static argument of compiled programs."""

    def describe_leaf(leaf: Kernel) -> Hashable:
        if not leaf.is_built_in:
            return leaf
        hyperparameters = leaf.build_priors(np.ones(source.input_count), 1.0)
        return type(leaf), *(item for item in vars(leaf).items() if item[0] not in hyperparameters)

    kernel = trace_kernel(source.kernel, source.input_count)
    return _TracedModel(kernel, source.noise, source.input_count, structure=map_leaves(describe_leaf, kernel))


def check_pairwise_kernel(source: Model, hyperparameters: Any, points: Any, pairwise: np.ndarray) -> None:
    """Raise if a user's `Kernel` subclass gives another matrix for all `points` at once than pair by pair."""
    if all(type(leaf).__module__.startswith("jaxbo.") for leaf in list_leaves(source.kernel)):
        return
    expected = np.asarray(jax.jit(lambda x: source.compute_covariance(hyperparameters, x, x))(points))
    if abs(expected - pairwise).max() > 1e-3 * abs(expected).max():
        raise ValueError(
            f"each entry of the matrix of kernel={source.kernel} must depend only on its two points; "
            "for white noise, pass noise= or standard_error="
        )


def has_user_code(kernel: Kernel) -> bool:
    """Return whether any term or factor of `kernel` is other than a built-in kernel."""
    return not all(leaf.is_built_in for leaf in list_leaves(kernel))
