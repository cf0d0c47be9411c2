"""Tune a small network with BOHB. Most settings get one epoch, and the best train on from there."""

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import jaxbo
from jaxbo import Choice, Float

images, labels = load_digits(return_X_y=True)
train_x, held_x, train_y, held_y = train_test_split(images / 16, labels, random_state=0)

space = {
    "learning_rate_init": Float(1e-4, 0.3, log=True),
    "alpha": Float(1e-6, 1, log=True),
    "hidden_layer_sizes": Choice([(16,), (64,), (32, 32)]),
}
checkpoints: dict[int, tuple[MLPClassifier, int]] = {}


def compute_validation_loss(params: dict, epochs: int, trial: jaxbo.Trial) -> float:
    if trial.parent in checkpoints:
        model, trained = checkpoints.pop(trial.parent)
    else:
        model, trained = MLPClassifier(**params, random_state=0), 0
    for _ in range(epochs - trained):
        model.partial_fit(train_x, train_y, classes=range(10))
    checkpoints[trial.number] = model, epochs
    return log_loss(held_y, model.predict_proba(held_x))


if __name__ == "__main__":
    jaxbo.enable_cache()
    sampler = jaxbo.Hyperband(jaxbo.TPE(), min_budget=1, max_budget=9)
    result = jaxbo.minimize(compute_validation_loss, space, sampler=sampler, trials=44)
    print(result)
    print(result.trials.groupby("budget").value.agg(["count", "min"]))
