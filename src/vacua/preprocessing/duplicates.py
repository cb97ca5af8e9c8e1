"""Detection of rows that are duplicates of each other, exactly or up to rounding."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from vacua import backends
from vacua.backends import Points
from vacua.backends.threads import compute_chunk_ranges
from vacua.kernels import Sobolev, Term
from vacua.preprocessing.quantiles import compute_medians

_MAX_NEIGHBORS = 16
_MAX_DIMENSIONS = 16  # more columns are projected to this many at random
_BLOCK_ROWS = 2048  # neighbors are searched within blocks of this size
_MAX_PROBES = 256  # of a block's rows, which are tested before all of them are
_MAX_DISTANCE_RATIO = 0.25  # of the distance to a duplicate over that to the next neighbor
_MAX_DUPLICATE_DISTANCE = 0.12  # in standard deviations per column
_MISSING_COORDINATE = 7.3  # in standard deviations from the median


class _GapTest(NamedTuple):
    """A test for a gap between a row's duplicates and its other neighbors.

    Attributes:
        false_positive_rate: The fraction of unrelated rows that pass by chance.
        min_probe_fraction: All rows are tested only if some test passes this fraction of probes.
        min_row_fraction: The fraction of the rows that must pass for any to count as duplicates.
    """

    false_positive_rate: float
    min_probe_fraction: float
    min_row_fraction: float


_LENIENT_TEST = _GapTest(false_positive_rate=0.05, min_probe_fraction=0.3, min_row_fraction=0.4)
_STRICT_TEST = _GapTest(false_positive_rate=1e-3, min_probe_fraction=0.005, min_row_fraction=0.02)
_GAP_TESTS = (_LENIENT_TEST, _STRICT_TEST)


def rank_rows(*matrices: np.ndarray) -> np.ndarray:
    """Return each row's index among the distinct rows in lexicographic order.

    The `matrices` have shape (rows,) or (rows, columns), and are taken side by side. NaN is equal
    to NaN and sorts last, which `np.unique(axis=0)` does not provide.
    """
    row_count = len(matrices[0])
    ranks = np.zeros(row_count, int)
    for matrix in matrices:
        for column in matrix.reshape(row_count, -1).T:
            values, value_ranks = np.unique(column, return_inverse=True)
            prefixes, ranks = np.unique(ranks * len(values) + value_ranks, return_inverse=True)
            if len(prefixes) == row_count:  # no ties are left
                return ranks
    return ranks


def find_first_indices(labels: np.ndarray) -> np.ndarray:
    """Return the index in `labels` at which each of 0, 1, 2, … first occurs, or len(labels)."""
    first_indices = np.full(labels.max() + 1, len(labels))
    np.minimum.at(first_indices, labels, np.arange(len(labels)))
    return first_indices


def label_connected_components(node_count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the component of each of `node_count` nodes, given edges from `left` to `right`."""
    graph = sparse.coo_array((np.ones(len(left), bool), (left, right)), (node_count, node_count))
    _, labels = csgraph.connected_components(graph, directed=False)
    return labels


def find_near_duplicates(
    raw: np.ndarray, text_mask: np.ndarray, y: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Find the pairs of rows that are far nearer to each other than to any other row.

    Distances are in the inputs and, for where those are dense, in the inputs and targets together.

    Args:
        raw: The inputs (all rows, columns).
        text_mask: Which columns of `raw` hold category codes.
        y: The targets (all rows, targets).
        rows: The indices of the distinct rows to search.

    Returns:
        An array (2, pairs) of indices into `rows`.
    """
    inputs = _embed_rows(raw, text_mask, rows)
    input_pairs = _find_close_pairs(inputs)
    sampled_y = y[rows[:2000]]
    if len(np.unique(sampled_y)) ** 2 < len(sampled_y):
        return input_pairs  # the targets are discrete, and a rare class would look like duplicates
    targets = _embed_rows(y, np.zeros(y.shape[1], bool), rows)
    return np.hstack([input_pairs, _find_close_pairs(np.hstack([inputs, targets]))])


def find_duplicate_groups(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return an integer for each row, shared by the rows whose X is equal or nearly so.

    X has shape (n, columns), and y (n, targets). A point that √n rows or more share is taken for a
    category, and its rows are not grouped.
    """
    n = len(X)
    point_ids = rank_rows(X)
    rows = np.flatnonzero(np.bincount(point_ids)[point_ids] < n**0.5)
    if not len(rows):
        return np.arange(n)
    near_pairs = rows[find_near_duplicates(X, np.zeros(X.shape[1], bool), y, rows)]
    equal_pairs = [rows, find_first_indices(point_ids)[point_ids[rows]]]
    left, right = np.hstack([near_pairs, equal_pairs])
    return label_connected_components(n, left, right)


def _embed_rows(matrix: np.ndarray, text_mask: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return points whose squared distances are about the mean over the standardized columns."""
    d = matrix.shape[1]
    sample = np.ascontiguousarray(matrix[rows[:: len(rows) // 1000 + 1]].T, float)
    center = compute_medians(sample)
    deviations = np.abs(sample - center[:, None])
    is_present = ~np.isnan(deviations)
    # The median absolute deviation ignores an outlier, but is 0 in a mostly constant column.
    median_deviation = compute_medians(deviations)
    mean_deviation = deviations.sum(axis=1, where=is_present) / is_present.sum(axis=1).clip(1)
    scale = np.select(
        [text_mask, median_deviation > 0, mean_deviation > 0],
        [0.5, 1.5 * median_deviation, mean_deviation],
        default=1,
    )
    if d > _MAX_DIMENSIONS:
        rng = np.random.default_rng(0)
        projection = rng.normal(size=(d, _MAX_DIMENSIONS)) / _MAX_DIMENSIONS**0.5
    else:
        projection = np.eye(d)
    points = np.empty((len(rows), projection.shape[1]))
    for start, stop in compute_chunk_ranges(len(rows), 2**16 // d + 1):
        chunk = np.subtract(matrix.take(rows[start:stop], axis=0), center, dtype=float)
        chunk /= scale
        chunk[np.isnan(chunk)] = _MISSING_COORDINATE
        chunk.clip(-1e6, 1e6, out=chunk)
        points[start:stop] = chunk @ projection
    return points / d**0.5


def _find_close_pairs(points: np.ndarray) -> np.ndarray:
    """Return the near-duplicates as indices (2, pairs). Of equal points, only the first is used."""
    no_pairs = np.zeros((2, 0), int)
    direction = np.sqrt(np.arange(2, points.shape[1] + 2))
    _, sorted_rows = np.unique(points @ direction, return_index=True)
    if len(sorted_rows) < 10:
        return no_pairs
    # Sorted along one direction, nearly all duplicates fall into the same block. The middle block
    # decides whether the table has any.
    blocks = np.array_split(sorted_rows, math.ceil(len(sorted_rows) / _BLOCK_ROWS))
    middle_block = blocks.pop(len(blocks) // 2)
    probes = _Neighbors.from_block(points, middle_block, _select_probes(middle_block))
    if all(probes.compute_pass_fraction(test) < test.min_probe_fraction for test in _GAP_TESTS):
        return no_pairs
    middle = _Neighbors.from_block(points, middle_block, middle_block)
    for test in _GAP_TESTS:
        if middle.compute_pass_fraction(test) <= test.min_row_fraction:
            continue
        # Where two sets of duplicates touch there is no gap, but many others show their diameter.
        diameter = 0.0
        if test is _LENIENT_TEST:
            diameter = 2 * np.median(middle.distances[:, :-1][middle.detect_duplicates(test)])
        pairs = [middle.collect_pairs(test, diameter)]
        for block in blocks:
            candidates = _select_candidates(points, block, diameter)
            neighbors = _Neighbors.from_block(points, block, _select_probes(block), candidates)
            pairs.append(neighbors.collect_pairs(test, diameter))
        return np.hstack(pairs)
    return no_pairs


def _select_probes(block: np.ndarray) -> np.ndarray:
    return block[:: math.ceil(len(block) / _MAX_PROBES)]


def _select_candidates(points: np.ndarray, block: np.ndarray, diameter: float) -> np.ndarray:
    """Return the rows of `block` that may have a duplicate in it, far faster than a search would.

    It uses |a − b|² / 2 = |a|² / 2 − (a·b − |b|² / 2), with one float32 matrix product.
    """
    centered = (points[block] - points[block[len(block) // 2]]).astype(np.float32)
    # Slightly under one half, so that rounding cannot exclude a row.
    half_norms = np.vecdot(centered, centered) * np.float32(0.5 - 1e-5)
    left = np.column_stack([centered, -np.ones_like(half_norms)])
    right = np.vstack([centered.T, half_norms])
    max_products = np.empty(len(block))
    for start, stop in compute_chunk_ranges(len(block), 64):
        products = left[start:stop] @ right
        np.fill_diagonal(products[:, start:], -np.inf)
        max_products[start:stop] = products.max(axis=1)
    min_squared_distances = 2 * (half_norms - max_products)
    return block[min_squared_distances < max(_MAX_DUPLICATE_DISTANCE, diameter) ** 2]


class _Neighbors(NamedTuple):
    """The nearest neighbors of some rows.

    Attributes:
        rows: The indices (rows,) of the query rows.
        indices: The indices (rows, neighbors) of their neighbors, the nearest first.
        distances: The distances (rows, neighbors) to those.
        inverse_dimension: 1/m for the intrinsic dimension m: around a typical row, twice as many
            rows lie within 2^(1/m) times the distance.
    """

    rows: np.ndarray
    indices: np.ndarray
    distances: np.ndarray
    inverse_dimension: float

    @classmethod
    def from_block(
        cls,
        points: np.ndarray,
        block: np.ndarray,
        sampled_rows: np.ndarray,
        extra_rows: np.ndarray | None = None,
    ) -> Self:
        """Search `block` for the neighbors of the `sampled_rows` and of any `extra_rows`.

        Only the `sampled_rows` are typical, so only they estimate the dimension.
        """
        rows = sampled_rows
        if extra_rows is not None:
            rows = np.append(sampled_rows, np.setdiff1d(extra_rows, sampled_rows))
        neighbor_count = min(_MAX_NEIGHBORS, int(len(block) ** 0.5)) + 1
        queries = Points([Term(Sobolev(0.5))], [points[rows] / 16])
        references = Points([Term(Sobolev(0.5))], [points[block] / 16])
        indices = block[backends.find_nearest_neighbors(queries, references, neighbor_count + 1)]
        differences = points.take(indices, axis=0) - points[rows, None]
        distances = np.sqrt(np.einsum("ijk,ijk->ij", differences, differences)) + 1e-300
        order = distances.argsort(axis=1)[:, 1:]  # the nearest is the row itself
        indices = np.take_along_axis(indices, order, 1)
        distances = np.take_along_axis(distances, order, 1)
        log_ratios = np.log2(distances[:, -1] / distances[:, neighbor_count // 2 - 1])
        inverse_dimension = min(float(np.median(log_ratios[: len(sampled_rows)])), 1)
        return cls(rows, indices, distances, inverse_dimension)

    def detect_duplicates(self, test: _GapTest) -> np.ndarray:
        """Return a mask (rows, neighbors − 1) of the neighbors before a gap that passes `test`.

        For random points in m dimensions, the k-th distance is under ρ times the next with
        probability ρ^(km).
        """
        neighbor_ranks = np.arange(1, self.distances.shape[1])
        max_ratios = test.false_positive_rate ** (self.inverse_dimension / neighbor_ranks)
        max_ratios = np.minimum(max_ratios, _MAX_DISTANCE_RATIO)
        max_distances = np.minimum(max_ratios * self.distances[:, 1:], _MAX_DUPLICATE_DISTANCE)
        precedes_gap = self.distances[:, :-1] < max_distances
        return np.logical_or.accumulate(precedes_gap[:, ::-1], axis=1)[:, ::-1]

    def compute_pass_fraction(self, test: _GapTest) -> float:
        """Return the fraction of the rows that have a duplicate by `test`."""
        return float(self.detect_duplicates(test)[:, 0].mean())

    def collect_pairs(self, test: _GapTest, diameter: float) -> np.ndarray:
        """Return index pairs (2, pairs) of the duplicates by `test`, and of rows within `diameter`.

        The latter are left out for a row whose neighbors are all within `diameter`.
        """
        is_within_diameter = self.distances[:, :-1] < diameter
        has_farther_neighbor = self.distances[:, -1:] > diameter
        is_pair = self.detect_duplicates(test) | (is_within_diameter & has_farther_neighbor)
        queries, neighbor_ranks = np.nonzero(is_pair)
        return np.array([self.rows[queries], self.indices[queries, neighbor_ranks]])
