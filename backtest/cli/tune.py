"""The `backtest tune` command: run the walk-forward search, then print and save the results."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from typing import Any

import click
import numpy as np

import backtest
import jaxbo
from backtest.cli import output
from backtest.cli.options import (
    SAMPLER_FACTORIES,
    Flags,
    open_executor,
    parse_assignments,
    parse_number,
    split_items,
)
from backtest.cli.output import format_params, format_statistic, print_lines, print_table, print_wrapped
from backtest.cli.run import print_run, stack_markets
from backtest.cli.sources import load_inputs
from backtest.cli.strategies import build_space, format_range, load_metric, load_strategy
from backtest.compute.batching import ParameterSets
from backtest.tuning.result import Tuned
from jaxbo.space.space import Space

_FORWARDED_FLAGS = ("trials", "holdout", "seed", "windows", "choose", "batch", "permutations", "out")
_MAX_CHECKED_BRANCHES = 64
_MAX_PRINTED_PARAMETERS, _MAX_PRINTED_PARETO_ROWS = 5, 10
_SIGINT_EXIT_CODE = 130


def tune_strategy(flags: Flags) -> dict[str, Any]:
    """Run `backtest tune`, and return its JSON result."""
    jaxbo.enable_cache()
    strategy = load_strategy(flags.strategy)
    space, arguments = build_space(strategy, flags), _build_arguments(flags)
    if flags.open_holdout and not flags.holdout:
        raise ValueError("--open-holdout requires a --holdout above 0, got --holdout 0")
    inputs = load_inputs(flags)
    inputs.print_header(f"Tuning {strategy.name}")
    print_wrapped(" ".join(itertools.starmap(format_range, space.items())), prefix="Space: ")
    if space.keys() - strategy.space.keys():
        strategy.check_unused_parameters(inputs.bars, _list_branches(space))
    try:
        with open_executor(flags.workers) as executor:
            with output.show_progress("Searching") as progress:
                arguments |= {"where": strategy.where, "executor": executor, "progress": progress}
                tuned = backtest.tune(strategy.function, inputs.bars, space, **arguments, **inputs.account)
            extra_checks = _run_extra_checks(tuned, flags, executor)
    except KeyboardInterrupt:
        message = f"Interrupted. The completed trials are saved in {flags.out}. To resume, run:"
        print_lines("", message, f"  {inputs.command}", err=True)
        raise click.exceptions.Exit(_SIGINT_EXIT_CODE) from None
    holdout = tuned.open_holdout() if flags.open_holdout else None
    goals = (
        output.convert_to_json_value(arguments["objective"])
        if isinstance(arguments["objective"], list)
        else []
    )
    fields = {
        **{name: getattr(tuned, name) for name in ("best_params", "in_sample_score", "in_sample_sharpe")},
        "verdict": asdict(tuned.verdict),
        "walk_forward": tuned.walk_forward.reset_index().to_dict("records"),
        "checks": asdict(tuned.checks) | extra_checks,
        "learning_curve": tuned.learning_curve.to_dict("list"),
        "audit": inputs.print_audit(None if holdout else tuned.searched[-1]),
        "data_hash": tuned.data_hash,
        "run_id": tuned.run_id,
    }
    trials = tuned.trials.fillna({"failure": ""})
    tables = {"trials": trials, "folds": tuned.walk_forward, "trades": tuned.trades}
    if holdout:
        fields["holdout"] = {"metrics": holdout.metrics, "seen_by": holdout.seen_by}
        tables["holdout-trades"] = stack_markets(holdout, "trades")
    if goals:
        fields["pareto"] = tuned.pareto.reset_index().to_dict("records")
        tables["pareto"] = trials.loc[tuned.pareto.index]
    assert tuned.folder is not None
    output.save_json(tuned.folder / ("holdout.json" if holdout else "result.json"), fields)
    for name, table in tables.items():
        output.save_csv(tuned.folder / f"{name}.csv", table)
    if not flags.as_json:
        _print_summary(tuned, goals, extra_checks)
        _print_holdout(holdout, tuned.run_id, flags.holdout)
    print_lines(f"Saved in {tuned.folder}")
    if flags.report:
        output.save_report(tuned.folder, tuned, inputs.command)
    return fields


def _build_arguments(flags: Flags) -> dict[str, Any]:
    """Return keyword arguments for `backtest.tune`. An unset option leaves the library's default."""
    train, test = (int(x) if x and x.isdecimal() else x for x in (flags.train, flags.test))
    folds = backtest.WalkForward(
        flags.folds, train=train, test=test, purge=flags.purge, embargo=flags.embargo
    )
    return {name: value for name in _FORWARDED_FLAGS if (value := getattr(flags, name)) is not None} | {
        "objective": _parse_objective(flags.objective),
        "at_least": _parse_metric_values("--at-least", flags.at_least),
        "at_most": _parse_metric_values("--at-most", flags.at_most),
        "sampler": SAMPLER_FACTORIES[flags.sampler](jaxbo),
        "folds": folds,
    }


def _parse_metric_values(flag: str, values: Sequence[str]) -> dict[str, float]:
    assignments = parse_assignments(flag, split_items(values))
    try:
        return {name: float(parse_number(text)) for name, text in assignments.items()}
    except ValueError:
        raise ValueError(f"{flag} must have the form NAME=NUMBER, got {' '.join(values)!r}") from None


def _parse_objective(values: Sequence[str]) -> Any:
    """Parse --objective. NAME=WEIGHT items form one weighted goal; names alone are one goal each."""
    goals: list[Any] = []
    for text in values:
        if "=" in text:
            goals.append(
                {load_metric(name): x for name, x in _parse_metric_values("--objective", [text]).items()}
            )
        else:
            goals += map(load_metric, split_items([text]))
    return goals if len(goals) > 1 else goals[0]


def _list_branches(parameters: Mapping[str, Any]) -> Iterator[ParameterSets]:
    """Yield a parameter set for each combination of non-numeric options, as each is traced separately."""
    space = Space.create_from_parameters(parameters)
    static_options = {
        name: parameter.options
        for name, parameter in parameters.items()
        if any(
            ParameterSets.create_from_params({name: option}).choices
            for option in getattr(parameter, "options", ())
        )
    }
    for options in itertools.islice(itertools.product(*static_options.values()), _MAX_CHECKED_BRANCHES):
        yield ParameterSets.create_from_params(
            space.decode_values(space.cube.default_point) | dict(zip(static_options, options, strict=True))
        )


def _run_extra_checks(tuned: Tuned, flags: Flags, executor: Executor | None) -> dict[str, Any]:
    """Run the checks that need further backtests, and return their results by JSON key."""
    checks: dict[str, Any] = {"overfitting": tuned.overfitting}
    if flags.cpcv:
        checks["cpcv"] = tuned.cpcv(purge=flags.purge, embargo=flags.embargo, executor=executor).to_dict(
            "list"
        )
    if flags.seeds:
        checks["seed_spread"] = tuned.seed_spread(flags.seeds)
    return checks


def _print_summary(tuned: Tuned, goals: Sequence[str], extra_checks: Mapping[str, Any]) -> None:
    names = list(tuned.best_params)[:_MAX_PRINTED_PARAMETERS]
    print_lines("Walk-forward folds, each searched afresh on the bars before it")
    print_table(list(_format_folds(tuned, names)), 3)
    if goals:
        front = tuned.pareto.sort_values(goals[0])
        rows = np.linspace(0, len(front) - 1, min(len(front), _MAX_PRINTED_PARETO_ROWS)).round().astype(int)
        print_lines("", f"The final fit's front, in sample ({len(rows)} of {len(front)} sets)")
        output.print_parameter_sets(front.iloc[rows], names, goals)
    print_lines("", f"Best parameters: {format_params(tuned.best_params)}")
    if at_edge := ", ".join(tuned.checks.at_edge):
        print_lines(f"  At an end of the range, so a wider one may do better: {at_edge}")
    in_sample, walk_forward = map(format_statistic, (tuned.in_sample_sharpe, tuned.verdict.sharpe))
    print_lines(f"Sharpe ratio: {in_sample} in sample, {walk_forward} walk-forward", "")
    output.print_verdict(tuned.verdict)
    print_lines("", "Beside the verdict")
    print_table(list(_format_checks(tuned, extra_checks)), 2)


def _format_folds(tuned: Tuned, names: Sequence[str]) -> Iterator[list[str]]:
    """Yield the header and then a row per fold, with the values of the parameters in `names`."""
    timezone = tuned.unsealed_history.local_index.tz
    yield ["Fold", "Tested on", "Parameters", "Sharpe in", "Sharpe out", "Return", "Trades"]
    for number, fold in tuned.walk_forward.to_dict("index").items():
        times = (fold[x].tz_convert(timezone) if timezone else fold[x] for x in ("test_start", "test_end"))
        params = format_params({x: fold[x] for x in names}) + " ..." * (len(names) < len(tuned.best_params))
        metrics = (
            output.format_metric(fold[x], x) for x in ("in_sample_sharpe", "sharpe", "total_return", "trades")
        )
        yield [
            str(number),
            output.format_period(*times),
            params if fold["traded"] else "none usable",
            *metrics,
        ]


def _format_checks(tuned: Tuned, extra_checks: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    checks, curve = tuned.checks, tuned.learning_curve.dropna()
    yield "Walk-forward Sharpe, 90% interval", " to ".join(map(format_statistic, checks.sharpe_interval))
    yield "Probabilistic Sharpe, walk-forward", format_statistic(checks.probabilistic_sharpe)
    deflated_sharpe = format_statistic(checks.deflated_sharpe)
    yield "Deflated Sharpe, in sample", f"{deflated_sharpe} after {checks.trials:,} trials"
    yield "Probability of overfitting", format_statistic(extra_checks["overfitting"])
    yield "Parameter spread across folds", _format_spread(checks.fold_spread)
    if "seed_spread" in extra_checks:
        yield "Parameter spread across seeds", _format_spread(extra_checks["seed_spread"])
    if "cpcv" in extra_checks:
        ratios = np.sort(extra_checks["cpcv"]["sharpe"])
        yield "Sharpe on the CPCV paths", " ".join(map(format_statistic, ratios))
    if len(curve) > 1:
        early, last = curve.iloc[len(curve) // 10], curve.iloc[-1]
        changes = (f"{early[name]:.2f} to {last[name]:.2f} {name.replace('_', ' ')}" for name in curve)
        yield f"Sharpe from trial {early.name + 1} to {last.name + 1}", ", ".join(changes)


def _format_spread(spreads: Mapping[str, float]) -> str:
    defined = [value for value in spreads.values() if not np.isnan(value)]
    return f"{np.mean(defined):.2f} (0 is the same choice, 1 a random one)" if defined else "undefined"


def _print_holdout(holdout: Any, run_id: str, fraction: float) -> None:
    """Print the run on the holdout, or a note if `holdout` is None because it was not opened."""
    if holdout:
        other_runs = ", ".join(x for x in holdout.seen_by if x != run_id)
        cause = (
            f"searched, swept or opened by {other_runs}" if other_runs else "this same run opened it before"
        )
        status = f"no longer unseen: {cause}" if holdout.seen_by else "seen for the first time"
        print_lines("", f"Holdout, {status}")
        print_run(holdout)
    elif fraction:
        print_lines(
            "", f"The last {fraction:.0%} of the bars are sealed. Add --open-holdout once you have decided."
        )
