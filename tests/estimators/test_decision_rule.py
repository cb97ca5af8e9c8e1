"""The classifier's threshold."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import FixedThresholdClassifier

import vacua
from vacua.estimators.decision_rule import DecisionRule

X, X_TEST = np.random.default_rng(0).normal(size=(2, 80, 2))
SIGNAL = X[:, 0] + np.random.default_rng(1).normal(size=80)
Y = np.where(SIGNAL > 0.7, "buy", "pass")


def test_threshold_is_scikit_learns_and_survives_saving(tmp_path):
    default_model = vacua.KernelLearningClassifier(metric="scalar")
    reference = FixedThresholdClassifier(default_model, threshold=0.2, pos_label="buy").fit(X, Y)
    model = clone(default_model).set_params(pos_label="buy", costs=(1, 4)).fit(X, Y)
    vacua.save(model, tmp_path / "m")
    loaded, expected = vacua.load(tmp_path / "m"), reference.predict(X_TEST).tolist()
    assert loaded.threshold_ == 0.2
    assert (
        loaded.predict(X_TEST).tolist()
        == loaded.describe_rows(X_TEST).prediction.tolist()
        == expected
    )
    most_probable = loaded.set_params(costs=None).predict(X_TEST).tolist()
    assert most_probable == reference.estimator_.predict(X_TEST).tolist() != expected


def test_rule_for_two_classes_and_for_more():
    assert DecisionRule.from_options(np.array([3, 7]), threshold=0.1) == DecisionRule(1, 0.1)
    probabilities = np.array([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]])
    assert DecisionRule(2, 0.3).predict_class_indices(probabilities).tolist() == [0, 2, 2]
    assert DecisionRule(2, 0.8).predict_class_indices(probabilities).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pos_label": "d"}, "'d', which is not a class of y. The classes are 'a', 'b', 'c'"),
        ({"threshold": 0.3}, "need pos_label"),
        ({"pos_label": "a", "threshold": 30}, "from 0 to 1"),
        ({"pos_label": "a", "costs": (1, 0)}, "two positive numbers"),
        ({"pos_label": "a", "costs": 5}, "two positive numbers"),
        ({"pos_label": "a", "costs": (1, 2), "threshold": 0.3}, "only one"),
    ],
)
def test_bad_options_are_refused_by_fit(options, message):
    with pytest.raises(ValueError, match=message):
        vacua.KernelLearningClassifier(**options).fit(X, np.resize(["a", "b", "c"], 80))
