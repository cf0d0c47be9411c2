import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import backtest
import jaxbo
from backtest import LookAheadError
from backtest.compute.batching import ParameterSets
from backtest.runs import leakage
from backtest.runs.backtester import build_backtesters, build_markets
from backtest.tuning.windows import MarketHistory


def follow_forecast(bars, p):
    return jnp.sign(bars.forecast - bars.close) * p["size"]


def add_forecast(bars, shift=-1):
    return bars.assign(forecast=bars.close.shift(shift))


def create_backtesters(strategy, bars, trusted_columns=()):
    return build_backtesters(strategy, build_markets(bars), backtest.Costs(), 1, 0, trusted_columns)


def trace_plans(backtesters):
    """Trace the strategy, which runs the check and compiles nothing."""
    return [x.get_plan(ParameterSets.create_from_params({"size": 1.0})) for x in backtesters]


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (backtest.run, {"size": 1.0}),
        (backtest.sweep, pd.DataFrame({"size": [0.5, 1.0]})),
        (backtest.tune, {"size": jaxbo.Float(0.5, 1)}),
    ],
)
def test_error_names_column_evidence_and_fix(market, function, argument):
    message = r"column 'forecast' holds .*correlation of 0\.9.*shift\(-1\).*trusted_columns=\['forecast'\]"
    with pytest.raises(LookAheadError, match=message) as raised:
        function(follow_forecast, add_forecast(market), argument)
    assert raised.value.time == market.index[raised.value.bar]


@pytest.mark.parametrize("combine", [dict, backtest.Portfolio])
def test_error_names_the_market_that_leaks(market, combine):
    other = backtest.synthetic_bars(1500, seed=4)[300:]
    bars = combine({"causal": add_forecast(market, 1), "late": add_forecast(other)})
    with pytest.raises(LookAheadError, match="'forecast' on late"):
        trace_plans(create_backtesters(follow_forecast, bars))


def test_strategy_that_reads_only_prices_is_not_checked(market, monkeypatch):
    monkeypatch.setattr(leakage, "LeakDetector", None)
    weights = np.ones(3)
    (plan,) = trace_plans(
        create_backtesters(lambda bars, p: (bars.close > bars.open) * weights.sum(), add_forecast(market))
    )
    assert set(plan.program.column_inputs) == {"open", "close"}


def test_trusted_column_runs_and_is_reported(market):
    run = backtest.run(follow_forecast, add_forecast(market), {"size": 1.0}, trusted_columns="forecast")
    assert run.metrics["sharpe"] > 10
    assert pickle.loads(pickle.dumps(run.backtester.truncate(500))).trusted_columns == ("forecast",)
    assert "not checked for look-ahead:</b> forecast" in run._repr_html_()
    assert "trusted_columns=['forecast']" in run._build_page().format_python_call()


@pytest.mark.parametrize("names", [["forcast"], [3], True])
def test_unknown_trusted_name_raises_value_error(market, names):
    with pytest.raises(ValueError, match=r"trusted_columns must name .* expected one of \['forecast'"):
        create_backtesters(follow_forecast, add_forecast(market), names)


@pytest.mark.parametrize(
    ("convert", "read"),
    [
        (lambda frame: frame, lambda table, p: table.leak.to_numpy()),
        (lambda frame: frame.leak, lambda table, p: table.to_numpy()),
        (lambda frame: frame.to_numpy(), lambda table, p: jnp.asarray(table)[:, p["size"].astype(int)]),
        (lambda frame: jnp.asarray(frame.T), lambda table, p: table[p["size"].astype(int)]),
        (lambda frame: frame.leak.to_numpy(), lambda table, p: jax.jit(lambda x: x * table)(p["size"])),
    ],
)
def test_closed_over_array_is_named_and_can_be_trusted(market, convert, read):
    table = convert(pd.DataFrame({"causal": market.close.shift(1), "leak": market.close.shift(-3)}))

    def strategy(bars, p):
        return jnp.sign(read(table, p) - bars.close)

    with pytest.raises(LookAheadError, match=r"closed-over array 'table' .* 3 rows later"):
        trace_plans(create_backtesters(strategy, market))
    assert trace_plans(create_backtesters(strategy, market, ["table"]))


def test_array_without_variable_is_described_by_shape(market):
    other = backtest.synthetic_bars(1500, seed=4)
    portfolio = backtest.Portfolio({"a": market, "b": other})

    def strategy(bars, p):
        return jnp.sign(np.stack([market.close.diff(), other.close.diff(-1)], axis=1)) / 2

    with pytest.raises(LookAheadError, match=r"of shape \(1500, 2\) on b .*\['unnamed_arrays'\]"):
        trace_plans(create_backtesters(strategy, portfolio))
    assert trace_plans(create_backtesters(strategy, portfolio, "unnamed_arrays"))


def test_holdout_is_not_read_until_it_is_opened(market):
    forecast = jnp.asarray(np.append(market.close[:700], market.close.shift(-1)[700:]))

    def strategy(bars, p):
        return jnp.sign(bars.forecast + forecast[: len(bars)] - 2 * bars.close)

    history = MarketHistory(create_backtesters(strategy, market.assign(forecast=np.asarray(forecast))))
    assert trace_plans(history.truncate(700).backtesters)
    with pytest.raises(LookAheadError):
        trace_plans(history.backtesters)
