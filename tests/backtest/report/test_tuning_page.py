import re

import numpy as np
import pandas as pd
import pytest

import backtest
import jaxbo
from backtest.runs.backtester import build_backtesters, build_markets
from backtest.strategies import ensemble, sma_cross, switch
from backtest.tuning.record import trade_window
from backtest.tuning.windows import MarketHistory
from jaxbo import Choice, Float, Int
from tests.support.markets import trade_cross, trade_cross_with_stops
from tests.support.pages import TUNED_SECTIONS, Page, parse_approx, parse_points

SPACE = {"fast": Int(2, 20), "slow": Int(21, 90), "stop": Float(0.01, 0.1), "target": Float(0.02, 0.4)}
# A report backtests up to 64 distinct sets for the probability of overfitting, and this space has only 6.
SMALL_SPACE = {"fast": Int(5, 6), "slow": Int(30, 32), "stop": Choice([0.05]), "target": Choice([0.2])}
COSTS = backtest.Costs(0.001, 0.0005)
BARS = backtest.synthetic_bars(1500, seed=1, edge=0.4)


def run_tuning(bars=BARS, strategy=trade_cross_with_stops, space=SPACE, **settings):
    defaults = {"trials": 12, "folds": 3, "sampler": jaxbo.Random(), "choose": "best", "costs": COSTS}
    return backtest.tune(strategy, bars, space, **defaults | settings)


@pytest.fixture(scope="module")
def opened():
    tuned = run_tuning()
    return tuned, tuned.open_holdout()


@pytest.fixture(scope="module")
def page(opened, tmp_path_factory):
    return Page.create_from_result(opened[0], tmp_path_factory.mktemp("page"))


def compute_walk_forward_return(tuned, costs):
    """Backtest the same folds and parameters in new accounts with `costs`."""
    history = MarketHistory(build_backtesters(trade_cross_with_stops, build_markets(BARS), costs, 1, 0))
    growth = 1.0
    for fold in tuned.walk_forward.to_dict("records"):
        rows = range(BARS.index.get_loc(fold["test_start"]), BARS.index.get_loc(fold["test_end"]) + 1)
        growth *= 1 + trade_window(history, rows, {name: fold[name] for name in SPACE}).total_return
    return growth - 1


def test_sections_are_ordered_and_first_shows_verdict(opened, page):
    verdict = opened[0].verdict
    assert page.sections == TUNED_SECTIONS
    assert all(text in page.text["verdict"] for text in (f"Verdict: {verdict.label}", *verdict.reasons))
    assert Page(opened[0]._repr_html_()).rows["verdict"] == page.rows["verdict"]


def test_period_table_matches_api_values(opened, page):
    tuned, holdout = opened
    in_sample = backtest.run(trade_cross_with_stops, BARS.iloc[:1200], tuned.best_params, costs=COSTS)
    equity = pd.concat([pd.Series([1.0]), (1 + tuned.returns.strategy).cumprod()])
    walk_forward = vars(tuned.verdict) | {
        "max_drawdown": 1 - (equity / equity.cummax()).min(),
        "cagr": equity.iloc[-1] ** (365.25 / 900) - 1,
    }
    rows = {
        **{"Trades": "trades", "Sharpe ratio": "sharpe", "Total return": "total_return", "Beta": "beta"},
        **{"Buy-and-hold": "buy_and_hold", "Return a year": "cagr", "Max drawdown": "max_drawdown"},
        "Alpha a year": "alpha",
    }
    for row, name in rows.items():
        expected = [figures[name] for figures in (in_sample.metrics, walk_forward, holdout.metrics)]
        assert expected == [parse_approx(cell) for cell in page.get_row("periods", row)], row
    assert page.get_row("periods", "Bars") == ["1,200", "900", "300"]
    assert page.get_row("periods", "From") == BARS.index[[0, 300, 1200]].strftime("%F").tolist()
    interval = page.get_row("periods", "90% interval")[1].split(" to ")
    assert list(tuned.checks.sharpe_interval) == [parse_approx(end) for end in interval]


def test_checks_and_fold_tables_match_api_values(opened, page):
    tuned, folds = opened[0], opened[0].walk_forward
    assert tuned.checks.deflated_sharpe == parse_approx(page.get_row("checks", "Deflated Sharpe")[0])
    assert tuned.overfitting == parse_approx(page.get_row("checks", "Probability of overfitting")[0])
    for name in SPACE:
        expected = [*folds[name], tuned.best_params[name], tuned.checks.fold_spread[name]]
        assert expected == [parse_approx(cell) for cell in page.get_row("folds", name)]
    expected = folds.loc[2, ["in_sample_sharpe", "sharpe", "total_return", "buy_and_hold", "trades"]]
    assert expected.tolist() == [parse_approx(cell) for cell in page.get_row("folds", "2")[:5]]
    assert len(parse_points(*page.paths["convergence", "dots trial"])) == 12


def test_cost_rows_sum_from_gross_to_net_return(opened, page):
    tuned = opened[0]
    gross, *costs, net = (float(row[1].strip("%").replace(",", "")) for row in page.rows["costs"][1:])
    assert compute_walk_forward_return(tuned, backtest.Costs(0.0)) == pytest.approx(gross / 100, abs=5e-5)
    assert gross + sum(costs) == pytest.approx(net, abs=0.03)
    assert tuned.verdict.total_return == pytest.approx(net / 100, abs=5e-5)
    trades, initial_equity = (
        tuned.trades,
        (1 + tuned.walk_forward.total_return).cumprod().shift(fill_value=1.0),
    )
    traded = (
        trades.units.abs()
        * (trades.entry_price + trades.exit_price.fillna(0))
        * trades.fold.map(initial_equity)
    )
    assert -0.001 * traded.sum() / 10_000 == parse_approx(page.get_row("costs", "Fees")[0])


def test_walk_forward_return_changes_sign_at_break_even_fee(opened, page):
    fee = parse_approx(re.search(r"walk-forward: (\S+%)", page.text["costs"])[1])
    below, above = (
        backtest.Costs(backtest.Unchecked(fee.expected + side * fee.abs), COSTS.slippage) for side in (-1, 1)
    )
    assert compute_walk_forward_return(opened[0], below) > 0 > compute_walk_forward_return(opened[0], above)


def test_trade_table_matches_fold_and_holdout_trades(opened, page):
    tuned, holdout = opened
    assert tuned.trades.groupby("fold").size().tolist() == tuned.walk_forward.trades.tolist()
    entries = pd.concat([tuned.trades.entry_time, holdout.trades.entry_time]).dt.strftime("%F")
    assert [row[0] for row in page.rows["trades"] if row[0] != "Entry"] == entries.tolist()


def test_python_call_reproduces_run_id(opened, page):
    names = {name: getattr(jaxbo, name) for name in ("Int", "Float", "Random")}
    repeated = eval(
        page.code,
        names | {"backtest": backtest, "trade_cross_with_stops": trade_cross_with_stops, "bars": BARS},
    )
    assert repeated.run_id == opened[0].run_id == page.get_row("repeat", "Run")[0]


def test_page_is_independent_of_holdout_until_it_is_opened(page, tmp_path):
    other = BARS.copy()
    other.iloc[1200:] *= 0.9
    other.index = other.index[:1300].append(other.index[1300:] + pd.Timedelta(days=40))
    tuned = run_tuning(out=tmp_path / "out", trials=5)
    sealed = Page.create_from_result(tuned, tmp_path)
    assert sealed.html == Page.create_from_result(run_tuning(other, trials=5), tmp_path).html
    assert "1,200 bars" in sealed.text["audit"]
    assert "1,500 bars" in page.text["audit"]
    assert tuned.open_holdout().seen_by == ()
    tuned.open_holdout()
    assert "knows of no earlier look" in Page.create_from_result(tuned, tmp_path).text["periods"]
    repeated = run_tuning(space=SMALL_SPACE, out=tmp_path / "out", trials=5, seed=1)
    repeated.open_holdout()
    assert "no longer a fair test" in Page.create_from_result(repeated, tmp_path).text["periods"]


def test_page_renders_with_no_usable_trial_and_no_holdout(tmp_path):
    with pytest.warns(UserWarning, match="no trial"):
        tuned = run_tuning(space=SMALL_SPACE, trials=5, holdout=0, at_least={"trades": 10_000})
    page = Page.create_from_result(tuned, tmp_path)
    assert page.sections == TUNED_SECTIONS
    assert "no parameters to trade" in page.text["verdict"]
    assert "No bars were held out" in page.text["periods"]
    assert "There were no trades" in page.text["trades"]
    assert {"fold", "entry_time", "pnl"} < set(tuned.trades.columns)


def test_multiple_markets_show_combined_curve_and_mean_metrics(tmp_path):
    tuned = run_tuning(
        {"<b>one": BARS, "two": backtest.synthetic_bars(1500, seed=2, edge=0.4).iloc[500:]},
        space=SMALL_SPACE,
        trials=5,
    )
    holdout, page = tuned.open_holdout(), Page.create_from_result(tuned, tmp_path)
    assert tuned.in_sample_sharpe == parse_approx(page.text["periods"].split("a Sharpe ratio of")[1])
    assert holdout.metrics["sharpe"] == parse_approx(page.text["periods"].split("own ratios is")[1])
    totals = [tuned.verdict.total_return, holdout.metrics["total_return"]]
    assert totals == [parse_approx(cell) for cell in page.get_row("costs", "Return after costs")]
    assert {row[2] for row in page.rows["trades"][1 : len(tuned.trades)]} == {"<b>one", "two"}


@pytest.mark.slow
def test_multiple_goals_show_pareto_front(tmp_path):
    tuned = run_tuning(objective=["sharpe", "max_drawdown"], trials=30)
    page = Page.create_from_result(tuned, tmp_path)
    front = tuned.pareto.sort_values("sharpe", ascending=False)
    assert front.max_drawdown.tolist() == [parse_approx(row[2]) for row in page.rows["surface"][1:]]
    bold = int(re.search(r'<tr class="strong"><th>(\d+)<td>', page.html)[1])
    assert front.loc[bold, list(SPACE)].to_dict() == tuned.best_params
    assert "objective=['sharpe', 'max_drawdown']" in page.code


@pytest.mark.slow
def test_inactive_parameters_are_omitted_from_choices_and_charts(market, tmp_path):
    tuned = run_tuning(market, switch, None)
    page = Page.create_from_result(tuned, tmp_path)
    styles, windows = (page.get_row("folds", name)[:-1] for name in ("style", "window"))
    assert styles == [*tuned.walk_forward["style"], tuned.best_params["style"]]
    assert [x == "n/a" for x in windows] == [x == "momentum" for x in styles]
    done = tuned.trials[tuned.trials.status == "done"]
    assert [len(parse_points(x)) for x in page.paths["surface", "dots trial"]] == done[
        list(switch.space)
    ].count().tolist()


@pytest.mark.slow
def test_slice_chart_is_drawn_for_each_of_21_parameters(tmp_path):
    page = Page.create_from_result(run_tuning(strategy=ensemble, space=None, folds=2), tmp_path)
    assert len(page.paths["surface", "dots trial"]) == 21
    assert len(page.html) < 200_000


@pytest.mark.slow
def test_page_renders_for_minute_portfolio_with_one_parameter(tmp_path):
    one, two = (
        backtest.synthetic_bars(1500, seed=n, volatility=0.002, edge=0.4, interval="1min") for n in (1, 2)
    )
    assets = backtest.Portfolio({"one": one, "late": two.iloc[400:], "sealed": two.iloc[1300:]})
    tuned = run_tuning(assets, lambda bars, p: trade_cross(bars, p | {"fast": 5}) / 3, {"slow": Int(10, 90)})
    page = Page.create_from_result(tuned, tmp_path)
    assert "sealed:" not in page.text["audit"]
    assert [tuned.in_sample_sharpe, tuned.verdict.sharpe] == list(
        map(parse_approx, page.get_row("periods", "Sharpe ratio"))
    )
    assert np.isin(["one", "late"], [row[2] for row in page.rows["trades"]]).all()
    assert Page.create_from_result(tuned.open_holdout(), tmp_path).code == "tuned.open_holdout()"


def test_ruined_fold_gives_no_edge_and_undefined_sharpe(tmp_path):
    # A steady decline makes every parameter set short, and the jump that follows ruins it.
    close = np.r_[np.geomspace(1, 0.4, 120), np.full(480, 4.7)]
    bars = BARS.copy()
    bars.iloc[900:, :4] = BARS.close.iloc[899] * close[:, None]
    bars = backtest.as_bars(bars, splits={f"{bars.index[1020]:%F}": 1})  # The jump is not a split.
    space = {"fast": Int(5, 6), "slow": Int(30, 32), "stop_loss": Choice([None])}
    folds = backtest.WalkForward(train=800, test=300)
    with pytest.warns(UserWarning, match="no trial"):
        tuned = run_tuning(bars, sma_cross, space, costs=backtest.Costs(), folds=folds, holdout=0, trials=4)
    verdict, page = tuned.verdict, Page.create_from_result(tuned, tmp_path)
    assert (verdict.edge, verdict.ruined_folds, verdict.total_return, verdict.p_value) == (False, (1,), -1, 1)
    assert "ruined in fold 1" in verdict.reasons[0]
    assert np.isnan([verdict.sharpe, tuned.checks.probabilistic_sharpe, tuned.walk_forward.sharpe[1]]).all()
    assert page.get_row("periods", "Sharpe ratio")[1] == page.get_row("periods", "90% interval")[1] == "n/a"
    assert tuned.walk_forward.stop_loss.tolist() == [None] * 3
    assert tuned.walk_forward.fast.dtype == int
    assert "folds=backtest.WalkForward(train=800, test=300)" in page.code
