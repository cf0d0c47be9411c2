"""A random embedding, which lets any sampler search many parameters through a few dimensions."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core import search
from jaxbo.core.problem import Problem
from jaxbo.core.search import Proposal, Sampler
from jaxbo.core.trials import KeyOffset, Trials
from jaxbo.numerics.sampling import check_count, draw_bits, permute_index
from jaxbo.runtime.workload import Workload
from jaxbo.samplers.bayes import Bayes
from jaxbo.space.parameters import Float

_FINE_STEP = 1e-3  # A discrete column with a much larger step on the unit interval gets little weight.


@dataclass(frozen=True)
class Embedded:
    """Tie the parameters into `dimensions` random groups, which `sampler` searches (Nayebi et al. 2019).

    The members of a group move together, some with the opposite sign. The optimum stays in the subspace if
    no two relevant parameters share a group. A trial outside the subspace is projected onto it.
    """

    sampler: Sampler = field(default_factory=Bayes)
    _: KW_ONLY
    dimensions: int = 20

    def __post_init__(self) -> None:
        search.check_sampler(self.sampler)
        check_count("dimensions", self.dimensions)
        if hasattr(self.sampler, "budgets"):
            name = type(self.sampler).__name__
            raise ValueError(f"sampler must have no budgets, got {name}; pass {name}(Embedded(...)) instead")

    def _embed_problem(self, problem: Problem, convert_to_original: Callable | None = None) -> Problem:
        group_count = min(self.dimensions, problem.space.dimensions)
        return problem.replace_space({"groups": Float(0, 1, shape=(group_count,))}, convert_to_original)

    def compute_program_key(self, problem: Problem) -> Hashable:
        """Return the settings, with the inner sampler replaced by its own key."""
        inner_key = search.compute_program_key(self.sampler, self._embed_problem(problem))
        return search.create_field_key(self, sampler=inner_key)

    def plan_trials(self, problem: Problem, trial_count: int | None) -> Any:
        """Return the initial memory of the inner sampler."""
        return search.init_memory(self.sampler, self._embed_problem(problem), trial_count)

    def estimate_workload(self, problem: Problem, capacity: int, batch_size: int) -> Workload:
        """Return the size of one proposal of the inner sampler."""
        return search.estimate_workload(self.sampler, self._embed_problem(problem), capacity, batch_size)

    def propose(self, memory: Any, key: jax.Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose the inner sampler's candidates, mapped to the original space."""
        return self._propose_in_subspace(self.sampler.propose, memory, key, problem, trials)

    @property
    def propose_batch(self) -> Any:
        """The batch version of `propose`, or `None` if the inner sampler has none."""
        inner = getattr(self.sampler, "propose_batch", None)
        return inner and partial(self._propose_in_subspace, inner)

    def _propose_in_subspace(
        self, propose: Any, memory: Any, key: jax.Array, problem: Problem, trials: Trials, *size: int
    ) -> tuple[Any, Proposal]:
        def convert_to_original(points: jax.Array) -> jax.Array:
            return 0.5 + (points - 0.5) @ matrix

        cube, inner = problem.space.cube, self._embed_problem(problem, convert_to_original)
        columns, group_count = cube.dimensions, inner.space.dimensions
        groups = permute_index(key + KeyOffset.GROUPS, jnp.arange(columns), columns) % group_count
        signs = 1.0 - 2.0 * (draw_bits(key + KeyOffset.GROUP_SIGNS, (columns,)) % 2)
        matrix = (groups == np.arange(group_count)[:, None]) * signs

        # An inactive member carries no information about its group's position, and a rounded one little.
        weights = cube.is_active(trials.points) / (1.0 + (cube.max_step / _FINE_STEP) ** 2)
        totals = jnp.maximum(weights @ abs(matrix).T, 1e-12)
        projected = 0.5 + (weights * (trials.points - 0.5)) @ matrix.T / totals
        table = trials._replace(points=projected, fingerprints=inner.space.cube.hash_points(projected))
        memory, proposal = propose(memory, key, inner, table, *size)
        return memory, proposal._replace(candidates=convert_to_original(proposal.candidates))
