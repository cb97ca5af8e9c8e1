"""Parsing of one column whose dtype or spelling differs between training and prediction."""

import numpy as np
import pandas as pd
import pytest

from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE, Column


@pytest.mark.parametrize("dtype", [object, float, "string", "category", "datetime64[us]"])
@pytest.mark.parametrize(
    "new_values", [["a", None], [1.5, 2.0], pd.to_datetime(["2024-01-31"] * 2)]
)
def test_column_that_was_empty_in_training_is_always_missing(dtype, new_values):
    column = Column.from_values("c", pd.Series([None, None], dtype=dtype))
    np.testing.assert_array_equal(column.parse_values(pd.Series(new_values)), [np.nan, np.nan])


@pytest.mark.parametrize(
    ("training_values", "new_values", "expected_codes"),
    [
        (
            pd.Categorical([1, 2, 3]),
            ["1.0", "3.00", "2", "4.0", None],
            [0, 2, 1, UNSEEN_CODE, MISSING_CODE],
        ),
        (["1.0", "2.0", "x"], [2, 1, 3], [1, 0, UNSEEN_CODE]),
        (["1.0", "2.0", "x"], [2.0, 1.0, np.nan], [1, 0, MISSING_CODE]),
        (["1.0", "2.0", "x"], ["2", "1", "x"], [1, 0, 2]),
        (["01", "02", "A7"], [2, 1], [1, 0]),
        (["0.50", "x"], [0.5], [0]),
        (["1", "1.0"], ["1.0", "1", "1.00"], [1, 0, UNSEEN_CODE]),
        (["01", "001"], [1], [UNSEEN_CODE]),
        (["1.1", "1"], ["1.10", "01"], [UNSEEN_CODE, UNSEEN_CODE]),
        (["9007199254740993", "x"], ["9007199254740992.0"], [UNSEEN_CODE]),
    ],
)
def test_numeric_category_matches_any_unambiguous_spelling(
    training_values, new_values, expected_codes
):
    column = Column.from_values("c", pd.Series(training_values, dtype="category"))
    assert column.parse_values(pd.Series(new_values)).tolist() == expected_codes


@pytest.mark.parametrize("missing_value", [pd.NaT, None, np.nan, pd.NA])
@pytest.mark.parametrize(
    "training_values", [pd.to_timedelta(["1h"]), pd.to_datetime(["2024-01-31"])]
)
def test_single_missing_duration_or_date_is_nan(training_values, missing_value):
    column = Column.from_values("c", pd.Series(training_values))
    np.testing.assert_array_equal(column.parse_values(np.array([missing_value], object)), [np.nan])
