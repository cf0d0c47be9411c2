"""`sweep` against `run`, its arguments, and what makes it compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import ema, sma
from tests.support.markets import FREE, make_bars, make_stop_parameter_sets, trade_cross_with_stops

METRICS = ["sharpe", "total_return", "max_drawdown", "trades"]


@pytest.mark.parametrize(("length", "count"), [(1500, 1), (1500, 2500), (9000, 11), (9000, 41)])
def test_sweep_equals_run(length, count):
    bars, sets = backtest.synthetic_bars(length), make_stop_parameter_sets(count)
    table = backtest.sweep(trade_cross_with_stops, bars, sets)
    pd.testing.assert_frame_equal(table[sets.columns], sets)
    for row in {0, count // 3, count // 2, count - 1}:
        run = backtest.run(trade_cross_with_stops, bars, sets.to_dict("records")[row])
        assert table.iloc[row, 4:].to_dict() == pytest.approx(run.metrics, rel=1e-9)


def test_result_has_the_index_of_sets_and_only_the_requested_metrics(market):
    sets = make_stop_parameter_sets(3).set_axis(["c", "a", "a"])
    table = backtest.sweep(trade_cross_with_stops, market, sets, metrics=METRICS)
    assert (list(table.index), list(table.columns)) == (["c", "a", "a"], [*sets.columns, *METRICS])
    assert list(backtest.sweep(trade_cross_with_stops, market, sets[:0], metrics=METRICS).columns) == list(
        table.columns
    )


def test_new_values_counts_and_lengths_compile_nothing(market, caplog):
    backtest.sweep(trade_cross_with_stops, market, make_stop_parameter_sets(5), metrics=METRICS)
    with jax.log_compiles():
        for count in (2, 7, 64, 300, 5000):
            costs = backtest.Costs(count / 1e6, 1 / count**2 / 100)
            backtest.sweep(
                trade_cross_with_stops,
                market.iloc[count % 97 :],
                make_stop_parameter_sets(count, count),
                metrics=METRICS,
                costs=costs,
            )
        assert "Compiling" not in caplog.text
        backtest.sweep(
            trade_cross_with_stops, market, make_stop_parameter_sets(1), metrics=["turnover", "beta"]
        )
        assert "Compiling" in caplog.text


def test_fast_path_for_one_set_on_a_long_history_equals_the_sweep():
    def follow_level(bars, p):
        position = jnp.where(bars.close > bars.level, 1.0, -0.5)
        return backtest.Orders(position, p["stop"], 0.02, trailing_stop=0.015, max_bars=300)

    bars = backtest.synthetic_bars(50_001, volatility=0.001, interval="min")
    bars["level"] = bars.close.rolling(500).mean()
    funding = pd.Series(0.0001, bars.index[::480] + pd.Timedelta(seconds=30))
    costs, stops = backtest.Costs(0.001, 0.0005, borrow=0.1, funding=funding), np.linspace(0.002, 0.03, 256)
    table = backtest.sweep(follow_level, bars, {"stop": stops}, costs=costs)
    for row in (0, 255):
        run = backtest.run(follow_level, bars, {"stop": stops[row]}, costs=costs)
        assert run.metrics == pytest.approx(table.iloc[row, 1:].to_dict(), rel=1e-9)
        assert run.trades.pnl.sum() == pytest.approx(run.equity.iloc[-1] - 10_000)
        assert len(run.trades) == run.metrics["trades"] > 500


def test_portfolio_of_a_hundred_assets_is_correct_in_every_lane():
    assets = {str(n): make_bars(1, 1, 1 + n / 99) for n in range(100)}  # The mean gain is 50%.
    shares = np.linspace(0, 1, 64)
    table = backtest.sweep(
        lambda bars, p: jnp.full(bars.close.shape, p["share"] / 100),
        backtest.Portfolio(assets),
        {"share": shares},
        costs=FREE,
        metrics="total_return",
    )
    np.testing.assert_allclose(table.total_return, shares / 2, atol=1e-12)


def test_rows_of_several_branches_equal_run_and_keep_their_order(market):
    def follow_average(bars, p):
        average = sma if p["kind"] == "simple" else ema
        return backtest.Orders(jnp.sign(bars.close - average(bars.close, p["window"])), p["stop"])

    rows = [("simple", 9, 0.05), ("other", 9, 0.05), ("simple", 30, None), ("simple", 30, 0.02)]
    sets = pd.DataFrame(rows, columns=["kind", "window", "stop"], dtype=object)
    runs = [backtest.run(follow_average, market, row).metrics["sharpe"] for row in sets.to_dict("records")]
    assert backtest.sweep(follow_average, market, sets, metrics="sharpe").sharpe.tolist() == pytest.approx(
        runs
    )
    assert len(set(runs)) == 4


def test_importing_and_running_leave_jax_in_single_precision(market):
    backtest.sweep(trade_cross_with_stops, market, make_stop_parameter_sets(200), metrics=METRICS)
    assert jnp.ones(1).dtype == jnp.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": ["sharp"]}, "no metric 'sharp'"),
        ({"costs": 0.001}, "must be a backtest.Costs"),
        ({"cash": 0}, "cash must be"),
        ({"delay": -1}, "delay must be"),
        ({"sets": make_stop_parameter_sets(2).assign(sharpe=1)}, "both a column"),
        ({"bars": backtest.synthetic_bars(5).iloc[:1]}, "at least 2 bars"),
        ({"strategy": "sma_cross"}, "must be a function"),
    ],
)
def test_invalid_argument_raises_with_its_name(market, arguments, message):
    with pytest.raises(ValueError, match=message):
        backtest.sweep(
            **{"strategy": trade_cross_with_stops, "bars": market, "sets": make_stop_parameter_sets(2)}
            | arguments
        )
