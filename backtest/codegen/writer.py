"""Writing C++ statements into nested blocks, and naming the scalars that they compute."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Bounds = tuple[int, int]

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
_C_TYPES = {
    **{"bool": "bool", "float32": "float", "float64": "double"},
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
}
_MAX_STATEMENTS = 20_000  # A larger kernel takes longer to compile than most sweeps take on a CPU.
MAX_UNROLLED_ITERATIONS = 6  # Unrolled, a loop keeps its arrays in registers; a thread has 255.


class UnsupportedError(Exception):
    """The function cannot be generated as a kernel. The message says which part of it."""


@dataclass(eq=False)
class Scope:
    """One block of statements. `cache` holds what has been computed in it, so that nothing is repeated."""

    parent: "Scope | None" = None
    depth: int = 0
    lines: list[str] = field(default_factory=list)
    cache: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Scalar:
    """A literal or an immutable variable.

    Attributes:
        text: How the source refers to it.
        scope: The block that declares it; `None` for a literal.
        bounds: For an integer or a boolean, the lowest and highest value that it can take.
        constant: The value of a literal.
    """

    text: str
    dtype: np.dtype
    scope: Scope | None = None
    bounds: Bounds | None = None
    constant: Any = None


def get_dtype_bounds(dtype: np.dtype) -> Bounds | None:
    """Return the range of an integer or boolean `dtype`, or `None` for a float."""
    if dtype.kind == "i":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else None


def fits_dtype(bounds: Bounds | None, dtype: np.dtype) -> bool:
    limits = get_dtype_bounds(dtype)
    return bounds is not None and limits is not None and limits[0] <= bounds[0] and bounds[1] <= limits[1]


def get_c_type(dtype: np.dtype, bounds: Bounds | None = None) -> str:
    """Return the C++ type. A 64-bit integer within 32-bit `bounds` is an `int`, which a GPU adds faster."""
    if dtype.name not in _C_TYPES:
        raise UnsupportedError(f"the strategy computes with values of type {dtype.name}")
    return "int" if dtype == INT64 and fits_dtype(bounds, INT32) else _C_TYPES[dtype.name]


def make_literal(value: Any, dtype: np.dtype = INT64) -> Scalar:
    number = np.asarray(value, dtype).item()
    bounds = None if dtype.kind == "f" else (int(number), int(number))
    if bounds:
        digits = f"{int(number) + 1}LL - 1" if number < 0 else f"{int(number)}LL"  # -2**63 has no literal.
    else:
        digits = repr(number) if np.isfinite(number) else f"{np.nan_to_num(np.sign(number))} / 0.0"
    return Scalar(f"({get_c_type(dtype, bounds)})({digits})", dtype, None, bounds, number)


class Writer:
    """The body of one kernel. Statements go to `scope`, the innermost open block unless `enter` says so.

    A block is added to its parent when it closes. A statement written to an outer block meanwhile therefore
    lands before the open one, which is how work is hoisted out of loops.
    """

    def __init__(self) -> None:
        self.root = self.scope = Scope()
        self._names = itertools.count()
        self._statement_count = 0

    def make_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def write(self, statement: str) -> None:
        self._statement_count += 1
        if self._statement_count > _MAX_STATEMENTS:
            raise UnsupportedError(f"the strategy needs more than {_MAX_STATEMENTS:,} statements")
        self.scope.lines.append(statement)

    def define(self, expression: str, dtype: np.dtype, bounds: Bounds | None = None) -> Scalar:
        """Declare a variable that holds the value which `expression` has at this point."""
        name, bounds = self.make_name("v"), bounds or get_dtype_bounds(dtype)
        self.write(f"const {get_c_type(dtype, bounds)} {name} = {expression};")
        return Scalar(name, dtype, self.scope, bounds)

    def get_or_define_variable(
        self, expression: str, dtype: np.dtype, bounds: Bounds | None = None
    ) -> Scalar:
        """As `define`, but reuse a variable in scope. `expression` must read no mutable memory."""
        scope: Scope | None = self.scope
        while scope and (expression, dtype) not in scope.cache:
            scope = scope.parent
        if scope is None:
            scope = self.scope
            scope.cache[expression, dtype] = self.define(expression, dtype, bounds)
        return scope.cache[expression, dtype]

    def find_scope(self, scalars: Sequence[Scalar], outermost: Scope | None = None) -> Scope:
        """Return the outermost block, from `outermost` inwards, in which all `scalars` are declared."""
        scopes = [outermost or self.root, *(scalar.scope for scalar in scalars if scalar.scope)]
        return max(scopes, key=lambda scope: scope.depth)

    @contextmanager
    def enter(self, scope: Scope) -> Iterator[None]:
        """Write to another open block."""
        previous, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = previous

    @contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        """Write the body of `header`, such as `if (v1)`."""
        block = Scope(self.scope, self.scope.depth + 1)
        with self.enter(block):
            yield
        self.scope.lines += [f"{header} {{", *block.lines, "}"]

    @contextmanager
    def open_loops(self, shape: Sequence[int]) -> Iterator[tuple[Scalar, ...]]:
        """Write the body of nested loops over every index of `shape`."""
        if not shape:
            yield ()
        elif shape[0] == 1:
            with self.open_loops(shape[1:]) as inner:
                yield (make_literal(0), *inner)
        else:
            name, count = self.make_name("i"), shape[0]
            unroll = count if 0 < count <= MAX_UNROLLED_ITERATIONS else 1
            header = f"#pragma unroll {unroll}\nfor (int {name} = 0; {name} < {count}; {name}++)"
            with self.open_block(header):
                counter = Scalar(name, INT64, self.scope, (0, max(count - 1, 0)))
                with self.open_loops(shape[1:]) as inner:
                    yield (counter, *inner)
