"""The part of an evaluation record that describes a class target. See `assessment`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vacua.estimators.decision_rule import DecisionRule
from vacua.io.strings import format_list, quote_text
from vacua.report import decision_analysis, inspection, metrics, summaries
from vacua.report.comparison import Estimates, build_scores
from vacua.report.summaries import MODEL_NAME


@dataclass(frozen=True)
class ClassSetup:
    """A classifier's `labels` and decision `rule`, and the index of the class to report on."""

    labels: Sequence[str]
    rule: DecisionRule
    positive_index: int | None


def evaluate_classification(
    probabilities: Mapping[str, np.ndarray],
    y: pd.Series,
    classes: ClassSetup,
    cluster_ids: np.ndarray,
    weights: np.ndarray,
) -> dict[str, Any]:
    """Return a record of metrics, calibration and decision analysis for a class target.

    Args:
        probabilities: The probabilities of the model and of each baseline by name, each of shape
            (rows, classes). The class frequencies baseline must be among them.
        y: The true labels, of shape (rows,).
        classes: The model's labels and decision rule, and the class to report on.
        cluster_ids: The clusters of dependent rows, of shape (rows,).
        weights: The rows' positive weights, of shape (rows,).

    Raises:
        ValueError: If y holds none of the model's classes.
    """
    rule = classes.rule
    positive_index = _select_positive_class(classes, probabilities[summaries.PRIOR_BASELINE])
    y_true, labels = _encode_labels(y, classes.labels)
    unseen_class_padding = [(0, 0), (0, len(labels) - len(classes.labels))]
    padded = {name: np.pad(values, unseen_class_padding) for name, values in probabilities.items()}
    estimates_by_model = {
        name: _estimate_classification_metrics(
            values,
            y_true,
            weights,
            rule,
            positive_index,
            is_constant=name in summaries.CONSTANT_BASELINES,
        )
        for name, values in padded.items()
    }

    model_probabilities = padded[MODEL_NAME]
    class_fractions = np.bincount(y_true, weights, minlength=len(labels))
    class_fractions /= class_fractions.sum()
    majority_fraction = float(class_fractions.max())
    confidences = model_probabilities.max(axis=1)
    is_top_class_correct = model_probabilities.argmax(axis=1) == y_true
    top_class_accuracy = metrics.estimate_mean_loss(is_top_class_correct.astype(float), weights)
    confidence = metrics.estimate_mean_loss(confidences, weights)
    overconfidence = confidence - top_class_accuracy
    y_predicted = rule.predict_class_indices(model_probabilities)
    confusion = decision_analysis.compute_confusion_matrix(y_true, y_predicted, labels, weights)
    target = {
        "name": str(y.name),
        "scores": build_scores(estimates_by_model, "brier", cluster_ids),
        "main_measure": _select_main_metric(
            estimates_by_model[MODEL_NAME], classes, majority_fraction
        ),
        "commonest": {"class": labels[class_fractions.argmax()], "share": majority_fraction},
        "confidence": confidence.value,
        **metrics.serialize_estimates({"overconfidence": overconfidence}, cluster_ids),
        "rule": rule.to_dict(labels),
        "confusion": confusion,
    }

    class_recalls = _compute_class_recalls(confusion)
    if positive_index is None:
        curve = _compute_calibration_curve(confidences, is_top_class_correct, weights)
        return target | {"detail": {**curve, "event": None, "classes": class_recalls}}

    positive_probabilities = model_probabilities[:, positive_index]
    is_positive = y_true == positive_index
    target["positive"] = {
        "class": labels[positive_index],
        "share": float(class_fractions[positive_index]),
    }
    target["thresholds"] = decision_analysis.compute_operating_points(
        positive_probabilities,
        is_positive,
        _get_rule_for_class(classes, positive_index),
        cluster_ids,
        weights,
    )
    curve = _compute_calibration_curve(positive_probabilities, is_positive, weights)
    plot_data = {**curve, "event": labels[positive_index], "classes": class_recalls}
    if is_positive.any():
        plot_data["gains"] = decision_analysis.compute_gains_curve(
            positive_probabilities, is_positive, weights
        )
    return target | {"detail": plot_data}


def _select_positive_class(classes: ClassSetup, prior_probabilities: np.ndarray) -> int | None:
    """Return the requested class. Of two classes, default to the second unless it dominates."""
    if classes.positive_index is not None or len(classes.labels) != 2:
        return classes.positive_index
    return inspection.select_default_positive_class(prior_probabilities.mean(axis=0)[1])


def _get_rule_for_class(classes: ClassSetup, positive_index: int) -> DecisionRule:
    """Return the model's rule as a threshold on this class, or a rule without one if it is not."""
    if classes.rule.threshold is None and len(classes.labels) == 2:
        return DecisionRule(positive_index, 0.5)
    return classes.rule if classes.rule.positive == positive_index else DecisionRule()


def _encode_labels(y: pd.Series, labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return each row's class index, and the labels with one more for all unseen classes."""
    class_indices = pd.Index(labels).get_indexer(y.astype(str))
    is_unseen = class_indices < 0
    if is_unseen.all():
        raise ValueError(
            f"The target {quote_text(y.name)} holds classes such as {quote_text(y.iloc[0])}, but "
            f"the model was fitted on {format_list(labels)}."
        )
    if not is_unseen.any():
        return class_indices, list(labels)
    unseen_labels = y[is_unseen].astype(str).unique().tolist()
    warnings.warn(summaries.describe_unseen_classes(unseen_labels), stacklevel=2)
    if len(unseen_labels) == 1:
        extra_label = unseen_labels[0]
    else:
        extra_label = f"{len(unseen_labels):,} new classes"
    return np.where(is_unseen, len(labels), class_indices), [*labels, extra_label]


def _estimate_classification_metrics(
    probabilities: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray,
    rule: DecisionRule,
    positive_index: int | None,
    is_constant: bool,
) -> Estimates:
    """Return one model's metrics. With no positive class, ranking metrics are macro averages."""
    y_predicted = rule.predict_class_indices(probabilities)
    present_classes = np.unique(y_true)
    recalls = [
        metrics.estimate_proportion(y_predicted == k, y_true == k, weights) for k in present_classes
    ]

    # A constant baseline varies a little between folds, which must not count as a ranking.
    scores = np.zeros_like(probabilities) if is_constant else probabilities
    ranked_classes = present_classes if positive_index is None else [positive_index]
    rankings = [
        metrics.estimate_ranking_metrics(scores[:, k], y_true == k, weights) for k in ranked_classes
    ]

    true_class_probabilities = probabilities[np.arange(len(y_true)), y_true]
    brier_losses = (probabilities**2).sum(axis=1) - 2 * true_class_probabilities + 1
    log_losses = -np.log(true_class_probabilities.clip(1e-12, 1))
    estimates: Estimates = {
        "accuracy": metrics.estimate_proportion(y_predicted == y_true, weights=weights),
        "balanced_accuracy": metrics.compute_macro_average(recalls),
        "auc": metrics.compute_macro_average([auc for auc, _ in rankings]),
        "average_precision": metrics.compute_macro_average(
            [precision for _, precision in rankings]
        ),
        "brier": metrics.estimate_mean_loss(brier_losses.clip(0), weights),
        "log_loss": metrics.estimate_mean_loss(log_losses, weights),
    }
    if rule.costs:
        estimates["cost"] = decision_analysis.estimate_cost(
            y_predicted == rule.positive, y_true == rule.positive, rule.costs, weights
        )
    return estimates


def _select_main_metric(estimates: Estimates, classes: ClassSetup, majority_fraction: float) -> str:
    """Return the key of the metric that the summary leads with."""
    if classes.rule.costs:
        return "cost"
    is_imbalanced = majority_fraction > inspection.IMBALANCED_FRACTION
    is_imbalanced_binary = is_imbalanced and len(classes.labels) == 2
    if estimates["auc"] and (classes.positive_index is not None or is_imbalanced_binary):
        return "auc"
    return "balanced_accuracy" if is_imbalanced and majority_fraction < 1 else "accuracy"


def _compute_calibration_curve(
    probabilities: np.ndarray, events: np.ndarray, weights: np.ndarray
) -> dict[str, Any]:
    """Return each bin's mean probability ("promised"), event frequency ("kept") and row count."""
    bin_count = 10 if len(probabilities) >= 500 else 5
    bin_indices = np.minimum((probabilities * bin_count).astype(int), bin_count - 1)
    bins = [bin_indices == index for index in np.unique(bin_indices)]
    return {
        "promised": [float(np.average(probabilities[b], weights=weights[b])) for b in bins],
        "kept": [float(np.average(events[b], weights=weights[b])) for b in bins],
        "counts": [metrics.compute_effective_row_count(weights[b]) for b in bins],
    }


def _compute_class_recalls(confusion: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each class's recall ("right") and most frequent wrong prediction ("taken_for")."""
    labels = confusion["classes"]
    records = []
    for k, counts in enumerate(np.array(confusion["counts"])):
        row_count = counts.sum().item()
        if not row_count:
            continue
        error_counts = np.where(np.arange(len(labels)) == k, 0, counts)
        records.append(
            {
                "name": labels[k],
                "rows": row_count,
                "right": float(counts[k] / row_count),
                "taken_for": labels[error_counts.argmax()] if error_counts.any() else None,
            }
        )
    return records
