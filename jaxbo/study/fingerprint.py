"""A fingerprint of an objective: hashes of its code and of the values that it reads.

It is a JSON tree, the same in every process: a dict has an entry for each variable, attribute or key, a
string is a hash, and `None` stands for state that the objective changes itself, such as a counter. A
difference only suggests that the objective has changed; `drivers/provenance.py` then re-evaluates trials.
"""

import argparse
import dis
import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from itertools import islice, zip_longest
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbo.space.mutable_options import is_estimator

Fingerprint: TypeAlias = dict[str, "Fingerprint"] | str | None

_CODE = "<code>"
_VARIABLE_KEYS = "<variable keys>"  # Marks a dict whose keys the objective adds or removes.
_MAX_DEPTH = 20
_MAX_VALUES = 20_000  # Visited in all, and in each variable or attribute that holds a data set.
_MAX_ITEMS = 1000  # Of one container; a longer one is sampled evenly.
_MAX_SCALARS = 100_000  # A list of numbers, or a set, is read in full up to this length.
_MAX_NAMED_ITEMS = 256  # A larger mapping is one hash.
_MAX_BYTES = 2**24  # Of one array or file; a larger array is sampled evenly.
_LIBRARY_PATH = re.compile(rf"[\\/](site|dist)-packages[\\/]|^{re.escape(sysconfig.get_path('stdlib'))}")
# Their objects, such as splines, distributions and fitted models, keep data in attributes that `repr` omits.
_DATA_PACKAGES = ("numpy", "scipy", "sklearn")
_VARIABLE_LOAD = re.compile(r"LOAD_\w*(GLOBALS?|DEREF|NAME)")
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{0,7}")
_SETTINGS_TYPES = (types.SimpleNamespace, argparse.Namespace)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def compute_fingerprint(objective: Any, options: Mapping[str, Any]) -> Fingerprint:
    """Return the fingerprint of `objective`, and of the `options` of choices that a journal stores as text.

    Code in other installed packages is known by its name alone.
    """
    function = objective.func if isinstance(objective, functools.partial) else objective
    reader = _ValueReader(str(getattr(function, "__module__", "")).partition(".")[0])
    return {"objective": reader.read_value(objective, 0), "options": reader.read_value(dict(options), 0)}


def mask_changes(before: Fingerprint, after: Fingerprint) -> Fingerprint:
    """Return `before`, with `None` for each part that differs in `after`."""
    if not isinstance(before, dict) or not isinstance(after, dict):
        return before if before == after else None
    if _CODE in before:  # A function may create a global.
        return {name: mask_changes(before.get(name), after.get(name)) for name in before | after}
    masked = {name: mask_changes(part, after.get(name)) for name, part in before.items()}
    return masked if before.keys() == after.keys() else masked | {_VARIABLE_KEYS: None}


def find_difference(stored: Fingerprint, current: Fingerprint) -> list[str] | None:
    """Return the names that lead to the first part that differs, or `None` if no unmasked part does."""
    if isinstance(stored, dict) and _VARIABLE_KEYS in stored:
        current = current if isinstance(current, dict) else {}
        stored = {name: stored.get(name) for name in current}
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            if (path := find_difference(stored.get(name, ""), current.get(name, ""))) is not None:
                return [name, *path]
        return None
    return None if stored in (None, current) else []


def hash_bytes(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def _hash_parts(*parts: Any) -> str:
    return hash_bytes(ascii(parts).encode())


class _ValueReader:
    """One traversal of an objective. `package` is the objective's, which is read even if it is installed."""

    def __init__(self, package: str) -> None:
        self._package, self._value_count = package, 0
        self._visited: dict[int, Any] = {}  # Holding each value keeps its id from being reused.

    def read_value(self, value: Any, depth: int) -> Fingerprint:
        """Return the fingerprint of `value`, or only of its type beyond the depth and size limits."""
        self._value_count += 1
        if depth <= _MAX_DEPTH and self._value_count <= _MAX_VALUES:
            with suppress(Exception):  # A user's object may raise anything when it is inspected.
                return self._dispatch_value(value, depth + 1)
        return _hash_parts(type(value).__name__)

    def _read_members(self, values: Mapping[Any, Any], depth: int) -> dict[str, Fingerprint]:
        parts = {}
        for name, value in values.items():
            initial_count = self._value_count
            parts[str(name)] = self.read_value(value, depth)
            if isinstance(value, list | tuple | dict):  # A data set must not hide the values after it.
                self._value_count = min(self._value_count, initial_count + _MAX_ITEMS)
        return parts

    def _dispatch_value(self, value: Any, depth: int) -> Fingerprint:
        if isinstance(value, str | os.PathLike):
            return _hash_parts(os.fspath(value), _hash_file(value))
        if isinstance(value, int | float | complex | np.generic | None):
            return _hash_parts(value)
        if isinstance(value, bytes | bytearray):
            return self._read_array(np.frombuffer(value, np.uint8), depth)
        if isinstance(value, np.ndarray | jax.Array):
            return self._read_array(value, depth)
        if isinstance(value, list | tuple):
            if len(value) <= _MAX_SCALARS and {int, float}.issuperset(map(type, value)):
                return _hash_parts(value)
            items = value[:: len(value) // _MAX_ITEMS + 1]
            return _hash_parts(len(value), [self.read_value(item, depth) for item in items])
        if isinstance(value, set | frozenset):
            elements = value if len(value) <= _MAX_SCALARS else ()
            return _hash_parts(len(value), sorted(_ADDRESS.sub("", repr(item)) for item in elements))
        if isinstance(value, dict):
            parts = self._read_members(dict(islice(value.items(), _MAX_ITEMS)), depth)
            return parts if len(value) <= _MAX_NAMED_ITEMS else _hash_parts(len(value), parts)
        if isinstance(value, functools.partial):
            arguments: dict[Any, Any] = {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
            return self._read_members(arguments, depth)
        if isinstance(value, types.MethodType):
            return self._read_members({"method": value.__func__, "self": value.__self__}, depth)
        if isinstance(value, types.ModuleType):
            return _hash_parts(value.__name__)
        if id(value) in self._visited:
            return _hash_parts("visited", type(value).__name__)
        self._visited[id(value)] = value
        return self._read_object(value, depth)

    def _read_object(self, value: Any, depth: int) -> Fingerprint:
        if isinstance(value, types.FunctionType) and self._is_user_module(value.__globals__.get("__name__")):
            return self._read_function(value, depth)
        if isinstance(value, type):
            bases = [base for base in reversed(value.__mro__) if self._is_user_module(base.__module__)]
            members = {
                name: getattr(member, "fget", member)
                for base in bases
                for name, member in vars(base).items()
                if not name.startswith(("__", "_abc")) or name in ("__call__", "__init__")
            }
            return self._read_members(members, depth) or _hash_parts(value.__name__)
        if self._is_user_module(type(value).__module__) or isinstance(value, _SETTINGS_TYPES):
            return self._read_members({"class": type(value), **_get_attributes(value)}, depth)
        if hasattr(value, "__wrapped__"):  # As `jax.jit` and `functools.cache` give.
            return self.read_value(value.__wrapped__, depth)
        if hasattr(value, "to_numpy"):
            names = list(getattr(value, "columns", ()))
            columns = [value[name] for name in names] or [value]
            columns += [value.index] if hasattr(value, "iloc") else []
            return _hash_parts(names, [self.read_value(column.to_numpy(), depth) for column in columns])
        is_data = type(value).__module__.partition(".")[0] in _DATA_PACKAGES or is_estimator(value)
        if is_data and (attributes := _get_attributes(value)):
            return self._read_members({"class": type(value), **attributes}, depth)
        # An object that is equal only to itself is a resource, such as a lock, a logger or a connection.
        has_value = type(value).__eq__ is not object.__eq__ or isinstance(value, Enum)
        text = _ADDRESS.sub("", repr(value)) if has_value or callable(value) else type(value).__name__
        return _hash_parts(text)

    def _read_array(self, value: Any, depth: int) -> str:
        stride = value.nbytes // _MAX_BYTES + 1
        array = np.asarray(value if stride == 1 else value[::stride])
        if array.dtype.hasobject:
            items = list(array.flat[:: array.size // _MAX_ITEMS + 1])
            return _hash_parts(value.shape, self.read_value(items, depth))
        return _hash_parts(value.shape, array.dtype.str, zlib.crc32(array.tobytes()))

    def _read_function(self, function: types.FunctionType, depth: int) -> Fingerprint:
        code, blocks = function.__code__, _list_code_objects(function.__code__)
        names = sorted({name for block in blocks for name in block.co_names})
        strings = [text for block in blocks for text in block.co_consts if isinstance(text, str)]
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not assigned yet.
                variables[name] = cell.cell_contents
        variables = {name: _select_read_fields(blocks, name, value) for name, value in variables.items()}
        for name, module in list(variables.items()):
            if isinstance(module, types.ModuleType) and self._is_user_module(module.__name__):
                variables |= {f"{name}.{key}": vars(module)[key] for key in names if key in vars(module)}
        arguments = reversed(code.co_varnames[: code.co_argcount])
        variables |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        if not {"environ", "getenv"}.isdisjoint(names):
            variables["os.environ"] = {key: os.environ[key] for key in strings if key in os.environ}
        file_names = {text: text for text in strings if _FILE_NAME.fullmatch(text)}
        return {_CODE: _hash_code(blocks), **self._read_members(file_names | variables, depth)}

    def _is_user_module(self, name: str | None) -> bool:
        package = str(name).partition(".")[0]
        if package in sys.stdlib_module_names or package in ("jaxbo", "backtest", "jax", "jaxlib", "numpy"):
            return False
        path = getattr(sys.modules.get(str(name)), "__file__", None) or ""
        return package == self._package or not _LIBRARY_PATH.search(path)


def _get_attributes(value: Any) -> dict[str, Any]:
    slots = [
        name
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    ]
    return {name: getattr(value, name, None) for name in [*getattr(value, "__dict__", ()), *slots]}


def _list_code_objects(code: types.CodeType) -> list[types.CodeType]:
    """Return `code` and that of every function nested in it."""
    children = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [code, *(block for child in children for block in _list_code_objects(child))]


def _select_read_fields(blocks: list[types.CodeType], name: str, value: Any) -> Any:
    """Return the fields of the settings `value` that `blocks` read as `name.field` or `name["field"]`.

    Others, such as `args.trials`, cannot affect them. With any other use of `name`, return `value` itself.
    """
    is_dict = type(value) is dict
    if not (is_dict or isinstance(value, _SETTINGS_TYPES) or is_dataclass(value)):
        return value
    fields, selected = value if is_dict else getattr(value, "__dict__", {}), {}
    for block in blocks:
        instructions = [item for item in dis.get_instructions(block) if item.opname != "EXTENDED_ARG"]
        for load, access, following in zip_longest(instructions[:-1], instructions[1:], instructions[2:]):
            if not (_VARIABLE_LOAD.fullmatch(load.opname) and load.argval == name):
                continue
            is_subscript = access.opname == "LOAD_CONST" and following and following.opname == "BINARY_SUBSCR"
            is_field = is_subscript if is_dict else access.opname == "LOAD_ATTR"
            if not (is_field and isinstance(access.argval, str) and access.argval in fields):
                return value
            selected[access.argval] = fields[access.argval]
    return selected


def _hash_code(blocks: list[types.CodeType]) -> str:
    """Hash the instructions and constants, and not the file name, line numbers or local names."""

    def describe_constant(constant: Any) -> Any:
        if isinstance(constant, frozenset):  # Its order differs between processes.
            return sorted(map(repr, constant))
        return None if isinstance(constant, types.CodeType) else constant

    parts = [(code.co_code, code.co_names, list(map(describe_constant, code.co_consts))) for code in blocks]
    return _hash_parts(parts)


def _hash_file(path: Any) -> tuple[int, int] | None:
    """Return the size of the file at `path` and the checksum of its start, or `None` if there is none."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return os.path.getsize(path), zlib.crc32(file.read(_MAX_BYTES))
