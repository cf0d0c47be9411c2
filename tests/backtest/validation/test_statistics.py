"""Reference values are from Lo (2002), Mertens (2002), and Bailey and López de Prado (2012, 2014)."""

import math

import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_limits

from backtest.metrics import compute_sharpe_variance
from backtest.validation.statistics import (
    SharpeEstimate,
    bootstrap_sharpe_interval,
    compute_block_sums,
    compute_expected_maximum,
    compute_overfitting_probability,
    fit_alpha_and_beta,
)


def test_alpha_fit_equals_scipy_regression():
    market, noise = np.random.default_rng(0).normal(0.001, 0.02, (2, 400))
    returns = 0.6 * market + noise
    fit = stats.linregress(market, returns)
    assert fit_alpha_and_beta(returns, market) == pytest.approx((fit.intercept, fit.slope))


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.3])
def test_scaled_market_returns_have_no_alpha(beta):
    market = np.random.default_rng(1).normal(0.01, 0.02, 400)
    assert fit_alpha_and_beta((1 + beta * market) - 1, market) == pytest.approx((0, beta), abs=1e-12)


def test_alpha_fit_does_not_depend_on_blas_thread_count():
    returns, assets = np.random.default_rng(0).normal(0, 0.01, (2, 50_000))
    results = set()
    for thread_count in (1, 2):
        with threadpool_limits(thread_count, user_api="blas"):
            results.add(fit_alpha_and_beta(returns, assets))
    assert len(results) == 1


@pytest.mark.parametrize(
    ("moments", "bar_count", "error", "tolerance"),
    [
        ((0.5, 0, 3), 12, 0.306, 5e-4),
        ((1.5, 0, 3), 60, 0.188, 5e-4),
        ((3, 0, 3), 60, 0.303, 5e-4),
        ((0.5, -1, 6), 60, 0.173805, 1e-6),
    ],
)
def test_sharpe_standard_error_equals_reference(moments, bar_count, error, tolerance):
    assert math.sqrt(compute_sharpe_variance(*moments) / bar_count) == pytest.approx(error, abs=tolerance)


@pytest.mark.parametrize(
    ("moments", "confidence"),
    [((24,), 0.981675), ((24, -2.448, 10.164), 0.913361), ((36, -2.448, 10.164), 0.953505)],
)
def test_probabilistic_sharpe_equals_reference(moments, confidence):
    assert SharpeEstimate(0.458, *moments).compute_probabilistic_sharpe() == pytest.approx(
        confidence, abs=1e-6
    )


@pytest.mark.parametrize(
    ("bars_per_year", "higher_moments", "bar_count"),
    [(252, (), 688.208), (52, (), 147.099), (12, (), 38.878), (12, (-0.72, 5.78), 59.895)],
)
def test_minimum_track_record_equals_reference(bars_per_year, higher_moments, bar_count):
    estimate = SharpeEstimate(2 / bars_per_year**0.5, 100, *higher_moments)
    assert estimate.compute_min_track_record(1 / bars_per_year**0.5) == pytest.approx(bar_count, abs=1e-3)
    assert estimate.compute_min_track_record(estimate.sharpe) == math.inf


def test_expected_maximum_equals_reference():
    expected = [0, 0.519755, 1.574598, 2.530603, 3.255122]
    assert list(map(compute_expected_maximum, [1, 2, 10, 100, 1000])) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("trial_count", "higher_moments", "confidence"),
    [(100, (-3, 10), 0.900397), (46, (-3, 10), 0.950502), (88, (), 0.950491)],
)
def test_deflated_sharpe_equals_reference(trial_count, higher_moments, confidence):
    assert SharpeEstimate(2.5 / 250**0.5, 1250, *higher_moments).compute_deflated_sharpe(
        trial_count, 0.5 / 250
    ) == pytest.approx(confidence, abs=1e-6)


def test_moments_equal_scipy_and_ignore_nan_padding():
    returns = np.random.default_rng(0).gamma(2, 0.01, 300) - 0.019
    expected = returns.mean() / returns.std(ddof=1), 300, stats.skew(returns), stats.kurtosis(returns) + 3
    assert SharpeEstimate.create_from_returns(np.pad(returns, 9, constant_values=np.nan)) == pytest.approx(
        expected
    )


def test_deflated_sharpe_of_constant_returns_is_nan():
    assert math.isnan(
        SharpeEstimate.create_from_returns(np.full(100, 0.002)).compute_deflated_sharpe(10, 0.01)
    )


def test_bootstrap_interval_has_90_percent_coverage():
    records = np.random.default_rng(0).normal(0.001, 0.02, (200, 600))
    is_covered = [
        low < 0.05 < high for low, high in (bootstrap_sharpe_interval(returns, 1.0) for returns in records)
    ]
    assert 0.84 <= np.mean(is_covered) <= 0.95


def compute_probability(returns, block_count):
    return compute_overfitting_probability(
        np.stack([compute_block_sums(column, block_count) for column in returns.T], axis=-1)
    )


def test_overfitting_probability_equals_manual_calculation():
    t, n = np.ogrid[1:17, 1:5]
    assert compute_probability(((t * t * n + 3 * t * n * n + n) % 17 - 8).astype(float), 4) == 0.5


def test_overfitting_probability_is_0_for_dominant_set_1_for_demeaned_noise_and_half_for_noise():
    noise = np.random.default_rng(0).standard_normal((200, 240, 20))
    assert compute_probability(noise[0] + 3 * (np.arange(20) == 7), 8) == 0
    assert compute_probability(noise[0] - noise[0].mean(axis=0), 8) == 1
    assert 0.45 < np.mean([compute_probability(returns, 8) for returns in noise]) < 0.55
