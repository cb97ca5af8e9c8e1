"""The support of a regression's targets, to which its outputs are confined."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MIN_ZERO_FRACTION = 0.02  # a nonnegative target with more zeros is bounded by zero
_MIN_NONNEGATIVE_SKEWNESS = 0.5  # so is one with a larger skewness
# An extreme value is a bound if it is this many times as frequent as the values next to it.
_MIN_ATOM_RATIO = 3
_COMPARED_VALUE_COUNT = 5


@dataclass(frozen=True)
class OutputAdjustment:
    """The map clip(prediction + shift, lower_bound, upper_bound), in the targets' own units.

    Attributes:
        shift: The shift of each target, of shape (targets,). It is 0, except in a model that was
            read from a file of format 2.
        lower_bound: The lower bound of each target, which may be −∞.
        upper_bound: The upper bound of each target, which may be ∞.
        outlier_rows: The indices of the input rows whose targets are gross errors.
    """

    shift: np.ndarray
    lower_bound: np.ndarray
    upper_bound: np.ndarray
    outlier_rows: np.ndarray

    @classmethod
    def create_identity(cls, target_count: int) -> Self:
        """Return the adjustment that leaves the predictions of `target_count` targets unchanged."""
        return cls(
            shift=np.zeros(target_count),
            lower_bound=np.full(target_count, -np.inf),
            upper_bound=np.full(target_count, np.inf),
            outlier_rows=np.zeros(0, int),
        )

    @property
    def is_bounded(self) -> np.ndarray:
        """Whether each target has a finite bound."""
        return np.isfinite(self.lower_bound) | np.isfinite(self.upper_bound)

    def __call__(self, predictions: np.ndarray) -> np.ndarray:
        """Return the adjusted `predictions`, of shape (rows, targets)."""
        return np.minimum(np.maximum(predictions + self.shift, self.lower_bound), self.upper_bound)


def infer_bounds(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Infer the support of a target from its values `y` and their row `weights`, both (n,).

    Returns:
        The lower and the upper bound. Each is the extreme value if the target piles up there, and
        otherwise infinite. The lower is 0 for a nonnegative target that is skewed or often 0.
    """
    values, counts = np.unique(y, return_counts=True)
    if len(values) == 1:
        return -np.inf, np.inf
    lower = values[0] if _is_atom(counts) else -np.inf
    upper = values[-1] if _is_atom(counts[::-1]) else np.inf
    if lower == -np.inf and values[0] >= 0 and _suggests_zero_bound(y, weights):
        lower = 0.0
    return float(lower), float(upper)


def _is_atom(counts: np.ndarray) -> bool:
    """Return whether the first of the distinct values with these `counts` is a point mass."""
    if len(counts) == 2:
        return bool(counts[0] >= _MIN_ATOM_RATIO)
    return bool(counts[0] >= _MIN_ATOM_RATIO * np.median(counts[1 : 1 + _COMPARED_VALUE_COUNT]))


def _suggests_zero_bound(y: np.ndarray, weights: np.ndarray) -> bool:
    probabilities = weights / weights.sum()
    y = y / y.max()  # so that its powers cannot overflow
    centered = y - probabilities @ y
    z_scores = centered / np.sqrt(probabilities @ centered**2)
    skewness = probabilities @ z_scores**3
    zero_fraction = probabilities @ (y == 0)
    is_zero_inflated = zero_fraction > max(_MIN_ZERO_FRACTION, 1.5 * probabilities.min())
    return bool(is_zero_inflated or skewness > _MIN_NONNEGATIVE_SKEWNESS)
