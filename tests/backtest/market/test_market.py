"""The columns that a strategy reads from a frame."""

import pandas as pd
import pytest

import backtest
from backtest.indicators import hold
from tests.support.markets import FREE, make_bars


@pytest.mark.parametrize("dtype", [bool, "boolean", object])
@pytest.mark.parametrize("close_name", ["close", "Close"])
def test_boolean_column_stays_boolean(dtype, close_name):
    bars = make_bars(*[100] * 5).rename(columns={"close": close_name})
    bars["entries"] = pd.Series([False, True, True, False, False], bars.index, dtype)
    run = backtest.run(lambda b, p: hold(b.entries, ~b.entries), bars, costs=FREE, cash=100)
    assert run.units.tolist() == [0, 0, 1, 1, 0]
