"""Radial kernels as sums of Gaussians (37), and their spectral densities (Section 4.5)."""

from typing import NamedTuple

import numpy as np
import scipy  # Submodules load on first use, which keeps start-up fast.
from numpy.typing import ArrayLike

from vacua.kernels.profiles import Gaussian, GaussianMixture, Profile, RationalQuadratic, Sobolev


class HypothesisError(ValueError):
    """The arguments violate a hypothesis of the requested result. The message names it."""


class GaussianSum(NamedTuple):
    """𝒦(r) = Σ weights · exp(−rates · r): the measure ν of (37), or a quadrature rule for it."""

    weights: np.ndarray
    rates: np.ndarray

    def compute_square(self) -> GaussianSum:
        """Return the sum of Gaussians that equals 𝒦², with one term for each pair of terms."""
        weights = np.outer(self.weights, self.weights)
        rates = np.add.outer(self.rates, self.rates)
        return GaussianSum(weights.ravel(), rates.ravel())

    def compute_log_spectra(self, squared_frequencies: np.ndarray, d: int) -> np.ndarray:
        """Return the log of each Gaussian's contribution to the spectral density k_V.

        Args:
            squared_frequencies: Values of |ω|², of any shape.
            d: The dimension of the input space.

        Returns:
            An array of that shape, with a new last axis over the Gaussians.
        """
        log_peaks = np.log(self.weights) + d / 2 * np.log(np.pi / self.rates)
        return log_peaks - np.pi**2 * squared_frequencies[..., None] / self.rates


def gaussian_sum(kernel: Profile) -> GaussianSum:
    """Write a profile as a sum of Gaussians, exactly or to about 1e-12 in 𝒦.

    Args:
        kernel: A completely monotone profile. A custom profile must have a method
            `gaussian_sum()` that returns (weights, rates).

    Returns:
        The weights and rates of the measure ν in (37), or of a quadrature rule for it.

    Raises:
        HypothesisError: If `kernel` is a custom profile without that method.
    """
    if isinstance(kernel, Gaussian):
        return GaussianSum(np.ones(1), np.array([kernel.beta], float))
    if isinstance(kernel, GaussianMixture):
        return GaussianSum(np.array(kernel.weights) / sum(kernel.weights), np.array(kernel.betas))
    if isinstance(kernel, RationalQuadratic):
        weights, nodes = _build_gamma_quadrature(kernel.alpha)
        return GaussianSum(weights, nodes)
    if isinstance(kernel, Sobolev):
        weights, nodes = _build_gamma_quadrature(kernel.gamma)
        return GaussianSum(weights, 1 / (4 * nodes))
    custom_method = getattr(kernel, "gaussian_sum", None)
    if custom_method is None:
        raise HypothesisError(
            f"kernel must be completely monotone, a sum of Gaussians as in (37), and {kernel} is "
            "not known to be. If it is, define a method gaussian_sum() that returns "
            "(weights, rates)."
        )
    weights, rates = custom_method()
    return GaussianSum(np.array(weights, float, ndmin=1), np.array(rates, float, ndmin=1))


def _build_gamma_quadrature(shape: float) -> tuple[np.ndarray, np.ndarray]:
    """Return weights and nodes for the Gamma distribution, by the trapezoid rule in log space."""
    lower_bound = max(scipy.special.gammaincinv(shape, 1e-18), 1e-100)
    upper_bound = scipy.special.gammainccinv(shape, 1e-18)
    step = 0.3 / np.sqrt(1 + shape / 5)
    log_nodes = np.arange(np.log(lower_bound), np.log(upper_bound) + step, step)
    nodes = np.exp(log_nodes)
    weights = step * np.exp(shape * log_nodes - nodes - scipy.special.gammaln(shape))
    weights[0] += scipy.special.gammainc(shape, lower_bound)
    return weights / weights.sum(), nodes


def spectral_density(kernel: Profile, omega: ArrayLike) -> np.ndarray:
    """Evaluate the spectral density k_V, defined by K(x) = ∫ exp(2πi⟨x, ω⟩) k_V(ω) dω.

    Args:
        kernel: A profile that `gaussian_sum` accepts.
        omega: The frequencies, (m, d). A 1-D array is read as m frequencies with d = 1.

    Returns:
        The density at each frequency, (m,).
    """
    frequencies = np.atleast_1d(np.asarray(omega, float))
    frequencies = frequencies.reshape(len(frequencies), -1)
    squared_frequencies = (frequencies**2).sum(axis=1)
    d = frequencies.shape[1]
    if isinstance(kernel, Sobolev):
        decay = (kernel.gamma + d / 2) * np.log1p(4 * np.pi**2 * squared_frequencies)
        return (4 * np.pi) ** (d / 2) * scipy.special.poch(kernel.gamma, d / 2) * np.exp(-decay)
    if isinstance(kernel, RationalQuadratic):
        # The rational quadratic and Sobolev families are Fourier transforms of each other, up to
        # scale.
        nu = kernel.alpha - d / 2
        s = 2 * np.pi * np.sqrt(squared_frequencies)
        if nu > 0:
            return np.pi ** (d / 2) / scipy.special.poch(nu, d / 2) * Sobolev(nu)(s**2)
        with np.errstate(all="ignore"):
            bessel_term = np.where(s > 0, 2 * (s / 2) ** nu * scipy.special.kv(nu, s), np.inf)
        return np.pi ** (d / 2) / scipy.special.gamma(kernel.alpha) * bessel_term
    log_spectra = gaussian_sum(kernel).compute_log_spectra(squared_frequencies, d)
    return np.exp(log_spectra).sum(axis=1)


def kernel_integral(kernel: Profile, d: int, squared: bool = False) -> float:
    """Compute ∫ 𝒦(|x|²) dx or ∫ 𝒦(|x|²)² dx, the constants of Lemmas 6.4 and 7.6.

    Args:
        kernel: A profile that `gaussian_sum` accepts.
        d: The dimension of x.
        squared: Whether to integrate 𝒦² instead of 𝒦.

    Returns:
        The integral. For `RationalQuadratic` it is infinite unless α, or 2α if `squared`, exceeds
        d/2.
    """
    if not squared:
        return float(spectral_density(kernel, np.zeros((1, d)))[0])
    if isinstance(kernel, RationalQuadratic):
        return kernel_integral(RationalQuadratic(2 * kernel.alpha), d)
    if isinstance(kernel, Sobolev):
        # By Plancherel's theorem this is ∫ k_V², and k_V² is a multiple of another Sobolev density.
        squared_density_profile = Sobolev(2 * kernel.gamma + d / 2)
        return kernel_integral(kernel, d) ** 2 / kernel_integral(squared_density_profile, d)
    log_spectra = gaussian_sum(kernel).compute_square().compute_log_spectra(np.zeros(1), d)
    return float(np.exp(log_spectra).sum())
