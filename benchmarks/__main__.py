"""Run benchmarks and print their tables in Markdown, as docs/benchmarks.md holds them."""

import argparse
import os
import platform
import subprocess
import sys
from importlib.metadata import version

NAMES: tuple[str, ...] = ("suggest", "regret", "process", "sweep", "strategies", "reading")
NAMES += ("peaks", "tpe", "batches", "budgets", "verdict", "plateau", "brute_force", "flips", "report")
NAMES += ("journal", "kills", "workers", "quality", "dimensions", "goals", "job", "leaks")
NAMES += ("interfaces", "growth", "gpu", "gpu_fit")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"unknown benchmark name: {', '.join(sorted(unknown))}")
    software = f"Python {platform.python_version()}, jax {version('jax')}"
    print(f"{os.cpu_count()} cores, {platform.machine()}, {software}")
    for name in names:
        print(f"\n## {name}\n", flush=True)
        # One process for each, so that no benchmark inherits another's threads, caches or peak memory.
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
            sys.exit(f"The benchmark {name} failed.")


if __name__ == "__main__":
    main()
