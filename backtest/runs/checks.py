"""Checks for mistakes in a strategy or its parameters: wrong units, invalid values and misspelt names.

They read the strategy's trace or its orders, and run no backtest. `backtest.runs.look_ahead` and
`backtest.runs.leakage` have the checks for look-ahead.
"""

import re
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import jax
import numpy as np
import pandas as pd
from cachetools import LRUCache, cached
from cachetools.keys import hashkey

from backtest.bars import Bars
from backtest.compute.batching import ParameterSets
from backtest.compute.programs import TRACE_LOCK
from backtest.market.market import Market
from backtest.metrics import METRIC_NAMES
from backtest.orders import EXIT_RULES, UPPER_LIMITS, is_invalid_value
from backtest.tracing.strategy import Strategy, TracedStrategy
from jaxbo.runtime.devices import use_standard_settings

# Common parameter names for an exit rule, each with the field of `Orders` that it stands for.
_EXIT_ALIASES = {
    **{name: name for name in EXIT_RULES},
    **dict.fromkeys(("stop", "sl", "sl_stop"), "stop_loss"),
    **dict.fromkeys(("target", "tp", "tp_stop"), "take_profit"),
    **dict.fromkeys(("trail", "tsl"), "trailing_stop"),
}
_POSITION_UNIT_ERRORS = {
    "price": "equity, got a value in units of price; return its sign, as in jnp.sign(fast - slow), or divide "
    "it by a price",
    "percent": "equity, got an oscillator in percent, such as rsi or roc; take its sign, or divide it by its "
    "range, as in (rsi - 50) / 50",
}
_STOP_UNIT_ERRORS = {
    "price": "the entry price, got a value in units of price; divide a distance by bars.close, or convert a "
    "level with jnp.abs(level / bars.close - 1)",
    "percent": "the entry price, got a value multiplied by 100, as a percentage is; remove that factor",
}
_OVERRIDE_HINT = "If it is intended, pass {}=backtest.Unchecked(value)"


def check_program(program: TracedStrategy, market: Market) -> None:
    """Raise `ValueError` for a mistake that the trace shows, whatever values the orders take."""
    for unit, names in {"price": program.units.price_fields, "percent": program.units.percent_fields}.items():
        for name in names:
            errors = _POSITION_UNIT_ERRORS if name == "position" else _STOP_UNIT_ERRORS
            raise ValueError(f"{name} must be a fraction of {errors[unit]}. {_OVERRIDE_HINT.format(name)}")
    if program.unmasked_operations and (asset := market.unlisted_asset) is not None:
        raise ValueError(
            f"the strategy computes {program.unmasked_operations[0]} across assets, and {asset} is NaN where "
            "it is not yet listed or is delisted, which would corrupt the result for every asset; use rank, "
            "jnp.nanmedian or jnp.nansum, replace the NaNs with jnp.where(jnp.isnan(x), fill_value, x), "
            "or restrict the assets to their common dates"
        )


def describe_invalid_order(program: TracedStrategy, orders: np.ndarray, times: pd.DatetimeIndex) -> str:
    """Return the error message for an invalid value in `orders`, of shape (fields, `times`, [assets])."""
    fields = dict(zip(program.order_fields, orders.reshape(len(orders), len(times), -1), strict=True))
    sides = np.sign(fields["position"])
    exposure = np.abs(fields["position"]).sum(axis=1, keepdims=True)
    fields = {"position": exposure} | {name: x for name, x in fields.items() if name in EXIT_RULES}
    # A stop is read on entry. That is nearly always where the side changes, but the entry may be deferred.
    for is_read in (np.diff(sides, axis=0, prepend=0) != 0, True):
        for name, values in fields.items():
            with np.errstate(invalid="ignore"):
                is_invalid = is_invalid_value(name, values, name not in program.unbounded_fields)
            is_invalid = is_invalid & (sides != 0) & (name == "position" or is_read)
            if is_invalid.any():
                row, asset = np.argwhere(is_invalid)[0]
                value = np.broadcast_to(values, sides.shape)[row, asset]
                return _describe_invalid_value(name, value, f"got {value:g} at {times[row]}")
    return f"the strategy returned a value outside the valid range of one of {list(fields)}"


def _describe_invalid_value(name: str, value: float, received: str) -> str:
    if name not in UPPER_LIMITS:
        return f"{name} must be an integer of 1 or more, {received}; for no limit, pass None or NaN"
    limit, override = UPPER_LIMITS[name], _OVERRIDE_HINT.format(name)
    if name == "position" and value == np.inf:
        return f"position must be finite, {received}; look for a division by zero"
    if name == "position":
        return (
            f"position must be a fraction of equity, with a gross exposure below {limit:g}, {received}; 1 is "
            f"fully long, so divide a percentage by 100, or take jnp.sign of an indicator. {override}"
        )
    rule = f"{name} must be a fraction of the entry price in (0, {limit:g}), {received}"
    if value < 0:
        return f"{rule}; a negative stop is invalid on either side, so pass its absolute value"
    if value == 0:
        return f"{rule}; for no {name}, pass None or NaN. {override}"
    return (
        f"{rule}; for {value:g}%, pass {name}={value / 100:g}, and divide a distance in units of price by "
        f"bars.close. {override}"
    )


def check_not_search_space(params: Any, hint: str) -> None:
    """Raise `ValueError`, ending in `hint`, if `params` has a range such as `jaxbo.Int` for a value."""
    for name, value in params.items() if isinstance(params, Mapping) else ():
        if hasattr(value, "array_shape"):
            raise ValueError(
                f"{name!r} must be a value, got {value!r} of a search space, which is for tune; {hint}"
            )


def check_parameter_values(program: TracedStrategy, sets: ParameterSets) -> None:
    """Raise `ValueError` for a factor of 0 in a stop, or for a NaN that the position depends on."""
    for stop, product in program.units.stop_products.items():
        # The engine does not check the range of a stop that is a fraction by construction.
        for name in program.get_stop_params(stop) if product.is_fraction else ():
            if not sets.numbers[name].all():
                raise ValueError(
                    _describe_invalid_value(stop, 0, f"got 0, since the parameter {name!r} is 0")
                )
    for name in program.position_params:
        if np.isnan(sets.numbers[name].min(initial=0)):
            raise ValueError(
                f"the parameter {name!r} is NaN in a set, but the position depends on it; pass a number"
            )


def check_parameter_names(
    strategy: Strategy, branches: Sequence[tuple[TracedStrategy, ParameterSets]], optional_names: Container
) -> None:
    """Raise `ValueError` for an unread parameter that was intended to have an effect, and warn of any other.

    It was so intended if it resembles a name that the strategy looked up and did not find, or if it names an
    exit rule that no choice can have disabled. `optional_names`, such as labels, cause no warning.
    """
    unread_by_branch, missing = [], set()
    for program, sets in branches:
        lookups = _record_lookups(strategy, program, sets) if program.unused_params or sets.choices else set()
        missing |= lookups - {*sets.numbers, *sets.choices}
        unread_by_branch.append({*program.unused_params, *(sets.choices.keys() - lookups)})
    space, has_choices = getattr(strategy, "space", None), any(sets.choices for _, sets in branches)
    for name in sorted(set.intersection(*unread_by_branch), key=str) if branches else ():
        message, lowercase_name = f"the strategy never reads the parameter {name!r}", str(name).lower()
        aliases = get_close_matches(lowercase_name, _EXIT_ALIASES, 1, cutoff=0.8)
        if space is not None and name not in (*space, *METRIC_NAMES):  # A name with a unit, such as stop_pct.
            aliases = (
                aliases or [word for word in re.split(r"[\W_]+", lowercase_name) if word in _EXIT_ALIASES][:1]
            )
        suggestions = [_EXIT_ALIASES[alias] for alias in aliases if _EXIT_ALIASES[alias] in missing]
        if name not in METRIC_NAMES:
            suggestions += get_close_matches(lowercase_name, list(map(str, missing)), 1)
        if suggestions and name not in (space or ()):
            raise ValueError(f"{message}; did you mean {suggestions[0]!r}? Rename or remove it")
        # An abbreviation such as "target" may mean something else to a strategy that declares no space.
        is_undeclared = space is not None and name not in space
        if aliases and (is_undeclared or (aliases[0] in EXIT_RULES and not has_choices)):
            raise ValueError(
                f"{message}, so it would run with no such exit; remove it, or make the strategy return "
                f"backtest.Orders(position, {_EXIT_ALIASES[aliases[0]]}=...)"
            )
        if name not in optional_names:
            warnings.warn(f"{message}; check its spelling", stacklevel=4)


@dataclass(eq=False)
class _RecordingParams(Mapping[str, Any]):
    """Parameters that add each name that is looked up to `_lookups`."""

    _params: dict[str, Any]
    _lookups: set[str]

    def __getitem__(self, name: str) -> Any:
        self._lookups.add(name)
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)


@cached(LRUCache(64), key=lambda _, program, sets: hashkey(program, *sets.choices), lock=TRACE_LOCK)
def _record_lookups(strategy: Strategy, program: TracedStrategy, sets: ParameterSets) -> set[str]:
    """Return the parameter names that `strategy` looks up, whether or not `sets` has them."""
    lookups: set[str] = set()

    def call_strategy(columns: dict[str, Any], numbers: dict[str, Any]) -> None:
        strategy(Bars.create_from_floats(columns), _RecordingParams(numbers | sets.choices, lookups))

    with TRACE_LOCK, use_standard_settings():
        columns = dict.fromkeys(program.columns, jax.ShapeDtypeStruct(program.shape, float))
        try:
            jax.eval_shape(call_strategy, columns, {name: rows[0] for name, rows in sets.numbers.items()})
        except Exception:  # It has been traced before, so it needs a real dict, and may read any choice.
            lookups.update(sets.choices)
    return lookups
