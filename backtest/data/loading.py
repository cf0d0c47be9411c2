"""Load bars and funding rates from files."""

from pathlib import Path

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.calendars import TIMEZONE_KEY, format_time, get_timezone_name, get_utc_times
from backtest.data.frames import MAX_MEDIAN_FUNDING_RATE, Splits, as_bars, check_unique_times, normalize_bars
from backtest.data.names import get_role
from backtest.data.parsing.cells import convert_to_text, is_numeric, is_time, match_regex
from backtest.data.parsing.columns import Columns, build_column_error
from backtest.data.parsing.tables import ParseOptions, Table
from backtest.data.readers.files import prefix_errors, read_table

_MAX_RATE = 0.1  # Exchanges cap a funding payment at a few percent.


def read_bars(
    path: str | Path,
    *,
    columns: Columns | None = None,
    dayfirst: bool | None = None,
    timezone: str | None = None,
    decimal: str | None = None,
    ticker: str | None = None,
    encoding: str | None = None,
    splits: Splits | None = None,
    adjust: bool = True,
) -> pd.DataFrame:
    """Read a file of prices into a frame of open, high, low, close and volume on ascending UTC times.

    Any adj_close and other numeric columns follow. Prices are not adjusted, and the volume is NaN if the file
    has none. The market's time zone is stored in `attrs["timezone"]`.

    Args:
        path: Delimited text, a workbook, JSON, Parquet or Feather, optionally compressed, of up to 1 GiB.
        encoding: The codec of a text file, such as "cp1251". By default UTF-8 is detected, as are UTF-16 and
            UTF-32 with a byte order mark, and cp1252 if no other code page could change the result.

    The other arguments are those of `as_bars`. Every error is a `ValueError` that begins with `path`.
    """
    with prefix_errors(path):
        options = ParseOptions(columns, dayfirst, timezone, decimal, ticker)
        bars = normalize_bars(read_table(path, ticker, encoding), options)
        if zone_name := get_timezone_name(bars.index):
            bars.attrs[TIMEZONE_KEY] = zone_name
        bars = as_bars(bars.set_axis(_convert_to_utc_index(bars.index)), splits=splits, adjust=adjust)
    numeric_names = [name for name, dtype in bars.dtypes.items() if dtype.kind in "biuf"]
    names = dict.fromkeys([*PRICES, "volume", *numeric_names])
    bars = bars.reindex(columns=list(names)).rename_axis(columns=None)
    return bars.astype({name: float for name, dtype in bars.dtypes.items() if dtype.kind != "b"})


def read_funding(
    path: str | Path,
    *,
    columns: Columns | None = None,
    dayfirst: bool | None = None,
    timezone: str | None = None,
    decimal: str | None = None,
    ticker: str | None = None,
    encoding: str | None = None,
    percent: bool | None = None,
) -> pd.Series:
    """Read funding rates as fractions, indexed by ascending UTC settlement time, for `Costs(funding=)`.

    Args:
        columns: Names or positions by role, as in `{"time": "Settled", "rate": 2}`.
        percent: Whether numbers without a % sign are percentages. By default they are if the column's name
            has a % sign.

    The file formats and the other arguments are those of `read_bars`.
    """
    with prefix_errors(path):
        options = ParseOptions(columns, dayfirst, timezone, decimal, ticker)
        table = Table.create_from_cells(read_table(path, ticker, encoding), options, ["rate"])
        position = table.positions["rate"] if table.positions else _infer_rate_column(table)
        values = table.parse_column(position, strict=True)
        is_missing = np.isnan(values)
        if is_missing.all():
            raise build_column_error("no row has a rate", table.cells, "'rate': ...")
        # A missing rate would go unpaid. A mostly empty column has rates only on the rows where they settle.
        if is_missing.mean() < 0.5 and (times := [*filter(is_time, table.get_time_cells()[is_missing])]):
            raise ValueError(f"the rate at {times[0]} is missing; add it, or delete the row if none was paid")
        values = _convert_to_fractions(values, table.cells.iloc[:, position], percent)[~is_missing]
        rates = table.build_frame({"funding": values}, np.flatnonzero(~is_missing))["funding"]
        # Binance timestamps a payment a few milliseconds late, which would be after the fill at that open.
        rates.index = _convert_to_utc_index(rates.index).floor("s")
        check_unique_times(rates.index, "rates")
        if len(outliers := rates[rates.abs() > _MAX_RATE]):
            raise ValueError(
                f"the rate at {format_time(outliers.index[0])} is {outliers.iloc[0]:g}, too large for a "
                f"funding rate (at most {_MAX_RATE} in magnitude); correct it, or check columns= and percent="
            )
    return rates


def _convert_to_utc_index(index: pd.DatetimeIndex) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(get_utc_times(index), name="time").as_unit("us").tz_localize("UTC")


def _infer_rate_column(table: Table) -> int:
    """Return the only numeric column that is not all zero. freqtrade saves rates as the opens of candles."""
    numeric = table.find_numeric_columns()
    nonzero = [i for i in numeric if np.nan_to_num(table.parse_column(i)).any()] or numeric[:1]
    if len(nonzero) != 1 or get_role(table.cells.columns[nonzero[0]]) == "volume":
        raise build_column_error(
            "the table must have one column of funding rates, found none or several",
            table.cells,
            "'rate': ...",
        )
    return nonzero[0]


def _convert_to_fractions(rates: np.ndarray, column: pd.Series, percent: bool | None) -> np.ndarray:
    """Convert `rates`, parsed from `column`, to fractions. Cells with a % sign are converted already."""
    has_sign = np.False_ if is_numeric(column) else match_regex(convert_to_text(column), "%")
    if percent is None:
        percent, median = "%" in str(column.name), np.nanmedian(np.abs(rates))
        # A workbook stores a cell that it displays as 0.01% as 0.0001.
        is_implausible = (
            0 < median < MAX_MEDIAN_FUNDING_RATE / 10 if percent else MAX_MEDIAN_FUNDING_RATE < median < 1
        )
        if is_implausible and not has_sign.any():
            raise ValueError(
                f"the median rate in the column {column.name!r} is {median:g}, which looks like a "
                f"{'fraction' if percent else 'percentage'}; pass percent=True for percentages, or "
                "percent=False for fractions"
            )
    return np.where(has_sign, rates, rates / 100) if percent else rates
