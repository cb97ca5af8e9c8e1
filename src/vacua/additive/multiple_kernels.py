"""Multiple kernel learning (Section 7.3.3): minimizing J over K = Σ η_i K_i, η ≥ 0, ‖η‖_p = 1.

This module scales the kernels, selects λ, and provides the function `learn_kernel_weights`.
"""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.additive.weight_optimization import (
    WeightedKernelFit,
    compute_loo_error,
    optimize_weights,
)
from vacua.backends import Points
from vacua.problem.validation import check_finite_array, check_lam, check_weights
from vacua.solvers import Cholesky, ConvergenceError

MAX_KERNELS = 2000
_PATH_TOLERANCE = 0.05  # of the relative duality gap, while λ is selected
_MIN_THREADED_ROWS = 1000  # with fewer rows, BLAS runs on one thread


@dataclass(frozen=True)
class StoredGrams:
    """The Gram matrices of m kernels on n rows, stored in `stack`, of shape (m, n, n)."""

    stack: np.ndarray

    @property
    def mean_variances(self) -> np.ndarray:
        """The mean diagonal entry of each matrix, of shape (m,)."""
        return np.einsum("ijj->i", self.stack) / self.stack.shape[1]

    def factorize_sum(self, eta: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """Return the lower Cholesky factor of Σ `eta`_i K_i + diag(`ridge`)."""
        matrix = np.tensordot(eta, self.stack, 1)
        matrix.reshape(-1)[:: len(ridge) + 1] += ridge
        try:
            return backends.compute_cholesky(matrix)
        except np.linalg.LinAlgError:
            raise ConvergenceError(
                "The weighted sum of the Gram matrices plus its ridge is not positive definite. "
                "Raise lam, or check that each matrix is positive semidefinite."
            ) from None

    def multiply_each(self, alpha: np.ndarray) -> np.ndarray:
        """Return every K_i `alpha`, of shape (m, n, k), for `alpha` of shape (n, k)."""
        return self.stack @ alpha


@dataclass(frozen=True)
class ImplicitGrams:
    """m kernels, each given as the n rows under one term. Only their weighted sum is stored."""

    kernels: Sequence[Points]

    def factorize_sum(self, eta: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """Return the lower Cholesky factor of Σ `eta`_i K_i + diag(`ridge`)."""
        terms = []
        features = []
        for weight, points in zip(eta, self.kernels, strict=True):
            if weight:
                terms.append(points.terms[0]._replace(weight=weight * points.variance))
                features.append(points.rows)
        return Cholesky(Points(terms, features), ridge).factor

    def multiply_each(self, alpha: np.ndarray) -> np.ndarray:
        """Return every K_i `alpha`, of shape (m, n, k), for `alpha` of shape (n, k)."""
        return np.array([backends.multiply_gram(points, points, alpha) for points in self.kernels])


class _PathPoint(NamedTuple):
    """One λ on the regularization path, as a multiple of the initial one, with its optimum."""

    ridge_multiplier: float
    eta: np.ndarray
    alpha: np.ndarray
    loo_error: float


def _select_path_point(path: Sequence[_PathPoint]) -> _PathPoint:
    """Return the largest λ within 0.2% of the best error. Below it, narrow kernels model noise."""
    min_error = min(point.loo_error for point in path)
    candidates = [point for point in path if point.loo_error <= 1.002 * min_error]
    return max(candidates, key=lambda point: point.ridge_multiplier)


def _select_ridge(start: WeightedKernelFit, groups: np.ndarray | None) -> WeightedKernelFit:
    """Follow the optimum as λ falls from that of `start`, and select λ by leave-one-out error."""

    def solve_path_point(multiplier: float, initial_eta: np.ndarray) -> _PathPoint:
        fit = replace(start, ridge=start.ridge * multiplier, eta=initial_eta)
        fit = optimize_weights(fit, _PATH_TOLERANCE)
        return _PathPoint(multiplier, fit.eta, fit.alpha, compute_loo_error(fit, groups))

    path = [solve_path_point(1, start.eta)]
    # Matrices that were computed in float32 are indefinite at a small ridge.
    with suppress(ConvergenceError):
        for multiplier in 0.1 ** np.arange(1, 12):
            previous = path[-1]
            point = solve_path_point(multiplier, previous.eta)
            path.append(point)
            alpha_change = np.linalg.norm(point.alpha - previous.alpha)
            has_converged = alpha_change <= 0.05 * np.linalg.norm(point.alpha)
            if has_converged or point.loo_error > 1.1 * _select_path_point(path).loo_error:
                break
        # Refine the grid by half a decade on each side.
        best = _select_path_point(path)
        path.append(solve_path_point(best.ridge_multiplier * 10**0.5, best.eta))
        path.append(solve_path_point(best.ridge_multiplier / 10**0.5, best.eta))
    best = _select_path_point(path)
    return replace(start, ridge=start.ridge * best.ridge_multiplier, eta=best.eta)


def _compute_complexities(
    grams: StoredGrams, fit: WeightedKernelFit
) -> tuple[np.ndarray, np.ndarray]:
    """Return each c_i = tr(A⁻¹K_i), or 1 where that is not positive, and the diagonal of A⁻¹."""
    inverse = backends.invert_cholesky(fit.factor)
    inverse_diagonal = inverse.diagonal()
    # Only the lower triangle of the inverse is computed.
    half_inverse = np.tril(inverse) - np.diag(inverse_diagonal / 2)
    complexities = 2 * np.tensordot(grams.stack, half_inverse, 2)
    return np.where(complexities > 0, complexities, 1), inverse_diagonal


def _compute_complexity_scales(
    grams: StoredGrams, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, WeightedKernelFit]:
    """Return the scales 1/c_i, with c_i = tr(A⁻¹K_i) at a pilot fit A, and that pilot fit.

    J alone favors narrow kernels, which fit anything. Σ η_i c_i linearizes log det A, the marginal
    likelihood's complexity term, so these scales penalize each kernel for its degrees of freedom.
    """
    variances = grams.mean_variances
    eta = 1 / len(variances) / np.where(variances > 0, variances, 1)
    fit = WeightedKernelFit(grams, y, ridge=0.1 * weights.mean() / weights, p=1, eta=eta)
    complexities, inverse_diagonal = _compute_complexities(grams, fit)
    for _ in range(2 if y.any() else 0):
        # A fixed-point step toward the marginal likelihood's optimum, at which s_i / c_i is equal
        # for all kernels and for the noise.
        noise_ratio = (fit.ridge @ fit.alpha**2).sum() / (fit.ridge @ inverse_diagonal)
        multipliers = (fit.s / complexities / noise_ratio).clip(1e-2, 1e2)
        fit = replace(fit, eta=fit.eta * multipliers)
        complexities, inverse_diagonal = _compute_complexities(grams, fit)
    return 1 / complexities, fit


def solve_kernel_weights(
    stack: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    p: float,
    lam: float | None,
    rescale: bool,
    groups: np.ndarray | None = None,
) -> tuple[WeightedKernelFit, np.ndarray]:
    """Find the optimal weights of stored Gram matrices, at a given or a selected λ.

    Args:
        stack: The Gram matrices, of shape (m, n, n). With `rescale`, they are scaled in place.
        y: The targets, of shape (n, k).
        weights: The positive row weights, of shape (n,).
        p: The order of the norm that constrains the kernel weights.
        lam: λ, or None to select it by leave-one-group-out error.
        rescale: Whether to divide each matrix by its complexity.
        groups: The integer group of each row, of shape (n,). By default each row is a group.

    Returns:
        The fit at the optimum, and the factor by which each matrix was multiplied, of shape (m,).
    """
    grams = StoredGrams(stack)
    variances = grams.mean_variances
    scales = np.ones(len(stack))
    # Until λ is known, `fit.ridge` is that of λ = 1.
    fit = WeightedKernelFit(grams, y, ridge=weights.sum() / weights, p=p, eta=np.ones(len(stack)))
    fit = fit.with_weights(fit.eta)
    max_lam = fit.eta @ variances or 1.0
    with backends.limit_blas_threads() if len(y) < _MIN_THREADED_ROWS else nullcontext():
        if rescale:
            scales, pilot = _compute_complexity_scales(grams, y, weights)
            fit = fit.with_weights((pilot.eta / scales) ** (1 / p))
            scales /= (fit.eta * scales) @ variances or 1.0
            stack *= scales[:, None, None]
            max_lam = 10 * pilot.ridge[0] / fit.ridge[0] / (pilot.eta @ variances or 1.0)
        if lam:
            fit = replace(fit, ridge=lam * fit.ridge)
        else:
            fit = _select_ridge(replace(fit, ridge=max_lam * fit.ridge), groups)
        return optimize_weights(fit), scales


def validate_norm_order(p: float, kernel_count: int) -> float:
    """Return `p` as a float, or raise `ValueError` if it or `kernel_count` is out of range."""
    if not isinstance(p, int | float | np.number) or not p >= 1:
        raise ValueError(f"p must be a number from 1 (the simplex) to inf, not {p!r}.")
    if not 0 < kernel_count <= MAX_KERNELS:
        raise ValueError(f"There must be 1 to {MAX_KERNELS:,} kernels, not {kernel_count:,}.")
    return float(p)


@dataclass(frozen=True)
class KernelWeights:
    """The fitted function F(x) = intercept + Σ_j α_j Σ_i η_i scales_i K_i(x, x_j).

    Attributes:
        eta: The weight η_i of each kernel, of shape (m,).
        scales: The factor by which each Gram matrix was multiplied, of shape (m,).
        alpha: The coefficient of each training row, shaped like y.
        intercept: The weighted mean of y if it was centered, and otherwise zero.
        lam: The given or selected λ.
        value: The objective J.
        gap: The duality gap. No other η gives less than `value` − `gap`.
    """

    eta: np.ndarray
    scales: np.ndarray
    alpha: np.ndarray
    intercept: np.ndarray
    lam: float
    value: float
    gap: float

    def predict(self, grams: Sequence[ArrayLike]) -> np.ndarray:
        """Evaluate F at new rows.

        Args:
            grams: Each kernel between the new rows and the training rows, as (m, new rows, n).

        Returns:
            The predictions, of shape (new rows,) or (new rows, targets).

        Raises:
            ValueError: If `grams` has the wrong shape, or values that are not finite.
        """
        m = len(self.eta)
        n = len(self.alpha)
        shapes = [np.shape(gram) for gram in grams]
        if len(shapes) != m or len(set(shapes)) > 1 or shapes[0][1:] != (n,):
            raise ValueError(
                f"grams must have shape ({m}, new rows, {n}), but its matrices have the shapes "
                f"{shapes[:9]}."
            )
        predictions = np.zeros(shapes[0][:1] + self.alpha.shape[1:])
        for i in np.flatnonzero(self.eta).tolist():
            gram = check_finite_array(f"grams[{i}]", grams[i])
            predictions += self.eta[i] * self.scales[i] * (gram @ self.alpha)
        return self.intercept + predictions


def _stack_grams(grams: Sequence[ArrayLike], row_mask: np.ndarray) -> np.ndarray:
    """Validate and symmetrize `grams`, and return a float64 copy of the rows in `row_mask`."""
    n = len(row_mask)
    selected_count = int(row_mask.sum())
    required_bytes = 8 * (len(grams) + 5) * n * n
    backends.require_memory(
        required_bytes, f"{len(grams)} Gram matrices on {n:,} rows", "Use fewer matrices or rows."
    )
    stack = np.empty((len(grams), selected_count, selected_count))
    for i, values in enumerate(grams):
        gram = check_finite_array(f"grams[{i}]", values)
        if gram.shape != (n, n):
            raise ValueError(f"y has {n} rows, but grams[{i}] has shape {gram.shape}.")
        asymmetry = gram.T - gram
        if gram.diagonal().min() < 0 or asymmetry.max() > 1e-4 * gram.diagonal().max():
            raise ValueError(f"grams[{i}] is not symmetric and positive semidefinite.")
        gram += asymmetry / 2
        stack[i] = gram if selected_count == n else gram[np.ix_(row_mask, row_mask)]
    return stack


def learn_kernel_weights(
    grams: Sequence[ArrayLike],
    y: ArrayLike,
    lam: float | None = None,
    p: float = 1,
    weights: ArrayLike | None = None,
    standardize: bool | None = None,
) -> KernelWeights:
    """Minimize ½ E|Y − F(X)|² + (λ/2) ‖F‖² over F and over the weights η of m Gram matrices.

    Args:
        grams: The m symmetric positive semidefinite matrices, each of shape (n, n).
        y: The targets, of shape (n,) or (n, targets). All targets share one η.
        lam: The regularization parameter λ. By default it is selected by leave-one-out error.
        p: The weights satisfy ‖η‖_p = 1. p = 1 is the simplex, where most weights become zero.
        weights: The row weights, of shape (n,), as in `Problem`.
        standardize: Whether to center `y` and to scale each matrix by its complexity. By default
            this is done if λ is selected, and not if `lam` is given.

    Returns:
        A `KernelWeights`, with the attributes `eta`, `scales`, `alpha`, `intercept`, `lam`, `value`
        and `gap`, and the method `predict`.

    Raises:
        ValueError: If an argument has the wrong shape or is out of range.
        MemoryError: If a float64 copy of `grams` does not fit in memory.
    """
    p = validate_norm_order(p, len(grams))
    targets = check_finite_array("y", y)
    if targets.ndim not in (1, 2) or not targets.size:
        raise ValueError(f"y must have shape (rows,) or (rows, targets), not {targets.shape}.")
    row_weights = check_weights(weights, len(targets))
    if lam is not None:
        lam = check_lam(lam)
    if standardize is None:
        standardize = lam is None

    mean = np.average(targets, axis=0, weights=row_weights)
    # Indexing with () gives a scalar for a single target, as the mean is.
    intercept = mean if standardize else np.zeros_like(mean)[()]
    has_weight = row_weights > 0
    centered_targets = (targets - intercept)[has_weight].reshape(has_weight.sum(), -1)
    stack = _stack_grams(grams, has_weight)
    fit, scales = solve_kernel_weights(
        stack, centered_targets, row_weights[has_weight], p, lam, rescale=standardize
    )

    if lam is None:
        lam = float(1 / np.sum(1 / fit.ridge))
    alpha = np.zeros(targets.shape)
    alpha[has_weight] = fit.alpha.reshape(-1, *targets.shape[1:])
    return KernelWeights(
        eta=fit.eta,
        scales=scales,
        alpha=alpha,
        intercept=intercept,
        lam=lam,
        value=lam / 2 * fit.value,
        gap=lam / 2 * fit.gap,
    )
