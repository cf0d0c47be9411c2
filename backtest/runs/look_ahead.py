"""The check for look-ahead in a strategy whose trace does not prove that it is causal.

It computes the strategy's orders on altered futures, as `backtest.validation` generates them, and compares
the earlier orders. A provably causal strategy skips it.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from backtest.compute.batching import ParameterSets
from backtest.compute.programs import compile_orders, retrace_strategy, use_engine_settings
from backtest.runs.backtester import Backtester
from backtest.runs.scoring import Scores
from backtest.tracing.strategy import TracedStrategy
from backtest.validation.causality import Columns, LookAheadError, find_look_ahead

_MAX_EXTREME_SETS = 6


def check_look_ahead(backtesters: Sequence[Backtester], sets: ParameterSets) -> None:
    """Raise `LookAheadError` if the orders of any of `sets` depend on later bars.

    It checks the longest market on which the strategy is not provably causal. The `backtesters` must not be
    truncated.
    """
    unproven = [backtester for backtester in backtesters if not backtester.get_plan(sets).is_causal]
    if not unproven:
        return
    backtester = max(unproven, key=lambda x: len(x.market.index))
    plan, market = backtester.get_plan(sets), backtester.market
    columns = {name: market.get_strategy_column(name) for name in plan.program.column_inputs}

    @cache
    def get_trace(bar_count: int) -> tuple[TracedStrategy, list[Any]] | None:
        if bar_count == len(market.index):
            return plan.program, plan.constants
        try:
            program, constants = retrace_strategy(backtester.strategy, plan.program, sets, bar_count)
        except ValueError:
            return None
        has_columns = program.column_inputs.keys() <= columns.keys()
        return (program, jax.device_put(constants, backtester.device)) if has_columns else None

    def compute_orders(one_set: ParameterSets, altered: Columns, bar_count: int) -> np.ndarray | None:
        if (traced := get_trace(bar_count)) is None:
            return None
        program, constants = traced
        inputs = {name: altered[name] for name in program.column_inputs}
        return np.asarray(compile_orders(program)(constants, inputs, one_set.numbers))[0]

    for row in range(sets.count):
        with use_engine_settings(backtester.device):
            get_orders = partial(compute_orders, sets.take_rows(np.array([row])))
            bar = find_look_ahead(get_orders, columns, market.get_column("close"))
        if bar is not None:
            raise LookAheadError(
                f"the strategy reads the future: its orders at bar {bar} ({market.index[bar]}) change when "
                f"later bars do (parameters: {sets.get_params(row)}). Look for a negative shift, jnp.roll, a "
                "centred window, or a mean, maximum or length of the whole series; use lag and the rolling "
                "indicators of backtest.indicators instead.",
                bar,
                market.index[bar],
            )


def select_sets_to_check(sets: ParameterSets, scores: Scores) -> ParameterSets:
    """Return the best sets by each score that look-ahead would raise, and some with extreme parameters."""
    if sets.count <= _MAX_EXTREME_SETS:
        return sets
    best_rows = [np.argmax(scores[name]) for name in ("sharpe", "total_return") if name in scores]
    columns = [x.reshape(len(x), -1)[:, 0] for x in sets.numbers.values() if x.size]
    extreme_rows = list(dict.fromkeys(find(x) for find in (np.argmin, np.argmax) for x in columns))
    return sets.take_rows(np.unique(best_rows + extreme_rows[:_MAX_EXTREME_SETS]))
