import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.cli.output import format_metric
from backtest.metrics import METRICS
from tests.support.markets import FREE, make_bars, read_scripted_orders, run_script, trade_cross_with_stops
from tests.support.pages import RUN_SECTIONS, Page, parse_approx, parse_points

PARAMS = {"fast": 5, "slow": 40, "stop": 0.01, "target": 0.02}
COSTS = backtest.Costs(0.001, 0.0005)
MARKUP = '<script>alert("x")</script>{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def run(market):
    return backtest.run(trade_cross_with_stops, market, PARAMS, costs=COSTS)


def test_page_values_match_run_metrics_and_trades(run, tmp_path):
    page = Page.create_from_result(run, tmp_path)
    assert page.sections == RUN_SECTIONS
    for name, value in run.metrics.items():
        assert value == parse_approx(*page.get_row("metrics", name)), name
    names = ("total_return", "buy_and_hold", "sharpe", "max_drawdown", "trades", "cagr")
    figures = [*(run.metrics[name] for name in names), run.max_gross_exposure]
    assert figures == [parse_approx(row[1]) for row in page.rows["summary"]]
    assert run.metrics["ambiguous_bars"] == parse_approx(page.text["ambiguous"]) != 0
    assert [row[3] for row in page.rows["trades"][1:]] == run.trades.exit_time.dt.strftime("%F").tolist()
    assert run.trades["return"].tolist() == [parse_approx(row[2]) for row in page.rows["trades"][1:]]


def test_python_call_reproduces_run(market, run, tmp_path):
    repeated = eval(
        Page.create_from_result(run, tmp_path).code,
        {"backtest": backtest, "trade_cross_with_stops": trade_cross_with_stops, "bars": market},
    )
    assert repeated.metrics == run.metrics


def test_trade_segment_spans_entry_and_exit_bars(tmp_path):
    run = run_script(100, 100, 120, 140, 140, position=[1, 1, 0, 0, 0])
    page = Page.create_from_result(run, tmp_path)
    (price,), (trade,) = (page.paths["price", f"line {style}"] for style in ("market", "won"))
    assert parse_points(trade) == [parse_points(price)[1], parse_points(price)[3]]
    assert ("price", "line lost") not in page.paths


def test_summary_warns_when_account_is_ruined(tmp_path):
    page = Page.create_from_result(run_script(100, 100, 150, 250, 260, position=-1.0), tmp_path)
    assert "The account was ruined on 2024-01-04" in page.text["summary"]
    assert page.get_row("costs", "Return after costs") == ["-100.00%"]


def test_page_renders_with_no_trades_and_nan_metric(tmp_path):
    bars = make_bars(100, 100, 100, position=0.0, freq="min")
    page = Page.create_from_result(
        backtest.run(read_scripted_orders, bars, costs=FREE, metrics={MARKUP: lambda _: np.nan}),
        tmp_path / "new",
    )
    assert page.get_row("metrics", MARKUP) == ["n/a"]
    assert page.get_row("metrics", "trades") == ["0"]
    assert "There were no trades" in page.text["trades"]


def test_multiple_markets_are_averaged_and_their_names_escaped(market, tmp_path):
    markets = {MARKUP: market, "late": market.iloc[300:].tz_convert("Asia/Tokyo")}
    runs = backtest.run(trade_cross_with_stops, markets, PARAMS)
    page = Page.create_from_result(runs, tmp_path, command=f"echo {MARKUP} \udcff")
    assert "script" not in page.tags | Page(runs._repr_html_()).tags
    assert page.rows["metrics"][0] == ["", MARKUP, "late"]
    assert page.code.startswith(f"echo {MARKUP}")
    equity = (
        pd.concat([runs[x].equity.tz_convert("UTC") for x in markets], axis=1).fillna(10_000).mean(axis=1)
    )
    assert 1 - (equity / equity.cummax()).min() == parse_approx(*page.get_row("summary", "Max drawdown"))
    assert runs.metrics["total_return"] == parse_approx(*page.get_row("summary", "Total return"))


def test_notebook_summary_is_html_fragment_with_chart(run):
    summary = Page(run._repr_html_())
    assert run.metrics["sharpe"] == parse_approx(*summary.get_row("summary", "Sharpe ratio"))
    assert "svg" in summary.tags
    assert not summary.tags & {"html", "body", "table"}


def test_directory_as_path_raises_value_error(run, tmp_path):
    with pytest.raises(ValueError, match=r"report\.html, got the directory"):
        run.report(tmp_path)


@pytest.mark.slow
def test_page_size_is_bounded_for_million_bars_and_100_000_trades(tmp_path):
    bars = backtest.synthetic_bars(1_000_000, volatility=0.001, interval="1min")
    run = backtest.run(
        read_scripted_orders, bars.assign(position=np.arange(len(bars)) // 5 % 2), costs=backtest.Costs(1e-6)
    )
    page = Page.create_from_result(run, tmp_path)
    assert len(page.html) < 150_000
    assert "100,000 trades" in page.text["trades"]
    assert "only the last 200" in page.text["trades"]
    assert "the last 60 of 100,000 trades" in page.text["price"]


def test_fraction_metric_added_to_table_is_formatted_as_percentage(run, tmp_path, monkeypatch):
    monkeypatch.setitem(run.all_metrics, "new_metric", 0.125)
    monkeypatch.setitem(METRICS, "new_metric", METRICS["win_rate"])
    assert Page.create_from_result(run, tmp_path).get_row("metrics", "new_metric") == ["12.5%"]
    assert format_metric(0.125, "new_metric") == "12.5%"


@pytest.mark.slow
def test_report_of_run_imports_neither_tuning_nor_samplers():
    script = "import sys, backtest.report; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "backtest.report.run_page" in modules.split()
    assert not {"backtest.tuning", "jaxbo.samplers"} & set(modules.split())
