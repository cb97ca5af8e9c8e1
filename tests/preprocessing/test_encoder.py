"""The features of each kind of column, and the forms of table that an encoder accepts."""

import dataclasses
import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from vacua.preprocessing.encoder_fitting import fit_encoder
from vacua.preprocessing.errors import RowError
from vacua.preprocessing.schema import Schema, convert_to_table

FRAME = pd.DataFrame(
    {
        "age": [1.0, None, 3.0, 10.0],
        "city": ["Oslo", "Lima", None, "Oslo"],
        "member": [True, False, True, True],
        "day": pd.to_datetime(["1970-01-02", "1970-01-03", "1970-01-05", None]),
    }
)


def fit_and_encode(frame, y=None):
    """Return an encoder fitted to `frame`, and the features of its rows."""
    n = len(frame)
    schema = Schema.from_table(frame)
    targets = np.zeros((n, 1)) if y is None else y[:, None]
    encoded = fit_encoder(schema, schema.parse_table(frame), targets, np.ones(n), np.arange(n))
    return encoded.encoder, encoded.X


def test_each_kind_of_column_gives_its_features():
    encoder, X = fit_and_encode(FRAME)
    assert dict(zip(encoder.names, X.T.tolist(), strict=True)) == {
        "age": [1, 3, 3, 10],
        "age is missing": [0, 1, 0, 0],
        "city is missing": [0, 0, 1, 0],
        "city=Lima": [0, 1, 0, 0],
        "city=Oslo": [1, 0, 0, 1],
        "member": [1, 0, 1, 1],
        "day": [1, 2, 4, 2],
        "day is missing": [0, 0, 0, 1],
    }


def test_fitting_returns_an_immutable_encoder_with_the_same_schema():
    encoder, _ = fit_and_encode(FRAME)
    assert encoder.schema == Schema.from_table(FRAME)
    for instance in (encoder, encoder.schema):
        with pytest.raises(dataclasses.FrozenInstanceError):
            instance.columns = []


@pytest.mark.parametrize(
    "convert_frame",
    [
        lambda frame: frame[frame.columns[::-1]].assign(extra="x"),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"city": "category", "member": object, "age": object}),
        lambda frame: frame.assign(day=frame.day.dt.date),
        lambda frame: frame.assign(day=frame.day.dt.strftime("%Y-%m-%d")),
        lambda frame: frame.assign(day=frame.day.dt.strftime("%d %b %Y")),
        lambda frame: frame.astype({"city": pd.ArrowDtype(pa.string())}).astype(
            {"city": pd.ArrowDtype(pa.string_view())}
        ),
        lambda frame: pl.from_pandas(frame).lazy().cast({"age": pl.Int128}),
        lambda frame: frame.to_numpy(),
        pl.from_pandas,
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 20])
def test_other_forms_of_the_table_give_the_same_features(convert_frame, repeat_count):
    encoder, X = fit_and_encode(FRAME)
    frame = pd.concat([FRAME] * repeat_count, ignore_index=True)
    actual = encoder.transform(convert_frame(frame))
    np.testing.assert_array_equal(actual, np.tile(X, (repeat_count, 1)))


def test_unseen_category_gets_the_mean_of_each_indicator():
    encoder, _ = fit_and_encode(FRAME[["city"]])
    assert encoder.transform(pd.DataFrame({"city": ["Rome"]})).tolist() == [[0.25, 0.25, 0.5]]


def test_integer_category_matches_its_float():
    encoder, X = fit_and_encode(pd.DataFrame({"zone": pd.Categorical([1, 2, 3])}))
    np.testing.assert_array_equal(encoder.transform(pd.DataFrame({"zone": [1.0, 2.0, 3.0]})), X)


def test_dates_get_the_calendar_periods_that_they_span():
    times = [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=6 * k) for k in range(80)]
    encoder, X = fit_and_encode(pd.DataFrame({"t": times}))
    assert encoder.names == ["t", "t (weekday)", "t (sin of day)", "t (cos of day)"]
    np.testing.assert_allclose(X[[1, 4], 1:], [[0, 1, 0], [1, 0, 1]], atol=1e-9)


def test_identifier_gives_few_features_and_does_not_leak_the_target():
    y = np.random.default_rng(0).normal(size=500)
    _, X = fit_and_encode(pd.DataFrame({"id": [f"n{k}" for k in range(500)]}), y)
    assert X.shape[1] == 2
    assert not X[:, 1].any()


def test_high_cardinality_column_gets_target_means():
    codes = np.arange(2000) % 101
    encoder, X = fit_and_encode(pd.DataFrame({"shop": [f"s{k}" for k in codes]}), np.sin(codes))
    assert encoder.names[-1] == "shop (target mean)"
    assert np.corrcoef(X[:, -1], np.sin(codes))[0, 1] > 0.99


def test_many_strings_of_digits_give_a_warning():
    with pytest.warns(UserWarning, match="'price' is text that reads as integers"):
        Schema.from_table(pd.DataFrame({"price": [*map(str, range(60))]}))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="city"), "lacks 1 .* 'city'"),
        (FRAME.assign(age=np.inf), "'age' has an infinite value"),
        (FRAME.assign(age="old"), "'age' must hold numbers"),
        (FRAME.assign(day="soon"), "'day' must hold dates"),
        (FRAME.assign(day=5), "'day' must hold dates"),
        (pd.concat([FRAME, FRAME.age], axis=1), "more than one column named 'age'"),
        (np.zeros((2, 3)), "3 features"),
    ],
)
def test_error_for_invalid_rows_names_the_column(frame, message):
    encoder, _ = fit_and_encode(FRAME)
    with pytest.raises(ValueError, match=message):
        encoder.transform(frame)


def test_row_error_can_be_pickled_and_renumbered():
    with pytest.raises(RowError) as exception_info:
        Schema.from_table(FRAME).parse_table(FRAME.assign(age=[1, 2, -np.inf, 4]))
    error = pickle.loads(pickle.dumps(exception_info.value))
    assert error.row == 2
    assert str(error) == "Column 'age' has an infinite value, at row 2."
    assert str(error.with_row(1002)) == "Column 'age' has an infinite value, at row 1002."


def test_target_means_exclude_the_fold_of_the_row_and_the_held_out_fold():
    folds = np.arange(400) // 80
    frame = pd.DataFrame({"shop": (np.arange(400) % 40).astype(str)})
    y = np.random.default_rng(0).normal(size=400)
    schema = Schema.from_table(frame)
    raw = schema.parse_table(frame)

    def compute_means_without_fold_3(y):
        encoded = fit_encoder(schema, raw, y[:, None], np.ones(400), folds, held_out_fold_count=5)
        return encoded.fold_features[2]

    means = compute_means_without_fold_3(y)
    np.testing.assert_array_equal(compute_means_without_fold_3(y + 5 * (folds == 3)), means)
    is_changed = compute_means_without_fold_3(y + 5 * (folds == 1)) != means
    assert is_changed[:, 0].tolist() == (folds != 1).tolist()


def test_masked_entries_are_missing():
    X = np.ma.masked_equal([[1, 2], [3, -99]], -99)
    schema = Schema.from_table(convert_to_table(X))
    np.testing.assert_array_equal(schema.parse_table(X), [[1, 2], [3, np.nan]])


def test_empty_float_column_accepts_text_in_prediction():
    encoder, X = fit_and_encode(pd.DataFrame({"x": [1.0, 2], "note": np.nan}))
    np.testing.assert_array_equal(encoder.transform(pd.DataFrame({"x": [1], "note": "a"})), X[:1])


def test_column_may_be_the_index():
    encoder, X = fit_and_encode(FRAME)
    np.testing.assert_array_equal(encoder.transform(FRAME.set_index("city")), X)


def test_iso_text_is_a_date_unless_it_is_categorical():
    days = pd.Series(["2024-02-29", None, "2024-03-01T12:00:00", "2024-03-05 00:00"])
    frame = pd.DataFrame({"day": days, "kind": days.astype("category")})
    schema = Schema.from_table(frame)
    assert [column.kind for column in schema.columns] == ["date", "text"]
    np.testing.assert_array_equal(schema.parse_table(frame)[:, 0] - 19782, [0, np.nan, 1.5, 5])


@pytest.mark.parametrize("training_labels", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.parametrize("new_labels", [[0, 1, 2], [1, 2, 0], [3, 2, 1, 0]])
def test_integer_labels_are_matched_in_any_order(training_labels, new_labels):
    frame = pd.DataFrame(np.arange(12.0).reshape(3, 4))
    encoder, X = fit_and_encode(frame[training_labels])
    np.testing.assert_array_equal(encoder.transform(frame[new_labels]), X)


def test_model_of_an_array_matches_any_frame_by_position():
    frame = pd.DataFrame(np.arange(6.0).reshape(3, 2), columns=[1, 0])
    encoder, X = fit_and_encode(frame.to_numpy())
    np.testing.assert_array_equal(encoder.transform(frame), X)


@pytest.mark.parametrize("convert_array", [np.asarray, pd.DataFrame])
def test_columns_without_names_after_a_named_frame_give_a_warning(convert_array):
    encoder, _ = fit_and_encode(FRAME[["age"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        encoder.transform(convert_array([[1.0]]))


def test_ordered_categorical_becomes_its_rank():
    levels = ["low", "medium", "high", "top"]
    frame = pd.DataFrame({"grade": pd.Categorical(["top", "low", "high", None], levels, True)})
    for table in (frame, pl.from_pandas(frame).cast({"grade": pl.Enum(levels)})):
        encoder, X = fit_and_encode(convert_to_table(table))
        assert encoder.names == ["grade", "grade is missing"]
        assert X.tolist() == [[3, 0], [0, 0], [2, 0], [2, 1]]
        assert encoder.transform(pd.DataFrame({"grade": ["medium"]})).tolist() == [[1, 0]]


def test_rows_may_be_dicts_or_sparse():
    encoder, X = fit_and_encode(FRAME)
    np.testing.assert_array_equal(encoder.transform(FRAME.to_dict("records")), X)
    np.testing.assert_array_equal(convert_to_table(sparse.csr_array(X)), X)


def test_sparse_matrix_that_a_fit_cannot_hold_is_refused_before_it_is_dense(monkeypatch):
    monkeypatch.setattr("vacua.backends.threads.get_free_memory", lambda: 8e9)
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    with pytest.raises(MemoryError, match=r"sparse matrix of shape.*TruncatedSVD"):
        convert_to_table(sparse.csr_array((5000, 100_000)))


def test_error_for_one_row_names_its_complex_column():
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.raises(ValueError, match="Column 'b' must hold numbers"):
        Schema.from_table(frame).parse_table(frame.assign(b=1j))
