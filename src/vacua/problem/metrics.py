"""Conversion of a metric Σ, or a linear map U, to a validated matrix U with Σ = UᵀU."""

import numpy as np
from numpy.typing import ArrayLike

from vacua.problem.validation import check_finite_array


def factor_metric(sigma: ArrayLike, d: int) -> np.ndarray:
    """Factor a positive semi-definite metric as Σ = UᵀU.

    Σ is scaled to a unit diagonal first, so its numerical rank does not depend on the units of
    the columns.

    Args:
        sigma: A matrix of shape (d, d), a diagonal of shape (d,), or a scalar multiple of I.
        d: The number of columns of X.

    Returns:
        U, of shape (rank, d).

    Raises:
        ValueError: If `sigma` has another shape, or is not symmetric positive semi-definite.
    """
    matrix = check_finite_array("sigma", sigma)
    if matrix.shape in ((), (d,)):
        matrix = np.diag(np.broadcast_to(matrix, d))
    if matrix.shape != (d, d):
        raise ValueError(f"sigma has shape {matrix.shape}, but X has {d} columns.")

    diagonal = matrix.diagonal()
    is_positive = diagonal > 0
    if diagonal.min() >= 0 and np.count_nonzero(matrix) == np.count_nonzero(diagonal):
        return np.diag(np.sqrt(diagonal))[is_positive]

    # Rounding can make a diagonal entry negative, as in a projection I − vvᵀ.
    column_scales = np.sqrt(np.where(is_positive, diagonal, np.abs(matrix).max() or 1))
    # Per-column scales amplify the rounding in tiny entries, so a uniform scale is the fallback.
    is_symmetric = False
    for scales in (column_scales, np.full(d, column_scales.max())):
        scaled = matrix / np.outer(scales, scales)
        eigenvalues, eigenvectors = np.linalg.eigh((scaled + scaled.T) / 2)
        is_symmetric = np.abs(scaled - scaled.T).max() < 1e-8
        if is_symmetric and eigenvalues[0] >= -1e-12 * d * max(eigenvalues[-1], 1):
            is_nonzero = eigenvalues > 4 * d * np.finfo(float).eps * max(eigenvalues[-1], 0)
            factor = eigenvectors[:, is_nonzero] * np.sqrt(eigenvalues[is_nonzero])
            return factor.T[::-1] * np.where(is_positive, scales, 0.0)

    if not is_symmetric:
        raise ValueError("sigma must be symmetric. To give a linear map, pass U=.")
    raise ValueError(
        "sigma must be positive semi-definite, and has the eigenvalue "
        f"{np.linalg.eigvalsh(matrix)[0]:.3g}."
    )


def resolve_linear_map(sigma: ArrayLike | None, U: ArrayLike | None, d: int) -> np.ndarray:
    """Return the linear map, of shape (k, d), from exactly one of `sigma` and `U`.

    Args:
        sigma: A metric as `factor_metric` takes it, or None.
        U: A matrix of shape (k, d), a single row, a scalar multiple of I, or None.
        d: The number of columns of X.
    """
    if sigma is not None and U is None:
        return factor_metric(sigma, d)
    if U is None or sigma is not None:
        raise ValueError("Give exactly one of sigma and U.")
    matrix = check_finite_array("U", U)
    matrix = matrix * np.eye(d) if matrix.ndim == 0 else np.atleast_2d(matrix)
    if matrix.ndim != 2 or matrix.shape[1] != d:
        raise ValueError(f"U has shape {matrix.shape}, but X has {d} columns.")
    return matrix
