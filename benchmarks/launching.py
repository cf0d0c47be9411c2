"""Running code in a new process, which inherits no threads, compiled programs or peak memory."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent
COMMAND_LINE = ("-c", "from backtest.cli import main; main()")


class Process(NamedTuple):
    seconds: float  # From start to exit.
    peak_megabytes: float
    result: Any = None


def run_python(*arguments: object, cache: str, **variables: str) -> Process:
    """Run Python in a new directory, where there is nothing to resume. JAX keeps its programs in `cache`."""
    environment = os.environ | variables
    environment["JAX_COMPILATION_CACHE_DIR"] = cache
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(BENCHMARK_DIRECTORY.parent), os.getenv("PYTHONPATH")])
    )
    command = [sys.executable, "-m", "benchmarks.stopwatch", sys.executable, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as directory:
        completed = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if completed.returncode:
        raise RuntimeError(
            f"{' '.join(command[3:])} exited with status {completed.returncode}:\n{completed.stderr}"
        )
    return Process(*map(float, completed.stdout.split()))


def call_in_process(function: Callable, *arguments: object, cache: str, **variables: str) -> Process:
    """Call a module-level function in a new process, with these environment `variables` added.

    The arguments and the result are pickled, so none of their classes may come from the running script.
    """
    module = sys.modules[function.__module__].__spec__.name  # Its own name, even if it runs as `__main__`.
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "exchange")
        file.write_bytes(pickle.dumps(arguments))
        process = run_python("-m", __name__, f"{module}:{function.__name__}", file, cache=cache, **variables)
        return process._replace(result=pickle.loads(file.read_bytes()))


if __name__ == "__main__":
    function, file = pkgutil.resolve_name(sys.argv[1]), Path(sys.argv[2])
    file.write_bytes(pickle.dumps(function(*pickle.loads(file.read_bytes()))))
