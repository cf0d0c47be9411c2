"""Identify prices: exactly by a hash, and approximately by a sketch that survives slicing and resampling."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest.bars import PRICES
from backtest.calendars import get_utc_times
from backtest.market.market import Market

_SECONDS_PER_DAY = 86_400
_MAX_SKETCHES, _INTERVAL_SAMPLE_SIZE = 20, 4096
_MIN_RETURN_COUNT, _MIN_CORRELATION, _MAX_LOG_PRICE_DIFFERENCE = 10, 0.9, 0.02


class PriceSketch(NamedTuple):
    """An asset's daily closes, whose returns do not change when a file is renamed, cut, scaled or resampled.

    The field names are keys of the ledger's format.

    Attributes:
        first: The time at which the first bar opens, in epoch seconds.
        last: The time at which the last bar ends, in epoch seconds.
        days: The days that have a bar, counted from the epoch.
        closes: The last close of each of `days`.
    """

    first: int
    last: int
    days: np.ndarray
    closes: np.ndarray

    @classmethod
    def create_from_json(cls, fields: Mapping[str, Any]) -> "PriceSketch":
        """Return the sketch that `convert_to_json` gave `fields` for."""
        return cls(
            fields["first"], fields["last"], np.array(fields["days"]), np.array(fields["closes"], float)
        )

    def convert_to_json(self) -> dict[str, Any]:
        """Return the fields as plain values, with six digits for each price."""
        closes = [float(f"{close:.6g}") for close in self.closes.tolist()]
        return self._asdict() | {"days": self.days.tolist(), "closes": closes}


def build_sketches(markets: Sequence[Market]) -> list[PriceSketch]:
    """Return a sketch of each of the first 20 assets in `markets` that have at least two bars."""
    assets = [(market, name) for market in markets for name, frame in market.frames.items() if len(frame) > 1]
    sketches = []
    for market, name in assets[:_MAX_SKETCHES]:
        times = get_utc_times(market.frames[name].index)  # Every sweep runs this, so it reads few of them.
        interval = int(np.diff(times[:_INTERVAL_SAMPLE_SIZE]).min() // np.timedelta64(1, "s"))
        first, last = times[[0, -1]].astype("datetime64[s]").astype(np.int64).tolist()
        # A bar belongs to the day that holds most of it, or on which it ends, whatever its time zone.
        offset = max(interval // 2, interval - _SECONDS_PER_DAY // 2)
        days = np.arange((first + offset) // _SECONDS_PER_DAY, (last + offset) // _SECONDS_PER_DAY + 1)
        day_ends = ((days + 1) * _SECONDS_PER_DAY - offset).astype("datetime64[s]").astype(times.dtype)
        rows = np.searchsorted(times, day_ends) - 1
        has_bar = np.diff(rows, prepend=-1) > 0
        closes = market.adjusted_prices[name]["close"][rows[has_bar]]
        sketches.append(PriceSketch(first, last + interval, days[has_bar], closes))
    return sketches


def has_common_bars(sketches: Sequence[PriceSketch], others: Sequence[PriceSketch]) -> bool:
    """Return whether any asset of `sketches` is, on some dates, one of `others`."""
    return any(starmap(_have_same_moves, product(_stack_sketches(sketches), _stack_sketches(others))))


def _stack_sketches(sketches: Sequence[PriceSketch]) -> list[PriceSketch]:
    """Merge the sketches that have the same dates into one, with a row of closes for each asset."""
    groups = defaultdict(list)
    for sketch in sketches:
        groups[sketch.first, sketch.last, sketch.days.tobytes()].append(sketch)
    return [group[0]._replace(closes=np.array([x.closes for x in group])) for group in groups.values()]


def _have_same_moves(*pair: PriceSketch) -> bool:
    """Return whether two assets' returns on the common dates correlate or, with few, their prices agree."""
    fine, coarse = sorted(pair, key=lambda x: (x.days[-1] - x.days[0] + 1) / len(x.days))
    is_common = (coarse.days >= fine.days[0]) & (coarse.days <= fine.days[-1])
    if fine.first >= coarse.last or coarse.first >= fine.last or not is_common.any():
        return False
    fine_rows = np.searchsorted(fine.days, coarse.days[is_common], side="right") - 1
    count, prices = (
        len(fine.closes),
        np.log(np.vstack([fine.closes[:, fine_rows], coarse.closes[:, is_common]])),
    )
    returns = np.diff(prices)
    if returns.shape[1] < _MIN_RETURN_COUNT or not returns.std(axis=1).all():
        differences = np.median(np.abs(prices[:count, None] - prices[count:]), axis=-1)
        return bool((differences < _MAX_LOG_PRICE_DIFFERENCE).any())
    return bool((np.corrcoef(returns)[:count, count:] > _MIN_CORRELATION).any())


def compute_data_hash(markets: Sequence[Market]) -> str:
    """Return the SHA-256 of the times and the adjusted prices of `markets`.

    Prices are rounded to single precision, so that saving a file again keeps its hash. Prices that have an
    adj_close column are hashed on that column's scale, which existing saved winners rely on.
    """
    digest = hashlib.sha256()
    for market in markets:
        digest.update(get_utc_times(market.index).astype("datetime64[us]").tobytes())
        scales = np.array([_get_adjustment_factor(frame) for frame in market.frames.values()])
        for name in PRICES:
            digest.update((market.get_column(name) * scales).astype(np.float32).tobytes())
    return digest.hexdigest()


def _get_adjustment_factor(frame: pd.DataFrame) -> float:
    """Return adj_close over close on the first bar, or 1 if there is none."""
    return frame["adj_close"].iloc[0] / frame["close"].iloc[0] if "adj_close" in frame and len(frame) else 1.0
