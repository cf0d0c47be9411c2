"""Find the table in a JSON document."""

import json
from typing import Any

import pandas as pd

from backtest.data.names import TIME_ROLES, get_role
from backtest.data.parsing.cells import is_time
from backtest.data.parsing.columns import select_ticker


def read_json(text: str, ticker: str | None) -> pd.DataFrame:
    """Return the cells of a table at any depth of a document: rows, records, a pandas orient or JSON Lines.

    If there are several tables, `ticker` selects one by its key.
    """
    try:
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            document = [json.loads(line) for line in text.splitlines() if line.strip()]
        tables = _find_tables(document, "")
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"the file is not valid JSON ({error}); check whether it is truncated") from None
    except (AttributeError, TypeError):
        raise ValueError("the JSON rows must have one structure, got mixed types; convert them") from None
    if not tables:
        raise ValueError(f"expected a table in the JSON, got no rows of data; it begins {text[:100]!r}")
    return tables[select_ticker(tables, ticker if len(tables) > 1 else None)]


def _find_tables(node: Any, name: str) -> dict[str, pd.DataFrame]:
    """Return the tables at or below `node`, by the keys that distinguish them."""
    if not isinstance(node, list | dict):
        return {}
    if (table := _parse_array(node) if isinstance(node, list) else _parse_object(node)) is not None:
        return {name: table}
    children = enumerate(node) if isinstance(node, list) else node.items()
    groups = {str(key): tables for key, child in children if (tables := _find_tables(child, str(key)))}
    if len(groups) == 1:
        return groups.popitem()[1]
    return {
        key if len(tables) == 1 else f"{key}.{inner_key}": tables[inner_key]
        for key, tables in groups.items()
        for inner_key in tables
    }


def _parse_array(rows: list[Any]) -> pd.DataFrame | None:
    """Return an array of rows or of records as a table, or None if it is neither."""
    rows = [row for row in rows if row is not None]
    row_types = set(map(type, rows))
    if row_types == {list} and _is_flat(rows[0]):
        if len(widths := set(map(len, rows)) - {0}) > 1:
            raise ValueError(f"JSON rows must have equal lengths, got {min(widths)} to {max(widths)} fields")
        has_header = all(isinstance(cell, str) and not is_time(cell) for cell in rows[0])
        return pd.DataFrame(rows[1:], columns=rows[0]) if has_header else pd.DataFrame(rows)
    if row_types == {dict}:
        table = pd.json_normalize(rows) if dict in map(type, rows[0].values()) else pd.DataFrame(rows)
        first_row = table.iloc[0].tolist()
        has_time = any(get_role(name) in TIME_ROLES for name in table) or any(map(is_time, first_row))
        has_nested_rows = any(isinstance(cell, list) and cell and not _is_flat(cell) for cell in first_row)
        return table if has_time and not has_nested_rows else None
    return None


def _parse_object(node: dict[str, Any]) -> pd.DataFrame | None:
    """Return an object as a table if it is keyed by time, column or row number, or has a "data" array."""
    if isinstance(data := node.get("data"), list):
        if isinstance(names := node.get("columns") or node.get("column_names") or node.get("fields"), list):
            columns = pd.MultiIndex.from_tuples(map(tuple, names)) if isinstance(names[0], list) else names
            return pd.DataFrame(data, node.get("index"), columns)
        if "index" in node:
            return pd.DataFrame({"close": data}, node["index"])
    values = list(node.values())
    if node and all(map(is_time, node)):
        return pd.DataFrame.from_dict(node, "index", columns=["close"] if _is_flat(values) else None)
    arrays = {name: cells for name, cells in node.items() if isinstance(cells, list) and _is_flat(cells[:1])}
    if len(arrays) > 1 and any(is_time(cells[0]) for cells in arrays.values()):
        return pd.DataFrame(arrays)
    if node and all(isinstance(cells, dict) and _is_flat([*cells.values()][:1]) for cells in values):
        labels = [next(iter(cells)) for cells in values]
        if all(is_time(label) or label.isdecimal() for label in labels):
            return pd.DataFrame(node) if is_time(labels[0]) else pd.DataFrame(node).reset_index(drop=True)
        if all(map(str.isdecimal, node)):
            return pd.DataFrame(values)
    return None


def _is_flat(cells: list[Any]) -> bool:
    """Return whether `cells` is a non-empty list of scalars."""
    return bool(cells) and not any(isinstance(cell, list | dict) for cell in cells)
