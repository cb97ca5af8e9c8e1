"""Compiled nearest-neighbor search, and regression of each point on its neighbors."""

from typing import Any, NamedTuple

import numpy as np

from vacua.backends.cpu.blocks import (
    BLOCK_ROWS,
    GramCache,
    evaluate_kernel,
    for_tile_vectors,
    get_row_block,
)
from vacua.backends.cpu.jit import JitFunction
from vacua.backends.cpu.tracing import (
    Array,
    Lanes,
    Value,
    Variable,
    for_lanes,
    for_range,
    get_vector_width,
    if_then,
    maximum,
    minimum,
    where,
    while_loop,
    while_positive,
    zeros,
)
from vacua.backends.packing import TILE_SIZE, PackedKernel

_COLUMN_BLOCK = 2  # columns of the covariance whose inner products are accumulated together


def _replace_heap_root(scores: Array, indices: Array, score: Value, index: Value) -> None:
    """Replace the root of the min-heap (`scores`, `indices`) by `score` and `index`."""
    position = Variable(0)
    child = Variable(0)
    last = scores.shape[0] - 1

    def has_smaller_child() -> Value:
        left = minimum(2 * position + 1, last)
        right = minimum(2 * position + 2, last)
        child.set_value(where(scores[right] < scores[left], right, left))
        return (2 * position < last) & (scores[child] < score)

    for _ in while_loop(has_smaller_child):
        scores[position] = scores[child]
        indices[position] = indices[child]
        position.set_value(child)
    scores[position] = score
    indices[position] = index


@JitFunction
def search_neighbors(
    rows: Array,
    tiles: Array,
    point_count: Value,
    kernel: PackedKernel,
    diagonal_offset: Value,
    cache: Array,
    scores: Array,
    indices: Array,
) -> None:
    """For each row i, find the points j < diagonal_offset + i with the largest kernel values.

    scores[i] and indices[i] form a min-heap, and must start as −∞ and −1. The kernel values against
    the first tiles are written in full to `cache`.
    """
    scratch = Array.allocate_scratch(rows.dtype, BLOCK_ROWS, TILE_SIZE)
    row_count = rows.shape[0]
    for t in for_range(tiles.shape[0]):
        tile_start = t * TILE_SIZE
        for i in for_range(0, row_count, BLOCK_ROWS):
            row_block = get_row_block(rows, i)
            block_stop = minimum(point_count, diagonal_offset + i + BLOCK_ROWS) - tile_start
            gram_cache = GramCache(cache, t, i, scratch, kernel)
            for j in for_tile_vectors(
                where(gram_cache.is_cached, TILE_SIZE, block_stop), rows.dtype
            ):
                for q, value in enumerate(evaluate_kernel(row_block, tiles[t], j, kernel)):
                    gram_cache.values[q, j] = value
            with if_then(gram_cache.is_cached):
                gram_cache.store_block()

            for row in for_range(i, minimum(i + BLOCK_ROWS, row_count)):
                values = gram_cache.values[row - i]
                heap = scores[row]
                row_stop = minimum(point_count, diagonal_offset + row) - tile_start
                for j in for_tile_vectors(row_stop, rows.dtype):
                    is_candidate = (values[j] > heap[0]) & j.is_before(row_stop)
                    candidates = Variable(is_candidate.to_bitmask())
                    for _ in while_positive(candidates):
                        k = j.start + candidates.count_trailing_zeros()
                        candidates.set_value(candidates & (candidates - 1))
                        with if_then(values[k] > heap[0]):
                            _replace_heap_root(heap, indices[row], values[k], tile_start + k)


def _regress_last_variable(covariance: Array, last: Value, noise: Array, weights: Array) -> Value:
    """Regress variable `last` on those before it, and return its conditional variance.

    Gaussian elimination overwrites the upper triangle of `covariance`. A conditional variance can
    fall below the variable's own `noise` only by rounding, so it is clipped there.
    """
    vector_width = get_vector_width(np.float64)
    for k in for_range(last + 1):
        pivot = maximum(covariance[k, k], noise[k])
        covariance[k, k] = pivot
        inverse_pivot = 1 / pivot
        for i in for_range(k + 1, last + 1):
            multiplier = covariance[k, i] * inverse_pivot
            for j in for_range(i // vector_width * vector_width, last + 1, vector_width):
                columns = Lanes(j, vector_width)
                covariance[i, columns] -= multiplier * covariance[k, columns]
    for i in for_range(last - 1, -1, -1):
        weight = covariance[i, last] / covariance[i, i]
        weights[i] = weight
        for k in for_range(i):
            covariance[k, last] -= weight * covariance[k, i]
    return covariance[last, last]


class RegressionPoints(NamedTuple):
    """Points as `rows`, (n, D), with their low-rank `factors`, (n, m), and `noise`, (n,)."""

    rows: Any
    factors: Any
    noise: Any


class RegressionWorkspace(NamedTuple):
    """Buffers for one point and its neighbors, which start as zeros and are padded to full vectors.

    Attributes:
        rows: (size, D).
        tile: (D, size), the transpose of `rows`.
        factors: (size + 1, padded m).
        covariance: float64, (size, size + 2).
    """

    rows: Any
    tile: Any
    factors: Any
    covariance: Any


def _fill_covariance(workspace: RegressionWorkspace, kernel: PackedKernel, size: Value) -> None:
    """Set the upper triangle of the covariance to k − factor·factor′, for the first `size` rows."""
    covariance = workspace.covariance
    factors = workspace.factors
    dtype = workspace.tile.dtype
    vector_width = get_vector_width(dtype)
    for i in for_range(0, size, BLOCK_ROWS):
        for columns in for_tile_vectors(size, dtype, i):
            row_block = get_row_block(workspace.rows, i)
            for q, value in enumerate(evaluate_kernel(row_block, workspace.tile, columns, kernel)):
                covariance[i + q, columns] = value
        for j in for_range(i, size, _COLUMN_BLOCK):
            sums = {entry: zeros(dtype) for entry in np.ndindex(BLOCK_ROWS, _COLUMN_BLOCK)}
            for k in for_range(0, factors.shape[1], vector_width):
                lanes = Lanes(k, vector_width)
                column_factors = [factors[j + s, lanes] for s in range(_COLUMN_BLOCK)]
                for (q, s), total in sums.items():
                    total += factors[i + q, lanes] * column_factors[s]
            for (q, s), total in sums.items():
                covariance[i + q, j + s] -= total.sum()


@JitFunction
def regress_on_neighbors(
    queries: RegressionPoints,
    references: RegressionPoints,
    kernel: PackedKernel,
    neighbors: Array,
    workspace: RegressionWorkspace,
    weights: Array,
    variances: Array,
) -> None:
    """Regress each query on its `neighbors`, under the covariance k − factor·factor′ + noise.

    `neighbors` and `weights` are (query count, neighbor count). An index of −1 is skipped.
    """
    local_noise = Array.allocate_scratch(np.float64, TILE_SIZE)
    local_weights = Array.allocate_scratch(np.float64, TILE_SIZE)
    slots = Array.allocate_scratch(np.int64, TILE_SIZE)  # each local point's column in `neighbors`
    neighbor_count = neighbors.shape[1]
    for i in for_range(neighbors.shape[0]):
        # Gather the neighbors into the workspace, and the query after them.
        last = Variable(-1)
        for slot in for_range(neighbor_count + 1):
            is_query = slot == neighbor_count
            j = Variable(i)
            with if_then(~is_query):
                j.set_value(neighbors[i, slot])
            with if_then(j >= 0):
                last += 1
                point = references.rows[j].replace_if(is_query, queries.rows[j])
                factor = references.factors[j].replace_if(is_query, queries.factors[j])
                slots[last] = slot
                local_noise[last] = references.noise.replace_if(is_query, queries.noise)[j]
                for k in for_range(point.shape[0]):
                    feature = point[k]
                    workspace.rows[last, k] = feature
                    workspace.tile[k, last] = feature
                for lanes in for_lanes(factor.shape[0], workspace.tile.dtype):
                    # The store is unmasked, so it zeroes the padding.
                    workspace.factors[last, Lanes(lanes.start, lanes.size)] = factor[lanes]

        _fill_covariance(workspace, kernel, last + 1)
        for p in for_range(last + 1):
            workspace.covariance[p, p] += local_noise[p]
        variances[i] = _regress_last_variable(
            workspace.covariance, last, local_noise, local_weights
        )
        for p in for_range(last):
            weights[i, slots[p]] = local_weights[p]
