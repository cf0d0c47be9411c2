"""Translating a traced function, with its branches and loops, into the statements of one thread."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from backtest.codegen.arrays import (
    MAX_STORED_AXIS,
    Buffer,
    Index,
    LazyArray,
    cache_rows,
    compute_once,
    copy_to_buffer,
    fill_array,
    merge_index,
)
from backtest.codegen.liveness import Liveness, Positions, find_positions, get_scan_layout
from backtest.codegen.operations import apply_operation, fold_elements, get_identity
from backtest.codegen.scalars import apply_primitive, compute_index
from backtest.codegen.writer import INT64, Scalar, UnsupportedError, Writer, make_literal
from backtest.tracing.graph import Graph, Step, Value

Arrays = dict[int, LazyArray]  # By position among a step's inputs or outputs. Dead ones are left out.

FAILED = "failed"  # The kernel's flag for a thread whose results must not be used.
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_REPEATING = ("broadcast_in_dim", "cond", "dot_general", "scan", "while")  # They read an element many times.
_MAX_REPEATED_COST, _MAX_COST = 6, 60  # Operations for each element, above which an array is stored.


class Translator:
    """Writes the code of a graph and of the functions inside it."""

    def __init__(self, writer: Writer, liveness: Liveness) -> None:
        self._writer, self._liveness = writer, liveness

    def translate_graph(
        self, graph: Graph, input_arrays: Mapping[Value, LazyArray], live: set[Value], outputs: Positions
    ) -> Arrays:
        """Write the steps that compute the `live` values which are not `given`, and return the `outputs`."""
        arrays = dict(input_arrays)
        steps = [
            step for step in graph.steps if any(x in live and x not in input_arrays for x in step.outputs)
        ]
        read_counts = Counter(
            x for step in steps for x in step.inputs * (3 if step.name in _REPEATING else 1)
        )

        def get_array(value: Value) -> LazyArray:
            return arrays[value] if value in arrays else self._embed_constant(value)

        for step in steps:
            inputs = {n: get_array(x) for n, x in enumerate(step.inputs) if x in live}
            for position, array in self._translate_step(
                step, inputs, find_positions(step.outputs, live)
            ).items():
                value = step.outputs[position]
                if array.size == 1:
                    array = fill_array(self._writer, array.shape, array.get_scalar())
                elif array.cost > _MAX_COST or array.cost * (read_counts[value] - 1) > _MAX_REPEATED_COST:
                    array = cache_rows(array)
                arrays[value] = array
        return {position: get_array(graph.outputs[position]) for position in outputs}

    def _embed_constant(self, value: Value) -> LazyArray:
        if value.aval.size != 1:
            raise UnsupportedError(f"a loop in the strategy holds a constant of shape {value.shape}")
        literal = make_literal(np.asarray(value.constant).item(), value.aval.dtype)
        return fill_array(self._writer, value.shape, literal)

    def _translate_step(self, step: Step, inputs: Arrays, outputs: Positions) -> Arrays:
        rules = {"cond": self._write_branches, "scan": self._write_scan, "while": self._write_while_loop}
        if step.name in rules:
            return rules[step.name](step, inputs, outputs)
        if step.name in _CUMULATIVE:
            return {0: self._translate_cumulative(_CUMULATIVE[step.name], inputs[0], **step.eqn.params)}
        results = [value.aval for value in step.outputs]
        return dict(
            enumerate(apply_operation(self._writer, step.name, results, [*inputs.values()], step.eqn.params))
        )

    def _translate_call(self, function: Any, arguments: Arrays, outputs: Positions) -> Arrays:
        graph = self._liveness.get_graph(function)
        input_arrays = {
            graph.inputs[len(function.consts) + position]: array for position, array in arguments.items()
        }
        return self.translate_graph(
            graph, input_arrays, self._liveness.find_live_values(graph, outputs), outputs
        )

    def _write_branches(self, step: Step, inputs: Arrays, outputs: Positions) -> Arrays:
        writer, branches, selector = self._writer, step.eqn.params["branches"], inputs[0].get_scalar()
        if step.eqn.params.get("branches_platforms"):
            raise UnsupportedError("the strategy branches on the platform")
        avals = {position: step.outputs[position].aval for position in sorted(outputs)}
        buffers = {position: Buffer.allocate(writer, x.shape, x.dtype) for position, x in avals.items()}
        for number, branch in enumerate(branches):
            with writer.open_block(f"if ({selector.text} == {number})"):
                results = self._translate_call(branch, _shift_elements(inputs, -1), outputs)
                for position, buffer in buffers.items():
                    buffer.store(results[position])
        return _read_all(buffers)

    def _write_while_loop(self, step: Step, inputs: Arrays, outputs: Positions) -> Arrays:
        writer, params = self._writer, step.eqn.params
        test_count, body_count = params["cond_nconsts"], params["body_nconsts"]
        outputs = self._liveness.find_loop_outputs(step, outputs)
        carries = {n: copy_to_buffer(inputs[test_count + body_count + n]) for n in sorted(outputs)}
        with writer.open_block("#pragma unroll 1\nwhile (true)"):
            current = _read_all(carries)
            arguments = _take_elements(inputs, 0, test_count) | _shift_elements(current, test_count)
            proceeds = self._translate_call(params["cond_jaxpr"], arguments, frozenset({0}))[0].get_scalar()
            # A failed cursor gives stale rows, with which the test might never become false.
            writer.write(f"if ({FAILED} | !{proceeds.text}) break;")
            arguments = _take_elements(inputs, test_count, body_count) | _shift_elements(current, body_count)
            _update_buffers(carries, self._translate_call(params["body_jaxpr"], arguments, outputs))
        return _read_all(carries)

    def _write_scan(self, step: Step, inputs: Arrays, outputs: Positions) -> Arrays:
        params, (constant_count, carry_count) = step.eqn.params, get_scan_layout(step)
        length, first_row = params["length"], constant_count + carry_count

        def advance_carry(outputs: Positions, current: Arrays, iteration: Scalar) -> Arrays:
            position = (
                compute_index(self._writer, "sub", length - 1, iteration) if params["reverse"] else iteration
            )
            rows = {n: _get_row(array, 0, position) for n, array in inputs.items() if n >= first_row}
            arguments = (
                _take_elements(inputs, 0, constant_count) | _shift_elements(current, constant_count) | rows
            )
            return self._translate_call(params["jaxpr"], arguments, outputs)

        def get_initial(outputs: Positions) -> Arrays:
            return {n: inputs[constant_count + n] for n in sorted(outputs) if n < carry_count}

        results: Arrays = {}
        if final := frozenset(n for n in outputs if n < carry_count):
            final = self._liveness.find_loop_outputs(step, final)
            carries = {n: copy_to_buffer(array) for n, array in get_initial(final).items()}
            with self._writer.open_loops([length]) as (iteration,):
                _update_buffers(carries, advance_carry(final, _read_all(carries), iteration))
            results |= _read_all(carries)
        if stacked := {n: step.outputs[n].aval for n in sorted(outputs) if n >= carry_count}:
            if params["reverse"]:
                raise UnsupportedError("the strategy scans backwards over values that depend on a parameter")
            needed = self._liveness.find_loop_outputs(step, frozenset(stacked))
            results |= self._stream_rows(get_initial(needed), partial(advance_carry, needed), stacked, 0)
        return results

    def _stream_rows(
        self,
        initial: Arrays,
        advance_carry: Callable[[Arrays, Scalar], Arrays],
        avals: dict[int, Any],
        axis: int,
    ) -> Arrays:
        """Return the stacked outputs of a recurrence along `axis`, without storing them.

        Each statement that reads them gets a cursor: its own copy of the carries, advanced to the row
        that it asks for. A lagged read is so a second run of the recurrence, and needs no history. A cursor
        cannot go back, and fails its thread if it is asked to.
        """
        writer, scope = self._writer, self._writer.scope
        length = next(iter(avals.values())).shape[axis]

        def seek_row(position: Scalar) -> Arrays:
            with writer.enter(scope):
                carries = {n: copy_to_buffer(array) for n, array in initial.items()}
                shapes = {n: x.shape[:axis] + x.shape[axis + 1 :] for n, x in avals.items()}
                rows = {n: Buffer.allocate(writer, shapes[n], x.dtype) for n, x in avals.items()}
                writer.write(f"int {(cursor := writer.make_name('cursor'))} = -1;")
            writer.write(f"{FAILED} |= {position.text} < {cursor};")
            with writer.open_block(f"#pragma unroll 1\nwhile ({cursor} < {position.text})"):
                iteration = writer.define(f"++{cursor}", INT64, (0, length - 1))
                _update_buffers(carries | rows, advance_carry(_read_all(carries), iteration))
            return _read_all(rows)

        def read(output: int, index: Index) -> Scalar:
            rows = compute_once(writer, scope, seek_row, (index[axis],), partial(seek_row, index[axis]))
            return rows[output][index[:axis] + index[axis + 1 :]]

        arrays = {n: LazyArray(writer, x.shape, x.dtype, partial(read, n), scope) for n, x in avals.items()}
        # A short recurrence may be read in any order, and many times.
        return arrays if length > MAX_STORED_AXIS else {n: cache_rows(x) for n, x in arrays.items()}

    def _translate_cumulative(self, combiner: str, operand: LazyArray, axis: int, reverse: bool) -> LazyArray:
        """Translate a cumulative reduction: streamed on a long axis, and otherwise as a masked loop."""
        writer, length = self._writer, operand.shape[axis]
        identity, apply = get_identity(combiner, operand.dtype), partial(apply_primitive, writer)

        def advance_carry(current: Arrays, position: Scalar) -> Arrays:
            row = _get_row(operand, axis, position)
            total = row.derive(row.shape, lambda index: apply(combiner, current[0][index], row[index]))
            return dict.fromkeys((0, 1), total)

        def compute_element(index: Index) -> Scalar:
            def update_total(inner: Index, total: Scalar) -> Sequence[Scalar]:
                element = operand[merge_index([axis], inner, index[:axis] + index[axis + 1 :])]
                is_included = apply("ge" if reverse else "le", inner[0], index[axis])
                return [apply("select_n", is_included, total, apply(combiner, total, element))]

            return fold_elements(writer, [length], [identity], update_total)[0]

        if length <= MAX_STORED_AXIS:
            return operand.derive(operand.shape, compute_element, cost=length)
        if reverse:
            raise UnsupportedError(
                "the strategy accumulates backwards over values that depend on a parameter"
            )
        initial = fill_array(writer, operand.shape[:axis] + operand.shape[axis + 1 :], identity)
        return self._stream_rows({0: initial}, advance_carry, {1: operand}, axis)[1]


def _get_row(array: LazyArray, axis: int, position: Scalar) -> LazyArray:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    row = array.derive(shape, lambda index: array[merge_index([axis], [position], index)])
    return cache_rows(row) if row.cost else row


def _take_elements(arrays: Arrays, first: int, count: int) -> Arrays:
    return {
        position - first: array for position, array in arrays.items() if first <= position < first + count
    }


def _shift_elements(arrays: Arrays, offset: int) -> Arrays:
    return {position + offset: array for position, array in arrays.items() if position + offset >= 0}


def _read_all(buffers: dict[int, Buffer]) -> Arrays:
    return {position: buffer.read() for position, buffer in buffers.items()}


def _update_buffers(buffers: dict[int, Buffer], arrays: Arrays) -> None:
    """Store each array in its buffer, as if all at once: an array may be computed from any of the buffers."""

    def detach_value(array: LazyArray, target: Buffer) -> LazyArray:
        if array.size == 1:
            return fill_array(array.writer, array.shape, array.get_scalar())
        is_independent = array.buffer is target or (array.buffer and array.buffer not in buffers.values())
        return array if is_independent else copy_to_buffer(array).read()

    detached = [detach_value(arrays[position], buffer) for position, buffer in buffers.items()]
    for buffer, array in zip(buffers.values(), detached, strict=True):
        buffer.store(array)
