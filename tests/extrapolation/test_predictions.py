"""Predictions, intervals and flags beyond the training range, through the estimators."""

import copy

import numpy as np
import pandas as pd
import pytest

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


def make_table(low, high, row_count=100):
    rng = np.random.default_rng(row_count)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)).clip(-2, 2), columns=["x", "noise"])
    X["load"] = rng.uniform(low, high, row_count)
    return X, X.load + 8 * np.sin(2 * X.x) + rng.normal(0, 2, row_count)


@pytest.fixture(scope="module")
def model():
    return KernelLearningRegressor().fit(*make_table(0, 100, 110))


@pytest.mark.parametrize("bounds", [(110, 150), (-50, -10)])
def test_a_linear_effect_continues(model, bounds):
    X, y = make_table(*bounds)
    assert np.abs(model.predict(X) - y).mean() < 4
    assert compute_coverage(model, X, y) > 0.8


def test_far_beyond_the_range_the_prediction_is_bounded_and_the_interval_is_not(model):
    X = pd.DataFrame({"x": 0.0, "noise": 0.0, "load": [150, 1e3, 1e4, 1e100]})
    description = model.describe_rows(X)
    assert description.prediction.max() < 260
    assert (np.diff(np.diff(description.interval[:3])[:, 0]) > 0).all()
    assert description.interval[2, 1] > 1e4
    assert np.isfinite(description.interval).all()


@pytest.mark.usefixtures("short_training")
def test_a_rare_class_far_from_the_other_rows_is_within_the_range():
    y = np.arange(200) < 4
    X = np.random.default_rng(0).normal(size=(200, 2)) + np.outer(y, [12, 0])
    model = KernelLearningClassifier().fit(X, y)
    assert model.predict([[0, 0], [12, 0]]).tolist() == [False, True]


@pytest.mark.usefixtures("short_training")
def test_probabilities_without_signal_stay_near_the_frequency_beyond_the_range():
    X = np.random.default_rng(0).normal(size=(20, 20))
    model = KernelLearningClassifier(random_state=0).fit(X, np.arange(20) < 3)
    probabilities = model.predict_proba(6 * np.vstack([np.eye(20), -np.eye(20)]))[:, 1]
    np.testing.assert_allclose(probabilities, 0.15, atol=0.08)


def test_only_a_selected_column_makes_a_row_far(model):
    X = pd.DataFrame({"x": 0.0, "noise": [0, 0, 0, 3.0], "load": [50, 112, -12, 50]})
    assert model.get_support().tolist() == [True, False, True]
    assert model.is_far(X).tolist() == [False, True, True, False]
    assert model.describe_rows(X).far.tolist() == [False, True, True, False]


def test_the_prediction_is_continuous_and_has_its_gradient(model):
    X = pd.DataFrame({"x": 0.3, "noise": 0.0, "load": np.linspace(95, 130, 701)})
    assert np.abs(np.diff(model.predict(X))).max() < 0.3
    rows, step = X[::100], 1e-4
    for index, name in (0, "x"), (2, "load"):
        above, below = (model.predict(rows.assign(**{name: rows[name] + s})) for s in (step, -step))
        expected = (above - below) / (2 * step)
        np.testing.assert_allclose(model.predict_gradient(rows)[:, index], expected, atol=0.02)


def test_the_continuation_is_attributed_to_its_column(model):
    X = pd.DataFrame({"x": 0.7, "noise": 0.0, "load": [90.0, 160]})
    inside, beyond = model.explain(X).values
    np.testing.assert_allclose(beyond - inside, [0, 0, np.diff(model.predict(X))[0]], atol=1)


def test_a_file_and_an_update_keep_the_continuation(model, tmp_path):
    X, y = make_table(110, 130, 20)
    for _ in range(2):  # before and after the continuation is first fitted
        vacua.save(model, tmp_path / "model")
        actual = vacua.load(tmp_path / "model").predict_interval(X)
        np.testing.assert_allclose(actual, model.predict_interval(X), rtol=1e-9)
    updated = copy.copy(model).update(X, y)
    assert not updated.is_far(X).any()
    assert model.is_far(X).all()
    X_next, y_next = make_table(140, 160)
    assert np.abs(updated.predict(X_next) - y_next).mean() < 4


def test_a_changed_unit_is_far_for_a_classifier(short_training):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"rate": rng.uniform(5, 25, 200)})
    model = KernelLearningClassifier().fit(X, X.rate + rng.normal(0, 3, 200) > 15)
    assert model.is_far(X / 100).all()
    assert model.predict_proba(X / 100)[:, 1].max() < 0.2


@pytest.mark.parametrize("name", ["sold", "time"])
def test_a_line_along_dates_continues_despite_one_wrong_date(name, short_training):
    dates = pd.Series(pd.date_range("2020-01-06", periods=130, freq="7D"))
    y = 100 + np.arange(130) + np.random.default_rng(0).normal(0, 2, 130)
    X = dates.mask(dates.index == 40, pd.Timestamp("2050-10-10")).to_frame(name)
    predictions = KernelLearningRegressor().fit(X[:104], y[:104]).predict(X[104:])
    assert np.sqrt(np.mean((predictions - y[104:]) ** 2)) < 4


def test_month_ends_are_forecast(short_training):
    dates = pd.date_range("2021-01-01", periods=360)
    y = 100 + 60 * dates.is_month_end + np.random.default_rng(0).normal(0, 3, 360)
    X = pd.DataFrame({"sold": dates})
    predictions = KernelLearningRegressor().fit(X[:270], y[:270]).predict(X[270:])
    assert np.abs(predictions - y[270:]).max() < 20


def test_each_series_of_a_panel_keeps_its_scale_and_its_coverage():
    month, store = np.divmod(np.arange(48 * 6), 6)
    X = pd.DataFrame({"store": np.array([*"abcdef"])[store]})
    X["month"] = pd.date_range("2020-01-01", periods=48, freq="MS")[month]
    noise = np.random.default_rng(0).normal(0, 0.05, len(X))
    y = np.exp(store + 0.02 * month + 0.2 * np.sin(np.pi * month / 6) + noise)
    is_past = month < 36
    model = KernelLearningRegressor().fit(X[is_past], y[is_past])
    for is_store in (store < 2, store > 3):
        rows = is_store & ~is_past
        assert np.abs(model.predict(X[rows]) / y[rows] - 1).mean() < 0.08
        assert compute_coverage(model, X[rows], y[rows]) > 0.75


def test_exponential_growth_continues(short_training):
    X = np.arange(75.0)[:, None]
    y = np.exp(X[:, 0] / 30 + np.random.default_rng(0).normal(0, 0.05, 75))
    model = KernelLearningRegressor().fit(X[:60], y[:60])
    np.testing.assert_allclose(model.predict(X[60:]), np.exp(X[60:, 0] / 30), rtol=0.1)
    assert compute_coverage(model, X[60:], y[60:]) > 0.8


def test_counts_with_zeros_grow_multiplicatively(short_training):
    X = np.arange(300.0)[:, None]
    means = 0.5 * np.exp(X[:, 0] / 80)
    y = np.random.default_rng(0).poisson(means)
    predictions = KernelLearningRegressor(loss="poisson").fit(X[:240], y[:240]).predict(X[240:])
    np.testing.assert_allclose(predictions, means[240:], rtol=0.3)


def test_targets_that_different_rows_have_are_each_continued(short_training):
    rng = np.random.default_rng(0)
    X = np.arange(60.0)[:, None]
    y = X * [1, -2] + rng.normal(size=(60, 2)) / 2
    y[::3, 0] = np.nan
    predictions = KernelLearningRegressor().fit(X, y).predict([[75.0]])
    np.testing.assert_allclose(predictions, [[75, -150]], atol=3)
