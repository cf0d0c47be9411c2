"""Write results to the terminal, and to JSON and CSV files.

Names and values can come from users' files, so text is escaped before a terminal or a spreadsheet reads it.
"""

import filecmp
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backtest.metrics import METRICS

# Some spreadsheets also start a formula at the full-width forms.
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_FRACTION_ATTRIBUTES = ("gross_return", "max_gross_exposure")  # Attributes of `Run` that are not metrics.


def escape_text(text: str) -> str:
    """Replace each non-printable character, such as ESC or a newline, with its Python escape sequence."""
    return text if text.isprintable() else "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def escape_lines(*lines: str) -> str:
    """Escape each line, and join them with newlines."""
    return "\n".join(map(escape_text, lines))


def print_lines(*lines: str, err: bool = False) -> None:
    """Print escaped lines, to standard error if `err`. rich is not used: it parses brackets as markup."""
    click.echo(escape_lines(*lines), err=err)


def print_wrapped(text: str, prefix: str = "  ") -> None:
    """Print `text` wrapped to 90 columns, with `prefix` before its first line."""
    click.echo(click.wrap_text(escape_text(text), 90, prefix, "  "))


def print_verdict(verdict: Any) -> None:
    """Print a `Verdict`'s label and its reasons."""
    click.secho(f"Verdict: {verdict.label}", bold=True, fg="green" if verdict.edge else "yellow")
    for reason in verdict.reasons:
        print_wrapped(reason)


def print_table(rows: Sequence[Sequence[str]], text_column_count: int) -> None:
    """Print a table whose first `text_column_count` columns are left-aligned, and the rest right-aligned."""
    rows = [list(map(escape_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            x.ljust(widths[i]) if i < text_column_count else x.rjust(widths[i]) for i, x in enumerate(row)
        )
        click.echo("  " + "  ".join(cells).rstrip())


def print_parameter_sets(table: pd.DataFrame, parameters: Sequence[str], metrics: Sequence[str]) -> None:
    """Print the `parameters` and `metrics` columns of a table that has one row per parameter set."""
    rows = [
        [*(_format_parameter(row[x]) for x in parameters), *(format_metric(row[x], x) for x in metrics)]
        for row in table.to_dict("records")
    ]
    print_table([[*parameters, *metrics], *rows], 0)


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a `(completed, total)` callback that draws a progress bar, or None if stderr is not a TTY."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def format_statistic(value: float) -> str:
    """Format `value` to 2 decimals, or NaN as "undefined"."""
    return "undefined" if math.isnan(value) else f"{value:.2f}"


def format_metric(value: Any, name: str) -> str:
    """Format the metric `name` in ASCII, in its unit. A dict holds one value per asset."""
    if isinstance(value, dict):
        return " ".join(format_metric(x, name) for x in value.values())
    if isinstance(value, int):
        return f"{value:,}"
    if math.isnan(value):
        return "undefined"
    if name == "break_even_fee":
        return f"{value:.3%}"
    if abs(value) > 1e9:
        return f"{value:.3g}"
    is_fraction = METRICS[name].unit == "fraction" if name in METRICS else name in _FRACTION_ATTRIBUTES
    return f"{value:,.1%}" if is_fraction else f"{value:,.2f}"


def format_period(start: pd.Timestamp, end: pd.Timestamp) -> str:
    """Format a period by its dates, with the time of day if it spans 7 days or less."""
    spec = "%Y-%m-%d" if end - start > pd.Timedelta(days=7) else "%Y-%m-%d %H:%M"
    return f"{start:{spec}} to {end:{spec}}"


def format_params(params: Mapping[str, Any]) -> str:
    """Format a parameter set as "fast=10 slow=50"."""
    return " ".join(f"{name}={_format_parameter(value)}" for name, value in params.items())


def _format_parameter(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(convert_to_json_value(value))


def convert_to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. A function becomes its name, and a non-finite number None."""
    if isinstance(value, Mapping):
        return {key: convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert_to_json_value, value))
    if isinstance(value, datetime):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return convert_to_json_value(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else getattr(value, "__name__", repr(value))


def format_json(value: Any) -> str:
    """Serialise `value` as indented, strictly valid JSON."""
    return json.dumps(convert_to_json_value(value), indent=2, allow_nan=False)


def save_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Call `write` on a temporary path, then move that file with `move_file`. Return the final path."""
    with TemporaryDirectory(dir=path.parent) as directory:
        write(temporary_path := Path(directory, path.name))
        return move_file(temporary_path, path)


def move_file(source: Path, target: Path) -> Path:
    """Move `source` to `target`, or to name-2, name-3... if that has other content. Return the final path."""
    stem, dot, extension = target.name.partition(".")
    for number in itertools.count(2):
        with suppress(FileExistsError):
            target.touch(exist_ok=False)  # Atomically reserves the name against other processes.
            break
        if target != source and target.is_file() and filecmp.cmp(source, target, shallow=False):
            source.unlink()  # The identical file keeps its permissions and links.
            return target
        target = target.with_name(f"{stem}-{number}{dot}{extension}")
    os.replace(source, target)
    return target


def save_json(path: Path, value: Any) -> Path:
    """Save `value` as JSON with `save_file`."""
    return save_file(path, lambda x: x.write_bytes(f"{format_json(value)}\n".encode()))


def save_report(directory: Path, result: Any, command: str) -> None:
    """Save the report of `result` in `directory` with `save_file`, and print its path."""
    path = save_file(directory / "report.html", lambda x: result.report(x, command=command))
    print_lines(f"Report: {path}")


def save_csv(path: Path, table: pd.DataFrame) -> Path:
    """Save `table` as CSV with `save_file`. Text is escaped, numbers are not; a named index is a column."""
    table = table.reset_index(drop=table.index.name is None, allow_duplicates=True)
    for index, dtype in enumerate(table.dtypes):
        column = table.iloc[:, index]
        if getattr(dtype, "tz", None) is not None:
            table.isetitem(index, _format_utc_times(column.dt.tz_convert("UTC")))
        elif dtype.kind not in "biufM":
            cells = [
                x if isinstance(x, Real) or x is pd.NA else _escape_cell(convert_to_json_value(x))
                for x in column.tolist()
            ]
            table.isetitem(index, pd.Series(cells, dtype=object))
    header = list(map(_escape_cell, table.columns))
    return save_file(path, lambda x: table.to_csv(x, header=header, index=False, lineterminator="\n"))


def _format_utc_times(times: pd.Series) -> pd.Series:
    """Format `times` as `to_csv` does, but with Arrow: pandas would double the time to write the file."""
    try:
        seconds = pa.array(times).cast(pa.timestamp("s"))
    except pa.ArrowInvalid:  # Some times have fractional seconds.
        return times
    return pc.binary_join_element_wise(seconds.cast(pa.string()), "+00:00", "").to_pandas()


def _escape_cell(value: Any) -> str:
    """Return `value` as text, prefixed with an apostrophe if a spreadsheet would run it as a formula."""
    return "'" * str(value).lstrip().startswith(_FORMULA_PREFIXES) + escape_text(str(value))


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `save_csv` writes before text that resembles a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(_FORMULA_PREFIXES) else cell
