"""`Bayes` end to end: convergence, robustness, and its settings."""

import itertools
import math
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
from scipy.spatial.distance import pdist

from benchmarks.peaks import evaluate_peaks
from benchmarks.problems import TASKS
from jaxbo import Bayes, Choice, Embedded, Float, Hyperband, Int, Problem, Search, Sobol, Study, minimize
from jaxbo.acquisitions import EI, UCB, Thompson
from jaxbo.core.trials import DONE, Trials
from jaxbo.kernels import RBF, Custom, Fixed, Matern32

SEEDS = range(5)
CAPACITY = 100


@pytest.fixture
def run_bayes(problem, optimized_compilation):
    """A function that minimises over the unit square with one shared program, whatever the trial count."""

    def run_study(objective, trial_count, seed=0):
        study = Study(problem, trials=CAPACITY, seed=seed)
        for _ in range(trial_count):
            trial = study.ask()
            study.tell(trial, objective(trial.params))
        return study.result()

    return run_study


@pytest.mark.parametrize("name", ["Branin", "Hartmann-6"])
def test_bayes_finds_minimum_of_benchmark_function(run_bayes, name):
    task = TASKS[name]
    space = dict.fromkeys("xyzuvw", Float(0, 1))
    run = run_bayes if len(task.columns) == 2 else lambda f, n, seed: minimize(f, space, trials=n, seed=seed)
    results = [run(lambda p: task.function(np.array([*p.values()])), 70, seed) for seed in SEEDS]
    regrets = np.array([result.best_value for result in results]) - task.minimum
    assert 0 <= regrets.min() < 1e-3
    assert np.median(regrets) < 0.13  # Hartmann-6 has a second basin, 0.119 higher.


def test_bayes_finds_minimum_in_mixed_space():
    task = TASKS["Mixed Branin"]
    space = {
        "x": Float(0, 1),
        "y": Float(0, 1),
        "n": Int(0, 40),
        "a": Choice(range(4)),
        "b": Choice(range(3)),
    }
    results = [minimize(lambda p: task.function([*p.values()]), space, trials=70, seed=s) for s in range(9)]
    regrets = np.array([result.best_value for result in results]) - task.minimum
    assert 0 <= regrets.min() < 0.1
    assert np.median(regrets) < 1.1  # The second-best option of b costs 1.


def test_bayes_leaves_local_maximum_for_global_one(run_bayes):
    def find_best_value(seed):
        return run_bayes(lambda p: -evaluate_peaks(seed, np.array([*p.values()])), 80, seed).best_value

    assert sum(find_best_value(seed) < -0.99 for seed in range(12)) >= 11


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1, 1e9), (1e300, 0), (1e-300, 0)])
def test_convergence_is_independent_of_scale_and_offset(run_bayes, bowl, scale, offset):
    for seed in SEEDS:
        result = run_bayes(lambda p: scale * bowl(p) + offset, 25, seed)
        assert bowl(result.best_params) < 1e-5


@pytest.mark.parametrize("call_index", [0, 4, 12])
@pytest.mark.parametrize("outlier", [1e12, 1.7e308, math.nan, -math.inf])
def test_single_penalty_or_failure_does_not_prevent_convergence(run_bayes, bowl, outlier, call_index):
    calls = itertools.count()
    result = run_bayes(lambda p: outlier if next(calls) == call_index else bowl(p), 25)
    assert 0 <= result.best_value < 1e-4


@pytest.mark.parametrize(("penalty", "boundary"), [(math.nan, 2 / 3), (1e12, 0.45)])
def test_search_avoids_region_of_failures_or_penalties(run_bayes, bowl, penalty, boundary):
    results = [run_bayes(lambda p: penalty if p["x"] > boundary else bowl(p), 30, s) for s in SEEDS]
    assert np.mean([result.trials.x[10:] > boundary for result in results]) < 0.1
    assert max(result.best_value for result in results) < 1e-4


def test_constant_objective_gives_space_filling_trials(run_bayes):
    trials = run_bayes(lambda p: 0, 30).trials
    assert not trials.duplicated(["x", "y"]).any()
    assert np.histogram2d(trials.x, trials.y, bins=4, range=[(0, 1), (0, 1)])[0].max() <= 5


def test_optimum_in_corner_is_evaluated_exactly_once(run_bayes):
    trials = run_bayes(lambda p: p["x"] - p["y"], 40).trials
    assert (trials.value == -1).sum() == 1
    assert not trials.duplicated(["x", "y"]).any()


def test_proposals_avoid_pending_trials(problem, bowl):
    study = Study(problem, trials=CAPACITY)
    for _ in range(10):
        trial = study.ask()
        study.tell(trial, bowl(trial.params))
    batch = [study.ask().params for _ in range(4)]
    assert pdist([[*params.values()] for params in batch]).min() > 0.01
    assert min(map(bowl, batch)) < study.result().best_value


def test_noise_learned_from_duplicates_excludes_outlier_from_recommendation(problem, bowl):
    study, generator = Study(problem, trials=CAPACITY), np.random.default_rng(0)
    for x, y in [(0.5, 0.5)] * 30 + generator.random((60, 2)).tolist():
        study.add({"x": x, "y": y}, bowl({"x": x, "y": y}) + 0.03 * generator.normal())
    study.add({"x": 0.5, "y": 0.5}, study.result().best_value - 0.01)
    result = study.result()
    assert result.best_params == {"x": 0.5, "y": 0.5}
    assert bowl(result.recommended) < 0.02 < bowl(result.best_params)


def test_recommendation_is_near_optimum_without_noise(run_bayes, bowl):
    assert bowl(run_bayes(bowl, 25).recommended) < 1e-4


def test_added_trials_shorten_custom_design_and_thompson_sampling_converges(problem, bowl):
    def run_study(sampler):
        study = Study(problem, sampler=sampler, trials=32)
        for x in (0.1, 0.9):
            study.add({"x": x, "y": x}, bowl({"x": x, "y": x}))
        for _ in range(30):
            trial = study.ask()
            study.tell(trial, bowl(trial.params))
        return study.result().trials

    trials = run_study(Bayes(initial=6, design=Sobol(), acquisition=Thompson(), noise=Fixed(0)))
    assert (trials.x == run_study(Sobol()).x).tolist() == [True] * 6 + [False] * 26
    assert trials.value.min() < 1e-4


def test_optax_optimizers_sum_kernel_and_ucb_schedule_converge_in_mixed_space():
    sampler = Bayes(
        kernel=RBF(lengthscale=0.5) + Matern32(),
        acquisition=UCB(optax.linear_schedule(3.0, 0.1, 20)),
        fit_optimizer=optax.adam(0.2),
        acquisition_optimizer=optax.adam(0.01),
        optimizer_steps=20,
    )
    space = {"x": Float(0, 1), "n": Int(0, 5)}
    result = minimize(
        lambda p: (p["x"] - 0.3) ** 2 + (p["n"] - 3) ** 2 / 25, space, sampler=sampler, trials=30
    )
    assert result.best_value < 1e-4


def test_custom_acquisition_is_used_once_enough_rows_are_non_empty(single_blas_thread):
    problem = Problem({"x": Float(0, 1)}, maximize="value")
    sampler = Bayes(initial=10, acquisition=lambda mean, *_: -mean)

    @jax.jit
    def propose_x(table):
        memory = jax.tree.map(jax.numpy.asarray, sampler.init(problem))
        proposal = sampler.propose(memory, jax.numpy.zeros(2, np.uint32), problem, table)[1]
        return proposal.candidates[proposal.preference.argmax(), 0]

    points = np.linspace(0, 1, 32)[:, None]
    table = Trials.create_empty(32, 1)._replace(
        points=points, scores=(points[:, 0] - 0.7) ** 2, status=np.full(32, DONE), used=np.int32(32)
    )
    half, quarter = (table._replace(budgets=1.0 * (np.arange(32) % k == 1)) for k in (2, 4))
    assert float(propose_x(half.filter_by_budget(1.0))) == pytest.approx(0.7, abs=0.03)
    assert float(propose_x(quarter.filter_by_budget(1.0))) != pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"initial": 0}, "initial"),
        ({"design": Sobol}, "design must be an instance"),
        ({"acquisition": EI}, "instance such as EI"),
        ({"acquisition": "ucb"}, "'ucb'"),
        ({"kernel": "rbf"}, "kernel must be"),
        ({"noise": -1}, "noise must be"),
        ({"fit_optimizer": optax.adam}, "optax"),
        ({"optimizer_steps": 0}, "optimizer_steps"),
    ],
)
def test_invalid_setting_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        Bayes(**settings)


@dataclass
class MutableAcquisition:
    """An acquisition that is mutable, and so unhashable."""

    kappa: float

    def __call__(self, mean, deviation, incumbent):
        return self.kappa * mean + deviation


@pytest.mark.parametrize(
    "create_sampler",
    [
        lambda mutable: Bayes(acquisition=mutable),
        lambda mutable: Bayes(acquisition=UCB(lambda count: mutable.kappa / count)),
        lambda mutable: Bayes(kernel=RBF() + Custom(lambda x, y: (1 + x @ y) ** mutable.kappa)),
        lambda mutable: Bayes(fit_optimizer=optax.sgd(lambda count: 0.1 * mutable.kappa)),
        lambda mutable: Bayes(design=Bayes(acquisition=mutable)),
        lambda mutable: Hyperband(Embedded(Bayes(acquisition=mutable)), max_budget=9),
    ],
)
def test_searches_share_program_only_while_user_code_reads_same_values(problem, create_sampler):
    sampler = create_sampler(mutable := MutableAcquisition(2))
    searches = {Search(problem, sampler), Search(problem, create_sampler(MutableAcquisition(2)))}
    mutable.kappa = 3
    assert len(searches) == 1
    assert Search(problem, sampler) not in searches


@pytest.mark.parametrize(
    "create_sampler",
    [
        lambda scale: Bayes(acquisition=lambda mean, deviation, incumbent: scale(mean) + deviation),
        lambda scale: Bayes(acquisition=UCB(scale)),
        lambda scale: Bayes(kernel=Custom(lambda x, y: scale(1 + x @ y))),
        lambda scale: Bayes(fit_optimizer=optax.sgd(scale)),
    ],
)
def test_program_key_follows_value_read_by_jitted_function(problem, create_sampler):
    mutable = MutableAcquisition(2)
    sampler = create_sampler(jax.jit(lambda x: mutable.kappa * x))
    searches = {Search(problem, sampler), Search(problem, sampler)}
    mutable.kappa = 3
    assert len(searches) == 1
    assert Search(problem, sampler) not in searches


def test_acquisition_follows_value_read_by_jitted_function():
    mutable = MutableAcquisition(2)
    sampler = Bayes(acquisition=jax.jit(lambda mean, deviation, incumbent: mutable.kappa * mean))
    for mutable.kappa in (2, 3):
        assert float(sampler._get_acquisition(Trials.create_empty(4, 2))(1.0, 0.0, 0.0)) == mutable.kappa


@pytest.mark.slow
def test_changed_attribute_of_acquisition_takes_effect(square, bowl):
    mutable = MutableAcquisition(100.0)
    greedy = minimize(bowl, square, sampler=Bayes(acquisition=mutable), trials=20).trials.value[-8:]
    mutable.kappa = -100.0
    inverted = minimize(bowl, square, sampler=Bayes(acquisition=mutable), trials=20).trials.value[-8:]
    assert greedy.max() < 0.05 < 0.3 < inverted.median()
