"""Local corrections that add a few rows to a posterior that has many.

The old rows screen a new one, so it changes the posterior only nearby. The change is solved in
overlapping clusters, as in `LocalExperts`, and is added to the local expansions.
"""

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.solvers import local_experts
from vacua.solvers.expansion import LocalExpansions

_ROWS_PER_NEW_ANCHOR = 64
_MIN_FLOAT32_RIDGE = 1e-4  # as a fraction of k(x, x)
_NEGLIGIBLE_RESIDUAL = 1e-9


def add_local_corrections(
    local: LocalExpansions | None,
    points: Points,
    ridge: np.ndarray,
    residuals: np.ndarray,
    old_row_count: int,
) -> LocalExpansions | None:
    """Return the `local` expansions plus a fit to the `residuals` in each cluster.

    Args:
        local: The expansions so far, over the first `old_row_count` points, or None.
        points: The old rows' points, followed by the new rows'.
        ridge: The diagonal term of each point.
        residuals: What the posterior so far leaves of the targets, of shape (points, targets).
        old_row_count: The number of old rows.

    Returns:
        The expansions over `points`, or None if a cluster would grow too large.
    """
    search_points = points.to_dtype(np.float32)
    if local:
        anchors = search_points.with_rows(local.anchors)
        boundaries = local.cluster_offsets[1:-1]
        old_clusters = np.split(local.center_indices, boundaries)
        additions = local_experts.assign_to_clusters(search_points[old_row_count:], anchors)
        clusters = [
            np.append(old_rows, old_row_count + new_rows)
            for old_rows, new_rows in zip(old_clusters, additions, strict=True)
        ]
        if max(map(len, clusters)) > 1.5 * local_experts.MAX_CLUSTER_SIZE:
            return None
        old_alphas = np.split(local.alpha, boundaries)
    else:
        anchors = local_experts.find_anchors(search_points, _ROWS_PER_NEW_ANCHOR)
        assignments = local_experts.assign_to_clusters(search_points, anchors)
        clusters = [
            local_experts.truncate_cluster(search_points, anchors, cluster, rows)
            for cluster, rows in enumerate(assignments)
        ]
        old_alphas = [residuals[:0]] * len(clusters)
    if np.median(ridge) > _MIN_FLOAT32_RIDGE * points.variance:
        points = search_points

    def solve_cluster(cluster: int) -> np.ndarray:
        rows = clusters[cluster]
        alpha = np.zeros((len(rows), residuals.shape[1]))
        if np.abs(residuals[rows]).max(initial=0) > _NEGLIGIBLE_RESIDUAL:
            cholesky = local_experts.factorize_cluster(points[rows], ridge[rows])
            alpha = cholesky.solve(residuals[rows]).coefficients
        alpha[: len(old_alphas[cluster])] += old_alphas[cluster]
        return alpha

    alphas = backends.map_tasks(solve_cluster, range(len(clusters)))
    return LocalExpansions(
        anchors=anchors.rows,
        cluster_offsets=np.cumsum([0, *map(len, clusters)]),
        center_indices=np.concatenate(clusters),
        alpha=np.concatenate(alphas),
    )
