"""The engine's inputs other than orders: the market's arrays and the cost rates."""

from typing import NamedTuple

from jax import Array


class MarketArrays(NamedTuple):
    """Prices and rates with one row per bar, or a single such row. A row has one value per asset.

    A field that a run does not use is `None`, and the code that would read it is never traced.

    Attributes:
        tradable: False where an asset of a portfolio has no bar.
        delisted: True once an asset of a portfolio has no more bars to come.
        borrow: The rate on short positions, for the time since the previous bar opened.
        interest: The rate on borrowed cash, for the same time.
        funding_at_open: The funding rate that is settled before the fills at the open.
        funding_within: The funding rate that is settled after them.
    """

    open: Array
    high: Array
    low: Array
    close: Array
    tradable: Array | None = None
    delisted: Array | None = None
    borrow: Array | None = None
    interest: Array | None = None
    funding_at_open: Array | None = None
    funding_within: Array | None = None


class CostRates(NamedTuple):
    """The fee and slippage as fractions of traded value, and the maintenance margin as one of held value."""

    fee: Array | float
    slippage: Array | float
    maintenance_margin: Array | float = 0.0
