"""One account's prices: from a frame to the padded arrays that a compiled program reads.

`backtest.market.portfolio` extends `Market` to several assets on one timeline.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import jax
import numpy as np
import pandas as pd

from backtest.bars import PRICES, BooleanColumn
from backtest.bars import estimate_bars_per_year as estimate_from_times
from backtest.calendars import DAY, HOUR, MIN_DAILY_STEP, get_timezone, get_utc_times
from backtest.data.frames import Prices, PriceTable, normalize_bars
from backtest.data.names import INVERSE_COLUMN, SPLIT_COLUMN
from backtest.engine.inputs import MarketArrays
from backtest.market.costs import Costs
from jaxbo.runtime.devices import Device, allocate_aligned

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Market:
    """The price history that one account trades.

    Prices are validated and adjusted when they are first read, so bars that `truncate` drops have no effect.

    Attributes:
        index: The opening time of each bar.
        frames: The normalised frames by name. A single frame that has no name has the key `None`.
        assets: The names of a portfolio's assets; empty for a single frame.
    """

    index: pd.DatetimeIndex
    frames: Mapping[str | None, pd.DataFrame]
    assets: tuple[str, ...] = ()

    @classmethod
    def create_from_table(cls, table: PriceTable) -> Self:
        """Return the market of one unnamed price table."""
        frame = normalize_bars(table)
        return cls(frame.index, {None: frame})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the market without its cached properties, which would double its size."""
        return type(self), (self.index, self.frames, self.assets)

    def truncate(self, bar_count: int) -> Self:
        """Return a market of the first `bar_count` bars, from which no later bar can be read."""
        end = get_utc_times(index := self.index[:bar_count])[-1]
        frames = {
            key: x[: get_utc_times(x.index).searchsorted(end, "right")] for key, x in self.frames.items()
        }
        return replace(self, index=index, frames=frames)

    def drop_bars_before(self, time: np.datetime64) -> Self:
        """Return a market of the bars that open at `time`, in UTC, or later."""
        frames = {name: frame[get_utc_times(frame.index) >= time] for name, frame in self.frames.items()}
        return replace(self, index=self.index[get_utc_times(self.index) >= time], frames=frames)

    @property
    def name(self) -> str | None:
        """The market's key in a dict of markets, or `None` if it was not passed in one."""
        return None if self.assets else next(iter(self.frames))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a column: (bars,), or (bars, assets) in a portfolio."""
        return (len(self.index), len(self.assets)) if self.assets else (len(self.index),)

    @cached_property
    def bars_per_year(self) -> float:
        """The factor that annualises the metrics."""
        return estimate_bars_per_year(self.index, self.frames.values())

    @cached_property
    def columns(self) -> list[str]:
        """The names of the numeric and boolean columns that every frame has."""
        kinds_by_frame = [_get_column_kinds(frame) for frame in self.frames.values()]
        return [
            BooleanColumn(name) if all(kinds[name] == "b" for kinds in kinds_by_frame) else name
            for name in kinds_by_frame[0]
            if all(name in kinds for kinds in kinds_by_frame)
        ]

    @cached_property
    def adjusted_prices(self) -> dict[str | None, dict[str, np.ndarray]]:
        """Each frame's validated prices, adjusted for splits and dividends, on the frame's own index."""
        return map_frames(_compute_adjusted_prices, self.frames)

    @property
    def unlisted_asset(self) -> str | None:
        """An asset that lists late or is delisted, if there is one. Only a portfolio can have one."""
        return None

    def get_column(self, name: str) -> np.ndarray:
        """Return the column `name` as floats, with prices adjusted."""
        return self.get_frame_column(self.name, name)

    def get_strategy_column(self, name: str) -> np.ndarray:
        """Return the column `name` as a strategy sees it, which differs only for a delisted asset."""
        return self.get_column(name)

    def check_coverage(self, warm_up_columns: Sequence[str], costs: Costs) -> None:
        """Raise `ValueError` for missing values that would pass for a long warm-up or for zero funding.

        `warm_up_columns` are the columns whose leading NaNs delay the strategy's first order.
        """
        for name in warm_up_columns:
            is_present = ~np.isnan(self.get_column(name))
            if not is_present[0].all() and is_present.sum() <= np.maximum.accumulate(is_present).sum() / 2:
                raise ValueError(
                    f"the column {name!r} is NaN on most bars, so the bars before its first value would "
                    "count as warm-up; if NaN means no event, use fillna(0); if the last value holds, ffill()"
                )
        for market, frame in self.frames.items() if costs.funding is not None else ():
            costs.check_funding_coverage(get_utc_times(frame.index), market)

    def build_arrays(self, costs: Costs) -> MarketArrays:
        """Return the engine's inputs for each bar: the prices, and the rates that `costs` charges."""
        times = get_utc_times(self.index)
        arrays: dict = self._build_price_arrays() | costs.compute_borrow_rates(times, self.frames)
        if costs.funding is not None:
            funding = np.stack([costs.compute_funding_rates(times, name) for name in self.frames], axis=-1)
            at_open, within = (rates.reshape(self.shape) if rates.any() else None for rates in funding)
            arrays |= {"funding_at_open": at_open, "funding_within": within}
        return MarketArrays(**arrays)

    def _build_price_arrays(self) -> dict[str, Any]:
        return {name: self.get_column(name) for name in PRICES}

    def get_frame_column(self, market: str | None, name: str) -> np.ndarray:
        """Return the column `name` of one of the `frames`, on that frame's own index."""
        prices = self.adjusted_prices[market]
        return prices[name] if name in prices else self.frames[market][name].to_numpy(float, na_value=np.nan)


@dataclass(frozen=True, eq=False)
class PaddedMarket:
    """A market's arrays on `device`, padded to a program's `length` with copies of the last bar.

    All branches of a strategy share one instance, so each array is copied once.
    """

    market: Market
    costs: Costs
    length: int
    device: Device
    _columns: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def arrays(self) -> MarketArrays:
        """The engine's inputs."""
        return jax.tree.map(self._pad_array, self.market.build_arrays(self.costs))

    def get_column(self, name: str) -> Any:
        """Return the strategy's input `name`."""
        # In a portfolio with missing bars the engine's prices have no NaN, but the strategy must see them.
        if name in PRICES and self.arrays.tradable is None:
            return getattr(self.arrays, name)
        if name not in self._columns:
            self._columns[name] = self._pad_array(self.market.get_strategy_column(name))
        return self._columns[name]

    def _pad_array(self, values: np.ndarray) -> Any:
        padded = allocate_aligned((self.length, *values.shape[1:]), values.dtype, zeroed=False)
        padded[: len(values)], padded[len(values) :] = values, values[-1]
        return padded if self.device.platform == "cpu" else jax.device_put(padded, self.device)


def normalize_frames(tables: Mapping[str, PriceTable]) -> dict[str | None, pd.DataFrame]:
    """Return each of a dict of price tables as a frame with standard columns and an ascending index."""
    if not (isinstance(tables, Mapping) and tables):
        raise ValueError(
            f"several markets must be a non-empty dict of frames by name, got {tables!r:.60}; pass, for "
            "example, {'BTC': btc_bars, 'ETH': eth_bars}"
        )
    return map_frames(normalize_bars, tables)


def map_frames(function: Callable[[Any], T], frames: Mapping[Any, PriceTable]) -> dict[str | None, T]:
    """Apply `function` to each frame, prefixing any `ValueError` with the market's name."""
    results = {}
    for name, frame in frames.items():
        try:
            results[name] = function(frame)
        except ValueError as error:
            raise ValueError(str(error) if name is None else f"{name}: {error}") from None
    return results


def estimate_bars_per_year(index: pd.DatetimeIndex, frames: Iterable[pd.DataFrame] = ()) -> float:
    """Return how many bars of `index` make a year. `frames` give the time zone of the markets on it."""
    times, local_index = get_utc_times(index), localize_timeline(index, frames)
    if is_daily_or_longer(index):  # In whole days, so that clock changes have no effect.
        return estimate_from_times(times[0] + (times - times[0] + DAY.astype("m8[h]") // 2) // DAY * DAY)
    if str(local_index.tz) in ("UTC", "None"):
        return estimate_from_times(times)
    # Sessions follow the wall clock. A market that is open during a clock change follows UTC.
    wall_times = get_utc_times(local_index.tz_localize(None))
    is_open = (np.diff(wall_times) != np.diff(times)) & (np.diff(times) <= 4 * HOUR)
    return estimate_from_times(times if is_open.any() else wall_times)


def localize_timeline(index: pd.DatetimeIndex, frames: Iterable[pd.DataFrame]) -> pd.DatetimeIndex:
    """Return the timeline `index` of `frames` in their time zone, or unchanged if they have several."""
    zones = {str(zone): zone for zone in map(get_timezone, frames)}
    return index.tz_convert(*zones.values()) if len(zones) == 1 and index.tz is not None else index


def is_daily_or_longer(index: pd.DatetimeIndex) -> bool:
    """Return whether all bars of `index` are at least about a day apart."""
    times = get_utc_times(index)  # The first three rows are enough to reject most intraday bars.
    return all((np.diff(rows) >= MIN_DAILY_STEP).all() for rows in (times[:3], times))


def _compute_adjusted_prices(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    if INVERSE_COLUMN in frame.columns:
        raise ValueError(
            "bars must be of a linear contract, got an inverse contract, which settles in the coin; use the "
            "linear contract, such as BTCUSDT"
        )
    return Prices.create_from_bars(frame).get_tradable_columns()


def _get_column_kinds(frame: pd.DataFrame) -> dict[str, str]:
    """Return NumPy's `dtype.kind` of each column that a strategy may read."""
    # pandas converts booleans to objects once one is missing, as after `shift`.
    kinds = {
        name: "b" if dtype.kind == "O" and pd.api.types.infer_dtype(frame[name]) == "boolean" else dtype.kind
        for name, dtype in zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
        if isinstance(name, str) and name != SPLIT_COLUMN
    }
    kinds = {name: kind for name, kind in kinds.items() if kind in "biuf"}
    # A strategy that reads the volume of a file that has none must get an error, and not stay flat on NaNs.
    volume = frame["volume"].to_numpy() if "volume" in kinds else []
    if len(volume) and np.isnan(volume[0]) and np.isnan(volume).all():
        del kinds["volume"]
    return kinds
