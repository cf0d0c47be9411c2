"""How a journal is encoded: params and arrays as JSON values, and lines with checksums.

Every encoding is the same in every process and release.
"""

import binascii
import dataclasses
import functools
import json
import math
import os
import re
import zlib
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxbo.runtime.json_lines import JsonLinesLog
from jaxbo.space.choice import Choice
from jaxbo.space.parameters import Int
from jaxbo.space.space import Params, Space
from jaxbo.study.fingerprint import hash_bytes

VERSION = 2
HEADER = {"format": "jaxbo journal", "version": VERSION}

_MAX_LABEL_LENGTH = 200
_HEADER_PREFIX, _CHECKSUM_KEY = b'{"format":"jaxbo journal"', b',"crc":'
_VERSION_1_PREFIX, _CURRENT_PREFIX = (_HEADER_PREFIX + b',"version":%d' % number for number in (1, VERSION))
_MISSING_LINE_BREAK = re.compile(rb',"crc":\d+}.?\{"event":')
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def label_options(choice: Choice) -> list[Any]:
    """Return a distinct JSON value for each option: the option itself if it is a JSON scalar, else text."""
    labels: dict[tuple[type, Any], None] = {}
    for index, option in enumerate(choice.options):
        label = option.item() if isinstance(option, np.generic) else option
        is_finite_float = type(label) is float and math.isfinite(label)
        if not is_finite_float and type(label) not in (type(None), bool, int, str):
            label = _format_value(label)
            if len(label) > _MAX_LABEL_LENGTH:
                label = f"{label[:_MAX_LABEL_LENGTH]}... {hash_bytes(label.encode())}"
        if (type(label), label) in labels:
            label = f"{label} #{index}"
        labels[type(label), label] = None
    return [label for _, label in labels]


def _format_value(value: Any) -> str:
    """Return a `repr` without memory addresses or the order of sets, which differ between processes."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return _format_value(value.tolist())
    if isinstance(value, list | tuple):
        template = "[{}]" if isinstance(value, list) else "({},)" if len(value) == 1 else "({})"
        return template.format(", ".join(map(_format_value, value)))
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(": ".join(map(_format_value, item)) for item in value.items())) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(map(_format_value, value))) + "}"
    if isinstance(value, functools.partial):
        return "partial" + _format_value((value.func, *value.args, value.keywords))
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value) if field.repr)
        return type(value).__name__ + _format_value(tuple(fields))
    if type(value).__repr__ is object.__repr__:
        return type(value).__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def encode_array(array: Any, dtype: Any = None) -> str:
    """Return the array's bytes in Base64, which is exact and half as long as decimal text."""
    return binascii.b2a_base64(np.asarray(array, dtype).tobytes(), newline=False).decode()


def decode_array(text: str, dtype: Any, shape: Any) -> np.ndarray:
    """Return a writable array from the result of `encode_array`."""
    return np.frombuffer(binascii.a2b_base64(text), dtype).reshape(shape).copy()


class JsonCodec:
    """Converts the params of `space` to JSON values and back. An option decodes to the original object."""

    def __init__(self, space: Space) -> None:
        self._labels: dict[tuple[str, int], Any] = {}  # By parameter name and the option's id.
        self._options: dict[str, dict[tuple[type, Any], Any]] = {}
        self._array_types: dict[str, tuple[type, tuple[int, ...]]] = {}
        for name, parameter, _ in space.iterate_parameters():
            if isinstance(parameter, Choice):
                pairs = list(zip(parameter.options, label_options(parameter), strict=True))
                self._labels |= {(name, id(option)): label for option, label in pairs}
                self._options[name] = {(type(label), label): option for option, label in pairs}
            elif shape := parameter.array_shape:
                self._array_types[name] = np.int64 if isinstance(parameter, Int) else float, shape

    def encode_params(self, params: Params) -> dict[str, Any]:
        """Return `params` with each option as its label and each array in Base64."""
        encoded = dict(params)
        for name, value in params.items():
            if name in self._options:
                encoded[name] = self._labels[name, id(value)]
            elif name in self._array_types:
                encoded[name] = encode_array(value, self._array_types[name][0])
        return encoded

    def decode_params(self, encoded: dict[str, Any]) -> Params:
        """Invert `encode_params`."""
        params = dict(encoded)
        for name, value in encoded.items():
            if name in self._options:
                params[name] = self._options[name][type(value), value]
            elif name in self._array_types:
                params[name] = decode_array(value, *self._array_types[name])
        return params


class JournalFile(JsonLinesLog):
    """A JSON Lines log with a versioned header and a checksum on each line.

    Reading takes no lock. The first append locks the file until `close`. The studies of one process share the
    lock, so that a notebook cell can run again; a study that finds that another has written is rejected.
    """

    label = "journal"
    repair_hint = "restore the file, or delete that line and all later lines to resume from there"
    sync_interval_seconds = 1.0  # A killed process loses no write. Only a power failure needs the slow fsync.

    def __init__(self, path: str | os.PathLike) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise ValueError(f"journal must be the path of a file, such as 'study.jsonl', got {path!r}")
        super().__init__(Path(path).expanduser().resolve())

    def encode_record(self, record: dict[str, Any]) -> bytes:
        """Return the line for `record`, with the CRC-32 of all earlier bytes as its last field."""
        body = _ENCODER.encode(record).encode()[:-1]
        return b"%s%s%d}" % (body, _CHECKSUM_KEY, zlib.crc32(body))

    def parse_line(self, line: bytes, line_number: int) -> dict[str, Any] | None:
        """Return the fields of a line, or `None` if its checksum is missing or wrong."""
        body, _, checksum = line.rstrip().rpartition(_CHECKSUM_KEY)
        candidates = [body]
        if line_number == 1:
            self._check_header(line)
            candidates.append(body.replace(_CURRENT_PREFIX, _VERSION_1_PREFIX, 1))  # See `upgrade_version`.
        for candidate in candidates:
            if body and checksum == b"%d}" % zlib.crc32(candidate):
                return json.loads(body + b"}")
        if _MISSING_LINE_BREAK.search(line):  # It is not a partial write, which the next append would remove.
            raise self.build_damage_error(line_number)
        return None

    def _check_header(self, line: bytes) -> None:
        try:
            fields = json.loads(line)
            if fields["format"] != HEADER["format"]:
                raise KeyError
            is_newer = fields["version"] > VERSION
        except (ValueError, KeyError, TypeError):
            if _HEADER_PREFIX.startswith(line[: len(_HEADER_PREFIX)]):
                return
            message = f"{self.path} is not a journal, or its line 1 is damaged; pass another path as journal="
            raise ValueError(message) from None
        if is_newer:
            raise ValueError(
                f"the journal {self.path} has a newer format: expected a version up to {VERSION}, got "
                f"{fields['version']}; upgrade jaxbo-backtest"
            )

    def upgrade_version(self) -> None:
        """Mark a file of version 1 as `VERSION`, before appending an event that version 1 lacks.

        Only the digit changes, and not the checksum, so no crash or reader can see a partial write.
        """
        self.get_writable_file()  # Acquires the lock.
        with self.path.open("r+b") as file:
            if (offset := file.readline().find(_VERSION_1_PREFIX)) >= 0:
                file.seek(offset)
                file.write(_CURRENT_PREFIX)

    def open_file(self) -> BinaryIO:
        """Acquire the lock file, which excludes other processes, and open the journal for appending."""
        from filelock import FileLock, Timeout

        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{self.path}.lock", timeout=0, thread_local=False, is_singleton=True)
        try:
            self._resources.enter_context(lock)
        except Timeout:
            raise ValueError(
                f"another process is writing the journal {self.path}; wait for it to finish, pass another "
                "path as journal=, or read it with jaxbo.read_journal"
            ) from None
        return super().open_file()
