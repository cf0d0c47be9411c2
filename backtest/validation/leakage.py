"""Detect a column that was computed from later bars, from its values alone.

A value on row t is read at the close of bar t. `LeakDetector.find_leak` looks for four kinds of evidence
that it was not yet known then:

1. A step-wise column equals an aggregate of its own step, as a daily close does that is joined to its hours.
2. The column is the close, scaled by a statistic of the whole history.
3. Its changes correlate with the return, range or volume of one later bar, as after `shift(-k)`.
4. Its values, changes or events correlate with one of those over some later horizon, beyond what past bars
   predict, as those of a two-sided filter or a label do.

A correlation counts only if it is both implausibly large and overwhelmingly significant. Size alone would
reject chance in a short history, and significance alone would reject a weak real predictor in a long one.
"""

from collections.abc import Mapping
from functools import cached_property
from threading import Lock
from typing import Literal, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from backtest.tracing.cache_keys import compute_digest
from backtest.validation.features import Sample, fill_forward, generate_samples, take_logarithm
from backtest.validation.outcomes import (
    Activity,
    Outcome,
    Returns,
    Volatility,
    clip_outliers,
    compute_changes,
    fit_coefficients,
)

MIN_BAR_COUNT = 100
_MIN_Z_SCORE, _MIN_STEP_COUNT = 5.2, 4
_MAX_BLOCK_ROWS, _MAX_SCAN_ROWS = 1 << 17, 1 << 12


class Leak(NamedTuple):
    """Evidence that a column holds information from later bars.

    Attributes:
        cause: The likeliest kind of mistake.
        evidence: A clause for an error message, such as "its changes have a correlation of 0.98 with ...".
        row: The first row that the evidence covers.
    """

    cause: Literal["aggregate", "scaling", "shift", "prediction"]
    evidence: str
    row: int


class LeakDetector:
    """The leakage check for the columns of one asset. It keeps what they share, so reuse it for each.

    Fewer than `MIN_BAR_COUNT` bars are not tested. Of a very long history, the first and the last 131,072
    bars are, which bounds the time.

    Args:
        prices: The positive "open", "high", "low" and "close" of each bar, and optionally its "volume".
        times: Each bar's `datetime64` on the market's wall clock. Without them, the daily and weekly pattern
            of volatility is not removed, and a strong one may be mistaken for look-ahead.
    """

    def __init__(self, prices: Mapping[str, np.ndarray], times: np.ndarray | None = None) -> None:
        bar_count = len(prices["close"])
        starts = sorted({0, max(bar_count - _MAX_BLOCK_ROWS, 0)}) if bar_count >= MIN_BAR_COUNT else []
        self._blocks = [_Block(prices, times, slice(start, start + _MAX_BLOCK_ROWS)) for start in starts]

    def find_leak(self, values: np.ndarray, series_count: int = 1) -> Leak | None:
        """Return the evidence that `values` depend on later bars, or None if there is none.

        Args:
            values: One per bar, with NaN where it is missing.
            series_count: The number of series that are tested together, such as one for each asset. The
                required significance rises with it, so that chance rejects them no more often than one.
        """
        min_z_score = float(np.sqrt(_MIN_Z_SCORE**2 + 2 * np.log(series_count)))
        with np.errstate(all="ignore"):  # A degenerate series gives NaN, which exceeds no limit.
            for block in self._blocks:
                if leak := block.find_leak(np.asarray(values[block.rows], float), min_z_score):
                    return leak._replace(row=block.rows.start + leak.row)
        return None


class _Block:
    """The tests on the consecutive `rows` of a history."""

    def __init__(self, prices: Mapping[str, np.ndarray], times: np.ndarray | None, rows: slice) -> None:
        self.rows, self._times = rows, None if times is None else times[rows]
        self._prices = {name: np.asarray(x[rows], float) for name, x in prices.items()}
        self._digest = compute_digest(self._prices, self._times)

    # Each branch of a strategy, and each of a loop of runs, passes the same values again.
    @cached(LRUCache(4096), key=lambda self, *args: compute_digest(self._digest, args), lock=Lock())
    def find_leak(self, values: np.ndarray, min_z_score: float) -> Leak | None:
        if not np.isfinite(values[:-1]).any():
            return None
        filled, close = fill_forward(values), self._prices["close"]
        leaks = (
            self._find_correlation(sample, outcome, min_z_score)
            for sample in generate_samples(values, filled, close)
            # If most prices do not move, any events are followed by the same return, 0.
            if sample.history is not None or self._stale_share < 0.5
            for outcome in self._outcomes[: 1 if sample.is_directional else None]
        )
        return (
            _find_step_aggregate(filled, self._prices)
            or _find_global_scaling(values, close)
            or self._find_shift(take_logarithm(filled), min_z_score)
            or next(filter(None, leaks), None)
        )

    @cached_property
    def _outcomes(self) -> list[Outcome]:
        """The returns, the volatility and, if there is any, the volume."""
        seasons = []
        if self._times is not None:
            minutes = self._times.astype("datetime64[m]").view(np.int64)
            seasons = [minutes % 1440, minutes // 1440 % 7]
        outcomes = [Returns(self._prices), Volatility(self._prices, seasons)]
        volume = np.nan_to_num(self._prices.get("volume", np.zeros(1)), posinf=0.0).clip(0)
        return outcomes + ([Activity("volume", volume, seasons)] if volume.any() else [])

    @cached_property
    def _stale_share(self) -> float:
        """The fraction of closes that equal the one before. A fresher quote predicts how they catch up."""
        return float(np.mean(np.diff(self._prices["close"]) == 0))

    @cached_property
    def _scan_targets(self) -> list[tuple[str, float, np.ndarray, np.ndarray]]:
        """The name, the limit, the last values and their spectrum, of each series for `_find_shift`."""
        targets = []
        for outcome in self._outcomes:
            limit = np.sqrt(outcome.lead_limit**2 + self._stale_share / 2)
            for name, all_values in outcome.per_bar_values.items():
                values = all_values[-_MAX_SCAN_ROWS:]
                if isinstance(outcome, Activity):  # Relative to recent bars, which removes slow regimes.
                    values = np.log(values / np.convolve(values, np.ones(16))[: len(values)])
                values = clip_outliers(values - values.mean())
                targets.append((name, limit, values, _compute_spectrum(values)))
        return targets

    def _find_shift(self, levels: np.ndarray, min_z_score: float) -> Leak | None:
        """Correlate the first and second differences of `levels` with single later bars, at every lead."""
        changes = compute_changes(levels[-_MAX_SCAN_ROWS:])
        features, length = np.stack([changes, compute_changes(changes)]), len(changes)
        features = clip_outliers(features - features.mean(axis=1, keepdims=True))
        spectra = _compute_spectrum(features / np.linalg.norm(features, axis=1, keepdims=True)).conj()
        for name, limit, target, spectrum in self._scan_targets:
            correlations = np.fft.irfft(spectra * spectrum)[:, 2 : length // 2] / np.linalg.norm(target)
            # A shift ends abruptly at its lead, whereas a real trend or a volatility regime fades.
            peaks = np.fmax(np.minimum(np.abs(correlations[:, :-1]), np.abs(np.diff(correlations))), 0)
            index, offset = divmod(int(peaks.argmax()), peaks.shape[1])
            if peaks[index, offset] > limit:
                lead = offset + 2
                z_score = _compute_z_score(features[index, :-lead], target[lead:], np.arange(length - lead))
                if z_score > min_z_score:
                    description = f"the {name} of the bar {lead:,} rows later"
                    evidence = _format_evidence(
                        "its changes", correlations[index, offset], description, z_score
                    )
                    return Leak("shift", evidence, len(levels) - length)
        return None

    def _find_correlation(self, sample: Sample, outcome: Outcome, min_z_score: float) -> Leak | None:
        """Correlate each feature of `sample` with each target of `outcome`, given the past."""
        past, errors = outcome.compute_forecast_errors(sample.rows)
        features = sample.features
        if sample.history is not None:
            features = clip_outliers(features - features.mean(axis=1, keepdims=True), 20)
            predictors = np.vstack([past, sample.history])
            innovations = features[-1:] - fit_coefficients(predictors, features[-1:]) @ predictors
            features = np.vstack([features - fit_coefficients(past, features) @ past, innovations])
            if sample.is_sparse:
                errors = errors - fit_coefficients(past, errors) @ past
        features = clip_outliers(features)
        norms = np.sqrt(np.outer(np.vecdot(features, features), np.vecdot(errors, errors)))
        correlations = features @ errors.T / norms
        limits = self._compute_limits(sample, outcome)
        candidates = np.argwhere(np.abs(correlations) > limits).tolist()
        for index, target_index in sorted(candidates, key=lambda x: -abs(correlations[x[0], x[1]])):
            description, horizon, _ = outcome.targets[target_index]
            z_score = _compute_z_score(features[index], errors[target_index], sample.rows, horizon)
            correlation = correlations[index, target_index]
            # The correlation must exceed its limit by 1.5 standard errors.
            if z_score > min_z_score and abs(correlation) * (1 - 1.5 / z_score) > limits[target_index]:
                evidence = _format_evidence(sample.subject, correlation, description, z_score)
                return Leak("prediction", evidence, int(sample.rows[0]))
        return None

    def _compute_limits(self, sample: Sample, outcome: Outcome) -> np.ndarray:
        """Return the highest plausible correlation of `sample` with each target of `outcome`."""
        limits = np.array([target.limit for target in outcome.targets])
        if not isinstance(outcome, Returns):
            return limits
        if sample.is_sparse:  # A rare signal may be right more often than one that is given on every bar.
            limits = np.maximum(limits, np.clip(limits + 0.1, 0.38, 0.52))
        # Where past prices predict returns, a causal column may predict more of them: a trend adds to any
        # skill, and the mid quote predicts the bounce of a trade price and the catching up of a stale one.
        shares = np.maximum(limits**2, 1.3 * (outcome.bounce_share + self._stale_share))
        return np.sqrt(np.minimum(shares + 2 * outcome.predictable_shares * (1 - limits**2), 0.9))


def _compute_z_score(feature: np.ndarray, target: np.ndarray, rows: np.ndarray, horizon: int = 1) -> float:
    """Return the significance of the slope of `target` on `feature`, in standard normal deviations.

    Targets that span `horizon` bars overlap, so the standard error is clustered by blocks of `rows`. The
    t statistic is converted to a normal deviate, with the effective number of blocks as its sample size.
    """
    blocks = rows // (2 * horizon - 1)
    weights, products = np.bincount(blocks, feature**2), np.bincount(blocks, feature * target)
    residuals = products - weights * (products.sum() / weights.sum())
    block_count = weights.sum() ** 2 / (weights @ weights)
    squared_t = products.sum() ** 2 / max(residuals @ residuals, 1e-6 * (products @ products))
    return float(np.sqrt((block_count - 2) * np.log1p(squared_t / block_count)))


def _format_evidence(subject: str, correlation: float, target: str, z_score: float) -> str:
    return f"{subject} have a correlation of {correlation:.2f} with {target} (z = {z_score:.0f})"


def _compute_spectrum(series: np.ndarray) -> np.ndarray:
    """Return the FFT of `series`, padded so that a correlation does not wrap at leads up to half of it."""
    return np.fft.rfft(series.astype(np.float32), 3 << ((series.shape[-1] - 1).bit_length() - 1))


def _find_step_aggregate(filled: np.ndarray, prices: Mapping[str, np.ndarray]) -> Leak | None:
    """Test whether each run of equal values equals an aggregate of the bars of that run."""
    starts = np.append(0, 1 + np.flatnonzero(filled[1:] != filled[:-1]))
    if not _MIN_STEP_COUNT <= len(starts) <= len(filled) / 2:
        return None
    lengths, values, close = np.diff(starts, append=len(filled)), filled[starts], prices["close"]
    aggregates = {
        "last close": close[starts + lengths - 1],
        "mean close": np.add.reduceat(close, starts) / lengths,
        "highest close": np.maximum.reduceat(close, starts),
        "lowest close": np.minimum.reduceat(close, starts),
        "highest high": np.maximum.reduceat(prices["high"], starts),
        "lowest low": np.minimum.reduceat(prices["low"], starts),
    }
    aggregates["range"] = aggregates["highest high"] - aggregates["lowest low"]
    if "volume" in prices:
        aggregates["total volume"] = np.add.reduceat(prices["volume"], starts)
    # A value of the first bar of a run was known, even if the market returns to it.
    known_values = [*(x[starts] for x in prices.values()), prices["high"][starts] - prices["low"][starts]]
    is_new = (lengths > 1) & ~np.isclose(known_values, values, rtol=1e-9, atol=0).any(axis=0)
    for name, aggregate in aggregates.items():
        is_match = is_new & (np.abs(aggregate - values) < 1e-9 * np.abs(values))
        if (count := is_match.sum()) >= max(_MIN_STEP_COUNT, 0.9 * is_new.sum(), len(starts) / 4):
            evidence = (
                f"in {count:,} of its {len(starts):,} periods of constant value, it equals that period's "
                f"{name} from the first bar on"
            )
            return Leak("aggregate", evidence, int(starts[is_match][0]))
    return None


def _find_global_scaling(values: np.ndarray, close: np.ndarray) -> Leak | None:
    """Test whether `values` follow the close, with a statistic of exactly 0 or 1 over the whole history."""
    changes, deviation = np.diff(values), values.std()
    direction = np.mean(np.sign(changes * np.diff(close)))
    if not (abs(direction) > 0.6 and changes.std() < deviation / 3) or (values == close).any():
        return None
    statistics = {
        "mean": values.mean(),
        "minimum": values.min(),
        "maximum": values.max(),
        "last value": values[-1],
    }
    for name, statistic in statistics.items():
        for anchor in {0, 1} - {values[0]}:
            # A causal oscillator reaches its bounds too, but it is not a function of the close alone.
            if abs(statistic - anchor) < 1e-10 * deviation and (
                name == "mean" or (direction * np.diff(values[np.argsort(close)]) >= 0).all()
            ):
                evidence = f"it follows the close, and its {name} over the whole history is exactly {anchor}"
                return Leak("scaling", evidence, 0)
    return None
