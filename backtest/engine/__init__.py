"""The trading engine: orders in, fills and equity out. docs/fills-and-costs.md states the rules.

Read it in this order:

- `inputs`: the prices and cost rates.
- `account`: the state, and how a fill or a charge changes it.
- `step`: one bar of trading, as a pure function.
- `simulation`: the loop of that step over all bars.
- `fill_log`: the loop's record as a list of fills.

Everything is written for one parameter set. A holding is a scalar in one market and a vector in a portfolio,
so the same code serves both. Money is in multiples of the starting cash.
"""
