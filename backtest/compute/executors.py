"""Tasks on any `concurrent.futures.Executor`, with their shared state sent to each worker once.

An executor can neither broadcast nor count its workers. So tasks are submitted without the shared state, and
each worker declines its first task. That reply registers the worker, and says whether its process needs the
*payload*: the serialised shared state, which is then attached to later submissions.
"""

import io
import pickle
import sys
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
from cachetools import LRUCache

from backtest.compute.programs import TRACE_LOCK
from backtest.tracing.errors import is_user_file
from jaxbo.runtime.devices import use_standard_settings

_MAX_DECLINES = 2  # A task that was declined this often runs on any worker that has the shared state.


class _UserCodePickler(cloudpickle.Pickler):
    """Pickles the user's code by value, with the globals that it reads, since a worker's files may differ."""

    def reducer_override(self, value: Any) -> Any:
        module = sys.modules.get(value.__module__) if isinstance(value, FunctionType | type) else value
        if isinstance(module, ModuleType) and _is_unregistered_user_module(module):
            cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def _is_unregistered_user_module(module: ModuleType) -> bool:
    path, name = getattr(module, "__file__", None) or "", module.__name__
    can_register = name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value()
    return can_register and path.endswith(".py") and is_user_file(path)


def serialize_job(job: Any) -> bytes:
    """Pickle `job`, with the user's functions, classes and modules by value."""
    with TRACE_LOCK:  # cloudpickle's registry is process-wide.
        registered_before = cloudpickle.list_registry_pickle_by_value()
        try:
            _UserCodePickler(file := io.BytesIO()).dump(job)
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                f"executor= requires pickling, but the strategy, a metric, a Choice option or the sampler "
                f"cannot be pickled ({error}); make it refer only to numbers, arrays and functions"
            ) from error
        finally:
            for name in cloudpickle.list_registry_pickle_by_value() - registered_before:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
    return file.getvalue()


def deserialize_job(payload: bytes) -> Any:
    """Return the object that `serialize_job` pickled."""
    with use_standard_settings():  # Otherwise its JAX arrays would be rounded to float32.
        return pickle.loads(payload)


class WorkerPool:
    """The workers of `executor`, all of which have the object `shared`."""

    def __init__(self, executor: Executor, shared: Any) -> None:
        self._executor, self._key, self.shared = executor, uuid.uuid4().hex, shared
        self._miss_counts: Counter[str] = Counter()  # By registered worker: how often it lacked the payload.
        self._pending_payload_count = 0
        _local_pools[self._key] = self

    def map_tasks(self, function: Callable[[Any, Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(shared, task)` for each task, in order. Raise the first error or lost task."""
        queue, next_index = enumerate(tasks), 0
        running: dict[Future, tuple[int, Any, int]] = {}
        finished: dict[int, Any] = {}

        def submit_task(index: int, task: Any, decline_count: int = 0) -> None:
            payload = self._payload if self._pending_payload_count else None
            self._pending_payload_count -= payload is not None
            # Dask inspects containers and memoises equal calls, hence the bytes and the random number.
            call = pickle.dumps((function, task, decline_count >= _MAX_DECLINES))
            future = self._executor.submit(_serve_task, self._key, payload, call, uuid.uuid4().int)
            running[future] = index, task, decline_count

        while True:
            # A forced task may occupy an unregistered worker. One extra task discovers the next worker.
            forced_count = sum(decline_count >= _MAX_DECLINES for *_, decline_count in running.values())
            free_count = len(self._miss_counts) + forced_count + 1 - len(running)
            for index, task in islice(queue, max(free_count, 0)):
                submit_task(index, task)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (index, task, decline_count), reply = running.pop(future), future.result()
                self._miss_counts[reply.worker_id] += reply.needs_payload
                if reply.needs_payload:  # If its payloads keep reaching other idle workers, send more.
                    self._pending_payload_count += 1 + self._miss_counts[reply.worker_id] // 4
                if reply.has_run:
                    finished[index] = reply.value
                else:
                    submit_task(index, task, decline_count + 1)
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1

    @cached_property
    def _payload(self) -> bytes:
        return serialize_job(self.shared)


def create_worker_pool(executor: Executor | None, shared: Any) -> WorkerPool | None:
    """Return the pool of the user's `executor`, or `None` if the work must run in this process."""
    if executor is None:
        return None
    if not isinstance(executor, Executor):
        raise ValueError(
            "executor must be a concurrent.futures.Executor, such as Dask's client.get_executor(), "
            f"got {executor!r}"
        )
    if (context := getattr(executor, "_mp_context", None)) and context.get_start_method() == "fork":
        warnings.warn(
            "executor has the start method 'fork', under which JAX deadlocks, so the work runs on this "
            "process's threads; pass ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))",
            stacklevel=3,
        )
        return None
    return WorkerPool(executor, shared)


class _Reply(NamedTuple):
    worker_id: str
    needs_payload: bool
    has_run: bool = False
    value: Any = None


@dataclass
class _ProcessState:
    """What a worker process keeps for one pool."""

    shared: Any = None
    worker_ids: dict[int, str] = field(default_factory=dict)  # By thread, once it has registered.


_process_states: LRUCache[str, _ProcessState] = LRUCache(4)
_process_states_lock = threading.Lock()
# Threads of the caller's own process use its objects. Unpickling a class there would overwrite the original.
_local_pools: WeakValueDictionary[str, WorkerPool] = WeakValueDictionary()


def _serve_task(key: str, payload: bytes | None, call: bytes, _: int) -> _Reply:
    """Run or decline one task of the pool `key`, on a worker."""
    with _process_states_lock:
        state = _process_states.setdefault(key, _ProcessState())
        if state.shared is None and payload is not None:
            state.shared = deserialize_job(payload)
    shared = pool.shared if (pool := _local_pools.get(key)) else state.shared
    (function, task, is_forced), is_registered = pickle.loads(call), threading.get_ident() in state.worker_ids
    worker_id = state.worker_ids.setdefault(threading.get_ident(), uuid.uuid4().hex)
    if shared is None or not (is_registered or is_forced):
        return _Reply(worker_id, shared is None)
    return _Reply(worker_id, False, True, function(shared, task))
