"""Plots of a search's trials: progress, the Pareto front, and parameter importances."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxbo.plots.figures import (
    INFEASIBLE_LABEL,
    LITERAL_TEXT,
    MODEL_COLOR,
    TRIAL_COLOR,
    add_axes,
    add_legend,
    create_figure,
    format_goal_label,
    truncate_label,
)
from jaxbo.plots.goal_model import check_result, select_goal
from jaxbo.study.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ResultGroup: TypeAlias = Result | Iterable[Result]
_MAX_BARS = 20


def best_so_far(results: ResultGroup | Mapping[str, ResultGroup], *, goal: str | None = None) -> "Figure":
    """Plot the best feasible value after each trial. A trial at a partial budget counts as that fraction.

    Args:
        results: a result; a list of them, drawn as their median and quartiles; or a dict of either by label.
        goal: the goal to plot, if the problem has several.
    """
    labelled = results if isinstance(results, Mapping) else {"": results}
    groups = {
        label: [select_goal(x, goal) for x in _convert_to_list(group)] for label, group in labelled.items()
    }
    if not groups or not all(groups.values()):
        raise ValueError("results is empty; pass a Result, a list of Results, or a dict of either")
    all_results = [result for group in groups.values() for result in group]
    if len({result.problem.sign for result in all_results}) > 1:
        raise ValueError("results mixes maximised and minimised goals; plot each direction separately")
    if not any(np.isfinite(result.scores).any() for result in all_results):
        raise ValueError("results has no successful feasible trial at the full budget; see result.trials")

    sign, figure, legend_labels = all_results[0].problem.sign, create_figure(6.4, 4.2), {}
    axes = add_axes(figure)
    for label, group in groups.items():
        budgets, (lower, median, upper) = _compute_quartiles(group)
        (line,) = axes.step(budgets, sign * median, where="post", linewidth=2)
        label_parts = [truncate_label(label)] if label != "" else []
        if len(group) > 1:
            band = {"step": "post", "color": line.get_color(), "alpha": 0.2, "linewidth": 0}
            axes.fill_between(budgets, sign * lower, sign * upper, **band)  # type: ignore[arg-type]
            label_parts.append(f"median and quartiles of {len(group)}")
        if len(budgets):  # A step's last value has no width.
            axes.plot(budgets[-1], sign * median[-1], "o", color=line.get_color(), markersize=4)
        if label_parts:
            legend_labels[line] = ": ".join(label_parts)
    has_partial_budgets = any((_get_budgets(result) < 1).any() for result in all_results)
    axes.set_xlabel("Budget spent, in full trials" if has_partial_budgets else "Trials")
    axes.locator_params("x", integer=True)
    names = " or ".join(dict.fromkeys(result.problem.goal for result in all_results))
    axes.set_ylabel(f"Best {format_goal_label(names, sign)}", **LITERAL_TEXT)
    add_legend(figure, legend_labels)
    return figure


def _convert_to_list(group: ResultGroup) -> list[Result]:
    is_list = isinstance(group, Iterable) and not hasattr(group, "columns")
    return list(group) if is_list else [check_result(group)]  # type: ignore[arg-type]


def _get_budgets(result: Result) -> np.ndarray:
    return result.table.budgets[: result.table.used]


def _compute_quartiles(group: list[Result]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cumulative budget, and the quartiles of the best score there, of shape (3, budgets).

    A search that has ended keeps its last best score. One with no score yet ranks below all others.
    """
    cumulative_budgets = [np.cumsum(_get_budgets(result)).round(9) for result in group]
    budgets = np.unique(np.concatenate(cumulative_budgets))
    curves = [
        np.maximum.accumulate(np.append(-np.inf, result.scores))[
            np.searchsorted(cumulative_budget, budgets, "right")
        ]
        for result, cumulative_budget in zip(group, cumulative_budgets, strict=True)
    ]
    with np.errstate(invalid="ignore"):
        quartiles = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
    return budgets, np.where(np.isfinite(quartiles), quartiles, np.nan)


def pareto(result: Result, goals: Sequence[str] | None = None) -> "Figure":
    """Plot the Pareto front among the other trials at its budget, in a panel for each pair of goals.

    Args:
        result: the result of a search with several goals.
        goals: two or more of its goals; by default all.
    """
    signs = dict(check_result(result).problem.goals)
    if len(signs) < 2:
        raise ValueError(f"pareto requires several goals, got {list(signs)}; for one goal, use best_so_far")
    names = list(signs if goals is None else goals)
    if len(set(names)) < max(len(names), 2) or not set(names) <= signs.keys():
        raise ValueError(f"goals must list two or more of {list(signs)}, got {goals!r}")
    trials, table = result.trials, result.table
    is_done, budgets = (trials["status"] == "done").to_numpy(), table.budgets[: len(trials)]
    if not is_done.any():
        raise ValueError("result has no successful trial, and so no Pareto front; see result.trials")
    is_eligible = table.get_eligible_mask()[: len(trials)]
    infeasible = trials[is_done & np.isclose(budgets, budgets[is_done].max()) & ~is_eligible]
    front = result.pareto
    dominated = trials[is_eligible].drop(front.index)

    panel_count = len(names) - 1
    figure = create_figure(max(6.4, 3.2 * panel_count), max(4.8, 3.0 * panel_count))
    for (column, x), (row, y) in combinations(enumerate(names), 2):
        axes = add_axes(figure, panel_count, panel_count, (row - 1) * panel_count + column + 1)
        if len(infeasible):
            axes.scatter(
                infeasible[x], infeasible[y], 18, "none", edgecolors=TRIAL_COLOR, label=INFEASIBLE_LABEL
            )
        if len(dominated):
            axes.scatter(
                dominated[x], dominated[y], 18, TRIAL_COLOR, alpha=0.5, linewidths=0, label="Dominated"
            )
        if len(front):
            axes.scatter(front[x], front[y], 30, MODEL_COLOR, zorder=3, label="Pareto front")
        if len(signs) == 2:  # Steps bound the dominated region; a straight line would overstate it.
            ordered = front.sort_values(x, ascending=signs[x] < 0)
            axes.step(ordered[x], ordered[y], where="post", color=MODEL_COLOR, linewidth=1)
        axes.set_xlabel(format_goal_label(x, signs[x]), **LITERAL_TEXT)
        axes.set_ylabel(format_goal_label(y, signs[y]), **LITERAL_TEXT)
    add_legend(figure)
    return figure


def importances(result: Result, *, goal: str | None = None) -> "Figure":
    """Plot `result.importances` as bars, largest first. Beyond twenty, the smallest are summed into one."""
    result = select_goal(result, goal)
    bars = sorted(result.importances.items(), key=lambda pair: -pair[1])
    if len(bars) > _MAX_BARS:
        remainder = [share for _, share in bars[_MAX_BARS - 1 :]]
        bars[_MAX_BARS - 1 :] = [(f"{len(remainder)} others", sum(remainder))]
    names, shares = zip(*bars, strict=True)
    figure = create_figure(6.4, 1.0 + 0.32 * len(bars))
    axes = add_axes(figure)
    axes.bar_label(axes.barh(range(len(bars)), shares, color=MODEL_COLOR), fmt="{:.0%}", padding=3)
    axes.set_yticks(range(len(bars)), map(truncate_label, names), **LITERAL_TEXT)
    axes.set(xlim=(0, 1.12 * max(shares)), ylim=(len(bars) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.grid(visible=False, axis="y")
    axes.set_xlabel(f"Share of the variation of {truncate_label(result.problem.goal)}", **LITERAL_TEXT)
    return figure
