"""The search space: J and its derivatives, in local frames that are independent of units."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np
from scipy.optimize import brentq
from scipy.spatial import KDTree

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Profile, Term
from vacua.landscape.frames import Frame, compute_whitening_frame
from vacua.landscape.sampling import (
    compute_row_importance,
    sample_systematically,
    subsample_problem,
)
from vacua.problem import DivergentGradientError, Problem
from vacua.problem.population import Population

_MIN_FRAME_ROWS = 400
_MAX_FRAME_ROWS = 1000
_FRAME_PAIRS = 1000
_MAX_GAP_QUERIES = 400
_MAX_PARALLEL_ROWS = 3000
_MAX_KERNEL_LENGTH = 1e30
_PERTURBATION = 1e-6
# The condition number at which a Gram matrix keeps five digits of its smallest eigenvalue.
_MAX_CONDITION_NUMBER = 3e5


def compute_kernel_length(kernel: Profile, level: float = 1 / math.e) -> float:
    """Return the distance s at which `kernel`, 𝒦(s²), falls to `level`, capped at 1e30."""

    def compute_excess(log_distance: float) -> float:
        return float(kernel([math.exp(2 * log_distance)])[0]) - level

    log_bound = math.log(_MAX_KERNEL_LENGTH)
    if compute_excess(log_bound) > 0:
        return _MAX_KERNEL_LENGTH
    return math.exp(brentq(compute_excess, -log_bound, log_bound))


def make_points(problem: Problem, features: np.ndarray) -> Points:
    """Return `features`, (n, rank), as backend points under the kernel of `problem`."""
    return Points([Term(problem.kernel)], [features])


def compute_feature_gram(problem: Problem, features: np.ndarray) -> np.ndarray:
    """Return the Gram matrix, (n, n), of `features`, (n, rank), under the kernel of `problem`."""
    return backends.compute_gram(make_points(problem, features))


class SearchSpace:
    """A problem and the geometry of its data. Nothing here depends on the units of X.

    Attributes:
        source: The problem as passed.
        problem: The copy on which J is evaluated. A population's quadrature is fixed in it.
        whitening: The frame in which X has unit covariance.
        dimension: The number of directions in which X varies.
        kernel_length: The distance at which the kernel falls to 1/e.
        origin: The map with no rows, (0, d), which is Σ = 0.
    """

    def __init__(self, problem: Problem) -> None:
        self.source = problem
        self.problem = problem.fixed() if isinstance(problem, Population) else copy.copy(problem)
        self.whitening = compute_whitening_frame(problem)
        self.dimension = len(self.whitening.rows)
        self.kernel_length = compute_kernel_length(problem.kernel)
        self.origin = np.zeros((0, problem.d))
        # A subsample with few rows for each column is constant in directions where X is not.
        frame_row_count = int(np.clip(2 * self.dimension, _MIN_FRAME_ROWS, _MAX_FRAME_ROWS))
        self._frame_sample = subsample_problem(problem, frame_row_count)

    def copy_for_task(self) -> SearchSpace:
        """Return a shallow copy with its own cache of the latest solve, for one parallel task."""
        task_space = copy.copy(self)
        task_space.problem = copy.copy(self.problem)
        return task_space

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> list[Result]:
        """Return `function` of each of `tasks`, in order.

        Small problems run one task a thread, which uses the cores better than parallel solves do.
        Large problems run the tasks in sequence, to limit memory.
        """
        if self.problem.n <= _MAX_PARALLEL_ROWS:
            return backends.parallel_map(function, tasks)
        return [function(task) for task in tasks]

    def compute_value(self, U: np.ndarray) -> float:
        """Return J at the map U, (rank, d)."""
        return self.problem.value(U=U)

    def compute_value_and_gradient(self, U: np.ndarray, frame: Frame) -> tuple[float, np.ndarray]:
        """Return J at U, (rank, d), and ∂J/∂V, (rank, dimension), where U = V · `frame.rows`.

        At a cusp of a nonsmooth kernel, the gradient is that of a slightly perturbed U.
        """
        value = self.compute_value(U)
        try:
            return value, self.problem.gradient(U=U) @ frame.rows.T
        except DivergentGradientError:
            return value, self._compute_perturbed_gradient(U, frame)[: len(U)]

    def compute_first_variation(self, U: np.ndarray, frame: Frame) -> np.ndarray:
        """Return DJ at U in `frame`, (dimension, dimension).

        Where DJ diverges, the result is very large and has the sign of the divergence.
        """
        half_variation = self._compute_perturbed_gradient(U, frame)[len(U) :] / (4 * _PERTURBATION)
        return half_variation + half_variation.T

    def _compute_perturbed_gradient(self, U: np.ndarray, frame: Frame) -> np.ndarray:
        """Return ∂J/∂V for U extended to full rank by a small multiple of the frame's rows."""
        perturbed_U = np.vstack([U, _PERTURBATION * frame.rows])
        return self.problem.gradient(U=perturbed_U) @ frame.rows.T

    def sample_pair_differences(self, U: np.ndarray) -> np.ndarray:
        """Return x − x′, (pairs, d), for typical pairs of distinct points that interact under U.

        Pairs are drawn in proportion to their squared kernel value. The result may have no rows.
        """
        sample = self._frame_sample
        X = sample.X - self.problem.center
        row_weights = sample.weights * compute_row_importance(sample)
        gram = compute_feature_gram(self.problem, X @ U.T)
        pair_weights = np.triu(gram, 1) ** 2 * np.outer(row_weights, row_weights)
        if not pair_weights.any():
            return self.origin
        pairs = sample_systematically(pair_weights.ravel(), _FRAME_PAIRS + 2 * self.dimension)
        i, j = np.divmod(pairs, len(X))
        differences = X[i] - X[j]
        return differences[differences.any(axis=1)]

    def compute_local_frame(self, U: np.ndarray) -> Frame:
        """Return a frame in which a unit step from U, in any direction, changes the kernel by O(1).

        It whitens the pairs that interact, so it follows a narrow cluster down to its own scale.
        """
        if not self.dimension:
            return self.whitening
        rows, dual = self.whitening
        differences = self.sample_pair_differences(U) @ rows.T
        pair_map = _compute_whitening_map(differences) * self.kernel_length / 2
        singular_values, axes = _compute_right_svd(np.vstack([pair_map, U @ dual]))
        return Frame(
            rows=singular_values[:, None] * axes @ rows,
            dual=dual @ axes.T / singular_values,
        )

    def compute_ray_range(self, U: np.ndarray) -> tuple[float, float]:
        """Return the smallest and the largest multiple of U between which J varies.

        At the first the kernel is nearly constant. At the second nearly all points are isolated.
        """
        Z = np.unique(self.problem.X_centered @ U.T, axis=0)
        diameter = float(np.linalg.norm(np.ptp(Z, axis=0)))
        if not diameter:
            return 1.0, 1.0
        stride = math.ceil(len(Z) / _MAX_GAP_QUERIES)
        neighbor_distances = KDTree(Z).query(Z[::stride], [2])[0]
        finest_gap = max(float(np.quantile(neighbor_distances, 0.05)), 1e-15 * diameter)
        # Under a small λ, J already responds to a kernel that is nearly constant.
        relative_diameter = float(np.clip(math.sqrt(self.problem.lam), 0.02, 1)) / 2
        min_multiple = relative_diameter * self.kernel_length / diameter
        max_multiple = 3 * self.kernel_length / finest_gap
        return min_multiple, max_multiple

    def iterate_ray_values(self, U: np.ndarray, end_multiple: float) -> Iterator[float]:
        """Yield J at 2U, 4U, … (or at U/2, U/4, …), until the multiple reaches `end_multiple`."""
        octaves = math.log2(end_multiple)
        for step in range(1, math.ceil(abs(octaves)) + 1):
            yield self.compute_value(U * 2 ** math.copysign(step, octaves))


def _compute_whitening_map(differences: np.ndarray) -> np.ndarray:
    """Return a square map that gives `differences` a unit second moment on their span."""
    count, dimension = differences.shape
    with suppress(np.linalg.LinAlgError):
        factor = np.linalg.cholesky(differences.T @ differences / (count or 1))
        inverse = backends.solve_triangular(np.ascontiguousarray(factor), np.eye(dimension)).T
        condition_number = np.linalg.norm(inverse) * (np.linalg.norm(factor) + 1e-6)
        if condition_number < _MAX_CONDITION_NUMBER:
            return inverse
    padding = np.zeros((max(dimension - count, 0), dimension))
    padded = np.vstack([differences, padding])
    singular_values, axes = _compute_right_svd(padded / math.sqrt(count or 1))
    is_tied = singular_values < 1e-12  # every pair is tied along such an axis
    return axes / np.where(is_tied, 1, singular_values)[:, None]


def _compute_right_svd(tall_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values and right singular vectors, without computing the left ones."""
    eigenvalues, eigenvectors = np.linalg.eigh(tall_matrix.T @ tall_matrix)
    if eigenvalues[0] * _MAX_CONDITION_NUMBER**2 > eigenvalues[-1]:
        return np.sqrt(eigenvalues[::-1]), eigenvectors.T[::-1]
    _, singular_values, axes = np.linalg.svd(np.linalg.qr(tall_matrix, mode="r"))
    return singular_values, axes


def compute_barrier_height(
    path_values: Iterable[float], start_value: float, cutoff: float = math.inf
) -> float:
    """Return the largest excess of `path_values` over `start_value` before they fall below it.

    The iteration ends early once the excess reaches `cutoff`.
    """
    height = 0.0
    for value in path_values:
        height = max(height, value - start_value)
        if value < start_value * (1 - 1e-7) or height >= cutoff:
            break
    return height
