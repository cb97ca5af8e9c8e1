"""Sums over pairs of rows that no single backend product covers, in O(n) memory."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from vacua import backends
from vacua.backends import Points
from vacua.backends.threads import compute_chunk_ranges

# Maps a slice of row indices to those rows of an array that is never stored whole.
type RowBlockFunction = Callable[[slice], np.ndarray]

_BLOCK_ENTRIES = 2**17  # entries of a pairwise matrix that each thread holds at once
_MIN_BLOCK_ROWS = 8


def map_row_blocks(function: RowBlockFunction, row_count: int, column_count: int) -> np.ndarray:
    """Apply `function` to consecutive blocks of rows in parallel, and concatenate the results.

    Args:
        function: Maps a slice of row indices to an array.
        row_count: The total number of rows. If it is 0, `function` gets one empty slice.
        column_count: The entries per row that `function` allocates, which sets the block size.
    """
    block_size = max(_BLOCK_ENTRIES // max(column_count, 1), _MIN_BLOCK_ROWS)
    ranges = compute_chunk_ranges(row_count, block_size) or [(0, 0)]
    blocks = [slice(start, stop) for start, stop in ranges]
    return np.concatenate(backends.parallel_map(function, blocks))


def compute_bilinear_form(
    compute_block: RowBlockFunction,
    left: np.ndarray | sparse.csr_array,
    right: np.ndarray | sparse.csr_array,
) -> np.ndarray:
    """Return leftᵀ W right, without storing W.

    Args:
        compute_block: Maps a slice to those rows of W, which has shape (n, m).
        left: Shape (n,) or (n, k).
        right: Shape (m,) or (m, l).
    """
    product = map_row_blocks(
        lambda rows: compute_block(rows) @ right, left.shape[0], right.shape[0]
    )
    return left.T @ product


def compute_mean_squared_kernel(points: Points, weights: np.ndarray) -> float:
    """Return Σ_ij weights_i weights_j 𝒦²_ij over n `points`, for `weights` of shape (n,)."""

    def compute_block(rows: slice) -> np.ndarray:
        return backends.compute_gram(points[rows], points) ** 2

    return float(compute_bilinear_form(compute_block, weights, weights))


def compute_pair_moment(
    points: Points, X: np.ndarray, weights: RowBlockFunction, order: int = 1
) -> np.ndarray:
    """Return Σ_ij W_ij 𝒦^(order)_ij (x_i − x_j)(x_i − x_j)ᵀ, of shape (d, d).

    Args:
        points: The n transformed points, at whose squared distances 𝒦 is differentiated.
        X: The rows x_i, of shape (n, d).
        weights: Maps a slice to those rows of the symmetric (n, n) matrix W.
        order: The order of the derivative of 𝒦.
    """
    coordinates = Points(points.terms, [X])
    with backends.limit_blas_threads():
        (gradients,) = backends.compute_feature_gradients(
            points, points, weights, (coordinates, coordinates), order
        )
        half_moment = backends.to_host(gradients).T @ X
    return half_moment + half_moment.T
