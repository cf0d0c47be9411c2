"""The disk cache of downloaded rows: a directory for each feed, and a checksummed file for each page.

docs/bybit.md specifies the format.
"""

import hashlib
import logging
import os
import re
import zlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from backtest.data.bybit.client import Client, Feed, FundingFeed

_FORMAT_VERSION = "v1"
_MAX_MERGED_ROWS = 1000  # Adjacent pages are merged up to this size, so that small updates leave few files.
_PAGE_NAME = re.compile(r"(0|[1-9][0-9]*)_([1-9][0-9]*)\.page")

Span = tuple[int, int]


class Page(NamedTuple):
    """Every row that exists in the time range [`start`, `stop`). There may be none."""

    start: int
    stop: int
    rows: np.ndarray

    def clip_to_range(self, start: int, stop: int) -> "Page":
        """Return the part of this page inside [`start`, `stop`)."""
        start, stop = max(start, self.start), min(stop, self.stop)
        return Page(start, stop, self.rows[(self.rows[:, 0] >= start) & (self.rows[:, 0] < stop)])


@contextmanager
def open_cache(client: Client, feed: Feed) -> Iterator["PageCache"]:
    """Yield the cache of `feed`, locked against other processes and threads."""
    root = Path(os.environ.get("BYBIT_CACHE") or user_cache_path("backtest", appauthor=False) / "bybit")
    host = f"{quote(client.host, safe='')[:80]}-{hashlib.sha256(client.url.encode()).hexdigest()[:12]}"
    # The API's interval codes, unlike 1m and 1M, are distinct on a case-insensitive file system.
    name = f"{feed.category}-{quote(feed.symbol, safe='')}-{feed.interval.code}"
    directory = root.expanduser() / _FORMAT_VERSION / host / name
    with ExitStack() as stack:
        with _translate_os_errors(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(f"{directory}.lock")
            try:
                stack.enter_context(lock.acquire(timeout=2))
            except Timeout:
                logging.getLogger(__name__).warning("Waiting for another download of %s", feed.symbol)
                stack.enter_context(lock)
            cache = PageCache(directory, 1 + len(feed.columns))
            # Without this marker, the pages may be from a release that cached any empty response as final.
            if not (marker := Path(f"{directory}.verified")).exists():
                cache.remove_empty_ranges(feed)
                marker.touch()
        yield cache


class PageCache:
    """The cached pages of one feed. The file names are the only index, so it is never out of date."""

    def __init__(self, directory: Path, column_count: int) -> None:
        self._directory, self._column_count = directory, column_count
        self._spans: list[Span] = []
        matches = filter(None, map(_PAGE_NAME.fullmatch, os.listdir(directory) if directory.exists() else ()))
        for span in sorted(((int(x[1]), int(x[2])) for x in matches), key=lambda span: (span[0], -span[1])):
            if self._spans and span[1] <= self._spans[-1][1]:
                self._get_path(span).unlink()  # Left by a process that was killed during a merge.
            else:
                self._spans.append(span)

    def read_page_before(self, time: int) -> Page | None:
        """Return the page that contains the instant before `time`, or None if it is missing or corrupt."""
        span = self.find_span_before(time)
        return self._read_page(span) if span[1] >= time else None

    def find_span_before(self, time: int) -> Span:
        """Return the start and stop of the last page that starts before `time`, or (0, 0)."""
        position = bisect_left(self._spans, (time,))
        return self._spans[position - 1] if position else (0, 0)

    def has_rows_before(self, time: int) -> bool:
        """Return whether any page that starts before `time` has a row."""
        pages = map(self._read_page, self._spans[: bisect_left(self._spans, (time,))])
        return any(page and len(page.rows) for page in pages)

    def remove_empty_ranges(self, feed: Feed) -> None:
        """Keep every row, and remove each range recorded as having none, so that it is requested again."""
        kept_pages = []
        for page in filter(None, map(self._read_page, self._spans.copy())):
            times = page.rows[:, 0].astype(np.int64)
            # Each pair is the end of one row's interval, or of the previous page, and the next row.
            starts = np.append(
                page.start, feed.interval.convert_to_open_times(feed.interval.convert_to_numbers(times) + 1)
            )
            stops = np.append(times, page.stop)
            is_empty = stops - starts > (feed.spacing if isinstance(feed, FundingFeed) else 0)
            if is_empty.any():
                self._remove_page(page[:2])
                edges = zip([page.start, *stops[is_empty]], [*starts[is_empty], page.stop], strict=True)
                kept_pages += [page.clip_to_range(int(start), int(stop)) for start, stop in edges]
        for page in kept_pages:  # Last, since adding a page may merge it with an adjacent one.
            self.add_page(page)

    def add_page(self, page: Page) -> None:
        """Store `page` atomically, merged with small adjacent pages."""
        if page.start >= page.stop:
            return
        position, merged_spans = bisect_left(self._spans, (page.start,)), []
        for span in self._spans[max(position - 1, 0) : position + 1]:
            other = self._read_page(span) if page.start == span[1] or page.stop == span[0] else None
            if other and len(page.rows) + len(other.rows) <= _MAX_MERGED_ROWS:
                first, second = (other, page) if other.start < page.start else (page, other)
                page = Page(first.start, second.stop, np.concatenate([first.rows, second.rows]))
                merged_spans.append(span)
        span, payload = page[:2], page.rows.astype("<f8").tobytes()
        with _translate_os_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
            # No fsync: a file that a power failure truncates fails its checksum, and is downloaded again.
            temporary_path = self._directory / "partial"
            temporary_path.write_bytes(self._compute_checksum(span, payload) + payload)
            temporary_path.replace(self._get_path(span))
        insort(self._spans, span)
        for span in merged_spans:
            self._remove_page(span)

    def _read_page(self, span: Span) -> Page | None:
        """Return a page, or remove it and return None if it is unreadable or corrupt."""
        with suppress(OSError):
            content = self._get_path(span).read_bytes()
            if content[:4] == self._compute_checksum(span, content[4:]):
                return Page(*span, np.frombuffer(content, "<f8", offset=4).reshape(-1, self._column_count))
        self._remove_page(span)
        return None

    def _remove_page(self, span: Span) -> None:
        del self._spans[bisect_left(self._spans, span)]
        with _translate_os_errors(self._directory):
            self._get_path(span).unlink(missing_ok=True)

    def _get_path(self, span: Span) -> Path:
        return self._directory / f"{span[0]}_{span[1]}.page"

    def _compute_checksum(self, span: Span, payload: bytes) -> bytes:
        """Return a CRC-32 that covers the path too, so that a renamed or moved file counts as corrupt."""
        relative_path = "/".join(self._get_path(span).parts[-3:])
        return zlib.crc32(relative_path.encode() + payload).to_bytes(4, "little")


@contextmanager
def _translate_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot use the cache at {directory} ({error.strerror or error})"
        raise OSError(f"{problem}; set BYBIT_CACHE to a writable directory") from error
