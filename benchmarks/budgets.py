"""Hyperband and BOHB against random search, for equal numbers of epochs over paired seeds.

The model is a network with one hidden layer on scikit-learn's digits, scored by its validation log loss
after the full number of epochs. A promoted trial trains on from its parent, and pays for the added epochs.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import wilcoxon
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxbo
from benchmarks.table import print_table
from jaxbo import Float

SEEDS = range(30)
EPOCHS, EPOCH_BUDGETS = 27, (15 * 27, 30 * 27)
HIDDEN, BATCH = 32, 100
SPACE = {
    "rate": Float(1e-4, 10, log=True),
    "friction": Float(0.01, 1, log=True),
    "decay": Float(1e-7, 1, log=True),
    "scale": Float(1e-3, 10, log=True),
    "smoothing": Float(1e-4, 0.5, log=True),
}
SAMPLERS = {
    "Random": jaxbo.Random(),
    "Hyperband": jaxbo.Hyperband(max_budget=EPOCHS),
    "BOHB": jaxbo.Hyperband(jaxbo.TPE(), max_budget=EPOCHS),
}

_images, _labels = load_digits(return_X_y=True)
TRAIN_X, TEST_X, TRAIN_Y, TEST_Y = train_test_split(
    _images / 8 - 0.6, np.eye(10)[_labels], train_size=1000, random_state=0
)


def compute_log_loss(weights: list, images: Any, targets: Any) -> jax.Array:
    logits = jax.nn.relu(images @ weights[0] + weights[1]) @ weights[2] + weights[3]
    return -jnp.mean(jnp.sum(targets * jax.nn.log_softmax(logits), axis=1))


def initialize_model(scale: float) -> tuple[list, list]:
    """Return the initial weights and their velocities."""
    normal = np.random.default_rng(0).normal
    first, second = normal(0, scale / 8, (64, HIDDEN)), normal(0, scale / HIDDEN**0.5, (HIDDEN, 10))
    weights = [first, np.zeros(HIDDEN), second, np.zeros(10)]
    return weights, [*map(np.zeros_like, weights)]


@jax.jit
def train_model(model: tuple, p: dict, epochs: int) -> tuple[tuple, jax.Array]:
    def update_weights(model: tuple, batch: tuple) -> tuple[tuple, None]:
        weights, velocities = model
        gradients = jax.grad(compute_log_loss)(weights, *batch)
        velocities = jax.tree.map(
            lambda v, g, w: (1 - p["friction"]) * v - p["rate"] * (g + p["decay"] * w),
            velocities,
            gradients,
            weights,
        )
        return (jax.tree.map(jnp.add, weights, velocities), velocities), None

    targets = jnp.asarray(TRAIN_Y) * (1 - p["smoothing"]) + p["smoothing"] / 10
    batches = TRAIN_X.reshape(-1, BATCH, 64), targets.reshape(-1, BATCH, 10)
    model = jax.lax.fori_loop(
        0, epochs, lambda _, model: jax.lax.scan(update_weights, model, batches)[0], model
    )
    return model, compute_log_loss(model[0], TEST_X, TEST_Y)


def compute_best_losses(name: str, seed: int) -> list[float]:
    """Return the best loss of a fully trained model within each of `EPOCH_BUDGETS`."""
    study = jaxbo.Study(jaxbo.Problem(SPACE, minimize="loss"), sampler=SAMPLERS[name], seed=seed)
    saved, finished, spent = {}, [], 0
    while spent < max(EPOCH_BUDGETS):
        trial = study.ask()
        budget = trial.budget or EPOCHS
        model, trained_epochs = (
            (initialize_model(trial.params["scale"]), 0) if trial.parent is None else saved[trial.parent]
        )
        model, loss = train_model(model, trial.params, budget - trained_epochs)
        study.tell(trial, loss)
        saved[trial.number], spent = (model, budget), spent + budget - trained_epochs
        if budget == EPOCHS and np.isfinite(loss):
            finished.append((spent, float(loss)))
    return [
        min((loss for epochs, loss in finished if epochs <= epoch_budget), default=np.inf)
        for epoch_budget in EPOCH_BUDGETS
    ]


def generate_rows() -> Iterator[list[str]]:
    losses = {name: np.array([compute_best_losses(name, seed) for seed in SEEDS]).T for name in SAMPLERS}
    for index, epoch_budget in enumerate(EPOCH_BUDGETS):
        random = losses["Random"][index]
        for name in ("Hyperband", "BOHB"):
            sampler_losses = losses[name][index]
            better = wilcoxon(np.log(sampler_losses / random), alternative="less").pvalue
            medians = [f"{np.median(values):.4f}" for values in (sampler_losses, random)]
            yield [
                str(epoch_budget),
                name,
                *medians,
                f"{np.sum(sampler_losses < random)} of {len(SEEDS)}",
                f"{better:.1g}",
            ]


if __name__ == "__main__":
    print_table(
        ["Epochs in all", "Sampler", "Median loss", "Random's", "Wins", "p (it is better)"], generate_rows()
    )
