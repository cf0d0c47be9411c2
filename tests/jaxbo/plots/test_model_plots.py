"""Plots of the model, checked against the function that generated the trials."""

import numpy as np
import pytest
from scipy.stats import norm

import jaxbo
from jaxbo import Choice, Float, Int, plots

pytestmark = pytest.mark.slow

RATE, ODD = r"$\rate{$", r"$\odd{$"
SPACE = {
    RATE: Float(1e-4, 1, log=True),
    "depth": Int(10, 30, step=2),
    "solver": Choice([ODD, None]),
    "momentum": Float(0, 1, when={"solver": ODD}),
    "w": Float(-1, 1, shape=(2,)),
    "fixed": Int(3, 3),
}


def compute_true_value(rate, depth, solver, momentum, first):
    return 500 + 10 * (np.log10(rate) + 2) ** 2 + depth + (8 + 4 * momentum) * (solver == ODD) + 3 * first


@pytest.fixture(scope="module")
def result():
    def evaluate_objective(p):
        value = compute_true_value(p[RATE], p["depth"], p["solver"], p.get("momentum", 0), p["w"][0])
        if p["w"][1] > 0.8:
            value = np.nan if p["w"][0] > 0 else 1e12
        return {ODD: value, "d": p["depth"]}

    problem = jaxbo.Problem(SPACE, minimize=ODD, at_least={"d": 14}, where=lambda p: p["depth"] < 28)
    return jaxbo.optimize(evaluate_objective, problem, trials=96, sampler=jaxbo.Random())


def find_artist(axes, label):
    return next(item for item in [*axes.lines, *axes.collections] if item.get_label() == label)


def test_slices_match_true_function_through_best_trial(result):
    figure, best, trials = plots.slices(result), result.best_params, result.trials
    panels = {axes.get_xlabel(): axes for axes in figure.axes}
    assert list(panels) == [RATE, "depth", "solver", "momentum", "w[0]", "w[1]", "fixed"]
    assert (best["solver"], panels[RATE].get_xscale()) == (None, "log")
    rates, means = find_artist(panels[RATE], "Model's mean").get_data()
    assert (rates[0], rates[-1]) == (1e-4, 1)
    np.testing.assert_allclose(means, compute_true_value(rates, best["depth"], None, 0, best["w"][0]), atol=1)
    depths, means = find_artist(panels["depth"], "Model's mean").get_data()
    assert depths.tolist() == [*range(10, 31, 2)]
    assert np.isnan(means).tolist() == (depths >= 28).tolist()
    assert find_artist(panels["depth"], "Best trial").get_xdata()[0] == best["depth"]
    assert set(find_artist(panels["depth"], "Outside the limits").get_offsets()[:, 0]) == {10, 12}
    means = find_artist(panels["momentum"], "Model's mean").get_ydata()
    assert means[-1] - means[0] == pytest.approx(4, abs=1)
    usable = trials[trials.feasible & (trials[ODD] < 1e6)].dropna(subset="momentum")
    shown = np.array(sorted(find_artist(panels["momentum"], "Trials").get_offsets().tolist()))
    np.testing.assert_allclose(shown, usable.sort_values("momentum")[["momentum", ODD]])
    assert len(find_artist(panels["w[1]"], "Failed or penalised").get_xdata()) == sum(
        w[1] > 0.8 for w in trials.w
    )
    assert figure._repr_png_()


def test_contour_cells_match_true_function_at_fixed_point(result):
    figure = plots.contour(result, "depth", "solver", at={RATE: 0.1, "momentum": 0.5, "w": [0, 0]})
    expected = [compute_true_value(0.1, np.arange(10, 27, 2), solver, 0.5, 0) for solver in (ODD, None)]
    np.testing.assert_allclose(figure.axes[0].collections[0].get_array()[:, :9], expected, atol=1)
    default = plots.contour(result)
    assert (default.axes[0].get_xlabel(), default.axes[0].get_ylabel()) == (RATE, "depth")
    assert all(item._repr_png_() for item in (figure, default, plots.contour(result, "fixed")))


def test_importance_bars_are_sorted_and_labelled(result):
    (axes,) = (figure := plots.importances(result)).axes
    bars = {
        x.get_text(): bar.get_width() for x, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)
    }
    assert bars == result.importances
    assert list(bars)[:2] == [RATE, "depth"]
    assert figure._repr_png_()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda result: plots.slices(result, "dept"), "unknown parameter 'dept'"),
        (lambda result: plots.slices(result, at={"depth": 11}), "outside"),
        (lambda result: plots.slices(result, "momentum", at={"solver": None}), "no successful trial has"),
        (lambda result: plots.slices(result, goal="d"), "goal must be one of"),
        (lambda result: plots.contour(result, "w"), r"such as 'w\[0\]'"),
        (lambda result: plots.contour(result, "depth", "depth"), "two different"),
    ],
)
def test_invalid_argument_raises_value_error(result, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(result)


LINE = {"x": jaxbo.Float(10, 20)}


def evaluate_wave(x):
    return 1000 + 50 * np.sin(x)


def make_study(xs, sampler=None, trials=None, **problem):
    study = jaxbo.Study(jaxbo.Problem(LINE, **problem), sampler=sampler, trials=trials)
    for x in xs:
        study.add({"x": x}, {"value": evaluate_wave(x), "size": x})
    return study


def test_acquisition_plot_uses_goal_units_and_marks_next_ask():
    xs = np.array([10.5, 12, 13, 15, 16, 19])
    study = make_study(xs, jaxbo.Bayes(initial=4), minimize="value")
    top, bottom = plots.acquisition(study.result()).axes
    assert top.lines[-1].get_xdata()[0] == pytest.approx(study.ask().params["x"])
    x, mean = top.lines[0].get_data()
    model = jaxbo.GP().fit(xs, evaluate_wave(xs))
    (expected, deviation), best = model.predict(x), model.predict(xs)[0].min()
    np.testing.assert_allclose(mean, expected, atol=0.1)
    assert top.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        max(mean + 2 * deviation), abs=0.2
    )
    z = (best - expected) / deviation
    np.testing.assert_allclose(
        bottom.lines[0].get_ydata(), deviation * (z * norm.cdf(z) + norm.pdf(z)), atol=0.05
    )


def test_acquisition_plot_grows_full_table():
    study = make_study(np.linspace(10, 20, 256), jaxbo.Random(), maximize="value")
    assert study.result().table.capacity == 256
    marker = plots.acquisition(study.result()).axes[0].lines[-1]
    assert marker.get_xdata()[0] == pytest.approx(study.ask().params["x"])


def test_acquisition_is_near_zero_in_infeasible_region():
    study = make_study([10, 11.5, 12.5, 15.5, 17, 19], jaxbo.Random(), maximize="value", at_most={"size": 16})
    x, acquisition_values = plots.acquisition(study.result()).axes[1].lines[0].get_data()
    assert acquisition_values[x > 17].max() < 1e-3 * acquisition_values.max()
