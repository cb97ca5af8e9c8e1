"""The stability of a feature selection under bootstrap resampling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from vacua.estimators.base import KernelLearningEstimator
from vacua.problem.validation import check_weights, resolve_seed


@dataclass(frozen=True)
class Stability:
    """The results of `selection_stability`.

    Attributes:
        frequencies: The fraction of the draws that selected each input column, as (columns,).
        ranks: The `rank_` of each draw's fit, as (draws,).
    """

    frequencies: np.ndarray
    ranks: np.ndarray


def selection_stability(
    model: KernelLearningEstimator,
    X: Any,
    y: Any,
    draws: int = 20,
    sample_weight: Any = None,
    groups: Any = None,
    random_state: int | None = 0,
) -> Stability:
    """Refit clones of a model on bootstrap samples, and count what they select.

    Args:
        model: An estimator, which is left unchanged.
        X: The rows, of shape (rows, columns).
        y: The targets, as in `fit`.
        draws: The number of bootstrap samples.
        sample_weight: Weights of shape (rows,), which the bootstrap counts multiply.
        groups: A label for each row. Whole groups are then resampled.
        random_state: The seed of the resampling.

    Returns:
        `frequencies`, the fraction of the draws that selected each column, and each draw's rank
        in `ranks`.
    """
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}.")
    rng = np.random.default_rng(resolve_seed(random_state))
    weights = check_weights(sample_weight, len(y), "sample_weight")
    unit_ids = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
    unit_count = unit_ids.max() + 1
    supports, ranks = [], []
    for _ in range(draws):
        unit_counts = np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)
        fitted = clone(model).fit(X, y, weights * unit_counts[unit_ids], groups)
        supports.append(fitted.get_support())
        ranks.append(fitted.rank_)
    return Stability(np.mean(supports, axis=0), np.array(ranks))
