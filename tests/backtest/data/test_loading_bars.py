"""Read the same three bars from many file formats and layouts."""

import bz2
import gzip
import json
import lzma
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import backtest
from backtest.data.readers import files

DAYS = pd.DatetimeIndex(["2024-01-12", "2024-01-15", "2024-01-16"], tz="UTC", name="time")
VALUES = [[1200.5, 1250, 1190, 1240.25, 1500], [1241, 1260, 1230, 1235, 2_000_000], [1234, 1238, 990, 999, 7]]
BARS = pd.DataFrame(VALUES, DAYS, ["open", "high", "low", "close", "volume"], float)
HEADER = "Date,Open,High,Low,Close,Volume\n"
ROWS = """2024-01-12,1200.5,1250,1190,1240.25,1500
2024-01-15,1241,1260,1230,1235,2000000
2024-01-16,1234,1238,990,999,7
"""
EPOCHS = [1705017600000, 1705276800000, 1705363200000]
LISTS = [[epoch, *row] for epoch, row in zip(EPOCHS, VALUES, strict=True)]
STRINGS = [[str(cell) for cell in row] for row in LISTS]


@pytest.fixture
def read_content(tmp_path):
    def write_and_read_bars(contents, **arguments):
        (tmp_path / "bars").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return backtest.read_bars(tmp_path / "bars", **arguments)

    return write_and_read_bars


def assert_expected_bars(bars):
    assert bars.index.tolist() == DAYS.tolist()
    assert str(bars.index.tz) == "UTC"
    assert list(bars.columns[:5]) == list(BARS.columns)
    assert bars.iloc[:, :5].to_numpy().tolist() == VALUES


def map_rows(transform):
    return "".join(transform(row) + "\n" for row in ROWS.splitlines())


CONTENTS = {
    "plain": HEADER + ROWS,
    "no header": ROWS,
    "old Mac line ends": (HEADER + ROWS).replace("\n", "\r"),
    "tabs and brackets": "<DATE>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<VOL>\n" + ROWS.replace(",", "\t"),
    "aligned with spaces": (HEADER + ROWS).replace(",", "   "),
    "title and footer": f"ACME\nMade,2024-02-01\n\n{HEADER},$,$,$,$,units\n{ROWS}Total,1,1,1,1,9\nEnd 2024",
    "two files joined": HEADER + ROWS[:41] + HEADER + ROWS,
    "holidays and dividends": HEADER
    + ROWS[:41]
    + "2024-01-13,null,null,null,null,0\n2024-01-14,0.2 Dividend\n"
    + ROWS[41:],
    "more fields than names": HEADER + map_rows(lambda row: row + ",3"),
    "some rows end in a separator": HEADER + ROWS.replace("1500", "1500,"),
    "row numbers": "," + HEADER + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS.splitlines())),
    "numbered columns": ",0,1,2,3,4,5\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS.splitlines())),
    "a ticker, a period and a time of day": map_rows(
        lambda x: "X,30," + x.replace("-", "").replace(",", ",000000,", 1)
    ),
    "rounded epochs beside dates": "unix," + HEADER + map_rows(lambda x: "1.70528E+12," + x),
    "features named like times": HEADER[:-1] + ",t,day\n" + map_rows(lambda x: x + ",5,2"),
    "empty before its listing": HEADER + "2023-01-01,,,,,\n" * 300 + ROWS,
    "no header, an adjusted close": "".join(
        f"{t},{o},{h},{low},{c},{c / 3},{v}\n" for t, o, h, low, c, v in LISTS
    ),
    "R": '"X.Open" "X.High" "X.Low" "X.Close" "X.Volume"\n' + ROWS.replace(",", " "),
    "yfinance": "Price,Open,High,Low,Close,Volume\nTicker,X,X,X,X,X\nDate,,,,,\n" + ROWS,
    "yfinance by ticker": "Ticker,X,X,X,X,X\nPrice,Open,High,Low,Close,Volume\nDate,,,,,\n" + ROWS,
    "German": """Datum;Eröffnung;Hoch;Tief;Schlusskurs;Volumen
        16.01.2024;1.234 €;1.238 €;990 €;999 €;7
        15.01.2024;1.241 €;1.260 €;1.230 €;1.235 €;2.000.000
        12.01.2024;1.200,50 €;1.250 €;1.190 €;1.240,25 €;1.500""".encode("cp1252"),
    "American": """Date, Close/Last, Vol., Open, High, Low
"Jan 12, 2024", "$1,240.25", 1.5K, "$1,200.50", "$1,250", "$1,190"
"Jan 15, 2024", "$1,235", 2M, "$1,241", "$1,260", "$1,230"
"Jan 16, 2024", $999, 7, "$1,234", "$1,238", $990""",
    "cp1252 in a title and a text column": (
        f"Cours de l'été\n{HEADER[:-1]},Name\n" + map_rows(lambda x: x + ",Société Générale")
    ).encode("cp1252"),
    "UTF-8 with rare symbols": f"✓\n{HEADER}{ROWS}",
    "UTF-8 with two byte order marks": "\ufeff\ufeff" + ROWS,
    "Spanish": ("Fecha,Apertura,Máx.,Mín.,Cierre,Volumen\n" + ROWS).encode("cp1252"),
    "Swedish": "Datum,Öppning,Högst,Lägst,Stängning,Volym\n" + ROWS,
    "UTF-16": (HEADER + ROWS).encode("utf-16"),
    "real volume at zero": "time,open,high,low,close,tick_volume,real_volume\n"
    + map_rows(lambda x: x + ",0"),
    **{
        f"Investing.com in {language}": f"{header},\n"
        + "".join(
            f'"{day:%d/%m/%Y}","{c:,.2f}","{o:,.2f}","{h:,.2f}","{low:,.2f}","{v / 1000}K","-0.72%",\n'
            for day, (o, h, low, c, v) in zip(DAYS, VALUES, strict=True)
        )
        for language, header in {
            "Vietnamese": "Ngày,Lần cuối,Mở,Cao,Thấp,KL,% Thay đổi",
            "Finnish": "Pvm,Viimeisin,Avaus,Ylin,Alin,Vol.,Muutos %",
            "Thai": "วันเดือนปี,ล่าสุด,ราคาเปิด,สูงสุด,ต่ำสุด,ปริมาณ,% เปลี่ยน",
        }.items()
    },
    "notes beside the table": HEADER[:-1] + ",,Notes,\n" + map_rows(lambda x: x + ",,Highest close,1240.25"),
    "rows": json.dumps(LISTS),
    "Bybit": json.dumps(
        {"retCode": 0, "result": {"list": [[*x, "9"] for x in STRINGS[::-1]]}, "time": EPOCHS[2]}
    ),
    "Binance": json.dumps([[int(x[0]), *x[1:], int(x[0]) + 1, "9", 3, "1", "1", "0"] for x in STRINGS]),
    "Kraken": json.dumps({"result": {"X": [[*x[:5], x[4], x[5], 3] for x in LISTS], "last": 1}}),
    "lists by column": json.dumps({"s": "ok"} | dict(zip("tohlcv", zip(*LISTS, strict=True), strict=True))),
    "JSON lines": BARS.reset_index().to_json(orient="records", lines=True, date_format="iso"),
    **{x: BARS.to_json(orient=x, date_format="iso") for x in ("split", "index", "columns", "table")},
    **{
        f"{x}, times in a column": BARS.reset_index().to_json(orient=x, date_format="iso")
        for x in ("split", "index", "columns", "records", "values")
    },
    "Parquet": BARS.tz_convert("Asia/Tokyo").to_parquet(),
    "gzip": gzip.compress(BARS.reset_index().to_parquet()),
    "bzip2": bz2.compress(ROWS.encode()),
    "xz": lzma.compress(json.dumps(LISTS).encode()),
    "zstd": pa.compress(ROWS.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("file_format", CONTENTS)
def test_all_formats_give_same_bars(read_content, file_format):
    assert_expected_bars(read_content(CONTENTS[file_format]))


@pytest.mark.parametrize(
    ("header", "encoding"),
    [
        ("Дата,Открытие,Максимум,Минимум,Закрытие,Объём", "cp1251"),
        ("日期,开盘价,最高价,最低价,收盘价,成交量", "gbk"),
        ("날짜,시가,고가,저가,종가,거래량", "cp949"),
        ("日付,始値,高値,安値,終値,出来高", "cp932"),
        ("Date,Open,High,Low,Close,Объём", "cp1251"),
        ("Data,Otwarcie,Najwyższy,Najniższy,Zamknięcie,Wolumen", "cp1250"),
        (HEADER.strip(), "utf-16-le"),
    ],
)
def test_undetectable_encoding_requires_encoding_argument(read_content, header, encoding):
    text = f"{header}\n{ROWS}"
    with pytest.raises(ValueError, match="encoding="):
        read_content(text.encode(encoding))
    assert_expected_bars(read_content(text.encode(encoding), encoding=encoding))
    assert_expected_bars(read_content(text))


@pytest.mark.parametrize(
    ("name", "cell", "encoding", "expected"),
    [("Turnover", "2 млн", "cp1251", 2e6), ("UDZIAŁ", "2", "cp1250", 2), ("Änderung", "2", "cp1252", 2)],
)
def test_code_page_is_not_guessed_for_feature_column(read_content, name, cell, encoding, expected):
    content = (f"{HEADER[:-1]},{name}\n" + map_rows(lambda row: f"{row},{cell}")).encode(encoding)
    with pytest.raises(ValueError, match=r"ambiguous.*encoding="):
        read_content(content)
    assert read_content(content, encoding=encoding)[name].tolist() == [expected] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "unknown", 1252])
def test_wrong_or_unknown_encoding_raises(read_content, encoding):
    with pytest.raises(ValueError, match=f"cannot decode the file as {encoding!r}.*encoding="):
        read_content(CONTENTS["German"], encoding=encoding)


@pytest.mark.parametrize(("table_column", "notes_column"), [(0, 8), (4, 0)])
def test_workbook_is_read_without_its_notes(tmp_path, market, table_column, notes_column):
    bars = market[:30].round(2)
    notes = pd.DataFrame({"Date": [pd.Timestamp("2024-02-01"), "Source:\nbroker"], "Close": [5.5, None]})
    with pd.ExcelWriter(tmp_path / "bars.xlsx") as writer:
        pd.DataFrame(["Read me"]).to_excel(writer, sheet_name="About")
        bars.tz_localize(None).to_excel(writer, sheet_name="A", startrow=2, startcol=table_column)
        notes.to_excel(writer, sheet_name="A", startrow=2, startcol=notes_column, index=False)
    assert backtest.read_bars(tmp_path / "bars.xlsx").to_dict() == bars.to_dict()


def test_ticker_selects_a_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "bars.xlsx") as writer:
        for name, bars in {"B": BARS / 2, "A": BARS}.items():
            bars.tz_localize(None).to_excel(writer, sheet_name=name)
    with pytest.raises(ValueError, match=r"several tickers \(B, A\)"):
        backtest.read_bars(tmp_path / "bars.xlsx")
    assert_expected_bars(backtest.read_bars(tmp_path / "bars.xlsx", ticker="A"))


@pytest.mark.parametrize("cell", ["", "-", "0.00"])
def test_row_with_only_a_close_is_a_flat_bar(read_content, cell):
    bars = read_content(f"{HEADER}2024-01-11,{cell},{cell},{cell},1199,0\n{ROWS}")
    assert_expected_bars(bars[1:])
    assert bars.iloc[0, :4].tolist() == [1199] * 4
    assert "1 flat" in str(backtest.audit(bars))


def test_zip_tar_and_feather_files_are_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", ROWS)
        archive.writestr("__MACOSX/._a.csv", "x")
    BARS.reset_index().to_feather(tmp_path / "a.feather")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(tmp_path / "a.feather", "a.feather")
    for name in ("a.zip", "a.feather", "a.tgz"):
        assert_expected_bars(backtest.read_bars(tmp_path / name))


def test_numeric_columns_are_kept_and_text_columns_dropped(read_content):
    bars = read_content(
        HEADER[:-1] + ",Adj Close,My Model,Note,Change\n" + map_rows(lambda x: x + ",600,-0.25,v2,1.5%")
    )
    assert bars.iloc[0, 3:].to_dict() == {
        "close": 1240.25,
        "volume": 1500,
        "adj_close": 600,
        "My Model": -0.25,
        "Change": 0.015,
    }


def test_close_only_file_gives_flat_bars_without_volume(read_content):
    bars = read_content("observation_date,INDEX\n2024-01-12,5.5\n2024-01-15,.\n2024-01-16,6\n")
    assert bars.iloc[:, :4].to_numpy().tolist() == [[5.5] * 4, [6] * 4]
    with pytest.raises(ValueError, match="no column 'volume'"):
        backtest.run(lambda bars, p: bars.volume > 0, bars)


@pytest.mark.parametrize("order", ["ohlc", "lhoc", "ochl", "chlo"])
def test_price_columns_are_inferred_from_values_without_header(read_content, market, order):
    names = {name[0]: name for name in market.columns}
    text = market[[names[letter] for letter in order + "v"]][:40][::-1].to_csv(header=False)
    assert read_content(text).to_numpy().tolist() == market[:40].to_numpy().tolist()


@pytest.mark.parametrize(
    ("text", "message", "arguments"),
    [
        (
            "Pvm,Avaus,Ylin,Alin,Close,Volume\n" + ROWS,
            "columns=",
            {"columns": {"open": "avaus", "high": 2, "low": "3"}},
        ),
        ("a,b,x,d,e,f\n" + ROWS, "columns=", {"columns": ["time", "open", "high", "low", "close", "volume"]}),
        ("Date,Open,High,Low,X,Volume\n" + ROWS, "no column close", {"columns": {"X": "close"}}),
        (HEADER[:-1] + ",CLOSE\n" + map_rows(lambda x: x + ",1"), "appears twice", {"columns": {"close": 4}}),
        (
            "Symbol," + HEADER + map_rows(lambda x: "A," + x) + "B,2025-01-02,1,1,1,1,1",
            r"several tickers \(A, B\).*ticker=",
            {"ticker": "a"},
        ),
        (
            pd.concat({"B": BARS / 2, "A": BARS}, axis=1).swaplevel(axis=1).to_csv(),
            "ticker=",
            {"ticker": "A"},
        ),
        (BARS.add_suffix("_A").join(BARS.add_suffix("_B") / 2).to_csv(), "ticker=", {"ticker": "A"}),
        (map_rows(lambda x: "A," + x) + "B,2025-01-02,1,1,1,1,1", "ticker=", {"ticker": "A"}),
        (
            "ISIN," + HEADER + map_rows(lambda x: "A," + x) + "B,2025-01-02,1,1,1,1,1",
            "ticker=",
            {"ticker": "A"},
        ),
        (json.dumps({"B": LISTS[:1], "A": LISTS}), "ticker=", {"ticker": "A"}),
    ],
)
def test_ambiguity_error_names_argument_that_resolves_it(read_content, text, message, arguments):
    with pytest.raises(ValueError, match=message):
        read_content(text)
    assert_expected_bars(read_content(text, **arguments))


@pytest.mark.parametrize(
    ("cell", "decimal", "value"), [("1.234", ".", 1.234), ("1.234", ",", 1234), ("1,234", ".", 1234)]
)
def test_ambiguous_decimal_separator_requires_decimal_argument(read_content, cell, decimal, value):
    text = f"Date;Close\n2024-01-12;{cell}\n"
    with pytest.raises(ValueError, match="decimal="):
        read_content(text)
    assert read_content(text, decimal=decimal).close.item() == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + ROWS.replace("990", "0"), "low at 2024-01-16 is 0"),
        (HEADER + ROWS.replace("1241", ""), "open at 2024-01-15 is missing"),
        (HEADER + ROWS.replace("1241", "12x41"), "'12x41' in the column 'Open' at 2024-01-15"),
        (HEADER + ROWS.replace("1241", '"12,41"'), "'12,41' in the column 'Open'"),
        (HEADER + ROWS.replace("01-15", "01-12"), "two bars at 2024-01-12"),
        (HEADER + ROWS.replace("01-15", "01-35"), "'2024-01-35' in row 2"),
        (HEADER + ROWS.replace("2024-01-15", ""), "row 2 has no time"),
        (HEADER + ROWS.replace("1241", "1,241"), "has 7 fields"),
        (HEADER + ROWS[:-4], "has 5 fields"),
        (HEADER + ROWS.replace("1241", '"1241'), "quotation mark"),
        (HEADER + "2024-01-12,1,200.5,1,250,1,190,1,240,15\n", "more fields than the header"),
        ("Open,High,Low,Close,Volume\n2,4,1,3,1700000000", "no time column"),
        ("Time,Close\n1.70528E+12,5", "rounded the times"),
        (HEADER + ROWS + "Date,Close,High,Low,Open,Volume\n2025-01-02,2,3,1,1,1", "second header"),
        ("Time ET,Close\n2024-01-12 09:30,5", "timezone="),
        ('{"2024-01-01": {"close": 1}, "2024-01-02": 3}', "must have one structure"),
        (HEADER, "no rows of data"),
        (" \n", "empty"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        ("<!DOCTYPE html><p>Too many requests", "web page"),
        ('{"retCode":10001,"retMsg":"params error","result":{}}', "params error"),
        (json.dumps(LISTS)[:-9], "not valid JSON"),
        (gzip.compress(ROWS.encode())[:-9], "corrupt or truncated"),
        (BARS.to_parquet()[:-9], "corrupt or truncated"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 40 else "",
)
def test_invalid_file_error_names_cause(read_content, text, message):
    with pytest.raises(ValueError, match=message):
        read_content(text)


def test_size_limit_applies_after_decompression(read_content, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2000)
    with pytest.raises(ValueError, match="exceeds the size limit"):
        read_content(gzip.compress(ROWS.encode() * 100))


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(ValueError, match=r"nowhere\.csv: there is no such file in"):
        backtest.read_bars(tmp_path / "nowhere.csv")


@pytest.mark.parametrize(
    "name", ["Adj Price", "Cierre ajus.", "Bereinigter Schlusskurs", "Split Adjusted Close"]
)
def test_adjusted_variants_of_close_names_map_to_adj_close(read_content, name):
    assert (
        read_content(f"{HEADER[:-1]},{name}\n" + map_rows(lambda x: x + ",600")).adj_close.tolist()
        == [600] * 3
    )


def test_irregular_cell_outside_sample_is_parsed_or_reported(read_content, market):
    rows = market[:900].round(2).to_csv().splitlines()
    cells = rows[500].split(",")

    def replace_close(cell):
        return "\n".join([*rows[:500], ",".join([*cells[:4], cell, *cells[5:]]), *rows[501:]])

    assert read_content(replace_close("$" + cells[4])).equals(read_content(replace_close(cells[4])))
    with pytest.raises(ValueError, match="'1x2' in the column 'close'"):
        read_content(replace_close("1x2"))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".json"])
def test_boolean_columns_keep_dtype_after_round_trip(tmp_path, suffix):
    frame = backtest.synthetic_bars(20).tz_localize(None)
    frame["entries"] = frame.close > frame.open
    frame = frame.assign(shifted=frame.entries.shift(), binary=frame.entries.astype(int)).reset_index()
    path = tmp_path / f"bars{suffix}"
    if suffix == ".json":
        frame.to_json(path, orient="records", date_format="iso")
    else:
        (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, index=False)
    bars = backtest.read_bars(path)
    assert bars.dtypes[["entries", "shifted", "binary"]].tolist() == [bool, "boolean", float]
    assert bars.entries.tolist() == frame.entries.tolist()


def test_encoding_declaration_in_text_does_not_override_utf8(tmp_path):
    text = "# coding: cp1252\ndate,close,größe\n2024-01-01,10,1\n2024-01-02,11,2\n"
    (path := tmp_path / "prices.csv").write_text(text, encoding="utf-8")
    assert backtest.read_bars(path)["größe"].tolist() == [1, 2]
