"""The correction of a series' forecast by the errors that it makes on held-out outer bins."""

from typing import NamedTuple

import numpy as np

from vacua.extrapolation.series import SeriesModel

# Lengths are fractions of the range.
MAX_TREND_HORIZON = 1.0  # beyond which no held-out row could confirm that a trend continues
_MAX_HELD_OUT_HORIZON = 0.25
_ORIGIN_DECAY_LENGTH = 0.1  # of the weight of forecasts that start farther from the end
_MAX_TREND_FACTOR = 1.5
# The squared ratios of an estimate to its standard error, at which half of it is applied:
_LEVEL_CHI_SQUARE = 4.0
_TREND_CHI_SQUARE = 0.25
_CORRECTION_CHI_SQUARE = 1.0
_VARIANCE_FACTOR = 2.0  # for the uncertainty of the series model's own variances


class Forecast(NamedTuple):
    """The `means` of a series without its cycles, and their `variances`: (horizons, targets)."""

    means: np.ndarray
    variances: np.ndarray


def predict_validated(model: SeriesModel, horizons: np.ndarray) -> Forecast:
    """Return the forecast at `horizons`, which are distances beyond the last bin.

    The trend's change is multiplied by the factor that would have suited the held-out bins: 0 to
    continue flat, and 1 to continue as modeled. The variance is raised to that of their errors.
    """
    factors, variance_ratios = _score_held_out(model)
    reference_horizons = np.array([0, _MAX_HELD_OUT_HORIZON])
    level, later_level = model.predict_trend(reference_horizons)
    level_variance, later_variance = model.predict_variance(reference_horizons)
    # A level or a change that is small beside its own uncertainty is left to the kernels.
    factors *= _compute_shrinkage(later_level - level, _TREND_CHI_SQUARE * later_variance)
    shrunk_level = level * _compute_shrinkage(level, _LEVEL_CHI_SQUARE * level_variance)

    limited_horizons = np.minimum(horizons, MAX_TREND_HORIZON)
    changes = model.predict_trend(limited_horizons) - level
    further_changes = model.predict_trend(horizons) - level - changes
    variances = _VARIANCE_FACTOR * variance_ratios * model.predict_variance(limited_horizons)
    variances += ((factors - 1) * changes) ** 2 + (factors * further_changes) ** 2
    return Forecast(shrunk_level + factors * changes, variances)


def _score_held_out(model: SeriesModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors on each target's trend and on its variance that held-out bins ask for."""
    errors, changes, variances = model.predict_held_out()
    weights = _compute_forecast_weights(model.series.positions)
    expected_squares = np.vdot(weights, variances) + 1e-300
    change_squares = np.tensordot(weights, changes**2) + 1e-300
    corrections = np.tensordot(weights, errors * changes) / change_squares
    thresholds = _CORRECTION_CHI_SQUARE * expected_squares / change_squares
    factors = 1 + corrections * _compute_shrinkage(corrections, thresholds)
    variance_ratios = np.tensordot(weights, errors**2) / expected_squares
    return factors.clip(0, _MAX_TREND_FACTOR), np.maximum(variance_ratios, 1)


def _compute_shrinkage(estimates: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return factors from 0 to 1, which are ½ where the squared `estimates` equal `thresholds`."""
    return estimates**2 / (estimates**2 + thresholds + 1e-300)


def _compute_forecast_weights(positions: np.ndarray) -> np.ndarray:
    """Return the weight of the forecast of bin i from the bins up to k, as entry (i, k)."""
    horizons = positions[:, None] - positions
    is_scored = (horizons > 0) & (horizons <= _MAX_HELD_OUT_HORIZON)
    is_scored[:, :2] = False  # a forecast needs a level and a slope
    widths = np.gradient(positions)
    return is_scored * np.outer(widths, widths * np.exp(positions / _ORIGIN_DECAY_LENGTH))
