"""The strategies of the `strategies` benchmark, written for vectorbt's Rust engine.

Each window of each indicator is computed once for the whole sweep; sets run in batches that fit the cache.
"""

from functools import cache

import numpy as np
import pandas as pd

from benchmarks.backtesters import CASH, METRICS

_CELLS = 800_000


class VectorbtSweep:
    """One sweep. Arrays are bars x sets, and `p` is a batch of sets."""

    def __init__(self, bars, fee: float) -> None:
        import vectorbt as vbt

        vbt.settings["engine"] = "rust"
        self.portfolio, self.options = vbt.Portfolio, {"fees": fee, "init_cash": CASH, "freq": "1min"}
        if isinstance(bars, dict):
            bars = pd.concat(bars, axis=1).swaplevel(axis=1)
        self.bars, self.close = bars, bars.close.to_numpy().reshape(len(bars), -1)
        close, change = bars.close, bars.close.pct_change()
        formulas = {
            "mean": lambda n: close.rolling(n).mean(),
            "deviation": lambda n: close.rolling(n).std(),
            "move": lambda n: close / close.shift(n) - 1,
            "volatility": lambda n: change.rolling(n).std(),
            "high": lambda n: bars.high.shift().rolling(n).max(),
            "low": lambda n: bars.low.shift().rolling(n).min(),
            "rank": lambda n: (close / close.shift(n)).rank(axis=1, pct=True),
        }
        self.compute_indicator = cache(lambda name, window: formulas[name](window).to_numpy().T)

    def sweep(self, name: str, sets: pd.DataFrame) -> pd.DataFrame:
        scores, batch = [], max(1, _CELLS // self.close.size)
        for _, group in sets.groupby("style") if "style" in sets else [(None, sets)]:
            for first in range(0, len(group), batch):
                batch_sets = group[first : first + batch]
                result = getattr(self, f"run_{name}")(batch_sets)
                columns = np.c_[result.sharpe_ratio(), result.total_return(), -result.max_drawdown()]
                scores.append(pd.DataFrame(columns, batch_sets.index, METRICS))
        return pd.concat(scores).sort_index()

    def get_indicator(self, name: str, windows: pd.Series) -> np.ndarray:
        return np.vstack([self.compute_indicator(name, window) for window in windows]).T

    def simulate_signals(self, long, exit_long, short, exit_short, **stops):
        delayed = [_shift_one_bar(x, False) for x in (long, exit_long, short, exit_short)]
        prices = (
            {"price": self.bars.open, **self.bars[["open", "high", "low"]]}
            if stops
            else {"price": self.bars.open}
        )
        return self.portfolio.from_signals(
            self.bars.close, *delayed, **prices, **stops, stop_entry_price="fillprice", **self.options
        )

    def simulate_sides(self, long, short, **stops):
        """Enter where a side begins, so that a stopped trade is not entered again."""
        starts = [side & ~_shift_one_bar(side, False) for side in (long, short)]
        return self.simulate_signals(starts[0], ~long, starts[1], ~short, **stops)

    def simulate_weights(self, weights, **options):
        weights = _shift_one_bar(np.nan_to_num(weights), 0.0)
        changes = np.where(weights != _shift_one_bar(weights, 0.0), weights, np.nan)
        copies = changes.shape[1] // self.close.shape[1] if options else 1
        close, price = (
            np.tile(x.to_numpy().reshape(len(x), -1), copies) for x in (self.bars.close, self.bars.open)
        )
        return self.portfolio.from_orders(
            close, changes, "targetpercent", price=price, **options, **self.options
        )

    def run_sma_cross(self, p, **stops):
        fast, slow = self.get_indicator("mean", p.fast), self.get_indicator("mean", p.slow)
        return self.simulate_sides(fast > slow, fast < slow, **stops)

    def run_trailing(self, p):
        return self.run_sma_cross(p, sl_stop=p.trailing_stop.to_numpy()[None], sl_trail=True)

    def run_momentum(self, p):
        move = self.get_indicator("move", p.lookback)
        noise = self.get_indicator("volatility", p.lookback) * (p.threshold * np.sqrt(p.lookback)).to_numpy()
        return self.simulate_sides(move > noise, move < -noise)

    def run_mean_reversion(self, p):
        z, threshold = (
            (self.close - self.get_indicator("mean", p.window)) / self.get_indicator("deviation", p.window),
            p.stretch.to_numpy(),
        )
        return self.simulate_signals(z < -threshold, z >= 0, z > threshold, z <= 0)

    def run_switch(self, p):
        return getattr(self, "run_" + p["style"].iloc[0])(p)

    def run_breakout(self, p):
        close, before = self.close, self.bars.close.shift()
        ranges = np.maximum(self.bars.high, before) - np.minimum(self.bars.low, before)
        atr = ranges.ewm(alpha=1 / 14, adjust=False, min_periods=14).mean().to_numpy()[:, None]
        conditions = [close > self.get_indicator("high", p.entry), close < self.get_indicator("low", p.exit)]
        conditions += [close < self.get_indicator("low", p.entry), close > self.get_indicator("high", p.exit)]
        return self.simulate_signals(
            *conditions, sl_stop=_shift_one_bar(atr / close, np.nan) * p.atrs.to_numpy()
        )

    def run_ensemble(self, p):
        vote = 0.0
        for h in ("short", "medium", "long", "longest"):
            cross = self.get_indicator("mean", p[f"{h}_fast"]) - self.get_indicator("mean", p[f"{h}_slow"])
            vote += p[f"{h}_cross_weight"].to_numpy() * np.sign(cross)
            vote += p[f"{h}_move_weight"].to_numpy() * np.sign(self.get_indicator("move", p[f"{h}_lookback"]))
        return self.simulate_sides(vote > p.quorum.to_numpy(), vote < -p.quorum.to_numpy())

    def run_fractional(self, p):
        side = np.sign(self.get_indicator("mean", p.fast) - self.get_indicator("mean", p.slow))
        return self.simulate_weights(side * (p.risk.to_numpy() / self.get_indicator("volatility", p.slow)))

    def run_rotation(self, p):
        assets = self.close.shape[1]
        chosen = self.get_indicator("rank", p.lookback) > np.repeat(p.cut.to_numpy(), assets)
        groups = np.repeat(np.arange(len(p)), assets)
        return self.simulate_weights(chosen / assets, group_by=groups, cash_sharing=True)


def _shift_one_bar(values: np.ndarray, fill) -> np.ndarray:
    delayed = np.empty_like(values)
    delayed[0], delayed[1:] = fill, values[:-1]
    return delayed
