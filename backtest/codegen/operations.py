"""JAX's array primitives, as rules that map an index of the result to indices of the operands.

A rule takes the result's shape and dtype, the operands, and the primitive's parameters.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from jax import lax

from backtest.codegen.arrays import (
    MAX_STORED_AXIS,
    Buffer,
    Index,
    LazyArray,
    fill_array,
    flatten_index,
    merge_index,
)
from backtest.codegen.scalars import ELEMENTWISE, apply_primitive, compute_index
from backtest.codegen.writer import BOOL, Scalar, UnsupportedError, Writer, get_dtype_bounds, make_literal

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_DIVISION_COST = 8
_MAX_LONG_PIECES = 3  # In one concatenation. Each is computed again at every read.


def apply_operation(
    writer: Writer, name: str, results: Sequence[Any], operands: Sequence[LazyArray], params: dict[str, Any]
) -> list[LazyArray]:
    """Return the outputs of the primitive `name`. `results` have their `shape` and `dtype`."""
    if name in ELEMENTWISE:
        return [_map_elements(name, results[0], operands, params)]
    if name in ("copy", "stop_gradient", "optimization_barrier"):
        return list(operands)
    if name == "iota":
        return [_make_iota(writer, results[0], params["dimension"])]
    if name in ("split", "unstack"):
        return _translate_split(results, operands[0], params["axis"], params.get("sizes"))
    if name not in _RULES:
        raise UnsupportedError(f"the strategy applies {name} to values that depend on a parameter")
    (result,) = results
    cost = sum(operand.cost for operand in operands)
    if name.startswith(("reduce_", "arg", "dot_general")):
        term_count = operands[0].size // max(result.size, 1)
        if (
            min(term_count, max(result.shape, default=0)) > MAX_STORED_AXIS
        ):  # Each read would repeat the loop.
            raise UnsupportedError(
                f"the strategy applies {name} over {term_count} elements for each of many positions"
            )
        cost = (cost + 1) * term_count
    compute_element = partial(_RULES[name], writer, result, *operands, **params)
    return [
        LazyArray(
            writer, result.shape, result.dtype, lambda index: compute_element(index=index), writer.scope, cost
        )
    ]


def get_identity(combiner: str, dtype: np.dtype) -> Scalar:
    """Return the value that the binary primitive `combiner` leaves its other operand unchanged with."""
    low, high = get_dtype_bounds(dtype) or (-np.inf, np.inf)
    return make_literal({"add": 0, "mul": 1, "max": low, "min": high, "and": -1, "or": 0}[combiner], dtype)


def fold_elements(
    writer: Writer,
    shape: Sequence[int],
    initial: Sequence[Scalar],
    update_total: Callable[..., Sequence[Scalar]],
) -> list[Scalar]:
    """Return the accumulators after `update(index, *accumulators)` at every index of `shape`."""
    buffers = [Buffer.allocate(writer, (), scalar.dtype) for scalar in initial]

    def store_total(scalars: Sequence[Scalar]) -> None:
        for buffer, scalar in zip(buffers, scalars, strict=True):
            buffer.store(fill_array(writer, (), scalar))

    store_total(initial)
    with writer.open_loops(shape) as index:
        store_total(update_total(index, *(buffer.read().get_scalar() for buffer in buffers)))
    return [buffer.read().get_scalar() for buffer in buffers]


def _map_elements(name: str, result: Any, operands: Sequence[LazyArray], params: dict[str, Any]) -> LazyArray:
    writer = operands[0].writer

    def compute_element(index: Index) -> Scalar:
        elements = [operand[index if operand.shape else ()] for operand in operands]
        element = apply_primitive(writer, name, *elements, **params)
        if element.dtype != result.dtype:
            raise UnsupportedError(f"the strategy applies {name} with a result of type {result.dtype}")
        return element

    cost = sum(operand.cost for operand in operands) + (_DIVISION_COST if name in ("div", "sqrt") else 1)
    return LazyArray(writer, result.shape, result.dtype, compute_element, writer.scope, cost)


def _make_iota(writer: Writer, result: Any, axis: int) -> LazyArray:
    def compute_element(index: Index) -> Scalar:
        return apply_primitive(writer, "convert_element_type", index[axis], new_dtype=result.dtype)

    return LazyArray(writer, result.shape, result.dtype, compute_element, writer.scope)


def _translate_split(
    results: Sequence[Any], operand: LazyArray, axis: int, sizes: Sequence[int] | None
) -> list[LazyArray]:
    """`split` into pieces of `sizes`, or without them `unstack`, which drops the axis."""

    def read_piece(start: int, index: Index) -> Scalar:
        if sizes is None:
            return operand[merge_index([axis], [make_literal(start)], index)]
        return operand[_replace_axis(index, axis, compute_index(operand.writer, "add", index[axis], start))]

    starts = range(len(results)) if sizes is None else accumulate(sizes, initial=0)
    return [
        operand.derive(x.shape, partial(read_piece, start)) for x, start in zip(results, starts, strict=False)
    ]


def _replace_axis(index: Index, axis: int, position: Scalar) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def _clamp_index(writer: Writer, position: Scalar, highest: int) -> Scalar:
    return compute_index(writer, "clamp", 0, position, highest)


def _translate_broadcast(
    writer: Writer,
    result: Any,
    operand: LazyArray,
    *,
    index: Index,
    broadcast_dimensions: Sequence[int],
    **_: Any,
) -> Scalar:
    return operand[[index[axis] for axis in broadcast_dimensions]]


def _translate_transpose(
    writer: Writer, result: Any, operand: LazyArray, *, index: Index, permutation: Sequence[int]
) -> Scalar:
    return operand[merge_index(permutation, index, ())]


def _translate_reverse(
    writer: Writer, result: Any, operand: LazyArray, *, index: Index, dimensions: Sequence[int]
) -> Scalar:
    for axis in dimensions:
        index = _replace_axis(index, axis, compute_index(writer, "sub", operand.shape[axis] - 1, index[axis]))
    return operand[index]


def _translate_tile(writer: Writer, result: Any, operand: LazyArray, *, index: Index, **_: Any) -> Scalar:
    return operand[[compute_index(writer, "rem", *pair) for pair in zip(index, operand.shape, strict=True)]]


def _translate_squeeze(
    writer: Writer, result: Any, operand: LazyArray, *, index: Index, dimensions: Sequence[int]
) -> Scalar:
    return operand[merge_index(dimensions, [make_literal(0)] * len(dimensions), index)]


def _translate_reshape(
    writer: Writer, result: Any, operand: LazyArray, *, index: Index, dimensions: Any, **_: Any
) -> Scalar:
    if dimensions is not None:
        raise UnsupportedError("the strategy reshapes in column-major order")
    # Leading axes that keep their length keep their index, and so stay out of the loops over the others.
    pairs = list(zip(result.shape, operand.shape, strict=False))
    common_axis_count = next((axis for axis, (new, old) in enumerate(pairs) if new != old), len(pairs))
    offset = flatten_index(writer, index[common_axis_count:], result.shape[common_axis_count:])
    positions = []
    for length in reversed(operand.shape[common_axis_count:]):
        positions.append(compute_index(writer, "rem", offset, length))
        offset = compute_index(writer, "div", offset, length)
    return operand[[*index[:common_axis_count], *reversed(positions)]]


def _translate_slice(
    writer: Writer,
    result: Any,
    operand: LazyArray,
    *,
    index: Index,
    start_indices: Any,
    strides: Any,
    **_: Any,
) -> Scalar:
    steps = (
        compute_index(writer, "mul", *pair) for pair in zip(index, strides or [1] * len(index), strict=True)
    )
    return operand[[compute_index(writer, "add", *pair) for pair in zip(steps, start_indices, strict=True)]]


def _read_window(
    operand: LazyArray, starts: Sequence[Scalar], sizes: Sequence[int], offsets: Index
) -> Scalar:
    """Read at `offsets` in the window of `sizes` at `starts`, which moves to fit inside the operand."""
    writer, axes = operand.writer, zip(starts, sizes, operand.shape, strict=True)
    corner = [_clamp_index(writer, start, length - size) for start, size, length in axes]
    return operand[[compute_index(writer, "add", *pair) for pair in zip(corner, offsets, strict=True)]]


def _slice_dynamically(
    writer: Writer, result: Any, operand: LazyArray, *starts: LazyArray, index: Index, **_: Any
) -> Scalar:
    return _read_window(operand, [start.get_scalar() for start in starts], result.shape, index)


def _translate_gather(
    writer: Writer,
    result: Any,
    operand: LazyArray,
    indices: LazyArray,
    *,
    index: Index,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Scalar:
    """Translate `gather`, as https://openxla.org/stablehlo/spec#gather defines it."""
    numbers, zero = dimension_numbers, make_literal(0)
    batch = [position for axis, position in enumerate(index) if axis not in numbers.offset_dims]
    starts = {axis: indices[[*batch, make_literal(k)]] for k, axis in enumerate(numbers.start_index_map)}
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: batch[other] for axis, other in paired}
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    offsets = merge_index(dropped, [zero] * len(dropped), [index[axis] for axis in numbers.offset_dims])
    corner = [starts.get(axis, zero) for axis in range(len(operand.shape))]
    element = _read_window(operand, corner, slice_sizes, offsets)
    for axis, start in starts.items() if mode == lax.GatherScatterMode.FILL_OR_DROP else ():
        clamped = _clamp_index(writer, start, operand.shape[axis] - slice_sizes[axis])
        is_inside = compute_index(writer, "eq", start, clamped)
        element = apply_primitive(
            writer, "select_n", is_inside, make_literal(fill_value, result.dtype), element
        )
    return element


def _translate_concatenate(
    writer: Writer, result: Any, *operands: LazyArray, index: Index, dimension: int
) -> Scalar:
    """Every piece is read, at its nearest position, so that the code has no branch."""
    if sum(operand.shape[dimension] > MAX_STORED_AXIS for operand in operands) > _MAX_LONG_PIECES:
        raise UnsupportedError(
            "the strategy needs a table of whole columns for each parameter set, as rolling_max does"
        )
    element, end = None, 0
    for operand in operands:
        start, end = end, end + operand.shape[dimension]
        low, high = index[dimension].bounds or (start, end)
        if start < end and start <= high and low < end:
            position = _clamp_index(
                writer, compute_index(writer, "sub", index[dimension], start), end - start - 1
            )
            candidate = operand[_replace_axis(index, dimension, position)]
            is_reached = compute_index(writer, "ge", index[dimension], start)
            element = (
                apply_primitive(writer, "select_n", is_reached, element, candidate) if element else candidate
            )
    assert element is not None
    return element


def _translate_stack(writer: Writer, result: Any, *operands: LazyArray, index: Index, axis: int) -> Scalar:
    rest = index[:axis] + index[axis + 1 :]
    return apply_primitive(writer, "select_n", index[axis], *(operand[rest] for operand in operands))


def _translate_pad(
    writer: Writer, result: Any, operand: LazyArray, padding: LazyArray, *, index: Index, padding_config: Any
) -> Scalar:
    if any(interior for *_, interior in padding_config) or not operand.size:
        raise UnsupportedError("the strategy pads between elements")
    shifted = [
        compute_index(writer, "sub", x, low) for x, (low, *_) in zip(index, padding_config, strict=True)
    ]
    clamped = [_clamp_index(writer, x, length - 1) for x, length in zip(shifted, operand.shape, strict=True)]
    element = operand[clamped]
    for pair in zip(shifted, clamped, strict=True):
        element = apply_primitive(
            writer, "select_n", compute_index(writer, "eq", *pair), padding.get_scalar(), element
        )
    return element


def _translate_reduce(
    combiner: str,
    writer: Writer,
    result: Any,
    operand: LazyArray,
    *,
    index: Index,
    axes: Sequence[int],
    **_: Any,
) -> Scalar:
    def update_total(inner: Index, total: Scalar) -> list[Scalar]:
        return [apply_primitive(writer, combiner, total, operand[merge_index(axes, inner, index)])]

    shape = [operand.shape[axis] for axis in axes]
    if math.prod(shape) == 1:
        return operand[merge_index(axes, [make_literal(0)] * len(axes), index)]
    return fold_elements(writer, shape, [get_identity(combiner, result.dtype)], update_total)[0]


def _find_extreme(
    comparison: str,
    writer: Writer,
    result: Any,
    operand: LazyArray,
    *,
    index: Index,
    axes: Sequence[int],
    **_: Any,
) -> Scalar:
    """`argmin` or `argmax`: the first extreme, or the first NaN."""
    apply, zero = partial(apply_primitive, writer), make_literal(0)

    def update_total(inner: Index, best_index: Scalar, best: Scalar) -> list[Scalar]:
        element = operand[merge_index(axes, inner, index)]
        is_better = apply("or", apply(comparison, element, best), apply("ne", element, element))
        is_better = apply("and", is_better, apply("eq", best, best))
        return [
            apply("select_n", is_better, best_index, inner[0]),
            apply("select_n", is_better, best, element),
        ]

    initial = [zero, operand[merge_index(axes, [zero], index)]]
    best_index = fold_elements(writer, [operand.shape[axes[0]]], initial, update_total)[0]
    return apply("convert_element_type", best_index, new_dtype=result.dtype)


def _multiply_matrices(
    writer: Writer,
    result: Any,
    left: LazyArray,
    right: LazyArray,
    *,
    index: Index,
    dimension_numbers: Any,
    **_: Any,
) -> Scalar:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    batch, left_end = index[: len(left_batch)], len(left.shape) - len(left_summed)
    apply = partial(apply_primitive, writer)
    if result.dtype == BOOL:
        raise UnsupportedError("the strategy multiplies matrices of booleans")

    def update_total(inner: Index, total: Scalar) -> list[Scalar]:
        factors = (
            left[merge_index([*left_batch, *left_summed], batch + inner, index[len(batch) : left_end])],
            right[merge_index([*right_batch, *right_summed], batch + inner, index[left_end:])],
        )
        product = apply("mul", *(apply("convert_element_type", x, new_dtype=result.dtype) for x in factors))
        return [apply("add", total, product)]

    shape = [left.shape[axis] for axis in left_summed]
    return fold_elements(writer, shape, [make_literal(0, result.dtype)], update_total)[0]


_RULES: dict[str, Callable[..., Scalar]] = {
    **{f"reduce_{name}": partial(_translate_reduce, combiner) for name, combiner in _COMBINERS.items()},
    "argmax": partial(_find_extreme, "gt"),
    "argmin": partial(_find_extreme, "lt"),
    "broadcast_in_dim": _translate_broadcast,
    "concatenate": _translate_concatenate,
    "dot_general": _multiply_matrices,
    "dynamic_slice": _slice_dynamically,
    "gather": _translate_gather,
    "pad": _translate_pad,
    "reshape": _translate_reshape,
    "rev": _translate_reverse,
    "slice": _translate_slice,
    "squeeze": _translate_squeeze,
    "stack": _translate_stack,
    "tile": _translate_tile,
    "transpose": _translate_transpose,
}
