"""`sweep` beside raptorbt, vectorbt and a hand-written Numba loop, in million bars a second."""

from functools import partial

import numpy as np

from benchmarks import backtesters
from benchmarks.backtesters import METRICS, make_minute_bars, sample_parameter_sets, sweep_with_backtest
from benchmarks.table import print_table
from benchmarks.timing import measure_best_time

SIZES = [(100_000, 1), (100_000, 16), (10_000, 4096), (100_000, 1024), (1_000_000, 64)]


def check_peers(bars, sets) -> None:
    """Compare results with unreachable stops, as the rules differ on a bar with a signal and a stop."""
    sets = sets[:8].assign(stop=0.99, target=0.99)
    our_result, long_only = (
        sweep_with_backtest(bars, sets),
        sweep_with_backtest(bars, sets, strategy=backtesters.trade_long_cross_with_stops),
    )
    np.testing.assert_allclose(
        backtesters.sweep_with_vectorbt(bars, sets)[METRICS[1:]], our_result[METRICS[1:]], rtol=1e-6
    )
    # raptorbt pays to close a trade that is open at the end, and rounds its sizes.
    peer_result = np.log1p(backtesters.sweep_with_raptorbt(bars, sets).total_return)
    np.testing.assert_allclose(peer_result, np.log1p(long_only.total_return), rtol=1e-3, atol=backtesters.FEE)


def measure_row(length: int, count: int, numba_sweep) -> list[str]:
    bars, sets = make_minute_bars(length), sample_parameter_sets(count)
    three_metrics, all_metrics = (
        measure_best_time(partial(sweep_with_backtest, bars, sets, metrics)) for metrics in (METRICS, None)
    )
    raptor, numba = (
        measure_best_time(partial(peer, bars, sets))
        for peer in (backtesters.sweep_with_raptorbt, numba_sweep)
    )
    vector = measure_best_time(partial(backtesters.sweep_with_vectorbt, bars, sets), repeats=1)

    np.testing.assert_allclose(three_metrics.result[METRICS], numba.result, rtol=1e-7)
    np.testing.assert_allclose(all_metrics.result[METRICS], numba.result, rtol=1e-7)
    check_peers(bars, sets)

    peer = min(raptor.warm, vector.warm)
    speeds = [
        f"{length * count / timing.warm / 1e6:.1f}"
        for timing in (three_metrics, all_metrics, raptor, vector, numba)
    ]
    return [
        f"{length:,} x {count:,}",
        *speeds,
        f"{peer / three_metrics.warm:.1f}x",
        f"{peer / all_metrics.warm:.1f}x",
    ]


def main() -> None:
    numba_sweep = backtesters.build_numba_sweep()
    header = ["Bars x sets", "Ours, 3 metrics", "Ours, all", "raptorbt", "vectorbt", "Numba loop"]
    print_table(
        [*header, "Ratio, 3 metrics", "Ratio, all"], (measure_row(*size, numba_sweep) for size in SIZES)
    )


if __name__ == "__main__":
    main()
