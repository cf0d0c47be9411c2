"""Covariance functions for `GP` and `Bayes`. Combine them with `+` and `*`, or write one with `Custom`.

They are defined in jaxbo/gp/kernels.py, whose docstring says how to add one. This file needs no change then.
"""

from jaxbo.gp.kernels import *  # noqa: F403
from jaxbo.gp.model import Fixed, Kernel

__all__ = [
    name for name, value in globals().items() if isinstance(value, type) and issubclass(value, Kernel | Fixed)
]
