import datetime

import numpy as np
import pandas as pd
import pytest

from backtest.data.bybit import EmptyRange, fetch_bars, fetch_funding
from tests.support.bybit import (
    Market,
    compute_candles,
    compute_funding_rates,
    convert_to_milliseconds,
    make_row_fault,
)


def make_index(first, count, frequency):
    return pd.date_range(first, periods=count, freq=frequency, tz="UTC", name="time", unit="us")


def assert_bars(bars, first, count, frequency, market=("linear", "BTCUSDT")):
    edges = make_index(first, count + 1, frequency)
    times = edges.as_unit("ms").asi8
    expected = pd.DataFrame(
        compute_candles(market, times[:-1], times[1:]), edges[:-1], ["open", "high", "low", "close", "volume"]
    )
    pd.testing.assert_frame_equal(bars, expected, check_exact=True, check_freq=False)


def test_row_fields_map_to_columns(bybit):
    bybit.script = [make_row_fault(lambda rows: [["1704067200000", "11", "14.5", "10", "12", "0.25", "3"]])]
    bars = fetch_bars("BTCUSDT", "1d", since="2024-01-01", until="2024-01-02")
    assert bars.to_dict("index") == {
        pd.Timestamp("2024-01-01", tz="UTC"): {
            "open": 11,
            "high": 14.5,
            "low": 10,
            "close": 12,
            "volume": 0.25,
        }
    }


@pytest.mark.parametrize("since", ["1960-01-01", "2019-06-01", None])
def test_multi_page_history_is_distinct_and_ascending(bybit, since):
    bybit.now = convert_to_milliseconds("2020-01-01 00:20") + 2500 * 3_600_000
    assert_bars(fetch_bars("BTCUSDT", "1h", since=since), "2020-01-01", 2500, "h")


def test_bar_that_opens_before_since_is_excluded(bybit):
    bybit.script = [
        make_row_fault(lambda rows: [*rows, [str(convert_to_milliseconds("2024-01-01")), *rows[0][1:]]])
    ]
    bars = fetch_bars("BTCUSDT", "1m", since="2024-01-01 00:00:08", until="2024-01-01 00:05:59")
    assert_bars(bars, "2024-01-01 00:01", 4, "min")


@pytest.mark.parametrize("until", [None, "2025-06-19", "2200-01-01"])
def test_unfinished_bar_is_neither_returned_nor_cached(bybit, until):
    assert_bars(fetch_bars("BTCUSDT", "1h", since="2025-06-18", until=until), "2025-06-18", 12, "h")
    bybit.now = convert_to_milliseconds("2025-06-18 14:00")
    assert_bars(fetch_bars("BTCUSDT", "1h", since="2025-06-18", until=until), "2025-06-18", 14, "h")


@pytest.mark.parametrize(
    ("interval", "frequency", "first"),
    [
        ("1m", "min", "2025-06-18 12:31"),
        ("3m", "3min", "2025-06-18 12:24"),
        ("5m", "5min", "2025-06-18 12:15"),
        ("15m", "15min", "2025-06-18 11:45"),
        ("30m", "30min", "2025-06-18 11:00"),
        ("1H", "h", "2025-06-18 09:00"),
        ("2h", "2h", "2025-06-18 06:00"),
        ("4h", "4h", "2025-06-18 00:00"),
        ("6h", "6h", "2025-06-17 18:00"),
        ("12h", "12h", "2025-06-17 00:00"),
        ("1D", "D", "2025-06-15"),
        ("1w", "W-MON", "2025-05-26"),
        ("1M", "MS", "2025-03-01"),
    ],
)
def test_last_returns_latest_bars_for_each_interval(bybit, interval, frequency, first):
    bybit.markets["linear", "BTCUSDT"] = Market("2025-01-01")
    assert_bars(fetch_bars("BTCUSDT", interval, last=3), first, 3, frequency)


def test_monthly_bar_is_excluded_until_month_ends(bybit):
    bybit.now = convert_to_milliseconds("2024-03-31 23:59")
    assert_bars(fetch_bars("BTCUSDT", "1M", since="2023-11-02", until="2024-06-01"), "2023-12-01", 3, "MS")


def test_last_counts_back_from_until_and_stops_at_listing():
    assert_bars(fetch_bars("BTCUSDT", "1d", last=1001, until="2022-09-29"), "2020-01-02", 1001, "D")
    assert_bars(fetch_bars("BTCUSDT", "1d", last=50, until="2020-01-11"), "2020-01-01", 10, "D")
    assert_bars(fetch_bars("BTCUSDT", "1d", last=2, until="2021-01-01"), "2020-12-30", 2, "D")


def test_last_excludes_unfinished_bar():
    assert_bars(fetch_bars("BTCUSDT", "1d", last=1, until="2025-07-01"), "2025-06-17", 1, "D")


def test_history_is_complete_with_smaller_server_pages(bybit):
    bybit.max_page_size = 200
    assert_bars(fetch_bars("BTCUSDT", "1d", until="2022-01-01"), "2020-01-01", 731, "D")


@pytest.mark.parametrize(
    ("category", "symbol", "extra_columns"),
    [("spot", "BTCUSDT", []), ("linear", "BTCUSDT", []), ("inverse", "BTCUSD", ["inverse_contract"])],
)
def test_only_inverse_category_adds_marker_column(category, symbol, extra_columns):
    bars = fetch_bars(f" {symbol.lower()}", "1d", category=category, last=2)
    assert_bars(bars.iloc[:, :5], "2025-06-16", 2, "D", (category, symbol))
    assert list(bars.columns[5:]) == extra_columns


@pytest.mark.parametrize("symbol", ["BTCUSD", "BTCUSDH25"])
def test_inverse_symbol_in_linear_category_has_marker_column(bybit, symbol):
    bybit.markets["linear", symbol] = Market()
    assert "inverse_contract" in fetch_bars(symbol, "1d", last=1)


def test_gap_longer_than_page_warns_and_is_not_filled(bybit):
    bybit.markets["linear", "BTCUSDT"] = Market(gaps=(("2024-01-02", "2024-03-01"),))
    bybit.max_page_size = 24
    with pytest.warns(UserWarning, match="is missing 1416 .* follows 2024-01-01 23:00"):
        bars = fetch_bars("BTCUSDT", "1h", since="2024-01-01", until="2024-03-02")
    assert_bars(bars[:24], "2024-01-01", 24, "h")
    assert_bars(bars[24:], "2024-03-01", 24, "h")


@pytest.mark.parametrize(
    "since",
    [
        "2024-01-01T02:00+02:00",
        datetime.date(2024, 1, 1),
        np.datetime64("2024-01-01"),
        pd.Timestamp("2023-12-31 19:00", tz="America/New_York"),
    ],
)
def test_since_accepts_strings_dates_and_timestamps(since):
    assert_bars(fetch_bars("BTCUSDT", "1h", since=since, until="2024-01-01 03:00"), "2024-01-01", 3, "h")


@pytest.mark.parametrize(
    "dates",
    [
        {"since": "2019-01-01", "until": "2019-02-01"},
        {"since": "2100-01-01"},
        {"until": "1950-01-01"},
        {"since": "2024-01-01 00:10", "until": "2024-01-01 00:50"},
    ],
)
def test_range_without_rows_raises_empty_range(dates):
    with pytest.raises(EmptyRange, match="no finished 1h candles for the linear symbol BTCUSDT"):
        fetch_bars("BTCUSDT", "1h", **dates)
    with pytest.raises(EmptyRange, match="no funding rates"):
        fetch_funding("BTCUSDT", **dates)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"interval": "5M"}, "1m is a minute, 1M a month"),
        ({"interval": "7m"}, "interval must be one of .* got '7m'"),
        ({"category": "option"}, "spot, linear, inverse"),
        ({"symbol": " "}, "such as BTCUSDT"),
        ({"symbol": "X" * 300}, "such as BTCUSDT"),
        ({"since": "01/02/2024"}, "since must be a time"),
        ({"since": ""}, "since must be a time"),
        ({"until": 1704067200}, "until must be a time"),
        ({"since": "2024-02-01", "until": "2024-01-01"}, "earlier than until"),
        ({"last": 0}, "1 or more"),
        ({"last": 2.5}, "1 or more"),
        ({"last": 5, "since": "2024-01-01"}, "not both"),
    ],
)
def test_invalid_argument_raises_before_any_request(bybit, arguments, message):
    with pytest.raises(ValueError, match=message):
        fetch_bars(**{"symbol": "BTCUSDT", "interval": "1h"} | arguments)
    assert not bybit.requests


@pytest.mark.parametrize("dates", [{"since": "2024-01-01", "until": "2024-04-14 04:00"}, {"last": 2500}])
def test_progress_reports_bar_count_up_to_total(dates):
    calls = []
    fetch_bars("BTCUSDT", "1h", progress=lambda *call: calls.append(call), **dates)
    assert calls == [(0, 2500), (1000, 2500), (2000, 2500), (2500, 2500)]


@pytest.mark.parametrize(("symbol", "frequency", "count"), [("BTCUSDT", "8h", 273), ("ETHUSDT", "4h", 546)])
def test_funding_follows_symbol_schedule_and_is_cached(bybit, symbol, frequency, count):
    index = make_index("2024-01-01", count, frequency)
    expected = pd.Series(compute_funding_rates(index.as_unit("ms").asi8), index, name="funding")
    for _ in range(2):
        bybit.requests.clear()
        rates = fetch_funding(symbol, since="2024-01-01", until="2024-04-01")
        pd.testing.assert_series_equal(rates, expected, check_exact=True, check_freq=False)
    assert not bybit.requests


def test_funding_defaults_to_range_from_listing_to_now(bybit):
    bybit.now = convert_to_milliseconds("2020-04-01 09:00")
    assert fetch_funding("BTCUSD", category="inverse").index.equals(make_index("2020-01-01", 275, "8h"))


def test_funding_for_spot_category_raises():
    with pytest.raises(ValueError, match="spot markets have no funding"):
        fetch_funding("BTCUSDT", category="spot")
