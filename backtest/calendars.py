"""Time zones, bar intervals, and the trading calendar that a market's timestamps imply.

The index of a frame is in UTC, and `attrs["timezone"]` names the market's zone. No exchange calendar is
looked up: sessions and weekends are inferred from the times at which the market has bars, not from prices.
"""

import re
from dataclasses import dataclass
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cached_property
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

TimeIndexed: TypeAlias = pd.DataFrame | pd.Series | pd.DatetimeIndex
TIMEZONE_KEY = "timezone"
MINUTE, HOUR, DAY = np.timedelta64(1, "m"), np.timedelta64(1, "h"), np.timedelta64(1, "D")
MIN_DAILY_STEP = 22 * HOUR  # A clock change shortens a day.
LONG_WEEKEND = 108 * HOUR
_ZERO = np.timedelta64(0, "m")
_MIN_BREAK = 30 * MINUTE
_FRIDAY, _SATURDAY, _SUNDAY = 4, 5, 6
_INTERVAL_UNITS = {"s": "s", "m": "m", "min": "m", "h": "h", "d": "D", "w": "W", "mo": "M"}
# Tried before all others, because zones with the same rules are interchangeable.
_EXCHANGE_ZONES = """America/New_York America/Chicago Europe/London Europe/Berlin Europe/Athens
    Australia/Sydney Pacific/Auckland America/Los_Angeles America/Sao_Paulo Asia/Jerusalem"""


def get_timezone(bars: TimeIndexed) -> tzinfo:
    """Return the market's time zone: the index's unless that is UTC, else `attrs["timezone"]`, else UTC."""
    zone = _get_index(bars).tz
    if zone is None or not _is_utc(zone):
        return zone or UTC
    name = getattr(bars, "attrs", {}).get(TIMEZONE_KEY)
    return pd.Timestamp(0, tz=name).tz if name else UTC


def get_local_index(bars: TimeIndexed) -> pd.DatetimeIndex:
    """Return the index of `bars` in the market's time zone. A naive index is returned unchanged."""
    index = _get_index(bars)
    return index if index.tz is None else index.tz_convert(get_timezone(bars))


def localize_times(wall_times: Any, zone: tzinfo | str | None) -> pd.DatetimeIndex:
    """Return the first instant at which the clocks of `zone` reach each of the naive `wall_times`."""
    index = pd.DatetimeIndex(wall_times)
    return index.tz_localize(zone, ambiguous=np.ones(len(index), bool), nonexistent="shift_forward")


def get_utc_times(index: pd.DatetimeIndex) -> np.ndarray:
    """Return `index` as NumPy datetimes in UTC, without copying. A naive index is interpreted as UTC."""
    return index.asi8.view(f"datetime64[{index.unit}]")


def format_time(time: pd.Timestamp) -> str:
    """Format `time` as ISO 8601 in its own zone, omitting the seconds and the time of day if zero."""
    return time.tz_localize(None).isoformat(" ").removesuffix(":00").removesuffix(" 00:00")


def get_timezone_name(index: pd.DatetimeIndex) -> str | None:
    """Return a name for the zone of `index` that pandas can parse, or None if it is naive or in UTC."""
    if index.tz is None or str(index.tz) == "UTC":
        return None
    # zoneinfo and pytz zones have a name; dateutil zones and fixed offsets do not.
    name = getattr(index.tz, "key", None) or getattr(index.tz, "zone", None)
    return name or infer_timezone(get_utc_times(index), _compute_offsets(index))


def infer_timezone(utc_times: np.ndarray, offsets: np.ndarray) -> str | None:
    """Return a zone that has `offsets` (seconds east of UTC) at `utc_times`, or None for UTC.

    A constant offset is a fixed zone. If no IANA zone has the transitions of `offsets`, the largest offset is
    used, under which every local midnight keeps its date.
    """
    max_offset = float(offsets.max())
    if len(transitions := np.flatnonzero(np.diff(offsets))[:20]):
        index = pd.DatetimeIndex(utc_times, tz=UTC)
        samples = [(index[row].to_pydatetime(), offsets[row]) for row in (*transitions, *(transitions + 1))]
        for list_names in (
            _EXCHANGE_ZONES.split,
            lambda: sorted(available_timezones()),
        ):  # The second is slow.
            for name in list_names():
                zone = ZoneInfo(name)
                matches = (time.astimezone(zone).utcoffset() == timedelta(seconds=x) for time, x in samples)
                if all(matches) and (_compute_offsets(index.tz_convert(name)) == offsets).all():
                    return name
    return str(timezone(timedelta(seconds=max_offset))) if max_offset else None


def parse_interval(text: str) -> tuple[int, str] | None:
    """Parse an interval such as "15m", "4h", "1d", "1w" or "1M", or return None if `text` is not one.

    The result is a count and a NumPy time unit, in which "m" is a minute and "M" a month.
    """
    match = re.fullmatch(r"([1-9]\d{0,5})?\s*([a-z]+)", re.sub(r"M$", "mo", str(text).strip()).lower())
    return (int(match[1] or 1), _INTERVAL_UNITS[match[2]]) if match and match[2] in _INTERVAL_UNITS else None


def compute_mode(values: np.ndarray) -> Any:
    """Return the most frequent of `values`; the smallest, if several are."""
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()]


@dataclass(frozen=True, eq=False)
class Calendar:
    """The trading dates, sessions and weekends of ascending bars.

    Attributes:
        index: The bars' open times, in the market's zone.
    """

    index: pd.DatetimeIndex

    @classmethod
    def create_from_bars(cls, bars: TimeIndexed) -> "Calendar":
        """Return the calendar of `bars`, in the zone that `get_timezone` gives."""
        return cls(get_local_index(bars))

    @cached_property
    def step(self) -> np.timedelta64:
        """The most frequent time between bars; one day if there is a single bar."""
        steps = np.diff(self._wall_times)
        return compute_mode(steps[steps > _ZERO]) if (steps > _ZERO).any() else DAY

    @property
    def is_intraday(self) -> bool:
        """Whether the bars are shorter than a day."""
        return bool(self.step < MIN_DAILY_STEP)

    @cached_property
    def times(self) -> np.ndarray:
        """Naive open times on the trading clock: the wall clock, shifted so that no session spans midnight.

        Daily and longer bars are at midnight of their trading date.
        """
        if self.is_intraday:
            return self._wall_times + self.clock_shift
        dates = self._wall_times.astype("datetime64[D]") + self._find_evening_opens() * DAY
        return dates.astype(self._wall_times.dtype)

    @cached_property
    def dates(self) -> np.ndarray:
        """Each bar's trading date."""
        return self.times.astype("datetime64[D]")

    @cached_property
    def clock_shift(self) -> np.timedelta64:
        """The trading clock minus the wall clock. An overnight session takes the date of its larger part."""
        if self._session_hours is None or (hours := self._session_hours)[0] <= hours[1]:
            return _ZERO
        first_open, last_open = hours
        return DAY - first_open if DAY - first_open < last_open + self.step else -first_open

    @cached_property
    def weekmask(self) -> np.ndarray:
        """Whether the market trades on each day, from Monday. Only a weekend that the bars span is closed."""
        counts = self._weekday_counts
        spanned = _get_weekdays(np.arange(self.dates[0], min(self.dates[-1], self.dates[0] + 7 * DAY)))
        weekend = [_SATURDAY, _SUNDAY, *[_FRIDAY] * self.has_full_sunday]
        is_open = np.ones(7, bool)
        for weekday in set(weekend) & set(spanned.tolist()) if self.step <= DAY else ():
            is_open[weekday] = counts[weekday] > counts.max() / 50
        return is_open

    @property
    def has_full_sunday(self) -> bool:
        """Whether Sunday is a whole trading day, not only the first hours of Monday's."""
        return bool(self._weekday_counts[_SUNDAY] > self._weekday_counts.max() / 3)

    @property
    def week_starts_on_sunday(self) -> bool:
        """Whether the market reopens on Sunday after closing on Saturday."""
        return bool(self.weekmask[_SUNDAY] and not self.weekmask[_SATURDAY])

    @cached_property
    def session_opens(self) -> np.ndarray | None:
        """For each bar, when its session opened or resumed after a break; None if there is no daily close."""
        if self._day_opens is None:
            return None
        day_opens = self._day_opens.repeat(np.diff(self._day_starts, append=len(self.times)))
        elapsed = self.times - day_opens
        is_resumption = (np.diff(self.times) >= self.step + _MIN_BREAK) & (np.diff(self.dates) == _ZERO)
        offsets, counts = np.unique(elapsed[1:][is_resumption], return_counts=True)
        is_daily = (counts > len(self._day_starts) / 2) & (offsets > _ZERO)
        offsets = np.append(_ZERO, offsets[is_daily])
        return day_opens + offsets[np.maximum(np.searchsorted(offsets, elapsed, side="right") - 1, 0)]

    def find_next_open(self) -> np.datetime64:
        """Return the earliest time on the trading clock at which a bar can follow the last."""
        if self.step >= 28 * DAY:
            return self.times[-1] + max(self.step, 31 * DAY)
        if self.step > DAY or (self.is_intraday and not self._has_closed_for_the_day()):
            return self.times[-1] + self.step
        return np.busday_offset(self.dates[-1] + DAY, 0, roll="forward", weekmask=self.weekmask)

    def find_row(self, time: object) -> int:
        """Return the number of bars before `time`, an ISO 8601 string or a datetime.

        A bare date is a trading date, and a time with no offset is in the market's zone. Raises `ValueError`
        for anything else.
        """
        parsed = pd.to_datetime(str(time), format="ISO8601")
        if parsed is pd.NaT:
            raise ValueError(f"time must be an ISO 8601 date or time such as 2024-01-31, got {time!r}")
        if parsed.tz is not None:
            return int((self.index < parsed.tz_convert(self.index.tz)).sum())
        if parsed == parsed.normalize():
            return int((self.dates < parsed.to_datetime64()).sum())
        return int((self.index < localize_times([parsed], self.index.tz)[0]).sum())

    @cached_property
    def _wall_times(self) -> np.ndarray:
        return self.index.tz_localize(None).to_numpy()

    @cached_property
    def _weekday_counts(self) -> np.ndarray:
        return np.bincount(_get_weekdays(self.dates), minlength=7)

    @cached_property
    def _day_starts(self) -> np.ndarray:
        """The first row of each trading date."""
        return np.append(0, 1 + np.flatnonzero(np.diff(self.dates)))

    @cached_property
    def _day_ends(self) -> np.ndarray:
        """The last row of each trading date."""
        return np.append(self._day_starts[1:], len(self.times)) - 1

    @cached_property
    def _session_hours(self) -> tuple[np.timedelta64, np.timedelta64] | None:
        """The wall-clock times of day of a session's first and last bar; None if there is no daily close."""
        if not self.is_intraday:
            return None
        minutes = self._wall_times.astype("datetime64[m]").view(np.int64) % 1440
        occupied = np.flatnonzero(np.bincount(minutes)) * MINUTE
        gaps = np.diff(occupied, append=occupied[0] + DAY)
        last = int(gaps.argmax())
        if gaps[last] < self.step + _MIN_BREAK or np.diff(self._wall_times).max() < gaps[last]:
            return None
        return occupied[(last + 1) % len(occupied)], occupied[last]

    @cached_property
    def _day_opens(self) -> np.ndarray | None:
        """The scheduled open of each trading date, which a missing first bar does not move."""
        if self._session_hours is None:
            # Less than a day of bars shows no close. It is one session if it begins on a quarter hour.
            is_short = self.is_intraday and self.times[-1] - self.times[0] + self.step < DAY
            is_session = is_short and (self.times[0] - self.dates[0]) % (15 * MINUTE) == _ZERO
            return self.times[:1].repeat(len(self._day_starts)) if is_session else None
        dates = self.dates[self._day_starts]
        opens, closes = self.times[self._day_starts] - dates, self.times[self._day_ends] - dates
        modal_open = compute_mode(opens)
        modal_length = compute_mode((closes - opens)[opens == modal_open])
        # Without the market's zone, a clock change moves whole sessions by an hour.
        is_moved = (np.abs(opens - modal_open) == HOUR) & (closes - opens == modal_length)
        run_ids = np.cumsum(np.append(False, opens[1:] != opens[:-1]))
        is_rescheduled = np.bincount(run_ids)[run_ids] >= 5
        scheduled = pd.Series(opens).where((opens == modal_open) | is_moved | is_rescheduled)
        return dates + scheduled.ffill().bfill().to_numpy()

    def _has_closed_for_the_day(self) -> bool:
        """Whether the last bar is as late in its day as the last bars of comparable earlier days were."""
        dates = self.dates[self._day_starts]
        weekdays = _get_weekdays(dates)
        if self.times[-1] + self.step >= dates[-1] + DAY:
            return True
        has_sessions = self._session_hours is not None
        if not has_sessions and self.weekmask[(weekdays[-1] + 1) % 7]:
            return False
        lengths = self.times[self._day_ends] - (self._day_opens if has_sessions else dates)
        earlier = lengths[:-1][weekdays[:-1] == weekdays[-1]][-3:]
        earlier = earlier if len(earlier) else lengths[:-1]
        return bool(len(earlier) and lengths[-1] >= earlier.max())

    def _find_evening_opens(self) -> np.ndarray:
        """Return which daily or longer bars are timestamped on the day before their trading date.

        Midnight in Berlin is 23:00 the day before in UTC, as is London's in summer only, and currencies open
        at 17:00 in New York. Timestamps that avoid weekends are trading dates already.
        """
        dates = self._wall_times.astype("datetime64[D]")
        times_of_day = self._wall_times - dates
        is_late = times_of_day >= 11 * HOUR  # Midnight in Auckland.
        if not is_late.any() or times_of_day[~is_late].any() or (times_of_day % (30 * MINUTE)).any():
            return np.zeros(len(dates), bool)
        shares = np.bincount(_get_weekdays(dates[is_late]), minlength=7) / is_late.sum()
        has_weekends = shares[_SATURDAY] + shares[_SUNDAY] > 0.05
        if self.index.tz is None or _is_utc(self.index.tz):
            return is_late & (
                has_weekends or (not is_late.all() and times_of_day[is_late].min() >= 23 * HOUR)
            )
        utc_index = self.index.tz_convert(UTC)
        is_evening = times_of_day.min() >= 17 * HOUR and has_weekends and shares[_FRIDAY] < 0.05
        return is_late & (is_evening or (utc_index == utc_index.normalize()).all())


def _get_index(bars: TimeIndexed) -> pd.DatetimeIndex:
    return bars if isinstance(bars, pd.DatetimeIndex) else bars.index


def _compute_offsets(index: pd.DatetimeIndex) -> np.ndarray:
    """Return the UTC offset of each time of a zone-aware `index`, in seconds."""
    return (index.tz_localize(None) - index.tz_convert(None)).total_seconds().to_numpy()


def _get_weekdays(dates: np.ndarray) -> np.ndarray:
    """Return 0 for Monday to 6 for Sunday. 1970-01-01 was a Thursday."""
    return (dates.view(np.int64) + 3) % 7


def _is_utc(zone: tzinfo) -> bool:
    return zone.utcoffset(None) is not None and not zone.utcoffset(None)
