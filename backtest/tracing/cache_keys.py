"""The keys under which traces and compiled programs are reused.

- `compute_purity_key` identifies a Python function without calling it, so that its trace can be reused.
- `compute_fingerprint` identifies a trace, so that its compiled program can be reused.
- `compute_digest` hashes a fingerprint or any other value, for use in another process.
"""

import dis
import hashlib
import math
import re
from collections.abc import Hashable
from enum import Enum
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, primitives

from backtest import indicators
from backtest.loops import TAG_PRIMITIVE
from backtest.orders import Orders
from backtest.tracing.graph import convert_to_numpy

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_JAX_PRIMITIVES = {x for x in (*vars(primitives).values(), *vars(lax).values()) if isinstance(x, Primitive)}
_PORTABLE_TYPES = type(None), int, float, str, bytes, Enum, np.dtype, jax.core.ShapedArray, jax.sharding.Mesh
_PRIVATE_PORTABLE_TYPES = "UnspecifiedValue", "FTTuple"
_nested_fingerprints: WeakKeyDictionary[Any, Hashable] = WeakKeyDictionary()

_PURE_MODULES = {"backtest", "backtest.indicators", "jax", "jax.numpy", "math"}
_PURE_BUILTINS = {"abs", "bool", "dict", "enumerate", "float", "int", "len", "list", "max", "min", "range"}
_PURE_BUILTINS |= {"reversed", "sum", "tuple", "zip", "ValueError"}
_PURE_ARRAY_FUNCTIONS = (  # Besides those that JAX compiles, and so already treats as pure.
    "all any arange array asarray concatenate full full_like isinf max mean min ndim ones ones_like shape "
    "size stack sum where zeros zeros_like"
)


def compute_digest(*values: Any) -> str:
    """Return a SHA-256 that is the same in every process.

    Containers and arrays are hashed by their contents, and anything else by its `repr` without addresses.
    """
    # A fingerprint holds the same nested function many times. Keeping each value prevents reuse of its id.
    hashes: dict[int, tuple[Any, bytes]] = {}

    def hash_value(value: Any) -> bytes:
        if id(value) not in hashes:
            hashes[id(value)] = value, hashlib.sha256(convert_to_bytes(value)).digest()
        return hashes[id(value)][1]

    def convert_to_bytes(value: Any) -> bytes:
        if isinstance(value, bytes):
            return b"b" + value
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            return f"a{value.dtype}{value.shape}".encode() + convert_to_numpy(value).tobytes()
        if isinstance(value, tuple | list | dict | frozenset):
            parts = map(hash_value, value.items() if isinstance(value, dict) else value)
            return b"c" + b"".join(sorted(parts) if isinstance(value, frozenset) else parts)
        return b"r" + _MEMORY_ADDRESS.sub("", repr(value)).encode()

    return hash_value(values).hex()


def compute_fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Return a key that is equal for two traces exactly when they compute the same function.

    It holds the operations, shapes and literals, and each operation's context, such as how random numbers are
    drawn. It omits the arrays that `jaxpr` closes over, and what differs by device: loop tags and unrolling.
    """
    var_keys: dict[Any, Hashable] = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def get_var_key(var: Any) -> Hashable:
        return _compute_array_key(var.val) if isinstance(var, Literal) else var_keys[var]

    key: list[Hashable] = [tuple(var.aval for var in var_keys)]
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive.name == TAG_PRIMITIVE:
            var_keys[eqn.outvars[0]] = get_var_key(eqn.invars[0])
            continue
        if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            # The other parameters are derivative rules: new objects in each trace, and never used here.
            params = {"call_jaxpr": params["call_jaxpr"]}
        param_keys = tuple(_compute_param_key(value) for name, value in params.items() if name != "unroll")
        key.append((eqn.primitive, tuple(map(get_var_key, eqn.invars)), param_keys, repr(eqn.ctx)))
        for index, var in enumerate(eqn.outvars):
            var_keys[var] = len(key), index
    return (*key, tuple(map(get_var_key, jaxpr.outvars)))


def is_portable(fingerprint: Any) -> bool:
    """Return whether the `repr` of `fingerprint` is complete, so that its digest identifies it elsewhere."""
    if isinstance(fingerprint, tuple | frozenset):
        return all(map(is_portable, fingerprint))
    if isinstance(fingerprint, Primitive):
        return fingerprint in _JAX_PRIMITIVES
    return isinstance(fingerprint, _PORTABLE_TYPES) or type(fingerprint).__name__ in _PRIVATE_PORTABLE_TYPES


def _compute_array_key(array: Any) -> Hashable:
    array = convert_to_numpy(array)
    return array.dtype, array.shape, array.tobytes()


def _compute_param_key(value: Any) -> Hashable:
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return tuple(map(_compute_param_key, value)) if type(value) in (tuple, list) else value
    if value not in _nested_fingerprints:
        body: Any = getattr(value, "jaxpr", value)
        constants = tuple(map(_compute_array_key, getattr(value, "consts", ())))
        # A frozenset caches its hash, where a tuple would hash every indicator's body on every call.
        _nested_fingerprints[value] = frozenset([(compute_fingerprint(body), constants)])
    return _nested_fingerprints[value]


class _ImpureError(Exception):
    """A function can reach a value that may have changed."""


def compute_purity_key(*values: Any) -> Hashable | None:
    """Return a key that changes whenever anything that `values` can read does, or `None` if there is none.

    Tracing a strategy again takes about 3 ms, which would double the time of a small backtest. The key is
    built from an allowlist: numbers, strings, indicators, pure array functions, and plain functions of only
    those. A strategy that can reach anything else is traced on every call.
    """
    modules: list[ModuleType] = []
    attributes: set[str] = set()

    def compute_key(value: Any, callers: tuple = ()) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return type(value), repr(value)
        if type(value) is tuple:
            return tuple(compute_key(x, callers) for x in value)
        if isinstance(value, ModuleType) and value.__name__ in _PURE_MODULES:
            modules.extend([value] * (value not in modules))
            return value
        if id(value) in _get_pure_functions():
            return id(value)
        if not isinstance(value, FunctionType) or vars(value) or value in callers:
            raise _ImpureError
        global_names, attribute_names = _find_loaded_names(value.__code__)
        if not all(name in value.__globals__ or name in _PURE_BUILTINS for name in global_names):
            raise _ImpureError
        attributes.update(attribute_names)
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        reachable = *map(value.__globals__.get, sorted(global_names)), *defaults, *cells
        return value.__code__, compute_key(reachable, (*callers, value))

    try:
        key, names = compute_key(values), sorted(attributes)
        # A module can be passed to any function, so every attribute name is tried on every module.
        key = key, *(compute_key(getattr(module, name, None)) for module in modules for name in names)
    except (_ImpureError, ValueError):  # An empty closure cell raises `ValueError`.
        return None
    return key if len(attributes) == len(names) else None


@cache
def _get_pure_functions() -> dict[int, Any]:
    """Return the allowlist by object id. Holding the functions keeps their ids from being reused."""
    compiled = (x for x in vars(jnp).values() if isinstance(x, jnp.ufunc | jax.stages.Wrapped))
    functions = [Orders, *(getattr(indicators, name) for name in indicators.__all__)]
    functions += [getattr(jnp, name) for name in _PURE_ARRAY_FUNCTIONS.split()]
    functions += [x for x in vars(math).values() if getattr(x, "__self__", None) is math]
    functions += [x for x in compiled if getattr(x, "__module__", "").startswith("jax.")]
    return {id(function): function for function in functions}


@lru_cache(maxsize=256)
def _find_loaded_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals and the attributes that `code` loads. It must not import, or use a dunder name."""
    instructions = list(dis.get_instructions(code))
    if any(x.opname == "IMPORT_NAME" for x in instructions) or any("__" in name for name in code.co_names):
        raise _ImpureError
    nested = [_find_loaded_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    global_names = frozenset(x.argval for x in instructions if x.opname == "LOAD_GLOBAL")
    attribute_names = frozenset(x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return global_names.union(*(x for x, _ in nested)), attribute_names.union(*(x for _, x in nested))
