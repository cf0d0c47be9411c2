"""Tune a function of mixed parameters, with a rule between two of them and a region where it fails."""

import math

import jaxbo
from jaxbo import Float, Int

space = {"rate": Float(1e-5, 1, log=True), "warmup": Int(1, 50), "epochs": Int(5, 200, log=True)}


def compute_validation_loss(params: dict) -> float:
    """Stands in for training a model. Lowest at a rate of 0.003, 10 epochs of warm-up and 60 in all."""
    if params["rate"] > 0.1:
        raise FloatingPointError("training diverged")
    best = {"rate": 0.003, "warmup": 10, "epochs": 60}
    return 0.2 + 0.05 * sum(math.log(params[name] / best[name]) ** 2 for name in best)


if __name__ == "__main__":
    jaxbo.enable_cache()
    result = jaxbo.minimize(
        compute_validation_loss, space, where=lambda p: p["warmup"] < p["epochs"], trials=50
    )
    print(result)
    print(result.trials.nsmallest(5, "value"))
