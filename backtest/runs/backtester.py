"""A strategy bound to a market and its costs, which `run`, `sweep` and `tune` evaluate on parameter sets."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any, TypeAlias

import jax
import numpy as np
from cachetools import LRUCache

from backtest.compute import batching, programs
from backtest.compute.batching import BatchShape, ParameterSets, Placement, schedule_jobs, sort_by_locality
from backtest.compute.estimates import Workload
from backtest.compute.kernels import KernelSweep
from backtest.compute.programs import (
    TRACE_LOCK,
    VALIDITY_RESULTS,
    BatchSpec,
    Inputs,
    Plan,
    Results,
    run_batch,
)
from backtest.data.frames import PriceTable
from backtest.engine.inputs import CostRates
from backtest.engine.simulation import BarRecord
from backtest.indicators.marking import describe_invalid_window
from backtest.market.costs import Costs
from backtest.market.market import Market, PaddedMarket, normalize_frames
from backtest.market.portfolio import Portfolio, PortfolioMarket
from backtest.orders import is_bar_count
from backtest.runs import checks
from backtest.runs.leakage import check_leakage, parse_trusted_columns
from backtest.tracing.cache_keys import compute_digest
from backtest.tracing.strategy import Strategy
from jaxbo.runtime.compilation import hash_source
from jaxbo.runtime.devices import Device, get_cpu, use_standard_settings

AnyBars: TypeAlias = PriceTable | Portfolio | Mapping[str, PriceTable]
DEFAULT_COSTS = Costs()
DEFAULT_CASH = 10_000.0
_MARKET_CACHE_BYTES, _MIN_CACHED_MARKETS = 256 << 20, 8


@dataclass(eq=False)
class Backtester:
    """One account's backtests during one call of `run`, `sweep` or `tune`. It traces each branch once.

    Attributes:
        cash: The initial equity.
        delay: The number of extra bars before each order is filled.
        padded_length: The length that a causal strategy is compiled for. Equal lengths share compiled code.
        trusted_columns: The columns and closed-over arrays that are exempt from the leakage check.
        market_count: The number of markets in the same call, for which that check's significance is adjusted.
        placement: The devices that it may use. They are fixed at creation, since a lazy result on another
            device would trace the strategy again, and the strategy may have changed by then.
    """

    strategy: Strategy
    market: Market
    costs: Costs
    cash: float
    delay: int
    padded_length: int
    trusted_columns: tuple[str, ...] = ()
    market_count: int = 1
    _parent: "Backtester | None" = None  # The backtester of the whole history, if this one is truncated.
    _plans: dict[Any, Plan] = field(default_factory=dict)
    placement: Placement = field(default_factory=lambda: Placement.create_from_settings())

    def __post_init__(self) -> None:
        if not isinstance(self.costs, Costs):
            raise ValueError(f"costs must be a backtest.Costs, such as Costs(fee=0.001), got {self.costs!r}")
        if not (isinstance(self.cash, Real) and 0 < self.cash < np.inf):
            raise ValueError(f"cash must be a finite number above 0, got {self.cash!r}")
        if not (isinstance(self.delay, Integral) and self.delay >= 0):
            raise ValueError(f"delay must be an integer number of bars, 0 or more, got {self.delay!r}")
        if (bar_count := len(self.market.index)) <= self.lag:
            raise ValueError(
                f"a fill with delay={self.delay} needs at least {self.lag + 1} bars, got {bar_count}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its traces and devices, which a worker creates for itself."""
        arguments = self.strategy, self.market, self.costs, self.cash, self.delay, self.padded_length
        return Backtester, (*arguments, self.trusted_columns, self.market_count, self._parent)

    @property
    def lag(self) -> int:
        """The number of opens from the close that decides an order to its fill."""
        return 1 + self.delay

    @property
    def device(self) -> Device:
        """The device that runs small batches."""
        return self.placement.small_batch_devices[0]

    def get_first_fill_bar(self, start: int) -> int:
        """Return the first bar on which an order can fill, when trading from bar `start`."""
        return max(start, self.lag)

    def truncate(self, bar_count: int) -> "Backtester":
        """Return a backtester of the first `bar_count` bars. It pads them and runs the same program."""
        return replace(self, market=self.market.truncate(bar_count), _parent=self._parent or self)

    def get_plan(self, sets: ParameterSets, device: Device | None = None) -> Plan:
        """Return the checked trace of the branch of `sets` for `device`, by default `self.device`."""
        device = device or self.device
        key = sets.branch_key, device
        if key not in self._plans:
            with TRACE_LOCK, programs.use_engine_settings(device):
                if key not in self._plans:  # Another thread may have added it during the wait.
                    market = (self._parent or self).market
                    plan = programs.plan_program(self.strategy, market, sets, self.padded_length)
                    checks.check_program(plan.program, market)
                    market.check_coverage(plan.program.warm_up_columns, self.costs)
                    check_leakage(self.strategy, plan, market, self.trusted_columns, self.market_count)
                    self._plans[key] = replace(plan, constants=jax.device_put(plan.constants, device))
        return self._plans[key]

    def prepare_inputs(
        self, sets: ParameterSets, device: Device | None = None, start: int = 1
    ) -> tuple[Plan, Inputs]:
        """Return `get_plan(sets, device)`, and its inputs for trading from bar `start` to the last bar."""
        device, market, costs = device or self.device, self.market, self.costs
        plan, stop = self.get_plan(sets, device), len(market.index)
        length, cache = plan.program.shape[0], (self._parent or self)._padded_markets
        with TRACE_LOCK, use_standard_settings():
            padded = cache.setdefault((stop, length, device), PaddedMarket(market, costs, length, device))
            columns = {name: padded.get_column(name) for name in plan.program.column_inputs}
            arrays = padded.arrays
        rates = CostRates(float(costs.fee), float(costs.slippage), float(costs.maintenance_margin))
        return plan, Inputs(plan.constants, columns, arrays, rates, market.bars_per_year, max(start, 1), stop)

    def check_parameter_names(self, branches: Sequence[ParameterSets], optional_names: Container) -> None:
        """Raise `ValueError` or warn for a parameter that no branch reads, as `runs.checks` describes."""
        traced_branches = [(self.get_plan(sets).program, sets) for sets in branches]
        checks.check_parameter_names(self.strategy, traced_branches, optional_names)

    def evaluate_sets(
        self,
        sets: ParameterSets,
        result_names: Sequence[str],
        start: int = 1,
        reduce_results: Callable[[Results], Results] = dict,
        modify_inputs: Callable[[Inputs], Inputs] = Inputs._make,
        shape: BatchShape | None = None,
    ) -> Results:
        """Backtest `sets` from bar `start`, and return the engine's results with one row per set.

        Money is in multiples of `cash`. A per-bar result covers `get_first_fill_bar(start)` to the last bar.

        Args:
            result_names: Built-in metrics, and fields of the engine's result or of its per-bar record. If
                they include `VALIDITY_RESULTS`, an invalid window or order is reported, not raised.
            reduce_results: It is applied to each job's results, so that equity curves need not accumulate.
            modify_inputs: It is applied to the program's inputs first.
            shape: If given, the shape of every job.

        Raises:
            ValueError: A set has an invalid parameter, window or order.
        """
        program = self.get_plan(sets).program
        checks.check_parameter_values(program, sets)
        record_names = {*BarRecord._fields} & {*result_names}
        order_rows = slice(self.get_first_fill_bar(start) - self.lag, len(self.market.index) - self.lag)

        def run_job(spec: BatchSpec, inputs: Inputs, rows: np.ndarray) -> Results:
            # Spare lanes repeat real sets, so that they cannot be the cause of an error.
            numbers = sets.take_rows(np.resize(rows, spec.shape[:2])).numbers
            results = run_batch(spec, inputs, numbers, math.ceil(len(rows) / spec.shape.lane_count))
            results = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:])[: len(rows)], results)
            if not {*VALIDITY_RESULTS} <= {*result_names}:
                self._check_orders(sets, rows, order_rows, *map(results.pop, VALIDITY_RESULTS))
            records = jax.tree.map(partial(_slice_record, order_rows), {x: results[x] for x in record_names})
            return reduce_results(results | records)

        def run_jobs(shape: BatchShape, jobs: Sequence[np.ndarray]) -> Results:
            plan, inputs = self.prepare_inputs(sets, shape.devices[0], start)
            spec = BatchSpec.create_from_names(plan.program, result_names, self.lag, shape)
            run = partial(run_job, spec, programs.replicate_inputs(modify_inputs(inputs), shape.devices))
            if sets.count == 1:
                return run(jobs[0])
            order = sort_by_locality(program, sets)
            rows = [order[job] for job in jobs]
            parts = batching.map_in_threads(run, rows) if plan.program.is_for_cpu else map(run, rows)
            return batching.merge_results(parts, rows)

        if shape is not None:
            job_count = math.ceil(sets.count / (shape.chunk_count * shape.lane_count))
            return run_jobs(shape, np.array_split(np.arange(sets.count), job_count))
        max_lanes = math.inf
        while True:
            shape, jobs = schedule_jobs(self.placement, program, sets.count, bool(record_names), max_lanes)
            try:
                return run_jobs(shape, jobs)
            except jax.errors.JaxRuntimeError as error:
                can_shrink = shape.devices[0].platform != "cpu" and shape.lane_count > len(shape.devices)
                if not (can_shrink and "RESOURCE_EXHAUSTED" in str(error)):
                    raise
                max_lanes = shape.lane_count - 1

    def create_kernel_sweep(
        self, sets: ParameterSets, metrics: tuple[str, ...], start: int, workload: Workload
    ) -> KernelSweep:
        """Return the equivalent of `evaluate_sets(sets, metrics, start)` as a generated GPU kernel."""
        plan, inputs = self.prepare_inputs(sets, cpu := get_cpu(), start)
        checks.check_parameter_values(plan.program, sets)
        # The parent holds the padded prices, which the copy then shares.
        on_cpu = replace(self, placement=Placement((cpu,), (cpu,)), _parent=self._parent or self)
        evaluate = partial(on_cpu.evaluate_sets, result_names=metrics, start=start)
        return KernelSweep(
            self.strategy, plan.program, inputs, sets, metrics, self.lag, self.placement, workload, evaluate
        )

    def _check_orders(
        self, sets: ParameterSets, rows: np.ndarray, bars: slice, windows: np.ndarray, is_invalid: np.ndarray
    ) -> None:
        """Raise `ValueError` for the first of the sets `rows` with an invalid window, or order on `bars`."""
        with np.errstate(invalid="ignore"):
            is_valid_window = is_bar_count(windows)
        if not is_valid_window.all():
            index = np.argmin(is_valid_window)
            reason = describe_invalid_window(f"{windows[index]:g}")
        elif is_invalid.any():
            index = np.argmax(is_invalid)
            plan, inputs = self.prepare_inputs(sets)
            numbers = sets.take_rows(rows[[index]]).numbers
            with programs.use_engine_settings(self.device):
                orders = np.asarray(programs.compile_orders(plan.program)(*inputs[:2], numbers))
            reason = checks.describe_invalid_order(plan.program, orders[0, :, bars], self.market.index[bars])
        else:
            return
        raise ValueError(f"{reason} (parameters: {sets.get_params(rows[index])})")

    @cached_property
    def _padded_markets(self) -> LRUCache[Any, PaddedMarket]:
        """This backtester's and its truncations'. Each copies the prices, so many folds evict some."""
        size = 5 * 8 * self.padded_length * math.prod(self.market.shape[1:])  # About five float64 columns.
        return LRUCache(max(_MARKET_CACHE_BYTES // size, _MIN_CACHED_MARKETS))


def _slice_record(bars: slice, record: np.ndarray) -> np.ndarray:
    """Return `record[:, bars]`. A small part is copied, or each fold would keep the whole record alive."""
    part = record[:, bars]
    return part.copy() if 2 * part.size < record.size else part


def build_markets(bars: AnyBars) -> list[Market]:
    """Return one market for a frame or a portfolio, and one for each frame of a dict."""
    if isinstance(bars, Mapping):
        return [Market(frame.index, {name: frame}) for name, frame in normalize_frames(bars).items()]
    if isinstance(bars, Portfolio):
        return [PortfolioMarket.create_from_assets(bars.assets)]
    return [Market.create_from_table(bars)]


def build_backtesters(
    strategy: Strategy,
    markets: Sequence[Market],
    costs: Costs,
    cash: float,
    delay: int,
    trusted_columns: str | Iterable[str] = (),
) -> list[Backtester]:
    """Return a backtester for each market. They have one padded length, and so share compiled code."""
    padded_length = programs.get_padded_length(max(len(market.index) for market in markets))
    trusted = parse_trusted_columns(trusted_columns, strategy, markets)
    return [
        Backtester(strategy, market, costs, cash, delay, padded_length, trusted, len(markets))
        for market in markets
    ]


def compute_trace_digest(backtesters: Sequence[Backtester], sets: ParameterSets) -> str:
    """Return a hash of what the branch of `sets` computes on each market, and of the source that runs it.

    The source is included because an install from git may change it and keep the version number.
    """
    trace_digests = [backtester.get_plan(sets).digest for backtester in backtesters]
    return compute_digest(hash_source("jaxbo"), hash_source("backtest"), trace_digests)


def check_trace_digest(backtesters: Sequence[Backtester], sets: ParameterSets, expected: str) -> None:
    """On a worker, raise `ValueError` unless `compute_trace_digest` equals the caller's, `expected`."""
    if (actual := compute_trace_digest(backtesters, sets)) != expected:
        raise ValueError(
            f"the strategy's trace on a worker must match the caller's digest {expected:.8}, got "
            f"{actual:.8}; give the workers the same versions of your modules, JAX and jaxbo-backtest, "
            "restart them after an edit, and seed any random numbers"
        )
