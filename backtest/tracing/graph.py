"""A traced strategy as one flat list of steps, and the proof that those steps cannot read a later bar.

Most strategies are indicators joined by arithmetic and comparisons. `is_causal` proves that they cannot look
ahead, so they need no test for it, and can run on a padded history, where a new length compiles nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from backtest.indicators.marking import INDICATOR_PREFIX, LISTING_MASK, WARM_UP_MASK, is_marked
from backtest.loops import BLOCK_FUNCTION, prevent_reciprocal_rewrite, prevent_rsqrt_rewrite, round_product

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
ELEMENTWISE = COMPARISONS | frozenset(
    "abs add and atan atan2 ceil clamp convert_element_type copy cos div erf exp exp2 expm1 floor "  # noqa: SIM905
    "integer_pow is_finite log log1p logistic max min mul neg not or pow reduce_precision rem round rsqrt "
    "select_n sign sin sqrt square stop_gradient sub tanh xor".split()
)
REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"})
COPIES = frozenset({"broadcast_in_dim", "convert_element_type", "copy"})
_ORDER_PRESERVING = ELEMENTWISE | REDUCTIONS | COPIES | {"argmax", "argmin", "concatenate", "dot_general"}
"""The primitives that preserve the order along an axis whenever they preserve its length."""
_ORDER_PRESERVING |= {"iota", "slice", "split", "squeeze", "stack", "transpose", "unstack"}


@dataclass(eq=False)
class Value:
    """One array of a graph: an input, a `constant`, or the output of `step`. `aval` is its JAX type."""

    aval: Any
    step: "Step | None" = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.aval.shape

    @property
    def primitive(self) -> str:
        """The name of the primitive that computes it; empty for an input or a constant."""
        return self.step.name if self.step else ""

    @property
    def is_float(self) -> bool:
        """Whether its dtype is floating-point."""
        return jax.dtypes.issubdtype(self.aval.dtype, np.floating)


@dataclass(eq=False)
class Step:
    """One equation of a trace. It is `in_indicator` if it is part of a built-in indicator's formula."""

    eqn: JaxprEqn
    inputs: list[Value]
    in_indicator: bool
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of its JAX primitive."""
        return self.eqn.primitive.name

    @property
    def operands(self) -> list[Value]:
        """Its inputs, without the condition if it is a `where`."""
        return self.inputs[self.name == "select_n" :]

    def apply(self, arguments: Sequence[Any], **overrides: Any) -> list[Any]:
        """Return the outputs for `arguments`, rounded as in NumPy. `overrides` replace its parameters."""
        primitive = self.eqn.primitive
        if self.name == "div" and not self.in_indicator and self.outputs[0].is_float:
            arguments = prevent_reciprocal_rewrite(*arguments)
        if self.name in ("add", "sub", "reduce_sum"):
            pairs = zip(arguments, self.inputs, strict=True)
            arguments = [round_product(x) if _is_float_product(value) else x for x, value in pairs]
        with self.eqn.ctx.manager:
            result = primitive.bind(*arguments, **primitive.get_bind_params(self.eqn.params | overrides))
        if self.name == "sqrt":
            result = prevent_rsqrt_rewrite(result)
        return result if primitive.multiple_results else [result]


class IndicatorCall(NamedTuple):
    """A call of the built-in indicator `name`, and its two arguments."""

    name: str
    series: Value
    window: Value


class Graph:
    """The steps that the outputs of a jaxpr depend on, in order, with calls to compiled functions inlined.

    Attributes:
        inputs: The arrays that the function closes over, then its arguments.
        outputs: Its results.
        steps: Its operations.
        indicators: Each indicator call, by its output.
        warm_up_masks: The outputs of `mask_warm_up`.
        listing_masks: The outputs of `mask_unlisted`.
        live_values: All that the outputs and the indicators' windows depend on.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.inputs = [Value(var.aval) for var in [*jaxpr.constvars, *jaxpr.invars]]
        self.steps: list[Step] = []
        self.indicators: dict[Value, IndicatorCall] = {}
        self.warm_up_masks: set[Value] = set()
        self.listing_masks: set[Value] = set()
        self.outputs = self._inline_jaxpr(jaxpr, self.inputs, in_indicator=False)
        self.live_values = self.find_sources(self.outputs)
        self.indicators = {x: call for x, call in self.indicators.items() if x in self.live_values}
        self.live_values |= self.find_sources(call.window for call in self.indicators.values())
        self.steps = [step for step in self.steps if self.live_values.intersection(step.outputs)]

    def find_dependents(self, values: Iterable[Value]) -> set[Value]:
        """Return `values` and everything that depends on any of them."""
        dependents = set(values)
        for step in self.steps:
            if dependents.intersection(step.inputs):
                dependents.update(step.outputs)
        return dependents

    def find_sources(self, values: Iterable[Value]) -> set[Value]:
        """Return `values` and everything that any of them depends on."""
        sources = set(values)
        for step in reversed(self.steps):
            if sources.intersection(step.outputs):
                sources.update(step.inputs)
        return sources

    def _inline_jaxpr(self, jaxpr: Jaxpr, inputs: list[Value], in_indicator: bool) -> list[Value]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def get_value(var: Any) -> Value:
            return Value(var.aval, constant=var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            arguments = list(map(get_value, eqn.invars))
            if callee := _get_callee(eqn):
                name = eqn.params.get("name", "")
                pairs = zip(callee.jaxpr.constvars, callee.consts, strict=True)
                arguments = [Value(var.aval, constant=constant) for var, constant in pairs] + arguments
                outputs = self._inline_jaxpr(callee.jaxpr, arguments, in_indicator or is_marked(name))
                if name.startswith(INDICATOR_PREFIX):
                    call = IndicatorCall(name.removeprefix(INDICATOR_PREFIX), *arguments[-2:])
                    self.indicators[outputs[0]] = call
                elif name == WARM_UP_MASK:
                    self.warm_up_masks.add(outputs[0])
                elif name == LISTING_MASK:
                    self.listing_masks.add(outputs[0])
            elif not in_indicator and _contains_indicator(eqn):
                raise ValueError(
                    f"strategy calls an indicator inside lax.{eqn.primitive.name}, where its warm-up cannot "
                    "be inferred; call it outside and pass the result in, or use jax.vmap or jnp.where"
                )
            else:
                self.steps.append(step := Step(eqn, arguments, in_indicator))
                outputs = step.outputs = [Value(var.aval, step) for var in eqn.outvars]
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(get_value, jaxpr.outvars))


def convert_to_numpy(array: Any) -> np.ndarray:
    """Return `np.asarray(array)`, or the data of a JAX random key, which `np.asarray` rejects."""
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def find_origin(value: Value, negation: str = "not") -> Value:
    """Return the value that `value` is a copy, a cast or a broadcast of, or the `negation` primitive of."""
    while value.step and (value.step.name in COPIES or value.step.name == negation):
        value = value.step.inputs[0]
    return value


def is_nan_test(step: Step | None) -> bool:
    """Return whether `step` is `isfinite(x)`, `x == x` or `x != x`."""
    return step is not None and (
        step.name == "is_finite" or (step.name in ("eq", "ne") and step.inputs[0] is step.inputs[1])
    )


def is_true_on_nan(test: Value) -> bool:
    """Return the outcome for NaN of `test`, whose origin is a step for which `is_nan_test` holds."""
    is_negated = False
    while (step := test.step) and not is_nan_test(step):
        test, is_negated = step.inputs[0], is_negated != (step.name == "not")
    return (test.primitive == "ne") != is_negated


def is_causal(graph: Graph, length: int) -> bool:
    """Return whether no step moves a value to an earlier bar. Only the time axis may have size `length`."""
    return all(_is_causal_step(step, length) for step in graph.steps)


def is_equal_except_length(first: Graph, second: Graph, lengths: tuple[int, int]) -> bool:
    """Return whether traces on histories of these two `lengths` have the same steps and constants."""

    def is_equal_value(a: Value, b: Value) -> bool:
        sizes = zip(a.shape, b.shape, strict=False)
        is_same_shape = len(a.shape) == len(b.shape) and all(x == y or (x, y) == lengths for x, y in sizes)
        return (
            is_same_shape and convert_to_numpy(a.constant).tobytes() == convert_to_numpy(b.constant).tobytes()
        )

    def is_equal_step(a: Step, b: Step) -> bool:
        # The parameters of a step over time may hold the length; its shapes are then compared instead.
        return a.name == b.name and (a.outputs[0].shape != b.outputs[0].shape or a.eqn.params == b.eqn.params)

    def list_values(graph: Graph, steps: list[Step]) -> list[Value]:
        windows = [call.window for call in graph.indicators.values()]
        return [x for step in steps for x in step.inputs] + windows + graph.outputs

    steps = [[step for step in graph.steps if not step.in_indicator] for graph in (first, second)]
    values = list_values(first, steps[0]), list_values(second, steps[1])
    is_same_size = len(steps[0]) == len(steps[1]) and len(values[0]) == len(values[1])
    return is_same_size and all(map(is_equal_step, *steps)) and all(map(is_equal_value, *values))


def _is_causal_step(step: Step, length: int) -> bool:
    values = [*step.inputs, *step.outputs]
    time_axis_count = max(value.shape.count(length) for value in values)
    if time_axis_count != 1 or step.in_indicator:
        return time_axis_count <= 1
    if step.name == "reshape":
        return all(value.shape[:1] == (length,) for value in values)
    if step.name == "concatenate" and step.outputs[0].shape[step.eqn.params["dimension"]] == length:
        return False
    return step.name in _ORDER_PRESERVING and all(length in output.shape for output in step.outputs)


def _is_float_product(value: Value) -> bool:
    origin = find_origin(value, "neg")
    return origin.primitive in ("mul", "square", "integer_pow") and origin.is_float


def _get_callee(eqn: JaxprEqn) -> Any:
    """Return the body of a plain function call, or `None` for any other equation."""
    if eqn.primitive.name == "jit" and eqn.params["name"] != BLOCK_FUNCTION:
        return eqn.params["jaxpr"]
    return eqn.params["call_jaxpr"] if eqn.primitive.name == "custom_jvp_call" else None


def _contains_indicator(eqn: JaxprEqn) -> bool:
    nested = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return any(is_marked(inner.params.get("name")) or _contains_indicator(inner) for inner in nested)
