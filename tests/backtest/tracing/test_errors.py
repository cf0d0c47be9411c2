"""The messages for a strategy that cannot be traced."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax

import backtest
from backtest.indicators import bollinger, macd, rank, sma

INVALID_STRATEGIES = [
    (lambda b, p: 1 if b.close > 100 else 0, r"jnp\.where"),
    (lambda b, p: b.close if p["n"] > 3 else b.open, r"jnp\.where"),
    (lambda b, p: np.sign(b.close), r"jax\.numpy"),
    (lambda b, p: pd.Series(b.close).rolling(3).mean(), r"jax\.numpy"),
    (lambda b, p: b.close.rolling(3).mean(), "not pandas series"),
    (lambda b, p: b.close[p["n"] :], "no concrete value"),
    (lambda b, p: sma(b.close, int(p["n"])), "no concrete value"),
    (lambda b, p: jnp.diff(b.close), r"for every bar.*\(1499,\)"),
    (lambda b, p: None, "for every bar"),
    (lambda b, p: sma(b.close, p["fast"]), r"no parameter 'fast'.*got: n"),
    (lambda b, p: b.prediction, "no column 'prediction'"),
    (lambda b, p: sma(b.close, 0), "integer number of bars"),
    (lambda b, p: rank(b.close), "Portfolio"),
    (lambda b, p: sma(b.close, p.n), r'write p\["n"\]'),
    (lambda b, p: b.close > bollinger(b.close, 5), r"\.lower or \.middle or \.upper"),
    (lambda b, p: jnp.sign(macd(b.close)), r"\.histogram"),
    (lambda b, p: lax.scan(lambda h, x: (h + x, h), np.float32(0), b.close)[1], r"float32\[\].*astype"),
]


@pytest.mark.parametrize(("strategy", "pattern"), INVALID_STRATEGIES)
def test_message_is_short_and_names_the_line_and_the_fix(market, strategy, pattern):
    with pytest.raises(ValueError, match=pattern) as caught:
        backtest.run(strategy, market, {"n": 5})
    assert f"test_errors.py, line {strategy.__code__.co_firstlineno}" in str(caught.value)
    assert len(str(caught.value)) < 450


def test_nan_parameter_is_rejected(market):
    with pytest.raises(ValueError, match="'level' is NaN"):
        backtest.sweep(lambda b, p: b.close > p["level"], market, {"level": [1.0, np.nan]})


@pytest.mark.parametrize("window", [0, -3, 2.5, float("inf")])
def test_traced_window_is_rejected_unless_a_positive_integer(market, window):
    sets = pd.DataFrame({"n": [10.0, window, 20.0]})
    with pytest.raises(ValueError, match=f"integer number of bars, at least 1, got {window:g}"):
        backtest.sweep(lambda b, p: b.close > sma(b.close, p["n"]), market, sets, metrics="sharpe")


def test_strategy_with_one_argument_is_rejected_with_the_expected_signature(market):
    with pytest.raises(ValueError, match=r"def strategy\(bars, p\)"):
        backtest.run(lambda bars: bars.close > 0, market)
