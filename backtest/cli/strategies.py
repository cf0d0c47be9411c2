"""Load strategies and metrics by name, apply --range and --set to a search space, and list strategies."""

import inspect
import runpy
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backtest import strategies
from backtest.cli.options import Flags, parse_assignments, parse_number, split_items
from backtest.cli.output import convert_to_json_value, print_lines, print_wrapped
from backtest.compute.batching import ParameterSets
from backtest.runs.backtester import AnyBars, build_markets
from backtest.tracing.strategy import trace_strategy
from jaxbo import Choice, Float, Int
from jaxbo.runtime.devices import use_standard_settings
from jaxbo.space.space import Space, resolve_conditions

_PARAMETER_FIELDS = ("low", "high", "step", "log", "shape", "options", "ordered", "when")


class LoadedStrategy(NamedTuple):
    """The strategy function that --strategy names, with its search space and `where` constraint."""

    name: str
    function: Any
    space: Mapping[str, Any]
    where: Any

    def check_unused_parameters(self, bars: AnyBars, branches: Iterable[ParameterSets]) -> None:
        """Reject a numeric parameter outside `space` that no branch reads, as it is probably misspelt."""
        is_unused: dict[str, bool] = {}
        market = build_markets(bars)[0]
        for sets in branches:
            if extra_names := [name for name in sets.numbers if name not in self.space]:
                with use_standard_settings():
                    program, _ = trace_strategy(
                        self.function, market.shape, market.columns, sets.numbers, sets.choices
                    )
                is_unused |= {x: is_unused.get(x, True) and x in program.unused_params for x in extra_names}
        if name := next(filter(is_unused.get, is_unused), None):
            hint = f" (its space has {', '.join(self.space)})" if self.space else ""
            raise ValueError(
                f"{self.name} does not use the parameter {name!r}{hint}; correct its spelling or remove it"
            )


def load_strategy(name: str) -> LoadedStrategy:
    """Load a built-in strategy by name, or FILE.py:FUNCTION with that file's `space` and `where`."""
    if name in strategies.__all__:
        function, namespace = getattr(strategies, name), dict[str, Any]()
    elif _is_file_reference(name):
        function, namespace = _load_function(name)
    else:
        raise ValueError(
            f"unknown strategy {name!r}; expected one of {', '.join(strategies.__all__)}, or FILE.py:FUNCTION"
        )
    if "space" not in namespace:
        namespace = getattr(function, "__dict__", {}) | namespace
    if space := namespace.get("space"):
        Space.create_from_parameters(space)  # Validates the space.
    return LoadedStrategy(name, function, space or {}, namespace.get("where"))


def load_metric(name: str) -> Any:
    """Return the function that FILE.py:FUNCTION refers to. Any other name is returned unchanged."""
    return _load_function(name)[0] if _is_file_reference(name) else name


def _is_file_reference(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def _load_function(reference: str) -> tuple[Any, dict[str, Any]]:
    """Execute the file of FILE.py:FUNCTION, and return the function and the file's global namespace."""
    file, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"file {file} does not exist; pass FILE.py:FUNCTION, relative to {Path.cwd()}")
    sys.path.append(str(path.resolve().parent))  # The file may import modules from its own directory.
    try:
        namespace = runpy.run_path(str(path))
    except Exception as error:
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        location = f"{file}, line {lines[-1]}" if lines else file
        raise ValueError(f"{location}: {type(error).__name__}: {error}") from error
    if callable(namespace.get(name)):
        return namespace[name], namespace
    candidates = " or ".join(
        f"{file}:{key}"
        for key, value in namespace.items()
        if inspect.isfunction(value) and value.__module__ == namespace["__name__"] and key != "where"
    )
    cause = f"{file} has no function {name!r}" if name else f"{file} must be followed by a function name"
    raise ValueError(f"{cause}; use {candidates or 'FILE.py:FUNCTION'}")


def parse_value(text: str, parameter: Any = None) -> Any:
    """Parse `text` as an option of `parameter`, a number, a boolean or None; otherwise return it as it is."""
    if text in (labels := _format_options(parameter)):
        return parameter.options[labels.index(text)]
    with suppress(ValueError):
        return parse_number(text)
    return None if text == "None" else {"true": True, "false": False}.get(text.lower(), text)


def parse_fixed_values(settings: Sequence[str], space: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the values of --set. Warn about text that is not an option of its parameter in `space`."""
    values = {}
    for name, text in parse_assignments("--set", settings).items():
        values[name], options = parse_value(text, space.get(name)), _format_options(space.get(name))
        if options and isinstance(values[name], str) and text not in options:
            message = f"--set {name}={text} is not an option of the strategy; expected {' or '.join(options)}"
            warnings.warn(message, stacklevel=1)
    return values


def _format_options(parameter: Any) -> list[str]:
    return [str(convert_to_json_value(option)) for option in getattr(parameter, "options", ())]


def build_space(strategy: LoadedStrategy, flags: Flags) -> dict[str, Any]:
    """Return the strategy's search space, with the parameters that --range and --set add or replace."""
    overrides = {}
    for name, text in parse_assignments("--range", flags.ranges).items():
        try:
            overrides[name] = _parse_range(text, strategy.space.get(name))
        except ValueError as error:
            raise ValueError(f"--range {name}={text}: {error}") from None
    for name, value in parse_fixed_values(flags.settings, strategy.space).items():
        if name in overrides:
            raise ValueError(f"parameter {name!r} has both a --range and a --set; remove one")
        overrides[name] = Choice([value])
    if not (space := {**strategy.space, **overrides}):
        raise ValueError(
            f"{strategy.name} has no search space; pass a range for each parameter, such as --range "
            "fast=2:50, or define one in its file: space = {'fast': jaxbo.Int(2, 50)}"
        )
    return _restore_conditions(space, strategy.space) if overrides else space


def _parse_range(text: str, original: Any) -> Any:
    """Parse a --range value. `original` is the parameter that it replaces, or None."""
    if "," in text and ":" not in text:
        options = [parse_value(item, original) for item in split_items([text])]
        is_numeric = all(type(option) in (int, float) for option in options)
        return Choice(sorted(options) if is_numeric else options, ordered=is_numeric)
    try:
        numbers: list[Any] = list(map(parse_number, text.removesuffix(":log").split(":")))
        low, high, step = numbers + [None] * (len(numbers) == 2)
    except ValueError:
        raise ValueError(
            "expected LOW:HIGH, LOW:HIGH:STEP, LOW:HIGH:log or a list A,B,C; for a single value, use --set"
        ) from None
    is_integer = all(isinstance(x, int) for x in numbers) and not isinstance(original, Float)
    shape = getattr(original, "shape", ())
    return (Int if is_integer else Float)(low, high, step=step, log=text.endswith(":log"), shape=shape)


def _restore_conditions(space: dict[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the `when` conditions of `original` to `space`. Remove parameters that can never be active."""
    for name, conditions in resolve_conditions(original).items():
        when = {}
        for parent, indices in conditions.items():
            options = (original[parent].decode_value(np.array(float(index))) for index in sorted(indices))
            when[parent] = [
                x for x in options if parent in space and space[parent].encode_value(x) is not None
            ]
        if not all(when.values()):
            del space[name]
        elif when:
            space[name] = replace(space[name], when=when)
    return space


def format_range(name: str, parameter: Any) -> str:
    """Format a parameter of a search space in the syntax of --range."""
    if isinstance(parameter, Choice):
        text = ",".join(_format_options(parameter))
    else:
        parts = [parameter.low, parameter.high, *filter(None, [parameter.step, parameter.log and "log"])]
        text = ":".join(map(str, parts))
    return f"{name}={text}" + (f" (shape {parameter.array_shape})" if parameter.array_shape else "")


def list_strategies(flags: Flags) -> dict[str, Any]:
    """Run `backtest strategies`, and return its JSON result."""
    result = {}
    for name, function, space, where in map(load_strategy, flags.names or strategies.__all__):
        description = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
        fields = {
            key: {"type": type(parameter).__name__}
            | {x: getattr(parameter, x) for x in _PARAMETER_FIELDS if hasattr(parameter, x)}
            for key, parameter in space.items()
        }
        result[name] = {"description": description, "space": fields, "where": where is not None}
        if not flags.as_json:
            print_lines(name)
            if text := description + " Its `where` rules out some combinations." * bool(where):
                print_wrapped(text.strip())
            for key, parameter in space.items():
                when = " and ".join(
                    f"{x}={convert_to_json_value(y)}" for x, y in (parameter.when or {}).items()
                )
                print_lines(f"    {format_range(key, parameter)}" + f"  when {when}" * bool(when))
            print_lines("")
    return result
