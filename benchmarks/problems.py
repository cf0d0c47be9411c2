"""Test functions, all minimised (Surjanovic and Bingham's library defines Branin's and Hartmann's)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A column of a point: `None` is a float from 0 to 1, a range an integer, and a list unordered categories.
Column = range | list[int] | None

_BRANIN_MINIMUM, _HARTMANN_MINIMUM = 0.397887357729738, -3.322368011415515
_DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
_SHARPNESS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def evaluate_hartmann6(point: np.ndarray) -> float:
    return float(-_DEPTHS @ np.exp(-np.sum(_SHARPNESS * (point - _CENTRES) ** 2, axis=1)))


def evaluate_branin(point: np.ndarray) -> float:
    x, y = 15 * point[0] - 5, 15 * point[1]
    valley = y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6
    return float(valley**2 + (10 - 10 / (8 * np.pi)) * np.cos(x) + 10)


def evaluate_stacked_hartmann(point: np.ndarray) -> float:
    """For any dimension from six: Hartmann-6 on each whole block of six, each half as deep as the last."""
    blocks = point[: len(point) // 6 * 6].reshape(-1, 6)
    return sum(evaluate_hartmann6(block) / 2**number for number, block in enumerate(blocks))


def evaluate_mixed_hartmann(point: np.ndarray) -> float:
    """Hartmann-6 with two axes on grids and one on shuffled levels, through its minimum, plus an offset."""
    on_grids = np.array([0.275332, 0.311652]) + (point[3:5] - 6) / 21
    level = 0.6573 + (0.15, -0.4, 0.3, 0.0, -0.2)[int(point[5])]
    return evaluate_hartmann6(np.array([*point[:3], *on_grids, level])) + (0.3, 0.6, 0.0, 0.15)[int(point[6])]


def evaluate_mixed_branin(point: np.ndarray) -> float:
    """Branin, rotated and scaled by one category, plus a quadratic in an integer that another shifts."""
    x, y, integer, first, second = point
    rotated, scale = (((y, x), 2.0), ((x, y), 3.0), ((1 - x, y), 1.0), ((x, 1 - y), 1.5))[int(first)]
    centre, offset = ((10, 1.0), (31, 0.0), (22, 2.0))[int(second)]
    return scale * evaluate_branin(np.array(rotated)) + ((integer - centre) / 8) ** 2 + offset


def sample_points(generator: np.random.Generator, count: int, columns: list[Column]) -> np.ndarray:
    points = generator.random((count, len(columns)))
    for index, column in enumerate(columns):
        if column is not None:
            points[:, index] = np.take(column, (points[:, index] * len(column)).astype(int))
    return points


class Task(NamedTuple):
    function: Callable[[np.ndarray], float]
    columns: list[Column]
    trials: int
    minimum: float


TASKS = {
    "Branin": Task(evaluate_branin, [None] * 2, 30, _BRANIN_MINIMUM),
    "Hartmann-6": Task(evaluate_hartmann6, [None] * 6, 60, _HARTMANN_MINIMUM),
    "Mixed Branin": Task(
        evaluate_mixed_branin, [None, None, range(41), [0, 1, 2, 3], [0, 1, 2]], 60, _BRANIN_MINIMUM
    ),
    "Mixed Hartmann": Task(
        evaluate_mixed_hartmann,
        [*[None] * 3, range(21), range(21), [0, 1, 2, 3, 4], [0, 1, 2, 3]],
        60,
        _HARTMANN_MINIMUM,
    ),
}
