"""HTML reports of a `Run`, `Runs` or `Tuned`, built from their public attributes."""

from typing import Any

from backtest.report.page import Page
from backtest.report.run_page import RunPage
from backtest.runs.run import Run, Runs


def build_page(result: Any) -> Page:
    """Return the report page of a `Run`, `Runs` or `Tuned`. Its figures are computed when it is rendered."""
    if isinstance(result, Run | Runs):
        return RunPage(result)
    # Imported lazily, so that the report of a run loads neither `backtest.tuning` nor jaxbo's samplers.
    from backtest.report.tuning_page import TuningPage

    return TuningPage(result)
