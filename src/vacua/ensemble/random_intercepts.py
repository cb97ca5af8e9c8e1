"""The random intercepts of the groups that occur in the training rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from vacua.ensemble.dataset import Dataset
from vacua.preprocessing.columns import Column
from vacua.preprocessing.errors import RowError, refuse_surrogates
from vacua.preprocessing.shrinkage import compute_shrunken_means


def check_groups(groups: Any, row_count: int) -> pd.Series:
    """Return `groups` as a categorical series, or raise ValueError if it has the wrong shape."""
    if np.shape(groups) != (row_count,):
        raise ValueError(f"X has {row_count} rows, but groups has shape {np.shape(groups)}.")
    with refuse_surrogates("groups"):
        return pd.Series(np.asarray(groups)).astype("category")


def check_training_groups(groups: Any, row_count: int) -> pd.Series:
    """Return `groups` as `check_groups` does, and also refuse a missing label."""
    values = check_groups(groups, row_count)
    is_missing = values.isna().to_numpy()
    if is_missing.any():
        raise RowError("groups has a missing value at row", is_missing.argmax())
    return values


def encode_groups(groups: Any, is_weighted: np.ndarray) -> tuple[Column | None, np.ndarray | None]:
    """Return the labels that occur in the rows where `is_weighted`, and each row's label index.

    Both are None if `groups` is None.
    """
    if groups is None:
        return None, None
    values = check_training_groups(groups, len(is_weighted))
    labels = Column.from_values("groups", values[is_weighted])
    if len(labels.categories) < 2:
        raise ValueError("groups has only one group, so no row could be validated by another.")
    return labels, labels.parse_values(values).astype(int)


@dataclass(frozen=True)
class RandomIntercepts:
    """The posterior of each group's intercept.

    `means` and `variance_fractions` have shape (labels + 2, targets). Their last two rows are for
    an unseen label and for a missing one.

    Attributes:
        labels: The groups' labels.
        means: The intercepts, as standardized scores.
        variance_fractions: The predictive variance in the group, over that in a new group.
        variance_ratios: Each target's variance between groups, over that within one.
    """

    labels: Column
    means: np.ndarray
    variance_fractions: np.ndarray
    variance_ratios: np.ndarray

    @classmethod
    def fit(
        cls, labels: Column, dataset: Dataset, residuals: np.ndarray, variances: np.ndarray
    ) -> Self:
        """Return the intercepts that explain the `residuals` (rows, targets) of `dataset`.

        `variances` (targets, 2) holds each target's variance between groups and within one.
        """
        assert dataset.groups is not None
        group_count = len(labels.categories) + 2
        weights = dataset.weights / dataset.unit_weight
        between, within = variances.T
        means = [
            compute_shrunken_means(dataset.groups, group_count, column, weights, prior_weight)
            for column, prior_weight in zip(residuals.T, within / between, strict=True)
        ]
        sizes = np.bincount(dataset.groups, weights, group_count)[:, None]
        predictive_variances = within * (1 + between / (within + sizes * between))
        variance_fractions = predictive_variances / (within + between)
        return cls(labels, np.column_stack(means), variance_fractions, between / within)

    @classmethod
    def concatenate(cls, parts: list[Self], order: np.ndarray | slice = slice(None)) -> Self:
        """Return the intercepts of all targets of the `parts`, with the targets in this `order`."""
        return cls(
            labels=parts[0].labels,
            means=np.hstack([part.means for part in parts])[:, order],
            variance_fractions=np.hstack([part.variance_fractions for part in parts])[:, order],
            variance_ratios=np.hstack([part.variance_ratios for part in parts])[order],
        )

    def find_label_indices(self, groups: Any, row_count: int) -> np.ndarray:
        """Return the row of `means` for each of the `row_count` labels in `groups`."""
        return self.labels.parse_values(check_groups(groups, row_count)).astype(int)


def count_group_measurements(dataset: Dataset, group_count: int) -> np.ndarray:
    """Return the number of measurements in `dataset`, as (`group_count`, targets)."""
    assert dataset.groups is not None
    weights = np.where(np.isnan(dataset.y.T), 0, dataset.weights) / dataset.unit_weight
    return np.column_stack([np.bincount(dataset.groups, w, group_count) for w in weights])
