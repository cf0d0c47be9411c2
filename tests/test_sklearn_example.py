import runpy
from pathlib import Path

import pytest

import backtest

pytestmark = pytest.mark.slow


def test_predictions_do_not_depend_on_later_bars():
    predict_returns = runpy.run_path(str(Path(__file__).parents[1] / "examples/sklearn_pipeline.py"))[
        "predict_returns"
    ]
    bars = backtest.synthetic_bars(2000, edge=0.17)
    before = predict_returns(bars)
    # The first bar of a test window is the one nearest to the training targets.
    cutoff = before.index[len(before) // 3]
    bars[bars.index > cutoff] *= 3
    after = predict_returns(bars)
    assert after[:cutoff].equals(before[:cutoff])
    assert not after.equals(before)
