"""Radial profiles against finite differences, quadrature, scikit-learn and the compiled code."""

from typing import override

import numpy as np
import pytest
from scipy import integrate, special
from sklearn.gaussian_process.kernels import Matern

from vacua.backends import Points, compute_gram
from vacua.kernels import Gaussian, GaussianMixture, Profile, RationalQuadratic, Sobolev, Term


class Cauchy(Profile):
    @override
    def value(self, r):
        return 1 / (1 + 2 * r)

    @override
    def derivative(self, r):
        return -2 / (1 + 2 * r) ** 2


class NonsmoothProfile(Cauchy):
    @override
    def value(self, r):
        return np.maximum(1 - r / 1.03, 0)


class UnnormalizedProfile(Cauchy):
    @override
    def value(self, r):
        return 2 / (1 + r)


PROFILES = [
    Gaussian(0.7),
    RationalQuadratic(1.3),
    GaussianMixture([1, 3], [0.2, 50]),
    Cauchy(),
    *(Sobolev(gamma) for gamma in (0.2, 0.5, 1, 1.5, 2, 2.5, 3.5, 4.5, 7.3, 300)),
]


def get_class_name(profile):
    return type(profile).__name__


@pytest.mark.parametrize("profile", PROFILES, ids=get_class_name)
def test_derivatives_match_finite_differences(profile):
    r = np.geomspace(1e-2, 30, 20)
    assert profile(0.0) == pytest.approx(1, abs=1e-15)
    for order in (0, 1):
        expected = (profile(r * 1.0001, order) - profile(r * 0.9999, order)) / (2e-4 * r)
        np.testing.assert_allclose(profile(r, order + 1), expected, rtol=2e-5)


@pytest.mark.parametrize("gamma", [0.2, 0.5, 1, 2.5, 7.3, 300])
def test_sobolev_is_gaussian_sum_of_equation_40(gamma):
    def compute_integrand(t, r):
        return np.exp(gamma * t - np.exp(t) - r / 4 * np.exp(-t) - special.gammaln(gamma))

    for r in (1e-3, 1.0, 40.0):
        expected, _ = integrate.quad(
            compute_integrand, -30, 8, args=(r,), points=[np.log(gamma)], epsabs=1e-13
        )
        assert Sobolev(gamma)(r) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("gamma", [0.5, 0.8, 1.5, 3.2])
def test_sobolev_is_matern(gamma):
    distances = np.linspace(0.01, 6, 9)
    expected = Matern(np.sqrt(2 * gamma), nu=gamma)(distances[:, None], [[0.0]])[:, 0]
    np.testing.assert_allclose(Sobolev(gamma)(distances**2), expected, rtol=1e-10)


@pytest.mark.parametrize("profile", PROFILES, ids=get_class_name)
@pytest.mark.parametrize("order", [0, 1])
def test_compiled_profiles_match_numpy_at_every_scale(profile, order):
    distances = np.geomspace(1e-12, 1e6, 3000)[:, None]
    points = Points([Term(profile)], [distances])
    origin = Points([Term(profile)], [np.zeros((1, 1))])
    actual = compute_gram(points, origin, order)
    np.testing.assert_allclose(actual, profile(distances**2, order), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    ("profile_class", "arguments"),
    [
        (Gaussian, {"beta": 0}),
        (Sobolev, {"gamma": -1}),
        (RationalQuadratic, {"alpha": np.inf}),
        (GaussianMixture, {"weights": [1, -1], "betas": [1, 2]}),
        (GaussianMixture, {"weights": [1], "betas": [1, 2]}),
    ],
)
def test_invalid_parameters_raise(profile_class, arguments):
    with pytest.raises(ValueError, match="must be"):
        profile_class(**arguments)


@pytest.mark.parametrize(
    ("profile", "message"),
    [(NonsmoothProfile(), "not smooth"), (UnnormalizedProfile(), r"\(0\) = 1")],
)
def test_invalid_custom_profiles_raise(profile, message):
    with pytest.raises(ValueError, match=message):
        compute_gram(Points([Term(profile)], [np.eye(2)]))
