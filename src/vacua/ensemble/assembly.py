"""From members and their out-of-fold predictions to a stacked and calibrated ensemble."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vacua import backends
from vacua.calibration.adjustment import OutputAdjustment
from vacua.ensemble.calibrating import fit_calibrators
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.member import FoldResult, Member, select_variance_members
from vacua.ensemble.out_of_fold import OutOfFoldPredictions
from vacua.ensemble.random_intercepts import RandomIntercepts
from vacua.preprocessing.columns import Column
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.missing_values import MissingValueMarginalizer
from vacua.preprocessing.shrinkage import estimate_variance_components
from vacua.solvers.variance import LocalStatistics

_MAX_INTERVAL_CALIBRATION_ROWS = 3000
_MAX_VARIANCE_QUANTILE_ROWS = 500  # where the variances serve only `is_far`
_TYPICAL_VARIANCE_QUANTILE = 0.995


@backends.with_single_blas_thread
def stack_and_calibrate(
    encoder: Encoder,
    marginalizer: MissingValueMarginalizer,
    fold_results: Sequence[FoldResult],
    measurements: Measurements,
    single_member: Member | None = None,
    group_labels: Column | None = None,
) -> Ensemble:
    """Return the ensemble for one group of targets.

    Args:
        encoder: The fitted encoder.
        marginalizer: The distribution of missing inputs.
        fold_results: The members, each with its predictions for its held-out fold.
        measurements: The measurements in those folds.
        single_member: The only member to use, which the others then merely validate.
        group_labels: The labels of the dataset's groups, for the random intercepts.
    """
    table = collect_predictions(fold_results, measurements, is_stacked=single_member is None)
    weighted_results = _apply_stacking_weights(fold_results, table)
    members = [result.member for result in weighted_results]
    variance_members = select_variance_members(members)
    variance_results = [
        result
        for result in weighted_results
        if result.member.likelihood.name == variance_members[0].likelihood.name
    ]
    rows = table.measurements.row_indices
    if table.predicts_probabilities:
        statistics = _average_local_statistics(variance_results, rows[:_MAX_VARIANCE_QUANTILE_ROWS])
    else:
        rows = rows[:_MAX_INTERVAL_CALIBRATION_ROWS]
        statistics = _average_local_statistics(variance_results, rows)
        table = replace(
            table,
            local_statistics=statistics,
            noise_variance=_estimate_noise_variance(variance_members),
            is_logarithmic=variance_members[0].likelihood.has_log_link,
        )
    calibrators = fit_calibrators(table)
    ensemble = Ensemble(
        encoder=encoder,
        dataset=table.dataset,
        members=[single_member] if single_member else members,
        held_out_mse=table.compute_mean_loss(),
        significance=table.stacking.significance,
        max_typical_variance=float(np.quantile(statistics.variance, _TYPICAL_VARIANCE_QUANTILE)),
        interval_calibrators=calibrators.intervals,
        probability_calibrator=calibrators.probabilities,
        marginalizer=marginalizer,
        random_intercepts=None,
        output_adjustment=OutputAdjustment.create_identity(table.dataset.y.shape[1]),
        out_of_fold=(table,),
    )
    if group_labels is None:
        return ensemble
    return replace(ensemble, random_intercepts=_fit_intercepts(ensemble, table, group_labels))


def join_target_groups(ensembles: Sequence[Ensemble], dataset: Dataset) -> Ensemble:
    """Return one ensemble for all targets of `dataset`, from the `ensembles` of their groups."""
    if len(ensembles) == 1:
        return ensembles[0]
    order = np.argsort(np.concatenate([part.dataset.target_indices for part in ensembles]))
    calibrators = [calibrator for part in ensembles for calibrator in part.interval_calibrators]
    intercepts = [part.random_intercepts for part in ensembles if part.random_intercepts]
    return replace(
        ensembles[0],
        dataset=dataset,
        members=[member for part in ensembles for member in part.members],
        held_out_mse=float(np.mean([part.held_out_mse for part in ensembles])),
        significance=max(part.significance for part in ensembles),
        max_typical_variance=float(np.mean([part.max_typical_variance for part in ensembles])),
        interval_calibrators=[calibrators[index] for index in order],
        random_intercepts=RandomIntercepts.concatenate(intercepts, order) if intercepts else None,
        output_adjustment=OutputAdjustment.create_identity(len(order)),
        out_of_fold=tuple(table for part in ensembles for table in part.out_of_fold),
    )


def _list_families(fold_results: Sequence[FoldResult]) -> list[tuple[str, str]]:
    return list(dict.fromkeys(result.member.candidate for result in fold_results))


def collect_predictions(
    fold_results: Sequence[FoldResult], measurements: Measurements, is_stacked: bool
) -> OutOfFoldPredictions:
    """Return the table of the measurements whose fold has a member."""
    first_member = fold_results[0].member
    families = _list_families(fold_results)
    likelihoods = {result.member.candidate: result.member.likelihood for result in fold_results}
    scores = np.full((len(families), *first_member.dataset.y.shape), np.nan)
    for result in fold_results:
        scores[families.index(result.member.candidate), result.held_out_rows] = result.scores
    measurements = measurements[~np.isnan(scores[0, measurements.row_indices, 0])]
    return OutOfFoldPredictions(
        dataset=first_member.dataset,
        likelihoods=tuple(likelihoods.values()),
        measurements=measurements,
        predictions=scores[:, measurements.row_indices],
        is_stacked=is_stacked,
    )


def _apply_stacking_weights(
    fold_results: Sequence[FoldResult], table: OutOfFoldPredictions
) -> list[FoldResult]:
    """Return the members that have a positive weight or, if none has, a constant one."""
    families = _list_families(fold_results)
    fold_count = len(fold_results) // len(families)
    weights = dict(zip(families, table.stacking.weights / fold_count, strict=True))
    weighted_results = [
        result._replace(member=replace(result.member, weight=weights[result.member.candidate]))
        for result in fold_results
        if weights[result.member.candidate]
    ]
    if weighted_results:
        return weighted_results
    solver_name = fold_results[0].member.solver
    constant = Member.create_constant(table.dataset, table.likelihoods[0], solver_name)
    rows = np.unique(table.measurements.row_indices)
    return [FoldResult(constant, rows, np.zeros_like(table.dataset.y[rows]))]


def _average_local_statistics(
    fold_results: Sequence[FoldResult], rows: np.ndarray
) -> LocalStatistics:
    """Return the statistics at `rows`, each averaged over the members that held it out."""
    row_count, target_count = fold_results[0].member.dataset.y.shape

    def predict_statistics(result: FoldResult) -> tuple[np.ndarray, LocalStatistics]:
        is_held_out = np.isin(rows, result.held_out_rows)
        training_rows = np.delete(np.arange(row_count), result.held_out_rows)
        if not len(training_rows):
            training_rows = result.held_out_rows
        posterior = result.member.posterior
        return is_held_out, posterior.predict_held_out_statistics(training_rows, rows[is_held_out])

    total_weights = np.zeros(len(rows))
    variance = np.zeros(len(rows))
    mean = np.zeros((len(rows), target_count))
    deviation = np.zeros((len(rows), target_count))
    predicted = backends.map_tasks(predict_statistics, fold_results)
    for result, (is_held_out, statistics) in zip(fold_results, predicted, strict=True):
        weight = result.member.weight
        total_weights[is_held_out] += weight
        variance[is_held_out] += weight * statistics.variance
        mean[is_held_out] += weight * statistics.mean
        deviation[is_held_out] += weight * statistics.deviation
    return LocalStatistics(
        variance=variance / total_weights,
        mean=mean / total_weights[:, None],
        deviation=deviation / total_weights[:, None],
    )


def _estimate_noise_variance(members: Sequence[Member]) -> float:
    """Return the members' mean estimate of the variance of one new measurement around f."""
    dataset = members[0].dataset
    measurement_weight = np.array(dataset.unit_weight / dataset.typical_weight)
    variances = []
    for member in members:
        ridge = member.hyperparameters.compute_ridge(measurement_weight)
        variances.append(member.posterior.variance_scale * (ridge + member.kernel.group_weight))
    return float(np.average(variances, weights=[member.weight for member in members]))


def _fit_intercepts(
    ensemble: Ensemble, table: OutOfFoldPredictions, labels: Column
) -> RandomIntercepts:
    """Fit the intercepts to training residuals, with variances from the out-of-fold ones."""
    dataset, measurements = table.dataset, table.measurements
    assert dataset.groups is not None
    groups = dataset.groups[measurements.row_indices]
    held_out_residuals = (measurements.y - table.scores) / ensemble.compute_score_units(
        table.scores
    )
    variances = [
        estimate_variance_components(groups, residuals, measurements.weights)
        for residuals in held_out_residuals.T
    ]
    training_residuals = ensemble.compute_training_residuals()
    return RandomIntercepts.fit(labels, dataset, training_residuals, np.array(variances))
