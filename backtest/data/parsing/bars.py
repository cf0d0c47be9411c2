"""Parse a table of cells to bars, inferring the price columns from their values where names are missing."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.data.names import TIME_ROLES, get_role
from backtest.data.parsing.cells import has_times
from backtest.data.parsing.columns import build_column_error, is_headerless
from backtest.data.parsing.tables import ParseOptions, Table

BAR_ROLES = (*PRICES, "volume", "adj_close")
_SAMPLE_ROWS = slice(1000)
_MIN_INFERENCE_ROWS = 8


def parse_bars(cells: pd.DataFrame, options: ParseOptions) -> pd.DataFrame:
    """Return the prices, any volume and adj_close, and other numeric columns, on ascending times.

    Rows with no price and exact duplicates are dropped. The prices are not validated.
    """
    table = Table.create_from_cells(cells, options, BAR_ROLES)
    table = replace(table, positions=_find_price_columns(table))
    close = table.parse_column(table.positions["close"], strict=True)
    has_close = ~np.isnan(close)
    columns = {
        role: close if role == "close" else table.parse_column(table.positions[role], strict=has_close)
        for role in BAR_ROLES
        if role in table.positions
    }
    if not (columns["open"] > 0).all():  # A row with only a close becomes a flat bar.
        is_close_only = np.all([np.isnan(columns[x]) | (columns[x] == 0) for x in PRICES[:3]], axis=0)
        columns |= {name: np.where(is_close_only, close, columns[name]) for name in PRICES[:3]}
    rows = np.flatnonzero(np.any([~np.isnan(columns[name]) for name in PRICES], axis=0))
    if not len(rows):
        raise build_column_error("no row has a price", table.cells, "'close': ...")
    if not has_close.all():
        _check_repeated_headers(table.select_rows(~has_close))
    if np.isnan(columns.get("adj_close", 0)).all():
        del columns["adj_close"]
    if len(rows) < len(close):
        columns = {role: values[rows] for role, values in columns.items()}
    for position in table.unassigned_positions:
        name = table.cells.columns[position]
        is_named = isinstance(name, str) and name and not name.startswith("Unnamed: ")
        is_time = get_role(name) in TIME_ROLES and has_times(table.cells.iloc[:, position])
        if is_named and not is_time and (values := table.parse_feature(position, rows)) is not None:
            labels = (f"{name}.{number}" if number else name for number in range(len(columns) + 2))
            columns[next(label for label in labels if label not in (*columns, *BAR_ROLES))] = values
    return table.build_frame(columns, rows)


def _check_repeated_headers(table: Table) -> None:
    """Reject concatenated files whose columns are in different orders. `table` has the rows with no close."""
    for position, role in {position: role for role, position in table.positions.items()}.items():
        column = table.cells.iloc[:, position]
        for cell in column.dropna().astype(str).unique():
            if get_role(cell) in {*PRICES} - {role, get_role(column.name)}:
                raise ValueError(
                    f"a second header has {cell!r} in the column {column.name!r}; use the same column "
                    "order in every part of the file"
                )


def _find_price_columns(table: Table) -> dict[str, int]:
    """Return positions by role, including all four prices. A close column alone is used for all four."""
    positions, example = table.positions, "'open': 1, 'high': 2, 'low': 3, 'close': 4"
    may_infer = table.options.columns is None
    if is_headerless(table.cells) and not positions.keys() & PRICES:
        positions = _infer_roles(_sample_numeric_columns(table)) | positions
        if "close" not in positions:
            raise build_column_error("cannot infer the price columns without a header", table.cells, example)
    sample = table.select_rows(_SAMPLE_ROWS)
    if may_infer and not positions.keys() >= {*PRICES}:
        positions = _match_investing_layout(sample) or positions
    if not positions.keys() & PRICES:
        if "adj_close" in positions:
            positions = {"close" if role == "adj_close" else role: i for role, i in positions.items()}
        elif len(numeric_columns := _sample_numeric_columns(table)) == 1:
            positions = positions | {"close": next(iter(numeric_columns))}
    is_close_only = positions.keys() & PRICES == {"close"}
    if is_close_only and not (may_infer and _has_unknown_high_and_low(replace(sample, positions=positions))):
        return dict.fromkeys(PRICES, positions["close"]) | positions
    if missing := [name for name in PRICES if name not in positions]:
        problem = f"the bars have no column {', '.join(missing)}"
        raise build_column_error(problem, table.cells, f"{missing[-1]!r}: ...")
    # With more fields than names, any field might be the unnamed one.
    has_unnamed = any(isinstance(name, int) for name in table.cells.columns)
    if may_infer and has_unnamed and not _is_ohlc(*(sample.parse_column(positions[name]) for name in PRICES)):
        raise build_column_error("the rows have more fields than the header has names", table.cells, example)
    return positions


def _match_investing_layout(sample: Table) -> dict[str, int] | None:
    """Return positions by role if the table is an Investing.com export, whose order every language keeps.

    The order is date, close, open, high, low, any volume, and the change in percent.
    """
    is_percent = ["%" in f"{name}{column.iloc[0]}" for name, column in sample.cells.items()]
    if sample.time_positions != [0] or (change_position := int(np.argmax(is_percent))) not in (5, 6):
        return None
    positions = dict(zip(("close", "open", "high", "low", "volume"), range(1, change_position), strict=False))
    prices = [sample.parse_column(positions[name]) for name in PRICES]
    agrees_with_names = sample.positions.items() <= positions.items()
    return positions if agrees_with_names and np.isfinite(prices).mean() > 0.5 and _is_ohlc(*prices) else None


def _sample_numeric_columns(table: Table) -> dict[int, np.ndarray]:
    """Return the oldest rows of each numeric column with no role, oldest first, by position."""
    if not (positions := table.select_rows(_SAMPLE_ROWS).find_numeric_columns()):
        return {}
    rows = np.flatnonzero(~np.isnan(table.parse_column(positions[len(positions) // 2])))
    oldest = table.select_rows(rows[table.parse_times(rows)[0].argsort(kind="stable")[_SAMPLE_ROWS]])
    return {i: oldest.parse_column(i) for i in positions}


def _has_unknown_high_and_low(table: Table) -> bool:
    """Return whether two columns with unknown names bound the close, as a high and a low would."""
    table = table.select_rows(slice(50))
    close = table.parse_column(table.positions["close"])
    ratios = [table.parse_column(i)[close > 0] / close[close > 0] for i in table.unassigned_positions]
    ratios = [ratio for ratio in ratios if (np.abs(ratio - 1) < 0.5).all() and (ratio != 1).any()]
    return any((ratio >= 1).all() for ratio in ratios) and any((ratio <= 1).all() for ratio in ratios)


def _infer_roles(columns: dict[int, np.ndarray]) -> dict[str, int]:
    """Return positions by role from numeric columns sorted oldest first; empty if they are ambiguous."""
    positions = list(columns)
    if len(positions) == 1:
        return {"close": positions[0]}
    for start in range(len(positions) - 3):
        file_order, remaining = tuple(positions[start : start + 4]), positions[start + 4 :]
        # A bar opens near the previous close. With open and close swapped, two bars' moves lie between them.
        gaps = {
            order: np.nansum(np.abs(columns[order[0]][1:] - columns[order[3]][:-1]))
            for order in permutations(file_order)
            if _is_ohlc(*(columns[i] for i in order))
        }
        if not gaps:
            continue
        best = min(gaps, key=gaps.__getitem__)
        swapped = (best[3], *best[1:3], best[0])
        is_conclusive = len(columns[best[0]]) >= _MIN_INFERENCE_ROWS and 2 * gaps[best] < gaps[swapped]
        if file_order in gaps and not (is_conclusive and 2 * gaps[best] < gaps[file_order]):
            best = file_order
        elif not is_conclusive:
            continue
        # An average price or an adjusted close may precede the volume.
        if len(remaining) > 1 and _is_price(*(columns[i] for i in (remaining[0], *best[1:]))):
            del remaining[0]
        return dict(zip((*PRICES, "volume"), (*best, *remaining), strict=False))
    return {}


def _is_ohlc(open_: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> bool:
    """Return whether nearly every high and low bound the open and close, and have similar magnitudes."""
    is_outside = (np.maximum(open_, close) > high) | (np.minimum(open_, close) < low)
    return bool(is_outside.mean() <= 0.2 and (high > 5 * low).mean() <= 0.5)


def _is_price(values: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> bool:
    """Return whether `values` lie inside each bar (or are 0, with no trades), or move with the close."""
    is_positive = (values > 0) & (close > 0)
    if is_positive.sum() < 2:
        return False
    close_returns, returns = (np.diff(np.log(series[is_positive])) for series in (close, values))
    is_inside = ((low <= values) & (values <= high))[is_positive].mean() > 0.9
    return bool(is_inside or np.median(abs(returns - close_returns)) < 0.2 * np.median(abs(close_returns)))
