"""The definition of an optimisation problem: a space, goals, limits on outcomes and a `where` constraint."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbo.core.trials import KeyOffset, Measurement, Trials
from jaxbo.numerics.sampling import draw_bits
from jaxbo.runtime.devices import use_host_device
from jaxbo.space.choice import Choice
from jaxbo.space.constraints import ParameterConstraint, Predicate
from jaxbo.space.feasible_region import FeasibleRegion, run_random_walk
from jaxbo.space.parameters import AnyArray, Parameter
from jaxbo.space.space import Params, Space

_WALK_STEPS = 64
_TRIAL_ANCHOR_COUNT = 256


class Goal(NamedTuple):
    """An outcome to optimise. `sign` is 1 to maximise it and -1 to minimise it."""

    name: str
    sign: int


class Limit(NamedTuple):
    """A bound on an outcome. `side` is 1 for `at_least` and -1 for `at_most`."""

    name: str
    side: int
    bound: float


def _parse_goals(maximize: Any, minimize: Any) -> tuple[Goal, ...]:
    goals = []
    for sign, value in ((1, maximize), (-1, minimize)):
        names = value if isinstance(value, list | tuple) else [] if value is None else [value]
        goals += [Goal(name, sign) for name in names]
    received = f"got {minimize=} and {maximize=}"
    if not goals or not all(isinstance(goal.name, str) for goal in goals):
        raise ValueError(
            f"minimize or maximize must name a goal, such as 'loss', or list several; {received}"
        )
    if len(dict(goals)) < len(goals):
        raise ValueError(f"goal names must be unique, {received}; name each goal once")
    return tuple(goals)


def _parse_limits(at_least: Mapping[str, float], at_most: Mapping[str, float]) -> tuple[Limit, ...]:
    limits = []
    for side, argument, bounds in ((1, "at_least", at_least), (-1, "at_most", at_most)):
        if not isinstance(bounds, Mapping) or not all(
            isinstance(name, str) and isinstance(bound, Real) and math.isfinite(bound)
            for name, bound in bounds.items()
        ):
            raise ValueError(
                f"{argument} must be a dict of finite numbers like {{'trades': 30}}, got {bounds!r}"
            )
        limits += [Limit(name, side, float(bound)) for name, bound in bounds.items()]
    for name, low in at_least.items():
        if low > (high := at_most.get(name, math.inf)):
            raise ValueError(f"at_least must not exceed at_most for {name!r}, got {low} > {high}; swap them")
    return tuple(limits)


def check_column_names(names: Sequence[str], reserved: Sequence[str], kind: str) -> None:
    """Raise a `ValueError` if one of `names`, each of a `kind` such as "parameter", is a result column."""
    if clashes := set(names) & set(reserved):
        raise ValueError(f"{min(clashes)!r} is a column of result.trials; give the {kind} another name")


@dataclass(frozen=True, init=False)
class Problem:
    """A search space with one or more goals. Equal problems share compiled programs.

    Args:
        space: the parameters by name.
        minimize, maximize: the name of a goal, or a list of names.
        where: a constraint that every proposal satisfies, such as `lambda p: p["fast"] < p["slow"]`. It is
            traced, so combine conditions with `&` and `|`.
        noisy: whether equal params may give different values, so that a point may be proposed again.
        at_least, at_most: limits on other numbers that the objective returns, such as `{"trades": 30}`.
        standard_error: the name of a returned number that is the goal's standard error in that trial.
    """

    space: Space
    goals: tuple[Goal, ...]
    constraint: ParameterConstraint | None
    noisy: bool
    limits: tuple[Limit, ...]
    standard_error: str | None

    def __init__(
        self,
        space: Mapping[str, Parameter] | Space,
        *,
        minimize: str | Sequence[str] | None = None,
        maximize: str | Sequence[str] | None = None,
        where: Predicate | None = None,
        noisy: bool = False,
        at_least: Mapping[str, float] | None = None,
        at_most: Mapping[str, float] | None = None,
        standard_error: str | None = None,
    ) -> None:
        space = Space.create_from_parameters(space)
        vars(self).update(space=space, goals=_parse_goals(maximize, minimize), noisy=bool(noisy))
        if standard_error is not None:
            self.check_single_goal(f"{standard_error=}", "omit it, and the noise of each goal is learned")
        if not isinstance(standard_error, str | None):
            raise ValueError(
                f"standard_error must name a number that the objective returns, got {standard_error!r}"
            )
        vars(self).update(limits=_parse_limits(at_least or {}, at_most or {}), standard_error=standard_error)
        reserved = ["status", "failure"]
        check_column_names(self.required_outcomes, reserved, "outcome")
        reserved += [*self.required_outcomes, "value", *["feasible"] * bool(self.limits)]
        check_column_names(space.names, reserved, "parameter")
        vars(self)["constraint"] = (
            None if where is None else ParameterConstraint.create_from_predicate(where, space)
        )

    @property
    def goal(self) -> str:
        """The name of the first goal, which is usually the only one."""
        return self.goals[0].name

    @property
    def sign(self) -> int:
        """1 if the first goal is maximised, and -1 if it is minimised."""
        return self.goals[0].sign

    @property
    def pareto_goals(self) -> tuple[Goal, ...]:
        """The goals of a multi-objective problem; empty if there is a single goal."""
        return self.goals if len(self.goals) > 1 else ()

    @property
    def small_region(self) -> FeasibleRegion | None:
        """The feasible region if uniform draws seldom hit it, so that samplers must use `draw_feasible`."""
        return None if self.constraint is None else self.constraint.region

    @property
    def required_outcomes(self) -> list[str]:
        """The names of the numbers that the objective must return."""
        error = [] if self.standard_error is None else [self.standard_error]
        return [*dict(self.goals), *error, *(limit.name for limit in self.limits)]

    def check_single_goal(self, feature: str, hint: str) -> None:
        """Raise a `ValueError` that names `feature` and ends with `hint` if there are several goals."""
        if self.pareto_goals:
            raise ValueError(f"{feature} requires one goal, got several goals {[*dict(self.goals)]}; {hint}")

    def replace_space(
        self, space: Mapping[str, Parameter], convert_to_original: Callable | None = None
    ) -> "Problem":
        """Return a problem with the same goals and limits over another `space`.

        It allows a point if `convert_to_original` maps it to a point that this problem allows.
        """
        other = copy.copy(self)
        vars(other).update(space=Space.create_from_parameters(space), constraint=None)
        if convert_to_original is not None:
            vars(other)["is_allowed"] = lambda x: self.is_allowed(
                self.space.cube.snap_points(convert_to_original(x))
            )
        return other

    def forbid_repeats(self) -> "Problem":
        """Return a copy of this problem with `noisy=False`, in which no point is proposed twice."""
        other = copy.copy(self)
        vars(other)["noisy"] = False
        return other

    def parse_outcomes(self, returned: Any) -> Mapping[str, Any]:
        """Return what an objective `returned` as outcomes by name. A bare number is the first goal."""
        outcomes = returned if isinstance(returned, Mapping) else {self.goal: returned}
        for name in self.required_outcomes:
            if name not in outcomes:
                role = "the goal " if name in dict(self.goals) else ""
                raise ValueError(
                    f"the objective returned {[*outcomes]}, without {role}{name!r}; add that key"
                )
        return outcomes

    def convert_to_measurement(self, outcomes: Mapping[str, Any]) -> Measurement:
        """Convert `outcomes`, numbers or arrays by name, to the signed values that the trial table holds."""
        error = 0.0 if self.standard_error is None else outcomes[self.standard_error]
        slack = [limit.side * (outcomes[limit.name] - limit.bound) for limit in self.limits]
        goals = [float(sign) * outcomes[name] for name, sign in self.pareto_goals]
        return Measurement(float(self.sign) * outcomes[self.goal], error, slack, goals)

    def is_allowed(self, points: jax.Array) -> jax.Array:
        """Return whether each row of `points` satisfies `where`."""
        if self.constraint is None:
            return jnp.ones(len(points), bool)
        return self.constraint.is_satisfied(points)

    def is_allowed_on_host(self, points: np.ndarray) -> np.ndarray:
        """Evaluate `is_allowed` in float64 on the CPU, from NumPy to NumPy."""
        if self.constraint is None:
            return np.ones(len(points), bool)
        with use_host_device():
            return np.asarray(self.is_allowed(jnp.asarray(points)))

    def are_params_allowed(self, params: Sequence[Params], points: np.ndarray) -> np.ndarray:
        """Return whether each of a user's `params`, encoded as `points`, satisfies `where`.

        Numbers are taken from `params`, because decoding could round one across the boundary.
        """
        if self.constraint is None:
            return np.ones(len(points), bool)
        values = self.space.decode_arrays(points)
        for name, parameter, _ in self.space.iterate_parameters():
            if not isinstance(parameter, Choice):
                values[name] = np.array([x.get(name, y) for x, y in zip(params, values[name], strict=True)])
        with use_host_device():
            allowed = np.array(jax.vmap(self.constraint.function)(jax.tree.map(jnp.asarray, values)))
        if (undecided := ~allowed & ~self.space.cube.is_active(points).all(axis=1)).any():
            allowed[undecided] = self.is_allowed_on_host(points[undecided])
        return allowed

    def encode_params(self, params: Mapping[str, Any]) -> tuple[Params, np.ndarray]:
        """Call `Space.encode_params`, and reject params that violate `where`: they could become the best."""
        validated, point = self.space.encode_params(params)
        if not self.are_params_allowed([validated], point[None])[0]:
            raise ValueError(f"params={validated} violates where; omit these params, or relax the constraint")
        return validated, point

    def draw_feasible(
        self, trials: Trials, key: jax.Array, count: int, stream: AnyArray = 0, centres: AnyArray = None
    ) -> jax.Array:
        """Return `count` random points in the `small_region`, new for each trial and `stream`.

        They are spread over the region, or with `centres` (one point, or one for each draw) lie around those
        at increasing distances. They are not snapped, and may violate `where` if no feasible point is known.
        """
        region = self.small_region
        assert region is not None
        key = draw_bits(key + KeyOffset.WALK, (2,), trials.used) + jnp.asarray(stream, np.uint32)
        if len(region.anchors):
            anchors = jnp.asarray(region.anchors.tolist(), trials.points.dtype)
        else:  # The user's own trials are the only points that are known to be feasible.
            anchors = trials.points[jnp.arange(_TRIAL_ANCHOR_COUNT) % jnp.maximum(trials.used, 1)]

        def is_infeasible(points: jax.Array) -> jax.Array:
            return ~self.is_allowed(self.space.cube.snap_points(points))

        if centres is None:
            starts = anchors[draw_bits(key, (count,), _WALK_STEPS) % len(anchors)]
            return run_random_walk(is_infeasible, starts, anchors, region.is_free, key, _WALK_STEPS)
        starts = jnp.broadcast_to(centres, (count, anchors.shape[1]))
        scales = np.geomspace(0.003, 1.0, count)[:, None].astype(anchors.dtype)
        return run_random_walk(is_infeasible, starts, anchors, region.is_free, key, _WALK_STEPS // 2, scales)
