"""SIGKILL a study at random times, resume it each time, and compare it with an uninterrupted one."""

import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import pandas as pd

import jaxbo
from benchmarks.table import print_table

SPACE = {"x": jaxbo.Float(0, 1), "n": jaxbo.Int(1, 99, log=True), "kind": jaxbo.Choice(["a", "b"])}
STUDIES = {
    "Bayes": {"sampler": jaxbo.Bayes()},
    "TPE, batches of 4": {"sampler": jaxbo.TPE(), "batch": 4},
    "Hyperband(TPE)": {"sampler": jaxbo.Hyperband(jaxbo.TPE(), max_budget=9)},
}
TRIAL_SECONDS = 0.01


def run_search(
    name: str, trials: int, directory: Path, journal: Path | None, current_trial: Any, waits_for_kill: bool
) -> None:
    def evaluate_objective(p: dict, budget: int = 1, trial: Any = None) -> float:
        current_trial.value = trial.number
        if (
            waits_for_kill and trial.number == trials - 1
        ):  # Blocks, so that a late kill still finds it running.
            multiprocessing.parent_process().join()
        time.sleep(TRIAL_SECONDS)
        return (p["x"] - 0.3) ** 2 + abs(p["n"] - 20) / 50 + (p["kind"] == "a") + p["x"] / budget

    jax.config.update("jax_compilation_cache_dir", str(directory))
    jaxbo.enable_cache()
    result = jaxbo.minimize(
        evaluate_objective, SPACE, trials=trials, journal=journal, progress=False, **STUDIES[name]
    )
    result.trials.to_pickle(directory / ("resumed" if journal else "uninterrupted"))


def run_with_kills(name: str, trials: int, kills: int) -> tuple[int, pd.DataFrame, pd.DataFrame]:
    """Return the number of kills, the trials of the killed study, and those of an uninterrupted one.

    Each kill comes a random time after a random trial begins: in a trial, a proposal or a write.
    """
    # The server has imported JAX and never run it, so its forks are sound and start at once.
    context, generator = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["jaxbo.drivers.optimize", "pandas", "scipy.linalg"])
    current_trial, kill_count = context.RawValue("i", -1), 0
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)

        def start_process(journal: Path | None, waits_for_kill: bool = False) -> Any:
            process = context.Process(
                target=run_search, args=(name, trials, directory, journal, current_trial, waits_for_kill)
            )
            process.start()
            return process

        start_process(None).join()
        current_trial.value = -1
        for number in sorted(generator.sample(range(trials * 4 // 5), kills)):
            number = min(max(number, current_trial.value + 1), trials - 1)
            process = start_process(directory / "study.jsonl", waits_for_kill=True)
            while current_trial.value < number and process.is_alive():
                time.sleep(0.002)
            time.sleep(generator.uniform(0, 1.5 * TRIAL_SECONDS))
            process.kill()
            process.join()
            kill_count += process.exitcode == -signal.SIGKILL
        start_process(directory / "study.jsonl").join()
        return kill_count, pd.read_pickle(directory / "resumed"), pd.read_pickle(directory / "uninterrupted")


def measure_row(name: str) -> list:
    kill_count, resumed, uninterrupted = run_with_kills(name, trials=100, kills=30)
    return [name, len(resumed), kill_count, "yes" if resumed.equals(uninterrupted) else "NO"]


if __name__ == "__main__":
    print_table(
        ["Study", "Trials", "Kills", "The uninterrupted run's trials, bit for bit"], map(measure_row, STUDIES)
    )
