"""The plateau choice against the best trial of the same search, by the Sharpe ratio on fresh data."""

import pandas as pd

import backtest
from backtest.strategies import sma_cross
from benchmarks.markets import BARS, CROSS, make_market, map_markets, tune_strategy
from benchmarks.table import print_table
from jaxbo import Float

MARKETS, FEE = 100, 0.001
STOPS = {"stop_loss": Float(0.02, 0.5, log=True), "take_profit": Float(0.05, 3.0, log=True)}
KINDS = {
    "Weak edge, 2 parameters": (0.10, CROSS),
    "Strong edge, 2 parameters": (0.17, CROSS),
    "Strong edge, 4 parameters": (0.17, CROSS | STOPS),
}


def trade_cross(bars, p):
    """`sma_cross`, whose targets here reach gains of 300%."""
    orders = sma_cross(bars, p)
    return orders._replace(take_profit=backtest.Unchecked(p.get("take_profit")))


def evaluate_market(kind: str, seed: int) -> dict:
    edge, space = KINDS[kind]
    search = tune_strategy(
        trade_cross, make_market(seed, edge=edge), space, FEE, folds=1, seed=seed, choose="best"
    ).final_search
    test_markets = {str(n): make_market(1000 * seed + n, BARS, edge=edge) for n in range(10)}
    sets = pd.DataFrame([search.winner.params, search.find_plateau()])
    best, plateau = backtest.sweep(
        trade_cross, test_markets, sets, costs=backtest.Costs(FEE), metrics="sharpe"
    ).sharpe
    return {"best": best, "plateau": plateau}


def format_row(kind: str, group: pd.DataFrame) -> list[str]:
    gain = group.plateau - group.best
    return [
        kind,
        f"{group.best.mean():.3f}",
        f"{group.plateau.mean():.3f}",
        f"{gain.mean():+.3f} ± {gain.sem():.3f}",
    ]


if __name__ == "__main__":
    results = map_markets(evaluate_market, list(KINDS), MARKETS, "plateau")
    rows = [*(format_row(*each) for each in results.groupby(level=0, sort=False)), format_row("All", results)]
    print_table([f"{MARKETS} markets of", "Best trial", "Plateau", "Difference ± standard error"], rows)
