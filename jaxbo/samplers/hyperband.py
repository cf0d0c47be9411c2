"""Successive halving and Hyperband: run many points at a low budget, and promote the best to higher ones.

A *rung* is an index into the ascending budgets. A point belongs to a *bracket* of its lowest rung, and the
points that start on one rung are divided into brackets in row order. The brackets are thus derived from the
trial table alone, so any history can be continued and no schedule has to be stored.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbo.core import search
from jaxbo.core.problem import Problem
from jaxbo.core.search import Proposal, Sampler, select_point
from jaxbo.core.trials import DONE, EMPTY, FAILED, PENDING, Trials
from jaxbo.samplers.random import Random
from jaxbo.space.space import UnitCube

_MIN_MODELLED_RESULTS = 10  # New points are modelled on the highest rung that has this many results.
_MAX_BUDGET_RATIO = 1e9


class Memory(NamedTuple):
    """The state between proposals. Journals hash the field names.

    A search that is too short for its first bracket starts fewer points, so that one reaches the full budget.
    """

    inner: Any  # The memory of the sampler that proposes new points.
    first_size: Any  # The number of points that the first bracket starts.
    first_length: Any  # The number of trials in the first bracket.


class _Lineage(NamedTuple):
    """The links between the rows that evaluate the same point at different budgets."""

    trials: Trials  # Rows at a budget that is not a rung appear empty.
    rung: Array
    root: Array  # The row of the same point on its lowest rung.
    is_promoted: Array  # Whether the point is on a higher rung too.
    entries: Array  # Shape (rungs, capacity): whether a point starts with this row, on that rung.

    @classmethod
    def create_from_trials(cls, cube: UnitCube, trials: Trials, fractions: np.ndarray) -> "_Lineage":
        """Link the rows of `trials`, given the fraction of the full budget of each rung."""
        on_rung = jax.vmap(lambda fraction: trials.filter_by_budget(fraction).status != EMPTY)(fractions)
        rung, has_rung, rows = on_rung.argmax(axis=0), on_rung.any(axis=0), jnp.arange(trials.capacity)
        hashes = cube.hash_points(trials.points)  # Those in the table may be from another precision.
        order = jnp.lexsort((rung, hashes, ~has_rung))
        is_repeat = jnp.append(False, (hashes[order[1:]] == hashes[order[:-1]]) & has_rung[order[1:]])
        root = rows.at[order].set(order[lax.cummax(jnp.where(is_repeat, 0, rows))])
        is_promoted = has_rung.at[order].set(jnp.roll(is_repeat, -1))
        trials = trials._replace(status=trials.status * has_rung)
        return cls(trials, rung, root, is_promoted, on_rung & (root == rows))

    def build_rung_table(self, rung: Array) -> Trials:
        """Return a table with each point once: with its result on `rung`, or else as pending or failed."""
        trials = self.trials
        on_rung = (self.rung == rung) & (trials.status != EMPTY)
        off_rung = ~jnp.zeros_like(on_rung).at[self.root].max(on_rung)[self.root] & ~self.is_promoted
        status = jnp.where((trials.status == EMPTY) | (trials.status == FAILED), trials.status, PENDING)
        return trials._replace(
            status=jnp.where(on_rung, trials.status, status * off_rung),
            scores=jnp.where(on_rung, trials.scores, -np.inf),
            errors=trials.errors * on_rung,
            slacks=trials.slacks * on_rung[:, None],
            budgets=jnp.ones_like(trials.budgets),
        )

    def find_promotable(self, sizes: Array, eta: int) -> tuple[Array, Array, Array]:
        """Return three masks of the rows that could be promoted, each a subset of the next.

        Brackets start `sizes[rung]` points, and keep one in `eta` on each further rung.

        Returns:
            due: the bracket is full, and the next rung has a free slot.
            early: the same, if no more points were to join the bracket.
            possible: the trial succeeded, and no trial that it competes with is pending.
        """
        status, rung, rung_count = self.trials.status, self.rung, len(sizes)
        first_rung = rung[self.root]
        index = jnp.cumsum(self.entries, axis=1)[first_rung, self.root] - 1
        bracket = jnp.maximum(index, 0) // sizes[first_rung] * rung_count + first_rung
        started = jnp.zeros((len(rung) * rung_count, rung_count + 1), np.int32)
        started = started.at[bracket, rung].add((status != EMPTY).astype(np.int32))
        lowest_pending = jnp.full(len(started), rung_count)
        lowest_pending = lowest_pending.at[bracket].min(jnp.where(status == PENDING, rung, rung_count))

        possible = (status == DONE) & ~self.is_promoted & (rung < rung_count - 1)
        possible &= rung < lowest_pending[bracket]
        size = started[bracket, first_rung]
        slot_count = jnp.maximum(size // eta ** (rung + 1 - first_rung), 1)
        early = possible & (started[bracket, rung + 1] < slot_count)
        return early & (size >= sizes[first_rung]), early, possible


def _compute_budgets(low: float, high: float, eta: int) -> tuple[float, ...]:
    """Validate `min_budget`, `max_budget` and `eta`, and return the ascending budgets."""
    if not isinstance(eta, Integral) or eta < 2:
        raise ValueError(f"eta must be an integer of at least 2, got {eta!r}")
    for name, budget in (("min_budget", low), ("max_budget", high)):
        if not (isinstance(budget, Real) and 0 < float(budget) < math.inf):
            raise ValueError(f"{name} must be a positive finite number, got {budget!r}")
    if low > high:
        raise ValueError(f"min_budget must not exceed max_budget, got {low} > {high}; swap them")
    if high > _MAX_BUDGET_RATIO * low:
        raise ValueError(f"max_budget / min_budget must be at most 1e9, got {high} / {low}; raise min_budget")
    # Powers are compared because log(243) / log(3) evaluates to 4.999.
    powers = [int(eta) ** k for k in range(30, -1, -1) if low <= high / int(eta) ** k * (1 + 1e-9)]
    budgets = [float(high) / power for power in powers]
    is_integer = isinstance(low, Integral) and isinstance(high, Integral)
    return tuple(map(round, budgets) if is_integer or all(x % 1 == 0 for x in budgets) else budgets)


@dataclass(frozen=True)
class SuccessiveHalving:
    """Run many points at the lowest budget, the best `1 / eta` at `eta` times that, and so on; then repeat.

    The objective is called as `objective(params, budget)`. Proposals never block: while a rung has pending
    trials, the next bracket starts.

    Args:
        sampler: the sampler that proposes new points.
        min_budget, max_budget: the budgets are `max_budget / eta**k`, down to `min_budget`. If both are
            integers, the budgets are rounded to integers.
        eta: the ratio between consecutive budgets.
    """

    sampler: Sampler = field(default_factory=Random)
    _: KW_ONLY
    min_budget: float = 1
    max_budget: float
    eta: int = 3
    budgets: tuple[float, ...] = field(init=False, repr=False)

    selects_point: ClassVar[bool] = True

    def __post_init__(self) -> None:
        search.check_sampler(self.sampler)
        if hasattr(self.sampler, "budgets"):
            raise ValueError(f"sampler must have no budgets, like Random() or TPE(), got {self.sampler!r}")
        vars(self)["budgets"] = _compute_budgets(self.min_budget, self.max_budget, self.eta)

    @property
    def has_linear_cost(self) -> bool:
        """Whether empty rows cost the inner sampler little."""
        return getattr(self.sampler, "has_linear_cost", False)

    @property
    def brackets(self) -> list[list[int]]:
        """The trial count of each bracket on each of its rungs. The brackets repeat in this order."""
        return [self._plan_bracket(self._bracket_sizes[0])]

    @property
    def _bracket_sizes(self) -> list[int]:
        """The point count of a bracket that starts on each rung (Li et al. 2018, algorithm 1)."""
        rung_count = len(self.budgets)
        return [-(-rung_count * self.eta**s // (s + 1)) for s in reversed(range(rung_count))]

    def _plan_bracket(self, size: int, rung: int = 0) -> list[int]:
        """Return the trial count on each rung of a bracket that starts `size` points on `rung`."""
        return [max(size // self.eta**k, 1) for k in range(len(self.budgets) - rung)]

    def compute_program_key(self, problem: Problem) -> Hashable:
        """Return the settings, with the inner sampler replaced by its own key."""
        return search.create_field_key(self, sampler=search.compute_program_key(self.sampler, problem))

    def plan_trials(self, problem: Problem, trial_count: int | None) -> Memory:
        """Return the initial memory, with a first bracket that fits in `trial_count` trials."""
        size, point_count = self._bracket_sizes[0], None
        if trial_count is not None:
            sizes = range(1, size + 1)
            size = max(bisect_right(sizes, trial_count, key=lambda n: sum(self._plan_bracket(n))), 1)
            points_per_cycle = sum(bracket[0] for bracket in self.brackets)
            point_count = math.ceil(trial_count * points_per_cycle / sum(map(sum, self.brackets)))
        inner = search.init_memory(self.sampler, problem, point_count)
        return Memory(inner, np.int32(size), np.int32(sum(self._plan_bracket(size))))

    def limit_batch_size(self, memory: Memory, trials: Trials, batch: int, remaining: int) -> int:
        """End a batch with its rung when few trials remain, or none might reach the full budget."""
        started = [
            np.sum(trials.filter_by_budget(x / self.budgets[-1]).status != EMPTY) for x in self.budgets
        ]
        free_slots = np.maximum(np.subtract(self._plan_bracket(int(memory.first_size)), started), 0)
        # Later brackets would fill the batches, and may consume about two batches for each rung.
        if free_slots.any() and remaining - free_slots.sum() < 2 * batch * len(free_slots):
            return min(batch, int(free_slots[free_slots > 0][0]))
        return batch

    def propose(self, memory: Memory, key: Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose a promotion if one is due, and otherwise a new point on the first rung of a bracket."""
        fractions = np.array(self.budgets) / self.budgets[-1]
        lineage = _Lineage.create_from_trials(problem.space.cube, trials, fractions)
        rung, sizes = lineage.rung, jnp.array(self._bracket_sizes, np.int32)
        in_first_bracket = lineage.entries[0, lineage.root].sum() < memory.first_length
        sizes = sizes.at[0].set(jnp.where(in_first_bracket, memory.first_size, sizes[0]))
        due, early, possible = lineage.find_promotable(sizes, self.eta)

        inner, point, is_new, is_repeat = lax.cond(
            due.any(),
            lambda: (memory.inner, trials.points[0], jnp.array(False), jnp.array(False)),
            lambda: self._propose_new_point(memory.inner, key, problem, lineage),
        )
        first_rung = jnp.argmin((lineage.entries.sum(axis=1) // sizes)[: len(self.brackets)])
        # Once the space has no new point, incomplete brackets continue, and then the eliminated points do.
        rows = jnp.where(due.any(), due, jnp.where(early.any(), early, possible))
        priority = jnp.where(early.any(), -rung, rung)
        row = trials.find_best_among(rows & (priority == priority.max(where=rows, initial=-len(fractions))))
        is_promotion = ~is_new & rows.any()
        point = jnp.where(is_promotion, trials.points[row], point)
        next_rung = jnp.where(is_promotion, rung[row] + 1, jnp.where(is_new, first_rung, -1))
        proposal = Proposal.create_from_point(point, is_new | is_promotion | is_repeat, trials)
        return memory._replace(inner=inner), proposal._replace(budget=jnp.asarray(fractions)[next_rung])

    def _propose_new_point(self, memory: Any, key: Array, problem: Problem, lineage: _Lineage) -> tuple:
        """Return the inner memory, a point, whether it is new, and whether a noisy problem may repeat it."""
        rungs = jnp.arange(len(self.budgets))
        counts = jnp.sum((lineage.rung == rungs[:, None]) & (lineage.trials.status == DONE), axis=1)
        modelled_rung = jnp.argmax(jnp.minimum(counts, _MIN_MODELLED_RESULTS) * len(rungs) + rungs)
        table = lineage.build_rung_table(modelled_rung)
        memory, proposal = self.sampler.propose(memory, key, problem, table)
        point, is_new = select_point(problem.forbid_repeats(), table, proposal, key, self.sampler)
        if not problem.noisy:
            return memory, point, is_new, jnp.array(False)
        repeated, is_repeat = select_point(problem, table, proposal, key, self.sampler)
        return memory, jnp.where(is_new, point, repeated), is_new, is_repeat


@dataclass(frozen=True)
class Hyperband(SuccessiveHalving):
    """Successive halving that starts from each budget in turn, in case low budgets mislead (Li et al. 2018).

    `Hyperband(TPE(), ...)` is BOHB (Falkner et al. 2018). The arguments are those of `SuccessiveHalving`.
    """

    @property
    def brackets(self) -> list[list[int]]:
        return [self._plan_bracket(size, rung) for rung, size in enumerate(self._bracket_sizes)]
