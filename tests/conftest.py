import gc
import os
import tempfile

# Idle BLAS threads spin, and take the core of another test process. NumPy reads this when it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

from backtest.storage import ledger
from jaxbo.runtime import compilation

# The import also keeps every test from reaching the real host.
from tests.support.bybit import bybit  # noqa: F401


@pytest.fixture(autouse=True)
def _forget_sweeps():
    """Keep one test's sweeps from counting against the verdicts of later tests."""
    yield
    ledger._process_sweeps.clear()


def pytest_addoption(parser):
    parser.addoption(
        "--optimized", action="store_true", help="compile as users do, which takes twice as long"
    )


def pytest_configure(config):
    """Share a compilation cache among this run's processes, unless the environment names one."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # Exporting lowers a program twice, and helps only later processes. This marks the source as edited since
    # its import, which turns exports off; child processes and tests that set `math.inf` still export.
    compilation.IMPORT_TIME = 0.0
    gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
    if not config.getoption("--optimized"):
        # Most programs here run for milliseconds. Child processes inherit the settings.
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        # Parallel code generation only adds overhead when each core already runs tests.
        flags = "--xla_cpu_parallel_codegen_split_count=1"
        if jax.__version_info__ < (0, 11):
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ.setdefault("XLA_FLAGS", flags)
