from functools import partial

import numpy as np
import pandas as pd
import pytest

from backtest.runs.variables import find_variable_names

SERIES, OTHER = np.arange(200.0), np.ones(200)


def make_closure(table):
    return lambda bars, p: table + OTHER


def read_argument(forecast, bars, p):
    return forecast + OTHER


class Model:
    def __init__(self):
        self.scores = {"a": SERIES}

    def __call__(self, bars, p):
        return self.scores["a"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda bars, p: SERIES + OTHER, ["SERIES"]),
        (lambda bars, p, values=SERIES: values + OTHER, ["values"]),
        (make_closure(pd.DataFrame({"label": "a", "x": SERIES})), ["table"]),
        (make_closure(np.stack([OTHER, SERIES]).astype(np.float32)), ["table"]),
        (partial(read_argument, SERIES), ["forecast"]),
        (Model(), ["scores"]),
        (Model().__call__, ["scores"]),
        (lambda bars, p: OTHER.cumsum() - 1, ["OTHER"]),
        (make_closure(2 * SERIES), []),
    ],
)
def test_variable_that_holds_series_is_named(function, expected):
    assert find_variable_names(function, SERIES) == expected
