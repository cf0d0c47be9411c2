import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
import jaxbo
from backtest.strategies import sma_cross
from backtest.tuning import search
from backtest.tuning.sign_flip import FlippedSearch
from jaxbo.acquisitions import UCB
from tests.support.tuning import (
    BAYES_SEARCH,
    GLOBAL_FACTORS,
    RANDOM_SEARCH,
    SIZE_SPACE,
    add_signal,
    build_funded_account,
    build_history,
    build_procedure,
    compute_cross_signal,
    compute_weighted_mean,
    tune_cross,
    tune_size,
)


def interrupt_tuning(tune, *arguments, call_count=3, **options):
    """Call `tune`, and raise `KeyboardInterrupt` inside it at the `call_count`th progress report."""
    remaining_calls = iter(range(call_count - 1))

    def report_progress(done, total):
        if next(remaining_calls, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(*arguments, progress=report_progress, **options)


def assert_equal_results(actual, expected):
    assert (actual.run_id, actual.best_params) == (expected.run_id, expected.best_params)
    for name in ("trials", "walk_forward", "returns"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), check_exact=True)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of trials in each newly proposed batch."""
    sizes, ask_many = [], jaxbo.Study.ask_many
    monkeypatch.setattr(
        jaxbo.Study, "ask_many", lambda self, count: sizes.append(count) or ask_many(self, count)
    )
    return sizes


def test_plateau_is_selected_over_isolated_peak():
    """The fraction of days that are predicted correctly has a broad maximum near fast=30, and one peak."""
    bars = backtest.synthetic_bars(1000)
    direction = np.sign(bars.close.shift(-1) - bars.open.shift(-1)).fillna(0)
    bars = bars.assign(direction=direction, uniform=np.random.default_rng(0).random(1000))
    peak = np.zeros(2)

    def predict_direction(bars, p):
        is_peak = (jnp.stack([p["fast"], p["slow"]]) == peak).all()
        accuracy = 0.6 - (jnp.log(p["fast"] / 30) / 9) ** 2 + 0.11 * is_peak
        return bars.direction * (2 * (bars.uniform < accuracy) - 1)

    def run_search(choose):
        history = build_history(predict_direction, bars, backtest.Costs(0), trusted_columns="direction")
        # With this space and trial count, the Gaussian process is the one that other tests compile.
        procedure = build_procedure(history, sma_cross.space, sma_cross.where, trials=50, choose=choose)
        return search.run_searches(procedure, [[history.rows]], 0)[0]

    peak_params = min(run_search("best").params, key=lambda params: params["fast"])
    peak[:] = peak_params["fast"], peak_params["slow"]
    assert run_search("best").winner.params == peak_params
    assert 12 <= run_search("plateau").winner.params["fast"] <= 75


def test_interrupted_run_resumes_to_same_result_and_counts_once(market, tuned, tmp_path, batch_sizes):
    for call_count in (2, 12):
        interrupt_tuning(
            backtest.tune, sma_cross, market, call_count=call_count, out=tmp_path, **BAYES_SEARCH
        )
    resumed, repeated = (backtest.tune(sma_cross, market, out=tmp_path, **BAYES_SEARCH) for _ in range(2))
    assert sum(batch_sizes) == 4 * 20
    for result in (resumed, repeated):
        assert_equal_results(result, tuned)
        assert result.verdict == tuned.verdict
    assert len((tmp_path / "ledger.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    "sampler",
    [
        jaxbo.Random(),
        pytest.param(jaxbo.Hyperband(jaxbo.Random(), min_budget=1, max_budget=3), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("is_wide_sweep", [False, True])
def test_journal_truncated_at_any_line_resumes_to_same_result(
    market, tmp_path, monkeypatch, batch_sizes, sampler, is_wide_sweep
):
    monkeypatch.setattr(search, "_MIN_WIDE_SWEEP_SIZE", 0 if is_wide_sweep else 10**9)
    options = {"sampler": sampler, "batch": 3, "folds": 1, "out": tmp_path}
    expected = tune_cross(market, **options)
    (journal,) = tmp_path.glob("journals/*/search-0.jsonl")
    content = journal.read_bytes()
    for line_end in (offset for offset, byte in enumerate(content) if byte == ord("\n")):
        journal.write_bytes(content[: line_end + 10])
        batch_sizes.clear()
        assert_equal_results(tune_cross(market, **options), expected)
    assert not batch_sizes


def build_changed_arguments(market, change=None):
    """Return arguments of `tune_size`. Only a branch that the journal name omits reads the global side."""
    bars = add_signal(market, compute_cross_signal(market, 5, 40))
    if change in ("signal", "volume"):
        bars.loc[bars.index[300:330], change] = 0.5
    if change == "price":  # By less than the single precision of the data hash.
        bars.loc[bars.index[300] :, ["open", "high", "low", "close"]] *= 1 + 1e-8
    return build_funded_account(
        bars, 2e-4 if change == "funding" else 1e-4, 0.003 if change == "fee" else 0.002
    ) | {
        "bars": bars,
        "space": SIZE_SPACE | {"uses_global": jaxbo.Choice([False, True])},
        "objective": compute_weighted_mean,
        "seed": int(change == "seed"),
        "folds": 1,
    }


@pytest.fixture(scope="module")
def interrupted_directory(market, tmp_path_factory):
    """An output directory in which every trial of `build_changed_arguments(market)` is finished."""
    directory = tmp_path_factory.mktemp("interrupted")
    interrupt_tuning(tune_size, **build_changed_arguments(market), call_count=6, out=directory)
    return directory


@pytest.mark.parametrize("change", ["side", "weight", "signal", "funding", "volume", "price", "fee", "seed"])
def test_stored_scores_are_discarded_when_an_input_changes(
    market, interrupted_directory, tmp_path, monkeypatch, batch_sizes, change
):
    shutil.copytree(interrupted_directory, tmp_path, dirs_exist_ok=True)
    if change in GLOBAL_FACTORS:
        monkeypatch.setitem(GLOBAL_FACTORS, change, -1.0)
    arguments = build_changed_arguments(market, change)
    resumed = tune_size(**arguments, out=tmp_path)
    assert bool(batch_sizes) == (change != "volume")  # The strategy does not read the volume.
    assert_equal_results(resumed, tune_size(**arguments))


@pytest.mark.parametrize("source", ["backtest.runs.backtester.hash_source", "backtest.tuning.search.version"])
def test_stored_trials_are_discarded_after_upgrade(market, tmp_path, monkeypatch, batch_sizes, source):
    interrupt_tuning(tune_cross, market, out=tmp_path)
    batch_sizes.clear()
    monkeypatch.setattr(source, lambda *_: "upgraded")
    tune_cross(market, out=tmp_path)
    assert sum(batch_sizes) == 3 * 6


def test_samplers_that_differ_only_in_a_closure_have_different_descriptions():
    def describe_sampler(rate):
        return search._describe_sampler(jaxbo.Bayes(acquisition=UCB(lambda step: rate)))

    assert describe_sampler(1.0) == describe_sampler(1.0) != describe_sampler(2.0)


@pytest.mark.slow
def test_run_that_raised_look_ahead_error_raises_it_again_when_resumed(market, tmp_path):
    def compare_with_global_mean(bars, p):
        return (bars.close > bars.close.mean()) * (p["kind"] == "leak") * 0.0001 + (p["kind"] == "causal")

    space = {"kind": jaxbo.Choice(["causal", "leak"])}
    for _ in range(2):
        with pytest.raises(backtest.LookAheadError):
            backtest.tune(compare_with_global_mean, market, space, out=tmp_path, **RANDOM_SEARCH)


def test_runs_with_equal_scores_and_different_cash_keep_separate_winners(market, tmp_path):
    runs = [tune_cross(market, cash=cash, out=tmp_path) for cash in (64, 128, 64)]
    assert [json.loads((run.folder / "winner.json").read_text())["cash"] for run in runs] == [64, 128, 64]
    assert (runs[0].folder, runs[2].verdict.searches) == (runs[2].folder, 1)


def test_finished_permutations_are_reused_only_for_identical_data(market, tmp_path, monkeypatch):
    draws = []

    def run_draw(flipped_search, draw):
        """Only draw 3 scores above the real market, which is draw 0."""
        draws.append(draw)
        return {0: 0.5, 3: 2.0}.get(draw, -draw)

    monkeypatch.setattr(FlippedSearch, "run_draw", run_draw)
    options = {"permutations": 19, "out": tmp_path}
    interrupt_tuning(tune_cross, market, call_count=6 + 10, **options)
    draws.clear()
    assert tune_cross(market, **options).verdict.timing_p_value == 2 / 20
    assert sorted(draws) == [0, *range(11, 20)]
    draws.clear()
    tune_cross(market.assign(high=market.high * (1 + 1e-13)), **options)
    assert len(draws) == 20
    assert len(list(tmp_path.glob("journals/*"))) == 1
    for text, message in (('{"version": 2}', "newer"), ("{", "damaged")):
        for path in tmp_path.glob("journals/*/flips-*.json"):
            path.write_text(text)
        with pytest.raises(ValueError, match=message):
            tune_cross(market, **options)


SELF_KILLING_SCRIPT = """
import os, signal, sys, backtest, jaxbo
from backtest.strategies import sma_cross
tell, remaining = jaxbo.Study.tell, iter(range(20))
jaxbo.Study.tell = lambda *x: tell(*x) if next(remaining, -1) >= 0 else os.kill(os.getpid(), signal.SIGKILL)
bars = backtest.synthetic_bars(600)
backtest.tune(sma_cross, bars, trials=16, folds=1, sampler=jaxbo.TPE(), out=sys.argv[1])
"""


@pytest.mark.slow
def test_new_process_resumes_after_sigkill(tmp_path, monkeypatch, batch_sizes):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    assert subprocess.run([sys.executable, "-c", SELF_KILLING_SCRIPT, tmp_path]).returncode == -signal.SIGKILL
    bars, options = backtest.synthetic_bars(600), {"trials": 16, "folds": 1, "sampler": jaxbo.TPE()}
    resumed = tune_cross(bars, out=tmp_path, **options)
    assert 0 < sum(batch_sizes) <= 12
    expected = tune_cross(bars, **options)
    assert resumed.verdict == expected.verdict
    # This process may hold programs that other tests compiled with optimisations, which round differently.
    pd.testing.assert_frame_equal(resumed.trials, expected.trials, rtol=1e-10)


def test_identical_calls_in_two_threads_return_equal_results(market, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert_equal_results(*pool.map(lambda _: tune_cross(market, out=tmp_path), range(2)))
