"""The calibrated prediction interval of one target, as part of an ONNX graph."""

from typing import NamedTuple

import numpy as np
from scipy import special

from vacua.calibration.intervals import IntervalCalibrator
from vacua.calibration.residual_scale import ResidualScale
from vacua.ensemble.dataset import Dataset
from vacua.export.onnx_graph import Tensor, interpolate, join_columns, where

_MIN_MEAN = 1e-300
_MIN_PRECISION = 1e-12
_MAX_LOG_RESIDUAL = 300.0
_NEIGHBOR_TERM_COUNT = 2  # the leading terms of a scale, which are constant after compression
_LOGIT_KNOTS = np.linspace(-21, 21, 4096)  # at which the normal quantiles are tabulated


class TargetPrediction(NamedTuple):
    """What a target's interval is computed from. The tensors have shape (rows, 1).

    Attributes:
        center: The predicted mean for an exposure of 1, before any bound.
        posterior_variance: The variance of f.
        added_variance: The variance from extrapolation and missing inputs, in residual units.
        exposures: Each row's exposure, or None.
    """

    center: Tensor
    posterior_variance: Tensor
    added_variance: Tensor
    exposures: Tensor | None


def compute_interval(
    calibrator: IntervalCalibrator,
    dataset: Dataset,
    target: int,
    X: Tensor,
    prediction: TargetPrediction,
    level: float,
) -> Tensor:
    """Return the interval (rows, 2) before any bound, as `PredictiveDistribution` does.

    `target` indexes the targets of `dataset`, and `X` has the kernel inputs.
    """
    center, _, added_variance, exposures = prediction
    factors = exposures or 1.0
    probabilities = X.graph.add_constant([(1 - level) / 2, (1 + level) / 2])
    hurdle = calibrator.hurdle
    if hurdle is None:
        unit = dataset.target_scaler.scale[target]
        scores = (center - dataset.target_scaler.center[target]) / unit
        scale = _compute_scale(calibrator.scale, dataset, X, scores, prediction)
        residuals = _compute_residuals(calibrator, scale, added_variance, probabilities)
        return (center + unit * residuals) * factors

    log_means = (center * factors).apply("Max", _MIN_MEAN).apply("Log")
    scale = _compute_scale(calibrator.scale, dataset, X, log_means, prediction)
    rates = (hurdle.intercept + hurdle.slope * log_means).clip(-30.0, 30.0).apply("Exp")
    positive_probabilities = 1.0 - rates.apply("Neg").apply("Exp")
    probabilities = 1.0 - (1.0 - probabilities) / positive_probabilities
    residuals = _compute_residuals(
        calibrator, scale, added_variance, probabilities.apply("Max", 1e-9)
    )
    logarithms = log_means + residuals.apply("Min", _MAX_LOG_RESIDUAL)
    quantiles = logarithms.apply("Exp") / positive_probabilities
    if hurdle.is_count:
        quantiles = quantiles.apply("Round").apply("Max", 1.0)
    return where(probabilities * factors > 0.0, quantiles, 0.0)


def _compute_scale(
    scale: ResidualScale, dataset: Dataset, X: Tensor, scores: Tensor, prediction: TargetPrediction
) -> Tensor:
    """Return the scale (rows, 1) of the residuals at these `scores`, as `ResidualScale` does."""
    blocks = [scores, (scores - scale.knots).apply("Max", 0.0)]
    if len(scale.columns):
        monotonic = (_expand_frequent_categories(dataset, X).take(scale.columns) / 2.0).apply(
            "Tanh"
        )
        blocks += [monotonic, monotonic.apply("Abs")]
    used = slice(_NEIGHBOR_TERM_COUNT, None)
    terms = join_columns(blocks).clip(scale.term_min[used], scale.term_max[used])
    factors = ((terms - scale.term_mean[used]) @ scale.coefficients[used, None]).apply("Exp")
    noise = scale.noise
    if scale.uses_precision and prediction.exposures:
        noise = noise / (prediction.exposures / dataset.unit_weight).apply("Max", _MIN_PRECISION)
    return (scale.gain * prediction.posterior_variance + noise).apply("Sqrt") * factors


def _expand_frequent_categories(dataset: Dataset, X: Tensor) -> Tensor:
    blocks = [X.take(np.flatnonzero(dataset.sample.numeric_mask))]
    for j, codes in zip(dataset.sample.categorical_columns, dataset.frequent_codes, strict=True):
        blocks.append(X.take([j]).apply("Equal", codes.astype(float)).to_float())
    return join_columns(blocks)


def _compute_residuals(
    calibrator: IntervalCalibrator, scale: Tensor, added_variance: Tensor, probabilities: Tensor
) -> Tensor:
    """Return the residuals' quantiles, with the added variance around the median."""
    first, last = calibrator.probabilities[[0, -1]]
    lower_ratios = (first / probabilities).apply("Max", 1.0)
    upper_ratios = ((1 - last) / (1.0 - probabilities)).apply("Max", 1.0)
    tails = calibrator.residual_rms / 2**0.5 * (upper_ratios / lower_ratios).apply("Log")
    quantiles = interpolate(probabilities, [calibrator.probabilities], [calibrator.quantiles])
    median = calibrator.compute_quantiles(np.array(0.5))
    margins = scale * (quantiles + tails - median)

    logits = (probabilities / (1.0 - probabilities)).apply("Log")
    normal = interpolate(logits, [_LOGIT_KNOTS], [special.ndtri(special.expit(_LOGIT_KNOTS))])
    widened = (margins * margins + added_variance * normal * normal).apply("Sqrt")
    return scale * median + logits.apply("Sign") * widened
