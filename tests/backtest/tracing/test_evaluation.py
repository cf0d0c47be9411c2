"""The warm-up: a comparison with NaN is false, and no strategy may trade on that result."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import atr, crossed_above, ema, hold, lag, rank, returns, rolling_sum, rsi, sma
from tests.support.markets import make_bars, trade_cross
from tests.support.orders import evaluate_strategy, run_positions


def compare_averages(bars, p):
    return jnp.where(sma(bars.close, 5) > sma(bars.close, p["n"]), 1, -1)


def merge_sparse_levels(close):
    high, higher = (jnp.where(close > level, close, jnp.nan) for level in (1e9, 2e9))
    return jnp.where(jnp.isnan(higher), jnp.where(jnp.isfinite(high), 0.9 * high, jnp.nan), higher)


def count_trades(strategy, bars):
    return run_positions(bars, evaluate_strategy(strategy, bars)[0]).metrics["trades"]


jitted_average = jax.jit(sma)

# With n = 50, the first close on which each can decide.
CASES = {
    "a comparison": (compare_averages, 49),
    "nested": (lambda b, p: jnp.where(ema(rsi(b.close, p["n"]), 10) > 50, 1, -1), 59),
    "a filled NaN": (lambda b, p: jnp.where(jnp.nan_to_num(sma(b.close, p["n"])) > b.close, 1, -1), 49),
    "a stop": (lambda b, p: backtest.Orders(b.close > 0, atr(b.high, b.low, b.close, p["n"]) / b.close), 50),
    "a supplied column": (lambda b, p: jnp.where(b.late > 0, 1, -1), 30),
    "the user's jit": (jax.jit(compare_averages), 49),
    "an inner jit": (lambda b, p: jnp.where(jitted_average(b.close, p["n"]) > b.close, 1, -1), 49),
    "the user's vmap": (
        lambda b, p: jax.vmap(lambda n: jnp.where(sma(b.close, n) > b.close, 1, 0.5))(
            jnp.array([3, p["n"]])
        ).mean(0),
        49,
    ),
    "a sum of comparisons": (
        lambda b, p: jnp.where(rolling_sum(compare_averages(b, p) > 0, 30) > 15, 1, -1),
        78,
    ),
    "a lagged signal": (lambda b, p: jnp.where(lag(compare_averages(b, p) > 0, 20), 1, -1), 69),
    "an equal column": (lambda b, p: jnp.where(jnp.sign(b.late) == 1, 1, -1), 30),
    "a chosen column": (lambda b, p: jnp.where(jnp.where(b.close > b.open, b.late, -b.late) > 0, 1, -1), 30),
    "a sparse level": (
        lambda b, p: compare_averages(b, p) * ~(b.close < lag(jnp.where(b.close > 1e9, b.close, jnp.nan))),
        49,
    ),
    "sparse levels, tested and merged": (
        lambda b, p: compare_averages(b, p) * ~(b.close < merge_sparse_levels(b.close)),
        49,
    ),
    "a masked column": (lambda b, p: jnp.where(jnp.where(b.close > 0, b.late, jnp.nan) > 0, 1, -1), 30),
    "an unused indicator": (lambda b, p: [sma(b.close, 400), compare_averages(b, p)][1], 49),
}


@pytest.mark.parametrize("name", CASES)
def test_first_fill_is_on_the_bar_after_the_warm_up(market, name):
    strategy, warm_up = CASES[name]
    bars = market.assign(late=market.close.diff(30))
    for extra_bars in (0, 0, 7):  # Repeated, since JAX caches what it has traced.
        positions, actual = evaluate_strategy(strategy, bars, n=50 + extra_bars)
        expected = warm_up + extra_bars * ("column" not in name)
        assert (actual, run_positions(bars, positions).trades.entry_time[0]) == (
            expected,
            bars.index[expected + 1],
        )


def test_warm_up_is_per_parameter_set_in_a_sweep(market):
    table = backtest.sweep(
        compare_averages, market, pd.DataFrame({"n": [10, 700, 1499, 1500, 9000]}), metrics="exposure"
    )
    assert (table.exposure * 1499).round().tolist() == [1490, 800, 1, 0, 0]


def test_hold_ignores_an_entry_that_is_true_only_during_warm_up(market):
    def enter_on_nan(bars, p):
        return hold(~(sma(bars.close, 50) > 0), bars.close < 0)

    assert count_trades(enter_on_nan, market) == 0


def test_crossed_above_is_false_at_the_first_value_of_an_average():
    rising = make_bars(*range(100, 140))
    assert count_trades(lambda b, p: hold(crossed_above(sma(b.close, 3), sma(b.close, 9))), rising) == 0


PORTFOLIO_STRATEGIES = [
    lambda b, p: jnp.where(rank(returns(b.close, 19)) > 0.5, 0.3, -0.3),
    lambda b, p: 0.3 * hold(~(sma(b.close, 20) > b.close), enter_short=sma(b.close, 20) > b.close),
    lambda b, p: jax.vmap(lambda c: jnp.where(sma(c, 20) > c, 0.3, -0.3), 1, 1)(b.close),
]


@pytest.fixture(scope="module")
def portfolio(market):
    return backtest.Portfolio({"old": market, "new": market.iloc[200:] * 2})


@pytest.mark.parametrize("strategy", PORTFOLIO_STRATEGIES)
def test_warm_up_is_per_asset(portfolio, strategy):
    positions, warm_up = evaluate_strategy(strategy, portfolio)
    assert warm_up.tolist() == [19, 219]
    assert np.argmax(positions != 0, axis=0).tolist() == [19, 219]


def test_run_reports_the_warm_up_per_asset_and_fills_on_the_next_bar(portfolio):
    run = backtest.run(PORTFOLIO_STRATEGIES[0], portfolio)
    assert run.warm_up == {"old": 19, "new": 219}
    assert np.argmax(run.units != 0, axis=0).tolist() == [20, 220]


def test_sparse_column_is_rejected_unless_tested_for_nan(market):
    bars = market.assign(event=np.where(np.arange(1500) == 900, 1.0, np.nan))
    with pytest.raises(ValueError, match=r"'event' is NaN on most bars.*fillna"):
        backtest.run(lambda b, p: ~(b.event > 0), bars)
    assert evaluate_strategy(lambda b, p: jnp.isnan(b.event) | (b.event < 0), bars)[1] == 0


def test_buy_and_hold_starts_at_the_first_tradable_price():
    run = backtest.run(trade_cross, make_bars(50, 100, 100, 110, volume=1.0), {"fast": 1, "slow": 2})
    assert (run.warm_up, run.trades.entry_time[0]) == (1, run.equity.index[2])
    assert run.metrics["buy_and_hold"] == pytest.approx(0.1)


def test_indicator_inside_cond_is_rejected_with_the_fix(market):
    def branch_on_window(bars, p):
        return jax.lax.cond(
            p["n"] > 3, lambda: compare_averages(bars, p), lambda: compare_averages(bars, {"n": 9})
        )

    with pytest.raises(ValueError, match="call it outside"):
        backtest.run(branch_on_window, market, {"n": 50})
