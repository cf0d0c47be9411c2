"""Reduce backtests to sums over blocks of bars, which is all that the verdict's statistics read."""

from collections.abc import Sequence

import jax
import numpy as np

from backtest.calendars import get_utc_times
from backtest.compute.programs import Results
from backtest.engine.simulation import compute_bar_weights
from backtest.loops import BLOCK_SIZE
from backtest.runs.backtester import Backtester
from backtest.runs.run import compute_closing_cost
from backtest.runs.scoring import compute_returns, pad_equity_curve
from backtest.validation.alpha import MAX_BLOCK_COUNT, BlockReturns, BlockSums

BAR_RESULTS = ("equity", "at_open", "at_close")
CHECKPOINT_RESULTS = ("checkpoints", "final_units", "total_return")


def average_accounts(accounts: Sequence[BlockReturns]) -> BlockReturns:
    """Return the mean of the accounts' returns."""
    return jax.tree.map(lambda *returns: sum(returns) / len(returns), *accounts)


def find_block_starts(times: np.ndarray, min_block_size: int = 1) -> np.ndarray:
    """Divide the bars at `times` into blocks of almost equal length, and return each block's first time."""
    block_count = min(len(times) // min_block_size, MAX_BLOCK_COUNT)
    return times[len(times) * np.arange(block_count) // block_count]


class AccountBlocks:
    """The bars of one account from `start` on, grouped into the blocks that begin at `block_starts`.

    With `uses_checkpoints`, each block begins instead at the next of the engine's checkpoints, so that no
    result need have a row for each bar.
    """

    def __init__(
        self, backtester: Backtester, start: int, block_starts: np.ndarray, uses_checkpoints: bool = False
    ) -> None:
        self._backtester, self._start, self.uses_checkpoints = backtester, start, uses_checkpoints
        market = backtester.market.build_arrays(backtester.costs)
        market = jax.tree.map(lambda x: x.reshape(len(x), -1), market)
        has_bar = np.ones(market.close.shape, bool) if market.tradable is None else market.tradable
        has_return = (np.asarray(has_bar) & (np.cumsum(has_bar, axis=0) > 1))[start:]
        previous_close = np.asarray(market.close[start - 1 : -1])
        rates = (x[start:] for x in (market.funding_at_open, market.funding_within) if x is not None)
        asset_returns = (market.close[start:] - market.open[start:] * sum(rates)) / previous_close - 1
        edges = np.searchsorted(get_utc_times(backtester.market.index)[start:], block_starts)
        if uses_checkpoints:
            offset = backtester.lag - start
            self._checkpoints = np.maximum(
                -((offset - edges) // BLOCK_SIZE), 0
            )  # The number before each block.
            edges = np.where(
                edges > 0, np.minimum(self._checkpoints * BLOCK_SIZE + offset, len(has_return)), 0
            )
        self._has_bars = np.diff(edges, append=len(has_return)) > 0
        self._edges, self._unit_values = edges[self._has_bars], previous_close * has_return
        self._market_sums = self._sum_blocks(asset_returns * has_return), self._sum_blocks(1.0 * has_return)

    def sum_results(self, results: Results) -> BlockSums:
        """Return the sums of one set's `results`, which are `CHECKPOINT_RESULTS` or else `BAR_RESULTS`."""
        sums = self._sum_checkpoints(results) if self.uses_checkpoints else self._sum_bars(results)
        return BlockSums(*sums, *self._market_sums)

    def _sum_bars(self, results: Results) -> tuple[np.ndarray, np.ndarray]:
        equity = compute_liquidated_equity(self._backtester, results, self._start)
        rows, weights = slice(-len(results["equity"]), None), np.zeros(self._unit_values.shape)
        at_open, at_close = (results[x].units.reshape(weights[rows].shape) for x in ("at_open", "at_close"))
        weights[rows] = compute_bar_weights(
            at_open, at_close, self._unit_values[rows], equity[:-1][rows, None]
        )
        return self._sum_blocks(compute_returns(equity)), self._sum_blocks(weights)

    def _sum_checkpoints(self, results: Results) -> tuple[np.ndarray, np.ndarray]:
        cumulative = np.pad(np.column_stack(results["checkpoints"]), [(1, 0), (0, 0)])
        sums = np.diff(cumulative.take(self._checkpoints, 0, mode="clip"), axis=0, append=cumulative[-1:])
        closing_cost = compute_closing_cost(
            self._backtester, results["final_units"], self._backtester.costs.fee
        )
        sums[np.flatnonzero(self._has_bars)[-1], 0] -= closing_cost and closing_cost / (
            1 + results["total_return"]
        )
        return sums[:, 0], sums[:, 1:]

    def _sum_blocks(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self._has_bars), *values.shape[1:]))
        sums[self._has_bars] = np.add.reduceat(values, self._edges)
        return sums


def compute_liquidated_equity(backtester: Backtester, results: Results, start: int) -> np.ndarray:
    """Return one set's equity over its cash from the close before bar `start`, closed out at the last bar."""
    equity = pad_equity_curve(backtester, results["equity"], start)
    closing_cost = compute_closing_cost(backtester, results["at_close"].units[-1], backtester.costs.fee)
    equity[-1] = max(equity[-1] - closing_cost, 0.0)
    return equity
