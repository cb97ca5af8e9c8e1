"""The calibration of a student, on the held-out predictions of its folds' students."""

from dataclasses import replace

import numpy as np

from vacua import backends
from vacua.calibration.distribution import compute_log_mean
from vacua.calibration.intervals import IntervalCalibrator
from vacua.calibration.probabilities import expand_binary_scores
from vacua.ensemble.calibrating import fit_calibrators
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.member import Member
from vacua.ensemble.out_of_fold import OutOfFoldPredictions
from vacua.ensemble.relearning import FittedTargets
from vacua.export.anonymization import AnonymizedRows
from vacua.export.students import Student
from vacua.solvers.variance import LocalStatistics

MAX_CALIBRATION_ROWS = 3000
_MAX_MEASUREMENTS = 100_000
_TYPICAL_VARIANCE_QUANTILE = 0.995
_MAX_QUANTILE_COUNT = 200


def list_measurements(
    ensemble: Ensemble, targets: FittedTargets, rng: np.random.Generator
) -> Measurements:
    """Return the input rows that took part in the fit, in random order."""
    dataset = ensemble.dataset
    weights = (
        targets.weights if targets.precisions is None else targets.weights * targets.precisions
    )
    if ensemble.probability_calibrator:
        weights = weights / (expand_binary_scores(targets.y) @ ensemble.class_factors)
    indices = rng.permutation(np.flatnonzero(targets.row_indices >= 0))[:_MAX_MEASUREMENTS]
    return Measurements(
        row_indices=targets.row_indices[indices],
        y=dataset.target_scaler.transform(targets.y[indices]),
        weights=weights[indices] / dataset.unit_weight,
        exposures=np.ones(len(indices))
        if targets.exposures is None
        else targets.exposures[indices],
    )


def calibrate_student(
    shared: Ensemble,
    member: Member,
    student: Student,
    anonymized: AnonymizedRows,
    variances: np.ndarray,
) -> Ensemble:
    """Return the ensemble of the one `member`, which is `student`, with the rest of `shared`.

    `variances` are the member's posterior variances at the student's first measurements.
    """
    template = student.distillation.template
    has_targets = ~np.isnan(anonymized.dataset.y[:, template.target_indices[0]])
    dataset = replace(template.dataset, X=anonymized.features[has_targets])
    measurements, scores = student.measurements, student.held_out_scores
    X = dataset.sample.X[measurements.row_indices[: len(variances)]]

    # With these statistics the scale ignores the neighbors, whose targets may be synthetic.
    is_logarithmic = member.likelihood.has_log_link
    means = scores[: len(X)]
    if is_logarithmic:
        means = compute_log_mean(dataset.target_scaler.inverse_transform(means))
    residual_variance = np.average(
        (measurements.y - scores) ** 2, axis=0, weights=measurements.weights
    )
    table = OutOfFoldPredictions(
        dataset=dataset,
        likelihoods=(member.likelihood,),
        measurements=measurements,
        predictions=scores[None],
        is_stacked=False,
        local_statistics=LocalStatistics(variances, means, np.zeros(means.shape)),
        noise_variance=float(residual_variance.mean()),
        is_logarithmic=is_logarithmic,
    )
    with backends.limit_blas_threads():
        intervals, probabilities = fit_calibrators(table)
    scale_dataset = member.dataset if is_logarithmic else shared.dataset  # as in `Ensemble`
    if probabilities:
        probabilities = replace(probabilities, class_factors=shared.class_factors)
    return replace(
        shared,
        dataset=member.dataset,
        members=[member],
        held_out_mse=table.compute_mean_loss(),
        max_typical_variance=float(np.quantile(variances, _TYPICAL_VARIANCE_QUANTILE)),
        interval_calibrators=[
            _thin_quantiles(_reindex_columns(calibrator, dataset, scale_dataset, X))
            for calibrator in intervals
        ],
        probability_calibrator=probabilities,
    )


def _reindex_columns(
    calibrator: IntervalCalibrator, old: Dataset, new: Dataset, X: np.ndarray
) -> IntervalCalibrator:
    """Return `calibrator` for the frequent categories of `new`, by their indicators at `X`."""
    old_columns = old.expand_frequent_categories(X)[:, calibrator.scale.columns]
    matches = (old_columns[:, :, None] == new.expand_frequent_categories(X)[:, None]).all(axis=0)
    scale = calibrator.scale.reindex_columns(matches.argmax(axis=1), matches.any(axis=1))
    return replace(calibrator, scale=scale)


def _thin_quantiles(calibrator: IntervalCalibrator) -> IntervalCalibrator:
    """Return `calibrator` with quantiles between the residuals, in place of each one."""
    first, last = calibrator.probabilities[[0, -1]]
    angles = np.linspace(0, np.pi, _MAX_QUANTILE_COUNT + 2)[1:-1]  # denser in the tails
    probabilities = first + (last - first) * (1 - np.cos(angles)) / 2
    quantiles = calibrator.compute_quantiles(probabilities)
    return replace(calibrator, probabilities=probabilities, quantiles=quantiles)
