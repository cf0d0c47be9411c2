"""Trading costs: fees, slippage, borrow rates and funding, and their conversion to rates per bar."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from backtest.bars import DAY, YEAR
from backtest.calendars import get_utc_times
from backtest.data.frames import MAX_MEDIAN_FUNDING_RATE
from backtest.orders import Unchecked

Funding: TypeAlias = pd.Series | Mapping[str, pd.Series]
MAX_RATE = 0.5  # The exclusive upper limit of the fee and of slippage.
DEFAULT_INTEREST_RATE = 0.05  # Annual, on borrowed cash.
VENUE_FEES = {"bybit_spot": 0.001, "bybit_perpetual": 0.00055}
# A higher value is probably a percentage, so it is rejected unless it is `Unchecked`.
SOFT_LIMITS = {"fee": 0.01, "slippage": 0.01, "borrow": 0.99, "maintenance_margin": 0.3}
_HARD_LIMITS = {"fee": MAX_RATE, "slippage": MAX_RATE, "borrow": np.inf, "maintenance_margin": 1.0}
_MIN_RATE_COUNT = 20  # The median of fewer funding rates does not show their unit.
_MAX_FUNDING_GAP = 4 * DAY  # A long weekend.
_MAX_CLOCK_ERROR = np.timedelta64(30_000, "ms")  # Of a funding timestamp.


class _UncheckedRate(float):
    """A rate that was passed as `Unchecked`. It stays unchecked through `dataclasses.replace` and `repr`."""

    def __repr__(self) -> str:
        return f"backtest.Unchecked({float(self)!r})"


@dataclass(frozen=True)
class Costs:
    """The trading costs and the margin requirement of an account. All are fractions: 0.001 is 0.1%.

    A value that looks like a percentage, such as `fee=0.1`, is rejected unless it is wrapped in `Unchecked`.

    Attributes:
        fee: The fee on the traded value of each purchase and sale. The default is typical of spot exchanges.
        slippage: The fraction by which each fill's price is worse than the quote.
        borrow: The annual rate on cash borrowed for leverage and on the value sold short. By default
            borrowed cash costs 5% and a short costs nothing; a perpetual pays its `funding` instead.
        funding: A series of rates indexed by settlement time, or a dict of such series by market. Long
            positions pay a positive rate.
        maintenance_margin: The account is liquidated when equity falls to this fraction of the gross value
            held. The default is about the lowest that an exchange requires.
    """

    fee: float = 0.001
    slippage: float = 0.0
    borrow: float | None = None
    funding: Funding | None = field(default=None, repr=False, hash=False)
    maintenance_margin: float = 0.005

    def __post_init__(self) -> None:
        for name in SOFT_LIMITS:
            if name != "borrow" or self.borrow is not None:
                object.__setattr__(self, name, _validate_rate(name, getattr(self, name)))
        is_checked = not isinstance(self.funding, Unchecked)
        if isinstance(self.funding, Unchecked):
            object.__setattr__(self, "funding", self.funding.value)
        if self.funding is not None:
            for rates in self.funding.values() if isinstance(self.funding, Mapping) else [self.funding]:
                _validate_funding(rates, is_checked)

    @classmethod
    def bybit_spot(cls, slippage: float = 0.0, borrow: float | None = None) -> "Costs":
        """Return the costs of Bybit's spot market, whose base fee is 0.1%."""
        return cls(VENUE_FEES["bybit_spot"], slippage, borrow)

    @classmethod
    def bybit_perpetual(cls, funding: Funding | None = None, slippage: float = 0.0) -> "Costs":
        """Return the costs of a Bybit perpetual: the base taker fee, 0.055%, and the required `funding`."""
        if funding is None:
            raise ValueError(
                "a perpetual pays funding, got funding=None; pass the rates from backtest.read_funding or "
                "backtest.data.bybit.fetch_funding. To omit funding on purpose, use Costs(fee=0.00055)"
            )
        return cls(VENUE_FEES["bybit_perpetual"], slippage, funding=funding)

    def get_interest_rate(self, markets: Iterable[str | None]) -> float:
        """Return the annual rate on borrowed cash for an account that trades the named `markets`."""
        if self.borrow is not None:
            return float(self.borrow)
        pays_funding = self.funding is not None and all(self._get_funding(name).any() for name in markets)
        return 0.0 if pays_funding else DEFAULT_INTEREST_RATE

    def compute_borrow_rates(self, times: np.ndarray, markets: Iterable[str | None]) -> dict[str, np.ndarray]:
        """Return the engine's "borrow" and "interest" rates for bars that open at `times`, unless zero."""
        years = np.diff(times, prepend=times[0]) / YEAR
        annual_rates = {"borrow": self.borrow, "interest": self.get_interest_rate(markets)}
        return {name: rate * years for name, rate in annual_rates.items() if rate}

    def compute_funding_rates(self, times: np.ndarray, market: str | None) -> list[np.ndarray]:
        """Return the rates that settle as each bar opens, and those that settle before the next one opens.

        Exchanges stamp a payment slightly off its scheduled time, which must not move it past a fill. So a
        timestamp within 30 seconds of an open, and within a tenth of a bar, counts as that open.
        """
        rates, interval = self._get_funding(market), np.median(np.diff(times))
        tolerance = min(_MAX_CLOCK_ERROR, interval.astype("timedelta64[ms]") // 10)
        settlements, amounts = get_utc_times(rates.index), rates.to_numpy(float)
        rows = np.searchsorted(np.append(times, times[-1] + interval), settlements + tolerance, "right") - 1
        in_range = (rows >= 0) & (rows < len(times))
        rows, at_open = rows[in_range], settlements[in_range] <= times[rows[in_range]] + tolerance
        return [np.bincount(rows, amounts[in_range] * mask, len(times)) for mask in (at_open, ~at_open)]

    def check_funding_coverage(self, times: np.ndarray, market: str | None) -> None:
        """Raise `ValueError` if `funding` has a gap longer than a long weekend, or covers none of `times`."""
        if len(times) < 2:
            return
        settlements = get_utc_times(self._get_funding(market).index)
        edges = np.sort(np.append(times[[0, -1]], settlements.clip(times[0], times[-1])))
        gaps = np.diff(edges)
        overlaps = ((settlements >= times[0] - DAY) & (settlements <= times[-1] + DAY)).any()
        if not overlaps or gaps.max() > max(_MAX_FUNDING_GAP, 1.5 * np.median(np.diff(times))):
            first, last = np.datetime_as_string(edges[gaps.argmax() :][:2], "D")
            raise ValueError(
                f"funding must cover every bar, got no funding rates{f' for {market}' * bool(market)} from "
                f"{first} to {last}; restrict the bars to the covered dates (--since and --until), or add "
                "rates of zero"
            )

    def _get_funding(self, market: str | None) -> pd.Series:
        if not isinstance(self.funding, Mapping):
            return self.funding
        if market is None or market not in self.funding:
            raise ValueError(
                f"funding must have a series for {market or 'a single frame'}, got the keys "
                f"{list(self.funding)}; pass a series for each market, or one Series for all"
            )
        return self.funding[market]


def _validate_rate(name: str, argument: Any) -> Any:
    """Return the value to store for the field `name` of `Costs`, or raise `ValueError`."""
    value = argument.value if isinstance(argument, Unchecked) else argument
    if not (isinstance(value, Real) and 0 <= float(value) < _HARD_LIMITS[name]):
        raise ValueError(
            f"{name} must be a fraction in [0, {_HARD_LIMITS[name]}), got {value!r}; for 0.1%, pass 0.001"
        )
    if (rate := float(value)) <= SOFT_LIMITS[name]:
        return value
    if isinstance(argument, Unchecked | _UncheckedRate):
        return _UncheckedRate(rate)
    raise ValueError(
        f"{name} must be a fraction, got {name}={rate:g}, which is {100 * rate:g}%; for {rate:g}%, pass "
        f"{name}={rate / 100:g}. If {100 * rate:g}% is intended, pass {name}=backtest.Unchecked({rate:g})"
    )


def _validate_funding(rates: Any, is_checked: bool) -> None:
    if not (isinstance(rates, pd.Series) and isinstance(rates.index, pd.DatetimeIndex)):
        raise ValueError(
            f"funding must be a Series of rates with a DatetimeIndex, got {rates!r:.60}; load it with "
            "backtest.read_funding"
        )
    magnitudes, intervals = np.abs(rates.to_numpy(float)), np.diff(np.sort(get_utc_times(rates.index)))
    # Two sources may stamp one payment some milliseconds apart.
    if not (magnitudes < 1).all() or rates.index.hasnans or (intervals < np.timedelta64(1, "s")).any():
        raise ValueError(
            "funding must have one rate in (-1, 1) per timestamp, got a rate that is NaN or out of range, or "
            "a timestamp that is NaT or repeated within a second; drop those rows"
        )
    if (
        is_checked
        and len(rates) >= _MIN_RATE_COUNT
        and (median := np.median(magnitudes)) > MAX_MEDIAN_FUNDING_RATE
    ):
        raise ValueError(
            f"funding rates must be fractions, got a median magnitude of {median:g}, or {100 * median:g}% "
            "per payment; divide percentages by 100. If intended, pass funding=backtest.Unchecked(rates)"
        )
