"""Devices, XLA options, caches and log files, shared by `jaxbo` and `backtest`.

This package imports no other module of either, so `backtest` uses it without loading the optimiser.
"""

import time

# Modules load lazily, so a source file that changed after this time may differ from the code that is running.
IMPORT_TIME = time.time()
