"""Orders in the wrong unit or outside their range, and parameters that a strategy never reads."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import backtest
from backtest import Costs, Orders, Unchecked
from backtest.compute.batching import ParameterSets
from backtest.indicators import (
    atr,
    macd,
    roc,
    rolling_min,
    rolling_std,
    rsi,
    sma,
    stochastic,
    volatility,
    zscore,
)
from backtest.orders import EXIT_RULES
from backtest.runs.backtester import build_backtesters, build_markets
from backtest.strategies import momentum, sma_cross
from jaxbo import Int
from tests.support.markets import (
    FREE,
    make_bars,
    make_stop_parameter_sets,
    run_script,
    trade_cross_with_stops,
)

METRICS = ["sharpe", "total_return", "max_drawdown", "trades"]
WINDOWS = {"fast": 5, "slow": 40}


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ({"position": np.inf}, "position must be finite"),
        ({"position": [0, -100, 0]}, "got 100 at 2024-01-02.*divide a percentage by 100"),
        ({"stop_loss": -0.05}, "negative stop"),
        ({"stop_loss": 0}, "for no stop_loss, pass None"),
        ({"stop_loss": 5}, r"got 5 .*pass stop_loss=0\.05.*stop_loss=backtest\.Unchecked"),
        ({"position": [1, -1, 0], "stop_loss": [0.6, 1.3, 9]}, r"got 1\.3 at 2024-01-02"),
        ({"stop_loss": 0.1, "take_profit": 10}, r"pass take_profit=0\.1"),
        ({"trailing_stop": 1}, r"pass trailing_stop=0\.01"),
        ({"max_bars": 0}, "max_bars must be an integer"),
    ],
)
def test_order_outside_its_range_raises_with_its_value(orders, message):
    with pytest.raises(ValueError, match=message):
        run_script(100, 100, 100, **dict.fromkeys(EXIT_RULES, np.nan) | orders)  # One program for all cases.


def test_sweep_raises_if_one_set_is_invalid(market):
    sets = make_stop_parameter_sets(100)
    sets.loc[70, "stop"] = 2.0
    with pytest.raises(ValueError, match=r"pass stop_loss=0\.02.*'stop': 2\.0"):
        backtest.sweep(trade_cross_with_stops, market, sets, metrics=METRICS)


def test_unchecked_orders_skip_the_range_and_unit_checks():
    def use_extreme_orders(bars, p):
        return Orders(Unchecked(0.6 * bars.close), take_profit=Unchecked(3.0))

    run = backtest.run(use_extreme_orders, make_bars(100, (100, 500, 100, 100)), costs=FREE, cash=1)
    assert run.equity.iloc[-1] == pytest.approx(1 + 60 * 3)


def build_backtester(market, strategy):
    return build_backtesters(strategy, build_markets(market), Costs(), 1, 0)[0]


def plan_strategy(market, strategy, **params):
    return build_backtester(market, strategy).get_plan(ParameterSets.create_from_params(params))


def compute_distance(bars):
    return 2 * atr(bars.high, bars.low, bars.close, 14)


@pytest.mark.parametrize(
    "strategy",
    [
        lambda b, p: sma(b.close, 5) - sma(b.close, 40),
        lambda b, p: macd(b.close).histogram * (b.volume > 0),
        lambda b, p: jnp.maximum(b.close - b.open, 0),
        lambda b, p: Orders(b.close > 0, trailing_stop=compute_distance(b)),
        lambda b, p: Orders(b.close > 0, jnp.maximum(compute_distance(b), 0.001)),
        lambda b, p: Orders(b.close > 0, jnp.where(b.close > b.open, rolling_min(b.low, 10), jnp.nan)),
        lambda b, p: Orders(b.close > 0, take_profit=b.close * (1 + compute_distance(b) / b.close)),
    ],
)
def test_order_in_units_of_price_raises_even_where_prices_are_below_one(market, strategy):
    with pytest.raises(ValueError, match=r"in units of price.*Unchecked"):
        plan_strategy(market / 1e4, strategy)


@pytest.mark.parametrize(
    "stop",
    [
        lambda b, p: 100 * compute_distance(b) / b.close,
        lambda b, p: p["k"] * 100 * compute_distance(b) / b.close,
        lambda b, p: p["k"] * (volatility(b.close, 20) * 100),
        lambda b, p: 150 * (b.high - b.low) / b.close,
        lambda b, p: jnp.clip(100 * compute_distance(b) / b.close, 0.01, 0.9),
    ],
)
def test_stop_in_percent_raises_even_where_it_stays_below_one(market, stop):
    with pytest.raises(ValueError, match="multiplied by 100"):
        plan_strategy(market, lambda b, p: Orders(b.close > 0, stop(b, p)), k=2.0)


@pytest.mark.parametrize(
    "strategy",
    [
        lambda b, p: rsi(b.close, 14) - 50,
        lambda b, p: jnp.where(b.close > b.open, -roc(b.close, 5), 0),
        lambda b, p: 50 - stochastic(b.high, b.low, b.close, 14).d,
    ],
)
def test_position_in_percent_raises_even_where_it_stays_below_fifty(market, strategy):
    with pytest.raises(ValueError, match=r"oscillator in percent.*Unchecked"):
        plan_strategy(market, strategy)


@pytest.mark.parametrize(
    ("stop", "is_fraction"),
    [
        (lambda b, p: p["k"] * compute_distance(b) / b.close, True),
        (lambda b, p: p["k"] / 100 * (100 * volatility(b.close, 20)), True),
        (lambda b, p: rolling_std(b.close, 20) * (1 / b.close), True),
        (lambda b, p: jnp.where(b.close > b.open, 1 - rolling_min(b.low, 10) / b.close, jnp.nan), True),
        (lambda b, p: jnp.where(b.close > b.open, compute_distance(b) / b.close, 0), False),
        (lambda b, p: jnp.where(b.close > b.open, compute_distance(b) / b.close, 5), False),
        (lambda b, p: b.close / rolling_min(b.low, 10), False),
        (lambda b, p: (b.close + compute_distance(b)) / b.close, False),
        (lambda b, p: p["k"] * b.volume / b.close, False),
        (lambda b, p: p["k"], False),
    ],
)
def test_only_a_distance_over_a_price_is_exempt_from_the_range_check(market, stop, is_fraction):
    program = plan_strategy(market, lambda b, p: Orders(b.close > 0, stop(b, p)), k=2.0).program
    assert program.unbounded_fields == ("stop_loss",) * is_fraction


def test_volatility_stop_may_exceed_one_but_its_factor_may_not_be_zero():
    def use_range_stop(bars, p):
        return Orders(bars.close > 0, p["k"] * (bars.high - bars.low) / bars.close)

    bars = make_bars((100, 120, 80, 100), (100, 100, 70, 70))
    assert backtest.run(use_range_stop, bars, {"k": 3.0}).trades.exit_reason.tolist() == ["open"]
    with pytest.raises(ValueError, match=r"'k' is 0; for no stop_loss"):
        backtest.run(use_range_stop, bars, {"k": 0.0})


@pytest.mark.parametrize(
    "strategy",
    [
        lambda b, p: Orders(b.close > 0, 100 * compute_distance(b) / b.close / 100),
        lambda b, p: sma_cross(b, {"fast": 5, "slow": 9, "take_profit": Unchecked(3.0)}),
        lambda b, p: Orders(-zscore(b.close, 9), compute_distance(b) / b.close, jnp.inf, max_bars=5),
        lambda b, p: jnp.clip(b.close - b.open, -1, 1),
        lambda b, p: (b.close - b.open) * (1 / compute_distance(b)),
        lambda b, p: 0 * b.close + 1,
        lambda b, p: (rsi(b.close, 14) - 50) / 50,
        lambda b, p: jnp.clip(roc(b.close, 5), -1, 1),
        lambda b, p: jnp.where(jnp.abs(roc(b.close, 5)) > 1, jnp.sign(b.close), roc(b.close, 5)),
        lambda b, p: roc(b.close, 5) / rolling_std(roc(b.close, 5), 20),
        lambda b, p: b.close * b.volume,
    ],
)
def test_ratios_and_unknown_units_are_accepted(market, strategy):
    plan_strategy(market, strategy)


def check_names(market, strategy, params):
    with warnings.catch_warnings(action="error"):
        build_backtester(market, strategy).check_parameter_names(
            [ParameterSets.create_from_params(params)], ["label", "profit_factor"]
        )


@pytest.mark.parametrize(
    ("strategy", "params", "hint"),
    [
        (sma_cross, WINDOWS | {"stop_los": 0.1}, "did you mean 'stop_loss'"),
        (sma_cross, WINDOWS | {"TakeProfit": 0.1}, "did you mean 'take_profit'"),
        (sma_cross, WINDOWS | {"sl": 0.1}, "did you mean 'stop_loss'"),
        (sma_cross, WINDOWS | {"sl_pct": 5}, "did you mean 'stop_loss'"),
        (momentum, {"lookback": 9, "atr_stop": 2}, "no such exit"),
        (sma_cross, WINDOWS | {"max_bars": 5}, "no such exit"),
        (momentum, {"lookback": 9, "stop_loss": 0.1}, "no such exit"),
        (lambda b, p: b.close > 0, {"stop_loss": 0.1}, "no such exit"),
        (momentum, {"lookback": 9, "treshold": 0.1}, "did you mean 'threshold'"),
        (lambda b, p: b.close > (p.get("style") == "up"), {"stlye": "up"}, "did you mean 'style'"),
    ],
)
def test_unread_parameter_that_resembles_a_lookup_or_an_exit_rule_raises(market, strategy, params, hint):
    with pytest.raises(ValueError, match=hint):
        check_names(market, strategy, params)


@pytest.mark.parametrize(
    ("strategy", "params"),
    [
        (sma_cross, WINDOWS | {"stop_loss": 0.05, "trailing_stop": None, "label": "a", "profit_factor": 1.2}),
        (lambda b, p: b.close > ((p | {})["style"] == "up"), {"style": "up"}),
    ],
)
def test_labels_and_read_parameters_cause_no_warning(market, strategy, params):
    check_names(market, strategy, params)


def test_run_warns_of_any_other_unread_parameter_at_the_call_site(market):
    with pytest.warns(UserWarning, match="never reads the parameter 'seed'") as caught:
        backtest.run(sma_cross, market, WINDOWS | {"seed": 1})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("function", [backtest.run, backtest.sweep])
def test_search_space_passed_as_parameters_raises(market, function):
    with pytest.raises(ValueError, match="search space, which is for tune"):
        function(sma_cross, market, {"fast": Int(2, 9), "slow": 40})
