"""Declare the commands and their help, and report their errors and warnings.

This module and `options` import only click and the standard library, so that `--help` is fast. The module
that implements a command is imported when the command runs.
"""

import atexit
import gc
import io
import os
import shlex
import sys
import warnings
from contextlib import redirect_stdout
from pkgutil import resolve_name
from typing import Any

import click

from backtest.cli import options


class _CommandGroup(click.Group):
    """A group that records the command line, which the report shows as the way to repeat the run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = shlex.join(["backtest", *args])
        return super().parse_args(ctx, args)


@click.group(
    cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="jaxbo-backtest")
def main() -> None:
    """Backtest a trading strategy, tune its parameters, and test whether it has an edge.

    \b
    backtest tune
    backtest strategies
    backtest run btc.csv --strategy sma_cross --set fast=10 --set slow=50
    """


@main.command("tune", short_help="Tune walk-forward, give a verdict and write a report.")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@options.add_options(*options.STRATEGY, options.RANGE, *options.TUNE, options.WORKERS, *options.MARKET)
def invoke_tune(**flags: Any) -> None:
    """Tune a strategy walk-forward on SOURCE: a file, bybit:SYMBOL, or by default a synthetic market.

    The report, and the trials and trades as CSV, are written to a subdirectory of --out that is named after
    the run. After Ctrl-C, the same command resumes the search.

    \b
    backtest tune
    backtest tune btc.csv --range fast=2:20 --range slow=30:200:log --trials 40
    backtest tune btc.csv --strategy my_file.py:my_strategy --sampler sobol --fee 0.05%
    backtest tune bybit:BTCUSDT --interval 4h --since 2024-01-01 --trials 40
    """
    _run_command("tune:tune_strategy", flags)


@main.command("run", short_help="Backtest one parameter set.")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@options.add_options(*options.STRATEGY, *options.RUN, *options.MARKET)
def invoke_run(**flags: Any) -> None:
    """Backtest one parameter set on SOURCE: a file, or bybit:SYMBOL.

    \b
    backtest run btc.csv --strategy sma_cross --set fast=10 --set slow=50
    backtest run btc.csv --set fast=10 --set slow=50 --set stop_loss=5% --out results
    """
    _run_command("run:run_backtest", flags)


@main.command("sweep", short_help="Backtest a grid or a file of sets, and give a verdict on the best.")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@options.add_options(*options.STRATEGY, options.RANGE, *options.SWEEP, options.WORKERS, *options.MARKET)
def invoke_sweep(**flags: Any) -> None:
    """Backtest every combination in a strategy's search space, or each row of --sets, on SOURCE.

    A float range with no step is divided into ten values.

    \b
    backtest sweep btc.csv --range fast=5:50:5 --range slow=60:200:20
    backtest sweep btc.csv --set slow=100 --metrics calmar,trades --out sweep.csv
    """
    _run_command("sweep:run_sweep", flags)


@main.command("strategies", short_help="List strategies with their search spaces.")
@click.argument("names", nargs=-1, metavar="[STRATEGY]...")
@options.JSON
def invoke_strategies(**flags: Any) -> None:
    """List the built-in strategies, or the named ones, with their search spaces in the syntax of --range.

    \b
    backtest strategies
    backtest strategies my_file.py:my_strategy --json
    """
    _run_command("strategies:list_strategies", flags)


@main.command("devices", short_help="Show the CPU and GPUs, the device of each workload, and timings.")
@options.JSON
def invoke_devices(**flags: Any) -> None:
    """Show the devices that JAX finds and the one chosen for each typical workload, and time a sweep on each.

    \b
    backtest devices
    backtest devices --json
    """
    _run_command("devices:report_devices", flags)


@main.command("fetch", short_help="Download candles from Bybit.")
@click.argument("symbol")
@options.add_options(*options.DATES, *options.FETCH)
def invoke_fetch(**flags: Any) -> None:
    """Download SYMBOL's candles from Bybit.

    \b
    backtest fetch BTCUSDT --interval 4h --since 2024-01-01 --out bybit.csv
    """
    _run_command("fetch:fetch_symbol", flags)


def _run_command(function_path: str, flags: dict[str, Any]) -> None:
    """Import and call "module:function" of this package, and print its result if --json was passed.

    A `ValueError` or `OSError` is a user error, and is printed as one message with no traceback.
    """
    # The user's strategy file may initialise JAX, which would preallocate 75% of a shared GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the characters of a file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # JAX and pandas create many long-lived objects. Scanning them for reference cycles while they load, and
    # again at exit, would add about 0.5 s to each command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from backtest.cli.output import escape_lines, format_json, print_lines

    run_command = resolve_name(f"backtest.cli.{function_path}")
    command_line, as_json = click.get_current_context().meta["command"], flags.get("as_json")
    try:
        # With --json, all other output goes to standard error, including that of the user's strategy.
        with warnings.catch_warnings(), redirect_stdout(sys.stderr if as_json else sys.stdout):
            warnings.showwarning = lambda x, *_: print_lines(*f"Warning: {x}".split("\n"), err=True)  # type: ignore[assignment]
            result = run_command(options.Flags(**flags, command=command_line))
        if as_json:
            click.echo(format_json(result))
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        raise click.ClickException(escape_lines(*str(error).split("\n"))) from error
