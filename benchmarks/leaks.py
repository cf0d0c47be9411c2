"""How many leaking columns `backtest.run` catches on real prices, and how many honest columns it refuses.

Leaking columns run on whole files. Honest columns also run on slices, and on simulated markets with bid-ask
bounce or a hidden trend. Each kind's label is first verified by truncating a market.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import signal

import backtest
from backtest.indicators import ema
from benchmarks.leak_columns import HONEST_KINDS, LEAKING_KINDS, OHLCV, ColumnKind
from benchmarks.suite.real import PRICES
from benchmarks.table import print_table

# Each file's interval, and the file of a related asset whose bars close at the same times.
FILES = {
    "sp500_1d.csv.gz": ("daily", "ORCL_1d.csv.gz"),
    "ORCL_1d.csv.gz": ("daily", "sp500_1d.csv.gz"),
    "binance_BTCUSDT_perp_1h.csv.gz": ("hourly", "binance_BTCUSDT_spot_1h.json.gz"),
    "binance_BTCUSDT_spot_1h.json.gz": ("hourly", "binance_BTCUSDT_perp_1h.csv.gz"),
    "EURUSD_1h.csv.gz": ("hourly", None),
    "bybit_BTCUSDT_perp_5m.json.gz": ("5-minute", None),
    "btc_perp_1m.csv.gz": ("1-minute", None),
}
SLICE_LENGTH = 2000
SLICE_COUNT = 2
SIMULATED_LENGTH = 30_000
TRADES_PER_BAR = 5


@dataclass(frozen=True)
class Market:
    """Bars, with any auxiliary columns that the kinds with one of its `tags` read."""

    name: str
    bars: pd.DataFrame
    tags: tuple[str, ...]


def load_real_markets() -> Iterator[Market]:
    frames = {name: backtest.read_bars(PRICES / name)[OHLCV] for name in FILES}
    for name, (interval, related_name) in FILES.items():
        if related_name is None:
            yield Market(name, frames[name], (interval,))
        else:
            bars = frames[name].assign(related_close=frames[related_name].close)
            yield Market(name, bars, (interval, "paired"))


def aggregate_trades(prices: np.ndarray, frequency: str) -> pd.DataFrame:
    """Return the bars of trade `prices`, whose shape is (bars, trades)."""
    index = pd.date_range("2020-01-01", periods=len(prices), freq=frequency, tz="UTC")
    columns = [prices[:, 0], prices.max(axis=1), prices.min(axis=1), prices[:, -1], float(prices.shape[1])]
    return pd.DataFrame(dict(zip(OHLCV, columns, strict=True)), index)


def simulate_roll_market(half_spread: float, seed: int, opens_at_close: bool = False) -> Market:
    """Simulate minute bars of trades at the bid or ask around a random walk (Roll, 1984).

    `half_spread` is in standard deviations of the mid quote's one-bar return. With `opens_at_close`, each
    open repeats the previous close, as some vendors report it.
    """
    generator = np.random.default_rng(seed)
    shape, volatility = (SIMULATED_LENGTH, TRADES_PER_BAR), 5e-4
    steps = generator.normal(0, volatility / np.sqrt(TRADES_PER_BAR), shape)
    mid = 100 * np.exp(steps.cumsum().reshape(shape))
    sides = generator.choice([-1, 1], shape)
    prices = mid * (1 + half_spread * volatility * sides)
    if opens_at_close:
        prices = np.column_stack([np.append(prices[0, 0], prices[:-1, -1]), prices])
    bars = aggregate_trades(prices, "min").assign(
        mid=mid[:, -1], trade_side=sides[:, -1], order_imbalance=sides.mean(axis=1)
    )
    suffix = ", open at the previous close" if opens_at_close else ""
    return Market(f"Roll model, half-spread {half_spread}{suffix}", bars, ("roll",))


def simulate_trend_market(correlation: float, seed: int) -> Market:
    """Simulate hourly bars whose next return has about this `correlation` with an AR(1) `trend` column."""
    generator = np.random.default_rng(seed)
    shape, persistence = (SIMULATED_LENGTH, TRADES_PER_BAR), 0.98
    innovations = generator.normal(0, np.sqrt(1 - persistence**2), SIMULATED_LENGTH)
    trend = signal.lfilter([1], [1, -persistence], innovations)
    drift = correlation * np.append(0, trend[:-1])[:, None] / TRADES_PER_BAR
    steps = 0.004 * generator.normal(drift, 1 / np.sqrt(TRADES_PER_BAR), shape)
    bars = aggregate_trades(100 * np.exp(steps.cumsum().reshape(shape)), "h").assign(trend=trend)
    return Market(f"Hidden trend, correlation {correlation}", bars, ("trend",))


def create_markets() -> list[Market]:
    return [
        *load_real_markets(),
        *(simulate_roll_market(half_spread, seed) for seed, half_spread in enumerate((0.3, 1.0, 2.0))),
        simulate_roll_market(0.5, seed=3, opens_at_close=True),
        *(simulate_trend_market(value, seed) for seed, value in enumerate((0.03, 0.06, 0.1), start=4)),
    ]


def select_markets(kind: ColumnKind, markets: list[Market]) -> list[Market]:
    return [market for market in markets if set(kind.tags) & set(market.tags)]


def is_causal(kind: ColumnKind, bars: pd.DataFrame, cut_count: int = 20) -> bool:
    """Return whether truncating `bars` at `cut_count` random rows leaves all earlier values unchanged."""
    expected = kind.compute_column(bars).to_numpy(float)
    return all(
        np.allclose(kind.compute_column(bars.iloc[:cut]), expected[:cut], 1e-9, 1e-12, equal_nan=True)
        for cut in np.random.default_rng(0).integers(len(bars) // 2, len(bars), cut_count)
    )


def verify_labels(markets: list[Market]) -> None:
    for kinds, expected in ((LEAKING_KINDS, False), (HONEST_KINDS, True)):
        for name, kind in kinds.items():
            bars = select_markets(kind, markets)[0].bars.iloc[:SLICE_LENGTH]
            if not kind.is_simulated_forecast and is_causal(kind, bars) != expected:
                raise AssertionError(f"is_causal must be {expected} for the column {name!r}")


def trade_feature(bars, p):
    feature = bars.feature.astype(float)
    return jnp.sign(feature - ema(feature, 20))


def attach_column(kind: ColumnKind, market: Market) -> pd.DataFrame:
    column = kind.compute_column(market.bars).replace([np.inf, -np.inf], np.nan)
    return market.bars[OHLCV].assign(feature=column)


def is_refused(bars: pd.DataFrame) -> bool:
    try:
        backtest.run(trade_feature, bars)
    except backtest.LookAheadError:
        return True
    return False


def sample_slices(bars: pd.DataFrame, generator: np.random.Generator) -> Iterator[pd.DataFrame]:
    """Yield random slices from between the first and last rows at which the feature is present."""
    bars = bars.loc[bars.feature.first_valid_index() : bars.feature.last_valid_index()]
    for start in generator.integers(len(bars) - SLICE_LENGTH, size=SLICE_COUNT):
        yield bars.iloc[start : start + SLICE_LENGTH]


def report_leaking_kinds(markets: list[Market]) -> None:
    rows, caught_count = [], 0
    for name, kind in LEAKING_KINDS.items():
        refusals = [is_refused(attach_column(kind, market)) for market in select_markets(kind, markets)]
        is_caught = 2 * sum(refusals) > len(refusals)
        caught_count += is_caught
        rows.append([name, f"{sum(refusals)} / {len(refusals)}", "yes" if is_caught else "no"])
    total = ["Kinds caught", "", f"{caught_count} / {len(LEAKING_KINDS)}"]
    print_table(["Leaking column", "Files caught / tried", "Caught on most"], [*rows, total])


def report_honest_kinds(markets: list[Market]) -> None:
    generator = np.random.default_rng(0)
    rows, refusals = [], []
    for name, kind in HONEST_KINDS.items():
        for market in select_markets(kind, markets):
            bars = attach_column(kind, market)
            results = [is_refused(sample) for sample in (bars, *sample_slices(bars, generator))]
            refusals += results
            if any(results):
                whole = "refused" if results[0] else "accepted"
                rows.append([name, market.name, whole, f"{sum(results[1:])} / {SLICE_COUNT}"])
    totals = [len(HONEST_KINDS), f"{len(refusals):,}", sum(refusals), f"{np.mean(refusals):.2%}"]
    print_table(["Honest kinds", "Columns tried", "Refused", "Share refused"], [totals])
    if rows:
        print_table(["Refused honest column", "Market", "Whole history", "Slices refused"], rows)


def main() -> None:
    markets = create_markets()
    verify_labels(markets)
    report_leaking_kinds(markets)
    report_honest_kinds(markets)


if __name__ == "__main__":
    main()
