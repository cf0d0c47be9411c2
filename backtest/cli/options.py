"""Declare the command-line options, and parse the text of their values."""

import re
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import reduce
from types import SimpleNamespace
from typing import Any

import click
from click import option

# The values of a command's options by name, and the whole command line as `command`.
Flags = SimpleNamespace

# Each factory takes the jaxbo module, which --help must not import. A `max_budget` of 9 gives budgets of
# 1/9, 1/3 and all of the training window.
SAMPLER_FACTORIES: dict[str, Callable[[Any], Any]] = {
    "bayes": lambda jaxbo: jaxbo.Bayes(),
    "tpe": lambda jaxbo: jaxbo.TPE(),
    "random": lambda jaxbo: jaxbo.Random(),
    "sobol": lambda jaxbo: jaxbo.Sobol(),
    "latin": lambda jaxbo: jaxbo.LatinHypercube(),
    "grid": lambda jaxbo: jaxbo.Grid(),
    "halving": lambda jaxbo: jaxbo.SuccessiveHalving(max_budget=9),
    "hyperband": lambda jaxbo: jaxbo.Hyperband(max_budget=9),
    "bohb": lambda jaxbo: jaxbo.Hyperband(jaxbo.TPE(), max_budget=9),
}


def split_items(values: Sequence[str]) -> list[str]:
    """Return the items of an option that may be repeated, or hold several comma-separated items."""
    return [item.strip() for value in values for item in value.split(",")]


def parse_assignments(flag: str, values: Sequence[str]) -> dict[str, str]:
    """Parse the NAME=VALUE items of the option `flag`. A comma separates items only if NAME= follows it."""
    assignments: dict[str, str] = {}
    for item in (item for value in values for item in re.split(r",(?=\s*\w+=)", value)):
        name, _, text = map(str.strip, item.partition("="))
        if not (name and text):
            raise ValueError(f"{flag} must have the form NAME=VALUE, got {item!r}")
        if assignments.setdefault(name, text) != text:
            raise ValueError(f"{flag} sets {name!r} to both {assignments[name]} and {text}; remove one")
    return assignments


def parse_number(text: str) -> int | float:
    """Parse an integer, a float or a percentage: "5%" is 0.05."""
    with suppress(ValueError):
        return int(text)
    # Decimal division makes "0.055%" exactly the same float as "0.00055".
    return float(Decimal(repr(float(text[:-1]))) / 100) if text.endswith("%") else float(text)


@contextmanager
def open_executor(workers: str | None) -> Iterator[Executor | None]:
    """Yield the executor for --workers: a process pool, a Dask cluster's executor, or None for threads."""
    if workers is None:
        yield None
    elif workers.isdecimal() and int(workers) > 0:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        # Ctrl-C sends SIGINT to the workers too, but only this process should handle it.
        ignore_sigint = signal.signal, (signal.SIGINT, signal.SIG_IGN)
        pool = ProcessPoolExecutor(int(workers), get_context("spawn"), *ignore_sigint)
        try:
            yield pool
        except BrokenExecutor as error:
            raise OSError(
                f"a worker process terminated, possibly out of memory; retry with --workers below {workers}"
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)
    elif ":" in workers:
        try:
            from distributed import Client
        except ImportError:
            raise ValueError(
                f"--workers {workers} requires Dask, which is not installed; pip install 'dask[distributed]'"
            ) from None
        with Client(workers, set_as_default=False) as client:
            yield client.get_executor()
    else:
        raise ValueError(
            "--workers must be a process count of 1 or more, or a Dask scheduler address such as "
            f"tcp://HOST:8786, got {workers!r}"
        )


class _Fraction(click.ParamType):
    """0.001 or 0.1%. A number above `max_without_percent` probably lacks its % sign, and is rejected."""

    name = "fraction"

    def __init__(self, max_without_percent: float = 1.0) -> None:
        self.max_without_percent = max_without_percent

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            fraction = float(parse_number(text := str(value).strip()))
        except ValueError:
            self.fail(f"expected a fraction or a percentage, such as 0.001 or 0.1%, got {value!r}")
        if fraction > self.max_without_percent and param and not text.endswith("%"):
            flag, percentage = param.opts[0], f"{100 * fraction:g}%"
            self.fail(
                f"a number without % is a fraction, so {text} means {percentage}; for {text}%, pass {flag} "
                f"{text}%. If {percentage} is intended, pass {flag} {percentage}"
            )
        return fraction


def add_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a decorator that adds `options` to a command, in the order in which its help lists them."""
    return lambda command: reduce(lambda decorated, add: add(decorated), reversed(options), command)


_OUTPUT_DIRECTORY = "backtest-results"
_DIRECTORY = click.Path(file_okay=False)

JSON = option("--json", "as_json", is_flag=True, help="Print only the result, as JSON.")

STRATEGY = (
    option("--strategy", default="sma_cross", show_default=True, help="Built-in name, or FILE.py:FUNCTION."),
    option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Fix a parameter. Repeatable."),
    JSON,
)

RANGE = option(
    "--range",
    "ranges",
    multiple=True,
    metavar="NAME=RANGE",
    help="LOW:HIGH, LOW:HIGH:STEP, LOW:HIGH:log or A,B,C. Overrides the strategy's range.",
)

WORKERS = option(
    "--workers", metavar="N|ADDRESS", help="Process count, or Dask scheduler address.  [default: threads]"
)

DATES = (
    option("--interval", help="Bar interval, such as 1m, 15m, 1h, 4h or 1d. A file is resampled to it."),
    option("--since", metavar="DATE", help="First bar, such as 2021-01-01, in the market's time zone."),
    option("--until", metavar="DATE", help="Exclude bars at or after this time."),
    option("--last", type=click.IntRange(1), metavar="N", help="Use only the last N bars."),
    option(
        "--category", type=click.Choice(["linear", "spot", "inverse"]), default="linear", help="Bybit market."
    ),
)

_ACCOUNT = (
    option(
        "--fee", type=_Fraction(0.01), help="Fee per fill, of traded value.  [default: 0.1%, or the venue's]"
    ),
    option(
        "--venue",
        type=click.Choice(["bybit_spot", "bybit_perpetual"]),
        help="Use this venue's fee. bybit_perpetual requires --funding.",
    ),
    option("--slippage", type=_Fraction(0.01), default=0.0, help="Slippage per fill, of the price."),
    option(
        "--borrow",
        type=_Fraction(0.99),
        help="Annual rate on shorts and leverage.  [default: 5% on leverage]",
    ),
    option("--maintenance-margin", type=_Fraction(0.3), help="Fraction of gross exposure.  [default: 0.5%]"),
    option("--delay", default=0, help="Extra bars before each fill, as a stress test."),
    option("--cash", type=float, help="Initial equity.  [default: 10000]"),
    option("--portfolio", is_flag=True, help="Trade all sources in one account, instead of one each."),
    option(
        "--trust-column",
        "trusted_columns",
        multiple=True,
        metavar="NAME",
        help="Skip the look-ahead check of this column or closed-over array. Repeatable.",
    ),
)

_FILE_FORMAT = (
    option("--columns", multiple=True, metavar="ROLE=NAME", help="Such as close=Last, or time=0 by index."),
    option("--dayfirst/--monthfirst", default=None, help="Order of an ambiguous date such as 01/02/2024."),
    option("--timezone", help="The market's time zone.  [default: the file's UTC offsets, or UTC]"),
    option("--decimal", type=click.Choice([".", ","]), help="Decimal separator, if it is ambiguous."),
    option("--encoding", help="Text encoding of all input files, such as cp1251.  [default: detected]"),
    option("--ticker", help="Ticker to select from a file that has several."),
    option(
        "--split", "splits", multiple=True, metavar="DATE=RATIO", help="New shares per old; 1 if not a split."
    ),
    option("--adjust/--no-adjust", default=True, help="Scale prices by adjusted close.  [default: adjust]"),
    option("--funding", metavar="FILE", help="Funding rates to charge. Downloaded for bybit:SYMBOL."),
    option("--funding-timezone", help="Time zone of the funding file.  [default: UTC]"),
    option("--funding-columns", multiple=True, metavar="ROLE=NAME", help="Its time and rate columns."),
    option("--funding-percent/--funding-fraction", default=None, help="Unit of rates that have no % sign."),
)

# The options that `sources.load_inputs` reads.
MARKET = (*_ACCOUNT, *DATES, *_FILE_FORMAT)

RUN = (
    option("--replay", metavar="FILE", help="Repeat the backtest in a winner.json that tune saved."),
    option("--out", type=_DIRECTORY, help="Output directory for the report, trades and equity."),
)

SWEEP = (
    option("--sets", metavar="FILE", help="CSV or workbook with a column per parameter and a row per set."),
    option("--metrics", multiple=True, metavar="A,B", help="Names or FILE.py:FUNCTION.  [default: all]"),
    option("--top", default=10, type=click.IntRange(1), help="Rows to print, ranked by the first metric."),
    option("--out", metavar="FILE", help="Write all rows to this .csv file."),
    option(
        "--ledger",
        type=_DIRECTORY,
        default=_OUTPUT_DIRECTORY,
        show_default=True,
        help="Directory of the ledger that counts this sweep: the --out of tune.",
    ),
)

FETCH = (
    option("--out", metavar="FILE", help="A .csv, .csv.gz or .parquet file.  [default: SYMBOL_INTERVAL.csv]"),
    option("--funding", metavar="FILE", help="Write the funding rates of the same period to this file."),
)

TUNE = (
    option("--trials", default=100, show_default=True, help="Trials per fold, and in the final fit."),
    option(
        "--objective",
        multiple=True,
        default=["sharpe"],
        show_default=True,
        help="A metric or FILE.py:FUNCTION; weights, such as sharpe=1,max_drawdown=-2; or several goals, "
        "such as sharpe,max_drawdown.",
    ),
    option("--at-least", multiple=True, metavar="METRIC=N", help="Minimum per training window: trades=30."),
    option("--at-most", multiple=True, metavar="METRIC=N", help="Maximum per window: max_drawdown=30%."),
    option("--windows", default=1, show_default=True, help="Average each score over this many subwindows."),
    option("--choose", type=click.Choice(["plateau", "best"]), help="For one goal.  [default: plateau]"),
    option("--sampler", type=click.Choice(SAMPLER_FACTORIES, False), default="bayes", show_default=True),
    option("--batch", type=int, help="Number of trials proposed and backtested together."),
    option("--seed", default=0, show_default=True, help="Random seed of the searches."),
    option("--folds", default=5, show_default=True, help="Number of walk-forward test windows."),
    option("--train", metavar="LENGTH", help="Rolling training window: a bar count, or a period such as 2Y."),
    option("--test", metavar="LENGTH", help="Test window, instead of --folds: a bar count, or such as 6M."),
    option("--purge", default=0, help="Bars excluded from the end of each training window."),
    option("--embargo", default=0, help="Bars excluded from the start of each test window."),
    option("--permutations", default=0, help="Permutations of the sign-flip test; 99 is typical."),
    option("--cpcv", is_flag=True, help="Also run combinatorial purged cross-validation (15 more searches)."),
    option("--seeds", default=0, type=click.IntRange(0), help="Repeat the final fit with this many seeds."),
    option("--holdout", type=_Fraction(), default=0.2, show_default=True, help="Fraction of bars held out."),
    option("--open-holdout", is_flag=True, help="Also backtest the final parameters on the holdout."),
    option(
        "--out",
        type=_DIRECTORY,
        default=_OUTPUT_DIRECTORY,
        show_default=True,
        help="Output directory for the results and the ledger of searches.",
    ),
    option("--report/--no-report", default=True, help="Write report.html.  [default: report]"),
)
