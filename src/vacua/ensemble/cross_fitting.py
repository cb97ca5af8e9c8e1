"""Test predictions from an ensemble's own out-of-fold table.

The members have not seen their held-out rows, but the stacking weights and the calibration have.
Those are therefore fitted again, without each fold of the measurements in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vacua import backends
from vacua.calibration.adjustment import OutputAdjustment
from vacua.calibration.distribution import PredictiveDistribution
from vacua.ensemble.calibrating import build_held_out_features, fit_calibrators
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.out_of_fold import OutOfFoldPredictions
from vacua.preprocessing.duplicates import rank_rows
from vacua.preprocessing.splits import FOLD_COUNT, assign_folds

NO_FOLD = -1


@dataclass(frozen=True)
class CrossFittedRows:
    """Out-of-fold predictions for n of the input rows that an ensemble was fitted on.

    Attributes:
        row_indices: The predicted input rows, of shape (n,).
        predictions: Their targets or probabilities, of shape (n, outputs).
        intervals: For targets, their intervals as from `predict_cross_fitted`.
        fold_indices: The fold of every input row, or `NO_FOLD` if it is unknown.
        unit_ids: An id for every input row, shared by duplicates.
        held_out_fold_count: The number of folds that some member holds out.
        outlier_indices: The input rows that the fit excluded as outliers.
    """

    row_indices: np.ndarray
    predictions: np.ndarray
    intervals: np.ndarray | None
    fold_indices: np.ndarray
    unit_ids: np.ndarray
    held_out_fold_count: int
    outlier_indices: np.ndarray


def cross_fit_input_rows(
    ensemble: Ensemble, y: np.ndarray, levels: Sequence[float], min_unit_count: int
) -> CrossFittedRows | None:
    """Return the cross-fitted predictions of a freshly fitted ensemble, by input row.

    Args:
        ensemble: An ensemble whose input rows all had weight 1.
        y: The input rows' targets, or an indicator for each class, as (rows, outputs).
        levels: The coverages of the prediction intervals.
        min_unit_count: The least number of distinct held-out rows that is of use.

    Returns:
        The predictions, or None unless one out-of-fold table covers all targets and enough rows.
    """
    if len(ensemble.out_of_fold) != 1:
        return None
    (table,) = ensemble.out_of_fold
    dataset = table.dataset
    measured_rows = table.measurements.row_indices
    if len(np.unique(dataset.unit_ids[measured_rows])) < min_unit_count:
        return None
    # Of two classes, the dataset stores only the second.
    row_indices, measurement_indices = match_input_rows(table, y[:, -len(dataset.target_indices) :])
    predictions, intervals = predict_cross_fitted(table, ensemble.output_adjustment, levels)

    unit_ids = np.arange(len(y)) + len(dataset.X)
    if dataset.has_replicates:
        # Replicates are spread over the folds, so a row's fold is known only if it was measured.
        fold_indices = np.full(len(y), NO_FOLD)
    else:
        fold_indices = dataset.folds[dataset.row_indices]
        is_stored = dataset.row_indices >= 0
        unit_ids = np.where(is_stored, dataset.unit_ids[dataset.row_indices], unit_ids)
    fold_indices[row_indices] = dataset.folds[measured_rows[measurement_indices]]
    return CrossFittedRows(
        row_indices=row_indices,
        predictions=predictions[measurement_indices],
        intervals=None if intervals is None else intervals[measurement_indices],
        fold_indices=fold_indices,
        unit_ids=unit_ids,
        held_out_fold_count=dataset.held_out_fold_count,
        outlier_indices=ensemble.output_adjustment.outlier_rows,
    )


@backends.with_single_blas_thread
def predict_cross_fitted(
    table: OutOfFoldPredictions, adjustment: OutputAdjustment, levels: Sequence[float]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return predictions for the measurements of `table` that depend on none of their targets.

    Args:
        table: The ensemble's out-of-fold predictions.
        adjustment: The ensemble's bounds.
        levels: The coverages of the prediction intervals.

    Returns:
        The probabilities or the targets, as (measurements, outputs). For targets, also the
        intervals as (measurements, targets, levels, 2), NaN where there are no local statistics.
    """
    dataset, measurements = table.dataset, table.measurements
    rows = measurements.row_indices
    unit_ids = rank_rows(rows if dataset.has_replicates else dataset.unit_ids[rows])
    folds = assign_folds(unit_ids, measurements.y, FOLD_COUNT, np.random.default_rng(0))
    intervals = np.full((*measurements.y.shape, len(levels), 2), np.nan)
    predictions = []
    for fold in np.unique(folds):
        held_out = table.select_measurements(folds == fold)
        others = table.select_measurements(folds != fold)
        scores = held_out.combine_families(others.stacking.weights)
        centers = dataset.target_scaler.inverse_transform(scores)
        calibrators = fit_calibrators(others)
        if calibrators.probabilities:
            predictions.append(calibrators.probabilities(centers))
            continue
        predictions.append(adjustment(centers))
        features = build_held_out_features(held_out, scores)
        scales = [
            calibrator.scale(features[t]) for t, calibrator in enumerate(calibrators.intervals)
        ]
        scale = np.column_stack(scales) * (
            1 if table.is_logarithmic else dataset.target_scaler.scale
        )
        count = len(scale)
        distribution = PredictiveDistribution(
            calibrators=calibrators.intervals,
            adjustment=adjustment,
            center=centers[:count],
            scale=scale,
            added_variance=np.zeros_like(scale),
            exposures=np.ones(count),
        )
        intervals[np.flatnonzero(folds == fold)[:count]] = distribution.compute_intervals(levels)
    values = np.vstack(predictions)[np.argsort(np.argsort(folds, kind="stable"))]
    return values, intervals if table.local_statistics else None


def match_input_rows(table: OutOfFoldPredictions, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the input rows that `table` has a measurement of, and those measurements' indices.

    `y` holds the input rows' encoded targets, and each row had weight 1. Where there are
    replicates, equal rows are spread over the folds, and are matched in any order.
    """
    dataset, measurements = table.dataset, table.measurements
    input_rows = np.flatnonzero(dataset.row_indices >= 0)
    repeat_counts = np.maximum(np.round(measurements.weights * dataset.unit_weight).astype(int), 1)
    repeated = np.repeat(np.arange(len(repeat_counts)), repeat_counts)

    rows = np.append(dataset.row_indices[input_rows], measurements.row_indices[repeated])
    targets = np.vstack([dataset.target_scaler.transform(y[input_rows]), measurements.y[repeated]])
    ids = rank_rows(dataset.unit_ids[rows] if dataset.has_replicates else rows, targets)
    input_ids, measurement_ids = np.split(ids, [len(input_rows)])
    input_keys = input_ids * len(ids) + _count_earlier_occurrences(input_ids)
    measurement_keys = measurement_ids * len(ids) + _count_earlier_occurrences(measurement_ids)
    _, matched_inputs, matched_measurements = np.intersect1d(
        input_keys, measurement_keys, assume_unique=True, return_indices=True
    )
    return input_rows[matched_inputs], repeated[matched_measurements]


def _count_earlier_occurrences(values: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    return np.argsort(order) - values[order].searchsorted(values)
