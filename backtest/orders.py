"""What a strategy returns: target positions, the rules that end a trade, and their valid ranges.

To add an exit rule, edit only this file: append a documented field to `Orders`, and add a row of that name to
`EXIT_RULES`. The validation of its values, its state in the engine, its `exit_reason` and its GPU code all
derive from that row. Test it in tests/backtest/engine/test_cases.py, and list it in docs/fills-and-costs.md.
The random tests of the engine and of GPU kernels cover the rules that `make_random_script` generates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unchecked:
    """A position, stop or cost that is intended although it looks like a mistake of units.

    Examples are `Orders(Unchecked(75 * signal))`, `take_profit=Unchecked(3.0)` for a gain of 300%, and
    `Costs(fee=Unchecked(0.02))` for a fee of 2%. Apply it last, to the whole value of the field.
    """

    value: Any


class Orders(NamedTuple):
    """The target position after each bar's close, and the rules that end its trades.

    Each stop is a number or one value per bar. A trade keeps the values of the bar that decided its entry;
    NaN means no stop. After any stop the account stays flat until the sign of `position` changes.
    A value that is outside its usual range, or in units of price, is rejected unless it is `Unchecked`.

    Attributes:
        position: Fraction of equity: 1 is fully long, -1 fully short, 2 is levered, 0 or NaN is flat.
        stop_loss: Exit at this fraction of the entry price against the trade.
        take_profit: Exit at this fraction of the entry price in its favour.
        trailing_stop: Exit at this fraction below the highest price since entry (above the lowest, if short).
        max_bars: Exit at the open after this many bars.
        rebalance: Where true, trade back to `position` even though it has not changed.
    """

    position: ArrayLike
    stop_loss: ArrayLike | None = None
    take_profit: ArrayLike | None = None
    trailing_stop: ArrayLike | None = None
    max_bars: ArrayLike | None = None
    rebalance: ArrayLike | None = None


class ExitRule(NamedTuple):
    """How the value of one `Orders` field ends a trade. Of several rules of one kind, the nearest applies.

    Attributes:
        kind: A "stop" or a "target" is a fraction of the entry price, against the trade or in its favour.
            A "timeout" is a number of bars.
        upper_limit: The exclusive limit above which a fraction is rejected as a mistake of units.
        is_set_at_entry: Whether the entry places the exit at the distance that the value gives. If not, the
            stop has no effect until `compute_stops` moves it, as with a break-even stop.
        compute_stops: For a stop that moves, a function of `(value, entry_price, high, low)` that is called
            after each bar. It returns the stop prices for a long and for a short trade, which apply from the
            next bar if they are tighter than the current ones; return `(-inf, inf)` for no change. `value`
            is infinite for a trade without this stop. Use only arithmetic and elementwise functions
            of `jax.numpy`, such as `where`.
    """

    kind: Literal["stop", "target", "timeout"]
    upper_limit: float = inf
    is_set_at_entry: bool = True
    compute_stops: Callable[[Array, Array, Array, Array], tuple[Array, Array]] | None = None


def _compute_trailing_stops(value: Array, entry_price: Array, high: Array, low: Array) -> tuple[Array, Array]:
    return high * (1.0 - value), low * (1.0 + value)


EXIT_RULES = {
    "stop_loss": ExitRule("stop", upper_limit=1.0),
    "take_profit": ExitRule("target", upper_limit=2.0),
    "trailing_stop": ExitRule("stop", upper_limit=1.0, compute_stops=_compute_trailing_stops),
    "max_bars": ExitRule("timeout"),
}
EXIT_REASONS = ("signal", *EXIT_RULES, "ruin", "delisted", "open")
"""The values of a trade's `exit_reason`. The engine records an index into this tuple."""
UPPER_LIMITS = {name: rule.upper_limit for name, rule in EXIT_RULES.items() if rule.kind != "timeout"}
"""The exclusive limits of the fields that are fractions. That of the position is on the gross exposure."""
UPPER_LIMITS["position"] = 50.0


def get_exit_values(orders: Orders) -> dict[str, Any]:
    """Return the fields of `orders` that are exit rules and are not `None`, in the order of `EXIT_RULES`."""
    return {name: value for name in EXIT_RULES if (value := getattr(orders, name)) is not None}


def is_bar_count(value: Any) -> Any:
    """Return where `value`, a number or a NumPy or JAX array, is an integer of at least 1."""
    return (value >= 1) & (value % 1 == 0)


def is_invalid_value(name: str, value: Any, is_checked: bool) -> Any:
    """Return where `value`, a NumPy or JAX array, is invalid for the field `name` of `Orders`.

    For "position", pass the gross exposure. For an exit rule, NaN and infinity mean no exit and are valid.
    Unless `is_checked`, a fraction may be 0 or exceed its entry in `UPPER_LIMITS`.
    """
    if name == "position":
        return value >= (UPPER_LIMITS[name] if is_checked else inf)
    if name not in UPPER_LIMITS:
        return (value < inf) & ~is_bar_count(value)
    return (value <= 0) | ((value >= UPPER_LIMITS[name]) & (value < inf)) if is_checked else value < 0
