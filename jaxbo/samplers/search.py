"""The public pure search. It is defined here because `jaxbo.core` cannot import its default sampler."""

from dataclasses import dataclass, field

from jaxbo.core.search import Sampler, SearchLoop
from jaxbo.samplers.bayes import Bayes


@dataclass(frozen=True, eq=False)
class Search(SearchLoop):
    """A search of up to `trials` trials, as pure functions: `init`, `ask`, `tell`, `run` and `best`.

    They work under `jit`, `scan` and `vmap`, at the caller's precision. Equal searches share compiled
    programs.

    Args:
        problem: the space and the goals.
        sampler: how trials are proposed; `Bayes()` by default.
        trials: the maximum number of trials.
    """

    sampler: Sampler = field(default_factory=Bayes)
    trials: int = 100
