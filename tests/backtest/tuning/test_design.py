import numpy as np
import pandas as pd
import pytest

import backtest
import jaxbo
from backtest.strategies import sma_cross
from backtest.tuning.design import evaluate_table, sample_points
from backtest.tuning.record import trade_window
from jaxbo import Int
from tests.support.tuning import add_signal, build_funded_account, build_history, follow_signal, tune_cross


def test_design_covers_region_that_uniform_draws_miss():
    space = {"a": Int(1, 200), "b": Int(1, 200)}
    problem = jaxbo.Problem(space, maximize="value", where=lambda p: p["a"] + p["b"] <= 4)
    sets = map(problem.space.decode_values, sample_points(problem))
    assert sorted(x["a"] + x["b"] for x in sets) == [2, 3, 3, 4, 4, 4]


def test_design_returns_equal_those_of_record_with_all_costs(market):
    bars = add_signal(market[:500], np.resize([1.0, 1, -1], 500))
    history = build_history(follow_signal, bars, **build_funded_account(bars))
    record = trade_window(history, history.rows, {"size": 0.5})
    assert record.cost_fractions["closing"] > 0
    design = evaluate_table(history, pd.DataFrame({"size": [0.5]}))
    np.testing.assert_allclose(design.net_returns, [record.returns], atol=1e-14)


def test_invalid_and_idle_sets_are_left_out_of_design(market):
    sets = pd.DataFrame({"fast": [5, 0, 5, 50], "slow": [50, 50, 5000, 500]})
    assert len(evaluate_table(build_history(sma_cross, market), sets).net_returns) == 2


def test_ranges_narrowed_around_chance_winner_do_not_pass_on_noise():
    bars, free = backtest.synthetic_bars(1500, seed=6), backtest.Costs(0.0)
    space = {"fast": Int(10, 12), "slow": Int(20, 24)}
    tuned = tune_cross(bars, space=space, holdout=0, costs=free)
    assert tuned._design.test.p_value < 0.02
    assert (tuned.verdict.total_return > 0, tuned.verdict.edge) == (True, False)
    assert "Narrow ranges (fast, slow)" in str(tuned.verdict)


def test_narrow_ranges_pass_with_strong_edge(trending_market):
    assert tune_cross(trending_market, space={"fast": Int(4, 5), "slow": Int(36, 44)}).verdict.edge


def test_unread_label_column_is_not_a_range(market):
    sets = pd.DataFrame({"fast": [2, 30], "slow": [35, 400], "version": 3})
    assert evaluate_table(build_history(sma_cross, market), sets).ranges.selection_factor == pytest.approx(1)
