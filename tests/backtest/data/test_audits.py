import dataclasses
import json

import numpy as np
import pandas as pd

import backtest


def test_audit_counts_each_defect_and_excludes_later_rows_from_slice(market):
    dirty = market[:100].copy()
    dirty.iloc[[10, 60]] = np.nan
    dirty.iloc[20, 1] = dirty.iloc[20, [0, 3]].max() * 0.99999
    dirty.iloc[70, 1] = dirty.iloc[70, 2]
    dirty.iloc[80:, :4] /= 4
    bars = backtest.as_bars(pd.concat([dirty, dirty.iloc[[5, 90]]]).sort_index())

    def get_counts(audit):
        return audit.bars, audit.dropped, audit.duplicates, audit.gaps, audit.outside, len(audit.jumps)

    assert get_counts(backtest.audit(bars)) == (98, 2, 2, 2, 1, 1)
    assert get_counts(backtest.audit(bars.iloc[:59])) == (59, 1, 1, 1, 0, 0)
    assert "2015-03-22" in str(backtest.audit(bars))
    assert json.loads(json.dumps(dataclasses.asdict(backtest.audit(bars))))["jumps"][0]["ratio"] == "4"


def test_nights_and_weekends_are_not_gaps():
    hours = pd.date_range("2024-01-01", "2024-02-01", freq="h")
    closes = pd.Series(1.0, hours[(hours.day_of_week < 5) & (hours.hour >= 9) & (hours.hour < 17)])
    assert backtest.audit(closes).gaps == 0
    audit = backtest.audit(closes.drop(pd.Timestamp("2024-01-10 12:00")))
    assert (audit.gaps, audit.longest_gap) == (1, ("2024-01-10 11:00", "2024-01-10 13:00"))
