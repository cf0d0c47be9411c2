import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import TimeSeriesSplit, cross_val_score

from backtest import CombinatorialPurged, WalkForward


def list_splits(splitter, rows):
    return [(train.tolist(), test.tolist()) for train, test in splitter.split(rows)]


@pytest.mark.parametrize(
    ("splitter", "reference"),
    [
        (WalkForward(5), TimeSeriesSplit(5)),
        (WalkForward(5, purge=3), TimeSeriesSplit(5, gap=3)),
        (WalkForward(train=30, test=15), TimeSeriesSplit(6, max_train_size=30, test_size=15)),
    ],
)
def test_walk_forward_equals_sklearn_time_series_split(splitter, reference):
    assert list_splits(splitter, np.zeros(120)) == list_splits(reference, np.zeros(120))


def test_calendar_windows_with_embargo_have_expected_dates():
    days = pd.date_range("2020-01-01", "2021-10-10")
    folds = WalkForward(train="1Y", test="3M", embargo=2).build_folds(pd.Series(0, days))
    dates = [[f"{days[row]:%y-%m-%d}" for row in (x[0], x[-1], y[0], y[-1])] for (x,), (y,) in folds]
    assert dates[0] == ["20-01-01", "20-12-31", "21-01-03", "21-03-31"]
    assert dates[3:] == [["20-10-01", "21-09-30", "21-10-03", "21-10-10"]]


def test_purge_and_embargo_reduce_training_sizes():
    sizes = [len(train) for train, _ in CombinatorialPurged(6, 2, purge=2, embargo=3).split(np.zeros(120))]
    assert sizes == [75, 68, 68, 68, 73, 73, 66, 66, 71, 73, 66, 71, 73, 71, 78]


@pytest.mark.parametrize(
    ("groups", "tested", "split_count", "path_count"), [(6, 2, 15, 5), (10, 2, 45, 9), (10, 8, 45, 36)]
)
def test_each_path_covers_every_bar_once_and_each_test_is_used_once(groups, tested, split_count, path_count):
    splitter = CombinatorialPurged(groups, tested)
    folds, table = splitter.build_folds(range(10 * groups)), splitter.build_paths()
    assert (splitter.get_n_splits(), len(folds), table.shape) == (
        split_count,
        split_count,
        (path_count, groups),
    )
    tested_groups = {
        (fold, range(10 * group, 10 * group + 10)) for path in table for group, fold in enumerate(path)
    }
    assert tested_groups == {(number, rows) for number, fold in enumerate(folds) for rows in fold.test}


@pytest.mark.parametrize("cv", [WalkForward(4, purge=1), WalkForward(test="1M"), CombinatorialPurged(5, 2)])
def test_splitter_is_accepted_as_sklearn_cv(cv):
    x = pd.DataFrame({"x": np.arange(150.0)}, pd.date_range("2020-01-01", periods=150))
    assert cross_val_score(LinearRegression(), x, 2 * x.x, cv=cv).tolist() == pytest.approx(
        [1] * cv.get_n_splits(x)
    )


@pytest.mark.parametrize(
    ("build_splitter", "message"),
    [
        (lambda: WalkForward(test="6 months"), "such as '90D'"),
        (lambda: WalkForward(train=0), "such as '90D'"),
        (lambda: WalkForward(purge=-1), "purge must be"),
        (lambda: WalkForward(test="1M").build_folds(range(99)), "ascending DatetimeIndex"),
        (lambda: WalkForward(train=200).build_folds(range(99)), "too few"),
        (lambda: CombinatorialPurged(2, 2), "groups must be"),
        (lambda: CombinatorialPurged(10**9, 5 * 10**8), "over 10,000 splits"),
        (lambda: WalkForward(10_001), "over 10,000 splits"),
        (lambda: WalkForward(test=1).build_folds(range(10**9)), "use a longer test"),
    ],
)
def test_invalid_setting_raises_value_error_that_names_it(build_splitter, message):
    with pytest.raises(ValueError, match=message):
        build_splitter()
