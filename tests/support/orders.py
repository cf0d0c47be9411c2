"""Evaluating a strategy without the engine, which takes a fifth of the time to compile.

A test of tracing can then trade the positions with `run_positions`, whose one program all tests share.
"""

from functools import cache

import jax
import numpy as np

import backtest
from backtest.compute.batching import ParameterSets
from backtest.loops import SET_AXIS
from backtest.runs.backtester import build_backtesters, build_markets
from backtest.tracing.strategy import EvaluatedStrategy
from tests.support.markets import FREE, read_scripted_orders


@cache
def _compile_strategy(traced):
    def evaluate_set(constants, columns, params):
        strategy = EvaluatedStrategy(traced, constants, columns, params)
        return strategy.compute_orders(0, traced.shape[0]).position, strategy.warm_up

    return jax.jit(jax.vmap(evaluate_set, (None, None, 0), axis_name=SET_AXIS, axis_size=1))


def evaluate_strategy(strategy, bars, **params):
    """Return the positions that `backtest.run` would pass to the engine, and the warm-up of each asset."""
    (backtester,) = build_backtesters(strategy, build_markets(bars), FREE, 1, 0)
    sets = ParameterSets.create_from_params(params)
    plan, inputs = backtester.prepare_inputs(sets)
    with jax.enable_x64():
        positions, warm_up = _compile_strategy(plan.program)(inputs.constants, inputs.columns, sets.numbers)
    return np.asarray(positions)[0, : len(backtester.market.index)], np.asarray(warm_up)[0]


def run_positions(bars, positions):
    """Return the run, free of costs, that follows `positions`."""
    return backtest.run(
        read_scripted_orders, bars[["open", "high", "low", "close"]].assign(position=positions), costs=FREE
    )
