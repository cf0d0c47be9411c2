"""Build each chart of a report from arrays and tables: first those of trading, then those of a search.

`curves` is a frame with the columns "equity" and "buy_and_hold". `scores` has one value per trial, which is
NaN if the trial could not be chosen.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from backtest.calendars import format_time
from backtest.formatting import format_count, format_significant
from backtest.report.svg import (
    Axis,
    Chart,
    build_category_axis,
    build_numeric_axis,
    build_time_axis,
    convert_to_epoch_seconds,
)

_MAX_MARKED_TRADES = 60
_LOG_AXIS_RATIO = 5  # A price axis is logarithmic if its maximum exceeds this multiple of its minimum.
_HEATMAP_COLUMNS, _HEATMAP_ROWS, _SHADE_COUNT = 12, 8, 7


def build_equity_charts(curves: pd.DataFrame, folds: pd.DataFrame | None = None) -> tuple[Chart, Chart]:
    """Return the equity chart and the drawdown chart. With `folds`, every second test window is shaded."""
    x, x_axis = convert_to_epoch_seconds(curves.index), build_time_axis(curves.index)
    drawdowns = 100 * (curves / curves.cummax() - 1)
    y_axis = _build_price_axis(curves.to_numpy())
    percent_axis = build_numeric_axis(drawdowns, -0.01, format_label=lambda y: f"{format_significant(y)}%")
    equity = Chart("Equity" + ", log scale" * y_axis.log, x_axis, y_axis, 260)
    drawdown = Chart("Drawdown", x_axis, percent_axis, 110)
    if folds is not None:
        left, right = (convert_to_epoch_seconds(folds[column][1::2]) for column in ("test_start", "test_end"))
        for chart in (equity, drawdown):
            chart.add_boxes(left, right, chart.y.low, chart.y.high, "fold")
    equity.add_segments(x[[0, -1]], curves.equity.iloc[0], "rule")
    equity.add_line(x, curves.buy_and_hold, "market", "Buy-and-hold")
    equity.add_line(x, curves.equity, "strategy", "Strategy")
    drawdown.add_line(x, drawdowns.buy_and_hold, "market")
    drawdown.add_area(x, drawdowns.equity.to_numpy(), "strategy")
    return equity, drawdown


def build_price_chart(close: pd.Series, trades: pd.DataFrame) -> Chart:
    """Chart the closes with a segment per trade. Only the last 60 trades and their bars are shown."""
    description = format_count(len(trades), "trade")
    if len(trades) > _MAX_MARKED_TRADES:
        trades = trades.tail(_MAX_MARKED_TRADES)
        close = close.iloc[close.index.searchsorted(trades.entry_time.min()) - 1 :]
        description = f"the last {_MAX_MARKED_TRADES} of {description}, from {format_time(close.index[0])}"
    x = np.c_[
        convert_to_epoch_seconds(trades.entry_time),
        convert_to_epoch_seconds(trades.exit_time.fillna(close.index[-1])),
    ]
    y = np.c_[trades.entry_price, trades.exit_price.fillna(close.iloc[-1])]
    y_axis = _build_price_axis(np.append(close, y))
    title = f"{close.name or 'Close'}, with {description}" + ", log scale" * y_axis.log
    chart = Chart(title, build_time_axis(close.index), y_axis, 280)
    chart.add_line(convert_to_epoch_seconds(close.index), close, "market")
    is_win, is_long = trades.pnl.to_numpy() > 0, trades.units.to_numpy() > 0
    chart.add_triangles(x[is_long, 0], y[is_long, 0], "long", "Long entry")
    chart.add_triangles(x[~is_long, 0], y[~is_long, 0], "short", "Short entry")
    for rows, style, label in ((is_win, "won", "Made money"), (~is_win, "lost", "Did not")):
        chart.add_segments(x[rows], y[rows], style, label)
        chart.add_dots(x[rows, 1], y[rows, 1], style)
    return chart


def _build_price_axis(prices: np.ndarray) -> Axis:
    low, high = float(np.nanmin(prices)), float(np.nanmax(prices))
    return build_numeric_axis(low, high, format_label=_format_price, log=0 < _LOG_AXIS_RATIO * low < high)


def _format_price(value: float) -> str:
    """Format a tick label with a suffix for thousands, millions or billions: 20000 becomes "20k"."""
    for unit, suffix in ((1e9, "bn"), (1e6, "m"), (1e3, "k")):
        if unit <= value < 1000 * unit:
            return format_significant(value / unit, 8) + suffix
    return format_significant(value, 6)


def build_interval_chart(intervals: Mapping[str, tuple[float, float, float]]) -> Chart:
    """Chart one row per entry of `intervals`, which holds (Sharpe ratio, lower bound, upper bound)."""
    values, rows = np.array(list(intervals.values()))[::-1], np.arange(len(intervals))
    x_axis, y_axis = build_numeric_axis(values, 0.0), build_category_axis(list(intervals)[::-1])
    chart = Chart("Sharpe ratio and its 90% interval", x_axis, y_axis, 44 * len(intervals))
    chart.add_segments(0.0, [y_axis.low, y_axis.high], "rule")
    chart.add_segments(values[:, 1:], rows[:, None], "interval")
    chart.add_dots(values[:, 0], rows, "strategy large")
    return chart


class Dimension(NamedTuple):
    """A scalar parameter's coordinates on `axis`. A coordinate is NaN where the parameter was inactive.

    Attributes:
        trial_values: The coordinate in each trial of the final fit.
        fold_values: The coordinate that each fold chose.
        final_value: The coordinate that the final fit chose.
    """

    name: str
    axis: Axis
    trial_values: np.ndarray
    fold_values: np.ndarray
    final_value: float
    is_ordered: bool


def build_slice_chart(dimension: Dimension, scores: np.ndarray) -> Chart:
    """Chart each trial's score against one parameter, with a vertical line at the final choice."""
    chart = Chart(dimension.name, dimension.axis, build_numeric_axis(scores), 120)
    chart.add_segments(dimension.final_value, [chart.y.low, chart.y.high], "chosen")
    chart.add_dots(dimension.trial_values, scores, "trial")
    return chart


def build_surface_chart(dimensions: Sequence[Dimension], scores: np.ndarray) -> Chart | None:
    """Chart a heatmap of the scores over the two parameters that explain most of their variance.

    Only ordered parameters that are active in the final choice qualify. Return None if fewer than two do.
    """
    candidates = [x for x in dimensions if x.is_ordered and np.isfinite(x.final_value)]
    if len(candidates) < 2:
        return None
    ranking = np.argsort([-_compute_explained_variation(x.trial_values, scores) for x in candidates])
    x, y = (candidates[index] for index in sorted(ranking[:2]))
    rows = np.isfinite(x.trial_values + y.trial_values + scores)
    if rows.sum() < 2:
        return None
    chart = Chart(f"{y.name} (up) against {x.name} (across)", x.axis, y.axis, 300)
    _add_heatmap(chart, x.trial_values[rows], y.trial_values[rows], scores[rows])
    chart.add_dots(x.trial_values[rows], y.trial_values[rows], "ink", "Trial")
    for style, label in (("halo", ""), ("notable", "A fold's choice")):
        chart.add_dots(x.fold_values, y.fold_values, style, label)
    for style, label in (("halo large", ""), ("chosen large", "Final choice")):
        chart.add_dots(x.final_value, y.final_value, style, label)
    return chart


def _compute_explained_variation(values: np.ndarray, scores: np.ndarray) -> float:
    """Return the between-group sum of squares of `scores`, grouped by the quartile of `values`."""
    table = pd.DataFrame({"rank": pd.Series(values).rank(pct=True), "score": scores}).dropna()
    means = table.score.groupby(np.ceil(4 * table["rank"])).transform("mean")
    return float(((means - table.score.mean()) ** 2).sum())


def _add_heatmap(chart: Chart, x: np.ndarray, y: np.ndarray, scores: np.ndarray) -> None:
    """Shade each cell by its trials' mean score. Smoothing would show a densely sampled peak as a plateau."""
    columns, x_edges = _assign_bins(x, chart.x, _HEATMAP_COLUMNS)
    rows, y_edges = _assign_bins(y, chart.y, _HEATMAP_ROWS)
    means = pd.Series(scores).groupby([columns, rows]).mean()
    # Without the quantile, a few very low scores would leave one shade for all the other cells.
    low, high = np.quantile(means, [0.1, 1.0], method="lower")
    shades = np.searchsorted(np.linspace(low, high, _SHADE_COUNT + 1)[1:-1], means)
    for shade in range(_SHADE_COUNT):
        i, j = (means.index.get_level_values(level)[shades == shade] for level in (0, 1))
        chart.add_boxes(x_edges[i], x_edges[i + 1], y_edges[j], y_edges[j + 1], f"shade-{shade}")
    label = f"Mean score, {format_significant(low, 3)} or less to {format_significant(high, 3)}"
    chart.legend[label] = "shades"


def _assign_bins(values: np.ndarray, axis: Axis, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin index of each value, and the edges of `bin_count` bins of equal width on `axis`."""
    edges = (np.geomspace if axis.log else np.linspace)(axis.low, axis.high, bin_count + 1)
    return (bin_count * axis.normalize_values(values)).astype(int), edges


def build_convergence_chart(scores: np.ndarray) -> Chart:
    """Chart the score of each trial, and the running maximum."""
    trials = np.arange(len(scores))
    x_axis = build_numeric_axis(trials, integer=True)
    chart = Chart("The final fit's scores", x_axis, build_numeric_axis(scores), x_title="Trial")
    chart.add_dots(trials, scores, "trial", "Trial")
    chart.add_line(*_convert_to_step_line(trials, np.fmax.accumulate(scores)), "strategy", "Best so far")
    return chart


def build_learning_chart(curve: pd.DataFrame) -> Chart:
    """Chart `Tuned.learning_curve`: the in-sample and out-of-sample Sharpe ratio of the best trial so far."""
    x_axis, y_axis = build_numeric_axis(curve.index, integer=True), build_numeric_axis(curve, 0.0)
    chart = Chart("Leaders' Sharpe ratio", x_axis, y_axis, x_title="Trial")
    chart.add_segments([x_axis.low, x_axis.high], 0.0, "rule")
    chart.add_line(*_convert_to_step_line(curve.index, curve.in_sample), "market", "In sample")
    chart.add_line(*_convert_to_step_line(curve.index, curve.out_of_sample), "strategy", "Out of sample")
    return chart


def _convert_to_step_line(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices of a line on which each `y` holds until the next `x`."""
    return np.repeat(x, 2)[1:], np.repeat(np.asarray(y, float), 2)[:-1]


def build_pareto_chart(x: pd.Series, y: pd.Series, front: pd.Index, chosen_trial: int) -> Chart:
    """Chart two goals by trial, and highlight the trials on the Pareto `front` and the chosen one."""
    chart = Chart(
        f"{y.name} (up) against {x.name} (across)", build_numeric_axis(x), build_numeric_axis(y), 240
    )
    chart.add_dots(x, y, "trial", "Trial")
    chart.add_dots(x[front], y[front], "notable", "On the front")
    chart.add_dots(x[chosen_trial], y[chosen_trial], "chosen large", "Final choice")
    return chart
