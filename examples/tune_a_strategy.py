"""A strategy with its search space. Run this file, or give it to the command line:

backtest tune btc.csv --strategy examples/tune_a_strategy.py:guarded_trend
"""

import jax.numpy as jnp

import backtest
from backtest.indicators import ema, volatility
from jaxbo import Float, Int

space = {"window": Int(5, 200, log=True), "deviations": Float(1, 10)}


def follow_trend(bars, p):
    """Follow the side of the average that the price is on, with a stop that widens in rough markets."""
    position = jnp.sign(bars.close - ema(bars.close, p["window"]))
    return backtest.Orders(position, stop_loss=p["deviations"] * volatility(bars.close, 20))


if __name__ == "__main__":
    tuned = backtest.tune(follow_trend, backtest.synthetic_bars(edge=0.17), space, trials=40)
    print(tuned.walk_forward.to_string(), tuned.best_params, tuned.verdict, sep="\n")
