"""Aggregate bars into longer ones, on the market's own calendar."""

import numpy as np
import pandas as pd

from backtest.calendars import DAY, HOUR, TIMEZONE_KEY, Calendar, localize_times, parse_interval
from backtest.data.frames import Prices, PriceTable, normalize_bars
from backtest.data.names import SPLIT_COLUMN, normalize_name

_LabelsAndEnd = tuple[pd.DatetimeIndex, np.datetime64]
_SUMMED = {"volume", "turnover", "quotevolume", "count", "trades", "takerbuyvolume", "takerbuyquotevolume"}
_MONDAY = np.datetime64("1970-01-05")
_EPOCH = np.datetime64("1970-01-01")


def resample(bars: PriceTable, interval: str) -> pd.DataFrame:
    """Return bars of a longer `interval`: "15m", "4h", "1d", "1w" or "1M" (calendar months).

    Days, weeks and months follow the market's time zone and trading dates, and shorter intervals run from
    each session's open. Bars are labelled by their open time, and an unfinished last bar is dropped. Volumes
    are summed; other numeric columns keep their last value.

    The prices are those that a run trades, with adj_close and splits applied, and a suspect jump raises
    `ValueError` as it does in a run: inside a longer bar, a split would look like a crash.
    """
    if (parsed := parse_interval(interval)) is None:
        raise ValueError(f"interval must have the form 15m, 4h, 1d, 1w or 1M, got {interval!r}")
    frame = normalize_bars(bars)
    if len(frame) < 2:
        raise ValueError(f"bars must have at least 2 rows to resample, got {len(frame)}")
    prices = Prices.create_from_bars(frame).get_tradable_columns()
    calendar = Calendar.create_from_bars(frame)
    step, length = calendar.step, np.timedelta64(*parsed)  # type: ignore[call-overload]
    is_monthly = parsed[1] == "M"
    if (step > DAY and not 28 * DAY <= step <= 31 * DAY) if is_monthly else length % step:
        raise ValueError(f"interval must be a multiple of the bars' {pd.Timedelta(step)}, got {interval}")
    is_intraday = not is_monthly and length % DAY
    labels, last_end = (_label_intraday_periods if is_intraday else _label_date_periods)(calendar, length)
    is_finished = (labels != labels[-1]) | (last_end <= calendar.find_next_open())
    if not is_finished.any():
        raise ValueError(f"bars must span one complete interval of {interval}; pass a shorter interval")

    numeric = frame.select_dtypes(["number", "bool"]).assign(**prices)
    numeric = numeric.drop(columns="adj_close", errors="ignore")
    resampled = _aggregate_periods(numeric[is_finished], labels[is_finished])
    resampled = resampled.tz_convert(frame.index.tz) if frame.index.tz else resampled
    resampled.index = resampled.index.as_unit(frame.index.unit).rename("time")
    resampled.attrs = {name: value for name, value in frame.attrs.items() if name == TIMEZONE_KEY}
    return resampled


def _label_intraday_periods(calendar: Calendar, length: np.timedelta64) -> _LabelsAndEnd:
    """Return the open time of each bar's period, and the end of the last period on the trading clock."""
    origins = calendar.session_opens if length < DAY else None
    if origins is None:
        origins = _EPOCH + (calendar.times[0] - _EPOCH) % calendar.step
    elapsed = (calendar.times - origins) % length
    starts = calendar.times - elapsed
    if length <= HOUR:  # In elapsed time, so that the hour that repeats in autumn makes two periods.
        return calendar.index - elapsed, starts[-1] + length
    return localize_times(starts - calendar.clock_shift, calendar.index.tz), starts[-1] + length


def _label_date_periods(calendar: Calendar, length: np.timedelta64) -> _LabelsAndEnd:
    """Return local midnight of the first date of each bar's period, and the end of the last period."""
    unit, _ = np.datetime_data(length.dtype)
    dates = calendar.dates.astype("datetime64[M]") if unit == "M" else calendar.dates
    origin = _MONDAY if unit == "W" else _EPOCH.astype(dates.dtype)
    starts_on_sunday = unit == "W" and calendar.week_starts_on_sunday
    origin = origin - DAY if starts_on_sunday else origin
    starts = origin + (dates - origin) // length * length
    # A few hours on Sunday evening belong to the week of the Monday after.
    first_dates = starts + DAY if starts_on_sunday and not calendar.has_full_sunday else starts
    return localize_times(first_dates.astype(calendar.times.dtype), calendar.index.tz), starts[-1] + length


def _aggregate_periods(frame: pd.DataFrame, labels: pd.DatetimeIndex) -> pd.DataFrame:
    if SPLIT_COLUMN in frame:  # Ratios have been applied; accepted moves stay accepted.
        frame = frame.assign(**{SPLIT_COLUMN: frame[SPLIT_COLUMN].where(frame[SPLIT_COLUMN] == 1)})
    groups = frame.groupby(labels)
    resampled = groups.last().assign(open=groups.open.first(), high=groups.high.max(), low=groups.low.min())
    for name in [name for name in frame.columns if normalize_name(name) in _SUMMED]:
        resampled[name] = groups[name].sum(min_count=1)
    return resampled
