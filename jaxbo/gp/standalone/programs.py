"""The compiled programs of a standalone fit: concurrent compilation, and the fallback to the CPU."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbo.gp.model import Model
from jaxbo.runtime.compilation import GPU_OPTIONS, load_or_compile
from jaxbo.runtime.devices import Device, get_cpu, use_device, use_single_blas_thread

Result = TypeVar("Result")


def limit_blas_threads(device: Device) -> AbstractContextManager:
    """Limit BLAS to one thread if `device` is a CPU, where its idle threads would spin and starve XLA's."""
    return use_single_blas_thread() if device.platform == "cpu" else nullcontext()


def run_with_cpu_fallback(function: Callable[[Device], Result], device: Device) -> Result:
    """Return `function(device)` under `use_device`. If a GPU fails, warn and run it on the CPU instead."""
    try:
        with use_device(device):
            return function(device)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # Any runtime error counts, since cuBLAS and cuSOLVER report a lack of memory as an internal error.
        is_device_error = isinstance(error, jax.errors.JaxRuntimeError) or "RESOURCE_EXHAUSTED" in str(error)
        if not is_device_error or device.platform == "cpu" or get_cpu() is None:
            raise
        warnings.warn(f"the Gaussian process runs on the CPU, because {device} failed: {error}", stacklevel=3)
    # Outside the handler, whose traceback would keep the GPU's arrays alive.
    return run_with_cpu_fallback(function, get_cpu())


@lru_cache(maxsize=64)
def _start_compilation(function: Callable, model: Model, device: Device, tree: Any, types: tuple) -> tuple:
    """Return the future executable and its output types, given the arguments' tree structure and types."""
    sharding = jax.sharding.make_single_device_sharding(device)
    arguments = tree.unflatten(jax.ShapeDtypeStruct(*pair, sharding=sharding) for pair in types)
    with use_device(device):
        lowered = jax.jit(function, static_argnums=0).lower(model, *arguments)
    executor, options = ThreadPoolExecutor(1), GPU_OPTIONS if device.platform == "gpu" else {}
    future = executor.submit(load_or_compile, lowered, options, [device])
    executor.shutdown(wait=False)
    return future, lowered.out_info


class Program:
    """`function(model, *arguments)` for one device, which starts compiling in a thread when it is created.

    A fit creates all its programs before it calls the first, so that they compile concurrently. `arguments`
    give only shapes and dtypes, and `output_types` holds those of the result. Equal programs share one
    compilation.
    """

    def __init__(self, function: Callable, model: Model, device: Device, *arguments: Any) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._executable, self.output_types = _start_compilation(function, model, device, tree, types)

    def __call__(self, *arguments: Any) -> Any:
        """Wait for the compilation and run the program. Call this under `use_device`."""
        if self._executable.exception():
            _start_compilation.cache_clear()  # The cause, such as a lack of memory, may be temporary.
        return self._executable.result()(*arguments)


def run_program(function: Callable, model: Model, device: Device, *arguments: Any) -> np.ndarray:
    """Return `function(model, *arguments)` as a NumPy array, compiling it for `device` on first use."""
    return np.asarray(Program(function, model, device, *arguments)(*arguments))


def describe_array(*shape: int) -> Any:
    """Return a placeholder for a float64 argument of a `Program`."""
    return jax.ShapeDtypeStruct(shape, np.float64)
