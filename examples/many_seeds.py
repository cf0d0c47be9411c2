"""Sixteen whole searches in one compiled program."""

import jax
import jax.numpy as jnp

import jaxbo
from jaxbo import Float


def evaluate_six_hump_camel(p: dict) -> jax.Array:
    """The six-hump camel, lowest at -1.0316."""
    x, y = p["x"], p["y"]
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


if __name__ == "__main__":
    search = jaxbo.Search(jaxbo.Problem({"x": Float(-3, 3), "y": Float(-2, 2)}, minimize="value"), trials=40)
    keys = jax.random.split(jax.random.key(0), 16)
    # On a CPU one search after another is faster than vmap, whose loops all wait for the slowest.
    best = jax.lax.map(lambda key: search.best(search.run(key, evaluate_six_hump_camel)).value, keys)
    print("Quartiles of the best value:", jnp.quantile(best, jnp.array([0.25, 0.5, 0.75])))
