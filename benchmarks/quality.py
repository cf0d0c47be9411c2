"""Regret at equal trials on the reported half of the suite, or with `tuning` as an argument on the other.

Peers' results do not depend on the machine, so they are stored; delete the file to measure them again.
"""

import sys
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

import jaxbo
from benchmarks.regret import load_or_compute
from benchmarks.suite import cases, real
from benchmarks.suite.functions import PENALTY
from benchmarks.suite.peers import PEERS, compute_best_so_far, run_jaxbo
from benchmarks.table import print_table

TRIALS, SEEDS = 60, range(8)
FEWER_SEEDS = {"BoTorch": range(3), "Optuna GP, deterministic": range(3)}  # To save hours.
REFERENCE_PEER = "Optuna GP"
FLOOR = 1e-3
CACHE_PATH = Path(__file__).with_name("peer_bests.json")


def _get_library_name(peer: str) -> str:
    return {"BoTorch": "botorch", "CMA-ES": "cmaes"}.get(peer, "optuna")


def get_peer_best_values(peer: str, name: str, case: cases.Case, trials: int, seeds: range) -> np.ndarray:
    run = partial(compute_best_so_far, PEERS[peer], case, trials)
    return load_or_compute(
        CACHE_PATH,
        f"{peer} {version(_get_library_name(peer))}, {name}, {trials} trials",
        seeds,
        lambda seed: float(run(seed)[-1]),
    )


def sample_random_values(case: cases.Case) -> np.ndarray:
    """Return objective values of shape (seeds, points), or one row if all seeds have the same objective."""
    space, shape = jaxbo.Problem(case.space, minimize="value").space, (200, len(case.space))
    points = [space.decode_values(x) for x in space.cube.snap_points(np.random.default_rng(0).random(shape))]
    return np.array(
        [[*map(case.objective(seed), points)] for seed in SEEDS[: None if case.has_known_minimum else 1]]
    )


def compute_log_regrets(name: str, case: cases.Case) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return ours by (seed, trial), and each peer's final ones. An unknown minimum is the best found."""
    curves = np.array([compute_best_so_far(run_jaxbo, case, TRIALS, seed) for seed in SEEDS])
    finals = {
        peer: get_peer_best_values(peer, name, case, TRIALS, FEWER_SEEDS.get(peer, SEEDS)) for peer in PEERS
    }
    random = sample_random_values(case)
    minimum = (
        0.0 if case.has_known_minimum else min(values.min() for values in (curves, random, *finals.values()))
    )
    # A fixed penalty says nothing of a function's scale.
    typical = np.nanmedian(np.where(random == PENALTY, np.nan, random), axis=1)
    floors = np.broadcast_to(FLOOR * (typical - minimum), len(SEEDS))
    peers = {peer: np.log(np.maximum(x - minimum, floors[: len(x)])) for peer, x in finals.items()}
    return np.log(np.maximum(curves - minimum, floors[:, None])), peers


def compute_differences(runs: list, peer: str) -> np.ndarray:
    """Return our log regret minus the peer's, by (problem, seed)."""
    return np.array([curves[: len(peers[peer]), -1] - peers[peer] for curves, peers in runs])


def format_ratio_interval(differences: np.ndarray) -> str:
    """Format the ratio of geometric means, with a 95% bootstrap interval over each problem's seeds."""
    resamples = np.random.default_rng(0).integers(differences.shape[1], size=(2000, *differences.shape))
    low, high = np.exp(
        np.quantile(np.take_along_axis(differences[None], resamples, 2).mean((1, 2)), [0.025, 0.975])
    )
    return f"{np.exp(differences.mean()):.2f} ({low:.2f} to {high:.2f})"


def generate_peer_rows(runs: list) -> Iterator[list[str]]:
    for peer in PEERS:
        values = compute_differences(runs, peer)
        needed = [np.sum(x[: len(y[peer])] > y[peer][:, None], axis=1) + 1 for x, y in runs]
        wins = np.mean((values < 0) + 0.5 * (values == 0))
        yield [
            peer,
            str(values.size),
            format_ratio_interval(values),
            f"{wins:.0%}",
            f"{np.median(needed) / TRIALS:.0%}",
        ]


def generate_family_rows(half: dict[str, cases.Case], runs: dict[str, tuple]) -> Iterator[list[str]]:
    for family in dict.fromkeys(case.family for case in half.values()):
        members = [run for name, run in runs.items() if half[name].family == family]
        best = max(PEERS, key=lambda peer: compute_differences(members, peer).mean())
        yield [
            family,
            format_ratio_interval(compute_differences(members, REFERENCE_PEER)),
            best,
            format_ratio_interval(compute_differences(members, best)),
        ]


if __name__ == "__main__":
    half = cases.TUNING if sys.argv[1:] == ["tuning"] else cases.REPORTED
    half = {name: case for name, case in half.items() if case.family != "Strategies" or real.PRICES.exists()}
    runs = {name: compute_log_regrets(name, case) for name, case in half.items()}
    header = ["Peer", "Pairs", "Our regret over its", "Our wins", "Trials to match it, median"]
    print_table(header, generate_peer_rows([*runs.values()]))
    print_table(
        ["Family", f"Against {REFERENCE_PEER}", "Best peer", "Against it"], generate_family_rows(half, runs)
    )
