"""Sign-flipped price histories, which keep a market's drift and volatility but cannot be timed.

Flipping changes the prices alone. `is_price_dependent` finds other data that would have to change with them.
"""

from collections.abc import Mapping
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from backtest.bars import PRICES

_MIRRORED = {"open": "open", "high": "low", "low": "high", "close": "close"}
_FALSE_POSITIVE_RATE = 1e-3  # Of `is_price_dependent`, for each of its two kinds of statistic.
_MIN_CORRELATION = 0.1  # A long history detects weaker ones too, whose bias is proportionally small.
_AUTOREGRESSION_ORDER = 3
_RANGE_MARGIN = 1.05


def flip_prices(prices: Mapping[str, Array], is_flipped: Array, has_return: Array) -> dict[str, Array]:
    """Reflect bars about the previous close in log space, and restore the drift so that the last close stays.

    Args:
        prices: The open, high, low and close, each of shape (bars,) or (bars, assets).
        is_flipped: Which bars to reflect.
        has_return: Which bars follow an earlier bar. The others (the first bar, missing bars and padding)
            only carry the price level forward.
    """
    logs = {name: jnp.log(prices[name]) for name in PRICES}
    previous_close = jnp.concatenate([logs["close"][:1], logs["close"][:-1]])

    def compute_mean(moves: Array) -> Array:
        return jnp.sum(moves * has_return, axis=0) / jnp.maximum(jnp.sum(has_return, axis=0), 1)

    drift = compute_mean(logs["close"] - previous_close)
    detrended = {name: logs[name] - previous_close - drift for name in PRICES}
    is_flipped = is_flipped & has_return
    moves = {name: jnp.where(is_flipped, -detrended[_MIRRORED[name]], detrended[name]) for name in PRICES}
    shift = drift - jnp.where(has_return, compute_mean(moves["close"]), 0.0)
    level = logs["close"][0] + jnp.cumsum(moves["close"] + shift, axis=0)
    return {name: jnp.exp(level + (moves[name] - moves["close"])) for name in PRICES}


def is_price_dependent(values: np.ndarray, close: np.ndarray) -> bool:
    """Return whether `values` depend on the directions of the same and earlier bars, as an indicator does.

    That is so if they are a price level, such as a rolling maximum, or if their changes correlate with the
    signs of earlier returns. A predictor of later returns is not dependent. The second test is statistical,
    and can miss a series that changes only a few times.

    Args:
        values: One row per bar. With the shape of `close`, each asset's series is compared with that asset's
            prices. Otherwise each series is compared with every asset's.
        close: The closing prices, of shape (bars,) or (bars, assets).
    """
    if len(close) <= _AUTOREGRESSION_ORDER:
        return False
    prices, columns = close.reshape(len(close), -1), values.reshape(len(values), -1).astype(float)
    table = pd.DataFrame(columns).where(np.isfinite(columns)).ffill()
    innovations = np.apply_along_axis(_compute_innovations, 0, table.bfill().fillna(0.0).to_numpy())
    signs = pd.DataFrame(np.sign(np.diff(prices, axis=0, prepend=np.nan)))
    centred_signs = (signs - signs.mean()).where(signs != 0).fillna(0.0).to_numpy()
    groups = [slice(None)] if values.shape == close.shape else [slice(x, x + 1) for x in table]
    return any(
        _is_price_level(table.to_numpy()[:, group], prices)
        or _is_correlated_with_past(innovations[:, group], centred_signs, _FALSE_POSITIVE_RATE / len(groups))
        for group in groups
    )


def _is_price_level(values: np.ndarray, prices: np.ndarray) -> bool:
    """Return whether `values` vary, keep to the range of the `prices` so far, and are mostly near them.

    Any average, extreme or sample of earlier prices does. The margin on the range allows for highs and lows.
    The assets are pooled, since an unrelated series may lie near the price of one among many.
    """
    low, high = np.fmin.accumulate(prices) / _RANGE_MARGIN, np.fmax.accumulate(prices) * _RANGE_MARGIN
    count = np.isfinite(values + prices).sum()
    is_inside = ((values >= low) & (values <= high)).sum() > 0.9 * count
    is_near = ((values > prices / 2) & (values < prices * 2)).sum() > 0.5 * count
    return bool(is_inside and is_near and (abs(np.diff(values, axis=0)) > 0).any())


def _compute_innovations(series: np.ndarray) -> np.ndarray:
    """Return the residuals of an autoregression of `series` with unit norm, or zeros for an exact fit."""
    order, centred = _AUTOREGRESSION_ORDER, series - series.mean()
    centred /= np.linalg.norm(centred) or 1.0
    windows = np.lib.stride_tricks.sliding_window_view(centred, order + 1)
    windows = windows - windows.mean(axis=0)
    past, current = windows[:, :-1], windows[:, -1]
    residuals = np.append(np.zeros(order), current - past @ np.linalg.lstsq(past, current, rcond=None)[0])
    norm = np.linalg.norm(residuals)
    return residuals / norm if norm > 1e-12 else np.zeros_like(residuals)


def _is_correlated_with_past(innovations: np.ndarray, signs: np.ndarray, level: float) -> bool:
    """Test at `level` whether `innovations` correlate with earlier `signs`, and more than with later ones.

    `signs` has the shape (bars, assets), and `innovations` that shape or (bars, 1).
    """
    bar_count, rows = len(signs), np.arange(len(signs))
    scale = np.sqrt(np.maximum(np.count_nonzero(signs, axis=0), 1))

    def is_significant(earlier: np.ndarray, later: np.ndarray, correlations: np.ndarray) -> bool:
        critical_z = -NormalDist().inv_cdf(level / 2 / earlier.size)
        is_asymmetric = abs(earlier) > np.maximum(2 * abs(later), critical_z)
        return bool(np.any(is_asymmetric & (abs(correlations) > _MIN_CORRELATION)))

    # With innovations of unit norm, the product at each lag has a variance of at most 1 under random signs.
    spectra = (
        np.fft.rfft(innovations, 2 * bar_count, axis=0) * np.fft.rfft(signs, 2 * bar_count, axis=0).conj()
    )
    by_lag = np.fft.irfft(spectra, axis=0)
    if is_significant(by_lag[:bar_count], by_lag[: bar_count - 1 : -1], by_lag[:bar_count] / scale):
        return True
    totals = np.pad(innovations.cumsum(axis=0), ((1, 0), (0, 0)))

    def sum_products(offset: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the z score and the summed correlation over `offset` lags: by asset, then of all assets."""
        terms = signs * (totals[np.clip(rows + offset, 0, bar_count)] - totals[:-1])
        terms = np.column_stack([terms, terms.mean(axis=1)])  # The assets of a row flip together.
        sums = terms.sum(axis=0)
        return sums / np.maximum(np.linalg.norm(terms, axis=0), 1e-300), sums / np.append(scale, scale.mean())

    lengths = [2**power for power in range((bar_count // 4).bit_length())]
    earlier, later = (np.array([sum_products(side * x) for x in lengths]) for side in (1, -1))
    return is_significant(earlier[:, 0], later[:, 0], earlier[:, 1])
