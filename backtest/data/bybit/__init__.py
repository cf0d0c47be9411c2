"""Candles and funding rates from Bybit's public v5 API, through a local cache."""

from backtest.data.bybit.client import BybitError
from backtest.data.bybit.fetch import EmptyRange, fetch_bars, fetch_funding

__all__ = ["BybitError", "EmptyRange", "fetch_bars", "fetch_funding"]
