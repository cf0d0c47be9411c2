"""Fills worked out on paper. Bars are open, high, low, close."""

import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from backtest import Costs, Unchecked
from backtest.orders import EXIT_RULES
from tests.support.markets import run_script

NAN = float("nan")


def run_orders(*rows, **arguments):
    """Call `run_script` with every field of the orders present, so that these cases share one program.

    test_step.py covers each exit rule in the absence of the others.
    """
    return run_script(*rows, **dict.fromkeys([*EXIT_RULES, "rebalance"], NAN) | arguments)


def get_exits(run):
    return [(approx(price), reason) for price, reason in run.trades[["exit_price", "exit_reason"]].to_numpy()]


def test_order_fills_at_the_next_open():
    run = run_script(100, 110)
    assert run.trades.entry_price.tolist() == [110]
    assert run.metrics["total_return"] == approx(0)


def test_stop_loss_applies_on_the_entry_bar():
    assert get_exits(run_orders(100, (100, 101, 94, 96), 92, stop_loss=0.05)) == [(95, "stop_loss")]


@pytest.mark.parametrize(
    ("position", "bar", "exit", "ambiguous"),
    [
        (1, (100, 106, 94, 100), (95, "stop_loss"), 1),
        (-1, (100, 106, 94, 100), (105, "stop_loss"), 1),
        (1, (107, 108, 94, 100), (107, "take_profit"), 0),
        (-1, (93, 106, 92, 100), (93, "take_profit"), 0),
        (1, (90, 108, 88, 100), (90, "stop_loss"), 0),
        (-1, (110, 111, 94, 100), (110, "stop_loss"), 0),
        (1, (100, 106, 99, 100), (105, "take_profit"), 0),
    ],
)
def test_exit_priority_is_open_then_stop_then_target(position, bar, exit, ambiguous):
    run = run_orders(100, 100, bar, position=position, stop_loss=0.05, take_profit=0.05)
    assert get_exits(run) == [exit]
    assert run.metrics["ambiguous_bars"] == ambiguous


def test_stop_loss_triggers_on_the_low_although_the_close_is_above_it():
    assert get_exits(run_orders(100, 100, (100, 101, 97, 101), stop_loss=0.02)) == [(98, "stop_loss")]


def test_take_profit_fills_when_the_high_equals_its_level():
    run = run_orders(100, 100, (100, 110, 100, 100), stop_loss=NAN, take_profit=0.1)
    assert get_exits(run) == [(110, "take_profit")]


def test_units_are_fractional_when_the_price_exceeds_the_cash():
    run = run_script(50_000, 50_000, 55_000, cash=1000)
    assert run.trades.units.tolist() == approx([0.02])
    assert run.equity.tolist() == approx([1000, 1000, 1100])


def test_account_stays_flat_after_a_stop_until_the_position_changes_sign():
    run = run_orders(100, 100, 90, 90, 90, 80, 80, position=[1, 1, 0.5, 1, 0, 1, 1], stop_loss=0.05)
    assert (run.units != 0).tolist() == [False, True, False, False, False, False, True]


def test_resized_position_trades_the_difference_and_keeps_its_stop():
    run = run_orders(
        100, 100, 125, (125, 125, 80, 80), position=[0.5, 1, 1, 1], stop_loss=[0.1, 0.01, 0.01, 0.01]
    )
    assert run.units.tolist() == approx([0, 5, 9, 0])
    assert get_exits(run) == [(90, "stop_loss")]
    assert run.trades.pnl.tolist() == approx([-190])
    assert run.trades["return"].tolist() == approx([-190 / 900])


def test_units_are_constant_unless_rebalance_is_true():
    assert run_script(100, 100, 200, 200, position=0.5).units.tolist() == approx([0, 5, 5, 5])
    masked = run_orders(100, 100, 200, 200, position=0.5, rebalance=[False, False, True, False])
    assert masked.units.tolist() == approx([0, 5, 5, 3.75])


def test_trailing_stop_uses_the_highs_of_earlier_bars():
    run = run_orders(100, (100, 120, 100, 119), (119, 119, 107, 110), trailing_stop=0.1)
    assert get_exits(run) == [(108, "trailing_stop")]


def test_max_bars_exits_at_the_open_after_that_many_bars():
    run = run_orders(100, 101, 102, 103, 104, max_bars=2)
    assert get_exits(run) == [(103, "max_bars")]
    assert run.trades.bars.tolist() == [2]


@pytest.mark.parametrize(
    ("position", "bar", "price"),
    [
        (-1, (100, 250, 100, 100), 200 / 1.005),
        (4, (100, 100, 70, 100), 75 / 0.995),
        (-1, 300, 300),
        (10, (100, 100, 90.2, 100), 90 / 0.995),
        (-10, (100, 109.8, 100, 100), 110 / 1.005),
    ],
)
def test_account_is_liquidated_at_the_maintenance_margin_and_stays_ruined(position, bar, price):
    run = run_script(100, 100, bar, 100, 50, position=[position] * 3 + [-position] * 2)
    assert run.equity.tolist() == approx([1000, 1000, 0, 0, 0], abs=0, rel=1e-12)
    assert get_exits(run) == [(price, "ruin")]
    assert run.trades.pnl.tolist() == approx([-1000])
    assert (run.metrics["ruined"], run.metrics["max_drawdown"], run.metrics["cagr"]) == (1, 1, -1)


@pytest.mark.parametrize(
    ("bar", "orders", "is_ruined"),
    [
        ((100, 100, 90.5, 100), {}, False),
        (90.2, {"position": [10, 0, 0, 0]}, True),  # The exit comes too late.
        ((100, 100, 90, 100), {"stop_loss": 0.098}, True),
        ((100, 100, 90, 100), {"stop_loss": 0.09}, False),
        ((100, 100, 90.2, 100), {"costs": Costs(0, borrow=0.0, maintenance_margin=0)}, False),
    ],
)
def test_liquidation_depends_on_what_is_reached_first(bar, orders, is_ruined):
    assert run_orders(100, 100, bar, 110, **{"position": 10} | orders).metrics["ruined"] == is_ruined


def test_ruined_account_scores_below_a_losing_one_despite_a_positive_mean_return():
    ruined = run_script(100, 100, 120, 150, 180, 50, position=4)
    assert ruined.equity.pct_change().mean() > 0
    losing = run_script(100, 100, 101, 99, 100, 99).metrics
    for name in ("sharpe", "sortino", "alpha"):
        assert ruined.metrics[name] < losing[name] <= 1e-9
    assert ruined.metrics["sharpe"] == ruined.metrics["calmar"] == approx(-(365.25**0.5))


def test_stop_above_the_liquidation_price_prevents_liquidation():
    run = run_orders(100, 100, (100, 100, 70, 100), position=4, stop_loss=0.1)
    assert run.equity.iloc[-1] == approx(600)


def test_fee_and_slippage_are_charged_on_entry_and_exit():
    run = run_script(100, 100, 100, position=[1, 0, 0], costs=Costs(fee=0.01, slippage=Unchecked(0.02)))
    units = 1000 / (102 * 1.01)
    assert run.trades[["entry_price", "exit_price", "units"]].iloc[0].tolist() == approx([102, 98, units])
    assert run.equity.iloc[-1] == approx(units * 98 * 0.99)
    assert (run.metrics["fees"], run.metrics["slippage"]) == approx((units * 2, units * 4))


@pytest.mark.parametrize(("freq", "bar_count"), [("h", 27), ("4h", 8), ("D", 2)])
@pytest.mark.parametrize("position", [1, -1])
def test_funding_is_charged_once_per_settlement_at_any_bar_interval(freq, bar_count, position):
    entry = pd.Timestamp("2024-01-01", tz="UTC") + pd.Timedelta(1 if freq != "4h" else 4, freq[-1])
    times = pd.date_range(entry + pd.Timedelta("2h"), periods=6, freq="4h").floor(
        "h" if freq != "4h" else freq
    )
    funding = pd.Series(0.0001, times + pd.Timedelta("4h" if freq == "4h" else "0h"))
    run = run_script(
        *[100] * bar_count, position=position, freq=freq, cash=10_000, costs=Costs(0, funding=funding)
    )
    assert run.metrics["funding"] == approx(6 * position)
    assert run.equity.iloc[-1] == approx(10_000 - 6 * position)


@pytest.mark.parametrize(("position", "borrowed"), [(-1, 1000), (1, 0), (3, 2000)])
def test_borrowing_is_charged_on_shorts_and_on_leverage(position, borrowed):
    run = run_script(100, 100, 100, position=position, costs=Costs(0, borrow=0.36525))
    assert run.metrics["borrow"] == approx(borrowed * 0.001, abs=1e-12)


@pytest.mark.parametrize(("position", "borrowed"), [(-3, 0), (1, 0), (3, 2000)])
def test_borrowed_cash_costs_five_percent_by_default(position, borrowed):
    run = run_script(97, 97, 97, position=position, costs=Costs(0))
    assert run.metrics["borrow"] == approx(borrowed * 0.05 / 365.25, abs=0)
    assert run.gross_return == approx(0)
    assert run.weights.tolist() == approx([0, position, position], rel=1e-3)
    assert run.max_gross_exposure == approx(abs(position), rel=1e-3)


def test_perpetual_pays_funding_instead_of_interest():
    funding = pd.Series(0.001, pd.date_range("2024-01-03", periods=1))
    metrics = run_script(100, 100, 100, position=3, costs=Costs(0, funding=funding)).metrics
    assert (metrics["funding"], metrics["borrow"]) == (approx(3), 0)
    with pytest.raises(ValueError, match="a perpetual pays funding"):
        Costs.bybit_perpetual()


@pytest.mark.parametrize("offset", ["0s", "4ms", "-4ms", "2s"])
@pytest.mark.parametrize(("hour", "expected"), [(7, 10), (8, 0)])
def test_funding_stamped_slightly_off_an_open_settles_at_that_open(offset, hour, expected):
    funding = pd.Series([0.001], [pd.Timestamp("2024-01-01 08:00Z") + pd.Timedelta(offset)])
    position = [float(bar == hour - 1) for bar in range(11)]
    costs = Costs(0, funding=funding)
    run = run_script(*[100] * 11, position=position, freq="h", cash=10_000, costs=costs)
    assert run.metrics["funding"] == approx(expected)


def test_delay_postpones_each_fill_by_that_many_bars():
    run = run_script(100, 101, 102, 103, 104, position=[1, 0, 0, 0, 0], delay=2)
    assert run.trades[["entry_price", "exit_price"]].to_numpy().tolist() == [[103, 104]]


def test_open_trade_is_listed_last_and_valued_at_the_last_close():
    trades = run_script(100, 100, 110, (110, 110, 99, 99), position=[1, -1, -1, -1]).trades
    assert trades.pnl.tolist() == approx([100, 110])
    assert pd.isna(trades.iloc[-1][["exit_time", "exit_price"]]).all()


def test_next_position_is_the_last_order_unless_stopped_out():
    assert run_orders(100, 100, 100, position=[1, 1, -0.5], stop_loss=0.05).next_position == -0.5
    assert run_orders(100, 100, 90, position=1, stop_loss=0.05).next_position == 0
