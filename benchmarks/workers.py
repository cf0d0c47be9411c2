"""How busy `Bayes` keeps eight workers whose trials sleep for 0.5 to 1.5 seconds."""

import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from benchmarks.table import print_table

WORKERS, TRIALS = 8, 200


def evaluate_slowly(params: dict) -> dict[str, float]:
    start_time = time.time()
    time.sleep(random.uniform(0.5, 1.5))
    return {
        "value": sum((x - 0.3) ** 2 for x in params.values()),
        "start_time": start_time,
        "end_time": time.time(),
    }


@contextmanager
def start_dask_cluster() -> Iterator[Executor]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        yield client.get_executor()


POOLS = {
    "Threads": lambda: ThreadPoolExecutor(WORKERS),
    "Processes": lambda: ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")),
    "Dask": start_dask_cluster,
}


def measure_row(name: str, trials: int = TRIALS) -> list[str]:
    """Start-up ends when every worker has begun a trial."""
    import jaxbo  # Here, so that the workers, which import this file, do not import it.

    with POOLS[name]() as pool:
        space = dict.fromkeys("abcdef", jaxbo.Float(0, 1))
        table = jaxbo.minimize(evaluate_slowly, space, trials=trials, batch=WORKERS, executor=pool).trials
    start = np.sort(table.start_time)[WORKERS - 1]

    def format_utilization(end: float) -> str:
        busy_seconds = table.end_time.clip(start, end) - table.start_time.clip(start, end)
        return f"{busy_seconds.sum() / (WORKERS * (end - start)):.1%}"

    return [
        name,
        str((table.status == "done").sum()),
        format_utilization(table.start_time.max()),
        format_utilization(table.end_time.max()),
    ]


if __name__ == "__main__":
    print_table(
        ["Executor", "Trials", "Busy until the last trial begins", "Until it ends"], map(measure_row, POOLS)
    )
