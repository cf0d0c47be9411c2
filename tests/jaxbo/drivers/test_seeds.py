from functools import partial

import jax
import pytest

import jaxbo

KEYS = jax.random.split(jax.random.key(0), 3)


def test_map_seeds_matches_vmap_after_closure_changes():
    def draw_uniform(key):
        return {"x": scale * jax.random.uniform(key, (2,))}

    for scale in (1, 2):  # noqa: B007
        assert jaxbo.map_seeds(draw_uniform, KEYS)["x"].tolist() == jax.vmap(draw_uniform)(KEYS)["x"].tolist()


@pytest.mark.parametrize("keys", [KEYS[0], KEYS[:0], 4, [0, 1], jax.random.PRNGKey(0)])
def test_keys_other_than_1d_key_array_are_rejected(keys):
    with pytest.raises(ValueError, match="1-D key array"):
        jaxbo.map_seeds(jax.random.uniform, keys)


def sum_uniform(key, size):
    return jax.random.uniform(key, (size,)).sum()


@pytest.mark.parametrize(("size", "expects_gpu"), [(10, False), (100_000, True)])
def test_platform_depends_on_traced_size(mock_gpu, monkeypatch, compilation_devices, size, expects_gpu):
    monkeypatch.setattr("jaxbo.runtime.workload._CPU_OPERATIONS_PER_SECOND", 1e4)
    expected = jax.vmap(lambda key: sum_uniform(key, size))(KEYS).tolist()
    traced_keys = []
    values = jaxbo.map_seeds(lambda key: traced_keys.append(key) or sum_uniform(key, size), KEYS)
    assert (compilation_devices[-1] != "cpu", len(traced_keys)) == (expects_gpu, 1 + expects_gpu)
    assert values.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("are_keys_traced", [False, True])
def test_call_under_jit_uses_default_platform(mock_gpu, are_keys_traced):
    def draw_uniform(key):
        default_devices.append(jax.default_device.value)
        return jax.random.uniform(key)

    default_devices = []
    values = jax.jit(lambda keys: jaxbo.map_seeds(draw_uniform, keys if are_keys_traced else KEYS))(KEYS)
    assert (default_devices, values.tolist()) == ([None], jax.vmap(jax.random.uniform)(KEYS).tolist())


def test_search_with_empty_columns_compiles_for_two_devices(run_forked):
    code = """
import jax, jaxbo
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
search = jaxbo.Search(jaxbo.Problem({"x": jaxbo.Float(0, 1)}, minimize="value"), jaxbo.Random(), trials=32)
keys = jax.random.split(jax.random.key(0), 5)
best = jaxbo.map_seeds(lambda key: search.best(search.run(key, lambda p: p["x"])), keys)
print(len(set(best.value.tolist())), len(best.value.devices()))
"""
    assert run_forked(code) == ["5", "2"]


def test_gradient_flows_through_closure(mock_gpu):
    gradient = jax.grad(lambda scale: jaxbo.map_seeds(lambda key: scale * sum_uniform(key, 2), KEYS).sum())(
        1.0
    )
    assert gradient == pytest.approx(jax.jit(lambda: jax.vmap(partial(sum_uniform, size=2))(KEYS).sum())())
