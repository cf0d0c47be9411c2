"""Validation of `Costs`."""

import dataclasses

import pandas as pd
import pytest

import backtest
from backtest import Costs, Unchecked


@pytest.mark.parametrize(
    ("name", "value"), [("fee", 0.1), ("slippage", 0.05), ("borrow", 5), ("maintenance_margin", 0.5)]
)
def test_cost_that_looks_like_a_percentage_raises_unless_unchecked(name, value):
    with pytest.raises(ValueError, match=rf"pass {name}={value / 100}\. .*Unchecked\({value}\)"):
        Costs(**{name: value})
    costs = dataclasses.replace(Costs(**{name: Unchecked(value)}))
    assert getattr(costs, name) == value
    assert eval(repr(costs), {"Costs": Costs, "backtest": backtest}) == costs


def test_funding_in_percent_or_with_duplicate_timestamps_raises():
    rates = pd.Series(0.01, pd.date_range("2024-01-01", periods=30, freq="8h"))
    with pytest.raises(ValueError, match="divide percentages by 100"):
        Costs(funding=rates)
    assert Costs(funding=Unchecked(rates)).funding is rates
    with pytest.raises(ValueError, match="one rate"):
        Costs(funding=pd.concat([rates, rates.shift(freq="4ms")]) / 100)


@pytest.mark.parametrize("fee", [-0.001, 1, float("nan"), "0.1%"])
def test_invalid_fee_raises(fee):
    with pytest.raises(ValueError, match="fee must be a fraction"):
        backtest.Costs(fee=fee)
