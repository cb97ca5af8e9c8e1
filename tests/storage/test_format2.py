"""The migration of the intervals of formats 1 and 2."""

import numpy as np
import pytest

from vacua.calibration.intervals import IntervalCalibrator
from vacua.storage.format2 import center_quantiles

RESIDUAL_RMS = 1.3


def compute_format2_interval(probabilities, quantiles, level):
    """Equal tails, shifted until the interval contains 0, and Laplace tails beyond the table."""
    tail = (1 - level) / 2
    at_zero = np.interp(0, quantiles, probabilities)
    start = min(max(tail, at_zero - level), at_zero)
    lower, upper = np.interp([start, start + level], probabilities, quantiles)
    laplace_scale = RESIDUAL_RMS / np.sqrt(2)
    return (
        min(lower, 0) - laplace_scale * np.log(max(probabilities[0] / tail, 1)),
        max(upper, 0) + laplace_scale * np.log(max((1 - probabilities[-1]) / tail, 1)),
    )


@pytest.mark.parametrize("negative_fraction", [0.01, 0.2, 0.5, 0.8, 0.99])
@pytest.mark.parametrize("point_count", [20, 300])
def test_centered_quantiles_give_the_intervals_of_format_2(negative_fraction, point_count):
    rng = np.random.default_rng(point_count)
    quantiles = np.sort(rng.lognormal(size=point_count))
    quantiles -= np.quantile(quantiles, negative_fraction)
    cumulative_weights = rng.uniform(0.2, 2, point_count + 1).cumsum()
    probabilities = cumulative_weights[:-1] / cumulative_weights[-1]
    table = center_quantiles(probabilities, quantiles)
    calibrator = IntervalCalibrator(None, *table, RESIDUAL_RMS, point_count)
    for level in [*np.linspace(0.01, 0.99, 99), 0.999, 0.99999]:
        actual = calibrator.compute_quantiles(np.array([1 - level, 1 + level]) / 2)
        expected = compute_format2_interval(probabilities, quantiles, level)
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)
