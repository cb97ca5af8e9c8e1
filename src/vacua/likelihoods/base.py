"""The interface that every likelihood implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

MAX_NEWTON_STEP = 1000.0  # a working target is no farther from f, so that float32 can solve


class WorkingResponse(NamedTuple):
    """The weighted least-squares problem that approximates a likelihood around some values of f.

    At those values, ½ curvature · (target − f)² has the gradient of half the deviance.

    Attributes:
        targets: Working targets of shape (rows, targets).
        curvatures: The positive factor on each row's sample weight, of shape (rows,).
    """

    targets: np.ndarray
    curvatures: np.ndarray


@dataclass(frozen=True)
class Likelihood(ABC):
    """The distribution of y given the latent function f. Arrays have shape (rows, targets).

    The class attributes describe the targets to the code that learns a kernel, so that no caller
    needs to know the task.

    Attributes:
        noise_variance: The dispersion of an observation of weight 1, in the kernel's units.
        is_quadratic: Whether the loss is quadratic in f, so that conditioning is one solve. Such a
            likelihood takes standardized targets, and any other takes them in their own units.
        has_log_link: Whether the expected value of y is exp(f).
        predicts_probabilities: Whether the expected values of y are class probabilities.
        pools_targets: Whether the columns of y share one scale and one sum of squares. Otherwise
            each is standardized and scored separately.
        has_tied_targets: Whether y takes only a few values, so that a kernel can fit groups of
            neighbors exactly and flexible metrics overfit.
        prior_weight: The weight of the priors on the kernel's parameters.
        small_sample_size: The row count below which that weight grows.
    """

    noise_variance: float = 1.0

    is_quadratic: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False
    predicts_probabilities: ClassVar[bool] = False
    pools_targets: ClassVar[bool] = False
    has_tied_targets: ClassVar[bool] = False
    prior_weight: ClassVar[float] = 3
    small_sample_size: ClassVar[int] = 400

    @property
    @abstractmethod
    def name(self) -> str:
        """The name of the loss, as the estimators report it."""

    @abstractmethod
    def compute_loss(self, y: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """Return the unit deviance of each entry of `y` at the `latent` values of f."""

    @abstractmethod
    def compute_working_response(self, y: np.ndarray, latent: np.ndarray) -> WorkingResponse:
        """Return the quadratic approximation of the loss of `y` around the `latent` values."""

    @abstractmethod
    def get_least_squares(self) -> Likelihood:
        """Return the quadratic likelihood for the same kind of targets."""

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        """Return whether each entry of `y` is a possible value. NaN is not."""
        return np.isfinite(y)

    def compute_stabilized_response(
        self, y: np.ndarray, latent: np.ndarray, weights: np.ndarray
    ) -> WorkingResponse:
        """Return a working response that stays close to f even where `latent` is a poor estimate.

        Kernels are learned on it. `weights` are the rows' sample weights.
        """
        return self.compute_working_response(y, latent)

    def estimate_latent(
        self, y: np.ndarray, weights: np.ndarray, intercept: np.ndarray
    ) -> np.ndarray:
        """Return a rough, finite estimate of f from each row of `y` alone.

        The rows have these `weights`, and `intercept` is the link of the mean target.
        """
        return self.apply_link((y + self.apply_inverse_link(intercept)) / 2)

    @abstractmethod
    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        """Return the values of f at which y has the expected value `mean`."""

    @abstractmethod
    def apply_inverse_link(self, latent: np.ndarray) -> np.ndarray:
        """Return the expected value of y at the `latent` values. The last axis is the targets'."""

    @abstractmethod
    def multiply_jacobian(self, latent: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return each row of `vectors` times the symmetric Jacobian of the inverse link."""
