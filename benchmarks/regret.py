"""How close each optimiser gets to the minimum, from the same ten random points, over paired seeds.

The peer's regrets do not depend on the machine, so they are stored; delete the file to measure them again.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from scipy.stats import wilcoxon

from benchmarks.optimisers import PEERS, compute_final_regret, create_optimiser
from benchmarks.problems import TASKS
from benchmarks.table import print_table

SEEDS, MIXED_SEEDS = range(20), range(8)
CACHE_PATH = Path(__file__).with_name("peer_regrets.json")


def compute_regret(name: str, task: str, seed: int) -> float:
    return compute_final_regret(
        create_optimiser(name, TASKS[task].columns, seed), TASKS[task], seed, TASKS[task].trials
    )


def load_or_compute(path: Path, key: str, seeds: range, run: Callable[[int], float]) -> np.ndarray:
    """Return `run(seed)` for each seed. Each is saved when it ends, so an interrupted benchmark resumes."""
    store = json.loads(path.read_text()) if path.exists() else {}
    runs = store.setdefault(key, {})
    for seed in seeds:
        if str(seed) not in runs:
            runs[str(seed)] = run(seed)
            path.write_text(json.dumps(store, indent=1) + "\n")
    return np.array([runs[str(seed)] for seed in seeds])


def format_comparison(our_regrets: np.ndarray, peer_regrets: np.ndarray) -> list[str]:
    """Format both medians, our wins, and the p-value of our regret being the larger."""
    worse = wilcoxon(np.log(our_regrets / peer_regrets), alternative="greater").pvalue
    medians = [f"{np.median(regrets):.2g}" for regrets in (our_regrets, peer_regrets)]
    return [*medians, f"{np.sum(our_regrets < peer_regrets)} of {len(our_regrets)}", f"{worse:.2f}"]


def generate_rows() -> Iterator[list[str]]:
    for task in TASKS:
        seeds, label = (
            MIXED_SEEDS if task.startswith("Mixed") else SEEDS,
            f"{task}, {TASKS[task].trials} trials",
        )
        our_regrets = np.array([compute_regret("jaxbo", task, seed) for seed in seeds])
        for peer in PEERS:
            peer_regrets = load_or_compute(
                CACHE_PATH, f"{peer} {version('optuna')}, {label}", seeds, partial(compute_regret, peer, task)
            )
            yield [label, peer, *format_comparison(our_regrets, peer_regrets)]


if __name__ == "__main__":
    print_table(
        ["Problem", "Peer", "Our median regret", "Its median", "Our wins", "p (we are worse)"],
        generate_rows(),
    )
