"""The look-ahead check. Most cases call it directly, since compiling the engine for each would dominate."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax

import backtest
from backtest import LookAheadError
from backtest.compute.batching import ParameterSets
from backtest.indicators import lag, rank, returns, sma
from backtest.runs import look_ahead
from backtest.runs.backtester import build_backtesters, build_markets
from backtest.strategies import breakout
from jaxbo import Choice, Int, Random
from tests.support.markets import trade_cross

PARAMS = {"fast": 10, "slow": 50}


def lead_series(series, bars=1):
    return jnp.concatenate([series[bars:], series[-bars:]])


def find_centred_peak(b, p):
    return b.high == lax.reduce_window(b.high, -jnp.inf, lax.max, (41,), (1,), "SAME")


LEAKING_STRATEGIES = {
    "a crossover one bar early": lambda b, p: lead_series(trade_cross(b, p)),
    "roll": lambda b, p: jnp.sign(jnp.roll(b.close, -1) - b.close),
    "roll, wrapping around the end": lambda b, p: jnp.sign(b.close - jnp.roll(b.close, 1)),
    "a centred mean": lambda b, p: b.close > jnp.convolve(b.close, jnp.ones(5) / 5, "same"),
    "a centred peak": find_centred_peak,
    "the whole mean": lambda b, p: b.close < b.close.mean(),
    "the whole maximum": lambda b, p: b.close / b.close.max(),
    "the whole minimum": lambda b, p: b.low.min() / b.close,
    "the whole median": lambda b, p: b.close < jnp.median(b.close),
    "the last close": lambda b, p: b.close < b.close[-1],
    "a stop": lambda b, p: backtest.Orders(trade_cross(b, p), stop_loss=jnp.std(jnp.diff(jnp.log(b.close)))),
    "the next bar's body": lambda b, p: lead_series(b.close > b.open),
    "the next bar's volume": lambda b, p: trade_cross(b, p) * lead_series(b.volume > 20_000),
    "only on rare bars": lambda b, p: (returns(b.close) < -0.045) * lead_series(returns(b.close) > 0, 3),
    "a rare look-ahead among trades": lambda b, p: jnp.where(
        returns(b.close) < -0.05, jnp.sign(lead_series(b.close) - b.close), trade_cross(b, p)
    ),
    "a rank over time": lambda b, p: rank(b.close[None])[0] < 0.5,
    "a backward scan": lambda b, p: b.close < lax.cummax(b.close, reverse=True),
    "the length": lambda b, p: trade_cross(b, p) * (jnp.arange(len(b)) < len(b) // 2),
}
WEIGHTS = np.linspace(0, 1, 1500)
CAUSAL_STRATEGIES = {
    "a shift": lambda b, p: b.close > jnp.concatenate([jnp.full(3, jnp.nan), b.close[:-3]]),
    "a masked roll": lambda b, p: (b.close > jnp.roll(b.close, 1)).at[0].set(False),
    "an expanding mean": lambda b, p: b.close > jnp.cumsum(b.close) / jnp.arange(1, len(b) + 1),
    "a running peak": lambda b, p: b.close / lax.cummax(b.close),
    "a trailing convolution": lambda b, p: b.close > jnp.convolve(b.close, jnp.ones(5) / 5)[: len(b)],
    "by FFT": lambda b, p: jnp.tanh(
        jax.scipy.signal.fftconvolve(b.close - b.open, jnp.ones(9))[: len(b)] / 99
    ),
    "the first close": lambda b, p: b.close > b.close[0],
    "a scan": lambda b, p: lax.scan(lambda m, x: (0.9 * m + 0.1 * x, x > m), b.close[0], b.close)[1],
    "a closed-over array": lambda b, p: trade_cross(b, p) * WEIGHTS,
    "flat at the end": lambda b, p: trade_cross(b, p).at[-1].set(0),
}


def check_strategy(strategy, bars):
    backtesters = build_backtesters(strategy, build_markets(bars), backtest.Costs(), 1, 0)
    look_ahead.check_look_ahead(backtesters, ParameterSets.create_from_params(PARAMS))


@pytest.mark.parametrize("name", LEAKING_STRATEGIES)
def test_strategy_that_reads_later_bars_raises(market, name):
    with pytest.raises(LookAheadError, match="reads the future"):
        check_strategy(LEAKING_STRATEGIES[name], market)


@pytest.fixture(scope="module")
def trade_counts(market):
    """The trades of each causal strategy, from one program that selects among them."""

    def select_strategy(b, p):
        return jnp.stack([strategy(b, PARAMS) for strategy in CAUSAL_STRATEGIES.values()])[p["index"]]

    (backtester,) = build_backtesters(select_strategy, build_markets(market), backtest.Costs(), 1, 0)
    all_sets = (ParameterSets.create_from_params({"index": index}) for index in range(len(CAUSAL_STRATEGIES)))
    return {
        name: backtester.evaluate_sets(x, ["trades"])["trades"]
        for name, x in zip(CAUSAL_STRATEGIES, all_sets, strict=True)
    }


@pytest.mark.parametrize("name", CAUSAL_STRATEGIES)
def test_causal_strategy_passes_and_trades(market, trade_counts, name):
    check_strategy(CAUSAL_STRATEGIES[name], market)
    assert trade_counts[name] > 0


def test_rounding_error_that_breaks_a_tie_is_not_look_ahead(market):
    def follow_centred_close(b, p):
        centred = b.close - b.close.mean()
        return jnp.sign(centred - lag(centred))

    assert backtest.run(follow_centred_close, market.round()).metrics["trades"] > 0


def test_run_raises_for_a_crossover_one_bar_early_on_every_market():
    for seed in range(20):
        bars = backtest.synthetic_bars(1500, seed=seed)
        with pytest.raises(LookAheadError) as caught:
            backtest.run(LEAKING_STRATEGIES["a crossover one bar early"], bars, PARAMS)
        # While the averages are far apart, no single bar can cross them.
        assert 49 <= caught.value.bar < 120
        assert caught.value.time == bars.index[caught.value.bar]


def test_error_names_the_first_bar_when_look_ahead_starts_late(market):
    def look_ahead_from_bar_777(b, p):
        return jnp.where(jnp.arange(len(b)) >= 777, lead_series(b.close) > b.close, trade_cross(b, p))

    with pytest.raises(LookAheadError, match=r"bar 777 \(2017-02-16"):
        check_strategy(look_ahead_from_bar_777, market)


def select_crossover(b, p):
    return lead_series(trade_cross(b, PARAMS)) * -1 if p["kind"] == "leaky" else trade_cross(b, PARAMS)


def follow_shifted_returns(b, p):
    return jnp.sign(jnp.roll(returns(b.close), p["shift"])) * (jnp.arange(len(b)) > 9)


@pytest.mark.parametrize(
    ("strategy", "sets", "space", "batch"),
    [
        (select_crossover, {"kind": ["causal", "leaky"]}, {"kind": Choice(["causal", "leaky"])}, 1),
        (follow_shifted_returns, {"shift": [3, 2, -1, 1, 4, 5, 6, 7]}, {"shift": Int(-1, 4)}, 2),
    ],
)
def test_sweep_and_tune_raise_for_look_ahead_in_one_branch_or_at_one_value(
    market, strategy, sets, space, batch
):
    # The sweep has the metrics and the lane count of the search, so that they share their programs.
    metrics = ["sharpe", "sharpe_error", "trades", "ruined", "total_return"]
    options = {"trials": 6, "folds": 2, "sampler": Random(), "choose": "best", "batch": batch}
    with pytest.raises(LookAheadError):
        backtest.sweep(strategy, market, pd.DataFrame(sets), metrics=metrics)
    with pytest.raises(LookAheadError):
        backtest.tune(strategy, market, space, objective="total_return", **options)


def test_look_ahead_in_a_portfolio_raises(market):
    portfolio = backtest.Portfolio({"a": market, "b": backtest.synthetic_bars(1500).iloc[100:]})
    with pytest.raises(LookAheadError):
        check_strategy(
            lambda b, p: (x := lead_series(returns(b.close))) > x.mean(1, keepdims=True), portfolio
        )


@pytest.mark.slow
def test_search_runs_once_per_winner_and_never_for_a_provably_causal_strategy(market, monkeypatch):
    searches = []
    monkeypatch.setattr(look_ahead, "find_look_ahead", lambda *arguments: searches.append(arguments))
    backtest.run(breakout, market, {"entry": 20, "exit": 10, "atrs": 3.0})
    assert not searches
    backtest.tune(
        lambda b, p: WEIGHTS * (b.close > sma(b.close, p["n"])),
        market,
        {"n": Int(2, 99)},
        trials=12,
        folds=2,
        holdout=0,
        sampler=Random(),
    )
    assert len(searches) == 5  # The first trial, three winners, and the best set of the design.


@pytest.mark.parametrize("lengths", [(600, 1500), (1500, 600)])
def test_causality_proof_on_one_market_does_not_skip_the_check_of_another(market, lengths):
    def look_ahead_on_1500_bars(b, p):
        return (lead_series(b.close) if len(b) == 1500 else b.close) > b.close

    with pytest.raises(backtest.LookAheadError):
        backtest.sweep(
            look_ahead_on_1500_bars, {str(n): market[:n] for n in lengths}, {"x": [1]}, metrics="trades"
        )
