"""Cut one or several markets into windows that start and end at the same times."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest.calendars import get_utc_times
from backtest.market.costs import Costs
from backtest.market.market import Market, estimate_bars_per_year, localize_timeline
from backtest.market.portfolio import index_by_trading_date, join_indexes
from backtest.runs.backtester import Backtester, build_backtesters
from backtest.runs.run import record_runs
from backtest.storage.price_identity import compute_data_hash

MIN_WINDOW_BARS = 10


class Span(NamedTuple):
    """The part of a window in which one account trades, as bar indices of that account's own market."""

    account: int
    start: int
    stop: int


class MarketHistory:
    """One account for each market, on the union of the markets' timelines.

    A row is an index into that shared timeline, and a window is a range of rows.

    Attributes:
        backtesters: The backtester of each account.
        markets: The market of each account.
        index: Every time at which any market has a bar.
        times: `index` as NumPy times in UTC.
        rows: The window that covers the whole history.
    """

    def __init__(self, backtesters: list[Backtester]) -> None:
        self.backtesters, self.markets = backtesters, [backtester.market for backtester in backtesters]
        self.index = join_indexes([market.index for market in self.markets] or [pd.DatetimeIndex([])])
        self.times, self.rows = get_utc_times(self.index), range(len(self.index))
        self._accounts_by_window: dict[range, list[tuple[Backtester, int]]] = {}

    def __reduce__(self) -> tuple[type, tuple[list[Backtester]]]:
        """Pickle without the cached windows, each of which would be another copy of the prices."""
        return MarketHistory, (self.backtesters,)

    @property
    def local_index(self) -> pd.DatetimeIndex:
        """`index` in the markets' time zone, if they share one."""
        return localize_timeline(self.index, [x for market in self.markets for x in market.frames.values()])

    @cached_property
    def bars_per_year(self) -> float:
        """The number of rows in a year."""
        return estimate_bars_per_year(self.local_index)

    @cached_property
    def data_hash(self) -> str:
        """The hash of the times and prices."""
        return compute_data_hash(self.markets)

    @property
    def account_settings(self) -> tuple[Costs, float, int]:
        """The costs, initial cash and delay, which all accounts share."""
        first = self.backtesters[0]
        return first.costs, float(first.cash), int(first.delay)

    def find_spans(self, rows: range) -> tuple[Span, ...]:
        """Return the span of each account that can fill an order in the window `rows`."""
        spans = (
            Span(account, max(self._count_bars(market, rows.start), 1), self._count_bars(market, rows.stop))
            for account, market in enumerate(self.markets)
        )
        return tuple(span for span in spans if span.stop > max(span.start, self.backtesters[0].lag))

    def select_accounts(self, rows: range) -> list[tuple[Backtester, int]]:
        """Return, for each of `find_spans(rows)`, a backtester without any later bar, and its start bar."""
        if rows not in self._accounts_by_window:
            pairs = [(self.backtesters[x.account].truncate(x.stop), x.start) for x in self.find_spans(rows)]
            self._accounts_by_window[rows] = pairs
        return self._accounts_by_window[rows]

    def run_window(self, rows: range, params: dict[str, Any]) -> Any:
        """Backtest `params` on the window `rows`, and return the `Run`, or `Runs` for a dict of markets."""
        accounts = dict(self.select_accounts(rows))
        return record_runs(list(accounts), params, starts=list(accounts.values()))

    def truncate(self, row_count: int) -> "MarketHistory":
        """Return the first `row_count` rows, in new backtesters that hold no reference to the later rows."""
        markets = [backtester.market for backtester, _ in self.select_accounts(range(row_count))]
        if not markets:
            return MarketHistory([])
        strategy, trusted_columns = self.backtesters[0].strategy, self.backtesters[0].trusted_columns
        backtesters = build_backtesters(strategy, markets, *self.account_settings)
        return MarketHistory([replace(x, trusted_columns=trusted_columns) for x in backtesters])

    def _count_bars(self, market: Market, row: int) -> int:
        """Return how many bars of `market` precede `row`."""
        times = get_utc_times(market.index)
        return len(times) if row == len(self.times) else int(np.searchsorted(times, self.times[row]))


def align_markets(markets: list[Market]) -> list[Market]:
    """Index separate markets of daily bars by trading date, so that one date is one row of their history."""
    if len(markets) == 1:
        return markets
    frames = index_by_trading_date({market.name: market.frames[market.name] for market in markets})
    return [replace(x, index=frames[x.name].index, frames={x.name: frames[x.name]}) for x in markets]


def split_training_rows(train: Sequence[range], window_count: int, budget_fraction: float) -> list[range]:
    """Return the windows on which a trial is scored.

    Args:
        train: The ranges of training rows.
        window_count: The number of roughly equal windows into which they are split.
        budget_fraction: The fraction to keep, counted from the end: of the windows, or with a `window_count`
            of 1, of the rows.
    """
    row_count = sum(map(len, train))
    windows = []
    for rows in train:
        count = max(round(window_count * len(rows) / row_count), 1)
        edges = (rows.start + len(rows) * part // count for part in range(count + 1))
        windows += [range(*pair) for pair in pairwise(edges)]
    if window_count > 1:
        return windows[-math.ceil(budget_fraction * len(windows) - 1e-9) :]
    remaining, latest = max(round(budget_fraction * row_count), MIN_WINDOW_BARS), []
    for rows in reversed(windows):
        if remaining > 0:
            latest.append(rows[-remaining:])
        remaining -= len(rows)
    return latest[::-1]
