"""`read_bars` against `pandas.read_csv` with dates parsed, on clean files of five million rows."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import backtest
from benchmarks.table import print_table
from benchmarks.timing import measure_best_time

ROWS = 5_000_000


def write_csv(path: Path, suffix: str | None) -> None:
    """Write with Arrow, ten times as fast as `to_csv`. With no `suffix`, times are epochs."""
    bars = backtest.synthetic_bars(ROWS, volatility=0.0005, interval="min").round(4)
    seconds = bars.index.tz_localize(None).to_numpy("datetime64[s]")
    times = (
        1000 * seconds.astype(int)
        if suffix is None
        else np.strings.add(seconds.astype("S19"), suffix.encode())
    )
    with path.open("wb") as file:
        file.write(b"time,open,high,low,close,volume\n")
        table = pa.table({"time": pa.array(times).cast(pa.string()), **bars})
        csv.write_csv(table, file, csv.WriteOptions(include_header=False, quoting_style="none"))


def read_epochs(path: Path) -> pd.DataFrame:
    frame = pd.read_csv(path, index_col=0)
    return frame.set_axis(pd.to_datetime(frame.index, unit="ms"))


def measure_row(suffix: str | None) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "bars.csv"
        write_csv(path, suffix)
        read = read_epochs if suffix is None else partial(pd.read_csv, index_col=0, parse_dates=True)
        peer_result = measure_best_time(partial(read, path), repeats=1)
        our_result = measure_best_time(partial(backtest.read_bars, path), repeats=1)
        size = path.stat().st_size
    np.testing.assert_allclose(our_result.result, peer_result.result)
    assert (our_result.result.index.tz_localize(None) == peer_result.result.index.tz_localize(None)).all()
    seconds = [f"{x.warm:.2f}" for x in (peer_result, our_result)]
    example = "1420070400000" if suffix is None else f"2015-01-01T00:00:00{suffix}"
    return [example, f"{size / 1e6:.0f}", *seconds, f"{our_result.warm / peer_result.warm:.2f}"]


if __name__ == "__main__":
    header = [f"{ROWS:,} rows, times as", "MB", "pandas.read_csv, s", "read_bars, s", "Ratio (target: 1.5)"]
    print_table(header, map(measure_row, ["", "+00:00", None]))
