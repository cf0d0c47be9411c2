"""The state of an account, and the only functions that change its cash, holdings and exit levels."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from backtest.engine.inputs import CostRates, MarketArrays
from backtest.loops import select_max, select_min
from backtest.metrics import TradeTotals
from backtest.orders import EXIT_REASONS, EXIT_RULES, Orders, get_exit_values

_DEFAULT_RULES: dict[str, str] = {rule.kind: name for name, rule in reversed(EXIT_RULES.items())}
"""The first exit rule of each kind."""


class Fill(NamedTuple):
    """The latest fill of each asset.

    Attributes:
        units: The holding after the fill; negative when short.
        price: The fill price, after slippage.
        profit: The profit of the trade that the fill ended, or 0.
        reason: Why that trade ended, as an index into `EXIT_REASONS`.
    """

    units: Array
    price: Array
    profit: Array
    reason: Array


class ExitLevels(NamedTuple):
    """Where and when the open trade of each asset ends, according to `backtest.orders.EXIT_RULES`.

    Attributes:
        floor: The price at or below which it ends: the stop of a long trade, or the target of a short one.
        ceiling: The price at or above which it ends. Both are `None` if the orders have no stop or target,
            so that no bar tests one.
        moving_stops: For each rule in use that has `compute_stops`, its value on the entry bar.
        reasons: For each kind of rule, the index into `EXIT_REASONS` of the rule that set the level. A kind
            is absent if only its default rule is in use.
        deadline: The index of the bar at whose open it ends.
        entry_price: The price of its first fill.
    """

    floor: Any
    ceiling: Any
    moving_stops: dict[str, Array]
    reasons: dict[str, Array]
    deadline: Array
    entry_price: Array

    @classmethod
    def create(cls, exit_rules: Collection[str], zeros: Array) -> "ExitLevels":
        """Return levels that are never reached, with the state that the `exit_rules` in use need."""
        rules, infinity = {name: EXIT_RULES[name] for name in exit_rules}, zeros + jnp.inf
        has_prices = any(rule.kind != "timeout" for rule in rules.values())
        floor, ceiling = (zeros - jnp.inf, infinity) if has_prices else (None, None)
        moving_stops = {name: infinity for name, rule in rules.items() if rule.compute_stops}
        reasons: Any = {rule.kind: zeros for name, rule in rules.items() if name != _DEFAULT_RULES[rule.kind]}
        return cls(floor, ceiling, moving_stops, reasons, infinity, zeros)

    def compute_at_entry(self, orders: Orders, is_long: Array, price: Array, index: Array) -> "ExitLevels":
        """Return the levels, structured like these, of a trade that enters at `price` on bar `index`."""
        infinity = jnp.full_like(price, jnp.inf)
        values = {name: select_min(x, infinity) for name, x in get_exit_values(orders).items()}
        nearest = {kind: values.get(name, infinity) for kind, name in _DEFAULT_RULES.items()}
        reasons: Any = {kind: EXIT_REASONS.index(_DEFAULT_RULES[kind]) for kind in self.reasons}
        for name, value in values.items():
            if (rule := EXIT_RULES[name]).is_set_at_entry and name != _DEFAULT_RULES[rule.kind]:
                is_nearer = value < nearest[rule.kind]
                nearest[rule.kind] = jnp.where(is_nearer, value, nearest[rule.kind])
                reasons[rule.kind] = jnp.where(is_nearer, EXIT_REASONS.index(name), reasons[rule.kind])
        stop, target = nearest["stop"], nearest["target"]
        lower, upper = 1.0 - jnp.where(is_long, stop, target), 1.0 + jnp.where(is_long, target, stop)
        floor, ceiling = (None, None) if self.floor is None else (price * lower, price * upper)
        moving_stops = {name: values[name] for name in self.moving_stops}
        return ExitLevels(floor, ceiling, moving_stops, reasons, index + nearest["timeout"], price)

    def move_stops(self, units: Array, bar: MarketArrays) -> "ExitLevels":
        """Return the levels for the next bar, with each moving stop tightened by this bar's prices."""
        floor, ceiling, reasons = self.floor, self.ceiling, dict(self.reasons)
        for name, value in self.moving_stops.items():
            long_stop, short_stop = EXIT_RULES[name].compute_stops(value, self.entry_price, bar.high, bar.low)  # type: ignore[misc]
            is_raised, is_lowered = (units > 0) & (long_stop > floor), (units < 0) & (short_stop < ceiling)
            floor = jnp.where(is_raised, long_stop, floor)
            ceiling = jnp.where(is_lowered, short_stop, ceiling)
            reasons["stop"] = jnp.where(is_raised | is_lowered, EXIT_REASONS.index(name), reasons["stop"])
        return self._replace(floor=floor, ceiling=ceiling, reasons=reasons)

    def get_reason(self, kind: str) -> Any:
        """Return the index into `EXIT_REASONS` for an exit by the "stop", "target" or "timeout"."""
        return self.reasons.get(kind, EXIT_REASONS.index(_DEFAULT_RULES[kind]))

    def is_reached(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Return whether `low` reaches the floor, and whether `high` reaches the ceiling.

        There is a small tolerance, because `100 * 1.1` is above 110 in floating point.
        """
        if self.floor is None:
            return jnp.zeros(low.shape, bool), jnp.zeros(high.shape, bool)
        return low * (1.0 - 1e-14) <= self.floor, high * (1.0 + 1e-14) >= self.ceiling


class Account(NamedTuple):
    """The state that the engine carries from bar to bar. Money is in multiples of the starting cash.

    Attributes:
        cash: The cash balance; negative when borrowed.
        last_fill: The latest fill of each asset, which includes the `units` held.
        trade_cash_flow: The cash that each open trade has brought in so far; negative after buying.
        target_position: The position last ordered, or the weight reached so far if part of that order waits
            for a closed market. With no units held, a non-zero value means that an exit rule ended the trade.
        levels: Where and when each open trade ends.
        is_ruined: Whether the account has been liquidated.
        has_invalid_order: Whether an order was out of range, in which case the result must not be used.
        totals: The sums over fills and charges that the metrics read.
    """

    cash: Array
    last_fill: Fill
    trade_cash_flow: Array
    target_position: Array
    levels: ExitLevels
    is_ruined: Array
    has_invalid_order: Array
    totals: TradeTotals

    @classmethod
    def create(cls, exit_rules: Collection[str] = (), asset_shape: tuple = (), zero: Any = 0.0) -> "Account":
        """Return an account with a cash balance of 1 and no holdings.

        Args:
            exit_rules: The names of all the `EXIT_RULES` that its orders will use.
            asset_shape: `()` for one market, or `(asset_count,)` for a portfolio.
            zero: A scalar zero, whose dtype and batching every field takes.
        """
        zero = jnp.asarray(zero, float)
        zeros, totals = jnp.broadcast_to(zero, asset_shape), TradeTotals(*[zero] * len(TradeTotals._fields))
        levels = ExitLevels.create(exit_rules, zeros)
        return cls(zero + 1.0, Fill(*[zeros] * 4), zeros, zeros, levels, zero > 0, zero > 0, totals)

    @property
    def units(self) -> Array:
        """The holding of each asset; negative when short."""
        return self.last_fill.units

    def compute_equity(self, price: Array) -> Array:
        """Return the cash plus the value of the holdings at `price`."""
        return self.cash + jnp.sum(self.units * price)

    def compute_excess_margin(self, values: Array, rates: CostRates) -> Array:
        """Return equity less the maintenance margin, given each holding's signed market value.

        The account is liquidated when this reaches zero.
        """
        return self.cash + jnp.sum(values - rates.maintenance_margin * jnp.abs(values))


def compute_fill_price(quote: Array, side: Array, rates: CostRates) -> Array:
    """Return `quote` after slippage. `side` is 1 to buy and -1 to sell."""
    return quote * (1.0 + side * rates.slippage)


def compute_proceeds(units: Array, price: Array, rates: CostRates) -> Array:
    """Return the cash from selling `units` at `price`, after the fee. Negative units are bought."""
    return (units - abs(units) * rates.fee) * price


def apply_fill(
    account: Account, units: Array, quote: Array, price: Array, reason: Any, rates: CostRates
) -> Account:
    """Change the holdings to `units` at `price`, which is `quote` after slippage.

    `reason` is the index into `EXIT_REASONS` that is recorded for any trade that this ends.
    """
    previous_units, flow = account.units, account.trade_cash_flow
    sold = previous_units - units
    changes_side = jnp.sign(previous_units) * units <= 0
    is_exit, is_entry = changes_side & (previous_units != 0), changes_side & (units != 0)
    profit = jnp.where(is_exit, flow + compute_proceeds(previous_units, price, rates), 0.0)
    proceeds = compute_proceeds(sold, price, rates)
    traded_value = jnp.sum(jnp.abs(sold) * price)
    is_counted = (traded_value > 0) & ~account.is_ruined
    totals = account.totals.add_profits(profit).add(
        trades=is_entry.sum(),
        turnover=jnp.where(is_counted, traded_value / account.compute_equity(quote), 0.0),
        fees=traded_value * rates.fee,
        slippage=jnp.sum(sold * (quote - price)),
    )
    return account._replace(
        cash=account.cash + proceeds.sum(),
        last_fill=Fill(units, price, profit, jnp.broadcast_to(jnp.asarray(reason, float), units.shape)),
        trade_cash_flow=jnp.where(changes_side, compute_proceeds(-units, price, rates), flow + proceeds),
        totals=totals,
    )


def charge_borrow(
    account: Account, price: Array, cash_rate: Array | None, short_rate: Array | None
) -> Account:
    """Charge interest on borrowed cash and on the value sold short, with the holdings valued at `price`.

    The loan is the long value in excess of equity, so the proceeds of a short sale do not fund purchases.
    """
    long, short = select_max(account.units * price, 0.0), select_max(-account.units * price, 0.0)
    if cash_rate is not None and account.units.ndim == 0:
        # This runs on every bar of a default sweep. With one asset, the loan is the negative cash balance.
        account = _charge_cost(account, "borrow", -cash_rate * select_min(account.cash, 0.0))
    elif cash_rate is not None:
        interest = cash_rate * select_max(short.sum() - account.cash, 0.0)
        shares = jnp.where(long > 0, long / long.sum(), 0.0)
        account = _charge_cost(account, "borrow", interest * shares, total=interest)
    return account if short_rate is None else _charge_cost(account, "borrow", short_rate * short)


def charge_funding(account: Account, price: Array, rate: Array | None) -> Account:
    """Charge funding on the holdings valued at `price`. Longs pay a positive `rate` and shorts receive it."""
    return account if rate is None else _charge_cost(account, "funding", rate * account.units * price)


def _charge_cost(account: Account, name: str, amounts: Array, total: Array | None = None) -> Account:
    """Charge `amounts` to the open trades. If their `total` is given, a sweep need not compute them."""
    total = amounts.sum() if total is None else total
    flow, totals = account.trade_cash_flow - amounts, account.totals.add(**{name: total})
    return account._replace(cash=account.cash - total, trade_cash_flow=flow, totals=totals)
