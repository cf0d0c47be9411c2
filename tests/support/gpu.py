"""Running generated kernels: on a GPU if there is one, or else compiled by g++, one thread after another."""

import ctypes
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from backtest.codegen.kernel import KERNEL_NAME
from backtest.compute.kernels import load_kernel
from jaxbo.runtime.devices import list_gpus

CUDA_SHIM = """\
#include <math.h>
#include <string.h>
#define __global__
#define __device__
static thread_local struct { int x; } blockIdx, blockDim, threadIdx;
struct Pointer { void* address; template <class T> operator T*() { return (T*)address; } };
"""


@dataclass(frozen=True)
class FakeGpu:
    """The attributes that the library reads from a `jax.Device`. The defaults are those of an H100."""

    id: int = 0
    compute_capability: str = "9.0"
    core_count: int = 132
    device_kind: str = "Emulated GPU"
    platform: str = "gpu"

    def memory_stats(self):
        return None


class HostKernel:
    """The same source as a shared library, with the `launch` of `cuda.LoadedKernel`."""

    def __init__(self, source):
        if not shutil.which("g++"):
            pytest.skip("without a GPU, generated kernels need g++")
        pointer_count = source.split(KERNEL_NAME)[1].split(")")[0].count("*")
        pointers = ", ".join(f"pointers[{index}]" for index in range(pointer_count))
        launcher = f"""extern "C" void launch(int count, Pointer* pointers) {{
            for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {KERNEL_NAME}(count, {pointers});
        }}"""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "kernel.so")
            command = ["g++", "-O0", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", path]
            subprocess.run(command, input=CUDA_SHIM + source + launcher, text=True, check=True)
            self._library = ctypes.CDLL(path)

    def launch(self, rows, inputs, outputs, concurrency):
        arrays = [rows, *inputs, *outputs]
        assert all(array.flags.c_contiguous for array in arrays)
        self._library.launch(len(rows), (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)))


_compile_for_host = cache(HostKernel)


def load_test_kernel(kernel):
    """Return `kernel` loaded on the first GPU, or compiled for the host if there is none."""
    gpus = list_gpus()[:1]
    return load_kernel(kernel, gpus)[0] if gpus else _compile_for_host(kernel.source)
