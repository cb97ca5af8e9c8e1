"""The likelihoods of class labels: Bernoulli for two classes, and softmax for more."""

from typing import override

import numpy as np
import scipy  # loads each submodule on first use

from vacua.likelihoods.base import MAX_NEWTON_STEP, Likelihood, WorkingResponse
from vacua.likelihoods.class_indicators import ClassIndicatorLikelihood, ClassTargetTraits

_MIN_CURVATURE = 1e-6  # so that the ridge of a certain row stays finite


def _build_response(
    latent: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray
) -> WorkingResponse:
    """Return the response for the gradients `residuals`, with a lower limit on `curvatures`."""
    min_curvatures = np.abs(residuals).max(axis=1) / MAX_NEWTON_STEP + _MIN_CURVATURE
    curvatures = np.maximum(curvatures, min_curvatures)
    return WorkingResponse(latent + residuals / curvatures[:, None], curvatures)


class _CategoricalLikelihood(ClassTargetTraits, Likelihood):
    """A likelihood whose deviance is twice the log loss."""

    @property
    @override
    def name(self) -> str:
        return "log_loss"

    @override
    def get_least_squares(self) -> Likelihood:
        return ClassIndicatorLikelihood()


class BernoulliLikelihood(_CategoricalLikelihood):
    """y is the frequency of the second of two classes, whose probability is 1 / (1 + exp(−f))."""

    @override
    def compute_loss(self, y: np.ndarray, latent: np.ndarray) -> np.ndarray:
        entropy = scipy.special.entr(y) + scipy.special.entr(1 - y)
        return 2 * (np.logaddexp(0, latent) - y * latent - entropy)

    @override
    def compute_working_response(self, y: np.ndarray, latent: np.ndarray) -> WorkingResponse:
        probabilities = self.apply_inverse_link(latent)
        curvatures = probabilities * (1 - probabilities)
        return _build_response(latent, y - probabilities, curvatures[:, 0])

    @override
    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean) - np.log1p(-mean)

    @override
    def apply_inverse_link(self, latent: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -latent))

    @override
    def multiply_jacobian(self, latent: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        probabilities = self.apply_inverse_link(latent)
        return probabilities * (1 - probabilities) * vectors


class SoftmaxLikelihood(_CategoricalLikelihood):
    """y holds the frequency of each class, whose probabilities are proportional to exp(f)."""

    @override
    def compute_loss(self, y: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return -2 * (y * scipy.special.log_softmax(latent, axis=-1) + scipy.special.entr(y))

    @override
    def compute_working_response(self, y: np.ndarray, latent: np.ndarray) -> WorkingResponse:
        """Return the response with one curvature for all classes, so that they share a solve.

        It bounds the largest eigenvalue of the Hessian diag(p) − ppᵀ.
        """
        probabilities = self.apply_inverse_link(latent)
        traces = 1 - np.vecdot(probabilities, probabilities)
        curvatures = np.minimum(probabilities.max(axis=1), traces)
        return _build_response(latent, y - probabilities, curvatures)

    @override
    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean)

    @override
    def apply_inverse_link(self, latent: np.ndarray) -> np.ndarray:
        odds = np.exp(latent - latent.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    @override
    def multiply_jacobian(self, latent: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        probabilities = self.apply_inverse_link(latent)
        return probabilities * (vectors - np.vecdot(probabilities, vectors)[..., None])
