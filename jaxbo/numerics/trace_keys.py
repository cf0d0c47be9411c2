"""Cache keys for a user's function, made from its trace.

A function that reads a global or an attribute is the same object after that value changes, so its identity
would find a stale program. Its trace holds the value.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbo.runtime.devices import use_host_device

TraceKey: TypeAlias = tuple[str | bytes, ...]

_trace_context = jax.make_user_context(None)  # Part of the key of each of JAX's trace caches.


def bypass_trace_caches(token: object = None) -> AbstractContextManager:
    """Make JAX trace a user's own `jit` functions and loop bodies again, instead of reusing a stale trace.

    Blocks with the same `token` share their traces. By default, a block shares none.
    """
    return _trace_context(object() if token is None else token)


def wrap_uncached(function: Callable, token: object = None) -> Callable:
    """Return a function that calls `function` under `bypass_trace_caches(token)`."""

    def call_uncached(*arguments: Any) -> Any:
        with bypass_trace_caches(token):
            return function(*arguments)

    return call_uncached


def compute_trace_key(function: Callable, *example: Any) -> TraceKey:
    """Return a key that is equal for functions that now compute the same on arguments like `example`."""
    with use_host_device(), jax.core.eval_context():
        return compute_jaxpr_key(jax.make_jaxpr(wrap_uncached(function))(*example))


def compute_jaxpr_key(traced: Any) -> TraceKey:
    """Return the text of a closed jaxpr, and the bytes of the constants that the text omits."""
    return str(traced), *(np.asarray(constant).tobytes() for constant in _list_constants(traced))


def _list_constants(node: Any) -> Iterator[Any]:
    """Yield the constants of a jaxpr and of every jaxpr nested in it."""
    from jax.extend.core import ClosedJaxpr, Jaxpr, Literal  # Slow to import.

    if isinstance(node, ClosedJaxpr | Jaxpr):
        yield from getattr(node, "consts", ())
        for equation in getattr(node, "jaxpr", node).eqns:
            yield from _list_constants((*equation.invars, *equation.params.values()))
    elif isinstance(node, tuple | list):
        for element in node:
            yield from _list_constants(element)
    elif isinstance(node, Literal):
        yield node.val
