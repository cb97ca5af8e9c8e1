"""The distribution of a regression's residuals, calibrated on held-out rows.

Each residual is divided by a scale that depends on its row. The quantiles of those ratios give
prediction intervals and quantiles.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # loads each submodule on first use

from vacua.calibration.hurdle import Hurdle
from vacua.calibration.residual_scale import ResidualScale, ScaleFeatures

_MIN_PRECISION_VARIATION = 0.3  # of the weights, below which their meaning does not matter
_STUDENT_T_POINT_COUNT = 100
_STUDENT_T_PSEUDO_COUNT = 10  # the total weight of those points, in residuals
_TAIL_PSEUDO_COUNT = 0.25  # the weight that is added beyond each extreme residual


@dataclass(frozen=True)
class IntervalCalibrator:
    """The distribution of one target's new residuals, in units of their `scale`.

    Attributes:
        scale: The model of each residual's scale.
        probabilities: The probability that a new scaled residual lies below each of `quantiles`.
        quantiles: The scaled calibration residuals, in ascending order.
        residual_rms: The root mean square of the scaled residuals.
        effective_sample_size: The number of independent residuals that they are equivalent to.
        hurdle: The probability of 0, if the residuals are those of positive targets' logarithms.
    """

    scale: ResidualScale
    probabilities: np.ndarray
    quantiles: np.ndarray
    residual_rms: float
    effective_sample_size: float
    hurdle: Hurdle | None = None

    @classmethod
    def fit(
        cls,
        features: ScaleFeatures,
        residuals: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        prior_noise: float,
    ) -> Self:
        """Fit the scale, and the quantiles of the cross-fitted scaled residuals.

        Args:
            features: The features of n held-out rows.
            residuals: Their residuals, of shape (n,).
            weights: Their weights, which sum to the effective sample size.
            folds: The fold of each row. Each fold's residuals are divided by a scale that is
                fitted to the other folds, unless there is only one.
            prior_noise: The noise variance that the members learned.

        Returns:
            The fitted calibrator.
        """

        absolute_residuals = np.abs(residuals) + 1e-12
        prior_noise = max(prior_noise, 1e-24)
        if _are_precisions(features, absolute_residuals, prior_noise):
            weights = weights / features.precision
            weights *= weights.sum() / (weights @ weights)
        else:
            features = features._replace(precision=np.ones(len(weights)))
        sample_size = float(weights.sum())
        scale = ResidualScale.fit(features, absolute_residuals, weights, prior_noise)
        scaled_residuals = residuals / scale(features)
        if folds.min() < folds.max():
            for fold in np.unique(folds):
                test = folds == fold
                fold_scale = ResidualScale.fit(
                    features.select_rows(~test),
                    absolute_residuals[~test],
                    weights[~test],
                    prior_noise,
                )
                scaled_residuals[test] = residuals[test] / fold_scale(features.select_rows(test))
        residual_rms = float(np.sqrt(weights @ scaled_residuals**2 / sample_size))

        # Few residuals determine the tails poorly, so Student's t quantiles are pooled with them.
        point_count = _STUDENT_T_POINT_COUNT
        midpoints = (np.arange(point_count) + 0.5) / point_count
        prior_residuals = residual_rms * scipy.special.stdtrit(max(sample_size, 2), midpoints)
        prior_weights = np.full(point_count, _STUDENT_T_PSEUDO_COUNT / point_count)
        pooled_residuals = np.append(scaled_residuals, prior_residuals)
        order = np.argsort(pooled_residuals)
        sorted_weights = np.append(weights, prior_weights)[order]
        # About one new residual is expected beyond each extreme of the sample.
        weights_below = np.cumsum(sorted_weights) - sorted_weights / 2 + _TAIL_PSEUDO_COUNT
        total_weight = sorted_weights.sum() + 2 * _TAIL_PSEUDO_COUNT
        return cls(
            scale=scale,
            probabilities=weights_below / total_weight,
            quantiles=pooled_residuals[order],
            residual_rms=residual_rms,
            effective_sample_size=sample_size,
        )

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the scaled residuals below which new ones lie with these `probabilities`.

        Beyond the most extreme calibration residuals, the tails are those of a Laplace density.
        """
        quantiles = np.interp(probabilities, self.probabilities, self.quantiles)
        lower_ratios = np.maximum(self.probabilities[0] / probabilities, 1)
        upper_ratios = np.maximum((1 - self.probabilities[-1]) / (1 - probabilities), 1)
        return quantiles + self.residual_rms / 2**0.5 * np.log(upper_ratios / lower_ratios)


def _are_precisions(
    features: ScaleFeatures, absolute_residuals: np.ndarray, prior_noise: float
) -> bool:
    """Return whether rows with larger weights have less noise, and are not merely counted more."""
    row_count = len(absolute_residuals)
    if features.precision.std() < _MIN_PRECISION_VARIATION * features.precision.mean():
        return False

    def compute_loss(candidate: ScaleFeatures) -> float:
        scale = ResidualScale.fit(candidate, absolute_residuals, np.ones(row_count), prior_noise)
        scales = scale(candidate)
        return float(np.sum(np.log(scales) + 2**0.5 * absolute_residuals / scales))

    return compute_loss(features) < compute_loss(features._replace(precision=np.ones(row_count)))
