"""Bounds on the eigenvalues of scale detectors: Lemmas 7.5 and 7.6, Remark 17 and Theorem 7.7."""

import math
from dataclasses import dataclass

import numpy as np

from vacua.kernels.spectral import HypothesisError, kernel_integral
from vacua.problem import Problem

_STARTS_PER_KIND = 16  # of principal axes, and of distant rows
_MAX_ITERATIONS = 500


@dataclass(frozen=True)
class DetectorBounds:
    """Bounds on the eigenvalues of an interior (ε, Λ)-detector.

    Attributes:
        lower: The lower bound (Lemma 7.5).
        upper: The upper bound (Lemma 7.6).
        Lambda: Under the essential dependence assumption, a global minimum lies in 𝒩(I, `Lambda`)
            and is an (ε, `Lambda`²)-detector (Theorem 7.7).
        beta: The supremum of E[⟨X − EX, ω⟩⁴]^½ over unit vectors ω.
        kernel_constant: ∫𝒦² over one dimension, or inf if that is infinite or unknown.
        searched: Whether `beta` is the best value of a numerical search. If so, the true β may be
            larger and `lower` smaller.
    """

    lower: float
    upper: float
    Lambda: float
    beta: float
    kernel_constant: float
    searched: bool


def detector_bounds(problem: Problem, epsilon: float, density: float = math.inf) -> DetectorBounds:
    """Bound the eigenvalues of the scale detectors of a problem.

    Args:
        problem: The problem that defines J.
        epsilon: The detector's ε.
        density: p₀, a bound on the density of X along every direction. It belongs to the
            distribution behind a sample, which has no density itself, so `upper` and `Lambda` are
            finite only if it is passed.

    Returns:
        The bounds. A bound whose hypothesis fails is the trivial one, 0 or inf.

    Raises:
        ValueError: If `epsilon` or `density` is not positive.
    """
    upper = determinant_bound(problem, epsilon, density, 1)
    beta = _compute_beta(problem)
    # |𝒦′| of a completely monotone profile is largest at 0.
    max_derivative = abs(float(problem.kernel([0.0], order=1)[0]))
    # Theorem 7.7 prints β‖𝒦′‖/(2ελ) for this; its proof, through (52), needs four times as much.
    inverse_lower = 2 * beta * max_derivative / (epsilon * problem.lam) if beta else 0.0
    return DetectorBounds(
        lower=1 / inverse_lower if inverse_lower else math.inf,
        upper=upper,
        Lambda=max(inverse_lower, upper),
        beta=beta,
        kernel_constant=_compute_kernel_constant(problem, 1),
        searched=problem.d > 1,
    )


def determinant_bound(problem: Problem, epsilon: float, density: float, dimension: int) -> float:
    """Bound the product of a detector's k largest eigenvalues by (C p₀)² / (λε)⁴ (Remark 17).

    C is ∫𝒦² over k dimensions. The k-th largest eigenvalue is at most the k-th root of the result,
    and k = 1 is Lemma 7.6.

    Args:
        problem: The problem that defines J.
        epsilon: The detector's ε.
        density: p₀, a bound on the density of X projected on any k-dimensional subspace.
        dimension: k, from 1 to `problem.d`.

    Returns:
        The bound, or inf if C is infinite or unknown.

    Raises:
        ValueError: If `epsilon` or `density` is not positive, or `dimension` is out of range.
    """
    if not 0 < epsilon < math.inf or not density > 0:
        raise ValueError(f"epsilon and density must be positive, not {epsilon!r} and {density!r}.")
    if not isinstance(dimension, int | np.integer) or not 1 <= dimension <= problem.d:
        raise ValueError(f"dimension must be an integer from 1 to {problem.d}, not {dimension!r}.")
    kernel_constant = _compute_kernel_constant(problem, dimension)
    return (kernel_constant * density) ** 2 / (problem.lam * epsilon) ** 4


def _compute_kernel_constant(problem: Problem, dimension: int) -> float:
    """Return ∫𝒦² over `dimension` dimensions, or inf if it is infinite or unknown."""
    try:
        return kernel_integral(problem.kernel, dimension, squared=True)
    except HypothesisError:
        return math.inf


def _compute_beta(problem: Problem) -> float:
    """Return β by the fixed-point iteration ω ← E[⟨X, ω⟩³X], which never lowers the moment.

    The iteration starts from the principal axes and from the most distant rows.
    """
    weights = problem.weights
    X = problem.X_centered - weights @ problem.X_centered
    max_magnitude = np.abs(X).max()
    if not max_magnitude:
        return 0.0
    X /= max_magnitude
    _, _, principal_axes = np.linalg.svd(np.sqrt(weights)[:, None] * X, full_matrices=False)
    distant_rows = np.argsort(-weights * np.sum(X**2, axis=1) ** 2)[:_STARTS_PER_KIND]
    omega = np.vstack([principal_axes[:_STARTS_PER_KIND], X[distant_rows]])
    moments = np.zeros(len(omega))
    for _ in range(_MAX_ITERATIONS):
        omega /= np.maximum(np.linalg.norm(omega, axis=1, keepdims=True), 1e-300)
        Z = omega @ X.T
        weighted_cubes = weights * Z * Z * Z
        previous_moments = moments
        moments = np.sum(weighted_cubes * Z, axis=1)
        omega = weighted_cubes @ X
        if np.max(moments - previous_moments) <= 1e-10 * moments.max():
            break
    return float(math.sqrt(moments.max()) * max_magnitude**2)
