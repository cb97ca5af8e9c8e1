"""Least-squares classification: the Gaussian likelihood on class indicators."""

from typing import ClassVar

from vacua.likelihoods.gaussian import GaussianLikelihood


class ClassTargetTraits:
    """The attributes that all likelihoods of class labels share.

    The priors weigh more than in regression, because a few rows near the decision boundary have
    most of the error.
    """

    predicts_probabilities: ClassVar[bool] = True
    pools_targets: ClassVar[bool] = True
    has_tied_targets: ClassVar[bool] = True
    prior_weight: ClassVar[float] = 6
    small_sample_size: ClassVar[int] = 1400


class ClassIndicatorLikelihood(ClassTargetTraits, GaussianLikelihood):
    """y is a 0/1 indicator for each class, or one indicator for two classes.

    The loss is the Brier score, and f estimates the class frequencies.
    """
