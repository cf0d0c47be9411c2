import pytest

import backtest
from backtest.strategies import sma_cross
from tests.support.tuning import BAYES_SEARCH, add_signal


@pytest.fixture(scope="session")
def tuned(market):
    """The result of the default sampler and selection rule."""
    return backtest.tune(sma_cross, market, **BAYES_SEARCH)


@pytest.fixture(scope="session")
def trending_market():
    return backtest.synthetic_bars(1500, seed=1, edge=0.5)


@pytest.fixture(scope="session")
def rising_market():
    """A market with a strong drift, on which `follow_signal` is always long."""
    return add_signal(backtest.synthetic_bars(1500, drift=0.004))
