"""Parse a time column (ISO 8601, localized dates, epochs or spreadsheet serial days) to a UTC index.

The private parsers return wall-clock times, with NaT for an invalid cell, and UTC offsets in seconds. An
offset is NaN if the cell has none, and `_ABBREVIATED_ZONE` for an abbreviation such as CST.
"""

import datetime
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backtest import calendars
from backtest.calendars import DAY, HOUR, LONG_WEEKEND, format_time, get_utc_times, infer_timezone
from backtest.data.names import normalize_name
from backtest.data.parsing.cells import convert_to_text, is_numeric, match_regex, parse_numbers, try_cast

TimesAndOffsets = tuple[np.ndarray, np.ndarray | float]
_NAT = np.datetime64("NaT", "us")
_ABBREVIATED_ZONE = np.inf
_SPREADSHEET_EPOCH = np.datetime64("1899-12-30", "us")
_SPREADSHEET_1970 = 25_569
# The value range of YYYYMMDD, then with the hour (padded to minutes), the minute and the second. With the
# hour it has ten digits like an epoch, but from 1990 on it exceeds every epoch before 2033.
_COMPACT_RANGES = ((1e6, 4e7, 1), (1.99e9, 2.1e9, 100), (1.8e11, 2.1e11, 1), (1.8e13, 2.1e13, 1))
# Ticks since the years 1 and 1601, and epochs in a coarser unit than their column's, parse to before this.
_MIN_TRUSTED_EPOCH = np.datetime64("1991-02-01", "us")
_MIN_SWAP_CHECK_ROWS = 10  # Fewer rows may become sorted by chance.
_ZONE_SAMPLE_SIZE = 2000  # Rows whose offsets determine the zone. Parsing them all would slow a long file.
_MONTH_PREFIXES = """jan ene gen sty янв oca|feb fev lut фев sub|mar mrz mrt мар|apr avr abr kwi апр nis
    |may mai mag maj mei май мая|jun juin giu cze июн haz|jul juil lug lip июл tem|aug aou ago sie авг agu
    |sep set wrz сен eyl|oct okt out ott paz окт eki|nov lis ноя kas|dec dez dic gru дек ara"""
_MONTHS = {
    normalize_name(prefix): str(month)
    for month, prefixes in enumerate(_MONTH_PREFIXES.split("|"), 1)
    for prefix in prefixes.split()
}
_DATE_AND_TIME = r"^(?P<date>.*?)(?:[ T_,-]+(?P<time>\d{1,2}:\d.*|\d{1,2}[- ]?[AaPp][Mm]))?$"
_COMPACT_DATETIME = r"^(\d{8})[ T_-]*(\d\d):?(\d\d)(\d\d)?"
_TIME_OF_DAY = re.compile(
    r"(\d\d?)(?::(\d\d?)(?::(\d\d?(?:[.,]\d+)?))?)?[- ]?(?:([ap])\.?m\.?)?\s*"
    r"(?:(z|utc|gmt)?\s*(?:([-+])(\d\d?):?(\d\d)?(?: \(.*\)| [a-z]+)?)?|([a-z][a-z/_]+))",
    re.I,
)
_ISO_OFFSET = re.compile(r"[T ][\d:.]+([-+])(\d\d):?(\d\d)?$")
_ZONE_IN_NAME = re.compile(
    r"[(\[]\s*((?!GMT\b)[A-Z]{1,3}T|MSK|(?:UTC|GMT) ?[-+]0?[1-9][\d:]*|[A-Z]\w+/\w{3,})\s*[)\]]"
    r"|[ _]((?i:[ECP][SD]?T|CES?T|EES?T|[BIJK]ST|MSK|SGT|HKT))$"
)


def parse_timestamps(
    columns: Sequence[pd.Series], dayfirst: bool | None, timezone: str | None
) -> tuple[pd.DatetimeIndex, str | None]:
    """Return the times in UTC, and the market's zone: `timezone`, or the one that the times state, or None.

    `columns` is one column of timestamps, or one of dates and one of times of day. Their index is the
    zero-based row number, for error messages.
    """
    column = columns[0].dt.start_time if isinstance(columns[0].dtype, pd.PeriodDtype) else columns[0]
    if len(columns) == 2:
        column = _join_date_and_time(column, columns[1])
    wall_times, offsets = _parse_wall_times(column, dayfirst)
    if (is_invalid := np.isnat(wall_times)).any():
        cell, row_number = column.iloc[is_invalid.argmax()], column.index[is_invalid.argmax()] + 1
        raise ValueError(
            f"row {row_number} has no time in the column {column.name!r}; add it or delete the row"
            if pd.isna(cell)
            else f"cannot parse {str(cell)!r} in row {row_number} as a time in the format of the other rows; "
            "correct it, check dayfirst=, or select the time column with columns={'time': ...}"
        )
    _check_day_month_swap(wall_times)
    is_naive = ~np.isfinite(offsets)
    utc_times = wall_times - np.where(is_naive, 0, offsets).astype("timedelta64[s]").astype("timedelta64[us]")
    if not is_naive.any():
        timezone = timezone or _find_stated_zone(column, utc_times, offsets)
    elif timezone is None:
        _check_naive_times_are_utc(column, np.atleast_1d(offsets))
    else:
        is_naive = np.broadcast_to(is_naive, len(column))
        utc_times[is_naive] = _convert_to_utc(wall_times[is_naive], timezone)
    return pd.DatetimeIndex(utc_times, name="time", copy=False).tz_localize("UTC"), timezone


def _join_date_and_time(date_column: pd.Series, time_column: pd.Series) -> pd.Series:
    dates = pc.replace_substring_regex(convert_to_text(date_column), r"[ T]00:00(:00)?(\.0+)?$|\.0$", "")
    times = pc.replace_substring_regex(convert_to_text(time_column), r"^(\d+)\.0$", r"\1")
    if match_regex(times, r"^\d{1,6}$").all():  # Such as 93000, 930 or 9.
        width = pc.max(pc.utf8_length(times)).as_py()
        times = pc.utf8_rpad(pc.utf8_lpad(times, width + width % 2, "0"), 6, "0")
        times = pc.replace_substring_regex(times, r"(..)(..)(..)", r"\1:\2:\3")
    joined = pd.arrays.ArrowExtensionArray(pc.binary_join_element_wise(dates, times, " "))
    return pd.Series(joined, date_column.index, name=date_column.name)


def _parse_wall_times(column: pd.Series, dayfirst: bool | None) -> TimesAndOffsets:
    if column.dtype.kind == "M":
        index = pd.DatetimeIndex(column).as_unit("us")
        return get_utc_times(index), np.nan if index.tz is None else 0.0
    if is_numeric(column):
        return _parse_numeric_times(parse_numbers(column, ".")[0], dayfirst)
    sample = convert_to_text(column.iloc[:50])
    if match_regex(sample, r"^\d[.,]\d{1,5}E\+\d+$").all():
        raise ValueError(f"a spreadsheet has rounded the times, as in {sample[0]}; use the original file")
    is_yymmdd = match_regex(sample, r"^\d{6}$").all()
    if match_regex(sample, r"^-?\d+([.,]\d+)?([eE]\+?\d+)?$").all() and not is_yymmdd:
        decimal = "," if match_regex(sample, ",").any() else "."
        return _parse_numeric_times(parse_numbers(column, decimal)[0], dayfirst)
    for trim in (False, True):  # Trimming copies the column, and is rarely needed.
        text = convert_to_text(column, trim)
        for zone, offset in ((None, np.nan), ("UTC", 0.0)):
            if (iso_times := try_cast(text, pa.timestamp("us", zone))) is not None:
                return iso_times, offset
    return _parse_text_times(text, dayfirst)


def _parse_numeric_times(values: np.ndarray, dayfirst: bool | None) -> TimesAndOffsets:
    """Parse spreadsheet serial days, compact dates such as 20240131, or epochs."""
    if not (is_finite := np.isfinite(values)).all():
        return np.where(is_finite, _SPREADSHEET_EPOCH, _NAT), 0.0
    minimum, max_magnitude = values.min(), max(values.max(), -values.min())
    if minimum > 10_000 and max_magnitude < 80_000:
        if max_magnitude < _SPREADSHEET_1970:
            raise ValueError(
                f"the time {max_magnitude:g} could be days since 1970 or spreadsheet days since 1900; "
                "convert the times to dates, for the former with pd.to_datetime(times, unit='D')"
            )
        return _SPREADSHEET_EPOCH + np.round(values * 86_400).astype("timedelta64[s]"), np.nan
    for lower, upper, padding in _COMPACT_RANGES:
        if lower < minimum <= max_magnitude < upper:
            digits = pa.chunked_array([values.astype(np.int64) * padding]).cast(pa.string())
            wall_times, _ = _parse_text_times(pc.utf8_lpad(digits, 8, "0"), dayfirst)
            if max_magnitude < 1e8 or np.isnat(wall_times).mean() < 0.1:
                return wall_times, np.nan
    if not 1e8 <= max_magnitude < 9e18:  # Row numbers, not seconds in 1970.
        return np.full(len(values), _NAT), 0.0
    # Units differ by factors of 1,000, so the magnitude of a recent epoch gives its unit, row by row. Near
    # 1970 it does not, and the largest magnitude then gives the unit of the whole column.
    unit_bounds = [1e10, 1e13, 1e16]
    ticks_per_second = 1000.0 ** np.searchsorted(unit_bounds, max_magnitude)
    if minimum < 6e8 * ticks_per_second:
        row_ticks_per_second = 1000.0 ** np.searchsorted(unit_bounds, np.abs(values))
        is_recent = values / row_ticks_per_second >= 6e8
        if is_recent.all():
            ticks_per_second = row_ticks_per_second
        elif (is_recent | (values == 0)).all():  # Zero denotes a missing time.
            return np.where(is_recent, _SPREADSHEET_EPOCH, _NAT), 0.0
    is_coarse = np.all(ticks_per_second <= 1e6)
    microseconds = values * (1e6 / ticks_per_second) if is_coarse else values / (ticks_per_second / 1e6)
    times = np.rint(microseconds, out=microseconds).astype(np.int64).view("datetime64[us]")
    # Real bars from those years are within a second of a whole minute, and misinterpreted ones are not.
    early_rows = np.flatnonzero(times < _MIN_TRUSTED_EPOCH)
    if len(rows := early_rows[(times[early_rows].view(np.int64) + 10**6) % (60 * 10**6) > 2 * 10**6]):
        raise ValueError(
            f"the time {values[rows[0]]:.0f} would be {format_time(pd.Timestamp(times[rows[0]]))}, so the "
            "column seems to mix units or to count from another year, as .NET ticks do; convert the times to "
            "dates or to seconds since 1970"
        )
    return times, 0.0


def _parse_text_times(text: pa.ChunkedArray, dayfirst: bool | None) -> TimesAndOffsets:
    """Parse localized dates and times. Each distinct date and each distinct time of day is parsed once."""
    text = pc.utf8_normalize(text.fill_null(""), "NFKC")
    text = pc.replace_substring_regex(text, _COMPACT_DATETIME, r"\1 \2:\3:\4")
    parts = pc.extract_regex(pc.replace_substring(text, "\n", " "), _DATE_AND_TIME).combine_chunks()
    dates, times = (pc.struct_field(parts, name).dictionary_encode() for name in ("date", "time"))
    parsed_times = np.array(list(map(_parse_time_of_day, times.dictionary.to_pylist())))
    seconds, offsets = parsed_times[times.indices.to_numpy()].T
    times_of_day = np.round(seconds * 1e6).astype("timedelta64[us]")
    candidates = {}  # By value, since different orders may give the same dates.
    for order in ("dmy", "mdy", "ymd") if dayfirst is None else ("dmy" if dayfirst else "mdy",):
        days = np.array([_parse_date(cell, order) for cell in dates.dictionary.to_pylist()])
        candidates[days.tobytes()] = days[dates.indices.to_numpy()] + times_of_day
    return _select_date_order(list(candidates.values()), text), offsets


def _parse_date(cell: str, order: str) -> np.datetime64:
    """Parse one date. `order`, such as "dmy", applies only where the cell itself is ambiguous."""
    fields = re.findall(r"\d+", cell)
    words = map(normalize_name, re.findall(r"[^\W\d]{3,}", cell))
    months = [month for word in words if (month := _MONTHS.get(word[:4]) or _MONTHS.get(word[:3]))]
    if len(fields) == 1 and len(digits := fields[0]) in (6, 8) and not months:
        split = 4 if len(digits) == 8 and "1800" <= digits[:4] <= "2100" and digits[4:6] <= "12" else 2
        fields = [digits[:split], digits[split : split + 2], digits[split + 2 :]]
    elif months and len(fields) == 1 and len(fields[0]) == 4:
        fields += [months[-1], "1"]
    elif months and len(fields) == 2:
        fields, order = [fields[0], months[-1], fields[1]], "dmy"
    elif len(fields) == 2 and len(fields[0]) == 4:
        fields.append("1")
    if len(fields) != 3:
        return _NAT
    order = "ymd" if len(fields[0]) == 4 else "dmy" if order == "ymd" and len(fields[2]) == 4 else order
    year, month, day = (fields[order.index(part)] for part in "ymd")
    if len(year) == 2:
        year = ("20" if 2000 + int(year) <= datetime.date.today().year + 1 else "19") + year
    try:
        return np.datetime64(datetime.date(int(year), int(month), int(day)), "us") if year[3:] else _NAT
    except (ValueError, OverflowError):
        return _NAT


def _parse_time_of_day(cell: str) -> tuple[float, float]:
    """Return the seconds since midnight, or NaN if `cell` is invalid, and the UTC offset."""
    if not (match := _TIME_OF_DAY.fullmatch(re.sub(r"(?<=:\d\d):(?!\d)", "", cell) or "0")):
        return np.nan, np.nan
    hour, minute, second, meridiem, utc, sign, offset_hours, offset_minutes, zone = match.groups("")
    hours = int(hour) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hour)
    minutes, seconds = int(minute or 0), float(second.replace(",", ".") or 0)
    total = 3600 * hours + 60 * minutes + seconds
    if total > 86_400 or minutes > 59 or seconds >= 60:
        return np.nan, np.nan
    if sign:
        return total, _parse_offset(sign, offset_hours, offset_minutes)
    return total, 0.0 if utc else _ABBREVIATED_ZONE if zone else np.nan


def _parse_offset(sign: str, hours: str, minutes: str | None) -> float:
    return float(f"{sign}1") * (3600 * int(hours) + 60 * int(minutes or 0))


def _select_date_order(candidates: list[np.ndarray], text: pa.ChunkedArray) -> np.ndarray:
    """Return the only candidate (one per order of day, month and year) that is a plausible series of bars."""
    valid = [times for times in candidates if not np.isnat(times).any()]
    if not valid:
        return min(candidates, key=lambda times: np.isnat(times).sum())
    # 15/01/24 and 16/01/24 are not the 24th of January in two years.
    valid = [times for times in valid if not _is_yearly(times)] or valid
    for is_plausible in (len, _is_regular, _is_monotonic):
        if len(plausible := list(filter(is_plausible, valid))) == 1:
            return plausible[0]
    row, first_date, second_date = _find_first_difference(*valid[:2])
    raise ValueError(
        f"the date {text[row]} could be {first_date} or {second_date}, and the other rows fit both; "
        "pass dayfirst=True or dayfirst=False"
    )


def _check_day_month_swap(times: np.ndarray) -> None:
    """Reject dates that a row-by-row parser has swapped up to the 12th, which sorting would hide."""
    if _is_monotonic(times):
        return
    months, years = times.astype("datetime64[M]"), times.astype("datetime64[Y]")
    days = (times - months) // DAY
    swapped = years + days.astype("timedelta64[M]") + (months - years).astype(int) * DAY
    corrected = np.where(days < 12, swapped + (times - months) % DAY, times)
    if (days >= 12).any() and len(times) >= _MIN_SWAP_CHECK_ROWS and _is_monotonic(corrected):
        _, date, corrected_date = _find_first_difference(times, corrected)
        raise ValueError(
            f"the rows are sorted only if {date} means {corrected_date}, and so on: a program has swapped "
            "day and month up to the 12th; use the original file, or sort this one if its dates are correct"
        )


def _find_first_difference(left: np.ndarray, right: np.ndarray) -> tuple[int, str, str]:
    """Return the first row at which two arrays of times differ, and both dates in words."""
    row = int(np.argmax(left != right))
    return row, f"{pd.Timestamp(left[row]):%d %B %Y}", f"{pd.Timestamp(right[row]):%d %B %Y}"


def _is_monotonic(times: np.ndarray) -> bool:
    return bool((times[1:] >= times[:-1]).all() or (times[1:] <= times[:-1]).all())


def _is_yearly(times: np.ndarray) -> bool:
    steps = np.diff(np.unique(times.astype("datetime64[D]")))
    return bool(len(steps) and steps.min() > 360 * DAY)


def _is_regular(times: np.ndarray) -> bool:
    """Return whether no step is much longer than the median, apart from weekends."""
    if not len(steps := np.diff(np.unique(times))):
        return True
    max_step = 1.5 * np.median(steps)
    if max_step < DAY or np.is_busday(times.astype("datetime64[D]")).all():
        max_step = max(max_step, LONG_WEEKEND)
    return bool(steps.max() <= max_step)


def _find_stated_zone(column: pd.Series, utc_times: np.ndarray, offsets: np.ndarray | float) -> str | None:
    """Return the zone of times that all have an offset. `offsets` is 0.0 if the parser did not keep them."""
    if column.dtype.kind == "M":
        return calendars.get_timezone_name(pd.DatetimeIndex(column))
    if isinstance(offsets, np.ndarray):
        return infer_timezone(utc_times, offsets)
    if is_numeric(column):
        return None
    rows = slice(None, None, 1 + len(column) // _ZONE_SAMPLE_SIZE)
    matches = map(_ISO_OFFSET.search, convert_to_text(column.iloc[rows]).to_pylist())
    sample_offsets = np.array([_parse_offset(*match.groups()) if match else 0.0 for match in matches])
    return infer_timezone(utc_times[rows], sample_offsets)


def _check_naive_times_are_utc(column: pd.Series, offsets: np.ndarray) -> None:
    """Reject times without an offset if the column's name or other cells suggest a zone other than UTC."""
    if match := _ZONE_IN_NAME.search(str(column.name)):
        problem = f"the column {column.name!r} has times in {match[1] or match[2]}"
    elif (offsets == _ABBREVIATED_ZONE).any():
        problem = f"the time {column.iloc[offsets.argmax()]} has a zone name instead of a UTC offset"
    elif np.nan_to_num(offsets).any():
        problem = f"the time {column.iloc[np.isnan(offsets).argmax()]} has no UTC offset, unlike other rows"
    else:
        return
    raise ValueError(f"{problem}; pass the time zone, as in timezone='America/New_York'")


def _convert_to_utc(wall_times: np.ndarray, timezone: str) -> np.ndarray:
    # The row order disambiguates the hour that repeats at the end of daylight saving time.
    direction = -1 if wall_times[0] > wall_times[-1] else 1
    index = pd.DatetimeIndex(wall_times[::direction])
    try:
        return get_utc_times(index.tz_localize(timezone, ambiguous="infer"))[::direction]
    except Exception as error:  # Its class depends on the version of pandas.
        # Dates, and bars longer than the clock change, open at the first valid instant.
        steps = np.diff(np.unique(wall_times))
        if index.is_normalized or (len(steps) and steps.min() > HOUR):
            return get_utc_times(calendars.localize_times(wall_times, timezone))
        time = index[index.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT").isna()][0]
        raise ValueError(
            f"the time {time} is nonexistent or ambiguous in {timezone} because of a clock change; check "
            "timezone=, or pass a fixed offset such as timezone='+02:00'"
        ) from error
