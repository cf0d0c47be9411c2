"""The built-in metrics: running totals that the engine updates on each bar, and formulas over them.

No equity curve is stored, and the compiler drops the totals that no requested metric reads.

To add a metric, edit only this file: add a row to `METRICS`. Its column in `run`, `sweep` and `tune`, its
direction as an objective, its format in reports and its GPU code all derive from that row. If its formula
needs a new sum over bars, add a field to `EquityTotals`, which starts at zero, and update it in `add_bar`.
A sum over trades is a field of `TradeTotals`, updated in `add_profits`.
Test it in tests/backtest/test_metrics.py, and define it in docs/metrics.md.
"""

from collections.abc import Callable, Container
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from backtest.loops import select_max, select_min

_MAX_CAGR = np.sqrt(np.finfo(float).max)  # A few profitable minutes would compound past the largest float.


class TradeTotals(NamedTuple):
    """Sums over fills and charges. Gains, losses and costs are in multiples of the starting cash."""

    trades: Array
    wins: Array
    gains: Array
    losses: Array
    turnover: Array
    ambiguous_bars: Array
    fees: Array
    slippage: Array
    borrow: Array
    funding: Array

    def add(self, **amounts: Array) -> "TradeTotals":
        """Return the totals with each of `amounts` added to the field of its name."""
        return self._replace(**{name: getattr(self, name) + amount for name, amount in amounts.items()})

    def add_profits(self, profits: Array) -> "TradeTotals":
        """Return the totals after trades that ended with `profits`. Zeros add nothing."""
        totals = self.add(wins=jnp.sum(profits > 0), gains=select_max(profits, 0.0).sum())
        return totals._replace(losses=self.losses - select_min(profits, 0.0).sum())


class EquityTotals(NamedTuple):
    """Running statistics of the equity curve and of buy-and-hold, the `market`. Both curves start at 1.

    `trough` is the lowest equity as a fraction of the preceding peak. The fields from `returns` on are sums
    over bars of the returns, their powers, and their `products` with the market's.
    """

    equity: Array
    peak: Array
    trough: Array
    drawdown_bars: Array
    max_drawdown_bars: Array
    bars_in_market: Array
    returns: Array
    squares: Array
    cubes: Array
    fourth_powers: Array
    downside_squares: Array
    market: Array
    market_returns: Array
    market_squares: Array
    products: Array

    @classmethod
    def create(cls, zero: Array) -> "EquityTotals":
        """Return the totals before the first bar, with the dtype and batching of the scalar `zero`."""
        one = zero + 1.0
        return cls(*[zero] * len(cls._fields))._replace(equity=one, peak=one, trough=one, market=one)

    def add_bar(self, equity: Array, market: Array, is_in_market: Array, is_active: Array) -> "EquityTotals":
        """Return the totals after a bar that closes at `equity` and `market`.

        Unless `is_active`, nothing may change. Both returns are then 0; multiply any other term of a sum,
        such as a count or a drawdown, by `is_active`.
        """
        equity, market = jnp.where(is_active, equity, self.equity), jnp.where(is_active, market, self.market)
        bar_return = jnp.where(self.equity > 0, equity / self.equity - 1.0, 0.0)
        market_return = market / self.market - 1.0
        # Not `select_max`: updating in place, it becomes a masked store, which is slow on AVX2.
        peak = jnp.maximum(equity, self.peak)
        drawdown_bars = jnp.where(equity < peak, self.drawdown_bars + is_active, 0.0)
        return EquityTotals(
            equity=equity,
            peak=peak,
            trough=jnp.minimum(equity / peak, self.trough),
            drawdown_bars=drawdown_bars,
            max_drawdown_bars=jnp.maximum(drawdown_bars, self.max_drawdown_bars),
            bars_in_market=self.bars_in_market + (is_in_market & is_active),
            returns=self.returns + bar_return,
            squares=self.squares + bar_return**2,
            cubes=self.cubes + bar_return**3,
            fourth_powers=self.fourth_powers + bar_return**4,
            downside_squares=self.downside_squares + select_min(bar_return, 0.0) ** 2,
            market=market,
            market_returns=self.market_returns + market_return,
            market_squares=self.market_squares + market_return**2,
            products=self.products + bar_return * market_return,
        )


class Statistics:
    """The argument of a metric's formula: the final totals, and per-bar statistics that formulas share."""

    def __init__(self, curve: EquityTotals, trading: TradeTotals, bar_count: Any, bars_per_year: Any) -> None:
        self.curve, self.trading = curve, trading
        self.bar_count, self.bars_per_year, self.years = bar_count, bars_per_year, bar_count / bars_per_year
        self.mean, self.market_mean = curve.returns / bar_count, curve.market_returns / bar_count
        self.variance = _compute_variance(curve.squares / bar_count, self.mean)
        self.deviation = jnp.sqrt(self.variance * _divide_or_zero(bar_count, bar_count - 1))
        self.sharpe = _divide_or_zero(self.mean, self.deviation)
        market_variance = _compute_variance(curve.market_squares / bar_count, self.market_mean)
        self.beta = _divide_or_zero(
            curve.products / bar_count - self.mean * self.market_mean, market_variance
        )
        self.cagr = jnp.minimum(curve.equity ** (1 / self.years) - 1, _MAX_CAGR)


class Metric(NamedTuple):
    """The definition of a built-in metric.

    Attributes:
        formula: Computes the value from the `Statistics` with `jax.numpy`. Use `_divide_or_zero` for a ratio.
        unit: A "fraction" is displayed as a percentage and a "count" as an integer. "money" is computed in
            multiples of the starting cash, and reported in currency.
        is_lower_better: Whether `tune` minimises it.
        aggregation: How `tune` combines the values of several windows: their "mean" weighted by length,
            their "sum", their "max", or in "quadrature" as standard errors are.
        ruined_score: If given, a function of the bars per year that replaces the value of a ruined account,
            whose mean return can be positive although no equity is left.
        is_cost: Whether reports list it among the costs of trading.
    """

    formula: Callable[[Statistics], Array]
    unit: Literal["ratio", "fraction", "count", "money"] = "ratio"
    is_lower_better: bool = False
    aggregation: Literal["mean", "sum", "max", "quadrature"] = "mean"
    ruined_score: Callable[[Any], Any] | None = None
    is_cost: bool = False


def compute_sharpe_variance(sharpe: Any, skewness: Any, kurtosis: Any) -> Any:
    """Return the variance of a per-bar Sharpe ratio, times its number of bars (Mertens 2002)."""
    return 1 - skewness * sharpe + (kurtosis - 1) * sharpe**2 / 4


def _divide_or_zero(numerator: Any, denominator: Any) -> Array:
    """Return the ratio, or 0 unless `denominator` is positive."""
    return jnp.where(denominator > 0, numerator / denominator, 0.0)


def _compute_variance(mean_square: Array, mean: Array) -> Array:
    """Return the variance, or 0 if it is only rounding error, which would give an enormous Sharpe ratio."""
    variance = mean_square - mean**2
    return jnp.where(variance > 1e-10 * mean_square + 1e-28, variance, 0.0)


def _compute_sharpe_error(s: Statistics) -> Array:
    sums = s.curve.returns, s.curve.squares, s.curve.cubes, s.curve.fourth_powers
    m1, m2, m3, m4 = (total / s.bar_count for total in sums)
    skewness = _divide_or_zero(m3 - 3 * m1 * m2 + 2 * m1**3, s.variance**1.5)
    kurtosis = _divide_or_zero(m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4, s.variance**2)
    variance = jnp.maximum(compute_sharpe_variance(s.sharpe, skewness, kurtosis), 0.0) / s.bar_count
    return jnp.sqrt(variance * s.bars_per_year)


def _compute_sortino(s: Statistics) -> Array:
    return _divide_or_zero(s.mean, jnp.sqrt(s.curve.downside_squares / s.bar_count)) * jnp.sqrt(
        s.bars_per_year
    )


def _compute_lowest_ratio(bars_per_year: Any) -> Any:
    """Return the lowest possible Sortino ratio, which is that of an equal loss on every bar.

    It is finite, so that it can be averaged over markets and stored as JSON.
    """
    return -(bars_per_year**0.5)


def _compute_alpha(s: Statistics) -> Array:
    return (s.mean - s.beta * s.market_mean) * s.bars_per_year


def _define_cost(formula: Callable[[Statistics], Array]) -> Metric:
    return Metric(formula, "money", is_lower_better=True, aggregation="sum", is_cost=True)


METRICS = {
    "total_return": Metric(lambda s: s.curve.equity - 1, "fraction"),
    "cagr": Metric(lambda s: s.cagr, "fraction"),
    "volatility": Metric(lambda s: s.deviation * jnp.sqrt(s.bars_per_year), "fraction", is_lower_better=True),
    "sharpe": Metric(lambda s: s.sharpe * jnp.sqrt(s.bars_per_year), ruined_score=_compute_lowest_ratio),
    "sharpe_error": Metric(_compute_sharpe_error, is_lower_better=True, aggregation="quadrature"),
    "sortino": Metric(_compute_sortino, ruined_score=_compute_lowest_ratio),
    "calmar": Metric(
        lambda s: _divide_or_zero(s.cagr, 1 - s.curve.trough), ruined_score=_compute_lowest_ratio
    ),
    "max_drawdown": Metric(lambda s: 1 - s.curve.trough, "fraction", is_lower_better=True, aggregation="max"),
    "max_drawdown_bars": Metric(
        lambda s: s.curve.max_drawdown_bars, "count", is_lower_better=True, aggregation="max"
    ),
    "profit_factor": Metric(lambda s: _divide_or_zero(s.trading.gains, s.trading.losses)),
    "win_rate": Metric(lambda s: _divide_or_zero(s.trading.wins, s.trading.trades), "fraction"),
    "trades": Metric(lambda s: s.trading.trades, "count", aggregation="sum"),
    "exposure": Metric(lambda s: s.curve.bars_in_market / s.bar_count, "fraction"),
    "turnover": Metric(lambda s: s.trading.turnover / s.years, is_lower_better=True),
    "alpha": Metric(_compute_alpha, "fraction", ruined_score=lambda _: -1.0),
    "beta": Metric(lambda s: s.beta),
    "buy_and_hold": Metric(lambda s: s.curve.market - 1, "fraction"),
    "fees": _define_cost(lambda s: s.trading.fees),
    "slippage": _define_cost(lambda s: s.trading.slippage),
    "borrow": _define_cost(lambda s: s.trading.borrow),
    "funding": _define_cost(lambda s: s.trading.funding),
    "ambiguous_bars": Metric(
        lambda s: s.trading.ambiguous_bars, "count", is_lower_better=True, aggregation="sum"
    ),
    "ruined": Metric(lambda s: s.curve.equity <= 0, "count", is_lower_better=True, aggregation="max"),
}
"""The built-in metrics by name, in the order of their columns."""
METRIC_NAMES = tuple(METRICS)
MONEY_METRICS = tuple(name for name, metric in METRICS.items() if metric.unit == "money")
COST_METRICS = tuple(name for name, metric in METRICS.items() if metric.is_cost)


def compute_metrics(
    curve: EquityTotals, trading: TradeTotals, bar_count: Any, bars_per_year: Any, names: Container = METRICS
) -> dict[str, Any]:
    """Return those built-in metrics that are in `names`, from the totals of `bar_count` returns."""
    statistics = Statistics(curve, trading, bar_count, bars_per_year)
    values = {name: metric.formula(statistics) for name, metric in METRICS.items() if name in names}
    is_ruined = METRICS["ruined"].formula(statistics)
    scores = {name: x for name, x in get_ruined_scores(bars_per_year).items() if name in names}
    return values | {name: jnp.where(is_ruined, score, values[name]) for name, score in scores.items()}


def get_ruined_scores(bars_per_year: Any) -> dict[str, Any]:
    """Return the values that a ruined account takes, for the metrics that have a `ruined_score`."""
    return {name: x.ruined_score(bars_per_year) for name, x in METRICS.items() if x.ruined_score}
