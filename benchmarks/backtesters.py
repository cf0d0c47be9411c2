"""A moving-average cross with a stop and a target, implemented in `backtest` and in each peer."""

import os

import jax.numpy as jnp
import numpy as np
import pandas as pd

import backtest
from backtest.indicators import sma

FEE, CASH, MINUTES_PER_YEAR = 0.001, 1e9, 525_960
METRICS = ["sharpe", "total_return", "max_drawdown"]


def make_minute_bars(length: int, seed: int = 0) -> pd.DataFrame:
    # With no time zone, which slows vectorbt down.
    return backtest.synthetic_bars(length, seed=seed, volatility=0.001, interval="min").tz_localize(None)


def sample_parameter_sets(count: int) -> pd.DataFrame:
    """Return uniformly random sets, as an optimiser would propose, rather than a grid."""
    fast, slow, stop, target = (
        np.random.default_rng(1).uniform([10, 80, 0.005, 0.01], [70, 400, 0.02, 0.04], (count, 4)).T
    )
    return pd.DataFrame({"fast": fast.astype(int), "slow": slow.astype(int), "stop": stop, "target": target})


def trade_cross_with_stops(bars, p):
    position = jnp.sign(sma(bars.close, p["fast"]) - sma(bars.close, p["slow"]))
    return backtest.Orders(position, stop_loss=p["stop"], take_profit=p["target"])


def trade_long_cross_with_stops(bars, p):
    orders = trade_cross_with_stops(bars, p)
    return orders._replace(position=orders.position > 0)


def sweep_with_backtest(bars, sets, metrics=METRICS, strategy=trade_cross_with_stops):
    return backtest.sweep(strategy, bars, sets, costs=backtest.Costs(FEE), metrics=metrics)


def _find_rising_edges(condition: np.ndarray) -> np.ndarray:
    edges = condition.copy()
    edges[1:] &= ~condition[:-1]
    return edges


def sweep_with_raptorbt(bars, sets):
    """Use its multi-core batch call. An item trades one direction, so it does the long half of the work."""
    os.environ["RAPTORBT_NO_VERSION_CHECK"] = "1"  # Otherwise the import makes a network request.
    import raptorbt as rb

    columns = [bars[name].to_numpy() for name in ("open", "high", "low", "close")]
    times, volume = bars.index.to_numpy("datetime64[ns]").view(np.int64), np.full(len(bars), 1e12)
    averages = {window: rb.sma(columns[3], int(window)) for window in np.unique(sets[["fast", "slow"]])}

    def build_item(row):
        config = rb.BacktestConfig(
            initial_capital=CASH, fees=FEE, fill_timing="next_bar_open", periods_per_year=MINUTES_PER_YEAR
        )
        config.set_fixed_stop(row.stop)
        config.set_fixed_target(row.target)
        above = averages[row.fast] > averages[row.slow]
        return rb.BatchSingleItem(
            str(row.Index), _find_rising_edges(above), _find_rising_edges(~above), config=config
        )

    rows, scores, batch = list(sets.itertuples()), [], max(2, 8_000_000 // len(bars))
    for first in range(0, len(rows), batch):
        items = [build_item(row) for row in rows[first : first + batch]]
        metrics = [result.metrics for _, result in rb.batch_single_backtest(times, *columns, volume, items)]
        scores += [(x.sharpe_ratio, x.total_return_pct / 100, x.max_drawdown_pct / 100) for x in metrics]
    return pd.DataFrame(scores, columns=METRICS)


def sweep_with_vectorbt(bars, sets):
    """Use its Rust engine, in batches that fit the cache. It has no stop on the entry bar."""
    import vectorbt as vbt

    vbt.settings["engine"] = "rust"
    scores, batch = [], max(1, 800_000 // len(bars))
    for first in range(0, len(sets), batch):
        batch_sets = sets[first : first + batch]
        fast, slow = (
            vbt.MA.run(bars.close, batch_sets[name].to_numpy()).ma.vbt.to_2d_array()
            for name in ("fast", "slow")
        )
        long, short = (np.roll(_find_rising_edges(side), 1, axis=0) for side in (fast > slow, fast < slow))
        long[0] = short[0] = False
        portfolio = vbt.Portfolio.from_signals(
            **bars[["open", "high", "low", "close"]],
            entries=long,
            short_entries=short,
            price=bars.open,
            sl_stop=batch_sets.stop.to_numpy()[None],
            tp_stop=batch_sets.target.to_numpy()[None],
            stop_entry_price="fillprice",
            fees=FEE,
            init_cash=CASH,
            freq="1min",
        )
        scores.append(np.c_[portfolio.sharpe_ratio(), portfolio.total_return(), -portfolio.max_drawdown()])
    return pd.DataFrame(np.concatenate(scores), columns=METRICS)


def build_numba_sweep():
    """Return this one strategy hand-written in parallel Numba: the practical upper bound on speed."""
    import numba

    @numba.njit(parallel=True, error_model="numpy")
    def run_kernel(opens, highs, lows, closes, fasts, slows, stops, targets):
        sums = np.append(0.0, np.cumsum(closes - closes[0]))
        scores, count = np.empty((len(fasts), 3)), len(closes) - 1
        for i in numba.prange(len(fasts)):
            fast, slow = fasts[i], slows[i]
            cash = equity = peak = trough = 1.0
            units = side = total = squares = stop = target = 0.0
            for t in range(slow, len(closes)):
                signal = (
                    1.0 if (sums[t] - sums[t - fast]) * slow > (sums[t] - sums[t - slow]) * fast else -1.0
                )
                if signal != side:
                    side = signal
                    cash += (units - abs(units) * FEE) * opens[t]
                    units = side * cash / (opens[t] * (1 + FEE))
                    cash -= (units + abs(units) * FEE) * opens[t]
                    stop, target = opens[t] * (side - stops[i]), opens[t] * (side + targets[i])
                if units != 0:
                    # Prices are signed by the side, so that lower is always worse.
                    first = side * opens[t]
                    worst, best = (lows[t], highs[t]) if side > 0 else (-highs[t], -lows[t])
                    if worst <= stop or best >= target:
                        price = first if not stop < first < target else stop if worst <= stop else target
                        cash += (units - abs(units) * FEE) * side * price
                        units = 0.0
                new_equity = cash + units * closes[t]
                bar_return = new_equity / equity - 1
                total, squares, equity, peak = (
                    total + bar_return,
                    squares + bar_return * bar_return,
                    new_equity,
                    max(peak, new_equity),
                )
                if new_equity < trough * peak:
                    trough = new_equity / peak
            scores[i, 0] = (
                total / count * np.sqrt(MINUTES_PER_YEAR * (count - 1) / (squares - total**2 / count))
            )
            scores[i, 1], scores[i, 2] = equity - 1, 1 - trough
        return scores

    def run_sweep(bars, sets):
        prices = (bars[name].to_numpy() for name in ("open", "high", "low", "close"))
        return pd.DataFrame(
            run_kernel(*prices, *(column.to_numpy() for _, column in sets.items())), columns=METRICS
        )

    return run_sweep
