import backtest
from backtest.runs.backtester import build_markets
from backtest.storage.price_identity import build_sketches, has_common_bars


def build_sketch(bars):
    return build_sketches(build_markets(bars))


def test_sketch_matches_across_intervals_time_zones_and_short_slices():
    hourly = backtest.synthetic_bars(12_000, volatility=0.004, interval="h")
    sessions = hourly[(hourly.index.day_of_week < 5) & (hourly.index.hour // 7 == 2)]
    daily = backtest.resample(sessions, "1d")
    in_new_york = daily.tz_localize(None).tz_localize("America/New_York")
    weekly = backtest.resample(daily, "1w")
    for variant in (daily, in_new_york, weekly, sessions.iloc[700:730], daily.iloc[90:160] * 2):
        assert has_common_bars(build_sketch(sessions), build_sketch(variant))
        assert has_common_bars(build_sketch(variant), build_sketch(sessions))
