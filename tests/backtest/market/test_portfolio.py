"""Several assets in one account: their timeline, missing bars and delistings."""

import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.indicators import rank
from backtest.market.portfolio import PortfolioMarket
from tests.support.markets import FREE, make_bars, read_scripted_orders

COLUMNS = ["open", "high", "low", "close", "position", "rebalance"]


def test_assets_share_one_cash_balance():
    assets = {
        "a": make_bars(100, 100, 200, 200, 200, position=[1, 1, 0, 0, 0]),
        "b": make_bars(10, 10, 10, 10, 15, position=[0, 0, 1, 1, 1]),
    }
    run = backtest.run(read_scripted_orders, backtest.Portfolio(assets), costs=FREE, cash=1000)
    assert run.equity.tolist() == pytest.approx([1000, 1000, 2000, 2000, 3000])
    assert run.trades.asset.tolist() == ["a", "b"]


def test_order_waits_until_its_asset_has_a_bar():
    gapped = make_bars(10, 10, 20, 30, position=0.5).iloc[[0, 2, 3]]
    run = run_with_closures(a=make_bars(5, 5, 5, 5, position=0.5), b=gapped)
    assert run.trades.entry_price.tolist() == [5, 20]
    assert run.equity.iloc[-1] == pytest.approx(1250)


@pytest.mark.parametrize("other", [{"freq": "h"}, {"freq": "D", "start": "2024-01-01 05:00"}])
def test_assets_whose_bars_overlap_raise(other):
    daily = make_bars(*[10] * 30)
    shifted = daily.set_axis(pd.date_range(**{"start": "2024-01-01", "periods": 30, "tz": "UTC"} | other))
    with pytest.raises(ValueError, match="would trade on a future close"):
        backtest.run(lambda b, p: b.close > 0, backtest.Portfolio({"a": daily, "b": shifted}))


def test_different_intervals_raise_even_where_their_dates_do_not_overlap():
    daily = make_bars(*[10] * 100)
    markets = {"a": daily, "b": daily.set_axis(pd.date_range("2024-05-01", periods=100, freq="h", tz="UTC"))}
    with pytest.raises(ValueError, match="a are 24 times as long as those of b"):
        backtest.run(lambda b, p: b.close > 0, backtest.Portfolio(markets))
    with pytest.raises(ValueError, match="a are 24 times as long as those of b"):
        backtest.tune(backtest.strategies.sma_cross, markets)


def test_joined_columns_equal_pandas_reindex_and_ffill(market):
    dense = market.iloc[:40].assign(signal=np.arange(40.0))
    frames = {"a": dense, "b": dense.iloc[[5, 6, 9, 10, 11, 30]] * 3}
    joined, sparse = PortfolioMarket.create_from_assets(frames), frames["b"].reindex(dense.index)
    filled = sparse.ffill()
    for name, fill in {
        "close": filled.close,
        "low": filled.close,
        "volume": 0 * filled.volume,
        "signal": filled.signal,
    }.items():
        np.testing.assert_array_equal(joined.get_column(name), np.c_[dense[name], sparse[name].fillna(fill)])


def run_with_closures(**assets):
    """Run the scripts of two assets. All callers share one compiled program."""
    frames = {name: x.assign(rebalance=1.0 * x.get("rebalance", 0))[COLUMNS] for name, x in assets.items()}
    return backtest.run(read_scripted_orders, backtest.Portfolio(frames), costs=FREE, cash=1000)


@pytest.mark.parametrize(("stock_weight", "weekend_coin_weight"), [(1.0, 0.0), (0.25, 0.75)])
def test_purchase_waits_for_the_sale_in_a_closed_market(stock_weight, weekend_coin_weight):
    stock = make_bars(*[100] * 7, 90, 90, position=[stock_weight] * 4 + [0] * 5)
    coin = make_bars(*[100] * 7, 90, 90, position=[0] * 4 + [1] * 5)
    run = run_with_closures(stock=stock[stock.index.day_of_week < 5], coin=coin)
    assert run.metrics["total_return"] == pytest.approx(-0.1)
    assert run.weights.coin.iloc[5:].tolist() == pytest.approx([weekend_coin_weight] * 2 + [1, 1])
    assert run.max_gross_exposure == pytest.approx(1)


def test_rebalance_waits_for_a_closed_market():
    orders = {"position": 0.5, "rebalance": np.arange(9.0) == 4}
    stock, coin = make_bars(100, 100, *[150] * 7, **orders), make_bars(*[100] * 9, **orders)
    run = run_with_closures(stock=stock[stock.index.day_of_week < 5], coin=coin)
    np.testing.assert_allclose(run.weights.iloc[4:], [[0.6, 0.4]] * 3 + [[0.5, 0.5]] * 2)


def test_delisted_asset_is_sold_at_its_last_price_and_is_excluded_from_rank():
    assets = {
        "expensive": make_bars(200, 200, 200, (200, 200, 180, 180)),
        "cheap": make_bars(*[50] * 6, 55, 60),
    }
    run = backtest.run(lambda b, p: rank(b.close) == 1, backtest.Portfolio(assets), costs=FREE, cash=1000)
    assert run.trades.iloc[0][["exit_price", "exit_reason"]].tolist() == [180, "delisted"]
    assert run.weights.expensive.tolist() == pytest.approx([0, 1, 1, 1, 0, 0, 0, 0])
    assert run.equity.tolist() == pytest.approx([1000] * 3 + [900] * 3 + [990, 1080])
    assert run.next_position == {"expensive": 0, "cheap": 1}


@pytest.mark.parametrize("missing_rows", [[5, 6, 12, 13], range(3, 12)], ids=["ends on a weekend", "halted"])
def test_closed_market_is_not_treated_as_delisted(missing_rows):
    bars = make_bars(*[200] * 14, position=0.5)
    run = run_with_closures(stock=bars.drop(bars.index[missing_rows]), coin=bars)
    assert run.trades.exit_reason.tolist() == ["open", "open"]
    assert run.next_position == {"stock": 0.5, "coin": 0.5}
