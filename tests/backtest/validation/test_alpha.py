import numpy as np
import pytest
from scipy import stats

from backtest.validation.alpha import BlockReturns, BlockSums, Persistence, SpaceTest, compute_t_statistic


def hedge_weights(weights, returns, prior_fraction=0.0):
    """Return the `BlockReturns` of holding `weights`, with shape (bars, assets), and one bar a block."""
    sums = BlockSums((weights * returns).sum(axis=1), weights, returns, np.ones(returns.shape))
    return sums.subtract_hedge(prior_fraction)


def run_space_test(hedged):
    return SpaceTest.create_from_returns(BlockReturns(hedged, hedged, hedged))


def test_hedge_matches_case_worked_out_by_hand():
    # The usual position is 0, 1, 1/2, 2/3. The catch-up is 0, 1/3, 1/3 - 1/2, and that plus 1/2.
    returns = np.array([[0.01], [0.02], [-0.03], [0.04]])
    result = hedge_weights(np.array([[1.0], [0], [1], [1]]), returns)
    np.testing.assert_allclose(result.timing, [1, -1, 1 / 2, 1 / 3] * returns[:, 0])
    np.testing.assert_allclose(result.hedged, [1, -4 / 3, 2 / 3, 0] * returns[:, 0], atol=1e-15)


def test_hedge_does_not_depend_on_later_blocks():
    weights, returns = np.random.default_rng(0).normal(size=(2, 50, 3))
    later = np.arange(50)[:, None] >= 30
    altered = hedge_weights(np.where(later, 2.0, weights), np.where(later, 1.0, returns), 0.1)
    np.testing.assert_array_equal(altered.hedged[:30], hedge_weights(weights, returns, 0.1).hedged[:30])


@pytest.mark.parametrize("prior_fraction", [0.0, 0.07])
def test_constant_drift_does_not_change_alpha(prior_fraction):
    weights, returns = np.random.default_rng(0).normal(0.5, 1, (2, 50, 3))
    drift = np.array([1.0, -2.0, 3.0])
    weights[-1] = 0  # No later bar can catch up on the last one.
    result, drifting = (hedge_weights(weights, returns + x, prior_fraction).hedged for x in (0, drift))
    last_hedge = hedge_weights(weights, drift + 0 * returns, prior_fraction)
    assert drifting.sum() - result.sum() == pytest.approx(last_hedge.timing[-1])


@pytest.mark.parametrize(
    ("compute_weights", "drift"),
    [(lambda x: -np.sign(x - np.median(x, axis=1, keepdims=True)), 0.0), (lambda x: 1.0 * (x > 5), 0.1)],
    ids=["long_cheapest", "long_above_level_in_rising_market"],
)
def test_t_statistic_is_standard_normal_for_portfolios_without_timing(compute_weights, drift):
    markets = np.random.default_rng(0).normal(drift, 1, (400, 300, 10))
    hedged = [hedge_weights(compute_weights(x.cumsum(axis=0))[:-1], x[1:], 0.07).hedged for x in markets]
    t_statistics = compute_t_statistic(np.array(hedged))
    assert (t_statistics.mean(), t_statistics.std()) == pytest.approx((0, 1), abs=0.15)


@pytest.mark.parametrize("t", [1.0, 2.0, 5.0])
def test_p_value_of_identical_sets_is_normal_tail(t):
    noise = stats.zscore(np.random.default_rng(0).normal(size=500))
    test = run_space_test(np.tile(noise + t / np.sqrt(500 - t**2), (7, 1)))
    assert stats.norm.isf(test.p_value) == pytest.approx(t, abs=0.1)
    assert test.tries == pytest.approx(1, abs=0.15)


def test_independent_sets_count_as_that_many_tries_and_give_uniform_p_values():
    tests = list(map(run_space_test, np.random.default_rng(0).normal(size=(100, 20, 200))))
    assert np.mean([test.tries for test in tests]) == pytest.approx(20, rel=0.15)
    assert stats.kstest([test.p_value for test in tests], "uniform").pvalue > 0.05


def test_three_profitable_blocks_are_not_significant():
    assert run_space_test(np.array([[0, 0.5, 0.5, 0, 0.5]])).p_value == pytest.approx(1 / 8, abs=0.02)


def test_sets_with_very_negative_t_do_not_make_test_harder():
    sets = np.random.default_rng(0).normal(size=(40, 200))
    assert run_space_test(np.vstack([sets[:5], sets[5:] - 1])) == run_space_test(sets[:5])


@pytest.mark.parametrize(
    ("first_t", "second_t", "has_faded"), [(4, 0.5, True), (3, 1, False), (9, 2, False), (1, -3, False)]
)
def test_alpha_has_faded_if_it_fell_significantly_to_insignificance(first_t, second_t, has_faded):
    noise = np.resize([1.0, -1.0], 200)
    series = np.concatenate([noise + t / np.sqrt(200 - t**2) for t in (first_t, second_t)])
    persistence = Persistence.create_from_returns(BlockReturns(series, series, series))
    assert persistence == pytest.approx((first_t, second_t, has_faded))
