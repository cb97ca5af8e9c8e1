"""The file of a compressed model holds no training row, and nothing of fewer than five rows."""

import io
import json
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import vacua
from vacua import KernelLearningRegressor
from vacua.export.anonymization import compute_grid


def save_to_bytes(model, directory):
    vacua.save(model, directory / "model.vacua")
    return (directory / "model.vacua").read_bytes()


def read_numbers(content):
    """Return every finite number in the arrays and the description of a model file."""
    numbers = []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        json.loads(archive.read("model.json"), parse_float=lambda text: numbers.append(float(text)))
        for name in archive.namelist():
            if name.endswith(".npy"):
                numbers += np.load(io.BytesIO(archive.read(name))).ravel().tolist()
    return np.array(numbers)[np.isfinite(numbers)]


def count_stored_values(model, loans, directory):
    """Return how many of the continuous cells are in the file, as they are or standardized."""
    scaler = model.dataset_.feature_scaler
    names = np.array(model.encoder_.names)[scaler.active_columns].tolist()
    values = [loans.y]
    for name in ("income", "debt"):
        column, j = loans.X[name].dropna(), names.index(name)
        values += [column, (column - scaler.center[j]) / scaler.scale[j]]
    numbers = np.sort(read_numbers(save_to_bytes(model, directory)))
    values = np.concatenate(values)
    margins = 1e-11 * np.abs(values)
    return np.sum(numbers.searchsorted(values - margins) < numbers.searchsorted(values + margins))


def test_file_has_no_rare_value(regressor, compressed_regressor, loans, tmp_path):
    assert count_stored_values(regressor, loans, tmp_path) > 1000
    assert count_stored_values(compressed_regressor, loans, tmp_path) == 0


def test_file_has_only_frequent_categories(compressed_regressor, loans, tmp_path):
    content = save_to_bytes(compressed_regressor, tmp_path)
    for category, count in Counter(loans.X.employer).items():
        assert (category.encode() in content) == (count >= 5)


@pytest.mark.usefixtures("short_training")
def test_file_has_no_group_label_hash_or_rare_word(tmp_path):
    rng = np.random.default_rng(0)
    words = rng.choice(["good", "poor", "late", "early", "paid", "small"], (200, 3))
    texts = [f"{' '.join(row)} surname{i // 4}" for i, row in enumerate(words)]
    X = pd.DataFrame({"note": texts, "flag": ["unusual"] * 4 + ["typical"] * 196})
    y = (words == "good").sum(axis=1) + rng.normal(0, 0.3, 200)
    model = KernelLearningRegressor().fit(X, y, groups=[f"patient{i % 20}" for i in range(200)])
    model.notes_ = {"vacua fit": {"digest": np.frombuffer(b"rowhash!", np.uint64)}}
    secrets = b"surname", b"patient", b"unusual", b"rowhash!"
    assert all(secret in save_to_bytes(model, tmp_path) for secret in secrets)
    compressed = model.compress(16)
    assert not any(secret in save_to_bytes(compressed, tmp_path) for secret in secrets)
    good, poor = compressed.predict(pd.DataFrame({"note": ["good paid", "poor paid"], "flag": "a"}))
    assert good > poor + 0.7


def test_nearest_neighbor_does_not_reveal_membership(compressed_regressor, loans, new_loans):
    ensemble = compressed_regressor.ensemble_
    X = ensemble.compute_inputs(ensemble.encoder.parse_table(pd.concat([loans.X, new_loans.X])))
    is_member = np.arange(len(X)) < len(loans.X)
    for stored_rows in (ensemble.members[0].expansion.centers, ensemble.dataset.sample.X):
        columns = ensemble.used_columns & ensemble.dataset.sample.numeric_mask
        distances = cdist(X[:, columns], stored_rows[:, columns]).min(axis=1)
        assert distances.min() > 1e-6
        assert roc_auc_score(is_member, -distances) < 0.55


def test_grid_keeps_only_frequent_values():
    values = np.append(np.arange(1.0, 21), [0.0, np.nan])
    counts = np.append(np.ones(20), [5, 9])
    grid = compute_grid(values, counts, np.random.default_rng(0))
    np.testing.assert_allclose(grid, [0, 3, 8, 13, 18], atol=0.5)
    assert np.intersect1d(grid, values).tolist() == [0]
