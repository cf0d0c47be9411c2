"""Starting JAX's back ends, finding the CPU and GPUs, and the settings under which our code runs on them.

By default JAX reserves 75% of a GPU's memory when its back ends start. Every function here that may start
them makes JAX allocate on demand instead. This has no effect if the user's code has already started them.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

Device = Any  # `jax.Device`, which is not a type to mypy.

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_VARIABLES = (
    *(_PREALLOCATE, "XLA_PYTHON_CLIENT_ALLOCATOR"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"),
)
_SWITCH_INTERVAL_SECONDS = 1e-4
_ALIGNMENT_BYTES = 64

# Float64 units in one multiprocessor, by compute capability (CUDA Programming Guide, "Arithmetic
# Instructions"). Every other GPU, which includes all consumer and workstation models, has 2.
_FLOAT64_UNITS = {"6.0": 32, "7.0": 32, "8.0": 32, "9.0": 64, "10.0": 64}
GPU_CLOCK_HERTZ = 1.7e9  # Models differ from this by far less than they differ in float64 units.

_STANDARD_SETTINGS: tuple[tuple[str, Any, Any], ...] = (
    ("jax_disable_jit", False, jax.disable_jit),
    ("jax_numpy_rank_promotion", "allow", jax.numpy_rank_promotion),
    ("jax_numpy_dtype_promotion", "standard", jax.numpy_dtype_promotion),
    ("jax_debug_nans", False, jax.debug_nans),  # NaN marks warm-up bars and failed trials.
    ("jax_debug_infs", False, jax.debug_infs),
    ("jax_transfer_guard_host_to_device", "allow", jax.transfer_guard_host_to_device),
    ("jax_transfer_guard_device_to_device", "allow", jax.transfer_guard_device_to_device),
    ("jax_transfer_guard_device_to_host", "allow", jax.transfer_guard_device_to_host),
)

_initialized = threading.Event()


def _share_between_threads(setting: Callable) -> Callable[[], AbstractContextManager]:
    """Decorate the context manager of a process-wide setting, which several threads may need at once.

    The first thread to enter applies the setting, and the last thread to exit restores it.
    """
    lock, stack, holder_count = threading.Lock(), ExitStack(), 0

    @contextmanager
    @wraps(setting)
    def acquire_setting() -> Iterator[None]:
        nonlocal holder_count
        with lock:
            if holder_count == 0:
                stack.enter_context(setting())
            holder_count += 1
        try:
            yield
        finally:
            with lock:
                holder_count -= 1
                if holder_count == 0:
                    stack.close()

    return acquire_setting


@_share_between_threads
@contextmanager
def disable_preallocation() -> Iterator[None]:
    """Disable preallocation if the block starts the back ends, unless the user has set a memory variable.

    JAX's CUDA plugin reads its variables once, at start-up, so the environment is restored after the block.
    """
    if _initialized.is_set() or any(map(os.environ.get, _MEMORY_VARIABLES)):
        yield
    else:
        os.environ[_PREALLOCATE] = "false"
        yield
        del os.environ[_PREALLOCATE]


def initialize_backends() -> None:
    """Start JAX's back ends with preallocation disabled, if they have not started yet."""
    if not _initialized.is_set():
        with disable_preallocation():
            jax.local_devices()
        _initialized.set()


@contextmanager
def initialize_backends_concurrently() -> Iterator[None]:
    """Run `initialize_backends` in another thread during the block, and wait for it at the end.

    JAX starts CUDA even for a program that runs on the CPU. Tracing needs no back end, so it can overlap.
    """
    if _initialized.is_set():
        yield
        return
    with disable_preallocation(), ThreadPoolExecutor(1) as executor, ExitStack() as stack:
        try:
            # Its error is the cause of any error in the block, and JAX may raise it only once.
            stack.callback(executor.submit(_initialize_in_thread).result)
        except RuntimeError:  # No thread can start once the main thread has ended.
            initialize_backends()
        yield


def _initialize_in_thread() -> None:
    previous_interval = sys.getswitchinterval()
    # JAX's plugin discovery releases the GIL hundreds of times, and would wait 5 ms for it each time.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        initialize_backends()
    finally:
        sys.setswitchinterval(previous_interval)


def get_default_platform() -> str:
    """Return "cpu" or "gpu": where JAX would run a program now, `jax.default_device` included."""
    device: Device = jax.default_device.value
    if device is None:
        initialize_backends()
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def is_cpu_default() -> bool:
    """Return whether a program that is traced now will run on the CPU, so that CPU-only hints apply."""
    return get_default_platform() == "cpu"


def get_default_device() -> Device:
    """Return the device on which JAX now places a program whose arguments are on no device."""
    default = jax.default_device.value
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def get_cpu() -> Device | None:
    """Return the first CPU device, or `None` if `JAX_PLATFORMS` excludes the CPU."""
    initialize_backends()
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def list_gpus() -> tuple[Device, ...]:
    """Return the GPUs of JAX's default back end; none under `JAX_PLATFORMS=cpu`."""
    initialize_backends()
    return tuple(device for device in jax.local_devices() if device.platform == "gpu")


def get_requested_devices() -> tuple[Device, ...]:
    """Return the devices that the user requests, or an empty tuple if the library may choose.

    A user requests them with `jax.default_device`, or by leaving the CPU out of `JAX_PLATFORMS`.
    """
    initialize_backends()
    requested = jax.default_device.value
    if requested is None:
        return () if get_cpu() else tuple(jax.local_devices())
    return tuple(jax.local_devices(backend=requested)) if isinstance(requested, str) else (requested,)


def is_device_requested() -> bool:
    """Return whether `get_requested_devices` has any, without starting a back end."""
    platforms = jax.config.jax_platforms or "cpu"  # type: ignore[attr-defined]
    return jax.default_device.value is not None or "cpu" not in platforms.split(",")


def get_host_device() -> Device | str:
    """Return the `jax.default_device` for small computations: "cpu" unless the user requests another.

    The first CPU device is always returned as "cpu", so that it has one key in caches of compiled programs.
    """
    if not is_device_requested() or jax.default_device.value == "cpu":
        return "cpu"
    device = get_requested_devices()[0]
    return "cpu" if device == get_cpu() else device


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def estimate_float64_throughput(gpu: Device) -> float:
    """Return the peak float64 operations per second of `gpu`, counting a multiply-add as one.

    It is about 1.4e13 for an H100 and 4e11 for an RTX 4090.
    """
    return gpu.core_count * _FLOAT64_UNITS.get(gpu.compute_capability, 2) * GPU_CLOCK_HERTZ


@contextmanager
def use_standard_settings() -> Iterator[None]:
    """Run the block in float64, with JAX's defaults for the settings that would make our code raise.

    The settings are thread-local, and the user's values are restored at the end of the block.
    """
    with jax.enable_x64(), ExitStack() as stack:
        for name, default, use_value in _STANDARD_SETTINGS:
            if getattr(jax.config, name) not in (default, None):
                stack.enter_context(use_value(default))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield


@contextmanager
def use_device(device: Device | str) -> Iterator[None]:
    """Trace and run the block's JAX operations on `device`, under `use_standard_settings`."""
    with use_standard_settings(), jax.default_device(device):
        yield


@contextmanager
def use_host_device() -> Iterator[None]:
    """Run the block's JAX operations in float64 on `get_host_device()`."""
    with disable_preallocation(), use_device(get_host_device()):
        yield


@cache
def _find_blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  The controller finds only the libraries already loaded.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_thread_count(library: Any, thread_count: int) -> None:
    library.set_num_threads(thread_count)
    # From threadpoolctl 3.8, other threads could not restore the count until this one gave up control.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@_share_between_threads
@contextmanager
def use_single_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread during the block, for the whole process.

    JAX takes Cholesky factors from SciPy's OpenBLAS, whose idle threads spin and so starve XLA's own. The
    blocks factored here are too small to gain from threads, and large suggestions run twice as fast without.
    """
    with ExitStack() as stack:
        for library in _find_blas_libraries():
            stack.callback(_set_thread_count, library, library.num_threads)
            _set_thread_count(library, 1)
        yield


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = float, zeroed: bool = True) -> np.ndarray:
    """Return a NumPy array that XLA's CPU back end reads in place. It copies unaligned arrays at each call.

    The array is filled with zeros, or left uninitialised if `zeroed` is false.
    """
    allocate = np.zeros if zeroed else np.empty
    buffer = allocate(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _ALIGNMENT_BYTES)
