"""The covariance operators T and T_i, and the bounds on them (Sections 6.1 and 6.2)."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator, eigs

from vacua import backends
from vacua.problem import Problem
from vacua.problem.arrays import compute_max_modulus, compute_mean_square, scale_rows
from vacua.problem.pairwise import compute_bilinear_form
from vacua.theory.base import Bound, align_with_rows, build_points, to_atomic_problem
from vacua.theory.space import KernelSum, solution

_MAX_DENSE_EIGENVALUE_ROWS = 64


class Operator:
    """The covariance operator T f = E[χ f(X) 𝒦(|· − X|²_Σ)] on the RKHS.

    Call it on a `KernelSum` f with the same kernel and Σ to get Tf.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.
        cluster: The indicator χ as a boolean mask of shape (n,), which gives the cluster's
            operator Tᵢ. The default is all rows, which gives T.
    """

    def __init__(
        self, problem: Problem, sigma: ArrayLike, cluster: ArrayLike | None = None
    ) -> None:
        self.problem = to_atomic_problem(problem, sigma)
        self.sigma = sigma
        if cluster is None:
            mask = np.ones(problem.n, bool)
        else:
            mask = align_with_rows(problem, cluster, "cluster")
        if mask.dtype != bool or mask.ndim != 1 or not mask.any():
            raise ValueError("cluster must be a boolean for each row, and true for at least one.")
        self.X = problem.X[mask]
        self.y = problem.y[mask]
        self.weights = problem.weights[mask]
        self.points = build_points(self.problem, sigma, self.X)

    def _embed_values(self, values: np.ndarray) -> KernelSum:
        """Return E[χ · values · 𝒦(|· − X|²_Σ)], for `values` at the cluster's rows."""
        return KernelSum(self.problem, self.sigma, self.X, scale_rows(values, self.weights))

    def __call__(self, f: KernelSum) -> KernelSum:
        """Return Tf, for a function `f` in this operator's RKHS."""
        f.require_space(self.problem, self.sigma)
        return self._embed_values(f(self.X))

    @cached_property
    def target(self) -> KernelSum:
        """The function 𝒴 = E[χ Y 𝒦(|· − X|²_Σ)]. Lemma 6.1 gives its squared norm."""
        return self._embed_values(self.y)

    def mean_kernel(self, other: Operator | None = None, power: int = 1) -> float:
        """Return E[χ χ′ |𝒦|^`power`] between this cluster and that of `other`, or itself."""
        operand = self._check_operand(other)

        def compute_block(rows: slice) -> np.ndarray:
            return np.abs(backends.compute_gram(self.points[rows], operand.points)) ** power

        return float(compute_bilinear_form(compute_block, self.weights, operand.weights))

    def hilbert_schmidt_norm(self) -> float:
        """Return the Hilbert-Schmidt norm of T, which is (E[χ χ′ 𝒦²])^½ (Proposition 6.3)."""
        return self.mean_kernel(power=2) ** 0.5

    def norm(self, other: Operator | None = None) -> float:
        """Return the operator norm of T, or of the product T·`other`, by Arnoldi iteration."""
        if other is None:
            return _compute_spectral_radius(
                lambda coefficients: self._apply_to_expansion(self, coefficients), len(self.X)
            )
        operand = self._check_operand(other)

        def apply_normal_operator(coefficients: np.ndarray) -> np.ndarray:
            """Apply (T T′)*(T T′) = T′ T T T′ to an expansion on the rows of T′."""
            coefficients = operand._apply_to_expansion(operand, coefficients)
            coefficients = self._apply_to_expansion(operand, coefficients)
            coefficients = self._apply_to_expansion(self, coefficients)
            return operand._apply_to_expansion(self, coefficients)

        return _compute_spectral_radius(apply_normal_operator, len(operand.X)) ** 0.5

    def _apply_to_expansion(self, source: Operator, coefficients: np.ndarray) -> np.ndarray:
        """Return the coefficients of Tf, for an f with `coefficients` on the rows of `source`."""
        values = backends.multiply_gram(self.points, source.points, coefficients)
        return self.weights[:, None] * values

    def _check_operand(self, other: Operator | None) -> Operator:
        """Return `other`, or this operator if it is None, after checking its problem and Σ."""
        if other is None:
            return self
        if other.problem is not self.problem:
            raise ValueError("Both operators must come from one problem.")
        other.target.require_space(self.problem, self.sigma)
        return other


def _compute_spectral_radius(multiply: Callable[[np.ndarray], np.ndarray], n: int) -> float:
    """Return the spectral radius of the (n, n) matrix that `multiply` applies to columns."""
    if n <= _MAX_DENSE_EIGENVALUE_ROWS:
        return float(np.abs(np.linalg.eigvals(multiply(np.eye(n)))).max())
    initial_vector = np.random.default_rng(0).random(n)
    # The operator is normalized, because distant clusters give values near underflow.
    scale = np.abs(multiply(initial_vector[:, None])).max()
    if scale < 1e-290:
        return 0.0

    def multiply_normalized(vector: np.ndarray) -> np.ndarray:
        return multiply(vector.reshape(n, 1)) / scale

    # This form of the constructor is dispatched by `__new__`, which `__init__` does not describe.
    normalized = LinearOperator((n, n), multiply_normalized, dtype=float)  # ty: ignore[parameter-already-assigned]
    eigenvalues, _ = eigs(normalized, k=1, v0=initial_vector, ncv=12, tol=1e-10)
    return float(scale * abs(eigenvalues[0]))


def decay_bounds(problem: Problem, sigma: ArrayLike) -> list[Bound]:
    """Evaluate Corollary 6.2: the minimizer f is small when the kernel's mean square is small.

    With Q = E|Y|², and 𝒴 = `Operator(problem, sigma).target`:

    1. λ‖f‖² + E|f|² ≤ ‖𝒴‖² / λ.
    2. J ≥ Q/2 − ‖𝒴‖² / (2λ), with the sharp constant.
    3. ‖𝒴‖² ≤ Q (E 𝒦²)^½.

    Args:
        problem: A sample, or a population whose nodes are treated as atoms.
        sigma: The metric Σ.

    Returns:
        The three bounds, in that order.
    """
    T = Operator(problem, sigma)
    problem = T.problem
    Q = problem.second_moment
    lam = problem.lam
    target_squared_norm = T.target.squared_norm
    energy = solution(problem, sigma).energy()
    value = problem.value(sigma)
    return [
        Bound("Corollary 6.2, energy", energy, target_squared_norm / lam, scale=Q / lam),
        Bound("Corollary 6.2, J", value, (Q - target_squared_norm / lam) / 2, "≥", scale=Q / lam),
        Bound("Corollary 6.2, ‖𝒴‖²", target_squared_norm, Q * T.hilbert_schmidt_norm(), scale=Q),
    ]


def operator_bounds(T: Operator, f: KernelSum | None = None) -> list[Bound]:
    """Evaluate Proposition 6.3 for T, or Proposition 6.7 for a cluster's Tᵢ.

    Expectations and maxima are over the operator's rows:

    1. ‖Tf‖² ≤ max|f|² E|𝒦|.
    2. ‖Tf‖² ≤ E|f|² (E 𝒦²)^½.
    3. ‖T𝒴‖² ≤ E|Y|² E 𝒦².
    4. ‖T‖² ≤ E 𝒦².

    Args:
        T: The operator.
        f: A function in its RKHS. The default is the minimizer of its problem.

    Returns:
        The four bounds, in that order.
    """
    if f is None:
        f = solution(T.problem, T.sigma)
    name = "Proposition 6.3" if len(T.X) == T.problem.n else "Proposition 6.7"
    image_squared_norm = T(f).squared_norm
    target_image = T(T.target)
    f_values = f(T.X)
    f_mean_square = compute_mean_square(T.weights, f_values)
    Q = compute_mean_square(T.weights, T.y)
    kernel_mean_square = T.mean_kernel(power=2)
    uniform_bound = compute_max_modulus(f_values) ** 2 * T.mean_kernel()
    mean_square_bound = f_mean_square * kernel_mean_square**0.5
    return [
        Bound(f"{name}, ‖Tf‖² by max|f|", image_squared_norm, uniform_bound, scale=f_mean_square),
        Bound(
            f"{name}, ‖Tf‖² by E|f|²", image_squared_norm, mean_square_bound, scale=f_mean_square
        ),
        Bound(f"{name}, ‖T𝒴‖²", target_image.squared_norm, Q * kernel_mean_square, scale=Q),
        Bound(f"{name}, ‖T‖²", T.norm() ** 2, kernel_mean_square, scale=10 * kernel_mean_square),
    ]


def product_bounds(Ti: Operator, Tj: Operator, f: KernelSum | None = None) -> list[Bound]:
    """Evaluate Proposition 6.7 for the product of two clusters' operators.

    1. ‖TᵢTⱼf‖ ≤ max|f| E[χᵢχ′ⱼ|𝒦|], with the maximum over cluster j.
    2. ‖TᵢTⱼf‖² ≤ E[χⱼ|f|²] E[χᵢχ′ⱼ𝒦²].
    3. ‖TᵢTⱼ‖ ≤ E[χᵢχ′ⱼ|𝒦|].

    Args:
        Ti: The operator of cluster i.
        Tj: The operator of cluster j, for the same problem and Σ.
        f: A function in their RKHS. The default is the minimizer of their problem.

    Returns:
        The three bounds, in that order.
    """
    if f is None:
        f = solution(Ti.problem, Ti.sigma)
    kernel_mean = Ti.mean_kernel(Tj)
    kernel_mean_square = Ti.mean_kernel(Tj, power=2)
    image_squared_norm = Ti(Tj(f)).squared_norm
    f_values = f(Tj.X)
    uniform_bound = compute_max_modulus(f_values) * kernel_mean
    mean_square_bound = compute_mean_square(Tj.weights, f_values) * kernel_mean_square
    return [
        Bound("Proposition 6.7, ‖TᵢTⱼf‖", image_squared_norm**0.5, uniform_bound),
        Bound("Proposition 6.7, ‖TᵢTⱼf‖²", image_squared_norm, mean_square_bound),
        Bound("Proposition 6.7, ‖TᵢTⱼ‖", Ti.norm(Tj), kernel_mean, scale=10 * kernel_mean),
    ]
