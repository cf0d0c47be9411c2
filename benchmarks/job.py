"""The whole job as one process: five folds and a final fit of 100 trials each, on hourly BTC prices.

Ours is the command with its report. The peer is the script of vectorbt and Optuna's TPE beside the prices.
Their runs are interleaved. After the first run, which compiles, each figure is the median of three.
"""

import statistics
import tempfile

from benchmarks.launching import BENCHMARK_DIRECTORY, COMMAND_LINE, Process, run_python
from benchmarks.suite.real import PRICES
from benchmarks.table import print_table

FILE = PRICES / "binance_BTCUSDT_perp_1h.csv.gz"
FLAGS = "--trials 100 --folds 5 --fee 0.00055 --slippage 0.0002 --at-least trades=20 --open-holdout"
JAXBO_COMMAND = [
    *COMMAND_LINE,
    "tune",
    FILE,
    "--strategy",
    f"{BENCHMARK_DIRECTORY / 'job_strategy.py'}:trade_cross",
    *FLAGS.split(),
]
PEER_COMMAND = [PRICES.parent / "experiments" / "peers_job.py", FILE]


def format_row(label: str, pairs: list[tuple[Process, Process]]) -> list[str]:
    sides = list(zip(*pairs, strict=True))
    our_seconds, peer_seconds = (statistics.median(run.seconds for run in side) for side in sides)
    peaks = " / ".join(f"{statistics.median(run.peak_megabytes for run in side):.0f}" for side in sides)
    return [label, f"{our_seconds:.1f}", f"{peer_seconds:.1f}", f"{peer_seconds / our_seconds:.1f}x", peaks]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        first, *later = [
            (run_python(*JAXBO_COMMAND, cache=cache), run_python(*PEER_COMMAND, cache=cache))
            for _ in range(4)
        ]
    header = ["Run", "Ours, s", "vectorbt and TPE, s", "Ratio", "Peak MB: ours / theirs"]
    print_table(header, [format_row("First", [first]), format_row("Second", later)])
