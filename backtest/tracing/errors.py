"""Short messages for the errors that a strategy raises while it is traced."""

import os
import re
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path

import jax

from backtest.indicators.oscillators import Macd, Stochastic
from backtest.indicators.rolling import Channel

_LIBRARY_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("backtest", "jaxbo")),
    f"{Path(jax.__file__).parent}{os.sep}",
    "<frozen ",
)


class StrategyError(ValueError):
    """A strategy cannot be traced as it is written."""


def is_user_file(path: str) -> bool:
    """Return whether the source file at `path` is outside every installed library."""
    return not path.startswith(_LIBRARY_PREFIXES) and {"site-packages", "dist-packages"}.isdisjoint(
        Path(path).parts
    )


def explain_error(error: Exception, params: Mapping[str, object]) -> StrategyError:
    """Return an error that gives the user's line, the cause of `error` there, and the fix."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, TypeError) and len(frames) == 1:  # The call itself failed.
        return StrategyError(f"{error}; strategy must take two arguments, as in def strategy(bars, p)")
    frame = next((x for x in reversed(frames) if is_user_file(x.filename)), None)
    location = f"{frame.filename}, line {frame.lineno}: {frame.line}\n" if frame else ""
    is_from_pandas = any("pandas" in Path(x.filename).parts for x in frames)
    return StrategyError(location + _describe_cause(error, params, is_from_pandas))


def _describe_cause(error: Exception, params: Mapping[str, object], is_from_pandas: bool) -> str:
    summary, is_type_error = str(error).split("\n")[0], isinstance(error, TypeError)
    if isinstance(error, AttributeError) and error.obj is params:
        return f'params is a dict and has no attribute {error.name!r}; write p["{error.name}"]'
    for result_type in (Channel, Macd, Stochastic):
        if is_type_error and re.search(rf"['.]{result_type.__name__}'", summary):
            fields = " or .".join(result_type._fields)
            return f"expected one column, got a {result_type.__name__} of several; select .{fields}"
    if isinstance(error, jax.errors.TracerBoolConversionError) or "truth value of an array" in summary:
        return (
            "`if`, `and`, `or`, `not`, `max` and `min` cannot take a column or a numeric parameter, which "
            "are traced; use jnp.where(condition, a, b), the operators & | ~, or jnp.maximum and jnp.minimum"
        )
    if is_from_pandas or isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            "NumPy and pandas cannot take a strategy's columns or parameters, which are traced; use "
            "jax.numpy and backtest.indicators, or precompute the series as a column of bars"
        )
    if isinstance(error, AttributeError) and "Tracer" in summary:
        return f"{summary}. Columns are JAX arrays, not pandas series; use jax.numpy and backtest.indicators"
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError) or (
        isinstance(error, IndexError | TypeError) and "Tracer" in str(error)
    ):
        return (
            "a numeric parameter is traced and has no concrete value for int(), float(), range(), a slice "
            "or a shape; pass it unchanged to backtest.indicators (lag, sma, ...) or jax.numpy"
        )
    if is_type_error and "float32" in str(error) and "float64" in str(error):
        details = " ".join(line.strip() for line in str(error).splitlines() if "float32" in line)
        return (
            f"{details} Columns and parameters are float64; cast the inputs of a float32 model with "
            ".astype(jnp.float32)"
        )
    if is_type_error and "does not accept dtype bool" in summary:
        return f"{summary} For arithmetic on a boolean column, cast it first: bars.flag.astype(float)"
    if "incompatible shapes" in summary.lower():
        return (
            f"{summary} If an array comes from outside the strategy, make it a column of bars, so that it is "
            "sliced with them"
        )
    if isinstance(error, KeyError) and summary.strip("'") not in params:
        names = ", ".join(params) or "none"
        return f"there is no parameter {summary} in params (got: {names}); add it to params or to space"
    return summary if isinstance(error, ValueError | AttributeError) else f"{type(error).__name__}: {summary}"
