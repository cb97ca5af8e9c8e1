"""Evaluation records with weights and exposures."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import mean_tweedie_deviance

from vacua.estimators.decision_rule import DecisionRule
from vacua.io.row_factors import RowFactors
from vacua.likelihoods import TweedieLikelihood
from vacua.report import decision_tables, summaries
from vacua.report.assessment import INTERVAL_LEVELS, evaluate_regression
from vacua.report.class_assessment import ClassSetup, evaluate_classification

ROW_COUNT = 90
WEIGHTS = np.arange(ROW_COUNT) % 3 + 1.0
ROWS = np.arange(ROW_COUNT)
REPEATED_ROWS = np.repeat(ROWS, WEIGHTS.astype(int))


def evaluate_classes(rows, weights):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=ROW_COUNT)
    y = pd.Series(np.where(scores + rng.logistic(size=ROW_COUNT) > 1, "b", "a"), name="y")
    probabilities = special.expit(np.outer(scores - 1, [-1, 1]))[rows]
    return evaluate_classification(
        {"vacua": probabilities, "class frequencies": np.tile([0.7, 0.3], (len(rows), 1))},
        y.iloc[rows],
        ClassSetup(["a", "b"], DecisionRule(1, 0.25, (1, 3)), 1),
        rows,
        weights,
    )


def evaluate_amounts(rows, factors, power=1.5, model_offset=0):
    """Return the record, the targets and the model's predictions."""
    rng = np.random.default_rng(0)
    means = rng.uniform(1, 5, (ROW_COUNT, 1))
    y = (means * rng.gamma(4, 1 / 4, means.shape))[rows]
    means = means[rows]
    predictions = {"vacua": means + model_offset, "GLM": means**0.5, "linear model": means - 2}
    bounds = means[:, :, None, None] + np.outer(INTERVAL_LEVELS, [-2, 2])
    (target,) = evaluate_regression(
        predictions, bounds, pd.DataFrame(y), rows, factors, TweedieLikelihood(power=power)
    )
    return target, y[:, 0], means[:, 0]


def assert_equal_numbers(actual, expected):
    numeric_keys = [key for key, value in expected.items() if np.asarray(value).dtype == float]
    assert numeric_keys
    for key in numeric_keys:
        assert actual[key] == pytest.approx(expected[key]), key


def test_class_weights_equal_clustered_duplicates():
    actual = evaluate_classes(ROWS, WEIGHTS)
    expected = evaluate_classes(REPEATED_ROWS, np.ones(len(REPEATED_ROWS)))
    assert_equal_numbers(actual, expected)
    assert_equal_numbers(actual["scores"]["vacua"], expected["scores"]["vacua"])
    assert_equal_numbers(actual["detail"]["gains"], expected["detail"]["gains"])
    for key in ("confusion", "commonest", "positive"):
        assert actual[key] == expected[key]
    for key in ("promised", "kept"):
        assert actual["detail"][key] == pytest.approx(expected["detail"][key])
    points = [point for target in (actual, expected) for point in target["thresholds"]]
    assert_equal_numbers(*(point for point in points if point["in_use"]))


def test_fractional_weights_give_a_short_confusion_table():
    rows = decision_tables.build_confusion_table(evaluate_classes(ROWS, WEIGHTS / 7), 10).rows
    assert max(len(cell) for row in rows for cell in row) <= 5


def test_regression_weights_equal_clustered_duplicates():
    actual, _, _ = evaluate_amounts(ROWS, RowFactors(WEIGHTS))
    expected, _, _ = evaluate_amounts(REPEATED_ROWS, RowFactors())
    assert_equal_numbers(actual, expected)
    assert_equal_numbers(actual["scores"]["vacua"], expected["scores"]["vacua"])
    assert actual["detail"]["kept"] == pytest.approx(expected["detail"]["kept"])


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_deviance_is_that_of_rates_weighted_by_exposure(power):
    exposures = np.linspace(0.1, 2, ROW_COUNT)
    target, y, means = evaluate_amounts(ROWS, RowFactors(WEIGHTS, exposures), power)
    per_exposure = mean_tweedie_deviance(
        y / exposures, means / exposures, sample_weight=WEIGHTS * exposures, power=power
    )
    expected = per_exposure * np.average(exposures, weights=WEIGHTS)
    assert target["scores"]["vacua"]["deviance"] == pytest.approx(expected)


def test_deviance_of_negative_predictions_is_undefined():
    target, _, _ = evaluate_amounts(ROWS, RowFactors())
    assert summaries.build_metric_table(target).rows[0][-1] == "undefined"
    comparison = summaries.describe_baseline_comparison(target)
    assert comparison == "By deviance, the model is better than the GLM."

    target, _, _ = evaluate_amounts(ROWS, RowFactors(), model_offset=-1.5)
    assert summaries.build_metric_table(target).rows[0][:2] == ["deviance", "undefined"]
    assert "(MAE)" in summaries.describe_main_metric(target)
    assert "--loss tweedie" in summaries.list_warnings({"targets": [target]})[0]
