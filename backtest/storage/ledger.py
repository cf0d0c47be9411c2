"""What has been looked at: an output directory's append-only ledger, and this process's sweeps."""

import json
import math
import threading
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache
from filelock import FileLock

from backtest.market.market import Market
from backtest.storage import build_version_error
from backtest.storage.price_identity import PriceSketch, build_sketches, has_common_bars
from jaxbo.runtime.json_lines import JsonLinesLog

_VERSION = 2
SEARCH, SWEEP, EVALUATION = "search", "sweep", "evaluation"
_TIMING, _OPENING = "timing", "opening"
_MAX_REMEMBERED_DAYS = 4_000_000  # Of all sketches together, at 16 bytes each.


class SearchRecord(NamedTuple):
    """One search or sweep of some prices.

    Attributes:
        event: `SEARCH` for `tune`, `SWEEP` for `sweep`, or `EVALUATION` for `evaluate_sweep`.
        run: An id that is the same for an exact repeat.
        set_count: The number of its trials or rows.
        space: An id that is the same for all searches of one strategy, space and market.
        tries: The number of independent tries that it amounts to, or 0 if that is unknown.
    """

    event: str
    run: str
    set_count: int
    space: str
    tries: float


class _Entry(NamedTuple):
    """One line of the ledger. The field names are its keys."""

    event: str
    run: str
    figure: float  # A search's set count, a sign-flip p-value, or a holdout's start in epoch seconds.
    space: str = ""
    tries: float = 0.0
    markets: Sequence[PriceSketch] = ()


class Ledger:
    """The ledger of the output directory `directory`, which is created if necessary.

    The file is read on construction, so that an invalid directory or file raises before any search runs.
    Several processes may share it.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._log = JsonLinesLog(self.directory / "ledger.jsonl")
        self._lock = FileLock(self.directory / "ledger.lock")
        with self._lock:
            list(self._log.read(self._parse_line))

    def record_timing(self, run_id: str, p_value: float | None) -> float | None:
        """Record the `p_value` of a sign-flip test, and return the one that applies to the run.

        If `p_value` is None, that is the latest one recorded: repeating a run without the test does not undo
        its result.
        """
        entries = self.append_entries([] if p_value is None else [_Entry(_TIMING, run_id, p_value)])
        recorded = (x.figure for x in reversed(entries) if x[:2] == (_TIMING, run_id))
        return next(recorded, None) if p_value is None else p_value

    def append_entries(self, entries: Sequence[_Entry]) -> list[_Entry]:
        """Append those of `entries` that are new, and return all that the file held before."""
        with self._lock, closing(self._log):
            earlier = [other for _, other in self._log.read(self._parse_line)]
            for entry in entries:
                if not any(other[:4] == entry[:4] for other in earlier):
                    header = {"version": _VERSION, "time": datetime.now(UTC).isoformat(timespec="seconds")}
                    markets = [sketch.convert_to_json() for sketch in entry.markets]
                    self._log.append(header | entry._asdict() | {"markets": markets})
        return earlier

    def _parse_line(self, line: bytes, line_number: int) -> _Entry | None:
        """Return the entry that `line` holds, or None if it is invalid."""
        try:
            fields = json.loads(line)
            if fields["version"] <= _VERSION:
                fields = {"space": fields["run"], "tries": 0.0} | fields  # Version 1 has neither.
                fields["markets"] = list(map(PriceSketch.create_from_json, fields["markets"]))
                entry = _Entry(*(fields[name] for name in _Entry._fields))
                return entry if math.isfinite(entry.figure + entry.tries) else None
        except (ValueError, KeyError, TypeError):
            return None
        raise build_version_error(self._log.path, fields["version"], _VERSION)


_process_sweeps = LRUCache[tuple[str, str], _Entry](
    _MAX_REMEMBERED_DAYS,
    lambda entry: min(sum(len(x.days) + 100 for x in entry.markets), _MAX_REMEMBERED_DAYS),
)
_process_lock = threading.Lock()


def record_sweep(search: SearchRecord, markets: Sequence[Market], ledger: Ledger | None) -> None:
    """Remember a sweep of `markets` for the rest of this process, and in `ledger` if there is one."""
    entry = _Entry(*search, build_sketches(markets))
    with _process_lock:
        _process_sweeps[search.event, search.run] = entry
    if ledger:
        ledger.append_entries([entry])


def record_search(
    search: SearchRecord, markets: Sequence[Market], ledger: Ledger | None
) -> list[SearchRecord]:
    """Record `search` and this process's sweeps of `markets` in `ledger`, and return the other searches."""
    sketches = build_sketches(markets)
    entries = _find_sweeps(sketches)
    if ledger:
        earlier = ledger.append_entries([*entries, _Entry(*search, sketches)])
        entries += [x for x in earlier if x.event != _OPENING and has_common_bars(sketches, x.markets)]
    # Of a sweep that was also evaluated, the evaluation has the measured number of tries.
    by_run = {x.run: x for x in sorted(entries, key=lambda x: x.event != SWEEP) if x.run != search.run}
    return [SearchRecord(x.event, x.run, int(x.figure), x.space, x.tries) for x in by_run.values()]


def record_opening(
    run_id: str, start: float, markets: Sequence[Market], ledger: Ledger | None
) -> tuple[str, ...]:
    """Record that the bars of `markets` from the epoch second `start` on were opened as a holdout.

    Returns:
        The ids of this process's sweeps, and of the runs in `ledger`, that had seen any of those bars.
    """
    sketches = build_sketches(markets)
    end, seen_by, entries = max(sketch.last for sketch in sketches), [], _find_sweeps(sketches)
    if ledger:
        entries = (
            ledger.append_entries([*entries, _Entry(_OPENING, run_id, start, markets=sketches)]) + entries
        )
    for entry in entries:
        seen_from = entry.figure if entry.event == _OPENING else -math.inf
        overlaps = any(x.last > start and max(seen_from, x.first) < end for x in entry.markets)
        if overlaps and has_common_bars(sketches, entry.markets):
            seen_by.append(entry.run)
    return tuple(dict.fromkeys(seen_by))


def _find_sweeps(sketches: Sequence[PriceSketch]) -> list[_Entry]:
    with _process_lock:
        entries = list(_process_sweeps.values())
    return [entry for entry in entries if has_common_bars(sketches, entry.markets)]
