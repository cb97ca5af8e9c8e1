"""The covariance of a regression's predictions.

Its diagonal is the calibrated variance. The correlations are those of the members' posteriors.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vacua import backends
from vacua.ensemble.ensemble import Ensemble, Prediction
from vacua.ensemble.member import select_variance_members
from vacua.ensemble.random_intercepts import count_group_measurements
from vacua.ensemble.uncertainty import (
    MEMBER_VARIANCE_WEIGHT,
    Uncertainty,
    iterate_member_deviations,
)
from vacua.kernels.trends import Trend
from vacua.solvers.variance import MAX_COVARIANCE_ROWS

_WORKING_MATRIX_COUNT = 4  # held at a time, beside one matrix for each target


class VarianceParts(NamedTuple):
    """The variances (rows, targets) that add up to that of a new measurement.

    Attributes:
        function: That of f, as the calibration rows had it.
        added: That of f from extrapolation and missing inputs.
        noise: That of a measurement around f.
    """

    function: np.ndarray
    added: np.ndarray
    noise: np.ndarray


def decompose_variance(uncertainty: Uncertainty) -> VarianceParts:
    """Return the parts of the predictive variance in `uncertainty`, in the targets' units."""
    distribution, units = uncertainty.distribution, uncertainty.units
    residual_rms = [calibrator.residual_rms for calibrator in distribution.calibrators]
    total = (units * distribution.scale * residual_rms) ** 2
    function = total * uncertainty.epistemic_fraction
    added = units**2 * distribution.added_variance
    noise = total * (1 - uncertainty.epistemic_fraction)
    for t, calibrator in enumerate(distribution.calibrators):
        if calibrator.hurdle:
            variance = units[:, t] ** 2 * distribution.compute_relative_variance(t)
            noise[:, t] = np.maximum(variance - function[:, t] - added[:, t], 0)
    return VarianceParts(function, added, noise)


def compute_predictive_variance(uncertainty: Uncertainty, noise: bool) -> np.ndarray:
    """Return the variance (rows, targets) of new measurements or, without `noise`, of f."""
    parts = decompose_variance(uncertainty)
    variance = parts.function + parts.added
    return variance + parts.noise if noise else variance


def require_covariance_memory(ensemble: Ensemble, row_count: int) -> None:
    """Raise MemoryError unless the covariance of `row_count` rows fits in memory."""
    matrix_count = len(ensemble.dataset.target_indices) + _WORKING_MATRIX_COUNT
    conditioned_count = min(len(ensemble.dataset.X), MAX_COVARIANCE_ROWS)
    backends.require_memory(
        8.0 * row_count * (row_count * matrix_count + conditioned_count),
        f"The covariance of {row_count:,} rows",
        "Pass fewer rows at a time, or use return_std.",
    )


@backends.with_single_blas_thread
def predict_covariance(
    ensemble: Ensemble,
    raw: np.ndarray,
    prediction: Prediction,
    uncertainty: Uncertainty,
    groups: Any,
    noise: bool,
) -> np.ndarray:
    """Return the covariance (targets, rows, rows) of a prediction, in the targets' units.

    Args:
        ensemble: A fitted regression.
        raw: The parsed rows.
        prediction: What `ensemble.predict(raw, groups)` returned.
        uncertainty: What `predict_uncertainty` returned for it.
        groups: The rows' group labels, or None.
        noise: Whether it is the covariance of new measurements. Otherwise it is that of f.
    """
    row_count = len(raw)
    scaler = ensemble.dataset.target_scaler
    function_variance, _, noise_variance = decompose_variance(uncertainty)
    score_units = ensemble.compute_score_units(scaler.transform(prediction.center))
    score_units = np.broadcast_to(score_units, prediction.center.shape)
    trend_units = uncertainty.units * np.where(ensemble.is_logarithmic, 1, scaler.scale)
    X, excursions = ensemble.clip_rows(ensemble.compute_inputs(raw))
    covariances = np.zeros((len(scaler.scale), row_count, row_count))
    for members, member_deviations in iterate_member_deviations(ensemble, prediction):
        weights = np.array([member.weight for member in members])
        member_deviations = member_deviations / score_units[:, members[0].target_indices]
        deviations = member_deviations.T * np.sqrt(MEMBER_VARIANCE_WEIGHT * weights)
        members = select_variance_members(members)
        fractions = np.array([member.weight for member in members])
        fractions /= fractions.sum()
        posterior_covariance = np.zeros((row_count, row_count))
        for member, fraction in zip(members, fractions, strict=True):
            posterior_covariance += fraction * member.posterior.predict_covariance(X)

        for index, target in enumerate(members[0].target_indices):
            covariance = covariances[target]  # a view
            np.matmul(deviations[index], deviations[index].T, out=covariance)
            covariance += ensemble.interval_calibrators[target].scale.gain * posterior_covariance
            rescaling = np.sqrt(function_variance[:, target] / (covariance.diagonal() + 1e-300))
            covariance *= np.outer(rescaling, rescaling)
            for member, fraction in zip(members, fractions, strict=True):
                if trend := member.kernel.trend:
                    trend_covariance = _compute_trend_covariance(trend, X, index)
                    units = trend_units[:, target]
                    covariance += fraction * np.outer(units, units) * trend_covariance

    for excursion in excursions:
        variances = excursion.convert_variances(prediction.center, ensemble.is_logarithmic)
        stds = uncertainty.units[excursion.rows] * np.sqrt(variances)
        pairs = np.ix_(excursion.rows, excursion.rows)
        for covariance, target_stds in zip(covariances, stds.T, strict=True):
            covariance[pairs] += np.outer(target_stds, target_stds) * excursion.correlations
    if noise and groups is not None:
        _add_intercept_covariance(covariances, ensemble, groups, noise_variance)
    # Noise and missing inputs are independent between rows, so they are only on the diagonal.
    rows = np.arange(row_count)
    covariances[:, rows, rows] = compute_predictive_variance(uncertainty, noise).T
    return covariances


@backends.with_single_blas_thread
def sample_normal(covariance: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` draws, as (rows, count), from the centered normal with this `covariance`."""
    deviations = np.sqrt(covariance.diagonal())
    standard_draws = rng.standard_normal((len(covariance), count))
    correlation = covariance / (np.outer(deviations, deviations) + 1e-300)
    try:
        root = np.linalg.cholesky(correlation + 1e-10 * np.eye(len(deviations)))
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    return deviations[:, None] * (root @ standard_draws)


def _compute_trend_covariance(trend: Trend, X: np.ndarray, target: int) -> np.ndarray:
    """Return the covariance of a random walk and of an uncertain slope, beyond the time range."""
    covariance = np.zeros((len(X), len(X)))
    for index, column in enumerate(trend.columns):
        first, last = trend.bounds[index]
        for distance in (first - X[:, column], X[:, column] - last):
            horizon = (2 * distance / (last - first)).clip(0, 1e50)
            if horizon.any():
                drift_variance = trend.drift_variances[index, target]
                covariance += drift_variance * np.minimum.outer(horizon, horizon)
                covariance += np.outer(trend.slope_variances[index, target] * horizon, horizon)
    return covariance


def _add_intercept_covariance(
    covariances: np.ndarray, ensemble: Ensemble, groups: Any, noise_variance: np.ndarray
) -> None:
    """Add the posterior variance of a group's intercept to each pair of rows in that group."""
    intercepts = ensemble.random_intercepts
    assert intercepts
    ratios = intercepts.variance_ratios
    label_indices = intercepts.find_label_indices(groups, len(noise_variance))
    sizes = count_group_measurements(ensemble.dataset, len(intercepts.means))[label_indices]
    posterior_ratios = ratios / (1 + sizes * ratios)
    deviations = np.sqrt(noise_variance * posterior_ratios / (1 + posterior_ratios))
    group_ids = pd.factorize(pd.Series(np.asarray(groups)))[0]
    is_same_group = (group_ids[:, None] == group_ids) & (group_ids >= 0)
    for covariance, deviation in zip(covariances, deviations.T, strict=True):
        covariance += np.where(is_same_group, np.outer(deviation, deviation), 0)
