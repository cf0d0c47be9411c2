"""Tracing a strategy function, and evaluating the trace for one parameter set.

`trace_strategy` gives a `TracedStrategy`, which is hashable, so compiled code is looked up by it. Inside that
code, an `EvaluatedStrategy` supplies the engine with orders.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cachetools import LRUCache, cached
from jax import Array
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from backtest.bars import PRICES, Bars
from backtest.indicators.marking import trace_context
from backtest.loops import get_target
from backtest.orders import UPPER_LIMITS, Orders, Unchecked, is_bar_count
from backtest.tracing.cache_keys import compute_digest, compute_fingerprint, compute_purity_key
from backtest.tracing.cross_section import MaskedReduction, find_unmasked_operations, mask_missing_assets
from backtest.tracing.errors import StrategyError, explain_error
from backtest.tracing.evaluation import (
    Evaluation,
    WarmUpSources,
    estimate_workspace_bytes,
    find_warm_up_sources,
)
from backtest.tracing.graph import Graph, Value
from backtest.tracing.units import OrderUnits, infer_order_units, is_within_one

Strategy = Callable[[Any, Any], Any]
"""A function of `(bars, params)` that returns the target position after each close, or `Orders`."""
_JitWrapper = type(jax.jit(abs))


@dataclass(frozen=True)
class TracedStrategy:
    """What a strategy computes, and what follows from its graph. Equal instances share their compiled code.

    Attributes:
        fingerprint: The identity of `jaxpr`.
        shape: The shape of each column: bars, or bars x assets.
        columns: The names of the columns.
        params: The names of the numeric parameters.
        order_fields: The fields of `Orders` that the strategy sets.
        unchecked_fields: Those of them that are marked as `Unchecked`.
        is_for_cpu: Whether its indicators' loops are specialised for a CPU.
        jaxpr: A function from the closed-over arrays, the `columns` and the `params` to the `order_fields`.
    """

    fingerprint: Hashable = field(repr=False)
    shape: tuple[int, ...]
    columns: tuple[str, ...]
    params: tuple[str, ...]
    order_fields: tuple[str, ...]
    unchecked_fields: tuple[str, ...]
    is_for_cpu: bool
    jaxpr: Jaxpr = field(compare=False, repr=False)

    @cached_property
    def digest(self) -> str:
        """A hash that is the same in every process and on every device."""
        names = self.columns, self.params, self.order_fields, self.unchecked_fields
        return compute_digest(self.fingerprint, self.shape, *names)

    @cached_property
    def graph(self) -> Graph:
        """The flattened trace. In a portfolio, its reductions across assets skip the unlisted ones."""
        graph = Graph(self.jaxpr)
        if len(self.shape) == 2:
            mask_missing_assets(graph, graph.inputs[len(self.jaxpr.constvars) + self.columns.index("close")])
        return graph

    @cached_property
    def column_inputs(self) -> dict[str, Value]:
        """The graph's input for each column that the strategy reads."""
        inputs = zip(self.columns, self.graph.inputs[len(self.jaxpr.constvars) :], strict=False)
        return {name: value for name, value in inputs if value in self.graph.live_values}

    @cached_property
    def param_inputs(self) -> dict[str, Value]:
        """The graph's input for each parameter."""
        return dict(zip(reversed(self.params), reversed(self.graph.inputs), strict=False))

    @cached_property
    def outputs(self) -> dict[str, Value]:
        """The graph's output for each of the `order_fields`."""
        return dict(zip(self.order_fields, self.graph.outputs, strict=True))

    @cached_property
    def position_params(self) -> list[str]:
        """The parameters that the position depends on."""
        sources = self.graph.find_sources([self.outputs["position"]])
        return [name for name in self.params if self.param_inputs[name] in sources]

    @cached_property
    def used_params(self) -> list[str]:
        """The numeric parameters that affect the orders."""
        return [name for name in self.params if name not in self.unused_params]

    @cached_property
    def unused_params(self) -> list[str]:
        """The parameters that no order depends on."""
        return [name for name in self.params if self.param_inputs[name] not in self.graph.live_values]

    @cached_property
    def varying_values(self) -> set[Value]:
        """The values that depend on a parameter."""
        return self.graph.find_dependents(self.param_inputs.values())

    @cached_property
    def workspace_bytes(self) -> int:
        """The approximate memory per parameter set for the values that are stored in full."""
        return estimate_workspace_bytes(self.graph, self.varying_values)

    @cached_property
    def warm_up_sources(self) -> WarmUpSources:
        """The values that determine the warm-up."""
        reductions = (step.outputs[0] for step in self.graph.steps if isinstance(step, MaskedReduction))
        columns, cross_sections = set(self.column_inputs.values()), self.graph.find_dependents(reductions)
        return find_warm_up_sources(self.graph, columns, self.shape[0], cross_sections)

    @cached_property
    def warm_up_columns(self) -> list[str]:
        """The user's own columns whose leading NaNs count as warm-up."""
        columns = self.warm_up_sources.columns
        return [name for name, x in self.column_inputs.items() if x in columns and name not in PRICES]

    @cached_property
    def unmasked_operations(self) -> list[str]:
        """Descriptions of the operations across assets that cannot skip an unlisted asset."""
        columns = self.column_inputs.values()
        return find_unmasked_operations(self.graph, columns, self.shape) if len(self.shape) == 2 else []

    @cached_property
    def is_unlevered(self) -> bool:
        """Whether the position is in one market, and is proved to stay within [-1, 1]."""
        return len(self.shape) == 1 and is_within_one(self.outputs["position"])

    @cached_property
    def units(self) -> OrderUnits:
        """The units of the position and the stops, except those that are `Unchecked`."""
        names = UPPER_LIMITS.keys() - self.unchecked_fields
        fields = {name: x for name, x in self.outputs.items() if name in names}
        return infer_order_units(self.graph, fields, self.column_inputs, self.param_inputs.values())

    @cached_property
    def unbounded_fields(self) -> tuple[str, ...]:
        """The fields whose range is not checked: the `unchecked_fields`, and fractions by construction."""
        fractions = (name for name, product in self.units.stop_products.items() if product.is_fraction)
        return *self.unchecked_fields, *fractions

    def get_stop_params(self, stop: str) -> list[str]:
        """Return the parameters that are factors of `stop`, one of `units.stop_products`."""
        return [name for name, x in self.param_inputs.items() if x in self.units.stop_products[stop].params]


class EvaluatedStrategy:
    """The orders of one parameter set, flat through the warm-up. Build it inside a `vmap` over `SET_AXIS`.

    Args:
        traced: The strategy.
        constants: The arrays that it closes over.
        columns: The columns that it reads, by name.
        params: Its numeric parameters, by name.

    Attributes:
        warm_up: For each asset, the first bar whose close may decide a position.
        window: An indicator's window that is not a positive integer, or 1 if all of them are valid.
        scalar_fields: The fields of the orders that are the same on every bar.
    """

    def __init__(
        self, traced: TracedStrategy, constants: Sequence, columns: Mapping, params: Mapping
    ) -> None:
        inputs = [*constants, *map(columns.get, traced.columns), *(params[name] for name in traced.params)]
        sources = traced.warm_up_sources
        evaluation = Evaluation(traced.graph, inputs, traced.shape, traced.varying_values, sources)
        self.traced, self._evaluation = traced, evaluation
        self.warm_up = evaluation.compute_warm_up(sources.series)
        arrays = [jnp.ravel(evaluation.get_array(call.window)) for call in traced.graph.indicators.values()]
        windows = jnp.concatenate([jnp.ones(1), *arrays])
        self.window = windows[jnp.argmin(is_bar_count(windows))]
        scalars = {name: evaluation.get_array(x) for name, x in traced.outputs.items() if not x.shape}
        self.scalar_fields = {name: jnp.asarray(scalar, float) for name, scalar in scalars.items()}

    def compute_rows(self, first: ArrayLike, size: int) -> dict[str, Array]:
        """Return the fields that are not `scalar_fields`, for `size` bars from bar `first`."""
        outputs = {name: value for name, value in self.traced.outputs.items() if value.shape}
        blocks = self._evaluation.compute_rows(outputs.values(), first, size)
        rows = {name: block.astype(float) for name, block in zip(outputs, blocks, strict=True)}
        position, index = rows["position"], (first + jnp.arange(size)).reshape(-1, *[1] * self.warm_up.ndim)
        return rows | {"position": jnp.where((index >= self.warm_up) & ~jnp.isnan(position), position, 0.0)}

    def compute_orders(self, first: ArrayLike, size: int) -> Orders:
        """Return the orders of `size` bars from bar `first`."""
        return Orders(**self.scalar_fields, **self.compute_rows(first, size))


def trace_strategy(
    strategy: Strategy,
    shape: tuple[int, ...],
    columns: Sequence[str],
    numbers: Mapping[str, np.ndarray],
    choices: Mapping[str, Any],
) -> tuple[TracedStrategy, list[Any]]:
    """Return the trace of `strategy` and the arrays that it closes over.

    The strategy is called again unless all that it can read is known to be unchanged.

    Args:
        strategy: The user's function.
        shape: The shape of each column: bars, or bars x assets.
        columns: The names of the columns.
        numbers: The numeric parameters, with one row per parameter set. Only their types are used.
        choices: The other parameters, which are constants of the trace.
    """
    if not callable(strategy):
        raise ValueError(f"strategy must be a function of (bars, params), got {strategy!r}")
    # A jitted function could not take a choice such as a string.
    strategy = inspect.unwrap(strategy, stop=lambda function: not isinstance(function, _JitWrapper))
    types = tuple((name, rows.shape[1:], rows.dtype) for name, rows in numbers.items())
    purity_key = compute_purity_key(strategy, tuple(choices.items()))
    key = purity_key, shape, tuple(columns), tuple(map(type, columns)), types, get_target()
    get_trace = _trace_function.__wrapped__ if purity_key is None else _trace_function
    return get_trace(key, strategy, shape, columns, numbers, choices)


@cached(LRUCache(64), key=lambda cache_key, *_: cache_key, lock=Lock())
def _trace_function(
    cache_key: Hashable,
    strategy: Strategy,
    shape: tuple,
    columns: Sequence[str],
    numbers: Mapping,
    choices: Mapping,
) -> tuple[TracedStrategy, list[Any]]:
    order_fields: list[str] = []
    unchecked_fields: list[str] = []

    def call_strategy(*inputs: Array) -> list[Array]:
        params = {**dict(zip(numbers, inputs[len(columns) :], strict=True)), **choices}
        try:
            result = strategy(Bars.create_from_floats(dict(zip(columns, inputs, strict=False))), params)
        except Exception as error:
            raise explain_error(error, params) from error
        fields = (result if isinstance(result, Orders) else Orders(result))._asdict()
        unchecked_fields.extend(name for name, value in fields.items() if isinstance(value, Unchecked))
        fields |= {name: fields[name].value for name in unchecked_fields}
        order_fields.extend(name for name, value in fields.items() if value is not None or name == "position")
        return [_convert_field(name, fields[name], shape, strategy) for name in order_fields]

    inputs = [jax.ShapeDtypeStruct(shape, float)] * len(columns)
    inputs += [jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for rows in numbers.values()]
    with trace_context(
        object()
    ):  # Or JAX would reuse old traces of the user's own loops and jitted functions.
        closed = jax.make_jaxpr(call_strategy)(*inputs)
    names = tuple(columns), tuple(numbers), tuple(order_fields), tuple(unchecked_fields)
    is_for_cpu = get_target() == "cpu"
    traced = TracedStrategy(compute_fingerprint(closed.jaxpr), shape, *names, is_for_cpu, closed.jaxpr)
    return traced, list(closed.consts)


def _convert_field(name: str, value: Any, shape: tuple[int, ...], strategy: Strategy) -> Array:
    """Return the `value` of a field of `Orders` as an array with one row per bar, or as a scalar."""
    try:
        array = value if isinstance(value, Array) else jnp.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None and name != "position":
        raise StrategyError(
            f"{name} must be a number (0.05 is 5%) or an array with one per bar, got {value!r:.40}"
        )
    if array is None or array.shape not in ([shape] if name == "position" else [shape, shape[:1], ()]):
        code = getattr(strategy, "__code__", None)
        location = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
        received = repr(value)[:40] if array is None else f"shape {array.shape}"
        raise StrategyError(
            f"{location}strategy must return a {name} for every bar, with the shape of bars.close, {shape}, "
            f"got {received}; return a full-length array, or backtest.Orders(position, ...)"
        )
    return array[:, None] if 0 < array.ndim < len(shape) else array
