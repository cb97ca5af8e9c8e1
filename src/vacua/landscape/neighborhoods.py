"""Dense local samples, and the autocorrelation of residuals among nearest neighbors.

A uniform random sample has too few close pairs of rows to show a fine scale.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from vacua import backends
from vacua.landscape.space import compute_feature_gram
from vacua.problem import Problem

type ColumnSet = tuple[int, ...]

_NEIGHBOR_COUNT = 6
_MAX_QUERY_ROWS = 2000
_MIN_Z_SCORE = 3.5  # of a significant autocorrelation
_PAIR_MARGIN = 1.2  # the factor by which a pair of columns must outscore each column alone
_NEIGHBORHOOD_COUNT = 12  # in one local sample
_MAX_DENSITY_RATIO = 4  # from one sample to the next


def iterate_denser_samples(
    Z: np.ndarray, sample_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the row indices of samples of increasing density.

    The first sample is uniform. The others are unions of neighborhoods in a thinned copy of Z. The
    last is not thinned, unless the rows are concentrated on few distinct points.

    Args:
        Z: The coordinates, (n, k), with the rows in random order.
        sample_size: The approximate number of rows in each sample.
        rng: The generator that places the neighborhoods.
    """
    distinct_count = len(np.unique(Z, axis=0))
    max_pool_size = min(len(Z), max(sample_size, _MAX_DENSITY_RATIO * distinct_count))
    density_range = max_pool_size / (1.25 * sample_size)
    level_count = max(math.ceil(math.log(density_range, _MAX_DENSITY_RATIO)), 0)
    yield np.arange(sample_size if level_count else max_pool_size)
    for level in range(1, level_count + 1):
        pool_size = round(sample_size * (max_pool_size / sample_size) ** (level / level_count))
        pool = Z[:pool_size]
        # The tree's order keeps close rows together, so equal steps in it spread the centers.
        tree = KDTree(pool)
        fractions = (np.arange(_NEIGHBORHOOD_COUNT) + rng.random()) / _NEIGHBORHOOD_COUNT
        centers = pool[tree.indices[(fractions * len(pool)).astype(int)]]
        _, neighbor_indices = tree.query(centers, sample_size // _NEIGHBORHOOD_COUNT)
        yield np.unique(neighbor_indices)


def compute_mean_degree(problem: Problem, U: np.ndarray) -> float:
    """Return the mean over the rows of `problem` of the sum of the kernel to all other rows.

    This is the effective number of neighbors of a row under the map U, (rank, d).
    """
    gram = compute_feature_gram(problem, problem.X_centered @ U.T)
    return float(gram.sum() / problem.n - 1)


def find_nearest_neighbors(Z: np.ndarray) -> np.ndarray:
    """Return the indices of up to 6 nearest neighbors of each of the first 2,000 rows of Z.

    Z has shape (n, k) and must have no tied rows. The result has shape (queries, neighbors).
    """
    neighbor_ranks = range(2, min(_NEIGHBOR_COUNT, len(Z) - 1) + 2)  # rank 1 is the row itself
    _, neighbor_indices = KDTree(Z, balanced_tree=False).query(Z[:_MAX_QUERY_ROWS], neighbor_ranks)
    return neighbor_indices


def find_neighbors_by_column_set(Z: np.ndarray, columns: list[int]) -> dict[ColumnSet, np.ndarray]:
    """Return `find_nearest_neighbors` of Z in each of `columns`, and in each pair of them."""
    column_sets: list[ColumnSet] = [*combinations(columns, 1), *combinations(columns, 2)]
    neighbor_indices = backends.parallel_map(
        lambda column_set: find_nearest_neighbors(Z[:, column_set]), column_sets
    )
    return dict(zip(column_sets, neighbor_indices, strict=True))


def compute_autocorrelation_score(residuals: np.ndarray, neighbor_indices: np.ndarray) -> float:
    """Return the z-score of the correlation between neighbors' residuals, or 0 if it is under 3.5.

    The score is maximized over the number of neighbors, since a fine scale shows only in the
    nearest ones.

    Args:
        residuals: The residuals, (n, targets).
        neighbor_indices: The neighbors of the first rows, (queries, neighbors), nearest first.
    """
    centered = residuals - residuals.mean(axis=0)
    query_residuals = centered[: len(neighbor_indices)]
    products = np.einsum("it,ijt->ij", query_residuals, centered[neighbor_indices])
    # Neighbors are mostly mutual, so each product may occur twice.
    standard_errors = np.sqrt(2 * np.cumsum(np.sum(products**2, axis=0)))
    z_scores = np.cumsum(products.sum(axis=0)) / np.where(standard_errors > 0, standard_errors, 1)
    max_z_score = float(z_scores.max())
    return max_z_score if max_z_score > _MIN_Z_SCORE else 0.0


def rank_column_sets(
    residuals: np.ndarray, neighbors_by_column_set: dict[ColumnSet, np.ndarray]
) -> list[ColumnSet]:
    """Return the column sets in which `residuals` are significantly autocorrelated, best first.

    `neighbors_by_column_set` is a result of `find_neighbors_by_column_set`. A pair of columns is
    included only if it outscores both of its columns.
    """
    scores = {
        column_set: compute_autocorrelation_score(residuals, neighbor_indices)
        for column_set, neighbor_indices in neighbors_by_column_set.items()
    }

    def is_informative(column_set: ColumnSet) -> bool:
        single_score = max(scores[(j,)] for j in column_set) if len(column_set) > 1 else 0
        return scores[column_set] > _PAIR_MARGIN * single_score

    return sorted(filter(is_informative, scores), key=lambda column_set: -scores[column_set])
