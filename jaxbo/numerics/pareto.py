"""Pareto fronts and their hypervolume, for NumPy arrays of shape (points, goals). Higher is better."""

import numpy as np


def find_non_dominated(scores: np.ndarray) -> np.ndarray:
    """Return the ascending indices of the rows that no other row equals in every goal and exceeds in one."""
    remaining, front = np.lexsort(-scores.T[::-1]), []
    if scores.shape[1] == 2 and len(remaining):
        # In descending lexicographic order, a row must be the running maximum of the second goal.
        ordered = scores[remaining]
        is_maximum = np.append(True, ordered[1:, 1] > np.maximum.accumulate(ordered[:-1, 1]))
        is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
        return np.sort(remaining[is_maximum[is_new][is_new.cumsum() - 1]])  # Duplicates follow their first.
    while len(remaining):  # The first in that order is never dominated.
        rows = scores[remaining]
        front += remaining[(rows == rows[0]).all(1)].tolist()
        remaining = remaining[~(rows <= rows[0]).all(1)]
    return np.sort(np.array(front, int))


def compute_hypervolume(gains: np.ndarray) -> float:
    """Return the volume of the union of the boxes from the origin to each row (While et al. 2012).

    `gains` are the scores minus the reference point.
    """
    gains = gains[(gains > 0).all(axis=1)]
    if gains.shape[1] == 1 or not len(gains):
        return float(gains.max(initial=0.0))
    if gains.shape[1] == 2:
        widths, heights = gains[np.argsort(-gains[:, 0])].T
        return float(widths @ np.diff(np.maximum.accumulate(heights), prepend=0.0))
    gains = gains[find_non_dominated(gains)]
    gains = gains[np.argsort(-gains[:, 0])]
    # Each box adds its width times the part of its cross-section that no wider box covers.
    return sum(
        float(box[0] * (box[1:].prod() - compute_hypervolume(np.minimum(gains[:row, 1:], box[1:]))))
        for row, box in enumerate(gains)
    )


def find_compromise_row(front: np.ndarray) -> int:
    """Return the index of the row nearest to the ideal point, with each goal scaled to its range."""
    gaps = (front.max(axis=0) - front) / np.maximum(np.ptp(front, axis=0), np.finfo(float).tiny)
    return int(np.argmin(np.sum(gaps**2, axis=1)))
