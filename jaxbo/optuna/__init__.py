"""`jaxbo.Bayes` inside Optuna: `optuna.create_study(sampler=JaxboSampler(seed=0))`."""

from importlib.util import find_spec

_INSTALL_MESSAGE = "jaxbo.optuna requires Optuna 5.1 or later; run: pip install --upgrade 'optuna>=5.1'"

if find_spec("optuna") is None:
    raise ModuleNotFoundError(_INSTALL_MESSAGE, name="optuna")

import optuna  # noqa: E402

if tuple(map(int, optuna.__version__.split(".")[:2])) < (5, 1):
    raise ImportError(_INSTALL_MESSAGE, name="optuna")

from jaxbo.optuna.sampler import JaxboSampler  # noqa: E402

__all__ = ["JaxboSampler"]
