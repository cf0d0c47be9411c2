import pandas as pd
import pytest

import backtest
from tests.support.markets import make_bars

AGGREGATIONS = {
    "open": "first",
    "high": "max",
    "low": "min",
    "close": "last",
    "volume": "sum",
    "model": "last",
}


@pytest.fixture(scope="module")
def hourly_bars():
    bars = backtest.synthetic_bars(2001, interval="h", volatility=0.005).assign(model=range(2001))
    return bars.drop(bars.index[30:50]).tz_convert("Asia/Tokyo")


@pytest.mark.parametrize(("interval", "rule"), [("3h", "3h"), ("1d", "D"), ("1w", "W-MON"), ("1M", "MS")])
def test_result_matches_pandas_and_is_labelled_by_open_time(hourly_bars, interval, rule):
    expected = hourly_bars.resample(rule, label="left", closed="left").agg(AGGREGATIONS).dropna()
    expected = expected if interval == "3h" else expected[:-1]  # Only there does the last hour end a bar.
    actual = backtest.resample(hourly_bars, interval)
    assert actual.index.tolist() == expected.index.tolist()
    assert actual.to_numpy().tolist() == expected.to_numpy().tolist()


def test_prefix_gives_only_finished_bars_with_final_values(hourly_bars):
    hourly_bars = hourly_bars[3:]  # From 12:00 in Tokyo.
    full_result = backtest.resample(hourly_bars, "4h")
    for length in range(4, 14):
        assert backtest.resample(hourly_bars[:length], "4h").equals(full_result[: length // 4])


def test_undeclared_split_raises_and_declared_split_is_applied():
    bars = make_bars(*[100] * 10, *[50] * 4)
    with pytest.raises(ValueError, match="2024-01-11"):
        backtest.resample(bars, "1w")
    assert backtest.resample(backtest.as_bars(bars, splits={"2024-01-11": 2}), "1w").low.tolist() == [
        100,
        100,
    ]


@pytest.mark.parametrize(("interval", "message"), [("90m", "multiple"), ("5m", "multiple"), ("often", "15m")])
def test_invalid_interval_raises(hourly_bars, interval, message):
    with pytest.raises(ValueError, match=message):
        backtest.resample(hourly_bars, interval)


def test_monthly_bars_resample_to_quarters():
    closes = pd.Series(range(100, 106), pd.date_range("2024-01-01", periods=6, freq="MS"))
    assert backtest.resample(closes, "3M").close.tolist() == [102, 105]
