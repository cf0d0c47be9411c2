"""Splitting a traced function into what all threads share, which XLA computes once, and a kernel."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from backtest.codegen.arrays import Buffer
from backtest.codegen.liveness import Liveness
from backtest.codegen.scalars import ELEMENTWISE, PRELUDE
from backtest.codegen.translator import FAILED, Translator
from backtest.codegen.writer import UnsupportedError, Writer, get_c_type
from backtest.tracing.graph import Graph, Step, Value

KERNEL_NAME = "run_rows"
WARP_SIZE = 32
_VIEWS = ("broadcast_in_dim", "copy", "iota", "squeeze")  # Cheaper to index in a thread than to upload.


@dataclass(frozen=True, eq=False)
class Kernel:
    """CUDA C++ that computes a function for each row of some arrays.

    Its arguments are a thread count, and then pointers: to the row that each thread takes (int32), to each
    shared input, to each row input, to each output, and to a boolean for each row that is set if it failed.

    Attributes:
        source: The code, which includes no header.
        output_dtypes: Of the outputs, each of which has one number a row.
        compute_shared: Takes the function's arrays and scalars, and returns the kernel's shared inputs.
    """

    source: str
    output_dtypes: tuple[np.dtype, ...]
    compute_shared: Callable[[Sequence[Any], Sequence[Any]], list[np.ndarray]]


def generate_kernel(
    function: Callable[..., Any], arrays: Sequence[Any], scalars: Sequence[Any], row: Sequence[Any]
) -> Kernel:
    """Generate the kernel of `function(arrays, scalars, row)`, which returns (scalar outputs, failed).

    The arguments are lists of examples, of which only shapes and dtypes count. What depends on `arrays` alone
    is computed outside the kernel, on JAX's default device, and may use all of JAX.

    Raises:
        UnsupportedError: The rest uses a primitive that has no rule, or needs too much memory or code.
    """
    traced = jax.make_jaxpr(function)(list(arrays), list(scalars), list(row))
    try:
        return _translate_function(traced, len(arrays), len(row))
    except UnsupportedError:
        raise
    except Exception as error:  # JAX has hundreds of primitives, whose parameters change between releases.
        raise UnsupportedError(f"translating the strategy raised {error!r}") from error


def _translate_function(traced: Any, array_count: int, row_count: int) -> Kernel:
    liveness, writer = Liveness(), Writer()
    graph = liveness.get_graph(traced)
    _merge_duplicate_steps(graph)
    inputs = graph.inputs[len(traced.consts) :]
    shared_inputs, row_inputs = inputs[: len(inputs) - row_count], inputs[len(inputs) - row_count :]
    varying, outputs = graph.find_dependents(inputs[array_count:]), frozenset(range(len(graph.outputs)))

    def is_shared(step: Step) -> bool:
        is_trivial = step.name in _VIEWS or (step.name in ELEMENTWISE and step.outputs[0].aval.size == 1)
        return not is_trivial and varying.isdisjoint(step.outputs)

    live = liveness.find_live_values(graph, outputs, is_shared)
    computed = [x for step in graph.steps if is_shared(step) for x in step.outputs if x in live]
    every = [*graph.inputs, *(x for step in graph.steps for x in step.inputs)]
    constants = [x for x in dict.fromkeys(every) if x in live and x.constant is not None and x.aval.size != 1]
    passed = [x for x in shared_inputs if x in live]

    parameters = ["const int thread_count", "const int* __restrict__ rows"]

    def declare_buffer(value: Value, qualifier: str, has_rows: bool) -> Buffer:
        if value.aval.size >= 2**31:
            raise UnsupportedError(
                f"the strategy reads an array of shape {value.shape}, which needs 64-bit indices"
            )
        name = writer.make_name("argument")
        parameters.append(f"{qualifier}{get_c_type(value.aval.dtype)}* __restrict__ {name}")
        address = f"({name} + row * {math.prod(value.shape)})" if has_rows else name
        return Buffer(writer, address, value.shape, value.aval.dtype)

    input_arrays = {x: declare_buffer(x, "const ", False).read() for x in [*passed, *constants, *computed]}
    input_arrays |= {x: declare_buffer(x, "const ", True).read() for x in row_inputs}
    results = Translator(writer, liveness).translate_graph(graph, input_arrays, live, outputs)
    *numbers, flag = (results[position] for position in range(len(results)))
    for value, array in zip(graph.outputs, numbers, strict=False):
        declare_buffer(value, "", True).store(array)
    writer.write(f"failures[row] = {FAILED} | {flag.get_scalar().text};")
    source = "\n".join(
        [
            f'{PRELUDE}extern "C" __global__ void {KERNEL_NAME}({", ".join(parameters)}, bool* failures) {{',
            "const int thread = blockIdx.x * blockDim.x + threadIdx.x;",
            "if (thread >= thread_count) return;",
            "const long long row = rows[thread];",
            f"bool {FAILED} = false;",
            *writer.root.lines,
            "}\n",
        ]
    )
    evaluate = jax.jit(partial(_evaluate_steps, graph, inputs, computed))

    def compute_shared(arrays: Sequence[Any], scalars: Sequence[Any]) -> list[np.ndarray]:
        by_input = dict(zip(shared_inputs, [*arrays, *scalars], strict=True))
        host_values = [*(by_input[x] for x in passed), *(x.constant for x in constants)]
        pairs = zip([*host_values, *(evaluate(arrays) if computed else ())], input_arrays, strict=False)
        return [np.ascontiguousarray(array, value.aval.dtype) for array, value in pairs]

    return Kernel(source, tuple(array.dtype for array in numbers), compute_shared)


def _merge_duplicate_steps(graph: Graph) -> None:
    """Make equal steps one, such as the prefix sums of two moving averages of one column."""
    first_steps: dict[Any, Step] = {}
    replacements: dict[Value, Value] = {}

    def get_key(value: Value) -> Any:
        is_literal = value.constant is not None and not value.shape and value.aval.dtype.kind in "bif"
        return (value.aval.dtype, np.asarray(value.constant).tobytes()) if is_literal else value

    for step in graph.steps:
        step.inputs = [replacements.get(value, value) for value in step.inputs]
        params = tuple((name, x if isinstance(x, Hashable) else id(x)) for name, x in step.eqn.params.items())
        key = step.eqn.primitive, params, tuple(map(get_key, step.inputs))
        replacements.update(zip(step.outputs, first_steps.setdefault(key, step).outputs, strict=True))
    graph.steps = list(first_steps.values())
    graph.outputs = [replacements.get(value, value) for value in graph.outputs]


def _evaluate_steps(
    graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value], arrays: Sequence[Any]
) -> list[Any]:
    host_values, needed = dict(zip(inputs, arrays, strict=False)), graph.find_sources(outputs)
    for step in graph.steps:
        if needed.intersection(step.outputs):
            arguments = [host_values.get(value, value.constant) for value in step.inputs]
            host_values.update(zip(step.outputs, step.apply(arguments), strict=True))
    return [host_values[value] for value in outputs]
