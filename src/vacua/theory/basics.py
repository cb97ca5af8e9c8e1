"""The trivial bounds, the integral equation and continuity in Σ (Section 2), and Lemma 5.4."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from vacua.backends import Points
from vacua.kernels import Term
from vacua.kernels.spectral import HypothesisError
from vacua.problem import Problem, factor_metric
from vacua.problem.arrays import compute_mean_square, scale_rows, to_real_columns
from vacua.problem.metrics import resolve_linear_map
from vacua.problem.pairwise import compute_mean_squared_kernel
from vacua.problem.population import Population, refine_quadrature
from vacua.problem.validation import check_finite_array, check_points
from vacua.theory.base import Bound, compute_features, to_atomic_problem
from vacua.theory.groups import (
    check_subspace,
    compute_group_means,
    group_by_columns,
    group_by_projection,
)
from vacua.theory.space import KernelSum

type Function = Callable[[np.ndarray], ArrayLike]


def upper_bound(problem: Problem, sigma: ArrayLike) -> Bound:
    """Evaluate Lemma 2.3: J ≤ ½ E|Y|².

    Args:
        problem: A sample or a population.
        sigma: The metric Σ.

    Returns:
        The upper bound on J.
    """
    problem = refine_quadrature(problem, factor_metric(sigma, problem.d))
    return Bound("Lemma 2.3", problem.value(sigma), problem.second_moment / 2)


def lower_bound(problem: Problem, sigma: ArrayLike) -> Bound:
    """Evaluate Lemma 2.4: J ≥ ½ E Var(Y | UX).

    Args:
        problem: A sample or a population. On a sample, only rows with equal Ux add to the bound.
        sigma: The metric Σ = UᵀU.

    Returns:
        The lower bound on J.
    """
    U = factor_metric(sigma, problem.d)
    problem = refine_quadrature(problem, U)
    if isinstance(problem, Population):
        conditional_mean = problem.conditional_mean(U)
    else:
        groups = group_by_projection(problem.X, U)
        conditional_mean = compute_group_means(problem.y, problem.weights, groups)
    variance = compute_mean_square(problem.weights, problem.y - conditional_mean)
    return Bound("Lemma 2.4", problem.value(sigma), variance / 2, "≥", scale=problem.second_moment)


def _evaluate_function(problem: Problem, function: Function, X: np.ndarray) -> np.ndarray:
    """Return the validated `function(X)`, with the trailing shape of the problem's y."""
    values = check_finite_array("The function", function(X), allow_complex=True)
    if values.size != len(X) * problem.y[0].size:
        raise ValueError(
            f"function returned shape {values.shape} for {len(X)} rows, but y has shape "
            f"{problem.y.shape}."
        )
    return values.reshape(len(X), *problem.y.shape[1:])


def integral_residual(
    problem: Problem, sigma: ArrayLike, function: Function, X: ArrayLike | None = None
) -> np.ndarray:
    """Compute the residual of a function F in the integral equation of Proposition 2.6.

    The residual is F(x) − E[(Y − F(X)) 𝒦(|x − X|²_Σ)] / λ. Only the minimizer makes it zero.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        function: F, which maps an array of shape (m, d) to m values with the targets of y.
        X: The points x, of shape (m, d). The default is the problem's rows.

    Returns:
        The residual at each point, of shape (m,) or (m, targets).
    """
    problem = to_atomic_problem(problem, sigma)
    queries = problem.X if X is None else check_points(X, problem.d)
    errors = problem.y - _evaluate_function(problem, function, problem.X)
    coefficients = scale_rows(errors, problem.weights) / problem.lam
    right_side = KernelSum(problem, sigma, problem.X, coefficients)
    return _evaluate_function(problem, function, queries) - right_side(queries)


def coercivity_bound(problem: Problem, sigma: ArrayLike, function: Function) -> Bound:
    """Evaluate inequality (10): E|F − F_Σ|² ≤ E|R|², where R is F's `integral_residual`.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ, at which F_Σ is the minimizer.
        function: F, which maps an array of shape (m, d) to m values with the targets of y.

    Returns:
        The bound on E|F − F_Σ|².
    """
    problem = to_atomic_problem(problem, sigma)
    fitted_values = problem.y - problem.minimizer(sigma).residuals
    errors = _evaluate_function(problem, function, problem.X) - fitted_values
    residuals = integral_residual(problem, sigma, function)
    return Bound(
        "Proposition 2.6",
        compute_mean_square(problem.weights, errors),
        compute_mean_square(problem.weights, residuals),
        scale=1e-6 * problem.second_moment,
    )


def kernel_change(problem: Problem, sigma: ArrayLike, other: ArrayLike) -> float:
    """Compute the modulus of continuity in Lemma 2.7 and Proposition 2.8.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        other: The metric Σ′.

    Returns:
        D = E|𝒦(|X − X′|²_Σ) − 𝒦(|X − X′|²_Σ′)|².
    """
    problem = to_atomic_problem(problem, sigma, other)
    # The difference is one kernel of two terms, with weights 1 and −1.
    terms = [Term(problem.kernel), Term(problem.kernel, -1.0)]
    points = Points(terms, [compute_features(problem, sigma), compute_features(problem, other)])
    return compute_mean_squared_kernel(points, problem.weights)


def continuity_bounds(problem: Problem, sigma: ArrayLike, other: ArrayLike) -> list[Bound]:
    """Bound the change in the minimizer and in J between two metrics.

    With Q = E|Y|² and D = `kernel_change(problem, sigma, other)`:

    1. Lemma 2.7: E|F_Σ − F_Σ′|² ≤ QD / λ².
    2. Proposition 2.8: |J(Σ) − J(Σ′)| ≤ Q√D / (2λ).

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        other: The metric Σ′.

    Returns:
        The two bounds, in that order.
    """
    problem = to_atomic_problem(problem, sigma, other)
    Q = problem.second_moment
    lam = problem.lam
    D = kernel_change(problem, sigma, other)
    F = problem.minimizer(sigma)
    other_F = problem.minimizer(other)
    minimizer_change = compute_mean_square(problem.weights, F.residuals - other_F.residuals)
    value_change = abs(F.value - other_F.value)
    return [
        Bound("Lemma 2.7", minimizer_change, Q * D / lam**2, scale=1e-6 * Q),
        Bound("Proposition 2.8", value_change, Q * D**0.5 / (2 * lam), scale=Q),
    ]


def independence_bound(problem: Problem, U: ArrayLike, noise: ArrayLike) -> Bound:
    """Evaluate Lemma 5.4: setting the columns of U for independent noise to zero cannot raise J.

    Args:
        problem: The weighted rows. A product grid meets the hypothesis, and a random sample from
            a product distribution does not.
        U: A linear map of shape (k, d).
        noise: The indices of columns of X that are independent of the pair (other columns, Y).

    Returns:
        The lower bound on J(U).

    Raises:
        HypothesisError: If the columns `noise` are not independent on the problem's rows.
    """
    U = resolve_linear_map(None, U, problem.d)
    if np.ndim(noise) > 1:
        raise ValueError(f"noise must be column indices, not an array of shape {np.shape(noise)}.")
    is_noise = check_subspace(noise, problem.d, "noise").any(axis=0)
    # The column of zeros keeps the array non-empty when `noise` is empty.
    noise_groups = group_by_columns(problem.X[:, is_noise], np.zeros(problem.n))
    signal_groups = group_by_columns(problem.X[:, ~is_noise], to_real_columns(problem.y))
    if not _are_independent(noise_groups, signal_groups, problem.weights):
        raise HypothesisError(
            "Lemma 5.4 needs the noise columns to be independent of the other columns and Y "
            "together, and on these rows they are not. Sampling breaks independence: use a "
            "product grid."
        )
    value = problem.value(U=U)
    pruned_value = problem.value(U=np.where(is_noise, 0.0, U))
    return Bound("Lemma 5.4", value, pruned_value, "≥", scale=problem.second_moment)


def _are_independent(groups: np.ndarray, other_groups: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether each row's joint probability is the product of its two marginal ones."""

    def compute_probabilities(indices: np.ndarray) -> np.ndarray:
        return np.bincount(indices, weights)[indices]

    joint = compute_probabilities(group_by_columns(groups, other_groups))
    product = compute_probabilities(groups) * compute_probabilities(other_groups)
    return np.allclose(joint, product, rtol=1e-9, atol=0)
