"""Fitting clusters separately: its error bounds, and iteration to the exact fit (Section 6.3)."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from vacua import backends
from vacua.problem import Problem
from vacua.problem.arrays import compute_mean_square, from_real_columns, to_real_columns
from vacua.problem.pairwise import compute_bilinear_form, map_row_blocks
from vacua.solvers import ConvergenceError, ExactSolver
from vacua.solvers.groups import split_rows_by_group
from vacua.theory.base import (
    Bound,
    build_points,
    compute_features,
    encode_labels,
    to_atomic_problem,
)
from vacua.theory.groups import cluster_by_single_linkage
from vacua.theory.space import KernelSum, solution


def find_clusters(problem: Problem, sigma: ArrayLike, count: int | None = None) -> np.ndarray:
    """Cluster the rows by single linkage in the distance of Σ. Identical rows share a cluster.

    Args:
        problem: The problem whose rows are clustered.
        sigma: The metric Σ.
        count: The number of clusters. By default, clusters are merged until 𝒦 ≤ λ/2 between any
            two, which guarantees that `Decoupling.iterate` contracts.

    Returns:
        Each row's cluster index, of shape (n,).
    """
    features = compute_features(problem, sigma)
    if count is not None:
        if not isinstance(count, int | np.integer) or not 1 <= count <= problem.n:
            raise ValueError(f"count must be an integer from 1 to {problem.n}, not {count!r}.")
        return cluster_by_single_linkage(features, cluster_count=count)
    # The threshold is the first grid point beyond which |𝒦| stays at or below λ/2.
    squared_distances = np.geomspace(1e-40, 1e40, 8001)
    is_coupled = np.abs(problem.kernel(squared_distances[:-1])) > problem.lam / 2
    threshold_index = np.flatnonzero(is_coupled).max(initial=-1) + 1
    max_distance = np.sqrt(squared_distances[threshold_index])
    return cluster_by_single_linkage(features, max_distance=max_distance)


class Iteration(NamedTuple):
    """The result of `Decoupling.iterate`.

    Attributes:
        minimizer: The exact minimizer of the whole problem.
        value: The objective J.
        residuals: The relative residual (E|Z|² / E|Y|²)^½ after each step.
    """

    minimizer: KernelSum
    value: float
    residuals: np.ndarray


class Decoupling:
    """The decoupled fit f̃ = Σ fᵢ of Section 6.3, where fᵢ is fitted to cluster i alone.

    Each cluster keeps its weights from the whole problem, without renormalization. The residual Z
    of the decoupled fit is, at each row, minus the sum of the other clusters' fits.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        labels: Each row's cluster, of shape (n,). The default comes from `find_clusters`.

    Attributes:
        labels: Each row's cluster, of shape (n,).
        names: The distinct labels, in the order of `values` and `interactions`.
        values: The objective Jᵢ of each cluster.
        minimizer: f̃, as a `KernelSum`.
    """

    def __init__(self, problem: Problem, sigma: ArrayLike, labels: ArrayLike | None = None) -> None:
        if labels is None:
            labels = find_clusters(problem, sigma)
        self.names, self._cluster_indices = encode_labels(problem, labels)
        self.labels = self.names[self._cluster_indices]
        problem = to_atomic_problem(problem, sigma)
        self.problem = problem
        self.sigma = sigma
        self._points = build_points(problem, sigma)
        self._cluster_rows = split_rows_by_group(self._cluster_indices)

        self._solvers: list[ExactSolver] = []
        values = []
        alpha = np.zeros_like(problem.y)
        for rows in self._cluster_rows:
            # `Problem` normalizes its weights, so λ and J are rescaled to compensate.
            weights = problem.weights[rows]
            probability = weights.sum()
            cluster_problem = problem.replace(
                X=problem.X[rows], y=problem.y[rows], weights=weights, lam=problem.lam / probability
            )
            F = cluster_problem.minimizer(sigma)
            alpha[rows] = F.alpha
            values.append(probability * F.value)
            self._solvers.append(F.solver)
        self.values = np.array(values)
        self.minimizer = KernelSum(problem, sigma, problem.X, alpha)

    def part(self, label: object) -> KernelSum:
        """Return the fit fᵢ of the cluster whose label is `label`."""
        mask = self.labels == label
        if not mask.any():
            raise ValueError(f"No cluster has the label {label!r}.")
        centers = self.minimizer.centres[mask]
        return KernelSum(self.problem, self.sigma, centers, self.minimizer.coefficients[mask])

    @cached_property
    def interactions(self) -> np.ndarray:
        """The matrix E[χᵢχ′ⱼ𝒦²], of shape (clusters, clusters). It takes O(n × clusters) memory."""
        n = self.problem.n
        cluster_count = len(self.names)
        backends.require_memory(
            24 * n * cluster_count,
            f"The interaction matrix of {cluster_count:,} clusters",
            "Use fewer clusters.",
        )
        weighted_indicators = sparse.csr_array(
            (self.problem.weights, (np.arange(n), self._cluster_indices))
        )

        def compute_block(rows: slice) -> np.ndarray:
            return backends.compute_gram(self._points[rows], self._points) ** 2

        return compute_bilinear_form(compute_block, weighted_indicators, weighted_indicators)

    def _compute_cross_gram(self, rows: slice) -> np.ndarray:
        """Return `rows` of the Gram matrix, with 0 for pairs in the same cluster."""
        gram = backends.compute_gram(self._points[rows], self._points)
        is_cross_pair = self._cluster_indices[rows, None] != self._cluster_indices
        return np.where(is_cross_pair, gram, 0.0)

    @cached_property
    def coupling(self) -> float:
        """S, the sum of the off-diagonal entries of `interactions`."""
        weights = self.problem.weights
        return float(
            compute_bilinear_form(
                lambda rows: self._compute_cross_gram(rows) ** 2, weights, weights
            )
        )

    @property
    def contraction(self) -> float:
        """The bound √S/λ on the factor by which a step of `iterate` multiplies the norm of Z."""
        return self.coupling**0.5 / self.problem.lam

    def _compute_residual(self, alpha: np.ndarray) -> np.ndarray:
        """Return Z for per-cluster fits with the real coefficients `alpha`, of shape (n, k)."""
        n = len(alpha)
        return -map_row_blocks(lambda rows: self._compute_cross_gram(rows) @ alpha, n, n)

    def bounds(self) -> list[Bound]:
        """Bound the error e = f − f̃ of the decoupled fit against the exact minimizer f.

        With Q = E|Y|² and S = `coupling`:

        1. Theorem 6.10, (47): E|Z|² ≤ QS / λ².
        2. Theorem 6.10, (48): λ‖e‖² + E|Z − e|² ≤ E|Z|².
        3. Corollary 6.11, with the constant 1 in place of 4: λ‖e‖² + E|e|² ≤ QS / λ².
        4. Theorem 6.12, corrected: |J − ΣJᵢ| ≤ Q√S / (2λ).

        Returns:
            The four bounds, in that order.
        """
        problem = self.problem
        Q = problem.second_moment
        contraction = self.contraction
        residual_columns = self._compute_residual(to_real_columns(self.minimizer.coefficients))
        Z = from_real_columns(residual_columns, problem.y)
        Z_mean_square = compute_mean_square(problem.weights, Z)
        error = solution(problem, self.sigma) - self.minimizer
        remainder = compute_mean_square(problem.weights, Z - error(problem.X))
        deviation = problem.lam * error.squared_norm + remainder
        value_error = abs(problem.value(self.sigma) - self.values.sum())
        rounding_scale = 1e-6 * Q
        return [
            Bound("Theorem 6.10, (47)", Z_mean_square, Q * contraction**2, scale=rounding_scale),
            Bound("Theorem 6.10, (48)", deviation, Z_mean_square, scale=rounding_scale),
            Bound("Corollary 6.11", error.energy(), Q * contraction**2, scale=rounding_scale),
            Bound("Theorem 6.12", value_error, Q * contraction / 2, scale=Q),
        ]

    def iterate(self, tolerance: float = 1e-10, max_steps: int = 1000) -> Iteration:
        """Refine the decoupled fit to the exact one, by repeatedly fitting Z in place of Y.

        This block Jacobi iteration converges if `contraction` is below 1, and often otherwise.

        Args:
            tolerance: The relative residual (E|Z|² / E|Y|²)^½ at which to stop.
            max_steps: The maximum number of steps.

        Returns:
            The exact minimizer, J, and the residual after each step.

        Raises:
            vacua.solvers.ConvergenceError: As soon as a step proves that the iteration diverges,
                or after `max_steps`.
        """
        problem = self.problem
        y = to_real_columns(problem.y)
        update = to_real_columns(self.minimizer.coefficients).copy()
        alpha = update.copy()
        squared_norm = float(np.sum(y * update))
        relative_residuals = []
        for _ in range(max_steps):
            Z = self._compute_residual(update)
            Z_mean_square = compute_mean_square(problem.weights, Z)
            relative_residuals.append((Z_mean_square / (problem.second_moment or 1)) ** 0.5)
            if relative_residuals[-1] <= tolerance:
                coefficients = from_real_columns(alpha, problem.y)
                return Iteration(
                    minimizer=KernelSum(problem, self.sigma, problem.X, coefficients),
                    value=problem.lam / 2 * float(np.sum(y * alpha)),
                    residuals=np.array(relative_residuals),
                )

            for rows, solver in zip(self._cluster_rows, self._solvers, strict=True):
                update[rows] = solver.solve(Z[rows]).require_convergence().coefficients
            alpha += update
            # The iteration is self-adjoint in the squared norm Z·update, so once that norm grows,
            # it grows at every later step.
            previous_squared_norm = squared_norm
            squared_norm = float(np.sum(Z * update))
            if squared_norm >= previous_squared_norm:
                growth = (squared_norm / previous_squared_norm) ** 0.5
                failure = f"cannot contract: a step multiplies Z by {growth:.3g}"
                break
        else:
            failure = f"has not reached tolerance={tolerance:g} in {max_steps} steps"
        raise ConvergenceError(
            f"The cluster iteration {failure}. Convergence is guaranteed if √S/λ < 1, and that is "
            f"{self.contraction:.3g}. Merge the clusters that interact most (Remark 12)."
        )
