"""The contract that every sampler must meet, through the host driver and through the pure loop."""

import functools
import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxbo
from jaxbo import Choice, Float, Int, Problem, Random, Search, SpaceExhausted, Study, optimize
from jaxbo.core.trials import DONE, Trials

SAMPLERS = {
    "Bayes": jaxbo.Bayes(),
    "Random": Random(),
    "Sobol": jaxbo.Sobol(),
    "LatinHypercube": jaxbo.LatinHypercube(),
    "Grid": jaxbo.Grid(),
    "TPE": jaxbo.TPE(),
    "SuccessiveHalving": jaxbo.SuccessiveHalving(jaxbo.Grid(), max_budget=9),
    "Hyperband": jaxbo.Hyperband(max_budget=9),
    "BOHB": jaxbo.Hyperband(jaxbo.TPE(), max_budget=9),
}
pytestmark = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=list(SAMPLERS))

RANGES = {"fast": Int(2, 100, log=True), "slow": Int(10, 400, log=True), "stop": Float(0.005, 0.2, log=True)}
LARGE = Problem(RANGES, minimize="value", where=lambda p: p["fast"] < p["slow"])
SMALL = Problem(
    {
        "solver": Choice(["adam", "sgd", None]),
        "momentum": Float(0, 0.4, step=0.1, when={"solver": "sgd"}),
        "signs": Int(-1, 1, step=2, shape=2, when={"momentum": [0.1, 0.3]}),
    },
    minimize="value",
    where=lambda p: (p["solver"] != None) & (p["momentum"] <= 0.35),  # noqa: E711
)
SMALL_POINTS = sorted(
    [("adam",), ("sgd", 0), ("sgd", 0.2), *itertools.product(["sgd"], [0.1, 0.3], [-1, 1], [-1, 1])]
)
TRIAL_COUNT, BATCH_SIZE = 40, 4


def compute_loss(p, budget=1e3):
    """Low budgets underestimate the loss, and its minimum lies on the boundary of the constraint."""
    if "stop" not in p:
        return p.get("momentum", 1.0) - 1e3 / budget
    return abs(p["fast"] - 60) + abs(p["slow"] - 40) + p["stop"] - 1e3 / budget


def flatten_params(params):
    return tuple(np.hstack([*params.values()], dtype=object))


@functools.cache
def create_history(sampler_name):
    return optimize(compute_loss, LARGE, sampler=SAMPLERS[sampler_name], trials=15)


def run_host_driver(sampler, problem, seed=0, failure_threshold=np.inf, earlier=None):
    """Return the trial table, the params of each trial, and the best value."""
    calls = []

    def compute_value(p, *budget):
        calls.append(p)
        return np.nan if p.get("stop", 0) > failure_threshold else compute_loss(p, *budget)

    # Verifying the objective against earlier trials would repeat points, whatever the sampler does.
    options = {"batch": BATCH_SIZE} if problem is SMALL else {"check_objective": False}
    result = optimize(
        compute_value, problem, sampler=sampler, trials=TRIAL_COUNT, seed=seed, earlier=earlier, **options
    )
    assert result.stopped == ("exhausted" if problem is SMALL else "trials")
    history = [] if earlier is None else earlier.trials[list(RANGES)].to_dict("records")
    return result.table, history + calls, result.best_value


@functools.cache
def compile_pure_loop(sampler, problem):
    def run_search(key, failure_threshold, table):
        class ResumedSearch(Search):
            def init(self, key):
                return super().init(key)._replace(trials=table)

        def compute_value(p, *budget):
            return jax.numpy.where(p.get("stop", 0) > failure_threshold, np.nan, compute_loss(p, *budget))

        search = ResumedSearch(problem, sampler, TRIAL_COUNT)
        state = search.run(key, compute_value, BATCH_SIZE if problem is SMALL else None)
        return state.trials, search.best(state).value

    return jax.jit(run_search)


def run_pure_loop(sampler, problem, seed=0, failure_threshold=np.inf, earlier=None):
    """Return the same as `run_host_driver`, from `Search.run`."""
    table, space = Trials.create_empty(TRIAL_COUNT, problem.space.dimensions), problem.space
    if earlier is not None:
        table = earlier.table.take_rows(slice(TRIAL_COUNT))
    program = compile_pure_loop(sampler, problem)
    table, best = jax.device_get(program(jax.random.key(seed), failure_threshold, table))
    points = table.points[: table.used].astype(float)
    return table, [space.select_active(space.decode_values(point), point) for point in points], best


@pytest.fixture(params=[run_host_driver, run_pure_loop], ids=["host", "pure"])
def search(request, sampler, single_blas_thread):
    """A function that runs a search, checks it for duplicates, and returns its trials and its best value."""

    def run_search(*arguments, **options):
        table, params, best = request.param(sampler, *arguments, **options)
        assert table.used == len(params)
        columns = {"fraction": table.budgets, "done": table.status == DONE, "value": -table.scores}
        columns = {name: column[: table.used] for name, column in columns.items()}
        points = list(map(flatten_params, params))
        assert len(set(zip(points, columns["fraction"].round(5), strict=True))) == len(points)
        return pd.DataFrame(columns | {"params": params, "point": points}), best

    return run_search


def test_trials_are_unique_within_bounds_and_satisfy_constraint(search):
    trials, _ = search(LARGE)
    assert len(trials) == TRIAL_COUNT
    for p in trials.params:
        assert [type(value) for value in p.values()] == [int, int, float]
        assert all(RANGES[name].low <= value <= RANGES[name].high for name, value in p.items())
        assert p["fast"] < p["slow"]


def test_seed_determines_trials(search):
    first, repeated, other = (search(LARGE, seed)[0] for seed in (1, 1, 2))
    assert first.equals(repeated)
    assert first.point.tolist() != other.point.tolist()


def test_best_value_is_minimum_at_full_budget(search, sampler):
    trials, best = search(LARGE)
    full_budget = getattr(sampler, "budgets", [1e3])[-1]
    expected = min(compute_loss(p, full_budget) for p in trials.params[trials.fraction == 1])
    assert best == pytest.approx(expected, abs=1e-3)


def test_failed_trials_are_recorded_and_not_retried(search):
    trials, best = search(LARGE, failure_threshold=0.04)
    assert len(trials) == TRIAL_COUNT
    assert trials.done.tolist() == [p["stop"] <= 0.04 for p in trials.params]
    assert (trials.point.value_counts()[trials.point[~trials.done].tolist()] == 1).all()
    assert not trials.done.all()
    assert best == trials.value[trials.fraction == 1].min()


def test_batches_exhaust_conditional_space(search):
    trials, _ = search(SMALL)
    points = trials.point[trials.fraction == 1]
    assert sorted(tuple(x if isinstance(x, str) else round(x, 5) for x in p) for p in points) == SMALL_POINTS
    assert len(trials) < TRIAL_COUNT


@pytest.mark.parametrize("previous_sampler", ["Random", "Hyperband"])
def test_search_continues_history_of_other_sampler(search, previous_sampler):
    earlier = create_history(previous_sampler)
    trials, best = search(LARGE, earlier=earlier)
    assert len(trials) >= TRIAL_COUNT
    np.testing.assert_allclose(trials.value[:15], earlier.trials.value, 1e-6)
    assert best <= earlier.best_value + 1e-3


def test_added_and_pending_points_are_not_proposed_again(sampler):
    # With this trial count the study shares the program of `test_batches_exhaust_conditional_space`.
    study, pending = Study(SMALL, sampler=sampler, trials=TRIAL_COUNT), []
    study.add({"solver": "adam"}, 0.0)
    with pytest.raises(SpaceExhausted):  # noqa: PT012
        for _ in range(TRIAL_COUNT):
            pending += study.ask_many(BATCH_SIZE)
    assert sorted([("adam",), *(flatten_params(trial.params) for trial in pending)]) == SMALL_POINTS
    assert study.result().stopped == "exhausted"
