"""Plots of a model fitted to a search's trials: slices, contours, and the acquisition function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxbo.gp.acquisitions import EI, Thompson
from jaxbo.plots.dimension import Dimension
from jaxbo.plots.figures import (
    FAILURE_COLOR,
    INFEASIBLE_LABEL,
    LITERAL_TEXT,
    MARKER_COLOR,
    MODEL_COLOR,
    TRIAL_COLOR,
    add_axes,
    add_legend,
    create_figure,
)
from jaxbo.plots.goal_model import GoalModel, check_result, get_goal_model
from jaxbo.runtime.devices import use_host_device
from jaxbo.samplers.bayes.importance import CubeRegression
from jaxbo.space.parameters import compute_value_key
from jaxbo.study.result import Result
from jaxbo.study.step import choose_capacity, run_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SLICE_GRID_SIZE, _CONTOUR_GRID_SIZE = 200, 64
_MAX_PANELS = 12
_EXCLUDED_LABEL = "Failed or penalised"


def slices(
    result: Result,
    parameters: str | Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    goal: str | None = None,
) -> "Figure":
    """Plot the model's mean and two-sigma band along each parameter, with the others fixed at the best trial.

    A conditional parameter is drawn through the best trial in which it is active.

    Args:
        result: the result of a search with any sampler.
        parameters: names, or array elements such as "weights[3]". By default all, or the twelve along which
            the mean changes most.
        at: parameter values that override the best trial's.
        goal: the goal to plot, if the problem has several.
    """
    model = get_goal_model(result, goal)
    names = [parameters] if isinstance(parameters, str) else list(parameters or [])
    dimensions = [dimension for name in names for dimension in model.find_dimensions(name)]
    anchors, anchor_by_condition = {}, {}
    for dimension in dimensions or model.dimensions:
        # Dimensions with the same condition are active together, so they share an anchor.
        if (condition := compute_value_key(dimension.parameter.when)) not in anchor_by_condition:
            anchor_by_condition[condition] = model.find_anchor([dimension], at)
        if (anchor := anchor_by_condition[condition]) is not None:
            anchors[dimension] = anchor
        elif names:
            raise _make_inactive_error([dimension], at)
    max_panels = max(_MAX_PANELS, len(names))
    panels = model.sort_by_sensitivity(anchors)[:max_panels] if len(anchors) > max_panels else list(anchors)

    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = -(-len(panels) // column_count)
    figure = create_figure(max(6.4, 3.3 * column_count), max(4.0, 1.2 + 2.4 * row_count))
    for index, dimension in enumerate(panels):
        axes = add_axes(figure, row_count, column_count, index + 1, sharey=figure.axes[0] if index else None)
        _draw_slice(axes, model, dimension, anchors[dimension], dimension.make_grid(_SLICE_GRID_SIZE))
        _draw_marker(axes, dimension, anchors[dimension], "Held point" if at else "Best trial")
        axes.tick_params(labelleft=index % column_count == 0)
    figure.supylabel(model.label, fontsize="medium", **LITERAL_TEXT)
    figure.suptitle(f"The model along each parameter, the others held{model.title_suffix}")
    add_legend(figure)
    return figure


def contour(
    result: Result,
    x: str | None = None,
    y: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    goal: str | None = None,
) -> "Figure":
    """Plot the model's mean over the parameters `x` and `y`, by default those along which it changes most.

    The other arguments are those of `slices`.
    """
    model = get_goal_model(result, goal)
    requested = [model.find_dimension(name) for name in (x, y) if name is not None]
    if (anchor := model.find_anchor(requested, at)) is None:
        raise _make_inactive_error(requested, at)
    defaults = model.sort_active_dimensions(anchor) if len(requested) < 2 else []
    pair = list(dict.fromkeys(requested + defaults))[:2]
    if len(pair) < 2:
        raise ValueError(
            f"contour requires two different parameters that are active together, got x={x!r} and y={y!r}; "
            "for one parameter, use slices"
        )
    x_dimension, y_dimension = pair = pair[::-1] if x is None and y is not None else pair
    grids = {dimension: dimension.make_grid(_CONTOUR_GRID_SIZE) for dimension in pair}
    mean = model.predict(model.make_points(anchor, grids))[0].reshape(len(grids[y_dimension]), -1)

    figure = create_figure(6.8, 5.6)
    axes, colormap = add_axes(figure), "viridis" if model.problem.sign > 0 else "viridis_r"
    if any(dimension.is_enumerable(16) for dimension in pair):  # Discrete values are not interpolated.
        edges = [dimension.compute_cell_edges(grid) for dimension, grid in grids.items()]
        surface: Any = axes.pcolormesh(*edges, mean, cmap=colormap)
    else:
        positions = [dimension.convert_to_positions(grid) for dimension, grid in grids.items()]
        surface = axes.contourf(*positions, mean, 16, cmap=colormap)
    figure.colorbar(surface).set_label(model.label, **LITERAL_TEXT)

    def draw_points(points: np.ndarray, label: str, color: str, **style: Any) -> None:
        if len(points):
            style = {"s": 20, "linewidths": 0.6, "edgecolors": "black", "clip_on": False, **style}
            x, y = (dimension.get_positions(points) for dimension in pair)
            axes.scatter(x, y, c=color, label=label, **style)

    feasible, infeasible, excluded = (model.trials.points[rows] for rows in model.partition_rows(*pair))
    draw_points(feasible, "Trials", "white")
    draw_points(infeasible, INFEASIBLE_LABEL, "lightgrey", marker="v")
    draw_points(excluded, _EXCLUDED_LABEL, FAILURE_COLOR, marker="X", s=45, edgecolors="white")
    draw_points(anchor, "Held point" if at else "Best trial", MARKER_COLOR, marker="*", s=180, linewidths=1)
    x_dimension.format_axis(axes, "x")
    y_dimension.format_axis(axes, "y")
    axes.grid(visible=False)
    axes.set_title(f"The model's mean{', the others held' * (len(model.dimensions) > 2)}{model.title_suffix}")
    add_legend(figure)
    return figure


def acquisition(result: Result, parameter: str | None = None) -> "Figure":
    """Plot the model's mean and two-sigma band above the acquisition, along a line through the next trial.

    The next trial is the sampler's own proposal. The curves come from a model in the goal's units, whereas
    `Bayes` warps the values and avoids failed and pending trials, so its proposal can be off the peak.

    Args:
        result: the result of a search with one goal.
        parameter: a name, or an array element such as "weights[3]". By default the parameter along which the
            mean changes most.
    """
    check_result(result).problem.check_single_goal(
        "plots.acquisition", "use slices(result, goal=...) or pareto"
    )
    model, proposal = get_goal_model(result), _propose_next_point(result)
    if proposal is None:
        raise ValueError("result has no next trial because its search space is exhausted; use slices")
    dimension = (
        model.sort_active_dimensions(proposal)[0] if parameter is None else model.find_dimension(parameter)
    )
    if not dimension.is_active(proposal):
        raise ValueError(
            f"parameter {parameter!r} is inactive in the next trial; pass another, or use slices"
        )
    grid = dimension.make_grid(_SLICE_GRID_SIZE)
    if not dimension.is_enumerable(_SLICE_GRID_SIZE):
        grid = np.sort(np.append(grid, proposal[dimension.index]))
    values, label = _evaluate_acquisition(result, model, model.make_points(proposal, {dimension: grid}))

    figure, x = create_figure(7.0, 5.6), dimension.convert_to_positions(grid)
    layout = figure.add_gridspec(2, height_ratios=(2, 1))
    top = add_axes(figure, layout[0])
    bottom = add_axes(figure, layout[1], sharex=top)
    _draw_slice(top, model, dimension, proposal, grid)
    if dimension.options:
        bottom.bar(x, values, 0.5, color=MARKER_COLOR, alpha=0.4)
    else:
        bottom.plot(x, values, ".-" if dimension.is_enumerable(30) else "-", color=MARKER_COLOR)
        bottom.fill_between(x, values, color=MARKER_COLOR, alpha=0.2, linewidth=0)
    dimension.format_axis(bottom)
    for axes in (top, bottom):
        _draw_marker(axes, dimension, proposal, "Next trial")
    top.set_title(f"The model{' through the next trial' * (len(model.dimensions) > 1)}{model.title_suffix}")
    top.set_ylabel(model.label, **LITERAL_TEXT)
    top.label_outer()
    bottom.set_ylabel(label, **LITERAL_TEXT)
    bottom.set_ylim(bottom=0)
    add_legend(figure)
    return figure


def _draw_slice(
    axes: "Axes", model: GoalModel, dimension: Dimension, anchor: np.ndarray, grid: np.ndarray
) -> None:
    """Draw the model along `dimension` through `anchor`, and the trials in which `dimension` is active."""
    x, trials = dimension.convert_to_positions(grid), model.trials
    mean, deviation = model.predict(model.make_points(anchor, {dimension: grid}))
    line: dict[str, Any] = {"color": MODEL_COLOR, "label": "Model's mean", "zorder": 3}
    band: dict[str, Any] = {"color": MODEL_COLOR, "label": "Two sigma", "alpha": 0.2}
    if dimension.options:
        axes.plot(x, mean, "_", markersize=18, markeredgewidth=2, **line)
        for bar in axes.bar(x, 4 * deviation, 0.5, mean - 2 * deviation, **band):
            bar.sticky_edges.y.clear()  # type: ignore[union-attr]
    else:
        axes.plot(x, mean, ".-" if dimension.is_enumerable(30) else "-", **line)
        axes.fill_between(x, mean - 2 * deviation, mean + 2 * deviation, linewidth=0, **band)
    feasible, infeasible, excluded = model.partition_rows(dimension)
    for rows, face_color, label in (
        (feasible, TRIAL_COLOR, "Trials"),
        (infeasible, "none", INFEASIBLE_LABEL),
    ):
        if len(rows):
            x, y = dimension.get_positions(trials.points[rows]), model.problem.sign * trials.scores[rows]
            axes.scatter(x, y, 12, face_color, edgecolors=TRIAL_COLOR, alpha=0.6, label=label)
    if len(excluded):
        # These trials have no usable value, so they are drawn at the worse edge of the panel.
        x = dimension.get_positions(trials.points[excluded])
        y = np.full(len(excluded), 0.03 if model.problem.sign > 0 else 0.97)
        transform = axes.get_xaxis_transform()
        axes.plot(x, y, "x", label=_EXCLUDED_LABEL, color=FAILURE_COLOR, transform=transform, markersize=5)
    dimension.format_axis(axes)


def _draw_marker(axes: "Axes", dimension: Dimension, point: np.ndarray, label: str) -> None:
    axes.axvline(dimension.get_positions(point)[0], color=MARKER_COLOR, linestyle="--", label=label)


def _make_inactive_error(dimensions: Sequence[Dimension], at: Mapping[str, Any] | None) -> ValueError:
    names = " and ".join(repr(dimension.name) for dimension in dimensions)
    return ValueError(
        f"no successful trial has {names} active{f' with at={at}' * bool(at)}; pass another parameter"
    )


def _propose_next_point(result: Result) -> np.ndarray | None:
    """Return the point that the study would ask for next, or None if the space is exhausted."""
    search, state, row_count = result.snapshot.search, result.snapshot.state, int(result.table.used) + 1
    trial_count = result.snapshot.planned_trial_count
    if row_count > search.trials:
        trial_count = 1
        search = replace(search, trials=choose_capacity(row_count, None, search.sampler))
        state = state._replace(trials=state.trials.copy_with_capacity(search.trials))
    return next(iter(run_step(search, state, trial_count=trial_count).points), None)


def _evaluate_acquisition(result: Result, model: GoalModel, points: np.ndarray) -> tuple[np.ndarray, str]:
    """Return the acquisition at `points` times the probability of feasibility, and the axis label.

    The acquisition is the sampler's, or expected improvement if it has no deterministic one.
    """
    from scipy.special import log_ndtr

    trials, rows, log_values = model.trials, model.rows, np.zeros(len(points))
    for slack in trials.slacks[rows].T:
        if np.ptp(slack):
            mean, deviation = CubeRegression.fit(model.cube, trials.points[rows], slack).predict(points)
            log_values += log_ndtr(mean / deviation)
    mask = np.where(model.problem.is_allowed_on_host(points), 1.0, np.nan)
    feasible_rows = rows[trials.feasible[rows]]
    if not len(feasible_rows):
        return np.exp(log_values) * mask, "Chance of meeting\nthe limits"

    setting: Any = getattr(result.snapshot.search.sampler, "acquisition", EI())
    setting = EI() if isinstance(setting, Thompson) else setting
    center, scale = trials.scores[rows].mean(), trials.scores[rows].std()
    mean, deviation = model.regression.predict(points)
    best = model.regression.predict(trials.points[feasible_rows])[0].max()
    with use_host_device():
        function = jax.jit(
            setting.bind_result_count(np.int32(len(rows)))
            if hasattr(setting, "bind_result_count")
            else setting
        )
        log_values += np.asarray(
            function((mean - center) / scale, deviation / scale, (best - center) / scale)
        )
    if isinstance(setting, EI):
        return scale * np.exp(log_values) * mask, "Expected\nimprovement"
    name = getattr(setting, "__name__", type(setting).__name__)
    return np.exp(log_values - np.nanmax(log_values * mask)) * mask, f"{name}, as a share\nof its peak"
