"""Walk-forward parameter search, and the verdict on its out-of-sample returns.

In the order in which `tune` uses them:

- `objective` parses what to maximise, and `windows` cuts the markets into training and test windows.
- `search` runs one study for each training window, and `scoring` scores its trials.
- `record` trades each test window with its fold's parameters.
- `sign_flip` optionally repeats the search on markets that cannot be timed.
- `design` backtests a fixed sample of the whole space, `ranges` widens it, and `blocks` sums its returns.
- `verdict` decides from the design and the record whether there is an edge.
- `result` holds what `tune` returns, and computes the `diagnostics` on demand.
- `replay` runs a saved winner again, and `sweep_verdict` applies the verdict to a sweep.
"""
