import csv

import pandas as pd
import pytest

from backtest.cli.output import save_csv, save_file

TEXTS = ["=1+1", "+x", "-x", "@SUM(A1)", " =1", "\t=1", "a\r=1", 'a,"b"', "[bold]x"]


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    table = pd.DataFrame({"=name": TEXTS, "pnl": -1.5, "mixed": [-2, *TEXTS[1:]], "count": -3})
    with save_csv(tmp_path / "table.csv", table).open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "pnl", "mixed", "count"]
    assert rows[0] == ["'=1+1", "-1.5", "-2", "-3"]
    assert [row[0] for row in rows[1:]] == [
        "'+x",
        "'-x",
        "'@SUM(A1)",
        "' =1",
        r"'\t=1",
        r"a\r=1",
        *TEXTS[-2:],
    ]


@pytest.mark.parametrize("time", ["2024-02-29 10:00", "2024-02-29 10:00:00.25"])
def test_csv_timestamps_match_pandas_format(tmp_path, time):
    times = pd.to_datetime(["1969-12-31", time, None], format="ISO8601", utc=True)
    table = pd.DataFrame({"exit_time": times, "pnl": 1.0})
    assert save_csv(tmp_path / "times.csv", table).read_text() == table.to_csv(index=False)


def test_control_characters_are_escaped_in_terminal_output(cli, tmp_path):
    (tmp_path / "ambiguous.py").write_text(
        "from jaxbo import Choice\nspace = {'[/red]': Choice(['\\x1b]0;title\\x07'])}\ndef buy(bars, p): ..."
    )
    assert r"[/red]=\x1b]0;title\x07" in cli("strategies ambiguous.py:buy").stdout


def test_save_file_adds_suffix_when_existing_content_differs(tmp_path):
    def save_text(text):
        return save_file(tmp_path / "out.csv", lambda path: path.write_text(text)).name

    assert list(map(save_text, "abab")) == ["out.csv", "out-2.csv"] * 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "a", "out-2.csv": "b"}
