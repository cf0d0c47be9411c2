import numpy as np
import pytest

import backtest
import jaxbo
from backtest.strategies import sma_cross
from backtest.tuning import diagnostics
from backtest.tuning.design import evaluate_space
from backtest.validation import statistics
from jaxbo import Choice, Float, Int
from tests.support.tuning import (
    add_signal,
    build_history,
    build_procedure,
    compute_cross_signal,
    follow_signal,
    tune_cross,
)

SPACE = jaxbo.Problem({"a": Float(0, 1), "b": Int(1, 9), "c": Choice(["x", "y"])}, maximize="value").space


@pytest.fixture(scope="module")
def trend_tuned(trending_market):
    return tune_cross(trending_market, trials=12, folds=3)


def test_deflated_sharpe_uses_final_search_and_its_trials(trending_market, trend_tuned):
    checks, run = trend_tuned.checks, backtest.run(sma_cross, trending_market[:1200], trend_tuned.best_params)
    estimate = statistics.SharpeEstimate.create_from_returns(run.equity.pct_change().to_numpy())
    expected = estimate.compute_deflated_sharpe(12, trend_tuned.trials.sharpe.var() / 365.25)
    assert (checks.trials, checks.deflated_sharpe) == (12, pytest.approx(expected, abs=2e-3))
    assert checks.sharpe_interval[0] < trend_tuned.verdict.sharpe < checks.sharpe_interval[1]


def test_learning_curve_ends_at_mean_fold_sharpes(trend_tuned):
    curve, folds = trend_tuned.learning_curve, trend_tuned.walk_forward
    assert curve.iloc[-1].tolist() == pytest.approx([folds.in_sample_sharpe.mean(), folds.sharpe.mean()])
    assert curve.in_sample.iloc[3:].is_monotonic_increasing


def test_planted_trend_is_profitable_on_every_cpcv_path(trend_tuned):
    paths = trend_tuned.cpcv(4, 2, purge=5)
    assert len(paths) == 3
    assert (paths.sharpe > 1).all()
    assert set(trend_tuned.seed_spread(2)) == {"fast", "slow"}


def test_overfitting_is_zero_when_parameter_selects_side_of_planted_trend(trending_market):
    bars = add_signal(trending_market, compute_cross_signal(trending_market, 5, 40))[:1200]
    procedure = build_procedure(build_history(follow_signal, bars), {"size": Float(-1, 0.3)})
    assert (
        diagnostics.estimate_overfitting(evaluate_space(procedure.history, procedure.problem).net_returns)
        == 0
    )


def test_spread_is_zero_for_equal_parameters_and_one_for_random_ones():
    random = np.random.default_rng(0)
    param_sets = [
        {"a": random.random(), "b": random.integers(1, 10), "c": "xy"[random.integers(2)]} for _ in range(300)
    ]
    assert list(diagnostics.compute_spread(SPACE, param_sets).values()) == pytest.approx([1, 1, 1], abs=0.08)
    assert list(diagnostics.compute_spread(SPACE, param_sets[:1] * 3).values()) == [0, 0, 0]


def test_parameter_at_bound_of_its_range_is_reported():
    assert diagnostics.find_boundary_parameters(SPACE, {"a": 0.995, "b": 2, "c": "x"}) == ("a",)
    assert diagnostics.find_boundary_parameters(SPACE, {"a": 0.9, "b": 1, "c": "y"}) == ("b",)
