"""The probability that a nonnegative target is exactly 0, given its predicted mean."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vacua.calibration.optimization import minimize_in_box

_PRIOR_MEAN = np.array(
    [0.0, 1.0]
)  # of the centered intercept and of the slope: that of rare counts
_PRIOR_STD = np.array([5.0, 1.0])
_PARAMETER_RADIUS = 15
_MAX_COUNT = 1e6
_NO_ZEROS_INTERCEPT = 40.0  # at which the probability of a positive target rounds to 1


def are_counts(values: np.ndarray) -> bool:
    """Return whether the nonnegative `values` are whole numbers of moderate size."""
    return bool(
        values.max() < _MAX_COUNT and np.allclose(values, values.round(), rtol=1e-7, atol=0)
    )


@dataclass(frozen=True)
class Hurdle:
    """P(y > 0) = 1 − exp(−exp(intercept + slope · log μ)), for a target with the mean μ.

    That is exact for Poisson and Tweedie targets. The positive values are calibrated apart, by
    their logarithms.

    Attributes:
        intercept: As in the formula.
        slope: As in the formula.
        is_count: Whether the target takes only whole values.
    """

    intercept: float
    slope: float
    is_count: bool

    @classmethod
    def fit(cls, log_means: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """Return the most probable model for held-out targets `y` and predictions `log_means`.

        All have shape (n,), and `weights` sum to the effective sample size.
        """
        is_count = are_counts(y)
        is_positive = y > 0
        if is_positive.all():
            return cls(_NO_ZEROS_INTERCEPT, 0.0, is_count)
        center = float(np.average(log_means, weights=weights))
        design = np.column_stack([np.ones(len(y)), log_means - center])

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            rates = np.exp((design @ parameters).clip(-30, 30))
            probabilities = -np.expm1(-rates)
            losses = np.where(is_positive, -np.log(probabilities), rates)
            gradients = np.where(is_positive, rates * (1 - 1 / probabilities), rates)
            prior_z_scores = (parameters - _PRIOR_MEAN) / _PRIOR_STD
            loss = weights @ losses + prior_z_scores @ prior_z_scores / 2
            return float(loss), (weights * gradients) @ design + prior_z_scores / _PRIOR_STD

        start = np.array([0.0, 0.5])
        intercept, slope = minimize_in_box(compute_loss, start, _PARAMETER_RADIUS, weights.sum())
        return cls(float(intercept - slope * center), float(slope), is_count)

    def compute_positive_probability(self, log_means: np.ndarray) -> np.ndarray:
        """Return P(y > 0) at these `log_means`."""
        return -np.expm1(-np.exp((self.intercept + self.slope * log_means).clip(-30, 30)))
