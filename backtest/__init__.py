"""Vectorised backtests of trading strategies.

`read_bars` loads prices. `run` backtests one parameter set and `sweep` many. `tune` searches the parameters
walk-forward, and tests whether the result is an edge or fitted noise.
"""

import lazy_loader

# The names in __init__.pyi load on first use, so that `backtest --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
