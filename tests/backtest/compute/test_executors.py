"""Sweeps and searches on executors, and the protocol that sends their shared state once."""

import multiprocessing
import os
import sys
import threading
import types
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from random import Random

import cloudpickle
import jax.numpy as jnp
import pandas as pd
import pytest
from cachetools import LRUCache

import backtest
import jaxbo
from backtest import loops
from backtest.compute import executors
from backtest.compute.executors import WorkerPool, deserialize_job, serialize_job
from backtest.indicators import ema, sma
from backtest.strategies import sma_cross
from backtest.tracing.strategy import trace_strategy
from tests.support.markets import make_stop_parameter_sets, trade_cross, trade_cross_with_stops

METRICS = ["sharpe", "total_return", "max_drawdown", "trades"]
SPAWN = multiprocessing.get_context("spawn")


class RecordingExecutor(Executor):
    """Records the size in bytes of each submission."""

    def __init__(self, executor):
        self.executor, self.sizes = executor, []

    def submit(self, function, *arguments):
        self.sizes.append(sum(len(x) for x in arguments if isinstance(x, bytes)))
        return self.executor.submit(function, *arguments)

    def count_payloads(self, bars):
        return sum(size > bars.to_numpy().nbytes for size in self.sizes)


class RoundRobinExecutor(Executor):
    """Emulates worker processes that each have their own cache and take tasks in strict rotation."""

    def __init__(self, caches, monkeypatch):
        self.caches, self.monkeypatch, self.payload_count = caches, monkeypatch, 0

    def submit(self, function, *arguments):
        self.monkeypatch.setattr(executors, "_process_states", next(self.caches))
        self.payload_count += arguments[1] is not None
        future = Future()
        future.set_result(function(*arguments))
        return future


class DiscardingDict(dict):
    def __setitem__(self, key, value):
        pass


def add_shared(shared, task):
    return shared + task


@pytest.fixture(autouse=True)
def remote_workers(monkeypatch):
    """Make threads receive the payload, as other processes do."""
    monkeypatch.setattr(executors, "_local_pools", DiscardingDict())


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.mark.parametrize("worker_count", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("task_count", [1, 2, 6])
def test_no_payload_is_sent_once_every_worker_has_it(monkeypatch, worker_count, task_count):
    executor = RoundRobinExecutor(cycle([LRUCache(1) for _ in range(worker_count)]), monkeypatch)
    pool = WorkerPool(executor, 100)
    for _ in range(2):
        executor.payload_count = 0
        for _ in range(200):
            assert list(pool.map_tasks(add_shared, range(task_count))) == list(range(100, 100 + task_count))
    assert executor.payload_count == 0


def test_tasks_finish_when_each_worker_exits_after_one_task(monkeypatch):
    pool = WorkerPool(RoundRobinExecutor(iter(lambda: LRUCache(1), None), monkeypatch), 100)
    assert list(pool.map_tasks(add_shared, range(5))) == [100, 101, 102, 103, 104]


def test_threads_of_the_calling_process_use_the_original_object(monkeypatch, threads):
    monkeypatch.undo()
    lock = threading.Lock()
    assert list(WorkerPool(threads, lock).map_tasks(getattr, ["locked"])) == [lock.locked]


@pytest.mark.parametrize("seed", range(100))
def test_all_workers_run_concurrently_in_any_dispatch_order(monkeypatch, seed):
    """Five workers take waiting tasks in any order, and finish none until all five are busy."""
    random, waiting, busy = Random(seed), [], {}

    def wait_for_replies(running, return_when):
        while len(busy) < 5:
            assert waiting, f"only {len(busy)} workers have work"
            future, arguments = waiting.pop(random.randrange(len(waiting)))
            worker = random.choice([x for x in range(5) if x not in busy])
            monkeypatch.setattr(executors, "threading", types.SimpleNamespace(get_ident=lambda x=worker: x))
            if not (reply := executors._serve_task(*arguments)).has_run:
                future.set_result(reply)
                return types.SimpleNamespace(done=[future])
            busy[worker] = future, reply
        for future, reply in busy.values():
            future.set_result(reply)
        return types.SimpleNamespace(done=[future for future, _ in busy.values()])

    def submit_task(_, *arguments):
        waiting.append((Future(), arguments))
        return waiting[-1][0]

    monkeypatch.setattr(executors, "wait", wait_for_replies)
    pool = WorkerPool(types.SimpleNamespace(submit=submit_task), 100)
    assert list(pool.map_tasks(add_shared, range(5))) == [100, 101, 102, 103, 104]


def test_sweep_on_a_worker_equals_a_local_sweep_and_sends_the_prices_once(market):
    sets = make_stop_parameter_sets(4200).sample(frac=1, random_state=0)
    with ThreadPoolExecutor(1) as pool:
        table = backtest.sweep(
            trade_cross_with_stops,
            market,
            sets,
            metrics=METRICS,
            executor=(recorder := RecordingExecutor(pool)),
        )
    pd.testing.assert_frame_equal(
        table, backtest.sweep(trade_cross_with_stops, market, sets, metrics=METRICS), rtol=1e-12
    )
    assert len(recorder.sizes) >= 8
    assert recorder.count_payloads(market) == 1


def test_look_ahead_and_an_invalid_window_raise_with_an_executor(market, threads):
    with pytest.raises(backtest.LookAheadError):
        backtest.sweep(
            lambda b, p: jnp.roll(b.close, -1) > b.close,
            market,
            {"x": [1]},
            metrics="total_return",
            executor=threads,
        )
    with pytest.raises(ValueError, match="window must be"):
        backtest.sweep(
            trade_cross_with_stops,
            market,
            make_stop_parameter_sets(5).assign(fast=0),
            metrics=METRICS,
            executor=threads,
        )


def test_sweep_raises_when_a_worker_traces_another_strategy(market, threads):
    def flip_sign_on_workers(bars, p):
        return trade_cross(bars, p) * (1 if threading.current_thread() is threading.main_thread() else -1)

    with pytest.raises(ValueError, match="trace on a worker must match"):
        backtest.sweep(flip_sign_on_workers, market, make_stop_parameter_sets(3), executor=threads)


def test_sweep_raises_when_a_worker_has_other_source_code(market, threads, monkeypatch):
    monkeypatch.setattr("backtest.runs.backtester.hash_source", lambda _: threading.get_ident())
    with pytest.raises(ValueError, match="same versions"):
        backtest.sweep(trade_cross, market, make_stop_parameter_sets(3), executor=threads)


def test_trace_digest_is_equal_on_cpu_and_gpu(monkeypatch):
    def trace_ema_rule():
        return trace_strategy(lambda b, p: b.close > ema(b.close, windows[0]), (317,), ["close"], {}, {})[0]

    windows = [5]
    on_cpu = trace_ema_rule()
    monkeypatch.setattr(loops, "get_default_platform", lambda: "gpu")
    on_gpu = trace_ema_rule()
    assert (loops.TAG_PRIMITIVE in str(on_cpu.jaxpr), loops.TAG_PRIMITIVE in str(on_gpu.jaxpr)) == (
        True,
        False,
    )
    assert on_cpu.digest == on_gpu.digest


def test_user_function_is_serialized_by_value_with_its_current_globals(monkeypatch, tmp_path):
    module = types.ModuleType("user_module")
    module.__file__ = str(tmp_path / "user_module.py")
    exec("SIZE = 1\ndef get_size(): return SIZE", vars(module))
    monkeypatch.setitem(sys.modules, "user_module", module)
    module.SIZE = 2
    payloads = serialize_job([module.get_size, sma]), serialize_job(module)
    module.SIZE = 1
    (get_size, average), copy = map(deserialize_job, payloads)
    assert (get_size(), copy.SIZE, average) == (2, 2, sma)
    assert not cloudpickle.list_registry_pickle_by_value()


def test_unpicklable_strategy_and_invalid_executor_raise(market, threads):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be pickled"):
        backtest.sweep(
            lambda b, p: lock and trade_cross(b, p), market, make_stop_parameter_sets(2), executor=threads
        )
    with pytest.raises(ValueError, match="get_executor"):
        backtest.sweep(trade_cross, market, make_stop_parameter_sets(2), executor=4)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_forking_executor_is_ignored_with_a_warning(market):
    sweep = partial(
        backtest.sweep, trade_cross_with_stops, market, make_stop_parameter_sets(5), metrics=METRICS
    )
    with pytest.warns(UserWarning, match="spawn"):
        table = sweep(executor=ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")))
    assert table.equals(sweep())


def tune_average_choice(bars, **options):
    def compute_slow_sma(series, window):
        return sma(series, 2 * window)

    def follow_average(bars, p):
        return jnp.sign(bars.close - p["average"](bars.close, p["window"])) * (
            -1 if p["average"] is compute_slow_sma else 1
        )

    space = {"average": jaxbo.Choice([sma, compute_slow_sma]), "window": jaxbo.Int(2, 60)}
    settings = {"trials": 8, "folds": 2, "sampler": jaxbo.Random(), "choose": "best"} | options
    tuned = backtest.tune(follow_average, bars, space, where=lambda p: p["window"] != 7, **settings)
    assert tuned.best_params["average"] in (sma, compute_slow_sma)
    return tuned.run_id, tuned.verdict, tuned.trials.window.tolist()


def test_tune_on_threads_equals_a_local_tune(market, threads):
    recorder, options = (
        RecordingExecutor(threads),
        {"trials": 8, "folds": 2, "sampler": jaxbo.Random(), "choose": "best"},
    )
    remote, local = (backtest.tune(sma_cross, market, executor=x, **options) for x in (recorder, None))
    assert (remote.run_id, remote.verdict) == (local.run_id, local.verdict)
    assert remote.cpcv(3, 1, executor=threads).equals(local.cpcv(3, 1))
    assert len(recorder.sizes) >= 24
    assert 1 <= recorder.count_payloads(market[:1200]) < 12


def make_metric_that_exits_once(flag):
    def get_last_return(returns):
        try:
            flag.touch(exist_ok=False)
        except FileExistsError:
            return returns[-1]
        os._exit(1)

    return get_last_return


@pytest.mark.slow
def test_spawned_process_runs_folds_and_permutations_and_its_exit_raises(market, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    with ProcessPoolExecutor(1, mp_context=SPAWN) as pool:
        recorder = RecordingExecutor(pool)
        assert tune_average_choice(market, permutations=19, executor=recorder) == tune_average_choice(
            market, permutations=19
        )
        assert recorder.count_payloads(market[:1200]) == 1
        with pytest.raises(BrokenExecutor):
            backtest.sweep(
                trade_cross,
                market,
                make_stop_parameter_sets(1),
                metrics=make_metric_that_exits_once(tmp_path / "a"),
                executor=pool,
            )


@pytest.mark.slow
def test_dask_returns_the_complete_table_after_a_worker_exits(market, tmp_path, monkeypatch):
    from distributed import Client

    sets, metric = make_stop_parameter_sets(4200), make_metric_that_exits_once(tmp_path / "died")
    cluster = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    with Client(**cluster, local_directory=tmp_path) as client:
        executor = client.get_executor()
        table = backtest.sweep(
            lambda b, p: trade_cross(b, p), market, sets, metrics=metric, executor=executor
        )
    assert (tmp_path / "died").exists()
    pd.testing.assert_frame_equal(
        table, backtest.sweep(trade_cross, market, sets, metrics=metric), atol=1e-12, rtol=0
    )
