"""Calibration on tables where a model is easily overconfident."""

import copy

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms
from sklearn.metrics import log_loss

from vacua import (
    KernelLearningClassifier,
    KernelLearningRegressor,
    MultipleKernelRegressor,
    RidgeFunctionRegressor,
    load,
    save,
)


def compute_coverage(model, X, y, level=0.9, **options):
    lower, upper = model.predict_interval(X, level, **options).T
    return np.mean((lower <= y) & (y <= upper))


def make_cosine_data(n, seed, d=3, noise=0.2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.cos(X[:, 0]) + X[:, 1] + noise * rng.normal(size=n)


@pytest.mark.parametrize(
    "model",
    [
        KernelLearningRegressor(),
        KernelLearningRegressor(metric="full"),
        KernelLearningRegressor(metric="diagonal", solver="cg"),
        KernelLearningRegressor(metric="diagonal", solver="nystrom"),
        KernelLearningRegressor(metric="diagonal", solver="clusters"),
        MultipleKernelRegressor(),
        RidgeFunctionRegressor(2),
    ],
    ids=repr,
)
def test_intervals_cover_after_few_rows_of_many_columns(model):
    assert (
        0.75
        < compute_coverage(model.fit(*make_cosine_data(40, 0, 12)), *make_cosine_data(1000, 1, 12))
        < 0.995
    )


def test_with_no_signal_intervals_and_probabilities_are_those_of_the_target():
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(2300, 4)), rng.exponential(size=2300)
    model = KernelLearningRegressor().fit(X[:300], y[:300])
    assert not model.get_support().any()
    for level in (0.2, 0.5, 0.9):
        assert compute_coverage(model, X[300:], y[300:], level) == pytest.approx(level, abs=0.07)
    model = KernelLearningClassifier().fit(X[:25], y[:25] > 1)
    assert log_loss(y[25:] > 1, model.predict_proba(X[25:])) < 1.15 * log_loss(y > 1, 0 * y + 0.37)


def test_rounded_duplicates_do_not_narrow_the_intervals():
    X, y = make_cosine_data(120, 0, noise=0.5)
    model = KernelLearningRegressor().fit(np.vstack([X, X.round(2)]), np.append(y, y.round(2)))
    assert 0.83 < compute_coverage(model, *make_cosine_data(1000, 1, noise=0.5)) < 0.97


def test_noise_may_follow_a_column_that_the_mean_ignores():
    X, y = make_cosine_data(2250, 0, noise=0)
    y += np.exp(X[:, 2]) / 4 * np.random.default_rng(1).normal(size=len(y))
    model, (X, y) = KernelLearningRegressor().fit(X[:250], y[:250]), (X[250:], y[250:])
    assert compute_coverage(model, X[X[:, 2] > 1], y[X[:, 2] > 1]) > 0.75
    assert compute_coverage(model, X[X[:, 2] < -1], y[X[:, 2] < -1], 0.5) < 0.8


def make_shop_table(n, seed):
    X, y = make_cosine_data(n, seed)
    kind = np.random.default_rng(seed).integers(3, size=n)
    return pd.DataFrame(X, columns=[*"abc"]).assign(kind=np.array([*"pqr"])[kind]), y + 2 * kind


@pytest.fixture(scope="module")
def complete_model():
    return KernelLearningRegressor().fit(*make_shop_table(150, 0))


@pytest.mark.parametrize("missing_cell", [{"b": np.nan}, {"kind": None}, {"kind": "new"}])
def test_a_missing_or_unseen_value_widens_the_interval_by_its_effect(complete_model, missing_cell):
    X, y = make_shop_table(500, 1)
    assert 0.84 < compute_coverage(complete_model, X.assign(**missing_cell), y) <= 1
    expected_std = 1.0 if "b" in missing_cell else 2 * (2 / 3) ** 0.5
    mean, std = complete_model.predict(X.assign(**missing_cell), return_std=True)
    assert np.median(std) == pytest.approx(expected_std, rel=0.25)
    assert (mean - y).mean() == pytest.approx(0, abs=0.25)
    assert complete_model.is_far(X.assign(**missing_cell)).all()
    assert complete_model.describe_rows(X.assign(**missing_cell)).far.all()


def test_a_missing_value_in_an_irrelevant_column_changes_little(complete_model):
    X = make_shop_table(200, 1)[0]
    widths = [
        np.diff(complete_model.predict_interval(rows)).mean() for rows in (X, X.assign(c=np.nan))
    ]
    assert widths[1] < 1.1 * widths[0]
    assert complete_model.is_far(X.assign(c=np.nan)).mean() < 0.05


def test_a_missing_category_gets_the_marginal_probability():
    X, _ = make_shop_table(90, 0)
    model = KernelLearningClassifier().fit(X, X.kind == "p")
    probabilities = model.predict_proba(X.assign(kind=None))[:, 1]
    np.testing.assert_allclose(probabilities, (X.kind == "p").mean(), atol=0.1)


def test_a_known_subject_gets_its_intercept_and_a_new_one_a_wider_interval(tmp_path):
    rng, subject = np.random.default_rng(0), np.arange(1800) % 90
    x, names = rng.normal(size=(1800, 1)), np.char.add("subject ", subject.astype(str))
    y = x[:, 0] + 2 * rng.normal(size=90)[subject] + 0.3 * rng.normal(size=1800)
    is_training, is_later = (subject < 30) & (np.arange(1800) < 540), np.arange(1800) >= 540
    save(
        KernelLearningRegressor().fit(x[is_training], y[is_training], groups=names[is_training]),
        tmp_path / "m",
    )
    model = load(tmp_path / "m")
    for rows, error in ((is_later & (subject < 30), 0.33), (subject >= 30, 2)):
        prediction, std = model.predict(x[rows], return_std=True, groups=names[rows])
        assert compute_rms(prediction - y[rows]) == pytest.approx(error, rel=0.25)
        assert compute_rms(std) == pytest.approx(error, rel=0.35)
        assert compute_coverage(model, x[rows], y[rows], groups=names[rows]) > 0.8
    np.testing.assert_array_equal(
        model.predict(x[:2], groups=["other", None]), model.predict(x[:2])
    )
    with pytest.raises(ValueError, match=r"2 rows, but groups has shape \(3,\)"):
        model.predict(x[:2], groups=names[:3])


def test_a_label_that_belongs_to_the_group_is_learned_from_noisy_rows():
    rng, subject = np.random.default_rng(0), np.arange(1200) // 6
    y = subject % 2
    X = np.column_stack([2 * y + rng.normal(size=1200), rng.normal(size=200)[subject]])
    model = KernelLearningClassifier().fit(X[:300], y[:300], groups=subject[:300])
    assert model.score(X[300:], y[300:]) > 0.8  # the best rule gives 0.84
    assert model.get_support().tolist() == [True, False]


def test_an_unseen_category_has_a_wide_interval_although_training_had_many_rare_ones():
    rng = np.random.default_rng(0)
    shop = np.concatenate([np.arange(360) % 12, 12 + np.arange(30), 50 + np.arange(500)])
    X = pd.DataFrame({"shop": shop.astype(str), "x": rng.normal(size=890)})
    y = rng.normal(size=550)[shop] + X.x + rng.normal(size=890) / 5
    model = KernelLearningRegressor().fit(X[:390], y[:390])
    assert compute_coverage(model, X[390:], y[390:]) > 0.75
    assert model.is_far(X[390:]).all()


def test_groups_need_a_model_that_was_fitted_with_them(complete_model):
    with pytest.raises(ValueError, match="knows no groups"):
        complete_model.predict(make_shop_table(2, 0)[0], groups=[1, 2])


def test_each_of_many_categories_gets_its_mean_though_its_rows_are_equal():
    rng = np.random.default_rng(0)
    shop, effects = rng.integers(60, size=900), rng.normal(size=60)
    X = pd.DataFrame({"shop": [f"shop {s}" for s in shop]})
    model = KernelLearningRegressor().fit(X, effects[shop] + 0.2 * rng.normal(size=900))
    assert compute_rms(model.predict(X) - effects[shop]) < 0.085  # each one's own mean gives 0.05


def test_a_lookup_table_is_learned():
    X = pd.DataFrame({"size": [*"SML"] * 40, "gift": [False] * 60 + [True] * 60})
    y = X["size"].map({"S": 3.0, "M": 9, "L": 4}) * (1 + X.gift)
    np.testing.assert_allclose(KernelLearningRegressor().fit(X, y).predict(X), y, atol=0.1)


@pytest.mark.parametrize("is_integer", [False, True])
def test_survey_weights_are_not_treated_as_replicates(is_integer):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.choice([*"abc"], (200, 4)))
    probability, weights = np.where(X[0] == "a", 0.8, 0.3), rng.uniform(400, 600, 200)
    model = KernelLearningClassifier()
    model.fit(X, rng.random(200) < probability, weights.round() if is_integer else weights)
    assert compute_rms(model.predict_proba(X)[:, 1] - probability) < 0.12


def test_a_scale_a_thousand_times_finer_than_the_column_is_detected():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1000, (1700, 2))
    # The phase wanders, so that this is no cycle.
    expected = np.sin(X[:, 0] / 300) + np.sin(X[:, 0] + 40 * np.sin(X[:, 0] / 170))
    model = KernelLearningRegressor().fit(X[:1400], expected[:1400] + rng.normal(size=1400) / 10)
    assert compute_rms(model.predict(X[1400:]) - expected[1400:]) < 0.3
    assert any(part.share > 0.3 and part.scales[0] < 20 for part in model.parts_)


def test_column_names_can_be_cleared_on_a_copy_as_shap_does(complete_model):
    X, model_copy = make_shop_table(3, 1)[0], copy.copy(complete_model)
    model_copy.feature_names_in_ = None
    np.testing.assert_array_equal(
        model_copy.predict(X.set_axis([*"wxyz"], axis=1)), complete_model.predict(X)
    )
    assert complete_model.feature_names_in_.tolist() == ["a", "b", "c", "kind"]


def test_a_few_rows_of_a_rare_class_are_predicted_without_certainty():
    X = np.random.default_rng(0).normal(size=(30, 2))
    X[:5, 0] += 8
    probabilities = KernelLearningClassifier().fit(X, np.arange(30) < 5).predict_proba(X)[:, 1]
    assert 0.005 < probabilities[5:].min() < probabilities[5:].max() < 0.3
    assert 0.5 < probabilities[:5].min() < probabilities[:5].max() < 0.995
