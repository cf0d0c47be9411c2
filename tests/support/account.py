"""The rules of docs/fills-and-costs.md in plain Python, sharing no code or algebra with the engine."""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

import pandas as pd

YEAR = pd.Timedelta(days=365.25)
MAX_CLOSURE = pd.Timedelta(days=14)
PRICES = ("open", "high", "low", "close")


def get_sign(x):
    return int(x > 0) - int(x < 0)


def replace_nan(x):
    return math.inf if x is None or math.isnan(x) else x


def fill_missing_rows(frame, times):
    """Yield a row for each of `times`, whose "status" is "unlisted", "open", "closed" or "delisted"."""
    records, last_time = dict(zip(frame.index, frame.to_dict("records"), strict=True)), frame.index[-1]
    row, missed_count, longest_closure = None, 0, 0
    for time in times:
        if time in records:
            row, missed_count, longest_closure = records[time], 0, max(longest_closure, missed_count)
            yield row | {"status": "open"}
        elif row is None:
            yield dict.fromkeys(PRICES, 1.0) | {"position": 0.0, "status": "unlisted"}
        else:
            missed_count += 1
            is_overdue = missed_count > longest_closure or time - last_time >= MAX_CLOSURE
            stale = row | dict.fromkeys(PRICES, row["close"])
            is_delisted = time > last_time and is_overdue
            yield stale | ({"position": 0.0, "status": "delisted"} if is_delisted else {"status": "closed"})


@dataclass
class Holding:
    units: float = 0.0
    target: float = 0.0
    is_deferred: bool = False  # An order has still to be filled, in part or in full.
    trade: dict = field(default_factory=dict)


class ReferenceAccount:
    """An account that trades `frames`, a dict by asset, when it is constructed.

    Each frame has prices and the columns of `Orders` that it uses, on a regular index.
    An asset may lack any of its rows. `borrow=None` means the default rates.
    """

    def __init__(self, frames, costs, cash, delay=0):
        self.costs, self.cash, self.is_ruined = costs, cash, False
        self.holdings = {name: Holding() for name in frames}
        self.trades, self.equity, self.cost_totals = (
            [],
            [cash],
            dict.fromkeys(["fees", "borrow", "funding"], 0.0),
        )
        times = max((frame.index for frame in frames.values()), key=len)
        self.times, self.funding = list(times), defaultdict(list)
        for time, rate in () if costs.funding is None else costs.funding.items():
            index = bisect_right(self.times, time) - 1
            if index >= 0 and time < self.times[index] + times.freq:
                self.funding[index, time == self.times[index]].append(rate)
        rows = {name: list(fill_missing_rows(frame, self.times)) for name, frame in frames.items()}
        for index in range(1, len(self.times)):
            self.index = index
            self.bars = {name: series[self.index] for name, series in rows.items()}
            if self.index > delay and not self.is_ruined:
                self.charge_interest()
                self.charge_funding(is_at_open=True)
                self.fill_orders({name: series[self.index - 1 - delay] for name, series in rows.items()})
                self.charge_funding(is_at_open=False)
                self.take_exits()
            self.equity.append(self.compute_equity({name: bar["close"] for name, bar in self.bars.items()}))
        for name, holding in self.holdings.items():
            if holding.units:
                holding.trade["pnl"] += holding.units * self.bars[name]["close"]

    def compute_equity(self, prices):
        return self.cash + sum(holding.units * prices[name] for name, holding in self.holdings.items())

    def compute_margin(self, prices):
        gross_value = sum(abs(holding.units) * prices[name] for name, holding in self.holdings.items())
        return self.costs.maintenance_margin * gross_value

    def get_open_prices(self):
        return {name: bar["open"] for name, bar in self.bars.items()}

    def debit_cash(self, holding, amount, kind=None):
        self.cash -= amount
        if amount:
            holding.trade["pnl"] -= amount
        if kind:
            self.cost_totals[kind] += amount

    def charge_interest(self):
        values = {name: h.units * self.bars[name]["open"] for name, h in self.holdings.items()}
        long = sum(value for value in values.values() if value > 0)
        loan = max(long - self.compute_equity(self.get_open_prices()), 0)
        years = (self.times[self.index] - self.times[self.index - 1]) / YEAR
        cash_rate = short_rate = self.costs.borrow
        if self.costs.borrow is None:
            cash_rate, short_rate = 0.05 if self.costs.funding is None else 0.0, 0.0
        for name, value in values.items():
            annual_interest = cash_rate * loan * value / long if value > 0 else -short_rate * value
            self.debit_cash(self.holdings[name], years * annual_interest, "borrow")

    def charge_funding(self, is_at_open):
        for rate in self.funding[self.index, is_at_open]:
            for name, holding in self.holdings.items():
                self.debit_cash(holding, rate * holding.units * self.bars[name]["open"], "funding")

    def trade_units(self, holding, change, price):
        self.debit_cash(holding, change * price)
        self.debit_cash(holding, abs(change) * price * self.costs.fee, "fees")
        holding.units += change

    def close_trade(self, holding, price, reason):
        self.trade_units(holding, -holding.units, price)
        holding.trade.update(exit_time=self.times[self.index], exit_price=price, exit_reason=reason)

    def fill_orders(self, orders):
        if self.compute_equity(self.get_open_prices()) <= self.compute_margin(self.get_open_prices()):
            self.is_ruined = True
            return
        weights, reasons, closed_weights = {}, {}, {}
        for name, holding in self.holdings.items():
            status = self.bars[name]["status"]
            target = 0.0 if math.isnan(orders[name]["position"]) else orders[name]["position"]
            if status == "delisted":
                target, reasons[name] = 0.0, "delisted"
            is_same_side = get_sign(target) == get_sign(holding.target) != 0
            is_gapped = (
                status == "open" and holding.units and self.find_reached_level(name, self.bars[name]["open"])
            )
            is_rebalanced = orders[name].get("rebalance") or holding.is_deferred
            if is_same_side and is_gapped:
                pass
            elif is_same_side and holding.units and self.index >= holding.trade["deadline"]:
                weights[name], reasons[name] = 0.0, "max_bars"
            elif (target != holding.target or is_rebalanced) and (holding.units or not is_same_side):
                weights[name] = target
            if status in ("open", "delisted"):
                holding.target, holding.is_deferred = target, False
            elif name in weights:
                closed_weights[name] = weights.pop(name)
                holding.is_deferred = bool(is_rebalanced and holding.units)
        self.limit_increases(weights, closed_weights)

        prices, sides = self.get_open_prices(), {}
        equity_before = self.compute_equity(prices)
        for name, weight in weights.items():
            sides[name] = 1 if weight * equity_before > self.holdings[name].units * prices[name] else -1
            prices[name] *= 1 + sides[name] * self.costs.slippage
        equity_after = self.compute_equity(prices)
        for _ in range(60):
            values = [
                sides[x] * (w * equity_after - self.holdings[x].units * prices[x]) for x, w in weights.items()
            ]
            equity_after = self.compute_equity(prices) - self.costs.fee * sum(values)
        self.is_ruined = equity_after <= 0
        for name, weight in weights.items() if equity_after > 0 else ():
            holding, price = self.holdings[name], prices[name]
            units = weight * equity_after / price
            if get_sign(units - holding.units) != sides[name]:
                continue
            if holding.units and get_sign(units) != get_sign(holding.units):
                self.close_trade(holding, price, reasons.get(name, "signal"))
            if units and not holding.units:
                self.open_trade(name, orders[name], units, price)
            self.trade_units(holding, units - holding.units, price)

    def limit_increases(self, weights, closed_weights):
        """Reduce the increases in `weights` by what closed markets hold beyond their `closed_weights`."""
        equity = self.compute_equity(self.get_open_prices())
        held = {name: x.units * self.bars[name]["open"] / equity for name, x in self.holdings.items()}
        excess = sum(max(abs(held[name]) - abs(weight), 0) for name, weight in closed_weights.items())
        retained = {name: held[name] if held[name] * weight > 0 else 0.0 for name, weight in weights.items()}
        increases = {name: x - retained[name] for name, x in weights.items() if abs(x) > abs(retained[name])}
        total = sum(map(abs, increases.values()))
        for name, increase in increases.items() if excess > 1e-9 else ():
            weights[name] = retained[name] + increase * (1 - excess / total if total - excess > 1e-9 else 0)
            self.holdings[name].is_deferred = bool(weights[name])
            self.holdings[name].target *= bool(weights[name])
            if weights[name] == held[name]:
                del weights[name]

    def open_trade(self, name, order, units, price):
        self.holdings[name].trade = {
            **{"asset": name, "entry_time": self.times[self.index], "entry_price": price, "units": units},
            **{"pnl": 0.0, "exit_reason": "open", "best": price},
            **{key: replace_nan(order.get(key)) for key in ("stop_loss", "take_profit", "trailing_stop")},
            "deadline": self.index + replace_nan(order.get("max_bars")),
        }
        self.trades.append(self.holdings[name].trade)

    def find_reached_level(self, name, price):
        """Return the exit level that `price` is at or beyond and its name, or `None`."""
        trade = self.holdings[name].trade
        side = get_sign(trade["units"])
        stop = max(
            (side * trade["entry_price"] * (1 - side * trade["stop_loss"]), 1, "stop_loss"),
            (side * trade["best"] * (1 - side * trade["trailing_stop"]), 0, "trailing_stop"),
        )
        target = trade["entry_price"] * (1 + side * trade["take_profit"])
        if side * price <= stop[0]:
            return side * stop[0], stop[2]
        return (target, "take_profit") if side * price >= side * target else None

    def take_exits(self):
        worst, exits = self.get_open_prices(), {}
        for name, holding in self.holdings.items():
            if not holding.units or self.bars[name]["status"] != "open":
                continue
            bar, side = self.bars[name], get_sign(holding.units)
            adverse, favourable = (bar["low"], bar["high"])[::side]
            worst[name] = adverse
            for phase, price in enumerate([bar["open"], adverse, favourable]):
                if hit := self.find_reached_level(name, price):
                    fill = (price if phase == 0 else hit[0]) * (1 - side * self.costs.slippage)
                    exits[name] = fill, hit[1]
                    if phase == 0 or hit[1] != "take_profit":
                        worst[name] = fill * (1 - side * self.costs.fee)
                    break
            holding.trade["best"] = side * max(side * holding.trade["best"], side * favourable)
        if self.is_ruined or self.compute_equity(worst) <= self.compute_margin(worst):
            self.is_ruined, self.cash = True, 0.0
            for holding in self.holdings.values():
                if holding.units:
                    holding.units = 0.0
                    holding.trade.update(exit_time=self.times[self.index], exit_reason="ruin")
            return
        for name, (price, reason) in exits.items():
            self.close_trade(self.holdings[name], price, reason)
