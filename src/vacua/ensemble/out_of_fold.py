"""Out-of-fold predictions, from which follow the stacking, the calibration and the test error."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vacua import backends
from vacua.calibration.probabilities import expand_binary_scores
from vacua.ensemble.association import find_associated_columns
from vacua.ensemble.dataset import Dataset, average_rows
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.stacking import (
    WithinGroupContrasts,
    compute_signal_weight,
    compute_significance,
    compute_stacking_weights,
)
from vacua.learning.config import compute_constant_model_threshold
from vacua.likelihoods import Likelihood
from vacua.preprocessing.duplicates import rank_rows
from vacua.preprocessing.shrinkage import estimate_variance_components
from vacua.solvers import Hyperparameters
from vacua.solvers.linear_system import factorize_gram
from vacua.solvers.rows import WeightedRows
from vacua.solvers.variance import LocalStatistics

_VARIANCE_POWERS = 0.0, 0.5, 1.0, 1.5, 2.0
_POWER_FRACTION = 0.75
_MIN_MEAN_RATIO = 1e-3  # to the mean target, in the variance function
_MIN_COUNT_RATIO = 0.2  # the same for feature selection, where a change can far exceed a small mean


def predict_out_of_fold(
    hyperparameters: Hyperparameters, training_rows: WeightedRows, X: np.ndarray
) -> np.ndarray:
    """Return scores (queries, targets) at `X`, from an exact solve on `training_rows` alone.

    It uses float32 where it can, which is accurate enough for comparing kernels or inputs. It
    ignores any trend of the kernel.
    """
    kernel = hyperparameters.kernel
    cholesky = factorize_gram(hyperparameters, training_rows)
    alpha = cholesky.solve(training_rows.y).coefficients
    dtype = cholesky.points.dtype
    centers = kernel.transform_inputs(training_rows.X, dtype)
    return backends.multiply_gram(kernel.transform_inputs(X, dtype), centers, alpha)


class Stacking(NamedTuple):
    """Each family's weight, and the z-score by which their sum follows the targets."""

    weights: np.ndarray
    significance: float


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """The kernel families' predictions, each by a member that had not seen the measurement.

    Attributes:
        dataset: The rows of one group of targets.
        likelihoods: The likelihood that each family was learned under.
        measurements: The held-out measurements.
        predictions: Scores of shape (families, measurements, targets).
        is_stacked: Whether the families are weighted. Otherwise there is one, of weight 1.
        local_statistics: The held-out statistics of the first measurements, for the intervals.
        noise_variance: The variance of one measurement around f, as the members estimate it.
        is_logarithmic: Whether those statistics, and the intervals, are of the target's logarithm.
    """

    dataset: Dataset
    likelihoods: tuple[Likelihood, ...]
    measurements: Measurements
    predictions: np.ndarray
    is_stacked: bool
    local_statistics: LocalStatistics | None = None
    noise_variance: float = 0.0
    is_logarithmic: bool = False

    @property
    def predicts_probabilities(self) -> bool:
        """Whether the targets are class indicators."""
        return self.likelihoods[0].predicts_probabilities

    def append_family(self, scores: np.ndarray, likelihood: Likelihood) -> Self:
        """Return the table with the held-out `scores` of one more family, under `likelihood`."""
        return replace(
            self,
            likelihoods=(*self.likelihoods, likelihood),
            predictions=np.concatenate([self.predictions, scores[None]]),
        )

    def select_measurements(self, mask: np.ndarray) -> Self:
        """Return the table of the measurements where `mask` is true."""
        statistics = self.local_statistics
        if statistics:
            statistics = LocalStatistics._make(values[mask[: len(values)]] for values in statistics)
        return replace(
            self,
            measurements=self.measurements[mask],
            predictions=self.predictions[:, mask],
            local_statistics=statistics,
        )

    @cached_property
    def effective_weights(self) -> np.ndarray:
        """The measurements' weights, scaled to sum to the number of independent ones."""
        weights = self.measurements.weights
        rows = self.measurements.row_indices
        if self.dataset.groups is not None:
            groups = self.dataset.groups[rows]
            residuals = self.measurements.y - self.predictions.mean(axis=0)
            components = [estimate_variance_components(groups, r, weights) for r in residuals.T]
            between, within = np.sum(components, axis=0)
            correlation = between / (between + within)
            group_sizes = np.bincount(groups, weights)
            shared_variance = correlation * group_sizes @ group_sizes
            independent_variance = (1 - correlation) * weights @ weights
            return weights * weights.sum() / (shared_variance + independent_variance)
        if self.dataset.has_replicates:
            return weights
        unit_sizes = np.bincount(self.dataset.unit_ids[rows], weights)
        return weights * weights.sum() / (unit_sizes @ unit_sizes)

    @cached_property
    def stacking(self) -> Stacking:
        """The families' weights, which are all 0 if nothing shows that they beat the constant."""
        y = self.measurements.y
        weights = self._compute_comparison_weights()
        family_weights = np.ones(1)
        if self.is_stacked:
            family_weights = self._compute_family_weights(weights, None)
            if self.dataset.groups is not None:
                family_weights = self._refine_within_groups(family_weights, weights)
        significance = compute_significance(self.combine_families(family_weights), y, weights)
        is_weak = significance < compute_constant_model_threshold(weights.sum())
        if self.is_stacked and is_weak and not len(find_associated_columns(self.dataset)):
            family_weights = np.zeros_like(family_weights)
        if self.is_stacked and self.predicts_probabilities:
            minority_rate = 1 - expand_binary_scores(self.dataset.target_scaler.center[None]).max()
            family_weights *= compute_signal_weight(minority_rate * weights.sum(), significance)
        return Stacking(family_weights, significance)

    @property
    def scores(self) -> np.ndarray:
        """The stacked predictions, of shape (measurements, targets)."""
        return self.combine_families(self.stacking.weights)

    def combine_families(self, family_weights: np.ndarray) -> np.ndarray:
        """Return the sum of the predictions with these `family_weights`."""
        return np.tensordot(family_weights, self.predictions, 1)

    def compute_mean_loss(self) -> float:
        """Return the mean squared residual of the stacked predictions, times their precisions."""
        precisions = compute_count_precisions(self.dataset, self.scores, self.is_logarithmic)
        losses = precisions * (self.measurements.y - self.scores) ** 2
        return float(np.average(losses, axis=0, weights=self.effective_weights).mean())

    def predict_input_rows(self) -> np.ndarray:
        """Return the stacked scores (input rows, targets), NaN for a row that was not held out."""
        scores = np.full((len(self.dataset.X) + 1, self.dataset.y.shape[1]), np.nan)
        scores[self.measurements.row_indices] = self.scores
        return scores[self.dataset.row_indices]

    def _compute_family_weights(
        self, weights: np.ndarray, contrasts: WithinGroupContrasts | None
    ) -> np.ndarray:
        return compute_stacking_weights(
            predictions=list(self.predictions),
            y=self.measurements.y,
            weights=weights,
            contrasts=contrasts,
            precisions=self._relative_precisions,
            is_positive=[likelihood.has_log_link for likelihood in self.likelihoods],
        )

    @cached_property
    def _relative_precisions(self) -> np.ndarray:
        """1 / μ^p for each measurement, where families under the log link predict μ.

        That makes the stacking loss close to a deviance, in which the small targets count too. The
        power p is a little below that by which the squared residuals grow, because the large
        targets decide the RMSE.
        """
        has_log_link = [likelihood.has_log_link for likelihood in self.likelihoods]
        if not any(has_log_link):
            return np.ones(len(self.measurements.y))
        scaler, weights = self.dataset.target_scaler, self.measurements.weights
        scores = self.predictions[has_log_link].mean(axis=0)
        ratios = scaler.inverse_transform(scores)[:, 0] / scaler.center[0]
        ratios = np.maximum(ratios, _MIN_MEAN_RATIO)
        squares = weights * (self.measurements.y - scores)[:, 0] ** 2

        def compute_loss(power: float) -> float:
            return np.log(np.mean(squares / ratios**power) + 1e-300) + power * np.log(ratios).mean()

        return ratios ** -(_POWER_FRACTION * min(_VARIANCE_POWERS, key=compute_loss))

    def _refine_within_groups(self, family_weights: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return family weights that also use the contrasts within groups, if the groups agree.

        Contrasts cannot see an effect of a column that is constant within groups. So the given
        `family_weights` stay if their total loss is lower by a standard error across groups.
        """
        assert self.dataset.groups is not None
        measurements = self.measurements
        groups = rank_rows(self.dataset.groups[measurements.row_indices])
        refined = self._compute_family_weights(weights, self._compute_contrasts(groups))
        refined_loss = (measurements.y - self.combine_families(refined)) ** 2
        loss = (measurements.y - self.combine_families(family_weights)) ** 2
        increases = np.bincount(
            groups,
            measurements.weights * self._relative_precisions * (refined_loss - loss).sum(axis=1),
        )
        is_worse = increases.mean() > increases.std() / np.sqrt(len(increases))
        return family_weights if is_worse else refined

    def _compute_contrasts(self, groups: np.ndarray) -> WithinGroupContrasts:
        """Return the predictions and the targets minus their means in the `groups` 0, 1, 2, …."""
        weights = self.measurements.weights

        def subtract_group_means(values: np.ndarray) -> np.ndarray:
            return values - average_rows(values, weights, groups)[groups]

        effective_size = weights.sum() ** 2 / (weights @ weights)
        degrees_of_freedom = max(effective_size - (groups.max() + 1), 0)
        return WithinGroupContrasts(
            predictions=np.array([subtract_group_means(scores) for scores in self.predictions]),
            y=subtract_group_means(self.measurements.y),
            weights=weights * degrees_of_freedom / weights.sum(),
        )

    def _compute_comparison_weights(self) -> np.ndarray:
        """Return effective weights for comparing predictions, where group intercepts may cancel."""
        if self.dataset.groups is None:
            return self.effective_weights
        weights = self.measurements.weights
        scores = self.predictions.mean(axis=0)
        gradients = weights * (scores * (self.measurements.y - scores)).sum(axis=1)
        group_sums = np.bincount(self.dataset.groups[self.measurements.row_indices], gradients)
        inverse_design_effect = (gradients @ gradients + 1e-300) / (
            group_sums @ group_sums + 1e-300
        )
        return weights * (weights.sum() / (weights @ weights)) * min(1, inverse_design_effect)


def compute_count_precisions(
    dataset: Dataset, scores: np.ndarray, is_logarithmic: np.ndarray | bool
) -> np.ndarray:
    """Return the mean target over the prediction at `scores`, or 1 unless `is_logarithmic`.

    Under the log link the noise grows with the mean, so these weigh squared changes of the scores.
    """
    scaler = dataset.target_scaler
    means = np.maximum(scaler.inverse_transform(scores), _MIN_COUNT_RATIO * scaler.center)
    return np.divide(scaler.center, means, out=np.ones(scores.shape), where=is_logarithmic)
