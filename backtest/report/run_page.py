"""The report of a `Run` or `Runs`. templates/run.html lays it out."""

from collections.abc import Iterator
from itertools import islice

import pandas as pd

from backtest.market.market import localize_timeline
from backtest.report.charts import build_price_chart
from backtest.report.page import Page
from backtest.report.svg import Chart
from backtest.runs.run import Run, Runs
from backtest.runs.segment import RunSegment

_MAX_PRICE_CHARTS = 6


class RunPage(Page):
    """The page of one backtest. `segment` combines the accounts of `Runs` into one equity curve."""

    template = "run.html"

    def __init__(self, result: Run | Runs) -> None:
        self.segment = RunSegment(result)
        super().__init__([run.backtester for run in self.segment.runs])

    @property
    def price_charts(self) -> list[Chart]:
        """A chart of the closes and trades of each market or asset, up to 6."""
        return list(islice(self._generate_price_charts(), _MAX_PRICE_CHARTS))

    def _generate_price_charts(self) -> Iterator[Chart]:
        for run in self.segment.runs:
            market = run.backtester.market
            index = localize_timeline(run.equity.index, market.frames.values())
            closes = market.get_column("close").reshape(len(market.index), -1)[run.start_bar - 1 :]
            for name, close in zip(market.frames, closes.T, strict=True):
                trades = run.trades[run.trades.asset == name] if market.assets else run.trades
                if (series := pd.Series(close, index, name=name).dropna()).size > 1:
                    yield build_price_chart(series, trades)

    def format_python_call(self) -> str:
        if self.segment.has_earlier_bars:
            return "tuned.open_holdout()"
        return self._format_call("backtest.run", self.segment.runs[0].params)
