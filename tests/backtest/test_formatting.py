import numpy as np

from backtest.formatting import format_probability, format_rate, format_return, format_significant


def test_extreme_and_undefined_values_are_formatted_without_misleading_rounding():
    assert [format_return(x) for x in (0.0, 12.345, np.nan, 1e30)] == [
        "0.0%",
        "+1,234.5%",
        "n/a",
        "+1.0e+32%",
    ]
    assert [format_probability(x) for x in (1e-9, 0.0504, 0.99996, np.nan)] == [
        "< 0.001",
        "0.050",
        "> 0.999",
        "n/a",
    ]
    assert [format_significant(x, 6) for x in (0.00001234567, 1234567.8)] == [
        "1.23457e\N{MINUS SIGN}05",
        "1,234,568",
    ]
    assert format_rate(0.00055) == "0.055%"
