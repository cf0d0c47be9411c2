import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from backtest.cli import main

RUN = "run prices.csv --set fast=10 --set slow=50"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run price.csv", "did you mean prices.csv?"),
        ("run prices.csv --set fast=10", "command line: --set slow=VALUE"),
        ("run prices.csv --set fast=10 slow=50", "pass --set or --range before each"),
        ("run prices.csv --set fast", "NAME=VALUE"),
        ("run prices.csv --set fast=ten --set slow=50", "window must be"),
        (f"{RUN} --set fast=20", "both 10 and 20"),
        (f"{RUN} --set stoploss=0.1", "does not use the parameter 'stoploss'"),
        (f"{RUN} --since 2020-01-01", "spans 2015-01-01 to 2019-02-08"),
        ("tune --range fsat=2:50", "does not use the parameter 'fsat' (its space has fast, slow)"),
        ("sweep prices.csv --set slow=50 --range stoploss=0.1,0.2", "does not use the parameter 'stoploss'"),
        ("tune --range fast=50:2", "swap them"),
        ("tune --range fast=2-50", "expected LOW:HIGH"),
        ("tune --range fast=2:50 --set fast=3", "remove one"),
        ("tune custom.py:follow_trend prices.csv", "pass --strategy custom.py:follow_trend"),
        ("tune --strategy sma", "unknown strategy 'sma'"),
        ("tune --strategy custom.py:missing", "no function 'missing'; use custom.py:follow_trend"),
        ("tune --strategy custom.py", "must be followed by a function name; use custom.py:follow_trend"),
        ("tune --strategy no_space.py:buy_up_bars", "no search space; pass a range for each parameter"),
        ("tune --fee -1", "fee must be a fraction"),
        (f"{RUN} --venue bybit_perpetual", "requires --funding"),
        (f"{RUN} --set stop_loss=5.0", "pass stop_loss=0.05"),
        ("tune --workers 0", "1 or more"),
        ("sweep prices.csv --strategy ensemble", "add a step"),
        ("sweep prices.csv --set fast=50 --set slow=20", "rejects all 1 combinations"),
    ],
)
def test_invalid_input_exits_with_status_1_and_message(cli, command, message):
    Path("no_space.py").write_text("def buy_up_bars(bars, p): return bars.close > bars.open")
    result = cli(command)
    assert result.exit_code == 1
    assert message in result.stderr


def test_large_fee_without_percent_sign_is_rejected(cli):
    result = cli(f"{RUN} --fee 0.1")
    assert result.exit_code != 0
    assert "pass --fee 0.1%. If 10% is intended, pass --fee 10%" in result.stderr
    assert not cli(f"{RUN} --fee 10%").stderr


def test_gpu_preallocation_is_disabled_unless_set_in_environment(cli, monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.setenv(name, "true")
    cli("strategies")
    assert os.environ.pop(name) == "true"
    cli("strategies")
    assert os.environ[name] == "false"


def test_help_imports_no_numerical_library():
    script = (
        "import sys; from backtest.cli import main\n"
        "for args in [[], *map(str.split, main.commands)]: main([*args, '--help'], standalone_mode=False)\n"
        "print(*sys.modules)"
    )
    tokens = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"--trials", "--sets"} <= set(tokens)
    assert not {"jax", "numpy", "pandas", "rich"} & set(tokens)


def test_file_name_outside_output_encoding_is_escaped(cli, market):
    market.to_csv("茅台.csv")
    result = CliRunner(charset="cp1252").invoke(main, "run 茅台.csv --set fast=5 --set slow=20")
    assert result.exit_code == 0
    assert "\\u8305\\u53f0" in result.stdout
