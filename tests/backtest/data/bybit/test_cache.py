import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from backtest.data.bybit import BybitError, EmptyRange, fetch_bars, fetch_funding
from tests.support.bybit import (
    HOUR,
    Market,
    compute_candles,
    convert_to_milliseconds,
    make_http_fault,
    make_row_fault,
    run_server,
)

START = convert_to_milliseconds("2024-01-01")


def fetch_and_check(first, stop, **arguments):
    """Fetch the hourly bars of 2024 numbered `first` to `stop`, and check them against the server's."""
    edges = START + HOUR * np.arange(first, stop + 1)
    since, until = pd.to_datetime(edges[[0, -1]], unit="ms")
    bars = fetch_bars("BTCUSDT", "1h", since=since, until=until, **arguments)
    np.testing.assert_array_equal(bars.index.as_unit("ms").asi8, edges[:-1])
    np.testing.assert_array_equal(bars, compute_candles(("linear", "BTCUSDT"), edges[:-1], edges[1:]))


def pop_requested_ranges(bybit):
    """Return and clear the requested time ranges, as bar numbers."""
    queries, bybit.requests = bybit.requests, []
    return [
        ((int(query["start"]) - START) / HOUR, (int(query["end"]) + 1 - START) / HOUR) for query in queries
    ]


def list_pages(directory):
    return sorted(directory.rglob("*.page"))


def test_only_uncached_ranges_are_requested(bybit):
    fetch_and_check(100, 200)
    fetch_and_check(300, 400)
    fetch_and_check(120, 180)
    assert pop_requested_ranges(bybit) == [(100, 200), (300, 400)]
    fetch_and_check(0, 500)
    assert pop_requested_ranges(bybit) == [(400, 500), (200, 300), (0, 100)]
    fetch_and_check(0, 500)
    assert pop_requested_ranges(bybit) == []


def test_overlapping_ranges_download_each_bar_once(bybit):
    rng, expected_hours, sent_rows = np.random.default_rng(0), set(), []
    bybit.script = [make_row_fault(lambda rows: sent_rows.extend(rows) or rows)] * 200
    for first, length in zip(rng.integers(0, 4000, 30), rng.integers(1, 400, 30), strict=True):
        fetch_and_check(first, first + length)
        expected_hours |= set(range(first, first + length))
    assert len(sent_rows) == len(expected_hours)


def test_empty_range_before_listing_is_cached(bybit):
    first = fetch_bars("BTCUSDT", "1d", since="2019-01-01", until="2020-02-01")
    bybit.requests.clear()
    assert fetch_bars("BTCUSDT", "1d", since="2019-01-01", until="2020-02-01").equals(first)
    with pytest.raises(EmptyRange):
        fetch_bars("BTCUSDT", "1d", since="2019-03-01", until="2019-04-01")
    assert not bybit.requests


def test_cached_fetch_without_until_requests_only_server_time(bybit):
    first = fetch_bars("BTCUSDT", "1d", last=10)
    bybit.requests.clear()
    assert fetch_bars("BTCUSDT", "1d", last=10).equals(first)
    assert [query["limit"] for query in bybit.requests] == ["1"]


def test_just_closed_bar_is_requested_again(bybit):
    bybit.now = START + 10 * HOUR + 100
    fetch_and_check(0, 10)
    bybit.now += 60_000
    fetch_and_check(0, 10)
    assert pop_requested_ranges(bybit) == [(0, 10), (9, 10)]


def test_late_bar_is_not_cached_as_missing(bybit):
    bybit.now = START + 10 * HOUR + 60_000
    bybit.markets["linear", "BTCUSDT"] = Market(gaps=(("2024-01-01 09:00", "2024-01-02"),))
    assert len(fetch_bars("BTCUSDT", "1h", since="2024-01-01")) == 9
    bybit.markets["linear", "BTCUSDT"] = Market()
    fetch_and_check(0, 10)


def test_late_funding_rate_is_not_cached_as_missing(bybit):
    bybit.now = START + 16 * HOUR + 60_000
    bybit.script = [None, make_row_fault(lambda rows: rows[1:])]
    assert fetch_funding("BTCUSDT", since="2024-01-01").index.hour.tolist() == [0, 8]
    assert fetch_funding("BTCUSDT", since="2024-01-01").index.hour.tolist() == [0, 8, 16]


def test_failed_download_keeps_cached_pages(bybit):
    bybit.script = [None, None, make_http_fault(403)]
    with pytest.raises(BybitError):
        fetch_and_check(0, 2500)
    pop_requested_ranges(bybit)
    fetch_and_check(0, 2500)
    assert pop_requested_ranges(bybit) == [(0, 500)]


EMPTY_RESPONSE = make_row_fault(lambda rows: [])


@pytest.mark.parametrize("empty_count", [1, 2, 6, 7, 50])
@pytest.mark.parametrize(("cached", "valid_count"), [(None, 1), ((0, 100), 0), ((2400, 2500), 0)])
def test_empty_responses_do_not_truncate_candles(bybit, empty_count, cached, valid_count):
    if cached:
        fetch_and_check(*cached)
    bybit.script = [None] * valid_count + [EMPTY_RESPONSE] * empty_count
    if empty_count > 6:
        with pytest.raises(BybitError, match="sent no rows of BTCUSDT"):
            fetch_and_check(0, 2500)
        bybit.script = []
    fetch_and_check(0, 2500)


def test_empty_responses_are_not_cached_when_no_row_is_known(bybit):
    bybit.script = [EMPTY_RESPONSE] * 4
    with pytest.raises(EmptyRange):
        fetch_and_check(0, 10)
    fetch_and_check(0, 10)


def test_empty_responses_do_not_truncate_funding(bybit):
    bybit.script = [None, EMPTY_RESPONSE, EMPTY_RESPONSE, EMPTY_RESPONSE]
    assert len(fetch_funding("BTCUSDT", since="2024-01-01", until="2025-01-01")) == 3 * 366


@pytest.mark.parametrize("transform", [lambda rows: rows[1:], lambda rows: rows[:5] + rows[6:]])
def test_funding_page_with_missing_rows_is_not_cached(bybit, transform):
    bybit.script = [make_row_fault(transform)]
    with pytest.raises(BybitError, match="omitted rows of BTCUSDT"):
        fetch_funding("BTCUSDT", since="2024-01-01", until="2024-02-01")
    assert len(fetch_funding("BTCUSDT", since="2024-01-01", until="2024-02-01")) == 3 * 31


def test_version_1_cache_keeps_its_rows_and_loses_unverified_empty_ranges(bybit, tmp_path):
    fetch_and_check(100, 200)
    (page,) = list_pages(tmp_path)
    rows, truncated = page.read_bytes()[4:], page.with_name(f"{START}_{START + 200 * HOUR}.page")
    checksum = zlib.crc32("/".join(truncated.parts[-3:]).encode() + rows)
    truncated.write_bytes(checksum.to_bytes(4, "little") + rows)
    page.unlink()
    Path(f"{page.parent}.verified").unlink()
    pop_requested_ranges(bybit)
    fetch_and_check(0, 200)
    assert pop_requested_ranges(bybit) == [(0, 100)]


def test_interrupted_download_keeps_cached_pages(bybit):
    def raise_interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch_and_check(0, 1500, progress=raise_interrupt)
    fetch_and_check(0, 1500)
    assert pop_requested_ranges(bybit) == [(0, 1500), (0, 500)]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-48],
        lambda content: bytes(len(content)),
        lambda content: content[:20] + bytes([content[20] ^ 1]) + content[21:],
    ],
)
def test_only_corrupt_page_is_downloaded_again(bybit, tmp_path, corrupt):
    fetch_and_check(0, 2100)
    pop_requested_ranges(bybit)
    middle = list_pages(tmp_path)[1]
    middle.write_bytes(corrupt(middle.read_bytes()))
    fetch_and_check(0, 2100)
    assert pop_requested_ranges(bybit) == [(100, 1100)]


def test_renamed_page_is_treated_as_corrupt(tmp_path):
    fetch_and_check(0, 10)
    (page,) = list_pages(tmp_path)
    page.rename(page.with_name(f"{START}_{START + 20 * HOUR}.page"))
    fetch_and_check(0, 20)


def test_files_left_by_killed_writer_are_removed(bybit, tmp_path):
    fetch_and_check(0, 10)
    (old,) = list_pages(tmp_path)
    content = old.read_bytes()
    fetch_and_check(0, 20)
    old.write_bytes(content)
    old.with_name("partial").write_bytes(content[:30])
    fetch_and_check(0, 30)
    assert pop_requested_ranges(bybit) == [(0, 10), (10, 20), (20, 30)]
    assert len(list(old.parent.iterdir())) == 1


def test_page_file_matches_documented_format(tmp_path):
    fetch_and_check(0, 2)
    (page,) = list_pages(tmp_path)
    version, host, *parts = page.relative_to(tmp_path / "cache").parts
    assert (version, parts) == ("v1", ["linear-BTCUSDT-60", "1704067200000_1704074400000.page"])
    content = page.read_bytes()
    assert int.from_bytes(content[:4], "little") == zlib.crc32(
        "/".join([host, *parts]).encode() + content[4:]
    )
    assert np.frombuffer(content[4:], "<f8").reshape(2, 6)[:, 0].tolist() == [START, START + HOUR]


def test_disk_io_is_proportional_to_requested_bars(tmp_path, monkeypatch):
    byte_counts, read, write = [], Path.read_bytes, Path.write_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: byte_counts.append(path.stat().st_size) or read(path)
    )
    monkeypatch.setattr(
        Path, "write_bytes", lambda path, data: byte_counts.append(len(data)) or write(path, data)
    )
    fetch_and_check(0, 10_000)
    assert 10_000 * 48 < sum(byte_counts) < 10_000 * 48 * 2.1
    byte_counts.clear()
    fetch_and_check(9_999, 10_001)
    assert sum(byte_counts) < 1000 * 48 * 2.1


def test_small_updates_are_merged_into_one_page(tmp_path):
    for half_width in range(1, 8):
        fetch_and_check(-half_width, half_width)
    assert len(list_pages(tmp_path)) == 1


def test_hosts_categories_and_intervals_have_separate_directories(bybit, tmp_path):
    fetch_and_check(0, 5)
    with run_server(tmp_path / "cache") as testnet:
        fetch_and_check(0, 5)
        assert pop_requested_ranges(testnet) == [(0, 5)]
    bybit.markets = dict.fromkeys([("spot", "BTCUSDT"), ("linear", "BTCUSDT")], Market("2025-01-01"))
    for category, interval in [("spot", "1m"), ("linear", "1m"), ("linear", "1M")]:
        fetch_bars("BTCUSDT", interval, category=category, last=1)
    assert len({str(page.parent).lower() for page in list_pages(tmp_path)}) == 5


@pytest.mark.parametrize("symbol", ["A/../../B", "..", "A\\B:C*", "币USDT", "A&LIMIT=1"])
def test_special_characters_in_symbol_are_escaped(bybit, tmp_path, symbol):
    bybit.markets["linear", symbol] = Market()
    assert len(fetch_bars(symbol, "1d", last=2)) == 2
    (page,) = list_pages(tmp_path)
    assert page.parents[3] == tmp_path / "cache"
    assert not set(page.parent.name) & set("\\:*")


def test_unusable_cache_directory_error_names_environment_variable(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(OSError, match="set BYBIT_CACHE"):
        fetch_and_check(0, 5)


def test_lock_is_acquired_after_holding_process_is_killed(bybit):
    code = """
import sys
from backtest.data.bybit import fetch_bars
assert "jax" not in sys.modules
fetch_bars("BTCUSDT", "1h", since="2024-01-01", until="2024-04-14 04:00")
"""
    stalled, release, checked = threading.Event(), threading.Event(), threading.Event()
    bybit.script = [None, lambda handler, body: (stalled.set(), release.wait(60))]
    second = threading.Thread(target=lambda: (fetch_and_check(0, 2500), checked.set()), daemon=True)
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[4]) as first:
        try:
            assert stalled.wait(60)
            second.start()
            assert not checked.wait(0.3)
            assert pop_requested_ranges(bybit) == [(0, 2500), (0, 1500)]
        finally:
            first.kill()
            release.set()
    assert checked.wait(60)
    assert pop_requested_ranges(bybit) == [(0, 1500), (0, 500)]
