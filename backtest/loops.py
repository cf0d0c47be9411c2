"""Bar-by-bar loops and conditionals, specialised for a device, and the arithmetic hints for XLA.

A loop is traced for one of three targets, and no result depends on which:

- "cpu": XLA runs many parameter sets in vector lanes, and skips the work that none of them needs.
- "thread": one parameter set with plain loops and branches, from which `codegen` generates a GPU kernel.
- "gpu": XLA runs what cannot be generated. It skips nothing, since a branch would wait for the host.

XLA's CPU back end dispatches each operation of each iteration separately, unless the loop is *tagged* to
become one native function. It ignores the tag on large operands, so loops run in blocks of `BLOCK_SIZE` bars.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from jaxbo.runtime.compilation import CPU_LOOP_OPTIONS
from jaxbo.runtime.devices import get_default_platform

State = TypeVar("State")

SET_AXIS = "sets"  # The name of the vmapped axis that holds parameter sets.
BLOCK_SIZE = 248  # With a power of two, all lanes of a block would compete for the same few cache lines.
BLOCK_FUNCTION = "scan_block"  # The name of the tagged call in a trace.
TAG_PRIMITIVE = "xla_metadata_value"  # The identity operation that carries the tag in a trace.
_LOOP_TAG = {"xla_cpu_small_call": "true", "inlineable": "false"}
_GROUP_SIZE = 8  # It divides `BLOCK_SIZE`.
_LONG_HISTORY = 50_000  # From this many bars, a loop that compiles more slowly repays it within one tuning.

gpu_thread_tracing = jax.make_user_context(False)
"""Inside `with gpu_thread_tracing(True)`, the target is "thread". JAX caches such traces separately."""


def get_target() -> str:
    """Return "cpu", "gpu" or "thread": what a loop that is traced now is specialised for."""
    return "thread" if gpu_thread_tracing.value else "cpu" if get_default_platform() == "cpu" else "gpu"


def get_compiler_options() -> dict[str, Any]:
    """Return the XLA options with which to compile a program that contains these loops."""
    return CPU_LOOP_OPTIONS if get_target() == "cpu" else {}


def select_max(a: Any, b: Any) -> Array:
    """Return `a` where `a > b`, otherwise `b`. It is faster than `jnp.maximum`, which propagates NaN."""
    return jnp.where(a > b, a, b)


def select_min(a: Any, b: Any) -> Array:
    """Return `a` where `a < b`, otherwise `b`."""
    return jnp.where(a < b, a, b)


def select_tree(condition: ArrayLike, new: State, old: State) -> State:
    """Return the pytree `new` where `condition` holds, otherwise `old`. Shared leaves cost nothing."""
    if condition is True:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def prevent_rsqrt_rewrite(root: Array) -> Array:
    """Return the same values, so that XLA does not turn a division by them into an unvectorised `rsqrt`."""
    return jnp.where(root < 0, 0.0, root)


def prevent_reciprocal_rewrite(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """Return operands with the same quotient, which XLA will divide as written.

    It would multiply by the reciprocal of a constant or broadcast divisor, so that `3 / 5 > 0.6` were true.
    """
    if get_target() == "thread":
        return dividend, divisor
    return jnp.where(jnp.isnan(divisor), divisor, dividend), jnp.where(jnp.isnan(dividend), dividend, divisor)


def round_product(product: Any) -> Any:
    """Return the same values, which a CPU will round before it adds them, as NumPy and a GPU kernel do.

    It fuses a product into a sum in some programs and not in others, which decides a tie such as `z < -2`.
    """
    return product if get_target() == "thread" else jnp.where(product == product, product, jnp.nan)


def is_true_in_any_set(flags: Array) -> Array:
    """Return whether any of `flags` is true in any of the parameter sets that run together."""
    return jnp.any(flags) if get_target() == "thread" else lax.pmax(jnp.any(flags), SET_AXIS)


def make_zero_per_set() -> Array:
    """Return a zero that is batched over the sets, so that `vmap` need not retrace a loop for each carry."""
    return jnp.zeros(()) if get_target() == "thread" else 0.0 * lax.axis_index(SET_AXIS).astype(float)


def get_block_size(length: int) -> int:
    """Return how many of `length` rows a loop reads at a time."""
    return 1 if get_target() == "thread" else min(BLOCK_SIZE, length)


def update_if_any_set(flags: Array, update: Callable, state: State, is_active: ArrayLike = True) -> State:
    """Return `update(state)` if `is_active`, otherwise `state`.

    `update` must change nothing where `flags` are false. It is skipped when they are false in every set,
    which is so on most bars.
    """
    if get_target() == "gpu":
        return select_tree(is_active, update(state), state)
    return lax.cond(is_active & is_true_in_any_set(flags), update, _get_state, state)


def update_while(is_needed: Callable, update: Callable, state: State, max_iterations: int) -> State:
    """Apply `update` while `is_needed(state)`, up to `max_iterations` times. Extra calls must be harmless."""
    if get_target() == "gpu":
        return lax.scan(lambda state, _: (update(state), None), state, length=max_iterations)[0]
    return lax.while_loop(is_needed, update, state)


def slice_rows(arrays: Any, first: ArrayLike, size: int) -> Any:
    """Return `size` rows of each array in a pytree, from row `first`."""
    slice_array = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda array: slice_array(array, first, size), arrays)


def scan_rows(
    step: Callable[[State, Any, Array], State],
    state: State,
    read_rows: Callable[[Array, int], Any],
    length: int,
    get_output: Callable[[State], Any],
    span: tuple[ArrayLike, ArrayLike] | None = None,
    unroll: int = 1,
    fast_step: Callable[[State, Any, Array], tuple[State, Array]] | None = None,
    is_tagged: bool = True,
    get_checkpoint: Callable[[State], Any] = lambda state: None,
) -> tuple[State, Any, Any]:
    """Fold `step` over `length` rows. Return the last state, and the stacked outputs and checkpoints.

    Args:
        step: `step(state, row, is_active)` returns the next state. It must change nothing unless
            `is_active`, which is true exactly once for each row in `span`.
        state: The initial state.
        read_rows: `read_rows(first, size)` returns one block of input, so the whole input need never exist.
        length: The number of rows.
        get_output: Returns what to record of a state. The outputs of rows outside `span` are undefined, and
            the target "thread" records nothing and returns `None`.
        span: The first active row and the one after the last; by default, all rows.
        unroll: The number of rows in each iteration of the compiled loop.
        fast_step: A cheaper `step` that also returns flags, which are true where its state is wrong. It is
            used for one set on a long history, where a branch on each row costs as much as the arithmetic.
            With more sets, some flag is nearly always true.
        is_tagged: Whether a CPU compiles each block to one native function. Sorts, scatters and matrix
            products do not compile there, so pass `False` if `step` calls a user's code.
        get_checkpoint: Returns what to record of the state after each block, which costs far less than
            an output for each row.
    """
    (start, stop), is_cpu = span or (0, length), get_target() == "cpu"

    def run_thread_row(index: Array, state: State) -> State:
        # The clip changes nothing, but shows the generator that no read in the loop needs a bounds check.
        block = read_rows(jnp.clip(index, 0, length - 1).astype(int), 1)
        return step(state, jax.tree.map(lambda x: x[0], block), True)  # type: ignore[arg-type]

    if get_target() == "thread":
        bounds = jnp.maximum(start, 0).astype(jnp.int32), jnp.int32(stop)
        return lax.fori_loop(*bounds, run_thread_row, state), None, None
    size = get_block_size(length)
    block_count = -(-length // size)

    @jax.jit
    def scan_block(state: State, is_active: Array, block: Any) -> tuple[Any, Any]:
        def run_row(state: State, row: Any) -> tuple[State, Any]:
            state = step(state, *row)
            return state, get_output(state)

        run_rows = partial(lax.scan, run_row, unroll=unroll)
        if fast_step and length >= _LONG_HISTORY and is_cpu and lax.axis_size(SET_AXIS) == 1:
            run_rows = partial(_scan_speculatively, fast_step, run_rows, get_output)
        # XLA aborts on a tagged call with a parameter that nothing reads. JAX prunes those, and these unused
        # copies with them; where it cannot, as under `custom_vmap`, the copies read every parameter.
        return run_rows(state, (block, is_active)), jax.tree.map(jnp.copy, (state, is_active, block))

    def run_block(state: State, offset: Array) -> tuple[State, Any]:
        # The last block moves back to fit, and is inactive on the rows that the previous block ran.
        first = jnp.minimum(offset, length - size)
        index = first + jnp.arange(size)
        is_active = (index >= jnp.maximum(offset, start)) & (index < stop)
        result = scan_block(state, is_active, read_rows(first, size))[0]
        return set_xla_metadata(result, **_LOOP_TAG) if is_cpu and is_tagged else result

    def skip_block(state: State, _: Array) -> tuple[State, Any]:
        return state, jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), get_output(state))

    def visit_block(state: State, offset: Array) -> tuple[State, Any]:
        if span and is_cpu:
            is_due = (offset + size > start) & (offset < stop)
            state, outputs = lax.cond(is_due, run_block, skip_block, state, offset)
        else:
            state, outputs = run_block(state, offset)
        return state, (outputs, get_checkpoint(state))

    def join_blocks(blocks: Array) -> Array:
        rows = blocks.reshape(block_count * size, *blocks.shape[2:])
        return jnp.concatenate([rows[:-size], rows[len(rows) - length % size :]]) if length % size else rows

    offsets = size * jnp.arange(block_count)
    state, (outputs, checkpoints) = lax.scan(visit_block, state, offsets)
    return state, jax.tree.map(join_blocks, outputs), checkpoints


def scan_recurrence(step: Callable[[State, Array], State], state: State, series: Array) -> State:
    """Return the state after each row of `series`, for a `step(state, row)` of a few operations."""
    if get_target() == "thread":
        return lax.scan(lambda state, row: (step(state, row),) * 2, state, series)[1]

    def step_if_active(state: State, row: Array, is_active: Array) -> State:
        # A history of full blocks, as a padded one is, has no inactive row.
        return select_tree(is_active if len(series) % BLOCK_SIZE else True, step(state, row), state)

    # Unrolled, a GPU launches its kernels once for many bars, and a CPU keeps the state in registers.
    unroll = BLOCK_SIZE // _GROUP_SIZE if get_target() == "gpu" else 4 if len(series) >= _LONG_HISTORY else 1
    read_rows = partial(slice_rows, series)
    return scan_rows(step_if_active, state, read_rows, len(series), _get_state, unroll=unroll)[1]


def _scan_speculatively(
    fast_step: Callable, run_rows: Callable, get_output: Callable, state: Any, rows: Any
) -> Any:
    """Return `run_rows(state, rows)`, running it only on the groups of rows that `fast_step` flags."""

    def try_row(carry: tuple[Any, Array], row: Any) -> tuple[Any, Any]:
        state, flags = fast_step(carry[0], *row)
        return (state, carry[1] | is_true_in_any_set(flags)), get_output(state)

    def run_group(state: Any, group: Any) -> Any:
        (fast_state, is_invalid), outputs = lax.scan(try_row, (state, jnp.array(False)), group, unroll=True)
        return lax.cond(is_invalid, lambda: run_rows(state, group), lambda: (fast_state, outputs))

    groups = jax.tree.map(lambda x: x.reshape(-1, _GROUP_SIZE, *x.shape[1:]), rows)
    state, outputs = lax.scan(run_group, state, groups)
    return state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)


def _get_state(state: State) -> State:
    return state
