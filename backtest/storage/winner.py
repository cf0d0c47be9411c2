"""The winner.json file: the final parameters of a search, with all that is needed to replay them."""

import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest.calendars import get_utc_times
from backtest.data.writing import write_atomically
from backtest.market.costs import SOFT_LIMITS, Costs
from backtest.orders import Unchecked
from backtest.storage import build_version_error

WINNER_VERSION = 2
# Unlike the Sharpe ratio, these do not depend on the estimate of bars per year.
_COMPARED_METRICS = ("total_return", "trades")


class SavedWinner(NamedTuple):
    """The contents of a winner.json.

    Attributes:
        params: The final parameters.
        metrics: Their metrics on the searched bars. `read_winner` returns those that a replay must match.
        times: Ascending UTC times of the searched bars. `read_winner` returns the first and the last.
        data_hash: The hash of the searched bars.
        account_settings: The `costs`, `cash` and `delay` that were given to `tune`.
        version: The version of the file format.
    """

    params: dict[str, Any]
    metrics: Mapping[str, float]
    times: np.ndarray
    data_hash: str
    account_settings: tuple[Costs, float, int]
    version: int = WINNER_VERSION

    def to_json(self, space: Mapping[str, Any]) -> str:
        """Return the text of the file. An option that is no JSON value is stored as its index in `space`."""
        costs, cash, delay = self.account_settings
        fields = {
            "version": self.version,
            "params": {name: _encode_parameter(value, space[name]) for name, value in self.params.items()},
            "metrics": {name: self.metrics[name] for name in ("sharpe", *_COMPARED_METRICS)},
            "first": np.datetime_as_string(self.times[0]),
            "last": np.datetime_as_string(self.times[-1]),
            "data_hash": self.data_hash,
            "cash": cash,
            "delay": delay,
            "costs": _convert_rates({name: getattr(costs, name) for name in SOFT_LIMITS}, float),
            "funding": _encode_funding(costs.funding, self.times),
        }
        return json.dumps(fields, indent=1) + "\n"


def read_winner(path: str | Path, space: Mapping[str, Any]) -> SavedWinner:
    """Read the winner.json at `path`. `space` supplies the options that were stored as indices."""
    try:
        fields = json.loads(Path(path).read_bytes())
        if fields["version"] > WINNER_VERSION:
            raise build_version_error(path, fields["version"], WINNER_VERSION)
        # Version 1 had no maintenance margin. The rates were validated when the winner was tuned.
        rates = {"maintenance_margin": 0.0, **fields["costs"], "funding": _decode_funding(fields["funding"])}
        return SavedWinner(
            {name: _decode_parameter(name, value, space) for name, value in fields["params"].items()},
            {name: fields["metrics"][name] for name in _COMPARED_METRICS},
            np.array([np.datetime64(fields["first"]), np.datetime64(fields["last"])]),
            fields["data_hash"],
            (Costs(**_convert_rates(rates, Unchecked)), fields["cash"], fields["delay"]),
            fields["version"],
        )
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError, IndexError):
        raise ValueError(f"path must be a winner.json written by tune or Tuned.save, got {path}") from None


def write_winner(text: str, path: str | Path) -> None:
    """Replace the file `path` atomically with `text`, the result of `SavedWinner.to_json`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def create_run_directory(text: str, output_directory: Path, run_id: str) -> Path:
    """Write `text` as the winner.json of the run's own subdirectory, and return that subdirectory.

    Runs with equal scores have equal ids, although their cash or a parameter's units may differ. If `run_id`
    is taken by a different winner, the directory gets a numeric suffix.
    """
    paths = (output_directory / f"{run_id}{f'-{n}' * (n > 1)}" / "winner.json" for n in itertools.count(1))
    path = next(x for x in paths if not x.exists() or x.read_bytes() == text.encode())
    path.parent.mkdir(exist_ok=True)
    write_winner(text, path)
    return path.parent


def _convert_rates(rates: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: None if rate is None else convert(rate) for name, rate in rates.items()}


def _encode_parameter(value: Any, parameter: Any) -> Any:
    if isinstance(value, np.ndarray) and not hasattr(parameter, "options"):
        return {"array": value.tolist()}
    is_json_scalar = type(value) in (bool, int, float, str, type(None))
    return value if is_json_scalar else {"option": int(parameter.encode_value(value))}


def _decode_parameter(name: str, value: Any, space: Mapping[str, Any]) -> Any:
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(value["array"])
    if name not in space:
        raise ValueError(
            f"space must contain the parameter {name!r}, which was saved as an index into the options of a "
            "Choice; pass the space that was given to tune"
        )
    return space[name].options[value["option"]]


def _encode_funding(funding: Any, bar_times: np.ndarray) -> Any:
    if funding is None:
        return None
    if isinstance(funding, Mapping):
        return {"markets": {name: _encode_funding(x, bar_times)["rates"] for name, x in funding.items()}}
    times = get_utc_times(funding.index)
    # The rates of the last bar may settle after it opens.
    is_searched = times < bar_times[-1] + np.median(np.diff(bar_times))
    keys, rates = np.datetime_as_string(times[is_searched]), funding.to_numpy(float)[is_searched]
    return {"rates": dict(zip(keys.tolist(), rates.tolist(), strict=True))}


def _decode_funding(fields: Any) -> Any:
    if fields is None:
        return None
    if "markets" in fields:
        return {name: _decode_funding({"rates": rates}) for name, rates in fields["markets"].items()}
    return pd.Series(list(fields["rates"].values()), pd.to_datetime(list(fields["rates"]), utc=True), float)
