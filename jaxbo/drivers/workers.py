"""Running trials concurrently on a `concurrent.futures.Executor`, which does all the scheduling of calls."""

import math
import operator
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from jaxbo.drivers.budget import TrialBudget, check_seconds
from jaxbo.drivers.objective import ObjectiveCaller
from jaxbo.study.ask_tell import Trial

_POLL_SECONDS = 0.05
# An executor has stalled if it runs nothing for this many seconds and for this many trial timeouts.
_STALL_SECONDS, _STALL_TIMEOUT_COUNT = 60.0, 10


@dataclass
class _Job:
    trial: Trial
    start_time: float  # Infinite until the trial is known to be running.


class WorkerPool:
    """Runs up to `size` trials at once on `executor`, each for up to `timeout` seconds.

    No executor can stop a running call. So a trial that times out is failed but occupies its worker until it
    returns; otherwise the next trial's timeout would elapse in the queue.
    """

    def __init__(self, executor: Executor, caller: ObjectiveCaller, size: int, timeout: float | None) -> None:
        if isinstance(executor, type) or not isinstance(executor, Executor):
            raise ValueError(
                "executor must be a concurrent.futures.Executor, such as ThreadPoolExecutor(8) or a Dask "
                f"client's get_executor(), got {executor!r}"
            )
        check_seconds("trial_seconds", timeout)
        self._executor, self._caller, self.size, self._timeout = executor, caller, size, timeout or math.inf
        finite_timeout = self._timeout if self._timeout < math.inf else 0
        self._stall_seconds = max(_STALL_SECONDS, _STALL_TIMEOUT_COUNT * finite_timeout)
        self.jobs: dict[Future, _Job] = {}
        self._timed_out: set[Future] = set()
        self._completions: queue.SimpleQueue[tuple[Future, float]] = queue.SimpleQueue()
        if isinstance(executor, futures.ProcessPoolExecutor):
            self.check_executor()
            self._start_processes()

    def _start_processes(self) -> None:
        """Start the processes before the study starts JAX's threads, locks its journal or times a trial.

        Forking is then safe, unless JAX has already run, of which JAX itself warns.
        """
        for future in [self._executor.submit(callable, self._caller.objective) for _ in range(self.size)]:
            if error := future.exception():
                raise ValueError(
                    f"the executor's processes cannot load objective ({error!r}); define it at the top level "
                    "of a file, not as a lambda or in a notebook, and create the executor under "
                    "if __name__ == '__main__'"
                ) from error

    def check_executor(self, wait: bool = False) -> None:
        """Raise `BrokenExecutor` unless the executor accepts a trivial call and, with `wait`, completes it.

        This keeps a closed or broken executor from being attributed to a trial.
        """
        try:
            future = self._submit_call(int)
            if wait:
                future.result(self._stall_seconds)
        except TimeoutError:
            raise self._build_stall_error() from None
        except Exception as error:
            raise BrokenExecutor(f"executor is broken ({error!r}); resume with a new executor") from error

    def _build_stall_error(self) -> BrokenExecutor:
        return BrokenExecutor(
            f"no worker became free in {self._stall_seconds:g} seconds; pass a new executor"
        )

    def _submit_call(self, call: Callable[[], Any]) -> Future:
        # Only standard-library types, so that a worker need not import JAX. Dask would run equal calls only
        # once, and would look for tasks inside a dict of params.
        task = SimpleNamespace(call=call, id=uuid.uuid4())
        return self._executor.submit(operator.methodcaller("call"), task)

    def has_free_worker(self) -> bool:
        """Return whether a trial can start. If timed-out trials occupy every worker, wait for a free one."""
        if len(self.jobs) + len(self._timed_out) < self.size:
            return True
        if not self.jobs:
            self.check_executor(wait=True)
        return not self.jobs

    def submit_trial(self, trial: Trial) -> None:
        """Send `trial` to the executor, without waiting for it."""
        call = self._caller.bind_trial(trial)
        try:
            future = self._submit_call(call)
        except Exception:
            self.check_executor(wait=True)  # An executor that is breaking may raise anything.
            raise
        # The futures of other executors, including Dask's, may never report that they are running.
        reports_start = isinstance(self._executor, futures.ThreadPoolExecutor | futures.ProcessPoolExecutor)
        self.jobs[future] = _Job(trial, math.inf if reports_start else time.monotonic())
        future.add_done_callback(lambda future: self._completions.put((future, time.monotonic())))

    def evaluate_trial(self, trial: Trial) -> Any:
        """Return what the objective returns or raises for `trial`. No other trial may be running."""
        self.has_free_worker()  # Waits if timed-out trials occupy every worker.
        self.submit_trial(trial)
        while True:
            if finished := list(self.wait_for_trials()):
                return finished[0][1]

    def wait_for_trials(self) -> Iterator[tuple[Trial, Any]]:
        """Wait until a call ends or times out, then yield each finished trial with its value or exception."""
        start_time, poll_seconds = time.monotonic(), _POLL_SECONDS if self._timeout < math.inf else None
        while True:
            yield from (expired := self._expire_jobs())
            try:
                future, end_time = self._completions.get(not expired, poll_seconds)
                break
            except queue.Empty:
                if expired:
                    return
                if time.monotonic() - start_time > self._stall_seconds and self._timed_out:
                    raise self._build_stall_error() from None
        while True:
            self._timed_out.discard(future)
            if job := self.jobs.get(future):
                value, is_late = self._get_value(future), end_time - job.start_time > self._timeout
                yield job.trial, self._build_timeout_error() if is_late else value
                del self.jobs[future]
            if self._completions.empty():
                return
            future, end_time = self._completions.get()

    def _expire_jobs(self) -> list[tuple[Trial, Any]]:
        """Remove the jobs that have exceeded the timeout, and return their trials with a `TimeoutError`."""
        now, expired = time.monotonic(), []
        for future, job in list(self.jobs.items()):
            if future.running():
                job.start_time = min(job.start_time, now)
            if now - job.start_time > self._timeout and not future.done():
                self._timed_out.add(future)
                expired.append((self.jobs.pop(future).trial, self._build_timeout_error()))
        return expired

    def _build_timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the trial exceeded trial_seconds={self._timeout}")

    def _get_value(self, future: Future) -> Any:
        error = CancelledError("executor cancelled the trial") if future.cancelled() else future.exception()
        if isinstance(error, KeyboardInterrupt):  # Ctrl-C reaches the processes of a pool too.
            raise error
        if isinstance(error, BrokenExecutor | CancelledError):
            self.check_executor(wait=True)
        return self._caller.split_output(future.result(), 1)[0] if error is None else error

    def cancel_jobs(self) -> list[tuple[Trial, Any]]:
        """Cancel the calls that have not started, and return the trials that have returned a value."""
        for future in (*self.jobs, *self._timed_out):
            future.cancel()
        results = []
        for future, job in self.jobs.items():
            if future.done() and not future.cancelled() and future.exception() is None:
                with suppress(ValueError):  # One malformed value must not lose the other trials.
                    results.append((job.trial, self._get_value(future)))
        return results


class AsyncScheduler:
    """Keeps every worker of `pool` busy, by asking `budget` for a new trial as each one finishes."""

    def __init__(self, budget: TrialBudget, pool: WorkerPool) -> None:
        self._budget, self._study, self._pool = budget, budget.study, pool
        self._precompiled_capacity = 0  # The largest whose compilation has been started.

    def run_trials(self) -> None:
        """Run the pending and the remaining trials. After an error, record those that have finished."""
        try:
            self._budget.apply_stopping_rules()
            self._submit_retries()
            while True:  # It repeats after a pause for exceptions that proved to depend on the params.
                self._run_until_paused()
                self._budget.check_outage()
                if not self._budget.remaining_count:
                    return
        finally:
            for trial, value in self._pool.cancel_jobs():
                with suppress(ValueError, OSError):  # The error that ended the search is the one to report.
                    self._budget.record_value(trial, value)

    def _submit_retries(self) -> None:
        budget = self._budget
        if not budget.retry_trials:
            return
        self._pool.check_executor()
        # No result is recorded during a compilation, so a kill then would be attributed to the retries.
        if budget.remaining_count:
            self._study.prepare_compilation(self._study.table.get_future_search(1))()
        for trial in sorted(budget.retry_trials, key=budget.is_last_retry, reverse=True):
            is_last_retry = budget.is_last_retry(trial)
            while not self._pool.has_free_worker():
                self._collect_results()
            self._submit_trial(budget.begin_retry(trial))
            if is_last_retry:
                self._drain_pool()

    def _run_until_paused(self) -> None:
        budget, worker_count = self._budget, self._pool.size
        while budget.remaining_count:
            batch_size = budget.choose_batch_size(worker_count)
            # A sampler with budgets has few trials to spare, so a rung must end before the next begins.
            ends_rung = batch_size < min(worker_count, budget.remaining_count)
            for _ in range(batch_size if ends_rung else 1):
                self._start_trial()
            if ends_rung:
                self._drain_pool()
        self._drain_pool()

    def _start_trial(self) -> None:
        """Submit one new trial. Asking for one at a time lets one compiled program serve the whole study."""
        while self._budget.remaining_count:
            if self._pool.has_free_worker() and (trials := self._budget.ask_trials(1)):
                self._submit_trial(trials[0])
                self._precompile_step(trials[0].number + 1)
                return
            if self._pool.jobs:
                self._collect_results()

    def _submit_trial(self, trial: Trial) -> None:
        self._study.mark_running(trial)
        self._pool.submit_trial(trial)

    def _precompile_step(self, row_count: int) -> None:
        """Compile for the next table capacity in another thread, so that no worker waits for it."""
        lookahead = min(self._budget.remaining_count, row_count // 3 + 1)
        next_search, later_search = map(self._study.table.get_future_search, (1, lookahead))
        if later_search.trials > max(next_search.trials, self._precompiled_capacity):
            self._precompiled_capacity = later_search.trials
            threading.Thread(target=self._study.prepare_compilation(later_search)).start()

    def _collect_results(self) -> None:
        for trial, value in self._pool.wait_for_trials():
            self._budget.record_value(trial, value)
            self._budget.apply_stopping_rules()

    def _drain_pool(self) -> None:
        while self._pool.jobs:
            self._collect_results()
