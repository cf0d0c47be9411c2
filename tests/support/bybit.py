"""A real HTTP server on loopback that mocks Bybit's v5 market endpoints, following their documentation.

    with run_server(tmp_path / "cache") as bybit:      # or the fixture `bybit`
        bybit.script = [None, make_http_fault(403)]    # the first request succeeds, the second fails
        fetch_bars("BTCUSDT", "1h", last=5000)
        bybit.requests, bybit.sleep_durations

It shares no code with the client: its calendar is pandas'.
"""

import json
import os
import threading
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pandas as pd
import pytest

# Outside `run_server` the client has no valid URL, in this process or its children, so it opens no socket.
os.environ["BYBIT_URL"] = "tests must use tests.support.bybit.run_server"

HOUR = 3_600_000
FREQUENCIES = {str(n): f"{n}min" for n in (1, 3, 5, 15, 30, 60, 120, 240, 360, 720)}
FREQUENCIES |= {"D": "D", "W": "W-MON", "M": "MS"}


def convert_to_milliseconds(time):
    return pd.Timestamp(time).value // 10**6


@dataclass(frozen=True)
class Market:
    """One symbol's history. `gaps` are (start, stop) time ranges in which no candle opens."""

    listed: str = "2020-01-01"
    funding_hours: int = 8
    gaps: tuple = ()


class MockBybit:
    """The state of the mock server. A test may change any attribute.

    Attributes:
        now: The server's time in milliseconds, which does not advance.
        markets: The `Market` of each (category, symbol).
        script: For each upcoming request, a fault from this module, or None for a correct response.
        max_page_size: The maximum number of candles in a response.
        requests: The query of each request so far, with its "path".
        sleep_durations: The seconds of each of the client's sleeps, which are recorded and skipped.
    """

    def __init__(self):
        self.now = convert_to_milliseconds("2025-06-18 12:34:56")
        self.markets = {
            ("linear", "BTCUSDT"): Market(),
            ("spot", "BTCUSDT"): Market(),
            ("inverse", "BTCUSD"): Market(),
            ("linear", "ETHUSDT"): Market("2021-03-15", funding_hours=4),
        }
        self.max_page_size = 1000
        self.script, self.requests, self.sleep_durations = [], [], []
        self.url = None

    def build_response(self, query):
        key = query.get("category", "linear"), query.get("symbol")
        if key not in self.markets:
            return self.build_body(10001, "Not supported symbols")
        if query["path"] == "/v5/market/kline":
            return self._build_candle_response(key, query)
        if key[0] == "spot" or ("startTime" in query and "endTime" not in query):
            return self.build_body(10001, "params error")
        market = self.markets[key]
        times = np.arange(convert_to_milliseconds(market.listed), self.now + 1, market.funding_hours * HOUR)
        times = times[
            (times >= int(query.get("startTime", 0))) & (times <= int(query.get("endTime", self.now)))
        ]
        times = times[::-1][: min(int(query.get("limit", 200)), 200)]
        rows = [
            {"symbol": key[1], "fundingRate": str(rate), "fundingRateTimestamp": str(time)}
            for time, rate in zip(times.tolist(), compute_funding_rates(times).tolist(), strict=True)
        ]
        return self.build_body(0, "OK", category=key[0], list=rows)

    def _build_candle_response(self, key, query):
        if query.get("interval") not in FREQUENCIES:
            return self.build_body(10001, "Invalid period!")
        market, limit = self.markets[key], min(int(query.get("limit", 200)), self.max_page_size)
        edges = _get_candle_edges(market.listed, FREQUENCIES[query["interval"]], self.now // (24 * HOUR))
        start = max(int(query.get("start", 0)), convert_to_milliseconds(market.listed))
        end = min(int(query.get("end", self.now)), self.now)
        # Both ends are inclusive, and a start inside a candle includes that candle.
        first, stop = np.searchsorted(edges, [start, end], side="right")
        opens, closes = (
            (edges[first - 1 : stop], edges[first : stop + 1]) if start <= end else (edges[:0],) * 2
        )
        for gap_start, gap_stop in market.gaps:
            traded = (opens < convert_to_milliseconds(gap_start)) | (
                opens >= convert_to_milliseconds(gap_stop)
            )
            opens, closes = opens[traded], closes[traded]
        page = slice(limit) if "start" in query and "end" not in query else slice(-limit, None)
        values = compute_candles(key, opens[page], np.minimum(closes[page], self.now))
        rows = [
            [str(time), *map(str, row), str(row[3] * row[4])]
            for time, row in zip(opens[page].tolist(), values.tolist(), strict=True)
        ]
        return self.build_body(0, "OK", category=key[0], symbol=key[1], list=rows[::-1])

    def build_body(self, code, message, **result):
        return {"retCode": code, "retMsg": message, "result": result, "retExtInfo": {}, "time": self.now}


@lru_cache(8)
def _get_candle_edges(listed, frequency, today):
    first = pd.Timestamp(listed).normalize() - pd.Timedelta(days=32)
    return pd.date_range(first, pd.Timestamp(today + 33, unit="D"), freq=frequency, unit="ms").asi8


@lru_cache
def _generate_hourly_walk(key):
    hours = np.arange(
        convert_to_milliseconds("2019-01-01"), convert_to_milliseconds("2035-01-01"), HOUR, dtype=float
    )
    steps = np.random.default_rng(zlib.crc32(key[1].encode())).normal(3e-5, 0.006, len(hours))
    return hours, np.log(7001 if key[0] == "spot" else 7000) + np.cumsum(steps)


def _compute_noise(times, salt):
    """Return values in [0, 1) that depend only on the time, so that any two requests agree."""
    return (times // 1000 % 1_000_003 + salt) ** 2 * 7919 % 100_003 / 100_003


def compute_candles(key, opens, closes):
    """Return the open, high, low, close and volume of a market between each pair of times."""
    first, last = (
        np.exp(np.interp(t, *_generate_hourly_walk(key)) + 1e-3 * _compute_noise(t, 0))
        for t in (opens, closes)
    )
    hours = (closes - opens) / HOUR
    high = np.maximum(first, last) * np.exp(0.004 * np.sqrt(hours) * _compute_noise(opens, 1))
    low = np.minimum(first, last) / np.exp(0.004 * np.sqrt(hours) * _compute_noise(opens, 2))
    return np.column_stack([first, high, low, last, 2000 * hours * (0.2 + _compute_noise(opens, 3))]).round(2)


def compute_funding_rates(times):
    return (4e-4 * _compute_noise(times, 4) - 1e-4).round(8)


def make_http_fault(status, text="<html>No</html>", headers=None):
    """Return a fault that responds with this status and body."""
    return lambda handler, body: handler.send_text(status, text, headers)


def make_api_fault(code, message="Refused", headers=None):
    """Return a fault that responds with a Bybit error code inside an HTTP 200."""
    return lambda handler, body: handler.send_text(
        200, json.dumps(handler.bybit.build_body(code, message)), headers
    )


def make_row_fault(transform):
    """Return a fault that replaces the response's rows, which are newest first, with `transform(rows)`."""

    def send_response(handler, body):
        body["result"]["list"] = transform(body["result"]["list"])
        handler.send_text(200, json.dumps(body))

    return send_response


def drop_connection(handler, body):
    """Close the connection without a response. This is a fault."""
    handler.close_connection = True


def truncate_body(handler, body):
    """Close the connection halfway through the body. This is a fault."""
    text = json.dumps(body)
    handler.send_text(200, text[: len(text) // 2], {"Content-Length": len(text)})
    handler.close_connection = True


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def bybit(self):
        return self.server.bybit

    def do_GET(self):
        url = urlsplit(self.path)
        query = {"path": url.path, **dict(parse_qsl(url.query))}
        self.bybit.requests.append(query)
        if url.path not in ("/v5/market/kline", "/v5/market/funding/history"):
            self.send_text(404, "Not Found")
        elif self.bybit.script and (fault := self.bybit.script.pop(0)):
            fault(self, self.bybit.build_response(query))
        else:
            self.send_text(200, json.dumps(self.bybit.build_response(query)))

    def send_text(self, status, text, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(text.encode())} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@contextmanager
def run_server(cache_directory):
    """Run a mock server, set `BYBIT_URL` and `BYBIT_CACHE`, and disable the client's sleeps."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.bybit = state = MockBybit()
        state.url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "BYBIT_URL": state.url,
            "BYBIT_CACHE": cache_directory,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, str(value))
        patch.setattr("backtest.data.bybit.client.sleep", state.sleep_durations.append)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()


@pytest.fixture
def bybit(tmp_path):
    with run_server(tmp_path / "bybit-cache") as server:
        yield server
