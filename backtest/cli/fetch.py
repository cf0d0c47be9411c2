"""Download bars and funding rates from Bybit, for `backtest fetch` and for bybit:SYMBOL sources."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pandas as pd

import backtest
from backtest.cli.options import Flags
from backtest.cli.output import move_file, print_lines, show_progress
from backtest.data import bybit
from backtest.data.bybit.client import get_interval
from backtest.data.writing import write_atomically

# Such as BTCUSDT-27JUN25, BTCUSDH25 or BTCUSD0625. A perpetual's symbol ends with a currency or with PERP.
_DATED_FUTURE_PATTERN = re.compile(r".+\d\d")
_MAX_FUNDING_INTERVAL = pd.Timedelta(hours=8)


def fetch_symbol(flags: Flags) -> None:
    """Run `backtest fetch`."""
    symbol = flags.symbol.upper().removeprefix("BYBIT:")
    output_path = Path(flags.out or _build_file_name(symbol, flags))
    for path in map(Path, filter(None, [output_path, flags.funding])):
        has_extension = path.name.lower().endswith((".csv", ".csv.gz", ".parquet"))
        if not has_extension or not path.parent.is_dir() or path.is_dir():
            raise ValueError(
                f"output must be a .csv, .csv.gz or .parquet file in an existing directory, got {path}"
            )
    if (
        flags.funding
        and str(Path(flags.funding).resolve()).casefold() == str(output_path.resolve()).casefold()
    ):
        raise ValueError(f"--funding and --out must be different files, got {flags.funding} for both")
    bars = download_bars(symbol, flags)
    _write_table(bars, output_path, backtest.read_bars)
    print_lines(*f"Wrote {output_path}: {backtest.audit(bars)}".split("\n"))
    if flags.funding:
        rates = download_funding(symbol, bars, flags).to_frame(column := "funding_rate")
        _write_table(rates, Path(flags.funding), lambda path: backtest.read_funding(path).to_frame(column))
        print_lines(f"Wrote {flags.funding}: {len(rates):,} funding rates")


def download_bars(symbol: str, flags: Flags) -> pd.DataFrame:
    """Download the bars that --interval, --category, --since, --until and --last select."""
    if not flags.interval:
        raise ValueError(
            f"--interval is required to download {symbol} from Bybit; for example, --interval 1h"
        )
    options = {name: getattr(flags, name) for name in ("category", "since", "until", "last")}
    with show_progress("Candles") as progress:
        return bybit.fetch_bars(symbol, flags.interval, progress=progress, **options)


def download_funding(symbol: str, bars: pd.DataFrame, flags: Flags) -> pd.Series:
    """Download the funding rates during `bars`. A dated future pays no funding, so its rates are zero."""
    zero_rates = pd.Series(0.0, bars.index, name="funding")
    if flags.category != "spot" and _DATED_FUTURE_PATTERN.fullmatch(symbol.strip().upper()):
        return zero_rates
    with show_progress("Funding") as progress:
        try:
            return bybit.fetch_funding(
                symbol, category=flags.category, since=bars.index[0], until=flags.until, progress=progress
            )
        except bybit.EmptyRange:
            if bars.index[-1] - bars.index[0] >= _MAX_FUNDING_INTERVAL:
                raise
            return zero_rates


def format_closing_time(opening_time: pd.Timestamp, interval: str) -> str:
    """Return the closing time of the bar that opens at `opening_time`, as a value for --until."""
    milliseconds = get_interval(interval).get_next_open(int(1000 * opening_time.timestamp()))
    return f"{pd.Timestamp(milliseconds, unit='ms'):%Y-%m-%dT%H:%M}"


def _build_file_name(symbol: str, flags: Flags) -> str:
    """Return a default file name. 1M becomes 1mo, to differ from 1m on case-insensitive file systems."""
    interval = str(flags.interval).strip().replace("M", "mo")
    return f"{''.join(filter(str.isalnum, symbol))}{'_spot' * (flags.category == 'spot')}_{interval}.csv"


def _write_table(table: pd.DataFrame, path: Path, read: Callable[[Path], pd.DataFrame]) -> None:
    """Write `table` to `path`. An existing file is renamed first, unless `table` contains all of its rows."""
    with write_atomically(path) as temporary_path:
        (table.to_parquet if path.suffix.lower() == ".parquet" else table.to_csv)(temporary_path)
        if not path.exists():
            return
        with suppress(ValueError):
            existing = read(path)
            if (
                table.reindex(existing.index, columns=existing.columns).to_numpy() == existing.to_numpy()
            ).all():
                return
        print_lines(f"{path} contained other rows, and was renamed to {move_file(path, path)}")
