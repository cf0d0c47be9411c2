"""`trade_bar` by itself, with no loop and no `vmap`, on cases worked out on paper."""

from functools import partial

import jax
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from backtest.engine.account import Account
from backtest.engine.inputs import CostRates, MarketArrays
from backtest.engine.step import trade_bar
from backtest.loops import select_tree
from backtest.orders import EXIT_REASONS, EXIT_RULES, Orders

ZERO_RATES = CostRates(0.0, 0.0)
compiled_step = jax.jit(trade_bar)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def trade_rows(orders, *rows, rates=ZERO_RATES, step=compiled_step):
    """Return the result of the last of `rows`, each of which is open, high, low and close, or one price."""
    account = Account.create([name for name in EXIT_RULES if getattr(orders, name) is not None])
    for index, row in enumerate(rows):
        result = step(account, orders, MarketArrays(*np.broadcast_to(row, 4).astype(float)), index, rates)
        account = result.account
    return jax.device_get(result)


def get_exit(result):
    fill = result.account.last_fill
    assert fill.units == 0
    return approx(fill.price), EXIT_REASONS[int(fill.reason)]


def test_entry_pays_slippage_and_fee_from_the_cash():
    account = trade_rows(Orders(1.0), 100, rates=CostRates(0.01, 0.02)).account
    assert (account.last_fill.price, account.units, account.cash) == approx((102, 1 / (102 * 1.01), 0))
    assert (account.totals.fees, account.totals.slippage) == approx((0.01 / 1.01, 2 * account.units))


def test_unchanged_position_has_no_fill():
    result = trade_rows(Orders(-0.5), 100, 120)
    assert not result.may_fill
    assert (result.account.units, result.account.cash, result.account.totals.trades) == (-0.005, 1.5, 1)


def test_entry_and_stop_on_one_bar_are_separate_fills():
    result = trade_rows(Orders(1.0, stop_loss=0.05), (100, 101, 94, 96))
    assert (result.fill_at_open.price, result.fill_at_open.units) == (100, 0.01)
    assert get_exit(result) == (95, "stop_loss")
    assert (result.account.cash, result.account.last_fill.profit) == approx((0.95, -0.05))


@pytest.mark.parametrize(
    ("orders", "rows", "price", "reason"),
    [
        (Orders(-1.0, stop_loss=0.05), [100, 110], 110, "stop_loss"),
        (Orders(1.0, take_profit=0.1), [100, (100, 111, 100, 100)], 110, "take_profit"),
        (Orders(1.0, trailing_stop=0.1), [(100, 120, 100, 119), (119, 119, 107, 110)], 108, "trailing_stop"),
        (Orders(-1.0, trailing_stop=0.1), [(100, 100, 80, 81), (81, 90, 81, 85)], 88, "trailing_stop"),
        (Orders(1.0, max_bars=2.0), [101, 102, 103], 103, "max_bars"),
        (Orders(10.0), [100, (100, 100, 80, 100)], 90, "ruin"),
    ],
)
def test_each_exit_rule_works_without_the_others(orders, rows, price, reason):
    assert get_exit(trade_rows(orders, *rows)) == (price, reason)


def test_result_does_not_depend_on_jit_or_on_the_conditional():
    def update_always(flags, update, state, is_active=True):
        return select_tree(is_active, update(state), state)

    orders, rows = Orders(1.0, stop_loss=0.05), (100, 101, (100, 101, 94, 96))
    eager = trade_rows(orders, *rows, step=partial(trade_bar, update_if=update_always)).account
    expected = trade_rows(orders, *rows).account
    np.testing.assert_allclose(jax.tree.leaves(eager), jax.tree.leaves(expected), atol=1e-15)


def test_inactive_bar_leaves_the_account_unchanged():
    account = trade_rows(Orders(2.0), 100).account
    bar = MarketArrays(40.0, 40.0, 40.0, 40.0, interest=0.01, funding_at_open=0.01)
    result = compiled_step(account, Orders(-1.0), bar, 1, ZERO_RATES, is_active=False)
    assert jax.tree.leaves(result.account) == jax.tree.leaves(account)


def test_portfolio_defers_the_order_of_an_asset_without_a_bar():
    bar = MarketArrays(*[np.array([100.0, 50.0])] * 4, tradable=np.array([True, False]))
    account = compiled_step(
        Account.create(asset_shape=(2,)), Orders(np.full(2, 0.5)), bar, 0, ZERO_RATES
    ).account
    assert (account.units.tolist(), account.cash) == ([0.005, 0], 0.5)


def test_every_exit_field_of_orders_has_a_rule():
    assert set(Orders._fields) == {"position", "rebalance", *EXIT_RULES}
