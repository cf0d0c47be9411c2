"""Running a script in a new interpreter, for tests of imports and of process-wide settings."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(code, **variables):
    """Return the words that `code` prints. It inherits no JAX or XLA variable, and gets `variables`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment |= {name: str(value) for name, value in variables.items()}
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()
