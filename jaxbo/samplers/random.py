"""Samplers that ignore the results: independent random points, a Sobol sequence and a Latin hypercube."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core.problem import Problem
from jaxbo.core.search import Proposal
from jaxbo.core.trials import Trials
from jaxbo.numerics.sampling import RANDOM_BITS, check_count, compute_sobol_point, permute_index

_CANDIDATE_COUNT = 64
_DEFAULT_LATIN_SIZE = 100  # Used when the trial count is unknown.


@dataclass(frozen=True)
class Random:
    """Random search: independent points that are uniform on each parameter's own scale."""

    has_linear_cost: ClassVar[bool] = True

    @staticmethod
    def trials_needed(top: float = 0.05, confidence: float = 0.95) -> int:
        """Return the trial count that hits the best `top` fraction of the space with this `confidence`."""
        for name, value in (("top", top), ("confidence", confidence)):
            if not (isinstance(value, Real) and 0 < float(value) < 1):
                raise ValueError(f"{name} must be a fraction in (0, 1), such as 0.05, got {value!r}")
        # Rounding error must not add a trial where the quotient is an integer.
        return math.ceil(math.log1p(-confidence) / math.log1p(-top) * (1 - 1e-12))

    def propose(self, memory: Any, key: jax.Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose uniform points."""
        return None, Proposal.create_from_ranked(trials.draw_points(key, _CANDIDATE_COUNT), trials)


@dataclass(frozen=True)
class Sobol:
    """A randomly shifted Sobol sequence, which covers the space more evenly than `Random`.

    A random point replaces one that violates `where` or repeats a trial.
    """

    has_linear_cost: ClassVar[bool] = True

    def propose(self, memory: Any, key: jax.Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose the next point of the sequence, followed by uniform fallbacks."""
        point = compute_sobol_point(key, trials.used, problem.space.dimensions)
        return None, Proposal.create_from_ranked(
            trials.draw_points(key, _CANDIDATE_COUNT).at[0].set(point), trials
        )


@dataclass(frozen=True)
class LatinHypercube:
    """Divide each range into `size` intervals, and place one of every `size` trials in each interval.

    By default `size` is the trial count of the search. A random point replaces one that violates `where` or
    repeats a trial.
    """

    size: int | None = None

    has_linear_cost: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("size", self.size)

    def plan_trials(self, problem: Problem, trial_count: int | None) -> tuple:
        """Return the initial memory: the size of the design, and the number of points proposed so far."""
        return np.int32(min(self.size or trial_count or _DEFAULT_LATIN_SIZE, 2**RANDOM_BITS)), np.int32(0)

    def propose(self, memory: Any, key: jax.Array, problem: Problem, trials: Trials) -> tuple[Any, Proposal]:
        """Propose points in the next cell of the design, followed by uniform fallbacks."""
        size, index = memory
        design_key = key + (index // size).astype(np.uint32)
        cell = permute_index(design_key, index % size, size, (problem.space.dimensions,))
        draws = trials.draw_points(key, _CANDIDATE_COUNT)
        in_cell = np.arange(_CANDIDATE_COUNT)[:, None] < _CANDIDATE_COUNT // 4
        candidates = jnp.where(in_cell, (cell + draws) / size, draws)
        return (size, index + 1), Proposal.create_from_ranked(candidates, trials)
