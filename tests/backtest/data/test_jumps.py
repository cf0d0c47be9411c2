"""Splits, changes of unit, real crashes, and bars whose high and low do not bound them."""

import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.bars import PRICES
from backtest.runs.backtester import build_markets
from backtest.storage.price_identity import compute_data_hash
from jaxbo import Int
from tests.support.markets import FREE, make_bars, run_script, trade_cross, trade_cross_with_stops

SPLIT_DATE = "2015-04-11"  # Row 100.


def buy_and_hold(bars, p):
    return bars.close > 0


def apply_split(bars, ratio, day=SPLIT_DATE):
    bars = bars.copy()
    bars.loc[day:, list(PRICES)] /= ratio
    return bars


def compute_total_return(bars):
    return backtest.run(buy_and_hold, bars, costs=FREE).metrics["total_return"]


@pytest.mark.parametrize("ratio", ["3/2", "2", "3", "7", "20", "1/2", "1/10", "100", "1/1000"])
def test_split_raises_until_declared(market, ratio):
    factor = pd.eval(ratio)
    bars, expected_growth = apply_split(market, factor), market.close.iloc[-1] / market.open.iloc[1]
    with pytest.raises(
        ValueError, match=f"--split {SPLIT_DATE}={ratio.replace('3/2', '1.5')}\\).*{SPLIT_DATE}=1\\)"
    ):
        compute_total_return(bars)
    assert 1 + compute_total_return(backtest.as_bars(bars, splits={SPLIT_DATE: ratio})) == pytest.approx(
        expected_growth
    )
    assert 1 + compute_total_return(backtest.as_bars(bars, splits={SPLIT_DATE: 1})) == pytest.approx(
        expected_growth / factor
    )


def test_run_scales_all_four_prices_by_adjusted_close(market):
    params = {"fast": 5, "slow": 20, "stop": 0.02, "target": 0.03}
    bars = apply_split(market, 2).assign(**{"Adj Close": market.close})
    actual, expected = (backtest.run(trade_cross_with_stops, x, params).equity for x in (bars, market))
    np.testing.assert_allclose(actual, expected)
    with pytest.raises(ValueError, match=SPLIT_DATE):
        compute_total_return(backtest.as_bars(bars, adjust=False))
    with pytest.raises(ValueError, match="would create a jump"):
        compute_total_return(backtest.as_bars(bars, splits={SPLIT_DATE: 2}))


def test_adjusted_prices_do_not_depend_on_a_later_split():
    bars = make_bars(100, 100, 100, 50, 50, adj_close=50, adjOpen=50, volume=1, adjVolume=[2, 2, 2, 1, 1])
    for name, expected in {"close": 100, "low": 100, "adj_close": 100, "adjOpen": 100}.items():
        assert build_markets(bars)[0].get_column(name).tolist() == [expected] * 5
    assert build_markets(bars)[0].get_column("adjVolume")[0] == 1
    assert backtest.resample(bars, "1d").close.tolist() == [100] * 5


def test_adjusted_prefix_is_independent_of_later_rows(market):
    def download_prefix(row_count):
        factors = np.cumprod(np.where(np.arange(row_count) % 50 == 49, 1.02, 1.0))
        bars = market[:row_count]
        return build_markets(bars.assign(adj_close=bars.close * factors / factors[-1]))[0]

    for name in (*PRICES, "adj_close"):
        np.testing.assert_allclose(
            download_prefix(120).get_column(name), download_prefix(400).get_column(name)[:120]
        )


def test_data_hash_of_adjusted_prices_is_on_the_scale_of_adj_close(market):
    adjusted = market.assign(adj_close=0.3 * market.close)
    assert compute_data_hash(build_markets(adjusted)) == compute_data_hash(build_markets(0.3 * market))


@pytest.mark.parametrize(
    ("frequency", "ratio", "volume", "market_cap", "is_suspect"),
    [
        ("D", 1.52, 1, None, False),
        ("D", 2.03, 3, None, False),
        ("D", 2.03, 1, None, True),
        ("B", 1.52, 1, None, True),
        ("B", 2.03, 1, 0.5, False),
        ("B", 2.03, 1, 1, True),
    ],
)
def test_crash_in_closes_is_distinguished_from_a_split(frequency, ratio, volume, market_cap, is_suspect):
    bars = make_bars(*[100] * 30, 100 / ratio, freq=frequency, volume=[1] * 30 + [volume])
    bars = bars.assign(market_cap=[1] * 30 + [market_cap]) if market_cap else bars
    assert bool(backtest.audit(bars).jumps) == is_suspect


def test_split_in_adjusted_close_is_detected(market):
    bars = apply_split(market, 2)
    with pytest.raises(ValueError, match=SPLIT_DATE):
        compute_total_return(bars.assign(adj_close=0.9 * bars.close))


def test_unit_change_inside_bar_raises_despite_declared_split(market):
    bars = market.copy()
    bars.loc[SPLIT_DATE, ["low", "close"]] /= 100
    with pytest.raises(ValueError, match=f"bar of {SPLIT_DATE}.*delete that row"):
        compute_total_return(backtest.as_bars(bars, splits={"2015-04-12": 0.01}))


@pytest.mark.parametrize(
    ("bar", "volume"),
    [
        pytest.param((1, 1, 0.78, 0.78), 2, id="1987"),
        pytest.param((1, 1, 0.45, 0.5), 1, id="a coin halves within a bar"),
        pytest.param((1, 1, 0.0003, 0.9), 1, id="a flash crash"),
        pytest.param((2, 2.9, 1.3, 1.7), 0, id="VIX opens at double"),
        pytest.param((0.75, 0.76, 0.74, 0.75), 1, id="bad earnings"),
        pytest.param((0.51, 0.53, 0.47, 0.48), 12, id="a profit warning halves the open"),
    ],
)
def test_real_crash_is_not_suspect(market, bar, volume):
    bars = market[:101].copy()
    bars.iloc[100] = [*np.multiply(bar, bars.close.iloc[99]), volume * bars.volume.median()]
    audit = backtest.audit(bars)
    assert (audit.jumps, audit.real_jumps) == ((), (SPLIT_DATE,) * (not 0.7 < bar[0] < 1.4))


@pytest.mark.parametrize(
    ("splits", "message"),
    [({"2001-01-01": 2}, "outside"), ({SPLIT_DATE: 0}, "ratio"), ({"4/11/15": 2}, "date")],
)
def test_invalid_splits_argument_raises(market, splits, message):
    with pytest.raises(ValueError, match=message):
        backtest.as_bars(market, splits=splits)


def test_invalid_holdout_prices_raise_only_when_holdout_is_opened(market):
    def run_tune(bars):
        return backtest.tune(trade_cross, bars, {"fast": Int(2, 9), "slow": Int(20, 40)}, trials=2, folds=1)

    holdout_date, expected = "2018-12-01", run_tune(market).walk_forward
    split_bars, zero_bars = apply_split(market, 2, holdout_date), apply_split(market, np.inf, holdout_date)
    assert run_tune(backtest.as_bars(split_bars, splits={holdout_date: 2})).walk_forward.equals(expected)
    for bars in (split_bars, zero_bars):
        tuned = run_tune(bars)
        assert tuned.walk_forward.equals(expected)
        with pytest.raises(ValueError, match=holdout_date):
            tuned.open_holdout()


def test_close_below_low_triggers_stop_loss():
    run = run_script(100, 100, (100, 101, 99, 94), 90, stop_loss=0.05)
    assert run.trades.exit_price.tolist() == [95]


def test_open_far_outside_bar_raises():
    with pytest.raises(ValueError, match="bar of 2024-01-02"):
        run_script(100, (10, 101, 99, 100), 100)


def test_swapped_high_and_low_raise():
    with pytest.raises(ValueError, match="columns="):
        compute_total_return(make_bars(*[(100, 99, 101, 100)] * 9))


def test_large_split_is_detected_despite_same_day_move(market):
    assert [jump.time for jump in backtest.audit(apply_split(market, 5 / 1.125).close).jumps] == [SPLIT_DATE]


@pytest.mark.parametrize("overnight_move", [0.92, 1.08])
def test_stock_split_is_detected_despite_overnight_move(market, overnight_move):
    bars = apply_split(market, 2 / overnight_move).set_axis(pd.bdate_range("2015", periods=len(market)))
    assert [jump.ratio for jump in backtest.audit(bars).jumps] == ["2"]


def test_jump_before_first_fill_is_not_suspect():
    assert compute_total_return(make_bars(50, *[100] * 12, 110)) == pytest.approx(0.1)
