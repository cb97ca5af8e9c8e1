"""Row ranks, quantiles and near-duplicates, each against an independent computation."""

import numpy as np
import pandas as pd
import pytest

from vacua.preprocessing.duplicates import find_near_duplicates, rank_rows
from vacua.preprocessing.quantiles import compute_medians, compute_weighted_quantiles


def find_duplicate_pairs(X):
    """Return the near-duplicates among the numeric rows X, as a set of sorted index pairs."""
    n, d = X.shape
    pairs = find_near_duplicates(X, np.zeros(d, bool), np.zeros((n, 1)), np.arange(n))
    return set(map(tuple, np.sort(pairs.T)))


@pytest.mark.parametrize("column_count", [1, 4, 90])
@pytest.mark.parametrize(
    "values", [[0, 1], [-3, 0, 40], [-0.5, -0.0, 0.0, 0.25, np.nan], [2.0**60, 2.0**61]]
)
def test_row_ranks_match_a_sort_by_every_column(column_count, values):
    rng = np.random.default_rng(0)
    shape = (300, column_count)
    mostly_constant = np.where(rng.random(shape) < 0.1, rng.choice(values, shape), values[0])
    rows = np.column_stack([mostly_constant, rng.integers(200, size=300) / 7])
    rows = rows[rng.integers(300, size=500)]
    for matrix in (rows, rows[:, :-1], rows[:, ::-1], rows[:1]):
        frame = pd.DataFrame(matrix)
        expected = frame.groupby(list(frame), dropna=False).ngroup()
        np.testing.assert_array_equal(rank_rows(matrix[:, 0], matrix[:, 1:]), expected)


def test_medians_ignore_missing_values():
    values = np.array([[4, np.nan, 1, 2], [4, 3, 1, 2], [np.nan] * 4])
    np.testing.assert_array_equal(compute_medians(values), [2, 2.5, 0])


@pytest.mark.parametrize("max_count", [1, 5])
def test_weighted_quantiles_match_those_of_repeated_rows(max_count):
    rng = np.random.default_rng(0)
    probabilities = np.array([0.013, 0.31, 0.507, 0.97])
    X = rng.integers(30, size=(80, 70)) / 3
    counts = rng.integers(1, max_count + 1, 80)
    X[rng.random(X.shape) < 0.2] = np.nan
    X[:, -1] = np.nan
    actual = compute_weighted_quantiles(X.T, counts / 4, probabilities)
    repeated_rows = X[:, :-1].repeat(counts, axis=0)
    expected = np.nanquantile(repeated_rows, probabilities, axis=0, method="inverted_cdf")
    np.testing.assert_array_equal(actual[:-1], expected.T)
    assert np.isnan(actual[-1]).all()


@pytest.mark.parametrize("duplicate_count", [0, 40, 700])
def test_near_duplicates_are_detected_among_more_rows_than_are_probed(duplicate_count):
    rng = np.random.default_rng(0)
    original_count = 1400 - duplicate_count
    X = rng.normal(size=(original_count, 6))
    X = np.vstack([X, X[:duplicate_count] + 1e-4 * rng.normal(size=(duplicate_count, 6))])
    assert find_duplicate_pairs(X) == {(k, original_count + k) for k in range(duplicate_count)}


def test_near_duplicates_are_detected_in_every_block():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 10))
    X[:3, 0] = 1e5, 2e5, -3e5  # here float32 cannot resolve the distance to a duplicate
    X = np.vstack([X, X[:400] + 1e-6 * rng.normal(size=(400, 10))])
    pairs = find_duplicate_pairs(X)
    assert pairs <= {(k, 8000 + k) for k in range(400)}
    assert len(pairs) >= 396  # each of the four boundaries between blocks may separate one pair
    assert pairs >= {(k, 8000 + k) for k in range(3)}
