"""The pure optimisation loop that every other interface drives, and its contract with samplers.

One step has three stages, which this file defines in order:

1. A `Sampler` reads the trial table and returns a `Proposal` of rated candidates.
2. `select_point` takes the best candidate that satisfies `where` and has not been tried.
3. `SearchLoop` appends that point to the table as a pending row, which `tell` later completes.
"""

import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbo.core.problem import Problem, check_column_names
from jaxbo.core.scalarization import scalarize_goals
from jaxbo.core.trials import EMPTY, PENDING, Trials
from jaxbo.numerics.linalg import compute_if_needed
from jaxbo.numerics.sampling import check_count, draw_bits, draw_uniform
from jaxbo.runtime.devices import disable_preallocation, get_host_device
from jaxbo.runtime.workload import Workload
from jaxbo.space.constraints import MAX_ENUMERATED_POINTS
from jaxbo.space.parameters import AnyArray
from jaxbo.space.space import Params, UnitCube

_BLOCK_SIZE = 256
_LARGE_TABLE = 1024  # Above this capacity, it is faster to look up the top candidate before all the others.
_WALKED_BLOCKS = 64  # Blocks that are drawn in a small feasible region before uniform draws take over.


class Proposal(NamedTuple):
    """A sampler's candidates for the next trial.

    Attributes:
        candidates: any number of points on the unit cube, in shape (count, dimensions).
        preference: a rating of each candidate. The loop takes the highest that is allowed and new.
        recommended: the row of the finished trial that the sampler rates best.
        budget: the fraction of the full budget at which to run the trial.
    """

    candidates: jax.Array
    preference: jax.Array
    recommended: jax.Array
    budget: AnyArray = 1.0

    @classmethod
    def create_from_ranked(cls, candidates: jax.Array, trials: Trials) -> "Proposal":
        """Prefer each of `candidates` to those after it, and recommend the best trial so far."""
        return cls(candidates, -jnp.arange(len(candidates), dtype=candidates.dtype), trials.find_best_row())

    @classmethod
    def create_from_point(cls, point: jax.Array, found: jax.Array, trials: Trials) -> "Proposal":
        """Return the proposal of a sampler that `selects_point`: `point`, or nothing unless `found`."""
        return cls(point[None], jnp.where(found, 0.0, -np.inf)[None], trials.find_best_row())


class Sampler(Protocol):
    """Hashable settings with a pure `propose` method. A sampler reads the table, so it needs no `tell`.

    These members are optional:

    - `init(problem)` returns the *memory* that is carried between proposals: a pytree of NumPy arrays whose
      shapes do not depend on the table's capacity. By default it is `None`. A journal stores the memory and
      hashes its field names.
    - `plan_trials(problem, trial_count)` replaces `init`, and receives the expected trial count or `None`.
    - `propose_batch(memory, key, problem, trials, size)` returns a proposal with a leading axis of `size` on
      every field, of which the loop may use only a prefix. Without it, a batch calls `propose` repeatedly,
      each time with the earlier points pending.
    - `budgets` lists the budgets that are passed to the objective, ascending to the full budget. A sampler
      without it sees only the trials at the full budget.
    - `limit_batch_size(memory, trials, batch, remaining)` runs on the host, and returns a smaller batch size
      if the `remaining` trial count requires one.
    - `selects_point = True` declares that the only candidate is snapped, allowed and new, or else has a
      preference of minus infinity. The loop then searches for no other point.
    - `has_linear_cost = True` declares that empty rows cost little, so that a study's table may grow in large
      steps.
    - `compute_program_key(problem)` returns a hashable value that represents the sampler in program caches.
      A sampler that holds a user's function needs it, since the values that the function reads may change.
    - `estimate_workload(problem, capacity, batch_size)` returns the size of one proposal from a table of
      `capacity` rows. A study may then run it on a GPU; without it, a study stays on the CPU.
    """

    def propose(self, memory: Any, key: jax.Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Return the updated memory and the candidates. `key` is the same in every call of one search."""


def check_sampler(sampler: Any, name: str = "sampler") -> None:
    """Raise a `ValueError` unless `sampler`, the argument called `name`, is a sampler instance."""
    if isinstance(sampler, type) or not hasattr(sampler, "propose"):
        raise ValueError(f"{name} must be an instance such as Bayes() or Random(), got {sampler!r}")


def init_memory(sampler: Any, problem: Problem, trial_count: int | None) -> Any:
    """Return the memory of `sampler` at the start of a search of `trial_count` trials, if that is known."""
    if hasattr(sampler, "plan_trials"):
        return sampler.plan_trials(problem, trial_count)
    return sampler.init(problem) if hasattr(sampler, "init") else None


def estimate_workload(sampler: Sampler, problem: Problem, capacity: int, batch_size: int) -> Workload:
    """Return the size of one proposal of `batch_size` trials, or zero if `sampler` gives no estimate."""
    if hasattr(sampler, "estimate_workload"):
        return sampler.estimate_workload(problem, capacity, batch_size)
    return Workload(0, 0)


def compute_program_key(sampler: Any, problem: Problem) -> Any:
    """Return a value that is equal for samplers that now compile to the same program for `problem`."""
    return sampler.compute_program_key(problem) if hasattr(sampler, "compute_program_key") else sampler


def create_field_key(sampler: Any, /, **replacements: Hashable) -> tuple:
    """Return the type and the fields of the dataclass `sampler`, with `replacements` for some fields."""
    return type(sampler), *(replacements.get(x.name, getattr(sampler, x.name)) for x in fields(sampler))


def _is_valid(problem: Problem, points: jax.Array) -> jax.Array:
    return problem.is_allowed(points) & jnp.isfinite(points).all(axis=1)


def _is_new(problem: Problem, trials: Trials, points: jax.Array) -> jax.Array:
    if problem.noisy:
        return jnp.ones(len(points), bool)
    matches = problem.space.cube.hash_points(points)[:, None] == trials.fingerprints
    return ~jnp.any(matches & (trials.status != EMPTY), axis=1)


def is_available(problem: Problem, trials: Trials, points: jax.Array) -> jax.Array:
    """Return whether each snapped point can be the next trial: it is finite, allowed and not a duplicate."""
    return _is_valid(problem, points) & _is_new(problem, trials, points)


def find_best_available(
    problem: Problem, trials: Trials, points: jax.Array, preference: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the index of the most preferred available point, and whether one exceeds minus infinity."""
    preference = jnp.where(_is_valid(problem, points), preference, -np.inf)
    find_new = partial(_is_new, problem, trials, points)
    if trials.capacity > _LARGE_TABLE:
        is_top_new = _is_new(problem, trials, points[preference.argmax(), None])[0]
        is_new = compute_if_needed(~is_top_new, find_new, jnp.ones(len(points), bool))
    else:
        is_new = find_new()
    preference = jnp.where(is_new, preference, -np.inf)
    return preference.argmax(), preference.max() > -np.inf


def _generate_block(cube: UnitCube, key: jax.Array, row: jax.Array, block: jax.Array) -> jax.Array:
    """Return one block of a scan for trial `row`: cyclic from a random start on a small grid, else random."""
    key = key + row.astype(np.uint32)
    if cube.size > MAX_ENUMERATED_POINTS:
        return cube.snap_points(draw_uniform(key, (_BLOCK_SIZE, cube.dimensions), ~block))
    index = draw_bits(key, (1,)).astype(np.int32) + block * _BLOCK_SIZE + jnp.arange(_BLOCK_SIZE)
    return cube.snap_points(
        cube.convert_to_points((index[:, None] // cube.strides % cube.levels).astype(float))
    )


def select_point(
    problem: Problem, trials: Trials, proposal: Proposal, key: jax.Array, sampler: Sampler | None = None
) -> tuple[jax.Array, jax.Array]:
    """Return the point to try next, and whether one was found.

    It is the most preferred available candidate, or if there is none, the first available point in a scan of
    the space. If the proposal is from a `sampler` that `selects_point`, its candidate is final.
    """
    if getattr(sampler, "selects_point", False):
        return proposal.candidates[0], proposal.preference[0] > -np.inf
    cube = problem.space.cube
    candidates = cube.snap_points(proposal.candidates)
    # An available candidate that the sampler could not rate still ranks above an unavailable one.
    preference = jnp.fmax(proposal.preference, jnp.finfo(candidates.dtype).min)
    index, found = find_best_available(problem, trials, candidates, preference)
    if problem.small_region and not problem.small_region.is_free.all():
        # The next allowed candidate is almost never on a small branch, so a walk replaces the top one.
        found &= problem.is_allowed(candidates[preference.argmax(), None])[0]
    point = candidates[index]
    if problem.constraint is None and (~cube.axes.discrete & ~cube.is_conditional).any():
        return point, found  # With a float that is always active, some candidate is new.

    def scan_block(state: tuple) -> tuple:
        block = state[2]
        points = _generate_block(cube, key, trials.used, block)
        if problem.small_region:
            points = lax.cond(
                block < _WALKED_BLOCKS,
                lambda: cube.snap_points(problem.draw_feasible(trials, key, _BLOCK_SIZE, block)),
                lambda: points,
            )
        available = is_available(problem, trials, points)
        return points[jnp.argmax(available)], available.any(), block + 1

    block_count = math.ceil(min(cube.size, MAX_ENUMERATED_POINTS) / _BLOCK_SIZE)
    initial = point, found, np.int32(0)
    return lax.while_loop(lambda state: ~state[1] & (state[2] < block_count), scan_block, initial)[:2]


class State(NamedTuple):
    """The complete state of a search: its random key, its trial table and the sampler's memory."""

    key: AnyArray
    trials: Trials
    memory: Any


class Step(NamedTuple):
    """The result of `SearchLoop.step`."""

    state: State
    new: Trials  # The appended rows, in a table whose capacity is the batch size.
    recommended: AnyArray  # The row of the finished trial that the sampler rates best.


class Suggestion(NamedTuple):
    """A trial to evaluate. If `found` is false, the space or the table is exhausted and `tell` ignores it.

    Under a sampler with budgets, `parent` is the row of the trial that this one continues, or -1.
    """

    row: jax.Array
    params: Params
    found: jax.Array
    budget: Any = None
    parent: Any = None

    @property
    def number(self) -> jax.Array:
        """`row`, under the name that it has in a study's `Trial`."""
        return self.row


class Best(NamedTuple):
    """The params of the best trial, and its value in the objective's own sign."""

    params: Params
    value: jax.Array


def has_trial_argument(objective: Callable[..., Any]) -> bool:
    """Return whether `objective` has an argument named `trial` after the params."""
    try:
        return "trial" in list(inspect.signature(objective).parameters)[1:]
    except ValueError:  # Some built-in functions have no signature.
        return False


def _call_objective(objective: Callable[..., Any], trial: Suggestion) -> Any:
    arguments = [trial.params] if trial.budget is None else [trial.params, trial.budget]
    return objective(*arguments, **{"trial": trial} if has_trial_argument(objective) else {})


@dataclass(frozen=True, eq=False)
class SearchLoop:
    """The implementation of `jaxbo.Search`, which adds only the default sampler and trial count.

    `trials` is the capacity of the table. Equal searches share compiled programs. A user's kernel,
    acquisition or optimiser is compared by its trace, taken when the search is first hashed or compared.
    """

    problem: Problem
    sampler: Sampler
    trials: int

    def __post_init__(self) -> None:
        if not isinstance(problem := self.problem, Problem):
            raise ValueError(
                f"problem must be a Problem, such as Problem(space, minimize='value'), got {problem!r}"
            )
        check_sampler(self.sampler)
        check_count("trials", self.trials)
        if self.budgets:
            names = [*problem.space.names, *problem.required_outcomes]
            check_column_names(names, ["budget", "parent"], "parameter or outcome")

    @cached_property
    def _program_key(self) -> tuple:
        return type(self), self.problem, compute_program_key(self.sampler, self.problem), self.trials

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SearchLoop) and self._program_key == other._program_key

    def __hash__(self) -> int:
        return hash(self._program_key)

    @property
    def budgets(self) -> tuple[float, ...]:
        """The budgets that the objective receives, ascending; empty for most samplers."""
        return getattr(self.sampler, "budgets", ())

    def _create_table(self, capacity: int) -> Trials:
        limits, goals = self.problem.limits, self.problem.pareto_goals
        return Trials.create_empty(capacity, self.problem.space.dimensions, len(limits), len(goals))

    def create_host_state(self, key: AnyArray, trial_count: int | None = None) -> State:
        """Return the initial state in NumPy arrays, for a `key` of two `uint32` words.

        A sampler that lays out a design sizes it for `trial_count` trials.
        """
        with disable_preallocation(), jax.default_device(get_host_device()):  # Validation may run JAX code.
            memory = init_memory(self.sampler, self.problem, trial_count)
        return State(key, self._create_table(self.trials), memory)

    def init(self, key: jax.Array) -> State:
        """Return the state before any trial, for a `key` from `jax.random`."""
        if isinstance(key, int | np.integer):
            raise ValueError(f"key must be a JAX random key, got the seed {key}; pass jax.random.key({key})")
        state = self.create_host_state(jax.random.bits(key, (2,), np.uint32), self.trials)
        return jax.tree.map(jnp.asarray, state)

    def step(self, state: State, count: AnyArray = 1, size: int = 1) -> Step:
        """Append up to `count` pending rows from a batch of `size`. Only `count` may be traced."""
        step = Step(state, jax.tree.map(jnp.asarray, self._create_table(size)), jnp.array(0, int))
        propose_batch = getattr(self.sampler, "propose_batch", None)

        def append_single(_: Any, last: Step) -> Step:
            return self._append_proposal(last, *self._call_sampler(self.sampler.propose, last.state))

        def append_from_batch(index: jax.Array, last: Step) -> Step:
            return self._append_proposal(last, memory, jax.tree.map(lambda field: field[index], proposals))

        # TF32 products, the default on recent NVIDIA GPUs, are too imprecise for a Cholesky factorisation.
        with jax.default_matmul_precision("highest"):
            if size == 1:
                return append_single(0, step)
            if propose_batch is None:
                return lax.fori_loop(0, count, append_single, step)
            memory, proposals = self._call_sampler(propose_batch, state, size)
            return lax.fori_loop(0, count, append_from_batch, step)

    def _call_sampler(self, propose: Callable, state: State, *size: int) -> tuple[Any, Proposal]:
        """Call `propose` on the trials at the sampler's budgets, with several goals scalarised."""
        trials = state.trials if self.budgets else state.trials.filter_by_budget(1.0)
        if self.problem.pareto_goals:
            fractions = np.divide(self.budgets or [1], max(self.budgets, default=1))
            trials = scalarize_goals(trials, state.key, fractions)
        return propose(state.memory, state.key, self.problem, trials, *size)

    def _append_proposal(self, step: Step, memory: Any, proposal: Proposal) -> Step:
        key, trials, _ = step.state
        same_budget = trials.filter_by_budget(proposal.budget)
        point, found = select_point(self.problem, same_budget, proposal, key, self.sampler)
        row = self.problem.space.cube, point, found & (trials.used < self.trials), proposal.budget
        state = State(key, trials.append_pending(*row), memory)
        return Step(state, step.new.append_pending(*row), jnp.asarray(proposal.recommended, int))

    def ask(self, state: State, batch: int | None = None) -> tuple[State, Suggestion]:
        """Return the new state and the next trial; with `batch`, that many trials along a leading axis."""
        size = 1 if batch is None else check_count("batch", batch)
        row = state.trials.used + (0 if batch is None else jnp.arange(size))
        state = self.step(state, size, size).state
        found = state.trials.used > row
        # If nothing was found, row 0 is returned, so that the objective still receives allowed params.
        valid_row, trials = jnp.where(found, row, 0), state.trials
        params = self.problem.space.decode_arrays(trials.points[valid_row])
        suggestion = Suggestion(jnp.where(found, row, self.trials), params, found)
        if not self.budgets:
            return state, suggestion
        budgets = jnp.array(self.budgets)
        budget = budgets[abs(trials.budgets[valid_row, None] * budgets[-1] - budgets).argmin(axis=-1)]
        return state, suggestion._replace(budget=budget, parent=jnp.vectorize(trials.find_parent)(valid_row))

    def tell(self, state: State, suggestion: Suggestion, returned: Any) -> State:
        """Record what the objective `returned`: a number or a dict of outcomes; arrays for a batch.

        A NaN or an infinity marks the trial as failed.
        """
        return state._replace(trials=self._record_outcomes(state.trials, suggestion.row, returned))

    def _record_outcomes(self, trials: Trials, rows: jax.Array, returned: Any) -> Trials:
        def record_row(trials: Trials, result: tuple) -> tuple[Trials, None]:
            return trials.record_results(result[0], self.problem.convert_to_measurement(result[1])), None

        outcomes, arrays = self.problem.parse_outcomes(returned), {}
        for name in self.problem.required_outcomes:
            if (value := outcomes[name]) is None or jnp.asarray(value).shape != rows.shape:
                raise ValueError(
                    f"outcome {name!r} must be one number per trial, with shape {rows.shape}, got {value!r}"
                )
            arrays[name] = jnp.asarray(value)
        return (partial(lax.scan, record_row) if rows.ndim else record_row)(trials, (rows, arrays))[0]

    def run(self, key: jax.Array, objective: Callable[..., Any], batch: int | None = None) -> State:
        """Run the whole search as one loop. `objective` takes a dict of JAX arrays and must be traceable.

        With `batch`, that many trials are proposed together, and evaluated under `vmap`. Under a sampler with
        budgets they are evaluated one by one, as `objective(params, budget)` with a Python number. A further
        argument named `trial` receives the `Suggestion`.
        """
        size = 1 if batch is None else check_count("batch", batch)
        evaluate = partial(_call_objective, objective)

        def run_round(state: State, _: None) -> tuple[State, None]:
            state, suggestion = self.ask(state, batch)
            returned = (evaluate if batch is None else jax.vmap(evaluate))(suggestion)
            return self.tell(state, suggestion, returned), None

        def run_budget_round(last: tuple[State, Any]) -> tuple[State, jax.Array]:
            state = self.step(last[0], size, size).state
            trials = state.trials
            # Each budget has its own loop. Under `vmap` a switch would run all of its branches, whereas a
            # loop that no lane needs is skipped.
            for budget in self.budgets:
                trials = self._evaluate_pending(evaluate, trials, budget)
            is_running = (last[0].trials.used < trials.used) & (trials.used < self.trials)
            return state._replace(trials=trials), is_running

        if self.budgets:  # A short batch may be followed by a full one, so the round count is unknown.
            initial = self.init(key), jnp.array(True)
            return lax.while_loop(lambda last: last[1], run_budget_round, initial)[0]
        return lax.scan(run_round, self.init(key), length=-(-self.trials // size))[0]

    def _evaluate_pending(self, evaluate: Callable, trials: Trials, budget: float) -> Trials:
        """Evaluate and record every pending trial at `budget`, which stays a Python number."""

        def is_pending(trials: Trials) -> jax.Array:
            return trials.filter_by_budget(budget / self.budgets[-1]).status == PENDING

        def evaluate_first(trials: Trials) -> Trials:
            row = is_pending(trials).argmax()
            params = self.problem.space.decode_arrays(trials.points[row])
            returned = evaluate(Suggestion(row, params, jnp.array(True), budget, trials.find_parent(row)))
            return self._record_outcomes(trials, row, returned)

        return lax.while_loop(lambda trials: is_pending(trials).any(), evaluate_first, trials)

    def best(self, state: State) -> Best:
        """Return the best feasible trial at the highest budget. Its value is NaN if there is none."""
        self.problem.check_single_goal("Search.best", "read state.trials.goals, in which higher is better")
        trials, row = state.trials, state.trials.find_best_row()
        value = jnp.where(trials.get_eligible_mask()[row], self.problem.sign * trials.scores[row], np.nan)
        return Best(self.problem.space.decode_arrays(trials.points[row]), value)
