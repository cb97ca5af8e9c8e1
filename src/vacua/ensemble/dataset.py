"""The training rows that an ensemble keeps, with their folds and their standardization."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from vacua.ensemble.scaling import FeatureScaler, TargetScaler
from vacua.kernels.embeddings import CategoryEmbedding
from vacua.learning.sample import TrainingSample
from vacua.likelihoods import Likelihood
from vacua.preprocessing.duplicates import find_first_indices, rank_rows
from vacua.preprocessing.splits import TARGET_TOLERANCE

_MAX_LEARNING_ROWS = 100_000
_MAX_COUNTED_ROWS = 20_000  # the frequent categories are found among this many rows
_FREQUENT_CATEGORY_COUNT = 8


@dataclass(frozen=True)
class Dataset:
    """Training rows in random order. Input rows that are equal, in one fold and group, are merged.

    Attributes:
        raw_rows: The rows as the encoder parses them, of shape (rows, raw columns).
        X: The encoded features, of shape (rows, features).
        y: The mean targets in their own units, as (rows, targets), NaN where a row lacks one.
        weights: The total sample weight of each row.
        groups: The index of each row's group, or None. A group's rows are adjacent.
        folds: The fold of each row.
        unit_ids: Equal for rows that must not validate each other: a group, or near-duplicates.
        row_indices: For each input row, the row that it was merged into, or −1 if its weight was 0.
        unit_weight: The weight of a typical single measurement.
        has_replicates: Whether new rows are likely to repeat these inputs.
        feature_scaler: The map from `X` to the inputs of a kernel.
        target_scaler: The map from `y` to scores.
        supervised_features: The columns of `X` that are fitted to the targets, from neither a
            row's own fold nor the fold that is held out. `X` has their values for fold 0.
        fold_features: Those values for folds 1, 2, …, as (folds − 1, rows, supervised features).
        target_indices: The indices of the columns of `y` among the ensemble's targets.
        streamed_weight: The total weight of further rows, if these are a sample of partitions.
        separates_targets: Whether each target has its own members, as its row weights differ.
    """

    raw_rows: np.ndarray
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    folds: np.ndarray
    unit_ids: np.ndarray
    row_indices: np.ndarray
    unit_weight: float
    has_replicates: bool
    feature_scaler: FeatureScaler
    target_scaler: TargetScaler
    supervised_features: np.ndarray
    fold_features: np.ndarray
    target_indices: np.ndarray
    streamed_weight: float = 0.0
    separates_targets: bool = False

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the dataset of the rows at the distinct indices `rows`, in that order."""
        new_indices = np.full(len(self.X) + 1, -1)  # the last entry maps −1 to itself
        new_indices[rows] = np.arange(len(rows))
        return replace(
            self,
            raw_rows=self.raw_rows[rows],
            X=self.X[rows],
            y=self.y[rows],
            weights=self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            folds=self.folds[rows],
            unit_ids=self.unit_ids[rows],
            row_indices=new_indices[self.row_indices],
            fold_features=self.fold_features[:, rows],
        )

    def split_fold(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows outside `fold`, and of those in it."""
        return np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)

    def drop_rows(self) -> Self:
        """Return a copy with no rows, which is small enough to send to a worker for its scalers."""
        no_rows = np.zeros(0, int)
        return replace(self.select_rows(no_rows), row_indices=no_rows)

    def find_target_groups(self) -> list[np.ndarray]:
        """Return the indices of the targets, grouped by the rows that have them."""
        if self.separates_targets:
            return list(np.arange(self.y.shape[1])[:, None])
        is_missing = np.isnan(self.y)
        if not is_missing.any():
            return [np.arange(self.y.shape[1])]
        patterns = rank_rows(is_missing.T)
        return [np.flatnonzero(patterns == pattern) for pattern in dict.fromkeys(patterns)]

    def select_targets(self, targets: np.ndarray) -> Self:
        """Return the dataset of one group of `targets`, at the rows that have them."""
        if len(targets) == len(self.target_indices):
            return self
        selected = self.select_rows(np.flatnonzero(~np.isnan(self.y[:, targets[0]])))
        return replace(
            selected,
            y=selected.y.take(targets, axis=1),
            unit_ids=rank_rows(selected.unit_ids),
            target_scaler=self.target_scaler.select_targets(targets),
            target_indices=self.target_indices[targets],
            streamed_weight=self.streamed_weight * selected.weights.sum() / self.weights.sum(),
        )

    @property
    def held_out_fold_count(self) -> int:
        """The number of folds that are held out in turn."""
        return len(self.fold_features) + 1

    @property
    def total_weight(self) -> float:
        """The weight of all fitted rows, streamed ones included."""
        return float(self.weights.sum() + self.streamed_weight)

    @cached_property
    def typical_weight(self) -> float:
        """The median weight of a distinct row, which is 1 in `sample`."""
        return float(np.median(np.bincount(self._duplicate_ids, self.weights)))

    @property
    def relative_total_weight(self) -> float:
        """`total_weight` in units of `typical_weight`."""
        return self.total_weight / self.typical_weight

    @cached_property
    def sample(self) -> TrainingSample:
        """The standardized rows, with the supervised features of fold 0."""
        scaler = self.feature_scaler
        return TrainingSample(
            X=scaler.transform(self.X),
            y=self.target_scaler.transform(self.y),
            weights=self.weights / self.typical_weight,
            source_columns=scaler.source_columns[scaler.active_columns],
            groups=self.groups,
            categorical_columns=scaler.categorical_columns,
            jitter_factors=self._compute_jitter_factors(),
        )

    def get_fold_sample(self, fold: int) -> TrainingSample:
        """Return all standardized rows, with the supervised features for holding out `fold`."""
        if fold == 0 or not len(self.supervised_features):
            return self.sample
        X = self.X.copy()
        X[:, self.supervised_features] = self.fold_features[fold - 1]
        return replace(self.sample, X=self.feature_scaler.transform(X))

    def get_likelihood_sample(self, likelihood: Likelihood, fold: int) -> TrainingSample:
        """Return `get_fold_sample(fold)`, with the targets in the units of `likelihood`."""
        sample = self.get_fold_sample(fold)
        return sample if likelihood.is_quadratic else replace(sample, y=self.y)

    def build_learning_sample(self, all_rows: TrainingSample, fold: int | None) -> TrainingSample:
        """Return the first of `all_rows` outside `fold`, centered, with duplicates averaged."""
        rows = np.flatnonzero(self.folds != fold)[:_MAX_LEARNING_ROWS]
        sample = all_rows[rows]
        duplicate_ids = rank_rows(self._duplicate_ids[rows])
        if duplicate_ids.max() + 1 < len(rows):
            sample = replace(
                sample,
                X=average_rows(sample.X, sample.weights, duplicate_ids),
                y=average_rows(sample.y, sample.weights, duplicate_ids),
                weights=np.bincount(duplicate_ids, sample.weights),
                jitter_factors=None,
            )
        return replace(sample, y=sample.y - np.average(sample.y, axis=0, weights=sample.weights))

    def build_embedding(self, fold: int) -> CategoryEmbedding | None:
        """Return the categories' vectors for holding out `fold`, or None if there are none."""
        scaler = self.feature_scaler
        columns = scaler.embedding_columns
        if not len(columns):
            return None
        sample = self.get_fold_sample(fold)
        code_sources = sample.source_columns[scaler.categorical_columns]
        code_positions = code_sources.searchsorted(sample.source_columns[columns])
        code_columns = scaler.categorical_columns[code_positions]
        codes = sample.X[:, code_columns].astype(int)
        standardized_zeros = -scaler.center[columns] / scaler.scale[columns]
        tables = np.repeat(standardized_zeros[:, None], codes.max() + 1, axis=1)
        tables[np.arange(len(columns)), codes] = sample.X[:, columns]
        return CategoryEmbedding(columns, code_columns, tables)

    def expand_frequent_categories(self, X: np.ndarray) -> np.ndarray:
        """Return kernel inputs `X` with each code replaced by indicators of its frequent values."""
        code_columns = self.feature_scaler.categorical_columns
        if not len(code_columns):
            return X
        indicators = [
            X[:, [column]] == codes
            for column, codes in zip(code_columns, self.frequent_codes, strict=True)
        ]
        return np.hstack([X[:, self.sample.numeric_mask], *indicators])

    def _compute_jitter_factors(self) -> np.ndarray | None:
        """Return factors that keep the ridges of equal inputs in inverse ratio to their weights.

        With equal jitter, one replicate in another fold could count as much as a thousand.
        """
        if not self.has_replicates:
            return None
        max_weights = np.zeros(self.unit_ids.max(initial=0) + 1)
        np.maximum.at(max_weights, self.unit_ids, self.weights)
        return max_weights[self.unit_ids] / self.weights

    @cached_property
    def frequent_codes(self) -> list[np.ndarray]:
        """The most frequent codes of each categorical kernel input."""
        codes = self.sample.X[:_MAX_COUNTED_ROWS, self.feature_scaler.categorical_columns]
        return [
            np.argsort(-np.bincount(column), kind="stable")[:_FREQUENT_CATEGORY_COUNT]
            for column in codes.T.astype(int)
        ]

    @cached_property
    def _duplicate_ids(self) -> np.ndarray:
        """An index for each row, shared by near-duplicates whose targets agree too."""
        rows = np.arange(len(self.X))
        if self.groups is not None or self.has_replicates or self.unit_ids.max() + 1 == len(rows):
            return rows
        first_rows = find_first_indices(self.unit_ids)[self.unit_ids]
        tolerance = TARGET_TOLERANCE * self.target_scaler.scale
        agrees_with_first = (np.abs(self.y - self.y[first_rows]) < tolerance).all(axis=1)
        return rank_rows(np.where(agrees_with_first, first_rows, rows))


def average_rows(values: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the weighted mean of the rows of `values` for each of the `labels` 0, 1, 2, …."""

    fractions = weights / np.bincount(labels, weights)[labels]
    return sparse.csr_array((fractions, (labels, np.arange(len(labels))))) @ values
