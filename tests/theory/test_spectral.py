"""Sums of Gaussians, spectral densities and kernel integrals, against numerical integration."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate
from theory.cases import KERNELS

from vacua import theory
from vacua.kernels import RationalQuadratic, Sobolev


@pytest.mark.parametrize("kernel", [*KERNELS, Sobolev(0.1), Sobolev(40), RationalQuadratic(0.3)])
def test_gaussian_sum_matches_the_profile(kernel):
    r = np.append(0, np.geomspace(1e-9, 1e4, 50))
    weights, rates = theory.gaussian_sum(kernel)
    assert_allclose(np.exp(-np.outer(r, rates)) @ weights, kernel(r), atol=1e-10)


@pytest.mark.parametrize("kernel", [*KERNELS, RationalQuadratic(0.8)])
def test_spectral_density_and_its_marginal(kernel):
    """Equation (5) on a line. The plane's density has the line's as its marginal (Lemma 3.1)."""
    density = partial(theory.spectral_density, kernel)
    half_transform, _ = integrate.quad(
        lambda x: kernel(x * x), 0, np.inf, weight="cos", wvar=2 * np.pi * 0.3
    )
    assert density([0.3]).item() == pytest.approx(2 * half_transform, rel=1e-6)
    half_marginal, _ = integrate.quad(lambda omega: density([[0.3, omega]]).item(), 0, np.inf)
    assert 2 * half_marginal == pytest.approx(2 * half_transform, rel=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("squared", [False, True])
def test_kernel_integral_over_the_plane(kernel, squared):
    power = 2 if squared else 1
    radial_integral, _ = integrate.quad(lambda r: kernel(r) ** power, 0, np.inf)
    expected = np.pi * radial_integral
    assert theory.kernel_integral(kernel, 2, squared) == pytest.approx(expected, rel=1e-6)
