"""The `backtest run` command: backtest one parameter set, then print and save the result."""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd

import backtest
import jaxbo
from backtest.cli import output
from backtest.cli.options import Flags
from backtest.cli.output import format_metric, print_lines, print_table, save_csv
from backtest.cli.sources import Inputs, load_inputs
from backtest.cli.strategies import LoadedStrategy, load_strategy, parse_fixed_values
from backtest.compute.batching import ParameterSets
from backtest.runs.run import Run, Runs
from backtest.runs.segment import RunSegment

_RUN_ATTRIBUTES = ("max_gross_exposure", "gross_return", "break_even_fee", "warm_up", "next_position")


def run_backtest(flags: Flags) -> dict[str, Any]:
    """Run `backtest run`, and return its JSON result."""
    jaxbo.enable_cache()
    strategy = load_strategy(flags.strategy)
    params = parse_fixed_values(flags.settings, strategy.space)
    has_rates = any(x is not None for x in (flags.fee, flags.borrow, flags.maintenance_margin))
    other_settings = params, flags.venue, flags.slippage, flags.delay, flags.funding, flags.cash
    if flags.replay and (has_rates or any(other_settings)):
        raise ValueError(
            f"--replay reads the parameters, costs and delay from {flags.replay}; omit those options"
        )
    inputs = load_inputs(flags)
    if flags.replay:
        print_lines(f"{strategy.name} on {', '.join(inputs.frames)}, with the costs in {flags.replay}")
        inputs.print_trusted_columns()
        result = backtest.replay(
            flags.replay,
            strategy.function,
            inputs.bars,
            strategy.space,
            trusted_columns=flags.trusted_columns,
        )
        audit = inputs.print_audit(stack_markets(result, "equity").index.max())
    else:
        inputs.print_header(strategy.name)
        audit = inputs.print_audit()
        result = _run_strategy(strategy, inputs, params)
    fields = _build_json_fields(result) | {"audit": audit, "trusted_columns": flags.trusted_columns}
    if not flags.as_json:
        print_run(result)
    if flags.out:
        digest = hashlib.sha256(output.format_json(fields).encode()).hexdigest()
        directory = Path(flags.out).expanduser() / f"run-{digest[:12]}"
        directory.mkdir(parents=True, exist_ok=True)
        output.save_json(directory / "result.json", fields)
        save_csv(directory / "trades.csv", stack_markets(result, "trades"))
        curves = stack_markets(result, "equity", "buy_and_hold")
        save_csv(directory / "equity.csv", curves.rename_axis("time"))
        print_lines("", f"Saved in {directory}")
        output.save_report(directory, result, inputs.command)
    return fields


def _run_strategy(strategy: LoadedStrategy, inputs: Inputs, params: dict[str, Any]) -> Any:
    """Call `backtest.run`. If a parameter is missing, add the --set options to the error message."""
    try:
        strategy.check_unused_parameters(inputs.bars, [ParameterSets.create_from_params(params)])
        return backtest.run(strategy.function, inputs.bars, params, **inputs.account)
    except ValueError as error:
        if not (isinstance(error.__cause__, KeyError) and "no parameter" in str(error)):
            raise
        missing = [name for name in strategy.space if name not in params] or error.__cause__.args
        hint = " ".join(f"--set {name}=VALUE" for name in missing)
        raise ValueError(f"{error}\nOn the command line: {hint}") from error


def _build_json_fields(result: Run | Runs) -> dict[str, Any]:
    if isinstance(result, Runs):
        markets = {name: _build_json_fields(run) for name, run in result.markets.items()}
        return {"metrics": result.metrics, "markets": markets}
    fields = {name: getattr(result, name) for name in ("params", "metrics", *_RUN_ATTRIBUTES)}
    return fields | {"last_bar": result.equity.index[-1]}


def stack_markets(result: Run | Runs, *attributes: str) -> pd.DataFrame:
    """Return the `attributes` of a run as one table. Several markets are stacked, with an "asset" column."""
    if isinstance(result, Run):
        return pd.concat([getattr(result, name) for name in attributes], axis=1)
    tables = {name: stack_markets(run, *attributes) for name, run in result.markets.items()}
    return pd.concat(tables, names=["asset"]).reset_index("asset")


def print_run(result: Run | Runs) -> None:
    """Print the metrics of a run, or those of several markets with their mean."""
    if isinstance(result, Runs):
        columns = [*(run.metrics for run in result.markets.values()), result.metrics]
        rows = ([key.replace("_", " "), *(format_metric(x[key], key) for x in columns)] for key in columns[0])
        print_table([["", *result.markets, "mean"], *rows], 1)
        return
    index = RunSegment(result).bar_times
    period = output.format_period(index[0], index[-1])
    print_lines(f"{output.format_params(result.params)} from {period} ({len(index):,} bars)".strip())
    values = result.metrics | {name: getattr(result, name) for name in _RUN_ATTRIBUTES}
    labels = {"next_position": f"next position, after the bar of {index[-1]:%Y-%m-%d %H:%M}"}
    print_table([[labels.get(x, x.replace("_", " ")), format_metric(values[x], x)] for x in values], 1)
