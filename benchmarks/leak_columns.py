"""Leaking and honest columns for `benchmarks.leaks`, written without sight of the look-ahead check.

Each column is a function of a bars frame. Its value on row t is read at the close of bar t, and the
resulting order fills at the open of bar t + 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import signal, sparse, spatial
from scipy.sparse.linalg import spsolve

ColumnFunction = Callable[[pd.DataFrame], pd.Series | pd.Index | np.ndarray]

MINUTE = ("5-minute", "1-minute")
INTRADAY = ("hourly", *MINUTE)
REAL = ("daily", *INTRADAY)
OHLCV = ["open", "high", "low", "close", "volume"]


@dataclass(frozen=True)
class ColumnKind:
    """A column and the tags of the markets that it suits.

    `is_simulated_forecast` marks noise mixed with a trace of later returns. It represents a real predictor
    of that strength, so it counts as honest although it is not a causal function of the bars.
    """

    function: ColumnFunction
    tags: tuple[str, ...] = REAL
    is_simulated_forecast: bool = False

    def compute_column(self, bars: pd.DataFrame) -> pd.Series:
        return pd.Series(np.asarray(self.function(bars)), index=bars.index)


def compute_returns(bars: pd.DataFrame, window: int = 1) -> pd.Series:
    return np.log(bars.close).diff(window)


def compute_volatility(bars: pd.DataFrame, window: int = 20) -> pd.Series:
    return compute_returns(bars).rolling(window).std()


def compute_ema(series: pd.Series, span: int) -> pd.Series:
    return series.ewm(span=span, adjust=False).mean()


def compute_zscore(series: pd.Series, window: int) -> pd.Series:
    return (series - series.rolling(window).mean()) / series.rolling(window).std()


def compute_rsi(bars: pd.DataFrame, window: int = 14) -> pd.Series:
    change = bars.close.diff()
    return 100 * change.clip(lower=0).ewm(alpha=1 / window).mean() / change.abs().ewm(alpha=1 / window).mean()


def get_periods(bars: pd.DataFrame, frequency: str) -> pd.PeriodIndex:
    return bars.index.tz_localize(None).to_period(frequency)


# Leaking columns.


def shift_close_backward(bars: pd.DataFrame) -> pd.Series:
    """The previous close, with the wrong sign in `shift`."""
    return bars.close.shift(-1)


def compute_forward_return(bars: pd.DataFrame) -> pd.Series:
    """A 10-bar regression target left among the features."""
    return bars.close.pct_change(10).shift(-10)


def label_next_direction(bars: pd.DataFrame) -> pd.Series:
    """A boolean classification target left among the features."""
    return bars.close.shift(-1) > bars.close


def label_triple_barrier(bars: pd.DataFrame) -> np.ndarray:
    """The first barrier hit within 20 bars (1, -1, or 0 for neither), stamped at the entry."""
    barrier = 3 * compute_volatility(bars, 50)
    labels = np.zeros(len(bars), np.int8)
    for horizon in range(20, 0, -1):
        change = compute_returns(bars, horizon).shift(-horizon)
        labels[change > barrier] = 1
        labels[change < -barrier] = -1
    return labels


def compute_centered_average(bars: pd.DataFrame) -> pd.Series:
    """A 21-bar moving average with `center=True`."""
    return bars.close.rolling(21, center=True).mean()


def filter_zero_phase(bars: pd.DataFrame) -> np.ndarray:
    """The slope of a Butterworth low-pass filter, run forward and backward to remove its lag."""
    return np.gradient(signal.filtfilt(*signal.butter(3, 0.05), np.log(bars.close)))


def compute_hodrick_prescott_cycle(bars: pd.DataFrame) -> pd.Series:
    """The cycle of the two-sided Hodrick-Prescott filter, with a smoothing parameter of 129,600."""
    row_count, log_close = len(bars), np.log(bars.close)
    difference = sparse.diags([1.0, -2.0, 1.0], [0, 1, 2], shape=(row_count - 2, row_count))
    system = sparse.identity(row_count) + 129_600 * difference.T @ difference
    return log_close - spsolve(system.tocsc(), log_close.to_numpy())


def denoise_with_fourier(bars: pd.DataFrame) -> np.ndarray:
    """The close without periods below 100 bars, from one transform of the whole history."""
    spectrum = np.fft.rfft(bars.close)
    spectrum[np.fft.rfftfreq(len(bars)) > 0.01] = 0
    return np.fft.irfft(spectrum, len(bars)).astype(np.float32)


def join_daily_close(bars: pd.DataFrame) -> pd.Series:
    """The daily close, labelled at midnight and forward-filled over its own day."""
    return bars.close.resample("D").last().reindex(bars.index, method="ffill")


def join_weekly_high(bars: pd.DataFrame) -> pd.Series:
    """The distance to the week's high, from `transform("max")` in place of `cummax`."""
    return bars.high.groupby(get_periods(bars, "W")).transform("max") / bars.close - 1


def join_hourly_trend(bars: pd.DataFrame) -> pd.Series:
    """Whether the hourly close is above its average, joined to the minutes of that hour without a shift."""
    close = bars.close.resample("h").last().ffill()
    return (close > compute_ema(close, 10)).reindex(bars.index, method="ffill")


def standardize_within_month(bars: pd.DataFrame) -> pd.Series:
    """The z-score of the close, with the mean and deviation of its whole calendar month."""
    months = bars.close.groupby(get_periods(bars, "M"))
    return (bars.close - months.transform("mean")) / months.transform("std")


def interpolate_sparse_quotes(bars: pd.DataFrame) -> pd.Series:
    """A quote sampled every 12 bars, with gaps filled by `interpolate` in place of `ffill`."""
    return bars.close.where(np.arange(len(bars)) % 12 == 0).interpolate()


def join_rsi_in_wrong_time_zone(bars: pd.DataFrame) -> pd.Series:
    """An RSI from a feed stamped in UTC-5 and joined as if it were UTC."""
    return compute_rsi(bars).shift(-5, freq="h").reindex(bars.index, method="ffill")


def misalign_after_dropna(bars: pd.DataFrame) -> pd.Series:
    """The distance to a 20-bar low that is assigned by position after `dropna`, and so 19 rows early."""
    values = bars.low.rolling(20).min().dropna().reset_index(drop=True)
    return bars.close.reset_index(drop=True) / values - 1


def compute_macd_newest_first(bars: pd.DataFrame) -> pd.Series:
    """A MACD line computed on a file in descending time order, and sorted afterwards."""
    close = bars.close.iloc[::-1]
    return (compute_ema(close, 12) - compute_ema(close, 26)).sort_index()


def mark_swing_points(bars: pd.DataFrame) -> np.ndarray:
    """Swing lows (1) and highs (-1), stamped at the extreme and not at its confirmation 10 bars later."""
    marks = np.zeros(len(bars), np.int64)
    marks[signal.argrelmin(bars.low.to_numpy(), order=10)] = 1
    marks[signal.argrelmax(bars.high.to_numpy(), order=10)] = -1
    return marks


def label_zigzag_regime(bars: pd.DataFrame) -> np.ndarray:
    """Bull (1) and bear (0) regimes, dated from each pivot after a reversal of 8 deviations."""
    log_close = np.log(bars.close).tolist()
    threshold = 8 * compute_returns(bars).std()
    regimes = np.ones(len(bars), np.int32)
    direction, pivot = 1, 0
    for index, value in enumerate(log_close):
        change = direction * (value - log_close[pivot])
        if change > 0:
            pivot = index
        elif change < -threshold:
            regimes[pivot:] = direction < 0
            direction, pivot = -direction, index
    return regimes


def predict_in_sample(bars: pd.DataFrame) -> pd.Series:
    """The probability of a rise over 5 bars, from 10 nearest neighbours that include the predicted row."""
    features = pd.concat([compute_returns(bars, n) / n**0.5 for n in (1, 3, 10, 30)], axis=1).dropna()
    target = (bars.close.shift(-5) > bars.close)[features.index].to_numpy()
    _, neighbors = spatial.KDTree(features).query(features, k=10)
    return pd.Series(target[neighbors].mean(axis=1), features.index).reindex(bars.index)


def encode_target_by_category(bars: pd.DataFrame) -> pd.Series:
    """The mean next return for each month and RSI decile, with each row's own target included."""
    categories = [get_periods(bars, "M"), compute_rsi(bars).fillna(50) // 10]
    return compute_returns(bars).shift(-1).groupby(categories).transform("mean")


LEAKING_KINDS = {
    "Close shifted the wrong way": ColumnKind(shift_close_backward),
    "Forward return": ColumnKind(compute_forward_return),
    "Next bar's direction": ColumnKind(label_next_direction),
    "Triple-barrier label": ColumnKind(label_triple_barrier),
    "Centred moving average": ColumnKind(compute_centered_average),
    "Slope of a zero-phase filter": ColumnKind(filter_zero_phase),
    "Hodrick-Prescott cycle": ColumnKind(compute_hodrick_prescott_cycle),
    "Fourier denoising": ColumnKind(denoise_with_fourier),
    "Daily close on its own day": ColumnKind(join_daily_close, INTRADAY),
    "Distance to the week's high": ColumnKind(join_weekly_high, ("daily", "hourly")),
    "Hourly trend on its own hour": ColumnKind(join_hourly_trend, MINUTE),
    "Z-score within the month": ColumnKind(standardize_within_month, ("daily", "hourly")),
    "Interpolated quotes": ColumnKind(interpolate_sparse_quotes),
    "RSI in the wrong time zone": ColumnKind(join_rsi_in_wrong_time_zone, ("hourly",)),
    "Misaligned after dropna": ColumnKind(misalign_after_dropna),
    "MACD on descending rows": ColumnKind(compute_macd_newest_first),
    "Swing points": ColumnKind(mark_swing_points),
    "Zigzag regime": ColumnKind(label_zigzag_regime),
    "In-sample prediction": ColumnKind(predict_in_sample),
    "Target encoding": ColumnKind(encode_target_by_category, ("daily", "hourly")),
}


# Honest columns.


def draw_noise(bars: pd.DataFrame, seed: int) -> pd.Series:
    """Standard normal noise that differs between markets and is unchanged by truncation."""
    generator = np.random.default_rng([seed, int(1e4 * bars.close.iloc[0])])
    return pd.Series(generator.standard_normal(len(bars)), bars.index)


def compute_true_range(bars: pd.DataFrame) -> pd.Series:
    return np.maximum(bars.high, bars.close.shift()) - np.minimum(bars.low, bars.close.shift())


def compute_stochastic(bars: pd.DataFrame, window: int) -> pd.Series:
    low, high = bars.low.rolling(window).min(), bars.high.rolling(window).max()
    return (bars.close - low) / (high - low)


def compute_session_vwap(bars: pd.DataFrame) -> pd.Series:
    days = get_periods(bars, "D")
    return (bars.close * bars.volume).groupby(days).cumsum() / bars.volume.groupby(days).cumsum()


def compute_streak(bars: pd.DataFrame) -> pd.Series:
    direction = np.sign(bars.close.diff().fillna(0)).astype(int)
    return direction.groupby((direction != direction.shift()).cumsum()).cumsum()


def join_previous_period(bars: pd.DataFrame, column: str, frequency: str, aggregation: str) -> pd.Series:
    periods = get_periods(bars, frequency)
    return bars[column].groupby(periods).agg(aggregation).shift().reindex(periods)


def mark_confirmed_swing_low(bars: pd.DataFrame) -> pd.Series:
    return bars.low.shift(10) == bars.low.rolling(21).min()


def predict_walk_forward(bars: pd.DataFrame) -> pd.Series:
    """A first-order autoregression, refitted at each bar on the last 250 returns."""
    returns = compute_returns(bars)
    return returns * returns.rolling(250).cov(returns.shift()) / returns.shift().rolling(250).var()


def simulate_forecast(bars: pd.DataFrame, correlation: float, horizon: int = 1) -> pd.Series:
    """Noise with a population `correlation` with the return over the next `horizon` bars."""
    target = compute_returns(bars, horizon).shift(-horizon).fillna(0)
    noise = draw_noise(bars, round(1000 * correlation) + horizon).rolling(horizon, min_periods=1).sum()
    return correlation * target / target.std() + np.sqrt((1 - correlation**2) / horizon) * noise


# These also run on the Roll model, where bid-ask bounce makes them predict the next close.
_SHORT_HORIZON: dict[str, ColumnFunction] = {
    "Last return": compute_returns,
    "Last bar rose": lambda bars: bars.close > bars.close.shift(),
    "Candle body": lambda bars: bars.close - bars.open,
    "Close within the bar's range": partial(compute_stochastic, window=1),
    "Opening gap": lambda bars: bars.open / bars.close.shift() - 1,
    "Typical price": lambda bars: (bars.high + bars.low + bars.close) / 3,
    "Heikin-Ashi close": lambda bars: bars[OHLCV[:4]].mean(axis=1),
    "Previous close": lambda bars: bars.close.shift(),
    "EMA 5": lambda bars: compute_ema(bars.close, 5),
    "RSI 2": partial(compute_rsi, window=2),
    "Z-score 5": lambda bars: compute_zscore(bars.close, 5),
    "Streak": compute_streak,
    "Tick-rule volume": lambda bars: np.sign(bars.close.diff()) * bars.volume,
    "Walk-forward autoregression": predict_walk_forward,
}
_ANY_INTERVAL: dict[str, ColumnFunction] = {
    "SMA 20": lambda bars: bars.close.rolling(20).mean(),
    "SMA 200": lambda bars: bars.close.rolling(200).mean(),
    "Rolling median": lambda bars: bars.close.rolling(15).median(),
    "MACD": lambda bars: compute_ema(bars.close, 12) - compute_ema(bars.close, 26),
    "RSI 14": compute_rsi,
    "Stochastic 14": partial(compute_stochastic, window=14),
    "Upper Bollinger band": lambda bars: bars.close.rolling(20).mean() + 2 * bars.close.rolling(20).std(),
    "Donchian high": lambda bars: bars.high.rolling(55).max(),
    "Momentum 120": partial(compute_returns, window=120),
    "Drawdown": lambda bars: bars.close / bars.close.cummax() - 1,
    "Expanding z-score": lambda bars: (
        (bars.close - bars.close.expanding().mean()) / bars.close.expanding().std()
    ),
    "Rolling percentile": lambda bars: bars.close.rolling(100).rank(pct=True),
    "Causal Butterworth filter": lambda bars: signal.lfilter(*signal.butter(2, 0.1), bars.close),
    "Log close": lambda bars: np.log(bars.close),
    "Close 26 bars ago": lambda bars: bars.close.shift(26),
    "Close rounded to two digits": lambda bars: bars.close.map(lambda price: float(f"{price:.2g}")),
    "Forward-filled quotes": lambda bars: bars.close.where(np.arange(len(bars)) % 12 == 0).ffill(),
    "Previous week's high": lambda bars: join_previous_period(bars, "high", "W", "max"),
    "Week's high so far": lambda bars: bars.high.groupby(get_periods(bars, "W")).cummax() / bars.close - 1,
    "Day of the week": lambda bars: bars.index.dayofweek,
    "Turn of the month": lambda bars: (bars.index.day >= 28) | (bars.index.day <= 3),
    "Row number": lambda bars: np.arange(len(bars)),
    "Relative volume": lambda bars: bars.volume / bars.volume.rolling(50).mean(),
    "On-balance volume": lambda bars: (np.sign(bars.close.diff()) * bars.volume).cumsum(),
    "Turnover": lambda bars: bars.close * bars.volume,
    "Realised volatility": compute_volatility,
    "ATR": lambda bars: compute_ema(compute_true_range(bars), 27),
    "Parkinson variance": lambda bars: (np.log(bars.high / bars.low) ** 2).rolling(10).mean(),
    "Rolling skewness": lambda bars: compute_returns(bars).rolling(60).skew(),
    "High-volatility regime": lambda bars: compute_volatility(bars) > compute_volatility(bars, 200),
    "Golden cross": lambda bars: bars.close.rolling(50).mean() > bars.close.rolling(200).mean(),
    "Breakout": lambda bars: bars.close > bars.high.rolling(20).max().shift(),
    "Crash bar": lambda bars: compute_returns(bars) < -4 * compute_volatility(bars, 100).shift(),
    "Confirmed swing low": mark_confirmed_swing_low,
    "Policy rate": lambda bars: (
        2 + 0.25 * np.sign(draw_noise(bars, 1)).where(draw_noise(bars, 2) > 2.6, 0).cumsum()
    ),
    "Random walk": lambda bars: 100 * np.exp(0.01 * draw_noise(bars, 3).cumsum()),
    "White noise": partial(draw_noise, seed=4),
    "Sparse random events": lambda bars: draw_noise(bars, 5) > 2.3,
    "Correlated simulated asset": lambda bars: bars.close * np.exp(0.002 * draw_noise(bars, 6).cumsum()),
}
_DAILY_OR_HOURLY: dict[str, ColumnFunction] = {
    "Previous month's close": lambda bars: join_previous_period(bars, "close", "M", "last"),
    "Month-to-date return": lambda bars: compute_returns(bars).groupby(get_periods(bars, "M")).cumsum(),
    "Month": lambda bars: bars.index.month,
}
_INTRADAY: dict[str, ColumnFunction] = {
    "Previous day's close": lambda bars: join_previous_period(bars, "close", "D", "last"),
    "Previous day's low": lambda bars: join_previous_period(bars, "low", "D", "min"),
    "Previous hour's mean": lambda bars: join_previous_period(bars, "close", "h", "mean"),
    "Day's open": lambda bars: bars.open.groupby(get_periods(bars, "D")).transform("first"),
    "Session VWAP": compute_session_vwap,
    "Sine of the hour": lambda bars: np.sin(2 * np.pi * bars.index.hour / 24),
}
_PAIRED: dict[str, ColumnFunction] = {
    "Related asset's close": lambda bars: bars.related_close,
    "Related asset's return": lambda bars: np.log(bars.related_close).diff(),
    "Spread to a related asset": lambda bars: np.log(bars.close / bars.related_close),
}
_ROLL_MODEL: dict[str, ColumnFunction] = {
    "Last trade's side": lambda bars: bars.trade_side,
    "Order imbalance": lambda bars: bars.order_imbalance,
    "Cumulative volume delta": lambda bars: (bars.order_imbalance * bars.volume).cumsum(),
    "Mid quote": lambda bars: bars.mid,
    "Close minus mid quote": lambda bars: bars.close - bars.mid,
}
_HIDDEN_TREND: dict[str, ColumnFunction] = {
    "Hidden trend": lambda bars: bars.trend,
    "Noisy hidden trend": lambda bars: bars.trend + draw_noise(bars, 7),
    "Smoothed noisy hidden trend": lambda bars: compute_ema(bars.trend + 3 * draw_noise(bars, 8), 20),
    "Sign of a noisy hidden trend": lambda bars: bars.trend + 0.5 * draw_noise(bars, 9) > 0,
}
_FORECASTS: dict[str, ColumnFunction] = {
    "Forecast, correlation 0.02": partial(simulate_forecast, correlation=0.02),
    "Forecast, correlation 0.05": partial(simulate_forecast, correlation=0.05),
    "Forecast, correlation 0.1": partial(simulate_forecast, correlation=0.1),
    "Forecast of 10 bars, correlation 0.1": partial(simulate_forecast, correlation=0.1, horizon=10),
    "Sign of a forecast, correlation 0.07": lambda bars: simulate_forecast(bars, 0.07) > 0,
}

HONEST_KINDS = {
    name: ColumnKind(function, tags, is_simulated_forecast=functions is _FORECASTS)
    for functions, tags in [
        (_SHORT_HORIZON, (*REAL, "roll")),
        (_ANY_INTERVAL, REAL),
        (_DAILY_OR_HOURLY, ("daily", "hourly")),
        (_INTRADAY, INTRADAY),
        (_PAIRED, ("paired",)),
        (_ROLL_MODEL, ("roll",)),
        (_HIDDEN_TREND, ("trend",)),
        (_FORECASTS, REAL),
    ]
    for name, function in functions.items()
}
