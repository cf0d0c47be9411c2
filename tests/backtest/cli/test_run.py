import json
from pathlib import Path

import pandas as pd
import pytest

import backtest
from backtest.strategies import sma_cross

RUN = "run prices.csv --set fast=10 --set slow=50"


def test_run_output_matches_library_result(cli, market):
    command = f"{RUN} --set stop_loss=5% --fee 0.002"
    params = {"fast": 10, "slow": 50, "stop_loss": 0.05}
    run = backtest.run(sma_cross, market, params, costs=backtest.Costs(0.002))
    assert json.loads(cli(command + " --json").stdout)["metrics"] == pytest.approx(run.metrics)
    assert f"{run.metrics['total_return']:.1%}" in cli(command + " --out results").stdout
    (directory,) = Path("results").iterdir()
    assert pd.read_csv(directory / "trades.csv").pnl.tolist() == pytest.approx(run.trades.pnl.tolist())
    assert pd.read_csv(directory / "equity.csv").equity.tolist() == pytest.approx(run.equity.tolist())
    assert f"backtest {command}" in (directory / "report.html").read_text(encoding="utf-8")


def test_leaking_column_is_rejected_unless_trusted(cli, market):
    market.assign(forecast=market.close.shift(-1)).to_csv("leak.csv")
    Path("leak.py").write_text("def follow(bars, p):\n    return bars.forecast > bars.close\n")
    command = "run leak.csv --strategy leak.py:follow"
    assert "the column 'forecast' holds information from later bars" in cli(command).stderr
    assert "not checked for look-ahead: forecast" in cli(command + " --trust-column forecast").stdout
