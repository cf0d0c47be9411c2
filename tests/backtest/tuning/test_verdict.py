import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import backtest
from backtest.storage.ledger import SEARCH, SWEEP, SearchRecord
from backtest.tuning.design import Design
from backtest.tuning.ranges import RangeWidths
from backtest.tuning.record import TradedWindow, WalkForwardRecord, join_records, trade_window
from backtest.tuning.verdict import compute_verdict
from backtest.validation.alpha import BlockSums, Persistence, SpaceTest
from tests.support.tuning import (
    ON_OFF_SPACE,
    add_signal,
    build_funded_account,
    build_history,
    follow_signal,
    replace_prices_from,
    tune_cross,
    tune_size,
)


class SyntheticRecord(WalkForwardRecord):
    """A record of given returns, fully invested in a market of one asset."""

    def __init__(self, *windows, bars_per_year=365.0):
        backtester = SimpleNamespace(costs=None, trusted_columns=())
        super().__init__(SimpleNamespace(backtesters=[backtester], bars_per_year=bars_per_year), windows)
        ones = np.ones((len(self.returns), 1))
        self._block_sums = [BlockSums(self.returns, ones, self.market_returns[:, None], ones)]


def build_window(bar_count, trade_count, mean_return):
    """Return a window with a volatility of 1% a bar, on a flat market."""
    returns = mean_return + np.resize([0.01, -0.01], bar_count)
    return TradedWindow(None, None, returns, np.zeros(bar_count), trade_count, np.zeros((2, 1)), False, True)


def build_design(p_value=1e-7, has_faded=False):
    """Return a design of 100 sets with wide ranges that amount to 20 tries."""
    test = SpaceTest(p_value, 20.0, Persistence(has_faded=has_faded))
    return Design(test, np.zeros((100, 1)), test, RangeWidths({}))


def judge_windows(*windows, design=None, **options):
    return compute_verdict(design or build_design(), SyntheticRecord(*windows), **options)


@pytest.mark.parametrize("fee", [0.0, 0.001])
def test_long_position_in_rising_market_is_no_edge(rising_market, fee):
    verdict = tune_size(rising_market, ON_OFF_SPACE, costs=backtest.Costs(fee), trials=2, folds=3).verdict
    assert verdict.total_return > 1
    assert verdict.beta == pytest.approx(1, abs=0.01)
    assert not verdict.edge


def hold_first_asset(bars, p):
    return backtest.Orders(np.array([1.0, 0.0]) * (bars.close > 0), rebalance=True)


@pytest.mark.parametrize("holding", ["one_asset_of_two", "funding_income"])
def test_constant_position_has_no_alpha(holding):
    rising = backtest.synthetic_bars(1200, drift=0.002)
    if holding == "funding_income":
        account = build_funded_account(rising, funding_rate=-0.001)
        history = build_history(follow_signal, add_signal(rising, rebalance=True), **account)
    else:
        falling = backtest.synthetic_bars(1200, seed=1, drift=-0.002)
        history = build_history(hold_first_asset, backtest.Portfolio({"a": rising, "b": falling}))
    folds = backtest.WalkForward(5).build_folds(history.index)
    record = join_records([trade_window(history, x.test[0], {"size": 1.0}) for x in folds])
    verdict = compute_verdict(build_design(1.0), record)
    assert (verdict.total_return > 1, abs(verdict.alpha) < 0.03, verdict.trades) == (True, True, 5)
    assert "too few trades: 1 distinct" in str(verdict)


def test_strategy_without_trades_warns_and_gets_no_edge(market):
    with pytest.warns(UserWarning, match="best_params are arbitrary: no trial"):
        verdict = tune_size(add_signal(market, 0.0)).verdict
    assert (verdict.edge, verdict.p_value) == (False, 1)
    assert "no trade" in str(verdict)


def test_significant_alpha_without_profit_is_no_edge():
    market, noise = np.random.default_rng(0).normal([[-0.01], [0.002]], [[0.02], [0.001]], (2, 500))
    window = build_window(500, 50, 0.0)._replace(returns=market + noise, market_returns=market)
    verdict = judge_windows(window)
    assert verdict.p_value < 0.001
    assert not verdict.edge


@pytest.mark.parametrize(
    ("bar_count", "trade_count", "reason"), [(40, 20, "too little data"), (400, 3, "too few trades")]
)
def test_short_record_is_no_edge_despite_significant_alpha(bar_count, trade_count, reason):
    verdict = judge_windows(build_window(bar_count, trade_count, 0.01))
    assert (verdict.p_value < 1e-6, verdict.edge) == (True, False)
    assert reason in str(verdict)


def test_years_needed_scales_with_square_of_missing_t():
    verdict = judge_windows(build_window(730, 50, 0.0002), design=build_design(0.95 * stats.norm.sf(1)))
    assert verdict.years_needed == pytest.approx(2 * 1.645**2, rel=0.001)
    assert "5.4 years" in str(verdict)
    assert judge_windows(build_window(400, 50, -0.0005)).years_needed == math.inf


def test_significant_design_is_no_edge_unless_record_has_alpha():
    market, noise = np.random.default_rng(0).normal([[0.01], [-0.002]], [[0.02], [0.001]], (2, 500))
    verdict = judge_windows(
        build_window(500, 50, 0.0)._replace(returns=market + noise, market_returns=market)
    )
    assert (verdict.p_value < 1e-6, verdict.total_return > 0, verdict.edge) == (True, True, False)
    assert "needs more alpha" in str(verdict)


def test_strong_record_is_edge_that_design_missed_unless_it_was_selected_from_many_rows():
    window, design = build_window(400, 50, 0.002), build_design(0.5)
    tail = stats.norm.sf(400 * 0.002 / np.sqrt(400 * (0.002**2 + 0.01**2)))
    out_of_sample, selected = (judge_windows(window, design=design, row_count=n) for n in (0, 1000))
    assert (out_of_sample.edge, out_of_sample.p_value) == (True, pytest.approx(20 * tail))
    assert (selected.edge, selected.p_value) == (False, pytest.approx(20 * 200 * tail))


def test_faded_alpha_rules_out_edge_and_is_first_reason():
    verdict = judge_windows(build_window(400, 50, 0.001), design=build_design(has_faded=True))
    assert (verdict.faded, verdict.edge, "faded" in verdict.reasons[0]) == (True, False, True)


def test_planted_edge_passes_with_same_p_value_for_any_seed_and_fades_if_it_ends(trending_market):
    first, second = (tune_cross(trending_market, seed=seed, holdout=0).verdict for seed in (0, 1))
    assert (first.edge, first.faded, second.edge) == (True, False, True)
    weak = backtest.synthetic_bars(1500, seed=2, edge=0.12)
    assert len({tune_cross(weak, seed=seed).verdict.p_value for seed in (0, 1)}) == 1
    dead = tune_cross(replace_prices_from(750, trending_market), holdout=0).verdict
    assert (dead.edge, dead.faded) == (False, True)


@pytest.mark.parametrize(
    ("events", "factors"),
    [([SWEEP], (2, 2)), ([SEARCH], (1, 3)), ([SEARCH] * 3, (1, 10)), ([SWEEP, SEARCH], (2, 4.5))],
)
def test_other_searches_of_equal_size_multiply_p_values(events, factors):
    others = [SearchRecord(event, str(n), 100, str(n), 20.0) for n, event in enumerate(events)]
    verdict = judge_windows(build_window(400, 50, 0.001), design=build_design(0.0095), others=others)
    assert (verdict.p_value, verdict.adjusted_p_value) == pytest.approx(0.01 * np.array(factors))


def test_trusted_column_is_named_in_verdict(market):
    bars = add_signal(market, np.sign(market.close.shift(-1) - market.open.shift(-1)).fillna(0))
    verdict = tune_size(bars, trusted_columns=["signal"]).verdict
    assert (verdict.edge, verdict.trusted_columns) == (True, ("signal",))
    assert "['signal'] were not checked" in str(verdict)


@pytest.mark.parametrize(("timing_p_value", "is_edge"), [(0.05, True), (0.06, False)])
def test_edge_requires_significant_timing_p_value(timing_p_value, is_edge):
    record = SyntheticRecord(build_window(400, 50, 0.005))
    assert compute_verdict(build_design(), record, timing_p_value=timing_p_value).edge == is_edge


def test_ruined_fold_rules_out_edge_despite_profitable_folds():
    profitable = build_window(400, 50, 0.01)
    one_ruined_account = profitable._replace(has_ruined_account=True)
    total_loss = one_ruined_account._replace(returns=np.append(profitable.returns[:-1], -1.0))
    record = SyntheticRecord(profitable, total_loss, profitable)
    assert (record.returns[799], record.returns[800:].any(), profitable.returns.any()) == (-1, False, True)
    assert math.isnan(compute_verdict(build_design(), record).sharpe)
    verdict = judge_windows(profitable, one_ruined_account)
    assert (verdict.p_value < 1e-6, verdict.edge) == (True, False)
    assert "a market was ruined in fold 2" in verdict.reasons[0]
