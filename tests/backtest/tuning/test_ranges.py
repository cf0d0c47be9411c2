import math

import numpy as np
import pandas as pd
import pytest

from backtest.tuning.ranges import RangeWidths


def measure_ranges(**columns):
    return RangeWidths.create_from_sets(pd.DataFrame(columns))


def test_only_numeric_ranges_of_one_sign_under_factor_of_ten_are_narrow():
    ranges = measure_ranges(
        wide=[0.01, 0.1], zero=[0.0, 0.1], signed=[-1, 1], text=["a", "b"], flag=[True, True],
        mixed=[None, 3], narrow=[20, 30], negative=[-2.0, -3.0], fixed=[5, 5],
        array=[np.array([0, 1.0]), np.array([1, 2.0])],
    )  # fmt: skip
    assert ranges.narrow_names == ["mixed", "narrow", "negative", "fixed", "array"]


def test_factors_are_one_for_wide_ranges_and_rise_with_narrowing():
    wide, one_wide, none_wide = (measure_ranges(a=[1, a], b=[1, b]) for a, b in [(30, 30), (30, 5), (5, 5)])
    assert (wide.selection_factor, wide.centring_factor) == (1, 1)
    assert (one_wide.selection_factor, one_wide.centring_factor) == pytest.approx((2, 1))
    assert (none_wide.selection_factor, none_wide.centring_factor) == pytest.approx((4, math.log(10, 5) ** 2))


def test_widened_sets_keep_types_signs_and_constraint():
    random = np.random.default_rng(0)
    columns = {"fast": random.integers(18, 23, 200), "slow": 50.0, "level": -2.5, "style": None}
    sets = pd.DataFrame(columns).assign(wide=random.random(200), weights=[np.array([0.5, 0.0])] * 200)
    widened = RangeWidths.create_from_sets(sets).widen_sets(sets, lambda x: (x.fast < x.slow).to_numpy())
    widened = widened.infer_objects()
    assert (widened.fast < widened.slow).all()
    assert (widened.dtypes == sets.dtypes).all()
    assert (widened.slow % 1 == 0).all()
    assert widened.level.min() / widened.level.max() == pytest.approx(21, rel=0.1)
    assert widened[["style", "wide"]].equals(sets[["style", "wide"]])
    assert np.ptp(np.stack(widened.weights), axis=0) == pytest.approx([2.17, 0], rel=0.1)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_numbers_beside_missing_values_are_widened(missing):
    sets = pd.DataFrame({"stop": [missing, 0.05] * 50}, dtype=object)
    widened = RangeWidths.create_from_sets(sets).widen_sets(sets, lambda x: np.ones(len(x), bool))
    assert widened[::2].equals(sets[::2])
    assert widened.stop[1::2].max() / widened.stop[1::2].min() > 10
