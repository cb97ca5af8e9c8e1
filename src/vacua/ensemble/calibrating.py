"""Fitting the calibrators of intervals or probabilities to out-of-fold predictions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vacua.calibration.distribution import compute_log_mean
from vacua.calibration.hurdle import Hurdle
from vacua.calibration.intervals import IntervalCalibrator
from vacua.calibration.probabilities import ProbabilityCalibrator
from vacua.calibration.residual_scale import ScaleFeatures
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.out_of_fold import OutOfFoldPredictions
from vacua.preprocessing.splits import assign_random_folds
from vacua.solvers.variance import LocalStatistics

_CALIBRATION_FOLD_COUNT = 3
_ROUNDING = 1e-13  # of a standardized 0, relative to the mean target


class Calibrators(NamedTuple):
    """A calibrator of `probabilities`, or else one of `intervals` for each target."""

    intervals: list[IntervalCalibrator]
    probabilities: ProbabilityCalibrator | None


def fit_calibrators(table: OutOfFoldPredictions) -> Calibrators:
    """Return the calibrators that suit the targets, fitted to the stacked scores of `table`."""
    if not table.predicts_probabilities:
        return Calibrators(_fit_interval_calibrators(table), None)
    scaler = table.dataset.target_scaler
    calibrator = ProbabilityCalibrator.fit(
        scores=scaler.inverse_transform(table.scores),
        y=scaler.inverse_transform(table.measurements.y),
        weights=table.effective_weights,
        y_mean=scaler.center,
    )
    return Calibrators([], calibrator)


def build_held_out_features(table: OutOfFoldPredictions, scores: np.ndarray) -> list[ScaleFeatures]:
    """Return each target's features for `scores`, where `table` has local statistics."""
    assert table.local_statistics
    measurements = table.measurements[: len(table.local_statistics.variance)]
    return build_scale_features(
        dataset=table.dataset,
        X=table.dataset.sample.X[measurements.row_indices],
        scores=scores[: len(measurements.y)],
        statistics=table.local_statistics,
        precisions=measurements.weights,
        log_exposures=np.log(measurements.exposures) if table.is_logarithmic else None,
    )


def build_scale_features(
    dataset: Dataset,
    X: np.ndarray,
    scores: np.ndarray,
    statistics: LocalStatistics,
    precisions: np.ndarray,
    log_exposures: np.ndarray | None,
) -> list[ScaleFeatures]:
    """Return each target's features for the residual scale.

    Args:
        dataset: The rows of the targets.
        X: Kernel inputs.
        scores: The predictions there, of shape (rows, targets).
        statistics: The local statistics there.
        precisions: Each row's weight, relative to a typical measurement.
        log_exposures: Each row's log exposure if the features are of the targets' logarithms, and
            otherwise None.
    """
    neighbor_means = statistics.mean
    if log_exposures is not None:
        means = dataset.target_scaler.inverse_transform(scores)
        scores = compute_log_mean(means) + log_exposures[:, None]
        neighbor_means = neighbor_means + log_exposures[:, None]
    X = dataset.expand_frequent_categories(X)
    return [
        ScaleFeatures(
            X=X,
            prediction=scores[:, target],
            variance=statistics.variance,
            neighbor_mean=neighbor_means[:, target],
            neighbor_std=statistics.deviation[:, target],
            precision=precisions,
        )
        for target in range(scores.shape[1])
    ]


def _fit_interval_calibrators(table: OutOfFoldPredictions) -> list[IntervalCalibrator]:
    dataset, measurements, scores = table.dataset, table.measurements, table.scores
    features = build_held_out_features(table, scores)
    count = len(features[0].X)
    unit_ids = dataset.unit_ids[measurements.row_indices[:count]]
    folds = assign_random_folds(unit_ids, _CALIBRATION_FOLD_COUNT, np.random.default_rng(0))
    if table.is_logarithmic:
        return [_fit_logarithmic_calibrator(table, features[0], folds)]

    residuals = (measurements.y - scores)[:count]
    if len(dataset.X) == 1 and measurements.weights.sum() < 2:
        # One measurement says nothing of the noise, which is taken to be as large as itself.
        residuals = np.maximum(np.abs(dataset.target_scaler.center), 1)[None]
    weights = table.effective_weights[:count]
    return [
        IntervalCalibrator.fit(features[t], residuals[:, t], weights, folds, table.noise_variance)
        for t in range(len(features))
    ]


def _fit_logarithmic_calibrator(
    table: OutOfFoldPredictions, features: ScaleFeatures, folds: np.ndarray
) -> IntervalCalibrator:
    """Calibrate the one target's zeros by a hurdle, and its positive values by their logarithms."""
    scaler, exposures = table.dataset.target_scaler, table.measurements.exposures
    rates = scaler.inverse_transform(table.measurements.y)[:, 0]
    totals = np.where(rates > _ROUNDING * scaler.center[0], rates, 0) * exposures
    log_means = compute_log_mean(scaler.inverse_transform(table.scores)[:, 0] * exposures)
    weights = table.effective_weights
    counts = weights / exposures
    hurdle = Hurdle.fit(log_means, totals, counts * (weights.sum() / counts.sum()))

    positive_log_means = log_means - np.log(hurdle.compute_positive_probability(log_means))
    rows = np.flatnonzero(totals[: len(folds)])
    positive_totals = totals[rows]
    if hurdle.is_count:
        # Nearly all rare counts are 1, so their scale would be 0. Quantiles are rounded again.
        positive_totals = positive_totals + np.random.default_rng(0).uniform(-0.5, 0.5, len(rows))
    residuals = np.log(positive_totals) - positive_log_means[rows]
    if not len(rows):  # no positive target was held out, so its spread is unknown
        rows, residuals = np.zeros(1, int), np.ones(1)
    calibrator = IntervalCalibrator.fit(
        features.select_rows(rows), residuals, weights[rows], folds[rows], np.mean(residuals**2)
    )
    return replace(calibrator, hurdle=hurdle)
