import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  Loads the second BLAS before the thread counts are read.
from threadpoolctl import threadpool_info

from jaxbo.runtime import devices
from jaxbo.runtime.devices import use_single_blas_thread

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# JAX's CUDA plugin builds its options in this hook, with this function.
PLUGIN = """
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

def initialize():
    print(generate_pjrt_gpu_plugin_options().get("preallocate", "default"))
"""


@pytest.fixture
def run_with_plugin(run_forked, tmp_path):
    """`run_forked` with a JAX plugin that prints its `preallocate` option when the back ends start."""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "recorder.py").write_text(PLUGIN)
    prefix = f"import sys; sys.path.append({str(tmp_path)!r})\n"
    return lambda code, **variables: run_forked(prefix + code, **variables)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["False", "None"]),
        ({PREALLOCATE: "true"}, ["True", "true"]),
        ({"XLA_CLIENT_MEM_FRACTION": "0.2"}, ["default", "None"]),
    ],
)
def test_preallocation_is_disabled_unless_user_configures_memory(run_with_plugin, variables, expected):
    code = f"""
import os
from jaxbo.runtime.devices import initialize_backends
initialize_backends()
print(os.environ.get({PREALLOCATE!r}))
"""
    assert run_with_plugin(code, **variables) == expected


def test_imports_start_no_backend_and_change_no_setting(run_with_plugin):
    code = """
import jax
from jaxbo import *
from backtest import *
assert all(jax.config.values[name] == value for name, value in initial_config.items())
print("imported")
jax.devices()
"""
    assert run_with_plugin(code) == ["imported", "default"]


@pytest.mark.parametrize(
    "call",
    [
        "Problem(space, minimize='value', where=lambda p: jax.numpy.tanh(p['c']) > 0)",
        "Study(Problem(space, minimize='value'), sampler=Bayes(kernel=kernels.RBF() + kernels.RBF()))",
        "Study(Problem(space, minimize='value'), sampler=Random()).ask()",
    ],
)
def test_first_use_of_jax_disables_preallocation(run_with_plugin, call):
    code = f"""
import os, jax
from jaxbo import *
space, switch_interval = {{"c": Choice([1, 2])}}, sys.getswitchinterval()
{call}
print(os.environ.get({PREALLOCATE!r}), sys.getswitchinterval() == switch_interval)
"""
    assert run_with_plugin(code) == ["False", "None", "True"]


def test_study_is_traced_while_backends_start(run_with_plugin):
    code = """
import builtins, threading, jaxbo

class Sampler(jaxbo.Random):
    def propose(self, *arguments):
        proposal = super().propose(*arguments)
        traced.set()
        return proposal

traced, print_now = threading.Event(), print
builtins.print = lambda _: print_now(traced.wait(30))  # Blocks the plugin's hook until the step is traced.
jaxbo.Study(jaxbo.Problem({"x": jaxbo.Float(0, 1)}, minimize="value"), sampler=Sampler()).ask()
"""
    assert run_with_plugin(code) == ["True"]


def test_initialization_error_reaches_thread_that_outlives_main_thread(run_forked):
    code = """
import jax, threading
from jaxbo.runtime.devices import initialize_backends_concurrently

def initialize_after_main_thread():
    threading.main_thread().join()
    try:
        with initialize_backends_concurrently():
            pass
    except RuntimeError as error:
        print("missing" in str(error))

jax.config.update("jax_platforms", "cpu,missing")
threading.Thread(target=initialize_after_main_thread).start()
"""
    assert run_forked(code) == ["True"]


def test_default_device_is_requested_device():
    cpus = tuple(jax.local_devices(backend="cpu"))
    assert devices.get_requested_devices() == ()
    with jax.default_device(cpus[-1]):
        assert (devices.get_requested_devices(), devices.get_default_platform()) == (cpus[-1:], "cpu")
    with jax.default_device("cpu"):
        assert (devices.get_requested_devices(), devices.get_default_platform()) == (cpus, "cpu")


def test_all_devices_are_requested_when_platforms_exclude_cpu(monkeypatch):
    gpus = [SimpleNamespace(platform="gpu", id=index) for index in range(2)]

    def list_local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return gpus

    devices.initialize_backends()
    monkeypatch.setattr(jax, "local_devices", list_local_devices)
    assert devices.get_cpu() is None
    assert devices.get_requested_devices() == devices.list_gpus() == tuple(gpus)


@pytest.mark.parametrize(
    ("core_count", "compute_capability", "datasheet_teraflops"),
    [(132, "9.0", 34.0), (108, "8.0", 9.7), (128, "8.9", 1.3)],
    ids=["H100", "A100", "RTX 4090"],
)
def test_float64_throughput_is_near_datasheet(core_count, compute_capability, datasheet_teraflops):
    gpu = SimpleNamespace(core_count=core_count, compute_capability=compute_capability)
    flops = 2 * devices.estimate_float64_throughput(gpu)  # A datasheet counts a multiply-add as two.
    assert flops == pytest.approx(datasheet_teraflops * 1e12, rel=0.35)


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_thread_count_is_restored_when_another_thread_exits_last():
    entered, released = threading.Event(), threading.Event()

    def hold_limit():
        with use_single_blas_thread():
            entered.set()
            released.wait(10)

    original_counts = get_thread_counts()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            entered.clear()
            released.clear()
            future = pool.submit(hold_limit)
            entered.wait(10)
            with use_single_blas_thread():
                released.set()
                future.result()
                assert 1 in get_thread_counts()
            assert get_thread_counts() == original_counts


@pytest.mark.parametrize("zeroed", [True, False])
def test_aligned_array_is_read_without_copy(zeroed):
    array = devices.allocate_aligned((100, 3), np.float32, zeroed)
    assert np.shares_memory(array, jax.device_put(array, devices.get_cpu()))
    assert not (zeroed and array.any())
