"""The results of acting on predicted probabilities: confusion matrix, thresholds and gains.

Throughout, `weights` has one positive number per row, and a row counts that many times.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vacua.estimators.decision_rule import DecisionRule
from vacua.report import metrics
from vacua.report.metrics import Estimate

_FLAGGED_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75)
_MIN_FLAGGED_ROWS = 5


def estimate_cost(
    is_flagged: np.ndarray, is_positive: np.ndarray, costs: tuple[float, float], weights: np.ndarray
) -> Estimate:
    """Return the mean misclassification cost per row.

    Args:
        is_flagged: Whether each row is predicted positive, of shape (rows,).
        is_positive: Whether each row is positive, of shape (rows,).
        costs: The costs of a false positive and of a false negative.
        weights: The rows' weights.
    """
    is_false_positive = is_flagged & ~is_positive
    is_false_negative = is_positive & ~is_flagged
    losses = np.select([is_false_positive, is_false_negative], costs)
    return metrics.estimate_mean_loss(losses, weights)


def compute_confusion_matrix(
    y_true: np.ndarray, y_predicted: np.ndarray, labels: Sequence[str], weights: np.ndarray
) -> dict[str, Any]:
    """Return a record in which `counts[i][j]` rows of class i were predicted as class j.

    `y_true` and `y_predicted` have shape (rows,), and hold indices into `labels`.
    """
    counts = np.bincount(y_true * len(labels) + y_predicted, weights, minlength=len(labels) ** 2)
    if not (counts % 1).any():
        counts = counts.astype(int)
    return {"classes": list(labels), "counts": counts.reshape(len(labels), -1).tolist()}


def compute_operating_points(
    probabilities: np.ndarray,
    is_positive: np.ndarray,
    rule: DecisionRule,
    cluster_ids: np.ndarray,
    weights: np.ndarray,
) -> list[dict[str, Any]]:
    """Return the precision, recall, lift and cost at several decision thresholds.

    Args:
        probabilities: Each row's predicted probability of the positive class, of shape (rows,).
        is_positive: Whether each row is positive, of shape (rows,).
        rule: The decision rule in use, which supplies one threshold and the costs.
        cluster_ids: The clusters of dependent rows, for the confidence intervals.
        weights: The rows' weights.

    Returns:
        A record for the rule's threshold and for round thresholds that flag from 1% to 75% of the
        rows, in order of the number flagged. The list is empty if no row is positive.
    """
    if not is_positive.any():
        return []
    base_rate = float(np.average(is_positive, weights=weights))
    order = np.argsort(-probabilities)
    descending = probabilities[order]
    cumulative_weights = (weights[order] / weights.mean()).cumsum()
    flagged_weights = [round(fraction * len(probabilities)) for fraction in _FLAGGED_FRACTIONS]
    flagged_counts = cumulative_weights.searchsorted(flagged_weights, side="right")
    thresholds = [
        _round_threshold_down(descending[count - 1])
        for count in flagged_counts
        if count >= _MIN_FLAGGED_ROWS
    ]
    if rule.threshold is not None:
        thresholds.append(rule.threshold)

    # Of several thresholds that flag the same rows, only the last is kept.
    points_by_count: dict[int, dict[str, Any]] = {}
    for threshold in thresholds:
        is_flagged = probabilities >= threshold
        estimates = {
            "flagged": metrics.estimate_proportion(is_flagged, weights=weights),
            "precision": metrics.estimate_proportion(is_positive, is_flagged, weights),
            "recall": metrics.estimate_proportion(is_flagged, is_positive, weights),
        }
        if rule.costs:
            estimates["cost"] = estimate_cost(is_flagged, is_positive, rule.costs, weights)
        point: dict[str, Any] = {"threshold": threshold, "in_use": threshold == rule.threshold}
        point |= metrics.serialize_estimates(estimates, cluster_ids)
        precision, bounds = point["precision"], point["precision_range"]
        point["lift"] = None if precision is None else precision / base_rate
        point["lift_range"] = None if bounds is None else [bound / base_rate for bound in bounds]
        points_by_count[int(is_flagged.sum())] = point
    return [points_by_count[count] for count in sorted(points_by_count)]


def _round_threshold_down(probability: float) -> float:
    """Keep two significant digits of the distance to 0 or 1, so that the value is easy to type."""
    distance = max(min(probability, 1 - probability), 1e-5)
    scale = 10 ** (1 - math.floor(math.log10(distance)))
    return math.floor(probability * scale) / scale


def compute_gains_curve(
    probabilities: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> dict[str, list[float]]:
    """Return the cumulative gains curve: the recall ("found") at each fraction "flagged".

    `probabilities` and `is_positive` have shape (rows,), and at least one row is positive.
    """
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    flagged_counts = np.append(0, np.bincount(ranks, weights).cumsum())
    true_positive_counts = np.append(0, np.bincount(ranks, weights * is_positive).cumsum())
    grid = np.linspace(0, 1, 101)
    recalls = np.interp(
        grid, flagged_counts / flagged_counts[-1], true_positive_counts / true_positive_counts[-1]
    )
    return {"flagged": grid.tolist(), "found": recalls.tolist()}
