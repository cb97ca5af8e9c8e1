"""The normal equations of a kernel expansion that is fitted to more rows than it has centers.

Let LLᵀ be the kernel matrix of the centers. In the variables w = Lᵀα, the fit is a ridge regression
on the Nyström features F = k(rows, centers) L⁻ᵀ, with row weights W: (FᵀWF + I) w = FᵀWy.
"""

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.solvers.blocks import RowBlock
from vacua.solvers.preconditioner import Landmarks


def factorize_centers(centers: Points) -> Landmarks:
    """Return `centers` as landmarks, with a ridge that only compensates for rounding errors."""
    m = len(centers)
    eps = np.finfo(centers.dtype).eps
    return Landmarks(centers, np.full(m, eps * m / 8 * centers.variance))


def compute_normal_equations(
    landmarks: Landmarks, points: Points, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the contribution of a set of rows to the normal equations.

    Args:
        landmarks: The m centers that define the features F.
        points: The n rows.
        y: Their targets, of shape (n, k).
        weights: The diagonal of W, of shape (n,).

    Returns:
        FᵀWF, of shape (m, m), and FᵀWy, of shape (m, k).
    """
    root_weights = np.sqrt(weights)[:, None]
    features = landmarks.compute_features(points)
    features *= backends.convert_like(root_weights, features)
    weighted_y = backends.convert_like(root_weights * y, features)
    return backends.to_host(features.T @ features), backends.to_host(features.T @ weighted_y)


def factorize_normal_matrix(normal_matrix: np.ndarray, summation_dtype: np.dtype) -> np.ndarray:
    """Factorize FᵀWF + I.

    Args:
        normal_matrix: FᵀWF, of shape (m, m).
        summation_dtype: The dtype in which `normal_matrix` was accumulated.

    Returns:
        The lower Cholesky factor, in float64.
    """
    matrix = np.array(normal_matrix, float, order="C")
    # Rounding errors are proportional to the diagonal, so this jitter keeps the matrix definite.
    diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
    diagonal += 1 + 16 * np.finfo(summation_dtype).eps * diagonal
    return backends.compute_cholesky(matrix)


def solve_with_extra_rows(cluster: RowBlock, train_count: int, extra: RowBlock) -> np.ndarray:
    """Fit an expansion centered at a cluster's rows to those rows and to extra ones.

    Args:
        cluster: The m rows that are also centers. Their targets have shape (m, 2k).
        train_count: The number of leading rows of `cluster` that are not held out.
        extra: Rows that are fitted but are not centers, also with 2k target columns.

    Returns:
        α, of shape (m, 2k), laid out as by `Cholesky.solve_with_and_without_holdout`. The last k
        columns exclude the holdout rows, and the rows of `extra` that duplicate them.
    """
    centers = cluster.points
    k = cluster.y.shape[1] // 2
    landmarks = factorize_centers(centers)

    is_holdout = np.arange(len(centers)) >= train_count
    holdout_gram = backends.compute_gram(extra.points, centers[train_count:])
    duplicate_threshold = (1 - 4 * np.finfo(centers.dtype).eps) * centers.variance
    duplicates_holdout = holdout_gram.max(axis=1, initial=0) >= duplicate_threshold
    is_excluded = np.append(is_holdout, duplicates_holdout)

    points = centers.with_rows(np.vstack([centers.rows, extra.points.rows]))
    y = np.vstack([cluster.y, extra.y])
    weights = 1 / np.append(cluster.ridge, extra.ridge)
    train_matrix, train_rhs = compute_normal_equations(
        landmarks, points[~is_excluded], y[~is_excluded], weights[~is_excluded]
    )
    excluded_matrix, excluded_rhs = compute_normal_equations(
        landmarks, points[is_excluded], y[is_excluded], weights[is_excluded]
    )

    w = np.zeros(cluster.y.shape)
    factor = factorize_normal_matrix(train_matrix + excluded_matrix, centers.dtype)
    w[:, :k] = backends.solve_cholesky(factor, (train_rhs + excluded_rhs)[:, :k])
    # The holdout rows come last, so the leading features are those of the other centers.
    factor = factorize_normal_matrix(train_matrix[:train_count, :train_count], centers.dtype)
    w[:train_count, k:] = backends.solve_cholesky(factor, train_rhs[:train_count, k:])

    vectors = np.array(w.T, centers.dtype, order="C")
    return backends.solve_triangular(landmarks.factor, vectors, transpose=True).T
