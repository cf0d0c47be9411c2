"""Resuming a journal with another objective, after an outage, and with options that the objective changes."""

import os
import random
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import CubicSpline

from jaxbo import Choice, Float, Random, minimize, read_journal

OFFSET = 0.0


def read_offset():
    return OFFSET


@dataclass
class ShiftedObjective:
    offset: float
    call_count: int = 0

    def __call__(self, p):
        self.call_count += 1
        return p["x"] + self.offset


@pytest.fixture
def run_search(square, tmp_path):
    return partial(minimize, space=square, sampler=Random(), journal=tmp_path / "study.jsonl")


@pytest.mark.parametrize(
    "kind",
    [
        *("code", "closure", "global", "partial", "attribute", "array", "frame", "file", "jit"),
        *("updated_dict", "field", "unpacked_fields", "spline", "index", "list", "environment"),
    ],
)
def test_changed_objective_is_rejected(run_search, kind, monkeypatch, tmp_path):
    def create_objective(offset):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        array, frame, path = np.full(3, offset), pd.DataFrame({"a": [offset]}), str(tmp_path / "offset.txt")
        Path(path).write_text(str(offset))
        monkeypatch.setenv("TEST_OFFSET", str(offset))
        config, args = {"offset": offset}, Namespace(offset=offset)
        spline, series = CubicSpline([0, 1], [offset, 2]), pd.Series([0], [offset])
        numbers = [0, offset] + [0] * 2000
        return {
            "updated_dict": lambda p: config.update(p) or config["x"] + config["offset"],
            "field": lambda p: p["x"] + args.offset,
            "unpacked_fields": lambda p: ShiftedObjective(**vars(args))(p),
            "spline": lambda p: float(spline(p["x"])),
            "index": lambda p: p["x"] + series.idxmax(),
            "list": lambda p: p["x"] + sum(numbers),
            "environment": lambda p: p["x"] + float(os.environ["TEST_OFFSET"]),
            "code": (lambda p: p["x"] + (p["x"] > 0.5)) if offset else (lambda p: p["x"]),
            "closure": lambda p: p["x"] + offset,
            "global": lambda p: p["x"] + read_offset(),
            "partial": partial(lambda p, shift: p["x"] + shift, shift=offset),
            "attribute": ShiftedObjective(offset),
            "array": lambda p: p["x"] + array[0],
            "frame": lambda p: p["x"] + frame.a[0],
            "file": lambda p: p["x"] + float(Path(path).read_text()),
            "jit": jax.jit(lambda p: p["x"] + offset),
        }[kind]

    before = run_search(create_objective(0.0), trials=8)
    assert run_search(create_objective(0.0), trials=8).best_value == before.best_value
    with pytest.raises(ValueError, match=r"different objective.*check_objective=False"):
        run_search(create_objective(1.0), trials=8)
    assert len(run_search(create_objective(1.0), trials=9, check_objective=False).trials) == 9


def test_journal_resumes_after_state_change_or_equivalent_code_change(run_search):
    run_search(ShiftedObjective(0.0), trials=4)
    run_search(objective := ShiftedObjective(0.0, call_count=100), trials=6)
    assert objective.call_count == 102
    assert len(run_search(lambda p: p["x"], trials=8).trials) == 8


def test_noisy_objective_resumes_after_unread_field_changes(run_search):
    args, config = Namespace(offset=1, trials=4), {"offset": 1, "trials": 4}
    for trial_count in (4, 6):
        args.trials = config["trials"] = trial_count
        result = run_search(lambda p: args.offset + config["offset"] + random.random(), trials=trial_count)
    assert len(result.trials) == 6


def test_noisy_objective_resumes_after_early_stop_with_state_of_later_trial(run_search):
    checkpoints = []

    def evaluate_params(p, trial):
        checkpoints.extend([p] * (trial.number == 2))
        return random.random()

    run_search(evaluate_params, trials=8, callback=lambda result: len(result.trials) == 4)
    assert len(run_search(evaluate_params, trials=8).trials) == 8


def test_reordered_lambda_options_are_rejected(run_search):
    def search_options(options):
        return run_search(
            lambda p: p["config"](p["x"]), space={"config": Choice(options), "x": Float(0, 1)}, trials=4
        )

    search_options(options := [lambda x: x, lambda x: -x])
    with pytest.raises(ValueError, match="options > config has changed"):
        search_options(options[::-1])


@pytest.mark.parametrize(
    ("success_count", "options"),
    [(5, {}), (0, {}), (58, {}), (5, {"batch": 4}), (5, {"batch": 2, "executor": ThreadPoolExecutor(2)})],
)
def test_outage_stops_search_and_resuming_runs_its_trials(run_search, success_count, options):
    calls, limit = [], [success_count]

    def evaluate_params(p):
        calls.append(p)
        if len(calls) > limit[0]:
            raise ConnectionError("no route")
        return p["x"]

    with pytest.raises(ConnectionError):
        run_search(evaluate_params, trials=60, **options)
    assert len(calls) <= success_count + 10
    assert "failed" not in set(read_journal(run_search.keywords["journal"]).trials.status)
    limit[0] = np.inf
    assert run_search(evaluate_params, trials=60, **options).trials.status.tolist() == ["done"] * 60


@pytest.mark.parametrize("options", [{}, {"executor": ThreadPoolExecutor(1)}])
def test_streak_of_exceptions_that_depend_on_params_does_not_stop_search(run_search, options):
    first = [{"x": x, "y": 0} for x in np.linspace(0, 1, 21)]
    trials = run_search(lambda p: 1 / (p["x"] < 0.5), trials=30, first=first, **options).trials
    assert (len(trials), (trials.status == "failed").tolist()) == (30, (trials.x >= 0.5).tolist())


def test_intermittent_error_in_last_trial_does_not_discard_result(run_search):
    calls = []

    def evaluate_params(p):
        calls.append(p)
        if len(calls) in (2, 5, 7, 10, 11):
            raise ConnectionError("reset")
        return p["x"]

    assert (run_search(evaluate_params, trials=10, journal=None).trials.status == "failed").sum() == 4
    assert len(calls) == 10
    calls.clear()
    assert (run_search(evaluate_params, trials=10).trials.status == "failed").sum() == 4
    assert run_search(evaluate_params, trials=10).trials.status[9] == "done"


def test_error_from_repeating_trial_is_not_outage(run_search, tmp_path):
    def evaluate_params(p, trial):
        (tmp_path / str(trial.number)).mkdir()
        return 1 / (trial.number < 10)

    assert len(run_search(evaluate_params, trials=20).trials) == 20


def test_estimator_options_are_not_mutated(run_search):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import Pipeline
    from sklearn.svm import SVC

    space = {"model": Choice([SVC(), LogisticRegression()]), "model__C": Float(0.1, 10)}
    pipeline = Pipeline([("model", SVC())])

    def evaluate_params(p):
        return abs(pipeline.set_params(**p)["model"].C - 3)

    for trials in (10, 15):
        result = run_search(evaluate_params, space=space, trials=trials)
        assert abs(result.best_params["model"].C - 3) == result.best_value
        pipeline.set_params(**result.best_params)
    assert [option.C for option in space["model"].options] == [SVC().C, LogisticRegression().C]
    assert (
        run_search(
            evaluate_params, space=space, first=[result.best_params], trials=1, journal=None
        ).best_value
        == result.best_value
    )


@pytest.mark.parametrize("options", [{"batch": 4}, {"executor": ThreadPoolExecutor(1)}])
def test_changes_to_options_do_not_reach_other_trials(run_search, options):
    space = {"config": Choice([{"layers": [8], "name": "a"}, ShiftedObjective(1.0)]), "x": Float(0, 1)}

    def evaluate_params(p):
        if isinstance(config := p["config"], ShiftedObjective):
            config.offset += 1
            return config.offset
        config["layers"].append(config.pop("name"))
        return len(config["layers"])

    for trials in (8, 12):
        assert (
            run_search(evaluate_params, space=space, trials=trials, **options).trials.value.tolist()
            == [2] * trials
        )
    assert space["config"].options == ({"layers": [8], "name": "a"}, ShiftedObjective(1.0))


def test_estimator_that_cannot_be_copied_is_restored_instead(run_search):
    class LockedEstimator:
        def __init__(self):
            self.lock, self.rate = threading.Lock(), 0

        def set_params(self, rate):
            self.rate += rate
            return self.rate

    space = {"config": Choice([LockedEstimator(), LockedEstimator()]), "x": Float(0, 1)}
    trials = run_search(lambda p: p["config"].set_params(p["x"]), space=space, trials=6).trials
    assert trials.value.tolist() == trials.x.tolist()


def test_option_is_not_restored_while_another_thread_uses_it(run_search):
    option, is_first_told = ShiftedObjective(0.0), threading.Event()
    barrier = threading.Barrier(2, timeout=10)

    def evaluate_params(p, trial):
        p["config"].offset = 1.0
        barrier.wait()
        assert trial.number == 0 or is_first_told.wait(10)
        return p["config"].offset

    with ThreadPoolExecutor(2) as pool:
        result = run_search(
            evaluate_params,
            space={"config": Choice([option, ShiftedObjective(2.0)]), "x": Float(0, 1)},
            first=[{"config": option, "x": x} for x in (0, 1)],
            trials=2,
            batch=2,
            executor=pool,
            callback=lambda result: is_first_told.set(),
        )
    assert (result.trials.value.tolist(), option.offset) == ([1, 1], 0)
