"""The compiled program that proposes a study's trials, and the table capacities that it is compiled for."""

import functools
import io
import math
import pickle
import threading
import types
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbo.core.search import Sampler, SearchLoop, State, estimate_workload
from jaxbo.runtime.compilation import get_cache_directory, get_step_options, load_or_compile, load_or_export
from jaxbo.runtime.devices import (
    Device,
    get_default_device,
    initialize_backends_concurrently,
    is_device_requested,
    use_device,
    use_single_blas_thread,
    use_standard_settings,
)
from jaxbo.runtime.workload import DeviceChoice, choose_device
from jaxbo.space.constraints import ParameterConstraint

# Each list continues by doubling. `Bayes` models at most 512 rows, so beyond those, padding costs it little.
_CAPACITIES = (128, 256, 384, 512, 2048)
_HINTED_CAPACITIES = (64, 100, 128, 192, 256, 320, 384, 512, 2048)
_MODEL_FREE_CAPACITIES = (256, 1024, 4096)
_MAX_INITIAL_CAPACITY = 4096
_MAX_SMALL_SIZE = 256  # Of the rows and the dimensions, for `get_step_options`.
_CACHEABLE_PACKAGES = ("jaxbo", "numpy", "builtins", "copyreg")

_compilation_lock = threading.Lock()


class StepOutput(NamedTuple):
    """The part of a step's result that the host needs. Returning the whole table would copy it."""

    points: np.ndarray  # (trials, dimensions), on the unit cube.
    budget_fractions: np.ndarray
    memory: Any  # The sampler's, after these proposals.
    recommended_row: int


def choose_capacity(row_count: int, expected_count: int | None, sampler: Sampler | None = None) -> int:
    """Return the table capacity for `row_count` trials, in a study that expects `expected_count` in all.

    Each capacity costs a compilation, worth hundreds of small suggestions, and each padded row costs time in
    every suggestion. So a study starts at its expected capacity, unless a smaller one repays that cost.
    """
    has_linear_cost = getattr(sampler, "has_linear_cost", False)
    capacities: tuple[int, ...] = _MODEL_FREE_CAPACITIES if has_linear_cost else _CAPACITIES
    if expected_count is not None and row_count <= expected_count:
        if not has_linear_cost and row_count <= 256 and expected_count > 384:
            return 256  # A model of 512 rows takes four times as long, and no size between repays compiling.
        row_count = max(row_count, min(expected_count, _MAX_INITIAL_CAPACITY))
        capacities = capacities if has_linear_cost else _HINTED_CAPACITIES
    return next((size for size in capacities if row_count <= size), 1 << (row_count - 1).bit_length())


def choose_study_device(search: SearchLoop, batch_size: int, trial_count: int) -> DeviceChoice:
    """Return the device for a program that will propose `trial_count` trials, `batch_size` at a time.

    The program is that of `search`, whose `trials` is the table's capacity (see `choose_capacity`).
    """
    workload = estimate_workload(search.sampler, search.problem, search.trials, batch_size)
    return choose_device(workload.repeat(math.ceil(trial_count / batch_size)))


def run_step(
    search: SearchLoop, state: State, count: int = 1, batch_size: int = 1, trial_count: int = 1
) -> StepOutput:
    """Run `search.step` in float64, from NumPy to NumPy, for the first `count` trials of a batch.

    Equal searches share one program, across threads too. `trial_count` is the number of trials that this
    program is expected to propose in all, which determines its device.
    """

    def call_program(program: Callable) -> StepOutput:
        has_linear_cost = getattr(search.sampler, "has_linear_cost", False)  # It factorises no matrix.
        with use_standard_settings(), nullcontext() if has_linear_cost else use_single_blas_thread():
            outputs = program(*jax.tree.leaves(state), count)
            points, fractions, new_count, recommended_row, *leaves = map(np.asarray, outputs)
        memory = jax.tree.unflatten(jax.tree.structure(state.memory), leaves)
        return StepOutput(points[:new_count], fractions[:new_count], memory, int(recommended_row))

    device = choose_study_device(search, batch_size, trial_count).device
    try:
        return call_program(get_program(search, batch_size, device))
    except jax.errors.JaxRuntimeError as error:
        if device == "cpu" or is_device_requested():
            raise
        # Typically another job holds the GPU's memory. The CPU's program replaces this one from now on.
        warnings.warn(f"suggestions failed on device {device} and continue on the CPU: {error}", stacklevel=2)
        program = get_program(search, batch_size, "cpu")
        _get_program_slot(search, batch_size, device)[:] = [program]
        return call_program(program)


@functools.lru_cache(maxsize=64)
def _get_program_slot(search: SearchLoop, batch_size: int, device: Device | str) -> list[Callable]:
    """Return a list that holds the compiled program, or is empty before its compilation."""
    return []


def get_program(search: SearchLoop, batch_size: int, device: Device | str) -> Callable:
    """Return the step for batches of `batch_size`, compiled for `device` on first use.

    One thread compiles at a time, and no thread waits for a program that is already compiled.
    """
    if not (slot := _get_program_slot(search, batch_size, device)):
        # A user's kernel or acquisition may have changed since `search` was first hashed.
        search = replace(search)
        with _compilation_lock, use_device(device):
            if not (slot := _get_program_slot(search, batch_size, device)):
                with initialize_backends_concurrently():
                    slot.append(_compile_step(search, batch_size))
    return slot[0]


class _KeyPickler(pickle.Pickler):
    """Serialises a search as a cache key. It rejects code from other packages, which could change unseen."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ParameterConstraint):
            return tuple, ((value.trace_key, value.fill_points, value.region),)
        is_code = isinstance(value, type | types.FunctionType)
        if is_code and value.__module__.partition(".")[0] not in _CACHEABLE_PACKAGES:
            raise pickle.PicklingError
        return NotImplemented


def _serialize_key(*values: Any) -> bytes | None:
    """Return the export cache's key for `values`, or `None` if they cannot be cached."""
    pickler = _KeyPickler(buffer := io.BytesIO())
    pickler.fast = True  # Equal values then serialise identically, whether or not they are one object.
    try:
        pickler.dump(values)
    except Exception:  # Pickling a user's object may raise anything.
        return None
    return buffer.getvalue()


def _compile_step(search: SearchLoop, batch_size: int) -> Callable:
    """Compile `search.step` as a function of the state's leaves and the number of trials to propose."""
    leaves, structure = jax.tree.flatten((search.create_host_state(np.zeros(2, np.uint32)), 1))

    def run_flat_step(*leaves: Any) -> list[jax.Array]:
        state, count = jax.tree.unflatten(structure, leaves)
        state, new, recommended_row = search.step(state, count, batch_size)
        return [new.points, new.budgets, new.used, recommended_row, *jax.tree.leaves(state.memory)]

    key = get_cache_directory() and _serialize_key(search, batch_size)
    function = load_or_export("jaxbo", key, run_flat_step, *leaves) if key else run_flat_step
    lowered = jax.jit(function).lower(*leaves)
    options = get_step_options(max(search.trials, search.problem.space.dimensions) <= _MAX_SMALL_SIZE)
    return load_or_compile(lowered, options, [get_default_device()])
