"""Metrics that are averaged over several markets, each with its own account."""

import pandas as pd
import pytest

import backtest
import jaxbo
from backtest.strategies import sma_cross
from tests.support.markets import FREE, make_bars, read_scripted_orders, trade_cross_with_stops


@pytest.fixture(scope="module")
def markets(market):
    return {"long": market, "short": backtest.synthetic_bars(1200, seed=9).iloc[400:]}


def test_markets_of_different_lengths_score_as_the_mean_of_separate_runs(markets):
    params = {"fast": 10, "slow": 50, "stop": 0.05, "target": 0.1}
    separate = pd.DataFrame(
        [backtest.run(trade_cross_with_stops, bars, params).metrics for bars in markets.values()]
    )
    combined = backtest.run(trade_cross_with_stops, markets, params)
    assert combined["short"].metrics == pytest.approx(separate.iloc[1].to_dict())
    assert combined.metrics == pytest.approx(separate.mean().to_dict())
    assert backtest.sweep(trade_cross_with_stops, markets, pd.DataFrame([params])).sharpe[0] == pytest.approx(
        separate.sharpe.mean()
    )


def test_tune_truncates_every_market_at_the_same_time(markets):
    tuned = backtest.tune(sma_cross, markets, trials=12, folds=2, sampler=jaxbo.Random())
    fold = tuned.walk_forward.iloc[1]
    truncated = {name: bars.loc[: fold.train_end] for name, bars in markets.items()}
    run = backtest.run(sma_cross, truncated, {"fast": fold.fast, "slow": fold.slow})
    assert fold.in_sample_sharpe == pytest.approx(run.metrics["sharpe"])


def test_ruin_in_one_market_gives_the_mean_its_sharpe_ratio():
    markets = {
        "ruined": make_bars(100, 100, 120, 150, 180, 50, position=4.0),
        "steady": make_bars(100, 100, 101, 103, 104, 105, position=1.0),
    }
    run = backtest.run(read_scripted_orders, markets, costs=FREE, metrics="sharpe")
    assert run["steady"].metrics["sharpe"] > -run["ruined"].metrics["sharpe"]
    assert run.metrics == run["ruined"].metrics
    table = backtest.sweep(
        read_scripted_orders, markets, pd.DataFrame({"label": [1]}), costs=FREE, metrics="sharpe"
    )
    assert table.to_dict("records") == [pytest.approx({"label": 1} | run.metrics)]
