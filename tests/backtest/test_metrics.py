"""The built-in metrics against independent formulas."""

import empyrical
import numpy as np
import pytest
from scipy import stats

import backtest
from backtest.metrics import EquityTotals
from tests.support.markets import FREE, run_script, trade_cross_with_stops

PARAMS = {"fast": 10, "slow": 50, "stop": 0.05, "target": 0.2}


def test_metrics_equal_those_of_empyrical_and_scipy(market):
    run, year = backtest.run(trade_cross_with_stops, market, PARAMS), {"annualization": 365.25}
    returns, market_returns = (curve.pct_change().iloc[1:] for curve in (run.equity, run.buy_and_hold))
    line = stats.linregress(market_returns, returns)
    per_bar, skew, kurtosis = returns.mean() / returns.std(), stats.skew(returns), stats.kurtosis(returns) + 3
    below_peak = run.equity < run.equity.cummax()
    expected = {
        "total_return": empyrical.cum_returns_final(returns),
        "cagr": empyrical.annual_return(returns, **year),
        "volatility": empyrical.annual_volatility(returns, **year),
        "sharpe": empyrical.sharpe_ratio(returns, **year),
        "sortino": empyrical.sortino_ratio(returns, **year),
        "calmar": empyrical.calmar_ratio(returns, **year),
        "max_drawdown": -empyrical.max_drawdown(returns),
        "beta": empyrical.beta(returns, market_returns),
        "alpha": 365.25 * line.intercept,
        "sharpe_error": np.sqrt((1 - skew * per_bar + (kurtosis - 1) * per_bar**2 / 4) / 1499 * 365.25),
        "max_drawdown_bars": below_peak.groupby((~below_peak).cumsum()).sum().max(),
        "exposure": run.trades.bars.sum() / 1499,
        "buy_and_hold": market.close.iloc[-1] / market.open.iloc[50] - 1,
    }
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_turnover_is_annualised_traded_value_over_equity():
    run = run_script(100, 100, 100, 100, position=[1, -0.5, 0, 0])
    assert run.metrics["turnover"] == pytest.approx((1 + 1.5 + 0.5) / 3 * 365.25)


@pytest.mark.parametrize(
    ("prices", "position", "zeros"),
    [
        ([100, 90, 110, 100], 0, ["sharpe", "sortino", "calmar", "profit_factor", "win_rate", "trades"]),
        ([100, 100, 101, 105], 1, ["sortino", "calmar", "profit_factor", "max_drawdown"]),
        ([(p, p * 1.002, p, p * 1.002) for p in 100 * 1.002 ** np.arange(101)], 1, ["sharpe", "volatility"]),
    ],
    ids=["no trades", "no losses", "no variance"],
)
def test_ratio_is_zero_when_its_denominator_is_zero(prices, position, zeros):
    metrics = run_script(*prices, position=position, costs=FREE).metrics
    assert np.isfinite(list(metrics.values())).all()
    assert [metrics[name] for name in zeros] == [0] * len(zeros)


def test_custom_metric_receives_the_returns_in_run_and_sweep(market):
    metrics = {"worst": np.min, "sharpe": None}
    run = backtest.run(trade_cross_with_stops, market, PARAMS, metrics=metrics)
    assert run.metrics["worst"] == pytest.approx(run.equity.pct_change().min())
    assert (
        backtest.sweep(trade_cross_with_stops, market, [PARAMS] * 3, metrics=metrics).worst.tolist()
        == [run.metrics["worst"]] * 3
    )


def test_inactive_bar_changes_no_total_during_drawdown():
    totals = EquityTotals.create(0.0).add_bar(1.2, 1.1, True, True).add_bar(0.9, 0.8, True, True)
    assert totals.equity < totals.peak
    np.testing.assert_array_equal(totals.add_bar(2.0, 3.0, True, False), totals)
