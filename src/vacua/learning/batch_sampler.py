"""Sampling the row indices of training batches.

A uniformly random batch carries information about the coarsest length scale only, because none of
its rows has a near neighbor in it. Part of each batch therefore consists of neighbor groups: a
random anchor row with its nearest neighbors under the current kernel.
"""

import math

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.learning.config import BatchComposition


def _count_neighbor_rows(composition: BatchComposition, batch_size: int) -> int:
    """Return the number of rows of a batch that are in neighbor groups, in whole groups."""
    group_size = composition.neighbor_group_size
    return int(batch_size * composition.neighbor_fraction) // group_size * group_size


def compute_residual_weights(composition: BatchComposition, batch_size: int) -> np.ndarray:
    """Return the residual weight at each position of a batch of this `composition`, (batch_size,).

    The leading rows, which are in neighbor groups, have weight 1. A row that is in two groups
    enters the batch once, so the groups are taken to fill 95% of their nominal positions.
    """
    in_neighbor_group = np.arange(batch_size) < 0.95 * _count_neighbor_rows(composition, batch_size)
    return np.where(in_neighbor_group, 1, composition.random_row_weight)


def draw_batches(
    row_count: int,
    points: Points | None,
    composition: BatchComposition,
    batch_size: int,
    batch_count: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Draw batches that consist of neighbor groups, followed by uniformly random rows.

    Args:
        row_count: The number of rows in the sample.
        points: The sample's features, for the neighbor search. With None, all rows are random.
        composition: The fraction of a batch that is in neighbor groups, and their size.
        batch_size: The number of rows in a batch, if the sample has that many.
        batch_count: The number of batches.
        rng: The source of randomness.

    Returns:
        `batch_count` arrays of row indices, each without duplicates.
    """
    if points is None:
        neighbor_rows = np.zeros((batch_count, 0), int)
    else:
        group_size = composition.neighbor_group_size
        group_count = batch_count * _count_neighbor_rows(composition, batch_size) // group_size
        # In a large sample the search costs more than a training step, so each group is used twice.
        reuses_groups = row_count > 8000 and batch_count > 20
        anchor_count = group_count // 2 if reuses_groups else group_count
        anchors = points[rng.integers(row_count, size=anchor_count)]
        groups = backends.find_nearest_neighbors(anchors, points, group_size)
        neighbor_rows = groups[rng.permutation(group_count) % len(groups)].reshape(batch_count, -1)

    batches = []
    for leading_rows in neighbor_rows:
        random_rows = rng.choice(row_count, min(batch_size, row_count), replace=False)
        candidates = np.concatenate([leading_rows, random_rows])
        _, first_occurrences = np.unique(candidates, return_index=True)
        batches.append(candidates[np.sort(first_occurrences)][:batch_size])
    return batches


def split_into_blocks(
    row_count: int, max_block_size: int, max_block_count: int
) -> list[np.ndarray]:
    """Split the leading rows into consecutive blocks of nearly equal size.

    Returns at most `max_block_count` arrays of at most `max_block_size` indices below `row_count`.
    """
    used_row_count = min(row_count, max_block_size * max_block_count)
    return np.array_split(np.arange(used_row_count), math.ceil(used_row_count / max_block_size))
