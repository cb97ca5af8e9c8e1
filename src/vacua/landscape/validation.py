"""Holdout validation of scales: a sum of kernels is fitted on some rows and tested on others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.spatial.distance import cdist, pdist

from vacua import backends
from vacua.landscape.space import make_points
from vacua.landscape.vacuum import Vacuum
from vacua.problem import Problem

_MIN_GAIN = 0.005  # as a fraction of the target's variance
_SIGNIFICANCE_LEVEL = 0.002  # of one test
# Two vacua are one scale if their distances agree within this factor, for this fraction of pairs.
_SAME_SCALE_FACTOR = 3
_SAME_SCALE_PAIR_FRACTION = 0.8
_MAX_COMPARED_ROWS = 500
_TIE_DISTANCE = 0.25  # in length scales
_MIN_UNTIED_FRACTION = 0.25  # of what a scale explains, that must remain without tied rows
_MAX_VARIANCE_UPDATES = 10
_VARIANCE_TOLERANCE = 0.1  # the relative change that ends the updates
_MIN_NOISE_VARIANCE = 1e-3
_MAX_VARIANCE = 10.0


class _VarianceComponents(NamedTuple):
    """The η_c of A = Σ η_c K_c + η₀ diag(noise), with α = A⁻¹y and the diagonal of A⁻¹."""

    variances: np.ndarray
    alpha: np.ndarray
    inverse_diagonal: np.ndarray


class _KernelSumFit(NamedTuple):
    """A fitted sum of kernels. Kernel c adds variances[c] · K_c α − means[c] to the prediction."""

    variances: np.ndarray
    alpha: np.ndarray
    means: np.ndarray
    loo_residuals: np.ndarray  # leave-one-out, on the training rows


class HoldoutValidator:
    """Tests vacua on one split of a table into training rows and holdout rows.

    Args:
        table: All the rows, with y of shape (n, targets).
        train_rows: The indices of the rows that kernels are fitted on.
        holdout_rows: The indices of the rows that they are tested on.
        group_ids: The group of each row of the table, or None if the rows are independent.
    """

    def __init__(
        self,
        table: Problem,
        train_rows: np.ndarray,
        holdout_rows: np.ndarray,
        group_ids: np.ndarray | None,
    ) -> None:
        self.group_ids = group_ids
        self.table = table
        self.train_rows = train_rows
        self.holdout_rows = holdout_rows
        train_mean = np.average(table.y[train_rows], axis=0, weights=table.weights[train_rows])
        self._y = table.y - train_mean
        self._fit_cache: dict[tuple[Vacuum, ...], _KernelSumFit] = {}

    def compute_residuals(self, vacua: Sequence[Vacuum], rows: np.ndarray) -> np.ndarray:
        """Return the residuals at `rows`, (len(rows), targets), of the kernel sum of `vacua`.

        Training rows get leave-one-out residuals, so no row contributes to its own prediction.
        """
        residuals = self._y.copy()
        if vacua:
            unseen_rows = np.setdiff1d(rows, self.train_rows)
            residuals[unseen_rows] -= sum(self._predict_components(vacua, unseen_rows))
            residuals[self.train_rows] = self._fit_kernel_sum(vacua).loo_residuals
        return residuals[rows]

    def is_new_scale(self, candidate: Vacuum, accepted: Sequence[Vacuum]) -> bool:
        """Return whether `candidate` differs from all of `accepted`, and lowers their error."""
        if any(self._is_same_scale(candidate, vacuum) for vacuum in accepted):
            return False
        residuals_before = self.compute_residuals(accepted, self.holdout_rows)
        train_residuals = self.compute_residuals(accepted, self.train_rows)
        if self._only_matches_ties(candidate, train_residuals, residuals_before):
            return False
        residuals_after = self.compute_residuals([*accepted, candidate], self.holdout_rows)
        return self._compute_significant_gain(residuals_before, residuals_after) > 0

    def compute_gain(self, vacuum: Vacuum, accepted: Sequence[Vacuum]) -> float:
        """Return the fraction of the variance that `vacuum` adds to the rest of `accepted`.

        The components of the fitted sum are reweighted, since two can cancel. They are not
        refitted, since on dense rows a fine kernel can replace any coarser one. The result is 0 if
        the gain is not significant.
        """
        components = self._predict_components(accepted, self.holdout_rows)
        other_components = [
            component
            for other, component in zip(accepted, components, strict=True)
            if other is not vacuum
        ]
        residuals_before = self._compute_stacked_residuals(other_components)
        residuals_after = self._compute_stacked_residuals(components)
        return self._compute_significant_gain(residuals_before, residuals_after)

    def _only_matches_ties(
        self, vacuum: Vacuum, train_residuals: np.ndarray, holdout_residuals: np.ndarray
    ) -> bool:
        """Return whether `vacuum` predicts a row only from rows that it cannot tell from that one.

        Such a kernel identifies repeated settings, such as a batch, and its length means nothing.
        A point that √n training rows share is a category's level, and most rows may lie in those.
        """
        features = self.table.X_centered @ vacuum.U.T
        distances = cdist(features[self.holdout_rows], features[self.train_rows])
        is_tied = distances < _TIE_DISTANCE
        if np.median(is_tied.sum(axis=1)) >= np.sqrt(len(self.train_rows)):
            return False
        train_weights = self.table.weights[self.train_rows]
        holdout_weights = self.table.weights[self.holdout_rows]

        def compute_explained_variance(kernel: np.ndarray) -> float:
            """Return what the best multiple of a kernel smoother explains of the residuals."""
            totals = kernel @ train_weights + train_weights.mean()
            smoothed = (kernel * train_weights) @ train_residuals / totals[:, None]
            smoothed -= np.average(smoothed, axis=0, weights=holdout_weights)
            covariance = holdout_weights @ np.sum(smoothed * holdout_residuals, axis=1)
            variance = holdout_weights @ np.sum(smoothed**2, axis=1)
            return float(covariance**2 / variance) if covariance > 0 else 0.0

        kernel = np.exp(-(distances**2))
        untied_variance = compute_explained_variance(np.where(is_tied, 0, kernel))
        return untied_variance < _MIN_UNTIED_FRACTION * compute_explained_variance(kernel)

    def _compute_stacked_residuals(self, components: list[np.ndarray]) -> np.ndarray:
        """Return the holdout residuals of the best nonnegative combination of `components`."""
        y = self._y[self.holdout_rows]
        if not components:
            return y
        sqrt_weights = np.sqrt(self.table.weights[self.holdout_rows, None])
        design = np.column_stack([(sqrt_weights * component).ravel() for component in components])
        coefficients, _ = optimize.nnls(design, (sqrt_weights * y).ravel())
        return y - np.tensordot(coefficients, components, 1)

    def _compute_significant_gain(
        self, residuals_before: np.ndarray, residuals_after: np.ndarray
    ) -> float:
        """Return the reduction in holdout squared error over the variance, or 0 if insignificant.

        The t-test is of whether the change in the prediction correlates with `residuals_before`.
        Its standard error is the sandwich estimate, which allows for heteroscedastic noise and
        for correlation within a group.
        """
        weights = self.table.weights[self.holdout_rows]
        units = self.holdout_rows if self.group_ids is None else self.group_ids[self.holdout_rows]
        unit_count = len(np.unique(units))
        degrees_of_freedom = unit_count - 2
        if degrees_of_freedom < 1:
            return 0.0

        def subtract_mean(values: np.ndarray) -> np.ndarray:
            return values - np.average(values, axis=0, weights=weights)

        # Correcting the mean is no gain: one extreme training row would make that easy.
        y = subtract_mean(self._y[self.holdout_rows])
        before = subtract_mean(residuals_before)
        after = subtract_mean(residuals_after)
        variance = weights @ np.sum(y**2, axis=1)
        error_reduction = weights @ np.sum(before**2 - after**2, axis=1)
        prediction_change = before - after
        covariance = weights @ np.sum(prediction_change * before, axis=1)
        row_scores = weights * np.sum(prediction_change * after, axis=1)
        standard_error = np.linalg.norm(np.bincount(units, row_scores))
        critical_value = stats.t.isf(_SIGNIFICANCE_LEVEL, degrees_of_freedom)
        small_sample_factor = np.sqrt(unit_count / degrees_of_freedom)
        is_significant = covariance > critical_value * standard_error * small_sample_factor
        if is_significant and error_reduction > _MIN_GAIN * variance > 0:
            return float(error_reduction / variance)
        return 0.0

    def _predict_components(self, vacua: Sequence[Vacuum], rows: np.ndarray) -> list[np.ndarray]:
        """Return each vacuum's term of the fitted sum at `rows`, each (len(rows), targets)."""
        fit = self._fit_kernel_sum(vacua)
        components = []
        for vacuum, variance, mean in zip(vacua, fit.variances, fit.means, strict=True):
            query_points = self._embed_rows(vacuum, rows)
            train_points = self._embed_rows(vacuum, self.train_rows)
            product = backends.multiply_gram(query_points, train_points, fit.alpha)
            components.append(variance * product - mean)
        return components

    def _fit_kernel_sum(self, vacua: Sequence[Vacuum]) -> _KernelSumFit:
        """Return the sum of the kernels of `vacua`, fitted on the training rows and cached."""
        key = tuple(vacua)
        if key in self._fit_cache:
            return self._fit_cache[key]
        weights = self.table.weights[self.train_rows]
        grams = np.array(
            [backends.compute_gram(self._embed_rows(vacuum, self.train_rows)) for vacuum in vacua]
        )
        variances, alpha, inverse_diagonal = _fit_variance_components(
            grams, weights.mean() / weights, self._y[self.train_rows]
        )
        self._fit_cache[key] = _KernelSumFit(
            variances=variances,
            alpha=alpha,
            means=variances[:, None] * (weights @ grams @ alpha) / weights.sum(),
            loo_residuals=alpha / inverse_diagonal[:, None],
        )
        return self._fit_cache[key]

    def _embed_rows(self, vacuum: Vacuum, rows: np.ndarray) -> backends.Points:
        return make_points(self.table, self.table.X_centered[rows] @ vacuum.U.T)

    def _is_same_scale(self, first: Vacuum, second: Vacuum) -> bool:
        """Return whether two vacua agree on the pairs that either puts about one length apart."""
        X = self.table.X_centered[self.train_rows[:_MAX_COMPARED_ROWS]]
        distances = np.array([pdist(X @ first.U.T), pdist(X @ second.U.T)])
        is_informative = (np.abs(distances - 1) < 0.5).any(axis=0)
        shorter, longer = np.sort(distances[:, is_informative], axis=0)
        agreeing_count = np.sum(longer < _SAME_SCALE_FACTOR * shorter)
        return bool(agreeing_count > _SAME_SCALE_PAIR_FRACTION * len(shorter))


def _fit_variance_components(
    grams: np.ndarray, noise: np.ndarray, y: np.ndarray
) -> _VarianceComponents:
    """Maximize the marginal likelihood of y over η in A = Σ η_c K_c + η₀ diag(`noise`).

    Each step is MacKay's fixed-point update, which multiplies η_c by αᵀK_cα / tr(A⁻¹K_c). `grams`
    holds the K_c, (kernels, n, n).
    """
    next_variances = np.full(len(grams) + 1, 1 / (len(grams) + 1))  # the last is η₀
    for _ in range(_MAX_VARIANCE_UPDATES):
        variances = next_variances
        covariance = np.tensordot(variances[:-1], grams, 1)
        covariance[np.diag_indices(len(y))] += variances[-1] * noise
        factor = backends.compute_cholesky(np.tril(covariance))
        alpha = backends.solve_cholesky(factor, y)
        inverse = backends.invert_cholesky(factor, symmetric=True)
        kernel_forms = np.sum(alpha * (grams @ alpha), axis=(1, 2))
        quadratic_forms = np.append(kernel_forms, np.sum(noise @ alpha**2))
        traces = np.append(np.tensordot(grams, inverse), noise @ np.diag(inverse)) * y.shape[1]
        next_variances = np.clip(variances * quadratic_forms / traces, 0, _MAX_VARIANCE)
        next_variances[-1] = max(next_variances[-1], _MIN_NOISE_VARIANCE)
        tolerances = _VARIANCE_TOLERANCE * (variances + next_variances[-1] / 10)
        if np.all(np.abs(next_variances - variances) < tolerances):
            break
    return _VarianceComponents(variances[:-1], alpha, np.diag(inverse))
