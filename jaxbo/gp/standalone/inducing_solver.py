"""The scalable solver: it splits a table into spatial blocks, and runs the functions of `inducing` over them.

The factors of a block are recomputed whenever they are needed, so only the table itself grows with the rows.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbo.gp.model import Model
from jaxbo.gp.standalone import inducing
from jaxbo.gp.standalone.inducing import Basis, DerivativeSums, FeaturePosterior, Statistics
from jaxbo.gp.standalone.programs import Program, describe_array, limit_blas_threads, run_program
from jaxbo.gp.standalone.solver import Evaluation, FitSummary, Table, pad_indices
from jaxbo.runtime.devices import Device

INDUCING_COUNT = 1024
BLOCK_SIZE = 512
# Multiply-adds in `evaluate_likelihood`.
OPERATIONS_PER_ROW = 6 * INDUCING_COUNT * (INDUCING_COUNT + BLOCK_SIZE) + 3 * BLOCK_SIZE**2
GROUP_SIZES = {"gpu": 16}  # Blocks in one call. A GPU factors them in parallel; a CPU takes one at a time.
_PREDICTION_BATCH_SIZE = 64  # Points of each block in one call.
_DIRECTION_SAMPLE_SIZE = 256


class Partition(NamedTuple):
    """A binary tree of hyperplanes that assigns every point to one of `len(thresholds)` blocks.

    The node that holds blocks `first` to `stop - 1` is stored at index `(first + stop) // 2`. Points whose
    projection on its direction exceeds its threshold go to the blocks from that index up.
    """

    directions: np.ndarray
    thresholds: np.ndarray
    block_rows: np.ndarray  # The indices of each block's training rows, padded with -1.

    def locate_blocks(self, points: np.ndarray) -> np.ndarray:
        """Return the block index of each row of `points`."""
        first, stop = np.zeros(len(points), int), np.full(len(points), len(self.thresholds))
        while (stop - first > 1).any():
            middle = (first + stop) // 2
            is_above = np.einsum("nd,nd->n", points, self.directions[middle]) > self.thresholds[middle]
            first, stop = np.where(is_above, middle, first), np.where(is_above, stop, middle)
        return first


def build_partition(points: np.ndarray, scales: np.ndarray, block_size: int) -> Partition:
    """Split `points` into compact blocks of nearly equal size, along principal axes of `points * scales`."""
    block_count = math.ceil(len(points) / block_size)
    directions, thresholds = np.zeros((block_count, points.shape[1])), np.zeros(block_count)
    block_rows = np.full((block_count, block_size), -1)

    def split_rows(rows: np.ndarray, first: int, stop: int) -> None:
        if stop - first == 1:
            block_rows[first, : len(rows)] = rows
            return
        members, middle = points.take(rows, axis=0), (first + stop) // 2
        sample = members[:: max(1, len(rows) // _DIRECTION_SAMPLE_SIZE)] * scales
        directions[middle] = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][0] * scales
        projections = np.einsum("nd,d->n", members, directions[middle])
        lower_count = len(rows) * (middle - first) // (stop - first)
        lower, upper = np.split(np.argpartition(projections, lower_count), [lower_count])
        thresholds[middle] = (projections[lower].max() + projections[upper[0]]) / 2
        split_rows(rows[lower], first, middle)
        split_rows(rows[upper], middle, stop)

    split_rows(np.arange(len(points)), 0, block_count)
    return Partition(directions, thresholds, block_rows)


class BlockedTable(NamedTuple):
    """A table with its blocks and inducing points, which stay fixed while the hyperparameters change."""

    table: Table
    partition: Partition
    inducing_points: np.ndarray

    @classmethod
    def create_from_table(cls, table: Table, scales: np.ndarray) -> "BlockedTable":
        """Return blocks that are compact in the inputs times `scales`, and random rows as inducing points."""
        inducing_rows = np.random.default_rng(0).choice(len(table.points), INDUCING_COUNT, replace=False)
        return cls(table, build_partition(table.points, scales, BLOCK_SIZE), table.points[inducing_rows])


class InducingPrograms:
    """The solver's programs for one device, which start compiling when this is created.

    No shape depends on the number of rows, so tables of every size share them.
    """

    def __init__(self, model: Model, device: Device) -> None:
        self._model, self._group_size = model, GROUP_SIZES.get(device.platform, 1)
        m, p, d = INDUCING_COUNT, len(model.build_prior().start), model.input_count
        table = Table(np.zeros((1, d)), np.zeros(1), np.zeros(1))
        group = table.select_rows(np.zeros((self._group_size, BLOCK_SIZE), int))
        statistics = Statistics(describe_array(m + 2, m + 2), describe_array())
        sums = DerivativeSums(*(describe_array(*shape) for shape in [(p,), (m, m), (p, p), (p, m), (p, m)]))
        batches = describe_array(self._group_size, _PREDICTION_BATCH_SIZE, d)

        def compile_program(function: Callable, *arguments: Any) -> Program:
            return Program(function, model, device, *arguments)

        self._build_basis = compile_program(inducing.build_basis, describe_array(p), describe_array(m, d))
        basis, slopes = self._build_basis.output_types
        self._factor_blocks = compile_program(inducing.factor_blocks, basis, group)
        self._solve_weights = compile_program(inducing.solve_weights, statistics)
        factors, posterior = self._factor_blocks.output_types, self._solve_weights.output_types
        context = basis, slopes, posterior
        self._add_derivatives = compile_program(inducing.add_derivatives, sums, *context, factors)
        self._add_statistics = compile_program(inducing.add_statistics, statistics, factors)
        self._finish_derivatives = compile_program(inducing.finish_derivatives, sums, *context)
        self.predict_blocks = compile_program(inducing.predict_blocks, basis, posterior, factors, batches)

    def factor_groups(self, basis: Basis, blocks: BlockedTable, indices: np.ndarray) -> Iterator[tuple]:
        """Yield groups of the block `indices`, the last one padded with -1, and their `BlockFactor`."""
        for group in pad_indices(indices, self._group_size).reshape(-1, self._group_size):
            rows = np.where(group[:, None] >= 0, blocks.partition.block_rows[group], -1)
            yield group, self._factor_blocks(basis, blocks.table.select_rows(rows))

    def evaluate_likelihood(self, blocks: BlockedTable, hyperparameters: np.ndarray) -> Evaluation:
        """Condition on `blocks` in one pass and differentiate in a second. A failure gives NaN."""
        basis, slopes = self._build_basis(hyperparameters, blocks.inducing_points)

        def sum_groups(add_group: Program, *context: Any) -> Any:
            total = jax.tree.map(lambda leaf: np.zeros(leaf.shape), add_group.output_types)
            for _, factors in self.factor_groups(basis, blocks, np.arange(len(blocks.partition.block_rows))):
                # Waiting for the previous group keeps the factors of only two groups in memory.
                total = add_group(jax.block_until_ready(total), *context, factors)
            return total

        posterior = self._solve_weights(sum_groups(self._add_statistics))
        summary = FitSummary(basis.hyperparameters, posterior.mean, posterior.log_likelihood)
        solver = InducingSolver(self._model, summary, blocks, basis, posterior)
        if not np.isfinite(np.asarray(posterior.log_likelihood)):
            undefined: Any = np.full_like(hyperparameters, np.nan)
            return Evaluation(summary, undefined, undefined[:, None], solver)
        context = basis, slopes, posterior
        derivatives = self._finish_derivatives(sum_groups(self._add_derivatives, *context), *context)
        gradient, hessian = jax.device_get(derivatives)
        # Rounding can leave the Hessian slightly indefinite.
        eigenvalues, eigenvectors = np.linalg.eigh(np.where(np.isfinite(hessian), hessian, 0.0))
        return Evaluation(summary, gradient, eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0)), solver)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class InducingSolver:
    """A `Solver` whose time and memory are linear in the number of rows."""

    model: Model = field(metadata={"static": True})
    summary: FitSummary
    blocks: BlockedTable
    basis: Basis
    posterior: FeaturePosterior

    def _predict_fields(self, points: np.ndarray, device: Device, field_count: int) -> list[np.ndarray]:
        """Return the first `field_count` fields of `BlockPrediction`, with a row for each of `points`."""
        programs, partition = InducingPrograms(self.model, device), self.blocks.partition
        basis, posterior = jax.device_put((self.basis, self.posterior), device)
        blocks = partition.locate_blocks(points)
        order = np.argsort(blocks, kind="stable")
        bounds = np.searchsorted(blocks[order], np.arange(len(partition.block_rows) + 1))
        output_types = programs.predict_blocks.output_types[:field_count]
        results = [np.empty((len(points), *output.shape[2:])) for output in output_types]
        for group, factors in programs.factor_groups(basis, self.blocks, np.unique(blocks)):
            counts = np.diff(bounds)[group] * (group >= 0)
            for first in range(0, counts.max(), _PREDICTION_BATCH_SIZE):
                offsets = first + np.arange(_PREDICTION_BATCH_SIZE)
                is_real = offsets < counts[:, None]
                indices = order[(bounds[group, None] + offsets) * is_real]
                prediction = programs.predict_blocks(basis, posterior, factors, points[indices])
                for result, output in zip(results, prediction, strict=False):
                    result[indices[is_real]] = np.asarray(output)[is_real]
        return results

    def predict_moments(self, points: np.ndarray, device: Device) -> np.ndarray:
        with limit_blas_threads(device):
            return np.stack(self._predict_fields(points, device, field_count=2))

    def draw_samples(self, points: np.ndarray, normals: np.ndarray, device: Device) -> np.ndarray:
        prediction = self._predict_fields(points, device, field_count=4)
        blocks = self.blocks.partition.locate_blocks(points)
        arguments = np.asarray(self.summary.hyperparameters), points, blocks, prediction, normals
        return run_program(inducing.draw_samples, self.model, device, *arguments)
