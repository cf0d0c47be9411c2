"""Plots of a `Result`. Each function returns a matplotlib `Figure` that is not registered with pyplot.

matplotlib is imported when the first figure is drawn.
"""

from jaxbo.plots.model_plots import acquisition, contour, slices
from jaxbo.plots.result_plots import best_so_far, importances, pareto

__all__ = ["acquisition", "best_so_far", "contour", "importances", "pareto", "slices"]
