import json
import math
import shutil
from functools import partial

import pandas as pd
import pytest

import backtest
from backtest.storage import ledger
from backtest.strategies import sma_cross
from jaxbo import Choice
from tests.support.tuning import STORED_DIRECTORY, tune_cross

SETS = pd.DataFrame({"fast": [3, 5, 8, 13], "slow": [20, 40, 80, 160]})


@pytest.fixture
def tune(tmp_path):
    """A short search that records itself in the ledger of `tmp_path`."""
    return partial(tune_cross, trials=3, folds=1, out=tmp_path)


def test_distinct_searches_are_counted_and_repeats_are_not(tune, market, tmp_path):
    runs = [tune(market, seed=seed, trials=5) for seed in (0, 0, 1, 2, 1)]
    assert [run.verdict.searches for run in runs] == [1, 1, 2, 3, 3]
    assert runs[3].verdict.adjusted_p_value == pytest.approx(1.1 * runs[3].verdict.p_value)
    assert "3 distinct searches" in str(runs[3].verdict)
    assert runs[-1].checks.trials == 15
    assert runs[-1].checks.deflated_sharpe < runs[2].checks.deflated_sharpe
    assert len(list(tmp_path.glob("*/winner.json"))) == 3


def test_edge_of_first_search_is_lost_after_many_searches_of_other_spaces(tune):
    bars, options = backtest.synthetic_bars(1500, seed=1, edge=0.2), {"trials": 5, "folds": 2}
    first = tune(bars, **options).verdict
    assert first.edge
    for slow in range(20, 20 + math.ceil(math.sqrt(2 * 0.05 / first.p_value))):
        tune(bars, space={"fast": Choice([2]), "slow": Choice([slow])}, trials=1)
    assert not tune(bars, **options).verdict.edge


def test_sweep_counts_against_later_verdicts_on_same_prices_only(tune, market):
    before = tune(market, out=None).verdict
    for bars in (market, market, backtest.synthetic_bars(1500, seed=8)):
        backtest.sweep(sma_cross, bars, SETS)
    after = tune(market, out=None).verdict
    assert (after.searches, after.sweeps, after.tries) == (1, 1, before.tries + len(SETS))
    assert after.p_value == pytest.approx(min(before.p_value * after.tries / before.tries, 1), rel=0.02)
    assert "1 earlier sweep" in str(after)


@pytest.mark.parametrize("writer", ["sweep", "evaluate_sweep", "tune"])
def test_sweep_reaches_later_process_through_ledger(tune, market, tmp_path, writer):
    if writer == "tune":
        backtest.sweep(sma_cross, market, SETS)
        tune(market)
    else:
        getattr(backtest, writer)(sma_cross, market, SETS, out=tmp_path)
    ledger._process_sweeps.clear()
    tuned = tune(market)
    assert (tuned.verdict.sweeps, tuned.checks.trials) == (1, 3 + len(SETS))
    assert len(tuned.open_holdout().seen_by) == 1


def test_sliced_scaled_or_resampled_prices_count_as_same_market(tune, market):
    tune(market)
    variants = [market.iloc[200:], market * 3.7, backtest.resample(market, "2d")]
    assert [tune(bars).verdict.searches for bars in variants] == [2, 3, 4]


def test_other_dates_or_other_prices_count_as_different_market(tune, market):
    tune(market.iloc[:700])
    assert tune(market.iloc[700:]).verdict.searches == 1
    assert tune(backtest.synthetic_bars(700, seed=8)).verdict.searches == 1


def test_seen_by_lists_runs_that_opened_or_searched_holdout_bars(tune, market):
    first, second = tune(market), tune(market, seed=1)
    assert first.open_holdout().seen_by == ()
    assert second.open_holdout().seen_by == (first.run_id,)
    assert set(tune(market.iloc[:1000]).open_holdout().seen_by) == {first.run_id, second.run_id}


def test_seen_by_lists_sweep_of_holdout_without_ledger(tune, market):
    backtest.sweep(sma_cross, market[1200:], SETS)
    tuned = tune(market, out=None)
    assert (tuned.verdict.sweeps, len(tuned.open_holdout().seen_by)) == (0, 1)


def test_ledger_stores_no_bar_of_sealed_holdout(tune, market, tmp_path):
    tune(market)
    (sketch,) = json.loads((tmp_path / "ledger.jsonl").read_text())["markets"]
    assert sketch["last"] == market.index[1200].timestamp()


@pytest.mark.parametrize(("missing_bytes", "expected_counts"), [(1, [3, 4]), (40, [2, 3])])
def test_truncated_last_line_is_kept_only_if_complete(tune, market, tmp_path, missing_bytes, expected_counts):
    tune(market), tune(market, seed=1)
    path = tmp_path / "ledger.jsonl"
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    assert [tune(market, seed=seed).verdict.searches for seed in (2, 3)] == expected_counts


@pytest.mark.parametrize(
    ("text", "message"), [("oops\n", "line 1 .* is damaged"), ('{"version": 3}\n', "newer")]
)
def test_damaged_or_newer_ledger_raises_and_is_not_modified(tune, market, tmp_path, text, message):
    (tmp_path / "ledger.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        tune(market)
    assert (tmp_path / "ledger.jsonl").read_text() == text


def test_version_1_ledger_is_read(tune, tmp_path):
    shutil.copy(STORED_DIRECTORY / "ledger-1.jsonl", tmp_path / "ledger.jsonl")
    tuned = tune(backtest.read_bars(STORED_DIRECTORY / "prices.csv"), seed=5, trials=5)
    assert (tuned.verdict.searches, len(tuned.open_holdout().seen_by)) == (2, 1)
