"""The verdict's statistics: alpha over a hedge that is known in advance, and its test over many sets.

Everything here works on sums over consecutive blocks of bars. docs/design-decisions.md gives the reasons.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
MAX_BLOCK_COUNT = 512
_DRAW_COUNT = 2000
_MIN_BOOTSTRAP_P = 0.005  # Smaller p-values are extrapolated.
_INVERSE_TEMPERATURE = 1.5  # Of the soft maximum. 0 would give the mean t, and infinity the largest.
_MIN_NORM = 1e-12  # Smaller returns are rounding errors.
_MIN_CANDIDATE_T = (
    -3.0
)  # A set below it has a negative true alpha, and luck cannot make it the best (Hansen 2005).
_NORMAL = NormalDist()
CRITICAL_T = _NORMAL.inv_cdf(1 - SIGNIFICANCE_LEVEL)


class BlockReturns(NamedTuple):
    """Returns by block of bars, along the last axis. Several parameter sets have a row each.

    Attributes:
        net: The returns after costs.
        timing: Those returns less the returns of the baseline position, as known before each block.
        hedged: `timing` less the hedge's catch-up. Their sum is the alpha.
    """

    net: np.ndarray
    timing: np.ndarray
    hedged: np.ndarray


class BlockSums(NamedTuple):
    """One account's sums over each block of bars.

    Attributes:
        returns: The account's returns after costs, with shape (blocks,).
        exposures: Its weight in each asset, with shape (blocks, assets).
        asset_returns: The returns of holding each asset, with that shape too.
        bar_counts: The number of bars on which each asset has a return, with that shape too.
    """

    returns: np.ndarray
    exposures: np.ndarray
    asset_returns: np.ndarray
    bar_counts: np.ndarray

    def subtract_hedge(self, prior_fraction: float = 0.0) -> BlockReturns:
        """Return the account's returns with and without those of its hedge.

        The hedge holds the account's baseline position, and catches up on each block's difference from it
        evenly over the remaining bars. It depends on earlier blocks only, so it cannot bias the alpha. In
        total it holds as much of each asset as the account does, so no constant drift passes for alpha.

        The baseline position only reduces noise. It is the mean weight since the first trade, shrunk towards
        zero as far as the weights have been on both sides, and by `prior_fraction` of the bars spent flat.
        """
        net, gross = _sum_earlier(self.exposures), _sum_earlier(np.abs(self.exposures))
        total_count = self.bar_counts.sum(axis=0)
        past_counts = _sum_earlier(self.bar_counts * (gross + np.abs(self.exposures) > 0))
        baseline = (
            net * np.abs(net) / np.where(gross > 0, gross * (past_counts + prior_fraction * total_count), 1)
        )
        remaining = np.maximum(total_count - self.bar_counts.cumsum(axis=0), 1)
        correction = _sum_earlier((self.exposures - self.bar_counts * baseline) / remaining)
        timing = self.returns - np.sum(baseline * self.asset_returns, axis=1)
        return BlockReturns(self.returns, timing, timing - np.sum(correction * self.asset_returns, axis=1))


def _sum_earlier(values: np.ndarray) -> np.ndarray:
    """Return the sum of the rows before each row."""
    sums = np.zeros(values.shape)
    np.cumsum(values[:-1], axis=0, out=sums[1:])
    return sums


def _normalize_blocks(returns: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.sum(returns**2, axis=-1, keepdims=True))
    return returns / np.where(norms > _MIN_NORM, norms, np.inf)


def compute_t_statistic(returns: np.ndarray) -> np.ndarray:
    """Return the sum along the last axis over the root of the sum of squares.

    Unlike Student's t, it cannot exceed the root of the number of blocks that contribute.
    """
    return _normalize_blocks(returns).sum(axis=-1)


class Persistence(NamedTuple):
    """Whether the timing of the leading sets lasted from the first half of the blocks to the second.

    Attributes:
        first_t: The t statistic of the overall leaders in the first half.
        second_t: That of the first half's leaders in the second half, which played no part in their choice.
        has_faded: Whether the overall leaders did significantly worse in the second half, and `second_t` is
            not significant.
    """

    first_t: float = 0.0
    second_t: float = 0.0
    has_faded: bool = False

    @classmethod
    def create_from_returns(cls, returns: BlockReturns) -> "Persistence":
        """Compare the halves of `returns`, of one set or of several."""
        timing = _normalize_blocks(np.atleast_2d(returns.timing))
        first, second = np.split(timing, [timing.shape[1] // 2], axis=1)

        def compute_weighted_t(half: np.ndarray, ranked_by: np.ndarray) -> float:
            weights = np.exp(_INVERSE_TEMPERATURE * compute_t_statistic(np.atleast_2d(ranked_by)))
            return float(compute_t_statistic(np.sum(weights[:, None] / weights.max() * half, axis=0)))

        before, after = (compute_weighted_t(half, returns.hedged) for half in (first, second))
        second_t = compute_weighted_t(second, first)
        return cls(before, second_t, second_t < CRITICAL_T < (before - max(after, 0.0)) / math.sqrt(2))


def compute_upper_tail(t_statistic: float) -> float:
    """Return the probability that a standard normal variable exceeds `t_statistic`."""
    return math.erfc(t_statistic / math.sqrt(2)) / 2


class SpaceTest(NamedTuple):
    """The test of whether any of many parameter sets has alpha.

    Attributes:
        p_value: The probability of t statistics as high as theirs if none has.
        tries: The number of independent sets whose largest t has the same critical value as theirs.
        persistence: Whether their alpha lasted.
    """

    p_value: float
    tries: float
    persistence: Persistence

    @classmethod
    def create_from_returns(cls, returns: BlockReturns) -> "SpaceTest":
        """Run a wild bootstrap of the soft maximum of the sets' t, after White's reality check (2000).

        Each draw gives every block a random sign, the same for all sets, which keeps their correlations.
        """
        blocks = _normalize_blocks(returns.hedged)
        is_candidate = blocks.any(axis=1) & (blocks.sum(axis=1) > _MIN_CANDIDATE_T)
        if not len(blocks := blocks[is_candidate]):
            return cls(1.0, 1.0, Persistence())
        # No t exceeds the root of MAX_BLOCK_COUNT, so no exponential overflows.
        draws = np.exp(_INVERSE_TEMPERATURE * (blocks @ _draw_signs()[:, : blocks.shape[1]].T))
        mirrored = 1 / draws
        null = np.log(np.append(draws.sum(axis=0), mirrored.sum(axis=0))) / _INVERSE_TEMPERATURE
        statistic = math.log(np.exp(_INVERSE_TEMPERATURE * blocks.sum(axis=1)).sum()) / _INVERSE_TEMPERATURE
        if (p_value := float(np.mean(null >= statistic - 1e-9))) < _MIN_BOOTSTRAP_P:
            # The soft maximum changes no faster than one t does, so a normal tail errs on the high side.
            excess = max(statistic - np.quantile(null, 1 - _MIN_BOOTSTRAP_P), 0.0)
            p_value = compute_upper_tail(excess - _NORMAL.inv_cdf(_MIN_BOOTSTRAP_P))
        largest = np.log(np.append(draws.max(axis=0), mirrored.max(axis=0))) / _INVERSE_TEMPERATURE
        critical_t = float(np.quantile(largest, 1 - SIGNIFICANCE_LEVEL))
        tries = math.log1p(-SIGNIFICANCE_LEVEL) / math.log1p(-compute_upper_tail(critical_t))
        candidates = BlockReturns(*(series[is_candidate] for series in returns))
        return cls(p_value, max(tries, 1.0), Persistence.create_from_returns(candidates))


@cache
def _draw_signs() -> np.ndarray:
    return np.random.default_rng(0).integers(2, size=(_DRAW_COUNT, MAX_BLOCK_COUNT), dtype=np.int8) * 2.0 - 1
