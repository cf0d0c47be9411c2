import html
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import backtest
import jaxbo
from backtest.strategies import sma_cross

# Random search without the plateau fit compiles no Gaussian process.
TUNE = "tune prices.csv --trials 5 --folds 3 --sampler random --choose best"


@pytest.mark.slow
def test_tune_without_source_reports_synthetic_market(cli):
    output = cli("tune --trials 20 --folds 3 --last 1500 --no-report").stdout
    for part in (
        "synthetic market",
        "Fee 0.1%",
        "Sharpe out",
        "Best parameters: fast=",
        "Verdict:",
        "sealed",
    ):
        assert part in output


def test_tune_output_matches_library_result(cli, market):
    command = f"{TUNE} --json --open-holdout --out 'my $results'"
    result = json.loads(cli(command).stdout)
    tuned = backtest.tune(sma_cross, market, trials=5, folds=3, sampler=jaxbo.Random(), choose="best")
    assert result["best_params"] == tuned.best_params
    assert result["verdict"]["p_value"] == pytest.approx(tuned.verdict.p_value)
    assert result["holdout"]["metrics"] == pytest.approx(tuned.open_holdout().metrics)
    directory = Path("my $results", result["run_id"])
    assert pd.read_csv(directory / "trials.csv").sharpe.tolist() == pytest.approx(
        tuned.trials.sharpe.tolist()
    )
    assert len(pd.read_csv(directory / "trades.csv")) == tuned.verdict.trades
    assert len(pd.read_csv(directory / "holdout-trades.csv")) == result["holdout"]["metrics"]["trades"]
    assert f"backtest {command}" in html.unescape((directory / "report.html").read_text(encoding="utf-8"))
    repeated = json.loads(cli(f"sweep prices.csv --sets '{directory}/trials.csv' --json").stdout)
    assert [row["fast"] for row in repeated["table"]] == tuned.trials.fast.tolist()


def test_tune_loads_strategy_file_and_redirects_its_prints_to_stderr(cli):
    Path("printing.py").write_text(Path("custom.py").read_text() + "print('loaded')")
    output = cli(f"{TUNE} --strategy printing.py:follow_trend --json --no-report")
    result = json.loads(output.stdout)
    assert 5 <= result["best_params"]["fast"] <= 60
    assert result["best_params"]["slow"] in (500, 501)  # Outside the space of sma_cross.
    assert "holdout" not in result
    assert "loaded" in output.stderr


@pytest.mark.slow
def test_tune_with_multiple_goals_outputs_pareto_front(cli):
    command = f"{TUNE.removesuffix(' --choose best')} --trials 20 --no-report --objective sharpe,max_drawdown"
    assert "The final fit's front" in cli(command).stdout
    result = json.loads(cli(f"{command} --json").stdout)
    trials, front = (
        pd.read_csv(f"backtest-results/{result['run_id']}/{x}.csv") for x in ("trials", "pareto")
    )
    scores = trials[trials.status == "done"][["trial", "sharpe", "max_drawdown"]].to_numpy()
    non_dominated = [n for n, a, b in scores if not any(x > a and y <= b for _, x, y in scores)]
    assert [row["trial"] for row in result["pareto"]] == front.trial.tolist() == non_dominated


def test_tune_options_are_passed_to_library(library_call):
    call = library_call(
        "tune prices.csv --sampler bohb --batch 4 --objective sharpe=1,max_drawdown=-2 --at-least trades=30 "
        "--at-most max_drawdown=30% --fee 0.055% --slippage 0.0002 --cash 500 --train 2Y --test 100 --purge 3"
    )
    assert (call.sampler, call.batch) == (jaxbo.Hyperband(jaxbo.TPE(), max_budget=9), 4)
    assert call.objective == {"sharpe": 1, "max_drawdown": -2}
    assert (call.at_least, call.at_most) == ({"trades": 30}, {"max_drawdown": 0.3})
    assert (call.costs, call.cash) == (backtest.Costs(0.00055, 0.0002), 500)
    assert call.folds == backtest.WalkForward(train="2Y", test=100, purge=3)
    defaults = library_call("tune prices.csv")
    assert (defaults.sampler, hasattr(defaults, "choose")) == (jaxbo.Bayes(), False)
    goals = library_call(
        "tune --objective sharpe,max_drawdown --objective custom.py:get_worst_return"
    ).objective
    assert [*goals[:2], goals[2].__name__] == ["sharpe", "max_drawdown", "get_worst_return"]


def test_keyboard_interrupt_prints_resume_command(cli, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setitem(vars(backtest), "tune", raise_interrupt)
    arguments = ["tune", "prices.csv", "--out", "it's; $HOME"]
    result = cli(arguments)
    assert result.exit_code == 130
    assert shlex.split(result.stderr.splitlines()[-1]) == ["backtest", *arguments]


def test_ledger_counts_searches_and_saved_winner_replays(cli):
    command = f"{TUNE} --range fast=5:6,slow=30:32 --no-report --out results --open-holdout"
    assert "seen for the first time" in cli(command).stdout
    repeated = cli(command + " --seed 1").stdout
    assert "no longer unseen" in repeated
    result = json.loads(cli(command + " --seed 1 --json").stdout)
    assert result["verdict"]["searches"] == 2
    replayed = json.loads(
        cli(f"run prices.csv --replay results/{result['run_id']}/winner.json --json").stdout
    )
    assert replayed["metrics"]["sharpe"] == pytest.approx(result["in_sample_sharpe"])
