import os
import platform
from functools import partial

import numpy as np
import pytest

from benchmarks import gpu
from benchmarks.launching import Process
from benchmarks.timing import Timing

CPU = np.array([[1.5, 0.0, np.nan], [2000.0, -0.3, np.inf]])


def replace_element(index, value):
    result = CPU.copy()
    result[index] = value
    return result


def compare_results(cpu_result, gpu_result, compared=True):
    case = gpu.Case("sweep", print, {"sets": 2}, compared)
    processes = {
        "cpu": Process(9, 400, Timing(2.0, 0.5, cpu_result)),
        "": Process(9, 1500, Timing(3.0, 0.1, gpu_result)),
    }
    gpu.compare_cases([case], lambda platforms, _: processes[platforms], {0: 0.4})


def test_rounding_differences_are_accepted(capsys):
    compare_results(CPU, CPU * (1 + 1e-12) + 1e-15)
    assert (
        "| sweep | sets 2 | 2 s | 3 s | 500 ms | 100 ms | 5.0x | 400 and 1,500 | 400 ms: 4x | 1e-12 |"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("cpu_result", "gpu_result"),
    [
        (CPU, replace_element((0, 0), 1.500001)),
        (CPU, replace_element((0, 1), 1e-6)),
        (CPU, replace_element((1, 1), np.nan)),
        (CPU, replace_element((0, 2), 0.0)),
        (CPU, replace_element((1, 2), -np.inf)),
        (CPU, CPU[:1]),
        (CPU * np.nan, CPU * np.nan),
    ],
)
def test_mismatched_results_exit_with_error_after_table(cpu_result, gpu_result, capsys):
    with pytest.raises(SystemExit, match=r"differ .* sweep \(sets 2\)"):
        compare_results(cpu_result, gpu_result)
    assert "| sweep |" in capsys.readouterr().out


def test_uncompared_case_accepts_different_results():
    compare_results(CPU, CPU + 1, compared=False)


@pytest.mark.slow
def test_main_compares_results_of_two_processes(monkeypatch, capsys):
    same, different = (partial(partial, function) for function in (os.cpu_count, os.getpid))
    monkeypatch.setattr(gpu, "CASES", [gpu.Case("cores", same, {}), gpu.Case("process", different, {})])
    monkeypatch.setattr(
        gpu, "get_gpu_name", platform.python_version
    )  # Any name, which the new process can look up.
    with pytest.raises(SystemExit, match=r"1e-09 in process \(\)\.$"):
        gpu.main([])
    assert "| cores |" in capsys.readouterr().out
