import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import rsi, sma
from backtest.runs.backtester import build_markets
from tests.support.markets import make_bars, trade_cross

PARAMS = {"fast": 5, "slow": 20}


def to_ccxt_rows(bars):
    return [
        [epoch, *row]
        for epoch, row in zip(bars.index.as_unit("ms").asi8.tolist(), bars.to_numpy().tolist(), strict=True)
    ]


CONVERTERS = {
    "yfinance": lambda x: pd.concat({"X": x.rename(columns=str.title).tz_localize(None)}, axis=1).swaplevel(
        axis=1
    ),
    "yfinance by ticker": lambda x: pd.concat({"X": x.rename(columns=str.title)}, axis=1),
    "ccxt's list": to_ccxt_rows,
    "ccxt's frame": lambda x: pd.DataFrame(to_ccxt_rows(x), columns=["timestamp", *x.columns]),
    "epochs as the index": lambda x: pd.DataFrame(to_ccxt_rows(x), columns=["t", *x.columns]).set_index("t"),
    "a ticker in the index": lambda x: pd.concat({"X": x}, names=["symbol"]),
    "text, newest first": lambda x: x.reset_index().astype(str)[::-1],
}


@pytest.mark.parametrize("layout", CONVERTERS)
def test_run_accepts_frame_layouts_of_other_libraries(market, layout):
    expected = backtest.run(trade_cross, market, PARAMS).equity
    assert backtest.run(trade_cross, CONVERTERS[layout](market), PARAMS).equity.tolist() == expected.tolist()


def test_close_only_series_fills_at_next_close():
    closes = make_bars(100, 110, 121).close.rename("X")
    assert backtest.run(lambda bars, p: bars.close > 0, closes).trades.entry_price.item() == 110


def test_normalized_frame_is_not_copied(market):
    assert backtest.as_bars(market) is market
    assert np.shares_memory(build_markets(market)[0].get_column("high"), market["high"].to_numpy())


def test_frame_with_several_tickers_raises(market):
    for axis in (0, 1):
        with pytest.raises(ValueError, match=r"several tickers \(A, B\)"):
            backtest.run(
                trade_cross,
                pd.concat({"A": market[:700], "B": market[700:]}, axis=axis, names=["ticker"]),
                PARAMS,
            )


def test_ticker_column_of_lists_raises(market, tmp_path):
    frame = market.assign(ticker=[["A"]] * len(market))
    frame.to_parquet(tmp_path / "lists.parquet")
    in_arrow = pd.read_parquet(tmp_path / "lists.parquet", dtype_backend="pyarrow")
    for bars in (frame, frame.reset_index(), in_arrow):
        with pytest.raises(ValueError, match=r"'ticker' must have one ticker .* got lists"):
            backtest.as_bars(bars)
    with pytest.raises(ValueError, match=r"'ticker' must have one ticker .* got lists"):
        backtest.read_bars(tmp_path / "lists.parquet")


def test_misplaced_argument_error_suggests_fix(market):
    for call, hint in [
        (lambda: backtest.run(trade_cross, "btc.csv", PARAMS), r"read_bars\('btc.csv'\)"),
        (lambda: backtest.run(market, trade_cross, PARAMS), "strategy comes first"),
        (lambda: backtest.read_bars(market), "pass frames to as_bars"),
        (lambda: backtest.run(lambda bars, p: rsi(bars, 14), market), r"as in sma\(bars.close"),
        (lambda: backtest.run(lambda bars, p: sma("close", 14), market), r"as in sma\(bars.close"),
    ]:
        with pytest.raises(ValueError, match=hint):
            call()
