import io
import sys
import threading
import time

import pytest

from jaxbo import Random, minimize
from jaxbo.drivers import progress


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")


def test_bar_shows_counts_and_best_value_and_leaves_stdout_unchanged(square, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())

    def evaluate_params(p, trial):
        deadline = time.monotonic() + 60
        while trial.number == 2 and "2/3" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        print("hello")
        return 0.25 / trial.number

    minimize(evaluate_params, square, trials=3, sampler=Random())
    assert "2/3 trials, 1 failed, best 0.25" in terminal.getvalue()
    assert (capsys.readouterr().out, sys.stderr) == ("hello\n" * 3, terminal)


@pytest.mark.parametrize(("stream", "is_enabled"), [(io.StringIO, True), (FakeTerminal, False)])
def test_no_bar_is_drawn_when_disabled_or_not_on_terminal(square, monkeypatch, stream, is_enabled):
    monkeypatch.setattr(sys, "stderr", log := stream())
    monkeypatch.setenv("FORCE_COLOR", "1")
    before = set(threading.enumerate())

    def evaluate_params(p):
        for thread in set(threading.enumerate()) - before:
            if isinstance(thread, threading.Timer):  # It would start the bar.
                thread.join()
        return 0.0

    minimize(evaluate_params, square, trials=2, sampler=Random(), progress=is_enabled)
    assert not log.getvalue()


def test_disabled_progress_does_not_use_closed_stderr(square, monkeypatch):
    (stream := io.StringIO()).close()
    monkeypatch.setattr("sys.stderr", stream)
    result = minimize(lambda p: 1.0, square, trials=2, sampler=Random(), progress=False)
    assert len(result.trials) == 2
