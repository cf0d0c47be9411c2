"""Time zones, trading dates and sessions, from reading a file to the results of a run."""

import numpy as np
import pandas as pd
import pytest

import backtest
from backtest.calendars import get_local_index, get_timezone
from backtest.runs.backtester import build_markets
from backtest.runs.segment import RunSegment
from backtest.tuning.windows import align_markets
from tests.support.markets import FREE, read_scripted_orders, trade_cross

AGGREGATIONS = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
PARAMS = {"fast": 5, "slow": 20}
ZONES = ["Europe/Madrid", "America/New_York", "Australia/Sydney", "Asia/Kolkata", "Africa/Cairo", "+13:00"]
WEEKMASKS = ["Mon Tue Wed Thu Fri", "Sun Mon Tue Wed Thu", "Mon Tue Wed Thu Fri Sat Sun"]


def make_closes(index):
    return pd.Series(100.0 + np.arange(len(index)), index, name="close")


def make_session_times(dates, *sessions, freq="30min"):
    """Return naive open times for each of `dates` and each (first hour, end hour) of `sessions`."""
    hours = [pd.timedelta_range(f"{first}h", f"{end}h", freq=freq)[:-1] for first, end in sessions]
    return pd.DatetimeIndex([date + hour for date in dates for part in hours for hour in part])


def format_local_times(bars, time_format="%H:%M"):
    return get_local_index(bars).strftime(time_format).tolist()


@pytest.fixture
def round_trip(tmp_path):
    def save_and_read(bars, file_format="csv", **arguments):
        frame = bars.to_frame() if isinstance(bars, pd.Series) else bars
        getattr(frame, f"to_{file_format}")(tmp_path / "bars")
        return backtest.read_bars(tmp_path / "bars", **arguments)

    return save_and_read


@pytest.mark.parametrize("zone", ["+01:00", "Asia/Tokyo", "Pacific/Auckland", "America/New_York"])
def test_weeks_are_local_after_slicing_joining_and_saving(round_trip, zone):
    bars = round_trip(make_closes(pd.bdate_range("2024-01-01", periods=11, tz=zone)))
    assert str(bars.index.tz) == "UTC"
    feature = pd.Series(1.0, bars.index, name="feature")
    copies = [bars, bars[["close"]], pd.concat([bars[:4], bars[4:]]), bars.join(feature)]
    for copy in [*copies, round_trip(bars), round_trip(bars, "parquet"), backtest.resample(bars, "1d")]:
        weekly = backtest.resample(copy, "1w")
        assert weekly[["open", "close"]].to_numpy().tolist() == [[100, 104], [105, 109]]
        assert format_local_times(weekly, "%m-%d %H") == ["01-01 00", "01-08 00"]


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Adelaide", "Africa/Cairo", "-03:00"])
@pytest.mark.parametrize("time_format", ["%Y-%m-%dT%H:%M:%S%z", "%d %b %Y %H:%M GMT%z"])
def test_zone_is_recovered_from_offsets_and_survives_parquet(round_trip, zone, time_format):
    index = pd.date_range("2023-01-01 12:00", periods=400, tz=zone)
    bars = round_trip(round_trip(make_closes(index.strftime(time_format))), "parquet")
    assert bars.index.tz_convert(get_timezone(bars)).strftime("%c %z").equals(index.strftime("%c %z"))


@pytest.mark.parametrize(
    ("zone", "hour", "frequency"),
    [
        ("Europe/London", 0, "B"),
        ("Australia/Sydney", 10, "B"),
        ("America/New_York", 16, "B"),
        ("Asia/Seoul", 0, "D"),
    ],
)
def test_trading_dates_survive_conversion_to_utc(zone, hour, frequency):
    dates = pd.date_range("2024-01-01", periods=300, freq=frequency)
    index = (dates + pd.Timedelta(hours=hour)).tz_localize(zone).tz_convert("UTC")
    assert backtest.resample(make_closes(index), "1d").index.date.tolist() == dates.date.tolist()


def test_data_gap_does_not_change_annualized_metrics(market):
    shifted = market.set_axis(market.index + pd.to_timedelta(2000 * (np.arange(len(market)) >= 750), "D"))
    actual, expected = (
        backtest.run(trade_cross, bars, PARAMS, costs=FREE).metrics for bars in (shifted, market)
    )
    assert actual == pytest.approx(expected, nan_ok=True)


def test_timezone_argument_sets_the_zone_of_epochs(round_trip):
    index = pd.date_range("2024-01-01", periods=48, freq="h", tz="Asia/Tokyo")
    bars = round_trip(make_closes(index.as_unit("s").asi8), timezone="Asia/Tokyo")
    assert backtest.resample(bars, "1d").close.tolist() == [123, 147]


@pytest.mark.parametrize(
    ("zone", "first_date"), [("Africa/Cairo", "2023-04-26"), ("America/Havana", "2023-11-03")]
)
def test_dates_are_read_where_midnight_is_skipped_or_repeated(round_trip, zone, first_date):
    dates = pd.date_range(first_date, periods=5)
    bars = round_trip(make_closes(dates), timezone=zone)
    assert get_local_index(bars).date.tolist() == dates.date.tolist()


def test_split_dates_and_audit_times_are_local(round_trip):
    closes = pd.Series([100.0] * 12 + [50.0] * 3, pd.date_range("2024-01-01", periods=15, tz="Asia/Tokyo"))
    audit = backtest.audit(round_trip(closes))
    assert (audit.first, audit.jumps[0].time, audit.timezone) == ("2024-01-01", "2024-01-13", "UTC+09:00")
    assert not backtest.audit(round_trip(closes, splits={"2024-01-13": 2})).jumps


@pytest.mark.parametrize(
    ("sessions", "day_count", "interval", "expected"),
    [
        ([(14.5, 21)], 1, "1h", [f"{hour}:30" for hour in range(14, 20)]),
        ([(14.5, 21)], 3, "1h", [f"{hour}:30" for hour in range(14, 21)]),
        ([(14.5, 21)], 3, "4h", ["14:30", "18:30"]),
        ([(9.5, 11.5), (13, 15)], 3, "1h", ["09:30", "10:30", "13:00", "14:00"]),
        ([(-6, 17)], 3, "12h", ["18:00", "06:00"]),
    ],
)
def test_intraday_periods_run_from_the_session_open(sessions, day_count, interval, expected):
    closes = make_closes(make_session_times(pd.bdate_range("2024-01-01", periods=day_count), *sessions))
    assert format_local_times(backtest.resample(closes, interval)) == expected * day_count


def test_periods_stay_aligned_to_session_despite_missing_bar_and_clock_change():
    times = make_session_times(pd.bdate_range("2024-03-04", periods=6), (9.5, 16))
    closes = make_closes(times.tz_localize("America/New_York").tz_convert("UTC"))
    resampled = backtest.resample(closes.drop(closes.index[[0, 26]]), "2h").tz_convert("America/New_York")
    assert format_local_times(resampled) == ["09:30", "11:30", "13:30", "15:30"] * 6


@pytest.mark.parametrize("session", [(9, 16), (-6, 17), (-1, 5), (9, 26)])
def test_session_is_one_day_and_the_last_is_kept_only_when_closed(session):
    dates = pd.bdate_range("2024-01-01", periods=10)
    closes = make_closes(make_session_times(dates, session))
    session_closes = closes.to_numpy().reshape(10, -1)[:, -1]
    assert backtest.resample(closes, "1d").close.to_dict() == dict(zip(dates, session_closes, strict=True))
    assert backtest.resample(closes, "1w").close.tolist() == session_closes[[4, 9]].tolist()
    assert [len(backtest.resample(closes[:-1], interval)) for interval in ("1d", "1w")] == [9, 1]


@pytest.mark.parametrize(
    ("weekmask", "first", "last", "interval", "expected"),
    [
        (WEEKMASKS[0], "2024-01-01", "2024-01-19", "1w", [104, 109, 114]),
        (WEEKMASKS[0], "2024-01-01", "2024-01-18", "1w", [104, 109]),
        (WEEKMASKS[0], "2024-02-01", "2024-03-29", "1M", [120, 141]),
        (WEEKMASKS[1], "2024-01-07", "2024-01-25", "1w", [104, 109, 114]),
        (WEEKMASKS[2], "2024-01-01", "2024-01-19", "1w", [106, 113]),
    ],
)
def test_period_is_finished_on_its_last_trading_day(weekmask, first, last, interval, expected):
    closes = make_closes(pd.bdate_range(first, last, freq="C", weekmask=weekmask))
    assert backtest.resample(closes, interval).close.tolist() == expected


def test_currency_week_runs_from_sunday_evening_to_friday():
    times = make_session_times(pd.date_range("2024-01-01", periods=3, freq="7D"), (-2, 118), freq="h")
    weekly = backtest.resample(make_closes(times), "1w")
    assert weekly.open.to_dict() == {pd.Timestamp(2024, 1, 1 + 7 * n): 100 + 120 * n for n in range(3)}


def test_repeated_hour_makes_two_hourly_bars():
    index = pd.date_range("2024-10-26", "2024-10-29", freq="30min", tz="Europe/Berlin", inclusive="left")
    assert backtest.resample(make_closes(index), "1h").index.equals(index[::2])


@pytest.mark.parametrize("zones", [("Europe/Berlin", "America/New_York"), ("Asia/Tokyo", "Europe/London")])
def test_daily_bars_of_different_zones_join_by_trading_date(round_trip, zones):
    dates = pd.bdate_range("2024-01-01", periods=1500, tz="UTC")
    frames = {zone: backtest.synthetic_bars(1500, seed=n).set_axis(dates) for n, zone in enumerate(zones)}
    frames = {zone: x.assign(position=0.5 * (x.close > x.open)) for zone, x in frames.items()}
    frames[zones[0]] = frames[zones[0]].drop(dates[[7, 50]])
    local = {zone: round_trip(x.tz_localize(None).tz_localize(zone)) for zone, x in frames.items()}
    expected = backtest.run(read_scripted_orders, backtest.Portfolio(frames)).equity
    for assets in (local, {zone: backtest.resample(x, "1d") for zone, x in local.items()}):
        equity = backtest.run(read_scripted_orders, backtest.Portfolio(assets)).equity
        assert equity.to_dict() == expected.to_dict()
    assert align_markets(build_markets(local))[1].index.tolist() == dates.tolist()
    joined, expected_joined = (
        RunSegment(backtest.run(trade_cross, x, PARAMS, costs=FREE)) for x in (local, frames)
    )
    assert (joined.sharpe, joined.bar_times.tolist()) == (expected_joined.sharpe, dates.tolist())


@pytest.mark.parametrize(("zone", "is_rejected"), [("Asia/Seoul", True), ("UTC", False)])
def test_continuous_market_is_rejected_if_its_day_overlaps_another_session(zone, is_rejected):
    coin = backtest.synthetic_bars(30).tz_localize(None).tz_localize(zone)
    coin["open"] = coin.close.shift().fillna(100)
    stock = make_closes(pd.bdate_range("2015-01-01", periods=20, tz="America/New_York"))
    portfolio = backtest.Portfolio({"coin": coin, "stock": stock})
    if is_rejected:
        with pytest.raises(ValueError, match="each day of coin opens up to 6 hours before"):
            build_markets(portfolio)
    else:
        assert len(build_markets(portfolio)[0].index) == 30


@pytest.mark.parametrize("seed", range(12))
def test_results_by_local_date_do_not_depend_on_zone_or_clock_changes(round_trip, market, seed):
    random = np.random.default_rng(seed)
    zone, weekmask, is_intraday = ZONES[seed % 6], random.choice(WEEKMASKS), seed >= 6
    first_date = pd.Timestamp("2023-01-01") + pd.Timedelta(days=int(random.integers(365)))
    dates = pd.bdate_range(first_date, periods=1700, freq="C", weekmask=weekmask)
    dates = dates[random.random(1700) > 0.03]
    open_hour = random.choice([8, 9.5, 10, 13])
    times = make_session_times(dates[:220], (open_hour, open_hour + 7), freq="h") if is_intraday else dates
    reference = market.set_axis(times[: len(market)])
    local_index = reference.index.tz_localize(zone, nonexistent="shift_forward")
    shifted = round_trip(reference.set_axis(local_index), ["csv", "parquet"][random.integers(2)])

    for interval, period in {
        "1d": "D",
        "1w": "W-SAT" if weekmask == WEEKMASKS[1] else "W",
        "1M": "M",
    }.items():
        expected = reference.groupby(reference.index.to_period(period)).agg(AGGREGATIONS)
        resampled = backtest.resample(shifted, interval)
        assert len(resampled) == len(backtest.resample(reference, interval)) >= len(expected) - 1
        np.testing.assert_allclose(resampled, expected[: len(resampled)])
        assert (
            get_local_index(resampled).date.tolist()
            == expected.index.start_time.date.tolist()[: len(resampled)]
        )
    if is_intraday:
        actual, expected = (
            format_local_times(backtest.resample(x, "2h"), "%c") for x in (shifted, reference)
        )
        assert actual == expected
    splitter = backtest.WalkForward(train="2M", test="3W")
    assert splitter.build_folds(shifted) == splitter.build_folds(reference)
    actual, expected = (backtest.run(trade_cross, x, PARAMS, costs=FREE) for x in (shifted, reference))
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-9, nan_ok=True)
