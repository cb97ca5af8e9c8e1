"""Newton's method for the weights η of K = Σ η_i K_i, over η ≥ 0 with ‖η‖_p = 1 (Section 7.3.3).

With α = (K + λP⁻¹)⁻¹y and s_i = αᵀK_iα, J has the gradient −(λ/2) s and the Hessian
λ (K_iα)ᵀ(K + λP⁻¹)⁻¹(K_jα). So Newton's method costs one factorization per step. J is convex, and
exceeds its minimum by at most the duality gap (λ/2)(‖s‖_q − ηᵀs), where 1/p + 1/q = 1.

benchmarks/newton_method.py compares the iteration with scipy.optimize.
"""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import scipy  # loads each submodule on first use
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning

from vacua import backends
from vacua.solvers.cholesky import compute_loo_residuals_from_inverse

TOLERANCE = 1e-8  # of the duality gap, relative to J
_WARNING_GAP = 1e-4  # relative to J
_MAX_ITERATIONS = 100
_STEP_SIZES = 0.25 ** np.arange(6)
_ROUNDING_ERROR = 1e-9  # relative to J


class GramMatrices(Protocol):
    """The Gram matrices K_i of m kernels on n rows."""

    def factorize_sum(self, eta: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """Return the lower Cholesky factor of Σ `eta`_i K_i + diag(`ridge`)."""

    def multiply_each(self, alpha: np.ndarray) -> np.ndarray:
        """Return every K_i `alpha`, of shape (m, n, k), for `alpha` of shape (n, k)."""


def _compute_norm(x: np.ndarray, p: float) -> float:
    """Return the p-norm of a nonnegative `x`, without overflow for a large `p`."""
    largest = x.max()
    return float(largest * np.linalg.norm(x / largest, p)) if largest else 0.0


def _factorize_equilibrated(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the upper triangular R and the vector D with `matrix` = diag(D) RᵀR diag(D)."""
    scaling = np.sqrt(matrix.diagonal())
    return linalg.cholesky(matrix / np.outer(scaling, scaling)), scaling


@dataclass(frozen=True)
class WeightedKernelFit:
    """The kernel ridge regression at the weights η. Each quantity is computed on first use.

    J and its derivatives are divided by λ/2 throughout.

    Attributes:
        kernels: The m kernels.
        y: The targets, of shape (n, k).
        ridge: The diagonal of λP⁻¹, of shape (n,).
        p: The order of the norm that constrains η.
        eta: The weights, of shape (m,).
    """

    kernels: GramMatrices
    y: np.ndarray
    ridge: np.ndarray
    p: float
    eta: np.ndarray

    def with_weights(self, eta: np.ndarray) -> Self:
        """Return the fit at `eta`, clipped to be nonnegative and rescaled to unit p-norm."""
        # For p > 1 no weight is zero at the optimum, and the constraint's curvature may be
        # infinite at zero.
        eta = eta.clip(0 if self.p == 1 else 1e-100)
        return replace(self, eta=eta / _compute_norm(eta, self.p))

    @cached_property
    def factor(self) -> np.ndarray:
        """The lower Cholesky factor of K + λP⁻¹."""
        return self.kernels.factorize_sum(self.eta, self.ridge)

    @cached_property
    def alpha(self) -> np.ndarray:
        """(K + λP⁻¹)⁻¹y, of shape (n, k)."""
        return backends.solve_cholesky(self.factor, self.y)

    @property
    def value(self) -> float:
        """J, divided by λ/2."""
        return float(np.vdot(self.y, self.alpha))

    @cached_property
    def kernel_products(self) -> np.ndarray:
        """Every K_iα, of shape (m, n, k)."""
        return self.kernels.multiply_each(self.alpha)

    @cached_property
    def solved_products(self) -> np.ndarray:
        """Every (K + λP⁻¹)⁻¹K_iα, of shape (m, n, k)."""
        m, n, k = self.kernel_products.shape
        rhs = self.kernel_products.transpose(1, 0, 2).reshape(n, m * k)
        return backends.solve_cholesky(self.factor, rhs).reshape(n, m, k).transpose(1, 0, 2)

    @cached_property
    def s(self) -> np.ndarray:
        """Every αᵀK_iα: the negative gradient of `value` in η."""
        return np.tensordot(self.kernel_products, self.alpha, 2).clip(0)

    @property
    def gap(self) -> float:
        """The duality gap, divided by λ/2."""
        q = np.inf if self.p == 1 else 1 / (1 - 1 / self.p)
        return max(_compute_norm(self.s, q) - float(self.eta @ self.s), 0.0)

    @property
    def constraint_normal(self) -> np.ndarray:
        """The normal vector of the surface ‖η‖_p = 1 at η."""
        return self.eta ** (self.p - 1)

    def compute_hessian(self) -> np.ndarray:
        """Return the (m, m) Hessian of the Lagrangian: J's, plus the constraint's curvature."""
        hessian = 2 * np.tensordot(self.kernel_products, self.solved_products, ((1, 2), (1, 2)))
        diagonal = hessian.reshape(-1)[:: len(hessian) + 1]
        if self.p > 1:
            diagonal += (self.p - 1) * (self.eta @ self.s) * self.eta ** (self.p - 2)
        diagonal += 1e-9 * diagonal + 1e-12 * self.value  # kernels may be duplicates, or zero
        return hessian

    def compute_newton_step(self) -> np.ndarray:
        """Return the step in η to the quadratic model's minimum on the tangent plane."""
        normal = self.constraint_normal
        max_decrease = self.eta if self.p == 1 else 0.99 * self.eta
        negative_gradient = self.s - (self.eta @ self.s) * normal
        # Without damping, a useless kernel with no curvature would cost the others their precision.
        damping = 1e-3 * (-negative_gradient).clip(0)
        R, scaling = _factorize_equilibrated(self.compute_hessian() + np.diag(damping))

        # In x = (step + max_decrease) · scaling, minimize |Rx − b| over x ≥ 0 with aᵀx = 1.
        whitened_gradient = linalg.solve_triangular(R, negative_gradient / scaling, trans="T")
        b = R @ (max_decrease * scaling) + whitened_gradient
        a = normal / scaling / (normal @ max_decrease)
        # On that plane, |Rx − b| is |(R − baᵀ)x|. That is homogeneous, so its minimizer is a
        # multiple of the solution of an ordinary nonnegative least-squares problem.
        b_norm = np.linalg.norm(b)
        matrix = np.vstack([R - np.outer(b, a), b_norm * a])
        rhs = np.append(np.zeros(len(b)), b_norm)
        x, _ = scipy.optimize.nnls(matrix, rhs, maxiter=50 * len(b))
        return x / (a @ x) / scaling - max_decrease


def _search_line(fit: WeightedKernelFit, step: np.ndarray) -> WeightedKernelFit | None:
    """Backtrack along `step` until J falls, or the gap falls while J is equal within rounding."""
    for step_size in _STEP_SIZES:
        candidate = fit.with_weights(fit.eta + step_size * step)
        if candidate.value < fit.value * (1 - _ROUNDING_ERROR):
            return candidate
        if candidate.value < fit.value * (1 + _ROUNDING_ERROR) and candidate.gap < fit.gap:
            return candidate
    return None


def optimize_weights(fit: WeightedKernelFit, tolerance: float = TOLERANCE) -> WeightedKernelFit:
    """Take Newton steps until the gap is within `tolerance`, or rounding prevents any progress.

    Args:
        fit: The fit at the initial weights, which must satisfy the constraint.
        tolerance: The duality gap to reach, relative to J.

    Returns:
        The fit at the final weights.

    Warns:
        ConvergenceWarning: If `tolerance` is at most the default and the gap stays above 1e-4 · J.
    """
    for _ in range(_MAX_ITERATIONS):
        if fit.gap <= tolerance * fit.value:
            break
        next_fit = _search_line(fit, fit.compute_newton_step())
        if next_fit is None:
            break
        fit = next_fit
    if fit.gap > _WARNING_GAP * fit.value and tolerance <= TOLERANCE:
        message = f"The duality gap stopped at {fit.gap / fit.value:.1e} of J. Raise lam."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return fit


def compute_loo_error(fit: WeightedKernelFit, groups: np.ndarray | None) -> float:
    """Compute the weighted mean squared leave-one-group-out residual, to first order.

    The residuals follow from ∂α/∂y, as in ridge regression. But η depends on y too, which subtracts
    Z G Zᵀ from (K + λP⁻¹)⁻¹, where Z is `solved_products` and G is the inverse Hessian within the
    constraint surface. Without that term, many kernels would make a small λ look too good.

    Args:
        fit: The fit at the optimal weights.
        groups: The integer group of each row, of shape (n,). With None, each row is a group.

    Returns:
        The error, summed over the targets.
    """
    jacobian = backends.invert_cholesky(fit.factor)
    active = np.flatnonzero(fit.eta > 1e-30)
    if len(active) > 1 and fit.p < np.inf and fit.value:
        n, k = fit.y.shape
        R, scaling = _factorize_equilibrated(fit.compute_hessian()[np.ix_(active, active)])
        normal = linalg.solve_triangular(R, fit.constraint_normal[active] / scaling, trans="T")
        # G = tangents · tangentsᵀ
        tangents = linalg.solve_triangular(R, linalg.null_space(normal[None])) / scaling[:, None]
        correction_factor = np.tensordot(fit.solved_products[active], tangents, (0, 0))
        correction_factor = correction_factor.reshape(n, -1)
        jacobian -= (2 - 1e-6) / k * (correction_factor @ correction_factor.T)
    residuals = compute_loo_residuals_from_inverse(jacobian, fit.alpha, groups)
    return float(np.average((residuals**2).sum(axis=1), weights=1 / fit.ridge))
