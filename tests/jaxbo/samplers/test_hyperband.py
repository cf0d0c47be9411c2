import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxbo import (
    TPE,
    Float,
    Hyperband,
    Int,
    Problem,
    Search,
    SpaceExhausted,
    Study,
    SuccessiveHalving,
    minimize,
)

LINE = {"x": Float(0, 1)}
HYPERBAND = Hyperband(max_budget=9)  # Brackets of 9, 3, 1 trials; then 5, 1; then 3.
PAPER_BRACKETS = [[81, 27, 9, 3, 1], [34, 11, 3, 1], [15, 5, 1], [8, 2], [5]]


def run_search(objective=lambda p, budget: p["x"], space=LINE, sampler=HYPERBAND, trials=22, **options):
    return minimize(objective, space, sampler=sampler, trials=trials, **options)


def encode_run_lengths(values):
    return [(value, len(list(group))) for value, group in itertools.groupby(values)]


def test_schedule_matches_paper_and_each_rung_promotes_its_best():
    sampler, budgets = Hyperband(max_budget=81), []

    def compute_value(p, budget):
        budgets.append(budget)
        return np.sin(1000 * p["x"] * budget)  # Each budget ranks the points differently.

    trials = run_search(compute_value, sampler=sampler, trials=206).trials
    assert sampler.brackets == PAPER_BRACKETS
    assert (trials.x.nunique(), len(budgets), sum(budgets)) == (143, 206, 1902)
    assert {type(budget) for budget in budgets} == {int}
    start = 0
    for bracket in PAPER_BRACKETS:
        for count, kept in zip(bracket, [*bracket[1:], 0], strict=True):
            rung, following = trials[start : start + count], trials[start + count : start + count + kept]
            assert following.parent.tolist() == rung.value.nsmallest(kept).index.tolist()
            assert following.x.tolist() == rung.x[following.parent].tolist()
            start += count


@pytest.mark.parametrize(
    ("low", "high", "eta", "expected"),
    [
        (1, 243, 3, (1, 3, 9, 27, 81, 243)),
        (1, 1000, 10, (1, 10, 100, 1000)),
        (1, 100, 3, (1, 4, 11, 33, 100)),
        (2.0, 8.0, 2, (2, 4, 8)),
        (0.1, 1, 3, (1 / 9, 1 / 3, 1.0)),
        (5, 5, 3, (5,)),
    ],
)
def test_budgets_form_geometric_sequence(low, high, eta, expected):
    assert repr(Hyperband(min_budget=low, max_budget=high, eta=eta).budgets) == repr(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_budget": 0}, "min_budget must"),
        ({"min_budget": 10}, "swap"),
        ({"eta": 1}, "eta must"),
        ({"sampler": TPE}, "an instance"),
        ({"sampler": HYPERBAND}, "must have no budgets"),
    ],
)
def test_invalid_setting_raises(options, message):
    with pytest.raises(ValueError, match=message):
        Hyperband(max_budget=9, **options)


def test_successive_halving_repeats_first_bracket():
    trials = run_search(sampler=SuccessiveHalving(max_budget=4, eta=2), trials=14).trials
    assert encode_run_lengths(trials.budget) == [(1, 4), (2, 2), (4, 1)] * 2


def test_short_search_shrinks_first_bracket_to_reach_full_budget():
    assert encode_run_lengths(run_search(trials=9).trials.budget) == [(1, 6), (3, 2), (9, 1)]


def test_pending_trial_does_not_block_proposals_and_is_promoted_later():
    study = Study(Problem(LINE, minimize="value"), sampler=HYPERBAND)
    straggler, *others = (study.ask() for _ in range(9))
    for trial in others:
        study.tell(trial, trial.number)
    assert [(trial.budget, trial.parent) for trial in (study.ask(), study.ask())] == [(3, None)] * 2
    study.tell(straggler, 0)
    assert [study.ask().parent for _ in range(4)] == [0, 1, 2, None]


def test_failed_trials_are_not_promoted_into_free_slots():
    trials = run_search(lambda p, budget, trial: 1.0 if trial.number in (4, 9) else np.nan).trials
    assert trials.parent.dropna().tolist() == [4, 9]
    assert len(trials) == 22


def test_promotion_ranks_by_limit_violation_before_score():
    def compute_value(p, budget, trial):
        return {"value": trial.number, "size": [9, 9, 3, 2, 9, 9, 9, 0, 2, 0, 0, 0, 0][trial.number]}

    trials = run_search(compute_value, trials=13, at_most={"size": 1}).trials
    assert trials.parent[9:12].tolist() == [7, 3, 8]


def test_resumed_search_equals_uninterrupted_search():
    uninterrupted = run_search(trials=44)
    resumed = run_search(trials=33, earlier=uninterrupted.trials[:11])
    pd.testing.assert_frame_equal(resumed.trials, uninterrupted.trials)


def test_earlier_trials_keep_absolute_budgets_under_larger_max_budget():
    def compute_value(p, budget):
        return p["x"] + budget

    earlier = run_search(compute_value, sampler=Hyperband(max_budget=3), trials=6)
    result = run_search(compute_value, earlier=earlier)
    assert result.trials.budget[:6].tolist() == earlier.trials.budget.tolist()
    assert result.best_value > 9


@pytest.mark.parametrize("noisy", [False, True])
def test_small_space_runs_halving_before_promoting_eliminated_points(noisy):
    result = run_search(lambda p, budget: p["a"], {"a": Int(1, 6)}, trials=25, noisy=noisy)
    trials = list(zip(result.trials.a, result.trials.budget, strict=True))
    assert trials[6:9] == [(1, 3), (2, 3), (1, 9)]
    assert sorted(trials[:18]) == [*itertools.product(range(1, 7), [1, 3, 9])]
    assert [budget for _, budget in trials[18:]] == [9] * 7 * noisy


def test_exhausted_space_resumes_after_pending_trials_finish():
    study = Study(Problem({"a": Int(1, 6)}, minimize="value"), sampler=HYPERBAND)
    pending = [study.ask() for _ in range(6)]
    with pytest.raises(SpaceExhausted, match=r"tell the trials in study\.pending"):
        study.ask()
    for trial in pending:
        study.tell(trial, trial.params["a"])
    assert (study.ask().params, study.result().stopped) == ({"a": 1}, None)


def test_bohb_starts_later_brackets_near_optimum():
    trials = run_search(
        lambda p, budget: abs(p["x"] - 0.3), sampler=Hyperband(TPE(), max_budget=9), trials=88
    ).trials
    assert trials.value[22:][trials.parent[22:].isna()].median() < 0.1  # Random search gives 0.25.


def test_vmapped_run_traces_each_budget_once_and_executes_it_only_for_its_trials():
    traced, executed = [], []

    def compute_value(p, budget, trial):
        traced.append(budget)
        jax.debug.callback(
            lambda *values: executed.append((budget, *map(float, values))), trial.number, trial.parent, p["x"]
        )
        return jnp.ones(budget).sum() * p["x"]

    search = Search(Problem(LINE, minimize="value"), HYPERBAND, 22)
    keys = jax.random.split(jax.random.key(0), 2)
    tables = jax.jit(jax.vmap(lambda key: search.run(key, compute_value, batch=4).trials))(keys)
    points = np.asarray(tables.points)[..., 0]
    jax.effects_barrier()
    assert traced == [1, 3, 9]
    assert Counter(budget for budget, *_ in executed) == {1: 2 * 9, 3: 2 * 8, 9: 2 * 5}
    continued = [(int(row), int(parent), x) for _, row, parent, x in executed if parent >= 0]
    assert len(continued) == 2 * 5
    assert all(((points[:, row] == x) & (points[:, parent] == x)).any() for row, parent, x in continued)


def test_pure_ask_returns_budget_and_parent():
    search = Search(Problem(LINE, minimize="value"), HYPERBAND, 22)
    ask = jax.jit(lambda state: search.ask(state, 9))
    state, first = ask(jax.jit(search.init)(jax.random.key(0)))
    _, second = ask(jax.jit(search.tell)(state, first, -np.arange(9.0)))
    assert second.budget.tolist() == [3] * 8 + [9]
    assert second.parent.tolist() == [8, 7, 6] + [-1] * 6


@pytest.mark.parametrize("trials", [5, 12, 13, 14, 17])
@pytest.mark.parametrize("options", [{"batch": 8}, {"first": [{"x": 1.0}]}])
@pytest.mark.parametrize("sampler", [HYPERBAND, SuccessiveHalving(max_budget=9)])
def test_short_search_promotes_to_full_budget(sampler, options, trials):
    table = run_search(sampler=sampler, trials=trials, **options).trials
    assert len(table) == trials
    assert table.query("budget == 9").parent.notna().any()


def test_patience_counts_only_full_budget_trials():
    result = run_search(lambda p, budget: 1.0, trials=100, patience=3)
    assert (result.stopped, (result.trials.budget == 9).sum()) == ("patience", 4)


def test_result_parents_equal_those_passed_to_objective():
    parents = []
    table = run_search(lambda p, budget, trial: parents.append(trial.parent) or p["x"], trials=50).trials
    assert table.parent.fillna(-1).tolist() == [-1 if parent is None else parent for parent in parents]
