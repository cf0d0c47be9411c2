"""Each interface, small and large, on a problem and a strategy that nothing was tuned on.

A case takes two new processes: the first compiles, and the second finds its programs on disk and then calls
again, warm. Peak memory is the first's. Imports and commands are timed as whole processes, and the other
cases without their imports. Give interfaces, such as `sweep tune`, to run only those.
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import backtests, searches
from benchmarks.launching import BENCHMARK_DIRECTORY, COMMAND_LINE, call_in_process, run_python
from benchmarks.table import format_duration, format_size, print_table
from benchmarks.timing import measure_workload

SEARCHES = [{"trials": 40, "dimensions": 4}, {"trials": 150, "dimensions": 12}]
TUNINGS = [{"bars": 2_500, "trials": 30, "folds": 3}, {"bars": 50_000, "trials": 100, "folds": 5}]
CALLS = {
    "Search.run": (searches.prepare_pure_loop, SEARCHES),
    "Study": (searches.prepare_ask_tell, SEARCHES),
    "optimize": (searches.prepare_optimize, SEARCHES),
    "JaxboSampler": (searches.prepare_optuna, SEARCHES),
    "run": (backtests.prepare_run, [{"bars": 2_500}, {"bars": 700_000}]),
    "sweep": (backtests.prepare_sweep, [{"bars": 2_500, "sets": 24}, {"bars": 50_000, "sets": 1_000}]),
    "tune": (backtests.prepare_tune, TUNINGS),
}
IMPORTS = ["import jax", "import jaxbo", "from backtest import sweep", "from backtest import tune"]


def time_process(*arguments: object) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        first, cached = (run_python(*arguments, cache=cache) for _ in range(2))
    return [
        format_duration(first.seconds),
        format_duration(cached.seconds),
        "",
        f"{first.peak_megabytes:.0f}",
    ]


def generate_import_rows() -> Iterator[list[str]]:
    for statement in IMPORTS:
        yield [f"`{statement}`", "", *time_process("-c", statement)]


def generate_call_rows(name: str) -> Iterator[list[str]]:
    workload, sizes = CALLS[name]
    for size in sizes:
        with tempfile.TemporaryDirectory() as cache:
            first = call_in_process(measure_workload, partial(workload, **size), 0, cache=cache)
            cached = call_in_process(measure_workload, partial(workload, **size), cache=cache)
        times = map(format_duration, (first.result.first, cached.result.first, cached.result.warm))
        yield [f"`{name}`", format_size(size), *times, f"{first.peak_megabytes:.0f}"]


def measure_command(command: str, size: dict[str, int], flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        backtests.make_market(size["bars"]).to_csv(file := Path(directory, "bars.csv"))
        strategy = f"--strategy={BENCHMARK_DIRECTORY / 'dip_strategy.py'}:buy_dips"
        costs = f"--fee={backtests.COSTS.fee}", f"--slippage={backtests.COSTS.slippage}"
        figures = time_process(*COMMAND_LINE, command, file, strategy, *costs, *flags)
    return [f"`backtest {command}`", format_size(size), *figures]


def generate_command_rows() -> Iterator[list[str]]:
    yield ["`backtest --help`", "", *time_process(*COMMAND_LINE, "--help")]
    yield measure_command(
        "run", {"bars": 2_500}, [f"--set={name}={x}" for name, x in backtests.PARAMS.items()]
    )
    yield measure_command(
        "tune", TUNINGS[-1], [f"--{name}={TUNINGS[-1][name]}" for name in ("trials", "folds")]
    )


PARTS = {
    "imports": generate_import_rows,
    **{name: partial(generate_call_rows, name) for name in CALLS},
    "commands": generate_command_rows,
}

if __name__ == "__main__":
    header = ["Interface", "Size", "First call", "From the disk cache", "Warm", "Peak MB"]
    print_table(header, (row for name in sys.argv[1:] or PARTS for row in PARTS[name]()))
