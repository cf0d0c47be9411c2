"""Detect look-ahead by experiment: earlier orders must not change when later bars are altered or removed."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

Columns = Mapping[str, np.ndarray]
# Maps columns and their length to the position and each stop, with shape (fields, bars) or
# (fields, bars, assets). It returns None if the strategy cannot run on that length.
OrderFunction = Callable[[Columns, int], np.ndarray | None]

_CUTOFFS_PER_TRANSITION, _BEST_TRADE_COUNT = 3, 4
_PRICE_FACTORS = {"open": 1.0, "close": 1.2, "high": 1.25, "low": 0.95}  # The shape of a synthetic bar.
_MIRRORED = {"high": "low", "low": "high"}


class LookAheadError(ValueError):
    """A strategy's orders, or a column or an array that it reads, depend on later bars.

    Attributes:
        bar: The index of the earliest bar that was found to be affected. For a column or an array,
            it is the first bar that the statistical evidence covers.
        time: The timestamp of that bar.
    """

    def __init__(self, message: str, bar: int = 0, time: object = None) -> None:
        super().__init__(message)
        self.bar, self.time = bar, time


def find_look_ahead(compute_orders: OrderFunction, columns: Columns, close: np.ndarray) -> int | None:
    """Return the earliest bar found whose orders depend on later bars, or None if none is found.

    Args:
        compute_orders: The strategy, bound to its parameters.
        columns: The columns that the strategy reads.
        close: The closing prices, which identify the most profitable and so most suspicious trades.
    """
    bar = _find_affected_bar(compute_orders, columns, close)
    if bar is None:
        return None
    # Rounding may differ between two histories and so break an exact tie. True look-ahead survives a jitter.
    jitter = 1 + 1e-7 * np.random.default_rng(0).standard_normal(len(close))
    jittered = {name: (x.T * jitter).T if name in _PRICE_FACTORS else x for name, x in columns.items()}
    return None if _find_affected_bar(compute_orders, jittered, close) is None else bar


def _find_affected_bar(compute_orders: OrderFunction, columns: Columns, close: np.ndarray) -> int | None:
    length = earliest = len(close)
    expected = compute_orders(columns, length)
    assert expected is not None

    def find_mismatch(orders: np.ndarray | None, row_count: int) -> int:
        """Return the first of `row_count` rows at which `orders` are not as expected, or else `length`."""
        if orders is None or orders[:, :row_count].tobytes() == expected[:, :row_count].tobytes():
            return length
        is_close = np.isclose(orders[:, :row_count], expected[:, :row_count], 1e-7, 1e-9, equal_nan=True)
        return int(np.nonzero(~is_close)[1].min(initial=length))

    trends = {name: _build_extreme_trends(name, columns) for name in columns}
    cutoffs = _select_cutoffs(expected[0], close)
    while cutoffs:
        previous = earliest
        for cutoff in cutoffs:
            for altered in _alter_later_rows(columns, trends, cutoff) if cutoff < earliest else ():
                earliest = min(earliest, find_mismatch(compute_orders(altered, length), cutoff + 1))
        # Search backwards from an affected bar for an earlier one.
        steps = reversed(range(earliest.bit_length())) if earliest < previous else ()
        cutoffs = [earliest - 2**step for step in steps]
    if (prefix_length := 2 * length // 3) > 1 and earliest == length:
        # The orders of the last row are never filled, so they may depend on its being last.
        prefix = {name: column[:prefix_length] for name, column in columns.items()}
        earliest = find_mismatch(compute_orders(prefix, prefix_length), prefix_length - 1)
    return earliest if earliest < length else None


def _select_cutoffs(position: np.ndarray, close: np.ndarray) -> list[int]:
    """Return the rows after which to alter the history.

    They lie at and just before position changes of each type and the most profitable changes, and at a few
    rows spread over the history.
    """
    length = len(position)
    position = position.reshape(length, -1)
    previous = np.concatenate([np.zeros_like(position[:1]), position[:-1]])
    rows, assets = np.nonzero(position != previous)
    transitions = 3 * np.sign(previous[rows, assets]) + np.sign(position[rows, assets])
    changes = [
        group[np.linspace(0, len(group) - 1, _CUTOFFS_PER_TRANSITION, dtype=int)]
        for group in (rows[transitions == transition] for transition in np.unique(transitions))
    ]
    # Rare look-ahead is hard to sample among causal trades, but its trades profit at once and are short.
    close, next_rows = close.reshape(length, -1), np.minimum(rows + 1, length - 1)
    sizes = position[rows, assets] - previous[rows, assets]
    gains = np.nan_to_num(sizes * (close[next_rows, assets] / close[rows, assets] - 1))
    lasts_one_bar = position[next_rows, assets] != position[rows, assets]
    changes += [rows[np.argsort(-scores)[:_BEST_TRADE_COUNT]] for scores in (gains, gains * lasts_one_bar)]
    # Golden-ratio steps keep these rows from all falling at one time of day or on one weekday.
    spread = (length * (np.arange(5) * 0.618034 % 1)).astype(int)
    cutoffs = np.concatenate([*changes, *(group - 1 for group in changes), spread])
    return np.unique(cutoffs[(cutoffs >= 0) & (cutoffs < length - 1)]).tolist()


def _build_extreme_trends(name: str, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return a series that starts above the maximum of the column `name` and rises, and a falling one."""
    related = [x for other, x in columns.items() if other == name or {name, other} <= _PRICE_FACTORS.keys()]
    finite = np.concatenate([x[np.isfinite(x)] for x in related] + [np.ones(0)])
    minimum, scale = (finite.min(), np.abs(finite).max() or 1.0) if len(finite) else (1.0, 1.0)
    column = columns[name]
    growth = 2 + np.log1p(np.arange(len(column))).reshape(-1, *[1] * (column.ndim - 1))
    rising, falling = (growth * _PRICE_FACTORS.get(key, 1.0) for key in (name, _MIRRORED.get(name, name)))
    return scale * rising, minimum / falling if minimum >= 0 else -scale * falling


def _alter_later_rows(
    columns: Columns, trends: Mapping[str, tuple[np.ndarray, np.ndarray]], cutoff: int
) -> Iterator[Columns]:
    """Yield copies of `columns` whose rows after `cutoff` are rising, falling and constant in turn."""
    for scenario in range(3):
        altered = {name: column.copy() for name, column in columns.items()}
        for name, column in altered.items():
            constant = columns["close" if name in _PRICE_FACTORS and "close" in columns else name][cutoff]
            later = column[cutoff + 1 :]
            later[:] = trends[name][scenario][: len(later)] if scenario < 2 else constant
        yield altered
