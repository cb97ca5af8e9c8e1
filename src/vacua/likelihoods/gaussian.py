"""The Gaussian likelihood, for which conditioning is one least-squares solve."""

from typing import override

import numpy as np

from vacua.likelihoods.base import Likelihood, WorkingResponse


class GaussianLikelihood(Likelihood):
    """y | f ~ N(f, noise_variance / weight), with the identity link and the loss (y − f)²."""

    is_quadratic = True

    @property
    @override
    def name(self) -> str:
        return "squared_error"

    @override
    def compute_loss(self, y: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return (y - latent) ** 2

    @override
    def compute_working_response(self, y: np.ndarray, latent: np.ndarray) -> WorkingResponse:
        return WorkingResponse(targets=y, curvatures=np.ones(len(y)))

    @override
    def get_least_squares(self) -> Likelihood:
        return self

    @override
    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        return mean

    @override
    def apply_inverse_link(self, latent: np.ndarray) -> np.ndarray:
        return latent

    @override
    def multiply_jacobian(self, latent: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return vectors
