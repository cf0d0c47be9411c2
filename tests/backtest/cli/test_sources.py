import json
from pathlib import Path

import pandas as pd
import pytest

import backtest
from backtest.data.bybit import fetch_bars, fetch_funding
from backtest.strategies import sma_cross
from tests.support.bybit import Market, make_row_fault
from tests.support.markets import SHARED, needs_shared

# Random search without the plateau fit compiles no Gaussian process.
TUNE = "tune prices.csv --trials 5 --folds 3 --sampler random --choose best"
SET = " --set fast=10 --set slow=50"
PARAMS = {"fast": 10, "slow": 50}
DATES = " --interval 4h --since 2024-01-01 --until 2024-09-01"


def parse_total_return(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["metrics"]["total_return"]


def test_bybit_source_is_charged_funding_and_venue_fee(cli, bybit):
    dates = {"since": "2024-01-01", "until": "2024-09-01"}
    costs = backtest.Costs(0.00055, funding=fetch_funding("BTCUSDT", **dates))
    run = backtest.run(sma_cross, fetch_bars("BTCUSDT", "4h", **dates), PARAMS, costs=costs)
    assert run.metrics["funding"] != 0
    result = parse_total_return(cli(f"run bybit:BTCUSDT{DATES}{SET} --json"))
    assert result == pytest.approx(run.metrics["total_return"])


def test_dated_future_has_zero_funding_and_perpetual_does_not(library_call, bybit):
    bybit.markets["linear", "BTCUSDT-27DEC24"] = Market()
    funding = library_call(f"run bybit:BTCUSDT bybit:BTCUSDT-27DEC24{DATES}{SET}").costs.funding
    assert {name: rates.any() for name, rates in funding.items()} == {
        "bybit:BTCUSDT": True,
        "bybit:BTCUSDT-27DEC24": False,
    }


def test_perpetual_without_funding_rates_is_rejected(cli, bybit):
    fetch_bars("BTCUSDT", "4h", since="2024-01-01", until="2024-09-01")
    bybit.script = [make_row_fault(lambda rows: [])] * 10
    assert "no funding rates" in cli(f"run bybit:BTCUSDT{DATES}{SET}").stderr


def test_resume_command_loads_same_bars_after_bybit_adds_more(cli, bybit, monkeypatch):
    def raise_interrupt(strategy, bars, *_, **__):
        loaded_bars.append(bars)
        raise KeyboardInterrupt

    loaded_bars = []
    monkeypatch.setitem(vars(backtest), "tune", raise_interrupt)
    repeated = cli("tune bybit:BTCUSDT --interval 4h --last 300").stderr.splitlines()[-1]
    bybit.now += 86_400_000
    cli(repeated.strip().removeprefix("backtest "))
    pd.testing.assert_frame_equal(*loaded_bars)


def test_multiple_sources_are_separate_markets_or_portfolio(cli, library_call, market):
    market[:1400].to_csv("=other.csv")
    markets = {"prices.csv": market, "=other.csv": market[:1400]}
    result = json.loads(cli(f"run prices.csv =other.csv{SET} --json --out results").stdout)
    assert set(pd.read_csv(next(Path("results").glob("*/trades.csv"))).asset) == {"prices.csv", "'=other.csv"}
    assert result["metrics"] == pytest.approx(backtest.run(sma_cross, markets, PARAMS).metrics)
    assert list(result["markets"]) == list(result["audit"]) == list(markets)
    assert list(library_call(f"run prices.csv =other.csv{SET} --portfolio").bars.assets) == list(markets)


def test_portfolio_resamples_intraday_source_when_another_is_daily(library_call):
    backtest.synthetic_bars(240, interval="1h").to_csv("hourly.csv")
    assets = library_call(f"run prices.csv hourly.csv{SET} --portfolio").bars.assets
    assert list(map(len, assets.values())) == [1500, 10]


def test_split_requires_source_prefix_with_multiple_sources(cli, library_call, market):
    market.mul((market.index < "2016-12-01") + 1, axis=0).to_csv("split.csv")
    command = f"run prices.csv split.csv{SET}"
    assert "split.csv: on 2016-12-01" in cli(f"{command} --interval 1w").stderr
    assert "prices.csv:2000-03-20=2" in cli(f"{command} --split 2016-12-01=2").stderr
    markets = library_call(f"{command} --split split.csv:2016-12-01=2").bars
    assert ["declared_split" in bars for bars in markets.values()] == [False, True]


def test_columns_and_split_options_resolve_ambiguous_file(cli, market):
    ambiguous = market.rename(columns={"close": "Zed"})
    ambiguous.iloc[700:, :4] /= 2
    ambiguous.to_csv("ambiguous.csv")
    assert "command line: --columns ROLE=NAME" in cli(f"run ambiguous.csv{SET}").stderr
    assert "--split 2016-12-01=2" in cli(f"run ambiguous.csv --columns close=Zed{SET}").stderr
    result = cli(f"run ambiguous.csv --columns close=Zed --split 2016-12-01=2{SET} --json")
    assert parse_total_return(result) == pytest.approx(parse_total_return(cli(f"run prices.csv{SET} --json")))


def test_audit_covers_selected_dates_and_excludes_unopened_holdout(cli):
    output = cli(f"run prices.csv --since 2015-02-01 --until 2019-01-01{SET}").stdout
    assert "1,430 bars of 1d, 2015-02-01 to 2018-12-31" in output
    assert "Data: 1,200 bars" in cli(f"{TUNE} --range fast=5:6,slow=30:32 --no-report").stdout


@pytest.mark.parametrize("rows", [slice(0, 300), slice(0, 0), [*range(300), *range(600, 1500)]])
def test_funding_with_large_gaps_is_rejected(market, rows):
    rates = pd.Series(0.0001, market.index[rows])
    with pytest.raises(ValueError, match="no funding rates from 2015-"):
        backtest.run(sma_cross, market, PARAMS, costs=backtest.Costs(funding=rates))


@needs_shared
def test_unadjusted_history_runs_when_split_is_declared(cli):
    command = f"run {SHARED / 'prices/QQQ_1d_unadjusted.csv.gz'}{SET}"
    assert "2000-03-20" in cli(command).stderr
    assert cli(command + " --split 2000-03-20=2").exit_code == 0


@pytest.mark.parametrize("zone", ["Europe/Madrid", "America/New_York"])
def test_since_and_until_use_market_timezone(library_call, market, zone):
    market.tz_localize(None).tz_localize(zone).to_csv("local.csv")
    bars = library_call(f"run local.csv --since 2015-02-01 --until 2015-07-01{SET}").bars
    assert bars.close.tolist() == market.close["2015-02-01":"2015-06-30"].tolist()


def test_encoding_option_decodes_price_funding_and_sets_files(cli, library_call, market):
    market.rename(columns={"close": "Итог"}).to_csv("cp1251.csv", encoding="cp1251")
    pd.DataFrame({"Ставка": 0.0001}, market.index).to_csv("funding.csv", encoding="cp1251")
    Path("sets.csv").write_text("fast,slow,style\n10,50,тренд\n", encoding="cp1251")
    files = "cp1251.csv --columns close=Итог"
    funding = "--funding funding.csv --funding-columns rate=Ставка"
    for arguments in (f"{files}{SET}", f"prices.csv {funding}{SET}", "prices.csv --sets sets.csv"):
        assert "--encoding NAME" in cli(f"sweep {arguments}").stderr
    call = library_call(f"sweep {files} {funding} --sets sets.csv --encoding cp1251")
    assert call.bars.close.tolist() == pytest.approx(market.close.tolist())
    assert call.costs.funding.tolist() == [0.0001] * len(market)
    assert call.parameters["style"].tolist() == ["тренд"]
    assert "--encoding NAME" in cli(f"run prices.csv --encoding unknown{SET}").stderr
