"""Checking that stored trials, from a journal or from `earlier=`, came from the current objective.

Equal fingerprints confirm it at no cost. Otherwise a few stored trials are evaluated again and compared.
"""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.drivers.objective import ObjectiveProbe
from jaxbo.study.fingerprint import find_difference
from jaxbo.study.journal.events import Journal
from jaxbo.study.result import FINGERPRINT_ATTRIBUTE, Result
from jaxbo.study.table import TableRow, TrialRecord
from jaxbo.study.warm_start import read_earlier_rows

_TRIALS_PER_PROBE = 10
_RELATIVE_TOLERANCE = 1e-6  # A few roundings in float32.
_NOISE_REPEATS, _NOISE_DEVIATIONS = 3, 6.0


def check_journal(probe: ObjectiveProbe, journal: Journal) -> None:
    """Raise `ValueError` if the objective has changed and no longer reproduces the journal's values."""
    if probe.changed_names is None:
        return
    study, rows = probe.study, journal.history.rows
    for index in _choose_probe_rows(study.problem, rows):
        value = probe.evaluate_trial(study.get_trial(index))
        if isinstance(value, Exception):
            value.add_note(f"The objective has changed, so trial {index} was evaluated again for comparison.")
            raise value
        if mismatch := _describe_mismatch(study.problem, rows, index, [value]):
            raise ValueError(
                f"the journal {journal.path} is of a different objective: {' > '.join(probe.changed_names)} "
                f"has changed, and {mismatch}. Pass another path as journal=; or if the change is harmless "
                "and the difference is noise, pass check_objective=False"
            )


def add_earlier_trials(probe: ObjectiveProbe, earlier: Any, trial_count: int, check_objective: bool) -> range:
    """Add the trials of `earlier` unless the objective contradicts them, and return their numbers.

    Up to `trial_count` of the evaluations that check this become trials of the study.
    """
    study, problem = probe.study, probe.study.problem
    rows = read_earlier_rows(problem, earlier, study.budgets)
    frame = earlier.trials if isinstance(earlier, Result) else earlier
    fingerprint = json.loads(getattr(frame, "attrs", {}).get(FINGERPRINT_ATTRIBUTE, "null"))
    is_same = fingerprint is not None and find_difference(fingerprint, probe.initial_fingerprint) is None
    # A function may give other values when it is called without a budget.
    is_same &= ({"budget", "parent"} <= set(frame)) == bool(study.budgets)
    evaluations: list[tuple[TableRow, Any]] = []

    def evaluate_row(row: TableRow, repeat: int) -> Any:
        number = len(rows) + len(evaluations) + repeat
        return probe.evaluate_trial(study.create_trial(number, row.record.params, row.budget_fraction))

    indices = _choose_probe_rows(problem, rows) if check_objective and not is_same else []
    for index in indices[: max(trial_count // _TRIALS_PER_PROBE, 1)]:
        values = [evaluate_row(row := rows[index], 0)]
        # A table of unknown origin may be this objective's with noise, which repeated evaluations reveal.
        if fingerprint is None and _describe_mismatch(problem, rows, index, values):
            values.append(evaluate_row(row, 1))
            if len(np.unique(_extract_outcomes(problem, values), axis=0)) > 1:
                values += [evaluate_row(row, repeat) for repeat in range(2, _NOISE_REPEATS + 1)]
        evaluations += [(row, value) for value in values if row.budget_fraction == 1]
        if mismatch := _describe_mismatch(problem, rows, index, values):
            warnings.warn(
                f"the trials in earlier are ignored, since they are of a different objective: {mismatch}. "
                "If the difference is noise or rounding, pass check_objective=False",
                stacklevel=3,
            )
            rows = []
            break
    numbers = study.append_rows(rows)
    if evaluations:
        probe.mask_mutable_state()
    for row, value in evaluations[:trial_count]:
        study.tell(study.ask(row.record.params), value)
    return numbers


def _choose_probe_rows(problem: Problem, rows: Sequence[TableRow]) -> list[int]:
    """Return the indices of the best, the median and the worst successful row at the highest budget."""
    fractions = {index: row.budget_fraction for index, row in enumerate(rows) if _is_done(row)}
    max_fraction = max(fractions.values(), default=1.0)

    def rank_row(index: int) -> tuple[bool, float]:
        measured = problem.convert_to_measurement(rows[index].record.outcomes)
        return any(slack < 0 for slack in measured.slack), -measured.score

    ranking = sorted((index for index in fractions if fractions[index] == max_fraction), key=rank_row)
    return list(dict.fromkeys([*ranking[:1], *ranking[len(ranking) // 2 :][:1], *ranking[-1:]]))


def _extract_outcomes(problem: Problem, values: Sequence[Any]) -> np.ndarray:
    """Return the outcomes that `problem` requires, one row for each of `values`; NaN where it failed."""
    records = (TrialRecord.create_from_value(problem, {}, value) for value in values)
    return np.array(
        [[record.outcomes.get(name, np.nan) for name in problem.required_outcomes] for record in records]
    )


def _describe_mismatch(
    problem: Problem, rows: Sequence[TableRow], index: int, values: list[Any]
) -> str | None:
    """Describe how new `values` of `rows[index]` differ from the stored one, beyond rounding and noise."""
    for name, new in zip(problem.required_outcomes, _extract_outcomes(problem, values).T, strict=True):
        stored = rows[index].record.outcomes[name]
        spread = np.median([abs(row.record.outcomes[name] - stored) for row in rows if _is_done(row)])
        noise = new.std(ddof=1) if len(new) > 1 else 0.0
        tolerance = _RELATIVE_TOLERANCE * (abs(stored) + spread) + _NOISE_DEVIATIONS * noise
        if not abs(new.mean() - stored) <= tolerance:
            return f"the params of trial {index} now give {name}={new[0]:.9g}, not {stored:.9g}"
    return None


def _is_done(row: TableRow) -> bool:
    return bool(row.record.outcomes) and not row.record.failure
