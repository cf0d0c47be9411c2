"""Objectives that people tune: models' validation losses, and strategies' Sharpe ratios on real prices."""

import functools
import warnings
from pathlib import Path

import numpy as np

from jaxbo import Choice, Float, Int

PRICES = Path(__file__).parents[3] / "shared" / "prices"


@functools.cache
def _split_dataset(dataset: str):
    from sklearn import datasets, model_selection, preprocessing

    inputs, targets = getattr(datasets, f"load_{dataset}")(return_X_y=True)
    inputs = preprocessing.scale(inputs[:600])
    return model_selection.train_test_split(inputs, targets[:600], test_size=0.5, random_state=0)


def _compute_test_loss(model, dataset: str) -> float:
    from sklearn.metrics import log_loss

    train, test, train_targets, test_targets = _split_dataset(dataset)
    with warnings.catch_warnings(action="ignore"):
        model.fit(train, train_targets)
    if hasattr(model, "predict_proba"):
        return log_loss(test_targets, model.predict_proba(test))
    return np.sqrt(np.mean((model.predict(test) - test_targets) ** 2))


def evaluate_svr(p):
    from sklearn.svm import SVR

    return _compute_test_loss(SVR(max_iter=20_000, **p), "diabetes")


def evaluate_network(p):
    from sklearn.neural_network import MLPClassifier

    return _compute_test_loss(MLPClassifier(max_iter=8, batch_size=100, random_state=0, **p), "digits")


def evaluate_xgboost(dataset, p):
    import xgboost

    kind = xgboost.XGBRegressor if dataset == "diabetes" else xgboost.XGBClassifier
    return _compute_test_loss(kind(n_estimators=30, max_bin=32, n_jobs=1, random_state=0, **p), dataset)


SUPPORT_VECTORS = {
    "C": Float(1e-2, 1e4, log=True),
    "gamma": Float(1e-4, 10, log=True),
    "epsilon": Float(1e-2, 100, log=True),
}
NETWORK = {
    "hidden_layer_sizes": Int(4, 128, log=True),
    "learning_rate_init": Float(1e-4, 1, log=True),
    "alpha": Float(1e-6, 10, log=True),
    "beta_1": Float(0, 0.99),
    "activation": Choice(["relu", "tanh", "logistic"]),
}
TREES = {
    "learning_rate": Float(1e-2, 1, log=True),
    "max_depth": Int(1, 8),
    "min_child_weight": Float(0.1, 50, log=True),
    "subsample": Float(0.3, 1),
    "colsample_bytree": Float(0.2, 1),
    "reg_lambda": Float(1e-2, 100, log=True),
}
CROSS = {
    "fast": Int(2, 100, log=True),
    "slow": Int(10, 400, log=True),
    "stop_loss": Float(0.005, 0.2, log=True),
    "take_profit": Float(0.01, 0.5, log=True),
}
MOMENTUM = {"lookback": Int(2, 400, log=True), "threshold": Float(0.0, 1.5)}
REVERSION = {"window": Int(5, 400, log=True), "stretch": Float(0.5, 3.0)}
BREAKOUT = {"entry": Int(5, 400, log=True), "exit": Int(2, 200, log=True), "atrs": Float(1, 10, log=True)}


@functools.cache
def load_bars(name: str):
    import backtest

    return backtest.read_bars(PRICES / f"{name}.csv.gz")


def compute_negative_sharpe(strategy: str, market: str, p) -> float:
    import backtest
    from backtest import strategies

    costs = backtest.Costs(fee=0.0005)
    table = backtest.sweep(
        getattr(strategies, strategy), load_bars(market), p, costs=costs, metrics=["sharpe"]
    )
    return -np.nan_to_num(table.sharpe.item())
