"""What a search maximises, and which point of a Pareto front it selects when there are several goals."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

import jaxbo
from backtest.metrics import METRICS
from backtest.runs.scoring import CustomMetric, ResolvedMetrics, resolve_metrics
from jaxbo.numerics.pareto import find_compromise_row, find_non_dominated

Goal: TypeAlias = str | CustomMetric
ObjectiveArgument: TypeAlias = Goal | Mapping[Goal, float] | Sequence[Goal]
Limits: TypeAlias = Mapping[str, float] | None

SCORE, SCORE_ERROR = "value", "value_error"  # The trial columns of the weighted sum and its standard error.
_REQUIRED_METRICS = ("sharpe", "sharpe_error", "trades", "ruined")  # Scoring and selection read these.
_MIN_SHARPE_FRACTION = 0.5


@dataclass(frozen=True)
class Objective:
    """A weighted sum of metrics to maximise, subject to limits on other metrics.

    Attributes:
        weights: The weight of each metric in the score. With several goals, this is the first goal alone.
        other_goals: The sign of each further goal: 1 to maximise it, -1 to minimise it.
        metrics: Every metric that a trial measures, with its function, or None for a built-in metric.
        at_least, at_most: The lower and upper limits, by metric.
    """

    weights: dict[str, float]
    other_goals: dict[str, float]
    metrics: ResolvedMetrics
    at_least: Mapping[str, float]
    at_most: Mapping[str, float]

    def __hash__(self) -> int:
        return hash(tuple(self.weights.items()))

    @classmethod
    def parse(cls, objective: Any, at_least: Limits = None, at_most: Limits = None) -> "Objective":
        """Validate the arguments of `tune` that have these names, and return the objective they define."""
        weights, goals = objective, [objective] if _is_metric(objective) else objective
        others: ResolvedMetrics = {}
        if isinstance(goals, list | tuple) and goals and all(map(_is_metric, goals)):
            first, *rest = resolve_metrics(goals).items()
            if len(rest) + 1 < len(goals):
                raise ValueError(f"objective must name each goal once, got {goals!r}; remove the duplicate")
            weights, others = {goals[0]: _get_sign(*first)}, dict(rest)
        values = weights.values() if isinstance(weights, Mapping) else ()
        if not (all(isinstance(x, Real) and math.isfinite(x) for x in values) and any(values)):
            raise ValueError(
                "objective must be a metric, a dict of finite weights that are not all zero, such as "
                "{'sharpe': 1, 'max_drawdown': -2}, or a list of goals, such as ['sharpe', 'max_drawdown'], "
                f"got {objective!r}"
            )
        for name, limits in {"at_least": at_least, "at_most": at_most}.items():
            if not isinstance(limits, Mapping | None):
                raise ValueError(f"{name} must be a dict by metric, such as {{'trades': 30}}, got {limits!r}")
        terms, at_least, at_most = resolve_metrics(list(weights)), dict(at_least or {}), dict(at_most or {})
        limited = [name for name in (*at_least, *at_most) if name not in terms | others]
        metrics = resolve_metrics([*_REQUIRED_METRICS, *limited]) | terms | others
        signs = {name: _get_sign(name, function) for name, function in others.items()}
        return cls(dict(zip(terms, map(float, values), strict=True)), signs, metrics, at_least, at_most)

    def convert_to_argument(self) -> ObjectiveArgument:
        """Return an equivalent value for the `objective` argument of `tune`."""
        if self.other_goals:
            return [self.metrics[name] or name for name in self.weights | self.other_goals]
        return {self.metrics[name] or name: weight for name, weight in self.weights.items()}

    def build_problem(self, space: Any, where: Callable[[Any], Any] | None) -> jaxbo.Problem:
        """Return the problem of optimising this objective over `space`, under the constraint `where`."""
        higher, lower = ([name for name, x in self.other_goals.items() if x == sign] for sign in (1, -1))
        rest: dict[str, Any] = {"where": where, "at_least": self.at_least, "at_most": self.at_most}
        error = None if self.other_goals else SCORE_ERROR
        return jaxbo.Problem(space, maximize=[SCORE, *higher], minimize=lower, standard_error=error, **rest)


def _is_metric(value: Any) -> bool:
    return isinstance(value, str) or callable(value)


def _get_sign(name: str, function: CustomMetric | None) -> float:
    """Return -1 for a built-in metric that is better when lower, and 1 for any other metric."""
    return -1.0 if function is None and METRICS[name].is_lower_better else 1.0


def select_pareto_point(goals: np.ndarray, sharpes: np.ndarray) -> int:
    """Return the index of the point nearest the ideal, among those with at least half the best Sharpe ratio.

    A parameter set that rarely trades has the lowest drawdown, volatility and cost. Without the filter it
    would widen every goal's range, and bias the selection towards not trading.

    Args:
        goals: The points of a Pareto front, with shape (points, goals). Higher is better.
        sharpes: The Sharpe ratio of each point. A tie goes to the higher one.
    """
    indices = np.argsort(-sharpes, kind="stable")
    best = sharpes[indices[0]]
    indices = indices[sharpes[indices] >= min(_MIN_SHARPE_FRACTION * best, best)]
    return int(indices[find_compromise_row(goals[indices])])


def find_pareto_incumbents(trials: np.ndarray, goals: np.ndarray, sharpes: np.ndarray) -> dict[int, int]:
    """Map each of `trials` that changes the selected Pareto point to the trial that is selected after it."""
    front, changes, incumbent = trials[:0], {}, -1
    for trial in trials.tolist():
        front = np.append(front, trial)
        front = front[find_non_dominated(goals[front])]
        if (selected := int(front[select_pareto_point(goals[front], sharpes[front])])) != incumbent:
            changes[trial] = incumbent = selected
    return changes
