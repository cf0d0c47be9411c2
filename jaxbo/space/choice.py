"""The categorical parameter `Choice`, and `TracedChoice`, the form in which traced code receives it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import numpy as np

from jaxbo.space.mutable_options import get_original
from jaxbo.space.parameters import AnyArray, Axis, Parameter, cast_integers, compute_value_key


def _match_options(options: Sequence[Any], value: Any) -> list[bool]:
    """Return whether each option equals `value`, ignoring numeric types: 32 matches 32.0."""
    key = compute_value_key(value, typed=False)
    return [compute_value_key(option, typed=False) == key for option in options]


def _select_option(options: Sequence[Any], index: AnyArray) -> Any:
    """Return `options[index]` for an `index` that may be traced.

    The result is an array if all options are numbers or arrays of one shape, and otherwise a `TracedChoice`.
    """
    is_numeric = all(isinstance(x, int | float | np.generic | np.ndarray | jax.Array) for x in options)
    if is_numeric and len(set(map(np.shape, options))) == 1:
        xp, table = index.__array_namespace__(), np.array(options)
        if table.dtype.kind in "biuf":
            return xp.asarray(cast_integers(xp, table, options) if table.dtype.kind in "iu" else table)[index]
    return TracedChoice(index, _StaticOptions(tuple(options)))


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Parameter):
    """A categorical parameter that takes one of `options`, which may be any Python values.

    Args:
        ordered: whether adjacent options give similar results. Otherwise all options are equidistant.
        when: the values of other parameters for which this one is active, such as `{"solver": "sgd"}`.
    """

    options: Sequence[Any]
    ordered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        options: Any = self.options
        # The order of a set changes between processes, and the trials of a seed would change with it.
        if not isinstance(options, Iterable) or isinstance(options, str | bytes | set | frozenset | Mapping):
            raise ValueError(f"{self}: options must be a list, as in Choice(['adam', 'sgd'])")
        if not isinstance(self.ordered, bool | np.bool_):
            raise ValueError(f"{self}: ordered must be True or False; pass all options in one list")
        options = tuple(np.asarray(options).tolist() if getattr(options, "ndim", None) == 1 else options)
        if not options:
            raise ValueError("Choice([]) has no options; pass a list of at least one option")
        index_by_key: dict[Any, int] = {}
        vars(self).update(options=options, ordered=bool(self.ordered), _index_by_key=index_by_key)
        for index, option in enumerate(options):
            if index_by_key.setdefault(compute_value_key(option), index) != index:
                raise ValueError(f"{self}: options must be unique, but {option!r} is repeated; remove one")

    @property
    def axis(self) -> Axis:
        count = len(self.options)
        return Axis(0, count - 1, discrete=True, unordered=not self.ordered, default=0.5 / count)

    def decode_array(self, coordinates: AnyArray) -> Any:
        return _select_option(self.options, coordinates.astype(int))

    def decode_value(self, coordinates: np.ndarray) -> Any:
        return self.options[int(coordinates)]

    def encode_value(self, value: Any) -> np.ndarray | None:
        value = get_original(value)
        index = vars(self)["_index_by_key"].get(compute_value_key(value))
        # 32.0 matches the option 32, unless 32.0 is an option too.
        if index is None and sum(matches := _match_options(self.options, value)) == 1:
            index = matches.index(True)
        return None if index is None else np.array(float(index))


@dataclass(frozen=True)
class _StaticOptions:
    """Options as static pytree metadata, which must be hashable even if they are not."""

    options: tuple[Any, ...]

    def __eq__(self, other: object) -> bool:
        key = compute_value_key(self.options)
        return isinstance(other, _StaticOptions) and key == compute_value_key(other.options)

    def __hash__(self) -> int:
        return len(self.options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class TracedChoice:
    """The value of a `Choice` with non-numeric options in traced code. It is a pytree.

    Compare it with `==` and `!=`, call it if the options are functions, and index or unpack it if they are
    sequences. `index` is the position of the option, and `map` applies any other function to it.
    """

    index: AnyArray
    _static: _StaticOptions = field(metadata={"static": True})

    __array_ufunc__ = None  # Makes NumPy scalars defer comparisons to this class.

    @property
    def options(self) -> tuple[Any, ...]:
        """All options of the `Choice`."""
        return self._static.options

    def item(self) -> Any:
        """Return the option itself, outside any transformation; after one `vmap`, a list of options."""
        index = np.asarray(self.index).tolist()
        return [self.options[each] for each in index] if isinstance(index, list) else self.options[index]

    def map(self, function: Callable[[Any], Any]) -> Any:
        """Return `function(option)`, where `function` is ordinary Python and depends only on the option."""
        return _select_option([function(option) for option in self.options], self.index)

    def __eq__(self, other: object) -> AnyArray:
        if isinstance(other, TracedChoice):
            table = np.ravel([_match_options(other.options, option) for option in self.options])
            return _select_option(list(table), self.index * len(other.options) + other.index)
        if isinstance(other, jax.core.Tracer):
            self._reject_operation()
        if not any(matches := _match_options(self.options, other)):
            raise ValueError(f"{other!r} is not among the options {list(self.options)}; compare with one")
        return _select_option(matches, self.index)

    def __ne__(self, other: object) -> AnyArray:
        return ~(self == other)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        branches = [lambda option=option: option(*arguments, **keywords) for option in self.options]
        return jax.lax.switch(self.index, branches)

    def __getitem__(self, key: Any) -> Any:
        return self.map(lambda option: option[key])

    def __len__(self) -> int:
        lengths = {len(option) if isinstance(option, tuple | list) else None for option in self.options}
        if len(lengths) > 1 or (length := lengths.pop()) is None:
            self._reject_operation()
        return length

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _reject_operation(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"in compiled code, a Choice among {list(self.options)} is an index, not the option itself; "
            "compare it with an option using == or !=, or use .map(function) for any other operation"
        )

    __bool__ = __hash__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _reject_operation

    def __repr__(self) -> str:
        return f"TracedChoice(index={self.index}, options={list(self.options)})"
