import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from jaxbo import Choice, Float, Int
from jaxbo.optuna.distributions import create_converter


@pytest.mark.parametrize(
    ("distribution", "parameter", "jaxbo_values", "optuna_values"),
    [
        (FloatDistribution(-3, 5), Float(0, 1), [0, 0.25, 1], [-3.0, -1.0, 5.0]),
        (FloatDistribution(1e-5, 0.1, log=True), Float(0, 1), [0, 0.5, 1], [1e-5, 1e-3, 0.1]),
        (FloatDistribution(-10.2, 10.2, step=0.1), Int(0, 204), [0, 103, 204], [-10.2, 0.1, 10.2]),
        (FloatDistribution(0, 1, step=1e-12), Float(0, 1), [0, 0.3, 1], [0.0, 0.3, 1.0]),
        (IntDistribution(3, 9, step=2), Int(0, 3), [0, 1, 3], [3, 5, 9]),
        (IntDistribution(2, 100, log=True), Int(2, 100, log=True), [2, 7, 100], [2, 7, 100]),
        (IntDistribution(0, 2**62), Float(0, 1), [0, 0.5, 1], [0, 2**61, 2**62]),
        (IntDistribution(1, 10**14, log=True), Float(0, 1), [0, 0.5, 1], [1, 10**7, 10**14]),
        (CategoricalDistribution([None, "a", 2.5]), Choice([0, 1, 2]), [0, 1, 2], [None, "a", 2.5]),
    ],
)
def test_conversion_round_trips_within_distribution(distribution, parameter, jaxbo_values, optuna_values):
    converter = create_converter(distribution)
    values = [converter.convert_to_optuna(value) for value in jaxbo_values]
    assert converter.parameter == parameter
    assert values == pytest.approx(optuna_values)
    assert [*map(type, values)] == [*map(type, optuna_values)]
    assert all(distribution._contains(distribution.to_internal_repr(value)) for value in values[::2])
    assert [converter.convert_from_optuna(value) for value in optuna_values] == pytest.approx(jaxbo_values)
    assert converter.convert_from_optuna(-99) is converter.convert_from_optuna("other") is None
