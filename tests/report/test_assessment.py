"""Evaluation records of synthetic predictions, and their summaries."""

import string
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics

from vacua.estimators.decision_rule import DecisionRule
from vacua.io.row_factors import RowFactors
from vacua.report import decision_tables, summaries
from vacua.report.assessment import INTERVAL_LEVELS, evaluate_regression
from vacua.report.class_assessment import ClassSetup, evaluate_classification

ROW_COUNT = 600


class ClassifierCase(NamedTuple):
    target: dict
    probabilities: np.ndarray
    y_true: np.ndarray


def evaluate_oracle_classifier(intercepts, rule=None, logit_scale=1):
    """Evaluate a classifier that knows the true logits, and multiplies them by `logit_scale`."""
    rng = np.random.default_rng(0)
    rule = rule or DecisionRule()
    labels = list(string.ascii_lowercase[: len(intercepts)])
    logits = rng.normal(size=(ROW_COUNT, len(labels))) + intercepts
    y_true = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    probabilities = special.softmax(logit_scale * logits, axis=1)
    prior = np.tile(np.bincount(y_true) / ROW_COUNT, (ROW_COUNT, 1))
    target = evaluate_classification(
        {"vacua": probabilities, "class frequencies": prior},
        pd.Series(np.array(labels)[y_true], name="y"),
        ClassSetup(labels, rule, rule.positive),
        np.arange(ROW_COUNT),
        np.ones(ROW_COUNT),
    )
    return ClassifierCase(target, probabilities, y_true)


def join_warnings(target):
    return " ".join(summaries.list_warnings({"targets": [target]}))


def test_multiclass_metrics_match_scikit_learn():
    target, probabilities, y_true = evaluate_oracle_classifier([0, 0.5, 1, 0])
    y_predicted = probabilities.argmax(axis=1)
    expected = {
        "accuracy": metrics.accuracy_score(y_true, y_predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_predicted),
        "auc": metrics.roc_auc_score(y_true, probabilities, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(np.eye(4)[y_true], probabilities),
        "log_loss": metrics.log_loss(y_true, probabilities),
    }
    scores = target["scores"]["vacua"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert target["confusion"]["counts"] == metrics.confusion_matrix(y_true, y_predicted).tolist()
    assert join_warnings(target) == ""


def test_printed_thresholds_reproduce_their_metrics():
    rule = DecisionRule(positive=0, threshold=0.125, costs=(1, 7))
    target, probabilities, y_true = evaluate_oracle_classifier([-3, 0], rule)
    is_positive = y_true == 0
    table_rows = decision_tables.build_threshold_table(target).rows
    assert len(table_rows) > 5
    for point, cells in zip(target["thresholds"], table_rows, strict=True):
        is_flagged = probabilities[:, 0] >= float(cells[0].strip("* "))
        precision = metrics.precision_score(is_positive, is_flagged)
        counts = metrics.confusion_matrix(is_positive, is_flagged)
        expected = {
            "flagged": is_flagged.mean(),
            "precision": precision,
            "recall": metrics.recall_score(is_positive, is_flagged),
            "lift": precision / is_positive.mean(),
            "cost": (counts[0, 1] + 7 * counts[1, 0]) / ROW_COUNT,
        }
        assert {name: point[name] for name in expected} == pytest.approx(expected)
    (active_point,) = (point for point in target["thresholds"] if point["in_use"])
    assert active_point["threshold"] == 0.125
    assert active_point["cost"] == target["scores"]["vacua"]["cost"]
    assert target["scores"]["class frequencies"]["cost"] == pytest.approx(7 * is_positive.mean())


@pytest.mark.parametrize(
    ("intercepts", "rule", "expected_metric", "expected_text"),
    [
        ([0, 0], None, "accuracy", "Always predicting"),
        ([0, -3], None, "AUC", "ranks 'b' above"),
        ([-3, 0], None, "AUC", "ranks 'a' above"),
        ([3, 0, 0], None, "balanced accuracy", "Always predicting 'a'"),
        ([0, 0, 0], DecisionRule(2), "AUC", "ranks 'c' above"),
        ([0, 0], DecisionRule(1, 0.2, (1, 4)), "cost per row", "Misclassifications cost"),
    ],
)
def test_main_metric_suits_class_balance_and_costs(
    intercepts, rule, expected_metric, expected_text
):
    target = evaluate_oracle_classifier(intercepts, rule).target
    assert summaries.build_metric_table(target).rows[0][0] == expected_metric
    assert expected_text in summaries.describe_main_metric(target)


def test_many_classes_list_most_frequent_misclassifications():
    target, probabilities, y_true = evaluate_oracle_classifier([0] * 12)
    error_counts = metrics.confusion_matrix(y_true, probabilities.argmax(axis=1))
    np.fill_diagonal(error_counts, 0)
    rows = decision_tables.build_confusion_table(target, max_classes=10).rows
    assert [int(row[2]) for row in rows] == sorted(error_counts.ravel(), reverse=True)[:10]
    labels = target["confusion"]["classes"]
    for true_label, predicted_label, count, _ in rows:
        assert error_counts[labels.index(true_label), labels.index(predicted_label)] == int(count)


def test_warnings_for_overconfidence_and_unreachable_threshold():
    overconfident = evaluate_oracle_classifier([0, 0], logit_scale=4).target
    assert "overconfident" in join_warnings(overconfident)
    never_flagging = evaluate_oracle_classifier([0, -3], DecisionRule(1, 0.99)).target
    assert "predicted 'b' for no test row" in join_warnings(never_flagging)


def collect_regression_warnings(model_slope=1, linear_slope=0.5, width_factor=1, n=ROW_COUNT):
    """Return the warnings for y = x + noise. The defaults give the true mean and intervals."""
    x, noise = np.random.default_rng(0).normal(size=(2, n, 1))
    predictions = {
        "vacua": model_slope * x,
        "linear model": linear_slope * x,
        "training mean": np.zeros_like(x),
    }
    half_widths = width_factor * stats.norm.ppf((1 + np.array(INTERVAL_LEVELS)) / 2)
    bounds = x[:, :, None, None] + half_widths[:, None] * [-1, 1]
    (target,) = evaluate_regression(
        predictions, bounds, pd.DataFrame(x + noise), np.arange(n), RowFactors()
    )
    return join_warnings(target)


def test_regression_warnings_need_significance():
    assert collect_regression_warnings() == ""
    assert (
        collect_regression_warnings(model_slope=0.5, linear_slope=1)
        == "The model is worse than the linear model by MAE and RMSE."
    )
    constant_model_warnings = collect_regression_warnings(model_slope=0, linear_slope=0)
    assert "not significantly better than the training mean" in constant_model_warnings
    assert "too narrow" in collect_regression_warnings(width_factor=0.8)
    assert "too narrow" not in collect_regression_warnings(width_factor=0.9, n=30)
