import pytest

import backtest


@pytest.fixture(scope="session")
def market():
    """1,500 daily bars with a trend to find. Tests that use it share one padded length, and so programs."""
    return backtest.synthetic_bars(1500, seed=3, clustering=True, edge=0.1)
