"""An exported graph gives in ONNX Runtime what the compressed model gives in Python."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
from commands import run_cli, run_cli_json
from onnx_runtime import run_onnx

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.kernels import RationalQuadratic

pytestmark = pytest.mark.usefixtures("short_training", "short_distillation")


def assert_same_outputs(model, X, directory, level=0.9, **options):
    path = directory / "model.onnx"
    vacua.export_onnx(model, path, level)
    onnx.checker.check_model(path, full_check=True)
    actual = run_onnx(path, X.assign(**options))
    if isinstance(model, KernelLearningClassifier):
        expected = {"probabilities": model.predict_proba(X)}
    else:
        lower, upper = np.unstack(model.predict_interval(X, level, **options), axis=-1)
        expected = {"prediction": model.predict(X, **options), "lower": lower, "upper": upper}
    assert list(actual) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-5, atol=2e-5, strict=True)


def drop_cells(X, fraction=0.15):
    return X.mask(np.random.default_rng(0).random(X.shape) < fraction)


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)), columns=["a", "b"])


@pytest.fixture
def noise():
    return np.random.default_rng(1).normal(0, 0.3, 120)


@pytest.mark.parametrize("name", ["compressed_regressor", "compressed_classifier"])
def test_missing_unseen_and_far_values(request, name, new_loans, tmp_path):
    X = new_loans.X[:100]
    rows = [X, drop_cells(X), X.assign(region="west"), X.assign(income=1e7, age=-5)]
    assert_same_outputs(request.getfixturevalue(name), pd.concat(rows), tmp_path)


@pytest.mark.parametrize("row_count", [0, 1])
def test_few_complete_rows(compressed_regressor, new_loans, row_count, tmp_path):
    assert_same_outputs(compressed_regressor, new_loans.X.dropna()[:row_count], tmp_path, level=0.5)


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "squared_error"])
def test_exposure(frame, loss, tmp_path):
    rng = np.random.default_rng(0)
    exposure = rng.uniform(0.2, 3, len(frame))
    y = rng.poisson(exposure * np.exp(frame.a)) * (1 if loss == "poisson" else np.pi)
    model = KernelLearningRegressor(loss=loss).fit(frame, y, exposure=exposure).compress(8)
    exposure[0] = 0
    assert_same_outputs(model, drop_cells(frame), tmp_path, exposure=exposure)


def test_several_targets(frame, noise, tmp_path):
    y = frame.assign(b=frame.b.mask(frame.index < 20), c=-frame.a).add(noise, axis=0)
    model = KernelLearningRegressor().fit(frame, y).compress(8)
    assert_same_outputs(model, drop_cells(frame), tmp_path)


def test_weighted_classes(frame, noise, tmp_path):
    y = np.array(["low", "middle", "high"])[np.digitize(frame.a + noise, [0, 1])]
    model = KernelLearningClassifier(class_weight="balanced").fit(frame, y).compress(8)
    assert_same_outputs(model, frame, tmp_path)
    (metadata,) = onnx.load(tmp_path / "model.onnx").metadata_props
    assert json.loads(metadata.value) == ["high", "low", "middle"]


def test_dates_and_ordered_categories(tmp_path):
    rng = np.random.default_rng(0)
    dates = pd.Timestamp("1999-01-01") + pd.to_timedelta(rng.permutation(800)[:250], "D")
    sizes = pd.Categorical.from_codes(rng.integers(3, size=250), ["S", "M", "L"], ordered=True)
    X = pd.DataFrame({"date": dates, "size": sizes})
    y = (dates.day_of_week > 4) + sizes.codes + rng.normal(0, 0.2, 250)
    model = KernelLearningRegressor().fit(X, y).compress(16)
    assert {"weekday", "sin", "day of month", "day of year", "week of month"} < set(
        model.encoder_.rules
    )
    new_dates = pd.date_range("1960-01-01", "2101-01-01", periods=250)
    assert_same_outputs(model, drop_cells(pd.concat([X, X.assign(date=new_dates)])), tmp_path)


def test_free_text_is_refused_by_name(frame, noise, tmp_path):
    words = np.random.default_rng(0).choice(["good", "poor", "late", "paid"], (len(frame), 3))
    X = frame.assign(note=[" ".join(row) for row in words])
    model = KernelLearningRegressor().fit(X, frame.a + noise).compress(8)
    with pytest.raises(ValueError, match="column 'note', which is read as free text"):
        vacua.export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_other_profile_and_output_name_are_refused(frame, noise, tmp_path):
    model = KernelLearningRegressor(RationalQuadratic()).fit(frame, frame.a + noise).compress(8)
    with pytest.raises(ValueError, match="the profile RationalQuadratic"):
        vacua.export_onnx(model, tmp_path / "model.onnx")
    model = KernelLearningRegressor(metric="scalar").fit(frame, frame.a + noise).compress(8)
    assert_same_outputs(model, frame, tmp_path)
    model.feature_names_in_ = ["a", "lower"]
    with pytest.raises(ValueError, match="a column named 'lower'"):
        vacua.export_onnx(model, tmp_path / "model.onnx")


def test_full_model_is_refused(regressor, tmp_path):
    with pytest.raises(ValueError, match=r"Pass model\.compress\(\)"):
        vacua.export_onnx(regressor, tmp_path / "model.onnx")


def test_export_command(frame, noise, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.assign(y=frame.a + noise).to_csv("table.csv", index=False)
    run_cli_json("fit", "table.csv", "--target", "y", "--out", "full.vacua", "--missing=-999")
    result = run_cli_json("export", "full.vacua", "--out", "small.vacua", "--centers", 8)
    model = vacua.load("small.vacua")
    assert (result["centers"], result["compression_loss"]) == (8, model.compression_loss_)
    completed = run_cli("export", "small.vacua", "--out", "small.onnx", "--level", 0.8)
    assert "Wrote small.onnx, with 8 centers" in completed.stdout
    X = frame.assign(a=frame.a.mask(frame.index < 5, -999))
    expected = model.predict_interval(X, 0.8)[:, 1]
    np.testing.assert_allclose(run_onnx("small.onnx", X)["upper"], expected, atol=1e-4)

    monkeypatch.setattr("vacua.estimators.onnx_files.find_spec", lambda name: None)
    completed = run_cli("export", "small.vacua", "--out", "other.onnx")
    assert completed.status == 1
    assert 'pip install "vacua[onnx]"' in completed.stderr
