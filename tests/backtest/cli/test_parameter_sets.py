import itertools

import numpy as np
import pandas as pd
import pytest

from backtest.cli.output import save_csv
from backtest.cli.parameter_sets import build_grid, read_sets
from jaxbo import Choice, Float, Int


def test_grid_contains_each_allowed_combination_once():
    space = {"a": Int(1, 9, step=2), "b": Float(0.1, 0.5, step=0.1), "c": Choice([None, True, "x"])}
    sets = build_grid(space, lambda p: p["a"] < 10 * p["b"])
    combinations = itertools.product(range(1, 10, 2), [0.1, 0.2, 0.3, 0.4, 0.5], [None, True, "x"])
    assert list(sets.itertuples(index=False, name=None)) == [
        row for row in combinations if row[0] < 10 * row[1]
    ]


def test_grid_does_not_vary_inactive_parameter():
    sets = build_grid({"rate": Float(1, 1e9, log=True, when={"on": True}), "on": Choice([False, True])}, None)
    assert sets.on.tolist() == [False] + [True] * 10
    assert sets.rate[1:].tolist() == pytest.approx([10**power for power in range(10)])


def test_saved_sets_round_trip(tmp_path):
    columns = {
        "-a": ["=Mébä", "1m"],
        "b": [-0.1, np.nan],
        "c": [3, -4],
        "d": [True, False],
        "e": [None, 1e-5],
    }
    table = pd.DataFrame({name: pd.Series(x, dtype=object) for name, x in columns.items()})
    sets = read_sets(save_csv(tmp_path / "sets.csv", table), {}, None)
    assert repr(sets.to_dict("list")) == repr(columns)


@pytest.mark.parametrize(
    "data",
    [
        b"fast,stop\n10,0.05\n1200,0.125\n",
        b"\xef\xbb\xbffast;stop\r\n10;0,05\r\n;\r\n1.200;0,125\r\n",
        b',fast, stop\n0,10, 5%\n1,"1,200", 12.5%',
        b"My sets,,\n\nfast,stop,\n10,0.05,\n1200,0.125,\n",
        "fast\tstop\n10\t5e-2\n1200\t.125\n".encode("utf-16"),
    ],
)
def test_read_sets_detects_delimiter_decimal_and_encoding(tmp_path, data):
    (tmp_path / "sets.csv").write_bytes(data)
    assert read_sets(tmp_path / "sets.csv", {}, None).to_dict("list") == {
        "fast": [10, 1200],
        "stop": [0.05, 0.125],
    }


@pytest.mark.parametrize(
    "text",
    [
        "FAST,Stop Loss\n10,0.02\n20,n/a\n",
        "Fast (bars),stopLoss\n10.0,2 %\n20.0,-\n",
        "```csv\nfast,Stop-loss (%)\n10,2\n20,#N/A\n```\n",
        "fast,stop_loss,,\nbars,%,,\n10,2,,my favourite\n20,NULL,,\n",
    ],
)
def test_read_sets_matches_names_units_and_missing_values(tmp_path, text):
    (tmp_path / "sets.csv").write_text(text)
    sets = read_sets(tmp_path / "sets.csv", {"fast": Int(2, 50)}, None)
    assert repr(sets.to_dict("list")) == repr({"fast": [10, 20], "stop_loss": [0.02, np.nan]})


def test_read_sets_selects_workbook_sheet(tmp_path):
    sets = pd.DataFrame({"fast": [10, 20], "stop_loss": [0.125, np.nan]})
    with pd.ExcelWriter(tmp_path / "sets.xlsx") as writer:
        pd.DataFrame({"About": ["Exported on Monday"]}).to_excel(writer, sheet_name="Cover", index=False)
        sets.to_excel(writer, sheet_name="Sets", index=False)
    for space in ({}, {"fast": Int(2, 50)}):
        assert read_sets(tmp_path / "sets.xlsx", space, None).equals(sets)


def test_workbook_error_cell_is_rejected(tmp_path):
    pd.DataFrame({"fast": [10], "stop_loss": ["#DIV/0!"]}).to_excel(tmp_path / "sets.xlsx", index=False)
    with pytest.raises(ValueError, match="'#DIV/0!' in row 2"):
        read_sets(tmp_path / "sets.xlsx", {}, None)


def test_numeric_text_option_is_not_parsed_as_number(tmp_path):
    (tmp_path / "sets.csv").write_text("code\n01\n")
    assert read_sets(tmp_path / "sets.csv", {"code": Choice(["01", "02"])}, None).code.tolist() == ["01"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10,50\n20,60\n", "expected a header of parameter names"),
        ("fast,slow\n", "expected a header of parameter names"),
        ("fast,fast\n1,2\n", "must be unique"),
        ("fast,stop\n10,0,05\n", "does not match the header"),
        ("fast,stop\n10\n20,0.05\n", "does not match the header"),
        ("fast,stop,\n10,0,05\n", "does not match the header"),
        ("fast;stop\n10;1,250\n", "decimal="),
        ('fast,stop\n10,"0.05\n', "quotation marks"),
        ("fast,stop\n10,0.05\n\n20,about 0.1\n", "'about 0.1' in row 4 of the column 'stop'"),
        ("fast,stop\nn/a,0.05\n", "'n/a' in row 2 of the column 'fast'"),
        ("fast,FAST\n1,2\n", "must be unique"),
        ("fast,Stop Loss (%)\n10,0.5\n", "a percentage or a fraction"),
    ],
)
def test_malformed_sets_file_is_rejected(tmp_path, text, message):
    (tmp_path / "sets.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_sets(tmp_path / "sets.csv", {"fast": Int(2, 50)}, None)
