"""The one-way random effects model: variance components, and group means shrunk toward 0."""

import numpy as np


def estimate_variance_components(
    labels: np.ndarray, y: np.ndarray, counts: np.ndarray
) -> tuple[float, float]:
    """Estimate the between-group and the within-group variance of y.

    Args:
        labels: The group (rows,) of each row, as a nonnegative integer.
        y: The targets (rows,), which are taken to have mean 0.
        counts: The number of measurements (rows,) that each row is the mean of.

    Returns:
        The variance of the groups' true effects, and that of one measurement about its group's.
    """
    between, within = _estimate_from_sums(
        group_weights=np.bincount(labels, counts),
        group_sums=np.bincount(labels, counts * y),
        sum_of_squares=counts @ y**2,
        row_count=len(y),
    )
    return float(between), float(within)


def compute_shrunken_means(
    labels: np.ndarray,
    label_count: int,
    y: np.ndarray,
    counts: np.ndarray,
    prior_count: float | None = None,
) -> np.ndarray:
    """Return the mean of y in each group, as if the group had `prior_count` more rows with y = 0.

    Args:
        labels: The group (rows,) of each row, in range(label_count).
        label_count: The number of groups.
        y: The targets, with shape (rows,) or (targets, rows).
        counts: The number of measurements (rows,) that each row is the mean of.
        prior_count: By default, the within-group over the between-group variance, which gives the
            best linear estimate.

    Returns:
        An array of shape (label_count,) or (targets, label_count).
    """
    target_shape = y.shape[:-1]
    if not len(labels):
        return np.zeros((*target_shape, label_count))
    weighted_y = counts * y
    group_weights = np.bincount(labels, counts, label_count)
    group_sums = np.array(
        [np.bincount(labels, target, label_count) for target in weighted_y.reshape(-1, len(labels))]
    ).reshape(*target_shape, -1)
    if prior_count is not None:
        return group_sums / (group_weights + prior_count)
    between, within = _estimate_from_sums(
        group_weights, group_sums, sum_of_squares=np.vecdot(weighted_y, y), row_count=len(labels)
    )
    return group_sums / np.add.outer(within / between, group_weights)


def _estimate_from_sums(
    group_weights: np.ndarray, group_sums: np.ndarray, sum_of_squares: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the between-group and the within-group variance, by the method of moments."""
    explained = group_sums**2 @ (1 / (group_weights + 1e-300))
    group_count = np.count_nonzero(group_weights)
    total_weight = group_weights.sum()
    residual = np.maximum(sum_of_squares - explained, 0)
    # One more degree of freedom, with half of the total variance, keeps the estimate positive.
    prior_variance = sum_of_squares / (2 * total_weight)
    within = (residual + prior_variance + 1e-300) / (row_count - group_count + 1)
    between = (explained - group_count * within) / total_weight
    return np.maximum(between, within / 100), within
