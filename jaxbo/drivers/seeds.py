"""Running one search for each of many random keys, on the devices that suit their number."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbo.runtime.devices import (
    Device,
    get_default_platform,
    get_host_device,
    get_requested_devices,
    is_cpu_default,
    list_gpus,
)
from jaxbo.runtime.workload import choose_device, estimate_traced_workload

_AXIS = "seeds"


def map_seeds(function: Callable[[jax.Array], Any], keys: jax.Array) -> Any:
    """Return what `jax.vmap(function)(keys)` gives, with the keys divided among this machine's devices.

    `function` is typically `lambda key: search.best(search.run(key, objective))`. Each call compiles it. It
    runs on the GPUs if its traced size and the number of keys repay their longer compilation, and otherwise
    on the CPU. Under `jax.jit` it runs on the default platform, like the rest of that program.
    """
    # A key from `PRNGKey` is itself a 1-D array of integers.
    if not (isinstance(keys, jax.Array) and keys.size and keys.ndim == 1 + (keys.dtype.name == "uint32")):
        raise ValueError(f"keys must be a 1-D key array, such as jax.random.split(key, 16), got {keys!r}")
    if not (devices := get_requested_devices()) and list_gpus() and not _is_traced(keys):
        return _map_on_fastest_platform(function, keys)
    devices = devices or tuple(jax.local_devices(backend=get_default_platform()))
    program, keys = _shard_keys(function, keys, devices)
    return program(keys)


def _is_traced(keys: jax.Array) -> bool:
    """Return whether a JAX transformation is tracing the caller, which may close over concrete `keys`."""
    with jax.default_device(get_host_device()):
        return any(isinstance(array, jax.core.Tracer) for array in (keys, jax.device_put(0)))


def _map_on_fastest_platform(function: Callable[[jax.Array], Any], keys: jax.Array) -> Any:
    cpus = jax.local_devices(backend="cpu")
    with jax.default_device("cpu"):
        program, cpu_keys = _shard_keys(function, keys, cpus)
        traced = program.trace(cpu_keys)  # The call below reuses this trace.
    keys_per_cpu = math.ceil(len(keys) / len(cpus))  # The trace shows one device's keys, in sequence.
    workload = estimate_traced_workload(traced.jaxpr.jaxpr).repeat(1 / keys_per_cpu)
    if choose_device(workload, len(keys), len(cpus), jax.enable_x64.value).device == "cpu":
        with jax.default_device("cpu"):
            return program(cpu_keys)
    program, keys = _shard_keys(function, keys, list_gpus())
    return program(keys)


def _shard_keys(
    function: Callable[[jax.Array], Any], keys: jax.Array, devices: Sequence[Device]
) -> tuple[Any, jax.Array]:
    """Return a jitted function that maps `function` over `keys` on `devices`, and the keys on them."""
    mesh, by_key = Mesh(devices[: len(keys)], (_AXIS,)), PartitionSpec(_AXIS)

    # This `jit` keeps constants out of `shard_map`'s operands, where an empty one crashes XLA in JAX 0.11.
    @jax.jit
    def map_shard(keys: jax.Array) -> Any:
        # Under vmap every loop waits for the slowest search, which only an accelerator's width repays.
        if is_cpu_default():
            return lax.map(lambda key: function(key), keys)  # JAX would reuse a known function's old trace.
        return jax.vmap(function)(keys)

    map_shards = jax.shard_map(map_shard, mesh=mesh, in_specs=by_key, out_specs=by_key, check_vma=False)
    padded_rows = np.resize(np.arange(len(keys)), len(keys) + -len(keys) % mesh.size)
    program = jax.jit(
        lambda keys: jax.tree.map(lambda leaf: leaf[: len(keys)], map_shards(keys[padded_rows]))
    )
    return program, jax.device_put(keys, NamedSharding(mesh, PartitionSpec()))
