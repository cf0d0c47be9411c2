"""Dimensional analysis of a traced strategy, which finds orders in percent or in units of price.

The range of an order cannot show such a mistake where prices are near 1, as a currency pair's are. Nor does a
large value prove one: a stop such as `p["k"] * atr(...) / close` is a fraction by construction, yet may
exceed 1 in a crash, or be 0 on a flat window. Its constant factor does tell: 200 makes it a percentage.

A value's *degree* is the power of the price that it scales with: 1 for a price or a difference of prices, and
0 for a ratio.
"""

import math
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from backtest.bars import PRICES
from backtest.tracing.graph import COMPARISONS, COPIES, Graph, Step, Value, find_origin

_SMOOTHING_INDICATORS = {"sma", "wma", "ema", "wilder", "lag", "rolling_sum", "rolling_max", "rolling_min"}
_LINEAR_INDICATORS = {*_SMOOTHING_INDICATORS, "rolling_std"}
_LINEAR_STEPS = {"neg", "abs", "copy", "broadcast_in_dim", "reshape", "squeeze", "slice"}
_LINEAR_STEPS |= {"reduce_sum", "reduce_max", "reduce_min", "cummax", "cummin"}
_MAGNITUDE_PRESERVING = COPIES | {"abs", "neg"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
_MAX_FRACTION_SCALE = 50.0


class Product(NamedTuple):
    """A value as the product of `scale`, the parameters `params`, and two `powers`.

    The first power is that of prices, and the second that of distances between prices.
    """

    scale: float = 1.0
    params: tuple[Value, ...] = ()
    powers: tuple[int, int] = (0, 0)

    @property
    def is_fraction(self) -> bool:
        """Whether this is a distance over a price, with no factor large enough to change its unit."""
        return self.powers == _RELATIVE_DISTANCE.powers and 0 < self.scale < _MAX_FRACTION_SCALE

    @property
    def is_percentage(self) -> bool:
        """Whether this is a distance over a price, times a round number of 100 or more."""
        scale = round(self.scale, 6)
        return self.powers == _RELATIVE_DISTANCE.powers and scale >= 100 and scale % 10 == 0


_PRICE, _DISTANCE, _RELATIVE_DISTANCE = (Product(powers=x) for x in ((1, 0), (0, 1), (-1, 1)))


class OrderUnits(NamedTuple):
    """What a trace shows about the units of the fields of `Orders` that must be fractions.

    Attributes:
        stop_products: The factors of each stop that can be factorised.
        price_fields: The fields that are in units of price.
        percent_fields: The fields that the strategy converts to percentages.
    """

    stop_products: dict[str, Product]
    price_fields: list[str]
    percent_fields: list[str]


def infer_order_units(
    graph: Graph, fields: Mapping[str, Value], columns: Mapping[str, Value], params: Iterable[Value]
) -> OrderUnits:
    """Return the units of `fields`, which are outputs of `graph`. `columns` and `params` are its inputs."""
    prices = _find_price_values(graph, columns)
    stops = {name: x for name, x in fields.items() if name != "position"}
    products = _factorise_values(graph, prices, params) if stops else {}
    stop_products = {name: products[x] for name, x in stops.items() if x in products}

    def is_in_percent(name: str, value: Value) -> bool:
        if name == "position":
            return value in _find_oscillator_values(graph, prices)
        product = stop_products.get(name, Product())
        return product.is_percentage or (not product.is_fraction and _is_scaled_by_100(value))

    distances = {name for name, product in stop_products.items() if product.powers == _DISTANCE.powers}
    price_fields = [name for name, x in fields.items() if x in prices or name in distances]
    percent_fields = [name for name, x in fields.items() if is_in_percent(name, x)]
    return OrderUnits(stop_products, price_fields, percent_fields)


def is_within_one(value: Value, depth: int = 8) -> bool:
    """Return whether the last `depth` steps prove that `value` is NaN or in [-1, 1], as a sign is."""
    step = value.step
    if value.aval.dtype == bool or value.primitive == "sign":
        return True
    if step is None:
        return value.constant is not None and bool(np.all(np.abs(value.constant) <= 1))
    preserves_bound = step.name in {*_MAGNITUDE_PRESERVING, "mul", "select_n"}
    return depth > 0 and preserves_bound and all(is_within_one(x, depth - 1) for x in step.operands)


def _find_price_values(graph: Graph, columns: Mapping[str, Value]) -> set[Value]:
    """Return the values of degree 1. The degree of a user's own column is unknown."""
    degrees: dict[Value, float | None] = {x: 1.0 if name in PRICES else None for name, x in columns.items()}
    for step in graph.steps:
        if not any(value in degrees for value in step.inputs):
            continue  # Constants and parameters have no entry.
        for output in step.outputs:
            if call := graph.indicators.get(output):
                degrees[output] = degrees.get(call.series) if call.name in _LINEAR_INDICATORS else None
            else:
                degrees[output] = None if step.in_indicator else _infer_degree(step, degrees)
    return {value for value, degree in degrees.items() if degree == 1}


def _infer_degree(step: Step, degrees: Mapping[Value, float | None]) -> float | None:
    """Return the degree of the output of a `step` that depends on a column, or `None` if it is unknown."""
    name, inputs = step.name, step.inputs
    input_degrees = [degrees[x] for x in inputs if x in degrees]
    if name in COMPARISONS or name == "sign" or step.outputs[0].aval.dtype == bool:
        return 0.0
    if name in _LINEAR_STEPS or name in COPIES:
        return input_degrees[0]
    known = [degree for degree in input_degrees if degree is not None]
    if len(known) < len(input_degrees):
        return None
    if name == "select_n":
        return max((degrees.get(x) or 0.0 for x in step.operands), key=abs)
    if name in _POWERS or name == "integer_pow":
        return known[0] * _POWERS.get(name, step.eqn.params.get("y", 1))
    if name == "mul":
        return 0.0 if any(_is_constant(x, 0) for x in inputs) else sum(known)
    if name == "div":  # A constant divisor may itself be a price.
        return (degrees.get(inputs[0]) or 0.0) - known[-1] if inputs[1] in degrees else None
    is_sum = name in ("add", "sub") and inputs[0] is not inputs[1]
    is_extreme = name in ("max", "min") and all(x in degrees or _is_constant(x, 0) for x in inputs)
    return known[0] if (is_sum or is_extreme) and len(set(known)) == 1 else None


def _is_scaled_by_100(value: Value, depth: int = 8) -> bool:
    """Return whether the last `depth` steps multiply by 100, and nothing after that may scale it back.

    In a quiet market such a stop stays below 1, where its range does not show the mistake.
    """
    if (step := value.step) is None or depth == 0:
        return False
    if step.name == "mul":
        return any(_is_constant(x, 100) for x in step.inputs) and any(x.shape for x in step.inputs)
    is_scaled = [_is_scaled_by_100(x, depth - 1) for x in step.inputs]
    if step.name == "div":
        return is_scaled == [True, False] and bool(step.inputs[1].shape)
    return step.name in {"select_n", *_LINEAR_STEPS} and any(is_scaled)


def _find_oscillator_values(graph: Graph, prices: Container[Value]) -> set[Value]:
    """Return the values that are an oscillator in percent, such as `rsi - 50` or `roc`, at its own scale."""
    oscillators: set[Value] = set()

    def is_oscillator(output: Value, step: Step) -> bool:
        if call := graph.indicators.get(output):
            is_smoothed = call.name in _SMOOTHING_INDICATORS and call.series in oscillators
            return is_smoothed or call.name == "_compute_rsi"
        if step.in_indicator:
            return False
        series = [x for x in step.inputs if x.shape]
        if step.name == "div":  # As in the stochastic oscillator.
            return step.inputs[0] in oscillators and all(x in prices for x in step.inputs)
        if step.name == "mul":
            has_change = any(x in prices or x.primitive == "sub" for x in series)
            return has_change and any(_is_constant(x, 100) for x in step.inputs)
        if step.name in ("add", "sub"):
            return len(series) == 1 and series[0] in oscillators
        if step.name not in ("neg", "abs", "copy", "select_n") or oscillators.isdisjoint(step.operands):
            return False
        return all(x in oscillators or find_origin(x).constant is not None for x in step.operands)

    for step in graph.steps:
        oscillators.update([x for x in step.outputs if is_oscillator(x, step)])
    return oscillators


def _factorise_values(
    graph: Graph, prices: Container[Value], params: Iterable[Value]
) -> dict[Value, Product]:
    """Return the values of `graph` that are a `Product`. `prices` are the values in units of price."""
    products = {x: Product(params=(x,)) for x in params if not x.shape}
    products |= {x: _PRICE for x in graph.inputs if x in prices}
    for step in graph.steps:
        for value in step.inputs:
            if value.constant is not None and not value.shape and value.aval.dtype.kind in "iuf":
                products[value] = Product(float(value.constant))
        for output in step.outputs:
            if call := graph.indicators.get(output):
                product = products.get(call.series) if call.name in _LINEAR_INDICATORS else None
                if product and call.name == "rolling_std" and product.powers == _PRICE.powers:
                    product = product._replace(powers=_DISTANCE.powers)
            else:
                product = None if step.in_indicator else _factorise_step(step, products)
            if product or output in prices:
                products[output] = product or _PRICE
    return products


def _factorise_step(step: Step, products: Mapping[Value, Product]) -> Product | None:
    if step.name == "sub" and _is_ratio_minus_one(step.inputs, products):
        return _RELATIVE_DISTANCE
    if not all(x in products for x in step.operands) or step.outputs[0].aval.dtype == bool:
        return None
    operands = [products[x] for x in step.operands]
    if step.name in _MAGNITUDE_PRESERVING:
        return operands[0]
    if step.name == "mul":
        return _multiply_products(*operands)
    if step.name == "div" and not operands[1].params and operands[1].scale:
        scale, _, (price_power, distance_power) = operands[1]
        return _multiply_products(operands[0], Product(1 / scale, (), (-price_power, -distance_power)))
    if step.name == "sub" and all(x == _PRICE for x in operands):
        return _DISTANCE
    if step.name not in ("max", "min", "select_n"):
        return None
    # NaN means no stop, and a constant fraction as a bound or an alternative does not change the unit.
    series = [
        x for x in operands if x.params or any(x.powers) or not (math.isnan(x.scale) or 0 < x.scale < 1)
    ]
    if len({x.powers for x in series}) != 1 or not series[0].powers[1]:
        return None
    params = () if step.name == "max" else sum((x.params for x in series), ())
    return Product(max(x.scale for x in series), params, series[0].powers)


def _multiply_products(left: Product, right: Product) -> Product | None:
    """Return the product, or `None` for a ratio of like series, which would be mistaken for a constant."""
    powers = left.powers[0] + right.powers[0], left.powers[1] + right.powers[1]
    params = tuple(dict.fromkeys(left.params + right.params))
    return None if powers == (0, 0) != left.powers else Product(left.scale * right.scale, params, powers)


def _is_ratio_minus_one(operands: list[Value], products: Mapping[Value, Product]) -> bool:
    """Return whether `operands` are 1 and a ratio of two prices, in either order."""
    return any(
        products.get(one) == Product()
        and ratio.step is not None
        and ratio.step.name == "div"
        and all(products.get(x) == _PRICE for x in ratio.step.inputs)
        for one, ratio in (operands, operands[::-1])
    )


def _is_constant(value: Value, number: float) -> bool:
    return value.constant is not None and bool(np.all(value.constant == number))
