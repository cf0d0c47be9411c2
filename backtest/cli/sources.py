"""Load the prices and costs that a command's options specify: from files, from Bybit, or synthetic."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

import backtest
from backtest import strategies
from backtest.calendars import DAY, MIN_DAILY_STEP, Calendar
from backtest.cli.options import Flags, parse_assignments, split_items
from backtest.cli.output import print_lines
from backtest.market.costs import SOFT_LIMITS, VENUE_FEES, Costs
from backtest.market.market import map_frames
from backtest.market.portfolio import index_by_trading_date
from backtest.runs.backtester import AnyBars

_BYBIT_PREFIX = "bybit:"
_SYNTHETIC_NAME = "a seeded synthetic market with a planted trend (no file was given)"

_FORWARDED_FLAGS = ("dayfirst", "timezone", "decimal", "encoding", "ticker", "adjust")
# The option for each keyword argument of the file readers.
_READER_FLAGS = {
    "adjust": "--no-adjust",
    "columns": "--columns ROLE=NAME",
    "dayfirst": "--dayfirst or --monthfirst",
    "decimal": "--decimal MARK",
    "encoding": "--encoding NAME",
    "percent": "--funding-percent or --funding-fraction",
    "ticker": "--ticker NAME",
    "timezone": "--timezone NAME",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """The market data and account settings of one command.

    Attributes:
        frames: The bars of each source.
        is_portfolio: Whether the sources share one account.
        account: The keyword arguments that `run`, `sweep` and `tune` share: costs, delay, cash and
            trusted_columns.
        command: A command line that loads the same bars again, even after Bybit has newer ones.
    """

    frames: dict[str, pd.DataFrame]
    is_portfolio: bool
    account: dict[str, Any]
    command: str

    @property
    def bars(self) -> AnyBars:
        """The `bars` argument of `run`, `sweep` and `tune`."""
        return backtest.Portfolio(self.frames) if self.is_portfolio else _unwrap_single(self.frames)

    def print_header(self, title: str) -> None:
        """Print `title` with the names of the sources, and then the costs."""
        costs = self.account["costs"]
        charges = f"Fee {100 * costs.fee:g}% and slippage {100 * costs.slippage:g}% each way"
        if interest_rate := costs.get_interest_rate(self.frames):
            charges += f"; borrowed cash at {100 * interest_rate:g}% a year"
        if costs.funding is not None:
            charges += "; funding included"
        elif costs.fee == VENUE_FEES["bybit_perpetual"]:
            charges += "; no funding is charged (see --funding)"
        print_lines(f"{title} on {', '.join(self.frames)}", charges)
        self.print_trusted_columns()

    def print_trusted_columns(self) -> None:
        """Print the names that --trust-column exempts from the leakage check, if there are any."""
        if names := self.account["trusted_columns"]:
            print_lines(f"Trusted, and so not checked for look-ahead: {', '.join(names)}")

    def print_audit(self, end: pd.Timestamp | None = None) -> dict[str, Any]:
        """Print the data audit of the bars up to and including `end`, and return it as JSON fields."""
        aligned = index_by_trading_date(self.frames)  # `end` is on this index in a portfolio and in tune.
        fields = {}
        for name, frame in self.frames.items():
            if row_count := len(aligned[name].loc[:end]):
                audit = backtest.audit(frame.iloc[:row_count])
                print_lines(*f"{name if len(self.frames) > 1 else 'Data'}: {audit}".split("\n"))
                fields[name] = dataclasses.asdict(audit)
        print_lines("")
        return fields if len(self.frames) > 1 else _unwrap_single(fields)


@contextmanager
def add_flag_hints(**overrides: str) -> Iterator[None]:
    """Append to a reader's `ValueError` the option for each keyword argument that its message names."""
    try:
        yield
    except ValueError as error:
        hints = [x for name, x in (_READER_FLAGS | overrides).items() if re.search(rf"\b{name}=", str(error))]
        if not hints:
            raise
        raise ValueError(f"{error}\nOn the command line: {'; '.join(hints)}") from error


def load_inputs(flags: Flags) -> Inputs:
    """Load the sources, or a synthetic market if there are none, and build the costs."""
    _check_sources(flags)
    venue, funding, command = flags.venue, None, flags.command
    if flags.sources and _is_bybit_source(flags.sources[0]):
        frames, funding, end = _download_sources(flags)
        venue = venue or ("bybit_spot" if flags.category == "spot" else "bybit_perpetual")
        command += "" if flags.until else f" --until {end}"
    else:
        frames = {path: _read_prices(path, flags) for path in flags.sources}
        frames = frames or {_SYNTHETIC_NAME: backtest.synthetic_bars(edge=0.17)}
        frames = {name: _select_bars(name, bars, flags) for name, bars in frames.items()}
        frames = _resample_to_daily(frames) if flags.portfolio else frames
        if venue == "bybit_perpetual" and not flags.funding:
            raise ValueError(
                "--venue bybit_perpetual requires --funding FILE, because a perpetual pays funding; backtest "
                "fetch --funding writes that file. To omit funding, pass --fee 0.055% instead of --venue"
            )
    if flags.funding:
        funding = _read_funding(flags)
    rates = {name: getattr(flags, name) for name in SOFT_LIMITS} | {"funding": funding}
    rates["fee"] = VENUE_FEES.get(venue) if flags.fee is None else flags.fee
    # The option types and `read_funding` have already checked the units.
    unchecked: dict[str, Any] = {name: backtest.Unchecked(x) for name, x in rates.items() if x is not None}
    account = {"costs": Costs(**unchecked), "delay": flags.delay, "trusted_columns": flags.trusted_columns}
    if flags.cash is not None:
        account["cash"] = flags.cash
    return Inputs(frames, flags.portfolio, account, command)


def _is_bybit_source(source: str) -> bool:
    return source.lower().startswith(_BYBIT_PREFIX)


def _check_sources(flags: Flags) -> None:
    sources = flags.sources
    if len(set(sources)) < len(sources):
        raise ValueError(f"sources must be distinct, got {' '.join(sources)}; remove the duplicate")
    if len(sources) < 2:
        if flags.portfolio:
            raise ValueError(
                f"--portfolio requires 2 or more sources, got {len(sources)}; add one or omit it"
            )
    elif flags.funding or len(set(map(_is_bybit_source, sources))) > 1:
        raise ValueError(
            f"multiple sources must be all files or all from Bybit, with no --funding, got "
            f"{' '.join(sources)}; for other combinations, pass a dict of markets in Python"
        )
    elif not all(split.startswith(tuple(f"{x}:" for x in sources)) for split in flags.splits):
        raise ValueError(
            f"with multiple sources, --split must start with its source, such as {sources[0]}:2000-03-20=2, "
            f"got {' '.join(flags.splits)}"
        )


def _download_sources(flags: Flags) -> tuple[dict[str, pd.DataFrame], Any, str]:
    """Return the bars of each Bybit source, their funding rates, and the closing time of the last bar."""
    from backtest.cli import fetch

    symbols = {source: source[len(_BYBIT_PREFIX) :] for source in flags.sources}
    frames = {
        source: backtest.as_bars(fetch.download_bars(symbol, flags), splits=_parse_splits(source, flags))
        for source, symbol in symbols.items()
    }
    funding = None
    if flags.category != "spot" and not flags.funding:
        funding = _unwrap_single({x: fetch.download_funding(symbols[x], frames[x], flags) for x in frames})
    return (
        frames,
        funding,
        fetch.format_closing_time(max(x.index[-1] for x in frames.values()), flags.interval),
    )


def _read_prices(path: str, flags: Flags) -> pd.DataFrame:
    if "=" in path and not Path(path).expanduser().exists():
        raise ValueError(f"source {path} is not a file; pass --set or --range before each parameter")
    if path in strategies.__all__ or re.search(r"\.py(:\w+)?$", path):
        raise ValueError(f"source {path} is a strategy, not a price file; pass --strategy {path}")
    columns = _parse_columns("--columns", flags.columns)
    options = {name: getattr(flags, name) for name in _FORWARDED_FLAGS}
    with add_flag_hints():
        return backtest.read_bars(path, columns=columns, splits=_parse_splits(path, flags), **options)


def _read_funding(flags: Flags) -> pd.Series:
    options = {
        "timezone": flags.funding_timezone,
        "percent": flags.funding_percent,
        "encoding": flags.encoding,
    }
    columns = _parse_columns("--funding-columns", flags.funding_columns)
    with add_flag_hints(columns="--funding-columns ROLE=NAME", timezone="--funding-timezone NAME"):
        return backtest.read_funding(flags.funding, columns=columns, dayfirst=flags.dayfirst, **options)


def _parse_splits(source: str, flags: Flags) -> dict[str, str]:
    """Return the split ratios of `source` by date. With multiple sources, --split is SOURCE:DATE=RATIO."""
    prefix = f"{source}:"
    splits = [x.removeprefix(prefix) for x in flags.splits if len(flags.sources) == 1 or x.startswith(prefix)]
    return parse_assignments("--split", splits)


def _parse_columns(flag: str, values: Sequence[str]) -> dict[str, str] | list[str] | None:
    items = split_items(values)
    return parse_assignments(flag, items) if any("=" in item for item in items) else items or None


def _select_bars(name: str, bars: pd.DataFrame, flags: Flags) -> pd.DataFrame:
    """Apply --since, --until, --interval and --last, in that order."""
    calendar = Calendar.create_from_bars(bars)

    def find_row(flag: str, time: str | None) -> int | None:
        try:
            return None if time is None else calendar.find_row(time)
        except ValueError:
            raise ValueError(f"{flag} must be a date or time such as 2021-01-01, got {time!r}") from None

    bars = bars.iloc[find_row("--since", flags.since) : find_row("--until", flags.until)]
    if bars.empty:
        start, end = calendar.index[[0, -1]]
        raise ValueError(
            f"--since and --until select no bars; {name} spans {start:%Y-%m-%d} to {end:%Y-%m-%d}"
        )
    if flags.interval:
        label = name if len(flags.sources) > 1 else None  # `map_frames` prefixes errors with the label.
        bars = map_frames(lambda frame: backtest.resample(frame, flags.interval), {label: bars})[label]
    return bars.iloc[-flags.last :] if flags.last else bars


def _resample_to_daily(frames: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Return `frames` with the intraday ones resampled to daily bars, if any of the others is daily."""
    steps = {name: Calendar.create_from_bars(bars).step for name, bars in frames.items() if len(bars) > 1}
    if DAY not in steps.values():
        return frames
    intraday = {name: frames[name] for name, step in steps.items() if step < MIN_DAILY_STEP}
    for name in intraday:
        print_lines(f"{name} is resampled to 1d, the interval of the portfolio's other bars")
    daily: dict[Any, pd.DataFrame] = map_frames(lambda bars: backtest.resample(bars, "1d"), intraday)
    return frames | daily


def _unwrap_single(values: dict[str, Any]) -> Any:
    """Return the only value of a dict with one entry, and any other dict unchanged."""
    return next(iter(values.values())) if len(values) == 1 else values
