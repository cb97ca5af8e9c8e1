"""All splitting of rows into folds and holdouts, so that no fit is tested on a duplicate of a row.

A unit is a set of rows that must stay on one side of every split: duplicates, near-duplicates or
one group. `Observations` finds the units of a table, and the functions here split by unit.

scikit-learn's splitters do not replace these. None stratifies a continuous target, and none
stratifies a holdout while it keeps groups whole. benchmarks/preprocessing_libraries.py measures
what the nearest ones would cost.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vacua.preprocessing.duplicates import (
    find_first_indices,
    find_near_duplicates,
    label_connected_components,
    rank_rows,
)

FOLD_COUNT = 5
TARGET_TOLERANCE = 0.05  # in standard deviations: targets that are closer count as equal
# Equal rows are replicates if more than this fraction of the rows has an input that also occurs
# with another target.
_MIN_CONFLICTING_FRACTION = 0.2


class FoldAssignment(NamedTuple):
    """Entries that each put a part of an observation's weight into one fold."""

    observation_indices: np.ndarray
    folds: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Observations:
    """The distinct rows of a table, in an order that does not depend on the table's order.

    Where inputs recur by chance, as in a survey, equal rows are replicates: separate measurements,
    which may go into different folds. Otherwise they are duplicates, which may not.

    Attributes:
        observation_indices: The observation of each row of the table.
        row_indices: For each observation, a row of the table that has its values.
        weights: The total weight of each observation.
        input_ids: An integer for each observation, shared by those with equal inputs.
        groups: The group of each observation, or None.
        unit_ids: An integer for each observation, shared by those that must stay together.
        replicate_counts: The number of separate measurements that each observation stands for, or
            None if equal rows are duplicates.
    """

    observation_indices: np.ndarray
    row_indices: np.ndarray
    weights: np.ndarray
    input_ids: np.ndarray
    groups: np.ndarray | None
    unit_ids: np.ndarray
    replicate_counts: np.ndarray | None

    @classmethod
    def from_rows(
        cls,
        raw: np.ndarray,
        text_mask: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
    ) -> Self:
        """Find the observations and the units of a table.

        Args:
            raw: The inputs (rows, columns), as `Schema.parse_table` gives them.
            text_mask: Which columns of `raw` hold category codes.
            y: The targets (rows, targets).
            weights: The positive weight (rows,) of each row.
            groups: The group (rows,) of each row, numbered from 0, or None.
        """
        row_input_ids = rank_rows(raw)
        if groups is None:
            observation_indices = rank_rows(row_input_ids, y)
        else:
            observation_indices = rank_rows(row_input_ids, y, groups)
        row_indices = find_first_indices(observation_indices)
        input_ids = row_input_ids[row_indices]
        total_weights = np.bincount(observation_indices, weights)
        are_frequency_weights = bool((weights % 1 == 0).all())
        frequencies = total_weights if are_frequency_weights else np.bincount(observation_indices)
        replicate_counts = _count_replicates(raw, text_mask, y, row_indices, input_ids, frequencies)

        unit_ids = np.arange(len(row_indices))
        if replicate_counts is None:
            equal_pairs = [unit_ids, find_first_indices(input_ids)[input_ids]]
            near_pairs = find_near_duplicates(raw, text_mask, y, row_indices)
            left, right = np.hstack([equal_pairs, near_pairs])
            unit_ids = label_connected_components(len(row_indices), left, right)
        observation_groups = None
        if groups is not None:
            observation_groups = groups[row_indices]
            unit_ids = _merge_groups(observation_groups, unit_ids)
            replicate_counts = None
        return cls(
            observation_indices=observation_indices,
            row_indices=row_indices,
            weights=total_weights,
            input_ids=input_ids,
            groups=observation_groups,
            unit_ids=unit_ids,
            replicate_counts=replicate_counts,
        )

    def compute_row_units(self) -> np.ndarray:
        """Return the unit of each row of the table, numbered in the order of first occurrence."""
        unit_ids = self.unit_ids[self.observation_indices]
        first_rows = find_first_indices(unit_ids)[unit_ids]
        if self.replicate_counts is not None:
            is_replicate = self.replicate_counts[self.observation_indices] > 1
            first_rows = np.where(is_replicate, np.arange(len(unit_ids)), first_rows)
        return rank_rows(first_rows)

    def split_into_folds(
        self, y: np.ndarray, fold_count: int, rng: np.random.Generator
    ) -> FoldAssignment:
        """Assign the observations, whose targets are y, to at most `fold_count` folds by `rng`.

        An observation that stands for several measurements has an entry in each of their folds.
        """
        if self.replicate_counts is None or self.replicate_counts.max() == 1:
            folds = assign_folds(self.unit_ids, y, fold_count, rng)
            return FoldAssignment(np.arange(len(y)), folds, self.weights)
        counts = rng.multinomial(self.replicate_counts, np.full(fold_count, 1 / fold_count))
        indices, folds = counts.nonzero()
        replicate_weights = self.weights / self.replicate_counts
        return FoldAssignment(
            observation_indices=indices,
            folds=rank_rows(folds),  # renumbered without the empty folds
            weights=counts[indices, folds] * replicate_weights[indices],
        )


def _merge_groups(groups: np.ndarray, duplicate_ids: np.ndarray) -> np.ndarray:
    """Return unit ids that join the groups which share a duplicate, if enough is left to split."""
    duplicate_groups = groups[find_first_indices(duplicate_ids)[duplicate_ids]]
    merged_ids = label_connected_components(groups.max() + 1, groups, duplicate_groups)[groups]
    if np.bincount(merged_ids).max() <= len(groups) / FOLD_COUNT:
        return merged_ids
    return groups


def _count_replicates(
    raw: np.ndarray,
    text_mask: np.ndarray,
    y: np.ndarray,
    row_indices: np.ndarray,
    input_ids: np.ndarray,
    frequencies: np.ndarray,
) -> np.ndarray | None:
    """Return each observation's number of measurements, or None if inputs are unlikely to recur.

    `raw` and y are of all rows. The last three parameters have an entry for each observation.
    """
    input_count = input_ids.max() + 1
    row_count = frequencies.sum()
    if input_count == row_count:
        return None
    first_indices = find_first_indices(input_ids)
    y = y[row_indices]
    differences = np.abs(y - y[first_indices[input_ids]])
    differs_from_first = (differences > TARGET_TOLERANCE * y.std(axis=0)).any(axis=1)
    is_conflicting_input = np.bincount(input_ids, differs_from_first) > 0
    conflicting_row_count = frequencies[is_conflicting_input[input_ids]].sum()
    if (
        conflicting_row_count > _MIN_CONFLICTING_FRACTION * row_count
        and row_count >= min(10, input_count) + input_count
    ):
        # Survey weights make every row look repeated, so the rarest row counts as one measurement.
        unit_frequency = 1 if is_conflicting_input.all() else frequencies.min()
        # A target that no other input has is not repeated by chance.
        target_ids = rank_rows(y)
        is_common_target = (np.bincount(target_ids)[target_ids] > 1) | (input_count == 1)
        return np.where(is_common_target, np.round(frequencies / unit_frequency), 1).astype(int)
    if row_count >= 4 * input_count and _is_dense_grid(raw[row_indices[first_indices]], text_mask):
        return frequencies.astype(int)  # the table is a lookup table
    return None


def _is_dense_grid(distinct_inputs: np.ndarray, text_mask: np.ndarray) -> bool:
    """Return whether the columns have few values, and at least half of the combinations occur."""
    input_count = len(distinct_inputs)
    combination_count = 1
    for column, is_text in zip(distinct_inputs.T, text_mask, strict=True):
        value_count = len(np.unique(column))
        combination_count *= value_count
        is_discrete = is_text or value_count <= max(input_count / 2, 5)
        if combination_count > 2 * input_count or not is_discrete:
            return False
    return True


def assign_folds(
    unit_ids: np.ndarray, y: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Assign whole units to folds, stratified by their mean target.

    The units are sorted by target, and each run of `fold_count` units goes to different folds.

    Args:
        unit_ids: The unit (rows,) of each row, numbered from 0 without gaps.
        y: The targets (rows, targets): continuous values, class indices or one-hot classes.
        fold_count: The number of folds. With fewer units, each unit is a fold.
        rng: The source of the random order within each run, and among ties.

    Returns:
        The fold (rows,) of each row. Fold 0 is the one whose size is nearest to the mean size.
    """
    unit_count = unit_ids.max() + 1
    fold_count = min(fold_count, unit_count)
    sort_keys = y @ np.arange(1, y.shape[1] + 1)
    unit_keys = np.bincount(unit_ids, sort_keys) / np.bincount(unit_ids)
    order = np.lexsort([rng.random(unit_count), unit_keys])
    run_count = math.ceil(unit_count / fold_count)
    shuffled_runs = rng.random((run_count, fold_count)).argsort(axis=1)
    unit_folds = np.empty(unit_count, int)
    unit_folds[order] = shuffled_runs.ravel()[:unit_count]
    folds = unit_folds[unit_ids]
    size_deviations = np.abs(np.bincount(folds) - len(unit_ids) / fold_count)
    fold_ranks = np.argsort(np.argsort(size_deviations, kind="stable"))
    return fold_ranks[folds]


def merge_extra_folds(folds: np.ndarray) -> np.ndarray:
    """Return `folds` with those from FOLD_COUNT on merged into folds 1 to FOLD_COUNT − 1.

    Fold 0 keeps its size, so a split into many folds gives a small first holdout.
    """
    return np.where(folds < FOLD_COUNT, folds, 1 + folds % (FOLD_COUNT - 1))


def assign_random_folds(
    unit_ids: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a fold in range(fold_count) for each row, with whole units shuffled by `rng`.

    `unit_ids` (rows,) are nonnegative, and may have gaps. The folds are not stratified.
    """
    return rng.permutation(unit_ids.max() + 1)[unit_ids] % fold_count


def select_holdout(
    unit_ids: np.ndarray,
    class_ids: np.ndarray | None,
    fraction: float,
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Select whole units that hold about `fraction` of the rows.

    Args:
        unit_ids: The unit (rows,) of each row, numbered from 0 without gaps.
        class_ids: The class (rows,) of each row, or None. Each class gives `fraction` of its rows,
            and keeps at least one unit for training. A unit has the class of its first row.
        fraction: The fraction of the rows to hold out.
        rng: The source of the random choice. With None, the units with the highest ids are chosen.

    Returns:
        A boolean mask (rows,) of the held-out rows.
    """
    unit_count = unit_ids.max() + 1
    unit_sizes = np.bincount(unit_ids)
    order = np.arange(unit_count) if rng is None else rng.permutation(unit_count)
    if class_ids is None:
        strata = np.zeros(unit_count, int)
    else:
        strata = class_ids[find_first_indices(unit_ids)]
    is_held_out = np.zeros(unit_count, bool)
    for stratum in np.unique(strata):
        stratum_units = order[strata[order] == stratum]
        cumulative_sizes = unit_sizes[stratum_units].cumsum()
        training_size = (1 - fraction) * cumulative_sizes[-1]
        training_unit_count = np.abs(cumulative_sizes - training_size).argmin() + 1
        is_held_out[stratum_units[training_unit_count:]] = True
    return is_held_out[unit_ids]


def split_last_fold(row_count: int, *, round_up: bool = False) -> tuple[slice, slice]:
    """Return slices of the training rows and of the last 1 / FOLD_COUNT of `row_count` rows.

    The rows must already be in random order. `round_up` rounds the held-out count up, not down.
    """
    held_out_count = math.ceil(row_count / FOLD_COUNT) if round_up else row_count // FOLD_COUNT
    training_count = row_count - held_out_count
    return slice(training_count), slice(training_count, row_count)
