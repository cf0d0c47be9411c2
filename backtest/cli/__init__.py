"""The `backtest` command line. `commands` declares each command, and a module of its name implements it."""

from backtest.cli.commands import main

__all__ = ["main"]
