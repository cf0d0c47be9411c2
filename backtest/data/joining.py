"""Attach another frame's columns to bars, each value from the time at which it was known."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from datetime import timedelta, tzinfo
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from backtest.calendars import (
    DAY,
    HOUR,
    Calendar,
    format_time,
    get_local_index,
    get_timezone,
    get_utc_times,
    localize_times,
    parse_interval,
)
from backtest.data.frames import normalize_bars
from backtest.data.names import INVERSE_COLUMN, SPLIT_COLUMN, get_role

Duration: TypeAlias = str | timedelta | int
_Length: TypeAlias = pd.Timedelta | pd.DateOffset  # A `DateOffset` is a number of calendar months.
_DAYS_PER_MONTH, _MIN_REGULAR_SHARE = 30.44, 0.25


def join_asof(
    bars: Any,
    other: pd.DataFrame | pd.Series,
    *,
    interval: Duration | None = None,
    publication_delay: Duration = 0,
) -> Any:
    """Return `bars` with the columns of `other`, each value from the time at which its bar had closed.

    Both indexes hold open times, and a bar closes one interval after its open. Each row of `bars` gets the
    last row of `other` that had closed by its own close, or NaN if none had. So a daily value first appears
    on the last hourly bar of its day, and the first order that uses it fills on the next day.

    Args:
        bars: A frame of prices, a dict of them, or a `Portfolio`. The result has the same form.
        other: A frame or a named Series, indexed by time in any order. Times with no zone are read as UTC or
            in the zone of `bars`, whichever is later.
        interval: The length of the bars of `other`, such as "4h", "1d" or "1M". By default it is inferred.
            Pass 0 if the index already holds the time at which each value became known.
        publication_delay: The time from the close of a bar of `other` until its values are published.

    Raises:
        ValueError: A column name is taken, two different rows have one time, or `interval` is needed because
            the times are irregular.
    """
    join = partial(join_asof, other=other, interval=interval, publication_delay=publication_delay)
    if isinstance(bars, Mapping):
        return {name: join(frame) for name, frame in bars.items()}
    if is_dataclass(bars) and hasattr(bars, "assets"):  # `Portfolio` is defined in a later layer.
        return replace(bars, assets=join(bars.assets))  # type: ignore[type-var]
    frame, table = normalize_bars(bars), _normalize_table(other)
    _check_column_names(frame, table)
    length = _infer_regular_length(table) if interval is None else _parse_length("interval", interval)
    delay = _parse_length("publication_delay", publication_delay)
    zones: list[Any] = [None] if table.index.tz else ["UTC", get_timezone(frame)]
    known_times = np.max([_compute_known_times(table, zone, length, delay) for zone in zones], axis=0)
    rows = np.searchsorted(np.maximum.accumulate(known_times), _compute_close_times(frame), "right") - 1
    joined = pd.concat([frame, table.reset_index(drop=True).reindex(rows).set_axis(frame.index)], axis=1)
    joined.attrs = dict(frame.attrs)
    return joined


def _normalize_table(other: Any) -> pd.DataFrame:
    """Return `other` as a frame on distinct ascending times."""
    if isinstance(other, pd.Series) and other.name is not None:
        other = other.to_frame()
    if not isinstance(other, pd.DataFrame):
        raise ValueError(
            f"other must be a DataFrame or a named Series, got {type(other).__name__}; name a Series with "
            "series.rename('vix')"
        )
    index = other.index.to_timestamp() if isinstance(other.index, pd.PeriodIndex) else other.index
    if index.inferred_type in ("date", "datetime", "string"):
        with suppress(ValueError):
            index = pd.to_datetime(index, format="ISO8601")
    if not isinstance(index, pd.DatetimeIndex) or index.hasnans or index.empty:
        raise ValueError(
            f"other must have rows that are all indexed by time, got the index {list(index[:3])}; set one "
            "with other.set_index(pd.to_datetime(other['date']))"
        )
    table = other.set_axis(index).sort_index(kind="stable")
    if not table.index.is_unique:
        table = table[~table.reset_index(allow_duplicates=True).duplicated().to_numpy()]
    if not table.index.is_unique:
        time = format_time(table.index[table.index.duplicated()][0])
        raise ValueError(
            f"other must have one row for each time, got different rows at {time}; select one ticker, or "
            "the first release of a revised value"
        )
    return table


def _check_column_names(frame: pd.DataFrame, table: pd.DataFrame) -> None:
    for name in table.columns:
        # A run would apply these to the prices of `frame`.
        is_reserved = name in (SPLIT_COLUMN, INVERSE_COLUMN) or get_role(name) == "adj_close"
        if is_reserved or name in frame.columns:
            raise ValueError(
                f"the column {name!r} of other is {'reserved for' if is_reserved else 'already in'} bars; "
                "rename it, as in other.add_prefix('daily_')"
            )


def _parse_length(parameter: str, value: Duration) -> _Length:
    if isinstance(value, str) and (parsed := parse_interval(value)):
        count, unit = parsed
        return pd.DateOffset(months=count) if unit == "M" else pd.Timedelta(count, unit)
    if value == 0 or (isinstance(value, timedelta) and value >= timedelta(0)):
        return pd.Timedelta(value)
    raise ValueError(
        f"{parameter} must be 0, a positive timedelta, or of the form 15m, 4h, 1d, 1w or 1M, got {value!r}"
    )


def _infer_length(frame: pd.DataFrame) -> _Length:
    """Return the most frequent time between the rows of `frame`, or a number of calendar months."""
    step, index = Calendar.create_from_bars(frame).step, get_local_index(frame)
    if step >= 26 * DAY:
        days = np.diff(index.tz_localize(None).to_numpy()) / DAY
        month_count = round(np.median(days) / _DAYS_PER_MONTH)
        is_monthly = np.mean(np.abs(days - month_count * _DAYS_PER_MONTH) < 5) >= 0.5
        if is_monthly and (index.day.nunique() == 1 or np.mean(days == step / DAY) < 0.8):
            return pd.DateOffset(months=month_count)
    return pd.Timedelta(step)


def _infer_regular_length(table: pd.DataFrame) -> _Length:
    """Return `_infer_length(table)`, unless its times are too irregular to be those of bars."""
    length, gaps = _infer_length(table), np.diff(get_utc_times(table.index))
    if isinstance(length, pd.DateOffset) or np.sum(gaps == length) > _MIN_REGULAR_SHARE * len(gaps):
        return length
    raise ValueError(
        f"the interval of other cannot be inferred from its {len(table):,} times; pass one such as "
        "interval='1d', or interval=0 if each value was known at the time in its index"
    )


def _add_length(index: pd.DatetimeIndex, length: _Length) -> pd.DatetimeIndex:
    """Return `index + length`. Whole days and months follow the wall clock through a clock change."""
    if isinstance(length, pd.Timedelta) and (not length or length % DAY):
        return index + length
    return localize_times(index.tz_localize(None) + length, index.tz)


def _convert_to_nanoseconds(index: pd.DatetimeIndex) -> np.ndarray:
    return get_utc_times(index.as_unit("ns"))


def _compute_known_times(
    table: pd.DataFrame, zone: tzinfo | str | None, length: _Length, delay: _Length
) -> np.ndarray:
    """Return the UTC time from which each row of `table` is known. `zone` is that of a naive index."""
    opens = get_local_index(table)
    if zone is not None:  # An hour that repeats in autumn is read as the later one.
        opens = opens.tz_localize(zone, ambiguous=np.zeros(len(opens), bool), nonexistent="shift_forward")
    closes = _add_length(opens, length)
    if isinstance(length, pd.DateOffset) or length > HOUR:
        # A clock change in a zone that the index does not state makes one bar an hour longer.
        next_opens = opens[1:].append(closes[-1:])
        closes = closes.where(next_opens - closes != HOUR, next_opens)
    return _convert_to_nanoseconds(_add_length(closes, delay))


def _compute_close_times(frame: pd.DataFrame) -> np.ndarray:
    """Return the UTC time at which each bar closes, which is never after the next open."""
    opens = _convert_to_nanoseconds(index := get_local_index(frame))
    if len(opens) < 2:
        return opens
    closes = _convert_to_nanoseconds(_add_length(index, _infer_length(frame)))
    return np.minimum(closes, np.append(opens[1:], closes[-1]))
