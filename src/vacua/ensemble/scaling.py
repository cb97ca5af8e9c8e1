"""Standardization of the encoded features and of the targets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vacua.likelihoods import Likelihood
from vacua.preprocessing.columns import UNSEEN_CODE
from vacua.preprocessing.encoder import CODE_RULES, Encoder

# With this scale a rare category is no farther from the other rows than a common one.
_INDICATOR_SCALE = 0.7


@dataclass(frozen=True)
class FeatureScaler:
    """The map from encoded features to the inputs of a kernel.

    Attributes:
        source_columns: For each encoded feature, the index of the table column that it comes from.
        active_columns: The indices of the encoded features that vary. The kernel sees only these.
        center: The value subtracted from each active feature.
        scale: The value by which each active feature is then divided.
        categorical_columns: The kernel inputs that hold category codes, with 0 for an unseen one.
        embedding_columns: The kernel inputs that are a function of a code, fitted for each fold.
    """

    source_columns: np.ndarray
    active_columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    categorical_columns: np.ndarray
    embedding_columns: np.ndarray

    @classmethod
    def fit(
        cls, encoder: Encoder, X: np.ndarray, weights: np.ndarray, has_replicates: bool
    ) -> Self:
        """Return the scaler for the features `X` (rows, features) that `encoder` computed.

        Unless the rows have replicates, a code that no two rows share is left out, because it
        could only identify its row.
        """
        center, scale = _compute_moments(X, weights)
        is_code = np.isin(encoder.rules, CODE_RULES)
        if not has_replicates:
            for j in np.flatnonzero(is_code):
                category_sizes = np.bincount(X[:, j].astype(int) - UNSEEN_CODE)
                if category_sizes.max() == 1:
                    scale[j] = 0
        active_columns = np.flatnonzero(scale > 0)
        scale[np.isin(encoder.rules, ["category", "missing"])] = _INDICATOR_SCALE
        center[is_code] = UNSEEN_CODE
        scale[is_code] = 1
        active_rules = np.array(encoder.rules)[active_columns]
        return cls(
            source_columns=encoder.source_columns,
            active_columns=active_columns,
            center=center[active_columns],
            scale=scale[active_columns],
            categorical_columns=np.flatnonzero(is_code[active_columns]),
            embedding_columns=np.flatnonzero(active_rules == "vector"),
        )

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return the kernel inputs (rows, active features) for encoded rows `X`."""
        inputs = X.take(self.active_columns, axis=1)
        inputs -= self.center
        inputs /= self.scale
        return inputs


@dataclass(frozen=True)
class TargetScaler:
    """The map between targets and scores. `center` and `scale` have one entry for each target."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(
        cls, y: np.ndarray, is_missing: np.ndarray, weights: np.ndarray, likelihood: Likelihood
    ) -> Self:
        """Return the scaler for `y` (rows, targets), ignoring the entries where `is_missing`."""
        center, scale = _compute_moments(y, weights)
        for target in np.flatnonzero(is_missing.any(axis=0)):
            is_observed = ~is_missing[:, target]
            mean, deviation = _compute_moments(y[is_observed, target, None], weights[is_observed])
            center[target] = mean[0]
            scale[target] = deviation[0]
        if likelihood.predicts_probabilities:
            return cls(center, np.ones_like(scale))
        return cls(center, np.where(scale > 0, scale, 1))

    def transform(self, y: np.ndarray) -> np.ndarray:
        """Return the standardized values of `y`, whose last axis is that of the targets."""
        return (y - self.center) / self.scale

    def inverse_transform(self, scores: np.ndarray) -> np.ndarray:
        """Return standardized `scores` in the targets' units. The last axis is the targets'."""
        return scores * self.scale + self.center

    def select_targets(self, target_indices: np.ndarray) -> Self:
        """Return the scaler of the targets at `target_indices`."""
        return type(self)(self.center[target_indices], self.scale[target_indices])


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, which is 0 if only rounding varies."""
    probabilities = weights / weights.sum()
    offsets = values - values[0]
    mean_offset = np.einsum("i,ij->j", probabilities, offsets)
    offsets -= mean_offset
    # Dividing by the largest offset keeps the squares from overflowing.
    max_offset = np.maximum(offsets.max(axis=0), -offsets.min(axis=0))
    offsets /= np.where(max_offset > 0, max_offset, 1)
    deviation = max_offset * np.sqrt(np.einsum("i,ij,ij->j", probabilities, offsets, offsets))
    exceeds_rounding = max_offset > 4e-16 * np.abs(values[0])
    return values[0] + mean_offset, np.where(exceeds_rounding, deviation, 0.0)
