"""Tune a scikit-learn pipeline on purged splits, and backtest its predictions. It needs scikit-learn.

The look-ahead check finds only a gross leak in a supplied column. So each prediction here comes from a model
that was both tuned and fitted on earlier bars alone.
"""

import jax.numpy as jnp
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import backtest
import jaxbo

HORIZON = 5
LOOKBACKS = (2, 5, 10, 20, 40, 80)
space = {"ridge__alpha": jaxbo.Float(1, 1e5, log=True), "pca__n_components": jaxbo.Int(1, len(LOOKBACKS))}


def build_pipeline(params: dict) -> Pipeline:
    return make_pipeline(StandardScaler(), PCA(), Ridge()).set_params(**params)


def tune_model(features: pd.DataFrame, target: pd.Series) -> Pipeline:
    splits = backtest.CombinatorialPurged(3, 1, purge=HORIZON + 1, embargo=max(LOOKBACKS))

    def compute_error(params: dict) -> float:
        scores = cross_val_score(
            build_pipeline(params), features, target, cv=splits, scoring="neg_mean_squared_error"
        )
        return -scores.mean()

    return build_pipeline(jaxbo.minimize(compute_error, space, trials=14).recommended).fit(features, target)


def predict_returns(bars: pd.DataFrame) -> pd.Series:
    features = pd.DataFrame({f"{n} bars": bars.close.pct_change(n) for n in LOOKBACKS}).dropna()
    # What a decision at this close can earn: it is filled at the next open.
    target = (bars.open.shift(-1 - HORIZON) / bars.open.shift(-1) - 1).loc[features.index]
    parts = []
    # The purge drops the training rows whose target reaches into the test window.
    for train, test in backtest.WalkForward(3, purge=HORIZON + 1).split(features):
        model = tune_model(features.iloc[train], target.iloc[train])
        parts.append(pd.Series(model.predict(features.iloc[test]), features.index[test]))
    return pd.concat(parts)


def follow_forecast(bars, p):
    return jnp.sign(bars["prediction"])


if __name__ == "__main__":
    bars = backtest.synthetic_bars(edge=0.17)
    run = backtest.run(
        follow_forecast, bars.assign(prediction=predict_returns(bars)).dropna(), costs=backtest.Costs(0.001)
    )
    print(
        {name: round(run.metrics[name], 2) for name in ("sharpe", "sharpe_error", "max_drawdown", "trades")}
    )
