"""The kernel learning problem on a weighted sample, treated as a discrete distribution."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy  # loads each submodule on first use
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Gaussian, Profile, Term
from vacua.problem.arrays import (
    compute_mean_square,
    from_real_columns,
    sum_by_group,
    to_real_columns,
)
from vacua.problem.metrics import resolve_linear_map
from vacua.problem.minimizer import Minimizer
from vacua.problem.pairwise import compute_pair_moment
from vacua.problem.validation import (
    check_finite_array,
    check_lam,
    check_points,
    check_profile,
    check_weights,
)
from vacua.solvers import choose_solver


class DivergentGradientError(ValueError):
    """J has no finite derivative at the requested metric."""


class Problem:
    """The kernel learning objective on a weighted sample.

    J(Σ) = min over F of ½ E|Y − F(X)|² + (λ/2) ‖F‖², where ‖F‖ is the norm in the reproducing
    kernel Hilbert space (RKHS) of 𝒦(|x − x′|²_Σ).

    A method that depends on the metric takes exactly one of two arguments. `sigma` is a positive
    semi-definite matrix of shape (d, d), a diagonal of shape (d,), or a scalar multiple of I.
    The keyword `U` is a linear map of shape (k, d) for any k, with Σ = UᵀU.

    Args:
        X: The inputs, of shape (n, d), or (n,) for points on a line. Rows may repeat.
        y: The targets, real or complex, of shape (n,) or (n, targets).
        kernel: The radial profile 𝒦. The default is `Gaussian()`.
        lam: The regularization parameter λ > 0.
        weights: Non-negative sample weights of shape (n,), equal by default. They are normalized
            to probabilities, and rows of weight zero are dropped.
        intercept: Whether F includes an unpenalized constant (Section 5.1.3).
        solver: "auto", "cholesky" or "cg".
        device: The device to compute on, with the same values as for the estimators.
    """

    solver_tolerance = 1e-11  # the relative residual that an iterative solver must reach

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        kernel: Profile | None = None,
        lam: float = 0.1,
        weights: ArrayLike | None = None,
        intercept: bool = False,
        solver: str = "auto",
        device: str = "auto",
    ) -> None:
        X = check_points(X)
        y = check_finite_array("y", y, allow_complex=True)
        if len(X) == 0:
            raise ValueError("X has no rows.")
        if y.ndim not in (1, 2) or len(y) != len(X) or y.size == 0:
            raise ValueError(f"X has {len(X)} rows, but y has shape {y.shape}.")
        weights = check_weights(weights, len(X))
        self.kernel = Gaussian() if kernel is None else check_profile(kernel)
        self.lam = check_lam(lam)
        self.intercept = intercept
        # Both calls raise on an invalid name, so that the error does not wait for the first solve.
        choose_solver(solver, 1)
        backends.open_device(device)
        self.solver = solver
        self.device = device

        self.positive_weight_mask = weights > 0
        self.X = X[self.positive_weight_mask]
        self.y = y[self.positive_weight_mask]
        self.weights = weights[self.positive_weight_mask] / weights.sum()
        self.n, self.d = self.X.shape
        # The kernel depends only on differences, which lose fewer digits near the origin.
        self.center = np.median(self.X, axis=0)
        self.X_centered = self.X - self.center
        self._cached_minimizer: Minimizer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached_minimizer": None}

    def replace(self, **changes: Any) -> Problem:
        """Return a new problem, with the constructor arguments in `changes` replaced."""
        return Problem(**self._get_sample_arguments() | changes)

    def _get_sample_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that construct a `Problem` on these rows."""
        names = ("X", "y", "kernel", "lam", "weights", "intercept", "solver", "device")
        return {name: getattr(self, name) for name in names}

    @property
    def second_moment(self) -> float:
        """The second moment Q = E|Y|², summed over the targets."""
        return compute_mean_square(self.weights, self.y)

    @cached_property
    def atoms(self) -> np.ndarray:
        """For each row, the index of its value among the distinct rows of X. The shape is (n,)."""
        _, atom_indices = np.unique(self.X, axis=0, return_inverse=True)
        return atom_indices.reshape(-1)

    def minimizer(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> Minimizer:
        """Solve the kernel ridge regression at one metric: α = (M + λP⁻¹)⁻¹ y (Proposition 2.10).

        M is the Gram matrix, and P the diagonal matrix of probabilities. The latest result is
        cached, so `value` and `gradient` at the same metric reuse the solve.

        Args:
            sigma: The metric Σ, as a matrix, a diagonal or a scalar.
            U: A linear map of shape (k, d), in place of `sigma`.

        Returns:
            The function F that attains J.

        Raises:
            vacua.solvers.ConvergenceError: If the solver does not reach its tolerance.
        """
        with backends.limit_blas_threads():
            U = resolve_linear_map(sigma, U, self.d)
            cached = self._cached_minimizer
            if cached is not None and np.array_equal(cached.U, U):
                return cached
            points = Points([Term(self.kernel)], [self.X_centered @ U.T])
        # Free the previous factorization before the next one is allocated.
        self._cached_minimizer = cached = None

        y = to_real_columns(self.y)
        if self.intercept:
            intercept = self.weights @ y
            right_hand_sides = np.column_stack([y - intercept, np.ones(self.n)])
        else:
            intercept = np.zeros(y.shape[1])
            right_hand_sides = y
        with backends.use_device(self.device):
            solver_class = choose_solver(self.solver, self.n)
            solver = solver_class(points, self.lam / self.weights, self.solver_tolerance)
            solution = solver.solve(right_hand_sides).require_convergence()

        alpha = solution.coefficients
        if self.intercept:
            # The optimal intercept makes the coefficients of each target sum to zero.
            target_alpha = alpha[:, :-1]
            constant_alpha = alpha[:, -1]
            shift = target_alpha.sum(axis=0) / constant_alpha.sum()
            alpha = target_alpha - constant_alpha[:, None] * shift
            intercept = intercept + shift

        minimizer = Minimizer(
            U=U,
            centre=self.center,
            alpha=from_real_columns(alpha, self.y),
            intercept=from_real_columns(intercept[None], self.y)[0],
            value=float(self.lam / 2 * np.sum((y - intercept) * alpha)),
            solver=solver,
            iterations=solution.iterations,
            device=self.device,
        )
        self._cached_minimizer = minimizer
        return minimizer

    def value(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> float:
        """Return the objective J = (λ/2) y*α at the metric `sigma`, or at the linear map `U`."""
        return self.minimizer(sigma, U=U).value

    def gradient(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> np.ndarray:
        """Compute the first variation of J (Theorem 4.2).

        DJ = −(λ/2) Σ_ij Re(α_i ᾱ_j) 𝒦′_ij (x_i − x_j)(x_i − x_j)ᵀ.

        Args:
            sigma: The metric Σ, as a matrix, a diagonal or a scalar.
            U: A linear map of shape (k, d), in place of `sigma`.

        Returns:
            DJ, of shape (d, d). If `U` is given, the gradient with respect to U instead, which
                is 2U·DJ of shape (k, d) and is computed without any (d, d) array.

        Raises:
            DivergentGradientError: If 𝒦′(0) is infinite and Σ maps two distinct rows to one
                point. With `U`, only if the kernel also has a cusp at 0.
        """
        F = self.minimizer(sigma, U=U)
        self._require_finite_gradient(F, with_respect_to_U=U is not None)
        points = F.solver.points
        alpha = to_real_columns(F.alpha)
        with backends.limit_blas_threads(), backends.use_device(self.device):
            pair_weights = backends.make_outer_weights(alpha, alpha)
            if U is None:
                return -self.lam / 2 * compute_pair_moment(points, self.X_centered, pair_weights)
            (feature_gradients,) = backends.compute_feature_gradients(points, points, pair_weights)
            return -2 * self.lam * backends.to_host(feature_gradients).T @ self.X_centered

    def value_and_gradient(
        self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the results of `value` and `gradient` at `sigma` or `U`, from one solve."""
        return self.value(sigma, U=U), self.gradient(sigma, U=U)

    def value_at_infinity(self) -> float:
        """Return the limit of J as Σ grows in every direction.

        It is equation (44), ½ Σ_i λp_i |y_i|² / (λ + p_i) over the distinct rows with their mean
        targets y_i, plus ½ E Var(Y | X) if rows repeat.
        """
        y = to_real_columns(self.y)
        atom_weights = np.bincount(self.atoms, self.weights)
        atom_means = sum_by_group(self.weights[:, None] * y, self.atoms) / atom_weights[:, None]
        within_atom_variance = compute_mean_square(self.weights, y - atom_means[self.atoms])
        effective_weights = self.lam * atom_weights / (self.lam + atom_weights)
        if self.intercept:
            atom_means -= effective_weights @ atom_means / effective_weights.sum()
        return (within_atom_variance + compute_mean_square(effective_weights, atom_means)) / 2

    def _require_finite_gradient(self, F: Minimizer, with_respect_to_U: bool) -> None:
        """Raise `DivergentGradientError` if J has no derivative at the metric of `F`."""
        if _has_finite_derivative(self.kernel, with_respect_to_U):
            return
        if self._merges_distinct_rows(F.U):
            raise DivergentGradientError(
                f"The gradient diverges: Σ is singular and merges distinct points, and "
                f"{self.kernel} has an infinite derivative at 0. Use a Σ of full rank, or a "
                "kernel with a finite derivative, such as Sobolev with gamma > 1."
            )

    def _merges_distinct_rows(self, U: np.ndarray) -> bool:
        """Return whether `U` maps two distinct rows of X to one point, up to rounding."""
        _, first_rows = np.unique(self.atoms, return_index=True)
        X = self.X_centered[first_rows]
        if len(X) < 2:
            return False
        column_norms = np.linalg.norm(U, axis=0)
        if column_norms.all() and np.linalg.matrix_rank(U / column_norms) == self.d:
            return False
        # The column of zeros keeps the array non-empty when U has no rows.
        features = np.column_stack([X @ U.T, np.zeros(len(X))])
        if len(np.unique(features, axis=0)) < len(features):
            return True
        rounding_error = 64 * np.finfo(float).eps * (np.abs(X) @ column_norms).max()
        neighbor_distances, _ = scipy.spatial.KDTree(features).query(features, k=[2])
        return bool(np.min(neighbor_distances) <= rounding_error)


def _has_finite_derivative(kernel: Profile, with_respect_to_U: bool) -> bool:
    """Return whether a pair at distance 0 contributes a finite term to the gradient."""
    with np.errstate(all="ignore"):
        at_zero, at_1e_60, at_1e_30 = kernel([0, 1e-60, 1e-30], order=1)
    if np.isfinite(at_zero):
        return True
    # With respect to U the term is √r·𝒦′(r), which tends to 0 for a Sobolev kernel with γ > ½.
    return with_respect_to_U and bool(abs(at_1e_60) * 1e-30 < 0.99 * abs(at_1e_30) * 1e-15)
