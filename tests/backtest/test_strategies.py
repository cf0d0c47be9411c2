"""The built-in strategies."""

import numpy as np
import pytest

import backtest
import jaxbo
from backtest import strategies
from tests.support.orders import evaluate_strategy, run_positions


def compute_sides(strategy, bars, **params):
    run = run_positions(bars, evaluate_strategy(strategy, bars, **params)[0])
    return np.sign(run.units.to_numpy()[1:]).tolist()


def test_mean_reversion_equals_a_python_loop(market):
    z = (market.close - market.close.rolling(20).mean()) / market.close.rolling(20).std()
    expected = [0]
    for score in z[:-1]:
        retained = expected[-1] if expected[-1] * score < 0 else 0
        expected.append(-np.sign(score) if abs(score) > 1.5 else retained)
    assert compute_sides(strategies.mean_reversion, market, window=20, stretch=1.5) == expected[1:]


def test_breakout_equals_a_python_loop(market):
    high, low, expected = market.high.to_numpy(), market.low.to_numpy(), [0] * 31
    for t, close in list(enumerate(market.close))[30:-1]:
        has_exit = close < low[t - 10 : t].min() if expected[-1] > 0 else close > high[t - 10 : t].max()
        entry = int(close > high[t - 30 : t].max()) - int(close < low[t - 30 : t].min())
        expected.append(entry or (0 if has_exit else expected[-1]))
    assert compute_sides(strategies.breakout, market, entry=30, exit=10, atrs=1e3) == expected[1:]


@pytest.mark.parametrize("name", ["breakout", "ensemble", "switch"])
@pytest.mark.slow
def test_tune_uses_the_default_space_and_best_params_reproduce_the_score(market, name):
    strategy = getattr(strategies, name)
    tuned = backtest.tune(strategy, market, trials=12, folds=1, sampler=jaxbo.Random(), choose="best")
    assert list(tuned.best_params) == list(strategy.space)
    run = backtest.run(strategy, market.iloc[:1200], tuned.best_params)
    assert run.metrics["sharpe"] == pytest.approx(tuned.in_sample_sharpe)
    assert set(run.unused_params) <= {name for name, x in strategy.space.items() if x.when}
