"""Running scripts in processes whose JAX back ends have not started, at the cost of one import of JAX."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_SERVER = """
import gc, json, os, sys, jax
initial_config = dict(jax.config.values)
from jaxbo import minimize
gc.freeze()  # Shortens each child's exit.
for line in sys.stdin:
    code, variables = json.loads(line)
    if os.fork() == 0:
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(f"{sys.argv[1]}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
        os.environ.update(variables)
        exec(code, {"initial_config": initial_config})
        break
    print(os.wait()[1], flush=True)
"""


@pytest.fixture(scope="session")
def run_forked(tmp_path_factory):
    """A function like `processes.run_python`, in a fork of a process that has imported `jaxbo.minimize`.

    The script can read JAX's settings from before that import as `initial_config`. JAX has already read its
    `JAX_` variables, so set those with `jax.config.update`.
    """
    if not hasattr(os, "fork"):
        pytest.skip("requires os.fork")
    directory = tmp_path_factory.mktemp("fork_server")
    (directory / "jax_plugins").mkdir()  # JAX looks for plugins only if this namespace exists at its import.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), str(directory)])
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")

    def run_script(code, **variables):
        print(json.dumps([code, variables], default=str), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", (directory / "stderr").read_text()
        return (directory / "stdout").read_text().split()

    command, pipe = [sys.executable, "-c", _SERVER, directory], subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as server:
        yield run_script
