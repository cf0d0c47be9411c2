"""The number of bars in a year, estimated from timestamps."""

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

from backtest.bars import estimate_bars_per_year

HOURS = pd.date_range("2019-01-02", "2022-03-05", freq="h")
SESSIONS = pd.bdate_range("2015", "2021", freq="C", holidays=USFederalHolidayCalendar().holidays())


def make_intraday_times(days):
    return pd.DatetimeIndex(
        [t for day in days for t in pd.date_range(day + pd.Timedelta("570min"), periods=78, freq="5min")]
    )


@pytest.mark.parametrize(
    ("times", "expected", "tolerance"),
    [
        (HOURS, 8766, 1e-9),
        (HOURS[:30], 8766, 1e-9),
        (HOURS[HOURS.day_of_week < 5], 6230, 0.01),
        (SESSIONS, 252, 0.01),
        (make_intraday_times(SESSIONS[:400]), 78 * 252, 0.01),
        (make_intraday_times(SESSIONS[1:4]), 78 * 252, 0.01),
        (pd.date_range("2010", periods=100, freq="W"), 52.18, 0.001),
        (pd.date_range("2010", periods=100, freq="MS"), 12, 0.001),
    ],
)
def test_bars_per_year_matches_the_market_calendar(times, expected, tolerance):
    assert estimate_bars_per_year(times.to_numpy()) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    ("times", "gap_days"),
    [
        (pd.date_range("2015", periods=2000), 2000),
        (HOURS[:2000], 3),
        (SESSIONS, 2000),
        (SESSIONS[:300], 28),
        (make_intraday_times(SESSIONS[:60]), 14),
        (pd.date_range("2010", periods=100, freq="W"), 350),
        (pd.date_range("2010", periods=100, freq="MS"), 365),
    ],
)
@pytest.mark.parametrize("gap_count", [1, 3])
def test_data_gaps_do_not_change_bars_per_year(times, gap_days, gap_count):
    segment_numbers = np.arange(len(times)) * (gap_count + 1) // len(times)
    shifted = times + pd.to_timedelta(gap_days * segment_numbers, "D")
    assert estimate_bars_per_year(shifted.to_numpy()) == pytest.approx(
        estimate_bars_per_year(times.to_numpy()), rel=0.02
    )


def test_long_holiday_is_not_a_data_gap():
    days = pd.bdate_range("2019-01-07", "2023-01-02")
    days = days[(days.month != 2) | (days.day > 10)]
    assert estimate_bars_per_year(days.to_numpy()) == pytest.approx(len(days) / 4, rel=0.003)
