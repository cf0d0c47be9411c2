import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import lag, returns
from backtest.strategies import sma_cross
from tests.support.tuning import add_signal, follow_signal

GRID = pd.DataFrame(itertools.product([2, 5, 10, 20], [25, 60, 120, 250]), columns=["fast", "slow"])


def test_best_row_is_edge_on_planted_trend_and_not_on_noise(trending_market, market):
    verdict = backtest.evaluate_sweep(sma_cross, trending_market, GRID)
    table = backtest.sweep(sma_cross, trending_market, GRID)
    assert (verdict.edge, verdict.p_value < 0.001) == (True, True)
    assert verdict.table.equals(table)
    assert verdict.best_params == GRID.loc[table.sharpe.idxmax()].to_dict()
    assert not backtest.evaluate_sweep(sma_cross, market, GRID).edge


def test_same_sweep_is_counted_once_and_subset_of_it_counts_whole_sweep(trending_market):
    first = backtest.evaluate_sweep(sma_cross, trending_market, GRID)
    backtest.sweep(sma_cross, trending_market, GRID[::-1])
    assert backtest.evaluate_sweep(sma_cross, trending_market, GRID) == first
    subset = backtest.evaluate_sweep(sma_cross, trending_market, GRID[::3])
    assert (subset.searches, subset.adjusted_p_value > subset.p_value) == (2, True)


def test_objective_selects_row_on_several_markets(trending_market, market):
    markets = {"a": trending_market, "b": market[300:]}
    verdict = backtest.evaluate_sweep(sma_cross, markets, GRID, objective="max_drawdown")
    assert verdict.best_params == GRID.loc[verdict.table.max_drawdown.idxmin()].to_dict()


def test_long_position_in_rising_market_is_no_edge_and_ruined_row_is_not_ranked(rising_market):
    bars = add_signal(rising_market, rebalance=True)
    verdict = backtest.evaluate_sweep(follow_signal, bars, {"size": [-1.0, 0.5, 1.0]})
    assert (verdict.sharpe > 3, verdict.edge) == (True, False)
    assert list(backtest.evaluate_sweep(follow_signal, rising_market, {"size": [-1, 1.0]}).ranking) == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sets": GRID[:0]}, "at least one row"),
        ({"objective": ["sharpe"]}, "objective must be"),
        ({"objective": lambda x: np.nan}, "got NaN"),
    ],
)
def test_invalid_argument_raises(market, options, message):
    with pytest.raises(ValueError, match=message):
        backtest.evaluate_sweep(sma_cross, market, **{"sets": GRID} | options)


def test_metric_with_same_name_does_not_replace_objective(market):
    verdict = backtest.evaluate_sweep(
        sma_cross, market, GRID, objective=lambda x: -x.std(), metrics=[lambda x: x.std()]
    )
    assert verdict.best_params == GRID.loc[verdict.table["<lambda>"].idxmin()].to_dict()


def test_sweeps_of_other_columns_or_other_markets_are_counted_separately(market):
    signals = np.sign(np.random.default_rng(0).normal(size=(3, len(market))))
    verdicts = [backtest.evaluate_sweep(follow_signal, add_signal(market, x), {"size": 1.0}) for x in signals]
    assert [verdict.searches for verdict in verdicts] == [1, 2, 3]
    first, second, third = (backtest.synthetic_bars(1500, seed=seed) for seed in (21, 22, 23))
    for other in (second, third):
        backtest.sweep(sma_cross, {"a": first, "b": other}, GRID)
    assert backtest.evaluate_sweep(sma_cross, second, GRID).sweeps == 1


def test_sweep_of_unrelated_sets_counts_as_about_that_many_tries(market):
    def follow_lagged_return(bars, p):
        return jnp.sign(lag(returns(bars.close), p["lag"]))

    backtest.sweep(
        follow_lagged_return, market, {"lag": range(1, 201)}, costs=backtest.Costs(0.0), metrics=["sharpe"]
    )
    assert 100 < backtest.evaluate_sweep(sma_cross, market, GRID).tries < 230
