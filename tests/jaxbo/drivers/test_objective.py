import numpy as np
import pandas as pd
import pytest

import jaxbo
from jaxbo import Choice, Float

RANDOM = {"sampler": jaxbo.Random(), "batch": 4, "trials": 10}


@pytest.mark.parametrize(
    "convert_output", [np.asarray, list, lambda x: {"value": x}, lambda x: pd.DataFrame({"value": x})]
)
def test_vectorized_objective_gives_same_trials_in_fewer_calls(square, bowl, convert_output):
    sizes = []

    def evaluate_batch(p):
        sizes.append(len(p["x"]))
        return convert_output(bowl(p))

    vectorized_trials = jaxbo.minimize(evaluate_batch, square, vectorized=True, **RANDOM).trials
    pd.testing.assert_frame_equal(vectorized_trials, jaxbo.minimize(bowl, square, **RANDOM).trials)
    assert sizes == [4, 4, 2]


def test_vectorized_params_contain_options_arrays_and_defaults():
    space = {"kind": Choice(["a", None]), "x": Float(2, 4, when={"kind": "a"}), "w": Float(0, 1, shape=(3,))}
    trials = jaxbo.minimize(lambda p: p["x"] + p["w"].sum(axis=1), space, vectorized=True, **RANDOM).trials
    assert trials.value.tolist() == pytest.approx((trials.x.fillna(3) + trials.w.map(np.sum)).tolist())
    assert trials.x.isna().any()


def test_vectorized_output_of_wrong_length_raises(square):
    with pytest.raises(ValueError, match="a value for each of 4 trials"):
        jaxbo.minimize(lambda p: p["x"].sum(), square, vectorized=True, **RANDOM)


def test_best_trial_satisfies_outcome_limits(square):
    problem = jaxbo.Problem(square, maximize="gain", at_least={"low": 0.3}, at_most={"gain": 0.8})
    result = jaxbo.optimize(lambda p: {"gain": p["x"], "low": p["y"]}, problem, **RANDOM)
    assert result.trials.feasible.equals((result.trials.x <= 0.8) & (result.trials.y >= 0.3))
    assert result.best_value == result.trials.query("feasible").x.max() < result.trials.x.max()
    with pytest.raises(ValueError, match="no trial has met the limits"):
        print(jaxbo.optimize(lambda p: {"gain": 0, "low": 0}, problem, **RANDOM).best_params)
    with pytest.raises(ValueError, match="without 'low'"):
        jaxbo.optimize(lambda p: 1.0, problem, **RANDOM)


def test_importances_match_variance_fractions(square):
    importances = jaxbo.minimize(
        lambda p: p["y"] + 0.1 * p["x"], square, **RANDOM | {"trials": 20}
    ).importances
    assert importances == pytest.approx({"x": 0.01, "y": 0.99}, abs=0.05)
