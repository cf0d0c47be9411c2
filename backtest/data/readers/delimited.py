"""Read delimited text, detecting its delimiter, header rows and footer from a sample of lines."""

import csv
import re
from collections import Counter
from itertools import islice
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from backtest.data.names import TIME_ROLES, get_role, split_qualified_name
from backtest.data.parsing.cells import is_time, is_time_of_day, is_value
from backtest.data.parsing.tables import DECIMAL_COMMA_KEY

Row = list[str]
_DELIMITERS = "\t;|, "
_LINE = re.compile(rb"[^\r\n]+")
_UNAMBIGUOUS_FLOAT = re.compile(r"-?\d+\.(\d{1,2}|\d{4,})")  # The point cannot be a thousands separator.
_EPOCH = re.compile(r"[1-9]\d{9,18}")
_SAMPLE_LINE_COUNT = 200
_MAX_FOOTER_ROWS = 30


def read_delimited(text: bytes) -> pd.DataFrame:
    """Return the cells of UTF-8 `text`. A column with no name in the header is labelled by its position."""
    if re.match(rb'("[^"\r\n]*[,;][^"\r\n]*"(\r?\n|$)){2}', text):
        text = text.replace(b'"', b"")  # A spreadsheet quoted each line as a single cell.
    matches = list(islice(_LINE.finditer(text), _SAMPLE_LINE_COUNT))
    # The end of the file is sampled too, because rows from before a listing may be empty.
    matches += list(_LINE.finditer(text, max(matches[-1].end(), len(text) - 5000)))[1:]
    lines = [match[0].decode() for match in matches]
    delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(lines[-100:], candidate))
    rows = [_split_line(line, delimiter) for line in lines]
    header, start = _find_header_and_start(rows)
    data_rows = list(filter(_is_data_row, rows[start:]))
    width = mode(map(len, data_rows))
    names = [] if header is None else _align_header(rows[header], rows[header + 1 : start], data_rows[0])

    offset = matches[start].start()
    body: bytes | memoryview = memoryview(text)[offset:]
    if delimiter == " ":
        body = re.sub(rb"(?m)^ +| +(?= |\r|$)", b"", body)
    elif f'{delimiter} "' in lines[start]:
        body = re.sub(f'(?<=[{delimiter}]) +"'.encode(), b'"', body)
    has_quotes = text.find(b'"', offset) >= 0
    # Unquoted comma-separated numbers have no localized format, so Arrow can convert them while it parses.
    sample = [row for row in data_rows if len(row) == width and delimiter == "," and not has_quotes]
    types = [_infer_type(*column) for column in enumerate(zip(*sample, strict=True))] or [pa.string()] * width
    try:
        cells = _parse_csv(body, delimiter, types, has_quotes)
    except pa.ArrowInvalid:
        cells = _parse_irregular_csv(bytes(body), delimiter, width, min(len(names) or width, width))
    table = cells.to_pandas(types_mapper=pd.ArrowDtype)
    _clear_footer(table, data_rows[0])
    table.columns = pd.Index([*names, *range(len(names), width)][:width], dtype=object)
    if header is not None and (tickers := _find_ticker_row(rows[:start], header, width)):
        table.columns = pd.MultiIndex.from_arrays([table.columns, tickers])
    table.attrs[DECIMAL_COMMA_KEY] = delimiter == ";"
    return table


def _split_line(line: str, delimiter: str) -> Row:
    line = line[: csv.field_size_limit()].replace("\0", "")
    line = line.strip() if delimiter == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _count_values(row: Row) -> int:
    return sum(map(is_value, row))


def _is_data_row(row: Row) -> bool:
    return _count_values(row) >= 2


def _has_time(row: Row) -> bool:
    return any(map(is_time, row))


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    """Return the fraction of the non-empty cells that are numbers or times when split at `delimiter`."""
    rows = [_split_line(line, delimiter) for line in lines]
    weight = 0.5 if delimiter == " " else 1  # Spaces also occur inside fields.
    cell_count = sum(bool(cell) for row in rows for cell in row)
    return weight * sum(map(_count_values, filter(_is_data_row, rows))) / max(cell_count, 1)


def _find_header_and_start(rows: list[Row]) -> tuple[int | None, int]:
    """Return the index of the header row, or None if there is none, and the index of the first data row."""
    data_rows = {i: row for i, row in enumerate(rows) if _is_data_row(row)}
    if data_rows.keys() - {0} and re.fullmatch(r",?0,1(,\d+)*", ",".join(rows[0])) and not _has_time(rows[0]):
        return None, 1  # pandas numbers the columns that have no names.
    if not data_rows:
        line = " ".join(rows[0])[:100]
        raise ValueError(f"expected times and prices, got no rows of data; the file begins {line!r}")
    width = mode(map(len, data_rows.values()))
    value_counts = {i: _count_values(row) for i, row in data_rows.items() if len(row) == width}
    first = next(i for i, count in value_counts.items() if count >= min(max(value_counts.values()), 4))
    filled_columns = [column for column in range(1, width) if any(rows[i][column] for i in value_counts)]
    scores = {}
    for i, row in enumerate(rows[:first]):
        role_count = len({get_role(cell) or split_qualified_name(cell)[0] for cell in row} - {None, "ticker"})
        is_complete = len(row) >= width and all(row[column] for column in filled_columns)
        if any(row) and not _has_time(row) and (role_count > 1 or is_complete):
            scores[i] = role_count, (i if role_count < 2 else -i)
    if not scores:
        return None, next((i for i in range(first) if _has_time(rows[i][:1])), first)
    header = max(scores, key=scores.__getitem__)
    return header, next(i for i in range(header + 1, first + 1) if i in data_rows or _has_time(rows[i]))


def _align_header(header: Row, subheaders: list[Row], first_row: Row) -> Row:
    """Return the column names, aligned with the first data row."""
    names = list(header)
    while names and not names[-1]:
        names.pop()
    roles = list(map(get_role, names))
    if len(names) < len(first_row):
        has_date, second_cell = is_time(first_row[0]), first_row[1]
        is_known = roles[0] != "ticker" and (roles[0] or split_qualified_name(names[0])[0])
        if is_known and has_date != (roles[0] in TIME_ROLES):
            names.insert(0, "")  # R omits the name of the row labels.
        elif has_date and ":" in second_cell and is_time_of_day(second_cell) and "time" not in roles[1:2]:
            names[:1] = ["date", "time"]
    for row in subheaders:  # pandas writes the name of the index on a separate line.
        if row and get_role(row[0]) in TIME_ROLES and not any(row[1:]):
            names[0] = row[0]
    return names


def _find_ticker_row(rows: list[Row], header: int, width: int) -> Row | None:
    """Return the ticker of each column, if one of the header `rows` beside `header` gives them."""
    close_count = list(map(get_role, rows[header][1:])).count("close")
    for row in rows[:header][-1:] + rows[header + 1 :]:
        if len(row) == width and all(row[1:]) and get_role(row[0]) in ("ticker", None):
            column_counts = Counter(row[1:])
            if len(column_counts) == close_count and len(set(column_counts.values())) == 1:
                return ["", *row[1:]]
    return None


def _infer_type(position: int, cells: tuple[str, ...]) -> pa.DataType:
    """Return a numeric type for a sample of floats or epochs. Dates and zero-padded codes stay strings."""
    if position > 0 and any(map(_UNAMBIGUOUS_FLOAT.fullmatch, cells)) and not any(map(is_time, cells)):
        return pa.float64()
    return pa.int64() if all(map(_EPOCH.fullmatch, cells)) else pa.string()


def _parse_csv(
    body: bytes | memoryview, delimiter: str, types: list[pa.DataType], has_quotes: bool, handler: Any = None
) -> pa.Table:
    """Parse rows of valid UTF-8. A row of another width raises `ArrowInvalid`, or is passed to `handler`."""
    schema = pa.schema((str(position), data_type) for position, data_type in enumerate(types))
    return arrow_csv.read_csv(
        pa.py_buffer(body),
        arrow_csv.ReadOptions(
            use_threads=not handler, column_names=schema.names
        ),  # Threads lose row numbers.
        arrow_csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=has_quotes, invalid_row_handler=handler
        ),
        arrow_csv.ConvertOptions(check_utf8=False, column_types=schema, strings_can_be_null=True),
    )


def _parse_irregular_csv(body: bytes, delimiter: str, width: int, min_width: int) -> pa.Table:
    """Parse every cell as a string, and resize the rows that do not have `width` fields."""
    lines: dict[int, str] = {}

    def skip_row(row: arrow_csv.InvalidRow) -> str:
        lines[row.number - 1] = row.text
        return "skip"

    body += b"" if body.endswith(b"\n") else b"\n"  # So that an unclosed quote in the last row is detected.
    table = _parse_csv(body, delimiter, [pa.string()] * width, b'"' in body, skip_row)
    if not lines:
        return table
    columns = zip(*(_resize_line(line, delimiter, width, min_width) for line in lines.values()), strict=True)
    order = np.append(np.delete(np.arange(len(table) + len(lines)), list(lines)), list(lines))
    return pa.concat_tables([table, pa.table(list(columns), schema=table.schema)]).take(np.argsort(order))


def _resize_line(line: str, delimiter: str, width: int, min_width: int) -> list[str | None]:
    """Split `line` into `width` cells, all null if it is not data. Raises if its data may have shifted."""
    if "\n" in line or "\r" in line:
        raise ValueError(f"the row {line[:60]!r} has an unclosed quotation mark; close or remove it")
    row = _split_line(line, delimiter)
    if not (_is_data_row(row) and (_has_time(row) or len(row) > 2)):
        row = []
    elif len(row) < min_width or any(row[width:]):
        raise ValueError(f"the row {line[:100]!r} has {len(row)} fields, expected {width}; fix or delete it")
    return [cell or None for cell in (row + [""] * width)[:width]]


def _clear_footer(table: pd.DataFrame, first_row: Row) -> None:
    """Set totals and notes below the data to null. They have text in the time column."""
    position = next((i for i, cell in enumerate(first_row[: table.shape[1]]) if is_time(cell)), 0)
    cells = table.iloc[-_MAX_FOOTER_ROWS:, position].astype("string").fillna("").tolist()
    is_data = [is_time(cell) or cell.strip()[:1].isdigit() for cell in reversed(cells)]
    if length := int(np.argmax(is_data)):
        table.iloc[-length:] = None
