import numpy as np
import pandas as pd
import pytest

import backtest
from backtest import join_asof

NEW_YORK = "America/New_York"


def make_bars(start, count, frequency, zone="UTC"):
    index = pd.date_range(start, periods=count, freq=frequency, tz=zone)
    return backtest.synthetic_bars(count, volatility=0.002).set_axis(index)


def make_counter(index):
    return pd.Series(np.arange(len(index)), index, name="value")


def find_first_time(joined, value):
    return joined.index[joined.value == value][0].strftime("%Y-%m-%d %H:%M")


def test_daily_value_appears_on_last_hour_of_its_day():
    bars = make_bars("2024-01-01", 72, "h")
    joined = join_asof(bars, backtest.resample(bars, "1d").close.rename("daily"))
    expected = bars.close.where(bars.index.hour == 23).ffill()
    pd.testing.assert_frame_equal(joined, bars.assign(daily=expected))


@pytest.mark.parametrize("zone", ["UTC", NEW_YORK])
@pytest.mark.parametrize("interval", ["1h", "4h", "1d", "1w", "1M"])
def test_joined_values_do_not_change_when_later_bars_are_removed(zone, interval):
    random = np.random.default_rng(0)
    bars = make_bars("2023-08-30", 1700, "h", zone)
    bars = bars[random.random(len(bars)) > 0.02]

    def join_resampled(rows):
        return join_asof(rows, backtest.resample(rows, interval).add_prefix("other_"))

    expected = join_resampled(bars)
    assert expected.other_close.nunique() >= 3
    clock_change_row = bars.index.searchsorted(pd.Timestamp("2023-11-05", tz=zone))
    for row_count in [*random.integers(800, len(bars), 2), *(clock_change_row + np.arange(23, 26))]:
        pd.testing.assert_frame_equal(join_resampled(bars[:row_count]), expected[:row_count])


@pytest.mark.parametrize(
    ("index", "options", "expected"),
    [
        (pd.bdate_range("2024-01-04", periods=9), {}, "2024-01-05 23:00"),
        (pd.date_range("2024-01-01", periods=4, freq="W-MON"), {}, "2024-01-14 23:00"),
        (pd.date_range("2024-01-01", periods=4, freq="MS"), {}, "2024-02-29 23:00"),
        (pd.date_range("2024-02-01", periods=2, freq="MS"), {}, "2024-03-31 23:00"),
        (pd.period_range("2023-10-01", periods=3, freq="Q"), {}, "2024-03-31 23:00"),
        (pd.date_range("2024-01-01", periods=4, freq="30D"), {}, "2024-02-29 23:00"),
        (pd.date_range("2024-03-09", periods=4, tz=NEW_YORK), {}, "2024-03-11 03:00"),
        (["2024-01-01", "2024-01-02"], {"publication_delay": "90m"}, "2024-01-03 01:00"),
        (["2024-01-01", "2024-01-09"], {"interval": "1d"}, "2024-01-09 23:00"),
        (["2024-01-01 08:00", "2024-01-09 12:30"], {"interval": 0}, "2024-01-09 12:00"),
    ],
)
def test_second_value_appears_on_first_bar_that_closes_after_it_is_known(index, options, expected):
    joined = join_asof(make_bars("2024-01-01", 2400, "h"), make_counter(index), **options)
    assert find_first_time(joined, 1) == expected


def test_day_of_25_hours_is_awaited_when_index_does_not_state_its_zone():
    days = pd.date_range("2023-11-04", periods=5, tz=NEW_YORK).tz_convert("UTC")
    joined = join_asof(make_bars("2023-11-04", 99, "h"), make_counter(days))
    assert find_first_time(joined, 1) == "2023-11-06 04:00"


@pytest.mark.parametrize(
    ("zone", "expected"), [(NEW_YORK, "2024-01-02 23:00"), ("Asia/Tokyo", "2024-01-03 08:00")]
)
def test_naive_dates_close_at_later_of_utc_and_local_midnight(zone, expected):
    joined = join_asof(
        make_bars("2024-01-01", 99, "h", zone), make_counter(pd.date_range("2024-01-01", periods=3))
    )
    assert find_first_time(joined, 1) == expected


def test_daily_bars_get_same_day_and_last_closed_hour():
    bars = make_bars("2024-01-01", 10, "B")
    assert join_asof(bars, make_counter(bars.index.date)).value.tolist() == list(range(10))
    hours = make_counter(pd.date_range("2024-01-01", periods=400, freq="h"))
    assert join_asof(bars, hours).value.tolist()[3:6] == [95, 119, 191]


def test_unsorted_and_repeated_rows_join_to_every_asset():
    bars = make_bars("2024-01-01", 4, "D")
    other = make_counter(bars.index).iloc[[3, 1, 1, 0, 2]]
    portfolio = join_asof(backtest.Portfolio({"a": bars, "b": bars[1:]}), other)
    assert [frame.value.tolist() for frame in portfolio.assets.values()] == [[0, 1, 2, 3], [1, 2, 3]]


@pytest.mark.parametrize(
    ("modify", "options", "message"),
    [
        (lambda x: x.rename("close"), {}, "'close' of other is already in bars.*add_prefix"),
        (lambda x: x.rename("Adj Close"), {}, "reserved"),
        (lambda x: x.rename(None), {}, "named Series"),
        (lambda x: x.reset_index(drop=True), {}, "indexed by time"),
        (lambda x: pd.concat([x, x + 1]), {}, "different rows at 2024-01-01"),
        (lambda x: x.iloc[[0, 1, 3, 6, 10, 15]], {}, "cannot be inferred.*interval=0"),
        (lambda x: x[:1], {}, "cannot be inferred"),
        (lambda x: x, {"interval": 5}, "interval must be"),
        (lambda x: x, {"publication_delay": pd.Timedelta(hours=-1)}, "publication_delay must be"),
    ],
)
def test_invalid_argument_raises_value_error(modify, options, message):
    bars = make_bars("2024-01-01", 20, "D")
    with pytest.raises(ValueError, match=message):
        join_asof(bars, modify(make_counter(bars.index)), **options)
