"""The time and size of the reports. The checks, which the command line prints anyway, are timed apart."""

import tempfile
from pathlib import Path

import backtest
import jaxbo
from backtest.strategies import sma_cross
from benchmarks.table import print_table
from benchmarks.timing import time_once

SPACE = {"fast": jaxbo.Int(2, 4), "slow": jaxbo.Int(5, 12)}  # About a trade in ten bars.


def time_call(call) -> str:
    return f"{time_once(call)[0]:.2f} s"


def measure_row(length: int, path: Path) -> list[str]:
    bars = backtest.synthetic_bars(length, volatility=0.001, edge=0.2, interval="1min")
    costs = backtest.Costs(1e-5)
    tuned = backtest.tune(sma_cross, bars, SPACE, trials=20, costs=costs)
    run = backtest.run(sma_cross, bars, tuned.best_params, costs=costs)
    checks = time_call(lambda: (tuned.checks, tuned.overfitting, tuned.learning_curve))
    pages = [
        f"{time_call(lambda x=x: x.report(path))}, {path.stat().st_size // 1000} kB" for x in (tuned, run)
    ]
    return [f"{length:,}", f"{run.metrics['trades']:,}", checks, *pages]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output_directory:
        rows = (
            measure_row(length, Path(output_directory, "report.html")) for length in (3000, 50_000, 1_000_000)
        )
        print_table(["Bars", "Trades", "Checks", "tuned.report", "run.report"], rows)
