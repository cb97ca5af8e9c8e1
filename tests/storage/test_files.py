"""Saving and loading, and the errors for a damaged file."""

import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from vacua import KernelLearningClassifier, KernelLearningRegressor, load, save
from vacua.kernels import Profile


def make_table(n=150):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(size=n)),
            "shop": [f"shop {k}" for k in rng.integers(40, size=n)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
        }
    )
    return frame, (frame["size"] > 1) + frame.day.dt.day_of_week / 3 + rng.normal(size=n) / 10


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = (
        KernelLearningRegressor().fit(*make_table()),
        tmp_path_factory.mktemp("models") / "m",
    )
    model.notes_ = {"is": "anything", "of": [1, None, {"a": 0.5}]}
    save(model, path)
    return model, path


def test_a_regressor_survives_a_round_trip(saved):
    model, loaded, X = saved[0], load(saved[1]), make_table(200)[0]
    for method in ("predict", "predict_interval", "transform", "predict_gradient", "is_far"):
        np.testing.assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    np.testing.assert_array_equal(loaded.loo_residuals(), model.loo_residuals())
    assert (loaded.get_params(), loaded.notes_) == (model.get_params(), model.notes_)


@pytest.mark.parametrize("dtype", [bool, int, str, "category"])
@pytest.mark.usefixtures("short_training")
def test_a_classifier_keeps_its_labels(dtype, tmp_path):
    X, y = make_table(35)
    model = KernelLearningClassifier().fit(X, (y > 1.5).astype(dtype))
    save(model, tmp_path / "m")
    loaded = load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.usefixtures("short_training")
def test_a_users_profile_is_saved_without_its_code(tmp_path):
    class CustomProfile(Profile):
        def value(self, r):
            return (1 + r) ** -0.5

        def derivative(self, r):
            return -0.5 * (1 + r) ** -1.5

    X, y = make_table(60)
    model = KernelLearningRegressor(CustomProfile(), "diagonal").fit(X, y)
    save(model, tmp_path / "m")
    loaded, r = load(tmp_path / "m"), np.array([0, 1e-9, 0.3, 50])
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_allclose(loaded.kernel(r, 1), CustomProfile()(r, 1), rtol=1e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize(("row_count", "unit"), [(1, 1), (2, 0), (30, 1e-315), (30, 1e149)])
def test_a_degenerate_fit_passes_the_checks_on_loading(row_count, unit, tmp_path):
    values = np.random.default_rng(0).normal(size=(row_count, 2))
    X = unit * values
    model = KernelLearningRegressor().fit(X, values[:, 0])
    save(model, tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(X), model.predict(X))


def test_the_size_grows_with_the_rows_alone(tmp_path):
    X = np.random.default_rng(0).normal(size=(2000, 2))
    model = KernelLearningRegressor(metric=np.eye(2), lam=0.01).fit(X, X[:, 0])
    model.predict_interval(X)
    save(model, tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < 150 * 2000


def test_a_failed_save_leaves_the_earlier_file(saved, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    (tmp_path / "m").write_bytes(b"earlier")
    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(saved[0], tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
    with pytest.raises(NotFittedError):
        save(KernelLearningRegressor(), tmp_path / "m")


def rewrite_member(path, name, transform_bytes):
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(buffer, "w") as new:
        for member in old.namelist():
            new.writestr(
                member, transform_bytes(old.read(member)) if member == name else old.read(member)
            )
    return buffer.getvalue()


def make_pickled_array(_):
    buffer = io.BytesIO()
    np.save(buffer, np.array([print], object), allow_pickle=True)
    return buffer.getvalue()


def flip_one_bit(path):
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist()[1:], key=lambda member: member.file_size)
    data[largest.header_offset + largest.file_size // 2] ^= 1
    return bytes(data)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: b"", "damaged"),
        (lambda path: path.read_bytes()[:-100], "damaged"),
        (flip_one_bit, "damaged.*CRC"),
        (lambda path: rewrite_member(path, "0.npy", make_pickled_array), "damaged.*allow_pickle"),
        (
            lambda path: rewrite_member(
                path, "model.json", lambda t: t.replace(b'"dict"', b'"eval"')
            ),
            "damaged",
        ),
        (
            lambda path: rewrite_member(
                path, "model.json", lambda t: json.dumps(json.loads(t) | {"version": 99})
            ),
            "newer vacua, in format 99",
        ),
    ],
)
def test_a_corrupted_file_is_refused(saved, corrupt_file, message, tmp_path):
    (tmp_path / "m").write_bytes(corrupt_file(saved[1]))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "m")


def test_noise_that_depends_on_a_category_survives_a_file(tmp_path, short_training):
    rng = np.random.default_rng(0)
    codes = rng.choice(4, 400, p=[0.4, 0.25, 0.2, 0.15])
    X = pd.DataFrame({"x": rng.normal(size=400), "site": np.array(list("abcd"))[codes]})
    y = X.x + np.where(codes == 3, 3, 0.1) * rng.normal(size=400)
    model = KernelLearningRegressor().fit(X, y)
    scale = model.ensemble_.interval_calibrators[0].scale
    assert scale.columns.max() >= len(model.dataset_.feature_scaler.active_columns)
    save(model, tmp_path / "model.vacua")
    actual = load(tmp_path / "model.vacua").predict_interval(X)
    np.testing.assert_array_equal(actual, model.predict_interval(X))
