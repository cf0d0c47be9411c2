"""A strategy is traced again when anything that it reads changes, and runs as it would on full columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import backtest
from backtest.indicators import ema, lag, rank, sma
from tests.support.markets import FREE, make_bars
from tests.support.orders import evaluate_strategy, run_positions

SIDE = 1.0


def compute_last_position(strategy, bars):
    return evaluate_strategy(strategy, bars)[0][-1]


def make_position(close):
    return SIDE * jnp.ones_like(close)


def step_scan(carry, close):
    return carry, make_position(close)


compiled, mapped = jax.jit(make_position), jax.vmap(make_position)
READERS = {
    "directly": lambda bars, p: SIDE * jnp.ones_like(bars.close),
    "jitted strategy": jax.jit(lambda bars, p: make_position(bars.close)),
    "through a function": lambda bars, p: make_position(bars.close),
    "through a compiled one": lambda bars, p: compiled(bars.close),
    "through a mapped one": lambda bars, p: mapped(bars.close),
    "through a default": lambda bars, p, f=make_position: f(bars.close),
    "in a scan": lambda bars, p: lax.scan(step_scan, 0, bars.close)[1],
    "in a mapped branch": lambda bars, p: jax.vmap(lambda x: lax.cond(x > 0, make_position, abs, x))(
        bars.close
    ),
    "by name": lambda bars, p: globals()["SIDE"] * jnp.ones_like(bars.close),
}


@pytest.mark.parametrize("name", READERS)
def test_changed_global_takes_effect(market, monkeypatch, name):
    assert compute_last_position(READERS[name], market) == 1
    monkeypatch.setitem(globals(), "SIDE", 0.25)
    assert compute_last_position(READERS[name], market) == 0.25


def test_changed_global_selects_another_compiled_run(monkeypatch):
    def scale_position(bars, p):
        return bars.position if SIDE == 1 else SIDE * bars.position

    bars = make_bars(100, 100, position=1.0)
    assert backtest.run(scale_position, bars, costs=FREE).next_position == 1
    monkeypatch.setitem(globals(), "SIDE", 0.25)
    assert backtest.run(scale_position, bars, costs=FREE).next_position == 0.25


def call_load(module, path):
    return module.load(path)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: jnp.load(path),
        lambda path, load=jnp.load: load(path),
        lambda path: call_load(jax.numpy, path),
        lambda path: backtest.read_bars(f"{path}.csv").close.iloc[0],
    ],
)
def test_overwritten_file_takes_effect(market, tmp_path, read):
    def read_position(bars, p):
        return jnp.ones_like(bars.close) * read(path)

    path = str(tmp_path / "position.npy")
    for position in (1.0, 0.25):
        np.save(path, position)
        make_bars(position, position).to_csv(f"{path}.csv")
        assert compute_last_position(read_position, market) == position


def test_division_in_a_strategy_is_exact_at_a_tie():
    def select_top_two(bars, p):
        return 0.5 * (rank(bars.close) > 0.6) * (jnp.minimum(bars.close, 3) / p["count"] <= 0.6)

    portfolio = backtest.Portfolio({name: make_bars(n, n, n) for n, name in enumerate("ABCDE", 1)})
    positions, _ = evaluate_strategy(select_top_two, portfolio, count=5.0)
    assert positions[-1].tolist() == [0, 0, 0, 0.5, 0.5]


@pytest.mark.parametrize("size", [1, 1500])
def test_array_changed_in_place_takes_effect(market, size):
    weights = np.ones(size)

    def read_position(bars, p):
        return jnp.ones_like(bars.close) * weights

    assert compute_last_position(read_position, market) == 1
    weights[:] = 0.5
    assert compute_last_position(read_position, market) == 0.5


def hold_last_large_move(bars, p):
    def update_position(position, move):
        position = jnp.where(jnp.abs(move) > p["level"], jnp.sign(move), position)
        return position, position

    return lax.scan(update_position, 0.0, bars.close / bars.open - 1)[1]


# The strategies of a group have one warm-up, and are all provably causal or all not. They share one program.
STRATEGY_GROUPS = [
    {
        "scan": hold_last_large_move,
        "sort": lambda b, p: jnp.sign(jnp.sort(jnp.stack([b.open, b.close, b.high]), 0)[1] - b.open),
        "scatter": lambda b, p: jnp.zeros(len(b)).at[100:700].set(p["level"]),
    },
    {
        "sum over a second axis": lambda b, p: jnp.sign(
            b.close[:, None] - b.open[:, None] * jnp.ones(3)
        ).mean(1),
        "matrix product": lambda b, p: jnp.tanh(jnp.stack([b.high, -b.close], 1) @ jnp.full(2, p["level"])),
        "row index": lambda b, p: jnp.arange(len(b.close)) % 7 < 3,
    },
    {
        "custom derivative": lambda b, p: jax.nn.relu(jnp.tanh(b.close / ema(b.close, 11) - 1)),
        "nested indicators": lambda b, p: jnp.sign(
            sma(ema(b.close, 5) * p["level"], 7) - p["level"] * lag(b.close, 3)
        ),
    },
]


@pytest.mark.parametrize(
    ("group", "name"), [pytest.param(group, name, id=name) for group in STRATEGY_GROUPS for name in group]
)
def test_run_follows_the_positions_of_the_function_on_full_columns(market, group, name):
    def select_strategy(bars, p):
        return lax.select_n(p["index"], *(strategy(bars, p).astype(float) for strategy in group.values()))

    with jax.enable_x64():
        bars = backtest.Bars({column: values.to_numpy() for column, values in market.items()})
        positions = np.asarray(jax.jit(group[name])(bars, {"level": 0.03}), float)
    expected = run_positions(market, positions).equity.to_numpy()
    assert np.ptp(expected) > 0
    params = {"level": 0.03, "index": list(group).index(name)}
    np.testing.assert_allclose(
        backtest.run(select_strategy, market, params, costs=FREE).equity, expected, rtol=1e-10
    )
