"""The loop over bars with a callback that has state and reads the account."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from backtest.engine.inputs import CostRates, MarketArrays
from backtest.engine.simulation import OrderSource, trade_bars
from backtest.loops import SET_AXIS, TAG_PRIMITIVE, slice_rows
from backtest.orders import Orders

PRICES = np.array([100.0, 100, 100, 90, 90, 90, 90, 99, 99])


def run_with_cooldown(cooldown_bars, has_user_code=True):
    """Hold the median of each row, but stay flat for `cooldown_bars` after a stop. Trade bars 1 to 7."""

    def decide_orders(state, row, account):
        cooldown, call_count = state
        is_stopped = (account.units == 0) & (account.target_position != 0)
        cooldown = jnp.where(is_stopped, cooldown_bars, jnp.maximum(cooldown - 1, 0))
        return (cooldown, call_count + 1), Orders(jnp.sort(row)[1] * (cooldown == 0), stop_loss=0.05)

    def read_rows(first, size):
        return slice_rows(jnp.tile(jnp.array([2.0, 0.0, 1.0]), (len(PRICES), 1)), first, size)

    source = OrderSource(decide_orders, (0, 0), read_rows, ["stop_loss"], jnp.array(0), (), has_user_code)
    state, record, _ = trade_bars(
        source, MarketArrays(*[jnp.asarray(PRICES)] * 4), CostRates(0.0, 0.0), 1, 8, 1
    )
    return state.callback_state[1], record.at_close.units[:7], state.equity_totals.equity


def test_callback_reads_the_account_and_keeps_state_on_active_bars_only():
    with jax.enable_x64():
        results = jax.jit(jax.vmap(run_with_cooldown, axis_name=SET_AXIS))(np.array([1, 3]))
    call_counts, units, equity = jax.device_get(results)
    assert call_counts.tolist() == [7, 7]
    assert (units != 0).tolist() == [[1, 1, 0, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0, 1]]
    assert equity == pytest.approx([0.99, 0.9])


@pytest.mark.parametrize("has_user_code", [False, True])
def test_loop_is_tagged_only_without_user_code(has_user_code):
    with jax.enable_x64(), jax.default_device("cpu"):
        jaxpr = jax.make_jaxpr(lambda: run_with_cooldown(1, has_user_code), axis_env=[(SET_AXIS, 1)])()
    assert (TAG_PRIMITIVE in str(jaxpr)) != has_user_code
