"""Functions in the reproducing kernel Hilbert space (RKHS), and the bounds of Section 2.1."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.problem import Problem
from vacua.problem.arrays import (
    compute_max_modulus,
    compute_mean_square,
    from_real_columns,
    to_real_columns,
)
from vacua.problem.validation import check_finite_array, check_points
from vacua.theory.base import Bound, build_points, compute_features


@dataclass(frozen=True, eq=False, repr=False)
class KernelSum:
    """A finite kernel expansion F(x) = Σ_j coefficients_j 𝒦(|x − centres_j|²_Σ) in the RKHS.

    Call it on `X` of shape (n, d) to evaluate F. Expansions with the same kernel and Σ can be
    added, subtracted and multiplied by a scalar.

    Attributes:
        problem: The problem that supplies the kernel, and λ and the rows for `energy`.
        sigma: The metric Σ.
        centres: The centers of the expansion, of shape (m, d).
        coefficients: Real or complex, of shape (m,) or (m, targets).
    """

    problem: Problem
    sigma: ArrayLike
    centres: np.ndarray
    coefficients: np.ndarray

    def __post_init__(self) -> None:
        centers = check_points(self.centres, self.problem.d)
        coefficients = check_finite_array("coefficients", self.coefficients, allow_complex=True)
        coefficients = np.atleast_1d(coefficients)
        if len(coefficients) != len(centers):
            raise ValueError(
                f"centres has {len(centers)} rows, but coefficients has {len(coefficients)}."
            )
        object.__setattr__(self, "centres", centers)
        object.__setattr__(self, "coefficients", coefficients)

    @cached_property
    def _center_points(self) -> Points:
        return build_points(self.problem, self.sigma, self.centres)

    def __call__(self, X: ArrayLike) -> np.ndarray:
        """Return F at each row of `X`, with shape (n,) or (n, targets)."""
        query_points = build_points(self.problem, self.sigma, check_points(X, self.problem.d))
        coefficient_columns = to_real_columns(self.coefficients)
        columns = backends.multiply_gram(query_points, self._center_points, coefficient_columns)
        return from_real_columns(columns, self.coefficients)

    @cached_property
    def squared_norm(self) -> float:
        """The squared RKHS norm ‖F‖²."""
        return max(float(np.vdot(self.coefficients, self(self.centres)).real), 0.0)

    @property
    def mass(self) -> float:
        """The sum Σ_j |coefficients_j|, which bounds ‖F‖ and sets the scale of its rounding."""
        return float(np.linalg.norm(to_real_columns(self.coefficients), axis=1).sum())

    def energy(self) -> float:
        """Return λ‖F‖² + E|F(X)|² over the problem's rows, the error measure of Section 6."""
        mean_square = compute_mean_square(self.problem.weights, self(self.problem.X))
        return self.problem.lam * self.squared_norm + mean_square

    def require_space(self, problem: Problem, sigma: ArrayLike) -> None:
        """Raise `ValueError` unless the kernel of `problem` and `sigma` define this RKHS."""
        basis = np.eye(problem.d)
        expected_features = compute_features(problem, self.sigma, basis)
        actual_features = compute_features(problem, sigma, basis)
        is_same_metric = np.array_equal(expected_features, actual_features)
        if problem.kernel != self.problem.kernel or not is_same_metric:
            raise ValueError("The operands belong to different spaces: kernel or sigma differs.")

    def __add__(self, other: KernelSum) -> KernelSum:
        self.require_space(other.problem, other.sigma)
        if np.array_equal(self.centres, other.centres):
            return replace(self, coefficients=self.coefficients + other.coefficients)
        return replace(
            self,
            centres=np.vstack([self.centres, other.centres]),
            coefficients=np.concatenate([self.coefficients, other.coefficients]),
        )

    def __mul__(self, factor: complex) -> KernelSum:
        return replace(self, coefficients=factor * self.coefficients)

    __rmul__ = __mul__

    def __sub__(self, other: KernelSum) -> KernelSum:
        return self + other * -1


def solution(problem: Problem, sigma: ArrayLike) -> KernelSum:
    """Return the minimizer of `problem` at `sigma`, without any intercept, as a `KernelSum`."""
    return KernelSum(problem, sigma, problem.X, problem.minimizer(sigma).alpha)


def embedding_bound(f: KernelSum, X: ArrayLike) -> Bound:
    """Evaluate the Sobolev embedding of Lemma 2.1: max |f(x)|² ≤ ‖f‖².

    Args:
        f: A function in the RKHS.
        X: The rows over which the maximum is taken, of shape (n, d).

    Returns:
        The bound on max |f(x)|².
    """
    return Bound("Lemma 2.1", compute_max_modulus(f(X)) ** 2, f.squared_norm, scale=f.mass**2)


def equicontinuity_bound(f: KernelSum, x: ArrayLike, other: ArrayLike) -> Bound:
    """Evaluate Lemma 2.2: |f(x) − f(x′)|² ≤ ‖f‖² (2 − 2𝒦(|x − x′|²_Σ)).

    Args:
        f: A function in the RKHS.
        x: A point, of shape (d,).
        other: The point x′, of shape (d,).

    Returns:
        The bound on |f(x) − f(x′)|².
    """
    pair = np.vstack([check_points(x, f.problem.d), check_points(other, f.problem.d)])
    if len(pair) != 2:
        raise ValueError(f"x and other must be one point each, not {len(pair)} points in total.")
    squared_difference = compute_max_modulus(np.diff(f(pair), axis=0)) ** 2
    kernel_value = backends.compute_gram(build_points(f.problem, f.sigma, pair))[0, 1]
    bound = f.squared_norm * (2 - 2 * kernel_value)
    return Bound("Lemma 2.2", squared_difference, bound, scale=f.mass**2)
