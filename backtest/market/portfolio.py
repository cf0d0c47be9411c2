"""Several assets in one account: their shared timeline, missing bars, listings and delistings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.calendars import DAY, HOUR, TIMEZONE_KEY, Calendar, get_timezone, get_utc_times, localize_times
from backtest.data.frames import PriceTable
from backtest.market.market import Market, is_daily_or_longer, normalize_frames

MAX_DENSITY_RATIO = 1.5  # Above the ratio of a calendar year to a trading year.
_MAX_CLOSURE = np.timedelta64(14, "D")  # No market's holiday is longer.
_SAMPLE_ROWS, _MIN_INTERVAL_SAMPLE = 200, 20
# Local hours that are assumed for daily bars of a market with sessions. With no zone, it may be in New York.
_SESSION_OPEN, _SESSION_CLOSE, _UNKNOWN_ZONE_CLOSE = 9 * HOUR, 16 * HOUR, 21 * HOUR


@dataclass(frozen=True, eq=False)
class Portfolio:
    """Assets that share one account. The strategy gets bars x assets columns and returns such weights.

    The timeline is the union of the assets' indexes. Before its first bar an asset's columns are NaN. Where
    it lacks a later bar, its prices stay at the last close and its orders wait. Once it is delisted, it is
    sold and its columns are NaN again.

    Attributes:
        assets: A price table for each asset, by name.
    """

    assets: Mapping[str, PriceTable]


class PortfolioMarket(Market):
    """The `Market` of a `Portfolio`. Each frame is indexed by a subset of the shared timeline, `index`."""

    @classmethod
    def create_from_assets(cls, assets: Mapping[str, PriceTable]) -> Self:
        """Return the market of these price tables. Daily bars are joined by their trading dates."""
        frames = normalize_frames(assets)
        index = join_indexes([frame.index for frame in frames.values()])
        if is_daily_or_longer(index) or (dated := index_by_trading_date(frames)) is frames:
            return cls(index, frames, tuple(assets))
        _check_days_do_not_overlap(frames)
        return cls(join_indexes([frame.index for frame in dated.values()]), dated, tuple(assets))

    @property
    def unlisted_asset(self) -> str | None:
        is_unlisted = ~self._has_bar[:, 0] | (self._is_delisted is not None and self._is_delisted[-1])
        return self.assets[int(is_unlisted.argmax())] if is_unlisted.any() else None

    def get_column(self, name: str) -> np.ndarray:
        joined = np.empty(self.shape[::-1])  # An asset at a time, since strided writes are slow.
        for row, asset, has_bar in zip(joined, self.adjusted_prices, self._has_bar, strict=True):
            values, closes = (self.get_frame_column(asset, column) for column in (name, "close"))
            if len(values) < len(row):  # Where an asset lacks a bar, it stays at its close with no volume.
                filler = closes if name in PRICES else 0.0 * values if name == "volume" else values
                row[:] = np.append(np.nan, filler)[np.cumsum(has_bar)]
            row[has_bar] = values
        return np.ascontiguousarray(joined.T)

    def get_strategy_column(self, name: str) -> np.ndarray:
        values = self.get_column(name)
        return values if self._is_delisted is None else np.where(self._is_delisted, np.nan, values)

    def _build_price_arrays(self) -> dict[str, Any]:
        prices = super()._build_price_arrays()
        if self._has_bar.all():
            return prices
        # Nothing is held before a listing, but zero units times NaN would still be NaN.
        prices = {name: np.nan_to_num(values, nan=1.0) for name, values in prices.items()}
        return prices | {"tradable": self._has_bar.T, "delisted": self._is_delisted}

    @cached_property
    def _has_bar(self) -> np.ndarray:
        """Assets x bars: whether the asset has a bar at that time."""
        timeline = get_utc_times(self.index)
        masks = [_compute_presence_mask(name, frame, timeline) for name, frame in self.frames.items()]
        check_equal_intervals(self.frames)
        return np.stack(masks)

    @cached_property
    def _is_delisted(self) -> np.ndarray | None:
        """Bars x assets: whether the asset has been delisted. It is `None` if no asset ever is."""
        if self._has_bar[:, -1].all():
            return None
        timeline = get_utc_times(self.index)
        rows = [_find_delisting_row(has_bar, timeline) for has_bar in self._has_bar]
        return np.arange(len(timeline))[:, None] >= rows if min(rows) < len(timeline) else None


def join_indexes(indexes: Sequence[pd.DatetimeIndex]) -> pd.DatetimeIndex:
    """Return the union of `indexes`, in UTC if their time zones differ."""
    if len({index.tz for index in indexes}) > 1:
        indexes = [index.tz_convert("UTC") if index.tz else index.tz_localize("UTC") for index in indexes]
    return reduce(pd.DatetimeIndex.union, indexes)


def index_by_trading_date(frames: dict[Any, pd.DataFrame]) -> dict[Any, pd.DataFrame]:
    """Index daily or longer bars by UTC midnight of their trading dates, if their timestamps disagree.

    Returns `frames` itself if any frame is intraday, or if all have the same timestamp for each date.
    """
    indexes = [frame.index for frame in frames.values()]
    if not all(map(is_daily_or_longer, indexes)) or is_daily_or_longer(join_indexes(indexes)):
        return frames
    aligned = {}
    for name, frame in frames.items():
        dates = pd.DatetimeIndex(Calendar.create_from_bars(frame).times, name=frame.index.name, tz="UTC")
        aligned[name] = frame.set_axis(dates)
        aligned[name].attrs = {key: value for key, value in frame.attrs.items() if key != TIMEZONE_KEY}
    return aligned


def check_equal_intervals(frames: Mapping[Any, pd.DataFrame]) -> None:
    """Raise `ValueError` if the frames' bars differ in duration, so that no bar count makes a year."""
    intervals = {
        name: pd.Timedelta(np.diff(get_utc_times(frame.index)).min())
        for name, frame in frames.items()
        if len(frame) >= _MIN_INTERVAL_SAMPLE
    }
    if intervals and max(intervals.values()) > MAX_DENSITY_RATIO * min(intervals.values()):
        shortest, longest = (select(intervals, key=intervals.__getitem__) for select in (min, max))
        raise ValueError(
            "all markets must have one interval for annualised metrics such as the Sharpe ratio, but the "
            f"bars of {longest} are {intervals[longest] / intervals[shortest]:.3g} times as long as those of "
            f"{shortest}; resample them with backtest.resample or --interval"
        )


def _compute_presence_mask(name: str | None, frame: pd.DataFrame, timeline: np.ndarray) -> np.ndarray:
    """Return which times of `timeline` are in the index of `frame`.

    Raises `ValueError` if another asset's bar opens inside a bar of the asset `name`.
    """
    asset_times = get_utc_times(frame.index)
    rows, is_present = np.searchsorted(timeline, asset_times), np.zeros(len(timeline), bool)
    is_present[rows] = True
    next_times = np.append(timeline[1:], np.array("NaT", timeline.dtype))[rows]
    if len(rows) > 1 and (is_inside := next_times < asset_times + np.diff(asset_times).min()).any():
        start, other = (pd.Timestamp(times[is_inside.argmax()]) for times in (asset_times, next_times))
        raise ValueError(
            f"a portfolio's bars must not overlap, but another asset's bar opens at {other}, inside the bar "
            f"of {name} that opens at {start}, and would trade on a future close; resample the assets to one "
            "interval at which their bars open together, or to 1d, with backtest.resample or --interval"
        )
    return is_present


def _find_delisting_row(has_bar: np.ndarray, timeline: np.ndarray) -> int:
    """Return the row from which an asset counts as delisted, or at least `len(timeline)` if it never does.

    That is after its last bar, once it has missed more rows than in any earlier closure. So the row does not
    depend on how much later the history ends, and a history that ends on a weekend delists no stock.
    """
    rows = np.flatnonzero(has_bar)
    if not len(rows):
        return len(timeline)
    deadline_row = max(int(np.searchsorted(timeline, timeline[rows[-1]] + _MAX_CLOSURE)), rows[-1] + 1)
    return int(min(rows[-1] + np.diff(rows).max(initial=1), deadline_row))


def _check_days_do_not_overlap(frames: Mapping[Any, pd.DataFrame]) -> None:
    """Raise `ValueError` if one asset opens a trading date before another has closed the previous date.

    Orders fill at the next open, which follows every other exchange's close. That fails only for a
    continuous (24/7) market, whose days begin and end at its own midnight.
    """
    by_name = {name: _estimate_trading_hours(frame) for name, frame in frames.items() if len(frame)}
    hours = pd.DataFrame(list(by_name.values()), list(by_name), ["open", "close", "is_continuous"])
    for opening, closing in ((hours[hours.is_continuous], hours), (hours, hours[hours.is_continuous])):
        overlap = closing.close.max() - DAY - opening.open.min()
        if overlap > pd.Timedelta(0):
            raise ValueError(
                f"a portfolio's days must not overlap, but each day of {opening.open.idxmin()} opens up to "
                f"{overlap / HOUR:g} hours before the previous day of {closing.close.idxmax()} ends, and "
                "would trade on a future close; read intraday bars of the 24/7 market with the other's "
                "timezone=, and resample them to 1d"
            )


def _estimate_trading_hours(frame: pd.DataFrame) -> tuple[np.timedelta64, np.timedelta64, bool]:
    """Return the earliest open and the latest close of daily bars, and whether the market is continuous.

    Both times are offsets from UTC midnight of the trading date.
    """
    calendar = Calendar.create_from_bars(frame)
    opens, closes = (frame[name].to_numpy(float)[:_SAMPLE_ROWS] for name in ("open", "close"))
    # A continuous market has bars at weekends, each of which opens at the previous close.
    trades_every_day = len(frame) > 1 and calendar.weekmask.all() and calendar.step == DAY
    if trades_every_day and np.median(abs(opens[1:] - closes[:-1])) <= np.median(abs(closes - opens)) / 10:
        offsets = get_utc_times(frame.index) - calendar.times
        return offsets.min(), offsets.max() + DAY, True
    offsets = get_utc_times(localize_times(calendar.times, calendar.index.tz)) - calendar.times
    close_time = _UNKNOWN_ZONE_CLOSE if str(get_timezone(frame)) == "UTC" else _SESSION_CLOSE
    return offsets.min() + _SESSION_OPEN, offsets.max() + close_time, False
