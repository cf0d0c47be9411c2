"""Operations across assets, where some list late or are delisted, against pandas."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import ema, hold, rank, returns, sma
from backtest.strategies import sma_cross
from tests.support.orders import evaluate_strategy

FRAMES = {
    name: backtest.synthetic_bars(60, seed=seed).iloc[rows]
    for seed, (name, rows) in enumerate(
        {"a": slice(60), "b": slice(60), "late": slice(20, 60), "delisted": slice(40)}.items()
    )
}
CLOSE = pd.DataFrame({name: frame.close for name, frame in FRAMES.items()})
RETURNS = CLOSE / CLOSE.shift() - 1
AVERAGE = CLOSE.ewm(span=3, adjust=False, min_periods=3).mean().where(CLOSE.notna())
ACROSS = {"axis": 1, "keepdims": True}


def compute_positions(strategy):
    return evaluate_strategy(strategy, backtest.Portfolio(FRAMES))[0]


def normalise_weights(frame):
    return frame.div(frame.sum(axis=1), axis=0)


def hold_from_listing(bars, p):
    held = hold(bars.close > 0)
    return held / held.sum(**ACROSS)


def follow_breadth(bars, p):
    return sma((returns(bars.close) > 0).mean(axis=1), 2)[:, None] * (bars.close > 0)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (lambda b, p: (w := 1 / b.close) / w.sum(**ACROSS), normalise_weights(1 / CLOSE)),
        (lambda b, p: (w := ema(b.close, 3)) / jnp.nansum(w, **ACROSS), normalise_weights(AVERAGE)),
        (hold_from_listing, normalise_weights(CLOSE.notna())),
        (lambda b, p: rank(ema(b.close, 3)), AVERAGE.rank(axis=1, pct=True)),
        (
            lambda b, p: ((x := returns(b.close)) - x.mean(**ACROSS)) / x.std(ddof=1, **ACROSS),
            RETURNS.sub(RETURNS.mean(axis=1), axis=0).div(RETURNS.std(axis=1), axis=0),
        ),
        (
            lambda b, p: (b.close == b.close.max(**ACROSS)) * (b.close.argmax(**ACROSS) == jnp.arange(4)),
            CLOSE.eq(CLOSE.max(axis=1), axis=0),
        ),
        (
            lambda b, p: b.close > jnp.nanmedian(b.close, **ACROSS),
            CLOSE.gt(CLOSE.median(axis=1), axis=0),
        ),
        (
            follow_breadth,
            CLOSE.notna().mul(((RETURNS > 0).sum(axis=1) / CLOSE.count(axis=1))[1:].rolling(2).mean(), axis=0)
            * RETURNS.notna(),
        ),
        (
            lambda b, p: sma_cross(b, {"fast": 1, "slow": 3}),
            np.sign(CLOSE - CLOSE.rolling(3).mean()).div(CLOSE.count(axis=1), axis=0),
        ),
    ],
    ids=["sum", "nansum", "hold", "rank", "mean and std", "max", "nanmedian", "breadth", "built-in"],
)
def test_unlisted_assets_are_skipped(strategy, expected):
    positions = np.where(CLOSE.notna(), compute_positions(strategy), 0.0)
    np.testing.assert_allclose(positions, expected.astype(float).fillna(0), atol=1e-6)


@pytest.mark.parametrize(
    ("compute_score", "operation"),
    [
        (lambda x: jnp.median(x, **ACROSS), "median"),
        (lambda x: jnp.argsort(x, axis=1), "a sort or a median"),
        (lambda x: (x @ jnp.arange(4.0))[:, None], "matrix product"),
        (lambda x: (x * jnp.arange(4.0)).sum(**ACROSS), "weighted sum"),
    ],
)
def test_operation_that_cannot_skip_an_asset_is_rejected_by_name(compute_score, operation):
    with pytest.raises(ValueError, match=f"{operation} across assets, and late is NaN"):
        compute_positions(lambda b, p: b.close > compute_score(b.close))
