"""Sweeps through generated kernels, against the engine as XLA runs it on the CPU."""

import itertools
import json
from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import backtest
import jaxbo
from backtest import indicators, strategies
from backtest.cli import main
from backtest.compute import estimates, kernels
from backtest.compute.batching import Placement
from jaxbo.runtime.devices import get_cpu
from tests.support.gpu import FakeGpu, load_test_kernel
from tests.support.markets import (
    make_random_script,
    make_stop_parameter_sets,
    read_scripted_orders,
    trade_cross_with_stops,
)

METRICS = ["sharpe", "total_return", "max_drawdown", "trades"]


@pytest.fixture(scope="module")
def cache_entries():
    """The latest `KernelCacheEntry` of each key, so that the tests generate each kernel once."""
    return {}


@pytest.fixture
def gpu(monkeypatch, cache_entries):
    """Send every sweep to a kernel, unless the CPU is requested, and record what is launched."""
    state = SimpleNamespace(devices=(FakeGpu(),), sources=[], launches=[], max_rows=np.inf, error=0.0)

    def load_kernel(kernel, gpus):
        loaded = load_test_kernel(kernel)
        state.sources.append(kernel.source)

        def launch_kernel(rows, inputs, outputs, concurrency):
            if len(rows) > state.max_rows:
                raise MemoryError
            loaded.launch(rows, inputs, outputs, concurrency)
            state.launches.append((len(rows), concurrency))
            outputs[0][:] += state.error

        return [SimpleNamespace(launch=launch_kernel) for _ in gpus]

    @cache
    def get_unverified_entry(*key):
        cache_entries[key] = kernels.KernelCacheEntry(
            cache_entries[key].kernel if key in cache_entries else None
        )
        return cache_entries[key]

    def get_placement():
        return Placement((get_cpu(),), (get_cpu(),) if jax.default_device.value else state.devices)

    monkeypatch.setattr(Placement, "create_from_settings", get_placement)
    monkeypatch.setattr(kernels, "load_kernel", load_kernel)
    monkeypatch.setattr(kernels, "estimate_sweep", lambda *_: estimates.SweepEstimate(9.0, 0.0, 1000))
    monkeypatch.setattr(kernels, "_get_cache_entry", get_unverified_entry)
    return state


def assert_equals_cpu(strategy, bars, sets, **options):
    actual = backtest.sweep(strategy, bars, sets, **options)
    with jax.default_device(get_cpu()):
        expected = backtest.sweep(strategy, bars, sets, **options)
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-12, atol=1e-12)
    return expected


def scale_script(bars, p):
    orders = read_scripted_orders(bars, {})
    stops = {name: p["scale"] * getattr(orders, name) for name in ("stop_loss", "take_profit")}
    return orders._replace(position=p["leverage"] * orders.position, **stops)


@pytest.mark.parametrize(("asset_count", "delay"), [(1, 0), (1, 2), (3, 0), (9, 1)])
def test_every_order_type_cost_and_metric_equals_the_engine(gpu, asset_count, delay):
    random = np.random.default_rng(asset_count + delay + 2)
    frames = {str(n): make_random_script(random, 1 / asset_count) for n in range(asset_count)}
    if asset_count > 1:  # A late listing, and missing bars.
        frames |= {"0": frames["0"].iloc[40:], "1": frames["1"].drop(frames["1"].index[5::7])}
    times = pd.date_range("2015-01-01", periods=600, freq="12h", tz="UTC")
    costs = backtest.Costs(0.002, 0.001, 0.1, pd.Series(random.normal(0, 0.002, 600), times))
    sets = pd.DataFrame({"leverage": np.geomspace(0.2, 40, 100), "scale": random.uniform(0.02, 2, 100)})
    bars = backtest.Portfolio(frames) if asset_count > 1 else frames["0"]
    table = assert_equals_cpu(scale_script, bars, sets, costs=costs, delay=delay)
    assert gpu.launches[-1] == (100, 1)
    assert 0 < table.ruined.sum() < 100
    assert (table[["borrow", "funding", "slippage", "ambiguous_bars"]] != 0).any().all()


def combine_averages(bars, p):
    close, fast, slow = bars.close, p["fast"], p["slow"]
    line, signal, _ = indicators.macd(close, fast, slow)
    entered = indicators.hold(indicators.crossed_above(line, signal), indicators.rsi(close, fast) > 70)
    votes = entered + (indicators.wma(close, fast) > indicators.rolling_sum(close, slow) / slow)
    votes += indicators.sma(indicators.roc(close, fast) > 0, 5) > 0.5
    return backtest.Orders(votes / 3, trailing_stop=p["stop"])


def combine_oscillators(bars, p):
    high, low, close = bars.high, bars.low, bars.close
    band = indicators.bollinger(close, p["slow"], 20 * p["stop"])
    trending = indicators.adx(high, low, p["fast"]) > 25
    position = (close < band.lower) * 0.5 - trending * (
        indicators.stochastic(high, low, close, p["slow"]).k > 60
    )
    return backtest.Orders(position, take_profit=indicators.atr(high, low, close, p["fast"]) / close)


def use_custom_recurrences(bars, p):
    weight = p["target"] * np.linspace(0.5, 1, 1500)  # A closed-over array fixes the length.

    def update_mean(mean, row):
        return (mean + row[1] * (row[0] - mean),) * 2

    smooth = jax.lax.scan(update_mean, bars.close[0], (bars.close, weight))[1]
    return (smooth > (1 - p["stop"]) * jax.lax.cummax(smooth)) * jnp.sign(jnp.diff(smooth, prepend=0.0))


def follow_breakouts(bars, p):
    return strategies.breakout(bars, {"entry": p["slow"], "exit": p["fast"], "atrs": 50 * p["stop"]})


@pytest.mark.parametrize(
    "strategy", [combine_averages, combine_oscillators, use_custom_recurrences, follow_breakouts]
)
def test_indicators_equal_the_engine(gpu, market, strategy):
    table = assert_equals_cpu(strategy, market, make_stop_parameter_sets(100), metrics=METRICS)
    assert gpu.launches[-1] == (100, 1)
    assert table.sharpe.nunique() > 50


def compare_at_ties(bars, p):
    close, window, stretch = bars.close, p["window"], p["stretch"]
    votes = strategies.mean_reversion(bars, p) + strategies.momentum(
        bars, {"lookback": window, "threshold": stretch}
    )
    votes += 1.0 * (close < indicators.bollinger(close, window, stretch).lower) + (
        close > indicators.wma(close, window)
    )
    return votes / 4


def test_ties_on_rounded_prices_trade_as_on_the_cpu(gpu):
    bars = backtest.synthetic_bars(400)[["open", "high", "low", "close"]]
    sets = pd.DataFrame(
        itertools.product(range(3, 60), np.arange(0.5, 3.1, 0.5)), columns=["window", "stretch"]
    )
    assert_equals_cpu(compare_at_ties, (bars / bars.close.iloc[0]).round(2), sets, metrics=METRICS)
    assert gpu.launches[-1] == (len(sets), 1)


def test_cross_sectional_portfolio_equals_the_engine(gpu):
    def rotate_assets(bars, p):
        selected = indicators.rank(indicators.ema(indicators.returns(bars.close), p["slow"])) > 0.6
        return selected / jnp.maximum(selected.sum(axis=1, keepdims=True), 1.0)

    frames = {str(n): backtest.synthetic_bars(400, seed=n).iloc[20 * n :] for n in range(5)}
    table = assert_equals_cpu(
        rotate_assets, backtest.Portfolio(frames), make_stop_parameter_sets(100), metrics=METRICS
    )
    assert gpu.launches[-1] == (100, 1)
    assert table.trades.min() > 10


def test_kernel_is_built_once_and_reads_new_prices_costs_and_constants(gpu, market):
    def look_up_target(bars, p):
        return trade_cross_with_stops(bars, p)._replace(take_profit=targets[p["fast"] % 2])

    for length, fee in ((1500, 0.0), (1203, 0.002)):
        targets = jnp.array([0.05, length / 1e4])
        assert_equals_cpu(
            look_up_target,
            market[-length:],
            make_stop_parameter_sets(70),
            costs=backtest.Costs(fee),
            metrics=METRICS,
        )
    assert len(gpu.sources) == 1
    assert [rows for rows, _ in gpu.launches] == [64, 70, 70]


def test_kernel_that_differs_from_the_cpu_is_never_used(gpu, market):
    gpu.error = 1e-7
    with pytest.warns(UserWarning, match="kernel is not used: sharpe must match the CPU's .* got"):
        assert_equals_cpu(trade_cross_with_stops, market, make_stop_parameter_sets(100), metrics=METRICS)
    assert_equals_cpu(trade_cross_with_stops, market, make_stop_parameter_sets(100), metrics=METRICS)
    assert gpu.launches == [(64, 1)]


def test_out_of_memory_halves_the_chunk_and_then_falls_back_to_the_cpu(gpu, market):
    gpu.max_rows, gpu.devices = 200, (FakeGpu(0), FakeGpu(1))
    assert_equals_cpu(trade_cross_with_stops, market, make_stop_parameter_sets(1200), metrics=METRICS)
    assert [rows for rows, _ in gpu.launches] == [64] * 2 + [150] * 8
    gpu.max_rows = 0
    with pytest.warns(UserWarning, match="too little free memory"):
        assert_equals_cpu(trade_cross_with_stops, market, make_stop_parameter_sets(1200), metrics=METRICS)
    gpu.max_rows = np.inf
    assert_equals_cpu(trade_cross_with_stops, market, make_stop_parameter_sets(1200), metrics=METRICS)
    assert gpu.launches[-1] == (600, 1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("stop", -0.1, "negative stop"),
        ("fast", 2.5, "integer number of bars"),
        ("slow", np.nan, "'slow' is NaN"),
    ],
)
def test_invalid_set_outside_the_verified_sample_raises_as_on_the_cpu(gpu, market, name, value, message):
    sets = make_stop_parameter_sets(500).astype({name: float})
    sets.loc[1, name] = value
    with pytest.raises(ValueError, match=message):
        backtest.sweep(trade_cross_with_stops, market, sets, metrics=METRICS)


@pytest.mark.filterwarnings("error")
def test_strategy_that_cannot_be_generated_falls_back_to_xla(gpu, market):
    def take_median(bars, p):
        averages = [indicators.sma(bars.close, n) for n in (p["fast"], p["slow"], 100)]
        return bars.close > jnp.sort(jnp.stack(averages, axis=1), axis=1)[:, 1]

    assert_equals_cpu(take_median, market, make_stop_parameter_sets(10), metrics=METRICS)
    assert_equals_cpu(
        lambda b, p: b.close > p["fast"], market, make_stop_parameter_sets(10), metrics=[np.std]
    )
    assert not gpu.launches


def test_look_ahead_raises_on_the_gpu(gpu, market):
    def read_next_bar(bars, p):
        return jnp.roll(indicators.ema(bars.close, p["fast"]), -1) > bars.close

    with pytest.raises(backtest.LookAheadError):
        backtest.sweep(read_next_bar, market, make_stop_parameter_sets(10), metrics="total_return")
    assert gpu.launches


def test_markets_and_folds_share_the_gpu_and_tune_as_on_the_cpu(gpu, market, monkeypatch):
    def run_tune():
        markets = {"a": market, "b": backtest.synthetic_bars(1500, seed=8).iloc[100:]}
        options = {"sampler": jaxbo.Random(), "trials": 40, "batch": 40, "choose": "best"}
        return backtest.tune(strategies.sma_cross, markets, folds=2, windows=2, **options)

    for module in ("runs.scoring", "tuning.scoring"):
        monkeypatch.setattr(f"backtest.{module}.count_cores", lambda: 16)
    actual = run_tune()
    assert gpu.launches.count((40, 3 * 2)) >= 3 * 2 * 2
    with jax.default_device(get_cpu()):
        pd.testing.assert_frame_equal(actual.walk_forward, run_tune().walk_forward, rtol=1e-12)


def test_short_sweeps_stay_on_the_cpu_until_forgone_savings_exceed_the_build_time(gpu, market, monkeypatch):
    monkeypatch.setattr(kernels, "estimate_sweep", lambda *_: estimates.SweepEstimate(0.4, 0.0, 1000))
    used_gpu = []
    for _ in range(4):
        backtest.sweep(trade_cross_with_stops, market, make_stop_parameter_sets(10), metrics=METRICS)
        used_gpu.append(bool(gpu.launches))
        gpu.launches.clear()
    assert used_gpu == [False, False, True, True]


def test_devices_command_explains_the_placement_and_times_a_sweep(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that it is restored afterwards.
    monkeypatch.setattr("backtest.cli.devices.list_gpus", tuple)
    monkeypatch.setattr("backtest.cli.devices._TIMED_BAR_COUNT", 1500)
    monkeypatch.setattr(estimates, "count_cores", lambda: 16)
    report = json.loads(CliRunner().invoke(main, "devices --json", catch_exceptions=False).stdout)
    sweeps = {row["work"]: row["device"] for row in report["placement"] if row["work"].startswith("sweep")}
    assert sweeps["sweep, 100 sets on 1,000,000 bars"] == "CPU"
    assert sweeps["sweep, 100,000 sets on 100,000 bars"] == "GPU 0"
    assert [(row["device"], row["difference"]) for row in report["timings"]] == [("CPU", 0)]


@pytest.mark.parametrize("compute_capability", ["8.0", "8.9", "9.0", "12.0"])
def test_kernel_compiles_for_each_gpu_generation_without_spills(gpu, market, compute_capability):
    cuda = pytest.importorskip("backtest.codegen.cuda")
    backtest.sweep(trade_cross_with_stops, market, make_stop_parameter_sets(10), metrics=METRICS)
    binary = cuda.compile_kernel(gpu.sources[0], compute_capability)
    assert binary.cubin.startswith(b"\x7fELF")
    assert 32 < binary.register_count <= 128
    assert (binary.spilled_bytes, binary.stack_bytes) == (0, 0)
