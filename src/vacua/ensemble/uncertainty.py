"""The predictive distribution of a regression ensemble."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vacua import backends
from vacua.calibration.distribution import PredictiveDistribution
from vacua.calibration.residual_scale import ScaleFeatures
from vacua.ensemble.calibrating import build_scale_features
from vacua.ensemble.ensemble import MIN_UNIT, Ensemble, Prediction
from vacua.ensemble.member import Member, average_local_statistics, select_variance_members

# The fraction of the variance between members that is added to the calibrated variance. Held-out
# residuals are those of single members, so they contain the rest.
MEMBER_VARIANCE_WEIGHT = 0.25


class Uncertainty(NamedTuple):
    """The uncertainty of a regression, at some rows.

    Attributes:
        distribution: That of new measurements.
        units: The change in the mean for a unit of the distribution's residuals, (rows, targets).
        epistemic_fraction: The fraction of a residual's squared scale that is not noise.
        is_far: Whether each row is out of distribution, of shape (rows,).
    """

    distribution: PredictiveDistribution
    units: np.ndarray
    epistemic_fraction: np.ndarray
    is_far: np.ndarray


@backends.with_single_blas_thread
def predict_uncertainty(
    ensemble: Ensemble,
    raw: np.ndarray,
    prediction: Prediction,
    groups: Any,
    exposures: np.ndarray | None = None,
) -> Uncertainty:
    """Return the uncertainty of a regression's `prediction` for `raw` rows in `groups`.

    Each row's targets are totals over its entry in `exposures`, if those are given.
    """
    X, excursions = ensemble.clip_rows(ensemble.compute_inputs(raw))
    scaler = ensemble.dataset.target_scaler
    intercepts, variance_fractions = ensemble.get_intercepts(groups, len(raw))
    scores = scaler.transform(prediction.center)
    mean_units = ensemble.compute_score_units(scores) * scaler.scale
    scores = _remove_intercepts(ensemble, scores, intercepts)
    score_units = np.broadcast_to(ensemble.compute_score_units(scores), scores.shape)

    calibrated, epistemic, between_members, added = np.zeros((4, *scores.shape))
    posterior_variances = []
    for members, deviations in iterate_member_deviations(ensemble, prediction):
        targets = members[0].target_indices
        spread = np.tensordot([member.weight for member in members], deviations**2, 1)
        between_members[:, targets] = MEMBER_VARIANCE_WEIGHT * spread / score_units[:, targets] ** 2
        members = select_variance_members(members)
        added[:, targets] = _average_trend_variances(members, X)
        features = _build_scale_features(ensemble, members, X, scores[:, targets], exposures)
        posterior_variances.append(features[0].variance)
        for target, target_features in zip(targets, features, strict=True):
            scale = ensemble.interval_calibrators[target].scale
            calibrated[:, target] = scale(target_features) ** 2
            fraction = scale.compute_epistemic_fraction(target_features)
            epistemic[:, target] = calibrated[:, target] * fraction

    novelty = ensemble.marginalizer.compute_novelty(raw)
    for rows, draws in ensemble.evaluate_draws(raw, novelty > 0):
        changes = (draws - scores[rows]) / score_units[rows]
        added[rows] += novelty[rows].max(axis=1, keepdims=True) * (changes**2).mean(axis=0)

    total = calibrated * variance_fractions + between_members
    residual_scales = np.where(ensemble.is_logarithmic, 1, scaler.scale)
    added *= residual_scales**2
    for excursion in excursions:
        variances = excursion.convert_variances(prediction.center, ensemble.is_logarithmic)
        added[excursion.rows] += variances
    distribution = PredictiveDistribution(
        calibrators=ensemble.interval_calibrators,
        adjustment=ensemble.output_adjustment,
        center=prediction.center,
        scale=np.sqrt(total) * residual_scales,
        added_variance=added,
        exposures=np.ones(len(raw)) if exposures is None else exposures,
    )
    return Uncertainty(
        distribution=distribution,
        units=distribution.exposures[:, None] * mean_units / residual_scales,
        epistemic_fraction=np.minimum((epistemic + between_members) / total, 1),
        is_far=ensemble.is_far(X, posterior_variances),
    )


def iterate_member_deviations(
    ensemble: Ensemble, prediction: Prediction
) -> Iterator[tuple[list[Member], np.ndarray]]:
    """Yield each target group's members, and their scores in `prediction` minus their mean.

    The mean is weighted, and the deviations have shape (members, rows, the group's targets).
    """
    member_means = iter(prediction.member_means)
    for members in ensemble.target_groups:
        means = np.array([next(member_means) for _ in members])
        weights = [member.weight for member in members]
        yield members, means - np.average(means, axis=0, weights=weights)


def _remove_intercepts(
    ensemble: Ensemble, scores: np.ndarray, intercepts: np.ndarray
) -> np.ndarray:
    divisors = np.where(ensemble.is_logarithmic, np.maximum(1 + intercepts, MIN_UNIT), 1)
    return scores - intercepts * ensemble.compute_score_units(scores) / divisors


def _build_scale_features(
    ensemble: Ensemble,
    members: list[Member],
    X: np.ndarray,
    scores: np.ndarray,
    exposures: np.ndarray | None,
) -> list[ScaleFeatures]:
    """Return the features of the `members`' targets, whose predictions at `X` are `scores`."""
    precisions = np.ones(len(X))
    log_exposures = np.zeros(len(X))
    if exposures is not None:
        precisions = np.maximum(exposures / ensemble.dataset.unit_weight, MIN_UNIT)
        log_exposures = np.log(precisions * ensemble.dataset.unit_weight)
    is_logarithmic = ensemble.is_logarithmic[members[0].target_indices[0]]
    return build_scale_features(
        dataset=members[0].dataset if is_logarithmic else ensemble.dataset,
        X=X,
        scores=scores,
        statistics=average_local_statistics(members, X),
        precisions=precisions,
        log_exposures=log_exposures if is_logarithmic else None,
    )


def _average_trend_variances(members: Sequence[Member], X: np.ndarray) -> np.ndarray:
    variances = np.zeros((len(X), len(members[0].target_indices)))
    for member in members:
        if trend := member.kernel.trend:
            variances += member.weight * trend.compute_variance(X)
    return variances / sum(member.weight for member in members)
