import jax
import numpy as np
import pytest

import backtest
from backtest.compute.batching import ParameterSets
from backtest.loops import BLOCK_SIZE
from backtest.runs.run import record_run
from backtest.strategies import sma_cross
from backtest.tuning.blocks import CHECKPOINT_RESULTS, AccountBlocks, find_block_starts
from tests.support.tuning import add_signal, build_history, follow_signal


def test_blocks_sum_weights_and_returns_of_run(market):
    history = build_history(follow_signal, add_signal(market, rebalance=True), backtest.Costs(0.0))
    run = record_run(history.backtesters[0], {"size": 0.5}, {})
    sums = AccountBlocks(run.backtester, 1, history.times[[1, 1001]]).sum_results(run.engine_results)
    for actual, series in [(sums.returns, run.equity), (sums.asset_returns[:, 0], market.close)]:
        returns = series.pct_change().to_numpy()
        np.testing.assert_allclose(actual, [returns[1:1001].sum(), returns[1001:].sum()])
    assert sums.bar_counts.tolist() == [[1000], [499]]
    np.testing.assert_allclose(sums.exposures, sums.bar_counts / 2, rtol=0.002)


@pytest.mark.parametrize(
    ("is_portfolio", "delay"), [(False, 0), pytest.param(True, 2, marks=pytest.mark.slow)]
)
def test_checkpoints_give_same_sums_as_bars(market, is_portfolio, delay):
    late = backtest.synthetic_bars(1500, seed=3)[300:]
    bars = (
        backtest.Portfolio({"a": market, "b": late[late.index.day_of_week < 5]}) if is_portfolio else market
    )
    history, params = build_history(sma_cross, bars, delay=delay), {"fast": 5, "slow": 30, "stop_loss": 0.02}
    (backtester,) = history.backtesters
    batch = backtester.evaluate_sets(ParameterSets.create_from_params(params), CHECKPOINT_RESULTS)
    blocks = AccountBlocks(backtester, 1, find_block_starts(history.times[1:], 400), uses_checkpoints=True)
    actual = blocks.sum_results(jax.tree.map(lambda x: x[0], batch))
    # Blocks that would begin at bars 500 and 1,000 move to the next checkpoints.
    starts = history.times[[1, *(n * BLOCK_SIZE + 1 + delay for n in (3, 5))]]
    expected = AccountBlocks(backtester, 1, starts).sum_results(
        record_run(backtester, params, {}).engine_results
    )
    np.testing.assert_allclose(
        actual.returns, expected.returns, atol=1e-4
    )  # The closing cost's base differs.
    np.testing.assert_allclose(actual[1:], expected[1:], atol=1e-10)
