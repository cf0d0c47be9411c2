"""Grid, random and Bayesian search on six peaks: the trials that each needs to get near the highest.

Each seed has its own peak positions, so no grid is favoured. It also draws docs/best-so-far.png.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxbo
from benchmarks.table import print_table

SEEDS = range(40)
HEIGHTS, WIDTH = np.linspace(1.0, 0.5, 6), 0.1
TARGETS = (0.9, 0.95, 0.99)
PROBLEM = jaxbo.Problem({"x": jaxbo.Float(0, 1), "y": jaxbo.Float(0, 1)}, maximize="value")
BAYES_TRIALS, FINEST_GRID = 100, 45
IMAGE_PATH = Path(__file__).parents[1] / "docs" / "best-so-far.png"

# Numbers of trials, and for each seed the best value after so many.
Curves = tuple[np.ndarray, np.ndarray]


def evaluate_peaks(seed: int, points: np.ndarray) -> np.ndarray:
    centres = np.random.default_rng(seed).uniform(0.05, 0.95, (len(HEIGHTS), 2))
    return np.max(HEIGHTS * np.exp(-0.5 * np.sum((points[..., None, :] - centres) ** 2, -1) / WIDTH**2), -1)


def sample_design(sampler: jaxbo.Grid | jaxbo.Random, count: int, seed: int = 0) -> np.ndarray:
    study, trials = jaxbo.Study(PROBLEM, sampler=sampler, seed=seed, trials=count), []
    while len(trials) < count:
        trials += study.ask_many(64)
    return np.array([[*trial.params.values()] for trial in trials[:count]])


def run_grid_search() -> Curves:
    """Evaluate a whole square grid for each number of trials, not the first part of a finer one."""
    counts = np.arange(2, FINEST_GRID + 1) ** 2
    grids = [sample_design(jaxbo.Grid(), count) for count in counts]
    return counts, np.array([[evaluate_peaks(seed, points).max() for points in grids] for seed in SEEDS])


def compute_running_best(values: list) -> Curves:
    return np.arange(len(values[0])) + 1, np.maximum.accumulate(values, axis=1)


def run_random_search() -> Curves:
    return compute_running_best(
        [evaluate_peaks(seed, sample_design(jaxbo.Random(), FINEST_GRID**2, seed)) for seed in SEEDS]
    )


def run_bayes_search() -> Curves:
    def run_seed(seed: int) -> np.ndarray:
        def evaluate_objective(params: dict) -> float:
            return evaluate_peaks(seed, np.array([*params.values()]))

        return jaxbo.optimize(evaluate_objective, PROBLEM, trials=BAYES_TRIALS, seed=seed).scores

    return compute_running_best([run_seed(seed) for seed in SEEDS])


def count_trials_to_target(curves: Curves, target: float, fraction: float) -> float:
    """Return the fewest trials with which `fraction` of the seeds reaches the target."""
    counts, best = curves
    return min(counts[np.mean(best >= target, axis=0) >= fraction], default=np.inf)


def generate_rows(curves: dict[str, Curves]) -> Iterator[list[str]]:
    for target in TARGETS:
        for fraction in (0.5, 0.75):
            counts = [count_trials_to_target(curve, target, fraction) for curve in curves.values()]
            limits = [curve[0][-1] for curve in curves.values()]
            cells = [
                str(n) if n <= limit else f"over {limit}" for n, limit in zip(counts, limits, strict=True)
            ]
            ratio = min(counts[-1], limits[-1]) / min(*counts[:-1], *limits[:-1])
            yield [
                f"{target:.0%}",
                f"{fraction:.0%}",
                *cells,
                "over " * bool(counts[-1] > limits[-1]) + f"{ratio:.2f}",
            ]


def plot_curves(curves: dict[str, Curves]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (counts, best) in curves.items():
        low, median, high = np.quantile(best, [0.25, 0.5, 0.75], axis=0)
        axes.plot(counts, median, label=name)
        axes.fill_between(counts, low, high, alpha=0.2)
    axes.set(xscale="log", xlim=(4, FINEST_GRID**2), ylim=(0.4, 1.02), xlabel="Trials", ylabel="Best so far")
    axes.legend(title=f"Median and quartiles of {len(SEEDS)} seeds", loc="lower right", frameon=False)
    figure.savefig(IMAGE_PATH, dpi=90)


if __name__ == "__main__":
    measured = {"Grid": run_grid_search(), "Random": run_random_search(), "Bayes": run_bayes_search()}
    print_table(
        ["Of the top height", "Of the seeds", *measured, "Bayes / the better other"], generate_rows(measured)
    )
    plot_curves(measured)
