"""Train/test splits of a whole table, for evaluating a model by refitting it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from vacua.preprocessing.schema import Schema
from vacua.preprocessing.splits import Observations, assign_folds, select_holdout

_TIME_FOLD_FRACTION = 0.5  # the latest fraction of the rows, which time series folds divide
_TIME_BLOCK_COUNT = 20  # consecutive blocks of test rows, which are treated as independent


class Fold(NamedTuple):
    """Boolean masks of the rows to train on and to test on."""

    train_mask: np.ndarray
    test_mask: np.ndarray


@dataclass(frozen=True)
class Split:
    """The folds that an evaluation uses.

    Attributes:
        strategy: "random", "group" or "time".
        folds: The folds to evaluate.
        total_fold_count: The number of folds that the rows were divided into, used or not.
        unit_ids: An id for each row, shared by duplicates and by the rows of a group.
        times: The rank of each row's time, for the "time" strategy.
    """

    strategy: str
    folds: list[Fold]
    total_fold_count: int
    unit_ids: np.ndarray
    times: np.ndarray | None = None

    def compute_cluster_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return an id for each of `row_indices`, shared by rows whose errors may be correlated."""
        if self.times is None:
            return self.unit_ids[row_indices]
        times = self.times[row_indices]
        ranks = np.searchsorted(np.sort(times), times)
        return ranks * _TIME_BLOCK_COUNT // len(row_indices)


class RowSplitter:
    """Draws test sets that never separate duplicates or a group, nor precede the training rows.

    Args:
        X: The inputs.
        y: Complete targets of shape (rows, targets), or the class indices as one column.
        class_indices: Each row's class, by which a holdout is stratified, or None.
        groups: Each row's group index, or None.
        times: The rank of each row's time, or None.
        seed: The seed of the random draws.
    """

    def __init__(
        self,
        X: pd.DataFrame,
        y: np.ndarray,
        class_indices: np.ndarray | None,
        groups: np.ndarray | None,
        times: np.ndarray | None,
        seed: int,
    ) -> None:
        self._y = y
        self._class_indices = class_indices
        schema = Schema.from_table(X)
        observations = Observations.from_rows(
            schema.parse_table(X), schema.text_mask, y, np.ones(len(y)), groups
        )
        self.unit_ids = observations.compute_row_units()
        self._times = times
        if groups is not None:
            self.strategy = "group"
        else:
            self.strategy = "random" if times is None else "time"
        # A separate stream: the seed's own permutation would undo a shuffle made with that seed.
        self._rng = np.random.default_rng([seed, *b"split"])

    def draw_holdout(self, fraction: float) -> np.ndarray:
        """Return the mask of a test set with about this `fraction` of the rows."""
        if self._times is not None:
            return select_holdout(self._times, None, fraction, None)
        strata = self._class_indices if self.strategy == "random" else None
        return select_holdout(self.unit_ids, strata, fraction, self._rng)

    def draw_folds(self, fold_count: int) -> list[np.ndarray]:
        """Return the masks of up to `fold_count` disjoint test sets."""
        if self._times is None:
            fold_indices = assign_folds(self.unit_ids, self._y, fold_count, self._rng)
            return [fold_indices == k for k in range(fold_indices.max() + 1)]
        fractions = np.linspace(0, _TIME_FOLD_FRACTION, min(fold_count, len(self._y)) + 1)
        nested_masks = [self.draw_holdout(fraction) for fraction in fractions]
        test_masks = [larger & ~smaller for smaller, larger in pairwise(nested_masks)]
        return [mask for mask in test_masks if mask.any()]

    def build_split(self, test_masks: list[np.ndarray], total_fold_count: int) -> Split:
        """Return the split that tests on the nonempty `test_masks`, out of `total_fold_count`."""
        folds = [Fold(self._compute_train_mask(mask), mask) for mask in test_masks if mask.any()]
        return Split(self.strategy, folds, total_fold_count, self.unit_ids, self._times)

    def _compute_train_mask(self, test_mask: np.ndarray) -> np.ndarray:
        """Select the other rows or, in a time series, earlier rows that duplicate no test row."""
        if self._times is None:
            return ~test_mask
        is_earlier = self._times < self._times[test_mask].min()
        return is_earlier & ~np.isin(self.unit_ids, self.unit_ids[test_mask])
