"""Price bars: their columns as a strategy reads them, and how many of them make a year."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

PRICES = ("open", "high", "low", "close")
DAY = np.timedelta64(1, "D")
WEEK = 7 * DAY
YEAR = np.timedelta64(31_557_600, "s")  # 365.25 days
_SESSIONS_PER_YEAR = 252
_SATURDAY = 2  # In days from 1970-01-01, a Thursday.


class BooleanColumn(str):
    """The name of a boolean column. Like any other column it is stored as floats, with NaN where missing."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bars:
    """The columns of a price history, oldest bar first, by attribute or name: `bars.close`, `bars["signal"]`.

    It holds every numeric or boolean column of the frame. In a portfolio each column is bars x assets.
    A missing column raises `AttributeError`.
    """

    columns: dict[str, Array]

    @classmethod
    def create_from_floats(cls, columns: Mapping[str, Array]) -> "Bars":
        """Return the bars with each `BooleanColumn` converted back; a missing value is false."""
        return cls(
            {str(name): x > 0 if isinstance(name, BooleanColumn) else x for name, x in columns.items()}
        )

    def __getitem__(self, name: str) -> Array:
        if not isinstance(name, str) or name not in self.columns:
            raise AttributeError(f"bars has no column {name!r}; expected one of {', '.join(self.columns)}")
        return self.columns[name]

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name == "columns":
            raise AttributeError(name)
        return self[name]

    def __len__(self) -> int:
        return len(self.columns["close"])


def estimate_bars_per_year(times: np.ndarray) -> float:
    """Return the number of bars in a year, given at least two ascending `datetime64` timestamps.

    It is 8,766 for continuous hourly bars, about 252 for daily stocks, and 252 times the bars of a session
    for intraday stocks. A gap of missing data holds no returns, so it is not counted as time: the result is
    the mean over the segments between such gaps, weighted by their durations.
    """
    segments = [part for part in np.split(times, 1 + _find_data_gaps(times)) if len(part) > 1]
    if len(segments) == 1:
        return _estimate_from_segment(segments[0])
    # A segment shorter than a week may lack its share of weekends.
    segments = [part for part in segments if part[-1] - part[0] >= WEEK] or [max(segments, key=len)]
    durations = [(part[-1] - part[0]) / DAY for part in segments]
    return float(np.average(list(map(_estimate_from_segment, segments)), weights=durations))


def _find_data_gaps(times: np.ndarray) -> np.ndarray:
    """Return the rows that are followed by a longer interval than nights, weekends and holidays explain.

    It computes in integer ticks, which are faster than timedeltas.
    """
    ticks, day = times.view(np.int64), int(DAY.astype((times[:1] - times[0]).dtype).astype(np.int64))
    intervals = np.diff(ticks)
    if intervals.max() <= 3 * intervals.min():
        return np.empty(0, int)
    days, span = ticks // day, ticks[-1] - ticks[0]
    rank = min(max((1 + int(np.count_nonzero(np.diff(days // 7)))) // 2, 2), len(intervals))
    median_interval, longest_weekly_interval = np.sort(intervals)[[(len(intervals) - 1) // 2, -rank]]
    if longest_weekly_interval > 1.5 * median_interval or not (days % 7 == _SATURDAY).any():
        # The longest holidays, at the lunar new year, close an exchange for under two weeks.
        limit = min(max(span / 20, 5 * day), 14 * day)
    else:
        limit = min(span / 100, 3 * day)
    return np.flatnonzero(intervals > max(limit, 3 * median_interval))


def _estimate_from_segment(times: np.ndarray) -> float:
    span = times[-1] - times[0]
    if span >= WEEK and span / (len(times) - 1) < WEEK:
        # Full weeks hold nights and weekends in their true proportion, wherever the history starts and ends.
        weeks = span // WEEK * WEEK
        return float(np.searchsorted(times, times[0] + weeks) * (YEAR / weeks))
    intervals = np.diff(times)
    nights = np.flatnonzero(intervals > max(np.timedelta64(6, "h"), 2 * intervals.min()))
    if span < WEEK and intervals.min() < DAY and 0 < len(nights) >= span // DAY - 2:
        longest_session = np.diff(nights, prepend=-1, append=len(intervals)).max()
        if longest_session * intervals.min() < DAY:
            return float(longest_session * _SESSIONS_PER_YEAR)
    return float((len(times) - 1) * (YEAR / span))
