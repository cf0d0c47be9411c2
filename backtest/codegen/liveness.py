"""Finding the values that a kernel's results depend on, through its loops and branches.

The engine carries a running sum for every metric. Those that no requested metric reads are never written.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from backtest.codegen.writer import UnsupportedError
from backtest.tracing.graph import Graph, Step, Value

Positions = frozenset[int]


class ScanLayout(NamedTuple):
    """A scan's inputs are constants, carries, then rows. Its outputs are carries, then rows."""

    constant_count: int
    carry_count: int


def get_scan_layout(step: Step) -> ScanLayout:
    """Read the layout from the shapes, since the parameters that hold it differ between JAX releases."""
    body = step.eqn.params["jaxpr"]
    if (len(body.in_avals), len(body.out_avals)) != (len(step.inputs), len(step.outputs)):
        raise UnsupportedError("the strategy has a scan whose outputs differ from those of its body")
    unsliced_count = sum(x.shape == aval.shape for x, aval in zip(step.inputs, body.in_avals, strict=True))
    carry_count = sum(x.shape == aval.shape for x, aval in zip(step.outputs, body.out_avals, strict=True))
    return ScanLayout(unsliced_count - carry_count, carry_count)


def find_positions(values: Iterable[Value], live: set[Value]) -> Positions:
    return frozenset(position for position, value in enumerate(values) if value in live)


class Liveness:
    """The analysis of one function. It remembers the graph of each inner function, and what that reads."""

    def __init__(self) -> None:
        self.get_graph: Callable[[Any], Graph] = cache(self._build_graph)
        self._find_live_inputs: Callable[[Any, Positions], Positions] = cache(self._trace_inputs)

    def find_live_values(
        self, graph: Graph, outputs: Positions, is_precomputed: Callable[[Step], bool] = lambda _: False
    ) -> set[Value]:
        """Return all that the `outputs` of `graph` need. A step that `is_given` needs none of its inputs."""
        live = {graph.outputs[position] for position in outputs}
        for step in reversed(graph.steps):
            if (positions := find_positions(step.outputs, live)) and not is_precomputed(step):
                live.update(step.inputs[position] for position in self._find_step_inputs(step, positions))
        return live

    def find_loop_outputs(self, step: Step, outputs: Positions) -> Positions:
        """Return the `outputs` of a scan or a while loop, with the carries that later iterations read."""
        params = step.eqn.params
        if step.name == "scan":
            body, (first_carry, carry_count) = params["jaxpr"], get_scan_layout(step)
        else:
            body, first_carry, carry_count = params["body_jaxpr"], params["body_nconsts"], len(step.outputs)
            tested = self._find_live_inputs(params["cond_jaxpr"], frozenset({0}))
            outputs |= {x - params["cond_nconsts"] for x in tested if x >= params["cond_nconsts"]}
        while True:
            read = {x - first_carry for x in self._find_live_inputs(body, outputs)} & set(range(carry_count))
            if read <= outputs:
                return outputs
            outputs |= read

    def _find_step_inputs(self, step: Step, outputs: Positions) -> Iterable[int]:
        params = step.eqn.params
        if step.name == "cond":
            return {
                0,
                *(1 + x for branch in params["branches"] for x in self._find_live_inputs(branch, outputs)),
            }
        if step.name == "scan":
            outputs, (first_carry, carry_count) = self.find_loop_outputs(step, outputs), get_scan_layout(step)
            carries = {first_carry + x for x in outputs if x < carry_count}
            return carries | self._find_live_inputs(params["jaxpr"], outputs)
        if step.name == "while":
            outputs, first_constant = self.find_loop_outputs(step, outputs), params["cond_nconsts"]
            read = {first_constant + x for x in self._find_live_inputs(params["body_jaxpr"], outputs)}
            carries = {first_constant + params["body_nconsts"] + x for x in outputs}
            return {*range(first_constant), *read, *carries}
        return range(len(step.inputs))

    def _trace_inputs(self, function: Any, outputs: Positions) -> Positions:
        graph = self.get_graph(function)
        return find_positions(graph.inputs[len(function.consts) :], self.find_live_values(graph, outputs))

    @staticmethod
    def _build_graph(function: Any) -> Graph:
        graph = Graph(function.jaxpr)
        for value, constant in zip(graph.inputs, function.consts, strict=False):
            value.constant = constant
        return graph
