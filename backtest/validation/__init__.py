"""Tools that guard against overfitting and look-ahead bias. They work on plain arrays and know no backtester.

- `splits` divides a history into training and test windows.
- `statistics` tests a series of returns.
- `flips` builds price histories on which no timing is possible.
- `causality` detects orders that depend on later bars.
- `leakage` detects a column that was computed from later bars, with its `features` and the `outcomes`.
"""
