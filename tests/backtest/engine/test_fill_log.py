"""From the engine's record to a log of fills, and from such a log to trades."""

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal

from backtest.engine.account import Fill
from backtest.engine.fill_log import FillLog, build_fill_log
from backtest.orders import EXIT_REASONS
from backtest.runs.trades import tabulate_trades

NAN = float("nan")
TIMES = pd.date_range("2024", periods=3)
SIGNAL, STOP_LOSS, OPEN = map(EXIT_REASONS.index, ("signal", "stop_loss", "open"))


def make_columns(table_type, *rows):
    return table_type(*map(np.array, zip(*rows, strict=True)))


def test_log_has_a_row_for_each_change_of_units_and_for_each_open_holding():
    entry, stop, short = (2.0, 100, 0, SIGNAL), (0.0, 95, -10, STOP_LOSS), (-1.0, 90, 0, SIGNAL)
    log = build_fill_log(make_columns(Fill, entry, entry, short), make_columns(Fill, entry, stop, short), 4.0)
    expected = [
        (0, False, 0, *entry),
        (1, True, 0, *stop),
        (2, False, 0, *short),
        (3, False, 0, 0, NAN, 4, OPEN),
    ]
    assert_array_equal(np.transpose(log), expected)


def test_log_without_fills_gives_an_empty_table():
    flat = make_columns(Fill, *[(0.0, 0.0, 0.0, 0.0)] * 3)
    assert tabulate_trades(build_fill_log(flat, flat, 0.0), TIMES, (), 1.0).shape == (0, 9)


def test_trades_are_paired_when_an_asset_fills_many_times_in_one_bar():
    log = make_columns(
        FillLog,
        (0, False, 1, 1.0, 50.0, 0.0, SIGNAL),
        (1, False, 0, 1.0, 100.0, 0.0, SIGNAL),
        (1, True, 0, 2.0, 100.0, 0.0, SIGNAL),
        (1, True, 0, -1.0, 110.0, 20.0, SIGNAL),
        (1, True, 0, 0.0, 121.0, -11.0, STOP_LOSS),
        (3, False, 1, 0.0, NAN, 5.0, OPEN),
    )
    trades = tabulate_trades(log, TIMES, ("a", "b"), 10.0)
    assert trades[["asset", "units", "pnl", "return", "bars", "exit_reason"]].to_numpy().tolist() == [
        ["a", 10, 200, 0.1, 1, "signal"],
        ["a", -10, -110, -0.1, 1, "stop_loss"],
        ["b", 10, 50, 0.1, 3, "open"],
    ]
    assert trades.exit_time.tolist() == [TIMES[1], TIMES[1], pd.NaT]
