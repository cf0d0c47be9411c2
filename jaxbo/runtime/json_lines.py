"""An append-only JSON Lines file that survives a crash in the middle of a write.

A study's journal and a tuning directory's ledger are both stored this way; see docs/formats.md.
"""

import codecs
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

Record = TypeVar("Record")

_write_lock = threading.RLock()


class JsonLinesLog:
    """One JSON object per line, for one writer and any number of readers.

    Exhaust `read` before the first `append`, and `close` afterwards. An append is rejected if the file has
    changed since this object last read or wrote it. Locking between processes is the caller's task.

    Attributes:
        label: what error messages call the file.
        repair_hint: how error messages tell the user to repair a damaged line.
        sync_interval_seconds: the minimum time between two `fsync` calls.
    """

    label = "file"
    repair_hint = "repair or delete that line"
    sync_interval_seconds = 0.0

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = self._partial_size = 0  # In bytes: the file, and its incomplete last line.
        self._is_terminated = True  # Whether the last complete record is followed by a line break.
        self._file: BinaryIO | None = None
        self._resources, self._sync_time = ExitStack(), time.monotonic()
        weakref.finalize(self, self._resources.close)

    def read(self, parse_line: Callable[[bytes, int], Record | None]) -> Iterator[tuple[int, Record]]:
        """Yield the number, from 1, and the record of each line. The file is not modified.

        Blank lines and a byte-order mark, which an editor may add, are skipped.

        Args:
            parse_line: maps a line and its number to a record, or to `None` if it is blank or invalid. An
                invalid last line with no line break is a partial write, which the next append removes. Any
                other invalid line raises `ValueError`.
        """
        self._size, self._partial_size, self._is_terminated = 0, 0, True
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line_number, stored_line in enumerate(file, 1):
                self._size += len(stored_line)
                line = stored_line.removeprefix(codecs.BOM_UTF8) if line_number == 1 else stored_line
                is_terminated = line.endswith(b"\n")
                if (record := parse_line(line, line_number)) is not None:
                    self._is_terminated = is_terminated
                    yield line_number, record
                elif not is_terminated:
                    self._partial_size = len(stored_line)
                elif not line.isspace():
                    raise self.build_damage_error(line_number)
                if not is_terminated:  # A concurrent writer may add the rest of this line.
                    return

    def build_damage_error(self, line_number: int) -> ValueError:
        """Return the error for a line that is invalid or out of order."""
        return ValueError(
            f"line {line_number} of the {self.label} {self.path} is damaged or has been edited; "
            f"{self.repair_hint}"
        )

    def encode_record(self, record: dict[str, Any]) -> bytes:
        """Return the line for `record`, without its line break."""
        return json.dumps(record).encode()

    def append(self, record: dict[str, Any]) -> None:
        """Write `record` as the last line. After an `OSError` the file has only its previous lines."""
        with self.begin_append(record):
            pass

    @contextmanager
    def begin_append(self, record: dict[str, Any]) -> Iterator[None]:
        """Write `record`, and then run a block that applies it to the caller's in-memory state.

        If the block is interrupted, that state no longer matches the file, so later appends are rejected.
        """
        line = (b"" if self._is_terminated else b"\n") + self.encode_record(record) + b"\n"
        with _write_lock:
            self._write_line(self.get_writable_file(), line)
        yield
        self._size, self._is_terminated = self._size + len(line), True

    def get_writable_file(self) -> BinaryIO:
        """Return the open file, or raise `ValueError` if another writer has changed it."""
        self._file = self._file or self.open_file()
        if (size := self._file.seek(0, os.SEEK_END)) != self._size:
            self.close()
            raise ValueError(
                f"the {self.label} {self.path} has changed since it was read: expected {self._size} bytes, "
                f"found {size}; reopen it"
            )
        return self._file

    def open_file(self) -> BinaryIO:
        """Open the file for appending. `close` releases whatever is registered on `_resources`."""
        return self._resources.enter_context(self.path.open("ab", buffering=0))

    def _write_line(self, file: BinaryIO, line: bytes) -> None:
        if self._partial_size:
            self._size, self._partial_size = file.truncate(self._size - self._partial_size), 0
        try:
            while line:
                line = line[file.write(line) :]
            if time.monotonic() - self._sync_time >= self.sync_interval_seconds:
                os.fsync(file.fileno())
                self._sync_time = time.monotonic()
        except OSError as error:
            file.truncate(self._size)
            error.add_note(f"The {self.label} {self.path} keeps every line written before this error.")
            raise

    def close(self) -> None:
        """Close the file. A later append reopens it."""
        self._file = None
        self._resources.close()
