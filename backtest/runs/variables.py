"""Find the variable that holds a strategy's closed-over array, whose name the trace does not keep."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

_ARRAY_TYPES = np.ndarray, jax.Array, pd.DataFrame, pd.Series
_MAX_DEPTH, _MAX_ITEM_COUNT, _PROBE_ROW_COUNT = 5, 256, 64


def find_array_variables(function: Any) -> list[tuple[str, Any]]:
    """Return the name and value of each array, frame and Series that `function` can evidently read.

    It follows globals, closures, default arguments, partials and attributes, through other functions too.
    An item of a dict or a list has the name of that container.
    """
    variables, visited_ids = [], set()
    level = [("", function)]
    for _ in range(_MAX_DEPTH):
        level, current = [], level
        for name, value in current:
            if isinstance(value, _ARRAY_TYPES):
                variables.append((name, value))
            elif id(value) not in visited_ids:
                visited_ids.add(id(value))
                level += _list_references(name, value)
    return variables


def find_variable_names(function: Any, series: np.ndarray) -> list[str]:
    """Return the variables of `function` that hold `series`, which has one value per bar.

    If none does, since the function transforms it first, the only variable that is long enough is returned.
    """
    rows = np.flatnonzero(np.isfinite(series))
    rows = rows[:: max(len(rows) // _PROBE_ROW_COUNT, 1)]
    candidates, matches = set(), set()
    for name, value in find_array_variables(function):
        for axis in (axis for axis, size in enumerate(value.shape) if size >= len(series)):
            candidates.add(name)
            numbers = value.select_dtypes(["number", "bool"]) if isinstance(value, pd.DataFrame) else value
            with suppress(TypeError, ValueError, IndexError):  # It is not numeric.
                probe = np.moveaxis(np.take(np.asarray(numbers), rows, axis).astype(float), axis, -1)
                if np.isclose(probe, series[rows], rtol=1e-6, atol=0).all(axis=-1).any():
                    matches.add(name)
    return sorted(matches or (candidates if len(candidates) == 1 else ()))


def _list_references(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each object that `value`, which is called `name`, refers to."""
    if isinstance(value, FunctionType):
        code = value.__code__
        yield from ((x, value.__globals__[x]) for x in _list_global_names(code) if x in value.__globals__)
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield variable, cell.cell_contents
        arguments = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(arguments, reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, partial):
        argument_names = getattr(getattr(value.func, "__code__", None), "co_varnames", ())
        yield from [
            (name, value.func),
            *zip(argument_names, value.args, strict=False),
            *value.keywords.items(),
        ]
    elif isinstance(value, MethodType):
        yield from [(name, value.__func__), (name, value.__self__)]
    elif isinstance(value, Mapping | list | tuple):
        if len(value) <= _MAX_ITEM_COUNT:
            yield from ((name, x) for x in (value.values() if isinstance(value, Mapping) else value))
    elif not isinstance(value, ModuleType | type):
        yield from getattr(value, "__dict__", {}).items()


def _list_global_names(code: CodeType) -> list[str]:
    nested = (
        x
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for x in _list_global_names(constant)
    )
    return [*code.co_names, *nested]
