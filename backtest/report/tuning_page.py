"""The report of a `Tuned`. templates/tuned.html lays it out."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

import jaxbo
from backtest.formatting import format_parameter
from backtest.report.charts import Dimension, build_pareto_chart
from backtest.report.page import Page, Source, convert_to_source
from backtest.report.svg import Chart, build_category_axis, build_numeric_axis
from backtest.runs.segment import EquitySegment, RunSegment
from backtest.tuning.result import Tuned
from backtest.validation.splits import WalkForward


class TuningPage(Page):
    """The page of a walk-forward search. It reads the holdout only after `Tuned.open_holdout` was called.

    Attributes:
        holdout: The run on the holdout, or None if that is unopened.
        out_of_sample: The walk-forward record and any opened holdout, by heading.
        scores: The score of each trial of the final search. It is NaN if the trial failed, violated a
            limit or ran on a partial budget.
    """

    template = "tuned.html"

    def __init__(self, tuned: Tuned) -> None:
        super().__init__(tuned.unsealed_history.backtesters)
        self.tuned, self.procedure = tuned, tuned.procedure
        self.holdout = RunSegment(tuned.opened_holdout) if tuned.opened_holdout else None
        self.out_of_sample: dict[str, EquitySegment] = {"Walk-forward": tuned.record}
        self.out_of_sample |= {"Holdout": self.holdout} if self.holdout else {}
        self.scores = np.where(np.isfinite(tuned.final_search.scores), tuned.final_search.scores, np.nan)

    @property
    def segments(self) -> dict[str, EquitySegment]:
        """The in-sample run and the out-of-sample segments, by heading."""
        return {"In sample": self.tuned.in_sample, **self.out_of_sample}

    @property
    def sharpe_intervals(self) -> dict[str, tuple[float, float, float]]:
        """The Sharpe ratio and its 90% interval, for each segment that traded and was not ruined."""
        return {
            name: (segment.sharpe, *segment.sharpe_interval)
            for name, segment in self.segments.items()
            if segment.get_count("trades") and not segment.is_ruined
        }

    @cached_property
    def chosen_params(self) -> list[dict[str, Any]]:
        """The active parameters that each fold and then the final search chose; empty if none was usable."""
        winners = (search.winner for search in (*self.tuned.fold_searches, self.tuned.final_search))
        return [
            self.procedure.problem.space.encode_params(x.params)[0] if x.is_usable else {} for x in winners
        ]

    @property
    def score_formula(self) -> str:
        """The objective as text, such as "sharpe - 2 * max_drawdown"."""
        weights = self.procedure.objective.weights.items()
        terms = (f"{'-' if x < 0 else '+'} {f'{abs(x):g} * ' * (abs(x) != 1)}{name}" for name, x in weights)
        return " ".join(terms).removeprefix("+ ")

    @property
    def scored_trial_count(self) -> int:
        """The number of `scores` that are not NaN."""
        return int(np.isfinite(self.scores).sum())

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """The chart coordinates of each scalar parameter."""
        parameters = self.procedure.parameters
        tables = self.tuned.trials, pd.DataFrame(self.chosen_params, columns=list(parameters), dtype=object)
        return [
            _build_dimension(name, parameter, *(table[name] for table in tables))
            for name, parameter in parameters.items()
            if not parameter.array_shape
        ]

    @property
    def goals(self) -> list[str]:
        """The names of the goals of a multi-objective search; empty if there is only one."""
        objective = self.procedure.objective
        return [*objective.weights, *objective.other_goals] if objective.other_goals else []

    @property
    def pareto_chart(self) -> Chart:
        """The chart of the first two goals."""
        x, y = (self.tuned.trials[goal][np.isfinite(self.scores)] for goal in self.goals[:2])
        return build_pareto_chart(x, y, self.tuned.pareto.index, self.tuned.final_search.best_trial)

    def format_python_call(self) -> str:
        tuned, procedure, strategy = self.tuned, self.procedure, self.backtesters[0].strategy
        space, where = (
            procedure.parameters,
            procedure.problem.constraint and procedure.problem.constraint.function,
        )
        is_default = getattr(strategy, "space", None) == space and getattr(strategy, "where", None) is where
        optional_arguments = {
            "space": not is_default and space,
            "where": not is_default and where,
            "at_least": procedure.objective.at_least,
            "at_most": procedure.objective.at_most,
            "sampler": procedure.sampler != jaxbo.Bayes() and procedure.sampler,
            "permutations": tuned.permutations,
        }
        folds = tuned.folds
        return self._format_call(
            "backtest.tune",
            **{name: value for name, value in optional_arguments.items() if value},
            objective=procedure.objective.convert_to_argument(),
            **{name: getattr(procedure, name) for name in ("trials", "batch", "windows", "choose")},
            folds=Source(f"backtest.{convert_to_source(folds)}") if isinstance(folds, WalkForward) else folds,
            holdout=_find_holdout_fraction(tuned.holdout_bar_count, len(tuned.searched)),
            seed=tuned.seed,
        )


def _build_dimension(name: str, parameter: Any, trials: pd.Series, choices: pd.Series) -> Dimension:
    """An option's coordinate is its index. `choices` holds each fold's value, and then the final one."""
    if isinstance(parameter, jaxbo.Choice):
        axis = build_category_axis(list(map(format_parameter, parameter.options)))
        trials, choices = (list(map(parameter.encode_value, values)) for values in (trials, choices))
    else:
        is_integer = isinstance(parameter, jaxbo.Int)
        axis = build_numeric_axis(parameter.low, parameter.high, log=parameter.log, integer=is_integer)
    trial_values, chosen = np.array(trials, float), np.array(choices, float)
    return Dimension(name, axis, trial_values, chosen[:-1], chosen[-1], not parameter.axis.unordered)


def _find_holdout_fraction(holdout_count: int, searched_count: int) -> float:
    """Return the `holdout` argument with the fewest decimals that holds out `holdout_count` bars."""
    bar_count = holdout_count + searched_count
    fractions = (round(1 - searched_count / bar_count, decimals) for decimals in range(1, 17))
    return next(x for x in fractions if round(x * bar_count) == holdout_count)
