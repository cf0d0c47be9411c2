"""Nearly all studies here have two floats, so they share one compiled program."""

import importlib
import logging
import math
import pickle
import subprocess
import sys
from contextlib import ExitStack
from itertools import combinations

import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState, create_trial

import jaxbo
from jaxbo.optuna import JaxboSampler

SPACE = {"x": FloatDistribution(-5, 5), "rate": FloatDistribution(1e-6, 1e4, log=True)}


def convert_to_coordinates(params):
    return params["x"], math.log10(params["rate"])


def evaluate_quadratic(trial):
    """Return zero at x = 2 and rate = 0.01. The best of 25 random points is about 1."""
    trial.suggest_float("x", -5, 5), trial.suggest_float("rate", 1e-6, 1e4, log=True)
    return math.dist(convert_to_coordinates(trial.params), (2, -2)) ** 2


def create_study(sampler=None, **settings):
    return optuna.create_study(sampler=sampler or JaxboSampler(seed=0), **settings)


def run_study(evaluate_trial=evaluate_quadratic, trials=25, sampler=None, **settings):
    study = create_study(sampler, **settings)
    study.optimize(evaluate_trial, trials)
    return study


def compute_min_distance(trials):
    return min(
        math.dist(*pair)
        for pair in combinations([convert_to_coordinates(trial.params) for trial in trials], 2)
    )


def get_model_trials(study):
    """Return the trials of the jaxbo study behind the next suggestion, without that suggestion."""
    study.ask(SPACE)
    return study.sampler._studies[study].adapter._study.result().trials[:-1]


def test_shared_sampler_gives_equal_trials_for_minimized_and_maximized_study():
    sampler = JaxboSampler(seed=0)
    minimized, maximized = (
        create_study(sampler, direction=direction, study_name="same")
        for direction in ("minimize", "maximize")
    )
    for _ in range(25):
        minimized.optimize(evaluate_quadratic, 1)
        maximized.optimize(lambda trial: -evaluate_quadratic(trial), 1)
    assert minimized.best_value == -maximized.best_value < 0.02
    assert [trial.params for trial in minimized.trials] == [trial.params for trial in run_study().trials]
    assert run_study(trials=1, sampler=JaxboSampler(seed=1)).trials[0].params != minimized.trials[0].params


def test_different_names_and_ranges_do_not_recompile(compilations):
    run_study(trials=11)
    compilations.clear()

    def evaluate_trial(trial):
        trial.suggest_int("constant", 3, 3)
        return (trial.suggest_float("value", 0, 9) - 4) ** 2 + trial.suggest_float("status", 1, 2, log=True)

    assert run_study(evaluate_trial).best_value < 1.01
    assert not compilations


def test_each_trial_is_told_once_with_abandoned_trial_and_hyperband_pruner(monkeypatch):
    study, told, tell = create_study(pruner=optuna.pruners.HyperbandPruner(1, 9)), [], jaxbo.Study.tell
    monkeypatch.setattr(jaxbo.Study, "tell", lambda *arguments: (told.append(arguments), tell(*arguments)))
    study.ask(SPACE)
    for _ in range(31):
        trial = study.ask()
        trial.report(0.0, 1)
        trial.should_prune()
        study.tell(trial, evaluate_quadratic(trial))
    assert len(told) == 30


def test_model_receives_added_enqueued_failed_pruned_infinite_and_running_trials():
    study = create_study(JaxboSampler(seed=0, n_startup_trials=2))
    for x, value in [(-5, 3.0), (-4, 1.0), (-3, math.inf), (-2, -math.inf)]:
        study.add_trial(create_trial(params={"x": x, "rate": 1.0}, distributions=SPACE, value=value))
    for x, state in [(-1, TrialState.FAIL), (0, TrialState.PRUNED)]:
        study.enqueue_trial({"x": x, "rate": 1.0})
        (trial := study.ask(SPACE)).report(-9.0, 0)
        study.tell(trial, state=state)
    study.enqueue_trial({"x": 99, "rate": 1.0})
    with pytest.warns(UserWarning, match="out of range"):
        study.tell(study.ask(SPACE), -50.0)
    study.tell(study.ask(), state=TrialState.FAIL)
    study.enqueue_trial({"x": 1, "rate": 1.0})
    study.ask(SPACE)
    model_trials = get_model_trials(study)
    assert model_trials.x1.tolist() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    assert model_trials.status.tolist() == ["done", "done", "failed", "done", "failed", "failed", "pending"]
    assert model_trials.value.dropna().tolist() == [3, 1, -50]


def test_partially_enqueued_trial_replaces_its_unused_proposal():
    study = run_study(trials=12)
    study.enqueue_trial({"x": -4.0})
    study.optimize(evaluate_quadratic, 4)
    model_trials = get_model_trials(study)
    assert (10 * model_trials.x1 - 5).tolist() == pytest.approx(
        [trial.params["x"] for trial in study.trials[:-1]]
    )
    assert model_trials.value.tolist() == [trial.value for trial in study.trials[:-1]]


def test_trial_pruned_before_all_parameters_are_sampled_counts_as_failed():
    study = run_study(trials=10)
    x = (trial := study.ask()).suggest_float("x", -5, 5)
    study.tell(trial, state=TrialState.PRUNED)
    last = get_model_trials(study).iloc[-1]
    assert (10 * last.x1 - 5, last.status) == (pytest.approx(x), "failed")


@pytest.mark.parametrize("sign", [1, -1])
def test_pruned_trial_value_is_estimated_from_intermediate_values(sign):
    study = create_study(
        JaxboSampler(seed=0, n_startup_trials=5), direction="minimize" if sign > 0 else "maximize"
    )
    # The second report is twice the final value, plus ten.
    for x, (report, value) in enumerate([(12, 1), (16, 3), (24, None), (0, None), (math.nan, None)]):
        trial = create_trial(
            state=TrialState.COMPLETE if value else TrialState.PRUNED,
            params={"x": x, "rate": 1.0},
            distributions=SPACE,
            value=value and sign * value,
            intermediate_values={0: 99.0, 1: sign * report},
        )
        study.add_trial(trial)
    assert get_model_trials(study).value.tolist() == pytest.approx([1, 3, 7, 1, math.nan], nan_ok=True)


def test_conditional_parameters_use_independent_sampler(monkeypatch):
    def evaluate_trial(trial):
        value = evaluate_quadratic(trial)
        return value + trial.suggest_int("extra", 0, 99) * 1e-6 if trial.number % 2 else value

    class ConstantSampler(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            return 7 if name == "extra" else super().sample_independent(study, trial, name, distribution)

    warned = []
    monkeypatch.setattr(logging.getLogger("optuna.jaxbo"), "warning", lambda _, name: warned.append(name))
    study = run_study(evaluate_trial, sampler=JaxboSampler(seed=0, independent_sampler=ConstantSampler(0)))
    assert study.best_value < 0.05
    study.enqueue_trial({"x": 0.0, "rate": 1.0})
    study.optimize(evaluate_trial, 1)
    assert [trial.params["extra"] for trial in study.trials[1::2]] == [7] * 13
    assert warned == ["extra"]


def test_interrupted_suggestion_leaves_model_consistent(monkeypatch):
    def tell_then_interrupt(*arguments, tell=jaxbo.Study.tell):
        tell(*arguments)
        raise KeyboardInterrupt

    study = run_study(trials=11)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(jaxbo.Study, "tell", tell_then_interrupt)
        study.optimize(evaluate_quadratic, 1)
    assert get_model_trials(study).value.tolist() == [trial.value for trial in study.trials[:11]]


def test_concurrent_threads_get_distinct_points_and_all_results_are_told():
    study = create_study()
    study.optimize(evaluate_quadratic, 24, n_jobs=4)
    assert compute_min_distance(study.trials) > 0
    values = sorted(trial.value for trial in study.trials)
    assert sorted(get_model_trials(study).value.dropna()) == values


def test_four_pending_trials_converge_across_pickle_round_trip():
    study = create_study()
    for number in range(35):
        study.ask(SPACE)
        if number >= 3:
            oldest = study.trials[number - 3]
            study.tell(oldest.number, evaluate_quadratic(oldest))
        if number == 16:
            study = pickle.loads(pickle.dumps(study))
    assert study.best_value < 0.1
    assert compute_min_distance(study.trials) > 0


@pytest.mark.parametrize("kind", ["database", "journal"])
def test_simultaneous_workers_with_same_seed_get_distinct_points(kind, tmp_path):
    def load_study():
        path = str(tmp_path / kind)
        journal = kind == "journal"
        storage = optuna.storages.JournalStorage(JournalFileBackend(path)) if journal else f"sqlite:///{path}"
        return create_study(storage=storage, study_name="shared", load_if_exists=True)

    workers = [load_study() for _ in range(3)]
    for study in workers:
        study.optimize(evaluate_quadratic, 4)
    assert compute_min_distance(workers[0].trials) > 0.01
    trials = [study.ask() for study in workers]
    assert all(trial.relative_params for trial in trials)  # Chosen, and not yet in the storage.
    for trial in trials:
        evaluate_quadratic(trial)
    assert compute_min_distance(trials) > 0.01


@pytest.mark.slow
def test_processes_sharing_storage_get_distinct_points(tmp_path):
    script = """if True:
        import optuna, sys
        from jaxbo.optuna import JaxboSampler
        study = optuna.load_study(study_name="s", storage=sys.argv[1], sampler=JaxboSampler(seed=0))

        def objective(trial):
            value = sum((trial.suggest_float(x, -5, 5) - 1) ** 2 for x in "ab")
            input("running\\n")
            return value

        study.optimize(objective, 15)
    """
    study = optuna.create_study(study_name="s", storage=(storage := f"sqlite:///{tmp_path}/db"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with ExitStack() as stack:
        workers = []
        # They take turns, so each asks while the other has a trial running.
        for turn in range(32):
            if turn < 2:
                workers += [
                    stack.enter_context(subprocess.Popen([sys.executable, "-c", script, storage], **pipes))
                ]
            else:
                workers[turn % 2].stdin.write(b"\n")
            workers[turn % 2].stdout.readline()
    assert [load_study.returncode for load_study in workers] == [0, 0]
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 30
    assert study.best_value < 0.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`constraints_func`")
@pytest.mark.parametrize("by_function", [False, True])
def test_best_trial_satisfies_constraints(by_function):
    def evaluate_trial(trial):
        value = evaluate_quadratic(trial)
        if not by_function:
            trial.set_constraint("left", trial.params["x"])
        return value

    sampler = JaxboSampler(seed=0, constraints_func=(lambda t: [t.params["x"]]) if by_function else None)
    assert 4 <= run_study(evaluate_trial, 30, sampler).best_value < 4.2


@pytest.mark.slow
def test_multiple_objectives_respect_their_directions():
    def evaluate_trial(trial):
        return evaluate_quadratic(trial), -(math.dist(convert_to_coordinates(trial.params), (-2, -2)) ** 2)

    late = run_study(evaluate_trial, 30, directions=["minimize", "maximize"]).trials[15:]
    # The front is the line between the two optima.
    front = [
        x
        for x, y in (convert_to_coordinates(trial.params) for trial in late)
        if abs(x) < 2.5 and abs(y + 2) < 1
    ]
    assert len(front) > 7
    assert min(front) < -0.5 < 0.5 < max(front)


@pytest.mark.slow
def test_exhausted_space_repeats_best_point():
    sampler = JaxboSampler(seed=0, n_startup_trials=2)
    study = run_study(lambda trial: "bac".index(trial.suggest_categorical("x", [*"abc"])), 12, sampler)
    values = [trial.params["x"] for trial in study.trials]
    assert set(values) == {*"abc"}
    assert values.count("b") > 6


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": -1},
        {"n_startup_trials": 2.5},
        {"independent_sampler": jaxbo.TPE()},
        {"constraints_func": [0]},
    ],
)
def test_invalid_setting_error_names_the_argument(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        JaxboSampler(**setting)


@pytest.mark.parametrize("installed", [False, True])
def test_missing_or_outdated_optuna_raises_install_hint(installed, monkeypatch):
    monkeypatch.setattr(optuna, "__version__", "4.9.0")
    monkeypatch.setitem(sys.modules, "optuna", optuna if installed else None)
    monkeypatch.delitem(sys.modules, "jaxbo.optuna")
    with pytest.raises(ImportError, match="pip install"):
        importlib.import_module("jaxbo.optuna")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", ["BruteForceSampler", "GridSampler"])
def test_exhaustive_independent_sampler_visits_each_point_once(name):
    arguments = [{"a": [0, 1, 2], "b": [0, 1]}] if name == "GridSampler" else []
    sampler = JaxboSampler(seed=0, independent_sampler=getattr(optuna.samplers, name)(*arguments, seed=0))
    study = run_study(
        lambda trial: 2 * trial.suggest_int("a", 0, 2) + trial.suggest_int("b", 0, 1), 9, sampler
    )
    assert sorted(trial.value for trial in study.trials) == [0, 1, 2, 3, 4, 5]
