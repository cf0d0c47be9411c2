"""A whole process that minimises Hartmann-6 in 100 trials: imports, compilation and exit included."""

import statistics
import tempfile
from collections import defaultdict

import numpy as np

from benchmarks.launching import call_in_process
from benchmarks.optimisers import PEERS, Optuna, get_environment
from benchmarks.problems import TASKS, evaluate_hartmann6
from benchmarks.table import print_table

TRIALS = 100
SEEDS = range(3)


def run_search(name: str, seed: int, trials: int) -> float:
    """Return the best value, by each library's one-call interface."""
    if name in PEERS:
        study = Optuna(TASKS["Hartmann-6"].columns, seed, deterministic=PEERS[name]).study
        study.optimize(
            lambda t: evaluate_hartmann6(np.array([t.suggest_float(x, 0, 1) for x in "abcdef"])), trials
        )
        return study.best_value
    import jaxbo

    jaxbo.enable_cache()
    space = dict.fromkeys("abcdef", jaxbo.Float(0, 1))
    result = jaxbo.minimize(
        lambda p: evaluate_hartmann6(np.array([*p.values()])), space, trials=trials, seed=seed
    )
    return result.best_value


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name in ("jaxbo", *PEERS):  # Untimed, so that the page cache is warm for all.
            call_in_process(run_search, name, 0, 11, cache=cache, **get_environment(name))
    runs = defaultdict(list)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as cache:
            for label in ("jaxbo, first run", "jaxbo, cached", *PEERS):
                name = label.split(",")[0]
                runs[label].append(
                    call_in_process(run_search, name, seed, TRIALS, cache=cache, **get_environment(name))
                )

    def get_median(label: str, figure: str) -> float:
        return statistics.median(getattr(run, figure) for run in runs[label])

    fastest_peer = min(get_median(peer, "seconds") for peer in PEERS)
    rows = (
        [
            label,
            f"{get_median(label, 'seconds'):.2f}",
            f"{fastest_peer / get_median(label, 'seconds'):.1f}x",
            f"{get_median(label, 'peak_megabytes'):.0f}",
            f"{get_median(label, 'result') - TASKS['Hartmann-6'].minimum:.2g}",
        ]
        for label in runs
    )
    print_table(["Process", "Seconds", "Against the faster peer", "Peak MB", "Regret"], rows)


if __name__ == "__main__":
    main()
