"""Build the parameter sets of a sweep: the grid of a search space, or the rows of a CSV file or workbook."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backtest.cli.output import unescape_cell
from backtest.cli.strategies import parse_value
from backtest.data.names import normalize_name
from backtest.data.parsing.cells import infer_decimal, parse_numbers
from backtest.data.readers.files import prefix_errors, read_texts
from backtest.metrics import METRIC_NAMES
from backtest.orders import Orders
from jaxbo import Choice, Int, Problem
from jaxbo.space.space import resolve_conditions

_MAX_GRID_SIZE = 10**6
_FLOAT_VALUE_COUNT = 10
_NUMBER = "[-+\u2212]?" r"[.,]?\d[\d.,'\s]*(?:[eE][-+]?\d+)? ?%?"
_MISSING = re.compile(r"|[-\u2013\u2014]+|#?n[/.]?a\.?|<na>|nan|null|none|nil", re.IGNORECASE)
_UNIT = re.compile(r"|[-%]|[(\[].*[)\]]|(bar|day|hour|minute|period|unit|fraction|percent)s?", re.IGNORECASE)


def build_grid(space: Mapping[str, Any], where: Any) -> pd.DataFrame:
    """Return a row for each combination of values in `space` that the constraint `where` allows.

    A `Float` with no step takes 10 values. An inactive parameter stays at the middle of its range, as in
    `tune`.
    """
    if arrays := [name for name, parameter in space.items() if parameter.array_shape]:
        raise ValueError(
            f"a grid requires scalar parameters, got the array {arrays[0]!r}; use tune, or "
            "backtest.sweep in Python"
        )
    problem = Problem(space, maximize="value", where=where)
    conditions, names = (resolve_conditions(space), list(space))
    cube = problem.space.cube
    grid = np.array(cube.default_coordinates)[None]
    for name in sorted(names, key=lambda name: len(conditions[name])):  # Parents precede their children.
        axis, is_active = space[name].axis, np.ones(len(grid), bool)
        for parent, indices in conditions[name].items():
            is_active &= np.isin(grid[:, names.index(parent)], list(indices))
        value_count = int(axis.high) + 1 if axis.discrete else _FLOAT_VALUE_COUNT
        if int(is_active.sum()) * (value_count - 1) + len(grid) > _MAX_GRID_SIZE:
            raise ValueError(
                f"the grid exceeds {_MAX_GRID_SIZE:,} combinations at parameter {name!r}; add a step, such "
                "as --range fast=5:50:5, fix parameters with --set, or use tune"
            )
        build_values = np.geomspace if axis.log and not axis.discrete else np.linspace
        repeats = np.where(is_active, value_count, 1)
        grid, is_active = grid.repeat(repeats, 0), is_active.repeat(repeats)
        values = build_values(axis.low, axis.high, value_count)
        grid[is_active, names.index(name)] = np.resize(values, is_active.sum())
    is_allowed = problem.is_allowed_on_host(cube.convert_to_points(grid))
    if not is_allowed.any():
        raise ValueError(
            f"the strategy's `where` rejects all {len(grid):,} combinations; check --range and --set"
        )
    return pd.DataFrame(
        {name: _decode_column(space[name], grid[is_allowed, i]) for i, name in enumerate(names)}
    )


def _decode_column(parameter: Any, coordinates: np.ndarray) -> Any:
    if isinstance(parameter, Choice):
        return _convert_to_array(list(parameter.options))[coordinates.astype(int)]
    return parameter.decode_array(coordinates)


def _convert_to_array(values: list[Any]) -> np.ndarray:
    """Return a 1-D array without NumPy's coercion of booleans to numbers, None to NaN and tuples to rows."""
    if all(type(value) in (int, float) for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def read_sets(
    path: str | Path, space: Mapping[str, Any], decimal: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """Read one parameter set per row, from a file whose header names the parameters in any case and spacing.

    An empty cell, or one such as "n/a", is NaN. The `decimal` separator and the text `encoding` are
    detected by default.
    """
    with prefix_errors(path):
        text = _select_sheet(read_texts(path, encoding), space)
        first_lines = text.splitlines()[:50]
        separator = max(",;\t|", key=lambda char: sum(char in line for line in first_lines))
        cells = _read_cells(text, separator)
        known_names = [*space, *Orders._fields, *(METRIC_NAMES if space else ())]
        names = [match_name(header, known_names) for header in cells.columns]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"column names must be unique, got {duplicates[0]!r} twice; remove one")
        numbers = {header: _select_numbers(cells[header]) for header in cells}
        decimal = decimal or infer_decimal(list(numbers.values()), [], point_is_usual=separator != ";")
        columns = {}
        for name, header in zip(names, cells.columns, strict=True):
            values = _parse_numeric_cells(
                numbers[header], decimal, is_percent="%" in header and header != name
            )
            columns[name] = _parse_column(cells[header], values, space.get(name))
        return pd.DataFrame(columns)


def match_name(header: str, names: Collection[str]) -> str:
    """Return the only name that matches `header`, as stop_loss matches "Stop Loss"; otherwise `header`."""
    matches = {name for name in names if normalize_name(name) == normalize_name(header)}
    return matches.pop() if len(matches) == 1 and header not in names else header


def _select_sheet(sheets: list[str], space: Mapping[str, Any]) -> str:
    """Return the first sheet that names a parameter of `space`, or else the one with the most numbers."""
    first_cells = [re.split(r"[,\r\n]", sheet[:10_000]) for sheet in sheets]
    for sheet, cells in zip(sheets, first_cells, strict=True):
        if sum(map(_is_number, cells)) and set(map(normalize_name, space)) & set(map(normalize_name, cells)):
            return sheet
    return sheets[int(np.argmax([sum(map(_is_number, cells)) for cells in first_cells]))]


def _read_cells(text: str, separator: str) -> pd.DataFrame:
    """Return the text of the named columns, indexed by line number, without any title or row of units."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows = {}
    try:
        for fields in reader:
            if any(row := [field.strip() for field in fields]) and not row[0].startswith("```"):
                rows[reader.line_num] = row
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} is not valid CSV ({error}); check its quotation marks"
        ) from None
    text_lines = list(takewhile(lambda line: not any(map(_is_number, rows[line])), list(rows)[:-1]))
    if not text_lines:
        raise ValueError("expected a header of parameter names, such as fast,slow, and then one row per set")
    header_line = next((line for line in text_lines if any(rows[line][1:])), text_lines[0])
    names = list(map(unescape_cell, rows[header_line]))
    rows = {line: row for line, row in rows.items() if line > header_line}
    for line, row in rows.items():
        # A number in an unnamed column is probably the result of a decimal comma. Text there is a comment.
        unnamed = [cell for cell, name in zip_longest(row[1:], names[1:]) if cell and not name]
        if len(row) < len(names) or any(map(_is_number, unnamed)):
            raise ValueError(
                f"row {line}, {separator.join(row)[:80]!r}, does not match the header "
                f"{separator.join(names)[:80]!r}; expected one cell per column"
            )
    first_line, units = next(iter(rows.items()))
    if first_line in text_lines and len(units) > 1 and all(map(_UNIT.fullmatch, units)):
        del rows[first_line]
        is_percent = ["%" in unit or "percent" in unit.lower() for unit in units]
        names = [f"{name} (%)" if name and x else name for name, x in zip(names, is_percent, strict=False)]
    indices = [index for index, name in enumerate(names) if name]
    table = {line: [row[i] for i in indices] for line, row in rows.items() if any(row[i] for i in indices)}
    return pd.DataFrame(list(table.values()), list(table), [names[i] for i in indices], dtype="string")


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, cell))


def _select_numbers(cells: pd.Series) -> pd.Series:
    """Return the cells that are written as numbers, with NA for the others."""
    normalized = cells.str.normalize("NFKC")
    return normalized.where(normalized.str.fullmatch(_NUMBER))


def _parse_numeric_cells(cells: pd.Series, decimal: str, is_percent: bool) -> np.ndarray:
    """Parse `cells` as floats. If `is_percent`, the header's unit is %, so a cell without % is scaled too."""
    numbers, is_unreadable = parse_numbers(cells, decimal)
    if is_unreadable.any():
        raise ValueError(
            f"{_describe_cell(cells, cells.index[is_unreadable][0])} is not a number with the decimal "
            f"separator {decimal!r}; correct it, or check decimal="
        )
    needs_scaling = is_percent & ~cells.str.endswith("%").to_numpy(bool, na_value=True)
    if needs_scaling.any() and np.abs(numbers[needs_scaling]).max() < 1:
        raise ValueError(
            f"{_describe_cell(cells, cells.index[needs_scaling][0])} could be a percentage or a fraction; "
            "add % to each cell, or remove it from the header"
        )
    return np.where(needs_scaling, numbers / 100, numbers)


def _parse_column(cells: pd.Series, numbers: np.ndarray, parameter: Any) -> np.ndarray:
    """Return each cell's value, using `numbers` for numeric cells. Reject text in a numeric column."""
    options = getattr(parameter, "options", ())
    text_options = {option for option in options if isinstance(option, str)}

    def parse_cell(cell: str, number: float) -> Any:
        if cell in text_options or cell == "None":
            return parse_value(cell, parameter)
        if math.isnan(number):
            return np.nan if _MISSING.fullmatch(cell) else parse_value(unescape_cell(cell), parameter)
        is_integer = isinstance(parameter, Int) or cell.lstrip("+-").isdecimal()
        return int(number) if is_integer and number.is_integer() else number

    values = list(map(parse_cell, cells.tolist(), numbers.tolist()))
    if parameter is None:
        is_numeric = np.isfinite(numbers).mean() >= 0.5 or normalize_name(cells.name) in map(
            normalize_name, Orders._fields
        )
    else:
        is_numeric = all(isinstance(option, int | float | None) for option in options)
    is_required_integer = isinstance(parameter, Int) and not parameter.when
    for line, value in zip(cells.index, values, strict=True):
        if is_numeric and isinstance(value, str):
            raise ValueError(f"{_describe_cell(cells, line)} is not a number; correct it, or leave it empty")
        if is_required_integer and isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{_describe_cell(cells, line)} is not an integer; correct or delete that row")
    return _convert_to_array(values)


def _describe_cell(cells: pd.Series, line: int) -> str:
    return f"{cells[line]!r} in row {line} of the column {cells.name!r}"
