import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.strategies import sma_cross
from backtest.tuning.objective import Objective, select_pareto_point
from jaxbo.core.problem import Goal
from tests.support.tuning import tune_cross

GOALS = ["sharpe", "max_drawdown"]
OPTIONS = {"objective": GOALS, "choose": None, "trials": 16, "at_least": {"trades": 5}}


@pytest.fixture(scope="module")
def market_with_edge():
    return backtest.synthetic_bars(1500, seed=1, edge=0.15)


@pytest.fixture(scope="module")
def pareto_tuned(market_with_edge, tmp_path_factory):
    return tune_cross(market_with_edge, out=tmp_path_factory.mktemp("out"), **OPTIONS)


@pytest.mark.parametrize(
    ("points", "expected_index"),
    [
        ([(1.2, 0.30), (1.1, 0.22), (0.7, 0.20)], 1),
        ([(1.2, 0.30), (1.1, 0.22), (0.7, 0.20), (0.5, 0.05), (-1.0, 0.001)], 1),
        ([(0.7, 0.01), (1.2, 0.30)], 1),
        ([(-0.3, 0.01), (-0.2, 0.02), (-0.1, 0.30)], 2),
        ([(0.0, 0.1)], 0),
    ],
)
def test_pareto_selection_ignores_points_with_low_sharpe(points, expected_index):
    assert select_pareto_point(np.array(points) * [1, -1], np.array(points)[:, 0]) == expected_index


def test_pareto_front_equals_non_dominated_runs_on_training_bars(market_with_edge, pareto_tuned):
    param_sets = pareto_tuned.trials[["fast", "slow"]].to_dict("records")
    runs = [backtest.run(sma_cross, market_with_edge[:1200], params) for params in param_sets]
    table = pd.DataFrame([run.params | run.metrics for run in runs]).query("trades >= 5")
    goals = table[GOALS].to_numpy() * [1, -1]
    is_dominated = np.array([((goals >= x).all(axis=1) & (goals > x).any(axis=1)).any() for x in goals])
    expected = table[~is_dominated]
    assert len(expected) > 1
    assert pareto_tuned.pareto.index.tolist() == expected.index.tolist()
    assert pareto_tuned.pareto[GOALS].to_numpy() == pytest.approx(expected[GOALS].to_numpy())
    assert pareto_tuned.best_params in expected[["fast", "slow"]].to_dict("records")


def test_test_window_does_not_affect_selected_pareto_point(market_with_edge, pareto_tuned):
    bars, altered = market_with_edge, market_with_edge.copy()
    altered.iloc[800:] = bars.iloc[800:].to_numpy()[::-1] / bars.close.iloc[-1] * bars.close.iloc[800]
    folds = tune_cross(altered, **OPTIONS).walk_forward
    assert folds[["fast", "slow"]].equals(pareto_tuned.walk_forward[["fast", "slow"]])
    assert folds.sharpe[2] != pareto_tuned.walk_forward.sharpe[2]


def test_several_goals_support_diagnostics_replay_and_resuming(market_with_edge, pareto_tuned):
    expected = pareto_tuned.walk_forward[["in_sample_sharpe", "sharpe"]].mean()
    assert pareto_tuned.learning_curve.iloc[-1].tolist() == pytest.approx(expected.tolist())
    assert 0 <= pareto_tuned.checks.deflated_sharpe <= 1
    run = backtest.replay(pareto_tuned.folder / "winner.json", sma_cross, market_with_edge)
    assert run.metrics["sharpe"] == pytest.approx(pareto_tuned.in_sample_score)
    repeated = tune_cross(market_with_edge, out=pareto_tuned.folder.parent, **OPTIONS)
    assert repeated.verdict == pareto_tuned.verdict


def test_each_goal_takes_direction_of_its_metric():
    def compute_stability(returns):
        return -returns.std()

    objective = Objective.parse(["max_drawdown", "turnover", compute_stability])
    assert objective.weights == {"max_drawdown": -1}
    expected = Goal("compute_stability", 1), Goal("turnover", -1)
    assert objective.build_problem(sma_cross.space, None).goals[1:] == expected
