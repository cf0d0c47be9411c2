"""What follows each bar, and what was known at its close: the two sides of the regressions in `leakage`.

An `Outcome` is one quantity, such as the return or the volatility, measured over horizons from one bar to a
twelfth of the history. Prefix sums make each value O(1), so a long history needs only a sample of its rows.
Every matrix here has one series per row and one sampled bar per column.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from backtest.bars import PRICES
from backtest.formatting import format_count

_MIN_WINDOW_COUNT, _MIN_SEASON_ROWS = 12, 50
_GOLDEN_RATIO = 0.6180339887


class Target(NamedTuple):
    """A value that the bars after a row determine.

    Attributes:
        description: Its name in an error message, such as "the return over the next 5 bars".
        horizon: The number of later bars that it spans.
        limit: The highest plausible correlation of a causal column with it, if past prices predict nothing.
    """

    description: str
    horizon: int
    limit: float


class Outcome(ABC):
    """One quantity over each horizon, with a linear forecast of it from earlier bars.

    Attributes:
        targets: The meaning of each series of `compute_future`.
        per_bar_values: The quantity on each single bar, by name, to correlate with a column at every lead.
        lead_limit: The highest plausible correlation with one of `per_bar_values` at a lead of 2 or more.
        sample_rows: The rows on which the forecast is fitted.
    """

    targets: list[Target]
    per_bar_values: dict[str, np.ndarray]
    lead_limit: float

    def __init__(self, bar_count: int) -> None:
        log_max_horizon = np.log2(bar_count / _MIN_WINDOW_COUNT)
        self._horizons = np.unique(np.round(2 ** np.arange(0, log_max_horizon, 0.5)).astype(int))
        self._lookbacks = 2 ** np.arange(int(log_max_horizon) + 2)
        self._last_row, self.sample_rows = bar_count - 1, subsample_rows(np.arange(bar_count - 1))

    @abstractmethod
    def compute_past(self, rows: np.ndarray) -> np.ndarray:
        """Return the predictors, from the bars up to each of `rows`. The first is the constant 1."""

    @abstractmethod
    def compute_future(self, rows: np.ndarray) -> np.ndarray:
        """Return the `targets`, from the bars after each of `rows`."""

    def compute_forecast_errors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictors at `rows`, and the `targets` minus their forecast from those predictors."""
        coefficients, past, errors, _ = self._fit
        if np.array_equal(rows, self.sample_rows):
            return past, errors
        past = self.compute_past(rows)
        return past, clip_outliers(self.compute_future(rows) - coefficients @ past)

    @property
    def predictable_shares(self) -> np.ndarray:
        """The fraction of each target's variance that the forecast explains."""
        return self._fit[3]

    @cached_property
    def _fit(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        past, future = self.compute_past(self.sample_rows), self.compute_future(self.sample_rows)
        coefficients = fit_coefficients(past, future)
        errors = future - coefficients @ past
        forecasts = clip_outliers(coefficients[:, 1:] @ (past[1:] - past[1:].mean(axis=1, keepdims=True)))
        future = clip_outliers(future - future.mean(axis=1, keepdims=True))
        shares = np.vecdot(forecasts, future) ** 2 / (
            np.vecdot(forecasts, forecasts) * np.vecdot(future, future)
        )
        # A fit to few independent windows explains this much by chance.
        chance_shares = 4 * np.array([target.horizon for target in self.targets]) / self._last_row
        return coefficients, past, clip_outliers(errors), np.fmax(shares - chance_shares, 0)

    def _list_targets(self, template: str, limits: np.ndarray | float) -> list[Target]:
        """Return a target for each horizon, whose text such as "5 bars" fills `template`."""
        pairs = zip(self._horizons.tolist(), np.broadcast_to(limits, self._horizons.shape), strict=True)
        return [Target(template.format(format_count(x, "bar")), x, limit) for x, limit in pairs]

    def _find_end_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(rows + self._horizons[:, None], self._last_row)

    def _average_before(self, prefix_sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
        start_rows = np.maximum(rows + 1 - self._lookbacks[:, None], 0)
        return (prefix_sums[rows + 1] - prefix_sums[start_rows]) / (rows + 1 - start_rows)

    def _average_after(self, prefix_sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
        end_rows = self._find_end_rows(rows)
        return (prefix_sums[end_rows + 1] - prefix_sums[rows + 1]) / (end_rows - rows)


class Returns(Outcome):
    """Log returns from the next open, at which an order fills, so that bid-ask bounce has little effect.

    Attributes:
        bounce_share: The fraction of a one-bar return's variance that reverses the bar before, by Roll's
            model of the spread. It is near 0 unless each bar opens at the previous close.
    """

    lead_limit = 0.2

    def __init__(self, prices: Mapping[str, np.ndarray]) -> None:
        self._open, self._high, self._low, self._close = (np.log(prices[name]) for name in PRICES)
        super().__init__(len(self._close))
        has_opens = np.mean(self._open == self._close) < 0.99
        self._entry = self._open[1:] if has_opens else self._close[:-1]
        self._close_sums = compute_prefix_sums(self._close)
        self.per_bar_values = {"return": compute_changes(self._close)}
        earlier, later = clip_outliers(
            np.stack([self.per_bar_values["return"][:-1], self._close[1:] - self._entry])
        )
        self.bounce_share = float(np.fmax(-(earlier @ later) / (later @ later), 0))
        # A slow trend that is really known adds up over the horizon, so the limit rises with it.
        limits = np.minimum(0.22 * self._horizons**0.2, 0.42)
        self.targets = [
            *self._list_targets("the return over the next {}", limits),
            *self._list_targets("the return to the mean close of the next {}", limits),
            Target("the gap to the next open", 1, 0.9),
        ]

    def compute_past(self, rows: np.ndarray) -> np.ndarray:
        close, lagged = self._close[rows], self._close[np.maximum(rows - np.arange(1, 4)[:, None], 0)]
        means = self._average_before(self._close_sums, rows)[3:]
        prices = np.vstack([self._open[rows], self._high[rows], self._low[rows], lagged, means])
        return np.vstack([np.ones(len(rows)), close - prices])

    def compute_future(self, rows: np.ndarray) -> np.ndarray:
        exits = [self._close[self._find_end_rows(rows)], self._average_after(self._close_sums, rows)]
        return np.vstack([np.vstack(exits) - self._entry[rows], self._entry[rows] - self._close[rows]])


class Activity(Outcome):
    """The log mean of a non-negative value per bar, such as the volume, without its calendar pattern.

    Args:
        name: What `values` measure.
        values: One per bar.
        seasons: For each calendar cycle, such as the day, each bar's position in it.
    """

    lead_limit = 0.5

    def __init__(self, name: str, values: np.ndarray, seasons: Sequence[np.ndarray]) -> None:
        super().__init__(len(values))
        adjusted, _ = _remove_seasonality(values, seasons)
        self._sums = compute_prefix_sums(adjusted)
        self.per_bar_values = {name: adjusted}
        self.targets = self._list_targets(f"the {name} of the next {{}}", 0.52)

    def compute_past(self, rows: np.ndarray) -> np.ndarray:
        return np.vstack([np.ones(len(rows)), np.log(self._average_before(self._sums, rows))])

    def compute_future(self, rows: np.ndarray) -> np.ndarray:
        return np.log(self._average_after(self._sums, rows))


class Volatility(Activity):
    """The `Activity` of the true range, and the size of the return over each horizon."""

    lead_limit = 0.35

    def __init__(self, prices: Mapping[str, np.ndarray], seasons: Sequence[np.ndarray]) -> None:
        previous = np.append(prices["open"][0], prices["close"][:-1])
        ranges = np.log(np.maximum(prices["high"], previous) / np.minimum(prices["low"], previous))
        super().__init__("price range", ranges, seasons)
        self._close = np.log(prices["close"])
        sizes, factors = _remove_seasonality(np.abs(compute_changes(self._close)), seasons)
        self._variance_sums = compute_prefix_sums(factors**2)
        self.per_bar_values["absolute return"] = sizes
        self.targets += self._list_targets("the absolute return over the next {}", 0.5)

    def compute_past(self, rows: np.ndarray) -> np.ndarray:
        # Volatility rises after a fall, and so any indicator of the trend predicts it.
        returns = self._close[rows] - self._close[np.maximum(rows - self._lookbacks[::2, None], 0)]
        return np.vstack([super().compute_past(rows), returns])

    def compute_future(self, rows: np.ndarray) -> np.ndarray:
        sizes = np.abs(self._close[self._find_end_rows(rows)] - self._close[rows])
        sizes /= np.sqrt(self._average_after(self._variance_sums, rows))
        return np.vstack([super().compute_future(rows), np.log(sizes + 0.3 * sizes.mean(axis=1)[:, None])])


def _remove_seasonality(values: np.ndarray, seasons: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` over the geometric mean at their position in each cycle, and those divisors."""
    floored = values + 0.05 * values.mean()  # Its logarithm is finite.
    residuals = np.log(floored)
    for positions in seasons:
        # Neighbouring positions share a bin until it has enough bars for a stable mean.
        bins = (np.cumsum(np.bincount(positions)) // _MIN_SEASON_ROWS)[positions]
        residuals -= (np.bincount(bins, residuals) / np.bincount(bins))[bins]
    adjusted = np.exp(residuals)
    return adjusted, floored / adjusted


def subsample_rows(rows: np.ndarray, max_count: int = 2048) -> np.ndarray:
    """Return up to `max_count` of `rows`, in order. Uneven spacing keeps them from sharing a time of day."""
    if len(rows) <= max_count:
        return rows
    steps = np.arange(max_count)
    return rows[((steps + steps * _GOLDEN_RATIO % 1) * (len(rows) / max_count)).astype(int)]


def fit_coefficients(predictors: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Return the least-squares coefficients, responses x predictors. Predictors may be collinear or zero."""
    gram = predictors @ predictors.T
    ridge = np.diag(1e-9 * gram.diagonal() + 1e-30)
    return np.linalg.solve(gram + ridge, predictors @ responses.T).T


def clip_outliers(series: np.ndarray, multiple: float = 2.0) -> np.ndarray:
    """Clip each of `series` at a `multiple` of its mean absolute value, so that no few bars dominate."""
    bounds = multiple * np.abs(series).mean(axis=-1, keepdims=True)
    return np.minimum(np.maximum(series, -bounds), bounds)


def compute_changes(values: np.ndarray) -> np.ndarray:
    """Return each value minus the one before, with 0 for the first."""
    return np.diff(values, prepend=values[:1])


def compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    """Return the sum of the first k `values`, for each k from 0 to their count."""
    return np.append(0.0, np.cumsum(values))
