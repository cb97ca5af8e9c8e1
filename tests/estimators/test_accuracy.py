"""Prediction error and feature selection on generated and bundled data."""

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms
from scipy import linalg, special
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor

from vacua import KernelLearningClassifier, KernelLearningRegressor, Problem, datasets, find_vacua
from vacua.estimators import selection_stability
from vacua.kernels import Gaussian, Sobolev


def make_normal_data(n, d, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)), rng.normal(size=n)


def test_beats_boosted_trees_on_friedman():
    X, y = make_friedman1(1500, noise=0.5, random_state=0)
    vacua_error, tree_error = (
        compute_rms(model.fit(X[:700], y[:700]).predict(X[700:]) - y[700:])
        for model in (KernelLearningRegressor(), HistGradientBoostingRegressor())
    )
    assert vacua_error < 0.6 * tree_error


def test_steps_in_skewed_columns_are_learned_and_explained():
    X, noise = make_normal_data(1600, 6)
    expected = 1.0 * (X[:, 0] > 0.5) + (X[:, 1] > -0.3)
    model = KernelLearningRegressor().fit(np.exp(2 * X[:800]), (expected + noise / 10)[:800])
    assert compute_rms(model.predict(np.exp(2 * X[800:])) - expected[800:]) < 0.13
    assert model.feature_importances_[:2] == pytest.approx([0.48, 0.52], abs=0.05)
    assert model.get_support(indices=True).tolist() == [0, 1]
    assert model.rank_ == 2
    assert model.parts_[0].power == 1
    assert sum(part.share for part in model.parts_) == pytest.approx(1)


def test_beside_a_sharp_step_a_weak_feature_is_selected_and_irrelevant_ones_are_not():
    exact_selection_count = 0
    for seed in range(6):
        X, noise = np.hsplit(np.random.default_rng(seed).normal(size=(300, 8)), [7])
        y = 1.0 * (X[:, 0] > 0.5) + (X[:, 1] > -0.3) + 0.08 * X[:, 2] + noise[:, 0] / 10
        support = KernelLearningRegressor().fit(X, y).get_support()
        assert support[:3].all()
        exact_selection_count += not support[3:].any()
    assert exact_selection_count >= 5


def test_the_weak_features_of_diabetes_pass_held_out_validation():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    selected = X.columns[KernelLearningRegressor().fit(X, y).get_support()]
    assert {"sex", "bmi", "bp", "s5"} <= set(selected)  # each has |t| > 3.9 in least squares


def test_every_scale_of_example_1_3_is_fitted():
    model = KernelLearningRegressor().fit(*datasets.multi_scale(900, noise=0.05))
    X, expected = datasets.multi_scale(900, random_state=1)
    errors = model.predict(X) - expected
    for center, width in ((0, 3), (5, 0.1), (-5, 0.003)):
        is_inside = np.abs(X[:, 0] - center) < width
        assert compute_rms(errors[is_inside]) < 0.15 * expected[is_inside].std()


def test_variables_and_directions_are_selected():
    X, noise = make_normal_data(300, 30)
    expected = np.pad([[1, 1, 1, 0, 0], [1, 0, 1, 0, 1]], [(0, 0), (0, 25)])
    a, b = expected @ X.T
    model = KernelLearningRegressor().fit(X, 0.1 * a**3 + np.tanh(b) + noise / 10)
    assert model.get_support(indices=True).tolist() == [0, 1, 2, 4]
    assert model.rank_ == np.linalg.matrix_rank(model.metric_) == 2
    assert linalg.subspace_angles(expected.T, model.components_.T).max() < 0.1
    assert (model.feature_importances_ > 0).tolist() == model.get_support().tolist()
    np.testing.assert_allclose(model.transform(X), (X - X.mean(axis=0)) @ model.components_.T)


def test_noise_has_rank_zero():
    X, noise = make_normal_data(200, 10)
    model = KernelLearningRegressor().fit(X, noise)
    assert (model.rank_, model.components_.shape, model.get_support().any()) == (0, (0, 10), False)
    assert model.transform(X[:3]).tolist() == [[0]] * 3
    np.testing.assert_allclose(model.predict(X), noise.mean(), atol=1e-6)


def test_a_text_column_is_one_variable():
    X, noise = make_normal_data(300, 3)
    frame = pd.DataFrame(
        {"x": X[:, 0], "kind": (X[:, 1] // 1).astype(str), "other": (X[:, 2] // 1).astype(str)}
    )
    model = KernelLearningRegressor().fit(frame, X[:, 0] + X[:, 1] // 1 % 2 + noise / 10)
    assert model.get_support().tolist() == [True, True, False]


def test_bootstrap_stability():
    X, noise = make_normal_data(36, 3)
    stability = selection_stability(KernelLearningRegressor(), X, X[:, 1] + noise / 10, draws=6)
    assert stability.frequencies[1] == 1
    assert stability.frequencies[[0, 2]].max() <= 0.5
    assert np.median(stability.ranks) == 1


def test_probabilities_are_near_the_true_ones():
    X, _ = make_normal_data(3000, 4)
    expected = special.softmax(2 * np.column_stack([X[:, 0], X[:, 1], X[:, 0] * X[:, 1]]), axis=1)
    y = (np.random.default_rng(1).random((3000, 1)) > expected.cumsum(axis=1)).sum(axis=1)
    model = KernelLearningClassifier().fit(X[:1500], np.array(["a", "b", "c"])[y[:1500]])
    assert np.abs(model.predict_proba(X[1500:]) - expected[1500:]).mean() < 0.05


def test_digits_by_conjugate_gradients():
    X, y = load_digits(return_X_y=True)
    model = KernelLearningClassifier(solver="cg", metric="diagonal").fit(X[::2], y[::2])
    assert model.solver_ == "cg"
    assert model.score(X[1::2], y[1::2]) > 0.96


@pytest.mark.parametrize("criterion", ["J", "evidence", "loo"])
@pytest.mark.parametrize("metric", ["scalar", "diagonal", "full", 1])
def test_each_metric_under_each_criterion(metric, criterion):
    X, noise = make_normal_data(400, 3)
    expected = np.sin(X[:, 0] + X[:, 1])
    model = KernelLearningRegressor(metric=metric, criterion=criterion)
    sigma = model.fit(X[:200], (expected + noise / 10)[:200]).metric_
    assert compute_rms(model.predict(X[200:]) - expected[200:]) < (
        0.25 if metric == "scalar" else 0.15
    )
    if metric == "scalar":
        np.testing.assert_allclose(
            np.diag(sigma) * X[:200].var(axis=0), sigma[0, 0] * X[:200, 0].var()
        )
    else:
        assert sigma[2, 2] < sigma[0, 0] / 5
    assert (sigma[0, 1] > sigma[0, 0] / 2) == (metric in ("full", 1))


def test_a_fixed_metric_gives_the_papers_minimizer():
    X, noise = make_normal_data(80, 2)
    y, weights = np.sin(X[:, 0]) + noise, np.arange(80) % 3 + 1
    sigma, mean = np.array([[2, 1], [1, 1.0]]), np.average(y, weights=weights)
    model = KernelLearningRegressor(Sobolev(1.5), sigma, lam=0.01).fit(X, y, weights)
    expected = Problem(X, y - mean, Sobolev(1.5), 0.01, weights).minimizer(sigma)(X + 0.1) + mean
    np.testing.assert_allclose(model.predict(X + 0.1), expected, atol=1e-9)
    np.testing.assert_allclose(model.metric_, sigma)
    assert model.lam_ == pytest.approx(0.01)


def test_a_vacuum_brings_its_metric_and_its_kernel():
    X, y = datasets.single_scale(100)
    vacuum = find_vacua(Problem(X, y, Gaussian(2.0)))[0]
    model = KernelLearningRegressor(metric=vacuum).fit(X, y)
    np.testing.assert_allclose(model.metric_, vacuum.sigma)
    assert model.parts_[0].profile == Gaussian(2.0)
    assert model.parts_[0].scales == pytest.approx((2 * vacuum.sigma[0]) ** -0.5)
