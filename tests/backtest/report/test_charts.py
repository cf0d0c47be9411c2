import numpy as np

from backtest.report.charts import Dimension, build_surface_chart
from backtest.report.svg import Axis
from tests.support.pages import parse_points


def test_surface_chart_selects_influential_parameters_and_shades_peak_darkest():
    trial_values = np.random.default_rng(0).random((3, 3000))
    unit = Axis(0, 1, {})
    dimensions = [
        Dimension(name, unit, x, x[:2], x[0], True) for name, x in zip("abc", trial_values, strict=True)
    ]
    chart = build_surface_chart(dimensions, -np.hypot(trial_values[0] - 0.8, trial_values[2] - 0.2))
    assert chart.title == "c (up) against a (across)"
    assert (750, 875) in parse_points(dict(chart.paths)["boxes shade-6"])
    assert (0, 125) in parse_points(dict(chart.paths)["boxes shade-0"])
