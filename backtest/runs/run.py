"""`run`: the backtest of one parameter set, with its equity curve, trades and sensitivity to costs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from backtest.compute.batching import ParameterSets
from backtest.compute.programs import Inputs, Results
from backtest.engine.account import compute_fill_price, compute_proceeds
from backtest.engine.inputs import CostRates
from backtest.engine.simulation import BarRecord
from backtest.market.costs import MAX_RATE, Costs
from backtest.metrics import METRIC_NAMES
from backtest.runs import scoring
from backtest.runs.backtester import (
    DEFAULT_CASH,
    DEFAULT_COSTS,
    AnyBars,
    Backtester,
    build_backtesters,
    build_markets,
)
from backtest.runs.checks import check_not_search_space
from backtest.runs.look_ahead import check_look_ahead
from backtest.runs.scoring import MetricsArgument, ResolvedMetrics, finalize_metrics, resolve_metrics
from backtest.runs.trades import build_trade_table
from backtest.tracing.strategy import Strategy

# Every run computes the same results, so that all runs of a strategy share one compiled program.
RUN_RESULT_NAMES = (*METRIC_NAMES, *BarRecord._fields, "open_profit", "next_position", "warm_up")
_CHARGE_FIELDS = ("borrow", "interest", "funding_at_open", "funding_within")
_BREAK_EVEN_TOLERANCE, _MAX_SECANT_STEPS = 1e-4, 30


def run(
    strategy: Strategy,
    bars: AnyBars,
    params: Mapping[str, Any] | None = None,
    *,
    costs: Costs = DEFAULT_COSTS,
    metrics: MetricsArgument = None,
    cash: float = DEFAULT_CASH,
    delay: int = 0,
    trusted_columns: str | Iterable[str] = (),
) -> Any:
    """Backtest one parameter set. Return a `Run`, or `Runs` for a dict of markets.

    Args:
        strategy: A function of (bars, params) that returns the target position after each close, or `Orders`.
        bars: A frame of prices, a `Portfolio`, or a dict of frames to trade in separate accounts.
        params: The value of each parameter, by name.
        costs: The fee, slippage, borrow rate and funding. The default is a fee of 0.1%.
        metrics: Names, and functions of an array of per-bar returns. By default, every built-in metric.
        cash: The initial equity.
        delay: Extra bars before each order is filled, as a stress test. Stops are not delayed.
        trusted_columns: The names of columns, or of variables that hold closed-over arrays, to exempt from
            the check for knowledge of the future. The report lists them.

    Raises:
        LookAheadError: The strategy's orders depend on later bars, or a column or an array that it reads
            was evidently computed from later prices.
    """
    backtesters = build_backtesters(strategy, build_markets(bars), costs, cash, delay, trusted_columns)
    params = {} if params is None else params
    check_not_search_space(params, "pass one value for each parameter, such as {'fast': 10}")
    result = record_runs(backtesters, params, metrics)
    check_look_ahead(backtesters, sets := ParameterSets.create_from_params(params))
    # A choice may disable other parameters.
    backtesters[0].check_parameter_names([sets], params if sets.choices else getattr(strategy, "space", ()))
    return result


class Reportable:
    """A result that has an HTML report, and a summary of it for notebooks."""

    def report(self, path: str | Path, *, command: str | None = None) -> None:
        """Write one self-contained HTML page to `path`. A holdout is shown only after `open_holdout`.

        `command` is the shell command that repeats the run; by default the page gives the Python call.
        """
        self._build_page().write(path, command)

    def _repr_html_(self) -> str:
        return self._build_page().render_summary()

    def _build_page(self) -> Any:
        from backtest.report import build_page  # The one upward import: `report` reads these results.

        return build_page(self)


@dataclass(frozen=True, eq=False)
class Run(Reportable):
    """The backtest of one parameter set in one account.

    Attributes:
        params: The parameters that it ran with.
        metrics: The requested metrics, as docs/metrics.md defines them.
        equity: Cash plus holdings at each close, from the close before `start_bar`.
        buy_and_hold: The same cash invested in the market without costs, when the strategy first could be.
        warm_up: The number of closes on which the strategy could not yet decide; by asset in a portfolio.
        next_position: The position to hold from the next open; by asset in a portfolio.
        backtester: Its strategy, market, costs, cash and delay.
        engine_results: The engine's raw results, with money in multiples of the cash.
        start_bar: The index in `backtester.market` of the first bar traded. It is above 1 for a holdout.
        seen_by: For a holdout, the runs in the ledger that had searched or opened any of its bars.
    """

    params: dict[str, Any]
    metrics: dict[str, float]
    equity: pd.Series = field(repr=False)
    buy_and_hold: pd.Series = field(repr=False)
    warm_up: int | dict[str, int]
    next_position: float | dict[str, float]
    backtester: Backtester = field(repr=False)
    engine_results: Results = field(repr=False)
    start_bar: int = field(repr=False)
    seen_by: tuple[str, ...] = field(default=(), repr=False)

    @cached_property
    def all_metrics(self) -> dict[str, float]:
        """Every built-in metric, whether or not it was requested, and then the custom ones."""
        scores = finalize_metrics(self.backtester, self.engine_results, resolve_metrics(None), self.start_bar)
        return {name: value.item() for name, value in scores.items()} | self.metrics

    @cached_property
    def trades(self) -> pd.DataFrame:
        """One row per trade, from entry to flat or reversal. Open trades come last, at the last close."""
        market, cash = self.backtester.market, self.backtester.cash
        times = market.index[self.backtester.get_first_fill_bar(self.start_bar) :]
        return build_trade_table(self.engine_results, times, market.assets, cash)

    @property
    def unused_params(self) -> list[str]:
        """The numeric parameters that had no effect, possibly because they are misspelt."""
        return self.backtester.get_plan(ParameterSets.create_from_params(self.params)).program.unused_params

    @cached_property
    def units(self) -> pd.Series | pd.DataFrame:
        """The quantity held at each close; negative when short."""
        units = self.engine_results["at_close"].units * self.backtester.cash
        units = np.concatenate([np.zeros((len(self.equity) - len(units), *units.shape[1:])), units])
        if assets := self.backtester.market.assets:
            return pd.DataFrame(units, self.equity.index, list(assets))
        return pd.Series(units, self.equity.index, name="units")

    @cached_property
    def weights(self) -> pd.Series | pd.DataFrame:
        """Each holding's value as a fraction of equity at each close; negative when short."""
        close = np.nan_to_num(self.backtester.market.get_column("close")[self.start_bar - 1 :])
        weights = (self.units * close).div(self.equity, axis=0).fillna(0.0)  # A ruined account holds nothing.
        return weights if self.backtester.market.assets else weights.rename("weights")

    @cached_property
    def gross_exposure(self) -> pd.Series:
        """The long plus the short value held, as a fraction of equity at each close. Above 1 is leverage."""
        return pd.DataFrame(self.weights).abs().sum(axis=1).rename("gross_exposure")

    @property
    def max_gross_exposure(self) -> float:
        """The highest `gross_exposure` at any close."""
        return float(self.gross_exposure.max())

    @cached_property
    def gross_return(self) -> float:
        """The total return of the same orders with no costs at all."""
        return self.cost_sensitivity.compute_gross_return()

    @cached_property
    def break_even_fee(self) -> float:
        """The fee at which the total return is zero, other costs unchanged; 0 if it loses with no fee."""
        return find_break_even_fee(self.cost_sensitivity.compute_growth, self.backtester.costs.fee)

    @cached_property
    def cost_sensitivity(self) -> "CostSensitivity":
        """The same backtest at other costs."""
        return CostSensitivity(self.backtester, self.params, self.start_bar, self.engine_results)


@dataclass(frozen=True, eq=False)
class Runs(Reportable):
    """The backtests of one parameter set on several markets, each in its own account.

    Attributes:
        markets: The `Run` of each market, by name. `runs[name]` is short for `runs.markets[name]`.
        seen_by: For a holdout, the runs in the ledger that had searched or opened any of its bars.
    """

    markets: dict[str, Run]
    seen_by: tuple[str, ...] = field(default=(), repr=False)

    def __getitem__(self, market: str) -> Run:
        return self.markets[market]

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric over the markets. If any is ruined, the ratios are the worst market's."""
        runs = list(self.markets.values())
        scores = [{"ruined": run.equity.iloc[-1] <= 0} | run.metrics for run in runs]
        means = scoring.average_over_markets(jax.tree.map(np.float64, scores))
        return {name: float(means[name]) for name in runs[0].metrics}


def record_runs(
    backtesters: Sequence[Backtester],
    params: Mapping[str, Any],
    metrics: MetricsArgument = None,
    starts: Sequence[int] | None = None,
) -> Any:
    """Return the `Run` of one unnamed market, or the `Runs` of named ones. All `starts` default to bar 1."""
    pairs = zip(backtesters, starts or [1] * len(backtesters), strict=True)
    runs: dict = {x.market.name: record_run(x, params, resolve_metrics(metrics), start) for x, start in pairs}
    return runs[None] if None in runs else Runs(runs)


def record_run(backtester: Backtester, params: Mapping, metrics: ResolvedMetrics, start: int = 1) -> Run:
    """Return the `Run` that trades from bar `start`. Its equity begins one close earlier, all in cash."""
    batch = backtester.evaluate_sets(ParameterSets.create_from_params(params), RUN_RESULT_NAMES, start)
    results, market = jax.tree.map(lambda x: x[0], batch), backtester.market

    def make_series(name: str, recorded: np.ndarray) -> pd.Series:
        values = backtester.cash * scoring.pad_equity_curve(backtester, recorded, start)
        return pd.Series(values, market.index[start - 1 :], name=name)

    def label_by_asset(values: np.ndarray) -> Any:
        return dict(zip(market.assets, values.tolist(), strict=True)) if market.assets else values.item()

    return Run(
        params=dict(params),
        metrics={name: x.item() for name, x in finalize_metrics(backtester, batch, metrics, start).items()},
        equity=make_series("equity", results["equity"]),
        buy_and_hold=make_series("buy_and_hold", results["market"]),
        warm_up=label_by_asset(np.minimum(results["warm_up"], len(market.index))),
        next_position=label_by_asset(results["next_position"]),
        backtester=backtester,
        engine_results=results,
        start_bar=start,
    )


class CostSensitivity:
    """A run repeated at other costs. Costs are inputs of the run's program, so this compiles nothing."""

    def __init__(self, backtester: Backtester, params: Mapping, start: int, results: Results) -> None:
        self._backtester, self._sets, self._start = (
            backtester,
            ParameterSets.create_from_params(params),
            start,
        )
        costs, paid_interest = backtester.costs, results["borrow"]
        self._has_only_fee = costs.funding is None and not (costs.slippage or costs.borrow or paid_interest)
        self._final_states = {costs.fee: _get_final_state(results)}  # By fee.

    def compute_gross_return(self) -> float:
        """Return the total return with no fee, slippage, borrow cost or funding."""

        def remove_costs(inputs: Inputs) -> Inputs:
            charges = {name: getattr(inputs.market, name) for name in _CHARGE_FIELDS}
            zeros: dict = {name: np.zeros(x.shape) for name, x in charges.items() if x is not None}
            rates = inputs.rates._replace(fee=0.0, slippage=0.0)
            return inputs._replace(rates=rates, market=inputs.market._replace(**zeros))

        return (self.compute_growth(0.0) if self._has_only_fee else self._rerun_set(remove_costs)[0]) - 1

    def compute_growth(self, fee: float, closes_positions: bool = False) -> float:
        """Return the final equity over the initial equity at this `fee`, with other costs unchanged.

        If `closes_positions`, the cost of closing the final holdings is deducted.
        """
        if (fee := float(fee)) not in self._final_states:
            self._final_states[fee] = self._rerun_set(lambda x: x._replace(rates=x.rates._replace(fee=fee)))
        equity, units = self._final_states[fee]
        closing_cost = compute_closing_cost(self._backtester, units, fee) if closes_positions else 0.0
        return max(equity - closing_cost, 0.0)

    def _rerun_set(self, modify_inputs: Callable[[Inputs], Inputs]) -> tuple[float, np.ndarray]:
        batch = self._backtester.evaluate_sets(self._sets, RUN_RESULT_NAMES, self._start, dict, modify_inputs)
        return _get_final_state(jax.tree.map(lambda x: x[0], batch))


def _get_final_state(results: Results) -> tuple[float, np.ndarray]:
    """Return the last equity and a copy of the last holdings, in multiples of the cash."""
    return float(results["equity"][-1]), np.array(results["at_close"].units[-1])


def compute_closing_cost(backtester: Backtester, units: Any, fee: float) -> float:
    """Return the fee and slippage of closing the holdings `units` at the market's last close."""
    close = np.nan_to_num(backtester.market.get_column("close")[-1])
    rates = CostRates(fee, backtester.costs.slippage)
    proceeds = compute_proceeds(units, compute_fill_price(close, -np.sign(units), rates), rates)
    return float(np.sum(units * close - proceeds))


def find_break_even_fee(compute_growth: Callable[[float], float], actual_fee: float) -> float:
    """Return the fee at which `compute_growth(fee)` is 1: 0 if no fee is that low, infinity if none is valid.

    Log growth is almost linear in the fee, so the secant method from 0 and `actual_fee` needs a step or two.
    """
    if (gross_growth := compute_growth(0.0)) <= 1:
        return 0.0
    low, high, gross_log = 0.0, math.inf, math.log(gross_growth)
    previous_fee, previous_log, fee = 0.0, gross_log, actual_fee or DEFAULT_COSTS.fee
    for _ in range(_MAX_SECANT_STEPS):
        growth = compute_growth(fee)
        log = math.log(growth) if growth > 0 else -math.inf
        low, high = (fee, high) if log > 0 else (low, fee)
        secant = fee - log * (fee - previous_fee) / (log - previous_log) if log != previous_log else fee
        if abs(log) < _BREAK_EVEN_TOLERANCE * gross_log:
            return secant
        if low == MAX_RATE:
            return math.inf
        previous_fee, previous_log = fee, log
        # Ruin is a discontinuity, which only bisection finds.
        fee = min(secant if low < secant < high else (low + high) / 2, MAX_RATE)
    return fee
