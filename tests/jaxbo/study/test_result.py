import numpy as np
import pytest

import jaxbo

SCRIPT_TAG = "<script>alert('$')</script>"
SPACE = {SCRIPT_TAG: jaxbo.Choice([SCRIPT_TAG]), "w": jaxbo.Float(0, 1, shape=(500,))}


def render_html(values, **goals):
    study = jaxbo.Study(jaxbo.Problem(SPACE, **goals), sampler=jaxbo.Random())
    for value in values:
        study.add({SCRIPT_TAG: SCRIPT_TAG, "w": np.zeros(500)}, value)
    html = study.result()._repr_html_()
    assert "<script" not in html
    assert len(html) < 4000
    return html


def parse_trial_numbers(html):
    return [int(row.split("<")[0]) for row in html.split("<tr><td>")[1:]]


@pytest.mark.parametrize(
    ("direction", "expected"), [("minimize", range(1, 11)), ("maximize", range(29, 19, -1))]
)
def test_html_lists_best_feasible_trials_first(direction, expected):
    values = [{"loss": index, "size": index % 30} for index in range(31)] + [ValueError(SCRIPT_TAG)]
    html = render_html(values, **{direction: "loss"}, at_least={"size": 1})
    assert parse_trial_numbers(html) == list(expected)
    assert "31 done, 1 failed" in html


def test_html_lists_pareto_front_for_several_goals():
    values = [{"a": a, "b": b} for a, b in [(3, 1), (4, 4), (1, 2)]]
    assert parse_trial_numbers(render_html(values, minimize=["a", "b"])) == [2, 0]


def test_with_no_best_trial_the_failures_are_render_html():
    assert "ValueError: &lt;script" in render_html([ValueError(SCRIPT_TAG)], minimize="value")
    assert "Trials: none" in render_html([], minimize="value")
