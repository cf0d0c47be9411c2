"""The results of `run`, and their sensitivity to costs."""

import pandas as pd
import pytest

import backtest
from backtest import Costs
from tests.support.markets import run_script, trade_cross


def test_gross_return_and_break_even_fee_of_one_round_trip():
    funding = pd.Series(0.01, pd.date_range("2024-01-03", periods=1))
    run = run_script(100, 100, 110, position=[1, 0, 0], costs=Costs(0.01, 0.0, 0.1, funding))
    assert run.gross_return == pytest.approx(0.1)
    # 110 * (1 - fee) - 1.1 of funding = 100 * (1 + fee)
    assert run.break_even_fee == pytest.approx(8.9 / 210)


def test_total_return_is_zero_at_the_break_even_fee():
    bars, params = backtest.synthetic_bars(1500, edge=0.4), {"fast": 5, "slow": 30}
    fee = backtest.run(trade_cross, bars, params).break_even_fee
    assert backtest.run(trade_cross, bars, params, costs=Costs(backtest.Unchecked(fee))).metrics[
        "total_return"
    ] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("last", "position", "fee"), [(90, 1, 0), (110, 0, 0), (900, 1, float("inf"))])
def test_break_even_fee_is_zero_or_infinite_when_no_fee_breaks_even(last, position, fee):
    assert run_script(100, 100, last, position=position).break_even_fee == fee


def test_default_costs_charge_a_fee(market):
    assert backtest.run(trade_cross, market, {"fast": 5, "slow": 20}).metrics["fees"] > 0


def test_all_metrics_adds_every_built_in_metric_to_the_requested_ones(market):
    params = {"fast": 5, "slow": 20}
    run = backtest.run(trade_cross, market, params, metrics=[max, "fees"])
    assert list(run.metrics) == ["max", "fees"]
    assert run.all_metrics == backtest.run(trade_cross, market, params).metrics | run.metrics
