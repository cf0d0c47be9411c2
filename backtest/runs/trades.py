"""The table of trades, built from the log of fills."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from backtest.engine.fill_log import FillLog, build_fill_log
from backtest.orders import EXIT_REASONS


def build_trade_table(
    result: Mapping[str, Any], times: pd.Index, assets: Sequence, cash: float
) -> pd.DataFrame:
    """Return one row per trade, in order of entry, with the trades that are still open last.

    Args:
        result: The engine's "at_open", "at_close" and "open_profit" for one parameter set.
        times: The timestamp of each bar of that record.
        assets: The names of a portfolio's assets; empty for one market, whose table has no "asset" column.
        cash: The starting cash.
    """
    log = build_fill_log(result["at_open"], result["at_close"], result["open_profit"])
    return tabulate_trades(log, times, assets, cash)


def tabulate_trades(log: FillLog, times: pd.Index, assets: Sequence, cash: float) -> pd.DataFrame:
    """Return the table of `build_trade_table` for the fills in `log`.

    A trade runs from the fill that enters a side to the fill that leaves it. Every asset's fills end flat, so
    when they are sorted by asset, the n-th exit belongs to the n-th entry.
    """
    by_asset = np.argsort(log.asset, kind="stable")
    side = np.sign(log.units[by_asset])
    previous_side = np.roll(side, 1)
    first_rows = np.flatnonzero((side != previous_side) & (side != 0))
    entries, exits = by_asset[first_rows], by_asset[(side != previous_side) & (previous_side != 0)]
    max_units = np.maximum.reduceat(np.abs(log.units[by_asset]), first_rows)
    is_open = log.bar[exits] == len(times)
    columns: dict[str, Any] = {"asset": np.array(assets, object)[log.asset[entries]]} if assets else {}
    columns |= {
        "entry_time": times[log.bar[entries]],
        "exit_time": times[log.bar[exits] - is_open].where(~is_open),
        "entry_price": log.price[entries],
        "exit_price": log.price[exits],
        "units": log.units[entries] * cash,
        "pnl": log.profit[exits] * cash,
        "return": log.profit[exits] / (max_units * log.price[entries]),
        "bars": log.bar[exits] + log.is_intrabar[exits] - log.bar[entries],
        "exit_reason": np.array(EXIT_REASONS)[log.reason[exits]],
    }
    return pd.DataFrame(columns).iloc[np.lexsort((entries, is_open))].reset_index(drop=True)
