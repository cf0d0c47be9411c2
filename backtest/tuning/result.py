"""The result of `tune`."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backtest.compute.batching import ParameterSets
from backtest.runs.look_ahead import check_look_ahead
from backtest.runs.run import Reportable, Run, Runs, record_runs
from backtest.runs.segment import RunSegment
from backtest.storage.ledger import Ledger, record_opening
from backtest.storage.winner import write_winner
from backtest.tuning import diagnostics
from backtest.tuning.design import Design
from backtest.tuning.objective import SCORE_ERROR
from backtest.tuning.record import WalkForwardRecord
from backtest.tuning.replay import serialize_winner
from backtest.tuning.scoring import SearchProcedure
from backtest.tuning.search import WindowSearch, run_searches
from backtest.tuning.verdict import Verdict
from backtest.tuning.windows import MarketHistory
from backtest.validation.splits import CombinatorialPurged, WalkForward, check_integer

FOLD_COLUMNS = (
    *("train_start", "train_end", "test_start", "test_end", "in_sample_score", "in_sample_sharpe"),
    *("sharpe", "total_return", "buy_and_hold", "trades", "traded"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Tuned(Reportable):
    """The parameters that `tune` found, their walk-forward record, and the verdict on it.

    Until `open_holdout` is called, no public attribute depends on the holdout's prices.

    Attributes:
        verdict: Whether the search space has an edge that the out-of-sample returns confirm. It judges the
            strategy and its tuning, not `best_params`.
        run_id: An id that is the same for an exact repeat of this search.
        folder: The run's own subdirectory of `out`, which holds its winner.json, or None without `out`.
        record: The test windows of all folds, as one equity curve with its trades and costs.
        final_search: The search on all bars before the holdout, which selected `best_params`.
        fold_searches: The search on each fold's training window.
        seed, folds, permutations: The arguments of `tune`.
        opened_holdout: The result of the first call of `open_holdout`, or None while the holdout is sealed.
    """

    verdict: Verdict
    run_id: str
    folder: Path | None
    record: WalkForwardRecord
    final_search: WindowSearch
    fold_searches: Sequence[WindowSearch]
    seed: int
    folds: int | WalkForward
    permutations: int
    _design: Design
    _full_history: MarketHistory
    _ledger: Ledger | None
    _other_trial_count: int
    opened_holdout: Run | Runs | None = field(default=None, init=False)

    def __repr__(self) -> str:
        return f"Tuned(verdict={self.verdict!r}, data_hash={self.data_hash!r}, run_id={self.run_id!r})"

    @property
    def best_params(self) -> dict[str, Any]:
        """The parameters that the final search selected, on all bars before the holdout."""
        return dict(self.final_search.winner.params)

    @property
    def procedure(self) -> SearchProcedure:
        """The settings that every search shares, and the markets without the holdout."""
        return self.final_search.procedure

    @property
    def in_sample_score(self) -> float:
        """The objective, or the first goal, at `best_params`. It was maximised, so it is biased upward."""
        return self.final_search.winner.score

    @property
    def in_sample_sharpe(self) -> float:
        """The Sharpe ratio at `best_params`, which is biased upward too."""
        return self.final_search.winner.sharpe

    @property
    def searched(self) -> pd.DatetimeIndex:
        """The times of the bars before the holdout."""
        return self.procedure.history.index

    @property
    def data_hash(self) -> str:
        """The hash of the bars before the holdout."""
        return self.procedure.history.data_hash

    @property
    def holdout_bar_count(self) -> int:
        """The number of bars in the holdout."""
        return len(self._full_history.index) - len(self.searched)

    @property
    def unsealed_history(self) -> MarketHistory:
        """The bars before the holdout, or all bars once it has been opened."""
        return self.procedure.history if self.opened_holdout is None else self._full_history

    @property
    def in_sample(self) -> RunSegment:
        """The run of `best_params` on the bars before the holdout."""
        return self.final_search.in_sample.windows[0].segment

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial of the final search. The column "value" is the objective."""
        return self.final_search.result.trials.drop(columns=SCORE_ERROR, errors="ignore")

    @property
    def pareto(self) -> pd.DataFrame:
        """The rows of `trials` that meet the limits and are not dominated by another such row."""
        return self.trials.loc[self.final_search.result.pareto.index]

    @cached_property
    def walk_forward(self) -> pd.DataFrame:
        """A row for each fold: its dates, its parameters, and their results in and out of sample."""
        rows = []
        for search, fold in zip(self.fold_searches, self.record.folds, strict=True):
            (train,), test, (params, score, sharpe, is_usable) = search.train, fold.rows, search.winner
            dates = self.searched[[train[0], train[-1], test[0], test[-1]]]
            metrics = fold.sharpe, fold.total_return, fold.buy_and_hold, fold.trade_count
            rows.append([*dates, *params.values(), score, sharpe, *metrics, is_usable])
        columns = [*FOLD_COLUMNS[:4], *self.best_params, *FOLD_COLUMNS[4:]]
        table = pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="fold"), columns, dtype=object)
        # In a column of numbers or text, pandas would convert an option that is None to NaN.
        return table.apply(lambda x: x if any(value is None for value in x) else x.infer_objects())

    @cached_property
    def returns(self) -> pd.DataFrame:
        """The joined out-of-sample returns, in the columns "strategy" and "market".

        Once the strategy has lost all its equity, its returns are zero.
        """
        columns = {"strategy": self.record.returns, "market": self.record.market_returns}
        return pd.DataFrame(columns, self.searched[self.record.rows])

    @cached_property
    def trades(self) -> pd.DataFrame:
        """The out-of-sample trades, as `Run.trades` with a column "fold". Each fold has the initial cash."""
        return self.record.trades.copy()

    @cached_property
    def checks(self) -> diagnostics.Checks:
        """The deflated Sharpe ratio and other diagnostics, none of which affects the verdict."""
        searches = [self.final_search, *self.fold_searches]
        return diagnostics.compute_checks(searches, self.record, self._other_trial_count)

    @cached_property
    def overfitting(self) -> float:
        """The probability that the best set of the design on half the bars is below median on the rest."""
        return diagnostics.estimate_overfitting(self._design.net_returns)

    @cached_property
    def learning_curve(self) -> pd.DataFrame:
        """By trial, the Sharpe ratio of the best trial so far, in and out of sample, averaged over folds."""
        return diagnostics.compute_learning_curve(self.fold_searches, self.record)

    def cpcv(
        self,
        groups: int = 6,
        tested: int = 2,
        *,
        purge: int = 0,
        embargo: int = 0,
        executor: Executor | None = None,
    ) -> pd.DataFrame:
        """Return a row of metrics for each path of combinatorial purged cross-validation.

        Each split takes a new search. The arguments are those of `CombinatorialPurged` and of `tune`.
        """
        splitter = CombinatorialPurged(groups, tested, purge=purge, embargo=embargo)
        return diagnostics.run_cross_validation(self.procedure, splitter, self.seed, executor)

    def seed_spread(self, seeds: int = 5) -> dict[str, float]:
        """Repeat the final search with `seeds` other seeds, and return the spread as `checks.fold_spread`."""
        check_integer("seeds", seeds, 1)
        repeats = run_searches(self.procedure, [self.final_search.train] * seeds, [self.seed, 2])
        param_sets = [x.winner.params for x in (self.final_search, *repeats) if x.winner.is_usable]
        return diagnostics.compute_spread(self.procedure.problem.space, param_sets)

    def save(self, path: str | Path) -> None:
        """Write `best_params`, the costs and the hash of the prices to `path`, for `backtest.replay`."""
        write_winner(serialize_winner(self.final_search), path)

    def open_holdout(self) -> Any:
        """Run `best_params` on the holdout, and return the `Run`, or `Runs` for a dict of markets.

        Only the first opening is an unbiased test. The result's `seen_by` lists the sweeps of this
        process and the runs in the ledger that had already seen any of these bars.
        """
        history, start, params = self._full_history, len(self.searched), self.best_params
        if not self.holdout_bar_count:
            raise ValueError("open_holdout requires holdout > 0, got holdout=0; tune again with holdout=0.2")
        # New backtesters trace the strategy again, and so reveal any change to it.
        current = record_runs(history.truncate(start).backtesters, params).metrics
        if not np.allclose(list(self.in_sample.result.metrics.values()), list(current.values()), rtol=1e-6):
            raise ValueError(
                "the strategy or its bars have changed since tune was called, so best_params no longer "
                "reproduce their in-sample metrics; revert the change, or call tune again"
            )
        check_look_ahead(history.backtesters, ParameterSets.create_from_params(params))
        run = history.run_window(history.rows[start:], params)
        seen_by = record_opening(self.run_id, history.index[start].timestamp(), history.markets, self._ledger)
        run = replace(run, seen_by=seen_by)
        vars(self)["opened_holdout"] = self.opened_holdout or run
        return run
