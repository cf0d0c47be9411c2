"""Converting Optuna's distributions to normalised parameters, so that similar spaces share one program."""

import math
from typing import Any, Protocol

from optuna.distributions import CategoricalDistribution, IntDistribution

from jaxbo.space.choice import Choice
from jaxbo.space.parameters import Float, Int, Parameter

_MAX_STEPS = 2**32  # A finer grid is searched as a continuum, and rounded.


class Converter(Protocol):
    """Converts values between one Optuna distribution and the jaxbo `parameter` that represents it."""

    @property
    def parameter(self) -> Parameter: ...

    def convert_from_optuna(self, value: Any) -> Any:
        """Return the nearest value of `parameter`, or `None` if `value` is outside the distribution."""

    def convert_to_optuna(self, value: Any) -> Any:
        """Return the distribution's value for a value of `parameter`."""


def create_converter(distribution: Any) -> Converter:
    """Return the converter for a categorical, integer or float distribution."""
    return (
        _CategoricalConverter if isinstance(distribution, CategoricalDistribution) else _NumericConverter
    )(distribution)


class _CategoricalConverter:
    """Represents a choice by its index."""

    def __init__(self, distribution: CategoricalDistribution) -> None:
        self._distribution = distribution
        self.parameter = Choice(range(len(distribution.choices)))

    def convert_from_optuna(self, value: Any) -> int | None:
        try:
            return int(self._distribution.to_internal_repr(value))
        except ValueError:
            return None

    def convert_to_optuna(self, value: int) -> Any:
        return self._distribution.choices[value]


class _NumericConverter:
    """Represents a number by its step index or its fraction of the range. Log-scale integers are kept."""

    def __init__(self, distribution: Any) -> None:
        self._type = int if isinstance(distribution, IntDistribution) else float
        self._low, self._high, self._step = distribution.low, distribution.high, distribution.step
        self._log, self._origin = distribution.log, 0 if distribution.log else distribution.low
        step_count = (self._high - self._origin) / self._step if self._step else math.inf
        self._is_discrete = step_count <= _MAX_STEPS
        self._start, self._end = (
            self._convert_to_linear_scale(self._low),
            self._convert_to_linear_scale(self._high),
        )
        self.parameter = (
            Int(self._count_steps(self._low), round(step_count), log=self._log)
            if self._is_discrete
            else Float(0, 1)
        )

    def _convert_to_linear_scale(self, value: float) -> float:
        return math.log(value) if self._log else value

    def _count_steps(self, value: float) -> int:
        return round((value - self._origin) / self._step)

    def convert_from_optuna(self, value: Any) -> float | None:
        try:
            if not self._low <= value <= self._high:
                return None
        except TypeError:
            return None
        if self._is_discrete:
            return self._count_steps(value)
        return (self._convert_to_linear_scale(float(value)) - self._start) / (self._end - self._start)

    def convert_to_optuna(self, value: float) -> float:
        if not self._is_discrete:
            value = self._start * (1 - value) + self._end * value
            value = math.exp(value) if self._log else value
        if self._step:
            value = self._origin + self._step * (value if self._is_discrete else self._count_steps(value))
        return self._type(min(max(value, self._low), self._high))
