"""Replacing X and Y by their conditional means, with bounds on the effect (Section 6.4)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.kernels.spectral import HypothesisError
from vacua.problem import Problem
from vacua.problem.arrays import compute_mean_square, to_real_columns
from vacua.problem.pairwise import compute_mean_squared_kernel, map_row_blocks
from vacua.problem.population import Population
from vacua.theory.base import Bound, build_points, encode_labels, to_atomic_problem
from vacua.theory.groups import (
    check_subspace,
    compute_group_means,
    group_by_columns,
    group_by_projection,
)


def operator_distance(problem: Problem, other: Problem, sigma: ArrayLike) -> float:
    """Compute the distance between the operators of two distributions of X (Lemma 6.13).

    Args:
        problem: The problem whose rows and weights define T.
        other: The problem that defines T̃, with the same number of columns and the same kernel.
        sigma: The metric Σ.

    Returns:
        The Hilbert-Schmidt norm of T − T̃.
    """
    if other.d != problem.d or other.kernel != problem.kernel:
        raise HypothesisError(
            "Lemma 6.13 needs problem and other to have the same number of columns and one kernel."
        )
    problem = to_atomic_problem(problem, sigma)
    other = to_atomic_problem(other, sigma)
    # Shared atoms cancel in the weights, which avoids cancellation in the sum over pairs.
    X, atom_indices = np.unique(np.vstack([problem.X, other.X]), axis=0, return_inverse=True)
    signed_weights = np.concatenate([problem.weights, -other.weights])
    atom_weights = np.bincount(atom_indices.ravel(), signed_weights)
    squared_distance = compute_mean_squared_kernel(build_points(problem, sigma, X), atom_weights)
    return max(squared_distance, 0.0) ** 0.5


class _ErrorSize(NamedTuple):
    """The size of a function e: ‖e‖², and the energy λ‖e‖² + E|e(X)|²."""

    squared_norm: float
    energy: float


class Reduction:
    """The distribution of X̃ = E[X | X_W′, X₀] and Y⁰ = E[Y | X_W′, X₀] (Section 6.4).

    The means are over the rows of a cluster that have equal X_W′, so a row without ties is
    unchanged.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        kept: A basis of W′, as column indices or as the rows of a matrix. `[]` collapses a cluster
            to its mean. A mapping gives a separate basis for each label.
        labels: The cluster X₀ of each row, of shape (n,). The default is one cluster.

    Attributes:
        reduced: The `Problem` of (X̃, Y⁰), with one row for each row of `problem`.

    Raises:
        HypothesisError: If `problem` is a population and W′ is neither 0 nor the whole space.
    """

    def __init__(
        self,
        problem: Problem,
        kept: ArrayLike | Mapping[object, ArrayLike],
        labels: ArrayLike | None = None,
    ) -> None:
        if labels is None:
            labels = np.zeros(problem.n)
        distinct_labels, cluster_indices = encode_labels(problem, labels)
        groups_in_cluster = np.zeros(problem.n, int)
        for cluster_index, label in enumerate(distinct_labels.tolist()):
            directions = _get_kept_directions(kept, label, problem.d)
            if isinstance(problem, Population) and 0 < len(directions) < problem.d:
                raise HypothesisError(
                    "Conditioning on X_W′ needs rows that tie in it, and a Population's nodes "
                    "have none. Use a product grid, or keep no direction."
                )
            mask = cluster_indices == cluster_index
            groups_in_cluster[mask] = group_by_projection(problem.X[mask], directions)

        self._original_problem = problem
        self.problem = to_atomic_problem(problem)
        groups = group_by_columns(cluster_indices, groups_in_cluster)
        X = problem.center + compute_group_means(problem.X_centered, problem.weights, groups)
        y = compute_group_means(problem.y, problem.weights, groups)
        self.reduced = self.problem.replace(X=X, y=y)

    def bounds(self, sigma: ArrayLike) -> list[Bound]:
        """Bound the effect of the reduction on the operator, the target and the minimizer.

        Let Δ𝒦 = 𝒦(X, X′) − 𝒦(X̃, X′) − 𝒦(X, X̃′) + 𝒦(X̃, X̃′), Y¹ = Y − Y⁰, and
        energy(e) = λ‖e‖² + E|e(X)|². The minimizers are f for (X, Y), f⁰ for (X, Y⁰), f¹ for
        (X, Y¹) and f̃ for (X̃, Y⁰). The intermediate function is f² = (λ + T)⁻¹𝒴̃.

        1. Lemma 6.13: ‖T − T̃‖²_HS ≤ E|Δ(𝒦²)|.
        2. Lemma 6.14: ‖𝒴⁰ − 𝒴̃‖² ≤ E|Y⁰|² (E|Δ𝒦|²)^½.
        3. Lemma 6.15: energy(f¹) ≤ E|Y¹|² (E|Δ𝒦|²)^½ / λ.
        4. Section 6.4.3, step 1: energy(f² − f⁰) ≤ E|Y⁰|² (E|Δ𝒦|²)^½ / λ.
        5. Step 2, corrected: energy(f̃ − f²) ≤ E|Y⁰|² E|Δ(𝒦²)| / λ³.
        6. By the triangle inequality, energy(f − f̃)^½ is at most the sum of the square roots of
           bounds 3 to 5. Both sides are returned squared.

        Args:
            sigma: The metric Σ.

        Returns:
            The six bounds, in that order.
        """
        problem = to_atomic_problem(self._original_problem, sigma)
        reduced = self.reduced
        n = problem.n
        lam = problem.lam
        # Each function is an expansion on the n rows of X, followed by the n rows of X̃.
        points = build_points(problem, sigma, np.vstack([problem.X, reduced.X]))
        target_error, f1, step1_error, step2_error, total_error = _measure_expansions(
            problem, points, self._compute_error_expansions(sigma, points)
        )

        delta_mean_square, mean_delta_of_squares = _compute_kernel_differences(
            points[:n], points[n:], problem.weights
        )
        Q = problem.second_moment
        Q0 = reduced.second_moment
        Q1 = compute_mean_square(problem.weights, problem.y - reduced.y)
        target_bound = Q0 * delta_mean_square**0.5
        f1_bound = Q1 * delta_mean_square**0.5 / lam
        step1_bound = target_bound / lam
        step2_bound = Q0 * mean_delta_of_squares / lam**3
        total_bound = np.sqrt([f1_bound, step1_bound, step2_bound]).sum() ** 2

        distance = operator_distance(problem, reduced, sigma)
        rounding_scale = Q / min(lam, 1)
        return [
            Bound("Lemma 6.13", distance**2, mean_delta_of_squares, scale=1),
            Bound("Lemma 6.14", target_error.squared_norm, target_bound, scale=Q),
            Bound("Lemma 6.15", f1.energy, f1_bound, scale=Q),
            Bound("Section 6.4.3, step 1", step1_error.energy, step1_bound, scale=rounding_scale),
            Bound("Section 6.4.3, step 2", step2_error.energy, step2_bound, scale=rounding_scale),
            Bound("Section 6.4, in all", total_error.energy, total_bound, scale=rounding_scale),
        ]

    def _compute_error_expansions(self, sigma: ArrayLike, points: Points) -> list[np.ndarray]:
        """Return the coefficients on `points` of 𝒴⁰ − 𝒴̃, f¹, f² − f⁰, f̃ − f² and f − f̃."""
        problem = self.problem
        n = problem.n
        F = problem.minimizer(sigma)
        y0 = to_real_columns(self.reduced.y)
        zeros = np.zeros_like(y0)
        # 𝒴⁰ and 𝒴̃ have the same coefficients, on X and on X̃ respectively.
        target_coefficients = problem.weights[:, None] * y0
        reduced_target_values = backends.multiply_gram(points[:n], points[n:], target_coefficients)
        solution = F.solver.solve(np.hstack([y0, reduced_target_values])).require_convergence()
        alpha0, beta = np.hsplit(solution.coefficients, 2)

        f = np.vstack([to_real_columns(F.alpha), zeros])
        f0 = np.vstack([alpha0, zeros])
        # (λ + T)⁻¹ = (1 − (λ + T)⁻¹T) / λ, and T𝒴̃ is the target function of the values 𝒴̃(X).
        f2 = np.vstack([-beta, target_coefficients]) / problem.lam
        f_reduced = np.vstack([zeros, to_real_columns(self.reduced.minimizer(sigma).alpha)])
        target_difference = np.vstack([target_coefficients, -target_coefficients])
        return [target_difference, f - f0, f2 - f0, f_reduced - f2, f - f_reduced]


def _get_kept_directions(
    kept: ArrayLike | Mapping[object, ArrayLike], label: object, d: int
) -> np.ndarray:
    """Return the basis of W′ that `kept` gives the cluster `label`, with shape (k, d)."""
    if not isinstance(kept, Mapping):
        return check_subspace(kept, d, "kept")
    if label not in kept:
        raise ValueError(f"kept has no entry for the label {label!r}.")
    return check_subspace(kept[label], d, "kept")


def _compute_kernel_differences(
    points: Points, reduced_points: Points, weights: np.ndarray
) -> tuple[float, float]:
    """Return E|Δ𝒦|² and E|Δ(𝒦²)|, for X at `points` and X̃ at `reduced_points`."""

    def compute_block(rows: slice) -> np.ndarray:
        original = backends.compute_gram(points[rows], points)
        right_reduced = backends.compute_gram(points[rows], reduced_points)
        left_reduced = backends.compute_gram(reduced_points[rows], points)
        both_reduced = backends.compute_gram(reduced_points[rows], reduced_points)
        delta = original - right_reduced - left_reduced + both_reduced
        delta_of_squares = original**2 - right_reduced**2 - left_reduced**2 + both_reduced**2
        return np.column_stack([delta**2 @ weights, np.abs(delta_of_squares) @ weights])

    n = len(weights)
    means = weights @ map_row_blocks(compute_block, n, 2 * n)
    return float(means[0]), float(means[1])


def _measure_expansions(
    problem: Problem, points: Points, expansions: list[np.ndarray]
) -> list[_ErrorSize]:
    """Return the size of each of `expansions` on `points`, which start with the problem's rows."""
    # One product evaluates all the expansions.
    stacked_values = backends.multiply_gram(points, points, np.hstack(expansions))
    sizes = []
    for coefficients, values in zip(
        expansions, np.hsplit(stacked_values, len(expansions)), strict=True
    ):
        squared_norm = max(float(np.sum(coefficients * values)), 0.0)
        mean_square = compute_mean_square(problem.weights, values[: problem.n])
        sizes.append(_ErrorSize(squared_norm, problem.lam * squared_norm + mean_square))
    return sizes
