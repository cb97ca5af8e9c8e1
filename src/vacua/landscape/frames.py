"""Linear coordinate frames on the span of the data, and distances between metrics in them."""

import math
from typing import NamedTuple

import numpy as np

from vacua.problem import Problem


class Frame(NamedTuple):
    """Coordinates z = rows · x on the span of the data, so that U = V · rows and V = U · dual.

    `rows` has shape (dimension, d), and `dual` has shape (d, dimension).
    """

    rows: np.ndarray
    dual: np.ndarray


def compute_column_std(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column of X, (n, d), under the probabilities `weights`.

    The result is exactly 0 for a constant column.
    """
    shifted = X - X[0]
    deviations = shifted - weights @ shifted
    return np.sqrt(weights @ deviations**2)


def invert_nonzero(values: np.ndarray) -> np.ndarray:
    """Return 1 / `values` where they are positive, and 0 elsewhere."""
    return np.divide(1, values, out=np.zeros(len(values)), where=values > 0)


def compute_whitening_frame(problem: Problem) -> Frame:
    """Return a frame in which `problem.X` has unit covariance, without its constant directions."""
    X = problem.X_centered
    weights = problem.weights
    column_std = compute_column_std(X, weights)
    inverse_std = invert_nonzero(column_std)
    standardized = np.sqrt(weights)[:, None] * (X - weights @ X) * inverse_std
    _, singular_values, axes = np.linalg.svd(standardized, full_matrices=False)
    # A large offset, such as a timestamp's, leaves rounding error in a column that is a sum of
    # other columns.
    standardized_offsets = np.abs(problem.center) * inverse_std
    rounding_error = np.finfo(float).eps * (np.abs(axes) @ standardized_offsets)
    is_varying = singular_values > 1e-12 * singular_values[0] + rounding_error
    singular_values = singular_values[is_varying, None]
    axes = axes[is_varying]
    return Frame(
        rows=axes / singular_values * inverse_std,
        dual=(axes * singular_values * column_std).T,
    )


def compute_principal_axes(U: np.ndarray, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values of U, (rank, d), in `frame`, and an orthonormal basis of `frame`.

    The first `rank` rows of the basis span the row space of U, and the others its null space.
    """
    _, singular_values, axes = np.linalg.svd(U @ frame.dual)
    return singular_values, axes


def compute_leading_signs(matrix: np.ndarray) -> np.ndarray:
    """Return the sign of the entry of largest magnitude in each row of `matrix`."""
    return np.sign(matrix[np.arange(len(matrix)), np.abs(matrix).argmax(axis=1)])


def compute_metric_distance(first_U: np.ndarray, second_U: np.ndarray, frame: Frame) -> float:
    """Return the relative Frobenius distance in `frame` between the metrics UᵀU of two maps.

    It is 0 for equal metrics, and 1 − 1/t if one is t times the other.
    """
    return compute_frame_distance(first_U @ frame.dual, second_U @ frame.dual)


def compute_frame_distance(A: np.ndarray, B: np.ndarray) -> float:
    """Return `compute_metric_distance` for maps A and B that are already in frame coordinates."""
    # ⟨AᵀA, BᵀB⟩ = |ABᵀ|², which at a low rank needs no d × d array.
    squared_norm_A = _compute_squared_norm(A @ A.T)
    squared_norm_B = _compute_squared_norm(B @ B.T)
    inner_product = _compute_squared_norm(A @ B.T)
    larger_squared_norm = max(squared_norm_A, squared_norm_B)
    if not larger_squared_norm:
        return 0.0
    squared_distance = max(squared_norm_A + squared_norm_B - 2 * inner_product, 0)
    return math.sqrt(squared_distance / larger_squared_norm)


def _compute_squared_norm(matrix: np.ndarray) -> float:
    return float(np.vdot(matrix, matrix))
