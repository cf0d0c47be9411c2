import pandas as pd
import pytest

import backtest
from backtest.data.bybit import fetch_bars, fetch_funding
from tests.support.bybit import Market, make_http_fault

SET = " --set fast=10 --set slow=50"
DATES = " --interval 4h --since 2024-01-01 --until 2024-09-01"


@pytest.mark.parametrize("name", ["btc.csv", "btc.csv.gz", "btc.parquet"])
def test_fetched_files_round_trip(cli, bybit, name):
    assert "1,464 bars of 4h" in cli(f"fetch btcusdt{DATES} --out {name} --funding rates.csv").stdout
    dates = {"since": "2024-01-01", "until": "2024-09-01"}
    expected = fetch_bars("BTCUSDT", "4h", **dates)
    pd.testing.assert_frame_equal(
        backtest.read_bars(name), expected, check_index_type=False, check_freq=False
    )
    assert backtest.read_funding("rates.csv").tolist() == fetch_funding("BTCUSDT", **dates).tolist()


def test_default_file_names_differ_case_insensitively(cli, bybit, tmp_path):
    bybit.markets = dict.fromkeys([("spot", "BTCUSDT"), ("linear", "BTCUSDT")], Market("2025-04-01"))
    for flags in ("--interval 1m", "--interval 1M", "--interval 1M --category spot"):
        cli(f"fetch BTCUSDT --last 2 {flags}")
    names = {path.name for path in tmp_path.glob("BTC*")}
    assert names == {"BTCUSDT_1m.csv", "BTCUSDT_1mo.csv", "BTCUSDT_spot_1mo.csv"}


def test_inverse_contract_is_fetched_but_rejected_by_run(cli, bybit):
    assert cli(f"fetch BTCUSD --category inverse{DATES} --out coin.csv").exit_code == 0
    for source in ("coin.csv", "coin.csv --interval 1d", f"bybit:BTCUSD --category inverse{DATES}"):
        assert "inverse contract" in cli(f"run {source}{SET}").stderr


def test_failed_download_preserves_existing_file(cli, bybit, tmp_path):
    original_bytes, bybit.script = (tmp_path / "prices.csv").read_bytes(), [make_http_fault(403)]
    result = cli(f"fetch BTCUSDT{DATES} --out prices.csv")
    assert (result.exit_code, (tmp_path / "prices.csv").read_bytes()) == (1, original_bytes)
    assert "403" in result.stderr


def test_fetch_extends_matching_file_and_renames_different_file(cli, bybit, tmp_path):
    original_bytes = (tmp_path / "prices.csv").read_bytes()
    assert "renamed to prices-2.csv" in cli(f"fetch BTCUSDT{DATES} --out prices.csv --funding f.csv").stdout
    assert cli(f"fetch BTCUSDT{DATES} --until 2024-09-02 --out prices.csv --funding f.csv").exit_code == 0
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == ["f.csv", "prices-2.csv", "prices.csv"]
    assert (tmp_path / "prices-2.csv").read_bytes() == original_bytes
    assert len(backtest.read_bars("prices.csv")) == 1470
