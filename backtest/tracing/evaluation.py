"""Evaluating a strategy's graph one block of bars at a time, and finding its warm-up.

**Blocks.** A strategy is written on full columns, but bars x sets floats would not stay in the cache. So its
last steps, which work row by row, are *deferred* until the engine requests a block. What they read, such as a
prefix sum, is computed in full, and once for all the sets if no parameter enters it. XLA drops what is never
read.

**Warm-up.** A comparison with NaN is false, so a strategy's output does not show its warm-up, but its graph
does. It lasts until each indicator, and each series that the strategy compares, has had a first value.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from backtest import loops
from backtest.tracing.graph import (
    COMPARISONS,
    ELEMENTWISE,
    REDUCTIONS,
    Graph,
    Step,
    Value,
    find_origin,
    is_nan_test,
    is_true_on_nan,
)


class WarmUpSources(NamedTuple):
    """The values of a graph that determine its warm-up.

    Attributes:
        series: The series whose leading NaNs mean "not yet available", as opposed to "does not apply".
        masks: For each indicator input from which a comparison has erased such NaNs, the series behind it.
        columns: The input columns whose NaNs reach `series` untested.
        cross_sections: The values that depend on a reduction across assets. They skip unlisted assets, so
            they wait for the first asset and not the last.
    """

    series: list[Value]
    masks: dict[Value, list[Value]]
    columns: set[Value]
    cross_sections: set[Value]


def find_warm_up_sources(
    graph: Graph, columns: set[Value], length: int, cross_sections: set
) -> WarmUpSources:
    """Return what `graph` waits for, given its input `columns` of `length` bars."""
    user_steps = [step for step in graph.steps if not step.in_indicator]
    tested = {step.inputs[0] for step in user_steps if is_nan_test(step)}
    sparse = _find_sparse_values(graph, columns & tested, graph.find_dependents(columns))
    comparisons = [step for step in user_steps if step.name in COMPARISONS and not is_nan_test(step)]
    candidates = [*graph.indicators, *(x for step in comparisons for x in step.inputs)]
    # A sparse series that is compared must still wait for the series that it is computed from.
    compared = sparse & graph.find_sources(sparse.intersection(candidates))
    producers = (step for step in user_steps if compared.intersection(step.outputs))
    candidates += [x for step in producers for x in step.inputs if not _is_nan(x)]
    series = [x for x in dict.fromkeys(candidates) if x not in sparse and length in x.shape and x.is_float]

    float_readers = (step for step in user_steps if any(x.is_float for x in step.inputs))
    discrete = (x for step in float_readers for x in step.outputs if not x.is_float and length in x.shape)
    masks = {}
    for value in graph.warm_up_masks & graph.find_dependents(discrete):
        sources = graph.find_sources([value])
        if length in value.shape and (upstream := [x for x in series if x in sources]):
            masks[value] = upstream
    return WarmUpSources(series, masks, (columns - tested) & graph.find_sources(series), cross_sections)


def estimate_workspace_bytes(graph: Graph, varying: set[Value]) -> int:
    """Return the approximate memory per parameter set for the `varying` values that cannot be deferred."""
    stored = {x for step in graph.steps if not _is_deferrable(step) for x in (*step.inputs, *step.outputs)}
    return sum(8 * math.prod(value.shape) for value in stored & varying)


class Evaluation:
    """The values of a graph for one parameter set.

    Args:
        graph: The strategy's graph.
        inputs: An array for each of its inputs.
        shape: The shape of the prices: bars, or bars x assets.
        varying: The values that depend on a parameter.
        sources: What determines the warm-up. Each of its `masks` is NaN or 0 until its series have begun,
            so that what was computed from their NaNs is neither summed nor held.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence, shape: tuple, varying: set[Value], sources: WarmUpSources
    ) -> None:
        self._length, self._asset_shape, self._varying = shape[0], shape[1:], varying
        self._arrays = dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.steps:
            outputs = step.apply(list(map(self.get_array, step.inputs)))
            self._arrays.update(zip(step.outputs, outputs, strict=True))
            for value in sources.masks.keys() & step.outputs:
                self._arrays[value] = self._mask_warm_up(value, sources)

    def get_array(self, value: Value) -> Array:
        """Return all the rows of `value`."""
        return self._arrays.get(value, value.constant)

    def compute_rows(self, values: Iterable[Value], first: ArrayLike, size: int) -> list[Array]:
        """Return `size` rows of each of `values`, from row `first`, by running their deferred steps."""

        @cache
        def compute_block(value: Value) -> Array:
            step = value.step
            if (
                step is None
                or not _is_deferrable(step)
                or (value not in self._varying and _has_row_input(step))
            ):
                return loops.slice_rows(jnp.asarray(self.get_array(value)), first, size)
            shape = size, *value.shape[1:]
            if step.name == "dynamic_slice":
                source, offset, *other_offsets = map(self.get_array, step.inputs)
                row = jnp.clip(offset, 0, len(source) - value.shape[0]) + first
                corner = [jnp.asarray(index, int) for index in (row, *other_offsets)]
                return lax.dynamic_slice(source, corner, shape, allow_negative_indices=False)
            arrays = [compute_block(x) if _is_row_input(step, x) else self.get_array(x) for x in step.inputs]
            return step.apply(arrays, **({"shape": shape} if step.name == "broadcast_in_dim" else {}))[0]

        return list(map(compute_block, values))

    def compute_warm_up(self, series: list[Value]) -> Array:
        """Return, for each asset, the first row by which all of `series` have had a value."""
        length, size = self._length, loops.get_block_size(self._length)
        time_major = [x for x in series if x.shape[0] == length]
        others = [self._get_time_major(x) for x in series if x not in time_major]

        def find_first_row(block: Array, offset: Array | int) -> Array:
            row = offset + lax.broadcasted_iota(int, block.shape, 0)
            return jnp.where(jnp.isnan(block), length, row).min(axis=0)

        def is_unfinished(search: tuple[Array, list[Array]]) -> Array:
            offset, rows = search
            is_missing = jnp.array([jnp.any(row == length) for row in rows], bool)
            return (offset < length) & loops.is_true_in_any_set(is_missing)

        def search_block(search: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            offset = jnp.minimum(search[0], length - size)
            pairs = zip(search[1], self.compute_rows(time_major, offset, size), strict=True)
            return offset + size, [jnp.minimum(row, find_first_row(block, offset)) for row, block in pairs]

        rows = [jnp.full(x.shape[1:], length, int) for x in time_major]
        block_count = -(-length // size)
        _, rows = loops.update_while(is_unfinished, search_block, (jnp.array(0, int), rows), block_count)
        latest = jnp.zeros(self._asset_shape, int)
        for row in rows + [find_first_row(array, 0) for array in others]:
            row = row.reshape(-1, *latest.shape).max(0) if self._is_per_asset(row) else row.max()
            latest = jnp.maximum(latest, row)
        return latest

    def _mask_warm_up(self, value: Value, sources: WarmUpSources) -> Array:
        warm_up, time_axis = self.compute_warm_up(sources.masks[value]), value.shape.index(self._length)
        array = self._get_time_major(value)
        if not self._is_per_asset(array[0]):
            warm_up = warm_up.min() if value in sources.cross_sections else warm_up.max()
        is_ready = lax.broadcasted_iota(int, array.shape, 0) >= warm_up
        return jnp.moveaxis(jnp.where(is_ready, array, jnp.nan if value.is_float else 0), 0, time_axis)

    def _get_time_major(self, value: Value) -> Array:
        """Return `value` with time as its first axis. A user's `vmap` puts its own axis first."""
        return jnp.moveaxis(self.get_array(value), value.shape.index(self._length), 0)

    def _is_per_asset(self, row: Array) -> bool:
        return bool(self._asset_shape) and row.shape[-1:] == self._asset_shape


def _is_deferrable(step: Step) -> bool:
    """Return whether rows of the output can be computed from the same rows of the inputs, or from a slice."""
    if step.name in REDUCTIONS:
        return 0 not in step.eqn.params["axes"]
    return step.name in ELEMENTWISE or step.name in ("broadcast_in_dim", "dynamic_slice")


def _is_row_input(step: Step, argument: Value) -> bool:
    """Return whether the rows of `argument` are the output's rows, and not one value broadcast over them."""
    if step.name == "broadcast_in_dim" and 0 not in step.eqn.params["broadcast_dimensions"]:
        return False
    return argument.shape[:1] == step.outputs[0].shape[:1]


def _has_row_input(step: Step) -> bool:
    return step.name == "dynamic_slice" or any(_is_row_input(step, argument) for argument in step.inputs)


def _find_sparse_values(graph: Graph, tested_columns: set[Value], create_from_bars: set[Value]) -> set[Value]:
    """Return series such as `where(entered, level, nan)`. Waiting for their first value would lose trades."""
    sparse = set(tested_columns)
    lagged = {output: call.series for output, call in graph.indicators.items() if call.name == "lag"}
    for step in graph.steps:
        is_select = step.name == "select_n"
        if step.in_indicator:
            sparse.update(x for x in step.outputs if lagged.get(x) in sparse)
        elif is_select and is_nan_test(find_origin(step.inputs[0]).step):
            if (fill_value := step.operands[is_true_on_nan(step.inputs[0])]) in sparse or _is_nan(fill_value):
                sparse.update(step.outputs)
        elif sparse.intersection(step.inputs) or (
            is_select and step.inputs[0] in create_from_bars and any(map(_is_nan, step.operands))
        ):
            sparse.update(x for x in step.outputs if x.is_float)
    return sparse


def _is_nan(value: Value) -> bool:
    constant = find_origin(value).constant
    return constant is not None and bool(np.isnan(constant).all())
