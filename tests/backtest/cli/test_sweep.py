import json
from contextlib import ExitStack

import pandas as pd
import pytest

import backtest
from backtest.runs.sweep import sweep_table
from backtest.storage import ledger
from backtest.strategies import sma_cross
from backtest.tuning import sweep_verdict


def test_sweep_output_matches_library_result(cli, market):
    command = "sweep prices.csv --range fast=10:30:10,slow=25,50"
    sets = pd.DataFrame({"fast": [10, 10, 20, 20, 30], "slow": [25, 50, 25, 50, 50]})
    table = backtest.sweep(sma_cross, market, sets)
    output = cli(f"{command} --top 1 --out table.csv").stdout.split("The best 1 by sharpe\n")[1].splitlines()
    assert output[1].split()[:2] == list(map(str, sets.loc[table.sharpe.idxmax()]))
    pd.testing.assert_frame_equal(pd.read_csv("table.csv"), table)
    pd.testing.assert_frame_equal(pd.DataFrame(json.loads(cli(f"{command} --json").stdout)["table"]), table)


def test_sweep_ranks_drawdown_ascending_and_excludes_ruined_sets(cli, monkeypatch):
    def replace_metrics(*arguments):
        table, search = sweep_table(*arguments)
        return table.assign(max_drawdown=[0.3, 0.1, 0.05], ruined=[0, 0, 0.5]), search

    monkeypatch.setattr(sweep_verdict, "sweep_table", replace_metrics)
    output = cli("sweep prices.csv --set fast=5 --range slow=20,30,40 --metrics max_drawdown --top 1").stdout
    assert "10.0%" in output
    assert "30.0%" not in output
    assert "Not ranked: 1 set that ruined" in output


def test_sweep_prints_verdict_and_counts_against_later_tune(cli):
    assert "Verdict: no evidence" in cli("sweep prices.csv --range fast=10:30:10,slow=40,50").stdout
    ledger._process_sweeps.clear()
    command = "tune prices.csv --trials 3 --folds 1 --sampler random --choose best --no-report --json"
    assert json.loads(cli(command).stdout)["verdict"]["searches"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_sweep_with_workers_matches_sweep_with_threads(cli, kind):
    command = "sweep prices.csv --strategy custom.py:follow_trend --metrics sharpe --json"
    with ExitStack() as stack:
        workers = "1"
        if kind == "dask":
            from distributed import LocalCluster

            loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
            workers = stack.enter_context(
                LocalCluster(n_workers=1, processes=False, **loopback)
            ).scheduler_address
        result = cli(f"{command} --workers {workers}")
    assert result.exit_code == 0, result.stderr
    assert result.stdout == cli(command).stdout


def test_set_columns_are_renamed_to_keys_of_strategy_without_space(library_call, tmp_path):
    (tmp_path / "no_space.py").write_text("def trade(bars, p): return bars.close > p['low_level'] * p['n']")
    (tmp_path / "sets.csv").write_text("N,Low Level\n1,2\n")
    assert list(library_call("sweep prices.csv --strategy no_space.py:trade --sets sets.csv").parameters) == [
        "n",
        "low_level",
    ]
