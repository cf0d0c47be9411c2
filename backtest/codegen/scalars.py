"""JAX's elementwise primitives on scalars, with XLA's results for NaN, overflow and division by zero.

The range of each integer is tracked, so that a bounds check which cannot fail is never written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from backtest.codegen.writer import (
    BOOL,
    INT32,
    Bounds,
    Scalar,
    UnsupportedError,
    Writer,
    fits_dtype,
    get_c_type,
    get_dtype_bounds,
    make_literal,
)

PRELUDE = """\
template <class To, class From> __device__ inline To bit_cast(From from) {
To to;
memcpy(&to, &from, sizeof(to));
return to;
}
"""

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_MATH_FUNCTIONS = (
    *("acos", "asin", "atan", "atan2", "cbrt", "ceil", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1"),
    *("floor", "log", "log1p", "pow", "sin", "sinh", "sqrt", "tan", "tanh"),
)
# `{type}` is the C++ type to compute in, which holds the operands and the result.
_TEMPLATES = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _COMPARISONS.items()},
    **{name: f"({{type}}){{0}} {operator} ({{type}}){{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"{name}({{0}})" for name in _MATH_FUNCTIONS},
    **{name: f"{name}({{0}}, ({{type}}){{1}})" for name in ("atan2", "pow")},
    "abs": "fabs({0})",
    "is_finite": "fabs({0}) < 1.0 / 0.0",
    "logistic": "1 / (1 + exp(-{0}))",
    "max": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "min": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "neg": "-({type}){0}",
    "not": "!{0}",
    "rem": "fmod({0}, {1})",
    "rsqrt": "1 / sqrt({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "square": "({type}){0} * {0}",
}
_INTEGER_TEMPLATES = {
    "abs": "{0} < 0 ? -({type}){0} : {0}",
    "div": "{1} == 0 ? -1 : ({type}){0} / {1}",
    "not": "~{0}",
    "rem": "{1} == 0 ? {0} : ({type}){0} % {1}",
}


def apply_primitive(writer: Writer, name: str, *operands: Scalar, **params: Any) -> Scalar:
    """Write the elementwise primitive `name`, and return its result. `params` are the primitive's own."""
    if name in _RULES:
        return _RULES[name](writer, *operands, **params)
    dtype = BOOL if name in _COMPARISONS or name == "is_finite" else operands[0].dtype
    if simplified := _simplify_operation(name, operands):
        return simplified
    bounds = _propagate_bounds(name, operands)
    bounds = bounds if fits_dtype(bounds, dtype) else None
    if bounds and bounds[0] == bounds[1]:
        return make_literal(bounds[0], dtype)
    template = (_TEMPLATES | _INTEGER_TEMPLATES if dtype.kind == "i" else _TEMPLATES)[name]
    is_narrow = all(fits_dtype(operand.bounds, INT32) for operand in operands)
    c_type = get_c_type(dtype, bounds if is_narrow else None)
    expression = template.format(*(operand.text for operand in operands), type=c_type)
    return writer.get_or_define_variable(expression, dtype, bounds)


def compute_index(writer: Writer, name: str, *operands: Scalar | int) -> Scalar:
    """As `apply_primitive` on integers, written as far outside the open loops as its operands allow."""
    scalars = [x if isinstance(x, Scalar) else make_literal(x) for x in operands]
    with writer.enter(writer.find_scope(scalars)):
        return apply_primitive(
            writer, name, *(_translate_convert(writer, x, np.dtype(np.int64)) for x in scalars)
        )


def _propagate_bounds(name: str, operands: Sequence[Scalar]) -> Bounds | None:
    if len(operands) != 2 or not (operands[0].bounds and operands[1].bounds):
        return None
    (low, high), (other_low, other_high) = operands[0].bounds, operands[1].bounds
    products = [x * y for x in (low, high) for y in (other_low, other_high)]
    ranges = {
        "add": (low + other_low, high + other_high),
        "sub": (low - other_high, high - other_low),
        "mul": (min(products), max(products)),
        "max": (max(low, other_low), max(high, other_high)),
        "min": (min(low, other_low), min(high, other_high)),
        "lt": (int(high < other_low), int(low < other_high)),
        "ge": (int(low >= other_high), int(high >= other_low)),
    }
    if low >= 0 and other_low > 0:
        ranges |= {"div": (low // other_high, high // other_low), "rem": (0, min(high, other_high - 1))}
    return ranges.get(name)


def _simplify_operation(name: str, operands: Sequence[Scalar]) -> Scalar | None:
    if len(operands) != 2:
        return None
    left, right = operands
    for kept, other in ((left, right), (right, left)) if left.bounds and right.bounds else ():
        assert kept.bounds is not None
        assert other.bounds is not None
        if (
            (name == "max" and kept.bounds[0] >= other.bounds[1])
            or (name == "min" and kept.bounds[1] <= other.bounds[0])
            or (name, other.constant) in (("add", 0), ("mul", 1))
        ):
            return kept
    return None


def _translate_select(writer: Writer, selector: Scalar, *cases: Scalar) -> Scalar:
    if selector.constant is not None:
        return cases[int(selector.constant)]
    ranges = [case.bounds for case in cases if case.bounds]
    bounds = (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None
    earlier = "".join(f"{selector.text} == {index} ? {case.text} : " for index, case in enumerate(cases[:-1]))
    return writer.get_or_define_variable(earlier + cases[-1].text, cases[0].dtype, bounds)


def _translate_clamp(writer: Writer, low: Scalar, operand: Scalar, high: Scalar) -> Scalar:
    return apply_primitive(writer, "min", apply_primitive(writer, "max", operand, low), high)


def _translate_convert(writer: Writer, operand: Scalar, new_dtype: np.dtype, **_: Any) -> Scalar:
    if operand.dtype == new_dtype:
        return operand
    bounds = operand.bounds if fits_dtype(operand.bounds, new_dtype) else None
    if operand.constant is not None and (bounds or new_dtype.kind == "f"):
        return make_literal(operand.constant, new_dtype)
    expression = f"({get_c_type(new_dtype)}){operand.text}"
    if operand.dtype.kind == "f" and new_dtype.kind == "i":
        low, high = (make_literal(limit, new_dtype).text for limit in get_dtype_bounds(new_dtype) or ())
        x = operand.text
        expression = f"{x} != {x} ? 0 : {x} <= {low} ? {low} : {x} >= {high} ? {high} : {expression}"
    return writer.get_or_define_variable(expression, new_dtype, bounds)


def _raise_to_integer_power(writer: Writer, base: Scalar, y: int) -> Scalar:
    """Return the power by repeated squaring, in the order of JAX's own lowering."""
    if y < 0:
        power = _raise_to_integer_power(writer, base, -y)
        return apply_primitive(writer, "div", make_literal(1, base.dtype), power)
    power = make_literal(1, base.dtype)
    for bit in range(y.bit_length()):
        power = apply_primitive(writer, "mul", power, base) if y >> bit & 1 else power
        base = apply_primitive(writer, "mul", base, base)
    return power


def _translate_round(writer: Writer, operand: Scalar, rounding_method: int) -> Scalar:
    return writer.get_or_define_variable(
        f"{'rint' if rounding_method else 'round'}({operand.text})", operand.dtype
    )


def _reduce_precision(writer: Writer, operand: Scalar, exponent_bits: int, mantissa_bits: int) -> Scalar:
    """Round the mantissa to `mantissa_bits`, with ties to even."""
    layout, x = np.finfo(operand.dtype), operand.text
    if exponent_bits < layout.nexp:
        raise UnsupportedError(f"the strategy calls reduce_precision with exponent_bits={exponent_bits}")
    if (shift := layout.nmant - mantissa_bits) <= 0:
        return operand
    word = f"unsigned {get_c_type(np.dtype(f'int{layout.bits}'))}"
    bits = f"bit_cast<{word}>({x})"
    rounded = (
        f"({word})(({bits} + ({bits} >> {shift} & 1) + {2 ** (shift - 1) - 1}ULL) >> {shift} << {shift})"
    )
    expression = f"{x} != {x} ? {x} : bit_cast<{get_c_type(operand.dtype)}>({rounded})"
    return writer.get_or_define_variable(expression, operand.dtype)


_RULES: dict[str, Callable[..., Scalar]] = {
    "clamp": _translate_clamp,
    "convert_element_type": _translate_convert,
    "integer_pow": _raise_to_integer_power,
    "reduce_precision": _reduce_precision,
    "round": _translate_round,
    "select_n": _translate_select,
}
ELEMENTWISE = frozenset({*_TEMPLATES, *_RULES})
