import json
import socket
import threading

import pytest

from backtest.data.bybit import BybitError, client, fetch_bars
from tests.support.bybit import (
    drop_connection,
    make_api_fault,
    make_http_fault,
    make_row_fault,
    truncate_body,
)


def fetch_january():
    return fetch_bars("BTCUSDT", "1d", since="2024-01-01", until="2024-02-01")


def get_backoffs(bybit):
    return [seconds for seconds in bybit.sleep_durations if seconds > client.REQUEST_SPACING_SECONDS]


TRANSIENT_FAULTS = {
    "closed the connection": drop_connection,
    "IncompleteRead": truncate_body,
    "HTTP 429": make_http_fault(429),
    "HTTP 503": make_http_fault(503, headers={"Retry-After": "soon"}),
    "not JSON": make_http_fault(200),
    "not a response of Bybit": make_http_fault(200, '{"retCode": 0, "result": {}, "time": 1}'),
    "code 10000": make_api_fault(10000),
    "code 10016": make_api_fault(10016),
    "rate-limiting": make_api_fault(10006),
    "code 429": make_api_fault(429),
    "code 10018": make_api_fault(10018),
}


@pytest.mark.parametrize("message", TRANSIENT_FAULTS)
def test_transient_error_is_retried_with_backoff_up_to_limit(bybit, message):
    bybit.script = [TRANSIENT_FAULTS[message]] * 11
    with pytest.raises(BybitError, match=f"{message}.*failed after 6 attempts"):
        fetch_january()
    assert len(bybit.requests) == 6
    assert get_backoffs(bybit)[-3:] == [2, 4, 8]
    assert len(fetch_january()) == 31


def test_all_transient_errors_share_one_retry_budget(bybit):
    bybit.script = [drop_connection, make_http_fault(503), make_api_fault(10006)] * 2
    with pytest.raises(BybitError, match="6 attempts"):
        fetch_january()


@pytest.mark.parametrize(("reset_delay", "seconds"), [(3500, 3.5), (None, 2), (10**9, 60)])
def test_rate_limit_sleeps_until_reset_time(bybit, reset_delay, seconds):
    bybit.script = [
        make_api_fault(
            10006, headers=reset_delay and {"X-Bapi-Limit-Reset-Timestamp": bybit.now + reset_delay}
        )
    ]
    assert len(fetch_january()) == 31
    assert get_backoffs(bybit) == [seconds]


def test_retry_after_header_sets_sleep_duration(bybit):
    bybit.script = [make_http_fault(429, headers={"Retry-After": 7})]
    fetch_january()
    assert get_backoffs(bybit) == [7]


def test_request_rate_is_below_ban_threshold(bybit, monkeypatch):
    monkeypatch.setattr(client, "monotonic", lambda: sum(bybit.sleep_durations))
    bybit.max_page_size = 5
    fetch_january()
    assert len(bybit.requests) == 7
    assert sum(bybit.sleep_durations) > 6 * 5 / 600


def test_request_times_out_when_server_does_not_respond(bybit, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.02)
    release = threading.Event()
    bybit.script = [lambda handler, body: release.wait(10)] * 6
    with pytest.raises(BybitError, match="timed out"):
        fetch_january()
    release.set()


def test_refused_connection_raises_bybit_error(monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("BYBIT_URL", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        with pytest.raises(BybitError, match=r"is unreachable.*refused"):
            fetch_january()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (make_http_fault(403), "US or mainland China.*600 requests in 5 seconds"),
        (make_http_fault(404), "HTTP 404.*BYBIT_URL"),
        (make_http_fault(302, headers={"Location": "/v5/market/kline"}), "HTTP 302"),
        (make_api_fault(10009), "does not serve this region"),
        (make_api_fault(10024), "does not serve this region"),
        (make_api_fault(12345, "Something new"), "Something new.*12345"),
    ],
)
def test_permanent_error_is_reported_without_retry(bybit, fault, message):
    bybit.script = [fault]
    with pytest.raises(BybitError, match=message):
        fetch_january()
    assert len(bybit.requests) == 1


def test_unknown_symbol_raises_value_error_without_retry(bybit):
    with pytest.raises(ValueError, match=r"linear symbol 'NOPE'.*Not supported symbols"):
        fetch_bars("nope", "1h")
    assert len(bybit.requests) == 1


def make_field_fault(index, text):
    return make_row_fault(lambda rows: [[*rows[0][:index], text, *rows[0][index + 1 :]], *rows[1:]])


def send_other_symbol(handler, body):
    handler.send_text(200, json.dumps(body).replace("BTCUSDT", "ETHUSDT"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (make_field_fault(4, ""), "malformed rows"),
        (make_row_fault(lambda rows: [row[:3] for row in rows]), "malformed rows"),
        (make_field_fault(4, "inf"), "invalid row"),
        (make_field_fault(3, "0"), "invalid row"),
        (make_field_fault(5, "-1"), "invalid row"),
        (make_field_fault(0, "1706659200001"), "invalid row"),
        (make_field_fault(0, "1704067200000"), "two different rows of BTCUSDT at 2024-01-01"),
        (make_row_fault(lambda rows: [["1735689600000", *rows[0][1:]]]), "no progress"),
        (make_row_fault(lambda rows: rows[-10:]), "omitted rows of BTCUSDT"),
        (make_row_fault(lambda rows: rows[:5] + rows[9:]), "omitted rows of BTCUSDT"),
        (send_other_symbol, "'ETHUSDT', expected 'BTCUSDT'"),
    ],
)
def test_invalid_page_raises_and_is_not_cached(bybit, tmp_path, fault, message):
    bybit.script = [fault]
    with pytest.raises(BybitError, match=message):
        fetch_january()
    assert not list(tmp_path.rglob("*.page"))


@pytest.mark.parametrize("transform", [lambda rows: [], lambda rows: rows[::-1] + rows[:3]])
def test_empty_duplicate_or_unsorted_rows_give_correct_bars(bybit, transform):
    bybit.script = [make_row_fault(transform)]
    assert fetch_january().index.day.tolist() == list(range(1, 32))


@pytest.mark.parametrize("url", ["not a URL", "127.0.0.1", "ftp://127.0.0.1", "http://", "http://[1"])
def test_invalid_url_error_names_environment_variable(monkeypatch, url):
    monkeypatch.setenv("BYBIT_URL", url)
    with pytest.raises(ValueError, match="BYBIT_URL must be an HTTP"):
        client.Client()
