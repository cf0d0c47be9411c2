"""Split one continuous history into training and test ranges. The splitters also serve as sklearn's `cv=`."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from itertools import combinations, pairwise
from math import comb
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from backtest.calendars import Calendar

Length: TypeAlias = int | str | timedelta | pd.DateOffset
_MAX_SPLITS = 10_000  # Each split takes a search of its own.
_UNITS = {"H": "hours", "D": "days", "W": "weeks", "M": "months", "Y": "years"}


class Fold(NamedTuple):
    """The row ranges that one split trains on and tests on."""

    train: tuple[range, ...]
    test: tuple[range, ...]


def check_integer(name: str, value: Any, minimum: int) -> None:
    """Raise `ValueError` unless `value`, the argument called `name`, is an integer of at least `minimum`."""
    if not (isinstance(value, Integral) and int(value) >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


class _Splitter:
    def build_folds(self, rows: Any) -> list[Fold]:
        raise NotImplementedError

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and test row indices of each fold, as scikit-learn's splitters do."""
        for fold in self.build_folds(X):
            train, test = (np.concatenate([np.arange(x.start, x.stop) for x in ranges]) for ranges in fold)
            yield train, test

    def _check_split_count(self, count: int, hint: str) -> None:
        if count > _MAX_SPLITS:
            raise ValueError(f"{self} would make over {_MAX_SPLITS:,} splits, which is the limit; {hint}")

    def _check_windows(self, folds: list[Fold], row_count: int) -> list[Fold]:
        if not (folds and all(fold.train and all(fold.train + fold.test) for fold in folds)):
            raise ValueError(
                f"{row_count} bars are too few for {self}: a training or test window would be empty; pass "
                "more bars, or reduce the number of splits, the window lengths, purge or embargo"
            )
        return folds


@dataclass(frozen=True)
class WalkForward(_Splitter):
    """Test on consecutive windows, and train on the bars before each.

    A length is a number of bars, or a calendar length such as "90D", "26W", "6M" or "2Y".

    Args:
        folds: The number of equal test windows. It is ignored if `test` is given.
        train: The length of a rolling training window. By default the window expands from the first bar.
        test: The length of a test window. The last one may be shorter.
        purge: The number of bars removed from the end of each training window.
        embargo: The number of bars removed from the start of each test window.
    """

    folds: int = 5
    _: KW_ONLY
    train: Length | None = None
    test: Length | None = None
    purge: int = 0
    embargo: int = 0

    def __post_init__(self) -> None:
        for name, minimum in {"folds": 1, "purge": 0, "embargo": 0}.items():
            check_integer(name, getattr(self, name), minimum)
        _parse_length("train", self.train)
        if _parse_length("test", self.test) is None:
            self._check_split_count(self.folds, "reduce folds")

    def build_folds(self, rows: Any) -> list[Fold]:
        """Return the folds of `rows`, which is any sized object.

        With a calendar length, `rows` must be a `DatetimeIndex` or have one as its index.
        """
        row_count = _count_rows(rows)
        shift_by_train = _build_row_shift(rows, "train", self.train)
        shift_by_test = _build_row_shift(rows, "test", self.test)
        shift = shift_by_train or shift_by_test
        first = row_count // (self.folds + 1) if shift is None else shift(0, 1)
        if shift_by_test is None:
            edges = [first + (row_count - first) * part // self.folds for part in range(self.folds + 1)]
        else:
            edges = [first]
            while edges[-1] < row_count:
                self._check_split_count(len(edges), "use a longer test window")
                edges.append(min(shift_by_test(first, len(edges)), row_count))
            # A holiday can leave a window empty, and the last window can be shorter than the embargo.
            edges = sorted({edge for edge in edges if edge < row_count - self.embargo} | {row_count})
        folds = []
        for start, stop in pairwise(edges if first < row_count else []):
            train = range(max(shift_by_train(start, -1), 0) if shift_by_train else 0, start - self.purge)
            folds.append(Fold((train,), (range(start + self.embargo, stop),)))
        return self._check_windows(folds, row_count)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds. `X` is required if `test` is given."""
        if self.test is not None and X is None:
            raise ValueError(f"X is required, because the fold count for test={self.test!r} depends on it")
        return self.folds if self.test is None else len(self.build_folds(X))


@dataclass(frozen=True)
class CombinatorialPurged(_Splitter):
    """Combinatorial purged cross-validation (López de Prado 2018).

    Args:
        groups: The number of equal consecutive groups into which the history is divided.
        tested: The number of test groups in a split. Every combination of that many groups is one split.
        purge: The number of training bars removed on both sides of each test group.
        embargo: The number of further training bars removed after each test group.
    """

    groups: int = 6
    tested: int = 2
    _: KW_ONLY
    purge: int = 0
    embargo: int = 0

    def __post_init__(self) -> None:
        check_integer("tested", self.tested, 1)
        for name, minimum in {"groups": self.tested + 1, "purge": 0, "embargo": 0}.items():
            check_integer(name, getattr(self, name), minimum)
        # With very many groups, even counting the splits would take too long.
        split_count = self.groups if self.groups > _MAX_SPLITS else self.get_n_splits()
        self._check_split_count(split_count, "reduce groups")

    def build_folds(self, rows: Any) -> list[Fold]:
        """Return the folds of `rows`, which is any sized object."""
        row_count = _count_rows(rows)
        edges = [row_count * part // self.groups for part in range(self.groups + 1)]
        folds = []
        for test in combinations(map(range, edges, edges[1:]), self.tested):
            starts = [0, *(group.stop + self.purge + self.embargo for group in test)]
            stops = [*(group.start - self.purge for group in test), row_count]
            folds.append(Fold(tuple(filter(None, map(range, starts, stops))), test))
        return self._check_windows(folds, row_count)

    def build_paths(self) -> np.ndarray:
        """Return the index of the fold that tests each group on each path, with shape (paths, groups).

        Each path covers every bar exactly once.
        """
        groups_by_fold = np.array(list(combinations(range(self.groups), self.tested)))
        folds_by_group = np.argsort(groups_by_fold, axis=None, kind="stable") // self.tested
        return folds_by_group.reshape(self.groups, -1).T

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return comb(self.groups, self.tested)


def _count_rows(rows: Any) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def _parse_length(name: str, length: Length | None) -> Any:
    """Return the argument `name` as a number of bars or an offset to add to a timestamp. None stays None."""
    step: Any = length
    if isinstance(length, str) and length[:-1].isdigit():
        unit = _UNITS.get(length[-1].upper())
        step = pd.DateOffset(**{unit: int(length[:-1])}) if unit and length[-1] != "m" else None
    origin: Any = 0 if isinstance(step, Integral) else pd.Timestamp(0)
    if length is None or (isinstance(step, Integral | timedelta | pd.DateOffset) and origin + step > origin):
        return step
    raise ValueError(
        f"{name} must be a positive number of bars, or a length such as '90D', '6M' or '2Y', got {length!r}"
    )


def _build_row_shift(rows: Any, name: str, length: Length | None) -> Callable[[int, int], int] | None:
    """Return a function from `(row, count)` to the first row that is at least `count` lengths later."""
    if (step := _parse_length(name, length)) is None:
        return None
    if isinstance(step, Integral):
        return lambda row, count: row + count * int(step)
    index = rows if isinstance(rows, pd.DatetimeIndex) else getattr(rows, "index", None)
    if not (isinstance(index, pd.DatetimeIndex) and index.is_monotonic_increasing):
        raise ValueError(
            f"{name}={length!r} requires rows with an ascending DatetimeIndex; set and sort the index, or "
            f"pass {name} as a number of bars"
        )
    # In the market's local time, a window starts on the same date and hour after a daylight saving change.
    times = pd.DatetimeIndex(np.maximum.accumulate(Calendar.create_from_bars(rows).times))
    return lambda row, count: int(times.searchsorted(times[row] + count * step))
