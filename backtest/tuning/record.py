"""The walk-forward record: each test window traded once, with the parameters from its training window.

The verdict, the diagnostics, the table of folds and the report all read this one record.
"""

# mypy: disable-error-code="override"

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from backtest.compute.batching import map_in_threads
from backtest.metrics import COST_METRICS
from backtest.runs.scoring import compute_returns
from backtest.runs.segment import EquitySegment, RunSegment, find_latest_rows
from backtest.tuning.blocks import (
    AccountBlocks,
    average_accounts,
    compute_liquidated_equity,
    find_block_starts,
)
from backtest.tuning.windows import MarketHistory
from backtest.validation.alpha import BlockReturns, BlockSums
from backtest.validation.statistics import compute_sharpe


class TradedWindow(NamedTuple):
    """The result of trading one window.

    Attributes:
        rows: The window.
        segment: The run of each account that can trade in it, before the cost of the final liquidation.
        returns: The return of the accounts' mean equity on each bar, after that cost.
        market_returns: The return of buy-and-hold on each bar.
        trade_count: The number of trades of all accounts.
        end_sides: The sign of each asset's position on the first and the last bar, with shape
            (2, accounts, assets).
        has_ruined_account: Whether any account lost all its equity.
        is_usable: False if the search found no usable parameters, so that the window was not traded.
    """

    rows: range
    segment: RunSegment
    returns: np.ndarray
    market_returns: np.ndarray
    trade_count: int
    end_sides: np.ndarray
    has_ruined_account: bool
    is_usable: bool


class WalkForwardRecord(EquitySegment):
    """Traded windows of one history in time order, each starting with the final equity of the previous one.

    Attributes:
        history: The markets that were traded.
        windows: The result of each window.
        returns: The return on each bar, after costs. It is zero once all equity is lost.
        market_returns: The return of buy-and-hold on each bar.
        total_return, buy_and_hold: Those two series, compounded.
        trade_count: The number of trades in all windows.
    """

    def __init__(self, history: MarketHistory, windows: Sequence[TradedWindow]) -> None:
        self.history, self.windows = history, windows
        self.costs, self.bars_per_year = history.backtesters[0].costs, history.bars_per_year
        self.returns = np.concatenate([window.returns for window in windows])
        self.returns[1:][np.logical_or.accumulate(self.returns[:-1] <= -1)] = 0.0
        self.market_returns = np.concatenate([window.market_returns for window in windows])
        self.total_return = float(np.prod(1 + self.returns) - 1)
        self.buy_and_hold = float(np.prod(1 + self.market_returns) - 1)
        self.trade_count = sum(window.trade_count for window in windows)
        self._segments = {fold: x.segment for fold, x in enumerate(windows, 1) if x.trade_count}

    @property
    def folds(self) -> list["WalkForwardRecord"]:
        """A record of each window alone."""
        return [WalkForwardRecord(self.history, [window]) for window in self.windows]

    @property
    def rows(self) -> np.ndarray:
        """The row of `history` for each return."""
        return np.concatenate([np.arange(max(x.rows.start, 1), x.rows.stop) for x in self.windows])

    @cached_property
    def curves(self) -> pd.DataFrame:
        rows = self.rows
        growth = np.cumprod(1 + np.pad(np.c_[self.returns, self.market_returns], [(1, 0), (0, 0)]), axis=0)
        index = self.history.local_index[np.append(rows[0] - 1, rows)]
        return pd.DataFrame(self.history.backtesters[0].cash * growth, index, ["equity", "buy_and_hold"])

    @cached_property
    def sharpe(self) -> float:
        """The annualised Sharpe ratio, or NaN after ruin."""
        return math.nan if self.is_ruined else compute_sharpe(self.returns, self.bars_per_year)

    @cached_property
    def block_returns(self) -> BlockReturns:
        """The returns by block of bars, with and without the hedge."""
        return average_accounts([sums.subtract_hedge() for sums in self._block_sums])

    @cached_property
    def alpha_and_beta(self) -> tuple[float, float]:
        """The annualised mean of the hedged returns, and the mean exposure. Both are NaN after ruin."""
        if self.is_ruined:
            return math.nan, math.nan
        alpha = self.block_returns.hedged.sum() / len(self.returns) * self.bars_per_year
        betas = [np.sum(x.exposures.sum(0) / np.maximum(x.bar_counts.sum(0), 1)) for x in self._block_sums]
        return float(alpha), float(np.mean(betas))

    @property
    def distinct_trade_count(self) -> int:
        """`trade_count`, without trades that only re-enter a position that the previous window closed."""
        reentries = (np.sum(x.end_sides[1] * y.end_sides[0] > 0) for x, y in pairwise(self.windows))
        return self.trade_count - int(sum(reentries))

    @cached_property
    def trades(self) -> pd.DataFrame:
        """The trades, with their "fold". Amounts are as if each fold started with the initial cash."""
        tables = [segment.trades.assign(fold=fold) for fold, segment in self._segments.items()]
        return pd.concat(tables or [self.windows[-1].segment.trades[:0].assign(fold=0)], ignore_index=True)

    @cached_property
    def max_gross_exposure(self) -> float:
        return max((segment.max_gross_exposure for segment in self._segments.values()), default=0.0)

    @cached_property
    def cost_fractions(self) -> dict[str, float]:
        """Each type of cost over the initial equity. "closing" is the cost of liquidating at window ends."""
        totals, equity = dict.fromkeys([*COST_METRICS, "closing"], 0.0), 1.0
        for window, fold in zip(self.windows, self.folds, strict=True):
            growth = 1 + fold.total_return
            if window.trade_count:
                closing = 1 + window.segment.summary["total_return"] - growth
                for name, fraction in (window.segment.cost_fractions | {"closing": closing}).items():
                    totals[name] += equity * fraction
            equity *= growth
        return totals

    @cached_property
    def gross_return(self) -> float:
        return float(np.prod(map_in_threads(lambda x: 1 + x.gross_return, self._segments.values())) - 1)

    def get_count(self, metric: str) -> int:
        return sum(segment.get_count(metric) for segment in self._segments.values())

    def compute_growth(self, fee: float) -> float:
        return float(np.prod(map_in_threads(lambda x: x.compute_growth(fee, True), self._segments.values())))

    @cached_property
    def _block_sums(self) -> list[BlockSums]:
        """The sums of each account that can trade, over all windows."""
        block_starts, parts = find_block_starts(self.history.times[self.rows]), defaultdict(list)
        for window in self.windows:
            for span, run in zip(self.history.find_spans(window.rows), window.segment.runs, strict=True):
                sums = AccountBlocks(run.backtester, span.start, block_starts).sum_results(run.engine_results)
                flat = sums._replace(returns=0 * sums.returns, exposures=0 * sums.exposures)
                parts[span.account].append(sums if window.is_usable else flat)
        return [reduce(partial(jax.tree.map, np.add), windows) for windows in parts.values()]


def trade_window(
    history: MarketHistory, rows: range, params: dict[str, Any], is_usable: bool = True
) -> WalkForwardRecord:
    """Trade `params` in the window `rows`, and return the record of that one window.

    Each account starts flat with equal cash and warm indicators, and is liquidated at the last close. Both
    the entry and the liquidation pay their costs. Unless `is_usable`, the accounts stay flat.
    """
    segment, times = RunSegment(history.run_window(rows, params)), _get_close_times(history, rows)
    curves, end_sides = [], np.zeros((2, *_get_asset_shape(history)))
    for span, run in zip(history.find_spans(rows), segment.runs, strict=True):
        equity = compute_liquidated_equity(run.backtester, run.engine_results, span.start)
        latest_rows = find_latest_rows(run.equity.index, times)
        curves.append([equity[latest_rows], run.buy_and_hold.to_numpy()[latest_rows]])
        end_sides[:, span.account] = np.sign(run.units.to_numpy()[[1, -1]]).reshape(2, -1)
    equity, market = np.mean(curves, axis=0) if curves else np.ones((2, len(times)))
    returns, market_returns = compute_returns(equity) * is_usable, compute_returns(market)
    trade_count, end_sides = segment.get_count("trades") * is_usable, end_sides * is_usable
    has_ruin = is_usable and not all(curve[-1] for curve, _ in curves)
    window = TradedWindow(rows, segment, returns, market_returns, trade_count, end_sides, has_ruin, is_usable)
    return WalkForwardRecord(history, [window])


def join_records(records: Sequence[WalkForwardRecord]) -> WalkForwardRecord:
    """Return one record of the windows of all `records`, which share a history and are in time order."""
    return WalkForwardRecord(records[0].history, [window for record in records for window in record.windows])


def _get_close_times(history: MarketHistory, rows: range) -> np.ndarray:
    """Return the UTC times of `rows`, preceded by that of the bar from whose close the first return runs."""
    return history.times[max(rows.start - 1, 0) : rows.stop]


def _get_asset_shape(history: MarketHistory) -> tuple[int, int]:
    """Return the number of accounts, and the number of assets in each."""
    return len(history.backtesters), max(len(history.markets[0].assets), 1)
