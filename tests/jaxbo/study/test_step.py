from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from jaxbo import Float, Int, Problem, Random, Study
from jaxbo.core.trials import Trials
from jaxbo.samplers.bayes.observations import MAX_MODELLED_ROWS
from jaxbo.study.step import choose_capacity


@dataclass(frozen=True)
class ModelSampler(Random):
    """Has the table capacities and the `recommended` step of `Bayes`, and compiles much faster."""

    has_linear_cost = False


def run_trials(study, trial_count, batch_size=1):
    for _ in range(trial_count // batch_size):
        for trial in study.ask_many(batch_size):
            study.tell(trial, sum(trial.params.values()))
    return study.result()


def test_equal_problems_share_one_program_across_threads_seeds_and_lengths(compilations):
    def run_search(seed):
        space = {"fast": Int(2, 51, log=True), "slow": Int(9, 333), "stop": Float(0.01, 0.3, log=True)}
        problem = Problem(space, maximize="sharpe", where=lambda p: p["fast"] < p["slow"])
        result = run_trials(
            Study(problem, sampler=ModelSampler(), seed=seed, trials=70 + 10 * seed), 20 + 10 * seed
        )
        return result.recommended, result.trials.to_dict()

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(run_search, range(4)))
    assert run_search(1) == threaded[1]
    assert len(compilations) == 1


def test_expected_trial_count_avoids_recompiling_for_growth(compilations):
    grown = run_trials(Study(Problem({"a": Float(0, 7)}, minimize="value"), sampler=Random()), 1100, 100)
    assert len(compilations) == 3
    hinted = run_trials(
        Study(Problem({"a": Float(0, 7)}, minimize="loss"), sampler=Random(), trials=1100), 1100, 100
    )
    assert len(compilations) == 4
    assert grown.trials.a.equals(hinted.trials.a)


def test_capacities_are_few_and_padding_is_bounded():
    sizes = {rows: choose_capacity(rows, None) for rows in range(1, 10_000)}
    assert len(set(sizes.values())) == 8
    for rows, size in sizes.items():
        assert rows <= size <= max(128, 4 * rows)
        assert min(size, MAX_MODELLED_ROWS) <= max(128, rows + 127)  # Those that the model sees.
    assert choose_capacity(100_000, None, Random()) == 2**17


@pytest.mark.parametrize(
    ("expected", "sizes"),
    [(30, {64}), (150, {192}), (300, {320}), (384, {384}), (500, {256, 512}), (5000, {256, 4096, 8192})],
)
def test_capacities_follow_expected_trial_count_until_it_is_exceeded(expected, sizes):
    assert {choose_capacity(rows, expected) for rows in range(1, expected + 1)} == sizes
    assert choose_capacity(expected + 1, expected) == choose_capacity(expected + 1, None)


def test_table_columns_reach_cpu_device_without_copy(float64):
    for column in Trials.create_empty(5, 3, 1, 2).copy_with_capacity(50_000)[:-1]:
        assert np.shares_memory(column, jax.device_put(column, jax.devices("cpu")[0]))


def test_bayes_studies_in_threads_share_program_match_serial_run_and_restore_blas(problem, compilations):
    import scipy.linalg  # noqa: F401  Loads the BLAS that a suggestion limits.

    def run_search(seed):
        result = run_trials(Study(problem, seed=seed, trials=30 + 10 * seed), 20)
        return result.recommended, result.trials.to_dict()

    libraries, expected = threadpool_info(), run_search(1)
    compilations.clear()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_search, range(2)))[1] == expected
    assert (threadpool_info(), compilations) == (libraries, [])
