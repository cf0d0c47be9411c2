import pytest

import backtest
import jaxbo
from backtest.strategies import momentum, sma_cross
from backtest.tuning.tune import _exclude_invalid_bounds
from jaxbo import Float, Int
from tests.support.markets import trade_cross, trade_cross_with_stops
from tests.support.tuning import (
    BAYES_SEARCH,
    RANDOM_SEARCH,
    build_history,
    build_procedure,
    replace_prices_from,
    tune_cross,
)


def test_folds_are_contiguous_and_end_at_holdout(market, tuned):
    folds = tuned.walk_forward
    assert folds.test_start.tolist() == market.index[[300, 600, 900]].tolist()
    assert folds.train_end.tolist() == market.index[[299, 599, 899]].tolist()
    assert tuned.returns.index.equals(market.index[300:1200])
    assert tuned.open_holdout().equity.index.equals(market.index[1199:])
    assert (folds.fast < folds.slow).all()


def test_in_sample_scores_equal_run_on_training_bars(market, tuned):
    fold = tuned.walk_forward.iloc[1]
    run = backtest.run(sma_cross, market.iloc[:600], {"fast": fold.fast, "slow": fold.slow})
    assert fold.in_sample_sharpe == pytest.approx(run.metrics["sharpe"])
    final_run = backtest.run(sma_cross, market.iloc[:1200], tuned.best_params)
    assert tuned.in_sample_sharpe == pytest.approx(final_run.metrics["sharpe"])
    assert tuned.in_sample_sharpe in tuned.trials.value.tolist()


def assert_first_two_folds_ignore_later_prices(original, altered):
    columns = ["fast", "slow", "in_sample_sharpe"]
    assert altered.walk_forward[columns][:2].equals(original.walk_forward[columns][:2])
    assert altered.walk_forward.sharpe[2] != original.walk_forward.sharpe[2]


def test_test_window_does_not_affect_parameters_of_default_search(market, tuned):
    altered = backtest.tune(sma_cross, replace_prices_from(600, market), **BAYES_SEARCH)
    assert_first_two_folds_ignore_later_prices(tuned, altered)


ROLLING_FOLDS = backtest.WalkForward(train=300, test=300, purge=4, embargo=2)


@pytest.mark.parametrize(("market_count", "folds"), [(1, ROLLING_FOLDS), (2, 3), (2, ROLLING_FOLDS)])
def test_test_window_does_not_affect_its_fold_parameters(market, market_count, folds):
    original, altered = (
        tune_cross(bars if market_count == 1 else {"a": bars, "b": bars.iloc[100:] * 2}, folds=folds)
        for bars in (market, replace_prices_from(600, market))
    )
    assert_first_two_folds_ignore_later_prices(original, altered)


@pytest.mark.parametrize(("strategy", "options"), [(sma_cross, BAYES_SEARCH), (momentum, RANDOM_SEARCH)])
def test_strong_planted_trend_is_an_edge(trending_market, strategy, options):
    assert backtest.tune(strategy, trending_market, **options).verdict.edge


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"holdout": 20}, r"holdout must be a fraction .* got 20"),
        ({"holdout": 0.0005}, "holdout must cover at least 2 of the 1500 bars"),
        ({"folds": 0}, "folds must be"),
        ({"trials": 2.5}, "trials must be"),
        ({"folds": 500}, "requires at least 5010 bars"),
        ({"objective": "sharp"}, "metric.*'sharp'"),
        ({"objective": {"sharpe": 0}}, "objective must be a metric"),
        ({"at_least": {"trade": 3}}, "metric.*'trade'"),
        ({"at_most": 3}, "at_most must be a dict .* got 3"),
        ({"permutations": 5}, "at least 19"),
        ({"windows": 50}, "requires 500 bars"),
        ({"space": {"trades": Int(1, 5)}}, "result column, got 'trades'"),
        ({"strategy": trade_cross}, "space is required"),
        ({"objective": ["sharpe", "max_drawdown"], "choose": "plateau"}, "omit choose"),
        ({"objective": ["sharpe", "sharpe"]}, "each goal once"),
        ({"objective": []}, "objective must be"),
        ({"objective": ["sharpe", {"trades": 1}]}, "objective must be"),
        ({"objective": ["sharpe", "drawdown"]}, "metric.*'drawdown'"),
    ],
)
def test_invalid_argument_raises_value_error_that_names_it(market, arguments, message):
    with pytest.raises(ValueError, match=message):
        backtest.tune(**{"strategy": sma_cross, "bars": market} | arguments)


def test_misspelt_parameter_raises_value_error(market, monkeypatch):
    # The names are checked against the trace, so the scores need not come from a program of their own.
    def score_without_backtest(accounts, sets, metrics, workload):
        return dict.fromkeys(metrics, sets.numbers["stoploss"])

    monkeypatch.setattr("backtest.tuning.scoring.score_markets", score_without_backtest)
    with pytest.raises(ValueError, match="never reads the parameter 'stoploss'; did you mean"):
        tune_cross(market, space=sma_cross.space | {"stoploss": Float(0, 1)})


def test_stop_range_is_narrowed_at_zero_and_at_upper_limit(market):
    space = {"fast": Int(2, 3), "slow": Int(20, 21), "stop": Float(0, 1), "target": Float(0.01, 0.2)}
    parameters = _exclude_invalid_bounds(
        build_procedure(build_history(trade_cross_with_stops, market), space)
    ).parameters
    stop, target = parameters["stop"], parameters["target"]
    assert (stop.low, stop.high, target.low, target.high) == (1e-6, 1 - 1e-6, 0.01, 0.2)


@pytest.mark.parametrize(
    ("options", "expected_batch"),
    [
        ({"trials": 199}, 1),
        ({"trials": 200}, 8),
        ({"trials": 200, "batch": 2}, 2),
        ({"trials": 200, "sampler": jaxbo.TPE()}, 1),
    ],
)
def test_default_batch_is_above_one_only_for_long_bayes_search(market, monkeypatch, options, expected_batch):
    def raise_batch(procedure, *arguments):
        raise LookupError(procedure.batch)

    monkeypatch.setattr("backtest.tuning.tune.run_searches", raise_batch)
    with pytest.raises(LookupError, match=f"^{expected_batch}$"):
        backtest.tune(sma_cross, market, **options)
