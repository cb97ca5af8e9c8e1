"""The sampling error of weighted sums of a posterior mean, by a sandwich estimator."""

import numpy as np

from vacua import backends
from vacua.solvers.base import FLOAT64_JITTER
from vacua.solvers.cholesky import Cholesky
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.linear_system import subtract_trend
from vacua.solvers.rows import WeightedRows

_MAX_SOLVED_ROWS = 2000


class SamplingError:
    """Treats the posterior mean as a linear smoother of the targets.

    Of more than 2,000 rows it takes a random sample, reweighted to the `total_weight`.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, rows: WeightedRows, total_weight: float
    ) -> None:
        kernel = hyperparameters.kernel
        sampled_indices = np.random.default_rng(0).permutation(len(rows))[:_MAX_SOLVED_ROWS]
        sample = rows[np.sort(sampled_indices)]
        y = subtract_trend(kernel, sample)
        sampled_fraction = sample.weights.sum() / total_weight
        ridge = hyperparameters.compute_ridge(sample.weights / sampled_fraction)
        points = kernel.transform_inputs(sample.X, groups=sample.groups)

        self._kernel = kernel
        self._points = kernel.transform_inputs(sample.X)
        self._cholesky = Cholesky(points, ridge.clip(FLOAT64_JITTER * kernel.variance))
        self._loo_residuals = self._cholesky.compute_loo_residuals(y, sample.groups)
        self._training_residuals = self._cholesky.solve(y).coefficients * ridge[:, None]
        self._unit_ids = np.arange(len(sample))
        self._sampled_fraction = sampled_fraction
        if rows.groups is not None and sample.groups is not None:
            sampled_groups, self._unit_ids = np.unique(sample.groups, return_inverse=True)
            self._sampled_fraction = len(sampled_groups) / len(np.unique(rows.groups))

    def compute_mean_squared_error(
        self, X: np.ndarray, weights: np.ndarray, target: int
    ) -> np.ndarray:
        """Return the mean squared error of Σ_i weights[i, k] · mean(X[i]), for each k.

        Each row, or each group, is taken to be as noisy as its leave-one-out residual. The bias of
        smoothing is estimated by fitting the training residuals a second time.

        Args:
            X: Standardized inputs of shape (queries, columns).
            weights: The coefficients of the sums, of shape (queries, sums).
            target: The column of the rows' targets that the sums are of.
        """
        trend = self._kernel.trend
        queries = self._kernel.transform_inputs(trend.saturate_inputs(X)[0] if trend else X)
        covariances = backends.multiply_gram(self._points, queries, weights)
        influences = self._cholesky.solve(covariances).coefficients
        unit_errors = np.zeros((self._unit_ids.max() + 1, weights.shape[1]))
        np.add.at(unit_errors, self._unit_ids, influences * self._loo_residuals[:, [target]])
        bias = (influences * self._training_residuals[:, [target]]).sum(axis=0)
        return self._sampled_fraction * ((unit_errors**2).sum(axis=0) + bias**2)
