"""Classify text cells, and parse localized numbers such as 1,234.5, 1.234,5, $12, 3.4K and 0.5%."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_DATE = re.compile(
    r"([^\W\d]+\.?,? )?("  # An optional weekday.
    r"\d{1,4}([-/.]|[-.] |[年년] ?)\d{1,2}([-/.]|[-.] |[月월] ?)\d{1,4}(?![\d.,]*\d)"  # 2024-01-31, 31.01.24
    r"|\d{1,4}\.?[-/ ]?[^\W\d]{3,}\.?[-/ ,]*\d{2,4}"  # 31 Jan 2024
    r"|[^\W\d]{3,}\.?[-/ ]\d{1,2}\w{0,2}[-/ ,]+\d{2,4}"  # Jan 31, 2024
    r"|\d{8}[ T_-]+\d{2}|(\d{4}-\d\d|[^\W\d]{3,}[- ]\d{4})$)"  # 20240131 1600, 2024-01, Jan 2024
    r"|-?\d{8,19}(\.\d+)?$|1\.\d{6,}[eE]\+?(09|1\d)$"  # Compact dates and epochs.
)
_NUMBER = re.compile(r"[-+(]?\W?\s?\.?\d([\d.,'\s]*\d)?([eE][-+]?\d+)?\s?[^\d\s,;|]{0,3}")
# The power of ten that each suffix stands for.
_EXPONENTS = {"": 0, "%": -2, "k": 3, "m": 6, "b": 9, "t": 12, "bn": 9, "mio": 6, "mrd": 9, "mln": 6}
_EXPONENTS |= {"тыс": 3, "млн": 6, "млрд": 9, "万": 4, "萬": 4, "亿": 8, "億": 8}
_SUFFIX = "|".join(_EXPONENTS)
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|\b(USDT?|EUR|GBP|JPY|CHF|CAD|AUD|INR|BRL|PLN|Rs\.?|zł|kr|Kč)|[円元원]|руб\.?"  # noqa: RUF001
_SAMPLE_ROW_COUNT = 2000


def is_time(cell: object) -> bool:
    """Return whether `cell` begins with a date, or has as many digits as a compact date or an epoch."""
    return bool(_DATE.match(str(cell).strip()))


def is_time_of_day(cell: object) -> bool:
    """Return whether `cell` is a time of day such as 09:30 or 093000."""
    return bool(re.match(r"\d{1,2}:\d\d|[012]\d[0-5]\d[0-5]\d$", str(cell).strip()))


@lru_cache(maxsize=4096)  # The first lines of a file are classified many times.
def is_value(cell: str) -> bool:
    """Return whether `cell` is a single number or time, with no delimiter inside."""
    if re.search(r"[;|\t]|,$", cell):
        return False
    return bool(_NUMBER.fullmatch(cell)) or ((is_time(cell) or is_time_of_day(cell)) and cell.count(",") < 3)


def is_numeric(column: pd.Series) -> bool:
    """Return whether `column` has a boolean, integer or floating-point dtype."""
    return column.dtype.kind in "biuf"


def get_sample(column: pd.Series) -> list[str]:
    """Return up to 20 non-empty cells from the start of `column`, as strings."""
    return [str(cell) for cell in column.iloc[:200].dropna().tolist() if cell != ""][:20]


def has_times(column: pd.Series) -> bool:
    """Return whether most cells in a sample of `column` are times."""
    cells = get_sample(column)
    return 2 * sum(map(is_time, cells)) > len(cells)


def convert_to_text(column: pd.Series, trim: bool = True) -> pa.ChunkedArray:
    """Return `column` as Arrow strings, with null for missing cells. `trim` removes outer whitespace."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        column = column.astype("string")
    text = pa.table({"cells": column})["cells"].cast(pa.string())
    return pc.utf8_trim_whitespace(text) if trim else text


def match_regex(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Return a mask of the cells that contain a match of the RE2 `pattern`."""
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def try_cast(text: pa.ChunkedArray, data_type: pa.DataType) -> np.ndarray | None:
    """Return `text` converted to `data_type`, or None if any cell is not in Arrow's standard format."""
    try:
        text[:50].cast(data_type)  # Fail early: an error for every cell of a long column is slow.
        return text.cast(data_type).to_numpy()
    except pa.ArrowInvalid:
        return None


def infer_decimal(primary: Sequence[pd.Series], secondary: Sequence[pd.Series], point_is_usual: bool) -> str:
    """Return the decimal separator that the `primary` columns imply, or else the `secondary` columns.

    If every separator is followed by three digits, 1,234 is ambiguous and raises `ValueError`. So does 1.234,
    unless `point_is_usual` says that the file format normally has decimal points.
    """
    for columns, row_count in ((primary, _SAMPLE_ROW_COUNT), (secondary, _SAMPLE_ROW_COUNT), (primary, None)):
        texts = [_normalize_numbers(column.iloc[:row_count]) for column in columns if not is_numeric(column)]
        point_count, comma_count = (sum(_count_unambiguous(text, mark) for text in texts) for mark in ".,")
        if point_count != comma_count:
            return "." if point_count > comma_count else ","
    for text in texts:
        if (is_ambiguous := match_regex(text, r"^-?\d+,\d+$" if point_is_usual else r"^-?\d+[.,]\d+$")).any():
            raise ValueError(
                f"the separator in {text[int(is_ambiguous.argmax())]} could be a decimal or a thousands "
                "separator; pass decimal='.' or decimal=','"
            )
    return "."


def parse_numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return `column` as floats, and a mask of the invalid cells: those with digits that are not a number.

    Invalid cells are NaN, and so are cells with no digit (null, n/a, -). `decimal` is "." or ",".
    """
    if is_numeric(column):
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    if decimal == "." and (values := try_cast(convert_to_text(column, trim=False), pa.float64())) is not None:
        return values, np.zeros(len(column), bool)
    thousands = "[,' ]" if decimal == "." else "[.' ]"
    integer = rf"(?:\d*|[1-9]\d{{0,2}}(?:{thousands}\d{{2,3}})*{thousands}\d{{3}})"
    pattern = rf"^(?P<digits>[-+]?{integer}(?:[{decimal}]\d*)?(?:e[-+]?\d+)?) ?(?P<suffix>{_SUFFIX})\.?$"
    text = _normalize_numbers(column)
    parts = pc.extract_regex(pc.if_else(match_regex(text, r"^[-+]?[.,]?\d"), text, None), pattern)
    digits = pc.replace_substring_regex(pc.struct_field(parts, "digits"), thousands, "")
    values = pc.replace_substring(digits, decimal, ".").cast(pa.float64()).to_numpy()
    suffix_ids = pc.index_in(pc.struct_field(parts, "suffix"), pa.array(_EXPONENTS)).fill_null(0).to_numpy()
    exponents = np.array(list(_EXPONENTS.values()), float)[suffix_ids]
    values = values * 10 ** np.maximum(exponents, 0) / 10 ** np.maximum(-exponents, 0)
    return values, match_regex(text, r"\d") & np.isnan(values)


def _normalize_numbers(column: pd.Series) -> pa.ChunkedArray:
    """Return lowercase text without currencies or typographic characters, with booleans as 0 and 1."""
    text = pc.utf8_normalize(convert_to_text(column), "NFKC")
    for pattern, replacement in (
        (rf" ?({_CURRENCY}) ?", ""),
        ("[\u2212\u2013]", "-"),
        ("\u2019", "'"),
        (r"^\((.*)\)$", r"-\1"),
        ("(?i)^true$", "1"),
        ("(?i)^false$", "0"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return pc.utf8_lower(text)


def _count_unambiguous(text: pa.ChunkedArray, decimal: str) -> int:
    """Return the number of cells that are valid only if `decimal` is the decimal separator."""
    thousands = "," if decimal == "." else "[.]"
    patterns = (
        rf"\d*[{decimal}](\d{{1,2}}|\d{{4,}}|\d+e[-+]?\d+)",
        rf"(0?|\d{{4,}})[{decimal}]\d+",
        rf"\d{{1,3}}(({thousands}|[' ])\d{{3}})+[{decimal}]\d+",
        rf"\d{{1,3}}({thousands}\d{{3}}){{2,}}",
    )
    return match_regex(text, rf"^[-+]?({'|'.join(patterns)}) ?({_SUFFIX})$").sum()
