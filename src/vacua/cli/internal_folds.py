"""The default evaluation of `vacua fit`, which needs no refit.

Each member of the ensemble holds out one fold, so the model of all rows already has out-of-fold
predictions. This needs rows of weight 1 with no exposure.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from vacua.cli import splits, validation
from vacua.cli.validation import ValidationPredictions
from vacua.ensemble.cross_fitting import NO_FOLD, CrossFittedRows, cross_fit_input_rows
from vacua.io.reading import TrainingTable
from vacua.preprocessing.duplicates import rank_rows
from vacua.preprocessing.evaluation_splits import Fold, Split
from vacua.preprocessing.splits import FOLD_COUNT
from vacua.report.assessment import INTERVAL_LEVELS, predict_sampled_intervals
from vacua.report.class_assessment import ClassSetup


def _add_outlier_rows(
    cross_fitted: CrossFittedRows, model: Any, table: TrainingTable, seed: int
) -> CrossFittedRows:
    """Add outliers to the tested rows, at the rate at which the other rows are tested.

    The folds exclude outliers, but new rows will not. No member was trained on them, so the whole
    model predicts them.
    """
    outlier_indices = cross_fitted.outlier_indices
    if not len(outlier_indices) or cross_fitted.intervals is None:
        return cross_fitted
    rng = np.random.default_rng(seed)
    tested_fraction = len(cross_fitted.row_indices) / (len(table.X) - len(outlier_indices))
    shuffled_indices = rng.permutation(outlier_indices)
    sample_size = int(tested_fraction * len(outlier_indices) + rng.random())  # unbiased rounding
    sample_indices = shuffled_indices[:sample_size]

    fold_indices = cross_fitted.fold_indices.copy()
    fold_indices[outlier_indices] = NO_FOLD
    if not sample_size:
        return replace(cross_fitted, fold_indices=fold_indices)
    X = table.X.iloc[sample_indices]
    fold_indices[sample_indices] = rng.integers(cross_fitted.held_out_fold_count, size=len(X))

    interval_fraction = np.mean(~np.isnan(cross_fitted.intervals[:, 0, 0, 0]))
    predictions = model.predict(X).reshape(len(X), -1)
    bounds = predict_sampled_intervals(model, X, math.ceil(interval_fraction * len(X)))
    return replace(
        cross_fitted,
        row_indices=np.append(cross_fitted.row_indices, sample_indices),
        predictions=np.vstack([cross_fitted.predictions, predictions]),
        intervals=np.vstack([cross_fitted.intervals, bounds]),
        fold_indices=fold_indices,
    )


def validate_on_internal_folds(
    table: TrainingTable, model: Any, classes: ClassSetup | None, seed: int
) -> ValidationPredictions | None:
    """Collect a model's out-of-fold predictions, with the folds that gave them.

    Args:
        table: The training table. A warning is added if few minority class rows are tested.
        model: An estimator that was fitted on all rows of `table`.
        classes: The classes, or None for regression.
        seed: The random seed.

    Returns:
        The predictions, or None if the internal folds hold too few distinct rows.
    """
    y = validation.encode_targets(table, classes)
    cross_fitted = cross_fit_input_rows(
        model.ensemble_, y, INTERVAL_LEVELS, validation.MIN_EVALUATION_ROWS
    )
    if cross_fitted is None:
        return None
    cross_fitted = _add_outlier_rows(cross_fitted, model, table, seed)

    # Sort by fold and then by row, which is the order of the baselines' predictions.
    fold_indices = cross_fitted.fold_indices
    order = np.lexsort([cross_fitted.row_indices, fold_indices[cross_fitted.row_indices]])
    row_indices = cross_fitted.row_indices[order]
    is_tested = np.isin(np.arange(len(y)), row_indices)
    folds = [
        Fold(train_mask=fold_indices != k, test_mask=is_tested & (fold_indices == k))
        for k in np.unique(fold_indices[row_indices])
    ]
    if classes:
        _warn_on_few_minority_rows(table, row_indices, classes)

    total_fold_count = round(len(folds) * len(y) / len(row_indices))
    return ValidationPredictions(
        split=Split("random", folds, total_fold_count, cross_fitted.unit_ids),
        row_indices=row_indices,
        fold_indices=rank_rows(fold_indices[row_indices]),
        predictions=cross_fitted.predictions[order],
        bounds=None if cross_fitted.intervals is None else cross_fitted.intervals[order],
    )


def _warn_on_few_minority_rows(
    table: TrainingTable, tested_indices: np.ndarray, classes: ClassSetup
) -> None:
    """Warn if the test set is short of minority class rows, and the table has many more."""
    is_minority = splits.find_minority_rows(table, validation.find_positive_rows(table, classes))
    total_count = is_minority.sum()
    tested_count = is_minority[tested_indices].sum()
    if tested_count < min(splits.MIN_MINORITY_ROWS, total_count / 2):
        table.warnings.append(
            f"The test set has {tested_count:,} of the {total_count:,} rows of the minority "
            f"classes, so its confidence intervals are wide. --folds {FOLD_COUNT} tests on all "
            "rows, and takes longer."
        )
