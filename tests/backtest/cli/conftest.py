import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import backtest
import jaxbo
from backtest.cli import main

# It traces to the same graph as sma_cross, so the tests of both share their compiled programs.
CUSTOM_STRATEGY = """
from backtest.strategies import sma_cross
from jaxbo import Int

space = {"fast": Int(5, 60), "slow": Int(500, 501)}

def follow_trend(bars, p):
    return sma_cross(bars, p)

def get_worst_return(returns):
    return returns.min()
"""


@pytest.fixture(scope="session")
def prices_csv(market):
    return market.to_csv(lineterminator="\n")


@pytest.fixture
def cli(tmp_path, monkeypatch, prices_csv):
    """A function that runs a command in a temporary directory with prices.csv and custom.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jaxbo, "enable_cache", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that it is restored afterwards.
    (tmp_path / "prices.csv").write_text(prices_csv)
    (tmp_path / "custom.py").write_text(CUSTOM_STRATEGY)
    return lambda command: CliRunner().invoke(main, command, catch_exceptions=False)


@pytest.fixture
def library_call(cli, monkeypatch):
    """A function that returns the arguments that a command passes to the library, which is mocked."""

    class Called(Exception):
        pass

    def raise_arguments(strategy, bars, parameters, **options):
        raise Called(SimpleNamespace(strategy=strategy, bars=bars, parameters=parameters, **options))

    def capture_arguments(command):
        with monkeypatch.context() as patch, pytest.raises(Called) as called:  # noqa: PT012
            name = command.split()[0].replace("sweep", "evaluate_sweep")
            patch.setitem(vars(backtest), name, raise_arguments)
            print(cli(command).output)
        return called.value.args[0]

    return capture_arguments
