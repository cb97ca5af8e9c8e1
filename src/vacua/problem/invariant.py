"""The objective J(U) for a translation-invariant kernel, which depends on U and not only on UᵀU."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from vacua.problem.invariant_kernels import InvariantKernel
from vacua.problem.metrics import resolve_linear_map
from vacua.problem.sample import Problem
from vacua.problem.validation import check_points


class InvariantProblem:
    """The kernel learning objective for a translation-invariant kernel K (Section 2.1).

    J(U) = min over f of ½ E|Y − f(UX)|² + (λ/2) ‖f‖². Each method takes the linear map `U`, of
    shape (kernel.dimension, d). The latest solve is cached.

    Args:
        X: The inputs, of shape (n, d), or (n,) for points on a line.
        y: The targets, real or complex, of shape (n,) or (n, targets).
        kernel: A `ProductKernel` or a `SpectralKernel`.
        lam: The regularization parameter λ > 0.
        weights: Non-negative sample weights of shape (n,), as for `Problem`.
    """

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        kernel: InvariantKernel,
        lam: float = 0.1,
        weights: ArrayLike | None = None,
    ) -> None:
        if not isinstance(kernel, InvariantKernel):
            raise ValueError(
                f"kernel must be a ProductKernel or a SpectralKernel, not {kernel!r}. "
                "For a radial profile, use Problem."
            )
        self.kernel = kernel
        self._sample = Problem(X, y, lam=lam, weights=weights)
        self._y_columns = self._sample.y.reshape(self._sample.n, -1)
        self._cached_solution: tuple[np.ndarray, np.ndarray] | None = None

    def _solve_coefficients(self, U: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the validated `U`, and α = (M + λP⁻¹)⁻¹ y of shape (n, targets)."""
        sample = self._sample
        U = resolve_linear_map(None, U, sample.d)
        if len(U) != self.kernel.dimension:
            raise ValueError(
                f"U has {len(U)} rows, but the kernel has {self.kernel.dimension} coordinates."
            )
        cached = self._cached_solution
        if cached is not None and np.array_equal(cached[0], U):
            return cached
        ridge = sample.lam / sample.weights
        alpha = self.kernel.solve(sample.X_centered @ U.T, ridge, self._y_columns)
        self._cached_solution = U, alpha
        return U, alpha

    def value(self, U: ArrayLike) -> float:
        """Return the objective J = (λ/2) y*α at the linear map `U`."""
        _, alpha = self._solve_coefficients(U)
        return self._sample.lam / 2 * float(np.vdot(self._y_columns, alpha).real)

    def gradient(self, U: ArrayLike) -> np.ndarray:
        """Return ∂J/∂U = −λ Σ Re(ᾱ_i ∇f(Ux_i)) x_iᵀ at `U`, of shape (kernel.dimension, d).

        A pair of rows at a cusp of the kernel contributes 0.
        """
        U, alpha = self._solve_coefficients(U)
        X = self._sample.X_centered
        feature_gradients = self.kernel.compute_feature_gradients(X @ U.T, alpha)
        return -self._sample.lam * feature_gradients.T @ X

    def minimizer(self, U: ArrayLike) -> Callable[[ArrayLike], np.ndarray]:
        """Return the function x ↦ f(Ux) = Σ α_j K(U(x − x_j)) that attains J at `U`.

        It maps an array of shape (m, d) to one of shape (m,) or (m, targets), as y has.
        """
        sample = self._sample
        matrix, alpha = self._solve_coefficients(U)

        def evaluate_minimizer(X: ArrayLike) -> np.ndarray:
            queries = (check_points(X, sample.d) - sample.center) @ matrix.T
            values = self.kernel.evaluate_expansion(queries, sample.X_centered @ matrix.T, alpha)
            return values.reshape(len(queries), *sample.y.shape[1:])

        return evaluate_minimizer

    def error(self, U: ArrayLike) -> float:
        """Return the estimated quadrature error of J at `U`.

        It is the largest change in J under four other quadrature rules for the spectral density
        k_V, each with half the nodes. It is 0 for a kernel that involves no quadrature.
        """
        sample = self._sample
        value = self.value(U)
        changes = []
        for kernel in self.kernel.build_replicates():
            replicate = InvariantProblem(sample.X, sample.y, kernel, sample.lam, sample.weights)
            changes.append(abs(replicate.value(U) - value))
        return max(changes, default=0.0)
