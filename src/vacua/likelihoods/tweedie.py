"""The likelihoods of nonnegative targets, with the log link: Poisson, Tweedie and gamma."""

from dataclasses import dataclass
from typing import override

import numpy as np
import scipy  # loads each submodule on first use

from vacua.likelihoods.base import MAX_NEWTON_STEP, Likelihood, WorkingResponse
from vacua.likelihoods.gaussian import GaussianLikelihood

_MAX_LOG_MEAN = 700.0  # of its absolute value: exp neither overflows nor underflows


@dataclass(frozen=True)
class TweedieLikelihood(Likelihood):
    """y has the mean μ = exp(f), and a variance proportional to μ^power / weight.

    Attributes:
        power: 1 for Poisson counts, 2 for positive gamma amounts, and between them for compound
            Poisson–gamma amounts, which may be 0.
    """

    power: float = 1.5

    has_log_link = True
    # A loss that is linear in large residuals would favor kernels that predict the commonest count.
    pools_targets = True

    @property
    @override
    def name(self) -> str:
        return {1: "poisson", 2: "gamma"}.get(self.power, "tweedie")

    @override
    def compute_loss(self, y: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """Return 2 ∫ (y − t) / t^power dt, from μ to y."""
        mean = self.apply_inverse_link(latent)
        ratio = y / mean
        if self.power == 1:
            return 2 * mean * (scipy.special.xlogy(ratio, ratio) - ratio + 1)
        exponent = 2 - self.power
        integral = (scipy.special.boxcox(ratio, exponent) - ratio + 1) / (1 - self.power)
        return 2 * mean**exponent * integral

    @override
    def compute_working_response(self, y: np.ndarray, latent: np.ndarray) -> WorkingResponse:
        """Return the response for one target, with the Hessian's factor y / μ softened.

        That factor becomes its secant (y / μ − 1) / log(y / μ), so that the working target of a
        gamma amount is log y, however far that is from f.
        """
        mean = self.apply_inverse_link(latent)
        ratio = y / mean
        with np.errstate(divide="ignore"):
            secant = scipy.special.exprel(np.log(ratio))
        relative_curvature = (2 - self.power) + (self.power - 1) * secant
        relative_curvature = np.maximum(relative_curvature, ratio / MAX_NEWTON_STEP)
        curvatures = relative_curvature * mean ** (2 - self.power)
        return WorkingResponse(latent + (ratio - 1) / relative_curvature, curvatures[:, 0])

    @override
    def compute_stabilized_response(
        self, y: np.ndarray, latent: np.ndarray, weights: np.ndarray
    ) -> WorkingResponse:
        """Return Fisher scoring's response, with a logarithm in place of its step y / μ − 1.

        The step is (1 + c) log((y / μ + c) / (1 + c)), where 1 / c is the row's expected number of
        events. So it is linear in a rare count, which keeps it unbiased, and gives log y for a
        large count or a gamma amount.
        """
        mean = self.apply_inverse_link(latent)
        curvatures = mean ** (2 - self.power)
        c = (2 - self.power) * self.noise_variance / (weights[:, None] * curvatures)
        steps = (1 + c) * np.log((y / mean + c) / (1 + c))
        return WorkingResponse(latent + steps.clip(max=MAX_NEWTON_STEP), curvatures[:, 0])

    @override
    def estimate_latent(
        self, y: np.ndarray, weights: np.ndarray, intercept: np.ndarray
    ) -> np.ndarray:
        """Return log y, after adding the mean times the fraction of zeros."""
        zero_fraction = np.average(y == 0, axis=0, weights=weights)
        return np.log(y + zero_fraction * self.apply_inverse_link(intercept))

    @override
    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        return y > 0 if self.power == 2 else y >= 0

    @override
    def get_least_squares(self) -> Likelihood:
        return GaussianLikelihood()

    @override
    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean)

    @override
    def apply_inverse_link(self, latent: np.ndarray) -> np.ndarray:
        return np.exp(latent.clip(-_MAX_LOG_MEAN, _MAX_LOG_MEAN))

    @override
    def multiply_jacobian(self, latent: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return self.apply_inverse_link(latent) * vectors
