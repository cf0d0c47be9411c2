"""A period of trading as one equity curve, with its trades, costs and summary statistics.

Reports and the command line present a run, a holdout and a walk-forward record through this one interface.
"""

# mypy: disable-error-code="override"

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import pandas as pd

from backtest.calendars import get_utc_times
from backtest.market.costs import Costs
from backtest.market.market import estimate_bars_per_year, localize_timeline
from backtest.market.portfolio import index_by_trading_date, join_indexes
from backtest.metrics import COST_METRICS, get_ruined_scores
from backtest.runs.run import Run, Runs, find_break_even_fee
from backtest.runs.scoring import compute_returns
from backtest.validation.statistics import bootstrap_sharpe_interval, compute_sharpe, fit_alpha_and_beta


class EquitySegment(ABC):
    """One equity curve and the statistics derived from it, as docs/metrics.md defines them.

    A subclass provides the two abstract methods and these attributes, most of them as cached properties,
    which mypy would reject as overrides.

    Attributes:
        curves: The columns "equity" and "buy_and_hold" in money, from one close before the first return.
        returns: The return of the equity on each bar.
        bars_per_year: The number of bars in a year, by which ratios are annualised.
        costs: The cost model.
        trades: A row for each trade, as in `Run.trades`.
        max_gross_exposure: The highest gross exposure of any account.
        cost_fractions: The total of each type of cost, as a fraction of the initial equity.
        gross_return: The total return of the same orders with no costs.
        has_earlier_bars: Whether the history has bars before the segment, as it does before a holdout.
    """

    curves: pd.DataFrame
    returns: np.ndarray
    bars_per_year: float
    costs: Costs
    trades: pd.DataFrame
    max_gross_exposure: float
    cost_fractions: dict[str, float]
    gross_return: float
    has_earlier_bars = True

    @abstractmethod
    def get_count(self, metric: str) -> int:
        """Return the total over all accounts of an integer metric, such as "trades"."""

    @abstractmethod
    def compute_growth(self, fee: float) -> float:
        """Return the final equity over the initial equity, had the fee been `fee`."""

    @property
    def bar_times(self) -> pd.DatetimeIndex:
        """The times of the segment's bars, in the market's time zone."""
        return self.curves.index[int(self.has_earlier_bars) :]

    @cached_property
    def is_ruined(self) -> bool:
        """Whether all equity was lost. Mean returns are then meaningless: a few gains outweigh one -100%."""
        return bool((self.returns <= -1).any())

    @cached_property
    def sharpe(self) -> float:
        """The annualised Sharpe ratio."""
        if self.is_ruined:
            return get_ruined_scores(self.bars_per_year)["sharpe"]
        return compute_sharpe(self.returns, self.bars_per_year)

    @cached_property
    def sharpe_interval(self) -> tuple[float, float]:
        """A 90% block-bootstrap interval of `sharpe`, or NaNs after ruin."""
        if self.is_ruined:
            return np.nan, np.nan
        return bootstrap_sharpe_interval(self.returns, self.bars_per_year)

    @cached_property
    def summary(self) -> dict[str, float]:
        """The headline metrics of the equity curve, by name."""
        growth = self.curves.iloc[-1] / self.curves.iloc[0]
        with np.errstate(over="ignore"):
            cagr = growth.equity ** (self.bars_per_year / len(self.returns)) - 1
        return {
            "total_return": growth.equity - 1,
            "buy_and_hold": growth.buy_and_hold - 1,
            "cagr": cagr,
            "sharpe": self.sharpe,
            "max_drawdown": 1 - (self.curves.equity / self.curves.equity.cummax()).min(),
        }

    @cached_property
    def cost_effects(self) -> dict[str, float]:
        """The terms that sum to the net return minus the gross return.

        There is one for each type of cost, and "compounding" for the return forgone on the money paid.
        """
        compounding = self.summary["total_return"] - self.gross_return + sum(self.cost_fractions.values())
        return {name: -amount for name, amount in self.cost_fractions.items()} | {"compounding": compounding}

    @cached_property
    def alpha_and_beta(self) -> tuple[float, float]:
        """The annualised alpha and the beta against buy-and-hold."""
        alpha, beta = fit_alpha_and_beta(self.returns, compute_returns(self.curves.buy_and_hold.to_numpy()))
        if self.is_ruined:
            return get_ruined_scores(self.bars_per_year)["alpha"], beta
        return alpha * self.bars_per_year, beta

    @cached_property
    def break_even_fee(self) -> float:
        """The fee at which the total return is zero, with other costs unchanged."""
        return find_break_even_fee(self.compute_growth, self.costs.fee)


class RunSegment(EquitySegment):
    """The `EquitySegment` of a `Run`, or of `Runs` with the initial cash split equally among the markets.

    Attributes:
        result: The `Run` or `Runs`.
        runs: The run of each market.
    """

    def __init__(self, result: Run | Runs) -> None:
        self.result = result
        self.runs = list(result.markets.values()) if isinstance(result, Runs) else [result]
        self.has_earlier_bars = any(run.start_bar > 1 for run in self.runs)

    @cached_property
    def curves(self) -> pd.DataFrame:
        curves = {
            number: pd.DataFrame(np.c_[run.equity, run.buy_and_hold], _localize_index(run, run.equity.index))
            for number, run in enumerate(self.runs)
        }
        frames = list(index_by_trading_date(curves).values())
        index = join_indexes([frame.index for frame in frames])
        times = get_utc_times(index)
        first = np.searchsorted(times, min(get_utc_times(frame.index)[1] for frame in frames)) - 1
        total = sum(frame.to_numpy()[find_latest_rows(frame.index, times[first:])] for frame in frames)
        return pd.DataFrame(total / len(frames), index[first:], ["equity", "buy_and_hold"])

    @cached_property
    def returns(self) -> np.ndarray:
        return compute_returns(self.curves.equity.to_numpy())

    @cached_property
    def costs(self) -> Costs:
        return self.runs[0].backtester.costs

    @cached_property
    def bars_per_year(self) -> float:
        indexes = [_localize_index(run, run.backtester.market.index) for run in self.runs]
        frames = index_by_trading_date({number: pd.DataFrame(index=x) for number, x in enumerate(indexes)})
        return estimate_bars_per_year(join_indexes([frame.index for frame in frames.values()]))

    @cached_property
    def trades(self) -> pd.DataFrame:
        def localize_trades(run: Run) -> pd.DataFrame:
            times = {x: pd.to_datetime(run.trades[x], utc=True) for x in ("entry_time", "exit_time")}
            return run.trades.assign(**{x: times[x].dt.tz_convert(self.curves.index.tz) for x in times})

        if isinstance(self.result, Run):
            return localize_trades(self.result)
        tables = [localize_trades(run).assign(asset=name) for name, run in self.result.markets.items()]
        return pd.concat(tables).sort_values("entry_time", kind="stable")

    @cached_property
    def max_gross_exposure(self) -> float:
        return max(run.max_gross_exposure for run in self.runs)

    @cached_property
    def cost_fractions(self) -> dict[str, float]:
        cash = self.runs[0].backtester.cash * len(self.runs)
        return {name: sum(run.all_metrics[name] for run in self.runs) / cash for name in COST_METRICS}

    @cached_property
    def gross_return(self) -> float:
        return float(np.mean([run.gross_return for run in self.runs]))

    def get_count(self, metric: str) -> int:
        return sum(int(run.all_metrics[metric]) for run in self.runs)

    def compute_growth(self, fee: float, closes_positions: bool = False) -> float:
        """Return the growth at `fee`. With `closes_positions`, it is net of closing the final position."""
        return float(
            np.mean([run.cost_sensitivity.compute_growth(fee, closes_positions) for run in self.runs])
        )


def find_latest_rows(index: pd.DatetimeIndex, times: np.ndarray) -> np.ndarray | slice:
    """Return, for each of the UTC `times`, the last row of `index` at or before it, or else row 0."""
    index_times = get_utc_times(index)
    if np.array_equal(index_times, times):  # This holds for one market, and saves a search of a long history.
        return slice(None)
    return np.maximum(np.searchsorted(index_times, times, side="right") - 1, 0)


def _localize_index(run: Run, index: pd.DatetimeIndex) -> pd.DatetimeIndex:
    return localize_timeline(index, run.backtester.market.frames.values())
