"""The derivative of the minimizer, the Hessian of J, and regularity at the boundary (Section 4)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Gaussian, Profile, Term
from vacua.kernels.spectral import HypothesisError
from vacua.problem import Minimizer, Problem, factor_metric
from vacua.problem.arrays import from_real_columns, to_real_columns
from vacua.problem.pairwise import (
    RowBlockFunction,
    compute_bilinear_form,
    compute_pair_moment,
    map_row_blocks,
)
from vacua.problem.validation import check_finite_array, check_points, check_profile
from vacua.theory.base import Bound, to_atomic_problem
from vacua.theory.groups import group_by_projection

_DERIVATIVE_SYMBOLS = {1: "𝒦′", 2: "𝒦″"}


def _make_squared_distances(A: np.ndarray, B: np.ndarray) -> RowBlockFunction:
    """Return a function that gives |a − b|² for a block of the rows of `A` and all rows of `B`."""
    # `Points` needs a profile, on which the distances do not depend.
    terms = [Term(Gaussian())]
    row_points = Points(terms, [A])
    column_points = Points(terms, [B])
    return lambda rows: backends.compute_distances(row_points[rows], column_points)


def _make_quadratic_forms(direction: np.ndarray, A: np.ndarray, B: np.ndarray) -> RowBlockFunction:
    """Return a function that gives (a − b)ᵀ direction (a − b) for a block of `A` and all of `B`.

    The indefinite form is a difference of two squared distances. Those are computed from direct
    differences, which avoids the cancellation of expanding the square.
    """
    scales = np.sqrt(np.abs(direction).max(axis=0))
    scales[scales == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(direction / np.outer(scales, scales))
    factor = scales[:, None] * eigenvectors * np.sqrt(np.abs(eigenvalues))
    positive_factor = factor[:, eigenvalues > 0]
    negative_factor = factor[:, eigenvalues <= 0]
    compute_positive_part = _make_squared_distances(A @ positive_factor, B @ positive_factor)
    compute_negative_part = _make_squared_distances(A @ negative_factor, B @ negative_factor)
    return lambda rows: compute_positive_part(rows) - compute_negative_part(rows)


@dataclass(frozen=True, repr=False)
class MinimizerDerivative:
    """The directional derivative of F_Σ(x) with respect to Σ. Call it on `X` of shape (m, d).

    Attributes:
        minimizer: F_Σ.
        direction: The symmetric direction of the change in Σ, of shape (d, d).
        X_centered: The problem's centered rows, of shape (n, d).
        alpha_derivative: The derivative of the coefficients α, as real columns of shape (n, k).
    """

    minimizer: Minimizer
    direction: np.ndarray
    X_centered: np.ndarray
    alpha_derivative: np.ndarray

    def __call__(self, X: ArrayLike) -> np.ndarray:
        """Return the derivative at each row of `X`, with shape (m,) or (m, targets)."""
        F = self.minimizer
        coefficient_part = backends.multiply_gram(
            F.transform_inputs(X), F.solver.points, self.alpha_derivative
        )
        kernel_part = _differentiate_at_fixed_alpha(F, self.direction, self.X_centered, X)
        return from_real_columns(coefficient_part + kernel_part, F.alpha)


def _differentiate_at_fixed_alpha(
    F: Minimizer, direction: np.ndarray, X_centered: np.ndarray, queries: ArrayLike
) -> np.ndarray:
    """Return Σ_j α_j 𝒦′ (x − x_j)ᵀ direction (x − x_j) at each query x, as real columns."""
    query_points = F.transform_inputs(queries)
    queries_centered = check_points(queries, len(F.centre)) - F.centre
    compute_quadratic_forms = _make_quadratic_forms(direction, queries_centered, X_centered)
    alpha = to_real_columns(F.alpha)

    def compute_block(rows: slice) -> np.ndarray:
        derivatives = backends.compute_gram(query_points[rows], F.solver.points, order=1)
        return (derivatives * compute_quadratic_forms(rows)) @ alpha

    return map_row_blocks(compute_block, len(queries_centered), len(X_centered))


def _require_differentiable(problem: Problem, sigma: ArrayLike, order: int) -> None:
    """Raise if `sigma` merges distinct rows and the derivative of 𝒦 of `order` is unbounded."""
    if np.isfinite(_estimate_supremum(problem.kernel, order)):
        return
    groups = group_by_projection(problem.X, factor_metric(sigma, problem.d))
    if groups.max() < problem.atoms.max():
        raise HypothesisError(
            f"Σ is singular and merges distinct points, so this needs {_DERIVATIVE_SYMBOLS[order]} "
            f"to be bounded at 0, and that of {problem.kernel} is not. Use a Σ of full rank."
        )


def _check_direction(direction: ArrayLike, d: int) -> np.ndarray:
    """Return `direction`, which may be a diagonal or a scalar, as a symmetric (d, d) matrix."""
    matrix = check_finite_array("direction", direction)
    if matrix.shape in ((), (d,)):
        matrix = matrix * np.eye(d)
    if matrix.shape != (d, d) or np.abs(matrix - matrix.T).max() > 1e-8 * np.abs(matrix).max():
        raise ValueError(f"direction must be a symmetric {d} × {d} matrix.")
    return matrix


def minimizer_derivative(
    problem: Problem, sigma: ArrayLike, direction: ArrayLike
) -> MinimizerDerivative:
    """Differentiate the minimizer F_Σ along a direction in Σ (Proposition 4.3).

    The derivative solves the integral equation (35), which takes one more linear solve.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        direction: A symmetric matrix of shape (d, d), a diagonal, or a scalar multiple of I.

    Returns:
        A function that maps an array of shape (m, d) to the derivative of F_Σ at each row.

    Raises:
        HypothesisError: If Σ merges distinct rows and 𝒦′ is unbounded at 0.
    """
    problem = to_atomic_problem(problem, sigma)
    direction = _check_direction(direction, problem.d)
    _require_differentiable(problem, sigma, order=1)
    F = problem.minimizer(sigma)
    kernel_part = _differentiate_at_fixed_alpha(F, direction, problem.X_centered, problem.X)
    alpha_derivative = F.solver.solve(-kernel_part).require_convergence().coefficients
    return MinimizerDerivative(F, direction, problem.X_centered, alpha_derivative)


def hessian_product(problem: Problem, sigma: ArrayLike, direction: ArrayLike) -> np.ndarray:
    """Compute a Hessian-vector product of J, by differentiating the gradient (34).

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        direction: A symmetric matrix of shape (d, d), a diagonal, or a scalar multiple of I.

    Returns:
        The derivative of DJ along `direction`, of shape (d, d).

    Raises:
        HypothesisError: If Σ merges distinct rows and 𝒦″ is unbounded at 0.
    """
    problem = to_atomic_problem(problem, sigma)
    _require_differentiable(problem, sigma, order=2)
    derivative = minimizer_derivative(problem, sigma, direction)
    points = derivative.minimizer.solver.points
    X = problem.X_centered
    alpha = to_real_columns(derivative.minimizer.alpha)

    # By the product rule, one part differentiates α_i ᾱ_j and the other 𝒦′.
    left = np.hstack([alpha, derivative.alpha_derivative])
    right = np.hstack([derivative.alpha_derivative, alpha])
    coefficient_part = compute_pair_moment(points, X, lambda rows: left[rows] @ right.T)

    compute_quadratic_forms = _make_quadratic_forms(derivative.direction, X, X)

    def compute_pair_weights(rows: slice) -> np.ndarray:
        return np.dot(alpha[rows], alpha.T) * compute_quadratic_forms(rows)

    kernel_part = compute_pair_moment(points, X, compute_pair_weights, order=2)
    return -problem.lam / 2 * (coefficient_part + kernel_part)


class Regularity(NamedTuple):
    """The regularity of J up to the boundary of the cone of metrics that the paper guarantees.

    Attributes:
        c1: Whether J is guaranteed to be C¹.
        lipschitz: Whether DJ is guaranteed to be Lipschitz.
        reason: The statement that applies, or the hypothesis that fails.
    """

    c1: bool
    lipschitz: bool
    reason: str


def _estimate_supremum(kernel: Profile, order: int) -> float:
    """Return the maximum of |𝒦^(order)| at 0 and on a logarithmic grid."""
    squared_distances = np.append(0, np.geomspace(1e-8, 1e8, 321))
    with np.errstate(all="ignore"):
        return float(np.abs(kernel(squared_distances, order)).max())


def _estimate_exponent(function: Callable[[np.ndarray], np.ndarray], r: float) -> float:
    """Return the exponent a of a power law r^a through |`function`| at `r` and 10¹⁰ `r`."""
    with np.errstate(all="ignore"):
        log_values = np.log10(np.abs(function(np.array([r, 1e10 * r]))))
    if not np.isfinite(log_values).all():
        return -np.inf
    return round(float(log_values[1] - log_values[0]) / 10, 6)


def boundary_regularity(
    kernel: Profile, rank: int | None = None, bounded_density: bool = False
) -> Regularity:
    """Apply Proposition 4.7 to Corollary 4.10 to a kernel, for an X with eight finite moments.

    If 𝒦′(0) is infinite, only Lemma 4.9 applies, and it needs `rank` and `bounded_density`.

    Args:
        kernel: The radial profile 𝒦.
        rank: The rank of the Σ near which J is considered.
        bounded_density: Whether X has a bounded density with compact support. No sample has.

    Returns:
        Whether J is C¹ and DJ is Lipschitz up to the boundary, with the reason.
    """
    kernel = check_profile(kernel)
    if np.isfinite(_estimate_supremum(kernel, order=1)):
        if not np.isfinite(_estimate_supremum(kernel, order=2)):
            reason = "𝒦′ is bounded (Example 4.8), and 𝒦″ is not."
            return Regularity(c1=True, lipschitz=False, reason=reason)
        if _estimate_exponent(kernel.derivative, 1e20) > -1:
            reason = "𝒦′ is bounded (Example 4.8), and r𝒦′(r) is not."
            return Regularity(c1=True, lipschitz=False, reason=reason)
        reason = "𝒦′, r𝒦′(r) and 𝒦″ are bounded (Corollary 4.10)."
        return Regularity(c1=True, lipschitz=True, reason=reason)

    if not bounded_density or rank is None:
        reason = (
            "𝒦′ is unbounded. Lemma 4.9 needs a bounded density on a compact support, and the "
            "rank of Σ."
        )
        return Regularity(c1=False, lipschitz=False, reason=reason)
    exponent = -_estimate_exponent(kernel.derivative, 1e-70)
    is_c1 = exponent < rank / 4
    comparison = "is below" if is_c1 else "is not below"
    reason = (
        f"|𝒦′(r)| grows no faster than r^−{exponent:.2g} near 0, which {comparison} rank/4 "
        "(Lemma 4.9)."
    )
    return Regularity(c1=is_c1, lipschitz=False, reason=reason)


def lipschitz_bound(problem: Problem, sigma: ArrayLike, other: ArrayLike) -> Bound:
    """Evaluate Corollary 4.10: |DJ(Σ) − DJ(Σ′)| ≤ L |Σ − Σ′|, in Frobenius norms.

    The constant is L = E|Y|² (sup|𝒦′|² E|X − X′|⁴ / λ² + sup|𝒦″| (E|X − X′|⁸)^½ / (2λ)).

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        other: The metric Σ′.

    Returns:
        The bound on the change in the gradient.

    Raises:
        HypothesisError: If 𝒦′, r𝒦′(r) or 𝒦″ is unbounded.
    """
    problem = to_atomic_problem(problem, sigma, other)
    regularity = boundary_regularity(problem.kernel)
    if not regularity.lipschitz:
        raise HypothesisError(f"Corollary 4.10 needs bounded 𝒦′, r𝒦′ and 𝒦″. {regularity.reason}")
    compute_squared_distances = _make_squared_distances(problem.X, problem.X)

    def compute_distance_moment(order: int) -> float:
        moment = compute_bilinear_form(
            lambda rows: compute_squared_distances(rows) ** (order // 2),
            problem.weights,
            problem.weights,
        )
        return float(moment)

    lam = problem.lam
    max_first_derivative = _estimate_supremum(problem.kernel, order=1)
    max_second_derivative = _estimate_supremum(problem.kernel, order=2)
    coefficient_term = max_first_derivative**2 * compute_distance_moment(4) / lam**2
    kernel_term = max_second_derivative * compute_distance_moment(8) ** 0.5 / (2 * lam)
    lipschitz_constant = problem.second_moment * (coefficient_term + kernel_term)

    U = factor_metric(sigma, problem.d)
    other_U = factor_metric(other, problem.d)
    metric_change = float(np.linalg.norm(U.T @ U - other_U.T @ other_U))
    gradient = problem.gradient(sigma)
    gradient_change = float(np.linalg.norm(gradient - problem.gradient(other)))
    bound = lipschitz_constant * metric_change
    return Bound("Corollary 4.10", gradient_change, bound, scale=np.abs(gradient).max())
