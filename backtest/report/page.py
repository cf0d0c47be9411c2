"""Render a page from its Jinja template, and format the Python call that repeats a run.

Templates escape every value, so names and parameters from users cannot inject markup. They call the
functions of `backtest.formatting` as filters, and those of `charts` to build each chart.
"""

import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import jinja2
import numpy as np
import pandas as pd

from backtest import formatting
from backtest.calendars import format_time
from backtest.data.audits import audit
from backtest.data.writing import write_atomically
from backtest.metrics import METRICS
from backtest.report import charts
from backtest.runs.backtester import Backtester


class Page(ABC):
    """A report. Its template reads the attributes of `page`, so only what is displayed is computed.

    Attributes:
        template: The name of its file in templates/, which extends page.html.
        backtesters: One per account. They must hold no bars that the page may not reveal.
    """

    template: ClassVar[str]

    def __init__(self, backtesters: Sequence[Backtester]) -> None:
        self.backtesters, self.costs = backtesters, backtesters[0].costs
        self.strategy_name = getattr(backtesters[0].strategy, "__name__", "strategy")

    def write(self, path: str | Path, command: str | None) -> None:
        """Write the page to `path`. It shows `command`, or else the Python call, as the way to repeat it."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise ValueError(f"path must be a file such as {path / 'report.html'}, got the directory {path}")
        html = _ENVIRONMENT.get_template(self.template).render(page=self, command=command)
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            # A file name in `command` may contain surrogates, which UTF-8 cannot encode.
            temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")

    def render_summary(self) -> str:
        """Return the top of the page for a notebook, as an HTML fragment with scoped styles."""
        return _ENVIRONMENT.get_template("notebook.html").render(page=self)

    @abstractmethod
    def format_python_call(self) -> str:
        """Return Python source that repeats the run. An object such as `bars` appears as a name."""

    @property
    def frames(self) -> dict[str | None, pd.DataFrame]:
        """The bars of each market or asset that has any. A single unnamed market has the key None."""
        return {
            name: x for account in self.backtesters for name, x in account.market.frames.items() if len(x)
        }

    @property
    def interest_rate(self) -> float:
        """The annual rate on borrowed cash; the highest, if the accounts differ."""
        return max(x.costs.get_interest_rate(x.market.frames) for x in self.backtesters)

    def _format_call(self, function_name: str, *args: Any, **kwargs: Any) -> str:
        """Format a call with the strategy, `bars`, these arguments and the account settings, one per line."""
        backtester, costs = self.backtesters[0], f"backtest.{self.costs!r}"
        costs = costs if self.costs.funding is None else f"{costs[:-1]}, funding=funding)"
        kwargs |= {"costs": Source(costs), "cash": backtester.cash, "delay": backtester.delay}
        if backtester.trusted_columns:
            kwargs["trusted_columns"] = backtester.trusted_columns
        arguments = [
            convert_to_source(backtester.strategy, "strategy"),
            "bars",
            *map(convert_to_source, args),
        ]
        arguments += (f"{name}={convert_to_source(value, name)}" for name, value in kwargs.items())
        return f"{function_name}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


class Source(str):
    """Python source, which `convert_to_source` does not quote."""


def convert_to_source(value: Any, placeholder: str = "function") -> str:
    """Return Python source that evaluates to `value`. A function is its name, or `placeholder` if unnamed."""
    if isinstance(value, Source):
        return value
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(
                f"{convert_to_source(key, placeholder)}: {convert_to_source(x)}" for key, x in value.items()
            )
            + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(convert_to_source, value))}]"
    if isinstance(value, np.ndarray | np.generic):
        return f"np.array({value.tolist()})" if value.ndim else repr(value.item())
    if is_dataclass(value) and not isinstance(value, type):
        arguments = (
            f"{field.name}={convert_to_source(getattr(value, field.name), field.name)}"
            for field in sorted(fields(value), key=lambda field: field.kw_only is True)
            if field.init and repr(getattr(value, field.name)) != repr(field.default)
        )
        return f"{type(value).__name__}({', '.join(arguments)})"
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else placeholder
    return repr(value)


def _format_metric(value: float, name: str) -> str:
    if name in METRICS and METRICS[name].unit == "fraction":
        return formatting.format_percent(value)
    return formatting.format_number(value, 0 if isinstance(value, int) else 2)


def _format_versions() -> str:
    packages = (f"{name} {version(name)}" for name in ("jaxbo-backtest", "jax", "numpy", "pandas"))
    return ", ".join([*packages, f"Python {platform.python_version()}"])


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("backtest.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(charts=charts, audit=audit, format_versions=_format_versions)
_ENVIRONMENT.filters.update({name: x for name, x in vars(formatting).items() if name.startswith("format_")})
_ENVIRONMENT.filters.update(
    format_metric=_format_metric, format_time=format_time, convert_to_source=convert_to_source
)
