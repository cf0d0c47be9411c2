"""How a trial is scored, and the settings that all the searches of one `tune` call share.

`score_trials` is the only definition of a trial's score. The searches on the host call it with NumPy arrays,
locally or on an executor's workers, and the sign-flip test calls it inside its compiled program.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

import jaxbo
from backtest.compute.batching import ParameterSets, map_in_threads
from backtest.compute.estimates import Workload
from backtest.compute.executors import WorkerPool
from backtest.metrics import METRICS
from backtest.runs.backtester import check_trace_digest, compute_trace_digest
from backtest.runs.scoring import score_markets
from backtest.tuning.objective import SCORE, SCORE_ERROR, Objective
from backtest.tuning.windows import MarketHistory, split_training_rows
from jaxbo.runtime.devices import count_cores

Outcomes = dict[str, Any]  # The score and the metrics by name, each with an element for each trial.
_FEASIBILITY_DRAWS = 1024


class ScoringPlan(NamedTuple):
    """What a trial is scored on. It is hashable, so that it can be part of a compilation cache's key.

    Attributes:
        objective: The metrics to measure, and their weights.
        windows: The windows to backtest.
        train_length: The number of training rows, of which a partial budget's `windows` cover only some.
    """

    objective: Objective
    windows: tuple[range, ...]
    train_length: int


def score_trials(plan: ScoringPlan, backtest: Callable[[range], Mapping[str, Any]]) -> Outcomes:
    """Backtest each window of `plan`, aggregate the metrics over the windows, and add the weighted score.

    The score is NaN for a trial that never trades, which would otherwise beat every losing one, and for a
    ruined one, whose mean return can be positive.

    Args:
        plan: The objective and the windows.
        backtest: Returns the trials' metrics on one window, as NumPy or JAX arrays.
    """
    results = list(map(backtest, plan.windows))
    xp, lengths = results[0]["sharpe"].__array_namespace__(), list(map(len, plan.windows))

    def aggregate_metric(name: str) -> Any:
        values = [metrics[name] for metrics in results]
        aggregation = METRICS[name].aggregation if name in METRICS else "mean"
        if aggregation == "sum":  # Extrapolated to all training rows, so that a limit applies at any budget.
            return sum(values) / (sum(lengths) / plan.train_length)
        if aggregation == "max":
            return reduce(xp.maximum, values)
        terms = [length / sum(lengths) * value for length, value in zip(lengths, values, strict=True)]
        return xp.sqrt(sum(term**2 for term in terms)) if aggregation == "quadrature" else sum(terms)

    outcomes = {name: aggregate_metric(name) for name in plan.objective.metrics}
    score = sum(weight * outcomes[name] for name, weight in plan.objective.weights.items())
    is_usable = (outcomes["trades"] > 0) & (outcomes["ruined"] == 0)
    # The sampler treats scores as exact: all trials share one history, and so most of their sampling error.
    return outcomes | {SCORE: xp.where(is_usable, score, math.nan), SCORE_ERROR: xp.zeros_like(score)}


class TrialGroup(NamedTuple):
    """Trials of one search that share their non-numeric options and their budget, and so run as one sweep."""

    trials: list[int]
    sets: ParameterSets
    train: Sequence[range]
    budget_fraction: float


@dataclass(frozen=True, eq=False)
class SearchProcedure:
    """How to get from a training window to parameters.

    Attributes:
        history: The markets, without the holdout.
        problem: The search space, its constraint, and the goals and limits of `objective`.
        objective: What a trial's score is.
        sampler, trials, batch, windows, choose: The arguments of `tune`, with defaults filled in.
    """

    history: MarketHistory
    problem: jaxbo.Problem
    objective: Objective
    sampler: Any
    trials: int
    batch: int
    windows: int
    choose: str

    @property
    def parameters(self) -> dict[str, Any]:
        """The `jaxbo` parameters of the search space, by name."""
        return {name: parameter for name, parameter, _ in self.problem.space.iterate_parameters()}

    def redefine_problem(self, objective: Objective, space: Any) -> "SearchProcedure":
        """Return this procedure with another `objective` and `space`, under the same constraint."""
        where = self.problem.constraint.function if self.problem.constraint else None
        return replace(self, objective=objective, problem=objective.build_problem(space, where))

    def get_budget_fraction(self, budget: float | None) -> float:
        """Return a trial's `budget` as a fraction of the sampler's full budget."""
        return 1.0 if budget is None else budget / self.sampler.budgets[-1]

    def restore_budget_fraction(self, rounded: float) -> float:
        """Return the exact budget fraction that the trial table stores as `rounded`."""
        budgets = getattr(self.sampler, "budgets", None) or [None]
        return min(map(self.get_budget_fraction, budgets), key=lambda fraction: abs(fraction - rounded))

    def plan_scoring(self, train: Sequence[range], budget_fraction: float) -> ScoringPlan:
        """Return the plan for scoring a trial on `budget_fraction` of the training rows `train`."""
        ranges = split_training_rows(train, self.windows, budget_fraction)
        if not (windows := tuple(filter(self.history.select_accounts, ranges))):
            raise ValueError(
                f"a training window must be long enough to fill an order, got {sum(map(len, ranges))} bars; "
                "reduce folds or delay"
            )
        return ScoringPlan(self.objective, windows, sum(map(len, train)))

    def score_sets(
        self, sets: ParameterSets, train: Sequence[range], budget_fraction: float = 1.0, search_count: int = 1
    ) -> Outcomes:
        """Score `sets` on the rows `train`. `search_count` is the number of searches running concurrently."""
        workload = Workload(min(search_count, count_cores()), -(-self.trials // self.batch))
        plan, select = self.plan_scoring(train, budget_fraction), self.history.select_accounts
        return score_trials(plan, lambda x: score_markets(select(x), sets, self.objective.metrics, workload))

    def score_groups(self, groups: Sequence[TrialGroup], workers: WorkerPool | None) -> Iterator[Outcomes]:
        """Yield the outcomes of each group in order. The `workers`, if any, must share this procedure."""
        if workers is None:
            return iter(map_in_threads(lambda x: self.score_sets(x.sets, x.train, x.budget_fraction), groups))
        return workers.map_tasks(_score_on_worker, map(self._build_task, groups))

    def _build_task(self, group: TrialGroup) -> tuple[TrialGroup, str]:
        """Return `group` with its options replaced by their indices, and the digest of its traces."""
        indices = {name: int(self.parameters[name].encode_value(x)) for name, x in group.sets.choices.items()}
        expected_digest = compute_trace_digest(self.history.backtesters, group.sets)
        return group._replace(sets=group.sets._replace(choices=indices)), expected_digest


def _score_on_worker(procedure: SearchProcedure, task: tuple[TrialGroup, str]) -> Outcomes:
    (_, sets, train, budget_fraction), expected_digest = task
    options = {name: procedure.parameters[name].options[index] for name, index in sets.choices.items()}
    sets = sets._replace(choices=options)
    check_trace_digest(procedure.history.backtesters, sets, expected_digest)
    return procedure.score_sets(sets, train, budget_fraction)


def build_reference_set(problem: jaxbo.Problem) -> ParameterSets:
    """Return a fixed parameter set with which to trace the strategy.

    If the space has options, the set satisfies `where`, since the strategy need not work on forbidden ones.
    """
    space = problem.space
    sets = ParameterSets.create_from_params(space.decode_values(space.cube.default_point))
    if not sets.choices or problem.constraint is None:
        return sets
    points = space.cube.snap_points(np.random.default_rng(0).random((_FEASIBILITY_DRAWS, space.dimensions)))
    point = points[problem.is_allowed_on_host(points).argmax()]
    return ParameterSets.create_from_params(space.completed(space.decode_values(point)))
