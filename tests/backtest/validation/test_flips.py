import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import backtest
from backtest.validation.flips import flip_prices, is_price_dependent


def flip_bars(bars, is_flipped):
    columns = {name: column.to_numpy() for name, column in bars.items()}
    with jax.enable_x64():
        prices = jax.jit(flip_prices)(columns, is_flipped, np.arange(len(bars)) > 0)
    return bars.assign(**{name: np.asarray(values) for name, values in prices.items()})


def test_prices_are_unchanged_when_no_bar_is_flipped(market):
    assert_allclose(flip_bars(market, np.zeros(1500, bool)), market)


def test_flip_reflects_whole_bar_and_preserves_drift(market):
    is_flipped = (np.random.default_rng(0).random(1500) < 0.5) & (np.arange(1500) > 0)
    old, new = np.log(market), np.log(flip_bars(market, is_flipped))
    assert_allclose(new.close.iloc[[0, -1]], old.close.iloc[[0, -1]])
    assert_allclose(new.close - new.open, np.where(is_flipped, -1, 1) * (old.close - old.open), atol=1e-12)
    expected_wicks = np.where(is_flipped, old.close - old.low, old.high - old.close)
    assert_allclose(new.high - new.close, expected_wicks, atol=1e-12)
    gaps = [(bars.open - bars.close.shift())[is_flipped] for bars in (old, new)]
    assert np.ptp(gaps[0] + gaps[1]) < 1e-12


DERIVED_SERIES = {
    "long mean": lambda close: close.rolling(200).mean(),
    "rolling maximum": lambda close: close.rolling(250).max(),
    "quarterly close": lambda close: close.iloc[::63].reindex(close.index).ffill(),
    "lagged return": lambda close: close.pct_change().shift(100),
    "z score": lambda close: (close - close.expanding().mean()) / close.expanding().std(),
    "flag": lambda close: close.rolling(5).mean() > close.rolling(20).mean(),
}


@pytest.mark.parametrize("name", DERIVED_SERIES)
def test_series_computed_from_prices_is_dependent(market, name):
    assert is_price_dependent(DERIVED_SERIES[name](market.close).to_numpy(), market.close.to_numpy())


@pytest.mark.parametrize("seed", range(5))
def test_unrelated_series_volatility_and_predictor_are_not_dependent(seed):
    close = backtest.synthetic_bars(1500, seed=seed, drift=0.001).close
    returns, rows = close.pct_change(), np.arange(1500)
    noise = np.random.default_rng(100 + seed).normal(size=1500)
    predictor = 0.3 * returns.shift(-1) / returns.std() + noise
    unrelated = [
        noise,
        noise.cumsum(),
        noise > 2,
        rows,
        rows % 7,
        np.full(1500, 100.1),
        np.full(1500, np.nan),
    ]
    for series in (*unrelated, returns.rolling(20).std(), predictor):
        assert not is_price_dependent(np.asarray(series), close.to_numpy())


@pytest.mark.parametrize("bar_count", [2, 4, 9])
def test_noise_on_very_short_history_is_not_dependent(market, bar_count):
    noise = np.random.default_rng(0).normal(size=bar_count)
    assert not is_price_dependent(noise, market.close.to_numpy()[:bar_count])


def test_dependence_on_one_late_listed_asset_of_portfolio_is_found():
    random = np.random.default_rng(0)
    close = np.exp(random.normal(0, 0.02, (1000, 4)).cumsum(axis=0))
    close[:300, 2] = np.nan
    values = random.normal(size=close.shape)
    assert not is_price_dependent(values, close)
    values[:, 2] = pd.Series(close[:, 2]).diff(10)
    assert is_price_dependent(values, close)
    assert is_price_dependent(values[:, 2], close)
