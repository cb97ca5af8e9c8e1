"""Values and rows that describe a training table without disclosing any one row's cells."""

import numpy as np
from scipy import spatial, stats

from vacua.ensemble.ensemble import Ensemble
from vacua.explain.context import ExplainerContext
from vacua.preprocessing.columns import UNSEEN_CODE

MIN_DISCLOSED_ROWS = 5  # that share a value, for it to be shown exactly
_ROUNDING_ROW_FRACTION = 0.01  # on each side of a value; their range sets its precision
_MAX_PROFILES = 300
_MAX_NEIGHBOR_POOL_ROWS = 3000
_MAX_DISTANCE_COLUMNS = 10
_PROFILE_ROW_COUNT = 11


def generalize_values(ensemble: Ensemble, column_index: int, values: np.ndarray) -> np.ndarray:
    """Return raw `values` of an input column, changed where few training rows share them.

    A rare category becomes an unseen one. A rare number or date is rounded to the largest power of
    ten that fits in the range of the training values near it.
    """
    dataset = ensemble.dataset
    cells = np.sort(dataset.raw_rows[dataset.row_indices[dataset.row_indices >= 0], column_index])
    cells = cells[~np.isnan(cells)]
    starts = cells.searchsorted(values)
    row_counts = cells.searchsorted(values, side="right") - starts
    is_rare = (row_counts < MIN_DISCLOSED_ROWS) & ~np.isnan(values)
    if ensemble.encoder.columns[column_index].kind == "text":
        return np.where(is_rare, UNSEEN_CODE, values)

    radius = max(MIN_DISCLOSED_ROWS - 1, int(_ROUNDING_ROW_FRACTION * len(cells)))
    generalized = values.copy()
    for i in np.flatnonzero(is_rare):
        width = np.ptp(cells[max(starts[i] - radius, 0) : starts[i] + radius + 1])
        generalized[i] = round(values[i], -int(np.floor(np.log10(width or 1))))
    return generalized


def build_typical_rows(context: ExplainerContext) -> np.ndarray:
    """Return raw rows that each have the medians and the modes of some similar training rows."""
    ensemble = context.ensemble
    pool = context.sample_row_indices(_MAX_NEIGHBOR_POOL_ROWS)
    targets = np.nan_to_num(ensemble.dataset.sample.y[pool])
    coordinates = np.column_stack(
        [
            stats.rankdata(context.compute_ordinal_values(pool, j, targets))
            * context.importances[j] ** 0.5
            for j in context.find_important_columns(_MAX_DISTANCE_COLUMNS)
        ]
    )
    anchors = np.random.default_rng(0).permutation(coordinates)[:_MAX_PROFILES]
    distances = spatial.distance.cdist(anchors, coordinates)
    neighbor_indices = pool[distances.argsort(axis=1)[:, :_PROFILE_ROW_COUNT]]

    columns = []
    for j, column in enumerate(ensemble.encoder.columns):
        cells = np.sort(context.raw_rows[neighbor_indices, j], axis=1)  # NaN is sorted last
        if column.kind == "text":
            typical_cells = stats.mode(cells, axis=1).mode
        else:
            observed_counts = np.count_nonzero(~np.isnan(cells), axis=1)
            medians = cells[np.arange(len(cells)), observed_counts // 2]
            typical_cells = np.where(2 * observed_counts > cells.shape[1], medians, np.nan)
        columns.append(generalize_values(ensemble, j, typical_cells))
    return ensemble.encoder.append_derived_columns(np.column_stack(columns))
