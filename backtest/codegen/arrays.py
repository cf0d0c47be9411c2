"""Arrays inside one thread. An array is a rule that writes the code for one element, when that is read.

So a column of a million bars costs no memory, and a chain of operations on it becomes one expression.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtest.codegen.scalars import compute_index
from backtest.codegen.writer import Scalar, Scope, UnsupportedError, Writer, get_c_type, make_literal

Index = tuple[Scalar, ...]
Shape = tuple[int, ...]

MAX_STORED_AXIS = 128  # A longer axis, such as time, is streamed: a thread stores one position on it.
_MAX_STORED_ELEMENTS = 2048


@dataclass(eq=False)
class LazyArray:
    """An immutable array.

    Attributes:
        compute: Writes the code for the element at an index, and returns it.
        scope: The block in which the array was defined.
        cost: About how many operations one element takes; 0 for a load.
        buffer: The memory that holds exactly this array, if there is any.
    """

    writer: Writer
    shape: Shape
    dtype: np.dtype
    compute: Callable[[Index], Scalar]
    scope: Scope
    cost: int = 0
    buffer: "Buffer | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Sequence[Scalar]) -> Scalar:
        """Return an element, computed once, and outside every loop whose counter is not in `index`."""
        zero = make_literal(0)
        index = tuple(zero if length == 1 else x for x, length in zip(index, self.shape, strict=True))
        return compute_once(self.writer, self.scope, self, index, lambda: self.compute(index))

    def get_scalar(self) -> Scalar:
        """Return the element of an array of size 1."""
        return self[[make_literal(0)] * len(self.shape)]

    def derive(
        self, shape: Sequence[int], compute: Callable[[Index], Scalar], dtype: Any = None, cost: int = 0
    ) -> "LazyArray":
        """Return an array in the current block, which costs `cost` more for each element than this one."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return LazyArray(
            self.writer, tuple(map(int, shape)), dtype, compute, self.writer.scope, self.cost + cost
        )


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory in row-major order: a kernel's argument, or a thread's local array."""

    writer: Writer
    name: str
    shape: Shape
    dtype: np.dtype

    @classmethod
    def allocate(cls, writer: Writer, shape: Shape, dtype: np.dtype) -> "Buffer":
        """Declare a local array in the current block."""
        if math.prod(shape) > _MAX_STORED_ELEMENTS:
            raise UnsupportedError(f"each parameter set would have to store an array of shape {shape}")
        name = writer.make_name("b")
        writer.write(f"{get_c_type(dtype)} {name}[{max(math.prod(shape), 1)}];")
        return cls(writer, name, shape, dtype)

    def read(self) -> LazyArray:
        """Return the contents. Store nothing here until every element that is needed has been read."""

        def load(index: Index) -> Scalar:
            return self.writer.define(self._get_address(index), self.dtype)

        array = LazyArray(self.writer, self.shape, self.dtype, load, self.writer.scope, buffer=self)
        return fill_array(self.writer, self.shape, array.get_scalar()) if array.size == 1 else array

    def store(self, array: LazyArray) -> None:
        if array.buffer is not self:
            with self.writer.open_loops(self.shape) as index:
                self.writer.write(f"{self._get_address(index)} = {array[index].text};")

    def _get_address(self, index: Index) -> str:
        return f"{self.name}[{flatten_index(self.writer, index, self.shape).text}]"


def compute_once(writer: Writer, scope: Scope, owner: Any, index: Index, compute: Callable[[], Any]) -> Any:
    """Return what `compute` writes for `owner` at `index`, in the outermost block that has both."""
    scope, key = writer.find_scope(index, scope), (owner, *(x.text for x in index))
    if key not in scope.cache:
        with writer.enter(scope):
            scope.cache[key] = compute()
    return scope.cache[key]


def fill_array(writer: Writer, shape: Shape, scalar: Scalar) -> LazyArray:
    return LazyArray(writer, shape, scalar.dtype, lambda _: scalar, scalar.scope or writer.root)


def copy_to_buffer(array: LazyArray) -> Buffer:
    buffer = Buffer.allocate(array.writer, array.shape, array.dtype)
    buffer.store(array)
    return buffer


def flatten_index(writer: Writer, index: Index, shape: Shape) -> Scalar:
    offset = make_literal(0)
    for position, length in zip(index, shape, strict=True):
        offset = compute_index(writer, "add", compute_index(writer, "mul", offset, length), position)
    return offset


def merge_index(axes: Sequence[int], on_axes: Sequence[Scalar], elsewhere: Sequence[Scalar]) -> Index:
    """Return the index that has `on_axes` at `axes`, and `elsewhere`, in order, at the other axes."""
    by_axis, others = dict(zip(axes, on_axes, strict=True)), iter(elsewhere)
    return tuple(by_axis.get(axis) or next(others) for axis in range(len(axes) + len(elsewhere)))


def cache_rows(array: LazyArray) -> LazyArray:
    """Return the same array, stored for each position on its long axes instead of recomputed at each read."""
    long_axes = [axis for axis, length in enumerate(array.shape) if length > MAX_STORED_AXIS]
    short_axes = [axis for axis in range(len(array.shape)) if axis not in long_axes]
    row_shape = tuple(array.shape[axis] for axis in short_axes)
    if not 1 < math.prod(row_shape) <= _MAX_STORED_ELEMENTS:
        return array

    def load(index: Index) -> Scalar:
        position = tuple(index[axis] for axis in long_axes)

        def store_row() -> LazyArray:
            row = array.derive(row_shape, lambda rest: array[merge_index(long_axes, position, rest)])
            return copy_to_buffer(row).read()

        row = compute_once(array.writer, array.scope, (array, "row"), position, store_row)
        return row[[index[axis] for axis in short_axes]]

    return LazyArray(array.writer, array.shape, array.dtype, load, array.scope)
