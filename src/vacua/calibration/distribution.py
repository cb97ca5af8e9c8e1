"""The predictive distribution of a regression: its quantiles, intervals and variance."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy  # loads each submodule on first use

from vacua.calibration.adjustment import OutputAdjustment
from vacua.calibration.intervals import IntervalCalibrator

_MIN_MEAN = 1e-300
_MAX_LOG_RESIDUAL = 300.0
_NODE_RADIUS = 3.0  # in standard normal scores, of the quadrature over the residuals
_NODE_COUNT = 25

# `scipy.special.ndtri` would add its import to the start-up of `vacua predict`.
_compute_normal_quantiles = np.vectorize(NormalDist().inv_cdf, otypes=[float])


def compute_log_mean(mean: np.ndarray) -> np.ndarray:
    """Return the logarithm of a predicted `mean`, which may have been rounded to 0."""
    return np.log(np.maximum(mean, _MIN_MEAN))


@dataclass(frozen=True)
class PredictiveDistribution:
    """The distribution of a new measurement of each target at each row.

    The arrays have shape (rows, targets). Where a target's calibrator has a hurdle, its residuals
    are differences of logarithms. Otherwise they are in the target's own units.

    Attributes:
        calibrators: One for each target.
        adjustment: The support of the targets.
        center: The predicted mean for an exposure of 1, before `adjustment`.
        scale: The scale of each residual.
        added_variance: The residual's variance from extrapolation and missing inputs, which
            the calibration rows did not have. It is treated as normal.
        exposures: The factor on each row's targets, of shape (rows,).
    """

    calibrators: Sequence[IntervalCalibrator]
    adjustment: OutputAdjustment
    center: np.ndarray
    scale: np.ndarray
    added_variance: np.ndarray
    exposures: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """The predicted means at the exposures, of shape (rows, targets)."""
        return self.adjustment(self.center) * self.exposures[:, None]

    def convert_draws(
        self, target: int, normal_draws: np.ndarray, stds: np.ndarray, has_noise: bool
    ) -> np.ndarray:
        """Return draws of one `target` within its support, from centered `normal_draws`.

        Args:
            target: The index of the target.
            normal_draws: Of shape (rows, draws).
            stds: Their standard deviations, of shape (rows,).
            has_noise: Whether they are of measurements. Otherwise they are of the function.
        """
        mean = self.mean[:, [target]]
        is_logarithmic = self.calibrators[target].hurdle is not None
        if has_noise and (is_logarithmic or self.adjustment.is_bounded[target]):
            probabilities = scipy.special.ndtr(normal_draws / (stds[:, None] + _MIN_MEAN))
            return self.compute_target_quantiles(target, probabilities.clip(1e-12, 1 - 1e-12))
        if not is_logarithmic:
            return np.clip(mean + normal_draws, *self._get_bounds(target))
        # The lognormal distribution with this mean and variance.
        variances = np.log1p((stds[:, None] / (mean + _MIN_MEAN)) ** 2)
        exponents = np.sqrt(variances) * normal_draws / (stds[:, None] + _MIN_MEAN) - variances / 2
        return np.clip(mean * np.exp(exponents), *self._get_bounds(target))

    def compute_intervals(self, levels: Sequence[float]) -> np.ndarray:
        """Return equal-tailed intervals of these coverage `levels`: (rows, targets, levels, 2)."""
        tails = (1 - np.array(levels)) / 2
        quantiles = self.compute_quantiles(np.column_stack([tails, 1 - tails]).ravel())
        return quantiles.reshape(*self.center.shape, len(levels), 2)

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return quantiles at `probabilities` of shape (k,), as (rows, targets, k)."""
        targets = range(len(self.calibrators))
        return np.stack([self.compute_target_quantiles(t, probabilities) for t in targets], axis=1)

    def compute_target_quantiles(self, target: int, probabilities: np.ndarray) -> np.ndarray:
        """Return one `target`'s quantiles (rows, k) at `probabilities`: (k,) or (rows, k)."""
        center = self.center[:, [target]]
        exposures = self.exposures[:, None]
        lower, upper = self._get_bounds(target)
        hurdle = self.calibrators[target].hurdle
        if hurdle is None:
            quantiles = center + self._compute_residuals(target, probabilities)
            if shift := self.adjustment.shift[target]:  # an interval contains the shifted mean
                is_lower = probabilities < 0.5
                bounded = (
                    np.minimum(quantiles, center + shift),
                    np.maximum(quantiles, center + shift),
                )
                quantiles = np.where(is_lower, *bounded)
            return np.clip(quantiles * exposures, lower, upper)

        log_means = compute_log_mean(center * exposures)
        positive_probabilities = hurdle.compute_positive_probability(log_means)
        conditional_probabilities = 1 - (1 - probabilities) / positive_probabilities
        residuals = self._compute_residuals(target, conditional_probabilities.clip(1e-9))
        quantiles = np.exp(log_means + residuals.clip(max=_MAX_LOG_RESIDUAL))
        quantiles /= positive_probabilities
        if hurdle.is_count:
            quantiles = np.maximum(quantiles.round(), 1)
        is_positive = (conditional_probabilities > 0) & (exposures > 0)
        return np.clip(np.where(is_positive, quantiles, 0), lower, upper)

    def compute_relative_variance(self, target: int) -> np.ndarray:
        """Return the variance over the squared mean, (rows,), of a `target` that has a hurdle."""
        calibrator = self.calibrators[target]
        assert calibrator.hurdle
        nodes = np.linspace(-_NODE_RADIUS, _NODE_RADIUS, _NODE_COUNT)
        node_weights = scipy.special.softmax(-(nodes**2) / 2)
        residuals = self._compute_residuals(target, scipy.special.ndtr(nodes))
        ratios = np.exp(residuals - residuals[:, -1:])
        second_moments = (ratios**2 @ node_weights) / (ratios @ node_weights) ** 2
        log_means = compute_log_mean(self.center[:, target] * self.exposures)
        return second_moments / calibrator.hurdle.compute_positive_probability(log_means) - 1

    def _get_bounds(self, target: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bound of a `target` at each exposure, as (rows, 1)."""
        exposures = np.maximum(self.exposures, _MIN_MEAN)[:, None]  # since 0 · ∞ is not defined
        adjustment = self.adjustment
        return adjustment.lower_bound[target] * exposures, adjustment.upper_bound[
            target
        ] * exposures

    def _compute_residuals(self, target: int, probabilities: np.ndarray) -> np.ndarray:
        """Return the residuals' quantiles (rows, k), with the added variance around the median."""
        calibrator = self.calibrators[target]
        scale = self.scale[:, [target]]
        median = calibrator.compute_quantiles(np.array(0.5))
        margins = scale * (calibrator.compute_quantiles(probabilities) - median)
        added_variance = self.added_variance[:, [target]]
        if not added_variance.any():
            return scale * median + margins
        added_margins = np.sqrt(added_variance) * _compute_normal_quantiles(probabilities)
        return scale * median + np.sign(probabilities - 0.5) * np.hypot(margins, added_margins)
