"""Tune XGBoost by cross-validation, telling the model how noisy each score is. It needs the dev extra."""

from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold, cross_val_score
from xgboost import XGBRegressor

import jaxbo
from jaxbo import Choice, Float, Int

space = {
    "learning_rate": Float(0.01, 0.5, log=True),
    "n_estimators": Int(10, 80, step=10),
    "subsample": Float(0.4, 1.0),
    "grow_policy": Choice(["depthwise", "lossguide"]),
    "max_depth": Int(1, 5, when={"grow_policy": "depthwise"}),
    "max_leaves": Int(2, 16, log=True, when={"grow_policy": "lossguide"}),
}
features, target = load_diabetes(return_X_y=True)


def cross_validate(params: dict) -> dict:
    model, folds = XGBRegressor(**params, n_jobs=1), KFold(3, shuffle=True, random_state=0)
    scores = cross_val_score(model, features, target, cv=folds)
    return {"r2": scores.mean(), "error": scores.std(ddof=1) / len(scores) ** 0.5}


if __name__ == "__main__":
    result = jaxbo.optimize(
        cross_validate, jaxbo.Problem(space, maximize="r2", standard_error="error"), trials=25
    )
    print(result, result.recommended, result.importances, sep="\n")
