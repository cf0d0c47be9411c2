"""A strategy as a graph of array operations, and what can be inferred from that graph.

- `strategy`: tracing a strategy, and evaluating the trace for one parameter set. Start here.
- `graph`: the flattened trace, and the proof that it cannot look ahead.
- `evaluation`: computing a graph's values block by block, and its warm-up.
- `units`: dimensional analysis, which finds orders in percent or in units of price.
- `cache_keys`: the keys under which traces and compiled programs are reused.
- `cross_section`: skipping unlisted assets in a portfolio's reductions across assets.
- `errors`: messages for a strategy that cannot be traced.
"""
