"""The default evaluation of `vacua fit`, on the folds that the ensemble's members hold out."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from commands import make_classification_table, make_regression_table, run_cli_json

from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.ensemble.cross_fitting import match_input_rows, predict_cross_fitted


def fit_table(table, target, directory):
    """Run `vacua fit` on a frame, and return its JSON result."""
    table.to_csv(directory / "t.csv", index=False)
    return run_cli_json("fit", directory / "t.csv", "--target", target, "-o", directory / "m")


def test_default_evaluation_needs_one_fit(tmp_path, monkeypatch):
    training_sizes = []
    fit = KernelLearningRegressor.fit

    def record_fit(model, X, y, **options):
        training_sizes.append(len(X))
        return fit(model, X, y, **options)

    monkeypatch.setattr(KernelLearningRegressor, "fit", record_fit)
    evaluation = fit_table(make_regression_table(40, 0), "yield", tmp_path)["test"]
    assert training_sizes == [40]
    assert (evaluation["rows"], evaluation["folds"], evaluation["own_folds"]) == (40, 5, True)


def test_metrics_match_independent_test_set(fit_result, data_directory):
    (internal,) = fit_result["test"]["targets"]
    result = run_cli_json("evaluate", data_directory / "m", data_directory / "new.csv")
    (independent,) = result["test"]["targets"]
    rmse_ratio = internal["scores"]["vacua"]["rmse"] / independent["scores"]["vacua"]["rmse"]
    assert 0.9 < rmse_ratio < 1.4
    assert internal["coverage_90"] == pytest.approx(independent["coverage_90"], abs=0.08)


@pytest.mark.parametrize("estimator_class", [KernelLearningRegressor, KernelLearningClassifier])
def test_target_does_not_leak_into_its_stacking_or_calibration(estimator_class, monkeypatch):
    table = make_classification_table(60, 0)
    is_regression = estimator_class is KernelLearningRegressor
    y = table["x"] ** 2 if is_regression else table["bought"]
    ensemble = estimator_class().fit(table[["x"]], y).ensemble_
    (out_of_fold,) = ensemble.out_of_fold
    row = out_of_fold.measurements.y.argmax()
    perturbed_y = out_of_fold.measurements.y.copy()
    perturbed_y[row] += 0.5
    perturbed = replace(out_of_fold, measurements=replace(out_of_fold.measurements, y=perturbed_y))
    # The partition is stratified by the target, so fix it.
    monkeypatch.setattr(
        "vacua.ensemble.cross_fitting.assign_folds", lambda unit_ids, *_: unit_ids % 5
    )

    def predict_calibrated(predictions):
        probabilities, bounds = predict_cross_fitted(predictions, ensemble.output_adjustment, [0.9])
        return bounds if is_regression else probabilities

    before = predict_calibrated(out_of_fold)
    after = predict_calibrated(perturbed)
    assert (before[row] == after[row]).all()
    assert (before != after).any()


def test_each_replicate_is_tested_once():
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(200, 2))
    y = (X[:, :1] + rng.integers(3, size=(200, 1))).astype(float)
    (out_of_fold,) = KernelLearningRegressor().fit(X, y).ensemble_.out_of_fold
    dataset = out_of_fold.dataset
    row_indices, measurement_indices = match_input_rows(out_of_fold, y)
    assert dataset.has_replicates
    assert sorted(row_indices) == list(range(200))
    measurements = out_of_fold.measurements[measurement_indices]
    np.testing.assert_array_equal(dataset.X[measurements.row_indices, :2], X[row_indices])
    restored_y = dataset.target_scaler.inverse_transform(measurements.y)
    np.testing.assert_allclose(restored_y, y[row_indices], atol=1e-9)


def test_outliers_count_in_the_error(tmp_path):
    table = make_regression_table(80, 0)
    table.loc[7, "yield"] = 1000
    result = fit_table(table, "yield", tmp_path)
    assert (result["wild_row_count"], result["test"]["rows"]) == (1, 80)
    assert result["test"]["targets"][0]["scores"]["vacua"]["rmse"] > 100


def test_note_when_few_minority_rows_are_tested(tmp_path, monkeypatch):
    # Only a large table would otherwise have fewer members than folds.
    config = replace(KernelLearningClassifier.training_config, max_members=1)
    monkeypatch.setattr(KernelLearningClassifier, "training_config", config)
    result = fit_table(make_classification_table(150, 0), "bought", tmp_path)
    evaluation = result["test"]
    assert (evaluation["rows"], evaluation["folds"], evaluation["folds_dealt"]) == (30, 1, 5)
    assert any("--folds 5 tests on all rows" in note for note in result["notes"])


def test_class_with_one_row_is_tested(tmp_path):
    table = make_classification_table(20, 0).assign(bought=["Yes"] + ["No"] * 19)
    (target,) = fit_table(table, "bought", tmp_path)["test"]["targets"]
    assert target["confusion"]["counts"] == [[19, 0], [1, 0]]


def test_too_few_distinct_rows_fall_back_to_refitting(tmp_path):
    table = pd.DataFrame({"x": np.arange(24) % 3, "y": np.random.default_rng(0).normal(size=24)})
    evaluation = fit_table(table, "y", tmp_path)["test"]
    assert evaluation["rows"] == 24
    assert "own_folds" not in evaluation
