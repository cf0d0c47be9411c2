"""Normalize a table of prices, validate it, and adjust it for splits and dividends.

Every price table passes through `normalize_bars`, which returns a frame that is already normalized without
parsing or copying it. `Prices` then gives the values that a backtest trades.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.calendars import Calendar, format_time, get_local_index, get_utc_times
from backtest.data.jumps import ColumnArrays, Jump, classify_jumps
from backtest.data.names import MARKET_CAP_COLUMN, SPLIT_COLUMN, get_adjusted_role, get_role
from backtest.data.parsing.bars import BAR_ROLES, parse_bars
from backtest.data.parsing.columns import Columns
from backtest.data.parsing.tables import ParseOptions

PriceTable: TypeAlias = pd.DataFrame | pd.Series | list[Any]
Splits: TypeAlias = Mapping[Any, float | str]
MAX_MEDIAN_FUNDING_RATE = 0.003  # The typical rate is 0.0001, which is 0.01 as a percentage.
_DEFAULT_OPTIONS = ParseOptions()
_KNOWN_COLUMNS = (*BAR_ROLES, SPLIT_COLUMN, MARKET_CAP_COLUMN)
_ROUNDING_TOLERANCE = 1.0005  # The factor by which rounding may put an open or a close outside its bar.
_MAX_EXCESS = 1.5  # Beyond this factor outside its bar, an open or a close is a data error.
_MIN_SPLIT_RATIO = 1.45  # Splits below 3-for-2 cannot be distinguished from bad news.
_MIN_UNIT_RATIO = 80.0  # The smallest high / low that may be a change of unit.


def as_bars(
    bars: PriceTable,
    *,
    columns: Columns | None = None,
    dayfirst: bool | None = None,
    timezone: str | None = None,
    decimal: str | None = None,
    ticker: str | None = None,
    splits: Splits | None = None,
    adjust: bool = True,
) -> pd.DataFrame:
    """Convert a table of prices to a frame of open, high, low and close on ascending times.

    Prices are not adjusted. Any volume, adj_close and other numeric columns follow them. Rows with no price
    and exact duplicates are dropped, and counted for `audit`. A frame that is already in this form is
    returned without a copy.

    Args:
        bars: A frame as yfinance or ccxt return it, a list of rows or of dicts, or a Series of closes.
        columns: Names or positions by role, as in `{"time": "Stamp", "close": 4}`, or a name for each column.
        dayfirst: Whether 01/02/2024 is the first of February, if the column is ambiguous.
        timezone: The market's zone, which is also that of times with no offset. The default is the zone that
            the times state, or else UTC.
        decimal: The decimal separator, "." or ",", if the numbers are ambiguous.
        ticker: The ticker to select, if there are several.
        splits: New shares per old share, by the date of the first bar at the new price; 1 accepts a jump as a
            real move. They are stored in the column `declared_split`, and runs apply them.
        adjust: If False, adj_close is dropped, so that runs trade the unadjusted prices.

    Raises:
        ValueError: If the table is ambiguous, two different bars have the same time, or a price is missing or
            not positive.
    """
    frame = normalize_bars(bars, ParseOptions(columns, dayfirst, timezone, decimal, ticker))
    Prices.create_from_bars(frame)
    if not adjust:
        frame = frame.drop(columns=[name for name in frame.columns if get_role(name) == "adj_close"])
    return frame if splits is None or not len(splits) else _declare_splits(frame, splits)


def normalize_bars(bars: PriceTable, options: ParseOptions = _DEFAULT_OPTIONS) -> pd.DataFrame:
    """Return `bars` in the form that `as_bars` describes, without validating the prices."""
    if isinstance(bars, pd.Series):
        bars = bars.to_frame("close")
    elif isinstance(bars, list) and bars and all(isinstance(row, list | tuple | dict) for row in bars):
        bars = pd.DataFrame(bars)
    elif not isinstance(bars, pd.DataFrame):
        hint = "pass a frame such as read_bars returns, a Series of closes or a list of rows"
        if isinstance(bars, str | PathLike):
            hint = f"read the file first: backtest.read_bars({str(bars)!r:.200})"
        elif callable(bars):
            hint = "the strategy comes first, then the bars"
        raise ValueError(f"bars must be a DataFrame, got {type(bars).__name__}; {hint}")
    return bars if options == _DEFAULT_OPTIONS and _is_normalized(bars) else parse_bars(bars, options)


def _is_normalized(frame: pd.DataFrame) -> bool:
    index, dtypes = frame.index, dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
    roles = set(map(get_role, dtypes)) & {*BAR_ROLES} | {*PRICES}
    return (
        isinstance(index, pd.DatetimeIndex)
        and index.is_monotonic_increasing
        and index.is_unique
        and len(dtypes) == frame.shape[1]
        and all(isinstance(dtypes.get(role), np.dtype) and dtypes[role].kind in "iuf" for role in roles)
        and not any(get_role(name) == "ticker" and dtypes[name].kind != "f" for name in dtypes)
        and not np.isnan(frame["close"].to_numpy()).any()
        and bool((frame["open"].to_numpy() > 0).all())
    )


def _declare_splits(bars: pd.DataFrame, splits: Splits) -> pd.DataFrame:
    """Return `bars` with each ratio stored on the first bar at or after its time."""
    if not isinstance(splits, Mapping | pd.Series):
        raise ValueError(f"splits must map dates to ratios, as in {{'2000-03-20': 2}}, got {splits!r}")
    ratios = np.array(bars.get(SPLIT_COLUMN, np.full(len(bars), np.nan)), float)
    calendar = Calendar.create_from_bars(bars)
    for time, ratio in splits.items():
        try:
            row, index = calendar.find_row(time), calendar.index
        except ValueError:
            raise ValueError(f"each date in splits must look like 2000-03-20, got {time!r}") from None
        if row == len(index) or (row == 0 and pd.Timestamp(str(time)).date() < index[0].date()):
            raise ValueError(
                f"the split date {time} is outside the bars; expected a date from {format_time(index[0])} to "
                f"{format_time(index[-1])}"
            )
        ratios[row] = _parse_split_ratio(ratio)
    return bars.assign(**{SPLIT_COLUMN: ratios})


def _parse_split_ratio(ratio: float | str) -> float:
    with suppress(ValueError, ZeroDivisionError):
        if (value := float(Fraction(str(ratio).replace(":", "/")))) > 0:
            return value
    raise ValueError(
        "each ratio in splits must be new shares per old share (2, 3/2, or 1/10 for a reverse split), or 1 "
        f"for a real move, got {ratio!r}"
    )


@dataclass(frozen=True, eq=False)
class Prices:
    """The validated price columns of a normalized frame, as float arrays that are copied only if they change.

    Attributes:
        index: The bars' times in the market's zone, which error messages use.
        unadjusted: The columns as they are in the frame, by name.
        unbounded_rows: The rows whose high and low do not bound their open and close.
    """

    index: pd.DatetimeIndex
    unadjusted: ColumnArrays
    unbounded_rows: np.ndarray

    @classmethod
    def create_from_bars(cls, bars: pd.DataFrame) -> "Prices":
        """Validate a normalized frame. Raises `ValueError` for a duplicate time or a non-positive price."""
        index = get_local_index(bars)
        check_unique_times(bars.index, "bars")
        _check_epoch_unit(bars.index)
        names = [name for name in bars.columns.tolist() if name in _KNOWN_COLUMNS or get_adjusted_role(name)]
        arrays = {name: bars[name].to_numpy() for name in names}
        columns = {name: np.asarray(x, float) for name, x in arrays.items() if x.dtype.kind in "biuf"}
        open_, high, low, close = (columns[name] for name in PRICES)
        is_bounded = (low <= open_) & (open_ <= high) & (low <= close) & (close <= high)
        rows = np.flatnonzero(~(is_bounded & (low > 0) & (high < np.inf)))
        for name in PRICES if len(rows) else ():
            _check_positive(name, columns[name][rows], index[rows], "correct or delete that row")
        return cls(index, columns, rows)

    def get_tradable_columns(self) -> ColumnArrays:
        """Return the four adjusted prices, with the high and low widened to bound the open and the close.

        Columns that the vendor adjusted, such as adj_close, are included. They are rebased to start at the
        unadjusted value, so that they do not reveal later splits.

        Raises:
            ValueError: If the columns appear to be swapped, or there is a suspect jump.
        """
        if len(self.unbounded_rows) > 5 and len(rows := self.outside_rows) > len(self.index) / 2:
            raise ValueError(
                f"the high and low do not bound the open and close on {len(rows)} of {len(self.index)} bars, "
                f"from {format_time(self.index[rows[0]])}: the columns are swapped, or only some are "
                "adjusted; map them with columns="
            )
        if self.jumps:
            suffix = f" The audit lists {len(self.jumps) - 1} more." if self.jumps[1:] else ""
            raise ValueError(f"{self.jumps[0]}. {self.jumps[0].hint}.{suffix}")
        columns = {}
        for name, values in self.unadjusted.items():
            base = self.unadjusted.get(get_adjusted_role(name) or "")
            if base is not None and len(rows := np.flatnonzero((values > 0) & (base > 0))):
                columns[name] = values * (base[rows[0]] / values[rows[0]])
        open_, high, low, close = (self.adjusted[name] for name in PRICES)
        if len(self.unbounded_rows):
            high, low = np.maximum.reduce([high, open_, close]), np.minimum.reduce([low, open_, close])
        return columns | dict(zip(PRICES, (open_, high, low, close), strict=True))

    @cached_property
    def adjusted(self) -> ColumnArrays:
        """The columns, with the four prices scaled by adj_close and then by the declared splits.

        The first bar is unchanged and later bars are scaled, so no price depends on a later row.
        """
        prices = self.unadjusted
        if "adj_close" in prices:
            hint = "correct that row, or trade the unadjusted prices with adjust=False"
            _check_positive("adj_close", prices["adj_close"], self.index, hint)
            factors = prices["adj_close"] / prices["close"]
            prices = _scale_prices(prices, factors / factors[:1])
        if SPLIT_COLUMN in prices:
            ratios = np.nan_to_num(prices[SPLIT_COLUMN], nan=1.0)
            _check_positive(SPLIT_COLUMN, ratios, self.index, "correct that row")
            for row in 1 + np.flatnonzero(ratios[1:] != 1):
                gap = prices["close"][row - 1] / prices["open"][row]
                if abs(np.log(gap / ratios[row])) > abs(np.log(gap)) + 0.05:
                    raise ValueError(
                        f"the split of {ratios[row]:g} on {format_time(self.index[row])} would create a "
                        f"jump: the previous close is {gap:.3g} times that open, after any adj_close; "
                        "check its date, and that the ratio is new shares per old share"
                    )
            prices = _scale_prices(prices, np.cumprod(np.append(1.0, ratios[1:])))
        return prices

    @property
    def outside_rows(self) -> np.ndarray:
        """The rows whose open or close is outside the high and low by more than rounding explains."""
        return _select_outside_rows(self.unadjusted, self.unbounded_rows, _ROUNDING_TOLERANCE)

    @cached_property
    def gap_rows(self) -> np.ndarray:
        """The rows that open far enough from the previous close to be a split, after adjustment."""
        gaps = self.adjusted["close"][:-1] / self.adjusted["open"][1:]
        return 1 + np.flatnonzero((gaps > _MIN_SPLIT_RATIO) | (gaps < 1 / _MIN_SPLIT_RATIO))

    @cached_property
    def jumps(self) -> list[Jump]:
        """The moves that look like an undeclared split or a change of unit, oldest first."""
        wide_rows = np.flatnonzero(self.adjusted["high"] / self.adjusted["low"] > _MIN_UNIT_RATIO)
        outside_rows = _select_outside_rows(self.adjusted, self.unbounded_rows, _MAX_EXCESS)
        candidates = self.gap_rows, wide_rows, outside_rows
        return classify_jumps(self.index, self.adjusted, *candidates) if any(map(len, candidates)) else []


def check_unique_times(index: pd.DatetimeIndex, row_kind: str) -> None:
    """Raise `ValueError` if a time occurs twice in `index`. `row_kind` names the rows in the message."""
    if not index.is_unique:
        raise ValueError(
            f"there are two {row_kind} at {format_time(index[index.duplicated()][0])} with different values; "
            "delete one. After a clock change, pass timezone=; for two tickers, keep one"
        )


def _check_epoch_unit(index: pd.DatetimeIndex) -> None:
    """Reject epochs in seconds or milliseconds that were converted as nanoseconds, and so fall in 1970."""
    if len(index) > 1 and (get_utc_times(index)[[0, -1]].astype("datetime64[Y]").view(np.int64) == 0).all():
        first, second, last = index[[0, 1, -1]].as_unit("ns").asi8
        if first > 6e8 and last < 4e12 and second - first < 1e9:
            raise ValueError(
                f"the bars begin at {format_time(index[0])}, like epochs converted with no unit; use "
                "pd.to_datetime(..., unit='ms'), or leave the epochs as numbers"
            )


def _check_positive(name: str, values: np.ndarray, index: pd.DatetimeIndex, hint: str) -> None:
    if len(values) and not (values.min() > 0 and values.max() < np.inf):
        row = np.argmin((values > 0) & (values < np.inf))
        value = "missing" if np.isnan(values[row]) else values[row]
        raise ValueError(
            f"the {name} at {format_time(index[row])} is {value}, expected a finite number above zero; {hint}"
        )


def _scale_prices(prices: ColumnArrays, factors: np.ndarray) -> ColumnArrays:
    return prices | {name: prices[name] * factors for name in PRICES}


def _select_outside_rows(prices: ColumnArrays, rows: np.ndarray, tolerance: float) -> np.ndarray:
    """Return those of `rows` whose open or close is outside the high or low by a factor above `tolerance`."""
    open_, high, low, close = (prices[name][rows] for name in PRICES)
    return rows[np.maximum(np.maximum(open_, close) / high, low / np.minimum(open_, close)) > tolerance]
