"""Synthetic rows, each of whose cells comes from another of a training row's nearest neighbors."""

from dataclasses import replace

import numpy as np

from vacua import backends
from vacua.ensemble.dataset import Dataset
from vacua.export.anonymization import MIN_ROW_COUNT, AnonymizedRows
from vacua.kernels import Kernel
from vacua.preprocessing.duplicates import rank_rows

BACKGROUND_ROW_COUNT = 300  # the most on which a posterior variance is exact
_MIN_NEIGHBOR_COUNT = 24
# Rows × neighbors. The fewer rows a table has, the more a synthetic row tells of those near it.
_MIN_NEIGHBOR_PAIRS = 70_000
_MAX_SEARCHED_ROWS = 10_000
_CANDIDATES_PER_ROW = 4


def draw_donors(
    dataset: Dataset, kernel: Kernel, rows: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the row of `dataset` that gives each cell of `count` synthetic rows.

    The donors are among `rows`, and are neighbors under `kernel`. The result has shape (`count`,
    input columns).
    """
    rows = rng.permutation(rows)[:_MAX_SEARCHED_ROWS]
    points = kernel.transform_inputs(dataset.sample.X[rows], np.float32)
    weights = dataset.weights[rows]
    anchors = rng.choice(len(rows), count, p=weights / weights.sum())
    neighbor_count = min(max(_MIN_NEIGHBOR_COUNT, _MIN_NEIGHBOR_PAIRS // len(rows)), len(rows))
    neighbors = rows[backends.find_nearest_neighbors(points[anchors], points, neighbor_count)]
    column_count = dataset.feature_scaler.source_columns.max() + 1
    cumulative_weights = dataset.weights[neighbors].cumsum(axis=1)
    thresholds = rng.random((column_count, count, 1)) * cumulative_weights[:, -1:]
    choices = [(cumulative_weights < threshold).sum(axis=1) for threshold in thresholds]
    return np.take_along_axis(neighbors, np.column_stack(choices), axis=1)


def mix_rows(values: np.ndarray, donors: np.ndarray, source_columns: np.ndarray) -> np.ndarray:
    """Return synthetic rows of `values`, whose columns derive from the input `source_columns`."""
    return np.take_along_axis(values, donors[:, source_columns], axis=0)


def find_copies(anonymized: AnonymizedRows, donors: np.ndarray) -> np.ndarray:
    """Return which synthetic rows equal a training row that has few duplicates, after rounding."""
    cells = anonymized.rounded_raw[:, : donors.shape[1]]
    ids = rank_rows(np.vstack([cells, np.take_along_axis(cells, donors, axis=0)]))
    training_ids, synthetic_ids = np.split(ids, [len(cells)])
    counts = np.bincount(training_ids, anonymized.counts, len(ids))[synthetic_ids]
    return (counts > 0) & (counts < MIN_ROW_COUNT)


def build_background(
    anonymized: AnonymizedRows, kernel: Kernel, rng: np.random.Generator
) -> Dataset:
    """Return synthetic rows that share the training rows' total weight. Their targets are 0.

    They are copies of training rows only if too few other combinations of values occur, as in a
    full factorial design.
    """
    dataset, encoder = anonymized.dataset, anonymized.encoder
    row_count = BACKGROUND_ROW_COUNT
    all_rows = np.arange(len(dataset.X))
    donors = draw_donors(dataset, kernel, all_rows, _CANDIDATES_PER_ROW * row_count, rng)
    donors = donors[np.argsort(find_copies(anonymized, donors), kind="stable")[:row_count]]
    # Feature effects, and `is_far` without an extrapolator, take their ranges from these rows.
    for j in np.flatnonzero(~encoder.text_mask):
        values = anonymized.rounded_raw[:, j]
        if not np.isnan(values).all():
            extreme_rows = np.nanargmin(values), np.nanargmax(values)
            donors[rng.choice(row_count, 2, replace=False), j] = extreme_rows
    raw = mix_rows(anonymized.rounded_raw, donors, encoder.raw_source_columns)
    return replace(
        dataset,
        raw_rows=raw,
        X=encoder.compute_features(raw),
        y=np.zeros((row_count, dataset.y.shape[1])),
        weights=np.full(row_count, dataset.total_weight / row_count),
        groups=None,
        folds=np.zeros(row_count, int),
        unit_ids=np.arange(row_count),
        row_indices=np.arange(row_count),
        supervised_features=np.zeros(0, int),
        fold_features=np.zeros((0, row_count, 0)),
        streamed_weight=0.0,
    )
