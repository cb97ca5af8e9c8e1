"""Evaluation metrics with influence functions, which give cluster-robust confidence intervals.

Throughout, `cluster_ids` has one nonnegative integer per row. Rows that are not independent of each
other, such as duplicates or the rows of one group, share an id. `weights` has one positive number
per row, and defaults to ones. A row is one observation, whatever its weight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import special

_CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    """The value of a metric on a sample of rows.

    Attributes:
        value: The metric.
        influence: The derivative of `value` in the log of each row's weight, of shape (rows,).
        kind: Selects the form of the confidence interval. A "proportion" lies in [0, 1], a "loss"
            is positive, a "score" is 1 minus a loss, and a "difference" is unbounded.
        denominator_mask: The rows that a proportion is taken over, or None for all rows.
    """

    value: float
    influence: np.ndarray
    kind: Literal["proportion", "loss", "score", "difference"]
    denominator_mask: np.ndarray | None = None

    def __sub__(self, other: Estimate) -> Estimate:
        """Return the paired difference of two metrics on the same rows."""
        return Estimate(self.value - other.value, self.influence - other.influence, "difference")

    def compute_standard_error(self, cluster_ids: np.ndarray) -> float:
        """Return the standard error with rows clustered by `cluster_ids`, or 0 for one cluster."""
        cluster_count = _count_clusters(cluster_ids)
        if cluster_count < 2:
            return 0.0
        cluster_influences = np.bincount(cluster_ids, self.influence)
        bias_correction = np.sqrt(cluster_count / (cluster_count - 1))
        return float(np.hypot.reduce(cluster_influences) * bias_correction)

    def compute_confidence_interval(self, cluster_ids: np.ndarray) -> list[float] | None:
        """Return [lower, upper] at the 95% level, or None if `cluster_ids` has only one cluster."""
        cluster_count = _count_clusters(cluster_ids)
        if cluster_count < 2:
            return None
        standard_error = self.compute_standard_error(cluster_ids)
        t_quantile = special.stdtrit(cluster_count - 1, (1 + _CONFIDENCE_LEVEL) / 2)

        if self.kind == "proportion":
            sample_size = self._compute_effective_sample_size(standard_error, cluster_ids)
            return compute_wilson_interval(self.value, sample_size, t_quantile).tolist()

        margin = t_quantile * standard_error
        if self.kind == "difference":
            return [float(self.value - margin), float(self.value + margin)]

        # The interval of a loss is symmetric on the log scale.
        loss = self.value if self.kind == "loss" else 1 - self.value
        log_margin = margin / (loss or 1)
        if self.kind == "loss":
            return (loss * np.exp([-log_margin, log_margin])).tolist()

        # The sample mean of the target is not the population mean. If the sample mean is also the
        # prediction, no row's influence shows that error.
        mean_error_margin = t_quantile**2 / cluster_count
        loss_bounds = loss * np.exp([-log_margin, np.hypot(log_margin, mean_error_margin)])
        return (1 - loss_bounds[::-1]).tolist()

    def _compute_effective_sample_size(
        self, standard_error: float, cluster_ids: np.ndarray
    ) -> float:
        """Return the number of independent rows that would give a proportion this error."""
        if standard_error > 1e-12 and 0 < self.value < 1:
            return self.value * (1 - self.value) / standard_error**2
        # At 0% or 100% the variance is zero, so fall back on the number of clusters.
        if self.denominator_mask is not None:
            cluster_ids = cluster_ids[self.denominator_mask]
        return float(_count_clusters(cluster_ids))


def _count_clusters(cluster_ids: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(cluster_ids)))


def compute_wilson_interval(
    proportion: np.ndarray | float, sample_size: np.ndarray | float, z: float
) -> np.ndarray:
    """Return Wilson's score interval, which is valid for small samples and at 0% or 100%.

    Args:
        proportion: The observed proportions.
        sample_size: The number of independent rows behind each proportion.
        z: The critical value, in standard errors.

    Returns:
        The lower and upper bounds, of shape (2, *proportion.shape).
    """
    center = (proportion * sample_size + z**2 / 2) / (sample_size + z**2)
    count_variance = proportion * (1 - proportion) * sample_size
    half_width = z * np.sqrt(count_variance + z**2 / 4) / (sample_size + z**2)
    lower = np.minimum(center - half_width, proportion)
    upper = np.maximum(center + half_width, proportion)
    return np.array([lower, upper]).clip(0, 1)


def compute_effective_row_count(weights: np.ndarray) -> int:
    """Return the number of equally weighted rows whose mean is as precise as one with `weights`."""
    return round(weights.sum() ** 2 / (weights @ weights))


def estimate_mean_loss(losses: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """Return the mean of `losses`, which has shape (rows,), under the `weights`."""
    if weights is None:
        weights = np.ones(len(losses))
    mean_loss = np.average(losses, weights=weights)
    return Estimate(float(mean_loss), weights * (losses - mean_loss) / weights.sum(), "loss")


def estimate_proportion(
    events: np.ndarray, mask: np.ndarray | None = None, weights: np.ndarray | None = None
) -> Estimate | None:
    """Return the fraction of true `events` among the rows in `mask`, or None if it is empty.

    Both are boolean arrays of shape (rows,). The default `mask` selects all rows.
    """
    if mask is None:
        mask = np.ones(len(events), bool)
    if not mask.any():
        return None
    mean = estimate_mean_loss(events, mask if weights is None else np.where(mask, weights, 0))
    return Estimate(mean.value, mean.influence, "proportion", mask)


def compute_macro_average(proportions: Sequence[Estimate | None]) -> Estimate | None:
    """Return the unweighted mean of the `proportions` that are defined, or None if none is."""
    defined = [proportion for proportion in proportions if proportion is not None]
    if not defined:
        return None
    if len(defined) == 1:
        return defined[0]
    value = float(np.mean([proportion.value for proportion in defined]))
    influence = np.mean([proportion.influence for proportion in defined], axis=0)
    return Estimate(value, influence, "proportion")


def estimate_rmse(errors: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """Return the root mean square of `errors`, which has shape (rows,)."""
    mse = estimate_mean_loss(errors**2, weights)
    rmse = mse.value**0.5
    return Estimate(rmse, mse.influence / (2 * rmse or 1), "loss")


def estimate_r2(
    errors: np.ndarray, y_true: np.ndarray, weights: np.ndarray | None = None
) -> Estimate | None:
    """Return R² from `errors` and `y_true`, both of shape (rows,). None if `y_true` is constant."""
    if not np.ptp(y_true):
        return None
    mse = estimate_mean_loss(errors**2, weights)
    variance = estimate_mean_loss((y_true - np.average(y_true, weights=weights)) ** 2, weights)
    ratio = mse.value / variance.value
    influence = (ratio * variance.influence - mse.influence) / variance.value
    return Estimate(1 - ratio, influence, "score")


def estimate_ranking_metrics(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None
) -> tuple[Estimate | None, Estimate | None]:
    """Return the ROC AUC and the average precision of `scores` for the labels `is_positive`.

    Both arguments have shape (rows,). Both results are None unless both labels occur.
    """
    if is_positive.all() or not is_positive.any():
        return None, None
    ranks = np.unique(-scores, return_inverse=True)[1]  # 0 for the highest score
    if weights is None:
        weights = np.ones(len(scores))
    auc = _estimate_auc(ranks, is_positive, weights)
    return auc, _estimate_average_precision(ranks, is_positive, weights)


def _estimate_auc(ranks: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> Estimate:
    positives_by_rank = np.bincount(ranks, np.where(is_positive, weights, 0))
    negatives_by_rank = np.bincount(ranks, np.where(is_positive, 0, weights))
    positive_count = positives_by_rank.sum()
    negative_count = negatives_by_rank.sum()

    # The fraction of the other label that each rank orders correctly. A tie counts as half.
    negatives_below = 1 - (negatives_by_rank.cumsum() - negatives_by_rank / 2) / negative_count
    positives_above = (positives_by_rank.cumsum() - positives_by_rank / 2) / positive_count
    auc = float(positives_by_rank @ negatives_below / positive_count)
    influence = np.where(
        is_positive,
        (negatives_below[ranks] - auc) / positive_count,
        (positives_above[ranks] - auc) / negative_count,
    )
    is_minority = is_positive if is_positive.mean() < 0.5 else ~is_positive
    return Estimate(auc, weights * influence, "proportion", is_minority)


def _estimate_average_precision(
    ranks: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> Estimate:
    positives_by_rank = np.bincount(ranks, np.where(is_positive, weights, 0))
    positive_count = positives_by_rank.sum()
    flagged_counts = np.bincount(ranks, weights).cumsum()
    precisions = positives_by_rank.cumsum() / flagged_counts
    average_precision = float(positives_by_rank @ precisions / positive_count)

    # A row is in the denominator of the precision of every positive row at or below its rank. A
    # positive row is in their numerators too, and adds its precision to the average.
    numerator_terms = _sum_suffixes(positives_by_rank / flagged_counts)[ranks]
    denominator_terms = _sum_suffixes(precisions * positives_by_rank / flagged_counts)[ranks]
    positive_terms = precisions[ranks] - average_precision + numerator_terms
    influence = (np.where(is_positive, positive_terms, 0) - denominator_terms) / positive_count
    return Estimate(average_precision, weights * influence, "proportion", is_positive)


def _sum_suffixes(values: np.ndarray) -> np.ndarray:
    """Return the sum of `values[i:]` for each i."""
    return np.cumsum(values[::-1])[::-1]


def serialize_estimates(
    estimates: Mapping[str, Estimate | None], cluster_ids: np.ndarray
) -> dict[str, Any]:
    """Return `estimates` as JSON values: each under NAME, with its interval under NAME_range.

    The confidence intervals cluster the rows by `cluster_ids`. An undefined metric is None.
    """
    record: dict[str, Any] = {}
    for name, estimate in estimates.items():
        if estimate is None:
            record[name] = record[f"{name}_range"] = None
        else:
            record[name] = estimate.value
            record[f"{name}_range"] = estimate.compute_confidence_interval(cluster_ids)
    return record
