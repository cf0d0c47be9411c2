"""Times, column names and index labels keep their meaning when a `GP` converts them to numbers."""

import datetime

import numpy as np
import pandas as pd
import pytest

from jaxbo import GP
from jaxbo.gp.standalone.inputs import InputSchema, read_observations
from jaxbo.kernels import RBF, Fixed, Periodic

DATES = pd.date_range("2024-01-01", periods=30)
FRAME = pd.DataFrame(np.random.default_rng(0).random((30, 2)), columns=["a", "b"], index=DATES)
TARGET = 10 * FRAME.a + FRAME.b
SORTED = FRAME.reset_index(drop=True).sort_values("a")


def test_prediction_does_not_depend_on_time_resolution():
    fitted = GP(RBF()).fit(DATES, np.arange(30))
    assert fitted.predict(np.datetime64("2024-01-21"))[0] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(
    ("training", "query", "expected"),
    [
        (DATES, [datetime.date(2024, 1, 21)], 20),
        (DATES, ["2024-01-21T12:00"], 20.5),
        (DATES.as_unit("ns"), np.array(["2300-01-01"], "M8[D]"), 100_807),
        (DATES.to_numpy("M8[D]"), pd.Series([pd.Timestamp("2024-01-21 06:00")]), 20.25),
        (DATES.to_period("D"), DATES[20:21], 20),
        (DATES.tz_localize("Asia/Tokyo"), pd.Timestamp("2024-01-20 15:00Z"), 20),
        (
            pd.Series(DATES.tz_localize("UTC")),
            [datetime.datetime.fromisoformat("2024-01-21T06:00+06:00")],
            20,
        ),
        (DATES - DATES[0], [datetime.timedelta(hours=36)], 1.5),
        (np.arange(30).astype("m8[h]"), pd.to_timedelta(["90min"]), 1.5),
        (np.arange("2024-01", "2025-01", dtype="M8[M]"), [pd.Timestamp("2024-04-16")], 3.5),
        (pd.period_range("2024-01", periods=12, freq="M"), [pd.Period("2024Q3")], 6),
        (
            pd.date_range("2024-01-01 12:00", periods=9, freq="ns"),
            [pd.Timestamp("2024-01-01 12:00:00.000001")],
            1000,
        ),
    ],
)
def test_times_are_encoded_on_training_axis(training, query, expected):
    schema = InputSchema.create_from_inputs(training)
    first, second = schema.encode_points(training)[:2, 0]
    assert (schema.encode_points(query).item() - first) / (second - first) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("training", "period", "expected"),
    [
        (DATES, 7, 7),
        (DATES, pd.Timedelta("36h"), 1.5),
        (DATES.to_numpy("M8[h]"), datetime.timedelta(days=2), 48),
        (np.arange("2024-01", "2025-01", dtype="M8[M]"), 12, 12),
        (pd.period_range("2024-01", periods=12, freq="M"), np.timedelta64(1, "Y"), 12),
    ],
)
def test_period_is_converted_to_unit_of_input(training, period, expected):
    kernel = InputSchema.create_from_inputs(training).convert_durations(Periodic(period=Fixed(period)))
    assert np.ravel(kernel.period.value) == pytest.approx([expected])


def test_columns_and_rows_are_matched_by_label():
    fitted = GP().fit(FRAME, TARGET[::-1])
    assert fitted.predict(pd.DataFrame({"b": [0.1], "a": [0.9]}))[0] == pytest.approx(9.1, abs=0.01)


@pytest.mark.parametrize(
    "query",
    [
        pd.DataFrame({"b": [2], "note": ["unused"], "a": [1]}),
        pd.DataFrame([[1, 2]]),
        pd.Series({"b": 2, "a": 1}),
        {"b": [2], "a": [1]},
        [{"b": 2, "a": 1}],
        np.array([(2, 1)], [("b", float), ("a", float)]),
        [[1, 2]],
    ],
)
def test_tables_are_encoded_in_training_column_order(query):
    assert InputSchema.create_from_inputs(FRAME).encode_points(query).tolist() == [[1, 2]]


def test_table_may_mix_times_and_numbers():
    schema = InputSchema.create_from_inputs(pd.DataFrame({"date": DATES, "size": 1.0}))
    assert schema.encode_points([[np.datetime64("1970-01-03T12"), 5]]).tolist() == [[2.5, 5]]


@pytest.mark.parametrize(
    ("x", "y"),
    [(FRAME, TARGET[::-1]), (DATES, TARGET[::-1]), (FRAME.to_numpy(), TARGET), (FRAME.reset_index(), TARGET)],
)
def test_outputs_and_standard_errors_are_aligned_with_inputs(x, y):
    values, errors = read_observations(x, y, TARGET.sort_values() / 10, 30)
    np.testing.assert_array_equal([values, errors], [TARGET, TARGET / 10])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: InputSchema.create_from_inputs(FRAME).encode_points(FRAME.rename(columns={"b": "c"})),
            "must have the fitted columns",
        ),
        (lambda: InputSchema.create_from_inputs(DATES).encode_points([20]), "must hold times.*got numbers"),
        (lambda: InputSchema.create_from_inputs([1, 2]).encode_points(DATES), "must hold numbers.*got times"),
        (
            lambda: InputSchema.create_from_inputs(DATES).encode_points(DATES.tz_localize("UTC")),
            "with a time zone",
        ),
        (lambda: GP().fit(DATES.insert(0, pd.NaT), np.arange(31)), "NaT"),
        (lambda: GP().fit({"a": FRAME.a, "b": FRAME.b[::-1]}, TARGET), "different indexes"),
        (lambda: GP().fit(FRAME[1:], TARGET[:-1]), "index of y"),
        (lambda: GP().fit(SORTED.reset_index(drop=True), SORTED.b), r"y.to_numpy\(\).*y.loc\[x.index\]"),
        (lambda: GP().fit(SORTED, SORTED.b.reset_index(drop=True)), r"y.to_numpy\(\).*y.loc\[x.index\]"),
        (lambda: GP().fit(FRAME, DATES - DATES[0]), "y must hold numbers, got times"),
        (lambda: GP().fit(FRAME, np.ma.masked_less(np.arange(30), 1)), "masked"),
        (lambda: GP(Periodic(period=24)).fit(DATES[0] + (DATES - DATES[0]) / 24, TARGET), "has no unit"),
        (lambda: GP(RBF(pd.Timedelta("1D"))).fit(FRAME, TARGET), "is a duration"),
    ],
)
def test_ambiguous_inputs_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
