"""The compiled program: its structure on a CPU and on a GPU, and its entries in the export cache."""

import math
import random
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.custom_batching import custom_vmap
from jax.experimental import serialize_executable
from jax.experimental.xla_metadata import set_xla_metadata

import backtest
from backtest import indicators, loops
from backtest.compute import programs
from backtest.compute.batching import BatchShape
from backtest.runs import backtester
from backtest.tracing.cache_keys import compute_digest, compute_fingerprint, is_portable
from jaxbo.runtime import compilation
from tests.support.markets import FREE, make_bars, make_stop_parameter_sets, trade_cross


@pytest.fixture
def empty_memory_cache(monkeypatch):
    """Forget each compiled program after its call, as a new process would."""
    monkeypatch.setattr(programs, "_get_executables", programs._get_executables.__wrapped__)


@pytest.fixture
def compile_sweep(market, monkeypatch, empty_memory_cache):
    """A function from `metrics` to the newly compiled executable of a sweep."""
    executables, compile_batch = [], programs._compile_batch
    monkeypatch.setattr(
        programs, "_compile_batch", lambda *x: executables.append(compile_batch(*x)) or executables[-1]
    )

    def get_executable(metrics):
        size = random.random()  # It avoids the disk cache, whose executables cannot be serialised.
        backtest.sweep(lambda b, p: size * (b.close > b.open), market, {"label": 1}, metrics=metrics)
        return executables[-1]

    return get_executable


def is_loop_one_native_function(executable):
    """Return whether the machine code has a kernel symbol for a call.

    Any tag keeps that call in the HLO text, but XLA emits one kernel for it only if it knows the tag.
    From JAX 0.12, XLA adds tagged calls of its own, and the symbol belongs to one of those.
    """
    call_names = re.findall(r"%(\S+) = .* call\(", executable.as_text())
    machine_code = serialize_executable.serialize(executable)[0]
    return any(f"{name}_kernel".encode() in machine_code for name in call_names)


def test_loop_compiles_to_one_native_function_of_only_the_requested_metrics(compile_sweep):
    one_metric, all_metrics = executables = compile_sweep(["total_return"]), compile_sweep(None)
    assert all('xla_cpu_small_call="true"' in executable.as_text() for executable in executables)
    assert all(map(is_loop_one_native_function, executables))
    assert len(one_metric.as_text()) < 0.7 * len(all_metrics.as_text())


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="XLA emits the same kernel with any tag")
def test_loop_with_an_unknown_tag_is_not_one_native_function(compile_sweep, monkeypatch):
    monkeypatch.setattr(
        loops, "set_xla_metadata", lambda x, **_: set_xla_metadata(x, unknown="true", inlineable="false")
    )
    assert not is_loop_one_native_function(compile_sweep(["total_return"]))


def test_gpu_program_has_no_cpu_tag_branch_or_while_loop_and_equals_the_cpu(market, monkeypatch):
    def filter_crossover(bars, p):
        float32_product = jnp.ones(2, jnp.float32) @ jnp.full(2, 0.5, jnp.float32)
        position = float32_product * trade_cross(bars, p) * (indicators.rsi(bars.close, p["fast"]) < 80)
        return backtest.Orders(position, p["stop"], p["target"], trailing_stop=0.04, max_bars=20)

    def record_program(spec, *arguments):
        with programs.use_engine_settings(spec.shape.devices[0]):
            traced = jax.jit(programs.build_batch_function(spec)).trace(*arguments)
            texts.extend([str(traced.jaxpr), traced.lower(lowering_platforms=("cuda",)).as_text()])
        return programs.run_batch(spec, *arguments)

    costs = backtest.Costs(0.001, borrow=0.05)
    run_sweep = partial(backtest.sweep, filter_crossover, market, make_stop_parameter_sets(40), costs=costs)
    texts, expected, shape = [], run_sweep(), BatchShape(1, 64, tuple(jax.local_devices()[:1]))
    monkeypatch.setattr(loops, "get_default_platform", lambda: "gpu")
    monkeypatch.setattr(programs, "build_batch_function", cache(programs.build_batch_function))  # Trace once.
    monkeypatch.setattr(backtester, "schedule_jobs", lambda *_: (shape, [np.arange(40)]))
    monkeypatch.setattr(backtester, "run_batch", record_program)
    pd.testing.assert_frame_equal(run_sweep(), expected, rtol=1e-9)
    jaxpr, stablehlo = texts
    assert not re.search(r"xla_cpu|custom_call|stablehlo\.(case|if)", stablehlo)
    assert not re.search(r"\b(while|cond)\[", jaxpr)
    assert set(re.findall(r"precision = \[(\w+)", stablehlo)) == {"HIGHEST"}
    assert loops.get_compiler_options() == {}


@pytest.fixture
def sweep_size(monkeypatch, empty_memory_cache):
    """A function from a position size to its return as the price doubles, and whether it was traced."""
    specs, build_function = [], programs.build_batch_function
    monkeypatch.setattr(programs, "build_batch_function", lambda x: specs.append(x) or build_function(x))
    monkeypatch.setattr(compilation, "IMPORT_TIME", math.inf)

    def run_sweep(get_size):
        def hold_size(bars, p):
            return get_size(p["x"]) + 0 * bars.close

        specs.clear()
        table = backtest.sweep(hold_size, make_bars(1, 1, 2), {"x": [1]}, costs=FREE, metrics="total_return")
        return table.total_return.item(), bool(specs)

    return run_sweep


def test_exported_program_is_reused_until_the_strategy_or_the_source_changes(sweep_size, monkeypatch):
    def make_weighted_sum(weights):
        return jax.jit(lambda x: x * jnp.sum(np.array(weights)))

    assert sweep_size(make_weighted_sum([0.125, 0.25]))[0] == 0.375
    assert sweep_size(make_weighted_sum([0.125, 0.25])) == (0.375, False)
    assert sweep_size(make_weighted_sum([0.125, 0.5]))[0] == 0.625
    monkeypatch.setattr(compilation, "IMPORT_TIME", 0.0)  # The source files are newer than the process.
    assert sweep_size(make_weighted_sum([0.125, 0.25])) == (0.375, True)


def test_random_keys_inside_jit_get_distinct_cache_entries(sweep_size):
    for key in map(jax.random.key, (0, 1)):
        draw_size = jax.jit(lambda x, key=key: x * jax.random.uniform(key, dtype=jnp.float32))
        assert sweep_size(draw_size)[0] == pytest.approx(float(draw_size(1)))


def test_jax_setting_inside_the_strategy_changes_its_fingerprint():
    def trace_random_bits(partitionable):
        with jax.threefry_partitionable(partitionable):
            return jax.make_jaxpr(lambda key: jax.random.bits(key, (4,)))(jax.random.key(0)).jaxpr

    assert compute_digest(compute_fingerprint(trace_random_bits(True))) == compute_digest(
        compute_fingerprint(trace_random_bits(True))
    )
    assert compute_digest(compute_fingerprint(trace_random_bits(True))) != compute_digest(
        compute_fingerprint(trace_random_bits(False))
    )


def test_trace_with_python_callables_is_not_exportable():
    def is_exportable(function):
        return is_portable(compute_fingerprint(jax.make_jaxpr(function)(np.ones(300)).jaxpr))

    (batched := custom_vmap(jnp.negative)).def_vmap(lambda size, axes, x: (-x, True))
    callback = partial(jax.pure_callback, np.negative, jax.ShapeDtypeStruct((300,), np.float32))
    solver = partial(jax.lax.custom_linear_solve, jnp.negative, solve=lambda _, x: -x)
    assert not any(map(is_exportable, (batched, callback, solver)))
    assert is_exportable(
        lambda x: (
            indicators.ema(x, 5) + indicators.rolling_std(x, 9) + indicators.rolling_max(x, 3) + jnp.sort(x)
        )
    )
