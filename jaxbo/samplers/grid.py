"""Grid search. Points are computed from their index, so the grid is never held in memory."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.search import Proposal, find_best_available
from jaxbo.core.trials import Trials
from jaxbo.numerics.sampling import draw_uniform, permute_index
from jaxbo.runtime.devices import use_host_device
from jaxbo.space.choice import Choice
from jaxbo.space.constraints import MAX_ENUMERATED_POINTS
from jaxbo.space.parameters import AnyArray
from jaxbo.space.space import Space, UnitCube

_BLOCK_SIZE = 64
_DEFAULT_FLOAT_RESOLUTION = 10  # Used when neither a resolution nor a trial count is known.
_MAX_RESOLUTION = 2**20
_MAX_BRANCHES = 2**16
_SAMPLED_CELLS = 2**16
_WALKED_DRAWS = 2**14  # For each trial in a small feasible region, before uniform draws take over.


@lru_cache(maxsize=64)
def _enumerate_branches(cube: UnitCube) -> tuple[np.ndarray, np.ndarray]:
    """Return a point for each combination of the parent columns, and a mask of its varying columns."""
    points, unsplit = cube.default_point[None], np.tile(cube.is_parent, (1, 1))
    # A column is split only where it is active, so the inactive branches of a tree never multiply.
    while (splittable := unsplit & cube.is_active(points)).any():
        column = min(np.flatnonzero(splittable.any(axis=0)), key=cube.depth.__getitem__)
        copies = np.where(splittable[:, column], cube.levels[column], 1)
        if copies.sum() > _MAX_BRANCHES:
            raise ValueError(
                f"Grid supports at most {_MAX_BRANCHES} combinations of the parameters that when names, got "
                f"at least {copies.sum()}; narrow their ranges, or use Sobol()"
            )
        coordinates, unsplit = (
            np.repeat(x, copies, axis=0) for x in (cube.convert_to_coordinates(points), unsplit)
        )
        coordinates[:, column] = np.concatenate([*map(np.arange, copies)])
        points, unsplit[:, column] = cube.snap_points(cube.convert_to_points(coordinates)), False
    return points, cube.is_active(points) & ~cube.is_parent


class Lattice(NamedTuple):
    """Evenly spaced values of each column, including both bounds, in NumPy or JAX arrays.

    Journals hash the field names.

    Attributes:
        counts: the number of values of each column.
        starts: the index of each branch's first point, and then the size of the lattice. The values are
            capped just above `MAX_ENUMERATED_POINTS`; a lattice of that size is sampled, not enumerated.
    """

    counts: AnyArray
    starts: AnyArray

    @classmethod
    def create_from_counts(cls, cube: UnitCube, counts: np.ndarray) -> "Lattice":
        """Return the lattice with `counts[column]` values in each column of `cube`."""
        with np.errstate(over="ignore"):
            starts = np.cumsum([0, *np.where(_enumerate_branches(cube)[1], counts, 1.0).prod(axis=1)])
        return cls(counts.astype(np.int32), np.minimum(starts, MAX_ENUMERATED_POINTS + 1).astype(np.int32))

    @property
    def size(self) -> AnyArray:
        """The number of points, capped as `starts` is."""
        return self.starts[-1]

    def compute_points(self, cube: UnitCube, index: AnyArray, draws: AnyArray) -> AnyArray:
        """Return the snapped points at `index`, or in a sampled lattice, those that uniform `draws` select.

        `draws` has one more column than the cube, which selects the branch.
        """
        xp, is_enumerated = draws.__array_namespace__(), self.size <= MAX_ENUMERATED_POINTS
        fixed, varies = map(xp.asarray, _enumerate_branches(cube))
        branch = xp.searchsorted(self.starts[1:-1], index, side="right") if len(fixed) > 1 else 0 * index
        branch = xp.where(is_enumerated, branch, (draws[:, -1] * len(fixed)).astype(np.int32))
        counts = xp.where(varies[branch], self.counts, 1)
        strides = xp.maximum(xp.cumprod(counts, axis=1) // counts, 1)
        digits = (index - self.starts[branch])[:, None] // strides % counts
        digits = xp.where(is_enumerated, digits, xp.floor(draws[:, :-1] * counts))

        first, last = cube.convert_to_points(np.array([cube.axes.low, cube.axes.high], float))
        spaced = first + (last - first) * (digits / xp.maximum(counts - 1, 1))
        # At the low end of a log scale several values would round to one integer, so they take the next ones.
        rounded = cube.convert_to_points(xp.maximum(cube.convert_to_coordinates(spaced), digits))
        return xp.where(varies[branch], xp.where(cube.axes.discrete, rounded, spaced), fixed[branch])

    def round_points(self, cube: UnitCube, points: AnyArray, branch_draws: AnyArray) -> AnyArray:
        """Return the nearest points of a sampled lattice, on the branches that `branch_draws` select."""
        xp = points.__array_namespace__()
        cells = (xp.round(points * (self.counts - 1)) + 0.5) / self.counts
        index = xp.zeros(len(points), np.int32)
        return self.compute_points(cube, index, xp.hstack([cells, branch_draws[:, None]]))


def _parse_resolution(space: Space, resolution: Any) -> np.ndarray:
    """Return the number of values of each column, or zero where the trial count determines it."""
    cube, counts = space.cube, np.zeros(space.dimensions, int)
    by_name, default = (dict(resolution), 0) if isinstance(resolution, tuple) else ({}, resolution or 0)
    if unknown := by_name.keys() - set(space.names):
        raise ValueError(f"resolution must have keys among {list(space.names)}, got {unknown.pop()!r}")
    for name, parameter, columns in space.iterate_parameters():
        is_exhaustive = isinstance(parameter, Choice) or cube.is_parent[columns.start]
        if is_exhaustive and name in by_name:
            raise ValueError(f"Grid takes every value of {name!r}; remove that key from resolution={by_name}")
        counts[columns] = cube.levels[columns] if is_exhaustive else by_name.get(name, default)
    return np.minimum(counts, cube.levels)


@lru_cache(maxsize=64)
def _find_coarsest_lattice(problem: Problem, resolution: Any, trial_count: int | None) -> Lattice:
    """Return the coarsest lattice with at least `trial_count` allowed points, refining columns in turn."""
    cube, requested = problem.space.cube, _parse_resolution(problem.space, resolution)
    if trial_count is None or requested.all():
        default = np.where(cube.axes.discrete, np.minimum(cube.levels, 2**30), _DEFAULT_FLOAT_RESOLUTION)
        return Lattice.create_from_counts(cube, np.where(requested, requested, default))
    generator, is_allowed = np.random.default_rng(0), jax.jit(problem.is_allowed)
    draws = generator.random((max(_SAMPLED_CELLS // cube.dimensions, 256), cube.dimensions + 1))

    def build_lattice(refinements: int) -> Lattice:
        counts = 2 + (refinements + np.arange(cube.dimensions)[::-1]) // cube.dimensions
        return Lattice.create_from_counts(
            cube, np.where(requested, requested, np.minimum(counts, cube.levels))
        )

    def estimate_allowed_count(refinements: int) -> float:
        """Return a low estimate of the number of allowed points, so that the grid is not exhausted early."""
        lattice, region = build_lattice(refinements), problem.small_region
        if lattice.size > MAX_ENUMERATED_POINTS and region and len(anchors := region.anchors):
            nearest = lattice.round_points(cube, anchors, np.resize(draws[:, -1], len(anchors)))
            hits = nearest[np.asarray(is_allowed(nearest))]
            count = len(np.unique(hits, axis=0))
            # If the anchors never share a point, the lattice has far more allowed points than anchors.
            return trial_count if count == len(hits) >= len(anchors) // 4 else count
        if problem.constraint is None or lattice.size > MAX_ENUMERATED_POINTS:
            return lattice.size
        is_exact = lattice.size <= len(draws)
        index = np.arange(len(draws)) % lattice.size if is_exact else (draws[:, 0] * lattice.size).astype(int)
        count = np.asarray(is_allowed(lattice.compute_points(cube, index, draws)))[: lattice.size].sum()
        return count if is_exact else (count - 3 * count**0.5) / len(draws) * lattice.size

    with use_host_device(), jax.core.eval_context():  # A search may start under `jit`.
        refinements = range(_MAX_RESOLUTION * cube.dimensions)
        return build_lattice(bisect_left(refinements, float(trial_count), key=estimate_allowed_count))


@dataclass(frozen=True)
class Grid:
    """Try every combination of evenly spaced values in a shuffled order. The search is then exhausted.

    Args:
        resolution: the maximum number of values of each numeric parameter, including both bounds, or a dict
            of those numbers by name. By default it is the lowest that provides the search's trial count. A
            `Choice`, or a parameter that a `when` names, always takes all its values.
    """

    resolution: int | Mapping[str, int] | tuple[tuple[str, int], ...] | None = None

    has_linear_cost: ClassVar[bool] = True
    selects_point: ClassVar[bool] = True

    def __post_init__(self) -> None:
        value: Any = self.resolution
        if isinstance(value, Mapping):
            vars(self)["resolution"] = tuple(value.items())
        counts = value.values() if isinstance(value, Mapping) else [] if value is None else [value]
        if not all(isinstance(count, Integral) and 2 <= int(count) <= _MAX_RESOLUTION for count in counts):
            raise ValueError(f"resolution must be an integer in [2, 2**20] or a dict of those, got {value!r}")

    def plan_trials(self, problem: Problem, trial_count: int | None) -> tuple:
        """Return the initial memory: the lattice, and the position reached in its shuffled order."""
        return _find_coarsest_lattice(problem, self.resolution, trial_count), np.int32(0)

    def propose(self, memory: Any, key: jax.Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose the next available point in the shuffled order."""
        (lattice, start), cube = memory, problem.space.cube
        # A sampled lattice is reported as exhausted after this many unsuccessful draws.
        end = jnp.where(lattice.size > MAX_ENUMERATED_POINTS, start + MAX_ENUMERATED_POINTS, lattice.size)

        def scan_block(state: tuple) -> tuple:
            positions = state[0] + jnp.arange(_BLOCK_SIZE, dtype=np.int32)
            index = permute_index(key, positions % lattice.size, lattice.size)
            draws = draw_uniform(key, (_BLOCK_SIZE, cube.dimensions + 1), state[0] + 1)
            points = lattice.compute_points(cube, index, draws)

            def sample_feasible_region() -> jax.Array:
                walked = problem.draw_feasible(trials, key, _BLOCK_SIZE, state[0])
                return lattice.round_points(cube, walked, draws[:, -1])

            if problem.small_region:
                is_walking = (lattice.size > MAX_ENUMERATED_POINTS) & (state[0] - start < _WALKED_DRAWS)
                points = jax.lax.cond(is_walking, sample_feasible_region, lambda: points)
            preference = jnp.where(positions < end, 0.0, -np.inf)
            first, found = find_best_available(problem, trials, points, preference)
            return positions[jnp.where(found, first, -1)] + 1, points[first], found

        initial = start, trials.points[0], jnp.array(False)
        position, point, found = jax.lax.while_loop(lambda x: ~x[2] & (x[0] < end), scan_block, initial)
        return (lattice, position), Proposal.create_from_point(point, found, trials)
