import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import backtest
from backtest.validation.leakage import LeakDetector
from tests.support.markets import SHARED, needs_shared


def create_detector(bars):
    return LeakDetector(
        {name: bars[name].to_numpy() for name in bars}, bars.index.tz_localize(None).to_numpy()
    )


def list_flagged_names(bars, columns):
    detector = create_detector(bars)
    return [name for name, values in columns.items() if detector.find_leak(np.asarray(values, float))]


def make_leaking_columns(bars):
    close, returns, random = bars.close, bars.close.pct_change(), np.random.default_rng(1)
    day = np.arange(len(bars)) // 24
    is_peak = bars.high == bars.high.rolling(11, center=True).max()
    return {
        "next close": close.shift(-1),
        "rescaled later low": 3 * np.log(bars.low.shift(-40)) - 7,
        "next volume": bars.volume.shift(-1),
        "noisy next return": returns.shift(-1) + returns.std() * random.standard_normal(len(bars)),
        "label": close.shift(-20) > close,
        "next absolute return": returns.shift(-1).abs(),
        "forward volatility": returns.rolling(20).std().shift(-20),
        "centred mean": close.rolling(101, center=True).mean(),
        "centred median": close.rolling(21, center=True).median(),
        "gaussian filter": ndimage.gaussian_filter1d(close, 10),
        "peak flag": is_peak,
        "peak price": bars.high.where(is_peak),
        "resistance": bars.high.where(is_peak).ffill(),
        "line through peaks": close.where(is_peak).interpolate(),
        "few values filled backwards": close.where(random.random(len(bars)) > 0.05).bfill(),
        "high of the day": bars.high.groupby(day).transform("max"),
        "direction of the day": returns.groupby(day).transform("sum") > 0,
        "volatility of the day": returns.groupby(day).transform("std"),
        "global z-score": (close - close.mean()) / close.std(),
        "global rank": close.rank(pct=True),
    }


def make_causal_columns(bars):
    close, returns, random = bars.close, bars.close.pct_change(), np.random.default_rng(1)
    day, noise = np.arange(len(bars)) // 24, random.standard_normal(len(bars))
    is_above = close > close.rolling(20).mean()
    return {
        "lagged close": close.shift(3),
        "mean": close.rolling(50).mean(),
        "cross": is_above.astype(int).diff(),
        "channel": bars.high.rolling(20).max().shift(),
        "confirmed peak": (bars.high == bars.high.rolling(11, center=True).max()).shift(5),
        "large move": returns.abs() > 2 * returns.expanding().std(),
        "volatility": returns.rolling(24).std(),
        "volume": bars.volume,
        "previous day's high": bars.high.groupby(day).max().shift().reindex(day),
        "drawdown": close / close.cummax(),
        "rebased close": close / close.iloc[0],
        "hour": bars.index.hour,
        "weekend": bars.index.day_of_week > 4,
        "trend": np.arange(len(bars)),
        "constant": np.ones(len(bars)),
        "missing": np.full(len(bars), np.nan),
        "other asset": np.exp((returns.fillna(0) + returns.std() * noise).cumsum()),
        "weak predictor": 0.1 * returns.shift(-1) / returns.std() + noise,
    }


def make_minute_bars(spread=0.0, tick=1e-9, stale_share=0.0):
    """Return trades around a random walk, each bar opening at the last close, and the walk itself."""
    random, length = np.random.default_rng(2), 3000
    middle = 100 + 0.05 * random.standard_normal(length).cumsum()
    close = np.round((middle + spread * random.choice([-0.5, 0.5], length)) / tick) * tick
    close = pd.Series(close).mask(random.random(length) < stale_share).ffill().bfill().to_numpy()
    open_ = np.append(close[0], close[:-1])
    prices = {
        "open": open_,
        "high": np.maximum(open_, close),
        "low": np.minimum(open_, close),
        "close": close,
    }
    index = pd.date_range("2024-01-01", periods=length, freq="min")
    return pd.DataFrame(prices, index).assign(volume=random.lognormal(size=length)), middle


def load_bars(source):
    if source == "synthetic":
        return backtest.synthetic_bars(4000, clustering=True, interval="1h", volatility=0.005)
    return backtest.read_bars(SHARED / "prices" / source)[["open", "high", "low", "close", "volume"]]


@pytest.mark.parametrize("source", ["synthetic", pytest.param("sp500_1d.csv.gz", marks=needs_shared)])
def test_leaking_columns_are_flagged_and_causal_ones_are_not(source):
    bars = load_bars(source)
    leaking_columns = make_leaking_columns(bars)
    assert list_flagged_names(bars, leaking_columns | make_causal_columns(bars)) == list(leaking_columns)


@pytest.mark.parametrize(("length", "edge"), [(150, 0.0), (500, 0.17), (3000, 0.5)])
def test_causal_columns_pass_on_short_histories_and_planted_trends(length, edge):
    bars = backtest.synthetic_bars(length, edge=edge, clustering=True)
    assert list_flagged_names(bars, make_causal_columns(bars)) == []


@pytest.mark.parametrize("options", [{"spread": 0.2}, {"tick": 0.25}, {"stale_share": 0.6}])
def test_microstructure_is_not_mistaken_for_look_ahead(options):
    bars, middle = make_minute_bars(**options)
    columns = {"middle": middle, "side": np.sign(bars.close - middle), "next close": bars.close.shift(-1)}
    assert list_flagged_names(bars, make_causal_columns(bars) | columns) == ["next close"]


def test_calendar_pattern_of_volatility_is_not_mistaken_for_look_ahead():
    bars = backtest.synthetic_bars(4000, interval="1h", volatility=0.002)
    profile = np.random.default_rng(3).lognormal(size=24)[bars.index.hour]
    bars = bars.assign(volume=bars.volume * profile**2, high=bars.high * (1 + 0.01 * profile))
    assert list_flagged_names(bars, {"profile": profile, "next profile": np.roll(profile, -1)}) == []


@pytest.mark.parametrize(
    ("name", "cause", "evidence"),
    [
        ("centred mean", "shift", "the return of the bar 50 rows later"),
        ("high of the day", "aggregate", "equals that period's highest high"),
        ("global z-score", "scaling", "mean over the whole history is exactly 0"),
        ("next close", "prediction", "the return over the next 1 bar"),
    ],
)
def test_leak_states_its_cause_and_evidence(name, cause, evidence):
    bars = load_bars("synthetic")
    leak = create_detector(bars).find_leak(make_leaking_columns(bars)[name].to_numpy())
    assert leak.cause == cause
    assert evidence in leak.evidence


def test_next_open_is_flagged():
    bars = load_bars("synthetic")
    assert (
        "the gap to the next open" in create_detector(bars).find_leak(bars.open.shift(-1).to_numpy()).evidence
    )


def test_required_significance_rises_with_series_count():
    bars = backtest.synthetic_bars(200)
    noise = 0.03 * np.random.default_rng(1).standard_normal(200)
    detector, values = create_detector(bars), bars.close.pct_change().shift(-1).to_numpy() + noise
    assert detector.find_leak(values)
    assert not detector.find_leak(values, series_count=10**12)


def test_leak_at_end_of_long_history_is_found():
    close = np.exp(1e-3 * np.random.default_rng(0).standard_normal(300_000).cumsum())
    values = np.append(close[:150_000], np.roll(close, -5)[150_000:])
    leak = LeakDetector(dict.fromkeys(["open", "high", "low", "close"], close)).find_leak(values)
    assert leak.row >= 150_000
