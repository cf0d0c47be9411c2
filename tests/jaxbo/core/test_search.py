import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbo import Choice, Float, Int, Problem, Random, Search, SpaceExhausted, minimize
from jaxbo.core.search import find_best_available
from jaxbo.core.trials import DONE, FAILED, Trials


@pytest.mark.parametrize("x64", [False, True])
def test_vmapped_searches_compile_once_at_caller_precision(
    single_blas_thread, problem, bowl, compilations, x64
):
    search = Search(problem, trials=64)

    def compute_value(p):
        return jnp.where(p["x"] > 0.7, np.nan, bowl(p))

    with jax.enable_x64(x64):
        keys = jax.random.split(jax.random.key(0), 4)
        compilations.clear()
        run = jax.jit(jax.vmap(lambda key: (state := search.run(key, compute_value), search.best(state))))
        states, best = jax.tree.map(np.asarray, run(keys))
    assert len(compilations) == 1
    assert best.value.dtype == (np.float64 if x64 else np.float32)
    assert best.value.max() < 1e-5
    np.testing.assert_allclose(bowl(best.params), best.value, atol=1e-8)
    assert (states.trials.status == np.where(states.trials.points[..., 0] > 0.7, FAILED, DONE)).all()
    assert len(np.unique(states.trials.points.reshape(-1, 2), axis=0)) > 240


def test_run_equals_ask_tell_loop_and_full_table_ignores_further_trials(square, bowl):
    search = Search(Problem(square, maximize="gain"), sampler=Random(), trials=5)
    init, ask, tell, best = map(jax.jit, (search.init, search.ask, search.tell, search.best))
    state, found, values = init(jax.random.PRNGKey(1)), [], []
    assert np.isnan(best(state).value)
    for _ in range(7):
        state, suggestion = ask(state)
        found.append(bool(suggestion.found))
        values.append(np.float32(bowl(jax.device_get(suggestion.params)) if found[-1] else 99))
        state = tell(state, suggestion, {"gain": values[-1]})
    assert found == [True] * 5 + [False] * 2
    assert float(best(state).value) == max(values[:5])
    expected = jax.jit(lambda key: search.run(key, bowl))(jax.random.key(1))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-6), state, expected)


def test_run_adds_no_trials_after_space_is_exhausted():
    space = {"a": Int(1, 5), "b": Int(1, 6, log=True)}
    search = Search(Problem(space, minimize="value", where=lambda p: p["a"] < p["b"]), Random(), trials=20)
    run = jax.jit(lambda key: (state := search.run(key, lambda p: p["a"] - p["b"]), search.best(state)))
    state, best = jax.device_get(run(jax.random.key(0)))
    assert state.trials.used == 15
    assert len(np.unique(state.trials.points[:15], axis=0)) == 15
    assert best == ({"a": 1, "b": 6}, -5)


@pytest.mark.slow
def test_mixed_conditional_search_runs_under_vmap_in_float32(single_blas_thread):
    space = {
        "solver": Choice(["adam", "sgd", "lion"]),
        "momentum": Float(0, 1, when={"solver": "sgd"}),
        "depth": Int(0, 200, step=5),
        "weights": Float(-1, 1, shape=(2,)),
    }

    def compute_loss(p):
        branch = jnp.where(p["solver"] == "sgd", (p["momentum"] - 0.8) ** 2, 0.5 + p["momentum"])
        return branch + (p["depth"] / 100 - 1.35) ** 2 + jnp.sum((p["weights"] - np.array([0.5, -0.2])) ** 2)

    search = Search(Problem(space, minimize="value", where=lambda p: p["depth"] <= 120), trials=50)
    keys = jax.random.split(jax.random.key(0), 3)
    best = jax.block_until_ready(
        jax.jit(jax.vmap(lambda key: search.best(search.run(key, compute_loss))))(keys)
    )
    assert best.params["solver"].item() == ["sgd"] * 3
    assert best.params["depth"].tolist() == [120] * 3
    np.testing.assert_allclose(best.value, 0.15**2, atol=0.005)


def test_integer_seed_or_result_of_wrong_shape_raises(problem, bowl):
    search = Search(problem, Random(), trials=4)
    with pytest.raises(ValueError, match=r"jax.random.key\(0\)"):
        search.run(0, bowl)
    for objective in (lambda p: None, lambda p: p["x"][None]):
        with pytest.raises(ValueError, match="one number per trial"):
            jax.eval_shape(lambda key, objective=objective: search.run(key, objective), jax.random.key(0))


def test_selection_finds_every_allowed_point_of_large_grid(optimized_compilation):
    space = {"a": Int(1, 1000, log=True), "b": Int(1, 1000)}
    result = minimize(lambda p: 0, space, sampler=Random(), where=lambda p: p["a"] * p["b"] == 720_000)
    assert sorted(result.trials.a) == [720, 750, 800, 900, 960, 1000]
    assert result.stopped == "exhausted"


def test_unsatisfiable_constraint_raises_space_exhausted(optimized_compilation):
    with pytest.raises(SpaceExhausted, match="satisfies where"):
        minimize(lambda p: 0, {"x": Float(0, 1)}, sampler=Random(), where=lambda p: p["x"] > 2)


def test_noisy_problem_repeats_points():
    assert len(minimize(lambda p: 0, {"a": Int(1, 3)}, sampler=Random(), trials=8, noisy=True).trials) == 8


def test_points_in_large_table_are_unavailable(float64, problem):
    points, trials = np.random.default_rng(0).random((3, 2)), Trials.create_empty(5000, 2)
    find_best = jax.jit(lambda *arrays: find_best_available(problem, *arrays, np.array([1.0, 3, 2])))
    for index in (1, 2, 0):
        assert jax.device_get(find_best(trials, points)) == (index, True)
        trials = trials.append_pending(problem.space.cube, points[index])
    assert not find_best(trials, points)[1]
