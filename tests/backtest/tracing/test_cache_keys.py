"""Digests, and the keys under which a trace is reused."""

import jax
import jax.numpy as jnp
import numpy as np

from backtest.tracing.cache_keys import compute_digest, compute_purity_key
from tests.support.markets import trade_cross_with_stops


def test_digests_are_equal_only_for_equal_contents():
    def make_values():
        zeros = np.zeros(5000)
        perturbed = np.where(np.arange(5000) == 2500, 1e-300, zeros)  # A repr would not show it.
        arrays = [zeros, perturbed, zeros.reshape(2, -1), zeros.astype(int), *map(jax.random.key, (0, 1))]
        return [*arrays, (1, (2, 3)), ((1, 2), 3), {"a": 1}, {"a": 1.0}, "1", b"1", 1, object()]

    first, second = make_values(), make_values()
    assert list(map(compute_digest, first)) == list(map(compute_digest, second))
    assert len(set(map(compute_digest, first))) == len(first)


def test_purity_key_changes_when_a_module_attribute_is_replaced(monkeypatch):
    key = compute_purity_key(trade_cross_with_stops)
    assert key is not None
    assert compute_purity_key(trade_cross_with_stops) == key
    monkeypatch.setattr(jnp, "sign", jnp.tanh)
    assert compute_purity_key(trade_cross_with_stops) not in (key, None)
