"""Order is forced with events, not with sleeps. Objectives for other processes are in tests/support."""

import math
import multiprocessing
import runpy
import sys
import threading
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from functools import partial
from pathlib import Path

import pytest

import jaxbo
from jaxbo import Int, Random, minimize, read_journal
from jaxbo.drivers import workers
from jaxbo.study import step
from tests.support import manual, objectives

RANDOM = {"sampler": Random()}
TIMEOUT_SECONDS = 60  # For a wait that ends at once unless the test fails.


@pytest.fixture
def release():
    return threading.Event()


@pytest.fixture
def pool(release):
    with ThreadPoolExecutor(3) as pool:
        yield pool
        release.set()


def test_slow_trial_blocks_no_others_and_concurrency_is_limited_to_batch(square, pool, release):
    barrier, pending = threading.Barrier(2), []

    def evaluate_params(p, trial):
        if trial.number < 2:
            barrier.wait(TIMEOUT_SECONDS)
        if trial.number == 0:
            assert release.wait(TIMEOUT_SECONDS)
        if trial.number == 9:
            release.set()
        return p["x"] / (trial.number != 5)

    def count_pending(result):
        pending.append((result.trials.status == "pending").sum())

    table = minimize(
        evaluate_params, square, trials=10, batch=2, executor=pool, callback=count_pending, **RANDOM
    ).trials
    assert table.failure.dropna().to_dict() == {5: "ZeroDivisionError: float division by zero"}
    assert table.value.dropna().equals(table.x.drop(5))
    assert (len(pending), max(pending)) == (10, 1)


def test_early_stop_waits_for_running_trials(square, pool):
    result = minimize(lambda p: 0.0, square, batch=3, executor=pool, target=0, **RANDOM)
    assert (result.stopped, result.trials.status.tolist()) == ("target", ["done"] * 3)


def test_vectorized_objective_receives_one_row_per_call(square, pool):
    def evaluate_params(p, trial):
        return {"value": p["x"] / (1 // (trial[0].number != 2)), "rows": [len(p["y"])]}

    table = minimize(
        evaluate_params, square, trials=5, batch=3, executor=pool, vectorized=True, **RANDOM
    ).trials
    assert table.value.dropna().equals(table.x.drop(2))
    assert (table.rows.sum(), table.failure[2][:12]) == (4, "ZeroDivision")


def test_trials_continue_while_next_capacity_compiles(pool, release, monkeypatch):
    compiling, waits = threading.Event(), []

    def compile_after_release(search, size, compile_step=step._compile_step):
        if search.trials > 8:
            compiling.set()
            waits.append(release.wait(TIMEOUT_SECONDS))
        return compile_step(search, size)

    def evaluate_params(p, trial):
        if trial.number == 7 and compiling.wait(TIMEOUT_SECONDS):
            release.set()
        return p["ahead"]

    monkeypatch.setattr(step, "_compile_step", compile_after_release)
    for module in ("ask_tell", "table"):
        monkeypatch.setattr(
            f"jaxbo.study.{module}.choose_capacity", lambda rows, *_, **__: 8 if rows <= 8 else 32
        )
    table = minimize(evaluate_params, {"ahead": jaxbo.Float(0, 1)}, trials=30, executor=pool, **RANDOM).trials
    assert (waits, (table.status == "done").sum()) == ([True], 30)


def test_exit_during_compilation_counts_as_no_retry(problem, pool, release, monkeypatch, tmp_path):
    with jaxbo.Study(problem, journal=tmp_path / "j", **RANDOM) as study:
        study.ask()
    monkeypatch.setattr(step, "_get_program_slot", lambda *_: [])
    monkeypatch.setattr(step, "_compile_step", lambda *_: sys.exit())
    options = {"batch": 2, "executor": pool, "journal": tmp_path / "j", **RANDOM}
    for _ in range(5):
        with pytest.raises(SystemExit):
            jaxbo.optimize(lambda p: release.wait(1), problem, **options)
    assert read_journal(tmp_path / "j").trials.status.tolist() == ["pending"]


def test_search_stops_when_space_is_exhausted(pool):
    space = {"a": Int(1, 3), "b": Int(1, 3)}  # As in test_optimize.py, to share its program.
    result = minimize(lambda p: 3 * p["a"] + p["b"] - 3, space, batch=3, executor=pool, **RANDOM)
    assert (result.stopped, sorted(result.trials.value)) == ("exhausted", list(range(1, 10)))


def test_bracket_with_minimum_trial_count_reaches_full_budget(square, pool):
    sampler = jaxbo.SuccessiveHalving(max_budget=9)
    table = minimize(
        lambda p, budget: p["x"], square, trials=13, batch=3, executor=pool, sampler=sampler
    ).trials
    assert table.budget.tolist() == [1] * 9 + [3] * 3 + [9]
    assert table.x.iloc[-1] == table.x.min()


def test_objective_error_is_raised_when_first_ten_trials_fail(square, pool):
    calls = []
    with pytest.raises(KeyError, match="typo"):
        minimize(lambda p: calls.append(p) or p["typo"], square, batch=3, executor=pool, **RANDOM)
    assert 10 <= len(calls) <= 12


class SimulatedExecutor(ThreadPoolExecutor):
    """Three workers with no thread. A call takes as many seconds as it returns, and a clock read one."""

    def __init__(self):
        self.now, self.queued, self.running = 0, [], {}

    def submit(self, function, *arguments):
        self.queued.append((future := Future(), function(*arguments)))
        self.monotonic()
        return future

    def monotonic(self):
        self.now += 1
        while self.queued and len(self.running) < 3:
            future, seconds = self.queued.pop(0)
            if future.set_running_or_notify_cancel():
                self.running[future] = self.now, seconds
        for future, (start_time, seconds) in list(self.running.items()):
            if self.now >= start_time + seconds and self.running.pop(future, None):
                future.set_result(seconds)
        return self.now


@pytest.mark.parametrize("batch", [1, 6])
def test_timeout_excludes_time_in_queue(square, monkeypatch, batch):
    def evaluate_params(p, trial):
        return {1: math.inf, 2: 300}.get(trial.number, 80)

    monkeypatch.setattr(workers, "time", pool := SimulatedExecutor())
    monkeypatch.setattr(workers, "_POLL_SECONDS", 0)
    table = minimize(
        evaluate_params, square, trials=8, batch=batch, executor=pool, trial_seconds=100, **RANDOM
    ).trials
    assert table.failure.dropna().to_dict() == dict.fromkeys(
        [1, 2], "TimeoutError: the trial exceeded trial_seconds=100"
    )


@pytest.mark.parametrize("batch", [3, 5])
def test_search_raises_when_every_worker_hangs(square, pool, release, monkeypatch, batch):
    monkeypatch.setattr(workers, "_STALL_SECONDS", 0.5)
    with pytest.raises(BrokenExecutor, match="no worker became free"):
        minimize(
            lambda p: release.wait(TIMEOUT_SECONDS),
            square,
            batch=batch,
            executor=pool,
            trial_seconds=0.05,
            **RANDOM,
        )


def test_lost_worker_fails_its_trial_when_executor_still_works(square):
    class WorkerLosingExecutor(ThreadPoolExecutor):
        call_count = 0

        def submit(self, *arguments):
            self.call_count += 1
            if self.call_count != 2:
                return super().submit(*arguments)
            (lost := Future()).set_exception(BrokenExecutor("a worker is gone"))
            return lost

    with WorkerLosingExecutor() as pool:
        table = minimize(lambda p: 1.0, square, trials=3, executor=pool, **RANDOM).trials
    assert table.status.tolist() == ["done", "failed", "done"]


def test_interrupt_keeps_finished_trials_and_resume_runs_pending_ones(square, pool, release, tmp_path):
    calls, told, futures = [], threading.Event(), []

    def evaluate_params(p, trial):
        calls.append(trial.number)
        [told, told, release][min(trial.number, 2)].wait(TIMEOUT_SECONDS * (trial.number > 0))
        return p["x"]

    def raise_interrupt(result):
        told.set()
        futures[1].result(TIMEOUT_SECONDS)
        raise KeyboardInterrupt

    submit = pool.submit
    pool.submit = lambda *arguments: futures.append(submit(*arguments)) or futures[-1]
    run = partial(
        minimize, evaluate_params, square, trials=5, batch=3, executor=pool, journal=tmp_path / "j", **RANDOM
    )
    with pytest.raises(KeyboardInterrupt):
        run(callback=raise_interrupt)
    assert read_journal(tmp_path / "j").trials.status.tolist() == ["done", "done", "pending"]
    release.set()
    (closed := ThreadPoolExecutor()).shutdown()
    for _ in range(4):
        with pytest.raises(BrokenExecutor, match="shutdown"):
            run(executor=closed)
    assert run().trials.status.tolist() == ["done"] * 5
    assert sorted(number for number in calls if number != 2) == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": ThreadPoolExecutor}, "must be a concurrent"),
        ({"executor": None, "trial_seconds": 1}, "requires executor="),
        ({"trial_seconds": 0}, "positive number"),
    ],
)
def test_invalid_executor_option_raises(square, bowl, pool, options, message):
    with pytest.raises(ValueError, match=message):
        minimize(bowl, square, **{"executor": pool} | options)


def create_process_pool(method="spawn"):
    return ProcessPoolExecutor(2, multiprocessing.get_context(method))


@pytest.mark.slow
def test_process_pool_needs_no_jax_and_rejects_lambda_before_any_trial(square, tmp_path):
    with create_process_pool() as pool:
        run = partial(
            minimize, space=square, trials=6, batch=2, executor=pool, journal=tmp_path / "j", **RANDOM
        )
        with pytest.raises(ValueError, match="top level of a file"):
            run(lambda p: 0.0)
        table = run(objectives.report_worker_state).trials
    assert table.value.equals(table.x)
    assert not table.jax.any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:os.fork", "ignore:This process", "error::UserWarning")
def test_forking_process_pool_runs_objective_without_jax(square):
    with create_process_pool("fork") as pool:
        table = minimize(
            objectives.report_worker_state, square, trials=4, batch=2, executor=pool, **RANDOM
        ).trials
    assert table.value.equals(table.x)


@pytest.mark.slow
def test_a_trial_that_break_count_every_pool_fails_in_the_end_and_alone(square, tmp_path):
    first, break_count = [{"x": 0.5, "y": 0.5}, {"x": 0, "y": 0}], 0
    run = partial(minimize, objectives.kill_process_at_zero, square, trials=5, batch=2, first=first, **RANDOM)
    while break_count < 9:
        try:
            with create_process_pool() as pool:
                table = run(executor=pool, journal=tmp_path / "j").trials
            break
        except BrokenExecutor:
            break_count += 1
    assert (break_count, table.status.tolist()) == (4, ["done", "failed", "done", "done", "done"])


@pytest.mark.slow
def test_dask_search_survives_killed_worker_and_resumes_after_client_closes(square, tmp_path):
    from distributed import Client, LocalCluster

    options = {"batch": 2, "journal": tmp_path / "j", "noisy": True, **RANDOM}
    run = partial(minimize, objectives.kill_process_at_zero, square, **options)
    first = [{"x": 0.5, "y": 0.5}, {"x": 0.5, "y": 0.5}, {"x": 0, "y": 0}]
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"allowed_failures": 0, "dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        with Client(cluster) as client:
            table = run(trials=6, first=first, executor=client.get_executor()).trials
            assert table.failure[2].startswith("KilledWorker")
            assert (table.status[:2] == "done").all() and table.status.iloc[-1] == "done"  # noqa: PT018
            assert table.began[0] != table.began[1]
            with pytest.raises(BrokenExecutor, match="broken"):
                run(
                    trials=12,
                    executor=client.get_executor(),
                    callback=lambda x: len(x.trials) > 6 and client.close(),
                )
        with Client(cluster) as client:
            resumed = run(trials=12, executor=client.get_executor()).trials
    assert resumed[:6].equals(table)
    assert resumed.status[6:].tolist() == ["done"] * 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["on_processes.py", "on_dask.py"])
def test_manual_scripts_run_as_main_module(name, tmp_path, capsys):
    blocks = manual.list_code_blocks(Path(__file__).parents[3] / "docs/long-studies.md")
    (tmp_path / name).write_text(next(text for _, text in blocks if text.startswith(f"# {name}")))
    runpy.run_path(str(tmp_path / name), run_name="__main__")
    assert "trials=20, failed=0" in capsys.readouterr().out


def test_interrupt_keeps_finished_trials_after_malformed_output(square, tmp_path):
    class ImmediateExecutor(Executor):
        def submit(self, function, *arguments):
            (future := Future()).set_result(function(*arguments))
            return future

    def raise_interrupt(result):
        raise KeyboardInterrupt

    outputs = iter([[1.0], [[1.0, 2.0], [3.0]], [3.0], [4.0]])
    options = {"sampler": jaxbo.Random(), "vectorized": True, "journal": tmp_path / "study.jsonl"}
    with pytest.raises(KeyboardInterrupt):
        jaxbo.minimize(
            lambda p: {"value": next(outputs)},
            square,
            trials=4,
            batch=4,
            executor=ImmediateExecutor(),
            callback=raise_interrupt,
            **options,
        )
    assert jaxbo.read_journal(options["journal"]).trials.status.tolist() == [
        "done",
        "pending",
        "done",
        "done",
    ]
