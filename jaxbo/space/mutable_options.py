"""Isolation of a `Choice`'s mutable options, so that one trial's side effects do not reach the next.

An estimator, which `set_params` mutates by design, is passed to the objective as a copy. Any other option is
passed by reference, and `OptionGuard` reverts changes to it.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

_MAX_DEPTH = 4
_MAX_ITEMS = 10_000  # A larger container or array is data, and too slow to save for each study.

_original_by_id: dict[int, Any] = {}  # Keyed by the id of each live copy of an estimator.


def is_estimator(option: Any) -> bool:
    """Return whether `option` is an object with scikit-learn's `set_params`."""
    return hasattr(option, "set_params") and not isinstance(option, type)


def copy_estimator(name: str, params: Mapping[str, Any]) -> Any:
    """Return a copy of the estimator `params[name]`, with the params named `name__...` set on it.

    An estimator that cannot be copied, because it holds a lock or a connection, is returned itself.
    """
    original = get_original(params[name])
    try:
        estimator = copy.deepcopy(original)
    except Exception:  # A user's object may raise anything when it is copied.
        return original
    _original_by_id[id(estimator)] = original
    weakref.finalize(estimator, _original_by_id.pop, id(estimator), None)
    parameter_names = estimator.get_params() if hasattr(estimator, "get_params") else ()
    nested_names = [key for key in parameter_names if f"{name}__{key}" in params]
    estimator.set_params(**{key: copy.deepcopy(params[f"{name}__{key}"]) for key in nested_names})
    return estimator


def get_original(value: Any) -> Any:
    """Return the option of which `value` is a copy, or else `value`."""
    return _original_by_id.get(id(value), value)


def copy_containers(option: Any) -> Any:
    """Return `option` with new lists, dicts and sets around the same items, for one of several threads."""
    if type(option) is dict:
        return {key: copy_containers(item) for key, item in option.items()}
    if type(option) in (list, set):
        return type(option)(map(copy_containers, option))
    return option


class OptionGuard:
    """Saves the state of each option when it is first passed to the objective, and restores it on request."""

    def __init__(self) -> None:
        self._restorers: dict[int, tuple[Any, list[Callable[[], None]]]] = {}  # By the option's id.

    def save_option(self, option: Any) -> None:
        """Record the current state of `option`, unless it has already been saved."""
        if id(option) not in self._restorers:
            self._restorers[id(option)] = option, list(_create_restorers(option, _MAX_DEPTH))

    def restore_option(self, option: Any) -> None:
        """Revert `option` to its saved state, if it has one."""
        for restore in self._restorers.get(id(option), (None, ()))[1]:
            restore()

    def restore_all(self) -> None:
        """Revert every saved option."""
        for option, _ in self._restorers.values():
            self.restore_option(option)


def _create_restorers(value: Any, depth: int) -> Iterator[Callable[[], None]]:
    """Yield a function for each mutable part of `value`, which restores that part's current state."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable and value.size <= _MAX_ITEMS:
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, list | tuple | dict | set):
        if depth and len(value) <= _MAX_ITEMS:
            if not isinstance(value, tuple):
                yield partial(_restore_container, value, copy.copy(value))
            for item in value.values() if isinstance(value, dict) else value:
                yield from _create_restorers(item, depth - 1)
    elif isinstance(attributes := getattr(value, "__dict__", None), dict) and not hasattr(value, "__name__"):
        # Only assignments to public attributes are reverted: the others may be a cache or a log.
        yield partial(attributes.update, {x: item for x, item in attributes.items() if not x.startswith("_")})


def _restore_container(container: Any, saved: Any) -> None:
    def list_ids(items: Any) -> list[int]:
        return list(map(id, [*items, *items.values()] if isinstance(items, dict) else items))

    if list_ids(container) != list_ids(saved):  # Another thread may be reading one that has not changed.
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(saved)
