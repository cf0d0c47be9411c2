"""Both packages under JAX settings that users choose for their own code."""

from contextlib import ExitStack
from functools import partial

import jax
import numpy as np
import pytest

import backtest
import jaxbo
from backtest.strategies import mean_reversion
from jaxbo.runtime.compilation import compile_with_options

SETTINGS = [
    partial(jax.disable_jit, True),
    partial(jax.numpy_rank_promotion, "raise"),
    partial(jax.numpy_dtype_promotion, "strict"),
    partial(jax.transfer_guard, "disallow"),
    partial(jax.debug_nans, True),
    lambda: jax.set_mesh(jax.make_mesh((1,), ("data",))),
]


def run_every_interface(directory):
    def evaluate_objective(params):
        seen_by_objective.append(jax.numpy_rank_promotion.value)
        return (params["x"] - params["y"]) ** 2

    seen_by_objective, bars = [], backtest.synthetic_bars(700)
    space = {"x": jaxbo.Float(0, 1), "y": jaxbo.Int(0, 3)}
    result = jaxbo.minimize(evaluate_objective, space, trials=12, where=lambda p: p["x"] < p["y"] + 0.5)
    assert set(seen_by_objective) == {jax.numpy_rank_promotion.value}
    mean, _ = jaxbo.GP().fit(np.arange(9.0), np.arange(9.0) ** 2).predict([2.5])
    table = backtest.sweep(mean_reversion, bars, {"window": [10, 20], "stretch": 1.0}, metrics="sharpe")
    tuned = backtest.tune(mean_reversion, bars, trials=6, folds=2, sampler=jaxbo.Random())
    tuned.report(directory / "report.html")
    return [result.best_value, *result.recommended.values(), *mean, *table.sharpe, tuned.verdict.p_value]


@pytest.mark.slow
def test_results_do_not_depend_on_user_settings(tmp_path):
    with ExitStack() as stack:  # First, so that everything is traced under them.
        for setting in SETTINGS:
            stack.enter_context(setting())
        actual = run_every_interface(tmp_path)
    assert actual == run_every_interface(tmp_path)


def test_unknown_xla_option_is_dropped_and_other_errors_are_raised():
    options = {"xla_cpu_option_that_was_removed": True, "xla_backend_optimization_level": 1}
    assert compile_with_options(jax.jit(abs).lower(-2.0), options)(-2.0) == 2
    missing_call = jax.ffi.ffi_call("missing_function", jax.ShapeDtypeStruct((), "float32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="missing_function"):
        compile_with_options(jax.jit(missing_call).lower(1.0), options)(1.0)
