import jax
import jax.numpy as jnp
import numpy as np

from jaxbo import Choice, Float, Int, Problem, minimize
from jaxbo.core.trials import Trials
from jaxbo.samplers.bayes.maximizer import START_COUNT, maximize_utility


def test_maximizer_reaches_option_without_gradient_and_refits_floats():
    space = {"c": Choice(range(6)), "few": Int(0, 9), "many": Int(0, 999), "x": Float(0, 1)}
    problem = Problem(space, minimize="value")

    def compute_utility(points):
        p, xp = problem.space.decode_arrays(points), points.__array_namespace__()
        distance = (p["x"] - xp.where(p["c"] == 4, 0.8, 0.4)) ** 2 + (points[:, 2] - 0.7005) ** 2
        return 30.0 * (p["c"] == 4) - abs(p["few"] - 7) - 100 * distance

    maximize = jax.jit(lambda *arrays: maximize_utility(compute_utility, problem, *arrays, jnp.ones(4)))
    starts = np.tile([0.0, 0.0, 0.1, 0.1], (START_COUNT, 1))
    points, values = jax.device_get(maximize(Trials.create_empty(4, 4), starts))
    best = problem.space.decode_values(points[values.argmax()].astype(float))
    assert (best["c"], best["few"], best["many"], round(best["x"], 2)) == (4, 7, 700, 0.8)
    np.testing.assert_allclose(values, compute_utility(points), rtol=1e-5)


def test_trust_region_optimizes_three_relevant_parameters_among_hundred():
    def compute_loss(p):
        return np.sum((p["w"][[7, 40, 93]] - [0.2, 0.9, 0.7]) ** 2)

    assert minimize(compute_loss, {"w": Float(0, 1, shape=(100,))}, trials=60).best_value < 1e-3
