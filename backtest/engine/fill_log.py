"""The engine's bar-by-bar record as a flat log of fills, on the host."""

from typing import NamedTuple

import numpy as np

from backtest.engine.account import Fill
from backtest.orders import EXIT_REASONS


class FillLog(NamedTuple):
    """One element per fill, in order of time and then of asset. An asset may fill any number of times a bar.

    Each holding that is still open at the end has a closing entry after the last bar, with the reason "open"
    and a price of NaN. So every trade in the log ends.

    Attributes:
        bar: The index of the bar in the record.
        is_intrabar: Whether the fill came after that bar's open.
        asset: The index of the asset.
        units: The holding after the fill, per unit of starting cash; negative when short.
        price: The fill price, after slippage.
        profit: If the fill ends a trade, its profit in multiples of the starting cash.
        reason: If the fill ends a trade, why, as an index into `EXIT_REASONS`.
    """

    bar: np.ndarray
    is_intrabar: np.ndarray
    asset: np.ndarray
    units: np.ndarray
    price: np.ndarray
    profit: np.ndarray
    reason: np.ndarray


def build_fill_log(at_open: Fill, at_close: Fill, open_profit: np.ndarray) -> FillLog:
    """Return the fills of one parameter set, given the fields of these names in its simulation's result."""
    final = Fill(0.0, np.nan, open_profit, EXIT_REASONS.index("open"))  # type: ignore[arg-type]
    fills = np.empty((len(final), 2 * len(at_open.units) + 1, np.size(open_profit)))
    for field, opens, closes, last in zip(fills, at_open, at_close, final, strict=True):
        field[:-1] = np.stack([opens, closes], axis=1).reshape(field[:-1].shape)
        field[-1] = last
    row, asset = np.nonzero(np.diff(fills[0], axis=0, prepend=0.0))
    units, price, profit, reason = fills[:, row, asset]
    return FillLog(row // 2, row % 2 == 1, asset, units, price, profit, reason.astype(int))
