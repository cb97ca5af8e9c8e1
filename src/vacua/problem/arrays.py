"""Array operations that treat real, complex and vector-valued targets alike.

In every function, the first axis of `values` indexes the rows.
"""

import math

import numpy as np


def to_real_columns(values: np.ndarray) -> np.ndarray:
    """Return `values`, of shape (n, ...), as a real array of shape (n, k).

    A complex entry becomes two adjacent columns, so Re(a b̄) is the dot product of two rows. The
    result is a view if `values` is contiguous.
    """
    column_count = math.prod(values.shape[1:])
    return np.ascontiguousarray(values).reshape(len(values), column_count).view(float)


def from_real_columns(columns: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Invert `to_real_columns`: return `columns` with the dtype and trailing shape of `like`."""
    return np.ascontiguousarray(columns).view(like.dtype).reshape(len(columns), *like.shape[1:])


def scale_rows(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return `values`, of shape (n, ...), with row i multiplied by `factors[i]`."""
    return (values.T * factors).T


def sum_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sums of the rows of real `values`, (n, k), by their index in `groups`, (n,).

    The result has shape (groups.max() + 1, k).
    """
    return np.column_stack([np.bincount(groups, column) for column in values.T])


def compute_mean_square(weights: np.ndarray, values: np.ndarray) -> float:
    """Return Σ_i weights_i |values_i|², for `weights` of shape (n,) and `values` of (n, ...)."""
    return float(weights @ (to_real_columns(values) ** 2).sum(axis=1))


def compute_max_modulus(values: np.ndarray) -> float:
    """Return max_i |values_i|, the largest Euclidean norm of a row of `values`."""
    return float(np.linalg.norm(to_real_columns(values), axis=1).max())
