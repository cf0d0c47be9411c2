import pandas as pd
import pytest

import backtest


def parse_times(cells, **arguments):
    columns = (
        dict(zip(("Date", "Time"), zip(*cells, strict=True), strict=True))
        if isinstance(cells[0], tuple)
        else {"Date": cells}
    )
    return backtest.as_bars(
        pd.DataFrame(columns).assign(Close=range(1, len(cells) + 1)), **arguments
    ).index.tolist()


def make_utc_times(*cells):
    return [pd.Timestamp(cell, tz="UTC") for cell in cells]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-31 16:30",
        "2024-02-01T01:30:00.000+09:00",
        "31.01.2024 17:30:00.000 GMT+0100",
        "2024.01.31 16:30",
        "1/31/24 4:30 PM",
        "Wed, 31 Jan 2024 16:30:00 GMT",
        "January 31st, 2024 16:30",
        "31 janv. 2024 16:30",
        "2024年1月31日 16:30",
        "20240131 163000",
        "202401311630",
        20240131163000,
        1706718600,
        "1706718600000.0",
        1706718600000000000,
        45322.6875,
        ("2024.01.31", "16:30"),
        ("20240131", "163000"),
        (20240131, 1630),
        (pd.Timestamp("2024-01-31"), "4:30 pm"),
    ],
    ids=str,
)
def test_all_formats_parse_to_same_instant(cell):
    assert parse_times([cell]) == make_utc_times("2024-01-31 16:30")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([20240131, 20240201], ("2024-01-31", "2024-02-01")),
        (["31-Dec-99", "03-Jan-00"], ("1999-12-31", "2000-01-03")),
        (["2024-01-31 12-AM", "2024-01-31 12-PM"], ("2024-01-31", "2024-01-31 12:00")),
        ([(20240131, 0), (20240131, 93000)], ("2024-01-31", "2024-01-31 09:30")),
        ([1735689540000, 1735689600000000], ("2024-12-31 23:59", "2025-01-01")),
        ([-86_400_000, 864_000_000, 1706659200000], ("1969-12-31", "1970-01-11", "2024-01-31")),
        (["2024-03-08 09:30-05:00", "2024-03-11 09:30-04:00"], ("2024-03-08 14:30", "2024-03-11 13:30")),
        ([638409600000000000, 638496000000000000], ("1990-03-26", "1990-03-27")),
        ([473558399, 473644799], ("1985-01-02 23:59:59", "1985-01-03 23:59:59")),
        ([18264, 45322], ("1950-01-01", "2024-01-31")),
        (["15/01/24", "16/01/24"], ("2024-01-15", "2024-01-16")),
    ],
)
def test_time_column_parses_to_expected_instants(cells, expected):
    assert parse_times(cells) == make_utc_times(*expected)


@pytest.mark.parametrize("time_format", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
@pytest.mark.parametrize(("freq", "count"), [("6h", 12), ("B", 8), ("MS", 15), ("D", 30)])
def test_row_spacing_determines_day_month_order(time_format, freq, count):
    index = pd.date_range("2024-01-01", periods=count, freq=freq, tz="UTC")
    assert parse_times(index.strftime(time_format).tolist()) == index.tolist()


def test_ambiguous_day_month_order_requires_dayfirst():
    cells = ["01/02/2024", "01/03/2024", "01/04/2024"]
    with pytest.raises(ValueError, match=r"01 February 2024 or 02 January 2024.*dayfirst="):
        parse_times(cells)
    assert parse_times(cells, dayfirst=True) == make_utc_times("2024-02-01", "2024-03-01", "2024-04-01")
    assert parse_times(cells, dayfirst=False) == make_utc_times("2024-01-02", "2024-01-03", "2024-01-04")


@pytest.mark.parametrize("step", [1, -1])
def test_timezone_disambiguates_repeated_hour(step):
    cells = [f"2024-10-27 0{hour}:00" for hour in (1, 2, 2, 3)][::step]
    with pytest.raises(ValueError, match="timezone="):
        parse_times(cells)
    expected = pd.date_range("2024-10-26 23:00", periods=4, freq="h", tz="UTC")
    assert parse_times(cells, timezone="Europe/Berlin") == expected.tolist()


@pytest.mark.parametrize(
    ("cells", "arguments", "message"),
    [
        (["2024-01-31 16:30 CST"], {}, "timezone="),
        (["2024-01-31 16:30+01:00", "2024-01-31 18:30"], {}, "timezone="),
        (["2024-03-31 02:30"], {"timezone": "Europe/Berlin"}, "nonexistent or ambiguous"),
        (["2024-01-31"], {"timezone": "Mars"}, "timezone must be a name"),
        (["13/01/2024", "01/14/2024"], {}, "dayfirst="),
        (["01/13/2024"], {"dayfirst": True}, "dayfirst="),
        ([1706718600000, 0, 1706718720000], {}, "'0' in row 2"),
        (pd.to_datetime([1706718600000, 1706718660000]), {}, "no unit"),
        (
            [f"2024-{day:02}-01" if day <= 12 else f"2024-01-{day}" for day in range(1, 20)],
            {},
            "01 February 2024 means 02 January 2024",
        ),
        ([0, 1, 2], {}, "cannot parse '0' in row 1 as a time"),
        ([638422560000000000, 638423424000000000], {}, "as .NET ticks do"),
        ([133511328000000000, 133512192000000000], {}, "count from another year"),  # Windows' file times.
        ([19753, 19754], {}, "days since 1970"),
        ([473472000, 473558400, 1706659200000], {}, "473472000 would be 1970-01-06.*mix units"),
        ([473472000000, 473558400000000], {}, "mix units"),
    ],
)
def test_invalid_or_ambiguous_times_raise(cells, arguments, message):
    with pytest.raises(ValueError, match=message):
        parse_times(cells, **arguments)
