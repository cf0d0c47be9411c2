"""Selecting one goal of a result, and the regression model of that goal which the model plots draw."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxbo.core.trials import DONE, EMPTY, PENDING
from jaxbo.plots.dimension import Dimension, list_dimensions
from jaxbo.plots.figures import format_goal_label
from jaxbo.samplers.bayes.importance import fit_score_model
from jaxbo.study.result import Result
from jaxbo.study.table import Snapshot

_SENSITIVITY_GRID = np.linspace(0, 1, 7)

_model_cache: WeakKeyDictionary[Result, dict[str, "GoalModel"]] = WeakKeyDictionary()


def check_result(result: Any) -> Result:
    """Return `result`, or raise `ValueError` if it is not a `Result`."""
    if not isinstance(result, Result):
        raise ValueError(f"result must be a Result, such as study.result(), got {type(result).__name__}")
    return result


def select_goal(result: Result, goal: str | None) -> Result:
    """Return a single-goal result with the trials of `result`. `goal` may be None if it has only one."""
    goals = {candidate.name: candidate for candidate in check_result(result).problem.goals}
    if goal is None and len(goals) > 1:
        raise ValueError(f"result has several goals; pass goal= with one of {list(goals)}")
    if goal not in (None, *goals):
        raise ValueError(f"goal must be one of {list(goals)}, got {goal!r}")
    if goal is None or len(goals) == 1:
        return result
    problem = copy.copy(result.problem)
    vars(problem)["goals"] = (goals[goal],)
    snapshot, table = result.snapshot, result.table
    scores = np.where(table.status == DONE, table.goals[:, list(goals).index(goal)], -np.inf)
    state = snapshot.state._replace(trials=table._replace(scores=scores, goals=table.goals[:, :0]))
    search = replace(snapshot.search, problem=problem)
    return Result(Snapshot(search, state, snapshot.records), result.stopped)


def get_goal_model(result: Result, goal: str | None = None) -> "GoalModel":
    """Return the model of one goal, cached per result because the fit takes longer than the drawing."""
    single_goal = select_goal(result, goal)
    models, name = _model_cache.setdefault(result, {}), single_goal.problem.goal
    if name not in models:
        models[name] = GoalModel(single_goal)
    return models[name]


class GoalModel:
    """A Gaussian process fitted to a single-goal result, with the trials that a plot shows beside it.

    Points lie in the unit cube. Predictions are in the goal's own units and direction. An *anchor* is the
    point through which a slice is drawn: it gives the values of the dimensions that are not on an axis.

    Attributes:
        trials: the trial table at the one budget that is modelled.
        rows: its rows with a usable result, the best feasible one first.
        excluded_rows: its failed and penalised rows, which the fit leaves out.
    """

    def __init__(self, result: Result) -> None:
        self.problem, self.cube = result.problem, result.problem.space.cube
        self.dimensions = list_dimensions(self.problem.space)
        self.trials, rows, self.regression = fit_score_model(self.problem, result.table)
        self.rows = rows[np.lexsort((rows, -self.trials.scores[rows], ~self.trials.feasible[rows]))]
        finished_rows = np.flatnonzero(~np.isin(self.trials.status, (EMPTY, PENDING)))
        self.excluded_rows = np.setdiff1d(finished_rows, rows)
        self.label = format_goal_label(self.problem.goal, self.problem.sign)
        budget = self.trials.budgets[rows[0]]
        self.title_suffix = "" if np.isclose(budget, 1) else f", at {budget:.0%} of the full budget"

    def find_dimensions(self, name: str) -> list[Dimension]:
        """Return the dimension called `name`, or every element if `name` is an array parameter."""
        space = self.problem.space
        if name in space.names:
            return self.dimensions[space.columns[space.names.index(name)]]
        if matches := [dimension for dimension in self.dimensions if dimension.name == name]:
            return matches
        elements = [dimension.name for dimension in self.dimensions if dimension.parameter.array_shape]
        hint = f" or an array element such as {elements[0]!r}" if elements else ""
        raise ValueError(f"unknown parameter {name!r}; expected one of {list(space.names)}{hint}")

    def find_dimension(self, name: str) -> Dimension:
        """Return the dimension called `name`, which must not be a whole array."""
        first, *others = self.find_dimensions(name)
        if others:
            raise ValueError(f"parameter {name!r} is an array; pass one element, such as {first.name!r}")
        return first

    def find_anchor(self, dimensions: Sequence[Dimension], at: Mapping[str, Any] | None) -> np.ndarray | None:
        """Return the best trial's point, overridden by `at`, where all `dimensions` are active, or None."""
        points, space = self.trials.points[self.rows], self.problem.space
        if not isinstance(at, Mapping | None):
            raise ValueError(f"at must be a dict of params, such as result.recommended, got {at!r}")
        for name, value in (at or {}).items():
            if name not in space.names:
                raise ValueError(f"the keys of at must be among {list(space.names)}, got {name!r}")
            first, *_ = elements = self.find_dimensions(name)
            if (coordinates := first.parameter.encode_value(value)) is None:
                raise ValueError(f"at[{name!r}] = {value!r} is outside {first.parameter}")
            points[:, [element.index for element in elements]] = first.convert_to_unit_values(
                coordinates.ravel()
            )
        is_active = self._is_active(points, dimensions)
        return points[is_active.argmax()] if is_active.any() else None

    def make_points(self, anchor: np.ndarray, grids: Mapping[Dimension, np.ndarray]) -> np.ndarray:
        """Return the Cartesian product of `grids`, with all other dimensions fixed at `anchor`."""
        mesh = np.meshgrid(*grids.values())
        points = np.tile(anchor, (mesh[0].size, 1))
        for dimension, unit_values in zip(grids, mesh, strict=True):
            points[:, dimension.index] = unit_values.ravel()
        return self.cube.snap_points(points)

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation at `points`; NaN where `where=` is violated."""
        is_allowed = self.problem.is_allowed_on_host(points)
        mean, deviation = np.where(is_allowed, self.regression.predict(points), np.nan)
        return self.problem.sign * mean, deviation

    def sort_by_sensitivity(self, anchors: Mapping[Dimension, np.ndarray]) -> list[Dimension]:
        """Sort the keys of `anchors` by the range of the mean along each, largest first."""
        lines = [
            self.make_points(anchors[dimension], {dimension: _SENSITIVITY_GRID}) for dimension in anchors
        ]
        means = self.predict(np.concatenate(lines))[0].reshape(len(anchors), -1)
        ranges = np.nan_to_num(np.fmax.reduce(means, axis=1) - np.fmin.reduce(means, axis=1))
        return sorted(anchors, key=dict(zip(anchors, -ranges, strict=True)).__getitem__)

    def sort_active_dimensions(self, anchor: np.ndarray) -> list[Dimension]:
        """Return the dimensions that are active at `anchor`, the most sensitive first."""
        is_active = self.cube.is_active(anchor)
        active = [dimension for dimension in self.dimensions if is_active[dimension.index]]
        return self.sort_by_sensitivity(dict.fromkeys(active, anchor))

    def partition_rows(self, *dimensions: Dimension) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the feasible, infeasible and excluded rows in which all `dimensions` are active."""
        is_active = self._is_active(self.trials.points, dimensions)
        rows = self.rows[is_active[self.rows]]
        is_feasible = self.trials.feasible[rows]
        return rows[is_feasible], rows[~is_feasible], self.excluded_rows[is_active[self.excluded_rows]]

    def _is_active(self, points: np.ndarray, dimensions: Sequence[Dimension]) -> np.ndarray:
        return self.cube.is_active(points)[:, [dimension.index for dimension in dimensions]].all(axis=1)
