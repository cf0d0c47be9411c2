"""One dimension of a search space as a plot axis, in the parameter's own units."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxbo.plots.figures import LITERAL_TEXT, truncate_label
from jaxbo.space.choice import Choice
from jaxbo.space.parameters import Parameter
from jaxbo.space.space import Space, UnitCube

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICK_LABELS = 24


@dataclass(frozen=True, eq=False)
class Dimension:
    """A scalar parameter, or one element of an array parameter, such as "weights[3]".

    A *unit value* lies in [0, 1], as in the cube that samplers search. A *position* is where that value is
    drawn: the parameter's value, or the index of a `Choice`'s option.

    Attributes:
        index: the dimension's column in `cube`.
    """

    name: str
    parameter: Parameter
    index: int
    cube: UnitCube

    @property
    def options(self) -> tuple[Any, ...]:
        """The options of a `Choice`; empty for a numeric parameter."""
        return tuple(self.parameter.options) if isinstance(self.parameter, Choice) else ()

    @cached_property
    def _interval(self) -> UnitCube:
        return UnitCube([self.parameter.axis], {})

    def is_enumerable(self, max_count: int) -> bool:
        """Return whether the dimension is a `Choice` or has at most `max_count` distinct values."""
        return bool(self.options) or self.cube.levels[self.index] <= max_count

    def is_active(self, points: np.ndarray) -> np.ndarray:
        """Return whether the parameter's `when` condition holds at each of `points`."""
        return self.cube.is_active(points)[..., self.index]

    def make_grid(self, count: int) -> np.ndarray:
        """Return `count` unit values across the range, or every distinct value if it is enumerable."""
        if not self.is_enumerable(count):
            return np.linspace(0, 1, count)
        return self.convert_to_unit_values(np.arange(self.cube.levels[self.index], dtype=float))

    def convert_to_unit_values(self, coordinates: np.ndarray) -> np.ndarray:
        """Convert the parameter's coordinates to unit values."""
        return self._interval.convert_to_points(coordinates[:, None])[:, 0]

    def convert_to_positions(self, unit_values: np.ndarray) -> np.ndarray:
        """Convert unit values to positions on the plot axis."""
        coordinates = self._interval.convert_to_coordinates(unit_values[:, None])[:, 0]
        return coordinates if self.options else np.asarray(self.parameter.decode_array(coordinates), float)

    def get_positions(self, points: np.ndarray) -> np.ndarray:
        """Return the position of each of `points`, of shape (count, dimensions) or (dimensions,)."""
        return self.convert_to_positions(np.atleast_1d(points[..., self.index]))

    def compute_cell_edges(self, grid: np.ndarray) -> np.ndarray:
        """Return the positions of the edges of the cells that are centred on the unit values `grid`."""
        is_log = self.parameter.axis.log
        centers = np.log(self.convert_to_positions(grid)) if is_log else self.convert_to_positions(grid)
        padded = np.pad(centers, 1, "reflect", reflect_type="odd") if len(grid) > 1 else centers + np.r_[-1:2]
        edges = (padded[1:] + padded[:-1]) / 2
        return np.exp(edges) if is_log else edges

    def format_axis(self, axes: "Axes", side: Literal["x", "y"] = "x") -> None:
        """Set the label, scale and ticks of the x or y axis of `axes`."""
        from matplotlib.ticker import LogLocator, MaxNLocator

        axis = axes.xaxis if side == "x" else axes.yaxis
        axis.set_label_text(truncate_label(self.name), **LITERAL_TEXT)
        if options := self.options:
            ticks = range(0, len(options), -(-len(options) // _MAX_TICK_LABELS))
            labels = [truncate_label(getattr(options[tick], "__name__", options[tick]), 20) for tick in ticks]
            style = dict(LITERAL_TEXT)
            if side == "x" and len(labels) * max(map(len, labels)) > 30:
                style.update(rotation=40, ha="right", rotation_mode="anchor")
            axis.set_ticks(ticks, labels, **style)
            axes.set(**{f"{side}lim": (-0.5, len(options) - 0.5)})
        elif self.parameter.axis.log:
            axes.set(**{f"{side}scale": "log"})
            low, high = self.convert_to_positions(np.array([0.0, 1.0]))
            if high / low < 1000:  # Over so few decades, plain numbers read better than powers of ten.
                log_locator = LogLocator(subs=(1, 2, 5) if high / low < 100 else (1, 3))
                axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]) if high / low < 8 else log_locator)
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        elif self.parameter.axis.discrete and not np.any(self.convert_to_positions(self.make_grid(8)) % 1):
            axes.locator_params(side, integer=True)


def list_dimensions(space: Space) -> list[Dimension]:
    """Return a `Dimension` for each column of the unit cube of `space`."""
    return [
        Dimension(f"{name}{list(element) if element else ''}", parameter, columns.start + offset, space.cube)
        for name, parameter, columns in zip(space.names, space.parameters, space.columns, strict=True)
        for offset, element in enumerate(np.ndindex(parameter.array_shape))
    ]
