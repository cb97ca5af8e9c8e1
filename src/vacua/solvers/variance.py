"""The posterior variance and covariance of f, at a cost that hardly grows with the row count."""

from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.linear_system import build_linear_system, subtract_trend
from vacua.solvers.preconditioner import Landmarks
from vacua.solvers.rows import WeightedRows

MAX_COVARIANCE_ROWS = 3000  # a covariance is conditioned on at most this many rows
_COVARIANCE_NEIGHBOR_COUNT = 16
_MAX_EXACT_VARIANCE_ROWS = 300
_LANDMARK_COUNT = 64
_NEIGHBOR_COUNT = 9
_MAX_SEARCHED_ROWS = 50_000


class LocalStatistics(NamedTuple):
    """Statistics at some query points.

    Attributes:
        variance: The posterior variance of f, of shape (queries,).
        mean: The mean of the nearest rows' targets, of shape (queries, targets).
        deviation: The standard deviation of those targets, shaped like `mean`.
    """

    variance: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


class PosteriorVariance:
    """Conditions on global landmarks and each query's nearest neighbors, among `row_indices`.

    It is exact for few rows, which are all landmarks. Learning leaves a kernel's overall scale
    open, so variances are multiplied by `scale`, its maximum-likelihood value on the first rows.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, rows: WeightedRows, row_indices: np.ndarray
    ) -> None:
        self._hyperparameters = hyperparameters
        self._kernel = hyperparameters.kernel
        self._rows = rows
        y = subtract_trend(self._kernel, rows)

        first_rows = slice(_MAX_EXACT_VARIANCE_ROWS)
        factor = Landmarks(*self._build_system(first_rows)).factor
        self.scale = float(np.mean(backends.solve_cholesky(factor, y[first_rows]) * y[first_rows]))

        row_indices = row_indices[:_MAX_SEARCHED_ROWS]
        if rows.groups is not None:  # a group's rows are adjacent, and landmarks must span groups
            row_indices = np.random.default_rng(0).permutation(row_indices)
        self._row_indices = row_indices
        self._y = y[row_indices]
        self._points, self._ridge = self._build_system(row_indices)
        self._search_points = self._points.to_dtype(np.float32)

        is_exact = len(rows) <= _MAX_EXACT_VARIANCE_ROWS
        landmark_count = len(row_indices) if is_exact else _LANDMARK_COUNT
        # Each landmark represents an equal part of the rows, and so has less noise.
        landmark_ridge = self._ridge[:landmark_count] * landmark_count / len(row_indices)
        self._landmarks = Landmarks(self._points[:landmark_count], landmark_ridge)
        self._features = self._landmarks.compute_features(self._points)

    def predict_local_statistics(self, X: np.ndarray, points: Points) -> LocalStatistics:
        """Return the statistics at the inputs `X`, whose transformed `points` are given."""
        jitter = self._landmarks.jitter
        neighbors = self._find_neighbors(points, min(_NEIGHBOR_COUNT, len(self._points)))
        is_landmark = neighbors < len(self._landmarks.points)
        _, variances = backends.regress_on_neighbors(
            (points, self._landmarks.compute_features(points), np.full(len(points), jitter)),
            (self._points, self._features, self._ridge + jitter),
            np.where(is_landmark, -1, neighbors),
        )
        neighbor_targets = self._y[np.sort(neighbors, axis=1)]
        return LocalStatistics(
            variance=self.scale * variances,
            mean=neighbor_targets.mean(axis=1) + self._kernel.mean(X),
            deviation=neighbor_targets.std(axis=1),
        )

    def predict_covariance(self, X: np.ndarray) -> np.ndarray:
        """Return scale · (K − K (K + ridge)⁻¹ K) at the inputs `X`, as (queries, queries)."""
        points = self._kernel.transform_inputs(X)
        rows = self._rows
        if len(rows) > MAX_COVARIANCE_ROWS:
            rows = rows[self._select_covariance_rows(points)]
        landmarks = Landmarks(*build_linear_system(self._hyperparameters, rows, np.float64))
        covariance = self._kernel.compute_gram(points)
        if rows.groups is not None:  # the queries share no random intercept with those rows
            points = self._kernel.transform_inputs(X, groups=np.full(len(X), -1))
        features = backends.to_host(landmarks.compute_features(points))
        covariance -= features @ features.T
        # Where almost no variance is left, rounding would make the matrix indefinite.
        np.fill_diagonal(covariance, covariance.diagonal().clip(0) + 10 * landmarks.jitter)
        covariance *= self.scale
        return covariance

    def _build_system(self, row_indices: np.ndarray | slice) -> tuple[Points, np.ndarray]:
        """Return these rows' points and ridge, with any random intercept treated as noise."""
        points = self._kernel.transform_inputs(self._rows.X[row_indices])
        ridge = self._hyperparameters.compute_ridge(self._rows.weights[row_indices])
        return points, ridge + self._kernel.group_weight

    def _find_neighbors(self, points: Points, neighbor_count: int) -> np.ndarray:
        queries = points.to_dtype(np.float32)
        return backends.find_nearest_neighbors(queries, self._search_points, neighbor_count)

    def _select_covariance_rows(self, points: Points) -> np.ndarray:
        """Return the rows nearest to `points`, followed by random ones for the coarse scales."""
        max_near_rows = MAX_COVARIANCE_ROWS * 3 // 4
        neighbor_count = 2 * max_near_rows // max(len(points), 1)
        neighbor_count = int(np.clip(neighbor_count, 1, _COVARIANCE_NEIGHBOR_COUNT))
        neighbors = np.unique(self._find_neighbors(points, neighbor_count))[:max_near_rows]
        candidates = np.append(
            self._row_indices[neighbors], self._row_indices[:MAX_COVARIANCE_ROWS]
        )
        _, first_indices = np.unique(candidates, return_index=True)
        return candidates[np.sort(first_indices)][:MAX_COVARIANCE_ROWS]
