import math
import pickle

import numpy as np
import pytest

from jaxbo import Int, Problem, Random, Study
from jaxbo.core.trials import DONE, EMPTY, FAILED, PENDING


def test_tell_accepts_any_order_and_unpickled_trials(problem):
    study = Study(problem, trials=30)
    trials = [study.ask() for _ in range(4)]
    study.tell(pickle.loads(pickle.dumps(trials[2])), 1.5)
    study.tell(trials[0], MemoryError("too big"))
    study.tell(trials[3], math.inf)
    table = study.result().trials
    assert table.status.tolist() == ["failed", "pending", "done", "failed"]
    assert table.failure[[0, 3]].tolist() == ["MemoryError: too big", "the objective returned inf"]
    assert study.result().best_params == study.result().recommended == trials[2].params


def test_invalid_tell_raises_and_leaves_study_unchanged(problem):
    study = Study(problem, trials=30)
    trial = study.ask()
    for value, message in [(None, "must return a number"), ("1", "must return a number"), ({"a": 1}, "goal")]:
        with pytest.raises(ValueError, match=message):
            study.tell(trial, value)
    with pytest.raises(ValueError, match="this study"):
        study.tell(Study(problem, trials=30).ask(), 1.0)
    study.tell(trial, 2.0)
    with pytest.raises(ValueError, match="already"):
        study.tell(trial, 1.0)
    assert study.result().best_value == 2.0


@pytest.mark.parametrize("params", [{}, {"a": 1, "b": 1}, {"a": 10}, {"a": 1.5}, {"a": math.nan}, {"a": "1"}])
def test_add_rejects_params_outside_space(params):
    study = Study(Problem({"a": Int(1, 9)}, minimize="value"))
    with pytest.raises(ValueError, match=r"keys among|has no 'a'|is outside"):
        study.add(params, 0.0)
    assert study.result().trials.empty


@pytest.mark.parametrize("option", [{"seed": -1}, {"seed": 0.5}, {"trials": 0}, {"sampler": Random}])
def test_invalid_option_raises_with_its_name(problem, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Study(problem, **option)


def test_result_keeps_exact_params_and_excludes_later_trials(problem):
    study = Study(problem)
    with pytest.raises(ValueError, match="no trial has succeeded"):
        _ = study.result().best_value
    study.add({"y": 0.1, "x": 1 / 3}, 0.7)
    before = study.result()
    study.add({"x": 0.5, "y": 0.5}, 0.1)
    assert (before.best_params, before.best_value, len(before.trials)) == ({"x": 1 / 3, "y": 0.1}, 0.7, 1)


def test_result_table_is_unchanged_by_later_tell_or_add(square):
    study = Study(Problem(square, maximize="gain", minimize="risk", at_most={"size": 5}), sampler=Random())
    trials = study.ask_all([{"x": x / 4, "y": 1} for x in range(3)])
    before = study.result()
    study.tell(trials[2], {"gain": 1, "risk": 2, "size": 3})
    study.add({"x": 1, "y": 0}, {"gain": 4, "risk": 5, "size": 9})
    study.tell(trials[0], OSError())
    table = study.result().table.take_rows(slice(5))
    assert table.status.tolist() == [FAILED, PENDING, DONE, DONE, EMPTY]
    assert table.points[:4, 0].tolist() == [0, 0.25, 0.5, 1]
    assert (table.goals[2:4].tolist(), table.slacks[2:4].tolist()) == ([[1, -2], [4, -5]], [[2], [-4]])
    assert before.table.status[:4].tolist() == [PENDING] * 3 + [EMPTY]
    assert not before.table.points[3].any()
    assert before.trials[["gain", "risk", "failure"]].isna().to_numpy().tolist() == [[True] * 3] * 3


def test_result_read_after_table_growth_equals_result_read_immediately(square):
    study = Study(Problem(square, maximize="gain", minimize="risk", at_most={"size": 5}), sampler=Random())
    pending, pairs = [], []
    for number in range(300):
        pending.append(study.ask())
        if number % 3:
            study.tell(pending.pop(number % 2 - 1), {"gain": number, "risk": number % 7, "size": number % 9})
        pairs.append((study.result().table, study.result()))
    for eager_table, result in pairs:
        np.testing.assert_equal(tuple(result.table), tuple(eager_table))
    assert pairs[10][1].trials.gain.notna().sum() == 7
