"""Sums of plane waves by the half-angle tangent, against the complex exponential."""

import numpy as np

from vacua.problem.waves import sum_plane_waves


def test_sums_match_the_complex_exponential_including_poles_of_the_tangent():
    rng = np.random.default_rng(0)
    x = np.r_[0, 0.25, 0.5, -0.5, 1.5, 30 * rng.normal(size=20)]
    frequencies = np.array([1, 2, 0.37])
    for amplitudes in (rng.normal(size=(3, 2)), rng.normal(size=(3, 2)) * (1 - 2j)):
        expected = np.exp(2j * np.pi * np.outer(x, frequencies)) @ amplitudes
        actual = sum_plane_waves(x[:, None], frequencies[:, None], amplitudes)
        np.testing.assert_allclose(actual, expected, atol=1e-11)
