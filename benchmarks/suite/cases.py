"""The two halves of the suite. Defaults are tuned on one, and figures come from the other."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import problems
from benchmarks.suite import functions, real
from jaxbo import Choice, Float, Int


class Case(NamedTuple):
    """`objective(seed)` is minimised. With a known minimum, which is zero, each seed is another instance."""

    family: str
    space: dict[str, Any]
    objective: Callable[[int], Callable[[dict], float]]
    has_known_minimum: bool = True
    noise: float = 0.0  # The standard deviation that the optimiser sees added.


def make_unit_space(dimensions: int) -> dict[str, Float]:
    return {f"x{index:03}": Float(0, 1) for index in range(dimensions)}


def _to_vector(params: dict) -> np.ndarray:
    return np.array([params[name] for name in sorted(params)], float)


def make_shifted_case(
    function, active_count: int, family="Classic", noise=0.0, total_count: int | None = None
) -> Case:
    """Place the minimum at a random point, on `active_count` axes drawn from `total_count`."""

    def make_objective(seed):
        generator = np.random.default_rng([seed, active_count])
        optimum, axes = (
            generator.uniform(0.1, 0.9, active_count),
            generator.permutation(total_count or active_count)[:active_count],
        )
        return lambda params: float(function(_to_vector(params)[axes] - optimum))

    return Case(family, make_unit_space(total_count or active_count), make_objective, noise=noise)


def make_bbob_case(first: int, dimensions: int) -> Case:
    """Every second function from `first`. Seeds take them in turn, each dimension from another one."""

    def make_objective(seed):
        import ioh

        number = first + 2 * ((seed + 4 * (dimensions // 4)) % 12)
        function = ioh.get_problem(number, instance=seed + 1, dimension=dimensions)
        return lambda params: function(10 * _to_vector(params) - 5) - function.optimum.y

    return Case("BBOB", make_unit_space(dimensions), make_objective)


def make_mixed_case(name: str) -> Case:
    function, columns, _, minimum = problems.TASKS[name]
    kinds = {type(None): lambda _: Float(0, 1), range: lambda x: Int(x[0], x[-1]), list: Choice}
    space = {f"x{index:03}": kinds[type(column)](column) for index, column in enumerate(columns)}
    return Case("Mixed", space, lambda _: lambda params: function(_to_vector(params)) - minimum)


def make_discretized_case(function) -> Case:
    """Three floats, two integers, and two choices among levels in no order."""

    def make_objective(seed):
        generator = np.random.default_rng([seed, 7])
        optimum = np.concatenate([generator.uniform(0.1, 0.9, 3), generator.integers(2, 19, 2)])
        levels = [generator.permutation([0.0, -0.12, 0.2, 0.35]) for _ in range(2)]

        def evaluate(params):
            point = _to_vector(params)
            chosen = [
                option_levels[int(option)] for option_levels, option in zip(levels, point[5:], strict=True)
            ]
            return float(function(np.concatenate([(point[:5] - optimum) / [1, 1, 1, 20, 20], chosen])))

        return evaluate

    discrete = {"x003": Int(0, 20), "x004": Int(0, 20), "x005": Choice(range(4)), "x006": Choice(range(4))}
    return Case("Mixed", make_unit_space(3) | discrete, make_objective)


def make_model_case(function, space) -> Case:
    return Case("Models", space, lambda _: function, has_known_minimum=False)


def make_strategy_case(name: str, market: str, space) -> Case:
    return Case(
        "Strategies",
        space,
        lambda _: partial(real.compute_negative_sharpe, name, market),
        has_known_minimum=False,
    )


TUNING = {
    "Hartmann-6": make_shifted_case(functions.evaluate_hartmann, 6),
    "Rosenbrock-4": make_shifted_case(functions.evaluate_rosenbrock, 4),
    "Ackley-8": make_shifted_case(functions.evaluate_ackley, 8),
    **{f"Odd BBOB-{dimensions}": make_bbob_case(1, dimensions) for dimensions in (3, 5, 10)},
    "Noisy Branin": make_shifted_case(functions.evaluate_branin, 2, "Noisy", noise=2.0),
    "Noisy Levy-5": make_shifted_case(functions.evaluate_levy, 5, "Noisy", noise=1.0),
    "Stairs-8": make_shifted_case(functions.evaluate_stairs, 8, "Plateaus and cliffs"),
    "Cliff-4": make_shifted_case(functions.evaluate_cliff, 4, "Plateaus and cliffs"),
    "Mixed Hartmann": make_mixed_case("Mixed Hartmann"),
    "Mixed Levy": make_discretized_case(functions.evaluate_levy),
    "SVR on diabetes": make_model_case(real.evaluate_svr, real.SUPPORT_VECTORS),
    "XGBoost on diabetes": make_model_case(partial(real.evaluate_xgboost, "diabetes"), real.TREES),
    "Cross on ORCL": make_strategy_case("sma_cross", "ORCL_1d", real.CROSS),
    "Momentum on BTC": make_strategy_case("momentum", "binance_BTCUSDT_perp_1h", real.MOMENTUM),
}
REPORTED = {
    "Goldstein-Price": make_shifted_case(functions.evaluate_goldstein_price, 2),
    "Styblinski-Tang-5": make_shifted_case(functions.evaluate_styblinski_tang, 5),
    "Zakharov-8": make_shifted_case(functions.evaluate_zakharov, 8),
    **{f"Even BBOB-{dimensions}": make_bbob_case(2, dimensions) for dimensions in (3, 5, 10)},
    "Noisy Hartmann-6": make_shifted_case(functions.evaluate_hartmann, 6, "Noisy", noise=0.1),
    "Noisy Griewank-4": make_shifted_case(functions.evaluate_griewank, 4, "Noisy", noise=0.1),
    "Mesa-6": make_shifted_case(functions.evaluate_mesa, 6, "Plateaus and cliffs"),
    "Fenced Levy-4": make_shifted_case(functions.evaluate_penalized_levy, 4, "Plateaus and cliffs"),
    "Mixed Branin": make_mixed_case("Mixed Branin"),
    "Mixed Rosenbrock": make_discretized_case(functions.evaluate_rosenbrock),
    "Network on digits": make_model_case(real.evaluate_network, real.NETWORK),
    "XGBoost on cancer": make_model_case(partial(real.evaluate_xgboost, "breast_cancer"), real.TREES),
    "Breakout on BTC": make_strategy_case("breakout", "binance_BTCUSDT_perp_1h", real.BREAKOUT),
    "Reversion on the S&P": make_strategy_case("mean_reversion", "sp500_1d", real.REVERSION),
}
HIGH = {
    name: case
    for size in (100, 300, 1000)
    for name, case in {
        f"Hartmann-6 among {size}": make_shifted_case(
            functions.evaluate_hartmann, 6, "Few matter", total_count=size
        ),
        f"Levy-{size}": make_shifted_case(functions.evaluate_levy, size, "All matter"),
    }.items()
}
