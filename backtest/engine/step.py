"""One bar of trading, as a pure function of the account, the orders and the bar's prices.

    account = Account.create(exit_rules=["stop_loss"])
    bar = MarketArrays(*jnp.array([100.0, 101.0, 94.0, 96.0]))  # Open, high, low, close.
    result = trade_bar(account, Orders(1.0, stop_loss=0.05), bar, 0, CostRates(fee=0.0, slippage=0.0))
    result.fill_at_open.price, result.account.last_fill.price  # 100 and 95.

Nothing here depends on a device, a named axis or a loop. The exit rules are defined in `backtest.orders`.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, tree

from backtest.engine.account import (
    Account,
    Fill,
    apply_fill,
    charge_borrow,
    charge_funding,
    compute_fill_price,
    compute_proceeds,
)
from backtest.engine.inputs import CostRates, MarketArrays
from backtest.loops import select_max, select_tree
from backtest.orders import EXIT_REASONS, EXIT_RULES, Orders, get_exit_values, is_invalid_value

_MIN_WEIGHT = 1e-9  # A smaller fraction of equity is rounding error.
_CASH_ROUNDING = 1e-13  # Relative to the equity. A smaller cash balance is rounding error, not a loan.


class BarResult(NamedTuple):
    """The result of `trade_bar`.

    Attributes:
        account: The account at the close. Its `last_fill` includes any exit inside the bar.
        fill_at_open: The latest fill of each asset just after the open.
        may_fill: The assets that may have a fill or a funding payment inside this bar.
    """

    account: Account
    fill_at_open: Fill
    may_fill: Array


def update_if_any(flags: Array, update: Callable, state: Any, is_active: Any = True) -> Any:
    """Return `update(state)` if `is_active` and any of `flags` is true, otherwise `state`."""
    return lax.cond(is_active & jnp.any(flags), update, lambda state: state, state)


def trade_bar(
    account: Account,
    orders: Orders,
    bar: MarketArrays,
    index: Any,
    rates: CostRates,
    unchecked: Container[str] = (),
    is_active: Any = True,
    update_if: Callable = update_if_any,
) -> BarResult:
    """Charge interest and funding, fill `orders` at the open, take exits inside the bar, and move the stops.

    Args:
        account: The account at the previous close, created with the exit rules that `orders` uses.
        orders: The orders that were decided at an earlier close: scalars, or one value per asset. The
            position must not be NaN.
        bar: One row of the market's arrays.
        index: The index of this bar, from which a timeout is counted.
        rates: The fee, the slippage and the maintenance margin.
        unchecked: The fields of `orders` whose range is not checked.
        is_active: If false, the account is returned unchanged.
        update_if: The conditional that skips the fill code, with the signature of `update_if_any`. It may
            apply an update although no flag is true, since the update then changes nothing.
    """
    if bar.delisted is not None:
        orders = orders._replace(position=jnp.where(bar.delisted, 0.0, orders.position))
    # Zero rates are cheaper than selecting the old state, which XLA turns into masked stores.
    charges = bar.interest, bar.borrow, bar.funding_at_open
    interest, borrow, funding = tree.map(lambda rate: rate * is_active, charges)
    account = charge_funding(charge_borrow(account, bar.open, interest, borrow), bar.open, funding)

    def apply_fills(state: tuple[Account, Fill]) -> tuple[Account, Fill]:
        opened = _fill_orders(state[0], orders, bar, index, rates, unchecked, update_if)
        funded = charge_funding(opened, bar.open, bar.funding_within)
        take_exits = partial(_take_exits, bar, rates, update_if)
        return update_if(_may_exit(funded, bar, rates), take_exits, funded), opened.last_fill

    may_fill = _has_due_order(account, orders, bar, index) | _may_exit(account, bar, rates)
    if bar.funding_within is not None:
        may_fill |= bar.funding_within != 0
    account, fill_at_open = update_if(may_fill, apply_fills, (account, account.last_fill), is_active)
    levels = select_tree(is_active, account.levels.move_stops(account.units, bar), account.levels)
    return BarResult(account._replace(levels=levels), fill_at_open, may_fill)


def is_stopped_out(account: Account, orders: Orders, index: Array) -> Array:
    """Return the assets that must be flat at bar `index`, since an exit rule ends the trade on their side."""
    has_ended = account.units == 0
    if _has_timeout(orders):
        has_ended |= index >= account.levels.deadline
    return has_ended & (orders.position * account.target_position > 0)


def _has_timeout(orders: Orders) -> bool:
    return any(EXIT_RULES[name].kind == "timeout" for name in get_exit_values(orders))


def _is_rebalanced(orders: Orders) -> Array:
    return jnp.asarray(0.0 if orders.rebalance is None else orders.rebalance) > 0


def _has_pending_order(account: Account, orders: Orders, index: Array) -> Array:
    """Return the assets whose target position changed, that are to be rebalanced, or that have timed out."""
    is_pending = account.target_position != orders.position
    if orders.rebalance is not None:
        is_pending |= _is_rebalanced(orders)
    if _has_timeout(orders):
        is_pending |= (account.units != 0) & (index >= account.levels.deadline)
    return is_pending


def _can_fill(bar: MarketArrays) -> Array:
    """Return the assets of a portfolio that have a bar, or that are delisted and sold at their last price."""
    return jnp.asarray(bar.tradable) if bar.delisted is None else bar.delisted | jnp.asarray(bar.tradable)


def _has_due_order(account: Account, orders: Orders, bar: MarketArrays, index: Array) -> Array:
    """Return the assets with an order to fill at this open, or a rebalance to defer until they reopen."""
    is_pending = _has_pending_order(account, orders, index)
    if bar.tradable is None:
        return is_pending
    return (is_pending & _can_fill(bar)) | (_is_rebalanced(orders) & (account.units != 0))


def _fill_orders(
    account: Account,
    orders: Orders,
    bar: MarketArrays,
    index: Array,
    rates: CostRates,
    unchecked: Container,
    update_if: Callable,
) -> Account:
    """Fill the orders that are due at the open, and set the exit levels of the trades that they start."""
    target, is_pending = jnp.asarray(orders.position), _has_pending_order(account, orders, index)
    is_due = is_pending if bar.tradable is None else is_pending & _can_fill(bar)
    is_any_due = jnp.any(is_due)

    def apply_orders(account: Account) -> Account:
        is_same_side = target * account.target_position > 0
        is_stopped = is_stopped_out(account, orders, index)
        weight = jnp.where(is_stopped, 0.0, target)
        recorded = jnp.where(is_due, target, account.target_position)
        # A gap through a stop ends the trade before it can be resized, and one through the margin ends all.
        is_gapped = jnp.logical_or(*account.levels.is_reached(bar.open, bar.open))
        has_margin = account.compute_excess_margin(account.units * bar.open, rates) > 0
        is_trading = is_due & ~(is_same_side & is_gapped) & ~account.is_ruined & has_margin
        if bar.tradable is not None:
            held = account.units * bar.open / account.compute_equity(bar.open)
            is_waiting = is_pending & ~is_due
            weight, is_limited = _limit_increases(held, weight, is_trading, is_waiting)
            is_trading &= ~(is_limited & (weight == held))
            # An order stays pending for as long as the recorded position differs from the target.
            recorded = jnp.where(is_waiting & _is_rebalanced(orders) & (account.units != 0), held, recorded)
            recorded = jnp.where(is_limited, weight, recorded)
        units, price, equity = _size_orders(account, weight, is_trading, bar.open, rates)
        is_entering = is_trading & ~is_same_side & (weight != 0)
        levels = account.levels.compute_at_entry(orders, target > 0, price, index)
        reason = is_stopped * account.levels.get_reason("timeout")  # Otherwise 0, which is "signal".
        if bar.delisted is not None:
            reason = jnp.where(bar.delisted, EXIT_REASONS.index("delisted"), reason)
        filled = apply_fill(account, units, bar.open, price, reason, rates)
        if bar.interest is not None:
            is_rounding_error = is_any_due & (jnp.abs(filled.cash) < _CASH_ROUNDING * equity)
            filled = filled._replace(cash=jnp.where(is_rounding_error, 0.0, filled.cash))
        levels = select_tree(is_entering, levels, account.levels)
        is_ruined = account.is_ruined | (is_any_due & ~((equity > 0) & has_margin))
        is_invalid = account.has_invalid_order | (is_any_due & _is_invalid(orders, is_entering, unchecked))
        filled = filled._replace(target_position=recorded, levels=levels)
        return filled._replace(is_ruined=is_ruined, has_invalid_order=is_invalid)

    return update_if(_has_due_order(account, orders, bar, index), apply_orders, account)


def _limit_increases(held: Array, target: Array, is_trading: Array, is_waiting: Array) -> tuple[Array, Array]:
    """Return the weights to trade to, and the assets for which they fall short of `target`.

    A waiting asset has an order and a closed market. Whatever such assets hold beyond their target is taken
    pro rata from the increases of the trading assets, so that the orders add no unrequested exposure.
    """
    excess = jnp.sum(jnp.where(is_waiting, select_max(jnp.abs(held) - jnp.abs(target), 0.0), 0.0))
    retained = jnp.where(held * target > 0, held, 0.0)
    increase = jnp.where(is_trading, select_max(jnp.abs(target) - jnp.abs(retained), 0.0), 0.0)
    allowed = increase.sum() - excess
    fraction = jnp.where(allowed > _MIN_WEIGHT, allowed / increase.sum(), 0.0)
    is_limited = (excess > _MIN_WEIGHT) & (increase > 0)
    return jnp.where(is_limited, retained + fraction * (target - retained), target), is_limited


def _size_orders(account: Account, weight: Array, is_trading: Array, quote: Array, rates: CostRates) -> tuple:
    """Return the units to hold, their fill prices, and the equity E that is left after their fees.

    The units are worth `weight` times E at the fill price. With v the value now held and s the side,
    E = cash + sum(v - fee * s * (weight * E - v)).
    """
    held = account.units
    side = jnp.where(weight * account.compute_equity(quote) > held * quote, 1.0, -1.0)
    price = jnp.where(is_trading, compute_fill_price(quote, side, rates), quote)
    fee = jnp.where(is_trading, side * rates.fee, 0.0)
    equity = account.cash + jnp.sum(held * price * (1.0 + fee))
    units = equity * (weight / (price * (1.0 + jnp.sum(fee * weight))))
    # Where costs outweigh a tiny change, the side would reverse and the slippage become a gain.
    return jnp.where(is_trading & (equity > 0) & (side * (units - held) > 0), units, held), price, equity


def _is_invalid(orders: Orders, is_entering: Array, unchecked: Container[str]) -> Array:
    """Return whether the position, or an exit rule's value for an entering asset, is invalid.

    An invalid value counts as infinite exposure, since each extra reduction over assets slows a sweep by 5%.
    """
    exposure = jnp.abs(orders.position)
    for name, value in get_exit_values(orders).items():
        is_invalid = is_invalid_value(name, jnp.asarray(value), name not in unchecked)
        exposure = jnp.where(is_entering & is_invalid, jnp.inf, exposure)
    return is_invalid_value("position", exposure.sum(), "position" not in unchecked)


def _has_hit_level(account: Account, bar: MarketArrays) -> Array:
    is_hit = (account.units != 0) & jnp.logical_or(*account.levels.is_reached(bar.low, bar.high))
    return is_hit if bar.tradable is None else is_hit & bar.tradable


def _may_exit(account: Account, bar: MarketArrays, rates: CostRates) -> Array:
    """Return the holdings that a stop, a target or a liquidation may end inside this bar.

    The margin test is `compute_excess_margin` at the worst prices, arranged so that all parameter sets share
    the products.
    """
    margin = rates.maintenance_margin
    marks = jnp.where(account.units > 0, bar.low * (1.0 - margin), bar.high * (1.0 + margin))
    may_be_ruined = account.is_ruined | (account.compute_equity(marks) <= 0)
    return _has_hit_level(account, bar) | ((account.units != 0) & may_be_ruined)


def _take_exits(bar: MarketArrays, rates: CostRates, update_if: Callable, account: Account) -> Account:
    """Fill the stops and targets that this bar reaches, unless the account is liquidated first.

    The open is tested first. After it the order of the high and the low is unknown, so the worse comes first.
    """
    is_long, levels, is_hit = account.units > 0, account.levels, _has_hit_level(account, bar)
    is_below, is_above = levels.is_reached(bar.low, bar.high)
    opens_below, opens_above = levels.is_reached(bar.open, bar.open)
    is_gapped = opens_below | opens_above
    is_at_floor = jnp.where(is_gapped, opens_below, is_below & (is_long | ~is_above))
    is_stop = is_at_floor == is_long
    level = bar.open if levels.floor is None else jnp.where(is_at_floor, levels.floor, levels.ceiling)
    quote = jnp.where(is_gapped | ~is_hit, bar.open, level)
    price = compute_fill_price(quote, jnp.where(is_long, -1.0, 1.0), rates)

    # A holding that exits at the open or at its stop never reaches the adverse price.
    proceeds = compute_proceeds(account.units, price, rates)
    adverse_price = jnp.where(is_long, bar.low, bar.high)
    worst = jnp.where(is_hit & (is_gapped | is_stop), proceeds, account.units * adverse_price)
    is_ruined = account.is_ruined | (account.compute_excess_margin(worst, rates) <= 0)
    liquidate = partial(_liquidate_holdings, is_ruined, worst, bar, rates)
    account = update_if(is_ruined & (account.units != 0), liquidate, account)

    reason = jnp.where(is_stop, levels.get_reason("stop"), levels.get_reason("target"))
    exited = apply_fill(account, jnp.where(is_hit, 0.0, account.units), quote, price, reason, rates)
    totals = exited.totals.add(ambiguous_bars=jnp.any(is_hit & is_below & is_above & ~is_gapped))
    last_fill = select_tree(is_ruined, account.last_fill, exited.last_fill)
    return exited._replace(last_fill=last_fill, totals=totals)


def _liquidate_holdings(
    is_ruined: Array, worst: Array, bar: MarketArrays, rates: CostRates, account: Account
) -> Account:
    """Close everything where equity reaches the maintenance margin, between the open and the `worst` values.

    The margin that remains is forfeited, as it is to an exchange's insurance fund. The trades share that
    loss or, after a gap, the write-off of the debt.
    """
    is_closing = is_ruined & (account.units != 0)
    at_open, lowest = (account.compute_excess_margin(x, rates) for x in (account.units * bar.open, worst))
    has_margin = at_open > 0
    fraction = jnp.where(
        has_margin & (lowest < 0), at_open / (at_open - lowest), has_margin & ~account.is_ruined
    )
    price = jnp.where(is_closing, bar.open + fraction * (worst / account.units - bar.open), bar.open)
    size = jnp.abs(account.units) * price
    forfeited = jnp.where(is_closing, account.compute_equity(price) * size / size.sum(), 0.0)
    account = account._replace(trade_cash_flow=account.trade_cash_flow - forfeited, is_ruined=is_ruined)
    units = jnp.where(is_ruined, 0.0, account.units)
    account = apply_fill(account, units, price, price, EXIT_REASONS.index("ruin"), CostRates(0.0, 0.0))
    return account._replace(cash=jnp.where(is_ruined, 0.0, account.cash))
