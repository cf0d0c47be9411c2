"""A strategy and the engine as one XLA program: its trace, its inputs, and its compilation for a batch.

`plan_program` traces the strategy. `run_set` joins that trace to the engine for one parameter set, and
`run_batch` compiles and runs `run_set` over many sets.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from cachetools import LRUCache, cached
from cachetools.keys import hashkey
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

from backtest.compute.batching import BatchShape, Devices, ParameterSets
from backtest.engine.account import Fill
from backtest.engine.inputs import CostRates, MarketArrays
from backtest.engine.simulation import Checkpoints, simulate_strategy
from backtest.loops import BLOCK_SIZE, SET_AXIS, get_compiler_options
from backtest.market.market import Market
from backtest.metrics import compute_metrics
from backtest.tracing.cache_keys import compute_digest, is_portable
from backtest.tracing.graph import is_causal, is_equal_except_length
from backtest.tracing.strategy import EvaluatedStrategy, Strategy, TracedStrategy, trace_strategy
from jaxbo.runtime.compilation import get_cache_directory, jit_with_cache, load_or_compile, load_or_export
from jaxbo.runtime.devices import Device, use_device, use_standard_settings

Results = dict[str, Any]  # The engine's results by name.
VALIDITY_RESULTS = ("window", "has_invalid_order")  # Always computed, to detect invalid orders.
TRACE_LOCK = threading.RLock()  # A user's strategy is never called from two threads at once.
_DEVICE_AXIS = "devices"

jax.export.register_namedtuple_serialization(Fill, serialized_name="backtest.Fill")
jax.export.register_namedtuple_serialization(Checkpoints, serialized_name="backtest.Checkpoints")


@contextmanager
def use_engine_settings(device: Device) -> Iterator[None]:
    """Trace and run for `device` in float64. A GPU would otherwise truncate a float32 matrix product."""
    with use_device(device), jax.default_matmul_precision("highest"):
        yield


@dataclass(frozen=True, eq=False)
class Plan:
    """The trace that one branch of a strategy runs as.

    Attributes:
        program: The trace. It has the padded length if `is_causal`, and otherwise the market's own.
        constants: The arrays that the strategy closes over.
        is_causal: Whether the trace proves that the strategy cannot look ahead.
    """

    program: TracedStrategy
    constants: list[Any]
    is_causal: bool

    @cached_property
    def digest(self) -> str:
        """A hash of what the strategy computes, which is equal in every process."""
        return compute_digest(self.program.digest, self.constants)


def get_padded_length(bar_count: int) -> int:
    """Return a whole number of blocks above `bar_count`: one of four sizes per power of two."""
    step = BLOCK_SIZE * max(8, 1 << max((bar_count // BLOCK_SIZE).bit_length() - 3, 0))
    return (bar_count // step + 1) * step


def plan_program(strategy: Strategy, market: Market, sets: ParameterSets, padded_length: int) -> Plan:
    """Trace `strategy`, at `padded_length` if padding provably changes none of its orders.

    Histories of similar length then share one compiled program.
    """
    program, constants = trace_strategy(strategy, market.shape, market.columns, sets.numbers, sets.choices)
    padded = _trace_padded(program, padded_length, strategy, sets, constants)
    return Plan(padded or program, constants, padded is not None)


def retrace_strategy(
    strategy: Strategy, program: TracedStrategy, sets: ParameterSets, bar_count: int
) -> tuple[TracedStrategy, list[Any]]:
    """Return the trace and the constants of `strategy`, of which `program` is a trace, on `bar_count` bars.

    Raises:
        ValueError: The strategy's length is fixed, for example by an array that it closes over.
    """
    shape = (bar_count, *program.shape[1:])
    with TRACE_LOCK:
        return trace_strategy(strategy, shape, program.columns, sets.numbers, sets.choices)


@cached(LRUCache(64), key=lambda program, length, *_: hashkey(program, length))
def _trace_padded(
    program: TracedStrategy, length: int, strategy: Strategy, sets: ParameterSets, constants: list[Any]
) -> TracedStrategy | None:
    try:
        padded, padded_constants = retrace_strategy(strategy, program, sets, length)
    except ValueError:
        return None
    is_equivalent = (
        len(constants) == len(padded_constants)
        and all(map(partial(np.array_equal, equal_nan=True), constants, padded_constants))
        and is_equal_except_length(program.graph, padded.graph, (program.shape[0], length))
    )
    return padded if is_equivalent and is_causal(padded.graph, length) else None


class Inputs(NamedTuple):
    """A program's inputs other than the parameters. Their values can change without a new compilation.

    Attributes:
        constants: The arrays that the strategy closes over.
        columns: The columns that the strategy reads.
        market: The prices and per-bar rates that the engine reads.
        rates: The fee, the slippage and the maintenance margin.
        bars_per_year: The factor that annualises the metrics.
        start: The index of the first bar to trade.
        stop: The index after the last bar to trade. Later rows are padding.
    """

    constants: list[Any]
    columns: dict[str, Array]
    market: MarketArrays
    rates: CostRates
    bars_per_year: float
    start: Any
    stop: Any


def run_set(
    program: TracedStrategy, result_names: tuple[str, ...], lag: int, inputs: Inputs, params: dict[str, Array]
) -> Results:
    """Backtest one parameter set, whose orders fill `lag` opens after their close.

    Call it inside a `vmap` over the axis `SET_AXIS`, or while tracing for one GPU thread. The compiler drops
    every computation that `result_names` do not need.
    """
    strategy = EvaluatedStrategy(program, inputs.constants, inputs.columns, params)
    outcome = simulate_strategy(strategy, inputs.market, inputs.rates, inputs.start, inputs.stop, lag)
    totals = outcome.equity_totals, outcome.trade_totals
    results = compute_metrics(*totals, inputs.stop - inputs.start, inputs.bars_per_year, result_names)
    results |= outcome._asdict() | {"warm_up": strategy.warm_up, "window": strategy.window}
    results |= outcome.record._asdict() if outcome.record else {}
    return {name: results[name] for name in result_names}


@lru_cache(maxsize=64)
def compile_orders(program: TracedStrategy) -> Callable[..., Array]:
    """Return a function from (constants, columns, one set's numbers) to the orders, without the engine.

    The result has the shape (1, order fields, *program.shape).
    """

    def compute_orders(constants: list[Any], columns: dict[str, Array], params: dict[str, Array]) -> Array:
        strategy = EvaluatedStrategy(program, constants, columns, params)
        position, *others = strategy.compute_orders(0, program.shape[0])
        # A stop has no effect on a bar whose target position is zero.
        return jnp.stack([position, *(jnp.where(position != 0, x, 0.0) for x in others if x is not None)])

    return jit_with_cache(jax.vmap(compute_orders, in_axes=(None, None, 0), axis_name=SET_AXIS, axis_size=1))


class BatchSpec(NamedTuple):
    """All that selects a compiled program, apart from the types of its arguments."""

    program: TracedStrategy
    result_names: tuple[str, ...]
    lag: int
    shape: BatchShape

    @classmethod
    def create_from_names(
        cls, program: TracedStrategy, names: Iterable[str], lag: int, shape: BatchShape
    ) -> Self:
        """Return the spec for the results `names` and the `VALIDITY_RESULTS`, in whatever order they are."""
        return cls(program, tuple(sorted({*names, *VALIDITY_RESULTS})), lag, shape)


def run_batch(spec: BatchSpec, inputs: Inputs, numbers: dict[str, np.ndarray], chunk_count: int) -> Results:
    """Return the results of the first `chunk_count` chunks, compiling the program if it is new.

    Each of `numbers` and of the results has a chunk axis and then a lane axis.
    """
    leaves, structure = jax.tree.flatten((inputs, numbers, chunk_count))
    with use_engine_settings(spec.shape.devices[0]):
        signature = structure, tuple(map(jax.typeof, leaves))
        lock, executables = _get_executables(spec)
        with lock:  # Otherwise each thread would compile its own copy.
            if signature not in executables:
                executables[signature] = _compile_batch(spec, signature, leaves)
        return executables[signature](*leaves)


def needs_compilation(spec: BatchSpec) -> bool:
    """Return whether `run_batch` is sure to wait for XLA's compiler, with no cache in memory or on disk."""
    return not (_get_executables(spec)[1] or get_cache_directory())


def replicate_inputs(inputs: Inputs, devices: Devices) -> Inputs:
    """Return `inputs` with a copy on each of `devices`, so that later calls of `run_batch` copy nothing."""
    if len(devices) == 1:
        return inputs
    with use_standard_settings():
        return jax.device_put(inputs, NamedSharding(Mesh(devices, (_DEVICE_AXIS,)), P()))


@lru_cache(maxsize=64)
def _get_executables(spec: BatchSpec) -> tuple[threading.Lock, dict]:
    """Return a lock, and the compiled programs of `spec` by the types of their arguments."""
    return threading.Lock(), {}


def _compile_batch(spec: BatchSpec, signature: tuple, leaves: list) -> Callable[..., Results]:
    def run_flat(*leaves: Any) -> Results:
        return build_batch_function(spec)(*jax.tree.unflatten(signature[0], leaves))

    program, devices, function = spec.program, spec.shape.devices, run_flat
    if len(devices) == 1 and is_portable(program.fingerprint):
        key = compute_digest(program.digest, program.is_for_cpu, spec[1:], signature)
        function = load_or_export("backtest", key, run_flat, *leaves)
    return load_or_compile(jax.jit(function).lower(*leaves), get_compiler_options(), devices)


def build_batch_function(spec: BatchSpec) -> Callable[..., Results]:
    """Return the traceable function of (inputs, numbers, chunk_count) that `run_batch` compiles.

    The chunks run in sequence and reuse one workspace, since page faults on fresh memory cost more than the
    arithmetic. Each device runs its own lanes and waits for no other.
    """
    max_chunks, lane_count, devices = spec.shape
    run_lane, width = partial(run_set, *spec[:3]), lane_count // len(devices)
    run_chunk = jax.jit(jax.vmap(run_lane, in_axes=(None, 0), axis_name=SET_AXIS, axis_size=width))

    def run_chunks(inputs: Inputs, numbers: dict[str, Array], chunk_count: Array) -> Results:
        if max_chunks == 1:
            return jax.tree.map(lambda x: x[None], run_chunk(inputs, jax.tree.map(lambda x: x[0], numbers)))

        def run_or_skip_chunk(chunk: tuple[Array, dict[str, Array]]) -> Results:
            index, params = chunk
            zeros = jax.tree.map(jnp.zeros_like, run_chunk.eval_shape(inputs, params))
            return lax.cond(index < chunk_count, lambda: run_chunk(inputs, params), lambda: zeros)

        # Not a loop up to `chunk_count`: JAX drops unused results from a scan, but not from a while loop.
        return lax.map(run_or_skip_chunk, (jnp.arange(max_chunks), numbers))

    if len(devices) == 1:
        return run_chunks
    mesh, lanes = Mesh(devices, (_DEVICE_AXIS,)), P(None, _DEVICE_AXIS)
    return jax.shard_map(run_chunks, mesh=mesh, in_specs=(P(), lanes, P()), out_specs=lanes, check_vma=False)
