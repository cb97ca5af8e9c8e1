"""A compressed model predicts like the full one, and keeps the methods that need no rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from commands import run_cli_json
from sklearn.exceptions import NotFittedError

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor, MultipleKernelRegressor


def compute_rmse(predictions, y):
    return np.sqrt(np.mean((predictions - y) ** 2))


def save_and_load(model, directory):
    vacua.save(model, directory / "model.vacua")
    return vacua.load(directory / "model.vacua")


def test_regressor_keeps_its_error_and_coverage(regressor, compressed_regressor, new_loans):
    X, y = new_loans
    assert type(compressed_regressor) is type(regressor)
    assert not hasattr(regressor, "compression_loss_")
    assert compressed_regressor.compression_loss_ == pytest.approx(1, abs=0.03)
    full_error = compute_rmse(regressor.predict(X), y)
    assert compute_rmse(compressed_regressor.predict(X), y) < 1.03 * full_error
    lower, upper = compressed_regressor.predict_interval(X).T
    assert 0.86 < np.mean((lower <= y) & (y <= upper)) < 0.94
    quantiles = compressed_regressor.predict_quantiles(X, [0.05, 0.5, 0.95])
    np.testing.assert_allclose(quantiles[:, [0, 2]].T, [lower, upper])


def test_classifier_takes_few_centers(classifier, compressed_classifier, new_loans):
    X, y = new_loans
    assert compressed_classifier.compression_loss_ < 1.01
    assert len(compressed_classifier.ensemble_.members[0].expansion.centers) <= 64
    actual = compute_rmse(compressed_classifier.predict_proba(X)[:, 1], y > 0.5)
    assert actual < 1.03 * compute_rmse(classifier.predict_proba(X)[:, 1], y > 0.5)


def test_far_rows_are_flagged_and_have_wider_intervals(compressed_regressor, new_loans):
    X = new_loans.X
    far_X = X.assign(income=1e7)
    assert compressed_regressor.is_far(X).mean() < 0.05
    assert compressed_regressor.is_far(far_X).all()
    far_stds = compressed_regressor.predict(far_X, return_std=True, noise=False)[1]
    stds = compressed_regressor.predict(X, return_std=True, noise=False)[1]
    assert np.median(far_stds) > 1.5 * np.median(stds)


def test_explanations_agree_with_the_full_model(regressor, compressed_regressor, new_loans):
    X = new_loans.X[:20]
    explanation = compressed_regressor.explain(X)
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, compressed_regressor.predict(X), atol=1e-6)
    expected = regressor.explain(X).values
    assert compute_rmse(explanation.values, expected) < 0.25 * expected.std()
    actual_effect, expected_effect = (m.effect("income") for m in (compressed_regressor, regressor))
    expected = np.interp(actual_effect.value, expected_effect.value, expected_effect.effect)
    assert compute_rmse(actual_effect.effect, expected) < 0.2 * expected.std()
    assert (
        0.4
        < (actual_effect.upper - actual_effect.lower).median()
        / (expected_effect.upper - expected_effect.lower).median()
        < 2.5
    )


def test_file_and_pickle_give_the_same_outputs(compressed_regressor, new_loans, tmp_path):
    X = new_loans.X[:10]
    loaded = save_and_load(compressed_regressor, tmp_path)
    assert loaded.compression_loss_ == compressed_regressor.compression_loss_
    for copy in (loaded, pickle.loads(pickle.dumps(compressed_regressor))):
        np.testing.assert_allclose(
            copy.predict_interval(X), compressed_regressor.predict_interval(X)
        )
        np.testing.assert_allclose(copy.explain(X).values, compressed_regressor.explain(X).values)


def test_loaded_model_compresses_alike(regressor, compressed_regressor, new_loans, tmp_path):
    actual = save_and_load(regressor, tmp_path).compress(32).predict(new_loans.X)
    assert compute_rmse(actual, compressed_regressor.predict(new_loans.X)) < 0.1


def test_commands_take_a_compressed_model(compressed_classifier, loans, tmp_path):
    vacua.save(compressed_classifier, tmp_path / "model.vacua")
    loans.X.assign(target=loans.y > 0.5).to_csv(tmp_path / "loans.csv", index=False)
    paths = tmp_path / "model.vacua", tmp_path / "loans.csv"
    assert run_cli_json("predict", *paths, "--out", tmp_path / "out.csv")["training_rows"] == 0
    scores = run_cli_json("evaluate", *paths, "--target", "target")["test"]["targets"][0]["scores"]
    assert "linear model" not in scores
    assert scores["vacua"]["auc"] > 0.85


@pytest.mark.parametrize("name", ["update", "loo_residuals", "suggest", "propose", "compress"])
def test_methods_that_need_rows_say_so(compressed_regressor, loans, name):
    arguments = {"update": loans, "suggest": [loans.X], "propose": [{}]}.get(name, [])
    with pytest.raises(ValueError, match=f"{name} needs the training rows"):
        getattr(compressed_regressor, name)(*arguments)


@pytest.mark.parametrize("n_centers", [0, 2.5, "many", 5000])
def test_invalid_center_count_is_refused(regressor, n_centers):
    with pytest.raises(ValueError, match="n_centers must"):
        regressor.compress(n_centers)


def test_unfitted_model_is_refused():
    with pytest.raises(NotFittedError):
        KernelLearningRegressor().compress()


@pytest.mark.filterwarnings("ignore:The compressed model's held-out error")
def test_explanations_include_a_column_that_only_a_continuation_reads():
    rng = np.random.default_rng(5)
    X = rng.normal(size=(12, 3))
    y = X[:, 0] + rng.normal(0, 0.1, 12)
    model = KernelLearningRegressor(random_state=0).fit(X, y).compress()
    assert not model.ensemble_.members[0].kernel.used[1]
    rows = np.array([[0.0, 0, 0], [0, 9, 0]])
    change = np.diff(model.predict(rows)).item()
    changes = np.diff(model.explain(rows).values, axis=0)
    np.testing.assert_allclose(changes, [[0, change, 0]], atol=0.02 * abs(change))


@pytest.mark.usefixtures("short_training")
class TestOtherModels:
    @pytest.fixture
    def X(self):
        return np.random.default_rng(0).normal(size=(150, 2))

    @pytest.fixture
    def noise(self):
        return np.random.default_rng(1).normal(0, 0.3, 150)

    def test_warns_if_the_cap_loses_more(self, X, monkeypatch):
        monkeypatch.setattr("vacua.export.students.MAX_DEFAULT_CENTERS", 2)
        model = KernelLearningRegressor().fit(X, np.sin(3 * X[:, 0]) + X[:, 1])
        with pytest.warns(UserWarning, match="above the full model's, on 2 centers"):
            assert model.compress().compression_loss_ > 1.01

    def test_counts_with_exposure(self, X, tmp_path):
        rng = np.random.default_rng(1)
        exposure = rng.uniform(0.5, 2, len(X))
        y = rng.poisson(exposure * np.exp(X[:, 0]))
        model = KernelLearningRegressor(loss="poisson").fit(X, y, exposure=exposure)
        compressed = save_and_load(model.compress(16), tmp_path)
        totals = compressed.predict(X, exposure=exposure)
        expected = model.predict(X, exposure=exposure)
        assert np.abs(totals - expected).sum() < 0.05 * expected.sum()
        lower, upper = compressed.predict_interval(X, exposure=exposure).T
        assert (lower % 1 == 0).all()
        assert np.mean((lower <= y) & (y <= upper)) > 0.87

    def test_targets_with_different_missing_rows(self, X, noise, tmp_path):
        y = np.column_stack([X[:, 0], 100 * X[:, 1], -X[:, 0]]) + noise[:, None]
        y[:30, 1] = np.nan
        model = KernelLearningRegressor().fit(X, y)
        compressed = save_and_load(model.compress(16), tmp_path)
        differences = (compressed.predict(X) - model.predict(X)) / np.nanstd(y, axis=0)
        assert np.abs(differences).mean(axis=0).max() < 0.05
        assert compressed.predict_interval(X).shape == (len(X), 3, 2)

    def test_three_classes(self, X, noise):
        model = KernelLearningClassifier().fit(X, np.digitize(X[:, 0] + noise, [-0.5, 0.5]))
        assert np.abs(model.compress(16).predict_proba(X) - model.predict_proba(X)).mean() < 0.04

    def test_trend_continues_beyond_the_range(self, noise, tmp_path):
        t = np.arange(150.0)[:, None]
        model = KernelLearningRegressor().fit(t, t[:, 0] / 10 + noise)
        compressed = save_and_load(model.compress(16), tmp_path)
        assert all(compressed.ensemble_.extrapolator.continuations)
        np.testing.assert_allclose(compressed.predict([[-30.0], [180.0]]), [-3, 18], atol=0.6)

    def test_constant_model(self, X, tmp_path):
        model = KernelLearningRegressor().fit(X, np.full(len(X), 3.0))
        np.testing.assert_allclose(save_and_load(model.compress(), tmp_path).predict(X), 3)

    def test_multiple_kernels(self, X, noise):
        model = MultipleKernelRegressor().fit(X, X[:, 0] + noise)
        assert compute_rmse(model.compress(16).predict(X), model.predict(X)) < 0.1

    def test_only_categories(self, noise):
        X = pd.DataFrame(np.random.default_rng(0).choice(list("abc"), (150, 2)), columns=["u", "v"])
        model = KernelLearningRegressor().fit(X, (X.u == "a") + noise)
        assert compute_rmse(model.compress(16).predict(X), model.predict(X)) < 0.05
