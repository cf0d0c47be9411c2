import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import backtest
import jaxbo
from backtest.compute.executors import WorkerPool, deserialize_job, serialize_job
from backtest.indicators import sma
from backtest.strategies import sma_cross
from backtest.tuning.objective import Objective
from backtest.tuning.search import run_searches
from backtest.tuning.sign_flip import FlippedSearch
from backtest.validation.flips import flip_prices
from jaxbo import Choice, Int
from tests.support.tuning import (
    GLOBAL_FACTORS,
    SIZE_SPACE,
    WEIGHTS,
    add_signal,
    build_history,
    build_procedure,
    follow_signal,
    tune_cross,
    tune_size,
)

# Searches of two markets with these options share one compiled program. They try the whole space.
EXHAUSTIVE_SEARCH = {"space": {"fast": Int(4, 5), "slow": Int(40, 41)}, "objective": WEIGHTS, "trials": 4}


def build_two_markets(edge):
    first, second = (backtest.synthetic_bars(1500, seed=seed, edge=edge) for seed in (1, 5))
    return {"a": first, "b": second.iloc[300:]}


def test_planted_trend_passes_and_noise_fails_even_when_repeated_without_test(tmp_path):
    def compute_verdict(edge, permutations=19):
        options = EXHAUSTIVE_SEARCH | {"permutations": permutations, "out": tmp_path / str(edge)}
        return tune_cross(build_two_markets(edge), **options).verdict

    trend, noise = compute_verdict(0.5), compute_verdict(0.0)
    assert (trend.timing_p_value, trend.edge) == (0.05, True)
    assert noise.timing_p_value > 0.1
    assert "timing p" in str(noise)
    assert compute_verdict(0.0, permutations=0) == noise


def test_long_position_in_rising_market_fails(rising_market):
    tuned = tune_size(rising_market, trials=3)
    assert tuned.in_sample_sharpe > 2
    batched = dataclasses.replace(tuned.procedure, batch=2)
    assert FlippedSearch(batched, 0).compute_p_value(19, None, None) > 0.1


def assert_only_draw_zero_matches(host_search):
    compiled_search = FlippedSearch(host_search.procedure, 0)
    assert compiled_search.run_draw(0) == pytest.approx(host_search.winner.score)
    assert compiled_search.run_draw(1) != pytest.approx(host_search.winner.score)


def test_compiled_search_of_two_markets_matches_host_search():
    assert_only_draw_zero_matches(tune_cross(build_two_markets(0.1), **EXHAUSTIVE_SEARCH).final_search)


@pytest.mark.parametrize("combine_markets", [backtest.Portfolio, pytest.param(dict, marks=pytest.mark.slow)])
def test_compiled_search_with_branches_matches_host_search(combine_markets):
    def follow_average(bars, p):
        return backtest.Orders(jnp.sign(bars.close - p["average"](bars.close, p["window"])) / 2, p["stop"])

    space = {"average": Choice([sma]), "window": Int(9, 10), "stop": Choice([None, 0.03])}
    history = build_history(follow_average, combine_markets(build_two_markets(0.1)))
    procedure = build_procedure(history, space, objective=WEIGHTS, trials=4)
    assert_only_draw_zero_matches(*run_searches(procedure, [[history.rows]], 0))


GRID = {"fast": jaxbo.Choice([3, 8, 20]), "slow": jaxbo.Choice([30, 90])}
GRID_SETS = [{"fast": fast, "slow": slow} for fast in (3, 8, 20) for slow in (30, 90)]


def compute_total_return(returns):
    return np.prod(1 + returns) - 1


def compute_loss(returns):
    return -compute_total_return(returns)


def build_grid_search(bars, objective, delay=0, **limits):
    """Return a procedure that tries every set of `GRID`, so that its result does not depend on the seed."""
    procedure = build_procedure(build_history(sma_cross, bars, delay=delay), GRID)
    return procedure.redefine_problem(Objective.parse(objective, **limits), GRID)


def run_grid_on_draw(bars, draw):
    """Return the `Run` of each of `GRID_SETS` on a frame of the prices that `draw` of seed 0 has."""
    is_flipped = (np.random.default_rng([0, draw]).random(len(bars)) < 0.5) & (draw > 0)
    with jax.enable_x64():
        columns = {name: column.to_numpy() for name, column in bars.items()}
        prices = jax.jit(flip_prices)(columns, is_flipped, np.arange(len(bars)) > 0)
    flipped = bars.assign(**{name: np.asarray(values) for name, values in prices.items()})
    return [backtest.run(sma_cross, flipped, params) for params in GRID_SETS]


@pytest.mark.parametrize("draw", [0, 1, 2])
def test_custom_objective_and_its_limit_match_runs_on_flipped_frame(market, draw):
    returns = sorted(run.metrics["total_return"] for run in run_grid_on_draw(market, draw))

    def compute_score(objective, **limits):
        return FlippedSearch(build_grid_search(market, objective, **limits), 0).run_draw(draw)

    assert compute_score(compute_total_return) == pytest.approx(returns[-1])
    assert compute_score(compute_loss) == pytest.approx(-returns[0])
    weights, limit = {"total_return": 2, compute_loss: 0}, -(returns[2] + returns[3]) / 2
    assert compute_score(weights, at_least={"compute_loss": limit}) == pytest.approx(2 * returns[2])
    assert compute_score(compute_loss, at_most={"trades": 1}) == -math.inf


def test_several_goals_score_first_goal_at_selected_pareto_point(market):
    procedure = build_grid_search(market, ["max_drawdown", "trades", "turnover"])
    (real_search,) = run_searches(procedure, [[procedure.history.rows]], 0)
    assert FlippedSearch(procedure, 0).run_draw(0) == pytest.approx(real_search.winner.score)

    search, is_best_of_first_goal = FlippedSearch(build_grid_search(market, ["sharpe", "trades"]), 0), []
    for draw in range(1, 5):
        points = np.array(
            [[x.metrics["sharpe"], x.metrics["trades"]] for x in run_grid_on_draw(market, draw)]
        )
        front = points[[not ((points >= x).all(axis=1) & (points > x).any(axis=1)).any() for x in points]]
        best = front[:, 0].max()
        front = front[front[:, 0] >= min(best / 2, best)]
        distances = (((front.max(axis=0) - front) / np.maximum(np.ptp(front, axis=0), 1e-9)) ** 2).sum(axis=1)
        expected = front[distances == distances.min(), 0].max()
        assert search.run_draw(draw) == pytest.approx(expected)
        is_best_of_first_goal.append(expected == best)
    assert not all(is_best_of_first_goal)


HYPERBAND = jaxbo.Hyperband(jaxbo.Random(), min_budget=1, max_budget=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("combine_markets", "delay", "settings"),
    [
        (dict, 2, {"windows": 2, "batch": 4}),
        (backtest.Portfolio, 1, {"windows": 3, "sampler": HYPERBAND, "trials": 60}),
    ],
)
def test_custom_metric_equal_to_built_in_gives_equal_draws(combine_markets, delay, settings):
    bars, scores = combine_markets(build_two_markets(0.1)), []
    for metric in ("total_return", compute_total_return):
        procedure = build_grid_search(bars, {metric: 1, "max_drawdown": -1}, delay, at_least={"trades": 20})
        search = FlippedSearch(dataclasses.replace(procedure, **settings), 0)
        scores.append([search.run_draw(draw) for draw in range(4)])
    assert np.isfinite(scores).all()
    assert scores[1] == pytest.approx(scores[0])


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sharpe", compute_total_return, ["sharpe", "max_drawdown"]])
def test_default_sampler_passes_planted_trend_and_fails_noise(objective):
    def compute_p_value(edge):
        options = {"objective": objective, "trials": 16, "folds": 1, "permutations": 19}
        tuned = backtest.tune(sma_cross, backtest.synthetic_bars(1500, seed=1, edge=edge), **options)
        assert tuned.procedure.sampler == jaxbo.Bayes()
        return tuned.verdict.timing_p_value

    assert compute_p_value(0.5) == 0.05
    assert compute_p_value(0.0) > 0.1


def test_workers_search_custom_objective_of_pickled_procedure(market):
    procedure = build_grid_search(market, compute_loss)
    with ThreadPoolExecutor(2) as executor:
        workers = WorkerPool(executor, deserialize_job(serialize_job(procedure)))
        p_value = FlippedSearch(procedure, 0, workers).compute_p_value(19, None, None)
    assert p_value == FlippedSearch(procedure, 0).compute_p_value(19, None, None)


def test_exception_in_custom_metric_propagates_and_names_draw(market):
    def divide_by_zero(returns):
        return 1 / 0

    with pytest.raises(ZeroDivisionError, match="draw 0 of the sign-flip test"):
        FlippedSearch(build_grid_search(market, divide_by_zero), 0).compute_p_value(19, None, None)


def test_edited_custom_metric_with_equal_real_score_reuses_no_scores(market, tmp_path, monkeypatch):
    def compute_capped_return(returns):
        """Equal 1 on the real market, and the global weight on every flipped one."""
        is_real = np.isclose(compute_total_return(returns), real_returns, rtol=1e-9).any()
        return 1.0 if is_real else GLOBAL_FACTORS["weight"]

    real_returns = [run.metrics["total_return"] for run in run_grid_on_draw(market, 0)]
    search = FlippedSearch(build_grid_search(market, compute_capped_return), 0)
    monkeypatch.setitem(GLOBAL_FACTORS, "weight", 0.0)
    assert search.compute_p_value(19, None, tmp_path) == 0.05
    monkeypatch.setitem(GLOBAL_FACTORS, "weight", 2.0)
    assert search.compute_p_value(19, None, tmp_path) == 1.0


def test_stored_scores_are_not_reused_for_other_goals_or_limits(market, tmp_path, monkeypatch):
    settings = [("sharpe", None), ("sharpe", {"trades": 1}), (["sharpe", "trades"], None)]
    for index, (objective, at_least) in enumerate(settings):
        monkeypatch.setattr(FlippedSearch, "run_draw", lambda _, draw, sign=(-1) ** index: sign * draw)
        search = FlippedSearch(build_grid_search(market, objective, at_least=at_least), 0)
        assert search.compute_p_value(19, None, tmp_path) == (0.05 if index % 2 else 1.0)


def test_column_computed_from_prices_is_refused_before_any_search(market):
    bars, calls = add_signal(market, np.sign(market.close - market.close.rolling(20).mean()).fillna(0)), []
    with pytest.raises(
        ValueError, match=r"column 'signal'.*prices of b.*inside the strategy.*permutations=0"
    ):
        tune_size({"a": add_signal(market), "b": bars}, permutations=19, progress=lambda *x: calls.append(x))
    assert not calls


@pytest.mark.parametrize("is_nested", [False, True])
def test_closed_over_array_computed_from_prices_is_refused(market, is_nested):
    averages = np.stack([market.close.ewm(span=span).mean() for span in (20, 50)])

    def get_side(close):
        return jnp.sign(close - jnp.asarray(averages)[1, : len(close)])

    def follow_average(bars, p):
        return p["size"] * (jax.jit(get_side) if is_nested else get_side)(bars.close)

    with pytest.raises(ValueError, match=r"closed-over array of shape \(2, 1500\)"):
        FlippedSearch(build_procedure(build_history(follow_average, market[:1200]), SIZE_SPACE), 0)


def test_predictor_column_passes_and_unread_average_is_ignored(market):
    noise = np.random.default_rng(0).normal(size=len(market))
    next_returns = market.close.pct_change().shift(-1).fillna(0)
    bars = add_signal(market, np.sign(0.3 * next_returns / next_returns.std() + noise) / 2)
    history = build_history(follow_signal, bars.assign(average=market.close.rolling(20).mean()))
    procedure = build_procedure(history, SIZE_SPACE, objective=compute_total_return, trials=1)
    assert FlippedSearch(procedure, 0).compute_p_value(19, None, None) == 0.05
