"""From the rows that a user passes to a `Dataset`: folds, merged rows, features and scaling."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vacua import backends
from vacua.ensemble.dataset import Dataset, average_rows
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.scaling import FeatureScaler, TargetScaler
from vacua.learning.config import TrainingConfig
from vacua.likelihoods import Likelihood
from vacua.preprocessing.columns import Column
from vacua.preprocessing.duplicates import find_first_indices, rank_rows
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.encoder_fitting import MAX_INDICATORS, fit_encoder
from vacua.preprocessing.missing_values import MissingValueMarginalizer
from vacua.preprocessing.schema import Schema
from vacua.preprocessing.splits import FOLD_COUNT, Observations, merge_extra_folds

_MAX_HELD_OUT_MEASUREMENTS = 20_000
_FEATURES_PER_CODE = 5
_FEATURES_PER_KIND = {"number": 1, "date": 6}


@dataclass(frozen=True)
class InputRows:
    """Parsed rows in the user's order.

    Attributes:
        schema: The input columns.
        raw: The parsed cells, of shape (rows, columns).
        y: The encoded targets, of shape (rows, targets), NaN where missing.
        weights: Sample weights of shape (rows,). Rows of weight 0 take no part in a fit.
        groups: The index of each row's label in `labels`, or None.
        labels: The groups' labels, or None.
        precisions: Factors on the weights that are not counts of rows, or None: each row's
            exposure, or the inverse of its known noise variance.
        exposures: The exposures by which `y` was divided, or None.
    """

    schema: Schema
    raw: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    labels: Column | None
    precisions: np.ndarray | None = None
    exposures: np.ndarray | None = None

    @property
    def total_weights(self) -> np.ndarray:
        """The weights times any precisions."""
        return self.weights if self.precisions is None else self.weights * self.precisions

    def exclude_rows(self, is_excluded: np.ndarray) -> Self:
        """Return a copy in which the rows where `is_excluded` have weight 0."""
        return replace(self, weights=np.where(is_excluded, 0.0, self.weights))

    def drop_unweighted_rows(self) -> Self:
        """Return the rows that have a positive weight."""
        is_kept = self.weights > 0
        if is_kept.all():
            return self
        return replace(
            self,
            raw=self.raw[is_kept],
            y=self.y[is_kept],
            weights=self.weights[is_kept],
            groups=None if self.groups is None else self.groups[is_kept],
            precisions=None if self.precisions is None else self.precisions[is_kept],
            exposures=None if self.exposures is None else self.exposures[is_kept],
        )


class PreparedData(NamedTuple):
    """The training rows, what was fitted to encode them, and the measurements that validate."""

    dataset: Dataset
    encoder: Encoder
    marginalizer: MissingValueMarginalizer
    measurements: Measurements


class _Entries(NamedTuple):
    """Observations in folds. One that stands for several measurements has an entry in each fold."""

    observations: np.ndarray
    folds: np.ndarray
    weights: np.ndarray
    groups: np.ndarray


def prepare_dataset(
    input_rows: InputRows,
    likelihood: Likelihood,
    config: TrainingConfig,
    rng: np.random.Generator,
) -> PreparedData:
    """Assign folds, merge equal rows, shuffle them, and fit the encoder and the scalers.

    The result depends on `rng`, and not on the order of the `input_rows`.
    """
    rows = input_rows.drop_unweighted_rows()
    is_missing = np.isnan(rows.y)
    y = np.where(is_missing, np.nanmedian(rows.y, axis=0), rows.y) if is_missing.any() else rows.y
    observations = Observations.from_rows(
        rows.raw, rows.schema.text_mask, y, rows.weights, rows.groups
    )
    exposures = _average_by_observation(rows.exposures, rows.weights, observations)
    precisions = _average_by_observation(rows.precisions, rows.weights, observations)
    observations = replace(observations, weights=observations.weights * precisions)
    y = y[observations.row_indices]
    is_missing = is_missing[observations.row_indices]
    target_scaler = TargetScaler.fit(y, is_missing, observations.weights, likelihood)
    has_replicates = observations.replicate_counts is not None
    sample_size = _count_measurements(observations)
    unit_weight = _compute_unit_weight(observations)

    fold_count = config.compute_fold_count(sample_size)
    entries = _assign_entries(observations, target_scaler.transform(y), fold_count, rng)
    entries = _hold_out_each_target(entries, observations.unit_ids, is_missing, rng)
    entry_rows, first_entries = _merge_and_shuffle(entries, observations, is_missing, rng)
    first_observations = entries.observations[first_entries]
    folds = entries.folds[first_entries]
    weights = np.bincount(entry_rows, entries.weights)
    mean_y = average_rows(y[entries.observations], entries.weights, entry_rows)
    scores = target_scaler.transform(mean_y)

    held_out_fold_count = min(config.compute_member_count(sample_size), entries.folds.max() + 1)
    encoded = fit_encoder(
        rows.schema,
        rows.raw[observations.row_indices[first_observations]],
        scores,
        weights / unit_weight,
        folds,
        held_out_fold_count,
        config.features,
        has_replicates,
    )
    encoder = encoded.encoder

    row_indices = np.full(len(input_rows.y), -1)
    observation_rows = entry_rows[find_first_indices(entries.observations)]
    row_indices[input_rows.weights > 0] = observation_rows[observations.observation_indices]
    unit_ids = observations.input_ids if has_replicates else observations.unit_ids
    dataset = Dataset(
        raw_rows=encoded.raw,
        X=encoded.X,
        y=np.where(is_missing[first_observations], np.nan, mean_y),
        weights=weights,
        groups=None if rows.groups is None else entries.groups[first_entries],
        folds=folds,
        unit_ids=unit_ids[first_observations],
        row_indices=row_indices,
        unit_weight=unit_weight,
        has_replicates=has_replicates,
        feature_scaler=FeatureScaler.fit(encoder, encoded.X, weights, has_replicates),
        target_scaler=target_scaler,
        supervised_features=encoded.supervised_features,
        fold_features=encoded.fold_features,
        target_indices=np.arange(y.shape[1]),
        separates_targets=not likelihood.is_quadratic and y.shape[1] > 1,
    )

    held_out = rng.permutation(np.flatnonzero(entries.folds < held_out_fold_count))
    held_out = held_out[:_MAX_HELD_OUT_MEASUREMENTS]
    observed_y = np.where(is_missing, np.nan, y)
    measurements = Measurements(
        row_indices=entry_rows[held_out],
        y=target_scaler.transform(observed_y[entries.observations[held_out]]),
        weights=entries.weights[held_out] / unit_weight,
        exposures=exposures[entries.observations[held_out]],
    )
    held_out_fraction = entries.weights[held_out].sum() / entries.weights.sum()
    marginalizer = MissingValueMarginalizer.fit(
        encoder, encoded.raw, scores, weights / unit_weight, held_out_fraction
    )
    return PreparedData(dataset, encoder, marginalizer, measurements)


def require_fit_memory(
    schema: Schema, row_count: int, target_count: int, config: TrainingConfig
) -> None:
    """Raise MemoryError unless `row_count` rows, their features and their targets fit in memory."""
    max_text_width = _FEATURES_PER_CODE if "codes" in config.features else MAX_INDICATORS
    feature_count = sum(
        _FEATURES_PER_KIND.get(column.kind) or min(len(column.categories), max_text_width)
        for column in schema.columns
    )
    bytes_per_row = 16 * len(schema.columns) + 40 * feature_count + 128 * target_count + 200
    backends.require_memory(
        row_count * bytes_per_row,
        f"A fit on {row_count:,} rows and about {feature_count:,} encoded columns",
        "Pass a Parquet path, a memory map or a Dask frame, which are read in parts.",
    )


def _average_by_observation(
    values: np.ndarray | None, weights: np.ndarray, observations: Observations
) -> np.ndarray:
    """Return the weighted mean of the rows' `values` for each observation, or ones for None."""
    if values is None:
        return np.ones(len(observations.weights))
    return np.bincount(observations.observation_indices, weights * values) / observations.weights


def _count_measurements(observations: Observations) -> int:
    """Return the sample size that sets the numbers of folds and members."""
    count = len(observations.weights)
    if observations.groups is not None:
        return count
    if observations.replicate_counts is not None:
        count = observations.replicate_counts.sum()
    return int(min(count, FOLD_COUNT * (observations.input_ids.max() + 1)))


def _compute_unit_weight(observations: Observations) -> float:
    """Return the median weight of a single measurement."""
    if observations.replicate_counts is None:
        return float(np.median(observations.weights))
    return float(np.median(observations.weights / observations.replicate_counts))


def _assign_entries(
    observations: Observations, scores: np.ndarray, fold_count: int, rng: np.random.Generator
) -> _Entries:
    """Split into `fold_count` folds, then merge all but fold 0 into `FOLD_COUNT` − 1 of them."""
    indices, folds, weights = observations.split_into_folds(scores, fold_count, rng)
    folds = merge_extra_folds(folds)
    if observations.groups is None:
        return _Entries(indices, folds, weights, groups=np.zeros(len(indices), int))
    return _Entries(indices, folds, weights, groups=observations.groups[indices])


def _hold_out_each_target(
    entries: _Entries, unit_ids: np.ndarray, is_missing: np.ndarray, rng: np.random.Generator
) -> _Entries:
    """Move a unit to fold 0 for each target that has no value there to select its kernels by."""
    folds = entries.folds.copy()
    entry_units = unit_ids[entries.observations]
    for is_observed in ~is_missing[entries.observations].T:
        if folds[is_observed].all():
            folds[entry_units == rng.choice(entry_units[is_observed])] = 0
    return entries._replace(folds=rank_rows(folds))


def _merge_and_shuffle(
    entries: _Entries, observations: Observations, is_missing: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the dataset row of each entry, and the first entry of each row.

    Entries with equal inputs, group, fold and missing targets share a row, which shortens the
    solves. The rows are shuffled by group, with fold 0 last.
    """
    missing_patterns = is_missing[entries.observations].T[is_missing.any(axis=0)]
    input_ids = observations.input_ids[entries.observations]
    merged_ids = rank_rows(input_ids, entries.groups, entries.folds, *missing_patterns)
    first_entries = find_first_indices(merged_ids)
    row_keys = rng.random(len(first_entries))
    group_keys = rng.random(entries.groups.max() + 1)[entries.groups[first_entries]]
    order = np.lexsort([row_keys, group_keys, entries.folds[first_entries] == 0])
    return np.argsort(order)[merged_ids], first_entries[order]
