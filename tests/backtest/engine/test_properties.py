"""Seeded random orders, on volatile markets, against the reference account."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import backtest
from tests.support.account import ReferenceAccount
from tests.support.markets import make_random_script, read_scripted_orders

PRICES = ["open", "high", "low", "close"]
LENGTH = 300


@pytest.fixture(scope="module", params=[(assets, seed) for assets in (1, 3) for seed in range(20)], ids=str)
def case(request):
    assets, seed = request.param
    random = np.random.default_rng(seed)
    frames = {name: make_random_script(random, [1, 1, 3, 9][seed % 4] / assets) for name in "ABC"[:assets]}
    times = pd.date_range("2015-01-01", periods=2 * LENGTH, freq="12h", tz="UTC")
    funding = pd.Series(random.normal(0, 0.002, len(times)), times)
    return frames, backtest.Costs(*random.uniform(0, [0.004, 0.004, 0.3]), funding), int(seed % 5 == 0)


def run_case(frames, costs, delay):
    bars = backtest.Portfolio(frames) if len(frames) > 1 else frames["A"]
    return backtest.run(read_scripted_orders, bars, costs=costs, cash=1000.0, delay=delay)


@pytest.fixture(scope="module")
def actual(case):
    return run_case(*case)


def test_equity_trades_and_costs_equal_the_reference_account(case, actual):
    assert_equals_reference(actual, *case)


@pytest.mark.parametrize("seed", range(12))
def test_closures_listings_and_default_interest_equal_the_reference_account(seed):
    random = np.random.default_rng(seed)
    frames = {name: make_random_script(random, [1, 3, 6][seed % 3] / 3) for name in "ABC"}
    frames["B"] = frames["B"][frames["B"].index.day_of_week < 5].iloc[: random.integers(100, 200)]
    frames["C"] = frames["C"][random.random(LENGTH) < [1, 0.8][seed % 2]].iloc[30:200]
    costs = backtest.Costs(0.001, 0.001, maintenance_margin=0.01 * seed)
    assert_equals_reference(run_case(frames, costs, 0), frames, costs, 0)


def assert_equals_reference(actual, frames, costs, delay):
    reference = ReferenceAccount(frames, costs, 1000.0, delay)
    assert_allclose(actual.equity, reference.equity, rtol=1e-8)
    assert {name: actual.metrics[name] for name in reference.cost_totals} == pytest.approx(
        reference.cost_totals
    )
    assert actual.metrics["ruined"] == reference.is_ruined

    trades = actual.trades.assign(asset=actual.trades.get("asset", "A")).sort_values(["entry_time", "asset"])
    expected = pd.DataFrame(reference.trades)
    assert actual.metrics["trades"] == len(expected)
    for name in ("asset", "entry_time", "exit_time", "exit_reason"):
        assert trades[name].tolist() == expected[name].tolist()
    is_solvent = (expected.exit_reason != "ruin").to_numpy()
    columns = ["entry_price", "exit_price", "units", "pnl"]
    assert_allclose(trades[columns][is_solvent], expected[columns][is_solvent], rtol=1e-7)


def test_trade_pnl_agrees_with_equity_and_metrics(actual):
    pnl = actual.trades.pnl
    assert pnl.sum() == pytest.approx(actual.equity.iloc[-1] - 1000)
    assert actual.metrics["win_rate"] == pytest.approx((pnl > 0).mean())
    assert actual.metrics["profit_factor"] == pytest.approx(pnl[pnl > 0].sum() / -pnl[pnl < 0].sum())


def test_metrics_are_invariant_to_the_price_scale(case, actual):
    frames, *rest = case
    scaled = {name: frame.assign(**frame[PRICES] * 3.7e-6) for name, frame in frames.items()}
    assert run_case(scaled, *rest).metrics == pytest.approx(actual.metrics, rel=1e-7)


def test_changing_or_removing_later_bars_leaves_earlier_equity_unchanged(case, actual):
    frames, *rest = case
    expected = actual.equity.iloc[:170].tolist()
    other = make_random_script(np.random.default_rng(99), 1)
    changed = {
        name: pd.concat([frame.iloc[:170], other.iloc[170:]]).assign(declared_split=1.0)
        for name, frame in frames.items()
    }
    assert run_case(changed, *rest).equity.iloc[:170].tolist() == expected
    assert (
        run_case({name: frame.iloc[:170] for name, frame in frames.items()}, *rest).equity.tolist()
        == expected
    )
