import os

import pytest

from benchmarks.launching import call_in_process, run_python


def test_peak_memory_excludes_parent_process(tmp_path):
    """This process holds JAX, which takes over 100 MB."""
    idle, busy = (
        run_python("-c", f"b'x' * {size}", cache=str(tmp_path)).peak_megabytes for size in (0, 100 * 2**20)
    )
    assert idle < 50
    assert 100 < busy < 150


def test_call_receives_environment_and_returns_result(tmp_path):
    assert call_in_process(os.getenv, "COLOUR", cache=str(tmp_path), COLOUR="red").result == "red"


def test_child_failure_raises_with_stderr(tmp_path):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_python("-c", "1 / 0", cache=str(tmp_path))
