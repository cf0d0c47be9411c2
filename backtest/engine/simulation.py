"""The loop over bars. `run`, `sweep` and `tune` share it, and differ only in which results they read.

Call its functions inside a `vmap` over the axis `backtest.loops.SET_AXIS`, or when tracing one GPU thread.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from backtest import loops
from backtest.engine.account import Account, Fill
from backtest.engine.inputs import CostRates, MarketArrays
from backtest.engine.step import is_stopped_out, trade_bar
from backtest.metrics import EquityTotals, TradeTotals
from backtest.orders import EXIT_RULES, Orders
from backtest.tracing.strategy import EvaluatedStrategy


class OrderSource(NamedTuple):
    """Where the loop gets each bar's orders from.

    Attributes:
        callback: `callback(state, row, account)` returns its next state and the `Orders` to fill at the next
            open. `account` is as of the latest close, and `row` belongs to the bar `lag` before that open.
        initial_state: The callback's first state: any pytree of arrays.
        read_rows: `read_rows(first, size)` returns the callback's rows for `size` bars from bar `first`.
        exit_rules: The names of the `EXIT_RULES` that the orders use.
        warm_up: For each asset, the first bar whose close may decide a position.
        unchecked: The fields of the orders whose range is not checked.
        has_user_code: Whether `callback` may use any JAX operation, which rules out the fast tagged loop.
    """

    callback: Callable[[Any, Any, Account], tuple[Any, Orders]]
    initial_state: Any
    read_rows: Callable[[Array, int], Any]
    exit_rules: Collection[str]
    warm_up: Array
    unchecked: Collection[str] = ()
    has_user_code: bool = True


class LoopState(NamedTuple):
    """What the loop carries from one close to the next. `exposure` sums `compute_bar_weights` so far."""

    account: Account
    equity_totals: EquityTotals
    fill_at_open: Fill
    callback_state: Any
    exposure: Array


class Checkpoints(NamedTuple):
    """The sums so far of the returns and of each asset's weights, after every `BLOCK_SIZE` tradable bars."""

    returns: Array
    exposures: Array


class BarRecord(NamedTuple):
    """One row per bar, from the first bar that an order can reach.

    It holds the closing `equity` and that of buy-and-hold, the `market`; and each asset's latest fill as of
    the open and as of the close.
    """

    equity: Array
    market: Array
    at_open: Fill
    at_close: Fill


class SimulationResult(NamedTuple):
    """The result of `simulate_strategy`.

    Attributes:
        equity_totals: The running statistics of the equity curve.
        trade_totals: The sums over fills, with any open trade counted at the last close.
        record: The bar-by-bar record, or `None` in a GPU thread.
        checkpoints: A much shorter record, or `None` in a GPU thread.
        final_units: The holding of each asset at the last close.
        open_profit: The profit of each asset's open trade at the last close, or 0.
        next_position: The position to hold from the open after the last bar.
        has_invalid_order: Whether an order was out of range, in which case the result must not be used.
    """

    equity_totals: EquityTotals
    trade_totals: TradeTotals
    record: BarRecord | None
    checkpoints: Checkpoints | None
    final_units: Array
    open_profit: Array
    next_position: Array
    has_invalid_order: Array


def find_first_tradable_bar(market: MarketArrays, warm_up: Any, start: Any, lag: int) -> Any:
    """Return the index of the first bar at which a strategy can hold each asset, in NumPy if `warm_up` is."""
    xp = warm_up.__array_namespace__()
    first_decision_bar = (
        warm_up if market.tradable is None else xp.maximum(warm_up, xp.argmax(market.tradable, axis=0))
    )
    return xp.maximum(first_decision_bar + lag, start)


def compute_bar_weights(
    units_at_open: Any, units_at_close: Any, previous_close: Any, previous_equity: Any
) -> Any:
    """Return each asset's share of the equity during a bar, in NumPy or JAX. It is zero after ruin.

    A position that a stop ends inside the bar counts as held for half of it.
    """
    xp = previous_equity.__array_namespace__()
    return (
        (units_at_open + units_at_close)
        * previous_close
        / xp.where(previous_equity > 0, 2 * previous_equity, xp.inf)
    )


def trade_bars(
    source: OrderSource, market: MarketArrays, rates: CostRates, start: Array, stop: Array, lag: int
) -> tuple[LoopState, BarRecord | None, Checkpoints | None]:
    """Trade the bars in `range(start, stop)` from a flat account, and return the last state and the records.

    An order fills `lag` opens after the close that decided it. Buy-and-hold enters each asset at the first
    open at which those orders could.
    """
    market_entry = find_first_tradable_bar(market, source.warm_up, start, lag)
    market_units = 1.0 / jnp.take_along_axis(market.open, market_entry[None], axis=0, mode="clip")[0]

    def read_rows(first: Array, size: int) -> Any:
        indices = first + lag + jnp.arange(size)
        previous_closes = loops.slice_rows(market.close, first + lag - 1, size)
        return (
            indices,
            source.read_rows(first, size),
            loops.slice_rows(market, first + lag, size),
            previous_closes,
        )

    def run_bar(update_if: Callable, state: LoopState, row: Any, is_active: Array) -> tuple[LoopState, Array]:
        index, inputs, bar, previous_close = row
        callback_state, orders = source.callback(state.callback_state, inputs, state.account)
        account, fill_at_open, may_fill = trade_bar(
            state.account, orders, bar, index, rates, source.unchecked, is_active, update_if
        )
        market_equity = jnp.where(index >= market_entry, market_units * bar.close, 1.0).mean()
        equity, is_in_market = account.compute_equity(bar.close), jnp.any(fill_at_open.units != 0)
        totals = state.equity_totals.add_bar(equity, market_equity, is_in_market, is_active)
        callback_state = loops.select_tree(is_active, callback_state, state.callback_state)
        weights = compute_bar_weights(
            fill_at_open.units, account.units, previous_close, state.equity_totals.equity
        )
        exposure = state.exposure + weights * (
            is_active if bar.tradable is None else is_active & bar.tradable
        )
        return LoopState(account, totals, fill_at_open, callback_state, exposure), may_fill

    def get_record(state: LoopState) -> BarRecord:
        totals = state.equity_totals
        return BarRecord(totals.equity, totals.market, state.fill_at_open, state.account.last_fill)

    zero = loops.make_zero_per_set()
    account = Account.create(source.exit_rules, market.close.shape[1:], zero)
    return loops.scan_rows(
        lambda *arguments: run_bar(loops.update_if_any_set, *arguments)[0],
        LoopState(account, EquityTotals.create(zero), account.last_fill, source.initial_state, account.units),
        read_rows,
        len(market.close) - lag,
        get_record,
        span=(start - lag, stop - lag),
        fast_step=partial(run_bar, lambda flags, update, state, is_active: state),  # It never fills.
        is_tagged=not source.has_user_code,
        get_checkpoint=lambda state: Checkpoints(state.equity_totals.returns, state.exposure),
    )


def simulate_strategy(
    strategy: EvaluatedStrategy, market: MarketArrays, rates: CostRates, start: Array, stop: Array, lag: int
) -> SimulationResult:
    """Run `trade_bars` on the arrays of orders of `strategy`, and value what is still open at the end."""
    scalars, pending = strategy.scalar_fields, strategy.compute_orders(jnp.maximum(stop - lag, 0), lag)
    if strategy.traced.is_unlevered and market.funding_at_open is None and market.funding_within is None:
        market = market._replace(interest=None)  # Cash is never negative, so no bar need compute interest.
    source = OrderSource(
        callback=lambda state, row, account: (state, Orders(**scalars, **row)),
        initial_state=(),
        read_rows=strategy.compute_rows,
        exit_rules=[name for name in strategy.traced.order_fields if name in EXIT_RULES],
        warm_up=strategy.warm_up,
        unchecked=strategy.traced.unbounded_fields,
        has_user_code=False,
    )
    (account, equity_totals, *_), record, checkpoints = trade_bars(source, market, rates, start, stop, lag)

    closing_value = account.units * market.close[stop - 1]
    open_profit = jnp.where(account.units != 0, account.trade_cash_flow + closing_value, 0.0)
    stays_flat = is_stopped_out(account, pending, stop + lag - 1).all(axis=0) | account.is_ruined
    if market.delisted is not None:
        stays_flat |= market.delisted[stop - 1]
    next_position = jnp.where(stays_flat, 0.0, jnp.asarray(pending.position)[-1])
    totals = account.totals.add_profits(open_profit)
    return SimulationResult(
        equity_totals,
        totals,
        record,
        checkpoints,
        account.units,
        open_profit,
        next_position,
        account.has_invalid_order,
    )
