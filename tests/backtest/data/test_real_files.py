import json

import pandas as pd
import pytest

import backtest
from tests.support.markets import FREE, SHARED, needs_shared

pytestmark = needs_shared
EXPECTED = json.loads((SHARED / "exports/expected.json").read_text()) if SHARED.is_dir() else {}
HISTORIES = [path for path in sorted(SHARED.glob("prices/*.gz")) if "funding" not in path.name]


@pytest.mark.parametrize("name", EXPECTED)
def test_export_is_read_without_arguments(name):
    bars = backtest.read_bars(SHARED / "exports" / name)
    first, last = (f"{time:%Y-%m-%dT%H:%M:%S}" for time in bars.index[[0, -1]])
    prices = {
        "first_open": bars.open.iloc[0],
        "first_close": bars.close.iloc[0],
        "last_close": bars.close.iloc[-1],
    }
    assert {"rows": len(bars), "first": first, "last": last, **prices} == EXPECTED[name]
    assert bool(backtest.audit(bars).jumps) == ("unit_jump" in name)


@pytest.mark.parametrize("path", HISTORIES, ids=lambda path: path.name)
def test_only_qqq_split_is_suspect_in_real_histories(path):
    bars = backtest.read_bars(path)
    for history in (bars, bars.close):
        jumps = [(jump.time, jump.ratio) for jump in backtest.audit(history).jumps]
        assert jumps == [("2000-03-20", "2")] * ("QQQ" in path.name)


def test_qqq_return_is_correct_with_declared_split():
    bars = backtest.read_bars(SHARED / "prices/QQQ_1d_unadjusted.csv.gz", splits={"2000-03-20": 2})
    run = backtest.run(lambda bars, p: bars.close > 0, bars, costs=FREE)
    assert 1 + run.metrics["total_return"] == pytest.approx(2 * bars.close.iloc[-1] / 131.5)


@pytest.mark.parametrize(
    ("name", "count", "first", "rate"),
    [("8h.csv", 3285, "2021-01-01 03:00Z", 0.00034729), ("8h_2024.json", 300, "2024-05-01 08:00Z", 0.0001)],
)
def test_real_funding_file_has_expected_rates(name, count, first, rate):
    rates = backtest.Costs(
        funding=backtest.read_funding(SHARED / f"prices/bybit_BTCUSDT_funding_{name}.gz")
    ).funding
    assert (len(rates), rates.index[0], rates.iloc[0]) == (count, pd.Timestamp(first), rate)


@pytest.mark.parametrize(
    ("name", "first_open", "flat_count"),
    [
        ("investing_vietnamese_VNINDEX_1d.csv", 312.49, 0),
        ("nse_close_only_NIFTY_1d.csv", 976.93, 108),
        ("coingecko_BTC_1d.csv", 7286.081, 200),
    ],
)
def test_unusual_export_is_read_with_no_suspect_jump(name, first_open, flat_count):
    bars = backtest.read_bars(SHARED / "refused" / name)
    audit = backtest.audit(bars)
    assert (audit.bars, audit.flat, audit.jumps) == (200, flat_count, ())
    assert bars.open.iloc[0] == pytest.approx(first_open)
