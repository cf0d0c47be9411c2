"""Acquisition functions for `Bayes`, and two numerically stable functions with which to write your own.

They are defined in jaxbo/gp/acquisitions.py. A class that is added there is exported with no change here.
"""

from jaxbo.gp.acquisitions import *  # noqa: F403

__all__ = ["Acquisition", "compute_log_cdf", "compute_log_improvement"]  # noqa: F405
__all__ += [
    name
    for name, value in globals().items()
    if isinstance(value, type) and value.__module__ == "jaxbo.gp.acquisitions"
]
