"""Format numbers for reports and messages.

NaN is formatted as "n/a". Negative numbers use the Unicode minus sign, and infinity its Unicode symbol.
"""

import math
from typing import Any

import numpy as np

_SCIENTIFIC_THRESHOLD = 1e12


def format_number(value: float, decimals: int = 2, sign: str = "") -> str:
    """Format `value` with thousands separators. Pass `sign="+"` to show the sign of a positive value."""
    spec = f"{sign}z,.{decimals}f" if abs(value) < _SCIENTIFIC_THRESHOLD else f"{sign}.1e"
    return "n/a" if math.isnan(value) else _replace_ascii_symbols(format(value, spec))


def format_significant(value: float, digit_count: int = 4) -> str:
    """Format `value` to `digit_count` significant digits, or as an integer if its integer part is longer."""
    if 10 ** (digit_count - 1) <= abs(value) < _SCIENTIFIC_THRESHOLD or math.isnan(value):
        return format_number(value, 0)
    return _replace_ascii_symbols(f"{value:z,.{digit_count}g}")


def format_percent(fraction: float, decimals: int = 1, sign: str = "") -> str:
    """Format a fraction as a percentage: 0.125 becomes "12.5%"."""
    return format_number(100 * fraction, decimals, sign) + "%" * math.isfinite(fraction)


def format_return(fraction: float, decimals: int = 1) -> str:
    """Format a return as a percentage, with a sign unless it is zero: 0.125 becomes "+12.5%"."""
    return format_percent(fraction, decimals, "+" if fraction else "")


def format_rate(fraction: float) -> str:
    """Format a fee or an interest rate as a percentage to 3 significant digits: 0.00055 becomes "0.055%"."""
    return f"{format_significant(100 * fraction, 3)}%"


def format_probability(probability: float) -> str:
    """Format a probability to 3 decimals, or as "< 0.001" or "> 0.999" so that it never rounds to 0 or 1."""
    if 0 <= probability < 0.001:
        return "< 0.001"
    return "> 0.999" if probability > 0.999 else format_number(probability, 3)


def format_count(count: int, noun: str) -> str:
    """Format a count with a singular or plural noun: "1 trade", "1,200 trades"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(years: float) -> str:
    """Format a duration in years, or in days if it is shorter than one year."""
    if not math.isfinite(years):
        return "n/a"
    return (
        f"{format_number(years, 1)} years" if years >= 1 else f"{format_significant(365.25 * years, 3)} days"
    )


def format_parameter(value: Any) -> str:
    """Format a parameter value for display: a float is rounded, an array truncated and a function named."""
    if isinstance(value, np.ndarray):
        return np.array2string(
            value, threshold=6, edgeitems=2, separator=", ", formatter={"all": format_parameter}
        )
    return format_significant(value) if isinstance(value, float) else str(getattr(value, "__name__", value))


def _replace_ascii_symbols(text: str) -> str:
    return text.replace("-", "\N{MINUS SIGN}").replace("inf", "\N{INFINITY}")
