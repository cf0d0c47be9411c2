"""The style that all plots share: figures, axes, colours, labels and legends."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Passed with all text that holds a user's names, so that a "$" in one is not parsed as mathtext.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False}
MODEL_COLOR, MARKER_COLOR, FAILURE_COLOR, TRIAL_COLOR = "#1f6fb2", "#e07b00", "#c0392b", "#6b7280"
INFEASIBLE_LABEL = "Outside the limits"


def create_figure(width: float, height: float) -> "Figure":
    """Return an empty figure of this size in inches."""
    from jaxbo.plots.notebook import NotebookFigure

    return NotebookFigure(figsize=(width, height), layout="constrained")


def add_axes(figure: "Figure", *position: Any, **options: Any) -> "Axes":
    """Add a styled subplot to `figure`. The other arguments are those of `Figure.add_subplot`."""
    axes = figure.add_subplot(*position, **options)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(alpha=0.25)
    return axes


def truncate_label(label: object, max_length: int = 40) -> str:
    """Return `label` on one line, with its middle elided if it is longer than `max_length`."""
    text = " ".join(str(label).split())
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def format_goal_label(name: str, sign: int) -> str:
    """Return the axis label of a goal. `sign` is 1 if it is maximised and -1 if it is minimised."""
    return f"{truncate_label(name)} ({'higher' if sign > 0 else 'lower'} is better)"


def add_legend(figure: "Figure", labels: Mapping[Any, str] | None = None) -> None:
    """Add one legend below all panels. `labels` maps artists to text; by default, each distinct label."""
    if labels is None:
        pairs = (pair for axes in figure.axes for pair in zip(*axes.get_legend_handles_labels(), strict=True))
        labels = dict({label: (artist, label) for artist, label in pairs}.values())
    if labels:
        column_count = max(1, int(11 * figure.get_figwidth() // (max(map(len, labels.values())) + 6)))
        legend = figure.legend(
            labels.keys(), labels.values(), loc="outside lower center", ncols=column_count, frameon=False
        )
        for text in legend.get_texts():
            text.set(**LITERAL_TEXT)
