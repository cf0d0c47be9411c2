import pandas as pd
import pytest

import backtest


@pytest.fixture
def read_content(tmp_path):
    def write_and_read_bars(text, **arguments):
        (tmp_path / "rates").write_text(text, arguments.get("encoding", "utf-8"))
        return backtest.read_funding(tmp_path / "rates", **arguments)

    return write_and_read_bars


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (
            "Symbol,Date,Funding Rate\nX, 2024-01-01 03:00, 0.0001\nx, 2024-01-01 11:00, -2e-4",
            {"timezone": "+03:00"},
        ),
        ("Time;Rate\n2024-01-01 08:00;-0,02%\n2024-01-01 00:00;0,01%", {}),
        ("Time,Rate (%)\n2024-01-01 00:00,0.01\n2024-01-01 08:00,-0.02", {}),
        ("2024-01-01 00:00,0.01\n2024-01-01 08:00,-0.02", {"percent": True}),
        (
            "calc_time,funding_interval_hours,last_funding_rate\n1704067200003,8,0.0001\n1704096000000,8,-0.0002",
            {},
        ),
        ("时间,资金费率\n2024-01-01 00:00,0.0001\n2024-01-01 08:00,-0.0002", {"encoding": "gbk"}),
        ("[[1704067200000,0.0001,0,0,0,0],[1704096000000,-0.0002,0,0,0,0]]", {}),
        (
            '{"result":{"list":[{"symbol":"X","fundingRate":"-0.0002","fundingRateTimestamp":"1704096000000"},'
            '{"symbol":"X","fundingRate":"0.0001","fundingRateTimestamp":"1704067200000"}]}}',
            {},
        ),
    ],
)
def test_all_formats_give_same_rates(read_content, text, arguments):
    rates = read_content(text, **arguments)
    assert rates.index.tolist() == pd.date_range("2024-01-01", periods=2, freq="8h", tz="UTC").tolist()
    assert rates.tolist() == pytest.approx([0.0001, -0.0002])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Time,Rate\n2024-01-01,0.01\n2024-01-02,0.01", "percent="),
        ("Time,Rate %\n2024-01-01,0.0001\n2024-01-02,0.0001", "looks like a fraction"),
        ("Time,Close\n2024-01-01,42000\n2024-01-02,43000", "too large"),
        ("Time,Rate\n2024-01-01,0\n2024-01-02,\n2024-01-03,0", "2024-01-02 is missing"),
        ("[[1704067200000,2,4,1,3,9]]", "columns="),
        ("Time,Rate\n2024-01-01,0.0001\n2024-01-01,0.0002", "two rates at 2024-01-01"),
        ("Symbol,Time,Rate\nA,2024-01-01,0.0001\nB,2024-01-02,0.0002", "ticker="),
    ],
)
def test_invalid_or_ambiguous_rates_raise(read_content, text, message):
    with pytest.raises(ValueError, match=message):
        read_content(text)
