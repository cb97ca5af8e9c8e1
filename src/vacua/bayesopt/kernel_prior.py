"""The prior over kernels that Bayesian optimization uses on few observations.

Each kernel is the sum of a Gaussian product, a Matérn 5/2 product, an additive kernel over the
columns, a quadratic trend and a constant. It applies to the target after a monotonic warp that may
stretch either end of the target's range.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # loads each submodule on first use

# The mean and standard deviation of each normal prior. Weights are logits, and variances are
# logarithms. The order is that of the leading columns of the standardized parameters.
_PRIORS = {
    "matern_weight": (0.0, 3.0),
    "additive_weight": (-1.5, 2.0),
    "quadratic_variance": (-1.0, 3.0),
    "noise_variance": (-9.0, 4.0),
    "warp_curvature": (0.0, 2.5),
    "shared_log_rate": (0.0, 1.2),  # added in full for numeric columns, and halved for categorical
}
# The prior on one column's log rate, in exp(−rate · difference²).
_NUMERIC_LOG_RATE = 1.95
_CATEGORICAL_LOG_RATE = -0.7
_LOG_RATE_STD = 1.2


class PairFeatures(NamedTuple):
    """What the kernels need of pairs of rows.

    Attributes:
        squared_differences: Shape (columns, pairs).
        quadratic_products: The product of the two rows' quadratic features, of shape (pairs,).
    """

    squared_differences: np.ndarray
    quadratic_products: np.ndarray


@dataclass(frozen=True)
class InputSpace:
    """Numeric columns scaled to [0, 1], and categorical ones that are compared for equality."""

    categorical_mask: np.ndarray

    @property
    def hyperparameter_count(self) -> int:
        """The number of hyperparameters of a kernel on this space."""
        return len(_PRIORS) + len(self.categorical_mask)

    def compute_pair_features(self, left: np.ndarray, right: np.ndarray) -> PairFeatures:
        """Return the features of all pairs from broadcasting `left` and `right` (..., columns)."""
        differences = (left - right) ** 2
        differences = np.where(self.categorical_mask, differences > 0, differences)
        differences = differences.reshape(-1, len(self.categorical_mask))
        products = self._compute_quadratic_feature(left) * self._compute_quadratic_feature(right)
        return PairFeatures(np.ascontiguousarray(differences.T), products.ravel())

    def _compute_quadratic_feature(self, rows: np.ndarray) -> np.ndarray:
        """Return a paraboloid over the numeric columns, with mean 0 on the unit cube."""
        terms = 12 * (rows[..., ~self.categorical_mask] - 0.5) ** 2 - 1
        return terms.sum(axis=-1) / np.sqrt(max(terms.shape[-1], 1))


class KernelBatch:
    """One kernel for each row of `parameters`, which are standard normal under the prior.

    `rates` has shape (kernels, columns), and every other attribute has shape (kernels, 1).
    """

    def __init__(self, space: InputSpace, parameters: np.ndarray) -> None:
        prior_means, prior_stds = np.array(list(_PRIORS.values())).T
        global_parameters, column_parameters = np.hsplit(parameters, [len(_PRIORS)])
        unstandardized = prior_means + prior_stds * global_parameters
        values = dict(zip(_PRIORS, unstandardized.T[:, :, None], strict=True))

        self.matern_weight = scipy.special.expit(values["matern_weight"])
        self.additive_weight = scipy.special.expit(values["additive_weight"])
        self.quadratic_variance = np.exp(values["quadratic_variance"])
        self.noise_variance = np.exp(values["noise_variance"])
        self.warp_curvature = values["warp_curvature"]

        column_count = len(space.categorical_mask)
        numeric_mean = _NUMERIC_LOG_RATE - np.log(column_count) / 2 + values["shared_log_rate"]
        categorical_mean = _CATEGORICAL_LOG_RATE + values["shared_log_rate"] / 2
        mean_log_rates = np.where(space.categorical_mask, categorical_mean, numeric_mean)
        self.rates = np.exp(mean_log_rates + _LOG_RATE_STD * column_parameters)

    def __len__(self) -> int:
        return len(self.rates)

    def evaluate_pairs(self, pairs: PairFeatures) -> np.ndarray:
        """Return each kernel's value at each of the `pairs`, of shape (kernels, pairs)."""
        r = self.rates @ pairs.squared_differences
        s = np.sqrt(6 * r)  # which gives Matérn 5/2 the Gaussian's curvature at 0
        gaussian_term = (1 - self.matern_weight) * np.exp(-r)
        matern_term = self.matern_weight * (1 + s + s * s / 3) * np.exp(-s)
        values = gaussian_term + matern_term
        values *= 1 - self.additive_weight

        column_weights = self.rates / (1 + self.rates)
        column_weights *= self.additive_weight / column_weights.sum(axis=1, keepdims=True)
        for j, squared_differences in enumerate(pairs.squared_differences):
            exponents = np.outer(-2 * self.rates[:, j], squared_differences)
            values += column_weights[:, j, None] * np.exp(exponents)
        return values + self.quadratic_variance * pairs.quadratic_products + 1

    def warp_targets(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply each kernel's warp to the targets `y`. Outside [0, 1] it is linear.

        Returns:
            The warped targets and the warp's derivatives, both (kernels, rows).
        """
        magnitude = np.abs(self.warp_curvature).clip(1e-6, 8)
        curvature = np.copysign(magnitude, self.warp_curvature)
        scale = np.expm1(curvature)
        clipped = y.clip(0, 1)
        derivatives = scale / curvature / (1 + scale * clipped)
        return np.log1p(scale * clipped) / curvature + (y - clipped) * derivatives, derivatives
