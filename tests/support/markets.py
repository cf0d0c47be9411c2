"""Small markets and strategies that follow a script."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import sma

FREE = backtest.Costs(fee=0.0, borrow=0.0)
SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the real histories are not part of the project"
)


def make_bars(*rows, freq="D", **columns):
    """Return bars from `rows`. Each row is open, high, low and close, or one number for all four."""
    prices = np.array([np.broadcast_to(row, 4) for row in rows], float)
    index = pd.date_range("2024-01-01", periods=len(rows), freq=freq, tz="UTC")
    return pd.DataFrame(prices, index, ["open", "high", "low", "close"]).assign(**columns)


def read_scripted_orders(bars, p):
    """Return orders whose fields come from the columns or parameters of the same names."""
    fields = bars.columns | p
    return backtest.Orders(**{name: fields[name] for name in backtest.Orders._fields if name in fields})


def make_random_script(random, leverage, length=300):
    """Return a volatile market with random orders of every type, in columns for `read_scripted_orders`."""
    bars = backtest.synthetic_bars(
        length, seed=int(random.integers(1 << 30)), volatility=0.04, clustering=True
    )

    def mask_half_with_nan(values):
        return np.where(random.random(length) < 0.5, values, np.nan)

    choices = random.choice([-1, -0.4, 0, np.nan, 0.3, 1, 1], length) * leverage
    return bars.assign(
        position=choices[np.cumsum(random.random(length) < 0.2) - 1],
        stop_loss=mask_half_with_nan(random.uniform(0.005, 0.15, length)),
        take_profit=mask_half_with_nan(random.uniform(0.005, 0.15, length)),
        trailing_stop=mask_half_with_nan(random.uniform(0.02, 0.15, length)),
        max_bars=mask_half_with_nan(random.integers(1, 9, length)),
        rebalance=random.random(length) < 0.1,
    )


def run_script(*rows, position=1.0, costs=FREE, freq="D", cash=1000.0, delay=0, **orders):
    bars = make_bars(*rows, freq=freq, position=position, **orders)
    return backtest.run(read_scripted_orders, bars, costs=costs, cash=cash, delay=delay)


def trade_cross(bars, p):
    return jnp.sign(sma(bars.close, p["fast"]) - sma(bars.close, p["slow"]))


def trade_cross_with_stops(bars, p):
    return backtest.Orders(trade_cross(bars, p), stop_loss=p["stop"], take_profit=p["target"])


def make_stop_parameter_sets(count, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "fast": random.integers(2, 20, count),
            "slow": random.integers(20, 90, count),
            "stop": random.uniform(0.01, 0.1, count),
            "target": random.uniform(0.01, 0.2, count),
        }
    )
