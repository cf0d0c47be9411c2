"""Generate random price histories with known statistical properties."""

import numpy as np
import pandas as pd

from backtest.calendars import parse_interval

_FREQUENCIES = {"m": "min", "W": "W-MON", "M": "MS"}
_PERSISTENCE = 0.98  # The autocorrelation of the hidden trend over one bar.


def synthetic_bars(
    length: int = 3000,
    *,
    seed: int = 0,
    volatility: float = 0.02,
    drift: float = 0.0,
    clustering: bool = False,
    skew: float = 0.0,
    edge: float = 0.0,
    interval: str = "1D",
) -> pd.DataFrame:
    """Generate the bars of a random market that starts at 100 on 2015-01-01 and never closes.

    Args:
        length: The number of bars.
        seed: The random seed. With the same seed, a longer history extends a shorter one.
        volatility: The standard deviation of a bar's return.
        drift: The expected return of a bar. With 0, holding has no expected gain.
        clustering: Whether the shocks have GARCH(1,1) volatility and Student-t(5) tails.
        skew: The skewness of the shocks, which then have a gamma distribution. Below 0, falls are larger.
        edge: The size of a hidden, slowly changing trend, as a multiple of `volatility`. With 0, returns are
            unpredictable; at 0.17 a tuned moving-average cross earns a Sharpe ratio near 1.2 on daily bars.
        interval: An interval as for `resample` ("1m" is a minute, "1M" a month), or a pandas frequency.
    """
    if length < 2 or not 0 < volatility < 0.5 or edge < 0:
        raise ValueError(
            f"expected length >= 2, 0 < volatility < 0.5 and edge >= 0, got {length=}, {volatility=}, {edge=}"
        )
    # Each component has its own random stream, so that a longer history extends a shorter one.
    shock_rng, trend_rng, gap_rng, high_rng, low_rng, volume_rng = np.random.default_rng(seed).spawn(6)
    if skew:
        shocks = (shock_rng.standard_gamma(4 / skew**2, length) - 4 / skew**2) * (skew / 2)
    elif clustering:
        shocks = shock_rng.standard_t(5, length) * np.sqrt(0.6)
    else:
        shocks = shock_rng.standard_normal(length)
    shocks = _apply_garch(shocks) if clustering else shocks
    returns = np.maximum(drift + volatility * (edge * _sample_trend(trend_rng, length) + shocks), -0.8)
    log_close = np.log(100.0) + np.cumsum(np.log1p(returns))
    if np.abs(log_close).max() > 300:
        raise ValueError(f"prices overflow with {length=}, {volatility=} and {drift=}; reduce one of them")
    close = np.exp(log_close)
    # A tenth of the variance falls between bars, such that the gap does not predict the bar's body.
    log_gaps = 0.1 * np.log1p(returns) + 0.3 * volatility * gap_rng.standard_normal(length)
    open_ = np.append(100.0, close[:-1]) * np.exp(log_gaps)
    wicks = [np.exp(0.4 * volatility * np.abs(rng.standard_normal(length))) for rng in (high_rng, low_rng)]
    columns = {
        "open": open_,
        "high": np.maximum(open_, close) * wicks[0],
        "low": np.minimum(open_, close) / wicks[1],
        "close": close,
        "volume": np.round(volume_rng.lognormal(10.0, 0.5, length)),
    }
    index = pd.date_range(
        "2015-01-01", periods=length, freq=_convert_to_frequency(interval), tz="UTC", name="time"
    )
    return pd.DataFrame(columns, index)


def _convert_to_frequency(interval: str) -> str:
    parsed = parse_interval(interval) if isinstance(interval, str) else None
    if parsed is None or interval.endswith("W"):  # pandas' own "W" is a week that is labelled by its Sunday.
        return interval
    count, unit = parsed
    return f"{count}{_FREQUENCIES.get(unit, unit)}"


def _sample_trend(rng: np.random.Generator, length: int) -> np.ndarray:
    """Return an AR(1) series of unit variance."""
    steps = rng.standard_normal(length)
    steps[1:] *= np.sqrt((1 + _PERSISTENCE) / (1 - _PERSISTENCE))
    return pd.Series(steps).ewm(alpha=1 - _PERSISTENCE, adjust=False).mean().to_numpy()


def _apply_garch(draws: np.ndarray) -> np.ndarray:
    """Scale unit-variance `draws` by a GARCH(1,1) volatility whose long-run variance is 1."""
    shocks, variance = [], 1.0
    for draw in draws.tolist():
        shocks.append(variance**0.5 * draw)
        variance = 0.02 + 0.10 * shocks[-1] ** 2 + 0.88 * variance
    return np.array(shocks)
