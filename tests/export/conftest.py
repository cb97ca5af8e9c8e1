"""Small tables with many kinds of column, and models of them that are fitted once."""

import warnings
from dataclasses import replace

import pytest
from loans import make_loans

from vacua import KernelLearningClassifier, KernelLearningRegressor


@pytest.fixture
def short_distillation(monkeypatch):
    """Distill on fewer synthetic rows and in fewer steps. The shared models have the defaults."""
    monkeypatch.setattr("vacua.export.distillation.SYNTHETIC_ROW_COUNT", 400)
    monkeypatch.setattr("vacua.export.centers._MAX_STEP_COUNT", 8)
    monkeypatch.setattr("vacua.export.students.MAX_DEFAULT_CENTERS", 32)


def fit_two_folds(model, X, y):
    model.training_config = replace(model.training_config, max_members=2)
    return model.fit(X, y)


@pytest.fixture(scope="session")
def loans():
    return make_loans(400, seed=0)


@pytest.fixture(scope="session")
def new_loans():
    return make_loans(1000, seed=1)


@pytest.fixture(scope="session")
def regressor(loans):
    return fit_two_folds(KernelLearningRegressor(loss="squared_error"), *loans)


@pytest.fixture(scope="session")
def compressed_regressor(regressor):
    return regressor.compress(32)


@pytest.fixture(scope="session")
def classifier(loans):
    return fit_two_folds(KernelLearningClassifier(), loans.X, loans.y > 0.5)


@pytest.fixture(scope="session")
def compressed_classifier(classifier):
    with warnings.catch_warnings(action="error"):
        return classifier.compress()
