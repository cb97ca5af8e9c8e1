"""The direct solver, by Cholesky factorization: O(n³) time and one n × n matrix."""

from collections.abc import Generator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from vacua import backends
from vacua.backends import Points
from vacua.solvers.base import ConvergenceError, ExactSolver, Solution, select_factorization_dtype
from vacua.solvers.expansion import Expansion
from vacua.solvers.groups import split_rows_by_group

_ALWAYS_FLOAT64_ROWS = 1000  # up to this many rows, float32 saves little time


@contextmanager
def require_positive_definite() -> Generator[None]:
    """Convert a `LinAlgError` from factorizing a kernel matrix into a `ConvergenceError`."""
    try:
        yield
    except np.linalg.LinAlgError:
        raise ConvergenceError(
            "The kernel matrix plus its ridge is not positive definite in floating point. "
            "Raise lam, or check that the profile is a positive definite kernel."
        ) from None


class Cholesky(ExactSolver):
    """An exact solver that holds `factor`, the lower triangular L with LLᵀ = K + diag(ridge)."""

    name = "cholesky"

    @classmethod
    def select_dtype(
        cls, sample_points: Points, ridge: np.ndarray, jitter: float, row_count: float
    ) -> DTypeLike:
        """Return float32 if `ridge` has many rows and `jitter` is large enough, else float64."""
        if len(ridge) <= _ALWAYS_FLOAT64_ROWS:
            return np.float64
        return select_factorization_dtype(jitter)

    def _precompute_factors(self) -> None:
        n = len(self.points)
        required_bytes = n * n * self.points.dtype.itemsize
        backends.require_memory(required_bytes, f"Cholesky on {n:,} rows", "Pass solver='cg'.")
        matrix = backends.compute_lower_gram(self.points, self.ridge)
        with require_positive_definite():
            self.factor = backends.compute_cholesky(matrix)

    def solve(self, rhs: np.ndarray) -> Solution:
        """Return the solution α, of shape (n, k), for real right-hand sides `rhs` of that shape."""
        alpha = backends.solve_cholesky(self.factor, rhs)
        return Solution(np.array(alpha, float, order="C"))

    def solve_with_and_without_holdout(self, rhs: np.ndarray) -> np.ndarray:
        """Solve on all rows and on the rows before the holdout, with one factorization.

        Args:
            rhs: The right-hand sides of the two systems, concatenated to shape (n, 2k).

        Returns:
            α, of shape (n, 2k). The first k columns are solved on all rows. The last k are solved
            on the first `train_count` rows, and are zero at the holdout rows.
        """
        vectors = np.array(rhs.T, self.points.dtype, order="C")
        vectors = backends.solve_triangular(self.factor, vectors)
        # The holdout rows come last, so the leading block of L is the factor of the other rows.
        vectors[len(vectors) // 2 :, self.train_count :] = 0
        return backends.solve_triangular(self.factor, vectors, transpose=True).T

    def fit(self, y: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """Return the fit to `y`, of shape (n, k), and predictions that exclude the holdout rows."""
        paired_alpha = self.solve_with_and_without_holdout(np.hstack([y, y]))
        alpha, alpha_without_holdout = np.hsplit(paired_alpha, 2)
        holdout_predictions = backends.multiply_gram(
            self.points[self.train_count :], self.points, alpha_without_holdout
        )
        expansion = Expansion(np.arange(len(y)), np.array(alpha, float, order="C"))
        return expansion, holdout_predictions

    def compute_loo_residuals(self, y: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Compute the leave-one-out, or leave-one-group-out, residuals.

        Args:
            y: The targets, of shape (n, k).
            groups: The integer group of each row, of shape (n,). By default each row is a group.

        Returns:
            The residual of each row under a fit that excludes its group, of shape (n, k).
        """
        alpha = self.solve(y).coefficients
        if groups is None:
            return alpha / backends.compute_inverse_diagonal(self.factor)[:, None]
        inverse = backends.invert_cholesky(self.factor)
        return compute_loo_residuals_from_inverse(inverse, alpha, groups)


def compute_loo_residuals_from_inverse(
    inverse: backends.DeviceArray, alpha: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Compute the residuals ((A⁻¹)_GG)⁻¹ α_G of each group G under a fit that excludes it.

    Args:
        inverse: A⁻¹, of shape (n, n). Only its lower triangle is read.
        alpha: A⁻¹y, of shape (n, k).
        groups: The integer group of each row, of shape (n,). With None, each row is a group.

    Returns:
        The residuals, of shape (n, k).
    """
    residuals = alpha / backends.to_host(inverse.diagonal())[:, None]
    if groups is None:
        return residuals
    inverse = backends.to_host(inverse)
    for rows in split_rows_by_group(groups):
        if len(rows) > 1:
            block_factor = backends.compute_cholesky(inverse[np.ix_(rows, rows)].astype(float))
            residuals[rows] = backends.solve_cholesky(block_factor, alpha[rows])
    return residuals
