"""The `backtest sweep` command: backtest a grid or a file of sets, rank them, and give a verdict."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

import backtest
import jaxbo
from backtest.cli.options import Flags, open_executor, split_items
from backtest.cli.output import print_lines, print_parameter_sets, print_verdict, print_wrapped, save_csv
from backtest.cli.parameter_sets import build_grid, match_name, read_sets
from backtest.cli.sources import add_flag_hints, load_inputs
from backtest.cli.strategies import (
    LoadedStrategy,
    build_space,
    load_metric,
    load_strategy,
    parse_fixed_values,
)
from backtest.compute.batching import split_into_branches
from backtest.formatting import format_count
from backtest.metrics import METRIC_NAMES
from backtest.runs.backtester import AnyBars
from backtest.tuning.verdict import Verdict

_DEFAULT_PRINTED_METRICS = ("sharpe", "total_return", "max_drawdown", "trades")
_TRIAL_COLUMNS = ("trial", "value", "status", "failure", "budget")


def run_sweep(flags: Flags) -> dict[str, Any]:
    """Run `backtest sweep`, and return its JSON result."""
    jaxbo.enable_cache()
    strategy, output_path = load_strategy(flags.strategy), flags.out and Path(flags.out)
    if output_path and not (output_path.suffix.lower() == ".csv" and output_path.parent.is_dir()):
        raise ValueError(f"--out must be a .csv file in an existing directory, got {output_path}")
    sets = (
        _load_sets(strategy, flags)
        if flags.sets
        else build_grid(build_space(strategy, flags), strategy.where)
    )
    metrics = list(map(load_metric, split_items(flags.metrics)))
    inputs = load_inputs(flags)
    inputs.print_header(f"Sweeping {len(sets):,} sets of {strategy.name}")
    audit = inputs.print_audit()
    sets = _match_parameter_names(strategy, inputs.bars, sets)
    with open_executor(flags.workers) as executor:
        options: dict = {"objective": (metrics or _DEFAULT_PRINTED_METRICS)[0], "metrics": metrics or None}
        options |= {"out": flags.ledger, "executor": executor} | inputs.account
        verdict = backtest.evaluate_sweep(strategy.function, inputs.bars, sets, **options)
    table = verdict.table
    if not flags.as_json:
        columns = list(table.columns[sets.shape[1] :] if metrics else _DEFAULT_PRINTED_METRICS)
        best = table.iloc[verdict.ranking[: flags.top]]
        print_lines(f"The best {len(best)} by {columns[0]}")
        print_parameter_sets(best, list(sets), columns)
        if ruined_count := len(table) - len(verdict.ranking):
            print_lines(f"Not ranked: {format_count(ruined_count, 'set')} that ruined an account.")
        print_lines("")
        print_verdict(verdict)
        print_wrapped(
            "The best row's figures are fitted to the whole history; tune measures them out of sample."
        )
    if output_path:
        print_lines(f"Wrote {save_csv(output_path, table)}")
    records = table.to_dict("records") if flags.as_json else None
    findings = {field.name: getattr(verdict, field.name) for field in fields(Verdict)}
    return {
        "table": records,
        "best_params": verdict.best_params,
        "verdict": findings,
        "audit": audit,
        "trusted_columns": flags.trusted_columns,
    }


def _load_sets(strategy: LoadedStrategy, flags: Flags) -> pd.DataFrame:
    """Read --sets and apply --set. Result columns are dropped, so an earlier output can be run again."""
    if flags.ranges:
        raise ValueError("--sets and --range are mutually exclusive, got both; remove one")
    with add_flag_hints():
        sets = read_sets(flags.sets, strategy.space, flags.decimal, flags.encoding)
    sets = sets.drop(
        columns=[x for x in (*METRIC_NAMES, *_TRIAL_COLUMNS) if x in sets and x not in strategy.space]
    )
    for name, value in parse_fixed_values(flags.settings, strategy.space).items():
        sets[name] = [value] * len(sets)
    return sets


def _match_parameter_names(strategy: LoadedStrategy, bars: AnyBars, sets: pd.DataFrame) -> pd.DataFrame:
    """Rename columns such as FAST to the keys that the strategy reads, and reject unused columns.

    A strategy with no search space declares no names, so each one is found from the `KeyError` of a trace.
    """
    missing_names: list[str] = []
    while True:
        sets = sets.set_axis([match_name(column, missing_names[-1:]) for column in sets.columns], axis=1)
        try:
            strategy.check_unused_parameters(bars, (group for _, group in split_into_branches(sets)))
        except ValueError as error:
            if not isinstance(cause := error.__cause__, KeyError) or cause.args[0] in missing_names:
                raise
            missing_names.append(cause.args[0])
        else:
            return sets
