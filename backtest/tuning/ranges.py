"""Recognise parameter ranges that may have been narrowed around a set that won by chance, and widen them.

The width of a range is the logarithm of the ratio of its ends. The factors here were set by simulation, so
that tuning near the winner of an unseen sweep passes on noise no more often than an honest search does.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from backtest.compute.batching import is_numeric

Constraint = Callable[[pd.DataFrame], np.ndarray]  # Returns which rows of a table of sets are allowed.

_FULL_WIDTH, _NARROW_WIDTH, _VERY_NARROW_WIDTH, _MIN_WIDTH = map(math.log, (25, 10, 2, 1.2))
_MAX_SELECTION_FACTOR, _MAX_CENTRING_FACTOR, _VERY_NARROW_FACTOR = 2000.0, 3.0, 1.6
_MAX_REDRAWS = 8


class RangeWidths(NamedTuple):
    """The widths of the numeric parameters in a table of sets.

    Attributes:
        by_name: Each parameter's width, or one for each element of an array. A range that is not narrow,
            such as one that includes zero, has the full width.
    """

    by_name: dict[str, np.ndarray]

    @classmethod
    def create_from_sets(cls, sets: pd.DataFrame) -> "RangeWidths":
        """Measure the numbers, or the arrays of one shape, in each column of `sets`."""
        by_name = {}
        for name, column in sets.items():
            if len(values := _extract_numbers(column)[1]):
                with np.errstate(all="ignore"):  # The width is NaN or infinite if the range includes zero.
                    widths = np.abs(np.log(values.max(axis=0) / values.min(axis=0)))
                is_narrow = widths < _NARROW_WIDTH - 1e-9
                by_name[name] = np.where(is_narrow, np.maximum(widths, _MIN_WIDTH), _FULL_WIDTH)
        return cls(by_name)

    @property
    def narrow_names(self) -> list[str]:
        """The parameters that have a narrow range."""
        return [name for name, widths in self.by_name.items() if (widths < _NARROW_WIDTH).any()]

    @property
    def selection_factor(self) -> float:
        """The number of spaces like this one that fit into the widened space, up to a large sweep's tries."""
        return min(math.prod(_FULL_WIDTH / width for width in self._list_widths()), _MAX_SELECTION_FACTOR)

    @property
    def centring_factor(self) -> float:
        """The factor on the p-value of the widened space, which is biased because it is centred on this one.

        It rises with the signs of narrowing: no range is wide, or some are very narrow.
        """
        widths = self._list_widths()
        factor = max(_NARROW_WIDTH / max(widths, default=_FULL_WIDTH), 1.0) ** 2
        factor *= math.prod(_VERY_NARROW_FACTOR for width in widths if width < _VERY_NARROW_WIDTH)
        return min(factor, _MAX_CENTRING_FACTOR)

    def widen_sets(self, sets: pd.DataFrame, where: Constraint) -> pd.DataFrame:
        """Return `sets` with each narrow value multiplied by a random factor, to give it the full width.

        Signs are kept, integers stay integers, and a set that `where` forbids in a few draws is unchanged.
        """
        numbers = {name: _extract_numbers(sets[name]) for name in self.narrow_names}
        widened = {name: column.to_numpy(object, copy=True) for name, column in sets.items()}
        rng, is_pending = np.random.default_rng(0), np.ones(len(sets), bool)
        for _ in range(_MAX_REDRAWS):
            drawn = {name: cells.copy() for name, cells in widened.items()}
            for name, (rows, values) in numbers.items():
                spread = (_FULL_WIDTH - self.by_name[name]) / 2
                scaled = values * np.exp(spread * rng.uniform(-1, 1, values.shape))
                if (values == values.round()).all():
                    scaled = np.sign(values) * np.maximum(np.abs(scaled).round(), 1)
                drawn[name][rows] = np.fromiter(scaled.astype(values.dtype), object)
            is_accepted = is_pending & where(pd.DataFrame(drawn, dtype=object))
            widened = {name: np.where(is_accepted, drawn[name], cells) for name, cells in widened.items()}
            if not (is_pending := is_pending & ~is_accepted).any():
                break
        return pd.DataFrame(widened, dtype=object)

    def _list_widths(self) -> list[float]:
        return [width for widths in self.by_name.values() for width in widths.ravel().tolist()]


def _extract_numbers(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `column` that hold finite numbers, and those. Arrays must have one shape."""
    cells = {row: x for row, x in enumerate(column.tolist()) if is_numeric(x) and np.isfinite(x).all()}
    if len(set(map(np.shape, cells.values()))) > 1:
        cells = {}
    return np.array(list(cells), int), np.array(list(cells.values()))
