"""Random search to look around, Bayes to home in, and a fine grid about the best point."""

import math

import jaxbo
from jaxbo import Float


def evaluate_rippled_quadratic(p: dict) -> float:
    """Lowest, at zero, where x is 1 and y is -2."""
    x, y = p["x"] - 1, p["y"] + 2
    return 0.2 * (x**2 + y**2) + 1 - math.cos(2 * x) * math.cos(2 * y)


if __name__ == "__main__":
    space = {"x": Float(-5, 5), "y": Float(-5, 5)}
    rough = jaxbo.minimize(evaluate_rippled_quadratic, space, sampler=jaxbo.Random(), trials=30)
    close = jaxbo.minimize(evaluate_rippled_quadratic, space, earlier=rough, trials=30)
    near = {name: Float(value - 0.05, value + 0.05) for name, value in close.best_params.items()}
    fine = jaxbo.minimize(evaluate_rippled_quadratic, near, sampler=jaxbo.Grid(), earlier=close, trials=49)
    print(rough, close, fine, sep="\n")
