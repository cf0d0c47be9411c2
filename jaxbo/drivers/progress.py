"""A progress bar on standard error, for a search that runs longer than a few seconds."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from jaxbo.core.trials import FAILED
from jaxbo.study.result import Result

_DELAY_SECONDS = 2.0

# A search inside another's objective, or in a parallel thread, would overwrite its bar.
_terminal_lock = threading.Lock()


@contextmanager
def show_progress(trial_count: int) -> Iterator[Callable[[Result, int], None]]:
    """Yield a function to call with the result so far and the number of finished trials.

    That function only stores its arguments. Another thread draws the bar, and imports rich only then.
    """
    start_time = time.monotonic()
    reports: list[tuple[Result, int]] = []  # The first, which counts resumed trials, and the latest.

    def store_report(result: Result, finished_count: int) -> None:
        reports[1:] = [(result, finished_count)]

    def render_line() -> Any:
        from rich import progress_bar, table, text

        result, finished_count = reports[-1] if reports else (None, 0)
        seconds, parts = time.monotonic() - start_time, [f"{finished_count}/{trial_count} trials"]
        if result and (failed_count := (result.table.status == FAILED).sum()):
            parts.append(f"{failed_count} failed")
        if result and len(result.problem.goals) == 1 and result.table.get_eligible_mask().any():
            parts.append(f"best {result.best_value:.6g}")
        parts.append(f"{timedelta(seconds=round(seconds))} so far")
        if result and reports[0][1] < finished_count < trial_count:
            remaining_seconds = seconds / (finished_count - reports[0][1]) * (trial_count - finished_count)
            parts.append(f"about {timedelta(seconds=round(remaining_seconds))} left")
        line = table.Table.grid(padding=(0, 1))
        line.add_row(progress_bar.ProgressBar(trial_count, finished_count, 12), text.Text(", ".join(parts)))
        return line

    def start_display() -> None:
        from rich.console import Console
        from rich.live import Live

        # What the objective prints appears above the bar, unless standard output is a file or a pipe.
        console, is_terminal = Console(file=sys.stderr), hasattr(sys.stdout, "isatty") and sys.stdout.isatty()
        live = Live(console=console, get_renderable=render_line, transient=True, redirect_stdout=is_terminal)
        display.enter_context(live)

    with ExitStack() as lock, ExitStack() as display, ExitStack() as timers:
        if _terminal_lock.acquire(blocking=False):
            lock.callback(_terminal_lock.release)
            (timer := threading.Timer(_DELAY_SECONDS, start_display)).start()
            timers.callback(timer.join)
            timers.callback(timer.cancel)
        yield store_report
