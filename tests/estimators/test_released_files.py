"""Files of every released format still open, and give what they gave when they were saved.

The files in saved/ are never regenerated, and saved/SHA256SUMS pins their bytes. A new format adds
its own by running this module, and appends their digests.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vacua

DIRECTORY = Path(__file__).parent / "saved"


def make_table(n):
    """Rows made by arithmetic alone, so that no random generator has to stay as it is."""
    k = np.arange(n)
    frame = pd.DataFrame(
        {
            "size": np.where(k % 11 == 0, np.nan, np.exp(2 * np.sin(k))),
            "shop": [f"shop {s}" for s in k * k % 67],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(k * 37 % 500, "D"),
        }
    )
    return frame, 2.0 * (frame["size"] > 1) + frame.day.dt.day_of_week / 5 + np.sin(k * k) / 10


def make_new_rows():
    """The last has a missing shop, and the one before it an unseen one."""
    X = make_table(130)[0][-7:].reset_index(drop=True)
    X.loc[5:, "shop"] = ["new shop", None]
    return X


def compute_outputs(model):
    X = make_new_rows()
    actual = {"support": model.get_support(), "directions": model.components_}
    if hasattr(model, "classes_"):
        return actual | {"probabilities": model.predict_proba(X)}
    return actual | {"predictions": model.predict(X), "intervals": model.predict_interval(X)}


def list_released_files():
    for version in sorted(int(path.stem) for path in DIRECTORY.glob("*.json")):
        for name, expected in json.loads((DIRECTORY / f"{version}.json").read_text()).items():
            yield pytest.param(version, name, expected, id=f"{version}-{name}")


def test_released_files_are_unchanged():
    lines = (DIRECTORY / "SHA256SUMS").read_text().splitlines()
    expected = {name: digest for digest, name in map(str.split, lines)}
    paths = [path for path in DIRECTORY.iterdir() if path.name != "SHA256SUMS"]
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths} == expected


@pytest.mark.parametrize(("version", "name", "expected"), list(list_released_files()))
def test_released_files_give_their_saved_outputs(version, name, expected, tmp_path):
    model = vacua.load(DIRECTORY / f"{version}-{name}.vacua")
    actual, expected = compute_outputs(model), dict(expected)
    if version == 1:  # which held neither intervals nor directions, so these are worked out anew
        del expected["directions"]
        assert actual["support"][0] == expected.pop("support")[0]
        if "intervals" in expected:
            width_ratios = np.diff(actual["intervals"][:5]) / np.diff(expected.pop("intervals")[:5])
            assert 0.6 < np.median(width_ratios) < 1.6
    for key, values in expected.items():
        actual_values = actual[key].tolist()  # as in JSON, where no rows have no width
        np.testing.assert_allclose(actual_values, values, rtol=1e-6, atol=1e-9)
    assert model.describe_rows(make_new_rows()).far.shape == (7,)
    vacua.save(model, tmp_path / "again")
    np.testing.assert_equal(compute_outputs(vacua.load(tmp_path / "again")), actual)


def fit_fixture_models():
    X, y = make_table(120)
    regressor, small_sample = vacua.KernelLearningRegressor, (X[:50], y[:50])
    words = np.resize(["red tea", "green tea", "red wine", "white wine", "cake", "ice", "jam"], 120)
    two_targets = np.column_stack([np.where(np.arange(120) % 4, y, np.nan), X.day.dt.day_of_year])
    repeated = X[["size"]].round().clip(upper=3)
    k = np.arange(50)
    counts, exposure = np.floor(y[:50].clip(0) ** 2), 1 + k % 3
    is_early = X.day < "2024-08-01"
    continued = regressor().fit(X[is_early], (y + X.day.dt.day_of_year / 50)[is_early])
    continued.predict(make_new_rows())  # which fits the continuation that is then saved
    return {
        "continued": continued,
        "compressed": regressor().fit(X, y).compress(16),
        "monotonic": regressor(monotonic_cst={"size": 1}).fit(*small_sample),
        "poisson": regressor(loss="poisson").fit(X[:50], counts, exposure=exposure),
        "tweedie": regressor(loss="tweedie", metric="diagonal").fit(
            X[:50], np.column_stack([counts * 1.5, np.exp(y[:50])]), groups=k % 9
        ),
        "bounded": regressor().fit(X[:50], y[:50].clip(0.5, 2.2)),
        "undersampled": vacua.KernelLearningClassifier().fit(
            X[:50], y[:50] > 1.5, sample_weight=np.where(y[:50] > 1.5, 1, 10)
        ),
        "noise": regressor().fit(
            X[:50], y[:50] + exposure**2 * np.sin(k**3), noise_std=exposure**2
        ),
        "classes": vacua.KernelLearningClassifier().fit(X[:50], np.digitize(y[:50], [1, 2.5])),
        "regressor": regressor().fit(X, y),
        "classifier": vacua.KernelLearningClassifier().fit(
            X[:50], np.where(y[:50] > 1.5, "a", "b")
        ),
        "clusters": regressor(metric="diagonal", solver="clusters").fit(*small_sample),
        "multiple": vacua.MultipleKernelRegressor().fit(*small_sample),
        "ridges": vacua.RidgeFunctionRegressor().fit(X[["size"]][:50], y[:50]),
        "groups": regressor(metric="diagonal").fit(*small_sample, groups=np.arange(50) % 9),
        "text": regressor().fit(X.assign(shop=X.shop.str[-1] + " kg of " + words), two_targets),
        "repeats": regressor().fit(repeated, y, sample_weight=np.arange(120) % 3),
    }


def write_fixtures(version):
    """Add the files of a new format. It fails if that format has files already."""
    with (DIRECTORY / f"{version}.json").open("x") as file:
        expected = {}
        for name, model in fit_fixture_models().items():
            path = DIRECTORY / f"{version}-{name}.vacua"
            vacua.save(model, path)
            outputs = compute_outputs(vacua.load(path))
            expected[name] = {key: value.tolist() for key, value in outputs.items()}
        file.write(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures(vacua.storage.VERSION)
