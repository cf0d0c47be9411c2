import numpy as np
import pytest

import jaxbo
from backtest.indicators import ema, sma
from backtest.report.page import convert_to_source
from jaxbo import Choice, Float, Hyperband, Int


@pytest.mark.parametrize(
    "value",
    [
        {"average": Choice([sma, ema, None]), "it's": Int(2, 20, step=2, when={"average": sma})},
        Float(0.1, 1 / 3, log=True, shape=(2, 3)),
        Hyperband(jaxbo.TPE(), min_budget=1, max_budget=9),
        {"n": np.int64(3), "names": ["a", '"b"']},
    ],
)
def test_to_source_round_trips_through_eval(value):
    assert (
        eval(convert_to_source(value), {name: getattr(jaxbo, name) for name in jaxbo.__all__} | globals())
        == value
    )
