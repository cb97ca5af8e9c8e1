"""An approximate inverse of K + diag(ridge) that covers both the coarse and the fine scales.

The first rows are landmarks and are eliminated exactly. Their Schur complement is inverted as GᵀG,
where each row of the sparse G regresses a point on its nearest preceding neighbors (Zhao et al.,
arXiv 2304.05460). The result is positive definite regardless of rounding.
"""

import numpy as np
import scipy  # loads each submodule on first use

from vacua import backends
from vacua.backends import Points


class Landmarks:
    """A set of points to condition on, with the Cholesky factor of their kernel matrix.

    Args:
        points: The m landmarks.
        ridge: The noise variance of each landmark, of shape (m,).

    Attributes:
        factor: The lower triangular L with LLᵀ = K + diag(ridge + jitter).
        jitter: The variance that was added to the diagonal to make the factorization succeed.
    """

    def __init__(self, points: Points, ridge: np.ndarray) -> None:
        self.points = points
        # Landmarks serve only approximations, so jitter may be added to absorb rounding errors.
        self.jitter = 100 * np.finfo(points.dtype).eps * points.variance
        try:
            self.factor = self._factorize_gram(ridge)
        except np.linalg.LinAlgError:
            self.jitter *= len(points) / 10
            self.factor = self._factorize_gram(ridge)

    def _factorize_gram(self, ridge: np.ndarray) -> backends.DeviceArray:
        matrix = backends.compute_lower_gram(self.points, ridge + self.jitter)
        return backends.compute_cholesky(matrix)

    def compute_features(self, points: Points) -> backends.DeviceArray:
        """Return the Nyström features L⁻¹k(landmarks, x) of n `points`, of shape (n, m).

        The inner product of two points' features is the covariance that the landmarks explain.
        """
        return backends.compute_whitened_gram(points, self.points, self.factor)


def is_smooth(points: Points, ridge: np.ndarray) -> bool:
    """Return whether the conditional variance still falls quickly as landmarks are added.

    The first 1,024 of `points`, which must be in random order, are the landmarks. `ridge` is the
    noise variance of each point.
    """
    factor = Landmarks(points[:1024], ridge[:1024]).factor
    conditional_variances = backends.to_host(factor.diagonal()) ** 2
    early_variance = np.median(conditional_variances[128:320])
    late_variance = np.median(conditional_variances[768:])
    return bool(late_variance < 0.4 * early_variance)


class Preconditioner:
    """A low-rank factorization on landmarks, combined with a sparse inverse on the other points.

    Args:
        points: The n points, in random order.
        ridge: The noise variance of each point, of shape (n,).
        landmark_count: The number m of leading points that are landmarks.
        neighbors: The indices of each point's nearest preceding points, of shape (n, neighbors),
            padded with −1.

    Attributes:
        conditional_variances: The variance of each point after the landmarks, given the landmarks
            and its neighbors, of shape (n − m,).
    """

    def __init__(
        self, points: Points, ridge: np.ndarray, landmark_count: int, neighbors: np.ndarray
    ) -> None:
        m = landmark_count
        self.landmarks = Landmarks(points[:m], ridge[:m])
        other_points = points[m:]
        self.features = self.landmarks.compute_features(other_points)

        # Index the neighbors within `other_points`. Those that are landmarks become padding.
        neighbors = np.maximum(neighbors[m:] - m, -1)
        schur_complement = other_points, self.features, ridge[m:] + self.landmarks.jitter
        regression_weights, self.conditional_variances = backends.regress_on_neighbors(
            schur_complement, schur_complement, neighbors
        )

        size = len(other_points)
        entries = np.column_stack([-regression_weights, np.ones(size)])
        entries /= np.sqrt(self.conditional_variances)[:, None]
        column_indices = np.column_stack([np.maximum(neighbors, 0), np.arange(size)])
        row_offsets = np.arange(size + 1) * entries.shape[1]
        self.sparse_factor = scipy.sparse.csr_array(
            (entries.ravel(), column_indices.ravel(), row_offsets), shape=(size, size)
        )

    def __call__(self, residual: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Multiply by the approximate inverse.

        Args:
            residual: The vectors to multiply, of shape (n, k).
            mask: Of shape (n, k). A column that is 1 on the leading rows and 0 on the others
                restricts that column's system to the leading rows.

        Returns:
            The product, of shape (n, k).
        """
        m = len(self.landmarks.points)
        factor = self.landmarks.factor
        # `head` is the part at the landmarks, transposed, and `tail` the part at the other points.
        head = np.array(residual[:m].T, self.landmarks.points.dtype, order="C")
        head = backends.solve_triangular(factor, head)
        tail = residual[m:] - backends.multiply_tall_matrix(self.features, head.T)
        tail = self.sparse_factor.T @ (mask[m:] * (self.sparse_factor @ tail))
        head -= backends.multiply_tall_matrix(self.features, tail, transpose=True).T
        head = backends.solve_triangular(factor, head, transpose=True)
        return np.vstack([head.T, tail])
