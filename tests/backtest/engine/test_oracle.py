"""Trades and equity against backtesting.py."""

import numpy as np
import pytest
from backtesting import Backtest, Strategy

import backtest
from tests.support.markets import SHARED, needs_shared, trade_cross, trade_cross_with_stops

CASH, FEE = 1e15, 0.001  # With this much cash, rounding to integer units is negligible.


@pytest.fixture(scope="module")
def bitcoin():
    return backtest.read_bars(SHARED / "prices" / "binance_BTCUSDT_perp_1h.csv.gz").iloc[:12_000]


def run_reference(bars, fast, slow, stop=np.nan, target=np.nan):
    sides = np.sign(bars.close.rolling(fast).mean() - bars.close.rolling(slow).mean()).fillna(0).to_numpy()

    class FollowSides(Strategy):
        def init(self):
            pass

        def next(self):
            index = len(self.data) - 1
            side = sides[index]
            if side == sides[index - 1] or index == len(bars) - 1:
                return
            self.position.close()
            order = self.buy() if side > 0 else self.sell()
            if stop > 0:
                # It has no stops relative to the fill, and would check these levels against the close.
                fill = bars.open.iloc[index + 1]
                order._replace(sl_price=fill * (1 - side * stop), tp_price=fill * (1 + side * target))

    return Backtest(bars.rename(columns=str.title), FollowSides, cash=CASH, commission=FEE).run()


def assert_equals_reference(bars, params):
    actual = backtest.run(
        trade_cross_with_stops if "stop" in params else trade_cross,
        bars,
        params,
        costs=backtest.Costs(FEE),
        cash=CASH,
    )
    reference = run_reference(bars, **params)
    np.testing.assert_allclose(actual.equity, reference["_equity_curve"].Equity, rtol=1e-7)
    closed, expected = actual.trades.dropna(), reference["_trades"]
    assert len(closed) == len(expected) > 10
    assert closed.entry_time.tolist() == expected.EntryTime.tolist()
    assert closed.exit_time.tolist() == expected.ExitTime.tolist()
    np.testing.assert_allclose(
        closed[["entry_price", "exit_price", "units", "pnl"]],
        expected[["EntryPrice", "ExitPrice", "Size", "PnL"]].astype(float),
        rtol=1e-7,
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stops", [{}, {"stop": 0.05, "target": 0.1}, {"stop": 0.02, "target": 0.03}])
class TestAgainstBacktestingPy:
    @pytest.mark.parametrize(("fast", "slow"), [(10, 30), (3, 8)])
    def test_trades_and_equity_match_on_synthetic_bars(self, market, fast, slow, stops):
        assert_equals_reference(market, {"fast": fast, "slow": slow, **stops})

    @needs_shared
    def test_trades_and_equity_match_on_bitcoin(self, bitcoin, stops):
        assert_equals_reference(bitcoin, {"fast": 20, "slow": 70, "stop": np.nan, "target": np.nan} | stops)
