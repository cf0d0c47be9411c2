"""The strategy of the `job` benchmark, as a user's file."""

import jax.numpy as jnp

from backtest import Orders
from backtest.indicators import ema
from jaxbo import Float, Int

space = {
    "fast": Int(5, 100, log=True),
    "slow": Int(20, 500, log=True),
    "stop": Float(0.01, 0.15, log=True),
    "target": Float(0.02, 0.5, log=True),
}


def where(p):
    return p["fast"] < p["slow"]


def trade_cross(bars, p):
    return Orders(jnp.sign(ema(bars.close, p["fast"]) - ema(bars.close, p["slow"])), p["stop"], p["target"])
