"""A screen that finds the columns on which a table's target depends.

A column's tests involve an irrelevant column only as its partner in a pair. So adding one rarely
changes the result, which a ranking of all columns together would not ensure.
"""

import numpy as np
from scipy import stats
from sklearn.ensemble import ExtraTreesRegressor

from vacua.landscape.neighborhoods import (
    compute_autocorrelation_score,
    find_nearest_neighbors,
    find_neighbors_by_column_set,
)
from vacua.landscape.sampling import center_targets
from vacua.problem import Problem

_MIN_SMOOTH_Z_SCORE = 3.7
_MIN_JOINT_Z_SCORE = 5.0  # of the autocorrelation in several columns together
_COSINE_COUNT = 4  # of one column. A pair of columns has the products of their first two.
_MAX_TREE_ROWS = 3000


def find_relevant_columns(table: Problem, seed: int) -> np.ndarray:
    """Return a mask of the columns of `table` that predict y, given the others in the mask.

    Columns are tested on y, and then on the out-of-bag residuals of a forest on those that have
    passed, until no more pass. If none does, the mask has all columns. `seed` is the forest's.
    """
    ranks = (stats.rankdata(table.X, axis=0) - 0.5) / table.n
    points = ranks + np.random.default_rng(seed).uniform(0, 1e-10, (table.n, 1))
    y = center_targets(table)
    residuals = y
    is_relevant = np.zeros(table.d, bool)
    while not is_relevant.all():
        weighted_residuals = table.weights[:, None] * residuals
        is_dependent = _compute_smooth_scores(ranks, weighted_residuals) > _MIN_SMOOTH_Z_SCORE
        if not (is_dependent & ~is_relevant).any():
            is_dependent = _find_autocorrelated_columns(points, weighted_residuals, ~is_relevant)
        if not (is_dependent & ~is_relevant).any():
            break
        is_relevant |= is_dependent
        residuals = _compute_forest_residuals(ranks[:, is_relevant], y, table.weights, seed)
    return is_relevant | ~is_relevant.any()


def _compute_smooth_scores(ranks: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return each column's largest z-score of `residuals` on its cosines, alone or in a pair."""
    row_count, column_count = ranks.shape
    cosines = np.cos(np.pi * ranks[:, :, None] * np.arange(1, _COSINE_COUNT + 1))
    cosines -= cosines.mean(axis=0)

    def compute_max_score(features: np.ndarray) -> float:
        features = features.reshape(row_count, -1)
        # The sandwich standard error allows for heteroscedastic residuals.
        standard_errors = np.sqrt((features**2).T @ residuals**2)
        return np.max(np.abs(features.T @ residuals) / (standard_errors + 1e-300), initial=0)

    scores = np.zeros(column_count)
    for j in range(column_count):
        products = cosines[:, j, None, None, :2] * np.delete(cosines[:, :, :2, None], j, axis=1)
        scores[j] = max(compute_max_score(cosines[:, j]), compute_max_score(products))
    return scores


def _find_autocorrelated_columns(
    points: np.ndarray, residuals: np.ndarray, is_candidate: np.ndarray
) -> np.ndarray:
    """Return a mask of the columns of a fine scale or an interaction in `residuals`.

    Nearest neighbors are taken in each column of `points`, in each pair, and in all columns where
    `is_candidate`. A set must score twice as high as each of its columns alone.
    """
    neighbors = find_neighbors_by_column_set(points, list(range(points.shape[1])))
    candidates = tuple(np.flatnonzero(is_candidate).tolist())
    neighbors[candidates] = find_nearest_neighbors(points[:, candidates])
    scores = {key: compute_autocorrelation_score(residuals, neighbors[key]) for key in neighbors}
    is_dependent = np.array([scores[(j,)] > 0 for j in range(points.shape[1])])
    for columns, score in scores.items():
        if score > max(_MIN_JOINT_Z_SCORE, *(2 * scores[(j,)] for j in columns)):
            is_dependent[list(columns)] = True
    return is_dependent


def _compute_forest_residuals(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int
) -> np.ndarray:
    forest = ExtraTreesRegressor(
        n_estimators=40,
        min_samples_leaf=3,
        bootstrap=True,
        max_samples=min(len(X), _MAX_TREE_ROWS),
        oob_score=True,
        random_state=seed,
    )
    forest.fit(X, y.squeeze(), sample_weight=weights)
    residuals = y - forest.oob_prediction_.reshape(y.shape)
    return residuals - weights @ residuals
