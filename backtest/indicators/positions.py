"""From series to positions: crossings, positions held between signals, and ranks across assets."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from backtest.indicators.marking import mark_causal, mask_unlisted, mask_warm_up
from backtest.indicators.rolling import lag
from backtest.loops import scan_recurrence

_MAX_AXIS_SIZE = 32  # XLA stores all the terms of a sum over a longer axis, here bars x assets x assets.


def crossed_above(series: ArrayLike, level: ArrayLike) -> Array:
    """Return where `series` is above `level`, a number or a series, and was not on the previous bar."""
    difference = jnp.subtract(series, level)
    return (difference > 0) & (lag(difference) <= 0)


def crossed_below(series: ArrayLike, level: ArrayLike) -> Array:
    """Return where `series` is below `level`, a number or a series, and was not on the previous bar."""
    return crossed_above(level, series)


def hold(
    enter_long: ArrayLike = False,
    exit_long: ArrayLike = False,
    enter_short: ArrayLike = False,
    exit_short: ArrayLike = False,
) -> Array:
    """Return 1 from a long entry and -1 from a short one, until that side's exit or the opposite entry.

    Each argument is a boolean column. An entry is ignored on a bar that also has its own exit or the opposite
    entry, and during the warm-up.
    """
    conditions = jnp.broadcast_arrays(enter_long, exit_long, enter_short, exit_short)
    if conditions[0].ndim == 0 or any(condition.dtype != bool for condition in conditions):
        raise ValueError(
            f"the conditions of hold must be boolean columns, got {[x.dtype.name for x in conditions]} "
            f"of shape {conditions[0].shape}; pass comparisons, such as bars.close > average"
        )
    return _hold_position(*conditions)


def rank(scores: ArrayLike) -> Array:
    """Return each asset's rank on each bar, as a fraction of the listed assets with a score; 1 is highest.

    `scores` is bars x assets. Ties are averaged.
    """
    if jnp.ndim(scores) != 2:
        raise ValueError(
            f"scores must have shape bars x assets, got {jnp.shape(scores)}; use rank on a backtest.Portfolio"
        )
    ranks, has_score = _compute_ranks(mask_unlisted(jnp.asarray(scores, float)))
    # Not marked as causal: this sum shows which axis is reduced, and a user may have put time there.
    return ranks / has_score.sum(axis=1, keepdims=True)


@mark_causal
def _hold_position(enter_long: Array, exit_long: Array, enter_short: Array, exit_short: Array) -> Array:
    long, short = enter_long & ~exit_long, enter_short & ~exit_short
    # One byte a bar, since it is stored for every parameter set.
    flags = (long & ~short, short & ~long, exit_long, exit_short)
    events = sum(flag.astype(jnp.int8) * 2**bit for bit, flag in enumerate(flags))

    def apply_event(position: Array, event: Array) -> Array:
        enters_long, enters_short, exits_long, exits_short = (event & 2**bit != 0 for bit in range(4))
        retained = jnp.where(jnp.where(position > 0, exits_long, exits_short), 0, position)
        return jnp.where(enters_long, 1, jnp.where(enters_short, -1, retained))

    positions = scan_recurrence(apply_event, jnp.zeros(long.shape[1:], jnp.int8), mask_warm_up(events))
    return jnp.sign(positions).astype(float)  # The sign shows in a trace that the position is unlevered.


@mark_causal
def _compute_ranks(scores: Array) -> tuple[Array, Array]:
    """Return each score's rank from the lowest, and 1 where there is a score.

    It counts pairs, which is faster than XLA's sort up to about a thousand assets.
    """
    others, is_missing = _split_asset_axis(scores)[:, None], jnp.isnan(scores)
    axes = range(2, others.ndim)
    expanded = jnp.expand_dims(scores, axes)
    twice_count = jnp.sum((expanded > others).astype(jnp.int32) + (expanded >= others), axis=axes)
    return jnp.where(is_missing, jnp.nan, (twice_count + 1.0) / 2.0), jnp.where(is_missing, 0.0, 1.0)


def _split_asset_axis(scores: Array) -> Array:
    """Return `scores` with the asset axis reshaped into several short ones, padded with NaN."""
    while scores.shape[1] > _MAX_AXIS_SIZE:
        bar_count, asset_count, *groups = scores.shape
        padding = jnp.full((bar_count, -asset_count % _MAX_AXIS_SIZE, *groups), jnp.nan)
        scores = jnp.concatenate([scores, padding], axis=1).reshape(bar_count, -1, _MAX_AXIS_SIZE, *groups)
    return scores
