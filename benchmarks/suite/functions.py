"""Classic test functions (Surjanovic and Bingham's library), each with a minimum of zero at the origin.

An argument is an offset from the minimum, in widths of the function's usual domain.
"""

import numpy as np

from benchmarks import problems

PENALTY = 1e6
_SHEKEL = np.array([[4.0] * 4, [1.0] * 4, [8.0] * 4, [6.0] * 4, [3.0, 7.0, 3.0, 7.0]])


def evaluate_ackley(offset):
    x = 32 * offset
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x * x))) - np.exp(np.mean(np.cos(2 * np.pi * x)))


def evaluate_branin(offset):
    return (
        problems.evaluate_branin(offset + np.array([np.pi + 5, 2.275]) / 15)
        - problems.TASKS["Branin"].minimum
    )


def evaluate_goldstein_price(offset):
    x, y = 4 * offset - [0, 1]
    left = 1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x * x - 14 * y + 6 * x * y + 3 * y * y)
    right = 30 + (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x * x + 48 * y - 36 * x * y + 27 * y * y)
    return left * right - 3


def evaluate_griewank(offset):
    x = 100 * offset
    return 1 + np.sum(x * x) / 4000 - np.prod(np.cos(x / np.sqrt(np.arange(len(x)) + 1)))


def evaluate_hartmann(offset):
    optimum = np.array([0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573])
    return problems.evaluate_hartmann6(offset + optimum) - problems.TASKS["Hartmann-6"].minimum


def evaluate_levy(offset):
    w = 5 * offset
    inner = np.sum(w[:-1] ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2))
    return np.sin(np.pi * w[0]) ** 2 + inner + w[-1] ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)


def evaluate_rosenbrock(offset):
    x = 1 + 6 * offset
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (x[:-1] - 1) ** 2)


def evaluate_shekel(offset):
    distances = np.sum((4 + 10 * offset - _SHEKEL) ** 2, axis=1)
    return 10.1532 - np.sum(1 / (distances + np.array([0.1, 0.2, 0.2, 0.4, 0.4])))


def evaluate_styblinski_tang(offset):
    x = 10 * offset - 2.903534
    return np.sum(x**4 - 16 * x * x + 5 * x) / 2 + 39.16616571 * len(x)


def evaluate_ellipsoid(offset):
    return np.sum(np.geomspace(1, 10, len(offset)) * offset**2)


def evaluate_zakharov(offset):
    x = 15 * offset
    tilt = 0.5 * np.arange(1, len(x) + 1) @ x
    return x @ x + tilt**2 + tilt**4


def evaluate_stairs(offset):
    """A piecewise-constant quadratic."""
    return np.sum(np.floor(12 * abs(offset)) ** 2)


def evaluate_mesa(offset):
    """Constant, except in a basin that covers about a fifth of the cube."""
    return min(evaluate_ellipsoid(offset), 0.3 * len(offset) - 0.35)


def evaluate_cliff(offset):
    """The minimum is next to a discontinuity, as the best learning rate is to divergence."""
    return evaluate_ellipsoid(offset) + 50.0 * (offset[0] + 0.5 * offset[1] > 0.03)


def evaluate_penalized_levy(offset):
    """A fixed penalty outside a slab around the minimum."""
    return PENALTY if abs(offset[0] - offset[1]) > 0.3 else evaluate_levy(offset)
