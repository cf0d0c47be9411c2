"""Indicators over a rolling window: lags, sums, averages, deviations and extremes.

The window is known only at run time. So each is a difference of running sums, or a lookup in a table of
maxima, which all the windows of a sweep share, and its cost does not depend on the window.
"""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from backtest.indicators.marking import convert_to_column, mark_indicator
from backtest.loops import scan_recurrence, slice_rows

_RADIX = 4  # Each level of a table of maxima spans this many entries of the level below.


class Channel(NamedTuple):
    """A lower band, a middle line and an upper band, each with the shape of the input."""

    lower: Array
    middle: Array
    upper: Array


@mark_indicator
def lag(series: Array, window: ArrayLike = 1) -> Array:
    """Return the value `window` bars ago."""
    return _shift_rows(series, window, jnp.nan)


def returns(series: ArrayLike, window: ArrayLike = 1) -> Array:
    """Return the change over `window` bars, as a fraction."""
    return convert_to_column(series) / lag(series, window) - 1.0


def roc(series: ArrayLike, window: ArrayLike) -> Array:
    """Return the rate of change over `window` bars, in percent."""
    return 100.0 * returns(series, window)


@mark_indicator
def rolling_sum(series: Array, window: Array) -> Array:
    """Return the sum of the last `window` bars."""
    return _sum_window(series, window)


@mark_indicator
def sma(series: Array, window: Array) -> Array:
    """Return the simple moving average: the mean of the last `window` bars."""
    return _snap_to_series(_sum_window(series, window) * (1.0 / window), series)


@mark_indicator
def wma(series: Array, window: Array) -> Array:
    """Return the weighted moving average, with weights from 1 for the oldest bar to `window` for this one."""
    # With S the running sum, the weighted sum is window * S less the `window` values of S before it.
    sums = _RunningSum.create_from_series(series).truncate_total(0.5)
    totals, errors = (_RunningSum.create_from_series(_shift_rows(part, 1)) for part in sums[:2])
    total, error = window * sums.total, window * sums.error
    weighted = -totals.sum_window(window, total) - errors.sum_window(window, error)
    mean = sums.mask_partial_windows(window, weighted) * (2.0 / (window * (window + 1.0)))
    return _snap_to_series(mean, series)


@mark_indicator
def rolling_std(series: Array, window: Array) -> Array:
    """Return the sample standard deviation of the last `window` bars."""
    return jnp.sqrt(_sum_squared_deviations(series, window) * (1.0 / (window - 1)))


def volatility(series: ArrayLike, window: ArrayLike) -> Array:
    """Return the sample standard deviation of the last `window` one-bar returns; not annualised."""
    return rolling_std(returns(series), window)


def zscore(series: ArrayLike, window: ArrayLike) -> Array:
    """Return the distance above the window's mean in sample standard deviations; 0 on a constant window."""
    deviation = rolling_std(series, window)
    return jnp.where(deviation == 0, 0.0, (series - sma(series, window)) / deviation)


def bollinger(series: ArrayLike, window: ArrayLike, deviations: ArrayLike = 2.0) -> Channel:
    """Return the window's mean, and bands that are `deviations` population standard deviations from it."""
    middle = sma(series, window)
    width = deviations * jnp.sqrt(_sum_squared_deviations(series, window) / window)
    return Channel(middle - width, middle, middle + width)


@mark_indicator
def rolling_max(series: Array, window: Array) -> Array:
    """Return the maximum of the last `window` bars, this one included."""
    return _compute_window_max(series, window)


@mark_indicator
def rolling_min(series: Array, window: Array) -> Array:
    """Return the minimum of the last `window` bars, this one included."""
    return -_compute_window_max(-series, window)


def donchian(high: ArrayLike, low: ArrayLike, window: ArrayLike) -> Channel:
    """Return the extremes of the last `window` bars. For a breakout, pass `lag(high)` and `lag(low)`."""
    lower, upper = rolling_min(low, window), rolling_max(high, window)
    return Channel(lower, 0.5 * (lower + upper), upper)


class _RunningSum(NamedTuple):
    """A compensated cumulative sum.

    `total` loses the digits of small terms as it grows, and `error` collects them. A missing value counts as
    zero, and `valid_count` is the number of rows since the last one.
    """

    total: Array
    error: Array
    valid_count: Array

    @classmethod
    def create_from_series(cls, series: Array) -> "_RunningSum":
        def add_value(previous: _RunningSum, value: Array) -> _RunningSum:
            is_valid = jnp.isfinite(value)
            value = jnp.where(is_valid, value, 0.0)
            total = previous.total + value
            added = total - previous.total
            error = (previous.total - (total - added)) + (value - added)  # Knuth's two-sum.
            return cls(total, previous.error + error, jnp.where(is_valid, previous.valid_count + 1.0, 0.0))

        return scan_recurrence(add_value, cls(*[jnp.zeros_like(series[0])] * 3), series)

    def truncate_total(self, fraction: float) -> "_RunningSum":
        """Return the same sum, with only that `fraction` of the mantissa in `total`."""
        leading, remainder = _split_mantissa(self.total, fraction)
        return self._replace(total=leading, error=remainder + self.error)

    def sum_window(self, window: Array, offset: ArrayLike = 0.0) -> Array:
        """Return the sum of the last `window` rows. `offset` is subtracted before the error is added."""
        total, error = (x - _shift_rows(x, window) for x in self[:2])
        return (total - offset) + error

    def mask_partial_windows(self, window: Array, values: Array) -> Array:
        """Return `values`, but NaN where the window starts before the first row or holds a missing value."""
        return jnp.where(self.valid_count >= window, values, jnp.nan)


def _shift_rows(series: Array, row_count: ArrayLike, fill_value: float = 0.0) -> Array:
    """Return `series[t - row_count]` in row t. A padded slice is several times faster than a gather."""
    padded = jnp.concatenate([jnp.full_like(series, fill_value), series])
    return slice_rows(padded, jnp.maximum(len(series) - row_count, 0), len(series))


def _split_mantissa(series: Array, fraction: float) -> tuple[Array, Array]:
    """Return the leading `fraction` of each mantissa, and the remainder. Products of short ones are exact."""
    info = jnp.finfo(series.dtype)
    leading = lax.reduce_precision(series, info.nexp, int(fraction * info.nmant))
    return leading, series - leading


def _sum_window(series: Array, window: Array) -> Array:
    sums = _RunningSum.create_from_series(series)
    return sums.mask_partial_windows(window, sums.sum_window(window))


def _snap_to_series(mean: Array, series: Array) -> Array:
    """Return `series` where `mean` is within rounding of it. Otherwise averages cross on flat prices."""
    tolerance = 4 * jnp.finfo(series.dtype).eps * jnp.abs(series)
    return jnp.where(jnp.abs(mean - series) <= tolerance, series, mean)


@mark_indicator
def _sum_squared_deviations(series: Array, window: Array) -> Array:
    """Return the sum of squared deviations from the window's mean; exactly 0 on a constant window.

    Sums of squares of prices cancel in all their leading digits. So these are shifted to a centre near the
    price, which has so few digits that the shift is exact, before their low-order digits are added.
    """
    leading, remainder = _split_mantissa(series, 0.49)
    sums, squares = (_RunningSum.create_from_series(x).truncate_total(0.75) for x in (series, leading**2))
    low_order = _RunningSum.create_from_series(remainder * (series + leading))
    centre = _split_mantissa(series, 0.3)[0]
    offset = sums.sum_window(window, window * centre)
    shifted = squares.sum_window(window, window * centre**2) + low_order.sum_window(window)
    total = jnp.maximum(shifted - 2.0 * centre * offset - offset**2 * (1.0 / window), 0.0)
    zero, is_repeat = jnp.zeros_like(series[0]), series == _shift_rows(series, 1)
    repeat_count = scan_recurrence(lambda count, x: jnp.where(x, count + 1.0, 0.0), zero, is_repeat)
    return sums.mask_partial_windows(window, jnp.where(repeat_count >= window - 1, 0.0, total))


def _compute_window_max(series: Array, window: Array) -> Array:
    """Return the rolling maximum from a sparse table of maxima over 1, 4, 16, ... rows. NaN propagates."""
    length = len(series)
    spans = _RADIX ** np.arange(1 + sum(_RADIX**level <= length for level in range(1, 32)))

    def build_next_level(level: Array, span: int) -> Array:
        # A shift that is known at compile time needs no padded copy.
        pads = ([(k * span, -k * span, 0), *[(0, 0, 0)] * (level.ndim - 1)] for k in range(1, _RADIX))
        return reduce(jnp.maximum, (lax.pad(level, level.dtype.type(np.nan), pad) for pad in pads), level)

    # An extra level comes first, so that the reads for early rows stay in bounds.
    table = jnp.concatenate([series, *accumulate(spans[:-1].tolist(), build_next_level, initial=series)])
    level, span = jnp.sum(window >= spans), jnp.max(jnp.where(window >= spans, spans, 1))
    offsets = (jnp.minimum(k * span, window - span) for k in range(_RADIX))
    maximum = reduce(jnp.maximum, (slice_rows(table, level * length - offset, length) for offset in offsets))
    return jnp.where(lax.broadcasted_iota(int, series.shape, 0) >= window - 1, maximum, jnp.nan)
