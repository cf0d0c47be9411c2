"""Each optimiser as `run(objective, case, trials, seed)`, with its own first design."""

import warnings
from functools import partial

import numpy as np

import jaxbo
from jaxbo import Choice, Int

_INITIAL_POINT_COUNT = 10  # BoTorch has no default; this is that of Optuna's GPSampler.


def run_jaxbo(objective, case, trials, seed, sampler=None):
    jaxbo.minimize(objective, case.space, trials=trials, seed=seed, sampler=sampler)


def to_distributions(space):
    from optuna import distributions as kinds

    def to_distribution(parameter):
        if isinstance(parameter, Choice):
            return kinds.CategoricalDistribution(parameter.options)
        kind = kinds.IntDistribution if isinstance(parameter, Int) else kinds.FloatDistribution
        return kind(parameter.low, parameter.high, log=parameter.log)

    return {name: to_distribution(parameter) for name, parameter in space.items()}


def run_optuna(sampler, objective, case, trials, seed, **settings):
    import greenlet  # noqa: F401  Without it Optuna falls back to a slower acquisition search.
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=seed, **settings))
    space = to_distributions(case.space)
    for _ in range(trials):
        trial = study.ask(space)
        study.tell(trial, objective(trial.params))


def _relax_space(space):
    """Return the dimension of a one-hot relaxation of `space`, as in Ax, and its map to params."""
    widths = [len(parameter.options) if isinstance(parameter, Choice) else 1 for parameter in space.values()]

    def decode_value(parameter, columns):
        if isinstance(parameter, Choice):
            return parameter.options[columns.argmax()]
        margin = 0.499 * isinstance(parameter, Int)
        low, high = parameter.low - margin, parameter.high + margin
        x = low * (high / low) ** columns[0] if parameter.log else low + (high - low) * columns[0]
        return round(x) if margin else float(np.clip(x, low, high))

    def to_params(point):
        parts = np.split(point, np.cumsum(widths)[:-1])
        return {name: decode_value(space[name], columns) for name, columns in zip(space, parts, strict=True)}

    return sum(widths), to_params


def suggest_with_botorch(points, values, count=1, device="cpu"):
    """`SingleTaskGP` and LogEI (qLogEI for several) with their defaults, from ten starts among 512."""
    import torch
    from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    points = torch.tensor(np.array(points), device=device)
    scores = -torch.tensor(np.array(values, float), device=device)[:, None]
    with warnings.catch_warnings(action="ignore"):
        model = SingleTaskGP(points, scores)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        cube = torch.stack([torch.zeros_like(points[0]), torch.ones_like(points[0])])
        acquisition = (LogExpectedImprovement if count == 1 else qLogExpectedImprovement)(model, scores.max())
        return optimize_acqf(acquisition, cube, q=count, num_restarts=10, raw_samples=512)[0].cpu().numpy()


def run_botorch(objective, case, trials, seed):
    import torch

    torch.set_num_threads(1)  # Faster than more, on tables this small.
    torch.manual_seed(seed)
    dimensions, to_params = _relax_space(case.space)
    design = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=seed)
    points = list(design.draw(_INITIAL_POINT_COUNT, dtype=torch.float64).numpy())
    values = [objective(to_params(point)) for point in points]
    while len(values) < trials:
        points.append(suggest_with_botorch(points, values)[0])
        values.append(objective(to_params(points[-1])))


def run_cma_es(objective, case, trials, seed):
    """Optuna's sampler. In many dimensions it redraws for hours, so its library is called directly."""
    if len(case.space) < 100:
        return run_optuna("CmaEsSampler", objective, case, trials, seed, warn_independent_sampling=False)
    from cmaes import CMA

    size, to_params = _relax_space(case.space)
    bounds = np.tile([0.0, 1.0], (size, 1))
    strategy, generation = CMA(np.full(size, 0.5), 1 / 6, bounds, n_max_resampling=1, seed=seed), []
    for _ in range(trials):
        generation.append((point := strategy.ask(), objective(to_params(point))))
        if len(generation) == strategy.population_size:
            strategy.tell(generation)
            generation = []


PEERS = {
    "Optuna GP": partial(run_optuna, "GPSampler"),
    "Optuna GP, deterministic": partial(run_optuna, "GPSampler", deterministic_objective=True),
    "BoTorch": run_botorch,
    "TPE": partial(run_optuna, "TPESampler", multivariate=True),
    "CMA-ES": run_cma_es,
    "Random": partial(run_optuna, "RandomSampler"),
}


def compute_best_so_far(optimiser, case, trials: int, seed: int) -> np.ndarray:
    """Return the lowest noise-free value after each trial."""
    function, noise, values = case.objective(seed), np.random.default_rng([seed, 2]), []

    def evaluate_with_noise(params):
        values.append(function(params))
        return values[-1] + case.noise * noise.normal()

    optimiser(evaluate_with_noise, case, trials, seed)
    return np.minimum.accumulate(values)
