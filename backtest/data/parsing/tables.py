"""The parsing steps that bars and funding rates share: from cells to numbers on ascending times.

Dropped rows are recorded in the result's `attrs`, each under the time of a row that was kept, so that the
counts stay correct when the frame is sliced. The records are strings, because pandas copies `attrs` on every
operation and writes them to Parquet as JSON.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from backtest.calendars import TIMEZONE_KEY, get_timezone_name
from backtest.data.parsing.cells import convert_to_text, infer_decimal, is_numeric, match_regex, parse_numbers
from backtest.data.parsing.columns import Columns, filter_by_ticker, find_columns
from backtest.data.parsing.timestamps import parse_timestamps

# A reader sets this in a table's attrs if the format suggests that 1.234 may mean 1234.
DECIMAL_COMMA_KEY = "decimal_comma"
EMPTY_ROWS_KEY, DUPLICATE_ROWS_KEY = "empty_rows", "repeated_rows"


@dataclass(frozen=True)
class ParseOptions:
    """The arguments of `as_bars` that resolve ambiguities in a table. They are validated on construction."""

    columns: Columns | None = None
    dayfirst: bool | None = None
    timezone: str | None = None
    decimal: str | None = None
    ticker: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or not isinstance(self.columns, Mapping | Sequence | None):
            raise ValueError(
                "columns must be a dict such as {'close': 'Last'}, or a list with a name for each column, "
                f"got {self.columns!r}"
            )
        if self.dayfirst not in (None, True, False):
            raise ValueError(f"dayfirst must be True or False, got {self.dayfirst!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}")
        try:
            pd.Timestamp(0, tz=(zone := self.timezone))
        except (KeyError, ValueError, TypeError, IndexError, OSError):
            raise ValueError(
                f"timezone must be a name like 'Europe/Berlin' or an offset like '+02:00', got {zone!r}"
            ) from None
        if not isinstance(zone, str | None):  # A tzinfo, which `attrs` could not serialize.
            name = get_timezone_name(pd.date_range("2020", periods=366, tz=zone))
            object.__setattr__(self, "timezone", name or "UTC")


@dataclass(frozen=True, eq=False)
class Table:
    """One ticker's cells, with their columns identified.

    Attributes:
        time_positions: The positions of the time columns; empty if the index has the times.
        positions: The position of each other identified column, by role.
        decimal: The decimal separator, "." or ",".
    """

    cells: pd.DataFrame
    time_positions: list[int]
    positions: dict[str, int]
    decimal: str
    options: ParseOptions

    @classmethod
    def create_from_cells(cls, cells: pd.DataFrame, options: ParseOptions, roles: Sequence[str]) -> "Table":
        """Select the ticker, and find the time columns, the columns of `roles` and the decimal separator."""
        point_is_usual = not cells.attrs.get(DECIMAL_COMMA_KEY)
        mapping = options.columns if isinstance(options.columns, Mapping) else {}
        if isinstance(names := options.columns, Sequence):
            if len(names) > cells.shape[1]:
                raise ValueError(f"columns= must have at most {cells.shape[1]} names, got {len(names)}")
            cells = cells.iloc[:, : len(names)].set_axis(list(names), axis=1)
        if not isinstance(index := cells.index, pd.DatetimeIndex):
            is_row_number = index.nlevels == 1 and index.dtype.kind in "iu" and not (index > 1e7).any()
            cells = cells.reset_index(drop=is_row_number, allow_duplicates=True)
        cells = filter_by_ticker(cells, options.ticker, split_names="close" not in mapping)
        if not len(cells):
            raise ValueError("expected at least one row, got no rows of data")
        time_positions, positions = find_columns(cells, mapping, roles)
        others = {i: cells.iloc[:, i] for i in range(cells.shape[1]) if i not in time_positions}
        primary = [i for role, i in positions.items() if role != "volume"] or others
        decimal = options.decimal or infer_decimal(
            [cells.iloc[:, i] for i in primary],
            [others[i] for i in others if i not in primary],
            point_is_usual,
        )
        return cls(cells, time_positions, positions, decimal, options)

    @property
    def unassigned_positions(self) -> list[int]:
        """The positions of the columns with no role."""
        return sorted({*range(self.cells.shape[1])} - {*self.time_positions, *self.positions.values()})

    def select_rows(self, rows: slice | np.ndarray) -> "Table":
        """Return the table of the rows at these positions."""
        return replace(self, cells=self.cells.iloc[rows])

    def get_time_cells(self) -> Any:
        """Return the unparsed time of each row, as an array."""
        return (self.cells.iloc[:, self.time_positions[0]] if self.time_positions else self.cells.index).array

    def parse_column(self, position: int, strict: np.ndarray | bool = False) -> np.ndarray:
        """Return a column as floats. An invalid cell raises on the rows in the mask `strict`, else is NaN."""
        column = self.cells.iloc[:, position]
        values, is_invalid = parse_numbers(column, self.decimal)
        if (is_error := is_invalid & strict).any():
            row = is_error.argmax()
            raise ValueError(
                f"{column.iloc[row]!r} in the column {column.name!r} at {self.get_time_cells()[row]} is not "
                f"a number with decimal={self.decimal!r}; correct it, or check decimal= and columns="
            )
        return values

    def find_numeric_columns(self) -> list[int]:
        """Return the positions of the columns with no role that contain at least one number."""
        return [i for i in self.unassigned_positions if not np.isnan(self.parse_column(i)).all()]

    def parse_feature(self, position: int, rows: np.ndarray) -> Any:
        """Return `rows` of a column as floats or booleans, or None if the column contains anything else."""
        column = self.cells.iloc[rows, position]
        if column.dtype.kind == "b" or pd.api.types.infer_dtype(column) == "boolean":
            return column.astype("boolean").array if column.hasnans else column.to_numpy(bool)
        if column.dtype.kind in "mM" or parse_numbers(column.iloc[:50], self.decimal)[1].any():
            return None
        values, is_invalid = parse_numbers(column, self.decimal)
        if is_numeric(column):
            return values
        is_missing = np.isnan(values)
        if is_invalid.any() or is_missing.all():
            return None
        is_binary = ((values == 0) | (values == 1) | is_missing).all()
        if is_binary and (match_regex(convert_to_text(column), "(?i)^(true|false)$") | is_missing).all():
            return pd.array(values, "boolean") if is_missing.any() else values > 0
        return values

    def parse_times(self, rows: np.ndarray) -> tuple[pd.DatetimeIndex, str | None]:
        """Return the times of ascending `rows`, and the market's zone if the times or the caller give one.

        The times are in UTC, unless they are the frame's own index and no `timezone` was given.
        """
        if self.time_positions:
            selection = slice(None) if len(rows) == len(self.cells) else rows  # A slice avoids a copy.
            labels = pd.Index(rows, copy=False)
            columns = [self.cells.iloc[selection, i].set_axis(labels) for i in self.time_positions]
        elif (index := self.cells.index[rows]).hasnans or self.options.timezone:
            columns = [pd.Series(index, rows)]
        else:
            return index, None
        return parse_timestamps(columns, self.options.dayfirst, self.options.timezone)

    def build_frame(self, columns: Mapping[str, np.ndarray], rows: np.ndarray) -> pd.DataFrame:
        """Return `columns`, the values of `rows`, sorted by time and without exact duplicates."""
        index, timezone = self.parse_times(rows)
        frame = pd.DataFrame(columns, index, copy=False)
        if not index.is_monotonic_increasing:
            frame = frame.sort_index(kind="stable")
        is_duplicate = np.zeros(len(frame), bool)
        if not frame.index.is_unique:
            shares_time = frame.index.duplicated(keep=False)
            is_duplicate[shares_time] = frame[shares_time].reset_index(allow_duplicates=True).duplicated()
        dropped_times = {
            EMPTY_ROWS_KEY: _find_neighbour_times(index, rows, len(self.cells)),
            DUPLICATE_ROWS_KEY: frame.index[is_duplicate],
        }
        frame = frame[~is_duplicate] if is_duplicate.any() else frame
        for key, times in dropped_times.items():
            pairs = np.column_stack(np.unique(times.as_unit("us").asi8, return_counts=True)).ravel().tolist()
            if record := " ".join([*self.cells.attrs.get(key, "").split(), *map(str, pairs)]):
                frame.attrs[key] = record
        if timezone := timezone or self.cells.attrs.get(TIMEZONE_KEY):
            frame.attrs[TIMEZONE_KEY] = timezone
        return frame


def count_dropped_rows(frame: pd.DataFrame, key: str) -> int:
    """Return the number of rows recorded under `key` that were dropped among the rows of a sorted `frame`."""
    times, counts = np.array(frame.attrs.get(key, "").split(), np.int64).reshape(-1, 2).T
    if not len(times):
        return 0
    index = frame.index.as_unit("us").asi8
    return int(counts[np.searchsorted(index, times, "right") > np.searchsorted(index, times)].sum())


def _find_neighbour_times(times: pd.DatetimeIndex, kept_rows: np.ndarray, row_count: int) -> pd.DatetimeIndex:
    """For each row that is not in `kept_rows`, return the later of the `times` of its two kept neighbours."""
    is_dropped = np.ones(row_count, bool)
    is_dropped[kept_rows] = False
    positions = np.searchsorted(kept_rows, np.flatnonzero(is_dropped))
    before, after = times[np.maximum(positions - 1, 0)], times[np.minimum(positions, len(times) - 1)]
    return before.where(before > after, after)
