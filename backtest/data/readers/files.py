"""Decompress and decode a file, and dispatch it to the reader for its format.

The format is detected from the content, so the file name may have any extension.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import IO, Any

import filetype
import numpy as np
import pandas as pd
import pyarrow as pa

from backtest.calendars import TIMEZONE_KEY
from backtest.data.names import TIME_ROLES, get_role
from backtest.data.parsing.cells import convert_to_text, has_times, is_numeric, match_regex
from backtest.data.parsing.columns import is_headerless, select_ticker
from backtest.data.readers.delimited import read_delimited
from backtest.data.readers.documents import read_json

MAX_FILE_BYTES = 2**30  # After decompression.
_SAMPLE_BYTES = 10_000  # The prefix from which a text format is detected.
_DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
# A price file has too few non-ASCII letters to identify a code page statistically, so no chunk is scored: the
# encoding is that of the byte order mark, or else the first of these that can decode the whole file.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_ENCODING_HINT = "pass its encoding, such as encoding='cp1251', or save it as UTF-8 CSV"
# A character that depends on the code page. A currency sign does only in a word, where it may be a letter.
_CODE_PAGE_CHARACTER = r"[^\x00-\x7f\xa0€£¥]|[A-Za-z][£¥]"


@contextmanager
def prefix_errors(path: str | Path) -> Iterator[None]:
    """Prefix the message of any `ValueError` raised in the block with `path`."""
    if not isinstance(path, str | PathLike):
        raise ValueError(f"path must be a str or a Path, got a {type(path).__name__}; pass frames to as_bars")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_table(path: str | Path, ticker: str | None = None, encoding: str | None = None) -> pd.DataFrame:
    """Return the cells of a delimited, JSON, workbook, Parquet or Feather file.

    Args:
        ticker: The sheet or JSON key to read, if the file has several tables.
        encoding: The codec of a text file; by default it is detected.
    """
    with _translate_read_errors(path):
        data = _read_decompressed(path)
        if data.startswith((b"PAR1", b"ARROW1")):
            return _read_columnar(data)
        if _is_workbook(data):
            return _select_sheet(_read_sheets(data), ticker)
    data, is_code_page_assumed = _convert_to_utf8(data, encoding)
    is_json = re.match(rb'\s*(```.*|//.*)?\s*(\[\s*[\[{\]]|\{\s*["}])', data[:_SAMPLE_BYTES])
    table = read_json(data.decode(), ticker) if is_json else read_delimited(data)
    if is_code_page_assumed:
        _check_code_page(data.decode() if is_json or is_headerless(table) else _join_names_and_values(table))
    return table


def read_texts(path: str | Path, encoding: str | None = None) -> list[str]:
    """Return the text of a file as a list of one string; for a workbook, each sheet as CSV."""
    with _translate_read_errors(path):
        data = _read_decompressed(path)
        if _is_workbook(data):
            return list(_read_sheets(data).values())
    data, is_code_page_assumed = _convert_to_utf8(data, encoding)
    if is_code_page_assumed:
        _check_code_page(data.decode())
    return [data.decode()]


@contextmanager
def _translate_read_errors(path: str | Path) -> Iterator[None]:
    """Convert the errors of the file system and of the decompressors to `ValueError`."""
    try:
        yield
    except IsADirectoryError:
        raise ValueError("path must be a file, got a directory; pass a file inside it") from None
    except FileNotFoundError:
        if "://" in str(path):
            raise ValueError("path must be a local file, got a URL; download it first") from None
        directory = Path(path).expanduser().absolute().parent
        similar = get_close_matches(Path(path).name, [entry.name for entry in directory.glob("*")], n=1)
        hint = f"did you mean {similar[0]}?" if similar else "check the file name and the directory"
        raise ValueError(f"there is no such file in {directory}; {hint}") from None
    except (OSError, RuntimeError, pa.ArrowException, *_DECOMPRESSION_ERRORS) as error:
        reason = getattr(error, "strerror", None) or f"it is corrupt or truncated ({error})"
        raise ValueError(f"cannot read the file: {reason}") from None


def _read_decompressed(path: str | Path) -> bytes:
    """Return the content of a file, with every layer of compression and archiving removed."""
    path = Path(path).expanduser()
    _check_size(path.stat().st_size)
    data = _read_stream(path.open("rb"))
    for _ in _OPENERS:  # Bounded, because an archive can contain itself.
        archive_type = filetype.archive_match(data)
        if archive_type is None or archive_type.extension not in _OPENERS or _is_workbook(data):
            break
        data = _read_stream(_OPENERS[archive_type.extension](io.BytesIO(data)))
    return data


def _read_stream(stream: IO[bytes]) -> bytes:
    with stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    _check_size(len(data))
    return data


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(
            f"the decompressed file exceeds the size limit of {MAX_FILE_BYTES / 2**30:g} GiB; split the "
            "file, or load it yourself and pass the DataFrame"
        )


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    member = archive.getinfo(_select_member(archive.namelist()))
    _check_size(member.file_size)
    return archive.open(member)


def _open_tar_member(file: IO[bytes]) -> IO[bytes] | None:
    archive = tarfile.TarFile(fileobj=file)
    return archive.extractfile(_select_member([member.name for member in archive if member.isfile()]))


def _select_member(names: list[str]) -> str:
    """Return the only file of an archive, ignoring directories and hidden files."""
    names = [name for name in names if not re.search(r"(^|/)(\.[^/]|__MACOSX)|/$", name)]
    if len(names) != 1:
        raise ValueError(f"the archive must contain 1 file, got {len(names)} {names[:5]}; extract the prices")
    return names[0]


_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "zip": _open_zip_member,
    "tar": _open_tar_member,
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}


def _convert_to_utf8(data: bytes, encoding: str | None) -> tuple[bytes, bool]:
    """Return a text file as UTF-8 without a byte order mark, and whether cp1252 was assumed to decode it."""
    from charset_normalizer import from_bytes  # Slow to import.

    match = (
        None
        if encoding
        else from_bytes(
            data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
        ).best()
    )
    if not (codec := encoding or (match and match.encoding)):
        raise ValueError(f"the file is binary, or its text encoding is unknown; {_ENCODING_HINT}")
    try:
        data = data if match and codec == "utf_8" else data.decode(codec).encode()
    except (LookupError, TypeError, UnicodeError) as error:
        raise ValueError(f"cannot decode the file as {codec!r} ({error}); {_ENCODING_HINT}") from None
    while data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
    data = data.removesuffix(b"\x1a")  # The end-of-file marker of DOS.
    if re.search(rb"[\0-\x08\x0e-\x1f]", data[:_SAMPLE_BYTES]):
        raise ValueError(f"the file is binary, or is not encoded as {codec}; {_ENCODING_HINT}")
    if not data or data.isspace():
        raise ValueError("the file is empty; download or export it again")
    if re.match(rb"\s*<(!doctype|html|\?xml)", data[:_SAMPLE_BYTES], re.I):
        raise ValueError("the file is a web page or XML, as after a failed download; save the table as CSV")
    return data, not encoding and codec == "cp1252"


def _join_names_and_values(table: pd.DataFrame) -> str:
    """Return the text that can affect the result: column names, cells with a digit, and differing tickers."""
    fields = list(map(str, table.columns.get_level_values(0)))
    for name, column in table.items():
        if not is_numeric(column):
            pattern = "." if get_role(name) == "ticker" and column.nunique() > 1 else r"\d"
            text = convert_to_text(column)
            fields += text.filter(match_regex(text, "[^[:ascii:]]") & match_regex(text, pattern)).to_pylist()
    return "\n".join(fields)


def _check_code_page(text: str) -> None:
    """Reject `text` if another code page could change it. A recognised column name is unambiguous."""
    for field in re.split(r'[\r\n\t;|,"]', text):
        if re.search(_CODE_PAGE_CHARACTER, field) and not get_role(field):
            raise ValueError(
                f"the file is not UTF-8 and its encoding is ambiguous: cp1252 gives {field[:60]!r}; if that "
                f"is correct, pass encoding='cp1252'; otherwise {_ENCODING_HINT}"
            )


def _read_columnar(data: bytes) -> pd.DataFrame:
    """Read a Parquet or Feather file."""
    from pyarrow import parquet  # Slow to import.

    if data.startswith(b"PAR1"):
        metadata = parquet.read_metadata(pa.BufferReader(data))
        _check_size(8 * metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(pa.BufferReader(data))
    else:
        table = pa.ipc.open_file(data).read_all()
        _check_size(table.nbytes)
        frame = table.to_pandas()
    frame.attrs = {name: value for name, value in frame.attrs.items() if name == TIMEZONE_KEY}
    return frame


def _is_workbook(data: bytes) -> bool:
    """Return whether `data` is an Excel or OpenDocument file. Raises if it decompresses beyond the limit."""
    if not data.startswith(b"PK\x03\x04"):
        return data.startswith(b"\xd0\xcf\x11\xe0")  # .xls; the other formats are zip archives.
    sizes = {member.filename: member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()}
    if is_workbook := "[Content_Types].xml" in sizes or "mimetype" in sizes:
        _check_size(sum(sizes.values()))
    return is_workbook


def _read_sheets(data: bytes) -> dict[str, str]:
    """Return each visible, non-empty sheet of a workbook as CSV, by name."""
    import python_calamine as calamine  # Most files are not workbooks.

    try:
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [x.name for x in workbook.sheets_metadata if x.visible == calamine.SheetVisibleEnum.Visible]
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        rows_by_name = {sheet.name: sheet.to_python(preserve_errors=True) for sheet in sheets}
    except calamine.CalamineError as error:
        raise ValueError(f"cannot read the workbook ({error}); save the sheet as CSV") from None
    if not any(rows_by_name.values()):
        raise ValueError("the workbook is empty; download or export it again")
    return {name: _format_sheet(rows) for name, rows in rows_by_name.items() if rows}


def _format_sheet(rows: list[list[Any]]) -> str:
    """Return a sheet as CSV, without the notes beside its table.

    Empty columns divide a sheet into blocks. A block with at most half the rows of the tallest one is notes.
    """
    cells = np.array(rows, object)
    is_filled = cells != ""
    block_ids = np.cumsum(~is_filled.any(axis=0))
    heights = np.array([is_filled[:, block_ids == block].any(axis=1).sum() for block in block_ids])
    cells = cells[:, is_filled.any(axis=0) & (2 * heights > heights.max())]
    csv.writer(text := io.StringIO()).writerows(map(_format_cell, row) for row in cells.tolist())
    return text.getvalue()


def _format_cell(cell: Any) -> str:
    # Workbooks store every number as a float, so the ".0" of an integer is removed.
    is_integer = isinstance(cell, float) and cell.is_integer()
    return str(int(cell)) if is_integer else " ".join(str(cell).splitlines())


def _select_sheet(sheets: dict[str, str], ticker: str | None) -> pd.DataFrame:
    """Return the cells of the only sheet with a time column; among several, of the one named `ticker`."""
    tables = {}
    for sheet_name, text in sheets.items():
        with suppress(ValueError):  # The sheet contains only notes.
            table = read_delimited(text.encode())
            if any(get_role(name) in TIME_ROLES or has_times(column) for name, column in table.items()):
                tables[sheet_name] = table
    if not tables:
        raise ValueError(f"expected a sheet with times and prices, got none in {list(sheets)}")
    return tables[select_ticker(tables, ticker if len(tables) > 1 else None)]
