"""Up to 1,000 parameters: regret after 100 trials, the time of a suggestion, and a study of 10,000 trials."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import jaxbo
from benchmarks.launching import call_in_process
from benchmarks.quality import get_peer_best_values
from benchmarks.suite import functions
from benchmarks.suite.cases import HIGH
from benchmarks.suite.peers import compute_best_so_far, run_jaxbo, suggest_with_botorch
from benchmarks.table import print_table
from benchmarks.timing import time_once

TRIALS, SEEDS, TIMED_AFTER = 100, range(3), 50
# One run takes BoTorch up to a quarter of an hour.
BOTORCH_SEEDS = {
    "Hartmann-6 among 100": 1,
    "Levy-100": 1,
    "Hartmann-6 among 300": 1,
    "Levy-1000": 1,
    "Levy-300": 1,
}
LONG, BATCH, EARLY = 10_000, 100, 2_000


def generate_regret_rows() -> Iterator[list[str]]:
    for name, case in HIGH.items():
        regrets = [
            [case.objective(seed)(dict.fromkeys(case.space, 0.5)) for seed in SEEDS],
            [compute_best_so_far(run_jaxbo, case, TRIALS, seed)[-1] for seed in SEEDS],
            get_peer_best_values("CMA-ES", name, case, TRIALS, SEEDS),
            get_peer_best_values("BoTorch", name, case, TRIALS, range(BOTORCH_SEEDS.get(name, 0))),
        ]
        yield [name, *(", ".join(f"{x:.4g}" for x in values) or "not run" for values in regrets)]


def generate_suggestion_rows() -> Iterator[list[str]]:
    """Time both libraries on the same history, which jaxbo generates."""
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Faster than more, on tables this small.
    suggest_with_botorch(np.eye(3), range(3))  # Its imports and first call are not timed.
    for name, case in HIGH.items():
        function, seconds = case.objective(0), []
        study = jaxbo.Study(jaxbo.Problem(case.space, minimize="value"), trials=TRIALS)
        for _ in range(TIMED_AFTER):
            elapsed, trial = time_once(study.ask)
            seconds.append(elapsed)
            study.tell(trial, function(trial.params))
        history = study.result().trials
        peer_seconds, _ = time_once(
            partial(suggest_with_botorch, history[list(case.space)].to_numpy(), history.value)
        )
        our_seconds = np.mean(seconds[-10:])
        yield [
            name,
            f"{1e3 * our_seconds:.0f}",
            f"{1e3 * peer_seconds:.0f}",
            f"{peer_seconds / our_seconds:.0f}x",
        ]


def run_long_study() -> tuple[float, float, float]:
    """Return the seconds of an early batch and of a late one, and the regret."""
    optimum, end_times = np.random.default_rng(0).uniform(0.1, 0.9, 100), []
    result = jaxbo.minimize(
        lambda p: functions.evaluate_levy(p["x"] - optimum),
        {"x": jaxbo.Float(0, 1, shape=(100,))},
        trials=LONG,
        batch=BATCH,
        callback=lambda _: end_times.append(time.perf_counter()),
    )
    seconds = np.diff(end_times)  # Each figure is the median of three batches.
    early, last = np.median(seconds[: EARLY // BATCH - 1][-3:]), np.median(seconds[-3:])
    return early, last, result.best_value


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        seconds, peak, (early, last, regret) = call_in_process(run_long_study, cache=cache)
    row = [f"{figure:.4g}" for figure in (early, last, seconds, peak, regret)]
    print_table(["Batch at 2,000, s", "Last batch, s", "Whole process, s", "Peak MB", "Regret"], [row])
    print_table(["Problem", "The centre, by seed", "Ours", "CMA-ES", "BoTorch"], generate_regret_rows())
    print_table(["Problem", "Our suggestion, ms", "BoTorch's", "Ratio"], generate_suggestion_rows())
