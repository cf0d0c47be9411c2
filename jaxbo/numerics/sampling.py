"""Counter-based random numbers, space-filling designs on the unit cube, and the validation of counts.

Each call of `jax.random` adds a Threefry loop to a program, and a short study spends more time compiling than
running. The generator here is a hash of a key and a counter, which costs almost nothing to compile. A key is
two `uint32` words, which `jax.random` accepts too.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Scalar, UInt32

Key = UInt32[Array, "2"]

RANDOM_BITS = 24  # float32 holds this many exactly, so both precisions draw the same numbers.
_PERMUTATION_ROUNDS = 4
_SOBOL_INDEX_BITS = 20


def check_count(name: str, count: int) -> int:
    """Return `count` as an `int`, or raise a `ValueError` naming the parameter `name` if it is below 1."""
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {count!r}")
    return int(count)


def _hash_word(word: Array) -> Array:
    """Apply MurmurHash3's finaliser: a bijection in which each input bit flips half of the output bits."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def draw_bits(key: Key, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    """Return random integers below `2**RANDOM_BITS`. Different values of `stream` give independent draws."""
    counter = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    offset = jnp.asarray(stream, np.uint32) * np.uint32(0x9E3779B9)
    word = _hash_word(_hash_word(key[1] + offset) ^ counter)
    return _hash_word(word + (key[0] ^ offset)) >> (32 - RANDOM_BITS)


def draw_uniform(key: Key, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    """Return uniform random numbers in [0, 1). Different values of `stream` give independent draws."""
    return draw_bits(key, shape, stream).astype(float) * 2.0**-RANDOM_BITS


def permute_index(key: Key, index: Array, size: ArrayLike, batch_shape: tuple[int, ...] = ()) -> Array:
    """Return the image of each `index` under a random permutation of `range(size)`, which must contain it.

    The permutation is never stored, so `size` may be large or traced. Each element of the trailing axes of
    shape `batch_shape` has its own permutation.
    """
    size = jnp.asarray(size, np.uint32)
    bit_width = 32 - lax.clz(size - 1)
    salts = draw_bits(key, (_PERMUTATION_ROUNDS + 1, *batch_shape))

    def advance_cycle(state: tuple) -> tuple:
        """Apply a bijection on words of `bit_width` bits to the active ones."""
        word, is_active = state
        for salt in salts[1:]:
            word = (word * (_hash_word(salt) | 1) + salt) & ((1 << bit_width) - 1)
            word ^= word >> ((bit_width + 1) // 2)
        word = jnp.where(is_active, word, state[0])
        return word, word >= size

    # Cycle walking: repeating the bijection until the word is in range again permutes the range.
    initial = jnp.broadcast_arrays(index.astype(np.uint32), jnp.ones(batch_shape, bool))
    word, _ = lax.while_loop(lambda state: state[1].any(), advance_cycle, tuple(initial))
    return ((word + salts[0]) % size).astype(np.int32)


def compute_latin_cell(key: Key, index: Scalar, size: int, dimensions: int) -> Int[Array, " d"]:
    """Return, for each axis, which of `size` equal strata holds point `index` of a random Latin hypercube."""
    sort_keys = draw_bits(key, (size, dimensions))
    return jnp.sum(sort_keys < lax.dynamic_index_in_dim(sort_keys, index), axis=0)


@functools.cache
def _compute_sobol_directions(dimensions: int) -> np.ndarray:
    from scipy.stats import qmc  # Slow to import, and the default sampler does not need it.

    engine = qmc.Sobol(dimensions, scramble=False)
    engine.random()
    # SciPy enumerates in Gray code, where point 2**(bit + 1) - 1 is the direction number of that bit.
    directions = [engine.fast_forward(2**bit - 1).random()[0] for bit in range(_SOBOL_INDEX_BITS)]
    return (np.array(directions) * 2**RANDOM_BITS).astype(np.uint32)


def compute_sobol_point(key: Key, index: Scalar, dimensions: int) -> Float[Array, " d"]:
    """Return point `index` of the Sobol sequence under a random digital shift. The period is 2**20."""
    is_set = (index >> np.arange(_SOBOL_INDEX_BITS, dtype=np.int32)) & 1
    directions = jnp.where(is_set[:, None], _compute_sobol_directions(dimensions), 0)
    point = jnp.bitwise_xor.reduce(directions, axis=0) ^ draw_bits(key, (dimensions,))
    return point.astype(float) * 2.0**-RANDOM_BITS
