"""Grouping of rows that coincide or are close, and conditional means over the groups."""

import numpy as np
from numpy.typing import ArrayLike

from vacua.problem.arrays import from_real_columns, sum_by_group, to_real_columns
from vacua.problem.validation import check_finite_array


def cluster_by_single_linkage(
    features: np.ndarray, max_distance: float | None = None, cluster_count: int | None = None
) -> np.ndarray:
    """Cluster rows by single linkage, in O(n) memory. Give one of the two stopping criteria.

    Args:
        features: The rows, of shape (n, k). Identical rows always share a cluster.
        max_distance: Merge clusters that are closer than this.
        cluster_count: Merge until this many clusters remain.

    Returns:
        Each row's cluster, of shape (n,). Clusters are numbered from 0 in order of their first row.
    """
    from sklearn.cluster import AgglomerativeClustering

    # The column of zeros keeps the array non-empty when k is 0.
    padded = np.column_stack([features, np.zeros(len(features))])
    distinct_rows, labels = np.unique(padded, axis=0, return_inverse=True)
    if len(distinct_rows) > (cluster_count or 1):
        clustering = AgglomerativeClustering(
            cluster_count, linkage="single", distance_threshold=max_distance
        )
        labels = clustering.fit_predict(distinct_rows)[labels]
    _, first_rows, labels = np.unique(labels.ravel(), return_index=True, return_inverse=True)
    ranks_by_first_row = np.argsort(np.argsort(first_rows))
    return ranks_by_first_row[labels]


def group_by_projection(X: np.ndarray, U: np.ndarray) -> np.ndarray:
    """Return a group index per row of `X`, equal where `U` @ x is equal up to its rounding."""
    column_norms = np.linalg.norm(U, axis=0)
    is_used = column_norms > 0
    if not is_used.any():
        return np.zeros(len(X), int)
    X = X[:, is_used]
    U = U[:, is_used]
    column_norms = column_norms[is_used]
    if np.linalg.matrix_rank(U / column_norms) == len(column_norms):
        return group_by_columns(X)
    rounding_error = 64 * np.finfo(float).eps * (np.abs(X) @ column_norms).max()
    return cluster_by_single_linkage(X @ U.T, max_distance=rounding_error)


def group_by_columns(*columns: np.ndarray) -> np.ndarray:
    """Return a group index per row, equal for rows that agree in all of `columns`."""
    _, groups = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    return groups.ravel()


def compute_group_means(values: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return E[`values` | `groups`] under `weights` at each row, with the shape of `values`."""
    conditional_weights = weights / np.bincount(groups, weights)[groups]
    means = sum_by_group(conditional_weights[:, None] * to_real_columns(values), groups)
    return from_real_columns(means[groups], values)


def check_subspace(subspace: ArrayLike, d: int, name: str) -> np.ndarray:
    """Return a basis of a subspace as the rows of a matrix of shape (k, d).

    Args:
        subspace: Column indices, or a matrix whose rows are linearly independent directions.
        d: The number of columns of X.
        name: The argument's name, for error messages.
    """
    directions = check_finite_array(name, subspace)
    if directions.ndim < 2:
        column_indices = np.atleast_1d(directions)
        if not np.isin(column_indices, np.arange(d)).all():
            raise ValueError(
                f"{name} must be column indices from 0 to {d - 1}, or a matrix whose rows are "
                f"directions, not {subspace!r}."
            )
        directions = np.eye(d)[column_indices.astype(int)]
    if directions.shape[1:] != (d,):
        raise ValueError(f"{name} has shape {directions.shape}, but X has {d} columns.")
    if len(directions) and np.linalg.matrix_rank(directions) < len(directions):
        raise ValueError(f"{name} must be linearly independent.")
    return directions
