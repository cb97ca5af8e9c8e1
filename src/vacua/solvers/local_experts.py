"""The fine-scale solver: clusters that interact only through the coarse fit (after Section 6.3).

Each row joins the clusters of its few nearest anchors, so clusters overlap. Each cluster is solved
exactly, on the residuals of a Nyström fit. Streamed rows are fitted too, but add no centers.
"""

from dataclasses import replace

import numpy as np
import scipy  # loads each submodule on first use

from vacua import backends
from vacua.backends import Points
from vacua.backends.threads import compute_chunk_ranges, get_thread_count
from vacua.solvers.blocks import RowBlock
from vacua.solvers.cholesky import Cholesky
from vacua.solvers.expansion import Expansion, LocalExpansions, group_rows_by_anchor
from vacua.solvers.normal_equations import solve_with_extra_rows
from vacua.solvers.nystrom import MAX_CENTERS, Nystrom

ROWS_PER_ANCHOR = 256
MAX_ANCHORS = 4096  # bounds the cost of finding a row's anchors
MAX_CLUSTER_SIZE = 2048
CLUSTERS_PER_ROW = 4  # the number of clusters that a training row joins
_MAX_STREAMED_ROW_RATIO = 3  # streamed rows that join the clusters, per row in memory
_TRIAL_CLUSTER_COUNT = 16
_MIN_RELATIVE_GAIN = 0.003  # the fraction of the squared error that justifies fitting the clusters
_MAX_LOCAL_WEIGHT = 1.5
_KMEANS_ITERATIONS = 6
_KMEANS_ROWS_PER_ANCHOR = 48


class LocalExperts(Nystrom):
    """A Nyström fit plus local fits to its residuals, weighted by their holdout gain."""

    name = "clusters"

    def _has_local_experts(self) -> bool:
        """Return whether the clusters cover all rows, and span the gaps between the centers."""
        return self.streamed is None and len(self.points) <= ROWS_PER_ANCHOR * MAX_CENTERS

    def fit(self, y: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """Return the fit to `y`, of shape (n, k), and predictions that exclude the holdout rows."""
        k = y.shape[1]
        holdout_points = self.points[self.train_count :]
        paired_beta = self._fit_with_and_without_holdout(y)
        beta = np.ascontiguousarray(paired_beta[:, :k])
        coarse_predictions = backends.multiply_gram(
            holdout_points, self.centers, paired_beta[:, k:]
        )
        if not self._should_fit_clusters(y, beta):
            return Expansion(self.center_indices, beta), coarse_predictions

        block = RowBlock(self.points, y, self.ridge, self.centers)
        residual_block = _subtract_coarse_fits(block, paired_beta)
        extra_block = _subtract_coarse_fits(self._sample_streamed_rows(block), paired_beta)
        paired_local = self._fit_clusters(residual_block, extra_block)

        corrections = np.zeros(coarse_predictions.shape)
        for queries, centers, alpha in paired_local.iterate_clusters(holdout_points):
            corrections[queries] += backends.multiply_gram(
                holdout_points[queries], self.points[centers], alpha[:, k:]
            )
        holdout_residuals = y[self.train_count :] - coarse_predictions
        local_weights = self._fit_local_weights(corrections, holdout_residuals)

        local = replace(paired_local, alpha=paired_local.alpha[:, :k])
        fitted_values = None
        if not len(extra_block.y):
            residuals = residual_block.y[:, :k]
            local_fitted_values = self._evaluate_at_training_rows(local, residuals)
            fitted_values = y - residuals + local_weights * local_fitted_values
        local = replace(local, alpha=local.alpha * local_weights.astype(local.alpha.dtype))
        expansion = Expansion(
            center_indices=self.center_indices,
            alpha=beta,
            local=local if local_weights.any() else None,
            fitted_values=fitted_values,
        )
        return expansion, coarse_predictions + local_weights * corrections

    def _fit_local_weights(self, corrections: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Regress each target's holdout `residuals` on its local `corrections`, within bounds."""
        weighted_corrections = corrections / self.ridge[self.train_count :, None]
        cross_products = (weighted_corrections * residuals).sum(axis=0)
        squared_norms = (weighted_corrections * corrections).sum(axis=0)
        return np.clip(cross_products / (squared_norms + 1e-300), 0, _MAX_LOCAL_WEIGHT)

    def _evaluate_at_training_rows(self, local: LocalExpansions, y: np.ndarray) -> np.ndarray:
        """Evaluate exact local fits to `y`. At a cluster's own row, the value is y − ridge · α."""
        values = np.zeros(y.shape)
        ridge = _clip_cluster_ridge(self.points, self.ridge)[:, None]
        for queries, centers, alpha in local.iterate_clusters(self.points):
            is_center = np.isin(queries, centers)
            inside = queries[is_center]
            fitted_noise = ridge[inside] * alpha[centers.searchsorted(inside)]
            values[inside] += y[inside] / local.clusters_per_query - fitted_noise
            outside = queries[~is_center]
            if len(outside):
                values[outside] += backends.multiply_gram(
                    self.points[outside], self.points[centers], alpha
                )
        return values

    def _factorize_rows(self, rows: np.ndarray) -> Cholesky:
        holdout_count = int((rows >= self.train_count).sum())
        return factorize_cluster(self.points[rows], self.ridge[rows], holdout_count)

    def _sample_streamed_rows(self, block: RowBlock) -> RowBlock:
        """Sample as many streamed rows as fit. Clusters over half full take none, for the cost."""
        n = len(self.points)
        if self.streamed is None or 2 * n > get_row_capacity():
            return block[np.arange(0)]
        row_count = min(_MAX_STREAMED_ROW_RATIO * n, get_row_capacity() - n)
        return self.streamed.sample_block(row_count, self.centers)

    def _fit_clusters(self, block: RowBlock, extra_block: RowBlock) -> LocalExpansions:
        """Fit every cluster. The second half of the target columns excludes the holdout rows."""
        # A cluster with extra rows to fit has fewer centers, which keeps the cost per row constant.
        extra_row_ratio = len(extra_block.y) / len(block.y)
        rows_per_anchor = round(ROWS_PER_ANCHOR * (1 + extra_row_ratio) ** -0.5)
        anchors = find_anchors(self.points, rows_per_anchor)
        rows_by_cluster = assign_to_clusters(self.points, anchors)
        extra_rows_by_cluster = assign_to_clusters(extra_block.points, anchors)

        def fit_cluster(cluster: int) -> tuple[np.ndarray, np.ndarray]:
            rows = truncate_cluster(self.points, anchors, cluster, rows_by_cluster[cluster])
            extra_rows = truncate_cluster(
                extra_block.points, anchors, cluster, extra_rows_by_cluster[cluster]
            )
            if len(rows) and len(extra_rows):
                train_count = int(rows.searchsorted(self.train_count))
                alpha = solve_with_extra_rows(block[rows], train_count, extra_block[extra_rows])
            else:
                alpha = self._factorize_rows(rows).solve_with_and_without_holdout(block.y[rows])
            return rows, alpha

        center_indices: list[np.ndarray] = []
        coefficients: list[np.ndarray] = []
        for start, stop in compute_chunk_ranges(len(anchors), 16 * get_thread_count()):
            self.report_progress((1 + start / len(anchors)) / 2)
            for rows, alpha in backends.map_tasks(fit_cluster, range(start, stop)):
                center_indices.append(rows)
                coefficients.append(alpha)
        return LocalExpansions(
            anchors=anchors.rows,
            cluster_offsets=np.cumsum([0, *map(len, center_indices)]),
            center_indices=np.concatenate(center_indices),
            alpha=np.concatenate(coefficients),
        )

    def _should_fit_clusters(self, y: np.ndarray, beta: np.ndarray) -> bool:
        """Return whether both the kernel and the residuals of the fit `beta` show a fine scale.

        The kernel is checked so that a large ridge is respected.
        """
        features = backends.to_host(self.landmarks.compute_features(self.points[-1024:]))
        explained_variance = (features**2).sum(axis=1, dtype=float).mean()
        if self.points.variance - explained_variance < _MIN_RELATIVE_GAIN * np.median(self.ridge):
            return False
        # With few rows per center, residuals understate the gain, and the clusters cost little.
        if len(y) <= 16 * len(beta):
            return True
        return self._estimate_relative_gain(y, beta) > _MIN_RELATIVE_GAIN

    def _estimate_relative_gain(self, y: np.ndarray, beta: np.ndarray) -> float:
        """Return the fraction of the squared residuals that neighbors predict in trial clusters.

        With several targets, the result is the largest of their fractions.
        """
        cluster_size = min(CLUSTERS_PER_ROW * ROWS_PER_ANCHOR, len(y))

        def select_nearest_rows(kernel_values: np.ndarray) -> np.ndarray:
            return kernel_values.argpartition(-cluster_size)[-cluster_size:].copy()

        def compute_second_moments(rows: np.ndarray) -> np.ndarray:
            residuals = y[rows] - backends.multiply_gram(self.points[rows], self.centers, beta)
            predictions = residuals - self._factorize_rows(rows).compute_loo_residuals(residuals)
            products = np.array([residuals * predictions, residuals**2, predictions**2])
            return products.transpose(0, 2, 1) @ (1 / self.ridge[rows])

        anchors = self.points[np.random.default_rng(0).choice(len(y), _TRIAL_CLUSTER_COUNT)]
        # A neighbor search among the points would allocate two more copies of them.
        anchor_gram = backends.compute_gram(self.points, anchors).T
        trial_clusters = backends.parallel_map(select_nearest_rows, anchor_gram)
        moments = backends.map_tasks(compute_second_moments, trial_clusters)
        cross_moment, residual_moment, prediction_moment = np.sum(moments, axis=0)
        gains = np.maximum(cross_moment, 0) ** 2 / (residual_moment * prediction_moment + 1e-300)
        return float(gains.max())


def _subtract_coarse_fits(block: RowBlock, paired_beta: np.ndarray) -> RowBlock:
    """Return `block` with the residuals of the two Nyström fits as its targets."""
    predictions = backends.multiply_gram(block.points, block.centers, paired_beta)
    return replace(block, y=np.tile(block.y, 2) - predictions)


def _clip_cluster_ridge(points: Points, ridge: np.ndarray) -> np.ndarray:
    """Return `ridge`, raised to exceed the rounding error of a cluster's factorization."""
    min_ridge = np.finfo(points.dtype).eps * MAX_CLUSTER_SIZE / 8 * points.variance
    return np.maximum(ridge, min_ridge)


def get_row_capacity() -> int:
    """Return the maximum number of rows that the clusters can hold."""
    return MAX_ANCHORS * MAX_CLUSTER_SIZE // CLUSTERS_PER_ROW


def factorize_cluster(points: Points, ridge: np.ndarray, holdout_count: int = 0) -> Cholesky:
    """Return the exact solver of one cluster.

    Args:
        points: The cluster's rows.
        ridge: The noise variance of each row. It is raised where rounding requires that.
        holdout_count: The number of trailing rows that are held out.
    """
    return Cholesky(points, _clip_cluster_ridge(points, ridge), holdout_count=holdout_count)


def assign_to_clusters(points: Points, anchors: Points) -> list[np.ndarray]:
    """Return, for each of `anchors`, the ascending indices of the `points` in its cluster."""
    clusters_per_row = min(CLUSTERS_PER_ROW, len(anchors))
    nearest_anchors = backends.find_nearest_neighbors(points, anchors, clusters_per_row)
    return group_rows_by_anchor(nearest_anchors, len(anchors))


def truncate_cluster(points: Points, anchors: Points, cluster: int, rows: np.ndarray) -> np.ndarray:
    """Limit a cluster to `MAX_CLUSTER_SIZE` rows, preferring those with no much nearer anchor.

    Args:
        points: All rows.
        anchors: The anchors of all clusters.
        cluster: The index of this cluster in `anchors`.
        rows: The ascending indices of its rows in `points`.

    Returns:
        The ascending indices of the rows that remain.
    """
    if len(rows) <= MAX_CLUSTER_SIZE:
        return rows
    rows = rows[-4 * MAX_CLUSTER_SIZE :]
    anchor_gram = backends.compute_gram(points[rows], anchors)
    gap_to_nearest_anchor = anchor_gram.max(axis=1) - anchor_gram[:, cluster]
    ranking = np.argsort(gap_to_nearest_anchor, kind="stable")
    return np.sort(rows[ranking[:MAX_CLUSTER_SIZE]])


def find_anchors(points: Points, rows_per_anchor: int) -> Points:
    """Return about one anchor per `rows_per_anchor` of `points`, by k-means on a subsample.

    A row is assigned to the anchor with the largest kernel value. Rows that fit in one cluster get
    a single anchor.
    """
    n = len(points)
    anchor_count = min(-(-n // rows_per_anchor), MAX_ANCHORS) if n > MAX_CLUSTER_SIZE else 1
    subsample_size = min(n, _KMEANS_ROWS_PER_ANCHOR * anchor_count)
    subsample = points[np.random.default_rng(0).choice(n, subsample_size, replace=False)]
    anchors = subsample[:anchor_count]
    for _ in range(_KMEANS_ITERATIONS):
        labels = backends.find_nearest_neighbors(subsample, anchors, 1)[:, 0]
        sizes = np.bincount(labels)
        averaging = scipy.sparse.csr_array((1 / sizes[labels], (labels, np.arange(len(labels)))))
        means = averaging @ subsample.rows
        # Category codes have no mean, so each anchor keeps its own.
        centroids = np.where(points.code_mask, anchors.rows[: len(sizes)], means)
        anchors = subsample.with_rows(centroids[sizes > 0])
    return anchors
