import numpy as np
import pytest

import backtest
import jaxbo
from backtest.strategies import sma_cross
from tests.support.tuning import (
    ON_OFF_SPACE,
    WEIGHTS,
    add_signal,
    build_funded_account,
    compute_cross_signal,
    follow_signal,
    run_cross_from,
    tune_cross,
    tune_size,
)


def compute_sharpe_from(bars, params, start=0):
    """Return the Sharpe ratio of trading a moving-average cross from row `start`, computed by pandas."""
    returns = run_cross_from(bars, params, start).equity.iloc[max(start - 1, 0) :].pct_change().iloc[1:]
    return returns.mean() / returns.std() * 365.25**0.5


def test_score_is_weighted_sum_and_winner_meets_limits(market):
    tuned = tune_cross(market, objective=WEIGHTS, at_least={"trades": 60}, trials=12)
    metrics = backtest.run(sma_cross, market.iloc[:1200], tuned.best_params).metrics
    assert tuned.in_sample_score == pytest.approx(sum(x * metrics[name] for name, x in WEIGHTS.items()))
    assert tuned.in_sample_score == pytest.approx(tuned.trials.query("trades >= 60").value.max())
    assert tuned.in_sample_score < tuned.trials.value.max()


def test_unweighted_drawdown_is_minimised(market):
    tuned = tune_cross(market, objective="max_drawdown")
    assert -tuned.in_sample_score == tuned.trials.max_drawdown.min()


def test_custom_metric_is_maximised(market):
    bars, account = add_signal(market, compute_cross_signal(market, 5, 40)), build_funded_account(market)
    tuned = tune_size(bars, objective=np.min, **account)
    run = backtest.run(follow_signal, bars.iloc[:1200], tuned.best_params, **account)
    assert tuned.in_sample_score == pytest.approx(run.equity.pct_change().min())
    assert tuned.best_params["size"] == tuned.trials["size"].min()


def test_score_is_mean_over_inner_windows(market):
    tuned = tune_cross(market, windows=3)
    sharpes = [compute_sharpe_from(market.iloc[: x + 400], tuned.best_params, x) for x in (0, 400, 800)]
    assert tuned.in_sample_score == pytest.approx(np.mean(sharpes))


def test_rolling_window_is_scored_on_its_own_bars_and_embargo_is_not_traded(market):
    tuned = tune_cross(market, folds=backtest.WalkForward(2, train=400, purge=5, embargo=7))
    fold = tuned.walk_forward.iloc[1]
    assert fold.in_sample_sharpe == pytest.approx(compute_sharpe_from(market.iloc[:795], fold, 400))
    assert tuned.returns.index.equals(market.index[np.r_[407:800, 807:1200]])


def test_batched_hyperband_scores_winner_on_whole_window(market):
    sampler = jaxbo.Hyperband(jaxbo.Random(), min_budget=1, max_budget=9)
    tuned = tune_cross(market, sampler=sampler, trials=30, batch=4, folds=1)
    assert set(tuned.trials.budget) == {1, 3, 9}
    assert tuned.in_sample_score == pytest.approx(tuned.trials.query("budget == 9").value.max())
    assert tuned.in_sample_score == pytest.approx(compute_sharpe_from(market.iloc[:1200], tuned.best_params))


def test_trial_without_trades_does_not_beat_losing_trial():
    falling = add_signal(backtest.synthetic_bars(600, drift=-0.01))
    assert tune_size(falling, ON_OFF_SPACE).best_params == {"size": 1}
