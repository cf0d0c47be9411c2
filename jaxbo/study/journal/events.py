"""The events that a study writes to its journal, and replaying them to resume or inspect the study."""

import math
import os
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.search import SearchLoop
from jaxbo.runtime.devices import use_host_device
from jaxbo.samplers.bayes import Bayes
from jaxbo.samplers.random import Random
from jaxbo.space.space import Space
from jaxbo.study.fingerprint import Fingerprint, hash_bytes
from jaxbo.study.journal.codec import HEADER, JournalFile, JsonCodec, decode_array, encode_array
from jaxbo.study.journal.description import describe_difference, describe_problem, rebuild_problem
from jaxbo.study.result import Result
from jaxbo.study.step import choose_capacity
from jaxbo.study.table import HostTable, TableRow, TrialRecord, are_rows_allowed

_CONSTRAINT_TOLERANCE = 1e-9  # Compiled code may round the sums in `where` differently.


class JournalHistory:
    """The state of a study, rebuilt from the numbered `events` that follow the header of `file`."""

    def __init__(self, space: Space, file: JournalFile, events: Iterator[tuple[int, dict[str, Any]]]) -> None:
        self.codec, self._dimension_count = JsonCodec(space), space.dimensions
        self.rows: list[TableRow] = []
        self.added_numbers: list[int] = []  # Of the trials that were evaluated elsewhere.
        self.retry_counts: Counter[int] = Counter()
        self.settings: dict[str, Any] = {}
        self.memory: dict[str, str] = {}  # The sampler's encoded leaves, by index.
        self.max_batch_size, self.last_batch = 1, range(0)
        self.fingerprint: Fingerprint = None  # Of the objective.
        for line_number, event in events:
            try:
                self._apply_event(event)
            except (ValueError, LookupError):
                raise file.build_damage_error(line_number) from None

    def _apply_event(self, event: dict[str, Any]) -> None:
        kind, rows = event["event"], self.rows
        self.fingerprint = event.get("objective", self.fingerprint)
        if kind == "settings":
            self.settings, self.memory, self.max_batch_size = event, {}, 1
        elif kind in ("ask", "add") and event["number"] == len(rows):
            for trial in event["trials"]:
                record = _decode_record(self.codec.decode_params(trial["params"]), trial)
                point = decode_array(trial["point"], float, self._dimension_count)
                rows.append(TableRow(record, point, trial.get("share", 1.0)))
            self.last_batch = range(event["number"], len(rows))
            self.added_numbers += self.last_batch if kind == "add" else []
            self.memory |= event.get("memory", {})
            self.max_batch_size = event.get("batch", self.max_batch_size)
        elif kind == "tell" and not rows[event["number"]].record.outcomes:
            self._set_result(event["number"], event)
        elif kind == "retry":
            self.retry_counts[event["number"]] += 1
        elif kind == "pause":
            self.retry_counts.subtract(event["numbers"])
        elif kind == "reopen":
            for number in event["numbers"]:
                self._set_result(number, {})
                self.retry_counts[number] = 0
        else:
            raise ValueError(f"event {kind!r} is unknown or out of order")

    def _set_result(self, number: int, fields: dict[str, Any]) -> None:
        row = self.rows[number]
        self.rows[number] = row._replace(record=_decode_record(row.record.params, fields))


class Journal:
    """Opens or creates the journal of a study, checks that it is of the same problem, and appends events.

    `record_rows` and `record_result` are context managers. Each writes its event on entry, and the study
    applies the same change in the block.

    Args:
        initial_memory: the sampler's memory before any trial.

    Attributes:
        history: the stored trials, as they were when the journal was opened.
        resumed_memory: the sampler's memory after the last stored proposal.
    """

    def __init__(self, path: str | os.PathLike, search: SearchLoop, seed: int, initial_memory: Any) -> None:
        self.file, problem = JournalFile(path), search.problem
        self.path, self._active_retries = self.file.path, set[int]()
        arrays, structure = jax.tree.flatten_with_path(jax.tree.map(np.asarray, initial_memory))
        leaves = _encode_memory(initial_memory)
        # Another sampler, release or `trials` may start from another memory, and cannot use the stored one.
        layout = [(jax.tree_util.keystr(keys), array.shape, array.dtype.name) for keys, array in arrays]
        self._settings = {
            "event": "settings",
            "sampler": type(search.sampler).__name__,
            "seed": int(seed),
            "start": hash_bytes(repr([layout, leaves]).encode()),
        }
        description, lines = describe_problem(problem, search.budgets), self.file.read(self.file.parse_line)
        if (header := next(lines, (0, None))[1]) is None:
            self.file.append(header := HEADER | {"study": uuid.uuid4().hex, "problem": description})
        elif difference := describe_difference(header["problem"], description):
            raise self._build_mismatch_error(difference)
        self.study_id = int(str(header["study"]), 16)
        self.history = JournalHistory(problem.space, self.file, lines)
        self._check_constraint(problem)
        if self.history.settings != self._settings:
            self._warn_about_settings()
            self.history.memory, self.history.max_batch_size = {}, 1
        self._leaves = [self.history.memory.get(str(index), leaf) for index, leaf in enumerate(leaves)]
        pairs = zip(self._leaves, arrays, strict=True)
        stored_arrays = [decode_array(text, array.dtype, array.shape) for text, (_, array) in pairs]
        self.resumed_memory = jax.tree.unflatten(structure, stored_arrays)

    def _build_mismatch_error(self, difference: str) -> ValueError:
        return ValueError(
            f"the journal {self.path} is of a different problem: {difference}. Pass another path as "
            "journal=; to reuse the compatible trials there, add earlier=jaxbo.read_journal(path).trials"
        )

    def _check_constraint(self, problem: Problem) -> None:
        """Reject stored trials that violate `where`. Its stored hash misses a change in a small region."""
        if problem.constraint is None or not (rows := self.history.rows):
            return
        if len(numbers := np.flatnonzero(~are_rows_allowed(problem, rows))):
            points = np.array([rows[number].point for number in numbers])
            with use_host_device():
                residuals = problem.constraint.compute_residuals(jnp.asarray(points))
            if len(numbers := numbers[np.asarray(residuals) > _CONSTRAINT_TOLERANCE]):
                raise self._build_mismatch_error(f"its trial {numbers[0]} violates where")

    def _warn_about_settings(self) -> None:
        for name in ("sampler", "seed"):
            if self.history.rows and (stored := self.history.settings.get(name)) != self._settings[name]:
                warnings.warn(
                    f"the trials in {self.path} had the {name} {stored}, not {self._settings[name]}. "
                    "They are kept; for a separate study, pass another path as journal=",
                    stacklevel=4,
                )

    @contextmanager
    def record_rows(
        self, number: int, rows: Sequence[TableRow], memory: Any, batch_size: int, fingerprint: Fingerprint
    ) -> Iterator[None]:
        """Write new trials, numbered from `number`, on one line so that a crash keeps all or none.

        They must be all pending or all finished. `memory` is the sampler's after them, and `batch_size` is
        the largest asked for so far.
        """
        kind = "add" if rows[0].record.outcomes else "ask"
        event: dict[str, Any] = {"event": kind, "number": number, "trials": list(map(self._encode_row, rows))}
        if (leaves := _encode_memory(memory)) != self._leaves:
            event["memory"] = {key: leaf for key, leaf in enumerate(leaves) if leaf != self._leaves[key]}
        if batch_size > 1:
            event["batch"] = batch_size
        if self.history.settings != self._settings:
            self.file.append(self._settings)
            self.history.settings = self._settings
        with self._begin_append(event, fingerprint):
            self._leaves = leaves
            yield

    def record_result(
        self, number: int, record: TrialRecord, fingerprint: Fingerprint
    ) -> AbstractContextManager:
        """Write the outcomes or the failure of a pending trial."""
        self._active_retries.discard(number)
        return self._begin_append({"event": "tell", "number": number, **_encode_result(record)}, fingerprint)

    @contextmanager
    def _begin_append(self, event: dict[str, Any], fingerprint: Fingerprint) -> Iterator[None]:
        """Write `event`, with the objective's `fingerprint` unless the journal already has it."""
        if fingerprint is not self.history.fingerprint and fingerprint != self.history.fingerprint:
            event["objective"] = fingerprint
        with self.file.begin_append(event):
            self.history.fingerprint = fingerprint
            yield

    def record_retry(self, number: int) -> None:
        """Write that a trial which an earlier process left pending is about to run again."""
        self.file.append({"event": "retry", "number": number})
        self.history.retry_counts[number] += 1
        self._active_retries.add(number)

    def pause_retries(self) -> None:
        """Write that the unfinished retries do not count, since their trials did not end the search."""
        if self._active_retries:
            self._try_append({"event": "pause", "numbers": sorted(self._active_retries)})

    def record_fingerprint(self, fingerprint: Fingerprint) -> None:
        """Write `fingerprint` unless the journal has it, on a `pause` event that pauses no trial."""
        if fingerprint != self.history.fingerprint:
            self._try_append({"event": "pause", "numbers": [], "objective": fingerprint})

    def reopen_trials(self, numbers: list[int]) -> None:
        """Make failed trials pending for the next study, since their params did not cause the failure."""
        self._try_append({"event": "reopen", "numbers": numbers})

    def _try_append(self, event: dict[str, Any]) -> None:
        """Write a search's closing event. A failure here must not hide the error that ended the search."""
        with suppress(ValueError, OSError):
            if event["event"] == "reopen":
                self.file.upgrade_version()
            self.file.append(event)

    def _encode_row(self, row: TableRow) -> dict[str, Any]:
        record, point, fraction = row
        params = self.history.codec.encode_params(record.params)
        fields: dict[str, Any] = {"params": params, "point": encode_array(point)}
        if fraction != 1:
            fields["share"] = float(fraction)
        return fields | _encode_result(record) if record.outcomes else fields


def _encode_memory(memory: Any) -> list[str]:
    return list(map(encode_array, jax.tree.leaves(memory)))


def _encode_result(record: TrialRecord) -> dict[str, Any]:
    items = record.outcomes.items()
    outcomes = {name: value if math.isfinite(value) else str(value) for name, value in items}
    return {"outcomes": outcomes, "failure": record.failure} if record.failure else {"outcomes": outcomes}


def _decode_record(params: dict[str, Any], fields: dict[str, Any]) -> TrialRecord:
    outcomes = {name: float(value) for name, value in fields.get("outcomes", {}).items()}
    return TrialRecord(params, outcomes, fields.get("failure"))


@dataclass(frozen=True)
class _ModelFreeSampler(Random):
    """Replaces a stored sampler other than `Bayes`, of which a result needs only the budgets."""

    budgets: tuple[float, ...] = ()


def read_journal(path: str | os.PathLike) -> Result:
    """Return the trials in a journal so far. The file is not modified, and the study may be running.

    A `Choice`'s options are returned unchanged if they are numbers, text, booleans or `None`, and otherwise
    as text. For the original objects, use `Study(problem, journal=path).result()`.
    """
    file = JournalFile(path)
    if (first_line := next(lines := file.read(file.parse_line), None)) is None:
        raise ValueError(f"there is no journal at {file.path} yet; check that path is the study's journal=")
    problem = rebuild_problem(description := first_line[1]["problem"])
    history = JournalHistory(problem.space, file, lines)
    is_bayes = history.settings.get("sampler") == "Bayes"
    sampler = Bayes() if is_bayes else _ModelFreeSampler(tuple(description["budgets"]))
    search = SearchLoop(problem, sampler, choose_capacity(len(history.rows) + 1, None, sampler))
    table = HostTable(search, search.create_host_state(np.zeros(2, np.uint32)))
    table.append_rows(history.rows, table.memory)
    return Result(table.take_snapshot(), fingerprint=history.fingerprint)
