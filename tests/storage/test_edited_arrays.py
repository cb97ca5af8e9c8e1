"""A file in which one array was edited is refused by `load`, or gives the same outputs."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vacua

RELEASED_DIRECTORY = Path(__file__).parents[1] / "estimators" / "saved"
EDITS_PER_FILE = 50
# These arrays have a size that no other has, such as the rank of a projection. Truncated, they give
# another valid model, which only the headers of format 3 can tell from the saved one.
FREE_SIZE_FIELD = re.compile(
    r'"(?:U|coded|clocks|by_fold|loadings|draws|directions)": (?:{"is": "array", "of": )?(\d+)'
)


def make_rows(row_count):
    """Return rows with the columns of the released files."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": np.where(np.arange(row_count) % 7, rng.lognormal(size=row_count), np.nan),
            "shop": [f"shop {k}" for k in rng.integers(9, size=row_count)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(row_count) * 9, "D"),
        }
    )
    return X, rng.poisson(np.where(X["size"] > 1, 6, 0.5))


def compute_outputs(model):
    X = make_rows(8)[0]
    outputs = [model.feature_importances_, model.components_, model.is_far(X)]
    if hasattr(model, "classes_"):
        return [*outputs, model.predict(X), model.predict_proba(X)]
    return [*outputs, model.predict(X), model.predict_interval(X), model.loo_residuals()]


def replace_entry(array, value, rng):
    edited = array.copy()
    edited.flat[rng.integers(array.size)] = value
    return edited


def generate_edits(array, rng, truncates):
    """Yield copies of `array` with another shape, another dtype or an index out of range."""
    yield array[None]
    yield array.astype("U8")
    if array.ndim > 1:
        yield array.ravel()
    if array.dtype.kind in "ib":
        yield array.astype(float)
    if array.dtype.kind == "f":
        yield np.nan_to_num(array).clip(-1e9, 1e9).astype(int)
    if array.dtype.kind == "i" and array.size:
        yield replace_entry(array, -2, rng)
        yield replace_entry(array, np.iinfo(array.dtype).max, rng)
    if truncates and array.size:
        yield array[:-1]
        yield array[..., :-1]


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_edited_file(path, members, index, array, edits_header=False):
    buffer = io.BytesIO()
    np.save(buffer, array)
    members = members | {f"{index}.npy": buffer.getvalue()}
    if edits_header:
        description = json.loads(members["model.json"])
        description["arrays"][index] = [array.dtype.str, array.shape]
        members["model.json"] = json.dumps(description)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def assert_edits_are_refused_or_harmless(path, edited_path, edits_header=False):
    rng = np.random.default_rng(0)
    members = read_members(path)
    text = members["model.json"].decode()
    has_original_headers = "arrays" in json.loads(text) and not edits_header
    free_indices = set() if has_original_headers else set(map(int, FREE_SIZE_FIELD.findall(text)))
    arrays = [np.load(io.BytesIO(members[f"{index}.npy"])) for index in range(len(members) - 1)]
    edits = [
        (index, edited)
        for index, array in enumerate(arrays)
        for edited in generate_edits(array, rng, truncates=index not in free_indices)
    ]
    expected = compute_outputs(vacua.load(path))
    for edit_index in rng.permutation(len(edits))[:EDITS_PER_FILE]:
        index, edited = edits[edit_index]
        write_edited_file(edited_path, members, index, edited, edits_header)
        try:
            model = vacua.load(edited_path)
        except ValueError:
            continue
        np.testing.assert_equal(compute_outputs(model), expected, err_msg=f"{index}.npy")


@pytest.mark.parametrize(
    "name", ["1-classifier", "1-clusters", "1-groups", "2-classifier", "2-groups", "2-multiple"]
)
def test_edits_of_a_released_file(name, tmp_path):
    assert_edits_are_refused_or_harmless(RELEASED_DIRECTORY / f"{name}.vacua", tmp_path / "edited")


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("edits_header", [False, True])
def test_edits_of_a_file_in_the_current_format(edits_header, tmp_path):
    X, y = make_rows(50)
    rows = np.arange(50)
    model = vacua.KernelLearningRegressor(metric="diagonal", loss="poisson")
    vacua.save(model.fit(X, y, groups=rows % 9, exposure=1 + rows % 2), tmp_path / "model")
    assert_edits_are_refused_or_harmless(tmp_path / "model", tmp_path / "edited", edits_header)


def truncate_array(array):
    return array[:-1]


def insert_nan(array):
    return replace_entry(array, np.nan, np.random.default_rng(0))


def shift_indices(array):
    return array + 1000


@pytest.mark.parametrize(
    ("keys", "edit_array", "message"),
    [
        (["encoding", "fills"], truncate_array, "fill_values has shape"),
        (["encoding", "arguments"], shift_indices, "index"),
        (["encoding", "vocabularies", 0, "weights"], insert_nan, "idf_weights has a NaN"),
        (["rows", "centre"], truncate_array, "center has shape"),
        (["rows", "active"], shift_indices, "active_columns has an index outside"),
        (["members", 0, "expansion", "alpha"], insert_nan, "alpha has a NaN"),
        (["members", 0, "kernel", "components", 0, "scales"], insert_nan, "scales has a NaN"),
        (["intervals", 0, "scale", "knots"], truncate_array, "term_min has shape"),
        (["intervals", 0, "quantiles"], insert_nan, "quantiles has a NaN"),
        (["unknowns", "novelty"], truncate_array, "novelty has shape"),
    ],
)
def test_the_error_names_the_inconsistent_array(keys, edit_array, message, tmp_path):
    members = read_members(RELEASED_DIRECTORY / "2-text.vacua")
    section = json.loads(members["model.json"])["model"]
    for key in keys:
        section = section[key]
    edited = edit_array(np.load(io.BytesIO(members[f"{section}.npy"])))
    write_edited_file(tmp_path / "edited", members, section, edited)
    with pytest.raises(ValueError, match=f"(?i)is damaged.*{message}"):
        vacua.load(tmp_path / "edited")
