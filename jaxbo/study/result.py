"""`Result`: a study's trials as a DataFrame, its best trial or Pareto front, and its HTML for notebooks."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.trials import DONE, FAILED, PENDING, Trials
from jaxbo.numerics import pareto
from jaxbo.samplers.bayes.importance import compute_importances
from jaxbo.space.choice import Choice
from jaxbo.space.space import Params
from jaxbo.study.fingerprint import Fingerprint
from jaxbo.study.step import run_step
from jaxbo.study.table import Snapshot, TrialRecord

if TYPE_CHECKING:
    import pandas as pd

FINGERPRINT_ATTRIBUTE = "jaxbo_fingerprint"  # In the `attrs` of `Result.trials`.
_STATUS_NAMES = {PENDING: "pending", DONE: "done", FAILED: "failed"}
_MAX_HTML_ROWS, _MAX_HTML_COLUMNS, _MAX_CELL_LENGTH = 10, 24, 60


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A study's trials at one moment.

    Attributes:
        stopped: why the search ended: "trials", "exhausted", "seconds", "target", "patience" or "callback".
            It is `None` while the search continues.
        fingerprint: that of the objective, if `optimize` called it.
    """

    snapshot: Snapshot
    stopped: str | None = None
    fingerprint: Fingerprint = None

    @property
    def problem(self) -> Problem:
        """The problem that was searched."""
        return self.snapshot.search.problem

    @property
    def table(self) -> Trials:
        """The trials as samplers see them: arrays on the unit cube, padded to the table's capacity."""
        return self.snapshot.state.trials

    @property
    def scores(self) -> np.ndarray:
        """Each trial's goal, signed so that higher is better; -inf unless feasible and at the full budget."""
        self.problem.check_single_goal("result.scores", "see result.pareto and result.hypervolume")
        table = self.table.filter_by_budget(1.0)
        return np.where(table.feasible, table.scores, -np.inf)[: table.used]

    def _get_best_record(self) -> TrialRecord:
        self.problem.check_single_goal("the best trial", "see result.pareto, or result.recommended")
        self._check_success()
        return self.snapshot.records[self.table.find_best_row()]

    def _check_success(self) -> None:
        if not self.table.get_eligible_mask().any():
            condition = "met the limits" if (self.table.status == DONE).any() else "succeeded"
            if self.table.feasible.any():
                condition += " at the highest budget evaluated"
            raise ValueError(f"no trial has {condition}, so there is no best trial; see result.trials")

    @cached_property
    def _front(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the Pareto front, and their goals, signed so that higher is better."""
        table, rows = self.table, np.flatnonzero(self.table.get_eligible_mask())
        goals = table.goals if self.problem.pareto_goals else table.scores[:, None]
        rows = rows[pareto.find_non_dominated(goals[rows])]
        return rows, goals[rows]

    @property
    def pareto(self) -> "pd.DataFrame":
        """The rows of `trials` that meet the limits and that no other such row dominates."""
        return self.trials.iloc[self._front[0]]

    def hypervolume(self, reference: Mapping[str, float]) -> float:
        """Return the volume between the Pareto front and `reference`, each goal's worst acceptable value."""
        names, signs = zip(*self.problem.goals, strict=True)
        values: list[Any] = list(map(reference.get, names)) if isinstance(reference, Mapping) else [None]
        if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
            raise ValueError(f"reference must map each of {list(names)} to a number, got {reference!r}")
        return pareto.compute_hypervolume(self._front[1] - np.multiply(signs, values))

    @property
    def best_so_far(self) -> "pd.Series":
        """The best feasible value at the full budget after each trial; NaN until there is one."""
        import pandas as pd

        best_scores = np.maximum.accumulate(self.scores)
        values = np.where(np.isfinite(best_scores), self.problem.sign * best_scores, np.nan)
        return pd.Series(values, name=self.problem.goal).rename_axis("trial")

    @property
    def best_params(self) -> Params:
        """The params of the feasible trial with the best observed value, at the highest budget evaluated."""
        return self.problem.space.copy_params(self._get_best_record().params)

    @property
    def best_value(self) -> float:
        """The value that the objective returned for `best_params`."""
        return self._get_best_record().outcomes[self.problem.goal]

    @cached_property
    def importances(self) -> dict[str, float]:
        """Each parameter's fraction of the goal's variance, estimated by a model of the trials."""
        self.problem.check_single_goal("result.importances", "add these trials to a study of one goal")
        return compute_importances(self.problem, self.table)

    @property
    def recommended(self) -> Params:
        """The params of the trial with the best posterior mean. Under noise, prefer them to `best_params`.

        A sampler with no model, or one still in its initial design, recommends the best trial. With several
        goals it is the trial of the Pareto front nearest to the ideal point, with each goal scaled to its
        range on the front.
        """
        return self.problem.space.copy_params(self.snapshot.records[self.recommended_row].params)

    @cached_property
    def recommended_row(self) -> int:
        """The row of `trials` whose params are `recommended`."""
        self._check_success()
        snapshot, is_candidate = self.snapshot, self.table.get_eligible_mask()
        if self.problem.pareto_goals:
            return int(self._front[0][pareto.find_compromise_row(self._front[1])])
        if is_candidate.sum() > 1 and not getattr(snapshot.search.sampler, "has_linear_cost", False):
            *_, row = run_step(snapshot.search, snapshot.state, trial_count=snapshot.planned_trial_count)
            if is_candidate[row]:
                return row
        return int(self.table.find_best_row())

    @cached_property
    def trials(self) -> "pd.DataFrame":
        """A row for each trial, in order: its params and outcomes, then "value", "status" and "failure".

        An inactive parameter is NaN, and an array is one cell.
        """
        import pandas as pd  # Slow to import, and many callers need only the best trial.

        problem, records, budgets = self.problem, self.snapshot.records, self.snapshot.search.budgets
        params, columns = [problem.space.copy_arrays(record.params) for record in records], {}
        for name, parameter, _ in problem.space.iterate_parameters():
            cells = pd.Series(np.fromiter((row.get(name, np.nan) for row in params), object), dtype=object)
            # A typed column would convert options of mixed types, such as None to NaN or 1 to 1.0.
            is_mixed = isinstance(parameter, Choice) and len(set(map(type, parameter.options))) > 1
            columns[name] = cells if is_mixed else cells.infer_objects()
        outcome_names = (name for record in records for name in record.outcomes)
        for name in dict.fromkeys([*dict(problem.goals), *outcome_names]):
            columns.setdefault(name, pd.Series([row.outcomes.get(name) for row in records], dtype=float))
        frame, table = pd.DataFrame(columns), self.table.take_rows(slice(len(records)))
        if "value" not in frame and not problem.pareto_goals:
            frame["value"] = frame[problem.goal]
        if problem.limits:
            frame["feasible"] = table.feasible
        if (table.budgets < 1).any() or budgets:
            frame["budget"] = np.round(table.budgets * (budgets or [1])[-1], 9)
            parents = pd.Series(table.find_parents(), dtype="Int64")
            frame["parent"] = parents.where(parents >= 0)
        frame["status"] = [_STATUS_NAMES[code] for code in table.status]
        frame["failure"] = [record.failure for record in records]
        if self.fingerprint is not None:
            frame.attrs[FINGERPRINT_ATTRIBUTE] = json.dumps(self.fingerprint)
        return frame.rename_axis("trial")

    def __repr__(self) -> str:
        failed_count = (self.table.status == FAILED).sum()
        counts = f"trials={self.table.used}, failed={failed_count}, stopped={self.stopped!r}"
        if not self.table.get_eligible_mask().any():
            return f"Result({counts})"
        if self.problem.pareto_goals:
            return f"Result(pareto={len(self._front[0])}, {counts})"
        best = f"best_value={self.best_value:.6g}"
        if self.recommended_row != self.table.find_best_row():
            best += f", best_params={self.best_params}"
        return f"Result(recommended={self.recommended}, {best}, {counts})"

    def _repr_html_(self) -> str:
        """Render the goals, the trial counts and a table of the most relevant trials."""
        trials, problem = self.trials, self.problem
        goals = [f"{'Maximise' if sign > 0 else 'Minimise'} {name}" for name, sign in problem.goals]
        goals += [f"{name} {'≥' if side > 0 else '≤'} {bound:g}" for name, side, bound in problem.limits]
        counts = [f"{count:,} {status}" for status, count in trials["status"].value_counts().items()]
        summary = f"Trials: {', '.join(counts) or 'none'}"
        summary += f". Stopped by: {self.stopped}" if self.stopped else ""
        html = f"<p><b>{escape(', '.join(goals))}.</b> {escape(summary)}.</p>"
        html += _render_table(self) if counts else ""
        # The classes stop Jupyter from reading a pair of dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def _render_table(result: Result) -> str:
    """Render the Pareto front or the best trials; or the latest trials, if none has met the limits."""
    trials, problem = result.trials, result.problem
    rows = trials[result.table.get_eligible_mask()[: len(trials)]]
    status_columns = ["status", "failure"] if rows.empty else []
    if rows.empty:
        rows, caption = trials.tail(_MAX_HTML_ROWS), "There is no best trial yet. The latest"
    elif problem.pareto_goals:
        rows = result.pareto.sort_values(problem.goal, ascending=problem.sign < 0)
        caption = f"The Pareto front, of {len(rows):,}"
        if len(rows) > _MAX_HTML_ROWS:
            caption += f"; {_MAX_HTML_ROWS} across it"
        rows = rows.iloc[np.unique(np.linspace(0, len(rows) - 1, _MAX_HTML_ROWS).round().astype(int))]
    else:
        ranking = rows.sort_values(problem.goal, ascending=problem.sign < 0, kind="stable").index
        rows = rows.loc[ranking.insert(0, result.recommended_row).unique()[:_MAX_HTML_ROWS]]
        caption = "The recommended trial, then the best values seen"
    names = [*problem.required_outcomes, *status_columns, *problem.space.names]
    names += ["budget"] if "budget" in trials else []
    if len(names := list(dict.fromkeys(names))) > _MAX_HTML_COLUMNS:
        caption += f" ({_MAX_HTML_COLUMNS} of {len(names):,} columns)"
        names = names[:_MAX_HTML_COLUMNS]
    header = _render_row("th", ["trial", *names])
    body = "".join(_render_row("td", row) for row in rows[names].itertuples(name=None))
    return f"<p>{caption}:</p><table><thead>{header}</thead><tbody>{body}</tbody></table>"


def _render_row(tag: str, cells: Iterable[Any]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(_format_cell(cell))}</{tag}>" for cell in cells) + "</tr>"


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return "" if np.isnan(cell) else f"{cell:.6g}"
    text = np.array2string(cell, precision=3, threshold=6) if isinstance(cell, np.ndarray) else str(cell)
    return text if len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 1] + "…"
