"""Paired significance tests of a model's metrics against those of the baselines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vacua.report import metrics
from vacua.report.metrics import Estimate
from vacua.report.summaries import MODEL_NAME

_COMPARED_METRICS = "deviance", "mae", "rmse", "brier", "auc", "cost"

type Estimates = dict[str, Estimate | None]


def build_scores(
    estimates_by_model: Mapping[str, Estimates], z_score_metric: str, cluster_ids: np.ndarray
) -> dict[str, Any]:
    """Return each model's metrics as JSON values, with paired tests for the baselines.

    Args:
        estimates_by_model: The metrics of the model and of each baseline, on the same rows.
        z_score_metric: The metric whose difference is also given in standard errors.
        cluster_ids: The clusters of dependent rows, of shape (rows,).
    """
    scores = {}
    for name, estimates in estimates_by_model.items():
        scores[name] = metrics.serialize_estimates(estimates, cluster_ids)
        if name != MODEL_NAME:
            scores[name] |= _compare_with_baseline(
                estimates_by_model[MODEL_NAME], estimates, z_score_metric, cluster_ids
            )
    return scores


def _compare_with_baseline(
    model_estimates: Estimates,
    baseline_estimates: Estimates,
    z_score_metric: str,
    cluster_ids: np.ndarray,
) -> dict[str, Any]:
    """Return the outcome of a paired test for each metric, and the z-score of one of them."""
    outcomes: dict[str, str] = {}
    comparison: dict[str, Any] = {"verdicts": outcomes}
    for metric in _COMPARED_METRICS:
        estimate = model_estimates.get(metric)
        baseline = baseline_estimates.get(metric)
        if estimate is None or baseline is None:
            continue
        improvement = estimate - baseline if metric == "auc" else baseline - estimate
        lower, upper = improvement.compute_confidence_interval(cluster_ids) or (0, 0)
        # Two constant predictions can differ by rounding, in the same direction on every row.
        tolerance = 1e-9 * abs(baseline.value)
        if lower > tolerance:
            outcomes[metric] = "better"
        elif upper < -tolerance:
            outcomes[metric] = "worse"
        else:
            outcomes[metric] = "close"
        if metric == z_score_metric:
            standard_error = improvement.compute_standard_error(cluster_ids)
            z_score = improvement.value / standard_error if standard_error else 0.0
            comparison["lead_in_standard_errors"] = z_score
    return comparison
