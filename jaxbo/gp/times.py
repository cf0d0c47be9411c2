"""Converting dates, times and durations of any resolution and time zone to one numeric axis.

pandas objects are recognised by their attributes, since this package does not import pandas.
"""

import datetime
from typing import Any, NamedTuple

import numpy as np

NAIVE, AWARE, DURATION = "times without a time zone", "times with a time zone", "durations"

# NumPy units that a user chooses. Seconds and their fractions are only a storage resolution.
_DAYS_PER_UNIT = {"Y": 365.2425, "M": 365.2425 / 12, "W": 7.0, "D": 1.0, "h": 1 / 24, "m": 1 / 1440}


class Times(NamedTuple):
    """A flat `datetime64` or `timedelta64` array, in UTC if `kind` is `AWARE`."""

    values: np.ndarray
    kind: str


def _read_scalar(value: Any) -> tuple[Any, str] | None:
    """Return `value` as a NumPy scalar with its kind, or `None` if it is not a time."""
    if hasattr(value, "start_time"):  # A pandas Period.
        start = value.start_time.to_datetime64()
        return start.astype("M8[M]") if getattr(value, "freqstr", "") == "M" else start, NAIVE
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return value.to_timedelta64() if hasattr(value, "to_timedelta64") else np.timedelta64(value), DURATION
    if hasattr(value, "to_datetime64"):
        return value.to_datetime64(), NAIVE if value.tzinfo is None else AWARE
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        return np.datetime64(value.astimezone(datetime.UTC).replace(tzinfo=None)), AWARE
    return (np.datetime64(value), NAIVE) if isinstance(value, datetime.date | np.datetime64) else None


def read_times(column: Any, *, parse_strings: bool = False) -> Times | None:
    """Return the times in the flat array `column`, or `None` if it holds none. Strings are ISO 8601."""
    data_type = getattr(column, "dtype", getattr(column, "type", None))
    if getattr(data_type, "tz", None) or getattr(data_type, "time_zone", None):
        return Times(np.asarray(column, f"M8[{getattr(data_type, 'unit', 'ns')}]"), AWARE)
    values = np.asarray(column)
    if values.dtype.kind in "Mm":
        return Times(values, NAIVE if values.dtype.kind == "M" else DURATION)
    if values.dtype.kind not in "OU" or not values.size:
        return None
    if parse_strings and all(isinstance(value, str) for value in values):
        values = np.array([datetime.datetime.fromisoformat(value) for value in values])
    scalars = [scalar for value in values if (scalar := _read_scalar(value))]
    if not scalars:
        return None
    kinds = sorted({kind for _, kind in scalars})
    if len(kinds) > 1 or len(scalars) < len(values):
        raise ValueError(f"a column must hold one type of value, got {kinds[0]} with other or missing values")
    return Times(np.array([value for value, _ in scalars]), kinds[0])


def convert_to_days(durations: np.ndarray) -> np.ndarray:
    """Return `timedelta64` values in days. Months and years have their mean Gregorian lengths."""
    unit, _ = np.datetime_data(durations.dtype)
    if unit in "YM":
        return durations / np.timedelta64(1, unit) * _DAYS_PER_UNIT[unit]  # type: ignore[call-overload]
    return durations / np.timedelta64(1, "D")


class TimeAxis(NamedTuple):
    """The numeric axis of one input: the number of `unit`s since `origin`."""

    kind: str
    unit: str
    origin: Any
    has_unit_spacing: bool  # Whether a plain number, such as a period of 7, can only mean that many `unit`s.

    @classmethod
    def create_from_times(cls, times: Times) -> "TimeAxis":
        """Return an axis in the NumPy unit of `times` if that is a minute or more, and otherwise in days."""
        values, unit = times.values, np.datetime_data(times.values.dtype)[0]
        origin: Any = np.timedelta64(0, "D") if times.kind == DURATION else np.datetime64(0, "D")
        if unit in _DAYS_PER_UNIT:
            return cls(times.kind, unit, origin, True)
        gaps = convert_to_days(np.diff(np.unique(values)))
        # Days since 1970 resolve a microsecond in float64, which may be too coarse for a short range.
        origin = values.min() if gaps.sum() < 1 else origin
        return cls(times.kind, "D", origin, bool(gaps.size and np.median(gaps) == 1))

    @property
    def days_per_unit(self) -> float:
        """The length of `unit` in days."""
        return _DAYS_PER_UNIT[self.unit]

    def encode_times(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which may have any resolution, as float64 positions on this axis."""
        if self.kind == DURATION:
            return (convert_to_days(values) - convert_to_days(self.origin)) / self.days_per_unit
        # Months or days are counted separately, since a distant date overflows at nanosecond resolution.
        if self.unit in "YM":
            starts = values.astype(f"M8[{self.unit}]")
            ends = (starts.astype(np.int64) + 1).astype(starts.dtype)
            first_days, next_first_days = starts.astype("M8[D]"), ends.astype("M8[D]")
            return starts.astype(np.int64) + (values - first_days) / (next_first_days - first_days)
        days, origin_day = values.astype("M8[D]"), self.origin.astype("M8[D]")
        remainders = convert_to_days((values - days) - (self.origin - origin_day))
        return (convert_to_days(days - origin_day) + remainders) / self.days_per_unit
