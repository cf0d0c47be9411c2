"""A strategy that the engine was not tuned on, as a user's file."""

from backtest import Orders
from backtest.indicators import hold, stochastic, wma
from jaxbo import Float, Int

space = {
    "trend": Int(30, 200, log=True),
    "window": Int(5, 40),
    "level": Float(10, 40),
    "trail": Float(0.01, 0.2, log=True),
}


def buy_dips(bars, p):
    """Buy a dip in a rising market, sell a rally in a falling one, and exit at the other extreme."""
    rising = bars.close > wma(bars.close, p["trend"])
    oscillator, _ = stochastic(bars.high, bars.low, bars.close, p["window"])
    low, high = oscillator < p["level"], oscillator > 100 - p["level"]
    position = hold(low & rising, high, high & ~rising, low)
    assets = bars.close[0].size
    return Orders(position / assets, trailing_stop=p["trail"])
