"""Observation models: how the targets are distributed around the latent function f."""

from vacua.likelihoods.base import Likelihood, WorkingResponse
from vacua.likelihoods.categorical import BernoulliLikelihood, SoftmaxLikelihood
from vacua.likelihoods.class_indicators import ClassIndicatorLikelihood
from vacua.likelihoods.gaussian import GaussianLikelihood
from vacua.likelihoods.tweedie import TweedieLikelihood

__all__ = [
    "BernoulliLikelihood",
    "ClassIndicatorLikelihood",
    "GaussianLikelihood",
    "Likelihood",
    "SoftmaxLikelihood",
    "TweedieLikelihood",
    "WorkingResponse",
]
