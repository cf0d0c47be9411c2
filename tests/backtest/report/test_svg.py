import numpy as np
import pandas as pd
import pytest

from backtest.report.svg import Axis, Chart, build_numeric_axis, build_time_axis
from tests.support.pages import parse_points


def test_downsampled_line_keeps_endpoints_and_extremes():
    y = np.random.default_rng(0).uniform(0.4, 0.6, 1_000_003)
    y[[250_001, 900_003]] = 1.0, 0.0
    chart = Chart("", Axis(0, len(y), {}), Axis(0, 1, {}))
    chart.add_line(np.arange(len(y)), y, "strategy")
    vertices = parse_points(chart.paths[0][1])
    assert len(vertices) < 1100
    assert {(250, 0), (900, 1000)} <= set(vertices)
    assert (vertices[0][0], vertices[-1][0]) == (0, 1000)


@pytest.mark.parametrize(
    ("values", "log"),
    [
        ([0.1, 0.7], False),
        ([5, 5], False),
        ([np.nan], False),
        ([-3e-7, 2e-7], False),
        ([10_000, 10_000.4], False),
        ([2, 400], True),
        ([1e-5, 1e30], True),
        ([90, 110], True),
    ],
)
def test_numeric_axis_has_2_to_7_ticks_with_exact_labels(values, log):
    axis = build_numeric_axis(values, log=log)
    assert 2 <= len(axis.ticks) <= 7
    for value, label in axis.ticks.items():
        assert float(label.replace("\N{MINUS SIGN}", "-").replace(",", "")) == pytest.approx(value, 1e-9, 0)
        assert 0 <= axis.normalize_values(value) <= 1


@pytest.mark.parametrize(
    ("first", "last", "zone", "labels"),
    [
        ("2015-03-01", "2019-12-01", "UTC", ["2016", "2017", "2018", "2019"]),
        ("2024-02-10", "2024-06-20", None, ["Mar 2024", "Apr 2024", "May 2024", "Jun 2024"]),
        ("2024-01-01 22:10", "2024-01-02 02:30", "Asia/Tokyo", ["23:00", "02 Jan", "01:00", "02:00"]),
        (
            "2024-03-10 00:30",
            "2024-03-10 06:10",
            "America/New_York",
            ["01:00", "03:00", "04:00", "05:00", "06:00"],
        ),
    ],
)
def test_time_axis_has_ticks_at_round_local_times(first, last, zone, labels):
    assert list(build_time_axis(pd.DatetimeIndex([first, last], tz=zone)).ticks.values()) == labels
