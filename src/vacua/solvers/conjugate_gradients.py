"""The iterative exact solver: preconditioned conjugate gradients on fused kernel products.

Each step takes O(n²) time, and the solver needs O(n) memory.
"""

from itertools import islice

import numpy as np
from numpy.typing import DTypeLike

from vacua import backends
from vacua.backends import Points
from vacua.solvers.base import (
    FLOAT32_JITTER,
    ExactSolver,
    Solution,
    select_factorization_dtype,
    select_summation_dtype,
)
from vacua.solvers.expansion import Expansion
from vacua.solvers.iteration import divide_or_zero, iterate_conjugate_gradients
from vacua.solvers.nystrom import estimate_fine_scale_variance
from vacua.solvers.preconditioner import Preconditioner, is_smooth

MAX_ITERATIONS = 500
MEMORY_BUDGET_BYTES = 1.4e9  # for the preconditioner, with the remainder caching kernel values
_ALWAYS_FLOAT64_ROWS = 2000  # up to this many rows, float32 saves little time
_LARGE_ROW_COUNT = 14_000  # above this, the preconditioner and the cache depend on smoothness


def _tolerates_quantization(
    error_norm: float, conditional_variances: np.ndarray, tolerance: float
) -> bool:
    """Return whether the solve meets `tolerance` if each matrix entry is rounded independently.

    `error_norm` is the norm of the matrix of rounding errors, and `conditional_variances` holds
    each row's variance given the others. Rounding lowers the smallest eigenvalues by about
    `eigenvalue_shift`, and acts like noise of that variance in y.
    """
    eigenvalue_shift = error_norm**2 / 4 * np.mean(1 / conditional_variances)
    definiteness_limit = conditional_variances.min() / 5
    accuracy_limit = conditional_variances.mean() * (tolerance / 2) ** 2
    return bool(eigenvalue_shift < min(definiteness_limit, accuracy_limit))


class ConjugateGradients(ExactSolver):
    """An exact solver that holds K as the operator `gram`, which caches what fits in memory."""

    name = "cg"
    jitter = FLOAT32_JITTER

    @classmethod
    def select_dtype(
        cls, sample_points: Points, ridge: np.ndarray, jitter: float, row_count: float
    ) -> DTypeLike:
        """Return float32 if the smallest eigenvalues outweigh the rounding of `row_count` terms.

        They are estimated from `ridge` and from the kernel at `sample_points`. The result is
        float64 for few rows, and where `jitter` is too small for a float32 preconditioner.
        """
        if select_factorization_dtype(jitter) is np.float64 or len(ridge) <= _ALWAYS_FLOAT64_ROWS:
            return np.float64
        relative_noise = np.median(ridge) / sample_points.variance
        if select_summation_dtype(relative_noise, row_count) is np.float64:
            # Fine-scale variance raises the smallest eigenvalues as noise does.
            relative_noise += estimate_fine_scale_variance(sample_points) / sample_points.variance
        return select_summation_dtype(relative_noise, row_count)

    def _precompute_factors(self) -> None:
        n = len(self.points)
        shuffled_rows = np.random.default_rng(0).permutation(self.train_count)
        self._row_order = np.append(shuffled_rows, np.arange(self.train_count, n))
        points = self.points[self._row_order]
        ridge = self.ridge[self._row_order]
        itemsize = points.dtype.itemsize
        is_large = n > _LARGE_ROW_COUNT
        is_large_and_smooth = is_large and is_smooth(points, ridge)

        landmark_count = min(max(n // 32, 256), 1024, self.train_count)
        neighbor_count = 31
        if is_large_and_smooth:
            # Steps are expensive at this size, and neighbors help little for a smooth kernel.
            affordable_count = int(MEMORY_BUDGET_BYTES / 3 / n / itemsize)
            landmark_count = max(min(n // 9, affordable_count), landmark_count)
            neighbor_count = 15
        required_bytes = n * (landmark_count * itemsize + 2000)
        backends.require_memory(
            required_bytes, f"Conjugate gradients on {n:,} rows", "Use fewer rows."
        )

        matrix_bytes = n * (n + 512) / 2 * itemsize
        cache_bytes = MEMORY_BUDGET_BYTES - required_bytes
        if is_large_and_smooth and matrix_bytes < 2 * MEMORY_BUDGET_BYTES:
            # A smooth kernel takes many steps, so it may exceed the budget to cache all of K.
            cache_bytes = matrix_bytes
        cache_bytes = min(cache_bytes, backends.get_free_memory() / 4)

        def create_operator(quantized: bool) -> backends.GramOperator:
            min_useful_bytes = matrix_bytes / (8 if quantized else 4)
            used_bytes = cache_bytes if cache_bytes > min_useful_bytes else 0
            return backends.GramOperator(points, used_bytes, quantized)

        quantization_error = backends.estimate_quantization_error(points)
        quantized = (
            is_large
            and not is_large_and_smooth
            and points.dtype == np.float32
            and quantization_error < self.tolerance * points.variance
        )
        self.gram = create_operator(quantized)
        neighbors = self.gram.find_preceding_neighbors(neighbor_count)
        self.preconditioner = Preconditioner(points, ridge, landmark_count, neighbors)
        if quantized and not _tolerates_quantization(
            quantization_error, self.preconditioner.conditional_variances, self.tolerance
        ):
            self.gram = create_operator(quantized=False)

    def solve(self, rhs: np.ndarray) -> Solution:
        """Return the solution α, of shape (n, k), for real right-hand sides `rhs` of that shape."""
        solution, _ = self._solve_masked(rhs, np.ones(rhs.shape))
        return solution

    def fit(self, y: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """Return the fit to `y`, of shape (n, k), and predictions that exclude the holdout rows.

        The two solves share each kernel evaluation. `tolerance` is relative to the error on the
        holdout rows, because a more accurate solve would not predict better.

        Raises:
            ConvergenceError: If the solve does not reach `tolerance`.
        """
        n, k = y.shape
        mask = np.ones((n, 2 * k))
        mask[self.train_count :, k:] = 0
        solution, residuals = self._solve_masked(np.hstack([y, y]), mask)
        alpha = np.ascontiguousarray(solution.require_convergence().coefficients[:, :k])
        holdout_predictions = (y - residuals[:, k:])[self.train_count :]
        return Expansion(np.arange(n), alpha), holdout_predictions

    def _solve_masked(self, rhs: np.ndarray, mask: np.ndarray) -> tuple[Solution, np.ndarray]:
        """Solve each column on the rows where `mask` is 1, and return the residuals at all rows."""
        ridge = self.ridge[self._row_order, None]
        rhs = rhs[self._row_order]
        # Norms weight each row by its inverse noise variance.
        row_weights = mask / ridge

        def compute_inner_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.einsum("ij,ij,ij->j", a, b, row_weights)

        squared_rhs_norms = compute_inner_products(rhs, rhs)

        def compute_relative_norm(residual: np.ndarray) -> float:
            """Measure `residual` against the holdout error if there is one, else against `rhs`."""
            squared_norms = compute_inner_products(residual, residual)
            if mask.all():
                return np.sqrt(divide_or_zero(squared_norms, squared_rhs_norms).max())
            holdout = slice(self.train_count, None)
            holdout_squares = (residual[holdout, rhs.shape[1] // 2 :] ** 2).mean(axis=1)
            holdout_mse = np.average(holdout_squares, weights=1 / ridge[holdout, 0])
            return np.sqrt(squared_norms.sum() / (holdout_mse * row_weights.sum() + 1e-300))

        iterates = iterate_conjugate_gradients(
            multiply=lambda vectors: self.gram @ vectors + ridge * vectors,
            precondition=lambda residual: self.preconditioner(mask * residual, mask),
            rhs=rhs,
            dtype=self.points.dtype,
        )
        smoothed_alpha = np.zeros(rhs.shape)
        smoothed_residual = rhs
        iteration_count = -1  # the first iterate is α = 0
        with backends.limit_blas_threads():
            for alpha, residual in islice(iterates, MAX_ITERATIONS + 1):
                iteration_count += 1
                # The residual is not monotonic, so apply minimal residual smoothing.
                change = residual - smoothed_residual
                step_size = divide_or_zero(
                    -compute_inner_products(smoothed_residual, change),
                    compute_inner_products(change, change),
                )
                smoothed_alpha = smoothed_alpha + step_size * (alpha - smoothed_alpha)
                smoothed_residual = smoothed_residual + step_size * change
                relative_norm = compute_relative_norm(smoothed_residual)
                if relative_norm <= self.tolerance:
                    break

        inverse_order = np.argsort(self._row_order)
        solution = Solution(
            coefficients=smoothed_alpha[inverse_order],
            converged=bool(relative_norm <= self.tolerance),
            iterations=iteration_count,
            residual=float(relative_norm),
        )
        return solution, smoothed_residual[inverse_order]
