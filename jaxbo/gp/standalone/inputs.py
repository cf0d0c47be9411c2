"""Converting a user's arrays and tables to float64, matching columns by name and rows by index label.

Tables are recognised by their attributes, since this package does not import pandas.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxbo.gp.kernels import Custom, Stationary
from jaxbo.gp.model import Duration, Kernel, map_leaves, map_setting
from jaxbo.gp.times import TimeAxis, read_times


def _read_numbers(name: str, data: Any) -> np.ndarray:
    """Return `data` as a new float64 array, or raise if a value is missing, complex or not a number."""
    if np.ma.is_masked(data) or np.iscomplexobj(data):
        raise ValueError(f"{name} must hold real numbers, got masked or complex values; drop those rows")
    try:
        numbers = np.array(data, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, without missing values: {error}") from error
    if (is_invalid := ~(abs(numbers) < 1e100)).any():
        raise ValueError(f"{name} must hold finite numbers below 1e100, got {numbers[is_invalid][0]}")
    return numbers


def _get_index(data: Any) -> Any:
    """Return the pandas index of `data`, or `None`."""
    if isinstance(data, Mapping):
        indices = [index for index in map(_get_index, data.values()) if index is not None]
        if not all(index.equals(indices[0]) for index in indices):
            raise ValueError("the columns of x have different indexes; align them with pandas.DataFrame(x)")
        return indices[0] if indices else None
    index = getattr(data, "index", None)
    return index if hasattr(index, "get_indexer") else None


def _has_default_labels(labels: Any) -> bool:
    """Return whether `labels` are 0, 1, 2, ..., as pandas numbers rows and columns by default."""
    return all(isinstance(label, int | np.integer) and label == index for index, label in enumerate(labels))


def _split_columns(x: Any) -> tuple[tuple | None, list]:
    """Return the column names of `x`, or `None` if it has none, and its flat columns."""
    if hasattr(x, "iloc") and x.ndim == 2:  # By position, since names may repeat.
        return tuple(x.columns), [x.iloc[:, position] for position in range(x.shape[1])]
    if isinstance(x, list | tuple) and x and hasattr(x[0], "keys"):  # One mapping or Series for each row.
        return tuple(x[0].keys()), [[row[name] for row in x] for name in x[0].keys()]  # noqa: SIM118
    names = x.keys() if isinstance(x, Mapping) else getattr(getattr(x, "dtype", None), "names", None)
    if names is None:
        names = getattr(x, "column_names", None) or getattr(x, "columns", None)
    if names is not None:
        return tuple(names), [x[name] if np.ndim(x[name]) else np.atleast_1d(x[name]) for name in names]
    if np.ndim(x) == 1:
        return None, [x]
    array = np.asanyarray(x)
    if array.dtype.kind in "MmU" and isinstance(x, list | tuple):
        array = np.array(x, object)  # NumPy would cast the numbers in each row to that type.
    if array.ndim > 2:
        raise ValueError(f"x must have shape (points, inputs) and not be empty, got shape {array.shape}")
    return None, list(array.reshape(1, 1) if array.ndim == 0 else array.T)


class InputSchema(NamedTuple):
    """The columns of the `x` that a model was fitted to, by which it reads every later `x`."""

    names: tuple | None
    time_axes: tuple[TimeAxis | None, ...]  # `None` for a column of numbers.
    series_name: Any = None  # If `x` was one Series: selects its column from a table.

    @classmethod
    def create_from_inputs(cls, x: Any) -> "InputSchema":
        """Return the schema of the training inputs `x`."""
        names, columns = _split_columns(x)
        axes = tuple(times and TimeAxis.create_from_times(times) for times in map(read_times, columns))
        return cls(names, axes, getattr(x, "name", None) if names is None else None)

    def encode_points(self, x: Any) -> np.ndarray:
        """Return `x` as float64 of shape (points, inputs), in the training data's column order and units."""
        columns = self._select_columns(x)
        shapes = {np.shape(column) for column in columns}
        if len(columns) != len(self.time_axes) or len(shapes) != 1 or (0,) in shapes:
            raise ValueError(
                f"x must have shape (points, {len(self.time_axes) or 'inputs'}) and not be empty, "
                f"got {len(columns)} columns of shape {sorted(shapes)}"
            )
        return np.column_stack([self._encode_column(*pair) for pair in enumerate(columns)])

    def _select_columns(self, x: Any) -> list:
        index = _get_index(x)
        if self.names and index is not None and np.ndim(x) == 1 and set(self.names) <= set(index):
            x = x if len(self.names) == 1 and _has_default_labels(self.names) else [x]  # One row of a table.
        names, columns = _split_columns(x)
        if names is None or names == self.names:
            return columns
        if self.names is None:
            return [columns[names.index(self.series_name)]] if self.series_name in names else columns
        if all(names.count(name) == self.names.count(name) == 1 for name in self.names):
            return [columns[names.index(name)] for name in self.names]
        if set(names).isdisjoint(self.names) and any(map(_has_default_labels, (names, self.names))):
            return columns
        raise ValueError(
            f"x must have the fitted columns {list(self.names)}, got {list(names)}; "
            "pass each fitted column once, or an array in that column order"
        )

    def _encode_column(self, position: int, column: Any) -> np.ndarray:
        axis, name = self.time_axes[position], f"column {position} of x"
        times = read_times(column, parse_strings=axis is not None)
        actual, expected = (source.kind if source else "numbers" for source in (times, axis))
        if actual != expected:
            raise ValueError(f"{name} must hold {expected}, as it did in the fit, got {actual}")
        if times is None or axis is None:
            return _read_numbers("x", column)
        if np.isnat(times.values).any():
            raise ValueError(f"{name} must hold valid times, got NaT; drop those rows")
        return axis.encode_times(times.values)

    def convert_durations(self, kernel: Kernel) -> Kernel:
        """Return `kernel` with its lengthscales and periods in the units of the encoded inputs."""

        def convert_leaf(leaf: Kernel) -> Kernel:
            if isinstance(leaf, Custom):
                settings = {name: map_setting(self._convert_duration, value) for name, value in leaf.settings}
                return Custom(leaf.function, **settings)  # type: ignore[arg-type]
            if not isinstance(leaf, Stationary):
                return leaf
            name, setting = leaf.distance_name, getattr(leaf, leaf.distance_name)
            converted: Any = map_setting(lambda value: self._convert_distances(name, value), setting)
            return leaf if converted == setting else replace(leaf, **{name: converted})

        return map_leaves(convert_leaf, kernel)

    def _convert_duration(self, value: float) -> float:
        """Convert a hyperparameter of a `Custom` kernel, which belongs to no particular input."""
        if not isinstance(value, Duration):
            return value
        units = {axis.days_per_unit for axis in self.time_axes if axis}
        if len(units) != 1:
            raise ValueError(
                f"a duration of {value} days in Custom requires time columns of one unit in x, got "
                f"{len(units)} units; pass a number"
            )
        return value / units.pop()

    def _convert_distances(self, name: str, setting: Any) -> Any:
        """Convert a lengthscale or period, given for all inputs or for each, to the unit of each input."""
        values = setting if isinstance(setting, tuple) else (setting,) * len(self.time_axes)
        if len(values) != len(self.time_axes):
            return setting  # The prior reports the mismatch.
        converted = []
        for position, (value, axis) in enumerate(zip(values, self.time_axes, strict=True)):
            if isinstance(value, Duration) and axis is None:
                raise ValueError(
                    f"{name} is a duration, but column {position} of x holds numbers; pass a number"
                )
            if axis and not isinstance(value, Duration) and not (axis.has_unit_spacing and value < 1e8):
                raise ValueError(
                    f"{name}={value} has no unit, and column {position} of x holds {axis.kind}; "
                    "pass a duration, such as np.timedelta64(24, 'h')"
                )
            converted.append(value / axis.days_per_unit if axis and isinstance(value, Duration) else value)
        return setting if tuple(converted) == values else tuple(converted)


def _align_rows(name: str, values: np.ndarray, labels: Any, expected: Any) -> np.ndarray | None:
    """Return `values`, whose index is `labels`, in the order of `expected`; `None` if those are unrelated."""
    if labels is None or expected is None:
        return None
    if labels.equals(expected):
        return values
    is_shared = expected.isin(labels)
    is_renumbered = _has_default_labels(labels) or _has_default_labels(expected)
    if is_shared.all() and labels.is_unique and expected.is_unique:
        if is_renumbered:  # The default index may hold the original labels, or come from `reset_index`.
            raise ValueError(
                f"the index of {name} is a permutation of that of the other arguments, and one of them "
                f"is the default 0, 1, 2, ...; pass {name}.to_numpy() to match rows by position, "
                f"or {name}.loc[x.index] to match them by label"
            )
        return values[labels.get_indexer(expected)]
    if not is_shared.any() or is_renumbered:
        return None
    raise ValueError(
        f"the index of {name} has repeated labels or only some of the labels of x; "
        f"align them, or pass {name}.to_numpy() to match rows by position"
    )


def _read_outputs(name: str, data: Any) -> np.ndarray:
    if read_times(np.ravel(data)):
        raise ValueError(f"{name} must hold numbers, got times; divide durations by np.timedelta64(1, 's')")
    return _read_numbers(name, data)


def read_observations(x: Any, y: Any, standard_error: Any, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` and `standard_error` as float64 arrays of shape (`row_count`,), in the row order of `x`."""
    values, errors = _read_outputs("y", y), _read_outputs("standard_error", standard_error)
    if values.shape != (row_count,):
        raise ValueError(f"y must have shape ({row_count},), one value for each row of x, got {values.shape}")
    if errors.shape not in ((), values.shape) or (errors < 0).any():
        raise ValueError(f"standard_error must be 1 or {row_count} numbers of at least 0, got {errors}")
    labels = _get_index(x)
    if hasattr(x, "get_indexer") and x.is_unique and (index := _get_index(y)) is not None:
        labels = x if x.isin(index).all() else None  # A pandas index labels its own rows.
    if (aligned := _align_rows("y", values, _get_index(y), labels)) is not None:
        values = aligned
    for expected in (labels,) if aligned is not None else (_get_index(y), labels):
        aligned_errors = _align_rows("standard_error", errors, _get_index(standard_error), expected)
        if aligned_errors is not None:
            return values, aligned_errors
    return values, np.broadcast_to(errors, values.shape)
