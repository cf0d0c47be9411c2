"""The entry point `tune`, and the validation of its arguments before any search runs."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

import jaxbo
from backtest.compute.executors import create_worker_pool
from backtest.market.costs import Costs
from backtest.market.market import estimate_bars_per_year
from backtest.market.portfolio import MAX_DENSITY_RATIO, check_equal_intervals
from backtest.orders import UPPER_LIMITS
from backtest.runs.backtester import DEFAULT_CASH, DEFAULT_COSTS, AnyBars, build_backtesters, build_markets
from backtest.storage.ledger import SEARCH, Ledger, SearchRecord, record_search
from backtest.storage.winner import create_run_directory
from backtest.tracing.strategy import Strategy
from backtest.tuning.design import evaluate_space
from backtest.tuning.objective import Limits, Objective, ObjectiveArgument
from backtest.tuning.record import WalkForwardRecord, join_records, trade_window
from backtest.tuning.replay import serialize_winner
from backtest.tuning.result import FOLD_COLUMNS, Tuned
from backtest.tuning.scoring import SearchProcedure, build_reference_set
from backtest.tuning.search import ProgressCallback, WindowSearch, get_journal_directory, run_searches
from backtest.tuning.sign_flip import MIN_PERMUTATIONS, FlippedSearch
from backtest.tuning.verdict import compute_verdict
from backtest.tuning.windows import MIN_WINDOW_BARS, MarketHistory, align_markets
from backtest.validation.splits import Fold, WalkForward, check_integer

# Batches of this size search as well as single trials and run faster, but take longer to compile.
_DEFAULT_BATCH, _MIN_BATCHED_TRIALS = 8, 200
_BOUND_MARGIN = 1e-6  # A fraction of a parameter's range.


def tune(
    strategy: Strategy,
    bars: AnyBars,
    space: Mapping[str, Any] | None = None,
    *,
    where: Callable[[Any], Any] | None = None,
    objective: ObjectiveArgument = "sharpe",
    at_least: Limits = None,
    at_most: Limits = None,
    windows: int = 1,
    choose: str | None = None,
    trials: int = 100,
    sampler: Any = None,
    batch: int | None = None,
    folds: int | WalkForward = 5,
    holdout: float = 0.2,
    permutations: int = 0,
    seed: int = 0,
    costs: Costs = DEFAULT_COSTS,
    cash: float = DEFAULT_CASH,
    delay: int = 0,
    trusted_columns: str | Iterable[str] = (),
    out: str | Path | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
) -> Tuned:
    """Tune a strategy's parameters walk-forward, and test whether doing so has an edge.

    The last bars are sealed as a holdout. Each fold runs its own search on its training window, and trades
    the selected parameters on its test window. The verdict needs alpha somewhere in `space`, and joined
    out-of-sample returns that confirm it. A final search on all unsealed bars selects `best_params`.

    Args:
        space: The `jaxbo` parameters to search, by name. A built-in strategy has a default space.
        where: A constraint between parameters, such as `lambda p: p["fast"] < p["slow"]`.
        objective: A metric, a function of the returns, a dict of weights of either, or a list of goals.
        at_least, at_most: Limits on metrics in each training window, such as `{"trades": 30}`.
        windows: The number of consecutive parts of a training window over which a trial's score is averaged.
        choose: "plateau", the default, selects the trial with the best neighbourhood, and "best" the trial
            with the best score. With several goals, a balanced point of the Pareto front is selected.
        trials: The number of trials in each fold's search, and in the final search.
        sampler: A `jaxbo` sampler. The default is `jaxbo.Bayes()`.
        batch: The number of trials that share a sweep. The default is 1, or 8 for `Bayes` from 200 trials.
        folds: A number of folds with expanding training windows, or a `WalkForward`.
        holdout: The fraction of the bars, at the end, that is sealed.
        permutations: The number of flipped markets for the sign-flip test, which an edge must then pass too.
            99 is usual, and 0 skips the test.
        seed: The seed of every search.
        out: An output directory for the winner, for the ledger that counts repeated searches, and for the
            journals from which an identical call resumes.
        executor: An executor whose workers run the trials' backtests and the permutations.
        progress: A function that is called with the amount of work done and the total amount.

    The other arguments are those of `run`.
    """
    check_integer("trials", trials, 1)
    check_integer("windows", windows, 1)
    check_integer("seed", seed, 0)
    if batch is not None:
        check_integer("batch", batch, 1)
    if permutations != 0:
        check_integer("permutations", permutations, MIN_PERMUTATIONS)
    parsed_objective = Objective.parse(objective, at_least, at_most)
    choose = _resolve_choose(choose, parsed_objective)
    problem = _build_problem(strategy, space, where, parsed_objective)
    markets = align_markets(build_markets(bars))
    full_history = MarketHistory(build_backtesters(strategy, markets, costs, cash, delay, trusted_columns))
    history = _remove_holdout(full_history, holdout)
    splits = _build_folds(history, folds, windows, delay)
    ledger = None if out is None else Ledger(out)
    sampler = sampler or jaxbo.Bayes()
    if batch is None:
        batch = _DEFAULT_BATCH if isinstance(sampler, jaxbo.Bayes) and trials >= _MIN_BATCHED_TRIALS else 1
    procedure = SearchProcedure(history, problem, parsed_objective, sampler, trials, batch, windows, choose)
    procedure = _exclude_invalid_bounds(procedure)
    workers = create_worker_pool(executor, procedure)
    flipped = FlippedSearch(procedure, seed, workers) if permutations else None

    trains = [[history.rows], *(fold.train for fold in splits)]
    journals = get_journal_directory(ledger.directory, procedure, trains, seed) if ledger else None
    final_search, *fold_searches = run_searches(procedure, trains, seed, progress, workers, journals)
    conditional = [name for name, parameter in procedure.parameters.items() if parameter.when]
    history.backtesters[0].check_parameter_names([x.sets for x in final_search.group_trials()], conditional)
    if not final_search.winner.is_usable:
        warnings.warn(
            "best_params are arbitrary: no trial of the final search traded, avoided ruin and met "
            "at_least and at_most; widen space or relax the limits",
            stacklevel=2,
        )

    pairs = zip(splits, (search.winner for search in fold_searches), strict=True)
    record = join_records([trade_window(history, fold.test[0], x.params, x.is_usable) for fold, x in pairs])
    timing_p = flipped.compute_p_value(permutations, progress, journals) if flipped else None
    run_id, trial_count = _compute_run_id(record, final_search, *fold_searches), len(final_search.params)
    design = evaluate_space(history, procedure.problem)
    search_record = SearchRecord(SEARCH, run_id, trial_count, design.digest, design.tries)
    others, directory = record_search(search_record, history.markets, ledger), None
    if ledger:
        timing_p = ledger.record_timing(run_id, timing_p)
        directory = create_run_directory(serialize_winner(final_search), ledger.directory, run_id)
    return Tuned(
        verdict=compute_verdict(design, record, others, timing_p),
        run_id=run_id,
        folder=directory,
        record=record,
        final_search=final_search,
        fold_searches=fold_searches,
        seed=seed,
        folds=folds,
        permutations=permutations,
        _full_history=full_history,
        _ledger=ledger,
        _other_trial_count=sum(other.set_count for other in others),
        _design=design,
    )


def _resolve_choose(choose: str | None, objective: Objective) -> str:
    if choose not in (None, "best", "plateau"):
        raise ValueError(f"choose must be 'best' or 'plateau', got {choose!r}")
    if objective.other_goals and choose == "plateau":
        raise ValueError(
            "choose='plateau' requires a single score, but objective has several goals, which select a point "
            "of their Pareto front; omit choose, or pass weights such as {'sharpe': 1, 'max_drawdown': -2}"
        )
    return choose or ("best" if objective.other_goals else "plateau")


def _build_problem(
    strategy: Strategy, space: Mapping[str, Any] | None, where: Any, objective: Objective
) -> jaxbo.Problem:
    if space is None:
        space, where = getattr(strategy, "space", None), where or getattr(strategy, "where", None)
    if space is None:
        raise ValueError(
            "space is required, because strategy has no default; pass one such as {'fast': jaxbo.Int(2, 50)}"
        )
    problem = objective.build_problem(space, where)
    columns = ("fold", *FOLD_COLUMNS, *objective.metrics)
    if reserved := [name for name in problem.space.names if name in columns]:
        raise ValueError(f"space must not use the name of a result column, got {reserved[0]!r}; rename it")
    return problem


def _exclude_invalid_bounds(procedure: SearchProcedure) -> SearchProcedure:
    """Return `procedure` with each continuous range of a stop narrowed to exclude an invalid bound.

    Samplers often propose a bound, so `Float(0, 0.1)` would otherwise abort the search at some later trial.
    """
    parameters, narrowed = procedure.parameters, {}
    program = procedure.history.backtesters[0].get_plan(build_reference_set(procedure.problem)).program
    for stop, product in program.units.stop_products.items():
        names = program.get_stop_params(stop)
        for name in names:
            parameter = parameters[name]
            if not isinstance(parameter, jaxbo.Float) or parameter.step is not None:
                continue
            low, high = parameter.low, parameter.high
            is_sole_factor = len(names) == 1 and product.powers == (0, 0)
            is_at_limit = is_sole_factor and math.isclose(high * product.scale, UPPER_LIMITS[stop])
            if low == 0 or is_at_limit:
                margin = _BOUND_MARGIN * (high - low)
                narrowed[name] = replace(parameter, low=low or margin, high=high - margin * is_at_limit)
    return procedure.redefine_problem(procedure.objective, parameters | narrowed) if narrowed else procedure


def _remove_holdout(history: MarketHistory, holdout: float) -> MarketHistory:
    if not (isinstance(holdout, Real) and 0 <= holdout < 1):
        raise ValueError(f"holdout must be a fraction of the bars in [0, 1), got {holdout!r}")
    bar_count = len(history.index)
    if holdout and round(holdout * bar_count) < 2:
        raise ValueError(
            f"holdout must cover at least 2 of the {bar_count} bars, got {holdout}; "
            "increase it, or pass holdout=0"
        )
    return history.truncate(bar_count - round(holdout * bar_count))


def _build_folds(history: MarketHistory, folds: int | WalkForward, windows: int, delay: int) -> list[Fold]:
    min_length, bar_count = MIN_WINDOW_BARS + delay, len(history.index)
    splitter = folds if isinstance(folds, WalkForward) else WalkForward(folds)
    if not (splitter.train or splitter.test) and bar_count < (required := (splitter.folds + 1) * min_length):
        raise ValueError(
            f"folds={splitter.folds} requires at least {required} bars before the holdout, got {bar_count}; "
            "reduce folds or holdout, or pass more bars"
        )
    splits = splitter.build_folds(history.local_index if bar_count else [])
    if (train_length := min(len(fold.train[0]) for fold in splits)) < windows * min_length:
        raise ValueError(
            f"with windows={windows} and delay={delay}, a training window requires {windows * min_length} "
            f"bars, got {train_length}; pass folds= with a longer training window, or reduce windows="
        )
    if len(history.backtesters) > 1 and not _has_even_density(history, splits):
        check_equal_intervals({market.name: market.frames[market.name] for market in history.markets})
    return splits


def _has_even_density(history: MarketHistory, splits: list[Fold]) -> bool:
    """Return whether each test window has about as many bars a year as the whole `history`."""
    indexes = (history.index[x.start : x.stop] for fold in splits for x in fold.test if len(x) > 1)
    ratios = (estimate_bars_per_year(index) / history.bars_per_year for index in indexes)
    return all(1 / MAX_DENSITY_RATIO < ratio < MAX_DENSITY_RATIO for ratio in ratios)


def _compute_run_id(record: WalkForwardRecord, *searches: WindowSearch) -> str:
    """Return a hash of the results, so that a change of settings gives a new id only if it had an effect."""
    digest = hashlib.sha256(record.history.data_hash.encode())
    winner_scores = np.array([search.winner.score for search in searches])
    trial_goals = (np.where(np.isnan(search.goals), -np.inf, search.goals) for search in searches)
    for values in (record.returns, winner_scores, *trial_goals):
        digest.update(values.astype(np.float32).tobytes())
    return digest.hexdigest()[:12]
