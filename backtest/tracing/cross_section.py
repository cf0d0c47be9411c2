"""Excluding missing assets from a portfolio strategy's operations across assets.

An asset is NaN before its listing, during its warm-up and after its delisting. Evaluated as written,
`w / w.sum(axis=1, keepdims=True)` would then be NaN, and so flat, for every asset. This module rewrites the
traced graph so that reductions across assets skip such entries, as those of pandas do.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from backtest.tracing.graph import ELEMENTWISE, Graph, Step, Value, find_origin, is_nan_test, is_true_on_nan

_IDENTITIES: dict[str, Any] = {
    **{"reduce_sum": 0, "reduce_prod": 1, "reduce_and": True, "reduce_or": False},
    **dict.fromkeys(("reduce_max", "argmax"), -jnp.inf),
    **dict.fromkeys(("reduce_min", "argmin"), jnp.inf),
}
"""What replaces a skipped entry in each reduction."""
_DESCRIPTIONS = {
    "sort": "a sort or a median",
    "top_k": "top_k",
    "cumsum": "a cumulative sum",
    "dot_general": "a matrix product",
    "reduce_sum": "a weighted sum",
}


class MaskedReduction(Step):
    """A reduction that skips missing assets. Its inputs are the operand and the closes."""

    def apply(self, arguments: Sequence[Any], **overrides: Any) -> list[Any]:
        values, close = arguments
        is_missing, identity = _is_missing(values, close), _IDENTITIES[self.name]
        if abs(identity) == jnp.inf and values.dtype == bool:
            identity = identity > 0
        elif abs(identity) == jnp.inf and values.dtype.kind in "iu":
            identity = jnp.iinfo(values.dtype).max if identity > 0 else jnp.iinfo(values.dtype).min
        reduction = Step(self.eqn, self.inputs[:1], self.in_indicator, self.outputs)
        (result,) = reduction.apply([jnp.where(is_missing, jnp.asarray(identity, values.dtype), values)])
        return [jnp.where(is_missing.all(axis=1), jnp.nan, result) if result.dtype.kind == "f" else result]


class MissingCount(Step):
    """The number of assets that a `MaskedReduction` with the same inputs skips."""

    def apply(self, arguments: Sequence[Any], **overrides: Any) -> list[Any]:
        return [_is_missing(*arguments).sum(axis=1, dtype=self.outputs[0].aval.dtype)]


class MeanDivision(Step):
    """The division in a mean or a variance. Its last input is the `MissingCount` to subtract."""

    def apply(self, arguments: Sequence[Any], **overrides: Any) -> list[Any]:
        total, count, missing_count = arguments
        return super().apply([total, count - missing_count.reshape(total.shape)])


class MaskedCopy(Step):
    """A copy that is NaN for unlisted assets. Its inputs are the operand and the closes."""

    def apply(self, arguments: Sequence[Any], **overrides: Any) -> list[Any]:
        values, close = arguments
        # XLA would repeat a `where` inside each consumer, such as for every pair in `rank`; not a division.
        return [values / (0.0 * close + 1.0).astype(values.dtype)]


def mask_missing_assets(graph: Graph, close: Value) -> None:
    """Rewrite `graph` in place. `close` is its input of bars x assets, which is NaN for unlisted assets."""
    permuted = _find_permuted_values(graph, close.shape)
    graph.steps = [new for step in graph.steps for new in _rewrite_step(step, graph, close, permuted)]
    graph.live_values |= {value for step in graph.steps for value in step.inputs}


def find_unmasked_operations(graph: Graph, columns: Iterable[Value], shape: tuple[int, ...]) -> list[str]:
    """Return descriptions of the operations across assets that a missing asset's NaN would corrupt."""
    may_be_nan, descriptions = set(columns), []
    for step in graph.steps:
        operands = [index for index, x in enumerate(step.inputs) if x in may_be_nan]
        is_plain = type(step) is Step and not step.in_indicator
        if is_plain and any(step.inputs[x].shape == shape and _is_across_assets(step, x) for x in operands):
            descriptions.append(_DESCRIPTIONS[step.name])
        # A `where` with a condition for each asset is assumed to replace the NaNs.
        is_select = is_plain and step.name == "select_n"
        if operands and not (is_select and find_origin(step.inputs[0]).shape == step.outputs[0].shape):
            may_be_nan.update(x for x in step.outputs if x.is_float)
    return descriptions


def _find_permuted_values(graph: Graph, shape: tuple[int, ...]) -> set[Value]:
    """Return the values of `shape` whose columns may not be in the assets' order, as after a sort."""
    ordered, permuted = {x for x in graph.inputs if x.shape == shape}, set()
    for step in graph.steps:
        outputs = [x for x in step.outputs if x.shape == shape]
        if not (step.in_indicator or step.name in ELEMENTWISE or step.name == "broadcast_in_dim"):
            permuted.update(outputs)
        elif ordered.intersection(step.inputs):
            ordered.update(outputs)
        elif permuted.intersection(step.inputs):
            permuted.update(outputs)
    return permuted


def _rewrite_step(step: Step, graph: Graph, close: Value, permuted: set[Value]) -> list[Step]:
    """Return the steps that replace `step`."""
    if step.outputs[0] in graph.listing_masks - permuted and step.outputs[0].shape == close.shape:
        return [_replace_step(step, MaskedCopy, close)]
    if step.in_indicator:
        return [step]
    if step.name in _IDENTITIES and step.inputs[0].shape == close.shape and step.eqn.params["axes"] == (1,):
        is_exempt = _is_nan_query(step) or _is_weighted_sum(step, graph)
        mask = step.inputs[0] if step.inputs[0] in permuted else close  # Then only its own NaNs are skipped.
        return [step if is_exempt else _replace_step(step, MaskedReduction, mask)]
    if step.name == "div" and step.inputs[0].shape[1:] in ((), (1,)):
        total = find_origin(step.inputs[0]).step
        is_masked_sum = isinstance(total, MaskedReduction) and total.name == "reduce_sum"
        if total and is_masked_sum and _is_asset_count(step.inputs[1], close.shape[1]):
            counter = MissingCount(total.eqn, total.inputs, in_indicator=False)
            counter.outputs = [Value(total.outputs[0].aval.update(dtype=step.outputs[0].aval.dtype), counter)]
            return [counter, _replace_step(step, MeanDivision, counter.outputs[0])]
    return [step]


def _replace_step(step: Step, step_type: type[Step], extra_input: Value) -> Step:
    replacement = step_type(step.eqn, [*step.inputs, extra_input], step.in_indicator, step.outputs)
    step.outputs[0].step = replacement
    return replacement


def _is_missing(values: Array, close: Array) -> Array:
    return jnp.isnan(values) | jnp.isnan(close)


def _is_nan_query(reduction: Step) -> bool:
    """Return whether `reduction` queries the missing assets themselves, as `isnan(x).any(axis=1)` does."""
    operand = reduction.inputs[0]
    is_test = is_nan_test(find_origin(operand).step)
    return is_test and (reduction.name != "reduce_sum" or is_true_on_nan(operand))


def _is_weighted_sum(reduction: Step, graph: Graph) -> bool:
    """Return whether `reduction` is a basket with a fixed weight for each asset, which needs every leg.

    A sum that normalises its own operand, as in `w / w.sum(...)`, is not one.
    """
    operand = reduction.inputs[0]
    if reduction.name != "reduce_sum" or operand.step is None or operand.step.name != "mul":
        return False
    has_weights = any(find_origin(x).shape == operand.shape[1:] for x in operand.step.inputs)
    return has_weights and not any(x.name == "div" and x.inputs[0] is operand for x in graph.steps)


def _is_asset_count(value: Value, asset_count: int) -> bool:
    """Return whether `value` is the number of assets, or that less a variance's degrees of freedom."""
    value = find_origin(value)
    if value.step and value.step.name == "sub" and not value.shape:
        value = find_origin(value.step.inputs[0])
    return value.constant is not None and not value.shape and bool(value.constant == asset_count)


def _is_across_assets(step: Step, operand_index: int) -> bool:
    """Return whether `step` is one of `_DESCRIPTIONS`, along the second axis of that operand."""
    params = step.eqn.params
    if step.name == "dot_general":
        return 1 in params["dimension_numbers"][0][operand_index]
    axes = params.get("axes") or (params.get("dimension", params.get("axis", 1)),)
    return step.name in _DESCRIPTIONS and axes == (1,)
