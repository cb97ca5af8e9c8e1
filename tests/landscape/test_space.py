"""Local frames and metric distances against their formulas, and the limits on the size of U."""

import numpy as np
import pytest

from vacua import Problem, datasets
from vacua.landscape.descent import truncate_rank
from vacua.landscape.frames import compute_metric_distance
from vacua.landscape.search import find_distinct_minima
from vacua.landscape.space import SearchSpace


@pytest.mark.parametrize("cluster_width", [1, 1e-8])
def test_local_frame_is_a_square_root_of_the_pair_precision_plus_the_metric(cluster_width):
    rng = np.random.default_rng(0)
    units = np.array([1, 1, cluster_width])
    X = rng.normal(size=(200, 3)) * units
    X[100:, 2] += 1
    space = SearchSpace(Problem(X, X[:, 0]))
    U = np.diag([0.3, 0.1, 0.5 / cluster_width])
    differences = space.sample_pair_differences(U) / units
    pair_precision = np.linalg.inv(differences.T @ differences / len(differences))
    expected = pair_precision / 4 + (U * units) ** 2
    rows, dual = space.compute_local_frame(U)
    np.testing.assert_allclose((rows * units).T @ (rows * units), expected, atol=1e-4)
    np.testing.assert_allclose(rows @ dual, np.eye(3), atol=1e-5)


def test_local_frame_is_well_conditioned_with_few_rows_per_column():
    X = np.random.default_rng(0).normal(size=(450, 380))
    space = SearchSpace(Problem(X, X[:, 0]))
    frame = space.compute_local_frame(space.origin)
    assert np.linalg.cond(frame.rows @ space.whitening.dual) < 5


def test_metric_distance_is_the_relative_frobenius_distance():
    rng = np.random.default_rng(0)
    frame = SearchSpace(Problem(rng.normal(size=(30, 5)), np.arange(30))).whitening
    first_U = rng.normal(size=(2, 5))
    second_U = rng.normal(size=(4, 5))
    A, B = (frame.dual.T @ U.T @ U @ frame.dual for U in (first_U, second_U))
    expected = np.linalg.norm(A - B) / max(np.linalg.norm(A), np.linalg.norm(B))
    assert compute_metric_distance(first_U, second_U, frame) == pytest.approx(expected)
    assert compute_metric_distance(first_U, first_U[:0], frame) == pytest.approx(1)


def test_rank_is_truncated_only_if_that_lowers_J():
    space = SearchSpace(Problem(*datasets.variable_selection(80, 8), lam=0.02))
    U = np.diag([0.5, 0.5] + [0.2] * 6)
    frame = space.compute_local_frame(U)
    truncated_U = truncate_rank(space, U, space.compute_value(U), frame, 1e-3, rank=2)
    assert len(truncated_U) == 2
    truncated_value = space.compute_value(truncated_U)
    assert truncated_value < space.compute_value(U)
    assert truncate_rank(space, U, truncated_value, frame, 1e-3, rank=2) is None


def test_oversized_descent_is_kept_only_if_it_is_the_lowest():
    space = SearchSpace(Problem(*datasets.variable_selection(80, 3), lam=0.02))
    (candidate,) = find_distinct_minima(space, [np.eye(1, 3)], 1e-3, max_entries=3)
    assert candidate.is_oversized
    (candidate,) = find_distinct_minima(space, [np.eye(1, 3), np.eye(2, 3)], 1e-3, max_entries=3)
    assert not candidate.is_oversized
