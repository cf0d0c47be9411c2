"""The series that `leakage` derives from a column, and the rows on which it tests each of them.

A leak may be confined to few rows: a daily value changes on one hour in 24, and a pivot flag is set on one
bar in 20. Those rows are tested apart from the others, which would dilute the correlation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from backtest.validation.outcomes import compute_changes, subsample_rows

_MIN_EVENT_COUNT, _MIN_REGRESSION_ROWS, _MAX_EVENT_COUNT = 12, 60, 512


class Sample(NamedTuple):
    """Series that are derived from a column, on some of its rows.

    Attributes:
        subject: What they are, in an error message.
        rows: The ascending rows.
        features: The series x `rows`.
        history: Earlier values of the column, which predict the last of `features`. If it is None, the
            `features` are the directions of events, and are neither centred nor regressed on the past.
        is_sparse: Whether the column's own values selected the `rows`.
        is_directional: Whether only returns are tested, and not volatility or volume.
    """

    subject: str
    rows: np.ndarray
    features: np.ndarray
    history: np.ndarray | None = None
    is_sparse: bool = True
    is_directional: bool = True


def fill_forward(values: np.ndarray) -> np.ndarray:
    """Replace each value that is not finite with the last one that is, or at the start with the first."""
    if (is_present := np.isfinite(values)).all():
        return values
    return values[np.maximum.accumulate(np.where(is_present, np.arange(len(values)), is_present.argmax()))]


def take_logarithm(values: np.ndarray) -> np.ndarray:
    """Return the logarithm of `values` if all are positive, so that changes of a price become returns."""
    return np.log(values) if values.min() > 0 else values


def generate_samples(values: np.ndarray, filled: np.ndarray, close: np.ndarray) -> Iterator[Sample]:
    """Yield the samples of the column `values`: all of its rows, those on which it changes, and its events.

    `filled` is `fill_forward(values)`. Some value before the last must be finite.
    """
    is_present, levels, log_close = np.isfinite(values), take_logarithm(filled), np.log(close)
    present_rows = np.flatnonzero(is_present[:-1])
    span = slice(present_rows[0], present_rows[-1] + 1)
    if (row_count := span.stop - span.start) < _MIN_REGRESSION_ROWS:
        return

    def select_events(subject: str, sizes: np.ndarray, max_share: float = 0.4) -> Iterator[Sample]:
        """Yield the rows on which `sizes` is not 0, if they are few."""
        if _MIN_EVENT_COUNT <= np.count_nonzero(sizes[span]) <= max_share * row_count:
            rows = subsample_rows(span.start + np.flatnonzero(sizes[span]), _MAX_EVENT_COUNT)
            # What follows a peak has one direction, and what follows a turn is against the last return.
            last_directions = np.sign(close[rows] - close[np.maximum(rows - 1, 0)])
            yield Sample(subject, rows, np.stack([sizes[rows], np.ones(len(rows)), last_directions]))

    # For a price, or the logarithm of one, the distance from the close is what predicts.
    distances = min(levels - log_close, filled - log_close, key=lambda x: x[span].std())
    is_price = distances[span].std() < log_close[span].std() / 2
    # After a short warm-up, columns share their rows, and so the targets that were computed on them.
    is_complete = row_count > 0.98 * len(values)
    rows = subsample_rows(np.arange(len(values) - 1) if is_complete else np.arange(span.start, span.stop))
    features, history = _build_differences(levels, rows)
    features = np.vstack([distances[rows], features]) if is_price else features
    yield Sample("its values or changes", rows, features, history, is_sparse=False, is_directional=False)

    changes = compute_changes(levels)
    yield from select_events("the rows on which it changes", changes, 0.6)
    if (step_count := np.count_nonzero(changes[span])) > 0.6 * row_count:
        # A line through interpolated points bends only at those points.
        bends = np.round(compute_changes(compute_changes(filled / np.abs(filled).max())), 12)
        yield from select_events("the rows on which its slope changes", bends)
    elif step_count >= _MIN_REGRESSION_ROWS:
        step_rows = np.flatnonzero(changes[:-1])
        steps = subsample_rows(np.arange(len(step_rows)), _MAX_EVENT_COUNT)
        # A flag or a counter may mark a scheduled event, which does predict volatility.
        is_flag = len(np.unique(levels[step_rows[steps]])) < len(steps) / 2
        differences = _build_differences(levels[step_rows], steps)
        yield Sample("its steps", step_rows[steps], *differences, is_directional=is_flag)

    usual_level = np.median(levels[subsample_rows(present_rows)])
    yield from select_events("the rows that it marks", (levels - usual_level) * is_present)
    yield from select_events("the rows on which it has a value", is_present)
    yield from select_events("the rows on which it is missing", ~is_present)
    if is_price:
        deviations = np.round(distances - np.median(distances[rows]), 12)
        yield from select_events("its deviations from the close", deviations)


def _build_differences(levels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value, second difference and first difference of `levels` at `rows`, and earlier values."""
    lagged = levels[np.maximum(rows - np.arange(4)[:, None], 0)]
    changes = lagged[:-1] - lagged[1:]
    features = np.stack([lagged[0], changes[0] - changes[1], changes[0]])
    return features, np.stack([lagged[1] - lagged[1].mean(), changes[1], changes[2]])
