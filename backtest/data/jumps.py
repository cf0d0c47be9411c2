"""Classify large price moves as real, or as an undeclared split or change of unit.

A bar is compared with the bars before it (the first few, with the start of the history), so later bars never
change its classification.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.calendars import format_time
from backtest.data.names import MARKET_CAP_COLUMN, SPLIT_COLUMN

ColumnArrays = dict[str, np.ndarray]
_WINDOW = 20
_MIN_BAR_COUNT = 10  # Fewer bars do not show the size of a typical move.
_ANY_RATIO_THRESHOLD = 4.0  # Above this factor, a gap is suspect even if it is far from an integer ratio.
_SATURDAY = 5


@dataclass(frozen=True)
class Jump:
    """A price move that looks like a split or a change of unit.

    Attributes:
        time: The time of the first bar at the new price, in the format that `splits=` accepts.
        before: The price before the move.
        after: The price after the move.
        ratio: The split that would explain the move; None for a move inside one bar, which cannot be one.
    """

    time: str
    before: float
    after: float
    ratio: str | None

    def __str__(self) -> str:
        move = f"from {self.before:.6g} to {self.after:.6g}"
        if self.ratio is None:
            return f"the bar of {self.time} ranges {move}, which looks like a change of unit or a typo"
        return f"on {self.time} the price jumps {move}, which looks like a split or a change of unit"

    @property
    def hint(self) -> str:
        """The ways to resolve the jump, in Python and on the command line."""

        def format_usage(ratio: str) -> str:
            flag = f"--split {self.time.replace(' ', 'T')}={ratio}"
            return f"(splits={{{self.time!r}: {ratio}}} to read_bars or as_bars, or {flag})"

        fix = f"Pass the ratio {format_usage(self.ratio)}" if self.ratio else "Correct or delete that row"
        return f"{fix}, or accept the move as real with a ratio of 1 {format_usage('1')}"


def classify_jumps(
    index: pd.DatetimeIndex,
    prices: ColumnArrays,
    gap_rows: np.ndarray,
    wide_rows: np.ndarray,
    outside_rows: np.ndarray,
) -> list[Jump]:
    """Return the suspect moves among the candidate rows, oldest first, except those declared to be real.

    Args:
        gap_rows: The rows that open far from the previous close.
        wide_rows: The rows whose high is many times their low.
        outside_rows: The rows whose open or close is far outside their high and low. All are suspect.
    """
    moves: list[tuple[int, float, float, str | None]] = []
    for row in {*wide_rows, *outside_rows}:
        bar = np.sort([prices[name][row] for name in PRICES])
        if row in outside_rows or _is_unit_change(np.diff(np.log(bar)).max()):
            moves.append((row, bar[-1], bar[0], None))
    for row, ratio in zip(gap_rows, _estimate_split_ratios(index, prices, gap_rows), strict=True):
        if ratio:
            text = f"{ratio:g}" if ratio > 1 else f"1/{1 / ratio:g}"
            moves.append((row, prices["close"][row - 1], prices["open"][row], text))
    return [
        Jump(format_time(index[row]), float(before), float(after), ratio)
        for row, before, after, ratio in sorted(moves, key=lambda move: move[0])
        if SPLIT_COLUMN not in prices or prices[SPLIT_COLUMN][row] != 1
    ]


def _is_unit_change(log_move: np.ndarray) -> np.ndarray:
    """Return whether a move is close to a factor of 100, 1,000 or a higher power of ten."""
    exponent = log_move / np.log(10)
    return (exponent > 1.5) & (np.abs(exponent - np.round(exponent)) < 0.07)


def _get_typical_maximum(windows: np.ndarray) -> np.ndarray:
    """Return the third largest value of each window, which one bad bar and its reversal do not determine."""
    return np.sort(windows)[:, -3]


def _estimate_split_ratios(index: pd.DatetimeIndex, prices: ColumnArrays, rows: np.ndarray) -> np.ndarray:
    """Return the split ratio that explains the opening gap of each of `rows`, or 0 if the gap looks real."""
    open_, high, low, close = (prices[name] for name in PRICES)
    gap = close[rows - 1] / open_[rows]
    log_gap = np.abs(np.log(gap))
    is_suspect = is_unit = _is_unit_change(log_gap)
    factor = np.exp(log_gap)
    ratio = np.where((gap > 1) & (factor < 2.75), np.round(2 * factor) / 2, np.maximum(np.round(factor), 2))
    ratio = np.where(is_unit, 10 ** np.round(np.log10(factor)), ratio)
    if len(close) >= _MIN_BAR_COUNT:
        window = np.maximum(rows - _WINDOW, 1)[:, None] + np.arange(min(_WINDOW, len(close) - 1))
        typical_move = _get_typical_maximum(np.abs(np.log(close[window] / close[window - 1])))
        ratio_error, is_fractional = np.abs(log_gap - np.log(ratio)), ratio % 1 > 0
        # The ratio may be off by a typical move. Real gaps of a third are the most common, so there by less.
        tolerance = np.where(is_fractional, typical_move.clip(0.02, 0.03), 2 * typical_move.clip(0.015, 0.03))
        tolerance *= np.where(ratio >= 3, 1.5, 1.0)
        # News that halves a price leaves a very wide bar, or a wide one with high volume. A split does not.
        log_range = np.log(high[rows] / low[rows])
        is_wide = log_range > 2 * _get_typical_maximum(np.log(high[window] / low[window]))
        is_news = (log_range > log_gap / 4) & is_wide
        trades_weekends = np.cumsum(index.day_of_week == _SATURDAY)[rows] > 1
        # A stock does not open at half its price on a normal bar, so there the tolerance is larger.
        tolerance[(log_range > 0) & ~is_wide & ~trades_weekends & ~is_fractional] = 0.12
        # A close alone includes a whole bar's move and has no range. A cryptocurrency, which trades at
        # weekends, often falls by a third in a day and is never split 3-for-2. An exact ratio stays suspect.
        is_crypto_close = (log_range == 0) & trades_weekends & (ratio_error >= 0.002)
        is_news |= is_crypto_close & is_fractional
        if "volume" in prices:
            volume, typical_volume = prices["volume"][rows], _get_typical_maximum(prices["volume"][window])
            is_news |= (volume > 2 * np.maximum(gap, 1) * typical_volume) & (log_range > log_gap / 8)
            is_news |= is_crypto_close & (volume > 2 * typical_volume)
        matches_ratio = (ratio_error < tolerance) | (factor > _ANY_RATIO_THRESHOLD)
        # The first fill is at the second open, so no position is held across the gap before it.
        is_suspect = is_unit | (matches_ratio & (log_gap > 4 * typical_move) & ~is_news & (rows > 1))
    if MARKET_CAP_COLUMN in prices:
        with np.errstate(all="ignore"):  # Vendors write an unknown market capitalization as 0.
            cap_gap = prices[MARKET_CAP_COLUMN][rows - 1] / prices[MARKET_CAP_COLUMN][rows]
            is_suspect = is_suspect & (is_unit | ~(np.abs(np.log(cap_gap / gap)) < log_gap / 3))
    return np.where(is_suspect, np.where(gap > 1, ratio, 1 / ratio), 0.0)
