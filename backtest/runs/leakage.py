"""The check for look-ahead in what a strategy reads: its supplied columns and the arrays that it closes over.

It pairs each of them with an asset's prices for `backtest.validation.leakage`, and words the error. A
strategy that reads only the four prices skips it.
"""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from backtest.bars import PRICES
from backtest.calendars import get_local_index, get_utc_times
from backtest.compute.programs import Plan
from backtest.market.market import Market
from backtest.runs.variables import find_array_variables, find_variable_names
from backtest.tracing.strategy import Strategy
from backtest.validation.causality import LookAheadError
from backtest.validation.leakage import MIN_BAR_COUNT, Leak, LeakDetector

UNNAMED_ARRAYS = "unnamed_arrays"  # Stands for each closed-over array whose variable cannot be found.
_MAX_SERIES_COUNT = 32  # For each column of a portfolio, and for each array.
_HINTS = {
    "aggregate": "It is probably a longer bar, such as a day, joined to its own shorter bars, or filled "
    "backwards; attach it with backtest.join_asof(bars, other), which waits until each bar has closed",
    "scaling": "It was probably scaled or detrended on the whole history; use a rolling or expanding window",
    "shift": "It probably comes from shift(-k), a forward window or center=True; use a trailing window, or "
    "shift the column forward to the bar on which it is known",
    "prediction": "Look for shift(-1), bfill, interpolation, a centred or two-sided filter, a pivot or other "
    "label, or a model that was fitted on these bars, and shift the column forward to the bar on which it "
    "is known; attach data of another interval with backtest.join_asof(bars, other)",
}


def parse_trusted_columns(argument: Any, strategy: Strategy, markets: Sequence[Market]) -> tuple[str, ...]:
    """Return the user's `trusted_columns` as distinct names. A string is one name, and None is none.

    Raises:
        ValueError: A name is neither a column of `markets` nor an array variable of `strategy`.
    """
    is_collection = isinstance(argument, Iterable) and not isinstance(argument, str)
    names = list(argument) if is_collection else [] if argument is None else [argument]
    if not names:
        return ()
    known = {name for market in markets for frame in market.frames.values() for name in frame.columns}
    known |= {name for name, _ in find_array_variables(strategy)}
    for name in names:
        if not (isinstance(name, str) and name in {*known, UNNAMED_ARRAYS}):
            options = sorted(map(str, known - {*PRICES}))
            suggestions = get_close_matches(str(name), options, 1) or options[:20]
            raise ValueError(
                "trusted_columns must name columns of bars, or variables that hold arrays which the strategy "
                f"closes over, got {name!r:.60}; expected one of {suggestions}"
            )
    return tuple(dict.fromkeys(map(str, names)))


def check_leakage(
    strategy: Strategy, plan: Plan, market: Market, trusted_columns: Sequence[str], market_count: int = 1
) -> None:
    """Raise `LookAheadError` if a column or an array that `plan` reads evidently depends on later bars.

    `market_count` is the number of markets that the same call checks.
    """
    if len(market.index) < MIN_BAR_COUNT:
        return
    assets, get_detector = list(market.frames), cache(partial(_create_detector, market))

    def raise_error(subject: str, name: str, asset: str | None, leak: Leak) -> None:
        time = market.frames[asset].index[leak.row]
        raise LookAheadError(
            f"{subject}{'' if asset is None else f' on {asset}'} holds information from later bars: "
            f"{leak.evidence}. {_HINTS[leak.cause]}. If each value really was known at the close of its bar, "
            f"pass trusted_columns=[{name!r}] (on the command line, --trust-column).",
            market.index.get_loc(time),
            time,
        )

    columns = [str(name) for name in plan.program.column_inputs if name not in (*PRICES, *trusted_columns)]
    for asset in (assets[index] for index in _select_indexes(len(assets)) if columns):
        series_count = market_count * len(columns) * min(len(assets), _MAX_SERIES_COUNT)
        for name in columns:
            if leak := get_detector(asset).find_leak(market.get_frame_column(asset, name), series_count):
                raise_error(f"the column {name!r}", name, asset, leak)

    for array in _list_arrays(plan, len(market.index)):
        pairs = list(_split_array(array, market))
        for asset, series in pairs:
            rows = np.searchsorted(get_utc_times(market.index), get_utc_times(market.frames[asset].index))
            if leak := get_detector(asset).find_leak(series[rows], market_count * len(pairs)):
                names = find_variable_names(strategy, series)
                if not {*(names or [UNNAMED_ARRAYS])} & {*trusted_columns}:
                    label = repr(names[0]) if names else f"of shape {array.shape}"
                    raise_error(f"the closed-over array {label}", (*names, UNNAMED_ARRAYS)[0], asset, leak)


def _create_detector(market: Market, asset: str | None) -> LeakDetector:
    names = [name for name in (*PRICES, "volume") if name in market.columns]
    times = get_local_index(market.frames[asset]).tz_localize(None).to_numpy()
    return LeakDetector({name: market.get_frame_column(asset, name) for name in names}, times)


def _list_arrays(plan: Plan, bar_count: int) -> list[np.ndarray]:
    """Return the numeric constants that the orders depend on and that have an axis of `bar_count` or more."""
    graph = plan.program.graph
    constants = [
        x for x, value in zip(plan.constants, graph.inputs, strict=False) if value in graph.live_values
    ]
    constants += [x.constant for step in graph.steps for x in step.inputs if x.constant is not None]
    return [
        np.asarray(x)
        for x in {id(x): x for x in constants}.values()
        if max(np.shape(x), default=0) >= bar_count
        and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]


def _split_array(array: np.ndarray, market: Market) -> Iterator[tuple[str | None, np.ndarray]]:
    """Yield series of `array` along its bar axis, each with the asset whose prices it is compared with."""
    assets, bar_count = list(market.frames), len(market.index)
    # A longer axis includes a holdout, which the strategy slices off and the check must not read.
    bar_axis = array.shape.index(min(size for size in array.shape if size >= bar_count))
    series = np.moveaxis(array, bar_axis, -1)[..., :bar_count]
    if len(assets) in series.shape[:-1]:
        series = np.moveaxis(series, series.shape.index(len(assets)), 0)
    else:
        series = np.broadcast_to(series, (len(assets), *series.shape))
    for flat_index in _select_indexes(series.size // bar_count):
        index = np.unravel_index(flat_index, series.shape[:-1])
        yield assets[index[0]], series[index]


def _select_indexes(count: int) -> list[int]:
    """Return up to `_MAX_SERIES_COUNT` evenly spaced indexes below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, _MAX_SERIES_COUNT)).round().astype(int).tolist()
