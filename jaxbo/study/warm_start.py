"""Converting another search's trials, given as `earlier=`, into rows of this study's table."""

import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.space.choice import Choice
from jaxbo.space.space import Params, Space
from jaxbo.study.result import Result
from jaxbo.study.table import TableRow, TrialRecord, are_rows_allowed

_RESERVED_COLUMNS = ("value", "status", "failure", "budget", "parent", "feasible", "trial")


def read_earlier_rows(problem: Problem, earlier: Any, budgets: Sequence[float]) -> list[TableRow]:
    """Return the finished trials of `earlier` that `problem` allows, and warn if there are none.

    Args:
        earlier: a `Result`, or a DataFrame like its `trials`, possibly read back from a CSV file.
        budgets: those of this study's sampler, ascending.
    """
    frame, space = earlier.trials if isinstance(earlier, Result) else earlier, problem.space
    _check_columns(problem, frame)
    if isinstance(earlier, Result):
        _check_compatibility(problem, earlier.problem)
        budgets = budgets or earlier.snapshot.search.budgets
    fractions = np.ones(len(frame))
    if "parent" in frame and "budget" in frame and "budget" not in space.names:
        # Budgets are absolute: nine epochs stay nine epochs, even if that was the earlier full budget.
        fractions = frame["budget"].to_numpy() / (budgets or [frame["budget"].max()])[-1]
    numeric_columns = set(frame.select_dtypes("number").columns) - {*space.names, *_RESERVED_COLUMNS}
    outcome_names = [
        name for name in frame.columns if name in numeric_columns or name in problem.required_outcomes
    ]
    rows, reason = [], "they are pending, exceed the full budget or violate where"
    for cells, fraction in zip(frame.to_dict("records"), fractions, strict=True):
        if cells.get("status") == "pending" or not fraction < 1 + 1e-6:
            continue
        try:
            params, point = space.encode_params(_parse_params(space, cells))
        except ValueError as error:
            reason = str(error)
            continue
        outcomes = {name: math.nan if cells[name] is None else cells[name] for name in outcome_names}
        record = TrialRecord.create_from_value(problem, params, outcomes)
        if record.failure and isinstance(cells.get("failure"), str):
            record = record._replace(failure=cells["failure"])
        rows.append(TableRow(record, point, float(fraction)))
    if rows:
        rows = list(compress(rows, are_rows_allowed(problem, rows)))
    if len(frame) and not rows:
        warnings.warn(f"none of the {len(frame)} trials in earlier can be used: {reason}", stacklevel=3)
    return rows


def _check_columns(problem: Problem, frame: Any) -> None:
    if not hasattr(frame, "columns"):
        raise ValueError(f"earlier must be a Result or a DataFrame of trials, got {type(frame).__name__}")
    for name in (*_list_unconditional_names(problem.space), *problem.required_outcomes):
        if name not in frame.columns:
            raise ValueError(f"earlier must have a column {name!r}, got the columns {list(frame.columns)}")


def _check_compatibility(problem: Problem, earlier_problem: Problem) -> None:
    """Reject values that mean something else in `problem`, since one could be reported as its best."""
    hint = "to use its trials regardless, pass earlier=result.trials, or a subset of its rows"
    signs = {"value": earlier_problem.sign} | dict(earlier_problem.goals)
    for name, sign in problem.goals:
        if signs.get(name, sign) != sign:
            raise ValueError(f"earlier optimised the goal {name!r} in the opposite direction; {hint}")
    for name in _list_unconditional_names(earlier_problem.space):
        if name not in problem.space.names:
            raise ValueError(f"earlier depends on the parameter {name!r}, which is not in space; {hint}")


def _list_unconditional_names(space: Space) -> list[str]:
    return [name for name, parameter, _ in space.iterate_parameters() if not parameter.when]


def _parse_params(space: Space, cells: Mapping[str, Any]) -> Params:
    """Return a row's params. A CSV file stores an option such as a tuple as text, and `None` as NaN."""
    params = {name: cells[name] for name in space.names if name in cells}
    for name, parameter, _ in space.iterate_parameters():
        if isinstance(parameter, Choice) and name in cells and parameter.encode_value(cells[name]) is None:
            text = "None" if str(cells[name]) == "nan" and not parameter.when else str(cells[name])
            if len(matches := [option for option in parameter.options if str(option) == text]) == 1:
                params[name] = matches[0]
    return params
