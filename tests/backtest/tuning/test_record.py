import pytest

import backtest
from backtest.runs.backtester import Backtester
from backtest.strategies import sma_cross
from backtest.tuning.record import trade_window
from tests.support.markets import make_bars
from tests.support.tuning import build_history, run_cross_from, tune_cross


def test_fold_return_equals_run_on_its_window_less_closing_cost(market, tuned):
    fold = tuned.walk_forward.iloc[1]
    run = run_cross_from(market.iloc[:900], fold, 600)
    closing_cost = 0.001 * abs(run.units.iloc[-1]) * market.close.iloc[899]
    assert fold.total_return == pytest.approx((run.equity.iloc[-1] - closing_cost) / 10_000 - 1)
    assert tuned.verdict.total_return == pytest.approx((1 + tuned.walk_forward.total_return).prod() - 1)


def test_indicators_are_warm_at_window_start():
    """A slow average that started at row 20 would have no value until after the jump at row 22."""
    bars = make_bars(*[10] * 19, 20, 20, 20, *[25] * 18, declared_split=1.0, volume=1.0)
    history = build_history(sma_cross, bars, backtest.Costs(fee=0))
    assert trade_window(history, range(20, 40), {"fast": 2, "slow": 5}).total_return == pytest.approx(0.25)


def test_fold_without_usable_trial_stays_flat(market):
    tuned = tune_cross(market, at_least={"trades": 60}, trials=12, folds=5)
    fold = tuned.walk_forward.iloc[0]
    assert (fold.traded, fold.trades, fold.total_return) == (False, 0, 0)
    assert "stayed flat" in str(tuned.verdict)


def test_trades_and_costs_do_not_backtest_test_windows_again(market, monkeypatch):
    tuned = tune_cross(market)
    monkeypatch.delattr(Backtester, "evaluate_sets")
    assert len(tuned.trades) == tuned.record.get_count("trades") == tuned.verdict.trades
    assert tuned.record.cost_fractions["closing"] > 0
    assert tuned.record.summary["total_return"] == pytest.approx(tuned.verdict.total_return)
