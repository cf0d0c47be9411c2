"""The spatial partition. The solver's algebra is tested through `GP`, in test_training.py."""

import numpy as np
import pytest

from jaxbo.gp.standalone.inducing_solver import build_partition

POINTS = np.random.default_rng(0).random((1000, 3))


@pytest.mark.parametrize("block_size", [1000, 999, 125, 91])
def test_partition_locates_each_row_in_its_only_block(block_size):
    partition = build_partition(POINTS, np.ones(3), block_size)
    block_rows = partition.block_rows
    is_real = block_rows >= 0
    assert sorted(block_rows[is_real]) == list(range(1000))
    assert np.ptp(is_real.sum(axis=1)) <= 1
    assert (partition.locate_blocks(POINTS[block_rows[is_real]]) == np.nonzero(is_real)[0]).all()


def test_partition_does_not_split_along_input_with_zero_scale():
    block_rows = build_partition(POINTS * [1, 1e6, 1e6], np.array([1.0, 0, 0]), 100).block_rows
    assert np.ptp(POINTS[block_rows, 0], axis=1).max() < 0.15


def test_partition_accepts_identical_rows():
    partition = build_partition(np.ones((100, 2)), np.ones(2), 30)
    assert sorted(partition.block_rows[partition.block_rows >= 0]) == list(range(100))
    assert partition.locate_blocks(np.ones((1, 2)))[0] in range(4)
