"""Counts, heavy tails, outliers, and rows that lack some of several targets."""

import numpy as np
import pandas as pd
import pytest

import vacua
from vacua import KernelLearningRegressor
from vacua.ensemble import fitting
from vacua.learning.config import TrainingConfig

RNG = np.random.default_rng(0)
X, X_TEST, NOISE = RNG.uniform(-2, 2, (300, 3)), RNG.uniform(-2, 2, (300, 3)), RNG.normal(size=300)


def compute_truth(X):
    return np.sin(X[:, 0]) + X[:, 1] / 2


def fit_regressor(y, X=X, **options):
    model = KernelLearningRegressor()
    model.training_config = TrainingConfig(families=("flexible",), max_members=2)
    return model.fit(X, y, **options)


@pytest.mark.parametrize(
    "y",
    [
        np.random.default_rng(1).poisson(np.exp(2 * compute_truth(X) - 2)),
        np.exp(compute_truth(X) + 1.5 * NOISE),
        50.0 * (NOISE + X[:, 0] > 2.6),
    ],
    ids=["counts", "heavy tail", "mostly zero"],
)
def test_a_target_that_is_never_negative_keeps_its_lower_bound_and_its_mean(y):
    model = fit_regressor(y)
    bounds, predictions = model.predict_interval(3 * X_TEST), model.predict(3 * X_TEST)
    assert bounds.min() >= 0
    assert predictions.min() > 0
    assert model.predict(X).mean() == pytest.approx(y.mean(), abs=y.std() / len(y) ** 0.5)
    assert len(model.wild_rows_) <= 1


def test_a_target_that_only_happens_to_be_positive_may_go_below_zero():
    assert fit_regressor(X[:, 0] + X[:, 1] + 4.1).predict([[-2.3, -2.3, 0]])[0] < 0


@pytest.mark.parametrize("errors", [[40, -400, 300], [6, -5]])
def test_outliers_are_listed_and_move_nothing(errors, tmp_path):
    y, rows = compute_truth(X) + NOISE / 10, [7, 80, 200][: len(errors)]
    y[rows] += errors
    with pytest.warns(UserWarning, match=f"mistyped in {len(rows)} rows, first at position 7"):
        vacua.save(fit_regressor(y), tmp_path / "model")
    model = vacua.load(tmp_path / "model")
    assert model.wild_rows_.tolist() == rows
    assert np.sqrt(np.mean((model.predict(X_TEST) - compute_truth(X_TEST)) ** 2)) < 0.06
    assert model.predict(X).mean() == pytest.approx(np.delete(y, rows).mean(), abs=0.01)


@pytest.mark.filterwarnings("ignore:The target has outliers")
def test_a_placeholder_far_beyond_the_other_targets_moves_nothing():
    y = np.where(np.arange(300) == 9, 99999999, compute_truth(X) + NOISE / 10)
    assert np.abs(fit_regressor(y).predict(X_TEST) - compute_truth(X_TEST)).mean() < 0.05


def test_a_jump_and_a_rare_category_are_not_outliers():
    assert not len(fit_regressor(1.0 * (X[:, 0] + X[:, 1] > 0) + X[:, 2] / 10).wild_rows_)
    frame = pd.DataFrame({"x": X[:, 0], "brand": np.where(np.arange(300) < 5, "gold", "tin")})
    model = fit_regressor(compute_truth(X) + 100 * (frame.brand == "gold"), frame)
    assert model.predict(frame[:5]).min() > 80


def test_suspected_outliers_stay_if_the_fit_predicts_worse_without_them(monkeypatch):
    is_rare = np.arange(300) % 25 == 0
    inputs = np.column_stack([X, is_rare])
    y = compute_truth(X) + 5 * is_rare + NOISE / 10
    # The detector is made to suspect correct rows, as it does where the others have no noise.
    monkeypatch.setattr(fitting, "find_outliers", lambda *_: is_rare)
    model = fit_regressor(y, inputs)
    assert model.wild_rows_.tolist() == []
    np.testing.assert_allclose(model.predict(inputs[is_rare]), y[is_rare], atol=0.5)


def test_a_row_may_lack_some_targets(tmp_path):
    noiseless, rows = (
        np.column_stack([compute_truth(X), 10 * X[:, 2] ** 2, X[:, 1]]),
        np.arange(300),
    )
    y = noiseless + NOISE[:, None] * [0.1, 1, 0.1]
    y[rows < 150, 1], y[rows >= 170, ::2] = np.nan, np.nan
    vacua.save(fit_regressor(y), tmp_path / "model")
    model = vacua.load(tmp_path / "model")
    errors = model.predict(X_TEST) - np.column_stack(
        [compute_truth(X_TEST), 10 * X_TEST[:, 2] ** 2, X_TEST[:, 1]]
    )
    assert (errors.std(axis=0) < [0.1, 1, 0.1]).all()
    widths = np.ptp(model.predict_interval(X_TEST), axis=2).mean(axis=0) / [0.1, 1, 0.1]
    assert ((widths > 3) & (widths < 6)).all()  # the noise alone needs 3.3
    assert model.get_support().all()
    np.testing.assert_array_equal(np.isnan(model.loo_residuals()), np.isnan(y))
    step = np.array([0, 1e-7, 0])
    finite_differences = (
        model.predict(X_TEST[:9] + step) - model.predict(X_TEST[:9] - step)
    ) / 2e-7
    np.testing.assert_allclose(
        model.predict_gradient(X_TEST[:9])[:, :, 1], finite_differences, atol=1e-4
    )


@pytest.mark.parametrize("value_count", [1, 2, 3])
def test_a_target_with_fewer_values_than_folds_is_fitted(value_count):
    y = np.column_stack([compute_truth(X[:30]), 50 + X[:30, 1]])
    y[value_count:, 1] = np.nan
    model = KernelLearningRegressor(random_state=0).fit(X[:30], y)
    np.testing.assert_allclose(model.predict(X[:value_count])[:, 1], y[:value_count, 1], rtol=0.05)


def test_there_may_be_more_targets_than_rows():
    coefficients = np.random.default_rng(0).normal(size=(3, 40))
    model = KernelLearningRegressor(random_state=0).fit(X[:20], X[:20, :3] @ coefficients)
    assert model.score(X_TEST, X_TEST[:, :3] @ coefficients) > 0.9


def test_a_row_or_a_target_with_no_value_is_refused():
    y = np.column_stack([compute_truth(X), np.full(300, np.nan)])
    with pytest.raises(ValueError, match="'y1' has no value"):
        fit_regressor(y)
    y[:100, 1], y[150, 0] = 1, np.nan
    with pytest.raises(ValueError, match=r"missing value .* at row 150"):
        fit_regressor(y)


@pytest.mark.filterwarnings("ignore:The target has outliers")
def test_two_of_many_errors_are_found_although_they_are_neighbors():
    inputs, rows = X.copy(), [0, 1, 40, 80, 120, 160, 200]
    inputs[1] = inputs[0] + 0.2
    y = 50 + compute_truth(inputs) + NOISE / 10
    y[rows] *= 1000
    assert fit_regressor(y, inputs).wild_rows_.tolist() == rows


def test_a_huge_target_that_a_huge_input_explains_is_no_outlier():
    inputs = np.vstack([X, [200, 0, 0]])
    y = inputs[:, 0] + np.append(NOISE, 0) / 10
    assert not len(fit_regressor(y, inputs).wild_rows_)
