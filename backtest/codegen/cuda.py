"""Compiling a generated kernel with NVRTC, and launching it through NVIDIA's `cuda-bindings`.

It takes no memory from JAX. Buffers come from a separate memory pool, which returns all but a little to the
GPU.
"""

import ctypes
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver, nvrtc

from backtest.codegen.kernel import KERNEL_NAME, WARP_SIZE
from backtest.codegen.writer import UnsupportedError

_RETAINED_BYTES = 128 << 20  # Allocating them again would take a tenth of a large sweep's time.
_SCHEDULERS_PER_MULTIPROCESSOR = 4
# The driver reserves a kernel's stack for every thread that the GPU can hold: 8.6 GB of an H100 at this size.
_MAX_STACK_BYTES = 32 << 10
_DEFAULT_STACK_BYTES = 1024


class Binary(NamedTuple):
    """A kernel compiled for one generation of GPUs, with what each of its threads uses."""

    cubin: bytes
    register_count: int
    spilled_bytes: int
    stack_bytes: int


def compile_kernel(source: str, compute_capability: str) -> Binary:
    """Compile `source` for GPUs of `compute_capability`, such as "9.0". It needs no GPU."""
    options = [f"--gpu-architecture=sm_{compute_capability.replace('.', '')}", "--ptxas-options=-v"]
    options += [
        "--fmad=false"
    ]  # Signals must round as written, or a tie would trade otherwise than on a CPU.
    options += ["--disable-warnings", "--no-cache"]  # A cached result comes without its resource report.
    program = _check_status(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        _check_status(
            nvrtc.nvrtcGetProgramLog(
                program, log := bytes(_check_status(nvrtc.nvrtcGetProgramLogSize(program)))
            )
        )
        if status:
            raise RuntimeError(f"NVRTC failed with {status.name}: {log.decode(errors='replace')[:500]}")
        _check_status(
            nvrtc.nvrtcGetCUBIN(program, cubin := bytes(_check_status(nvrtc.nvrtcGetCUBINSize(program))))
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    units = (b"registers", b"bytes spill stores", b"bytes stack frame")
    binary = Binary(cubin, *(max(map(int, re.findall(rb"(\d+) " + unit, log)), default=0) for unit in units))
    if binary.stack_bytes > _MAX_STACK_BYTES:
        raise UnsupportedError(f"each parameter set needs {binary.stack_bytes:,} bytes of stack")
    return binary


class LoadedKernel:
    """A compiled kernel on one GPU, which is a `jax.Device`. Several threads may launch it at once."""

    def __init__(self, binary: Binary, gpu: Any) -> None:
        self._ordinal, self._scheduler_count = (
            gpu.local_hardware_id,
            gpu.core_count * _SCHEDULERS_PER_MULTIPROCESSOR,
        )
        self._stack_bytes = binary.stack_bytes
        with _use_gpu(self._ordinal):
            module = _check_status(driver.cuModuleLoadData(binary.cubin))
            self._function = _check_status(driver.cuModuleGetFunction(module, KERNEL_NAME.encode()))
        weakref.finalize(self, _unload_module, self._ordinal, module).atexit = False

    def launch(
        self, rows: np.ndarray, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], concurrency: int
    ) -> None:
        """Run a thread for each of `rows`, and wait until `outputs` are filled. Arrays are C-contiguous.

        `concurrency` is how many such launches share the GPU, this one included.

        Raises:
            MemoryError: The GPU has too little free memory.
            RuntimeError: The driver reported any other error.
        """
        stream = driver.CUstream(driver.CU_STREAM_PER_THREAD)
        # A warp runs every branch that any of its threads takes, so few rows are spread over partial warps.
        block_size = min(-(-len(rows) * concurrency // self._scheduler_count), WARP_SIZE)
        with _use_gpu(self._ordinal) as pool, ExitStack() as cleanup:
            if self._stack_bytes > _DEFAULT_STACK_BYTES:  # The launch raises the limit, and keeps its memory.
                cleanup.callback(
                    driver.cuCtxSetLimit, driver.CUlimit.CU_LIMIT_STACK_SIZE, _DEFAULT_STACK_BYTES
                )
            cleanup.callback(driver.cuStreamSynchronize, stream)
            pointers = []
            for array in (rows, *inputs, *outputs):
                pointers.append(
                    _check_status(driver.cuMemAllocFromPoolAsync(max(array.nbytes, 1), pool, stream))
                )
                cleanup.callback(driver.cuMemFreeAsync, pointers[-1], stream)
            for array, pointer in zip((rows, *inputs), pointers, strict=False):
                _check_status(driver.cuMemcpyHtoDAsync(pointer, array.ctypes.data, array.nbytes, stream))
            arguments = (len(rows), *map(int, pointers)), (ctypes.c_int, *[ctypes.c_void_p] * len(pointers))
            grid = -(-len(rows) // block_size), 1, 1
            _check_status(
                driver.cuLaunchKernel(self._function, *grid, block_size, 1, 1, 0, stream, arguments, 0)
            )
            for array in outputs:
                array.fill(0)  # The page faults of new memory are paid while the kernel runs.
            for array, pointer in zip(outputs, pointers[-len(outputs) :], strict=True):
                _check_status(driver.cuMemcpyDtoHAsync(array.ctypes.data, pointer, array.nbytes, stream))
            _check_status(driver.cuStreamSynchronize(stream))


def _unload_module(ordinal: int, module: Any) -> None:
    with _use_gpu(ordinal):
        driver.cuModuleUnload(module)


@cache
def _open_gpu(ordinal: int) -> tuple[Any, Any]:
    """Return the GPU's primary context, which JAX uses too, and a new memory pool."""
    _check_status(driver.cuInit(0))
    context = _check_status(driver.cuDevicePrimaryCtxRetain(_check_status(driver.cuDeviceGet(ordinal))))
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    pool = _check_status(driver.cuMemPoolCreate(properties))
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    _check_status(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(_RETAINED_BYTES)))
    return context, pool


@contextmanager
def _use_gpu(ordinal: int) -> Iterator[Any]:
    """Make the GPU's context current in this thread, and give its memory pool."""
    context, pool = _open_gpu(ordinal)
    _check_status(driver.cuCtxPushCurrent(context))
    try:
        yield pool
    finally:
        driver.cuCtxPopCurrent()


def _check_status(reply: tuple[Any, ...]) -> Any:
    """Return the value in a binding's (status, value) reply, if it has one, or raise for its status."""
    status, *values = reply
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError("the GPU is out of memory")
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return values[0] if values else None
