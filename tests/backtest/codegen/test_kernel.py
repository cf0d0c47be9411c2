"""Generated code against JAX's own evaluation of the same function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from backtest.codegen.kernel import generate_kernel
from backtest.codegen.writer import UnsupportedError
from backtest.compute.programs import use_engine_settings
from jaxbo.runtime.devices import get_cpu
from tests.support.gpu import load_test_kernel

RANDOM = np.random.default_rng(0)
SPECIAL_VALUES = np.array([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -7.25, 0.1, 1e300, np.inf, -np.inf, np.nan])
COLUMN = RANDOM.normal(size=300)


@pytest.fixture(autouse=True)
def float64():
    with use_engine_settings(get_cpu()):
        yield


def run_kernel(function, arrays, rows):
    """Return the outputs of `function(*arrays, *row)` for each row, and which rows failed."""

    def flatten_outputs(arrays, _, row):
        return [x for output in function(*arrays, *row) for x in jnp.ravel(output)], jnp.array(False)

    kernel = generate_kernel(flatten_outputs, arrays, [], [x[0] for x in rows])
    outputs = [np.empty(len(rows[0]), dtype) for dtype in (*kernel.output_dtypes, bool)]
    order = RANDOM.permutation(len(rows[0])).astype(np.int32)
    load_test_kernel(kernel).launch(order, [*kernel.compute_shared(arrays, []), *rows], outputs, 1)
    return outputs[:-1], outputs[-1]


def assert_equals_jax(function, arrays, rows, tolerance=1e-13):
    actual, failed = run_kernel(function, arrays, rows)
    outputs = jax.jit(jax.vmap(lambda *row: function(*map(jnp.asarray, arrays), *row)))(*rows)
    expected = [x for output in outputs for x in np.reshape(output, (len(rows[0]), -1)).T]
    assert not failed.any()
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"output {index}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}")


def make_pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def test_float_primitives_handle_nan_and_infinity_as_xla_does():
    unary = (
        jnp.abs,
        jnp.sign,
        jnp.floor,
        jnp.ceil,
        jnp.round,
        lax.round,
        jnp.sqrt,
        lax.rsqrt,
        jnp.exp,
        jnp.log,
    )
    unary += (jnp.log1p, jnp.expm1, jnp.tanh, jnp.arctan, jax.nn.sigmoid, lax.erf, jnp.isfinite, jnp.negative)
    binary = (jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum, jnp.power, jnp.mod)
    binary += (jnp.arctan2, jnp.less, jnp.greater_equal, jnp.not_equal, jnp.floor_divide)

    def function(x, y):
        casts = [x.astype(dtype) for dtype in (bool, np.int8, np.int32, np.int64, np.float32)]
        powers = [x**0, x**3, x**-2, jnp.square(x), lax.clamp(-1.0, x, y), lax.reduce_precision(x, 11, 2)]
        return [*(f(x) for f in unary), *(f(x, y) for f in binary), *casts, *powers]

    assert_equals_jax(function, [], make_pairs(SPECIAL_VALUES))


def test_integer_primitives_keep_64_bits_and_survive_division_by_zero():
    def function(x, y):
        small = jnp.clip(x, -5, 2**30)  # Its bounds fit 32 bits, and those of its square do not.
        arithmetic = [x + y, x - y, x // y, x % y, lax.div(x, y), lax.rem(x, y), abs(x), -x, jnp.sign(x)]
        logic = [x & y, x | y, x ^ y, ~x, ~(x > y), jnp.minimum(x, y), x.astype(np.int8)]
        return [
            *arithmetic,
            *logic,
            small * small,
            small + small,
            small**2,
            jnp.maximum(x, 0) % 86_400,
            small < 0,
            small >= -5,
        ]

    assert_equals_jax(function, [], make_pairs(np.array([0, 1, -1, 7, -8, 2**31, -(2**40)])))


def test_indexing_and_reductions_equal_jax():
    def function(table, x, k):
        moved = [x.T, x[::-1], x.reshape(2, 6), x[1:, ::2], jnp.tile(x[0], 2), jnp.roll(x, 1, axis=1)]
        joined = [jnp.stack([x[0], x[2]], 1), *jnp.split(x, [1], axis=1), *jnp.unstack(x), jnp.pad(x, 1)]
        picked = [x[k], table[k, 1], x.at[:, jnp.array([0, 1]) + k].get(mode="fill"), x[:, np.array([3, 0])]]
        picked += [
            jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
            lax.dynamic_slice(x, (k, k), (2, 2)),
        ]
        reduced = [x.sum(0), x.prod(1), x.max(), x.min(0), (x > 0).any(1), (x > 0).all(0), x.argmin(0)]
        scanned = [x.cumsum(1), lax.cummax(x, 0, reverse=True), x @ table, jnp.einsum("ij,ik->kji", x, x)]
        return [*moved, *joined, *picked, *reduced, *scanned, jnp.arange(3) * k]

    matrices = RANDOM.normal(size=(9, 3, 4)).round(1)
    matrices[0, 1, 2] = np.nan
    assert_equals_jax(function, [RANDOM.normal(size=(4, 2))], [matrices, np.arange(-3, 6)])


def test_loops_and_branches_update_their_carries_simultaneously():
    def function(x, k):
        swapped = lax.fori_loop(0, k, lambda _, pair: (pair[1], pair[0][::-1] + pair[1]), (x, 2 * x))
        branch = lax.switch(k - 1, [jnp.sin, jnp.cos, lambda x: x[::-1]], x)
        final, stacked = lax.scan(lambda pair, v: ((pair[1], pair[0] + v), pair[0]), (0.0, 1.0), x)
        backwards = lax.scan(lambda total, v: (total / 2 + v, None), 0.0, x, reverse=True)[0]
        return [*swapped, branch, *final, stacked[::-1], backwards]

    assert_equals_jax(function, [], [RANDOM.normal(size=(6, 5)), np.arange(6)])


def smooth_column(column, weight):
    return lax.scan(lambda mean, value: (mean + weight * (value - mean),) * 2, 0.0, column)[1]


def test_long_recurrences_are_streamed_with_lags():
    def function(column, weight, lag):
        smooth = smooth_column(column, weight)
        lagged = lax.dynamic_slice(jnp.concatenate([jnp.zeros(300), smooth]), (300 - lag,), (300,))
        nested = smooth_column(smooth - lagged, weight)
        return [nested.sum(), (lax.cummax(smooth) - smooth.cumsum()).max(), smooth[0], smooth[-1]]

    assert_equals_jax(function, [COLUMN], [np.linspace(0.1, 0.9, 5), np.array([0, 1, 7, 299, 300])], 1e-12)


def test_reading_a_recurrence_backwards_fails_only_that_row():
    def function(column, weight, stride):
        return [smooth_column(column, weight)[150 + stride * jnp.arange(100)].sum()]

    assert run_kernel(function, [COLUMN], [np.full(3, 0.5), np.array([1, -1, 0])])[1].tolist() == [0, 1, 0]


def test_loop_that_reads_a_recurrence_backwards_ends():
    def function(column, weight):
        smooth = smooth_column(column, weight)
        return [lax.while_loop(lambda index: smooth[index] < 0, lambda index: index - 1, 299)]

    assert run_kernel(function, [np.linspace(1, -1, 300)], [np.full(1, 0.5)])[1].all()


def test_shared_work_may_use_any_primitive_and_is_uploaded_once():
    def function(arrays, _, row):
        return [jnp.sort(arrays[0])[row[0]] + jnp.sort(arrays[0])[row[0] + 1]], jnp.array(False)

    (shared,) = generate_kernel(function, [COLUMN, COLUMN], [], [0]).compute_shared([COLUMN, -COLUMN], [])
    np.testing.assert_array_equal(shared, np.sort(COLUMN))


def test_unused_carries_and_branch_results_are_not_generated():
    def function(x):
        def step(_, pair):
            return lax.cond(pair[0] > 0, lambda: (pair[0] + 1, jnp.sort(pair[1])), lambda: pair)

        return [lax.fori_loop(0, 3, step, (x[0], x))[0]]

    assert_equals_jax(function, [], [RANDOM.normal(size=(4, 2))])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda column, x: jnp.sort(column * x)[0], "applies sort"),
        (lambda column, x: jnp.exp(1j * x).real, "complex|TypeError"),
        (lambda column, x: (x * column[:, None] * column).sum(axis=1).max(), "over 300 elements"),
        (lambda column, x: x.astype(jnp.float16), "float16"),
        (lambda column, x: lax.cumsum(column * x, reverse=True)[0], "backwards"),
        (
            lambda column, x: lax.fori_loop(0, 3, lambda _, y: y * x, jnp.tile(column, 9))[0],
            r"shape \(2700,\)",
        ),
    ],
)
def test_unsupported_functions_are_rejected_with_the_reason(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        run_kernel(lambda *arguments: [function(*arguments)], [COLUMN], [np.ones(1)])
