"""Decide whether a design and a record are evidence of an edge. docs/verdict.md explains the rule."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

from backtest.formatting import format_count, format_duration, format_probability
from backtest.storage.ledger import SEARCH, SWEEP, SearchRecord
from backtest.tuning.design import Design
from backtest.tuning.record import WalkForwardRecord
from backtest.validation.alpha import (
    CRITICAL_T,
    SIGNIFICANCE_LEVEL,
    Persistence,
    compute_t_statistic,
    compute_upper_tail,
)

_MIN_BARS, _MIN_TRADES, _MIN_RELIABLE_TRADES = 60, 5, 30
# The record's part of the significance level, for an edge so narrow that no set of the design has it.
_RECORD_SHARE = 0.05


@dataclass(frozen=True)
class Verdict:
    """The test for alpha after costs. "No evidence" does not rule out an edge.

    The record is the joined out-of-sample returns of `tune`, or the best row of a sweep.

    Attributes:
        edge: Whether every test passed.
        p_value: The one-sided probability of so much alpha among all the parameter sets, if none has any.
            It allows for narrow ranges and for earlier sweeps of these prices.
        adjusted_p_value: `p_value`, allowing also for earlier verdicts. This is the value that is tested.
        searches: The number of distinct searches of these prices that gave a verdict, including this one.
        timing_p_value: The p-value of the sign-flip test, or None if it was not requested.
        alpha: The annual return of the record that holding its assets does not explain.
        beta: The record's mean exposure, summed over its assets.
        sharpe, total_return, buy_and_hold, trades: The metrics of the record.
        years: The length of the record.
        years_needed: The length at which evidence like this would pass. It is infinite with no alpha.
        ruined_folds: The folds, numbered from 1, in which an account lost all its equity. Any such fold rules
            out an edge. If no equity at all was left, `alpha`, `beta` and `sharpe` are NaN, and
            `p_value` is 1.
        faded: Whether the alpha lies in the first half of the history only, which rules out an edge.
        tries: The number of independent tries that `p_value` allows for.
        sweeps: The number of other sweeps of these prices, whose tries that includes.
        trusted_columns: The columns that were not checked for knowledge of the future.
        reasons: The findings, as sentences.
    """

    edge: bool
    p_value: float
    adjusted_p_value: float
    searches: int
    timing_p_value: float | None
    alpha: float
    beta: float
    sharpe: float
    total_return: float
    buy_and_hold: float
    trades: int
    years: float
    years_needed: float
    ruined_folds: tuple[int, ...] = ()
    faded: bool = False
    tries: int = 1
    sweeps: int = 0
    trusted_columns: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The result as "edge" or "no evidence"."""
        return "edge" if self.edge else "no evidence"

    def __str__(self) -> str:
        return " ".join([f"{self.label.capitalize()}.", *self.reasons])


def compute_verdict(
    design: Design,
    record: WalkForwardRecord,
    others: Sequence[SearchRecord] = (),
    timing_p_value: float | None = None,
    row_count: int = 0,
) -> Verdict:
    """Test `design` for alpha, and check that `record` confirms it.

    Args:
        design: The backtests that stand for the whole space or sweep.
        record: The out-of-sample windows of all folds, or the best row of a sweep.
        others: The other searches and sweeps of these prices.
        timing_p_value: The p-value of the sign-flip test, if it was run.
        row_count: The number of rows from which the record was selected, or 0 if it is out of sample.
    """
    single_p_value, persistence = _select_evidence(design, record, row_count)
    tries, factor = _count_tries(design, others)
    p_value = min(single_p_value * tries / design.tries, 1.0)
    adjusted_p_value = min(p_value * factor, 1.0)
    is_significant = all(x <= SIGNIFICANCE_LEVEL for x in (adjusted_p_value, timing_p_value or 0.0))
    ruined_folds = tuple(fold for fold, x in enumerate(record.windows, 1) if x.has_ruined_account)
    alpha, beta = record.alpha_and_beta
    # A row that was selected for its result must at least pass as a single try.
    has_alpha = bool(compute_t_statistic(record.block_returns.hedged) > (CRITICAL_T if row_count else 0.0))
    is_confirmed = has_alpha and record.total_return > 0 and not (ruined_folds or persistence.has_faded)
    bar_count, trade_count = len(record.returns), record.distinct_trade_count
    data_factor = max(_MIN_BARS / bar_count, _MIN_TRADES / max(trade_count, 1))
    critical_p_value = SIGNIFICANCE_LEVEL * design.tries / tries / factor
    critical_t, t = (
        -NormalDist().inv_cdf(min(max(x, 1e-300), 0.5)) for x in (critical_p_value, single_p_value)
    )
    # A t statistic grows as the square root of the history's length.
    length_factor = max((critical_t / t) ** 2 if t > 0 and is_confirmed else math.inf, data_factor)
    verdict = Verdict(
        edge=is_significant and is_confirmed and data_factor <= 1,
        p_value=p_value,
        adjusted_p_value=adjusted_p_value,
        searches=1 + sum(x.event != SWEEP for x in others),
        timing_p_value=timing_p_value,
        alpha=alpha,
        beta=beta,
        sharpe=record.sharpe,
        total_return=record.total_return,
        buy_and_hold=record.buy_and_hold,
        trades=record.trade_count,
        years=bar_count / record.bars_per_year,
        years_needed=length_factor * bar_count / record.bars_per_year,
        ruined_folds=ruined_folds,
        faded=persistence.has_faded,
        tries=round(tries),
        sweeps=sum(x.event != SEARCH for x in others),
        trusted_columns=record.history.backtesters[0].trusted_columns,
    )
    scope = (
        "In sample and closed out at the end, the best row"
        if row_count
        else "Out of sample, the tuned strategy"
    )
    reasons = [
        *_describe_failures(verdict, record, persistence, row_count > 0),
        *_describe_record(verdict, scope, has_alpha),
    ]
    if verdict.trades and not ruined_folds:
        reasons += [*_describe_tests(verdict, design), *_describe_length(verdict, record)]
    return replace(verdict, reasons=tuple(reasons))


def _select_evidence(design: Design, record: WalkForwardRecord, row_count: int) -> tuple[float, Persistence]:
    """Return the p-value of the design or of the record, whichever is smaller, and its persistence."""
    if record.is_ruined:
        return 1.0, Persistence()
    returns, tested_count = record.block_returns, max(len(design.net_returns), 1)
    # The rows outside the design count as being as diverse as those in it, which errs on the high side.
    record_tries = max(design.test.tries * row_count / tested_count, 1.0) * design.selection_factor
    record_p_value = compute_upper_tail(float(compute_t_statistic(returns.hedged))) * record_tries
    return min(
        (design.p_value / (1 - _RECORD_SHARE), design.test.persistence),
        (record_p_value / _RECORD_SHARE, Persistence.create_from_returns(returns)),
    )


def _count_tries(design: Design, others: Sequence[SearchRecord]) -> tuple[float, float]:
    """Return the tries of `design` and of earlier sweeps, and the further factor for earlier verdicts."""
    tries = design.tries + sum(x.tries for x in others if x.event != SEARCH)
    searched = {x.space: x.tries or design.tries for x in others if x.event == SEARCH}
    searched.pop(design.digest, None)
    # Another search of the same space has the same design, so only its record is a new chance.
    repeat_count = sum(x.space == design.digest for x in others)
    verdict_count = 1 + len({x.space for x in others if x.event != SWEEP} - {design.digest})
    # For n equal searches this is n(n + 1) / 2. The reciprocals sum to under 2, so searching until the first
    # "edge" at most doubles the false positive rate.
    factor = (1 + sum(searched.values()) / tries) * (verdict_count + 1) / 2
    return tries, factor * (1 + _RECORD_SHARE * repeat_count)


def _describe_failures(
    verdict: Verdict, record: WalkForwardRecord, persistence: Persistence, is_sweep: bool
) -> Iterator[str]:
    if ruined := verdict.ruined_folds:
        subject = "The account" if record.is_ruined else "The account of a market"
        folds = f"fold{'s' * (len(ruined) > 1)} {', '.join(map(str, ruined))}"
        yield (
            f"{subject} was ruined in {'every row' if is_sweep else folds}: it lost "
            "everything, and that rules out an edge. Use less leverage, or a stop."
        )
    if verdict.faded:
        yield (
            f"Any edge has faded: the best sets timed the market well in the first half of the history "
            f"(t = {persistence.first_t:.1f}), but much worse in the second, where it could be luck "
            f"(t = {persistence.second_t:.1f})."
        )
    if verdict.trusted_columns:
        yield (
            f"The trusted columns {list(verdict.trusted_columns)} were not checked for knowledge of the "
            "future. If they have any, this verdict is void."
        )
    if count := sum(not window.is_usable for window in record.windows):
        yield f"In {count} of the folds no trial traded, survived and met the limits, so those stayed flat."


def _describe_record(verdict: Verdict, scope: str, has_alpha: bool) -> Iterator[str]:
    if not verdict.trades:
        yield f"{scope} made no trade."
        return
    strategy, market = (
        f"{'made' if x > 0 else 'lost'} {abs(x):.1%}" for x in (verdict.total_return, verdict.buy_and_hold)
    )
    yield f"{scope} {strategy} after costs in {format_count(verdict.trades, 'trade')}; buy-and-hold {market}."
    if not verdict.ruined_folds:
        yield (
            f"With the market's part removed (beta {verdict.beta:.2f}), its alpha was {verdict.alpha:+.1%} a "
            f"year before compounding."
        )
        if not (has_alpha and verdict.total_return > 0):
            yield f"That does not confirm an edge, which needs {'a profit' if has_alpha else 'more alpha'}."


def _describe_tests(verdict: Verdict, design: Design) -> Iterator[str]:
    level = SIGNIFICANCE_LEVEL
    likelihood = "seldom gives" if verdict.p_value <= level else "could well give"
    p_text = f"p = {format_probability(verdict.p_value)}".replace("= <", "<").replace("= >", ">")
    yield (
        f"Over all the parameter sets, which count as {verdict.tries} independent tries, luck {likelihood} "
        f"as much alpha as the best ones have ({p_text}; an edge needs {level} or less)."
    )
    if design.ranges.narrow_names and design.test.p_value <= level < design.p_value:
        names = ", ".join(map(str, design.ranges.narrow_names))
        yield (
            f"Narrow ranges ({names}) may have been chosen on these prices, so wider ones were tested too. "
            f"Without that allowance, p would be {format_probability(design.test.p_value)}."
        )
    if verdict.sweeps:
        yield f"Those tries include {format_count(verdict.sweeps, 'earlier sweep')} of these prices."
    if verdict.searches > 1:
        yield (
            f"There have been {verdict.searches} distinct searches of these prices, so p is adjusted to "
            f"{format_probability(verdict.adjusted_p_value)}."
        )
    if verdict.timing_p_value is not None:
        frequency = "seldom" if verdict.timing_p_value <= level else "often"
        yield (
            f"On markets whose moves were flipped at random, the same search {frequency} scored as well "
            f"(timing p = {verdict.timing_p_value:.3f}; an edge needs {level} or less)."
        )


def _describe_length(verdict: Verdict, record: WalkForwardRecord) -> Iterator[str]:
    if (bar_count := len(record.returns)) < _MIN_BARS:
        yield f"There is too little data: a record of {bar_count} bars, and a verdict needs {_MIN_BARS}."
    if (trade_count := record.distinct_trade_count) < _MIN_TRADES:
        yield f"There are too few trades: {trade_count} distinct, and a verdict needs {_MIN_TRADES}."
    elif trade_count < _MIN_RELIABLE_TRADES:
        yield "That is few trades, so one or two of them may have made the result."
    is_attainable = verdict.years_needed < 100
    if verdict.years < (years_needed := verdict.years_needed if is_attainable else CRITICAL_T**2):
        subject = "A result like this" if is_attainable else "Even a true Sharpe ratio of 1"
        required, actual = format_duration(years_needed), format_duration(verdict.years)
        yield f"{subject} takes about {required} to show, and this record has {actual}."
