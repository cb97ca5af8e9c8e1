"""A ridge regression that removes the linear effects from a target before it is searched."""

import numpy as np

_MAX_Z_SCORE = 4


def compute_linear_residuals(X: np.ndarray, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the residuals of y after a ridge regression on X, with the row weights `counts`.

    The columns of X (rows, columns) are standardized and clipped at 4 standard deviations, and a
    NaN is replaced by its column's mean. y and `counts` have shape (rows,).
    """
    design = np.ones((X.shape[1] + 1, len(X)))  # transposed, with a last row for the intercept
    columns = design[:-1]
    columns[:] = X.T
    is_missing = np.isnan(columns)
    value_counts = np.maximum(len(X) - is_missing.sum(axis=1, keepdims=True), 1)
    columns[is_missing] = 0
    columns -= columns.sum(axis=1, keepdims=True) / value_counts
    columns[is_missing] = 0
    columns /= np.abs(columns).max(axis=1, keepdims=True) + 1e-300  # the squares must not overflow
    columns /= np.sqrt(np.vecdot(columns, columns)[:, None] / value_counts) + 1e-300
    columns.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=columns)
    weighted_design = design * counts
    normal_matrix = weighted_design @ design.T + np.eye(len(design))
    coefficients = np.linalg.solve(normal_matrix, weighted_design @ y)
    return y - design.T @ coefficients
