"""The sign-flip test: does the same search score as well on markets that cannot be timed?

Each draw reflects a random half of the bars, and repeats the final search on the result. For one goal made of
built-in metrics, flipping, proposing trials and backtesting them are one compiled program, built on the pure
loop of `jaxbo.Search`. A custom metric and the selection from a Pareto front are NumPy code, so with either a
draw runs the `WindowSearch` that `tune` runs, on backtesters that read flipped prices.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

import jaxbo
from backtest.bars import PRICES
from backtest.calendars import get_utc_times
from backtest.compute.batching import ParameterSets, map_in_threads
from backtest.compute.executors import WorkerPool
from backtest.compute.programs import Inputs, Plan, run_set, use_engine_settings
from backtest.engine.inputs import MarketArrays
from backtest.loops import SET_AXIS, get_compiler_options
from backtest.metrics import MONEY_METRICS
from backtest.runs.backtester import Backtester, check_trace_digest, compute_trace_digest
from backtest.runs.scoring import average_over_markets
from backtest.storage.flip_scores import read_flip_scores, write_flip_scores
from backtest.tracing.cache_keys import compute_digest
from backtest.tracing.graph import convert_to_numpy
from backtest.tracing.strategy import TracedStrategy
from backtest.tuning.scoring import Outcomes, ScoringPlan, SearchProcedure, score_trials
from backtest.tuning.search import ProgressCallback, WindowSearch
from backtest.tuning.verdict import SIGNIFICANCE_LEVEL
from backtest.tuning.windows import MarketHistory, Span
from backtest.validation.flips import flip_prices, is_price_dependent
from jaxbo.runtime.compilation import jit_with_cache
from jaxbo.runtime.devices import Device, count_cores, use_single_blas_thread
from jaxbo.space.choice import TracedChoice

MIN_PERMUTATIONS = math.ceil(1 / SIGNIFICANCE_LEVEL) - 1
_MAX_BRANCHES = 32


class _StaticArguments(NamedTuple):
    """The hashable values that determine the compiled program."""

    search: jaxbo.Search
    batch: int
    option_counts: tuple[tuple[str, int], ...]  # For each parameter that selects a branch.
    programs: tuple[tuple[TracedStrategy, ...], ...]  # By branch, then by account.
    plans: tuple[tuple[float | None, ScoringPlan], ...]  # By budget.
    spans: tuple[tuple[range, tuple[Span, ...]], ...]  # By window of any plan.
    lag: int
    cash: float


class _ArrayArguments(NamedTuple):
    """The arrays that are passed to the compiled program."""

    inputs: list[list[Inputs]]  # By branch, then by account.
    numeric_options: list[dict[str, np.ndarray]]  # By branch: numbers from a Choice that has other types too.
    rows: list[np.ndarray]  # Each account's bars on the shared timeline, so that all markets flip together.


class FlippedSearch:
    """The final search of a `procedure`, with its objective and limits, on flipped copies of its markets.

    A branch is one combination of the options that are not numbers, and is traced separately.

    Attributes:
        procedure: The search that is run.
        seed: The seed from which every draw is derived.
        workers: The workers that run the draws, or None to use this process's threads.
        branches: A parameter set for each branch.

    Raises:
        ValueError: There are too many branches, or the strategy reads data that was computed from the real
            prices. A worker passes `checks_data=False`, since its caller has checked that.
    """

    def __init__(
        self,
        procedure: SearchProcedure,
        seed: int,
        workers: WorkerPool | None = None,
        checks_data: bool = True,
    ) -> None:
        history, space = procedure.history, procedure.problem.space
        defaults = space.decode_arrays(space.cube.default_point)
        options = {
            name: value.options if isinstance(value, TracedChoice) else (False, True)
            for name, value in defaults.items()
            if isinstance(value, TracedChoice) or value.dtype == bool
        }
        if (branch_count := math.prod(map(len, options.values()))) > _MAX_BRANCHES:
            raise ValueError(
                f"permutations traces every combination of the options of {list(options)} and supports at "
                f"most {_MAX_BRANCHES}, got {branch_count}; remove some options, or pass permutations=0"
            )
        self.procedure, self.seed, self.workers = procedure, seed, workers
        combinations = (dict(zip(options, x, strict=True)) for x in itertools.product(*options.values()))
        self.branches = [
            ParameterSets.create_from_params(defaults | combination) for combination in combinations
        ]
        for backtester in history.backtesters if checks_data else ():
            _check_supplied_data(backtester, self.branches)
        self._has_custom_metric = any(procedure.objective.metrics.values())
        prepared = [[x.prepare_inputs(sets) for x in history.backtesters] for sets in self.branches]
        search = jaxbo.Search(procedure.problem, procedure.sampler, procedure.trials)
        budgets = search.budgets or [None]
        plans = {x: procedure.plan_scoring([history.rows], procedure.get_budget_fraction(x)) for x in budgets}
        self._static = _StaticArguments(
            search,
            procedure.batch,
            tuple((name, len(values)) for name, values in options.items()),
            tuple(tuple(plan.program for plan, _ in branch) for branch in prepared),
            tuple(plans.items()),
            tuple((rows, history.find_spans(rows)) for plan in plans.values() for rows in plan.windows),
            history.backtesters[0].lag,
            history.backtesters[0].cash,
        )
        self._arrays = _ArrayArguments(
            [[inputs for _, inputs in branch] for branch in prepared],
            [{name: x[0] for name, x in sets.numbers.items() if name in options} for sets in self.branches],
            [np.searchsorted(history.times, get_utc_times(x.index)) for x in history.markets],
        )

    def run_draw(self, draw: int) -> float:
        """Return the best score of a search on the numbered `draw`, or -inf if no trial was usable.

        Draw 0 is the real market. With several goals, the score is the first goal at the selected Pareto
        point, negated if it is minimised.
        """
        history, random = self.procedure.history, np.random.default_rng([self.seed, draw])
        is_flipped, seed = (random.random(len(history.index)) < 0.5) & (draw > 0), random.integers(2**31)
        if self._has_custom_metric or self.procedure.objective.other_goals:
            try:
                return self._search_on_host(is_flipped, int(seed))
            except Exception as error:
                error.add_note(f"It was raised in draw {draw} of the sign-flip test (permutations=).")
                raise
        with use_engine_settings(history.backtesters[0].device), use_single_blas_thread():
            score = float(_compile_search(self._static)(self._arrays, is_flipped, seed))
        return -math.inf if math.isnan(score) else score

    def _search_on_host(self, is_flipped: np.ndarray, seed: int) -> float:
        accounts = zip(self.procedure.history.backtesters, self._arrays.rows, strict=True)
        history = MarketHistory(
            [_FlippedBacktester.create_from_real(x, is_flipped[rows]) for x, rows in accounts]
        )
        procedure = replace(self.procedure, history=history)
        search = WindowSearch(procedure, [history.rows], seed)
        with search.study:
            while search.remaining_trials:
                for group in search.ask_batch():
                    search.tell_group(
                        group, procedure.score_sets(group.sets, group.train, group.budget_fraction)
                    )
        table, row = search.result.table, search.best_trial
        return float(table.scores[row]) if table.get_eligible_mask()[row] else -math.inf

    def compute_p_value(
        self, permutations: int, progress: ProgressCallback | None, directory: Path | None
    ) -> float:
        """Return the fraction of `permutations` flipped markets whose best score reaches the real market's.

        It stops as soon as the test can no longer pass, with the p-value of Besag and Clifford (1991). The
        scores are saved in the journal `directory`, from which an identical test resumes. Those of a custom
        metric are not: no key could cover all that a Python function reads.
        """
        (real_score,) = self._run_draws(range(1))
        # The name covers every traced branch, every array that is read, the objective and the real score.
        digests = [[program.digest for program in branch] for branch in self._static.programs]
        key = compute_digest(digests, self._arrays, self.procedure.objective, real_score)[:16]
        path = directory / f"flips-{key}.json" if directory and not self._has_custom_metric else None
        scores = read_flip_scores(path) if path else []
        max_exceedances, exceedances = max(int(SIGNIFICANCE_LEVEL * (permutations + 1)), 5), 0
        new_scores = self._run_draws(range(len(scores) + 1, permutations + 1))
        for draw in range(1, permutations + 1):
            if draw > len(scores):
                scores.append(next(new_scores))
                if path:
                    write_flip_scores(path, scores)
            exceedances += scores[draw - 1] >= real_score or math.isclose(scores[draw - 1], real_score)
            if exceedances == max_exceedances:
                return exceedances / draw
            if progress:
                progress(draw, permutations)
        return (exceedances + 1) / (permutations + 1)

    def _run_draws(self, draws: range) -> Iterator[float]:
        """Yield the score of each of `draws` lazily, so that stopping early saves the remaining searches."""
        if workers := self.workers:
            digests = [compute_trace_digest(self.procedure.history.backtesters, x) for x in self.branches]
            yield from workers.map_tasks(_run_draw_on_worker, ((self.seed, draw, digests) for draw in draws))
            return
        for first in range(0, len(draws), count_cores()):
            yield from map_in_threads(self.run_draw, draws[first : first + count_cores()])


def _run_draw_on_worker(procedure: SearchProcedure, task: tuple[int, int, list[str]]) -> float:
    seed, draw, expected_digests = task
    search = FlippedSearch(procedure, seed, checks_data=False)
    for sets, expected_digest in zip(search.branches, expected_digests, strict=True):
        check_trace_digest(procedure.history.backtesters, sets, expected_digest)
    return search.run_draw(draw)


def _check_supplied_data(backtester: Backtester, branches: list[ParameterSets]) -> None:
    """Raise `ValueError` if a branch reads a column or a per-bar array that depends on the real prices.

    Such data cannot be recomputed for a flipped market. Only on the real market would it match the prices,
    which can make the real score an outlier without any timing. The volume is part of a bar, and is exempt.
    """
    market, supplied = backtester.market, {}
    bar_count = len(market.index)
    for sets in branches:
        plan = backtester.get_plan(sets)
        for name in plan.program.column_inputs.keys() - {*PRICES, "volume"}:
            supplied[name] = f"the column {name!r}", market.get_strategy_column(name)
        graph = plan.program.graph
        constants = dict(zip(graph.inputs, plan.constants, strict=False))
        for array in (constants.get(value, value.constant) for value in graph.live_values):
            # An array may extend into the holdout, and time need not be its first axis.
            if axes := [axis for axis, size in enumerate(np.shape(array)) if size >= bar_count]:
                values = np.moveaxis(convert_to_numpy(array), axes[0], 0)[:bar_count]
                supplied[compute_digest(values)] = f"a closed-over array of shape {array.shape}", values
    close = market.get_column("close")
    if dependent := sorted({name for name, values in supplied.values() if is_price_dependent(values, close)}):
        raise ValueError(
            f"permutations flips the prices and cannot recompute {' or '.join(dependent)}, whose values "
            f"depend on the real prices{f' of {market.name}' if market.name else ''}, so the test could pass "
            "on noise; compute them inside the strategy with backtest.indicators, or pass permutations=0"
        )


@dataclass(eq=False, kw_only=True)
class _FlippedBacktester(Backtester):
    """A backtester that reads the prices of `real` with the bars `is_flipped` reflected.

    The whole history is flipped once, and every truncation reads that result up to its own last bar.
    """

    real: Backtester
    is_flipped: np.ndarray
    _flipped_arrays: dict[Any, tuple[MarketArrays, dict[str, Array]]] = field(default_factory=dict)

    @classmethod
    def create_from_real(cls, real: Backtester, is_flipped: np.ndarray) -> "_FlippedBacktester":
        """Return a flipped copy of `real`, which shares its traces and so its compiled programs."""
        settings = {x.name: getattr(real, x.name) for x in fields(real) if x.init}
        return cls(**settings, real=real, is_flipped=is_flipped)

    def prepare_inputs(
        self, sets: ParameterSets, device: Device | None = None, start: int = 1
    ) -> tuple[Plan, Inputs]:
        """Return the plan and the inputs of `real`, with flipped prices and this backtester's last bar."""
        device = device or self.device
        plan, inputs = self.real.prepare_inputs(sets, device, start)
        if (key := (device, plan.program.shape, *inputs.columns)) not in self._flipped_arrays:
            with use_engine_settings(device):
                self._flipped_arrays[key] = _flip_arrays(inputs.market, inputs.columns, self.is_flipped)
        market, columns = self._flipped_arrays[key]
        stop, bars_per_year = len(self.market.index), self.market.bars_per_year
        return plan, inputs._replace(market=market, columns=columns, stop=stop, bars_per_year=bars_per_year)


@lru_cache(maxsize=8)
def _compile_search(static: _StaticArguments) -> Callable[..., Array]:
    def find_best_score(arrays: _ArrayArguments, is_flipped: Array, seed: Array) -> Array:
        inputs = [
            [_flip_inputs(x, is_flipped[rows]) for x, rows in zip(branch, arrays.rows, strict=True)]
            for branch in arrays.inputs
        ]

        def score_trial(params: dict[str, Any], budget: float | None = None) -> Outcomes:
            plan, spans = dict(static.plans)[budget], dict(static.spans)

            def backtest_span(branch: int, span: Span) -> dict[str, Array]:
                program, window = static.programs[branch][span.account], inputs[branch][span.account]
                window = window._replace(start=jnp.array(span.start), stop=jnp.array(span.stop))
                values = params | arrays.numeric_options[branch]
                run = partial(run_set, program, tuple(plan.objective.metrics), static.lag, window)
                one_set: Any = {name: values[name][None] for name in program.params}
                results = jax.vmap(run, axis_name=SET_AXIS, axis_size=1)(one_set)
                return {k: x[0] * (static.cash if k in MONEY_METRICS else 1.0) for k, x in results.items()}

            def score_branch(branch: int) -> Outcomes:
                backtest = partial(backtest_span, branch)
                return score_trials(plan, lambda rows: average_over_markets([*map(backtest, spans[rows])]))

            branch: Any = 0
            for name, count in static.option_counts:
                branch = branch * count + getattr(params[name], "index", params[name]).astype(int)
            return lax.switch(branch, [partial(score_branch, index) for index in range(len(inputs))])

        # Under a plain vmap, each trial of a batch would run every branch.
        is_vmapped = static.batch > 1 and not static.search.budgets
        evaluate = sequential_vmap(lambda params: score_trial(params)) if is_vmapped else score_trial
        state = static.search.run(jax.random.key(seed), evaluate, static.batch if static.batch > 1 else None)
        return static.search.best(state).value

    return jit_with_cache(find_best_score, get_compiler_options())


def _flip_inputs(inputs: Inputs, is_flipped: Array) -> Inputs:
    market, columns = _flip_arrays(inputs.market, inputs.columns, is_flipped)
    return inputs._replace(market=market, columns=columns)


@jax.jit
def _flip_arrays(
    market: MarketArrays, columns: dict[str, Array], is_flipped: Array
) -> tuple[MarketArrays, dict[str, Array]]:
    """Return the engine's `market` and the strategy's `columns`, both with flipped prices."""
    row = lax.broadcasted_iota(int, market.close.shape, 0)
    has_bar = row < len(is_flipped) if market.tradable is None else (row < len(is_flipped)) & market.tradable
    has_return = has_bar & (jnp.cumsum(has_bar, axis=0) > 1)
    prices = {name: getattr(market, name) for name in PRICES}
    prices = flip_prices(prices, jnp.take(is_flipped, row, mode="clip"), has_return)
    columns = {name: jnp.where(jnp.isnan(x), x, prices.get(name, x)) for name, x in columns.items()}
    return market._replace(**prices), columns
