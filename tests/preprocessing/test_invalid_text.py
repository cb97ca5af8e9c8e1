"""Strings that are not valid Unicode."""

import numpy as np
import pandas as pd
import pytest

from vacua import KernelLearningClassifier, KernelLearningRegressor

TEXTS = ["a", "b\ud800", "c"]


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"x0": TEXTS}, dtype=object),
        pd.DataFrame({"x0": [*TEXTS[:2], None]}, dtype=object),
        pd.DataFrame({"x0": [*TEXTS[:2], 1]}, dtype=object),
        pd.DataFrame({"x0": TEXTS}, dtype="string[python]"),
        np.array(TEXTS)[:, None],
        [{"x0": text} for text in TEXTS],
    ],
)
def test_a_lone_surrogate_is_refused_with_its_column(X):
    with pytest.raises(ValueError, match=r"Column 'x0' has text with a lone surrogate, 'b\\ud800'"):
        KernelLearningRegressor().fit(X, [1.0, 2.0, 3.0])


def test_a_lone_surrogate_is_refused_in_groups_labels_and_new_categories():
    X, y, labels = np.array([["a"], ["b"], ["c"]] * 2), np.arange(6.0), TEXTS * 2
    model = KernelLearningRegressor(metric=np.eye(3), lam=0.1)
    with pytest.raises(ValueError, match="groups has text with a lone surrogate"):
        model.fit(X, y, groups=labels)
    with pytest.raises(ValueError, match="target 'y' has text with a lone surrogate"):
        KernelLearningClassifier().fit(X, labels)
    with pytest.raises(ValueError, match="'x0' has text with a lone surrogate"):
        model.fit(X, y).update(pd.DataFrame(labels, dtype=object), y)


def test_a_lone_surrogate_is_refused_in_a_categorical():
    categorical = pd.Categorical.from_codes([0, 1, 2], pd.Index(TEXTS, dtype=object))
    with pytest.raises(ValueError, match="X has text with a lone surrogate"):
        KernelLearningRegressor().fit(pd.DataFrame({"x": 1.0, "c": categorical}), [1.0, 2.0, 3.0])
