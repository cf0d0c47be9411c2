"""Statistics of a series of returns: alpha, the Sharpe ratio and its uncertainty, and overfitting."""

import math
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from backtest.metrics import compute_sharpe_variance

# Returns are ratios of equity, so they carry rounding errors of a few times 1e-16, whatever their size.
_MIN_DEVIATION = 1e-13
_RESAMPLE_COUNT = 2000
_NORMAL = NormalDist()


def fit_alpha_and_beta(returns: np.ndarray, market_returns: np.ndarray) -> tuple[float, float]:
    """Return the intercept and the slope of the least-squares regression of `returns` on `market_returns`."""
    centred = market_returns - market_returns.mean()
    beta = np.sum(centred * returns) / np.sum(centred**2) if centred.std() > _MIN_DEVIATION else 0.0
    return float(returns.mean() - beta * market_returns.mean()), float(beta)


def compute_sharpe(returns: np.ndarray, bars_per_year: float) -> float:
    """Return the annualised Sharpe ratio, or 0 if `returns` are constant."""
    deviation = returns.std(ddof=1) if len(returns) > 1 else 0.0
    return float(returns.mean() / deviation * np.sqrt(bars_per_year)) if deviation > _MIN_DEVIATION else 0.0


def compute_block_sums(returns: np.ndarray, block_count: int) -> np.ndarray:
    """Split `returns` into equal consecutive blocks, and return their counts, sums and sums of squares.

    The result has shape (3, block_count). The Sharpe ratio of any selection of blocks follows from it.
    """
    starts = len(returns) * np.arange(block_count) // block_count
    sums = (np.add.reduceat(values, starts) for values in (returns, returns**2))
    return np.array([np.diff(starts, append=len(returns)), *sums])


def _compute_sharpe_from_sums(sums: np.ndarray) -> np.ndarray:
    """Return the Sharpe ratio per bar, from the count, sum and sum of squares along the first axis."""
    count, total, squares = sums
    variance = (squares - total**2 / count) / np.maximum(count - 1, 1)
    has_variance = variance > 1e-10 * squares / count + _MIN_DEVIATION**2
    return np.where(has_variance, total / count / np.sqrt(np.where(has_variance, variance, 1.0)), 0.0)


def bootstrap_sharpe_interval(returns: np.ndarray, bars_per_year: float) -> tuple[float, float]:
    """Return a 90% confidence interval of the annualised Sharpe ratio.

    Whole blocks of bars are resampled, which preserves the autocorrelation within a block.
    """
    block_count = min(round(len(returns) ** (2 / 3)), 500)
    blocks = np.random.default_rng(0).integers(block_count, size=(_RESAMPLE_COUNT, block_count))
    resampled = np.array([sums.take(blocks).sum(axis=1) for sums in compute_block_sums(returns, block_count)])
    ratios = _compute_sharpe_from_sums(resampled) * np.sqrt(bars_per_year)
    low, high = np.quantile(ratios, [0.05, 0.95]).tolist()
    return low, high


def compute_overfitting_probability(block_sums: np.ndarray) -> float:
    """Return the probability of backtest overfitting (Bailey, Borwein, López de Prado and Zhu 2017).

    It is the fraction of half-and-half splits of the blocks in which the best parameter set of one half ranks
    at or below the median in the other half. Ties share their mean rank.

    Args:
        block_sums: The `compute_block_sums` of each parameter set, with shape (3, blocks, sets). The sets
            must have been fixed before any of them was evaluated.
    """
    block_count, set_count = block_sums.shape[1:]
    halves = np.array(list(combinations(range(block_count), block_count // 2)))
    is_training = np.eye(block_count, dtype=bool)[halves].any(axis=1)
    train, test = (_compute_sharpe_from_sums(1.0 * mask @ block_sums) for mask in (is_training, ~is_training))
    selected = np.take_along_axis(test, train.argmax(axis=1)[:, None], axis=1)
    rank = (np.sum(test < selected, axis=1) + np.sum(test <= selected, axis=1) + 1) / 2
    return float(np.mean(rank <= (set_count + 1) / 2))


class SharpeEstimate(NamedTuple):
    """A Sharpe ratio with the moments that determine its error (Bailey and López de Prado 2012, 2014).

    All ratios are per bar. `kurtosis` is 3 for a normal distribution. An undefined result is NaN.
    """

    sharpe: float
    bar_count: float
    skewness: float = 0.0
    kurtosis: float = 3.0

    @classmethod
    def create_from_returns(cls, returns: np.ndarray) -> "SharpeEstimate":
        """Estimate the moments of `returns`, ignoring NaNs. The ratio of constant returns is NaN."""
        returns = returns[~np.isnan(returns)]
        if len(returns) < 3 or returns.std() <= _MIN_DEVIATION:
            return cls(math.nan, len(returns))
        scaled = (returns - returns.mean()) / returns.std()
        ratio = returns.mean() / returns.std(ddof=1)
        squares = scaled**2  # Higher powers take NumPy ten times as long.
        return cls(float(ratio), len(returns), float(np.mean(squares * scaled)), float(np.mean(squares**2)))

    @property
    def _variance_factor(self) -> float:
        return max(compute_sharpe_variance(self.sharpe, self.skewness, self.kurtosis), 1e-30)

    def compute_probabilistic_sharpe(self, benchmark: float = 0.0) -> float:
        """Return the confidence that the true ratio exceeds `benchmark`."""
        precision = max(self.bar_count - 1, 0) / self._variance_factor
        return _NORMAL.cdf((self.sharpe - benchmark) * math.sqrt(precision))

    def compute_deflated_sharpe(self, trial_count: int, variance: float) -> float:
        """Return the confidence that the true ratio exceeds the expected best of `trial_count` trials.

        The trials' ratios are taken to have a mean of zero and the given `variance`.
        """
        return self.compute_probabilistic_sharpe(math.sqrt(variance) * compute_expected_maximum(trial_count))

    def compute_min_track_record(self, benchmark: float = 0.0) -> float:
        """Return the number of bars at which such returns show a ratio above `benchmark`, at 95%."""
        if not self.sharpe > benchmark:
            return math.inf
        return 1 + self._variance_factor * (_NORMAL.inv_cdf(0.95) / (self.sharpe - benchmark)) ** 2


def compute_expected_maximum(count: int) -> float:
    """Approximate the expected maximum of `count` standard normal draws (Bailey and López de Prado 2014)."""
    if count < 2:
        return 0.0
    lower, upper = (_NORMAL.inv_cdf(1 - 1 / (count * scale)) for scale in (1, math.e))
    return (1 - np.euler_gamma) * lower + np.euler_gamma * upper
