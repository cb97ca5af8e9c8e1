"""Explanations of a fitted ensemble: importances, feature effects, interactions, Shapley values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vacua import backends
from vacua.ensemble.ensemble import Ensemble
from vacua.explain.importance import ImportanceEstimator
from vacua.explain.parts import Part, summarize_components

__all__ = ["Explanation", "Part"]


@dataclass(frozen=True)
class Explanation:
    """The global description of an ensemble, which a model file stores.

    Attributes:
        importances: The feature importances, of shape (input columns,).
        directions: The relevant linear projections, of shape (rank, encoded columns).
        parts: The kernel components, in descending order of their share of the prediction.
    """

    importances: np.ndarray
    directions: np.ndarray
    parts: list[Part]

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble) -> Self:
        """Compute the importances, directions and parts of `ensemble`."""
        with backends.limit_blas_threads():
            estimator = ImportanceEstimator(ensemble)
            importances = estimator.compute_importances()
            directions = estimator.compute_directions(support=importances > 0)
            parts = summarize_components(ensemble, estimator.probe_rows)
        return cls(importances, directions, parts)
