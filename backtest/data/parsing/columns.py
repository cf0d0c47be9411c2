"""Select one ticker's part of a table, and find the column for each role.

Columns are identified by position, because names may repeat.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import pandas as pd

from backtest.bars import PRICES
from backtest.data.names import TIME_ROLES, get_rank, get_role, normalize_name, split_qualified_name
from backtest.data.parsing.cells import get_sample, has_times, is_time, is_time_of_day, parse_numbers

ColumnMapping: TypeAlias = Mapping[str, str | int]
Columns: TypeAlias = ColumnMapping | Sequence[str]
PositionsByRole = dict[str, int]
RankedPositions = dict[str | None, list[int]]
_SYMBOL = re.compile(r"\^?[A-Z][A-Z0-9./:_=-]*")


def is_headerless(table: pd.DataFrame) -> bool:
    """Return whether every column of `table` is labelled by its position."""
    return all(isinstance(name, int) for name in table.columns)


def build_column_error(problem: str, table: pd.DataFrame, example: str) -> ValueError:
    """Return an error that states `problem`, lists the columns and shows an `example` of `columns=`."""
    return ValueError(
        f"{problem}; the columns are {', '.join(map(repr, table.columns[:20]))}. Map each role to a column "
        f"name or a zero-based position, as in columns={{{example}}}"
    )


def select_ticker(tickers: Collection[str], ticker: str | None) -> str:
    """Return the element of `tickers` that equals `ticker` ignoring case; for None, the only element."""
    matches = [name for name in tickers if ticker is None or name.casefold() == str(ticker).casefold()]
    listing = ", ".join([*tickers][:8]) + (", ..." if len(tickers) > 8 else "")
    if not matches:
        raise ValueError(f"ticker must be one of the data's tickers ({listing}), got ticker={ticker!r}")
    if ticker is None and len(matches) > 1:
        raise ValueError(f"the data has several tickers ({listing}); select one, as in ticker={matches[0]!r}")
    return matches[0]


def filter_by_ticker(table: pd.DataFrame, ticker: str | None, split_names: bool) -> pd.DataFrame:
    """Return the rows and columns of one ticker, with single-level column names.

    Tickers may be in a column, in a level of the header or, with `split_names`, in names like "AAPL.Open".
    """
    if isinstance(table.columns, pd.MultiIndex):
        table = _filter_by_header_level(table, ticker)
    elif split_names:
        table = _filter_by_qualified_names(table, ticker)
    positions = _rank_columns(table)["ticker"]
    if is_headerless(table):
        positions = [i for i in range(table.shape[1]) if _has_symbols(table.iloc[:, i])]
    # A column of floats is a feature that happens to be called "stock" or "code".
    if not positions or (column := table.iloc[:, positions[0]]).dtype.kind == "f":
        return table
    try:
        cells = column.dropna().unique()
    except (TypeError, NotImplementedError):  # Unhashable cells, in pandas and in Arrow.
        raise ValueError(
            f"the column {column.name!r} must have one ticker in each cell, got lists or records; flatten or "
            "drop the column"
        ) from None
    cells_by_ticker = defaultdict(list)
    for cell in cells:
        if normalize_name(cell) not in ("", normalize_name(column.name)):
            cells_by_ticker[unicodedata.normalize("NFKC", str(cell)).strip().upper()].append(cell)
    if not cells_by_ticker:
        return table
    selected = cells_by_ticker[select_ticker(cells_by_ticker, ticker)]
    table = table[column.isin(selected).to_numpy(bool)] if len(cells_by_ticker) > 1 else table
    return table if is_headerless(table) else table.drop(columns=column.name)  # Positions must not shift.


def _has_symbols(column: pd.Series) -> bool:
    cells = get_sample(column)
    return bool(cells) and all(_SYMBOL.fullmatch(cell) and not is_time(cell) for cell in cells)


def _filter_by_header_level(table: pd.DataFrame, ticker: str | None) -> pd.DataFrame:
    role_counts = [len(set(map(get_role, names)) - {None}) for names in zip(*table.columns, strict=True)]
    level = role_counts.index(max(role_counts))
    names = table.columns.get_level_values(level)
    tickers = [" ".join(map(str, parts[:level] + parts[level + 1 :])).strip() for parts in table.columns]
    priced = [tickers[i] for i, name in enumerate(names) if get_role(name) in (*PRICES, "adj_close")]
    candidates = dict.fromkeys(priced or tickers)
    excluded = candidates.keys() - {select_ticker(candidates, ticker)}
    positions = [i for i in range(len(names)) if tickers[i] not in excluded]
    return table.iloc[:, positions].set_axis([names[i] or tickers[i] for i in positions], axis=1)


def _filter_by_qualified_names(table: pd.DataFrame, ticker: str | None) -> pd.DataFrame:
    if {"open", "close"} <= set(map(get_role, table.columns)):
        return table
    roles_by_ticker: dict[str, dict[object, str | None]] = defaultdict(dict)
    for name in table.columns:
        role, qualifier = split_qualified_name(name)
        roles_by_ticker[qualifier][name] = role
    complete = {name: roles for name, roles in roles_by_ticker.items() if {*PRICES} <= {*roles.values()}}
    if not complete:
        return table
    selected = complete.pop(select_ticker(complete, ticker))
    return table.drop(columns=list(chain(*complete.values()))).rename(columns=selected)


def find_columns(
    table: pd.DataFrame, columns: ColumnMapping, roles: Sequence[str]
) -> tuple[list[int], PositionsByRole]:
    """Return the positions of the time columns, and the position of each of `roles` that is present.

    There is no time column if the index has the times, and there are two for a date and a time of day.
    `columns` is the caller's mapping from role to column, which overrides the names.
    """
    explicit = _resolve_columns(table, columns, (*TIME_ROLES, *roles))
    ranked = _rank_columns(table, excluded=explicit.values())
    time_positions = _find_time_columns(table, explicit, ranked)
    positions = {role: explicit[role] for role in roles if role in explicit}
    for role in roles:
        if role not in positions and (candidates := [i for i in ranked[role] if i not in time_positions]):
            positions[role] = _select_column(table, role, candidates)
    return time_positions, positions


def _rank_columns(table: pd.DataFrame, excluded: Collection[int] = ()) -> RankedPositions:
    """Return the positions of the columns by role, the preferred name first."""
    ranked = defaultdict(list)
    for position, name in sorted(enumerate(table.columns), key=lambda item: get_rank(item[1])):
        if position not in excluded:
            ranked[get_role(name)].append(position)
    return ranked


def _resolve_columns(table: pd.DataFrame, columns: ColumnMapping, roles: Sequence[str]) -> PositionsByRole:
    """Convert the `columns` argument to positions by role."""
    if not {*columns} <= {*roles} and {*columns.values()} <= {
        *roles
    }:  # Inverted, as `DataFrame.rename` takes it.
        columns = {str(role): name for name, role in columns.items()}
    names, positions = [str(name).strip() for name in table.columns], {}
    for role, name in columns.items():
        if role not in roles:
            raise ValueError(f"each key of columns= must be one of {', '.join(roles)}, got {role!r}")
        matches = [i for i in range(len(names)) if normalize_name(names[i]) == normalize_name(name)]
        if isinstance(name, str) and name.strip() in names:
            positions[role] = names.index(name.strip())
        elif str(name).isdecimal() and int(name) < len(names):
            positions[role] = int(name)
        elif len(matches) == 1:
            positions[role] = matches[0]
        else:
            raise build_column_error(f"there is no column {name!r}", table, f"{role!r}: ...")
    return positions


def _find_time_columns(table: pd.DataFrame, explicit: PositionsByRole, ranked: RankedPositions) -> list[int]:
    requested = [explicit[role] for role in ("date", "time") if role in explicit]
    if len(requested) == 2 or (not requested and isinstance(table.index, pd.DatetimeIndex)):
        return requested
    # A bar's close time is used only if no column names its open time.
    named = sorted(ranked["time"] + ranked["date"], key=lambda i: "close" in normalize_name(table.columns[i]))
    time_position = explicit.get("time")
    times_of_day = [i for i in requested + named if _has_times_of_day(table.iloc[:, i], i == time_position)]
    # yfinance labels its dates "Price", so the first column is a candidate whatever its name.
    unnamed = sorted({0, *ranked[None]} - {*explicit.values()})
    candidates = chain(
        (i for i in requested if i not in times_of_day),
        (i for i in named if has_times(table.iloc[:, i])),
        (i for i in unnamed if _is_unnamed_time_column(table.iloc[:, i], allow_numbers=not named)),
        (i for i in named if i not in times_of_day),
        times_of_day,
    )
    if (first := next(candidates, None)) is None:
        raise build_column_error("no time column was found", table, "'time': ...")
    cells = [cell.removesuffix(" 00:00:00") for cell in get_sample(table.iloc[:, first])]
    if any(re.search(r":|^\d{9}|[AP]M$", cell) for cell in cells):
        return [first]
    if is_headerless(table) and _is_unnamed_time_of_day_column(table, first + 1):
        times_of_day.append(first + 1)
    return [first, *[i for i in times_of_day if i != first][:1]]


def _is_unnamed_time_column(column: pd.Series, allow_numbers: bool) -> bool:
    """Detect times by value. A turnover has as many digits as an epoch, but is not monotonic."""
    values = pd.to_numeric(pd.Series(get_sample(column), dtype=str), errors="coerce").dropna()
    is_monotonic = values.is_monotonic_increasing or values.is_monotonic_decreasing
    may_be_epochs = column.name == 0 or (is_monotonic and get_role(column.name) is None)
    return has_times(column) and (values.empty or (allow_numbers and may_be_epochs))


def _has_times_of_day(column: pd.Series, is_explicit: bool) -> bool:
    """Detect cells such as 09:30, or such as 93000 if the column is unambiguously named as times."""
    cells = [cell.removesuffix(".0") for cell in get_sample(column)]
    if not is_explicit and (get_role(column.name) != "time" or normalize_name(column.name) in ("t", "ts")):
        cells = [cell for cell in cells if ":" in cell]
    match_count = sum(is_time_of_day(cell) or (cell.isdecimal() and len(cell) <= 6) for cell in cells)
    return 2 * match_count > len(cells)


def _is_unnamed_time_of_day_column(table: pd.DataFrame, position: int) -> bool:
    """Detect times of day by value. Six digits are a price instead if the next column has similar values."""
    if position + 1 >= table.shape[1]:
        return False
    cells, next_cells = (table.iloc[:50, i].dropna().astype(str) for i in (position, position + 1))
    ratios = pd.to_numeric(cells, errors="coerce") / pd.to_numeric(next_cells, errors="coerce")
    return not cells.empty and all(map(is_time_of_day, cells)) and not ratios.between(0.8, 1.25).all()


def _select_column(table: pd.DataFrame, role: str, candidates: list[int]) -> int:
    """Return the best of the ranked `candidates`. Raises if an equally ranked column has other values."""
    best, rank = candidates[0], get_rank(table.columns[candidates[0]])
    if role == "volume" and rank >= 0:  # MetaTrader leaves the real volume at zero and counts ticks.
        return next((i for i in candidates if parse_numbers(table.iloc[:1000, i], ".")[0].any()), best)
    for other in candidates[1:]:
        if get_rank(table.columns[other]) == rank and not table.iloc[:, other].equals(table.iloc[:, best]):
            raise build_column_error(f"the column {role} appears twice", table, f"{role!r}: {best}")
    return best
