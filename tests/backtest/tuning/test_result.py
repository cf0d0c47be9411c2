import pandas as pd
import pytest

import backtest
from backtest.strategies import sma_cross
from tests.support.tuning import BAYES_SEARCH, GLOBAL_FACTORS, replace_prices_from, tune_cross, tune_size


def test_holdout_prices_do_not_affect_result_until_opened(market, tuned):
    other = backtest.tune(sma_cross, replace_prices_from(1200, market), **BAYES_SEARCH)
    assert (other.best_params, other.verdict) == (tuned.best_params, tuned.verdict)
    for name in ("walk_forward", "returns", "trials", "learning_curve"):
        pd.testing.assert_frame_equal(getattr(other, name), getattr(tuned, name), check_exact=True)
    for name in ("checks", "overfitting", "data_hash", "run_id", "in_sample_score"):
        assert getattr(other, name) == getattr(tuned, name)
    assert other.open_holdout().metrics != tuned.open_holdout().metrics


def test_public_attributes_expose_no_holdout_bar_until_opened(market):
    tuned = tune_cross(market)
    searches = [tuned.final_search, *tuned.fold_searches]
    histories = [tuned.unsealed_history, tuned.record.history, *(x.procedure.history for x in searches)]
    segments = [tuned.in_sample, *(window.segment for window in tuned.record.windows)]
    backtesters = [x.backtesters[0] for x in histories] + [x.runs[0].backtester for x in segments]
    assert max(len(backtester.market.frames[None]) for backtester in backtesters) == 1200
    assert (tuned.opened_holdout, tuned.holdout_bar_count) == (None, 300)
    first_opening = tuned.open_holdout()
    tuned.open_holdout()
    assert tuned.opened_holdout is first_opening
    assert tuned.unsealed_history.index.equals(market.index)


def test_open_holdout_raises_when_strategy_changed_after_tuning(rising_market, monkeypatch):
    tuned = tune_size(rising_market, trials=2)
    monkeypatch.setitem(GLOBAL_FACTORS, "side", -1.0)
    with pytest.raises(ValueError, match="changed since"):
        tuned.open_holdout()
