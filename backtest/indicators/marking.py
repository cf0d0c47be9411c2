"""Marking indicator calls with names, so that `backtest.tracing` can find them in a traced strategy."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from backtest.bars import Bars
from backtest.loops import get_target
from backtest.orders import is_bar_count

INDICATOR_PREFIX, _CAUSAL = "backtest.indicator.", "backtest.causal"
WARM_UP_MASK, LISTING_MASK = "backtest.mask_warm_up", "backtest.mask_unlisted"

trace_context = jax.make_user_context(None)
"""Under a new value, JAX traces every function again. Marked functions never change, so they reset it."""


def is_marked(name: object) -> bool:
    """Return whether `name` is that of a call that this module marks in a trace."""
    return isinstance(name, str) and name.startswith((INDICATOR_PREFIX, _CAUSAL, WARM_UP_MASK, LISTING_MASK))


def _jit_with_name(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call_function(*arguments: Array) -> Array:
        return function(*arguments)

    call_function.__name__ = name
    compiled = jax.jit(call_function)

    def call_compiled(*arguments: Array) -> Array:
        with trace_context(get_target()):
            return compiled(*arguments)

    return call_compiled


mask_warm_up = _jit_with_name(WARM_UP_MASK, jnp.copy)
"""Copy a series. A run sets the copy to NaN or 0 until all the indicators behind that series have begun."""
mask_unlisted = _jit_with_name(LISTING_MASK, jnp.copy)
"""Copy a float series. A run sets the copy to NaN for the assets of a portfolio that are not listed."""


def mark_causal(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Declare that `formula`, which has no window, never reads a later row than the one it writes."""
    return _jit_with_name(_CAUSAL, formula)


def mark_indicator(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Make `formula(series, window)` an indicator. It must never read a later row than the one it writes.

    The formula receives a float series, and an integer window between 1 and `len(series) + 1`. It appears in
    a trace as one named call, inside a user's `jit` or `vmap` too. From that call a run infers the warm-up,
    validates a traced window, and knows that the formula is causal. In a user's own compiled code, where
    nothing validates a traced window, an invalid one gives NaN rather than a wrong number.
    """

    def call_formula(series: Array, window: Array) -> Array:
        series = mask_warm_up(series.astype(jnp.result_type(series, float)))
        window = jnp.where(is_bar_count(window), jnp.minimum(window, len(series) + 1), len(series) + 1)
        return formula(series, window.astype(int))

    compiled = _jit_with_name(INDICATOR_PREFIX + formula.__name__, call_formula)
    (default_window,) = formula.__defaults__ or (None,)

    @wraps(formula)
    def call_indicator(series: ArrayLike, window: Any = default_window) -> Array:
        series = convert_to_column(series)
        if not _is_valid_window(window):
            raise ValueError(describe_invalid_window(window))
        return compiled(series, window)

    return call_indicator


def convert_to_column(series: ArrayLike) -> Array:
    """Return `series` as a JAX array, or raise `ValueError` if it is a scalar, a name or all the bars."""
    if isinstance(series, Bars | str) or np.ndim(series) == 0:
        raise ValueError(
            f"series must be a column, got {type(series).__name__}; pass the column first and then the "
            "window, as in sma(bars.close, 20)"
        )
    return series if isinstance(series, Array) else jnp.asarray(series)


def describe_invalid_window(window: object) -> str:
    """Return the error message for an invalid `window`."""
    hint = "; search it with jaxbo.Int, and divide it with //" if "." in str(window) else ""
    return f"window must be a single integer number of bars, at least 1, got {window}{hint}"


def _is_valid_window(window: Any) -> bool:
    """Return whether `window` is a positive integer, or a traced scalar, whose value a run validates."""
    if isinstance(window, jax.core.Tracer):
        return window.ndim == 0
    return np.ndim(window) == 0 and np.asarray(window).dtype.kind in "iuf" and bool(is_bar_count(window))
