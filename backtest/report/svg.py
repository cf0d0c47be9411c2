"""Axes, and charts as SVG paths, computed with NumPy. templates/chart.html renders a `Chart`.

Paths are drawn in a square that the page stretches to its own width. Labels are positioned outside that
square, so they keep their size on a phone, and the page needs no script.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from backtest.calendars import get_utc_times
from backtest.formatting import format_significant

_VIEWBOX_SIZE = 1000  # Must equal the viewBox in templates/chart.html.
_BUCKET_COUNT = 500
_MARGIN_FRACTION = 0.04
_MAX_TIME_TICKS, _MAX_CATEGORY_TICKS, _MAX_LABEL_LENGTH = 8, 6, 14
_HOUR, _DAY, _MONTH, _YEAR = 3600, 86_400, 2_629_800, 31_557_600
# Each entry is a tick interval in seconds, the same as a pandas frequency, and the format of its labels.
_TIME_INTERVALS = (
    *((n, f"{n}s", "%H:%M:%S") for n in (1, 5, 15)),
    *((60 * n, f"{n}min", "%H:%M") for n in (1, 5, 15, 30)),
    *((_HOUR * n, f"{n}h", "%H:%M") for n in (1, 3, 6, 12)),
    *((_DAY * n, f"{n}D", "%d %b") for n in (1, 2, 7, 14)),
    *((_MONTH * n, name, "%b %Y") for n, name in ((1, "MS"), (3, "QS"), (6, "2QS"))),
    *((_YEAR * n, f"{n}YS", "%Y") for n in (1, 2, 5, 10, 20, 100)),
)


class Axis(NamedTuple):
    """A linear or logarithmic axis from `low` to `high`. `ticks` maps each tick's value to its label."""

    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def normalize_values(self, values: ArrayLike) -> np.ndarray:
        """Map `values` to positions along the axis: 0 at `low` and 1 at `high`."""
        transform = np.log if self.log else np.asarray
        return (transform(values) - transform(self.low)) / (transform(self.high) - transform(self.low))


def build_numeric_axis(
    *columns: ArrayLike,
    format_label: Callable[[float], str] = lambda value: format_significant(value, 8),
    log: bool = False,
    integer: bool = False,
) -> Axis:
    """Return an axis that spans every finite value in `columns`. With `integer`, its ticks are integers."""
    values = np.concatenate(columns, axis=None)
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        half_width = abs(low) / 20 if abs(low) > 1e-12 else 1.0
        low, high = low - half_width, high + half_width
    margin = (high / low) ** _MARGIN_FRACTION if log else (high - low) * _MARGIN_FRACTION
    low, high = (low / margin, high * margin) if log else (low - margin, high + margin)
    ticks = _list_log_ticks(low, high) if log and high > 8 * low else _list_linear_ticks(low, high, integer)
    labels = {x: format_label(x) for x in ticks if low <= x <= high and not (integer and x % 1)}
    return Axis(low, high, labels, log)


def _list_linear_ticks(low: float, high: float, integer: bool) -> list[float]:
    min_step = max((high - low) / 6, integer)
    decade = 10.0 ** math.floor(math.log10(min_step))
    step = next(decade * n for n in (1, 2, 5, 10) if decade * n >= min_step)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _list_log_ticks(low: float, high: float) -> list[float]:
    decades = math.log10(high / low)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1, math.ceil(decades / 6))
    multiples = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
    return [n * 10.0**power for power in powers for n in multiples]


def build_category_axis(labels: Sequence[str]) -> Axis:
    """Return an axis on which each label's value is its index. Long labels are truncated."""
    ticks: dict[float, str] = {
        index: x if len(x) <= _MAX_LABEL_LENGTH else f"{x[: _MAX_LABEL_LENGTH - 1]}\N{HORIZONTAL ELLIPSIS}"
        for index, x in list(enumerate(labels))[:: math.ceil(len(labels) / _MAX_CATEGORY_TICKS)]
    }
    return Axis(-0.5, len(labels) - 0.5, ticks)


def convert_to_epoch_seconds(times: ArrayLike) -> np.ndarray:
    """Convert timestamps to seconds since 1970-01-01 UTC, the unit of a time axis."""
    return (get_utc_times(pd.DatetimeIndex(times)) - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def build_time_axis(index: pd.DatetimeIndex) -> Axis:
    """Return an axis in epoch seconds that spans `index`, with ticks at round times in its time zone."""
    low, high = convert_to_epoch_seconds(index[[0, -1]])
    step, frequency, spec = next(x for x in _TIME_INTERVALS if high - low <= _MAX_TIME_TICKS * x[0])
    start, end = index[[0, -1]].tz_localize(None)
    start = start.floor(frequency) if step <= _DAY else start.normalize()
    start = start if step < _MONTH else start.replace(month=1, day=1)
    times = pd.date_range(start, end, freq=frequency).tz_localize(index.tz, "NaT", "NaT").dropna()
    labels = [format(x, "%d %b" if step < _DAY and x == x.normalize() else spec) for x in times]
    ticks = zip(convert_to_epoch_seconds(times).tolist(), labels, strict=True)
    return Axis(low, high, {x: label for x, label in ticks if low <= x <= high})


@dataclass
class Chart:
    """Shapes on two axes, added in data coordinates. Points with a non-finite coordinate are skipped.

    In each method, `style` is a string of CSS classes from templates/style.css, and a `label` adds the
    shape to the legend.

    Attributes:
        height: The height in CSS pixels.
        paths: The style and SVG path data of each shape.
        markers: The style and viewBox coordinates of each triangle.
        legend: The style of each label.
    """

    title: str
    x: Axis
    y: Axis
    height: int = 200
    x_title: str = ""
    paths: list[tuple[str, str]] = field(default_factory=list)
    markers: list[tuple[str, int, int]] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)

    def add_line(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        """Add a polyline, downsampled to about 1,000 points."""
        x, y = np.asarray(x)[np.isfinite(y)], np.asarray(y)[np.isfinite(y)]
        if len(y):
            rows = _select_extreme_rows(y)
            self._add_path("M" + " ".join(self._format_points(x[rows], y[rows])), f"line {style}", label)

    def add_area(self, x: np.ndarray, y: np.ndarray, style: str) -> None:
        """Add the filled area between a polyline and y = 0."""
        rows = _select_extreme_rows(y)
        outline = self._format_points(x[[0, *rows, -1]], np.pad(y[rows], 1))
        self._add_path("M" + " ".join(outline), f"area {style}")

    def add_dots(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        """Add a dot at each distinct point."""
        points = dict.fromkeys(self._format_points(x, y))
        self._add_path("".join(f"M{point}h.1" for point in points), f"dots {style}", label)

    def add_segments(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        """Add line segments. `x` and `y` broadcast to shape (segments, 2)."""
        points = self._format_points(x, y)
        self._add_path("".join(f"M{start} {next(points)}" for start in points), f"line {style}", label)

    def add_boxes(
        self, left: ArrayLike, right: ArrayLike, bottom: ArrayLike, top: ArrayLike, style: str
    ) -> None:
        """Add filled rectangles."""
        boxes = map(
            "M{0} {1}H{2}V{3}H{0}z".format,
            *self._scale_to_viewbox(left, bottom),
            *self._scale_to_viewbox(right, top),
        )
        self._add_path("".join(boxes), f"boxes {style}")

    def add_triangles(self, x: ArrayLike, y: ArrayLike, style: str, label: str) -> None:
        """Add triangular markers. Stretching would distort them, so each is positioned separately."""
        for left, top in zip(*self._scale_to_viewbox(x, y), strict=True):
            self.markers.append((style, left, top))
            self.legend[label] = style

    def _scale_to_viewbox(self, x: ArrayLike, y: ArrayLike) -> list[list[int]]:
        positions = np.broadcast_arrays(self.x.normalize_values(x), 1 - self.y.normalize_values(y))
        points = np.reshape(positions, (2, -1))
        return np.rint(_VIEWBOX_SIZE * points[:, np.isfinite(points).all(axis=0)]).astype(int).tolist()

    def _format_points(self, x: ArrayLike, y: ArrayLike) -> Iterator[str]:
        return map("{} {}".format, *self._scale_to_viewbox(x, y))

    def _add_path(self, path: str, style: str, label: str = "") -> None:
        if path:
            self.paths.append((style, path))
            self.legend |= {label: style} if label else {}


def _select_extreme_rows(values: np.ndarray) -> np.ndarray:
    """Return the indices of the first and last value, and of the minimum and maximum of each bucket."""
    width = math.ceil(len(values) / _BUCKET_COUNT)
    buckets = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    rows = width * np.arange(len(buckets)) + [buckets.argmin(axis=1), buckets.argmax(axis=1)]
    return np.union1d(rows, [0, len(values) - 1])
