"""Load, check and transform price histories.

Data flows through the package in this order:

1. `readers` turn the bytes of a file into a table of cells.
2. `parsing` turns a table of cells into numbers on ascending timestamps, using the column names in `names`.
3. `frames` validates the prices and adjusts them for splits, and `jumps` detects undeclared splits.

`loading` runs these steps for a file. `bybit` and `synthetic` are other sources of bars, and `audits`,
`resampling` and `joining` operate on the result.
"""
