"""The rows that `vacua fit` tests on, when it is evaluated by refitting.

That is one holdout if it is large enough, and otherwise as many folds as a large test set needs.
"""

import numpy as np
import pandas as pd

from vacua.io.reading import TrainingTable
from vacua.preprocessing.evaluation_splits import RowSplitter, Split
from vacua.preprocessing.splits import FOLD_COUNT

# A test set is large enough with this many rows, independent units, and minority class rows.
_MIN_TEST_ROWS = 500
_MIN_TEST_UNITS = 50
MIN_MINORITY_ROWS = 100
_UNIT_NAMES = {"random": "distinct rows", "group": "groups", "time": "times in its later half"}


def choose_split(
    table: TrainingTable,
    seed: int,
    *,
    holdout_fraction: float | None = None,
    fold_count: int | None = None,
    use_all_folds: bool = False,
    is_positive: np.ndarray | None = None,
) -> Split:
    """Choose the rows to evaluate on.

    Args:
        table: The training table.
        seed: The random seed.
        holdout_fraction: If set, use one holdout of this fraction of the rows.
        fold_count: If set, use this many folds.
        use_all_folds: Whether to use every default fold, even if fewer would be large enough.
        is_positive: Which rows have the positive class, if the user named one.

    Raises:
        ValueError: If the table cannot be divided into `fold_count` folds.
    """
    splitter = _create_splitter(table, seed)
    if holdout_fraction:
        return splitter.build_split([splitter.draw_holdout(holdout_fraction)], 1)

    if fold_count or use_all_folds:
        test_masks = splitter.draw_folds(fold_count or FOLD_COUNT)
        if fold_count and len(test_masks) < fold_count:
            raise ValueError(
                f"--folds {fold_count} needs more {_UNIT_NAMES[splitter.strategy]} than the table "
                f"has. It can be split into {len(test_masks)}."
            )
        return splitter.build_split(test_masks, len(test_masks))

    is_minority = find_minority_rows(table, is_positive) if table.task == "classification" else None

    def is_large_enough(test_mask: np.ndarray) -> bool:
        if is_minority is not None and is_minority[test_mask].sum() < MIN_MINORITY_ROWS:
            return False
        unit_count = len(np.unique(splitter.unit_ids[test_mask]))
        return bool(test_mask.sum() >= _MIN_TEST_ROWS and unit_count >= _MIN_TEST_UNITS)

    holdout_mask = splitter.draw_holdout(1 / FOLD_COUNT)
    if is_large_enough(holdout_mask):
        return splitter.build_split([holdout_mask], 1)
    test_masks = splitter.draw_folds(FOLD_COUNT)
    for count in range(1, len(test_masks)):
        if is_large_enough(np.any(test_masks[:count], axis=0)):
            return splitter.build_split(test_masks[:count], len(test_masks))
    return splitter.build_split(test_masks, len(test_masks))


def _create_splitter(table: TrainingTable, seed: int) -> RowSplitter:
    class_indices = None
    if table.task == "classification":
        class_indices = pd.factorize(table.y.iloc[:, 0], sort=True)[0]
        y = class_indices[:, None].astype(float)
    else:
        y = table.y.fillna(table.y.median()).to_numpy(float)
    return RowSplitter(table.X, y, class_indices, table.groups, table.times, seed)


def find_minority_rows(table: TrainingTable, is_positive: np.ndarray | None) -> np.ndarray:
    """Return a mask of the rows of `table` outside its majority class.

    If `is_positive` is given, the two classes are the positive rows and all others.
    """
    labels = table.y.iloc[:, 0] if is_positive is None else is_positive
    class_indices = pd.factorize(labels, sort=True)[0]
    return class_indices != np.bincount(class_indices).argmax()
