"""Fetch candles and funding rates as pandas objects, paging backwards through the cache and the API."""

import re
import warnings
from collections.abc import Callable
from datetime import date
from numbers import Integral
from time import time as get_system_time

import numpy as np
import pandas as pd

from backtest.data.bybit.cache import Page, PageCache, open_cache
from backtest.data.bybit.client import DAY, CandleFeed, Client, Feed, FundingFeed, get_interval
from backtest.data.names import INVERSE_COLUMN

TimeLike = str | date | np.datetime64
ProgressCallback = Callable[[int, int], object]
_CATEGORIES = ("spot", "linear", "inverse")
_MAX_SYMBOL_BYTES = 50  # So that the percent-encoded symbol fits in a file name.
# BTCUSD, or a dated BTCUSDH25. Linear contracts are quoted in USDT or USDC.
_INVERSE_SYMBOL = re.compile(r".+USD([FGHJKMNQUVXZ]\d\d)?")
# Cached rows never expire, so the most recent data is returned but not yet cached.
_ROW_FINAL_DELAY = 5_000  # Milliseconds after its close during which a candle may still gain a trade.
_ABSENCE_FINAL_DELAY = DAY  # Until then, a row that is missing at the end may only be late.
_EMPTY_HISTORY_ATTEMPTS = 3  # Before a history with no known row is reported as empty. That is never cached.
_EARLIEST_TIME = 1_514_764_800_000  # 2018, before any of Bybit's data. Used only to estimate progress.


class EmptyRange(ValueError):
    """The symbol exists, but has no rows in the requested time range."""


def fetch_bars(
    symbol: str,
    interval: str,
    *,
    category: str = "linear",
    since: TimeLike | None = None,
    until: TimeLike | None = None,
    last: int | None = None,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Fetch finished candles as a frame of open, high, low, close and volume on ascending UTC open times.

    A gap in Bybit's history is not filled, and gives a warning. The frame of an inverse contract has an extra
    column, `inverse_contract`, which is saved with it and makes runs reject it.

    Args:
        symbol: Bybit's name for the market, such as "BTCUSDT".
        interval: One of 1m 3m 5m 15m 30m 1h 2h 4h 6h 12h 1d 1w 1M. 1m is a minute and 1M a month.
        category: "spot", "linear" or "inverse".
        since: No candle opens before this time; by default, the listing. A time with no zone is in UTC.
        until: No candle closes after this time; by default, now.
        last: The number of candles to fetch, instead of `since`. Fewer are returned if fewer exist.
        progress: Called with (done, total), in candles. The total is an estimate; the last call reaches it.

    Raises:
        ValueError: For an invalid argument or an unknown symbol; as `EmptyRange` if there is no such candle.
        OSError: If the cache cannot be used; as `BybitError` if the download fails.
    """
    if last is not None and (isinstance(last, bool) or not isinstance(last, Integral) or last < 1):
        raise ValueError(f"last must be an integer number of bars, 1 or more, got {last!r}")
    if last is not None and since is not None:
        raise ValueError(f"pass since or last, not both; got {since=} and {last=}")
    feed = CandleFeed(*_parse_market(category, symbol), get_interval(interval))
    bars = _fetch_frame(feed, f"finished {interval} candles", since, until, last and int(last), progress)
    if (missing := np.diff(feed.interval.convert_to_numbers(bars.index.as_unit("ms").asi8)) - 1).any():
        warnings.warn(
            f"Bybit's history of {feed.symbol} is missing {missing.sum()} of the candles in this range; the "
            f"longest gap, of {missing.max()}, follows {bars.index[missing.argmax()]}",
            stacklevel=2,
        )
    # The symbol is checked too, in case the host serves an inverse contract under the default category.
    if category == "inverse" or (category == "linear" and _INVERSE_SYMBOL.fullmatch(feed.symbol)):
        bars[INVERSE_COLUMN] = 1.0
    return bars


def fetch_funding(
    symbol: str,
    *,
    category: str = "linear",
    since: TimeLike | None = None,
    until: TimeLike | None = None,
    progress: ProgressCallback | None = None,
) -> pd.Series:
    """Fetch a perpetual's funding rates as fractions, indexed by settlement time, for `Costs(funding=)`.

    The times are in [`since`, `until`), so the dates passed to `fetch_bars` give every payment during those
    bars. The other arguments and the errors are those of `fetch_bars`.
    """
    if category == "spot":
        raise ValueError("category must be 'linear' or 'inverse', got 'spot': spot markets have no funding")
    feed = FundingFeed(*_parse_market(category, symbol))
    return _fetch_frame(feed, "funding rates", since, until, None, progress)["funding"]


def _parse_market(category: str, symbol: str) -> tuple[str, str]:
    """Validate the category and the symbol, and return them with the symbol in upper case."""
    if category not in _CATEGORIES:
        raise ValueError(f"category must be one of {', '.join(_CATEGORIES)}, got {category!r}")
    name = symbol.strip().upper() if isinstance(symbol, str) else ""
    if not (name.isprintable() and 0 < len(name.encode()) <= _MAX_SYMBOL_BYTES):
        raise ValueError(f"symbol must be a short printable name such as BTCUSDT, got {symbol!r}")
    return category, name


def _parse_milliseconds(name: str, value: TimeLike | None) -> int | None:
    if value is None:
        return None
    # A bare number has no unit, and 01/02/2024 is ambiguous.
    time = isinstance(value, TimeLike) and pd.to_datetime(value, utc=True, format="ISO8601", errors="coerce")
    if not isinstance(time, pd.Timestamp):
        raise ValueError(f"{name} must be a time such as 2024-01-31 or 2024-01-31T16:00, got {value!r}")
    return int(time.as_unit("ms").asm8.astype(np.int64))


def _fetch_frame(
    feed: Feed,
    description: str,
    since: TimeLike | None,
    until: TimeLike | None,
    last: int | None,
    progress: ProgressCallback | None,
) -> pd.DataFrame:
    """Return the finished rows that lie entirely between two times, or the `last` of them, oldest first."""
    start, stop = _parse_milliseconds("since", since), _parse_milliseconds("until", until)
    if start is not None and stop is not None and start >= stop:
        raise ValueError(f"since must be earlier than until, got since={since} and until={until}")
    client = Client()
    with client.session, open_cache(client, feed) as cache:
        if stop is None or stop > 1000 * get_system_time():
            now = feed.fetch_server_time(client)
            stop = now if stop is None else min(stop, now)
        start, stop = feed.interval.get_next_open(max(start or 0, 0) - 1), feed.interval.get_open(stop)
        total = last or max(round((stop - max(start, _EARLIEST_TIME)) / feed.spacing), 1)
        cursor, row_count, chunks, next_row_time = stop, 0, [], None
        while cursor > start and (last is None or row_count < last):
            if progress:
                progress(row_count if last else min((stop - cursor) // feed.spacing, total - 1), total)
            if (page := cache.read_page_before(cursor)) is None:
                page_start = max(start, cache.find_span_before(cursor)[1])
                count = last - row_count if last else feed.page_size
                page = _download_page(client, feed, cache, page_start, cursor, count, next_row_time)
            chunks.append(rows := page.clip_to_range(start, cursor).rows)
            next_row_time = int(rows[0, 0]) if len(rows) else next_row_time
            cursor, row_count = page.start, row_count + len(rows)
    if progress:
        progress(total, total)
    if not row_count:
        raise EmptyRange(
            f"Bybit has no {description} for the {feed.category} symbol {feed.symbol} from "
            f"{since or 'its listing'} to {until or 'now'}; check when it traded, or widen since and until"
        )
    rows = np.concatenate(chunks[::-1])[-last if last else 0 :]
    times = pd.DatetimeIndex(rows[:, 0].astype("datetime64[ms]"), tz="UTC", name="time")
    return pd.DataFrame(rows[:, 1:], times.as_unit("us"), list(feed.columns))


def _download_page(
    client: Client, feed: Feed, cache: PageCache, start: int, stop: int, count: int, next_row_time: int | None
) -> Page:
    """Download the latest page of a range, and cache the part of it that can no longer change.

    `next_row_time` is the time of the first row at or after `stop`, if one has been seen.
    """
    interval = feed.interval
    rows, now = feed.fetch_latest_rows(client, start, stop, count)
    if not len(rows):
        # Bybit sometimes sends an empty list in error, so only a response with rows proves a range empty: one
        # for a wider range, which has a row before `start` or at `next_row_time` and none between.
        wider_stop = stop if next_row_time is None else interval.get_next_open(next_row_time)
        has_rows = next_row_time is not None or cache.has_rows_before(stop)
        for _ in range(1 if has_rows else _EMPTY_HISTORY_ATTEMPTS):
            rows, now = feed.fetch_latest_rows(client, 0, wider_stop, count + 1, expects_rows=has_rows)
            if len(rows):
                break
        else:
            return Page(start, stop, rows)
        rows = rows[rows[:, 0] < stop]
    # A short page proves nothing about earlier times: the host may allow fewer rows than were requested.
    rows_stop = interval.get_next_open(rows[-1, 0]) if len(rows) else 0
    rows_start = int(rows[0, 0]) if len(rows) else start
    page = Page(rows_start, stop, rows).clip_to_range(start, interval.get_open(now))
    final_stop = interval.get_open(min(now - _ROW_FINAL_DELAY, max(rows_stop, now - _ABSENCE_FINAL_DELAY)))
    cache.add_page(page.clip_to_range(start, final_stop))
    return page
