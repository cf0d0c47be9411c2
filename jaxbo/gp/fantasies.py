"""Joint draws of the function at points that are chosen one at a time, and the posterior under each draw.

These are the "fantasies" of Snoek et al. (2012), with which a batch is chosen greedily from one fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbo.gp.inference import Process, Projection, compute_jitter


class Fantasies(NamedTuple):
    """s joint draws at up to q points. A slot that is not yet filled has no effect on predictions."""

    chosen: Projection
    inverse_factor: Float[Array, "q q"]  # Of the chosen points' posterior covariance; zero in empty slots.
    normals: Float[Array, "q s"]

    @classmethod
    def create_empty(cls, process: Process, normals: Float[Array, "q s"]) -> "Fantasies":
        """Return fantasies without a point. Each column of the standard normal `normals` makes one draw."""
        size, dtype = len(normals), process.data.points.dtype
        return cls(process.allocate_projection(size), jnp.zeros((size, size), dtype), normals)

    def _condition_points(self, process: Process, points: Array) -> tuple[Array, Array, Projection, Array]:
        """Return the moments at `points`, their projection, and their loadings on `normals`."""
        mean, deviation, projection = process.project_points(points)
        loadings = process.compute_covariance(projection, self.chosen) @ self.inverse_factor
        variance = deviation * deviation
        variance = jnp.maximum(variance - jnp.sum(loadings * loadings, axis=1), 1e-6 * variance)
        return mean[:, None] + loadings @ self.normals, jnp.sqrt(variance)[:, None], projection, loadings

    def predict_moments(self, process: Process, points: Array) -> tuple[Array, Array]:
        """Return the mean at m `points` under each draw, of shape (m, s), and the deviation, (m, 1)."""
        return self._condition_points(process, points)[:2]

    def add_point(self, process: Process, slot: Array, point: Array) -> tuple["Fantasies", Array]:
        """Return the fantasies with `point` at index `slot`, and the value there of each of the s draws."""
        conditioned = self._condition_points(process, point[None])
        means, deviation, projection, loadings = jax.tree.map(lambda leaf: leaf[0], conditioned)
        jitter = compute_jitter(process.model, process.posterior.hyperparameters, point[None])
        pivot = jnp.sqrt(deviation * deviation + jitter)
        column = ((jnp.arange(len(loadings)) == slot) - self.inverse_factor @ loadings) / pivot
        chosen = jax.tree.map(lambda rows, row: rows.at[slot].set(row), self.chosen, projection)
        extended = Fantasies(chosen, self.inverse_factor.at[:, slot].set(column), self.normals)
        return extended, means + deviation * deviation / pivot * self.normals[slot]
