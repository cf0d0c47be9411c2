"""Limits and standard errors, as `Bayes` models them."""

import numpy as np
import pytest

from jaxbo import Study, optimize


def run_searches(problem, compute_value, count_trades, trial_count=35, seed_count=4):
    def compute_outcomes(p):
        return {"value": compute_value(p), "trades": count_trades(p), "error": 0}

    return [optimize(compute_outcomes, problem, trials=trial_count, seed=seed) for seed in range(seed_count)]


@pytest.mark.parametrize(
    "count_trades",
    [lambda p: 60 * p["x"], lambda p: int(30 * np.exp(16 * (p["x"] - 0.5)))],
    ids=["linear", "heavy-tailed count"],
)
def test_optimum_on_limit_is_found_and_recommended(limited_problem, bowl, count_trades):
    for result in run_searches(limited_problem, bowl, count_trades):
        assert result.best_value < 0.04 + 2e-3
        assert count_trades(result.recommended) >= 30
        assert bowl(result.recommended) < 0.04 + 3e-3


def test_binary_limit_is_approached_from_feasible_side(limited_problem):
    def count_trades(p):
        return 30.5 - float(p["x"] ** 2 + p["y"] ** 2 > 0.64)

    results = run_searches(limited_problem, lambda p: -(p["x"] + 2 * p["y"]), count_trades, 40, seed_count=3)
    regret = 0.8 * 5**0.5 + np.mean([result.best_value for result in results])
    assert regret < 0.009  # The mean regret of Optuna's GPSampler.


@pytest.mark.parametrize("is_constant", [False, True])
def test_tiny_feasible_region_is_found_from_infeasible_design(limited_problem, bowl, is_constant):
    def count_trades(p):  # It meets the limit on 0.3% of the square.
        return 31 - ((p["x"] - 0.8) ** 2 + (p["y"] - 0.15) ** 2) / 0.03**2

    for result in run_searches(limited_problem, lambda p: 0 if is_constant else bowl(p), count_trades, 30):
        assert not result.trials.feasible[:6].any()
        assert result.trials.feasible.any()


def test_infeasible_outliers_do_not_prevent_convergence(limited_problem, bowl):
    results = run_searches(
        limited_problem, lambda p: -1e12 if p["x"] > 0.85 else bowl(p), lambda p: 130 - 150 * p["x"]
    )
    assert np.median([result.best_value for result in results]) < 1e-3


@pytest.mark.parametrize(("error", "is_recommended"), [(0.0, True), (1.0, False)])
def test_high_score_is_recommended_only_with_small_standard_error(
    limited_problem, bowl, error, is_recommended
):
    study, outlier = Study(limited_problem, trials=26), {"x": 0.95, "y": 0.05}
    for x, y in np.random.default_rng(0).random((25, 2)) * [0.7, 1]:
        study.add({"x": x, "y": y}, {"value": bowl({"x": x, "y": y}), "trades": 40, "error": 0})
    study.add(outlier, {"value": -0.1, "trades": 40, "error": error})
    assert (study.result().recommended == outlier) == is_recommended


def test_outlier_with_huge_standard_error_does_not_flatten_other_scores(limited_problem, bowl):
    def compute_outcomes(p, trial):
        value, error = (-99999, 1e9) if trial.number == 3 else (bowl(p), 0.001)
        return {"value": value, "error": error, "trades": 40}

    assert bowl(optimize(compute_outcomes, limited_problem, trials=25).recommended) < 2e-3
