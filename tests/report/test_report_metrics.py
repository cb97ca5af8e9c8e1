"""The metrics against scikit-learn's, and their confidence intervals against repeated samples."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sklearn_metrics

from vacua.report import metrics

RNG = np.random.default_rng(0)
Y_TRUE = RNG.normal(size=40)
SCORES = (Y_TRUE + RNG.normal(size=40)).round()  # with ties
ERRORS = SCORES - Y_TRUE
IS_POSITIVE = Y_TRUE > 0.5
IS_FLAGGED = SCORES > 0

AUC, AVERAGE_PRECISION = metrics.estimate_ranking_metrics(SCORES, IS_POSITIVE)
PRECISION = metrics.estimate_proportion(IS_POSITIVE, IS_FLAGGED)
SENSITIVITY = metrics.estimate_proportion(IS_FLAGGED, IS_POSITIVE)
SPECIFICITY = metrics.estimate_proportion(~IS_FLAGGED, ~IS_POSITIVE)
BALANCED_ACCURACY = metrics.compute_macro_average([SENSITIVITY, SPECIFICITY])


@pytest.mark.parametrize(
    ("estimate", "reference_name", "y_true", "y_predicted"),
    [
        (AUC, "roc_auc_score", IS_POSITIVE, SCORES),
        (AVERAGE_PRECISION, "average_precision_score", IS_POSITIVE, SCORES),
        (metrics.estimate_rmse(ERRORS), "root_mean_squared_error", Y_TRUE, SCORES),
        (metrics.estimate_mean_loss(abs(ERRORS)), "mean_absolute_error", Y_TRUE, SCORES),
        (metrics.estimate_r2(ERRORS, Y_TRUE), "r2_score", Y_TRUE, SCORES),
        (PRECISION, "precision_score", IS_POSITIVE, IS_FLAGGED),
        (BALANCED_ACCURACY, "balanced_accuracy_score", IS_POSITIVE, IS_FLAGGED),
    ],
)
def test_value_and_influence_match_scikit_learn(estimate, reference_name, y_true, y_predicted):
    compute_reference = getattr(sklearn_metrics, reference_name)
    expected_value = compute_reference(y_true, y_predicted)
    perturbed_values = [
        compute_reference(y_true, y_predicted, sample_weight=weights)
        for weights in 1 + 1e-6 * np.eye(40)
    ]
    expected_influence = (np.array(perturbed_values) - expected_value) / 1e-6
    assert estimate.value == pytest.approx(expected_value)
    np.testing.assert_allclose(estimate.influence, expected_influence, atol=1e-6)


def sample_estimates(rng, n):
    x = rng.normal(size=n)
    y = x + rng.normal(size=n)
    is_positive = rng.random(n) < special.expit(1.5 * x - 1)
    auc, average_precision = metrics.estimate_ranking_metrics(x, is_positive)
    return {
        "rmse": metrics.estimate_rmse(y - x),
        "r2": metrics.estimate_r2(y - x, y),
        "auc": auc,
        "average precision": average_precision,
        "recall": metrics.estimate_proportion(x > 0.5, is_positive),
    }


def test_confidence_intervals_have_nominal_coverage():
    rng = np.random.default_rng(1)
    samples = [sample_estimates(rng, 60) for _ in range(600)]
    cluster_ids = np.arange(60)
    for name, population in sample_estimates(rng, 200_000).items():
        intervals = [sample[name].compute_confidence_interval(cluster_ids) for sample in samples]
        coverage = np.mean([lower <= population.value <= upper for lower, upper in intervals])
        assert 0.91 < coverage < 0.985, name


def test_clustered_duplicates_do_not_narrow_interval():
    cluster_ids = np.arange(40)
    expected = metrics.estimate_rmse(ERRORS).compute_confidence_interval(cluster_ids)
    duplicated = metrics.estimate_rmse(np.tile(ERRORS, 9))
    clustered = duplicated.compute_confidence_interval(np.tile(cluster_ids, 9))
    unclustered = duplicated.compute_confidence_interval(np.arange(360))
    assert clustered == pytest.approx(expected)
    assert np.ptp(unclustered) < np.ptp(expected) / 2.5


def test_perfect_score_on_few_rows_has_wide_interval():
    cluster_ids = np.arange(40)
    expected = stats.binomtest(40, 40).proportion_ci(method="wilson")
    accuracy = metrics.estimate_proportion(np.ones(40, bool))
    assert accuracy.compute_confidence_interval(cluster_ids) == pytest.approx(expected, abs=0.01)
    scores = np.arange(40)
    auc, _ = metrics.estimate_ranking_metrics(scores, scores >= 36)
    assert auc.compute_confidence_interval(cluster_ids)[0] < 0.6


def test_undefined_metrics_are_none():
    no_rows = np.zeros(40, bool)
    assert metrics.estimate_ranking_metrics(SCORES, no_rows) == (None, None)
    assert metrics.estimate_proportion(IS_POSITIVE, no_rows) is None
    assert metrics.estimate_r2(ERRORS, np.ones(40)) is None
    assert metrics.estimate_rmse(ERRORS).compute_confidence_interval(np.zeros(40, int)) is None


def test_r2_interval_has_coverage_when_predicting_sample_mean():
    is_covered = []
    for y_true in np.random.default_rng(0).normal(size=(400, 60)):
        r2 = metrics.estimate_r2(y_true - y_true.mean(), y_true)
        lower, upper = r2.compute_confidence_interval(np.arange(60))
        population_r2 = -(y_true.mean() ** 2)
        is_covered.append(lower <= population_r2 <= upper + 1e-12)
    assert 0.92 < np.mean(is_covered) < 0.99
