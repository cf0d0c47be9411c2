"""Plots of trials, checked against values that are worked out on paper."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxbo
from jaxbo import plots


@pytest.fixture
def make_result():
    """A factory of results from rows of (params, value). It compiles nothing."""

    def build_result(problem, rows, sampler=None):
        study = jaxbo.Study(problem, sampler=sampler or jaxbo.Random())
        for params, value in rows:
            study.add(params, value)
        return study.result()

    return build_result


LINE = {"x": jaxbo.Float(0, 1)}
NAN = np.nan


@pytest.fixture
def make_value_result(make_result):
    return lambda *values, direction="minimize": make_result(
        jaxbo.Problem(LINE, **{direction: r"$\bad{$"}), [({"x": 0.5}, value) for value in values]
    )


def test_best_so_far_quartiles_rank_missing_best_value_last(make_value_result):
    seeds = [
        make_value_result(NAN, 9, 1),
        make_value_result(NAN, 5),
        make_value_result(NAN, 7, 8),
        make_value_result(4, 6, 2),
        make_value_result(3, NAN, 3),
    ]
    figure = plots.best_so_far({r"_$\worse{$": seeds, "one": make_value_result(6, 7, 2)})
    median, _, single, _ = figure.axes[0].lines
    np.testing.assert_array_equal(median.get_xydata(), [[1, NAN], [2, 5], [3, 3]])
    assert single.get_ydata().tolist() == [6, 6, 2]
    assert set(figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {4, 7, 2, 5}
    assert figure.legends[0].get_texts()[0].get_text().startswith(r"_$\worse{$")
    assert figure._repr_png_().startswith(b"\x89PNG")  # Mathtext would reject these names.


def test_partial_budget_counts_as_fraction_and_is_never_best():
    study = jaxbo.Study(jaxbo.Problem(LINE, maximize="value"), sampler=jaxbo.Random())
    study.add_all(pd.DataFrame({"x": 0.5, "value": [9.0, 1.0, 2.0], "budget": [1, 4, 4], "parent": NAN}))
    (axes,) = plots.best_so_far(study.result()).axes
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), [[0.25, NAN], [1.25, 1], [2.25, 2]])
    assert "Budget" in axes.get_xlabel()


def test_invalid_results_raise_value_error(make_value_result):
    for results, message in [
        ([], "results is empty"),
        (make_value_result(1).trials, "must be a Result"),
        ([make_value_result(1), make_value_result(1, direction="maximize")], "each direction separately"),
        (make_value_result(NAN), "no successful feasible trial"),
    ]:
        with pytest.raises(ValueError, match=message):
            plots.best_so_far(results)


@pytest.mark.slow
def test_matplotlib_is_imported_lazily_and_pyplot_never():
    script = """if True:
        import sys, jaxbo
        study = jaxbo.Study(jaxbo.Problem({"x": jaxbo.Float(0, 1)}, minimize="value"), sampler=jaxbo.Random())
        study.add({"x": 0.5}, 1.0)
        draw = jaxbo.plots.best_so_far
        assert "matplotlib" not in sys.modules
        draw(study.result())._repr_png_()
        assert "matplotlib.pyplot" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


ROWS = [(1, 1, 9), (3, 2, 9), (2, 3, 9), (4, 5, 9), (9, 0, 0), (np.nan, 0, 9)]


@pytest.fixture
def make_goal_result(make_result):
    rows = [({"x": 0.5}, dict(zip(["gain", "risk", "trades"], row, strict=True))) for row in ROWS]
    return lambda **goals: make_result(jaxbo.Problem({"x": jaxbo.Float(0, 1)}, **goals), rows)


def test_pareto_classifies_trials_and_steps_bound_dominated_region(make_goal_result):
    result = make_goal_result(maximize="gain", minimize="risk", at_least={"trades": 5})
    (axes,) = plots.pareto(result).axes
    assert {collection.get_label(): collection.get_offsets().tolist() for collection in axes.collections} == {
        "Pareto front": [[1, 1], [3, 2], [4, 5]],
        "Dominated": [[2, 3]],
        "Outside the limits": [[9, 0]],
    }
    assert axes.lines[0].get_path().vertices.tolist() == [[4, 5], [3, 5], [3, 2], [1, 2], [1, 1]]
    assert plots.best_so_far(result, goal="risk").axes[0].lines[0].get_ydata().tolist() == [1] * 6
    with pytest.raises(ValueError, match="goal="):
        plots.best_so_far(result)


def test_pareto_draws_panel_for_each_goal_pair(make_goal_result):
    result = make_goal_result(maximize=["gain", "trades"], minimize="risk")
    pairs = [(x.get_xlabel().split()[0], x.get_ylabel().split()[0]) for x in plots.pareto(result).axes]
    assert pairs == [("gain", "trades"), ("gain", "risk"), ("trades", "risk")]
    with pytest.raises(ValueError, match="two or more of"):
        plots.pareto(result, ["gain", "gain"])
    with pytest.raises(ValueError, match="several goals"):
        plots.pareto(make_goal_result(maximize="gain"))
