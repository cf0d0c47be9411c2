import io

import numpy as np
import pandas as pd
import pytest

import jaxbo
from jaxbo import Choice, Float

RANDOM = {"sampler": jaxbo.Random()}


def test_first_params_run_first_and_count_towards_trials(square, bowl):
    points = [{"x": 0.3, "y": 0.6}, {"x": 1.0, "y": 0.0}]
    trials = jaxbo.minimize(bowl, square, first=points, trials=5, **RANDOM).trials
    assert (trials[["x", "y"]][:2].to_dict("records"), len(trials)) == (points, 5)


def test_bayes_improves_on_earlier_random_trials(square, bowl):
    previous = jaxbo.minimize(bowl, square, trials=20, **RANDOM)
    result = jaxbo.minimize(bowl, square, earlier=previous, trials=4)
    pd.testing.assert_frame_equal(result.trials[:20], previous.trials, check_dtype=False)
    assert len(result.trials) == 24
    assert result.best_value < previous.best_value / 10


def test_csv_round_trip_keeps_failures_and_inactive_parameters():
    space = {"kind": Choice(["a", "b"]), "x": Float(0, 1, when={"kind": "a"}), "y": Float(0, 1)}
    previous = jaxbo.minimize(lambda p: p["y"] / (p["y"] < 0.7), space, trials=20, **RANDOM).trials
    saved = pd.read_csv(io.StringIO(previous.to_csv()))
    assert set(saved.status) == {"done", "failed"}
    reloaded = jaxbo.minimize(lambda p: p["y"], space, earlier=saved, trials=1, **RANDOM).trials
    pd.testing.assert_frame_equal(reloaded[:20], previous, check_dtype=False)


@pytest.mark.parametrize("dtype", [object, "Float64"])
def test_outcomes_are_read_from_object_and_nullable_columns(square, dtype):
    table = pd.DataFrame({"x": 0.5, "y": 0.5, "value": [2, None, 1], "ok": [True, True, False]})
    study = jaxbo.Study(jaxbo.Problem(square, minimize="value", at_least={"ok": 1}), **RANDOM)
    study.add_all(table.astype({"value": dtype}))
    assert study.result().trials.status.tolist() == ["done", "failed", "done"]
    assert study.result().best_value == 2
    with pytest.raises(ValueError, match="got 'low' for 'value'"):
        study.add_all(table.assign(value="low"))


def test_earlier_trials_outside_space_or_constraint_are_skipped(square, bowl):
    previous = jaxbo.minimize(bowl, square, trials=40, **RANDOM)
    subspace = {"x": Float(0.5, 1), "y": Float(0, 1)}
    trials = jaxbo.minimize(
        bowl, subspace, where=lambda p: p["y"] < 0.5, earlier=previous, trials=1, **RANDOM
    ).trials
    assert trials.value[:-1].tolist() == previous.trials.query("x >= 0.5 and y < 0.5").value.tolist()


@pytest.mark.filterwarnings("ignore:the trials in earlier are ignored")
def test_earlier_trial_at_low_budget_is_never_best(square, bowl):
    sampler = jaxbo.Hyperband(jaxbo.Random(), min_budget=1, max_budget=9)
    previous = jaxbo.minimize(lambda p, budget: bowl(p) + budget, square, sampler=sampler, trials=13)
    for earlier in (previous, previous.trials):
        assert (
            jaxbo.minimize(lambda p: bowl(p) + 9, square, earlier=earlier, trials=2, **RANDOM).best_value >= 9
        )


def test_earlier_table_with_missing_column_is_rejected(square, bowl):
    with pytest.raises(ValueError, match="must have a column 'y'"):
        jaxbo.minimize(bowl, square, earlier=pd.DataFrame({"x": [0.5], "value": [1.0]}))


def test_value_column_equals_goal_after_warm_start(square, bowl):
    problem = jaxbo.Problem(square, minimize="loss")
    previous = jaxbo.optimize(bowl, problem, trials=3, **RANDOM)
    table = jaxbo.optimize(bowl, problem, earlier=previous, trials=3, **RANDOM).trials
    assert table.value.tolist() == table.loss.tolist()


def test_earlier_result_with_opposite_goal_or_extra_parameter_is_rejected(square, bowl):
    previous = jaxbo.minimize(bowl, square, trials=3, **RANDOM)
    with pytest.raises(ValueError, match="opposite direction"):
        jaxbo.maximize(lambda p: -bowl(p), square, earlier=previous, **RANDOM)
    with pytest.raises(ValueError, match="depends on the parameter 'y'"):
        jaxbo.minimize(lambda p: p["x"], {"x": square["x"]}, earlier=previous, **RANDOM)
    assert len(jaxbo.maximize(bowl, square, earlier=previous.trials, trials=1, **RANDOM).trials) == 4


def test_csv_options_are_parsed_and_unusable_table_warns():
    space = {"depth": Choice([None, 3]), "layers": Choice([(8,), (8, 8)])}
    previous = jaxbo.minimize(lambda p: 1.0, space, **RANDOM).trials
    saved = pd.read_csv(io.StringIO(previous.to_csv()))
    study = jaxbo.Study(jaxbo.Problem(space, minimize="value"), **RANDOM)
    assert study.add_all(saved) == 4
    with pytest.warns(UserWarning, match="none of the 4 .* depth=7"):
        study.add_all(saved.assign(depth=7))


def test_user_params_are_checked_against_constraint_without_rounding():
    space = {"x": Float(1e-3, 7, log=True)}
    for bound in (0.01, 0.1, 0.3):
        problem = jaxbo.Problem(space, minimize="value", where=lambda p, bound=bound: p["x"] <= bound)
        study = jaxbo.Study(problem, **RANDOM)
        study.add({"x": bound}, 1.0)
    for submit_params in (
        lambda params: study.add(params, 0.0),
        study.ask,
        lambda params: jaxbo.optimize(pytest.fail, problem, first=[{"x": 0.1}, params], **RANDOM),
    ):
        with pytest.raises(ValueError, match="violates where"):
            submit_params({"x": 0.31})


def test_first_params_respect_batch_size_and_stopping_rules(square, bowl):
    points = pd.DataFrame({"x": [0.0, 0.1, 0.3, 0.9, 1.0], "y": 0.6})
    result = jaxbo.minimize(bowl, square, first=points, batch=2, target=0, **RANDOM)
    assert result.trials.status.tolist() == ["done"] * 4


def test_constraint_on_user_params_handles_options_arrays_and_inactive_parameters():
    space = {"kind": Choice(["a", None]), "x": Float(0, 1, when={"kind": "a"}), "w": Float(0, 1, shape=(2,))}
    problem = jaxbo.Problem(
        space, minimize="value", where=lambda p: (p["x"] < 0.2) & ((p["kind"] == "a") | (p["w"].sum() < 1))
    )
    study = jaxbo.Study(problem, **RANDOM)
    study.add({"kind": None, "w": [0.1, 0.1]}, 1.0)
    for params in ({"kind": None, "w": [0.5, 0.5]}, {"kind": "a", "x": 0.2, "w": [0.1, 0.1]}):
        with pytest.raises(ValueError, match="violates where"):
            study.add(params, 0.0)


@pytest.mark.parametrize("form", ["result", "table", "csv"])
def test_values_of_another_objective_are_never_best(square, form):
    previous = jaxbo.minimize(lambda p: (p["x"] - 0.3) ** 2, square, trials=15)
    earlier = {
        "result": previous,
        "table": previous.trials,
        "csv": pd.read_csv(io.StringIO(previous.trials.to_csv())),
    }
    with pytest.warns(UserWarning, match="different objective"):
        result = jaxbo.minimize(lambda p: (p["x"] - 0.6) ** 2 + 0.5, square, earlier=earlier[form], trials=20)
    assert (result.best_value, len(result.trials)) == (pytest.approx(0.5, abs=1e-4), 20)
    assert result.best_params["x"] == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_saved_table_of_same_objective_is_kept_and_checking_it_counts_as_trials(square, bowl, noise):
    generator, calls = np.random.default_rng(0), []

    def evaluate_params(p):
        calls.append(p)
        return bowl(p) + noise * generator.normal()

    saved = pd.read_csv(
        io.StringIO(jaxbo.minimize(evaluate_params, square, trials=20, **RANDOM).trials.to_csv())
    )
    result = jaxbo.minimize(evaluate_params, square, earlier=saved, trials=10, **RANDOM)
    assert len(result.trials) == len(calls) == 30


def test_values_at_another_budget_of_same_objective_are_never_best(square, bowl):
    def evaluate_params(p, budget=100):
        return bowl(p) + budget

    sampler = jaxbo.Hyperband(jaxbo.Random(), min_budget=1, max_budget=9)
    previous = jaxbo.minimize(evaluate_params, square, sampler=sampler, trials=13)
    with pytest.warns(UserWarning, match="different objective"):
        assert jaxbo.minimize(evaluate_params, square, earlier=previous, trials=2, **RANDOM).best_value >= 100
