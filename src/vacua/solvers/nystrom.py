"""The coarse-scale solver: the minimizer among expansions on m centers, in O(nm) time per step.

With K = k(rows, centers) and W = 1 / ridge, conjugate gradients solve (KᵀWK + K_centers) β = KᵀWy.
The same equations on a subsample give the initial point and the preconditioner (after Rudi et al.,
arXiv 1705.10958). The rows enter only through sums, so they need not be in memory.
"""

from itertools import islice
from typing import ClassVar

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.backends.threads import compute_chunk_ranges
from vacua.solvers.base import ConvergenceError, LinearSolver
from vacua.solvers.blocks import RowBlock
from vacua.solvers.expansion import Expansion
from vacua.solvers.iteration import iterate_conjugate_gradients
from vacua.solvers.normal_equations import (
    compute_normal_equations,
    factorize_centers,
    factorize_normal_matrix,
)
from vacua.solvers.preconditioner import Landmarks, is_smooth

MAX_CENTERS = 2048
MAX_ITERATIONS = 300
_SUBSAMPLE_ROWS = 16 * MAX_CENTERS
_REDUCED_CENTER_COUNTS = 128, 256, 512, 1024  # tried in turn before MAX_CENTERS
_CENTERS_WITH_LOCAL_EXPERTS = 1024
_MIN_FINE_SCALE_VARIANCE = 0.1  # relative to the noise variance
_TOLERANCE = 0.05  # the squared error of the solve, relative to the squared error due to noise


def _compute_unexplained_variances(points: Points) -> np.ndarray:
    """Return, for each m, the mean variance of the last eighth of `points` given the first m."""
    probe_count = -(-len(points) // 8)
    landmarks = Landmarks(points.to_dtype(np.float64), np.zeros(len(points)))
    squared_entries = backends.to_host(landmarks.factor[-probe_count:]) ** 2
    variance_by_landmark = squared_entries.mean(axis=0)
    return variance_by_landmark[::-1].cumsum()[::-1][: len(points) - probe_count]


def estimate_fine_scale_variance(points: Points) -> float:
    """Return the kernel variance that about `MAX_CENTERS` / 2 centers leave unexplained.

    `points` must be in random order: the leading ones serve as the centers and as the probes.
    """
    unexplained_variances = _compute_unexplained_variances(points[: MAX_CENTERS // 2])
    if not len(unexplained_variances):
        return points.variance
    return float(unexplained_variances[-1])


def has_fine_scale(unexplained_variance: float, ridge: np.ndarray) -> bool:
    """Return whether `unexplained_variance` is significant relative to the noise in `ridge`."""
    return bool(unexplained_variance >= _MIN_FINE_SCALE_VARIANCE * np.median(ridge))


def choose_centers(
    points: Points,
    ridge: np.ndarray,
    row_count: float,
    has_local_experts: bool = False,
    max_count: int | None = None,
) -> np.ndarray:
    """Draw random centers, and fewer than `MAX_CENTERS` if those explain nearly all the variance.

    In a fit of m coefficients, noise causes a squared error of about ridge · m / `row_count`. The
    unexplained variance is negligible if it is small relative to that error.

    Args:
        points: The n rows to draw from.
        ridge: The noise variance of each row, of shape (n,).
        row_count: The effective number of rows to fit, including streamed ones.
        has_local_experts: Whether local experts will fit the residuals. For a rough kernel they
            fit everything that the second half of the centers would, so that half is omitted.
        max_count: A limit below `MAX_CENTERS`.

    Returns:
        The ascending indices of the centers in `points`.
    """
    rng = np.random.default_rng(0)
    candidates = rng.choice(len(points), min(len(points), max_count or MAX_CENTERS), replace=False)
    unexplained_variances = _compute_unexplained_variances(points[candidates])
    if (
        has_local_experts
        and len(unexplained_variances) > _CENTERS_WITH_LOCAL_EXPERTS
        and has_fine_scale(unexplained_variances[_CENTERS_WITH_LOCAL_EXPERTS], ridge)
        and not is_smooth(points[candidates], ridge[candidates])
    ):
        return np.sort(candidates[:_CENTERS_WITH_LOCAL_EXPERTS])

    tolerance_per_center = _TOLERANCE / 5 * np.median(ridge) / row_count
    for m in _REDUCED_CENTER_COUNTS:
        if m < len(unexplained_variances) and unexplained_variances[m] < tolerance_per_center * m:
            return np.sort(candidates[:m])
    return np.sort(candidates)


class Nystrom(LinearSolver):
    """An approximate solver on random centers, which also fits streamed rows.

    It iterates in the whitened variables w = Lᵀβ, where LLᵀ is the kernel matrix of the centers.
    Two fits share each kernel evaluation: one to all rows, and one without the holdout rows.
    """

    name = "nystrom"
    max_centers: ClassVar[int | None] = None

    @backends.with_single_blas_thread
    def _precompute_factors(self) -> None:
        row_count = len(self.points) + (self.streamed.effective_row_count if self.streamed else 0)
        self.center_indices = choose_centers(
            self.points, self.ridge, row_count, self._has_local_experts(), self.max_centers
        )
        self.centers = self.points[self.center_indices]
        self.landmarks = factorize_centers(self.centers)
        self._center_factor = np.array(backends.to_host(self.landmarks.factor), float, order="C")
        self._sum_streamed_blocks = None
        if self.streamed:
            self._sum_streamed_blocks = self.streamed.create_block_reducer(self.centers)

    def _has_local_experts(self) -> bool:
        """Return whether local experts will fit what the centers leave unexplained."""
        return False

    def fit(self, y: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """Return the fit to `y`, of shape (n, k), and predictions that exclude the holdout rows."""
        beta, beta_without_holdout = np.hsplit(self._fit_with_and_without_holdout(y), 2)
        holdout_predictions = backends.multiply_gram(
            self.points[self.train_count :], self.centers, beta_without_holdout
        )
        return Expansion(self.center_indices, np.ascontiguousarray(beta)), holdout_predictions

    def _fit_with_and_without_holdout(self, y: np.ndarray) -> np.ndarray:
        """Return β of shape (m, 2k): the fit to all rows, then the fit without the holdout rows."""
        block = RowBlock(self.points, y, self.ridge, self.centers)
        self._train_block = block[: self.train_count]
        self._holdout_block = block[self.train_count :]
        with backends.limit_blas_threads():
            initial_w = self._solve_on_subsample()
            iterates = iterate_conjugate_gradients(
                multiply=self._multiply_normal_matrix,
                precondition=self._precondition_residual,
                rhs=-self._multiply_normal_matrix(initial_w, subtract_targets=True),
            )
            for iteration, (correction, residual) in enumerate(islice(iterates, MAX_ITERATIONS)):
                w = initial_w + correction
                preconditioned = self._precondition_residual(residual)
                squared_errors = np.einsum("ij,ij->j", residual, preconditioned)
                if (squared_errors <= self._compute_error_tolerances(w)).all():
                    return np.ascontiguousarray(self._unwhiten_coefficients(w))
                self.report_progress(0.5 * (1 - 0.8 ** (iteration + 1)))
        raise ConvergenceError(
            f"The Nyström solve did not converge in {MAX_ITERATIONS} iterations. Raise lam, or "
            "check for a few rows whose weights are far larger than the others."
        )

    def _solve_on_subsample(self) -> np.ndarray:
        """Return the initial w, from a subsample that is reweighted to represent all rows.

        This also sets the preconditioner and the estimate of the degrees of freedom.
        """
        block = self._train_block
        total_weight = block.compute_total_weight()
        if self._sum_streamed_blocks:
            total_weight = total_weight + self._sum_streamed_blocks(RowBlock.compute_total_weight)
        rng = np.random.default_rng(1)
        subsample_size = min(self.train_count, _SUBSAMPLE_ROWS)
        subsample = rng.choice(self.train_count, subsample_size, replace=False)
        weights = total_weight / block.ridge[subsample] / (1 / block.ridge[subsample]).sum()

        def reduce_chunk(chunk_range: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
            start, stop = chunk_range
            rows = subsample[start:stop]
            return compute_normal_equations(
                self.landmarks, block.points[rows], block.y[rows], weights[start:stop]
            )

        m = len(self.centers)
        matrix = np.zeros((m, m))
        rhs = np.zeros((m, block.y.shape[1]))
        chunk_ranges = compute_chunk_ranges(subsample_size, 4096)
        for chunk_matrix, chunk_rhs in backends.map_tasks(reduce_chunk, chunk_ranges):
            matrix += chunk_matrix
            rhs += chunk_rhs
        self._subsample_factor = factorize_normal_matrix(matrix, self.centers.dtype)
        pivots = self._subsample_factor.diagonal()
        self._degrees_of_freedom = max(float((1 - pivots**-2).sum()), 1.0)
        return np.tile(backends.solve_cholesky(self._subsample_factor, rhs), 2)

    def _unwhiten_coefficients(self, w: np.ndarray) -> np.ndarray:
        """Return β = L⁻ᵀw."""
        vectors = np.array(w.T, order="C")
        return backends.solve_triangular(self._center_factor, vectors, transpose=True).T

    def _precondition_residual(self, residual: np.ndarray) -> np.ndarray:
        return backends.solve_cholesky(self._subsample_factor, residual)

    def _multiply_normal_matrix(self, w: np.ndarray, subtract_targets: bool = False) -> np.ndarray:
        """Return the normal matrix times `w`, minus the right-hand side if `subtract_targets`."""
        beta = self._unwhiten_coefficients(w)
        train_product = self._train_block.compute_normal_product(beta, subtract_targets)
        if self._sum_streamed_blocks:
            train_product = train_product + self._sum_streamed_blocks(
                RowBlock.compute_normal_product, beta, subtract_targets
            )
        product = self._holdout_block.compute_normal_product(beta, subtract_targets)
        product[:, w.shape[1] // 2 :] = 0  # the second fit excludes the holdout rows
        product += train_product
        vectors = np.array(product.T, order="C")
        return backends.solve_triangular(self._center_factor, vectors).T + w

    def _compute_error_tolerances(self, w: np.ndarray) -> np.ndarray:
        """Return the acceptable squared error of the solve, for each column of `w`.

        Noise adds about one mean squared residual to the error for each degree of freedom.
        """
        has_holdout = self.train_count < len(self.points)
        block = self._holdout_block if has_holdout else self._train_block
        beta_without_holdout = self._unwhiten_coefficients(w[:, w.shape[1] // 2 :])
        predictions = backends.multiply_gram(block.points, self.centers, beta_without_holdout)
        rounding_errors = np.finfo(self.centers.dtype).eps * (1 + block.y**2)
        squared_residuals = (predictions - block.y) ** 2 + rounding_errors
        mean_squared_residuals = (squared_residuals / block.ridge[:, None]).mean(axis=0)
        return np.tile(_TOLERANCE * self._degrees_of_freedom * mean_squared_residuals, 2)


class LowRankNystrom(Nystrom):
    """The solver for an additive kernel, whose posterior has a few hundred degrees of freedom."""

    max_centers = 512
