from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.kernels import Gaussian, Sobolev
from vacua.learning.config import TrainingConfig


class ShortTrainingConfig(TrainingConfig):
    """A schedule for the checks, which make hundreds of fits to test the interface."""

    def compute_step_count(self, n, member_count):
        return 10


@parametrize_with_checks([KernelLearningRegressor(), KernelLearningClassifier()])
def test_estimator_checks(estimator, check, monkeypatch):
    if "sample_weight_equivalence" not in check.func.__name__:  # a property of learning itself
        config = ShortTrainingConfig(families=("flexible",), max_members=2)
        monkeypatch.setattr(type(estimator), "training_config", config)
    check(estimator)


@pytest.mark.usefixtures("short_training")
def test_grid_search_over_a_pipeline():
    X, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(KernelLearningClassifier(metric=2), LogisticRegression())
    grid = {"kernellearningclassifier__kernel": [Gaussian(), Sobolev(1.5)]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2).fit(
        X.iloc[::2, :7], y[::2]
    )
    assert search.best_score_ > 0.85


@pytest.mark.filterwarnings("error")
def test_selects_features_for_another_model():
    X = np.random.default_rng(0).normal(size=(80, 5))
    selector = SelectFromModel(KernelLearningRegressor(), threshold=1e-9).fit(X, np.sin(X[:, 3]))
    assert selector.get_support(indices=True).tolist() == [3]


@pytest.mark.usefixtures("short_training")
def test_describe_rows_parses_its_table_once(tmp_path, monkeypatch):
    X, y = load_wine(return_X_y=True, as_frame=True)
    X = X.iloc[::4, :2]
    model = KernelLearningClassifier(metric="scalar").fit(X, y[::4])
    X.to_parquet(tmp_path / "X.parquet", index=False)
    expected = model.predict_proba(X)
    np.testing.assert_allclose(model.describe_rows(tmp_path / "X.parquet").probabilities, expected)

    monkeypatch.setattr(model, "_parse_rows", Mock(wraps=model._parse_rows))
    np.testing.assert_array_equal(model.describe_rows(X).probabilities, expected)
    model._parse_rows.assert_called_once()
