import json

import pytest

from jaxbo import Choice, Float, Int


def test_strategies_command_lists_search_spaces(cli):
    assert "lookback=2:400:log  when style=momentum" in cli("strategies").stdout
    (listing,) = json.loads(cli("strategies custom.py:follow_trend --json").stdout).values()
    assert [listing["space"]["fast"][field] for field in ("type", "low", "high")] == ["Int", 5, 60]


def test_set_value_outside_options_warns(cli):
    assert "is not an option of the strategy" in cli("run no.csv --strategy switch --set style=trnd").stderr


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--range fast=2:50", "fast", Int(2, 50)),
        ("--range fast=5:50:5", "fast", Int(5, 50, step=5)),
        ("--range fast=2:50:log", "fast", Int(2, 50, log=True)),
        ("--range fast=20,5,10", "fast", Choice([5, 10, 20], ordered=True)),
        ("--range stop_loss=1%:0.2", "stop_loss", Float(0.01, 0.2)),
        ("--range stop_loss=None,5%", "stop_loss", Choice([None, 0.05])),
        ("--strategy momentum --range threshold=-1:1", "threshold", Float(-1, 1)),
        ("--set fast=7", "fast", Choice([7])),
        ("--strategy switch --range window=5:9", "window", Int(5, 9, when={"style": ["mean_reversion"]})),
    ],
)
def test_range_option_overrides_strategy_parameter(library_call, flags, name, expected):
    assert library_call(f"tune prices.csv {flags}").parameters[name] == expected


def test_fixed_choice_removes_inactive_parameters(library_call):
    space = library_call("tune --strategy switch --set style=momentum").parameters
    assert list(space) == ["style", "lookback", "threshold"]


def test_function_option_is_selected_by_name(library_call, tmp_path):
    (tmp_path / "kinds.py").write_text(
        "from backtest.indicators import ema, sma\nfrom jaxbo import Choice\n"
        "space = {'mean': Choice([ema, sma])}\n"
        "def follow_trend(bars, p): return bars.close > p['mean'](bars.close, 5)"
    )
    assert (
        library_call("run prices.csv --strategy kinds.py:follow_trend --set mean=sma")
        .parameters["mean"]
        .__name__
        == "sma"
    )
