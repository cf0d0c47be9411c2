import json
import subprocess
import sys

import pandas as pd
import pytest

import backtest
from backtest.runs.backtester import build_markets
from backtest.storage.price_identity import compute_data_hash
from backtest.strategies import sma_cross
from jaxbo import Choice, Float
from tests.support.markets import trade_cross
from tests.support.tuning import (
    GLOBAL_FACTORS,
    RANDOM_SEARCH,
    SIZE_SPACE,
    STORED_DIRECTORY,
    add_signal,
    build_funded_account,
    compute_cross_signal,
    compute_weighted_mean,
    follow_signal,
    tune_size,
)

REPLAY_SCRIPT = """
import sys, backtest
from tests.support.tuning import add_signal, follow_signal
bars = backtest.read_bars(f"{sys.argv[1]}/prices.csv")
run = backtest.replay(f"{sys.argv[1]}/winner.json", follow_signal, add_signal(bars, bars.signal))
run.trades.to_parquet(f"{sys.argv[1]}/trades.parquet")
print(repr(run.metrics["sharpe"]))
"""


@pytest.fixture(scope="module")
def bars(market):
    return add_signal(market, compute_cross_signal(market, 5, 40))


def test_replay_in_new_process_reproduces_trades_and_sharpe(bars, tmp_path, pytestconfig):
    account = build_funded_account(bars) | {"cash": 500}
    tuned = tune_size(bars, objective=compute_weighted_mean, **account)
    tuned.save(tmp_path / "winner.json")
    bars.drop(columns="rebalance").to_csv(tmp_path / "prices.csv")
    output = subprocess.check_output(
        [sys.executable, "-c", REPLAY_SCRIPT, tmp_path], cwd=pytestconfig.rootpath
    )
    assert float(output) == pytest.approx(tuned.in_sample_sharpe, rel=1e-12)
    expected = backtest.run(follow_signal, bars.iloc[:1200], tuned.best_params, **account).trades
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "trades.parquet"), expected, check_dtype=False)


def test_replay_raises_for_other_prices_strategy_or_file(bars, tmp_path, monkeypatch):
    path = tmp_path / "winner.json"
    tune_size(bars.iloc[100:]).save(path)
    assert backtest.replay(path, follow_signal, bars).equity.index.equals(bars.index[100:1220])
    with pytest.raises(ValueError, match="do not match the data_hash"):
        backtest.replay(path, follow_signal, bars.iloc[101:])
    monkeypatch.setitem(GLOBAL_FACTORS, "side", -1.0)
    with pytest.raises(ValueError, match="is not the one"):
        backtest.replay(path, follow_signal, bars)
    for text, message in {"[1]": r"must be a winner\.json", '{"version": 3}': "newer"}.items():
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            backtest.replay(path, follow_signal, bars)


def test_replay_restores_object_option_from_space(bars, tmp_path):
    def follow_selected_signal(bars, p):
        return follow_signal(bars, p | {"uses_global": p["predicate"]([])})

    space = SIZE_SPACE | {"predicate": Choice([any, all])}
    tuned = backtest.tune(follow_selected_signal, bars, space, **RANDOM_SEARCH)
    tuned.save(tmp_path / "winner.json")
    params = backtest.replay(tmp_path / "winner.json", follow_selected_signal, bars, space).params
    assert params["predicate"] is tuned.best_params["predicate"]


def test_version_1_winner_replays():
    bars = backtest.read_bars(STORED_DIRECTORY / "prices.csv")
    assert len(backtest.replay(STORED_DIRECTORY / "winner-1.json", sma_cross, bars).equity) == 48


@pytest.mark.slow
def test_version_1_portfolio_winner_replays_with_its_original_leverage(tmp_path):
    bars = backtest.read_bars(STORED_DIRECTORY / "prices.csv").iloc[:48]
    portfolio = backtest.Portfolio({"a": bars, "b": 2 * bars})
    saved = json.loads((STORED_DIRECTORY / "winner-1.json").read_text())
    costs = backtest.Costs(borrow=0, maintenance_margin=0)
    expected = backtest.run(trade_cross, portfolio, saved["params"], costs=costs).metrics
    saved |= {"data_hash": compute_data_hash(build_markets(portfolio)), "metrics": expected}
    (tmp_path / "winner.json").write_text(json.dumps(saved))
    with pytest.warns(UserWarning, match="replayed with that leverage"):
        run = backtest.replay(tmp_path / "winner.json", sma_cross, portfolio)
    assert run.metrics == pytest.approx(expected)


def test_array_parameters_and_object_options_are_restored(bars, tmp_path):
    def follow_transformed_signal(bars, p):
        return p["transform"](bars.signal) * p["weights"].mean()

    space = {"transform": Choice([abs]), "weights": Float(0.1, 1, shape=(3,))}
    tuned = backtest.tune(follow_transformed_signal, bars, space, **RANDOM_SEARCH)
    tuned.save(tmp_path / "winner.json")
    params = backtest.replay(tmp_path / "winner.json", follow_transformed_signal, bars, space).params
    assert params["transform"] is abs
    assert params["weights"].tolist() == tuned.best_params["weights"].tolist()
    with pytest.raises(AttributeError):
        tuned.verdict = None
