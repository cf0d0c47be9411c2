"""What a journal costs a fast study, how large it is, and how long it takes to reopen."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jaxbo
from benchmarks.table import print_table
from benchmarks.timing import measure_best_time

SMALL_PROBLEM = jaxbo.Problem(dict.fromkeys("abcdef", jaxbo.Float(0, 1)), minimize="value")
LARGE_PROBLEM = jaxbo.Problem({"a": jaxbo.Float(0, 1, shape=(1000,))}, minimize="value")


def time_search(problem: jaxbo.Problem, sampler: object, trials: int, journal: Path | None) -> float:
    start = time.perf_counter()
    objective: Callable = (lambda p: p["a"]) if problem is SMALL_PROBLEM else (lambda p: p["a"][0])
    jaxbo.optimize(objective, problem, sampler=sampler, trials=trials, journal=journal, progress=False)
    return time.perf_counter() - start


def measure_overhead(
    directory: Path, problem: jaxbo.Problem, sampler: object, trials: int, repeats: int = 15
) -> list:
    """Runs with and without a journal are interleaved, so that machine load affects both."""
    time_search(problem, sampler, trials, None)
    path, pairs = directory / "cost.jsonl", []
    for _ in range(repeats):
        path.unlink(missing_ok=True)
        pairs.append([time_search(problem, sampler, trials, journal) for journal in (None, path)])
    return [
        type(sampler).__name__,
        f"{problem.space.dimensions:,}",
        f"{trials:,}",
        *(f"{statistics.median(seconds) / trials * 1e6:,.0f}" for seconds in zip(*pairs, strict=True)),
        f"{statistics.median(journaled / plain for plain, journaled in pairs) - 1:.0%}",
        f"{path.stat().st_size / trials:,.0f}",
    ]


def measure_reopening(directory: Path, trials: int) -> list:
    """Each call extends the journal of the one before."""
    path = directory / "long.jsonl"
    time_search(SMALL_PROBLEM, jaxbo.Random(), trials, path)
    calls = (
        lambda: jaxbo.Study(SMALL_PROBLEM, sampler=jaxbo.Random(), journal=path),
        lambda: jaxbo.read_journal(path),
    )
    return [f"{trials:,}", *(f"{measure_best_time(call).warm:.2f}" for call in calls)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        studies = [
            (SMALL_PROBLEM, jaxbo.Random(), 1000),
            (SMALL_PROBLEM, jaxbo.TPE(), 1000),
            (SMALL_PROBLEM, jaxbo.Bayes(), 100),
            (LARGE_PROBLEM, jaxbo.Random(), 200),
        ]
        print_table(
            ["Sampler", "Dimensions", "Trials", "µs a trial", "With a journal", "Added", "Bytes a trial"],
            (measure_overhead(Path(name), *study) for study in studies),
        )
        print_table(
            ["Trials", "Seconds to resume", "Seconds to read"],
            (measure_reopening(Path(name), trials) for trials in (1000, 10_000)),
        )


if __name__ == "__main__":
    main()
