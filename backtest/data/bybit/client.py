"""Bybit's v5 market API: the HTTP client, the candle intervals, and the candle and funding endpoints.

Times are milliseconds since 1970, in UTC.
"""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any, ClassVar
from urllib.parse import urlsplit

import numpy as np
import requests
from numpy.typing import ArrayLike
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
DEFAULT_URL = "https://api.bybit.com"
TIMEOUT = (10.0, 30.0)  # Seconds to connect, and to read.
REQUEST_SPACING_SECONDS = 0.025  # A third of the 600 requests in 5 s at which an IP address is banned.
_MAX_WAIT_SECONDS = 60.0
# Not mounted on the session: Bybit reports most errors inside an HTTP 200, where an adapter cannot see them,
# and all kinds of error should share one retry budget.
_RETRY = Retry(total=5, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504, *range(520, 525)))
_INVALID_PARAMETER_CODE = 10001
_RATE_LIMIT_CODES = (429, 10006, 10018, 10429)
_SERVER_ERROR_CODES = (10000, 10016, 170001, 170007, 170032)  # The last three are the spot service's.
_REGION_BLOCKED_CODES = (10009, 10024)


class BybitError(OSError):
    """Bybit was unreachable, rejected a request, or sent invalid data."""


class _TransientError(Exception):
    """An error that a retry may resolve, after at least `wait_seconds`."""

    def __init__(self, message: str, wait_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class Client:
    """A rate-limited HTTP session, with retries, to the host in the environment variable `BYBIT_URL`."""

    def __init__(self) -> None:
        self.url = (os.environ.get("BYBIT_URL") or DEFAULT_URL).strip().rstrip("/")
        try:
            self.url = str(requests.Request("GET", self.url).prepare().url).rstrip("/")
            parts = urlsplit(self.url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or parts.query or parts.fragment:
            raise ValueError(f"BYBIT_URL must be an HTTP(S) URL such as {DEFAULT_URL}, got {self.url!r}")
        self.host = parts.netloc.rpartition("@")[2]
        self.session = requests.Session()
        self._next_request_time = 0.0

    def request_rows(self, path: str, query: dict[str, Any], expects_rows: bool = False) -> tuple[list, int]:
        """Return the rows of a response and the server's time. `expects_rows` retries an empty response."""
        retry = _RETRY
        while True:
            try:
                rows, server_time = self._parse_response(self._send_request(path, query), query)
                if expects_rows and not rows:
                    raise _TransientError(f"sent no rows of {query['symbol']} for a range that has rows")
                return rows, server_time
            except _TransientError as error:
                try:
                    retry = retry.increment()
                except MaxRetryError:
                    raise BybitError(
                        f"{self.host} {error}; failed after {len(retry.history) + 1} attempts. Check the "
                        "connection and BYBIT_URL, or retry later: the downloaded rows are cached"
                    ) from error
                sleep(min(max(error.wait_seconds, retry.get_backoff_time()), _MAX_WAIT_SECONDS))

    def _send_request(self, path: str, query: dict[str, Any]) -> requests.Response:
        if (delay := self._next_request_time - monotonic()) > 0:
            sleep(delay)
        self._next_request_time = monotonic() + REQUEST_SPACING_SECONDS
        try:
            # Following a redirect would cache another host's prices under this host's name.
            return self.session.get(self.url + path, params=query, timeout=TIMEOUT, allow_redirects=False)
        except requests.Timeout as error:
            raise _TransientError("timed out") from error
        except requests.RequestException as error:
            root: BaseException = error  # Without the wrappers that requests and urllib3 add.
            while isinstance(cause := root.__cause__ or root.__context__, Exception):
                root = cause
            raise _TransientError(f"is unreachable, or closed the connection ({root})") from error

    def _parse_response(self, response: requests.Response, query: dict[str, Any]) -> tuple[list, int]:
        self._check_status(response)
        try:
            body = response.json()
        except ValueError as error:
            raise _TransientError(f"sent a response that is not JSON ({response.content[:60]!r})") from error
        match body:
            case {"retCode": 0, "result": {"list": list(rows)} as result, "time": int(server_time)}:
                if result.get("symbol", query["symbol"]) != query["symbol"]:
                    raise BybitError(f"{self.host} sent {result['symbol']!r}, expected {query['symbol']!r}")
                return rows, server_time
            case {"retCode": int(code)} if code:
                detail = f"{str(body.get('retMsg'))[:200]!r}, code {code}"
            case _:
                raise _TransientError("sent JSON that is not a response of Bybit's v5 API")
        if code == _INVALID_PARAMETER_CODE:
            raise ValueError(
                f"Bybit rejected the {query['category']} symbol {query['symbol']!r} ({detail}); "
                "check category, and use Bybit's symbol format, such as BTCUSDT"
            )
        if code in _RATE_LIMIT_CODES:
            wait_seconds = 2.0
            with suppress(KeyError, TypeError, ValueError):  # By the server's clock, since ours may be wrong.
                reset_time = int(response.headers["X-Bapi-Limit-Reset-Timestamp"])
                wait_seconds = (reset_time - int(body["time"])) / 1000
            raise _TransientError(f"is rate-limiting requests ({detail})", wait_seconds)
        if code in _SERVER_ERROR_CODES:
            raise _TransientError(f"reported a server error ({detail})")
        reason = "does not serve this region" if code in _REGION_BLOCKED_CODES else "rejected the request"
        raise BybitError(f"{self.host} {reason} ({detail})")

    def _check_status(self, response: requests.Response) -> None:
        if (status := response.status_code) == 403:
            raise BybitError(
                f"{self.host} rejected the request (HTTP 403). This IP address is in a region that Bybit "
                "blocks, such as the US or mainland China, or it sent over 600 requests in 5 seconds and is "
                "banned for at least 10 minutes. Wait, set BYBIT_URL to your region's host, or use a file"
            )
        if _RETRY.is_retry("GET", status):
            wait_seconds = 0.0
            with suppress(InvalidHeader):
                wait_seconds = _RETRY.parse_retry_after(response.headers.get("Retry-After", "0"))
            raise _TransientError(f"returned HTTP {status}", wait_seconds)
        if status != 200:
            raise BybitError(f"{self.host} returned HTTP {status}; check that BYBIT_URL is Bybit's API")


@dataclass(frozen=True)
class Interval:
    """Candles of a fixed `length`, numbered from the one that opens at `origin`. `code` is the API's name."""

    code: str
    length: int
    origin: int = 0

    def convert_to_numbers(self, times: ArrayLike) -> np.ndarray:
        """Return the number of the candle that contains each time."""
        return (np.asarray(times, np.int64) - self.origin) // self.length

    def convert_to_open_times(self, numbers: ArrayLike) -> np.ndarray:
        """Return the open time of each numbered candle."""
        return np.asarray(numbers, np.int64) * self.length + self.origin

    def get_open(self, time: int) -> int:
        """Return the last open time at or before `time`."""
        return int(self.convert_to_open_times(self.convert_to_numbers(time)))

    def get_next_open(self, time: int) -> int:
        """Return the first open time after `time`."""
        return int(self.convert_to_open_times(self.convert_to_numbers(time) + 1))


class _MonthInterval(Interval):
    """Calendar months, whose `length` is only approximate."""

    def convert_to_numbers(self, times: ArrayLike) -> np.ndarray:
        return np.asarray(times, np.int64).astype("datetime64[ms]").astype("datetime64[M]").astype(np.int64)

    def convert_to_open_times(self, numbers: ArrayLike) -> np.ndarray:
        return np.asarray(numbers, np.int64).astype("datetime64[M]").astype("datetime64[ms]").astype(np.int64)


_INTERVALS = {
    **{f"{minutes}m": Interval(str(minutes), minutes * MINUTE) for minutes in (1, 3, 5, 15, 30)},
    **{f"{hours}h": Interval(str(60 * hours), hours * HOUR) for hours in (1, 2, 4, 6, 12)},
    "1d": Interval("D", DAY),
    "1w": Interval("W", 7 * DAY, origin=4 * DAY),  # 1970 began on a Thursday; weeks open on Mondays.
    "1M": _MonthInterval("M", 30 * DAY),
}


def get_interval(name: str) -> Interval:
    """Return the interval called `name`, such as "4h". Raises `ValueError` if Bybit has no such interval."""
    # Only the case of "m" distinguishes a minute from a month, so that letter is not lowercased.
    if interval := _INTERVALS.get(str(name).strip().translate(str.maketrans("HDW", "hdw"))):
        return interval
    names = " ".join(_INTERVALS)
    raise ValueError(f"interval must be one of {names} (1m is a minute, 1M a month), got {name!r}")


@dataclass(frozen=True)
class Feed(ABC):
    """One symbol's history at one endpoint. Each row is float64: a time, then the values of `columns`."""

    path: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]
    page_size: ClassVar[int]

    category: str
    symbol: str
    interval: Interval

    @property
    def spacing(self) -> int:
        """The typical time between rows."""
        return self.interval.length

    def fetch_server_time(self, client: Client) -> int:
        """Return the server's time, which alone determines whether a candle has closed."""
        return client.request_rows(self.path, self._build_query(1))[1]

    def fetch_latest_rows(
        self, client: Client, start: int, stop: int, count: int, expects_rows: bool = False
    ) -> tuple[np.ndarray, int]:
        """Return about `count` of the last rows before `stop`, oldest first, and the server's time.

        The rows may include some before `start`, and an unfinished one. With `expects_rows`, an empty
        response is retried, and raises `BybitError` if it persists.
        """
        rows, now = self._fetch_rows(client, start, stop, count, expects_rows)
        # A gap is cached permanently, and that a long range yields its latest candles is observed, not
        # documented. So a second request confirms the longest gap inside the page, and any gap at its end.
        times = rows[:, 0].astype(np.int64).tolist()
        steps = np.diff(self.interval.convert_to_numbers(times))
        gaps = [times[steps.argmax() :][:2]] if len(steps) and steps.max() > 1.5 * steps.min() else []
        if times and self._is_next_row_due(times[-1], stop, now):
            gaps.append([times[-1], stop])
        for gap_start, gap_stop in gaps:
            gap_times = self._fetch_rows(client, gap_start, gap_stop, 1, expects_rows=True)[0][:, 0]
            if ((gap_times > gap_start) & (gap_times < gap_stop)).any():
                raise BybitError(f"{client.host} omitted rows of {self.symbol} from a page; retry later")
        return rows, now

    def _fetch_rows(
        self, client: Client, start: int, stop: int, count: int, expects_rows: bool
    ) -> tuple[np.ndarray, int]:
        """Return the validated rows of one request, sorted and distinct, and the server's time."""
        query = self._build_query(min(count, self.page_size)) | self._build_range_query(start, stop)
        raw_rows, now = client.request_rows(self.path, query, expects_rows)
        try:
            rows = np.array(list(map(self._get_fields, raw_rows)), float)
            rows = rows.reshape(len(raw_rows), 1 + len(self.columns))
        except (KeyError, TypeError, ValueError) as error:
            raise BybitError(f"{client.host} sent malformed rows of {self.symbol}: {error}") from error
        is_valid = np.isfinite(rows).all(axis=1) & self._is_in_range(rows[:, 1:])
        if is_valid.all():
            is_valid = (
                self.interval.convert_to_open_times(self.interval.convert_to_numbers(rows[:, 0]))
                == rows[:, 0]
            )
        if not is_valid.all():
            row = raw_rows[is_valid.argmin()]
            raise BybitError(f"{client.host} sent an invalid row of {self.symbol}: {row}")
        rows = np.unique(rows, axis=0)
        if len(duplicates := rows[1:, 0][np.diff(rows[:, 0]) == 0].astype("datetime64[ms]")):
            raise BybitError(f"{client.host} sent two different rows of {self.symbol} at {duplicates[0]}")
        if len(rows) and rows[0, 0] >= stop:
            raise BybitError(f"{client.host} ignores the time range, so pagination makes no progress")
        return rows, now

    def _build_query(self, limit: int) -> dict[str, Any]:
        return {"category": self.category, "symbol": self.symbol, "limit": limit}

    @abstractmethod
    def _build_range_query(self, start: int, stop: int) -> dict[str, int]: ...

    @abstractmethod
    def _get_fields(self, row: Any) -> list[str]: ...

    @abstractmethod
    def _is_in_range(self, values: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _is_next_row_due(self, row_time: int, stop: int, now: int) -> bool:
        """Return whether the row after `row_time` would be before `stop`, and published by `now`."""


class CandleFeed(Feed):
    """The candles of one symbol and interval, by open time."""

    path = "/v5/market/kline"
    columns = ("open", "high", "low", "close", "volume")
    page_size = 1000

    def _build_query(self, limit: int) -> dict[str, Any]:
        return super()._build_query(limit) | {"interval": self.interval.code}

    def _build_range_query(self, start: int, stop: int) -> dict[str, int]:
        return {"start": start, "end": stop - 1}

    def _get_fields(self, row: Any) -> list[str]:
        return row[:6]

    def _is_in_range(self, values: np.ndarray) -> np.ndarray:
        return (values[:, :4] > 0).all(axis=1) & (values[:, 4] >= 0)

    def _is_next_row_due(self, row_time: int, stop: int, now: int) -> bool:
        return self.interval.get_next_open(row_time) < min(stop, self.interval.get_open(now))


@dataclass(frozen=True)
class FundingFeed(Feed):
    """The funding rates of one perpetual contract, by settlement time."""

    path = "/v5/market/funding/history"
    columns = ("funding",)
    page_size = 200
    spacing = 8 * HOUR

    # Schedules differ by symbol and change over time, so a payment may occur at any millisecond.
    interval: Interval = Interval("funding", 1)

    def _build_range_query(self, start: int, stop: int) -> dict[str, int]:
        # The API documents which rows of an oversized range it returns only for an end time alone.
        return {"endTime": stop - 1}

    def _get_fields(self, row: Any) -> list[str]:
        return [row["fundingRateTimestamp"], row["fundingRate"]]

    def _is_in_range(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values[:, 0]) < 1

    def _is_next_row_due(self, row_time: int, stop: int, now: int) -> bool:
        return row_time + self.spacing < min(stop, now - DAY)
