import numpy as np
import pandas as pd
import pytest

import backtest


def sample_returns(**settings):
    return backtest.synthetic_bars(100_000, volatility=0.01, interval="h", **settings).close.pct_change()[1:]


def test_default_returns_have_requested_moments_and_no_autocorrelation():
    returns = sample_returns(drift=0.0005)
    assert (returns.mean(), returns.std()) == pytest.approx((0.0005, 0.01), abs=1e-4)
    assert max(abs(returns.autocorr()), abs(returns.abs().autocorr())) < 0.01


def test_clustering_skew_and_edge_change_return_statistics():
    assert sample_returns(clustering=True).abs().autocorr() > 0.15
    assert sample_returns(skew=-2).skew() == pytest.approx(-2, abs=0.1)
    assert sample_returns(edge=0.3).autocorr() == pytest.approx(0.98 * 0.09 / 1.09, abs=0.015)


def test_shorter_history_is_prefix_of_longer_with_same_seed():
    long, short = (backtest.synthetic_bars(length, seed=7, edge=0.2) for length in (500, 200))
    np.testing.assert_allclose(long[:200], short)


@pytest.mark.parametrize(
    ("interval", "frequency"),
    [("1m", "min"), ("15m", "15min"), ("4H", "4h"), ("1d", "D"), ("1w", "W-MON"), ("1M", "MS"), ("B", "B")],
)
def test_interval_accepts_resample_and_pandas_formats(interval, frequency):
    expected = pd.date_range("2015-01-01", periods=5, freq=frequency, tz="UTC")
    assert backtest.synthetic_bars(5, interval=interval).index.equals(expected)
