"""Bayesian optimisation in JAX.

`minimize`, `maximize` and `optimize` run a whole search. `Study` is the ask-and-tell interface, and `Search`
is the pure loop for use under `jit` and `vmap`. `GP` is the Gaussian process on its own.
"""

import lazy_loader

from jaxbo import runtime  # noqa: F401  Records the import time before any other module is read.

# The names in __init__.pyi load on first use, so that `backtest` can import `jaxbo.runtime` alone.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
