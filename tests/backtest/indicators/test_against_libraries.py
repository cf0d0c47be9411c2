"""Every indicator, with its window traced, against TA-Lib or pandas."""

import math

import jax
import numpy as np
import pandas as pd
import pytest
import talib
from jax.custom_batching import sequential_vmap
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import backtest
from backtest import indicators
from backtest.loops import BLOCK_SIZE
from tests.support.markets import SHARED, needs_shared


def compute_ewm(x, n):
    return x.ewm(span=n, adjust=False, ignore_na=True, min_periods=n).mean()


def compute_macd(x, n):
    line = compute_ewm(x, n) - compute_ewm(x, 26)
    return line, compute_ewm(line, 9), line - compute_ewm(line, 9)


# The indicator and its reference. Each takes high, low, close and a window.
PAIRS = {
    "sma": (lambda h, lo, c, n: indicators.sma(c, n), lambda h, lo, c, n: talib.SMA(c, n)),
    "wma": (lambda h, lo, c, n: indicators.wma(c, n), lambda h, lo, c, n: talib.WMA(c, n)),
    "ema": (lambda h, lo, c, n: indicators.ema(c, n), lambda h, lo, c, n: compute_ewm(c, n)),
    "sum": (lambda h, lo, c, n: indicators.rolling_sum(c, n), lambda h, lo, c, n: talib.SUM(c, n)),
    "max": (lambda h, lo, c, n: indicators.rolling_max(c, n), lambda h, lo, c, n: talib.MAX(c, n)),
    "min": (lambda h, lo, c, n: indicators.rolling_min(c, n), lambda h, lo, c, n: talib.MIN(c, n)),
    "lag": (lambda h, lo, c, n: indicators.lag(c, n), lambda h, lo, c, n: c.shift(n)),
    "roc": (lambda h, lo, c, n: indicators.roc(c, n), lambda h, lo, c, n: talib.ROC(c, n)),
    "std": (lambda h, lo, c, n: indicators.rolling_std(c, n), lambda h, lo, c, n: c.rolling(n).std()),
    "zscore": (
        lambda h, lo, c, n: indicators.zscore(c, n),
        lambda h, lo, c, n: (c - c.rolling(n).mean()) / c.rolling(n).std(),
    ),
    "volatility": (
        lambda h, lo, c, n: indicators.volatility(c, n),
        lambda h, lo, c, n: (c / c.shift() - 1).rolling(n).std(),
    ),
    "rsi": (lambda h, lo, c, n: indicators.rsi(c, n), lambda h, lo, c, n: talib.RSI(c, n)),
    "macd": (lambda h, lo, c, n: indicators.macd(c, n), lambda h, lo, c, n: compute_macd(c, n)),
    "bollinger": (
        lambda h, lo, c, n: indicators.bollinger(c, n, 1.5),
        lambda h, lo, c, n: talib.BBANDS(c, n, 1.5, 1.5)[::-1],
    ),
    "donchian": (
        lambda h, lo, c, n: indicators.donchian(h, lo, n),
        lambda h, lo, c, n: (talib.MIN(lo, n), talib.MIDPRICE(h, lo, n), talib.MAX(h, n)),
    ),
    "atr": (indicators.atr, talib.ATR),
    "adx": (lambda h, lo, c, n: indicators.adx(h, lo, n), talib.ADX),
    "stochastic": (
        lambda h, lo, c, n: indicators.stochastic(h, lo, c, n).d,
        lambda h, lo, c, n: talib.STOCH(h, lo, c, n, 3, 0, 3, 0)[1],
    ),
    "nested": (
        lambda h, lo, c, n: indicators.wma(indicators.rolling_max(indicators.rsi(c, n), n), 5),
        lambda h, lo, c, n: talib.WMA(talib.MAX(talib.RSI(c, n), n), 5),
    ),
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@jax.jit
def compute_indicators(high, low, close, window):
    """Return every indicator from one program, in which they share their running sums."""
    return {name: compute(high, low, close, window) for name, (compute, _) in PAIRS.items()}


def evaluate_windows(bars, windows):
    """Return the high, low and close, and every indicator for each of `windows`."""
    columns = [bars.high, bars.low, bars.close]
    with jax.enable_x64():
        return columns, {
            window: compute_indicators(*(x.to_numpy() for x in columns), window) for window in windows
        }


def assert_equals_reference(name, columns, results):
    for window, actual in results.items():
        assert_allclose(
            np.array(actual[name]), np.array(PAIRS[name][1](*columns, window)), rtol=1e-6, atol=1e-7
        )


@pytest.fixture(scope="module")
def late_start_results(market):
    bars = market.copy()
    bars.iloc[:5] = np.nan
    return evaluate_windows(bars, [3, 4, 14, 16, 17, 63, 300, 1495, 5000])


@pytest.fixture(scope="module")
def bitcoin_results():
    return evaluate_windows(backtest.read_bars(SHARED / "prices/binance_BTCUSDT_perp_1h.csv.gz"), [14, 200])


@pytest.mark.parametrize("name", PAIRS)
def test_indicator_equals_reference_after_leading_nans(late_start_results, name):
    assert_equals_reference(name, *late_start_results)


@needs_shared
@pytest.mark.parametrize("name", PAIRS)
def test_indicator_equals_reference_on_real_prices(bitcoin_results, name):
    assert_equals_reference(name, *bitcoin_results)


LONG_WINDOWS = (2, 5, 40)


@pytest.fixture(scope="module")
def million_bar_results():
    """A price of 60,000 that changes by cents, where plain running sums lose every digit of a deviation."""

    def compute_windows(close, windows):
        names = "sma", "wma", "rolling_std", "rolling_max"
        return {name: jax.vmap(getattr(indicators, name), (None, 0))(close, windows) for name in names}

    close = 60_000 + np.cumsum(np.random.default_rng(0).normal(0, 0.05, 1_000_000))
    with jax.enable_x64():
        return close, jax.device_get(jax.jit(compute_windows)(close, np.array(LONG_WINDOWS)))


@pytest.mark.parametrize("window", LONG_WINDOWS)
def test_rounding_error_stays_small_over_a_million_bars(million_bar_results, window):
    close, results = million_bar_results
    for rows in (slice(0, 3000), slice(-3000, None)):
        windows = sliding_window_view(close[rows], window)
        weights = np.arange(1, window + 1) / (window * (window + 1) / 2)
        for name, expected, tolerance in [
            ("sma", list(map(math.fsum, windows.tolist())) / np.float64(window), 3e-11),
            ("wma", list(map(math.fsum, (windows * weights).tolist())), 1e-10),
            ("rolling_std", windows.std(axis=1, ddof=1), 2e-6 if window == 2 else 3e-9),
            ("rolling_max", windows.max(axis=1), 0),
        ]:
            actual = results[name][LONG_WINDOWS.index(window), rows][window - 1 :]
            assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def compute_from_close(close, window):
    return jax.device_get(compute_indicators(close, close, close, window))


@pytest.mark.parametrize("window", [1, 3, 7, 49, 211])
def test_constant_prices_give_exact_values(market, window):
    close = np.append(market.close[:900], [0.1] * 600)
    results = compute_from_close(close, window)
    for name in ("sma", "wma", "min"):
        assert set(results[name][1200:]) == {0.1}, name
    assert set(compute_from_close(close, window + 1)["zscore"][1200:]) == {0}
    results = compute_from_close(np.full(1500, 0.1), window)
    assert (results["ema"][-1], results["rsi"][-1]) == (0.1, 50)


@pytest.mark.parametrize("name", ["sum", "max", "std"])
def test_missing_value_makes_only_the_windows_that_contain_it_nan(market, name):
    close = market.close.mask(np.arange(1500) % 97 == 40)
    assert_allclose(
        compute_from_close(close.to_numpy(), 20)[name], getattr(close.rolling(20), name)(), rtol=1e-9
    )


def test_crossing_is_true_only_on_the_first_bar_beyond_the_level():
    series = np.array([np.nan, 3, 1, 2, 3, 3, 1])
    assert np.flatnonzero(indicators.crossed_above(series, 2)).tolist() == [4]
    assert np.flatnonzero(indicators.crossed_below(series, 2)).tolist() == [2, 6]


@pytest.mark.parametrize("asset_count", [4, 1100])
def test_rank_equals_pandas_and_does_not_store_all_pairs(asset_count):
    scores = np.random.default_rng(0).choice([1, 2, 3, 4, np.nan], (12, asset_count))
    compiled = jax.jit(indicators.rank).lower(scores).compile()
    assert_allclose(compiled(scores), pd.DataFrame(scores).rank(axis=1, pct=True))
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * scores.nbytes


def test_hold_keeps_a_side_until_its_exit_or_the_other_entry():
    events = ["", "L", "", "s", "l", "S", "L", "LS", "Ll", "S", "Ss", "Sl", "s"]
    conditions = [np.array([letter in event for event in events]) for letter in "LlSs"]
    assert_array_equal(indicators.hold(*conditions), [0, 1, 1, 1, 0, -1, 1, 1, 0, -1, 0, -1, 0])
    with pytest.raises(ValueError, match="boolean columns"):
        indicators.hold(np.ones(5))


def test_indicator_compiles_where_jax_cannot_prune_unused_arguments():
    """XLA aborted the process on a tagged loop with a parameter that it never read."""
    close = np.random.default_rng(0).random(2 * BLOCK_SIZE)
    last_means = jax.vmap(sequential_vmap(lambda window: indicators.sma(close * window, window)[-1] / window))
    assert_allclose(jax.jit(last_means)(np.array([2, 5])), [close[-2:].mean(), close[-5:].mean()])
