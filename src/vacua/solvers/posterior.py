"""The posterior of f given some rows: its mean, gradient, variance and covariance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple, Self

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.backends.prepared_sums import KernelExpansion
from vacua.backends.threads import compute_chunk_ranges
from vacua.kernels import Kernel
from vacua.solvers.base import ExactSolver
from vacua.solvers.choice import SOLVERS
from vacua.solvers.expansion import Expansion
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.incremental_update import add_local_corrections
from vacua.solvers.linear_system import absorb_random_intercepts, factorize_gram, subtract_trend
from vacua.solvers.rows import WeightedRows
from vacua.solvers.sampling_error import SamplingError
from vacua.solvers.variance import LocalStatistics, PosteriorVariance

_CHUNK_CELL_COUNT = 2**22
_CONCURRENT_LOCAL_SUMS = 16


class _KernelSum(NamedTuple):
    """Σ_j alpha_j k(·, centers_j), which applies to the query points at `query_rows`."""

    query_rows: np.ndarray | slice
    centers: Points
    alpha: np.ndarray


@dataclass(frozen=True)
class Posterior:
    """A Gaussian process conditioned on `rows`.

    Methods take standardized inputs X of shape (queries, columns) and return standardized scores.
    They compute in float64, so that no prediction depends on the other rows of its batch.

    Attributes:
        hyperparameters: The kernel and the likelihood.
        rows: The rows that it is conditioned on.
        expansion: The mean without the trend, as sums of kernels centered at those rows.
        solver_name: The key in `SOLVERS` of the solver that computed the expansion.
        held_out_scores: The predictions at the rows that the solve also held out. Not saved.
        intercept: The constant that f has beside this posterior's mean. It is 0 for a quadratic
            likelihood. For any other, `rows` hold the working targets less this constant.
    """

    hyperparameters: Hyperparameters
    rows: WeightedRows
    expansion: Expansion
    solver_name: str
    held_out_scores: np.ndarray | None = None
    intercept: np.ndarray | float = 0.0

    @property
    def kernel(self) -> Kernel:
        """The prior covariance and trend."""
        return self.hyperparameters.kernel

    @property
    def is_exact(self) -> bool:
        """Whether the coefficients solve the linear system of all rows."""
        has_all_centers = len(self.expansion.center_indices) == len(self.rows)
        is_exact_solver = issubclass(SOLVERS[self.solver_name], ExactSolver)
        return is_exact_solver and has_all_centers and not self.expansion.local

    @property
    def prediction_cost(self) -> int:
        """The approximate number of feature differences in one prediction."""
        return self.expansion.evaluations_per_query * self._centers.rows.shape[1]

    @property
    def kernel_expansion(self) -> KernelExpansion:
        """The mean without the trend and without any local expansions."""
        return KernelExpansion(self.kernel.components, self._centers, self.expansion.alpha)

    @property
    def variance_scale(self) -> float:
        """The factor from the kernel's units to those of the scores, which learning leaves open."""
        return self._variance.scale

    @property
    def center_inputs(self) -> np.ndarray:
        """The kernel inputs at which `expansion.alpha` is centered."""
        centers = self.expansion.centers
        return self.rows.X[self.expansion.center_indices] if centers is None else centers

    @cached_property
    def _points(self) -> Points:
        return self.kernel.transform_inputs(self.rows.X)

    @cached_property
    def _centers(self) -> Points:
        return self.kernel.transform_inputs(self.center_inputs)

    @cached_property
    def _variance(self) -> PosteriorVariance:
        return PosteriorVariance(self.hyperparameters, self.rows, np.arange(len(self.rows)))

    def saturate_inputs(self, X: np.ndarray) -> np.ndarray:
        """Return `X` as the components see it, with times beyond a trend's range saturated."""
        return self.kernel.trend.saturate_inputs(X)[0] if self.kernel.trend else X

    def predict_mean(self, X: np.ndarray, component: int | None = None) -> np.ndarray:
        """Return the mean (queries, targets), or the part of it from the given `component`."""
        chunks = self._iterate_chunks(self.saturate_inputs(X))
        scores = np.concatenate([self._evaluate_sums(points, component) for _, points in chunks])
        return scores + self.kernel.mean(X) if component is None else scores

    @cached_property
    def fitted_values(self) -> np.ndarray:
        """The mean at `rows`, of shape (rows, targets)."""
        expansion = self.expansion
        if expansion.fitted_values is not None:
            return expansion.fitted_values
        if not self.is_exact:
            return self.predict_mean(self.rows.X)
        # The residuals of an exact solve are ridge · α.
        ridge = self.hyperparameters.compute_ridge(self.rows.weights, self.rows.jitter_factors)
        return self.rows.y - ridge[:, None] * expansion.alpha[np.argsort(expansion.center_indices)]

    def predict_gradient(self, X: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
        """Return the gradient in X[i] of Σ_t target_weights[i, t] · mean_t, shaped like `X`.

        At a kink it is the mean of the one-sided derivatives.
        """
        trend = self.kernel.trend
        if not trend:
            return self._compute_component_gradient(X, target_weights)
        saturated, saturation_derivatives = trend.saturate_inputs(X)
        gradient = self._compute_component_gradient(saturated, target_weights)
        return gradient * saturation_derivatives + trend.compute_gradient(X, target_weights)

    def predict_variance(self, X: np.ndarray) -> np.ndarray:
        """Return the variance of f at `X`, of shape (queries,). It is the same for all targets."""
        return self.predict_local_statistics(X).variance

    def predict_local_statistics(self, X: np.ndarray) -> LocalStatistics:
        """Return the variance of f at `X`, with statistics of the nearest rows' targets."""
        chunks = [
            self._variance.predict_local_statistics(X[span], points)
            for span, points in self._iterate_chunks(X)
        ]
        return LocalStatistics(
            variance=np.concatenate([chunk.variance for chunk in chunks]),
            mean=np.concatenate([chunk.mean for chunk in chunks]) + self.intercept,
            deviation=np.concatenate([chunk.deviation for chunk in chunks]),
        )

    def predict_held_out_statistics(
        self, training_rows: np.ndarray, held_out_rows: np.ndarray
    ) -> LocalStatistics:
        """Return the local statistics at the `held_out_rows`, given only the `training_rows`."""
        X = self.rows.X[held_out_rows]
        variance = PosteriorVariance(self.hyperparameters, self.rows, training_rows)
        statistics = variance.predict_local_statistics(X, self.kernel.transform_inputs(X))
        return statistics._replace(mean=statistics.mean + self.intercept)

    def predict_covariance(self, X: np.ndarray) -> np.ndarray:
        """Return the covariance of f at `X`, of shape (queries, queries)."""
        return self._variance.predict_covariance(X)

    def compute_loo_residuals(self, unit_ids: np.ndarray | None = None) -> np.ndarray:
        """Return each row's residual (rows, targets) when it is left out of the solve.

        Rows with equal `unit_ids` are left out together. This takes O(rows²) memory.
        """
        cholesky = factorize_gram(self.hyperparameters, self.rows, approximate=False)
        return cholesky.compute_loo_residuals(subtract_trend(self.kernel, self.rows), unit_ids)

    def estimate_sampling_error(self, total_weight: float) -> SamplingError:
        """Return an estimator of the error of weighted sums of the mean.

        `total_weight` is that of `rows` and of any further rows that were streamed.
        """
        return SamplingError(self.hyperparameters, self.rows, total_weight)

    def add_rows(
        self, hyperparameters: Hyperparameters, rows: WeightedRows, row_indices: np.ndarray
    ) -> Self | None:
        """Return the approximate posterior given more rows, without solving for the old ones again.

        Args:
            hyperparameters: The same components as before, with the noise for `rows`.
            rows: All rows, old and new, in any order.
            row_indices: The indices in `rows` of the old rows in their order, then of the new ones.

        Returns:
            The posterior, or None if the new rows are too concentrated for local corrections.
        """
        kernel = hyperparameters.kernel
        ordered_rows = rows[row_indices]
        new_rows = ordered_rows[len(self.rows) :]
        residuals = np.zeros(rows.y.shape)
        residuals[len(self.rows) :] = new_rows.y - self.predict_mean(new_rows.X)
        ridge = hyperparameters.compute_ridge(ordered_rows.weights)
        local = add_local_corrections(
            self.expansion.local,
            points=kernel.transform_inputs(ordered_rows.X),
            ridge=absorb_random_intercepts(ridge, kernel, ordered_rows),
            residuals=residuals,
            old_row_count=len(self.rows),
        )
        if local is None:
            return None
        expansion = Expansion(
            row_indices[self.expansion.center_indices],
            self.expansion.alpha,
            replace(local, center_indices=row_indices[local.center_indices]),
        )
        return type(self)(hyperparameters, rows, expansion, self.solver_name)

    def _iterate_chunks(self, X: np.ndarray) -> Iterator[tuple[slice, Points]]:
        """Yield slices of the rows of `X` with their points. An empty `X` has one chunk."""
        # Each chunk gathers the centers of every local expansion again, so those get larger chunks.
        cell_count = _CHUNK_CELL_COUNT * (8 if self.expansion.local else 1)
        chunk_size = max(cell_count // (X.shape[1] + 256), 256)
        for start, stop in compute_chunk_ranges(len(X), chunk_size) or [(0, 0)]:
            yield slice(start, stop), self.kernel.transform_inputs(X[start:stop])

    def _iterate_sums(self, points: Points) -> Iterator[_KernelSum]:
        """Yield the sums that make up the mean at `points`, the global one first."""
        yield _KernelSum(slice(None), self._centers, self.expansion.alpha)
        if self.expansion.local:
            for query_rows, center_indices, alpha in self.expansion.local.iterate_clusters(points):
                yield _KernelSum(query_rows, self._points[center_indices], alpha)

    def _evaluate_sums(self, points: Points, component: int | None) -> np.ndarray:
        evaluate_sum = partial(_evaluate_sum, points, component)
        sums = self._iterate_sums(points)
        scores = evaluate_sum(next(sums))
        for local_sums in batched(sums, _CONCURRENT_LOCAL_SUMS, strict=False):
            local_scores = backends.map_tasks(evaluate_sum, local_sums)
            for local_sum, values in zip(local_sums, local_scores, strict=True):
                scores[local_sum.query_rows] += values
        return scores

    def _compute_component_gradient(self, X: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
        gradient = np.zeros(X.shape)
        for span, points in self._iterate_chunks(X):
            feature_gradients = np.zeros(points.rows.shape)
            for query_rows, centers, alpha in self._iterate_sums(points):
                pair_weights = backends.make_outer_weights(target_weights[span][query_rows], alpha)
                by_term = backends.compute_feature_gradients(
                    points[query_rows], centers, pair_weights
                )
                for columns, term_gradients in zip(points.term_slices, by_term, strict=True):
                    feature_gradients[query_rows, columns] += backends.to_host(term_gradients)
            by_component = [feature_gradients[:, columns] for columns in points.term_slices]
            gradient[span] = self.kernel.compute_gradient(X[span], by_component)
        return gradient


def _evaluate_sum(points: Points, component: int | None, kernel_sum: _KernelSum) -> np.ndarray:
    queries = points[kernel_sum.query_rows]
    centers = kernel_sum.centers
    if component is not None:
        queries = queries.select_term(component)
        centers = centers.select_term(component)
    return backends.multiply_gram(queries, centers, kernel_sum.alpha)
