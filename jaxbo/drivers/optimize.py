"""`optimize`, `minimize` and `maximize`: a whole search of a Python objective in one call."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor
from contextlib import nullcontext
from typing import Any

from jaxbo.core.problem import Problem
from jaxbo.core.search import Sampler
from jaxbo.drivers.budget import StoppingRules, TrialBudget
from jaxbo.drivers.objective import Objective, ObjectiveCaller, ObjectiveProbe
from jaxbo.drivers.progress import show_progress
from jaxbo.drivers.provenance import add_earlier_trials, check_journal
from jaxbo.drivers.workers import AsyncScheduler, WorkerPool
from jaxbo.numerics.sampling import check_count
from jaxbo.space.parameters import Parameter
from jaxbo.study.ask_tell import Study, Trial
from jaxbo.study.result import Result

_PROBLEM_OPTIONS = ("where", "noisy", "at_least", "at_most", "standard_error")


def optimize(
    objective: Objective,
    problem: Problem,
    *,
    trials: int = 100,
    sampler: Sampler | None = None,
    seed: int = 0,
    batch: int = 1,
    vectorized: bool = False,
    executor: Executor | None = None,
    trial_seconds: float | None = None,
    journal: str | os.PathLike | None = None,
    earlier: Any = None,
    check_objective: bool = True,
    first: Sequence[Mapping[str, Any]] = (),
    seconds: float | None = None,
    target: float | None = None,
    patience: int | None = None,
    callback: Callable[[Result], Any] | None = None,
    progress: bool = True,
) -> Result:
    """Call `objective` on up to `trials` dicts of params. `result.stopped` says why it ended.

    It returns a number, or a dict of numbers that contains the goal. An exception, NaN or an infinity fails
    that trial alone. If the first ten trials all fail and one of them raised, that error is raised here.
    So is an error that keeps recurring and does not depend on the params.

    Under a sampler with budgets it is called as `objective(params, budget)`. If it has a further argument
    named `trial`, that receives the `Trial`. An interrupt, or an error in `callback`, carries the trials so
    far as its `result`.

    Args:
        sampler, seed: as for `Study`.
        batch: how many trials are proposed together; with `executor`, how many run at once.
        vectorized: call the objective once per batch, on a dict of arrays; it returns a value for each row.
            With `executor`, each call has one row.
        executor: runs the trials, and is given a new one as each finishes. It is left open.
        trial_seconds: with `executor`, the timeout after which a trial fails.
        journal: a file that records every ask and tell. The same call resumes it; more `trials` extend it.
        earlier: a `Result` or its `trials`, to learn from. They do not count towards `trials`.
        check_objective: if the trials of `journal` or `earlier` may be of another objective, evaluate a few
            again. On a difference, a journal is rejected and earlier trials are ignored.
        first: params to try before any others; a list of dicts, or a DataFrame.
        seconds: start no batch after this long.
        target: stop at a value at least as good as this.
        patience: stop after this many trials, at the full budget, without an improvement.
        callback: called with the result so far after each batch, or each trial of an executor; a true
            value stops the search.
        progress: after two seconds, show a bar on standard error if that is a terminal.
    """
    stopping = StoppingRules(seconds, target, patience, callback)
    trials, batch = check_count("trials", trials), check_count("batch", batch)
    first = _parse_first(first)[:trials]
    # These run at the full budget, outside any bracket, so the brackets must fit in the other trials.
    planned_count = max(trials - len(first), 1) if hasattr(sampler, "budgets") else trials
    if executor is None and trial_seconds is not None:
        raise ValueError(f"trial_seconds={trial_seconds} requires executor=, such as ThreadPoolExecutor()")
    caller = ObjectiveCaller(objective, problem, vectorized)
    pool = None if executor is None else WorkerPool(executor, caller, batch, trial_seconds)
    shows_progress = progress and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    with (
        Study(problem, sampler=sampler, seed=seed, trials=planned_count, journal=journal) as study,
        show_progress(trials) if shows_progress else nullcontext() as report_progress,
    ):
        if target is not None or patience is not None:
            problem.check_single_goal("target= or patience=", "stop with a callback instead")
        # Invalid params are rejected before any trial is evaluated.
        first_points = [(params, problem.encode_params(params)[1]) for params in first]
        probe = ObjectiveProbe(study, objective, (pool or caller).evaluate_trial)
        added_numbers: Sequence[int] = ()
        if study.journal and study.journal.history.rows:  # Its `earlier` was added when it began.
            if check_objective:
                check_journal(probe, study.journal)
            added_numbers = study.journal.history.added_numbers
            if earlier is not None and not added_numbers:
                warnings.warn(f"earlier is ignored: {study.journal.path} began without it", stacklevel=2)
        elif earlier is not None:
            added_numbers = add_earlier_trials(probe, earlier, trials - len(first), check_objective)
        budget = TrialBudget(probe, stopping, trials, first_points, added_numbers, report_progress)
        try:
            if pool:
                AsyncScheduler(budget, pool).run_trials()
            else:
                _run_batches(budget, caller, batch)
        except BaseException as error:
            # A trial may be what broke the executor, or what called `exit`.
            if study.journal and not isinstance(error, BrokenExecutor | SystemExit):
                study.journal.pause_retries()
            budget.store_fingerprint()
            if budget.has_success:
                vars(error).setdefault("result", study.result())
                hint = (
                    "the same call resumes the journal"
                    if study.journal
                    else "pass it as earlier= to continue"
                )
                error.add_note(f"The trials so far are in this error's .result; {hint}.")
            raise
        budget.store_fingerprint()
        return budget.get_result()


def _parse_first(first: Any) -> list[Mapping[str, Any]]:
    """Return the `first` argument as a list of dicts of params."""
    if hasattr(first, "columns"):
        return first.to_dict("records")
    if not isinstance(first, Iterable | None) or isinstance(first, str):
        raise ValueError(f"first must be a list of dicts of params, got {first!r}")
    return [] if first is None else [first] if isinstance(first, Mapping) else list(first)


def _run_batches(budget: TrialBudget, caller: ObjectiveCaller, batch_size: int) -> None:
    """Evaluate the pending trials and then the remaining ones, a batch at a time, in this thread."""

    def run_batch(trials: list[Trial]) -> None:
        for trial, value in caller.evaluate_trials(trials):
            budget.record_value(trial, value)

    batched_retries = []
    for trial in budget.retry_trials:
        if caller.is_vectorized and not budget.is_last_retry(trial):
            batched_retries.append(trial)
        else:
            run_batch([budget.begin_retry(trial)])
    trials = list(map(budget.begin_retry, batched_retries))
    while True:
        run_batch(trials)
        budget.apply_stopping_rules()
        budget.check_outage()
        trials = budget.ask_trials(budget.choose_batch_size(batch_size)) if budget.remaining_count else []
        if not trials:
            return


def minimize(objective: Objective, space: Mapping[str, Parameter], **options: Any) -> Result:
    """Find the params with the lowest value. It takes the options of `optimize` and of `Problem`.

    Example:
        result = minimize(lambda p: (p["x"] - 2) ** 2, {"x": Float(-5, 5)}, trials=30, seed=0)
    """
    return optimize(objective, Problem(space, minimize="value", **_pop_problem_options(options)), **options)


def maximize(objective: Objective, space: Mapping[str, Parameter], **options: Any) -> Result:
    """Find the params with the highest value. It takes the same options as `minimize`."""
    return optimize(objective, Problem(space, maximize="value", **_pop_problem_options(options)), **options)


def _pop_problem_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _PROBLEM_OPTIONS if name in options}
