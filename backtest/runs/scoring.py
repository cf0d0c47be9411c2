"""Built-in and custom metrics of parameter sets, on one market or averaged over several."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from backtest.compute.batching import ParameterSets, map_in_threads
from backtest.compute.estimates import Workload
from backtest.compute.programs import Results
from backtest.metrics import METRIC_NAMES, METRICS, MONEY_METRICS, get_ruined_scores
from backtest.runs.backtester import Backtester
from jaxbo.runtime.devices import count_cores

CustomMetric = Callable[[np.ndarray], float]  # A function of an account's per-bar returns.
MetricsArgument = Sequence[str | CustomMetric] | Mapping[str, CustomMetric] | str | CustomMetric | None
ResolvedMetrics = dict[str, CustomMetric | None]  # By column name, with `None` for a built-in metric.
Scores = dict[str, np.ndarray]  # By metric, one value per parameter set.


def resolve_metrics(metrics: MetricsArgument) -> ResolvedMetrics:
    """Validate the user's `metrics` argument, where `None` selects every built-in metric."""
    resolved: ResolvedMetrics = {}
    if isinstance(metrics, Mapping):
        resolved |= metrics
    else:
        items: Any = METRIC_NAMES if metrics is None else metrics
        for metric in [items] if isinstance(items, str) or callable(items) else items:
            name = metric if isinstance(metric, str) else getattr(metric, "__name__", repr(metric))
            if name in resolved and callable(metric):
                raise ValueError(f"metrics must have distinct names, got {name!r} twice; rename a function")
            resolved[name] = metric if callable(metric) else None
    for name, function in resolved.items():
        if not callable(function) and name not in METRIC_NAMES:
            raise ValueError(
                f"there is no metric {name!r}; pass a function of the returns or one of {METRIC_NAMES}"
            )
    return resolved


def score_markets(
    accounts: Sequence[tuple[Backtester, int]],
    sets: ParameterSets,
    metrics: ResolvedMetrics,
    workload: Workload,
) -> Scores:
    """Return the `metrics` of `sets`, averaged over `accounts`: pairs of a backtester and its first bar.

    It uses generated GPU kernels where those are faster. Each market's kernel is launched from its own
    thread, so that together they fill the GPU.
    """
    # `average_over_markets` needs "ruined".
    computed = metrics | {"ruined": metrics.get("ruined")} if len(accounts) > 1 else metrics
    built_in = tuple(name for name, function in computed.items() if function is None)
    has_custom_metric, gpu_results = any(metrics.values()), {}
    if accounts[0][0].placement.kernel_gpus and not has_custom_metric:
        workload = workload._replace(concurrency=workload.concurrency * min(len(accounts), count_cores()))
        sweeps = {x: x.create_kernel_sweep(sets, built_in, start, workload) for x, start in accounts}
        sweeps = {backtester: sweep for backtester, sweep in sweeps.items() if sweep.should_use_gpu()}
        gpu_results = dict(map_in_threads(lambda x: (x, sweeps[x].compute_metrics()), sweeps))
    names, scores = built_in + ("equity",) * has_custom_metric, []
    for backtester, start in accounts:
        convert = partial(finalize_metrics, backtester, metrics=computed, start=start)
        results = gpu_results.get(backtester)
        scores.append(convert(results) if results else backtester.evaluate_sets(sets, names, start, convert))
    means = average_over_markets(scores)
    return {name: means[name] for name in metrics}


def finalize_metrics(
    backtester: Backtester, results: Results, metrics: ResolvedMetrics, start: int
) -> Scores:
    """Convert the engine's `results` to `metrics`: counts as integers, costs in money, and custom metrics."""
    scores = {}
    for name, function in metrics.items():
        if function:
            curves = (pad_equity_curve(backtester, equity, start) for equity in results["equity"])
            scores[name] = np.array([_call_metric(name, function, compute_returns(x)) for x in curves])
        elif METRICS[name].unit == "count":
            scores[name] = results[name].astype(np.int64)
        else:
            scores[name] = results[name] * backtester.cash if name in MONEY_METRICS else results[name]
    return scores


def _call_metric(name: str, function: CustomMetric, returns: np.ndarray) -> float:
    try:
        return float(function(returns))
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"the metric {name} must take a NumPy array and return one number: {error}"
        ) from error


def pad_equity_curve(backtester: Backtester, recorded: np.ndarray, start: int) -> np.ndarray:
    """Extend a recorded curve, in multiples of the cash, back to the close before bar `start`."""
    return np.append(np.ones(backtester.get_first_fill_bar(start) - start + 1), recorded)


def compute_returns(equity: np.ndarray) -> np.ndarray:
    """Return the simple return from each close to the next, which is zero once the account is ruined."""
    return np.divide(equity[1:], equity[:-1], out=np.ones(len(equity) - 1), where=equity[:-1] > 0) - 1


def average_over_markets(scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of each metric, in NumPy or JAX. Each market counts once, however long its history.

    A set that is "ruined" in any market takes the worst market's ratios, so that the others cannot hide it.
    """
    if len(scores) == 1:
        return dict(scores[0])
    means: dict[str, Any] = {name: sum(x[name] for x in scores) / len(scores) for name in scores[0]}
    for name in means.keys() & get_ruined_scores(1.0).keys():
        xp = means[name].__array_namespace__()
        worst = reduce(xp.minimum, (x[name] for x in scores))
        means[name] = xp.where(means["ruined"] > 0, worst, means[name])
    return means
