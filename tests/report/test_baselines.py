"""The baselines that a model is compared with."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV
from sklearn.preprocessing import scale

from vacua.likelihoods import TweedieLikelihood
from vacua.report.baselines import KERNEL_ALPHAS, fit_kernel_ridge, predict_baselines


def test_only_fixed_kernel_learns_nonlinear_signal():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 900)
    codes = rng.integers(5, size=900)
    y = np.column_stack([2 * x + codes % 2, np.cos(2 * x)]) + rng.normal(0, 0.1, (900, 2))
    rows = np.column_stack([1000 * x, codes, np.full(900, np.nan)])
    is_categorical = np.array([False, True, False])
    predictions = predict_baselines(
        rows[:700],
        y[:700],
        rows[700:],
        is_categorical=is_categorical,
        is_classification=False,
        weights=np.ones(700),
    )
    rmse = {
        name: metrics.root_mean_squared_error(y[700:], values, multioutput="raw_values")
        for name, values in predictions.items()
    }
    assert rmse["linear model"][0] < 0.12
    assert rmse["fixed kernel"][1] < 0.15 < 0.6 < rmse["linear model"][1]

    true_probabilities = special.expit(3 * np.cos(2 * x))
    labels = (rng.random(900) < true_probabilities).astype(int)
    one_hot = np.eye(2)[labels]
    probabilities = predict_baselines(
        rows[:700],
        one_hot[:700],
        rows[700:],
        is_categorical=is_categorical,
        is_classification=True,
        weights=np.ones(700),
    )
    optimal_loss = metrics.log_loss(labels[700:], true_probabilities[700:])
    assert metrics.log_loss(labels[700:], probabilities["fixed kernel"]) < optimal_loss + 0.08
    assert metrics.log_loss(labels[700:], probabilities["linear model"]) > optimal_loss + 0.2


def make_weighted_rows(n, d):
    """Return standardized inputs, three targets of rising noise, and counts whose median is 2."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    X[:, -1] = X[:, -1] > 1.5
    y = X[:, :3] + rng.normal(size=(n, 3)) * [0.1, 1, 3]
    return scale(X), y, np.arange(n) % 3 + 1.0


def predict_linear_baseline(X, y, counts, is_classification):
    is_categorical = np.zeros(X.shape[1], bool)
    predictions = predict_baselines(
        X, y, X, is_categorical=is_categorical, is_classification=is_classification, weights=counts
    )
    return predictions["linear model"]


@pytest.mark.parametrize(("n", "d"), [(80, 5), (30, 40)])
def test_ridge_weights_rows_and_tunes_each_target(n, d):
    X, y, counts = make_weighted_rows(n, d)
    reference = RidgeCV(np.logspace(-6, 5, 23), alpha_per_target=True).fit(X, y, counts / 2)
    actual = predict_linear_baseline(X, y, counts, is_classification=False)
    np.testing.assert_allclose(actual, reference.predict(X), atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_gives_absent_class_zero_probability(class_count):
    X, scores, counts = make_weighted_rows(80, 5)
    labels = scores[:, :class_count].argmax(axis=1)
    expected = LogisticRegression(tol=1e-8).fit(X, labels, counts / 2).predict_proba(X)
    one_hot = np.eye(class_count + 1)[labels]
    actual = predict_linear_baseline(X, one_hot, counts, is_classification=True)
    np.testing.assert_allclose(actual, np.pad(expected, [(0, 0), (0, 1)]), atol=3e-3)


def test_logistic_accepts_merged_rows_and_a_single_class():
    X = np.array([[0.0], [1.0]])
    frequencies = np.array([[0.25, 0.75], [0.25, 0.75]])
    actual = predict_linear_baseline(X, frequencies, np.ones(2), is_classification=True)
    np.testing.assert_allclose(actual, frequencies, atol=1e-3)

    one_hot = np.array([[0.0, 1.0], [0.0, 1.0]])
    actual = predict_linear_baseline(X, one_hot, np.ones(2), is_classification=True)
    np.testing.assert_array_equal(actual, one_hot)


def test_kernel_ridge_weights_rows():
    X, y, weights = make_weighted_rows(40, 5)
    reference = RidgeCV(KERNEL_ALPHAS).fit(X, y[:, 1], weights)
    fit = fit_kernel_ridge(X.copy(), np.eye(5), y[:, [1]], np.ones(1), weights)
    np.testing.assert_allclose((X @ fit.coefficients + fit.intercepts)[:, 0], reference.predict(X))


def test_glm_weights_rows_and_stays_finite():
    X, scores, weights = make_weighted_rows(200, 5)
    counts = np.random.default_rng(0).poisson(np.exp(scores[:, 0] / 2))
    mean = np.average(counts, weights=weights)
    reference = PoissonRegressor(alpha=2 / weights.sum()).fit(X, counts / mean, weights)
    predictions = predict_baselines(
        X,
        np.column_stack([counts, np.zeros(200)]),
        np.vstack([X, np.full(5, 1e9)]),
        is_categorical=np.zeros(5, bool),
        is_classification=False,
        weights=weights,
        likelihood=TweedieLikelihood(power=1),
    )["GLM"]
    np.testing.assert_allclose(predictions[:-1, 0], mean * reference.predict(X), rtol=5e-3)
    assert np.isfinite(predictions).all()
    assert not predictions[:, 1].any()
