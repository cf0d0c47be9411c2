"""Save the winner of a search, run it again, and verify that the prices and the result are unchanged."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from backtest.market.portfolio import Portfolio
from backtest.orders import Orders, Unchecked
from backtest.runs.backtester import AnyBars, build_backtesters, build_markets
from backtest.runs.run import record_runs
from backtest.storage.winner import WINNER_VERSION, SavedWinner, read_winner
from backtest.tracing.strategy import Strategy
from backtest.tuning.search import WindowSearch
from backtest.tuning.windows import MarketHistory, align_markets

_LEVERAGE_WARNING = (
    "{path} has format version 1, in which a built-in strategy put the whole account in each asset, and is "
    "replayed with that leverage; run and tune now split the account equally, so tune again before trading it"
)


def serialize_winner(final_search: WindowSearch) -> str:
    """Return the text of the winner.json of `final_search`."""
    params, history = final_search.winner.params, final_search.procedure.history
    metrics = final_search.in_sample.windows[0].segment.result.metrics
    winner = SavedWinner(params, metrics, history.times, history.data_hash, history.account_settings)
    return winner.to_json(final_search.procedure.parameters)


def replay(
    path: str | Path,
    strategy: Strategy,
    bars: AnyBars,
    space: Mapping[str, Any] | None = None,
    *,
    trusted_columns: str | Iterable[str] = (),
) -> Any:
    """Run a saved winner on the bars that were searched, and return the `Run`, or `Runs` for a dict.

    Args:
        path: A winner.json, from the `folder` of a result of `tune` or from its `save` method.
        strategy: The strategy that was tuned.
        bars: Prices that include the searched bars. Earlier and later bars are ignored.
        space: The search space. It is required only if a parameter is a choice of objects, such as functions.
        trusted_columns: The names that were passed to `tune`, which a winner.json does not store.

    Raises:
        ValueError: If the prices or the resulting metrics differ from those that were saved.
    """
    saved = read_winner(path, space or getattr(strategy, "space", {}))
    (first, last), account = saved.times, saved.account_settings
    # An older winner may have been tuned on markets that were not aligned by trading date.
    for candidates in (align_markets(unaligned := build_markets(bars)), unaligned):
        markets = [market.drop_bars_before(first) for market in candidates]
        history = MarketHistory(build_backtesters(strategy, markets, *account, trusted_columns))
        history = history.truncate(int(np.searchsorted(history.times, last, side="right")))
        if history.data_hash == saved.data_hash:
            break
    else:
        raise ValueError(
            f"bars from {first} to {last} do not match the data_hash in {path}; "
            "pass the prices that were given to tune"
        )
    run = record_runs(history.backtesters, saved.params)
    if not (name := _find_changed_metric(run, saved.metrics)):
        return run
    if saved.version == 1 and isinstance(bars, Portfolio):
        leveraged = build_backtesters(_undo_equal_split(strategy), history.markets, *account)
        with suppress(ValueError):  # Weights that were never split may now be rejected as too large.
            if not _find_changed_metric(original := record_runs(leveraged, saved.params), saved.metrics):
                warnings.warn(_LEVERAGE_WARNING.format(path=path), stacklevel=2)
                return original
    hint = "; or the accounting rules have changed since, so tune again" * (saved.version < WINNER_VERSION)
    raise ValueError(
        f"{name} must match the saved value {saved.metrics[name]:g}, got {run.metrics[name]:g}: "
        f"strategy, or a column that it reads, is not the one that {path} was tuned with{hint}"
    )


def _find_changed_metric(run: Any, expected: Mapping[str, float]) -> str | None:
    for name, value in expected.items():
        if not math.isclose(run.metrics[name], value, rel_tol=1e-6, abs_tol=1e-9):
            return name
    return None


def _undo_equal_split(strategy: Strategy) -> Strategy:
    """Return `strategy` with the whole account in each asset, as built-in ones were sized in version 1."""

    def scale_position(bars: Any, params: Any) -> Orders:
        result = strategy(bars, params)
        orders = result if isinstance(result, Orders) else Orders(result)
        if isinstance(orders.position, Unchecked):
            return orders
        # The positions were integers, and rounding keeps a new listing from changing their last digit.
        position = jnp.round(orders.position * (bars.close > 0).sum(axis=1, keepdims=True), 9)
        return orders._replace(position=position)

    return scale_position
