"""Summarize the data quality of a price history: dropped rows, gaps, inconsistent bars and jumps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest import calendars
from backtest.calendars import DAY, HOUR, LONG_WEEKEND, MIN_DAILY_STEP, compute_mode, format_time
from backtest.data.frames import Prices, PriceTable, normalize_bars
from backtest.data.jumps import Jump
from backtest.data.parsing.tables import DUPLICATE_ROWS_KEY, EMPTY_ROWS_KEY, count_dropped_rows

_MAX_JUMPS_SHOWN = 3


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. `str` gives a printable summary, and `dataclasses.asdict` plain values for JSON.

    Attributes:
        bars: The number of bars, from the time `first` to the time `last`.
        interval: The most frequent step between bars, such as "4h".
        dropped: The number of rows dropped because they had no price.
        duplicates: The number of rows dropped because they were identical to another.
        gaps: The number of gaps, excluding the nights, weekends and holidays of a market that closes.
        longest_gap: The times of the bars before and after the longest gap.
        outside: The number of bars whose open or close is outside the high and low by more than rounding
            explains. Runs widen these bars.
        first_outside: The time of the first such bar.
        jumps: The moves that stop a run until they are declared in `splits=`.
        real_jumps: The times of other opens a third or more from the previous close, which runs accept.
        adjusted: Whether runs scale the prices by adj_close.
        timezone: The market's zone, in which all of these times are given.
        flat: The number of bars with a single price, such as rows that had only a close.
        closes_only: Whether every bar is flat, so that orders fill at the next close.
    """

    bars: int
    first: str
    last: str
    interval: str | None
    dropped: int
    duplicates: int
    gaps: int
    longest_gap: tuple[str, str] | None
    outside: int
    first_outside: str | None
    jumps: tuple[Jump, ...]
    real_jumps: tuple[str, ...]
    adjusted: bool
    timezone: str
    flat: int
    closes_only: bool

    def __str__(self) -> str:
        jumps = "".join(f"\n    {jump}" for jump in self.jumps[:_MAX_JUMPS_SHOWN])
        real_jumps = ", ".join(self.real_jumps[:_MAX_JUMPS_SHOWN])
        first_outside = f", the first at {self.first_outside}; runs widen them"
        findings = [
            ("rows dropped for having no price", self.dropped, ""),
            ("duplicate rows dropped", self.duplicates, ""),
            ("gaps", self.gaps, f", the longest from {' to '.join(self.longest_gap or ())}"),
            ("bars outside their high and low", self.outside, first_outside),
            ("suspect jumps", len(self.jumps), jumps),
            ("large jumps taken as real", len(self.real_jumps), f" ({real_jumps})"),
        ]
        details = "\n  ".join(f"{label}: {count:,}{detail}" for label, count, detail in findings if count)
        details = details or "no dropped rows, duplicates, gaps, bad highs or lows, or suspect jumps"
        summary = f"{self.bars:,} bars" + f" of {self.interval}" * bool(self.interval)
        summary += f", {self.first} to {self.last}" + f" in {self.timezone}" * (self.timezone != "UTC")
        summary += ", scaled by adj_close" * self.adjusted + ", closes only" * self.closes_only
        summary += f", {self.flat:,} flat (a single price)" * (0 < self.flat < self.bars)
        return f"{summary}\n  {details}"


def audit(bars: PriceTable) -> Audit:
    """Check the data quality of `bars`, which is any table that `as_bars` accepts.

    Only the given rows are described: the audit of `bars.iloc[:n]` reveals nothing about later rows.
    """
    frame = normalize_bars(bars)
    if not len(frame):
        raise ValueError("bars must have at least one row to audit, got 0")
    prices = Prices.create_from_bars(frame)
    index, outside_rows = prices.index, prices.outside_rows
    steps = np.diff(calendars.get_utc_times(index))
    gap_rows = _find_gaps(index, steps) if len(steps) else np.empty(0, int)
    longest = index[gap_rows[steps[gap_rows].argmax()] :] if len(gap_rows) else None
    large_jump_times = map(format_time, index[prices.gap_rows])
    suspect_times = {jump.time for jump in prices.jumps}
    flat_count = int((prices.unadjusted["high"] == prices.unadjusted["low"]).sum())
    return Audit(
        bars=len(frame),
        first=format_time(index[0]),
        last=format_time(index[-1]),
        interval=_format_interval(compute_mode(steps)) if len(steps) else None,
        dropped=count_dropped_rows(frame, EMPTY_ROWS_KEY),
        duplicates=count_dropped_rows(frame, DUPLICATE_ROWS_KEY),
        gaps=len(gap_rows),
        longest_gap=None if longest is None else (format_time(longest[0]), format_time(longest[1])),
        outside=len(outside_rows),
        first_outside=format_time(index[outside_rows[0]]) if len(outside_rows) else None,
        jumps=tuple(prices.jumps),
        real_jumps=tuple(time for time in large_jump_times if time not in suspect_times),
        adjusted="adj_close" in frame.columns,
        timezone=str(calendars.get_timezone(frame)),
        flat=flat_count,
        closes_only=flat_count == len(frame),
    )


def _find_gaps(index: pd.DatetimeIndex, steps: np.ndarray) -> np.ndarray:
    """Return the rows after which bars are missing, excluding market closures. `steps` are the time steps."""
    step = compute_mode(steps)
    rows = np.flatnonzero(steps > 1.5 * step)
    is_always_open = np.bincount(index.day_of_week, minlength=7).min() > len(index) / 14
    if is_always_open or step > 36 * HOUR:
        return rows
    is_closure = steps[rows] <= LONG_WEEKEND
    if step < MIN_DAILY_STEP:
        # A closure ends at the same time of day every week.
        reopens, week_count = index[rows + 1], steps.sum() / (7 * DAY)
        minutes = 60 * reopens.hour + reopens.minute
        is_recurring = np.bincount(minutes)[minutes] >= max(week_count / 4, 2)
        is_night = (steps[rows] > 8 * HOUR) & (reopens.day_of_week != index[rows].day_of_week)
        is_closure &= (is_recurring & (steps[rows] >= HOUR)) | (is_night & (week_count < 2))
    return rows[~is_closure]


def _format_interval(step: np.timedelta64) -> str:
    if 28 * DAY <= step <= 31 * DAY:
        return "1M"
    seconds = float(step / np.timedelta64(1, "s"))
    for unit, length in (("w", 604_800), ("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds % length == 0:
            return f"{seconds / length:g}{unit}"
    return f"{seconds:g}s"
