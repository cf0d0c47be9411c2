"""The trial table, which is the only record of a search, and the random numbers that derive from it."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbo.numerics.sampling import draw_uniform
from jaxbo.runtime.devices import allocate_aligned
from jaxbo.space.parameters import AnyArray
from jaxbo.space.space import UnitCube

EMPTY, PENDING, DONE, FAILED = range(4)  # The status of a row.


class KeyOffset:
    """The offset that each consumer adds to a search's random key, so that no two share random numbers."""

    POOL, POOL_SAMPLES, FALLBACKS, WEIGHTS, GROUPS, GROUP_SIGNS, SUBSET, FRONT, WALK = range(1, 10)


def _set_rows(column: AnyArray, rows: AnyArray, value: AnyArray) -> AnyArray:
    """Return a copy of `column` with `value` in `rows`. A JAX column ignores rows past its end."""
    if isinstance(column, np.ndarray):
        column = column.copy()
        column[rows] = value
        return column
    return column.at[rows].set(value, mode="drop")


class Measurement(NamedTuple):
    """The result of one trial, in the sign conventions of the columns of `Trials`."""

    score: AnyArray
    error: AnyArray
    slack: AnyArray
    goals: AnyArray


class Trials(NamedTuple):
    """A table of fixed capacity with one row for each trial, filled from row 0.

    The methods accept NumPy and JAX columns alike, and return a new table unless stated otherwise.

    Attributes:
        points: the snapped point of each trial on the unit cube, in shape (capacity, dimensions).
        fingerprints: `UnitCube.hash_points(points)`. Code that replaces `points` must replace these too.
        scores: the first goal, signed so that higher is better; minus infinity unless the row is done.
        errors: the known standard error of each score, or zero.
        slacks: the margin by which each outcome limit is met, in its own units and in shape
            (capacity, limits). It is negative for a violation, and zero unless the row is done.
        goals: every goal, signed so that higher is better, in shape (capacity, goals). A problem with a
            single goal has no columns here.
        budgets: the fraction of the full budget at which each trial runs.
        status: `EMPTY`, `PENDING`, `DONE` or `FAILED`.
        used: the number of rows that have been filled.
    """

    points: AnyArray
    fingerprints: AnyArray
    scores: AnyArray
    errors: AnyArray
    slacks: AnyArray
    goals: AnyArray
    budgets: AnyArray
    status: AnyArray
    used: AnyArray

    @classmethod
    def create_empty(
        cls, capacity: int, dimensions: int, limit_count: int = 0, goal_count: int = 0
    ) -> "Trials":
        """Return a NumPy table without trials, aligned so that a compiled program reads it without a copy."""
        trials = cls(
            points=allocate_aligned((capacity, dimensions)),
            fingerprints=allocate_aligned((capacity,), np.uint32),
            scores=allocate_aligned((capacity,)),
            errors=allocate_aligned((capacity,)),
            slacks=allocate_aligned((capacity, limit_count)),
            goals=allocate_aligned((capacity, goal_count)),
            budgets=allocate_aligned((capacity,)),
            status=allocate_aligned((capacity,), np.int32),
            used=np.int32(0),
        )
        trials.scores[:], trials.budgets[:], trials.status[:] = -np.inf, 1.0, EMPTY
        return trials

    @property
    def capacity(self) -> int:
        """The number of rows, including empty ones."""
        return len(self.scores)

    @property
    def feasible(self) -> AnyArray:
        """A mask of the rows that are done and meet every outcome limit."""
        return (self.status == DONE) & (self.slacks >= 0).all(axis=1)

    def copy_with_capacity(self, capacity: int) -> "Trials":
        """Return a NumPy table of `capacity` rows that holds a copy of the used rows."""
        widths = (column.shape[1] for column in (self.points, self.slacks, self.goals))
        copy, rows = Trials.create_empty(capacity, *widths), slice(self.used)
        copy.write_rows(rows, self.take_rows(rows))
        return copy._replace(used=self.used)

    def write_rows(self, rows: AnyArray, source: "Trials") -> None:
        """Write all rows of `source` into `rows` of this NumPy table. This is the only in-place update."""
        for column, values in zip(self[:-1], source[:-1], strict=True):
            column[rows] = values

    def take_rows(self, rows: AnyArray) -> "Trials":
        """Return a table of only `rows`. It keeps `used`, so nothing may be appended to it."""
        return Trials._make([*(column[rows] for column in self[:-1]), self.used])

    def filter_by_budget(self, budget: AnyArray) -> "Trials":
        """Return a table in which every row at another budget fraction than `budget` appears empty."""
        xp, matches = self.scores.__array_namespace__(), abs(self.budgets - budget) <= 1e-6 * budget
        return self._replace(scores=xp.where(matches, self.scores, -np.inf), status=self.status * matches)

    def append_pending(
        self, cube: UnitCube, point: AnyArray, is_valid: AnyArray = True, budget: AnyArray = 1.0
    ) -> "Trials":
        """Append a pending trial at `point`. Unless `is_valid`, which may be traced, its row stays empty."""
        return self._replace(
            points=_set_rows(self.points, self.used, point),
            fingerprints=_set_rows(self.fingerprints, self.used, cube.hash_points(point)),
            budgets=_set_rows(self.budgets, self.used, budget),
            status=_set_rows(self.status, self.used, np.int32(PENDING) * is_valid),
            used=self.used + is_valid,
        )

    def record_results(self, rows: AnyArray, measurement: Measurement) -> "Trials":
        """Record the result of one row, or of several. A NaN or an infinity marks the trial as failed.

        In a JAX table, a row past the end is ignored.
        """
        xp = self.scores.__array_namespace__()
        score, error, slack, goals = map(xp.asarray, measurement)
        finite = xp.isfinite(score) & xp.isfinite(error)
        finite &= xp.isfinite(slack).all(axis=-1) & xp.isfinite(goals).all(axis=-1)
        return self._replace(
            scores=_set_rows(self.scores, rows, xp.where(finite, score, -np.inf)),
            errors=_set_rows(self.errors, rows, xp.where(finite, abs(error), 0.0)),
            slacks=_set_rows(self.slacks, rows, xp.where(finite[..., None], slack, 0.0)),
            goals=_set_rows(self.goals, rows, xp.where(finite[..., None], goals, 0.0)),
            status=_set_rows(self.status, rows, xp.where(finite, np.int32(DONE), np.int32(FAILED))),
        )

    def get_eligible_mask(self) -> AnyArray:
        """Return which rows can be the best: the feasible ones at the highest budget that has a result."""
        return self.filter_by_budget((self.budgets * (self.status == DONE)).max()).feasible

    def find_best_row(self) -> AnyArray:
        """Return the eligible row with the highest score. The caller must check that one is eligible."""
        xp = self.scores.__array_namespace__()
        return xp.where(self.get_eligible_mask(), self.scores, -np.inf).argmax()

    def find_best_among(self, mask: AnyArray) -> AnyArray:
        """Return the finished row in `mask` that violates the limits least, breaking ties by score."""
        xp = self.scores.__array_namespace__()
        if self.slacks.shape[1]:
            violation = xp.maximum(-self.slacks, 0.0) * mask[:, None]
            # Limits have different units, so each is normalised by its largest violation.
            violation = (violation / xp.maximum(violation.max(axis=0), 1e-30)).sum(axis=1)
            mask = mask & (violation <= xp.where(mask, violation, np.inf).min())
        return xp.where(mask, self.scores, -np.inf).argmax()

    def find_parent(self, row: AnyArray) -> AnyArray:
        """Return the finished row with the same point as `row` at the next lower budget, or -1."""
        same = (abs(self.points - self.points[row]) < 1e-12).all(axis=1)
        lower = self.budgets * (same & (self.status == DONE) & (self.budgets < self.budgets[row]))
        return self.scores.__array_namespace__().where(lower.any(), lower.argmax(), -1)

    def find_parents(self) -> np.ndarray:
        """Return the parent of each used row of a NumPy table, comparing only rows of equal fingerprint."""
        parents, order = np.full(self.used, -1), np.argsort(self.fingerprints[: self.used], kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(self.fingerprints[order])) + 1):
            if len(rows) > 1:
                indices = list(map(self.take_rows(rows).find_parent, range(len(rows))))
                parents[rows] = np.append(rows, -1)[indices]
        return parents

    def draw_points(self, key: jax.Array, count: int) -> jax.Array:
        """Return `count` uniform points that are new for each trial. Stream 0 is reserved for designs."""
        return draw_uniform(key, (count, self.points.shape[1]), self.used + 1)
