"""Technical indicators whose windows are run-time values, so that a sweep over windows compiles once.

Time is the first axis, and a value is NaN until its window is full. docs/writing-a-strategy.md lists them.
To add one, combine existing indicators, or decorate a formula with `marking.mark_indicator`.
"""

from backtest.indicators.exponential import atr, ema, wilder
from backtest.indicators.oscillators import adx, macd, rsi, stochastic
from backtest.indicators.positions import crossed_above, crossed_below, hold, rank
from backtest.indicators.rolling import (
    bollinger,
    donchian,
    lag,
    returns,
    roc,
    rolling_max,
    rolling_min,
    rolling_std,
    rolling_sum,
    sma,
    volatility,
    wma,
    zscore,
)

__all__ = [
    "adx",
    "atr",
    "bollinger",
    "crossed_above",
    "crossed_below",
    "donchian",
    "ema",
    "hold",
    "lag",
    "macd",
    "rank",
    "returns",
    "roc",
    "rolling_max",
    "rolling_min",
    "rolling_std",
    "rolling_sum",
    "rsi",
    "sma",
    "stochastic",
    "volatility",
    "wilder",
    "wma",
    "zscore",
]
