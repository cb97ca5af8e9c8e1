"""Cross-validation for `vacua fit`: out-of-fold predictions of the model and the baselines."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.cli import outputs
from vacua.estimators.losses import resolve_loss
from vacua.io.reading import TrainingTable
from vacua.io.sources import TableSource
from vacua.io.writing import write_table
from vacua.likelihoods import TweedieLikelihood
from vacua.preprocessing.evaluation_splits import Fold, Split
from vacua.report import assessment, deviance, summaries
from vacua.report.assessment import REPORTED_LEVEL, REPORTED_LEVEL_INDEX
from vacua.report.baselines import predict_baselines
from vacua.report.class_assessment import ClassSetup, evaluate_classification
from vacua.report.seasonal_naive import predict_seasonal_naive
from vacua.report.summaries import MODEL_NAME, SEASONAL_BASELINE

MIN_EVALUATION_ROWS = 10
_MIN_TARGET_VALUES = 3  # on each side of a split, if some rows lack a target


@dataclass(frozen=True)
class ValidationPredictions:
    """Predictions for the tested rows of a table, each by models that were not trained on it.

    Attributes:
        split: The split that the rows were tested under.
        row_indices: The tested rows, sorted by fold and then by row, of shape (n,).
        fold_indices: The fold of each, counted from 0, of shape (n,).
        predictions: The model's predictions or probabilities, of shape (n, outputs).
        bounds: For regression, the model's intervals as from `predict_sampled_intervals`.
    """

    split: Split
    row_indices: np.ndarray
    fold_indices: np.ndarray
    predictions: np.ndarray
    bounds: np.ndarray | None


def select_usable_folds(table: TrainingTable, folds: list[Fold], loss: str) -> list[Fold]:
    """Return the `folds` that leave enough of `table` to train on under `loss`.

    The table's warnings explain the others.
    """
    folds = [fold for fold in folds if fold.train_mask.sum() > 1]
    if len(table.X) < MIN_EVALUATION_ROWS or not folds:
        table.warnings.append("There are too few rows to hold some out, so the model is untested.")
        return []

    if table.task == "classification":
        labels = table.y.iloc[:, 0]
        usable_folds = [fold for fold in folds if labels[fold.train_mask].nunique() > 1]
        if not usable_folds:
            table.warnings.append(
                "The split leaves one class to train on, so the model is untested."
            )
        elif len(usable_folds) < len(folds):
            table.warnings.append(
                "A fold that leaves one class to train on is excluded from the evaluation."
            )
        return usable_folds

    is_positive = table.y.to_numpy(float) > 0
    has_positive_targets = all(is_positive[fold.train_mask].any(axis=0).all() for fold in folds)
    if resolve_loss(loss).has_log_link and not has_positive_targets:
        table.warnings.append(
            "A target has too few positive values to hold some out, so the model is untested."
        )
        return []

    is_labeled = table.y.notna().to_numpy()
    if is_labeled.all():
        return folds
    tested_mask = np.any([fold.test_mask for fold in folds], axis=0)
    row_masks = [tested_mask, *(fold.train_mask for fold in folds)]
    if min(is_labeled[mask].sum(axis=0).min() for mask in row_masks) < _MIN_TARGET_VALUES:
        table.warnings.append(
            "A target has too few values to hold some out, so the model is untested."
        )
        return []
    return folds


def cross_validate(
    table: TrainingTable,
    split: Split,
    fit_fold: Callable[[int, np.ndarray], Any],
    classes: ClassSetup | None,
    needs_all_intervals: bool,
) -> ValidationPredictions:
    """Fit a model for each fold, and predict its test rows.

    Args:
        table: The training table. A warning is added if a test row's class was not trained on.
        split: The folds.
        fit_fold: Takes a fold's index and its training mask, and returns a fitted estimator.
        classes: The classes of the whole table, or None for regression.
        needs_all_intervals: Whether every row gets a 90% prediction interval, or only a sample.
    """
    y = encode_targets(table, classes)
    max_interval_rows = math.ceil(assessment.MAX_INTERVAL_ROWS / len(split.folds))
    fold_predictions = []
    fold_bounds = []
    is_unseen_class = np.zeros(y.shape[1], bool)
    for fold_index, fold in enumerate(split.folds):
        model = fit_fold(fold_index, fold.train_mask)
        X = table.X[fold.test_mask]
        if classes:
            is_trained_class = y[fold.train_mask].any(axis=0)
            predictions = np.zeros((len(X), y.shape[1]))
            predictions[:, is_trained_class] = model.predict_proba(X)
            is_unseen_class |= y[fold.test_mask].any(axis=0) & ~is_trained_class
        else:
            factors = table.factors.select_rows(fold.test_mask)
            predictions = assessment.predict_totals(model, X, factors)
            bounds = assessment.predict_sampled_intervals(
                model, X, max_interval_rows, factors.exposures
            )
            if needs_all_intervals:
                intervals = model.predict_interval(X, REPORTED_LEVEL, exposure=factors.exposures)
                bounds[:, :, REPORTED_LEVEL_INDEX] = intervals.reshape(len(X), -1, 2)
            fold_bounds.append(bounds)
        fold_predictions.append(predictions)

    if classes and is_unseen_class.any():
        unseen_labels = [classes.labels[k] for k in np.flatnonzero(is_unseen_class).tolist()]
        table.warnings.append(summaries.describe_unseen_classes(unseen_labels))
    fold_rows = [np.flatnonzero(fold.test_mask) for fold in split.folds]
    return ValidationPredictions(
        split=split,
        row_indices=np.concatenate(fold_rows),
        fold_indices=np.repeat(np.arange(len(fold_rows)), [len(rows) for rows in fold_rows]),
        predictions=np.vstack(fold_predictions),
        bounds=np.vstack(fold_bounds) if fold_bounds else None,
    )


def encode_targets(table: TrainingTable, classes: ClassSetup | None) -> np.ndarray:
    """Return the targets of `table` as (rows, outputs), one-hot encoded if there are `classes`."""
    if classes is None:
        return table.y.to_numpy(float)
    class_indices = pd.Index(classes.labels).get_indexer(table.y.iloc[:, 0])
    return np.eye(len(classes.labels))[class_indices]


def _predict_fold_baselines(
    model: Any,
    table: TrainingTable,
    y: np.ndarray,
    folds: list[Fold],
    likelihood: TweedieLikelihood | None,
) -> dict[str, np.ndarray]:
    """Return each baseline's predictions for the test rows of `folds`, fold after fold.

    The baselines see `table` as the encoder of `model` parses it. y is from `encode_targets`. Like
    the model, they fit rates, weighted by the exposures. With a `likelihood`, a GLM is among them.
    So is the seasonal naive forecast, for a regression with a time column.
    """
    exposures = table.factors.get_exposures(len(y))
    weights = table.factors.get_weights(len(y)) * exposures
    rates = y / exposures[:, None]
    raw_rows = model.encoder_.parse_table(table.X)
    derived_column_count = raw_rows.shape[1] - model.n_features_in_
    is_categorical = np.pad(model.encoder_.text_mask, (0, derived_column_count))
    fold_predictions = [
        predict_baselines(
            raw_rows[fold.train_mask],
            rates[fold.train_mask],
            raw_rows[fold.test_mask],
            is_categorical=is_categorical,
            is_classification=table.task == "classification",
            weights=weights[fold.train_mask],
            likelihood=likelihood,
        )
        for fold in folds
    ]
    if table.time_values is not None and table.task == "regression":
        for predictions, fold in zip(fold_predictions, folds, strict=True):
            predictions[SEASONAL_BASELINE] = predict_seasonal_naive(
                table.X, rates, table.time_values, weights, fold.train_mask, fold.test_mask
            )
    test_exposures = np.concatenate([exposures[fold.test_mask] for fold in folds])[:, None]
    return {
        name: np.vstack([predictions[name] for predictions in fold_predictions]) * test_exposures
        for name in fold_predictions[0]
    }


def find_positive_rows(table: TrainingTable, classes: ClassSetup | None) -> np.ndarray | None:
    """Return a mask of the rows of `table` in the positive class, if `classes` has one."""
    if classes is None or classes.positive_index is None:
        return None
    return table.y.iloc[:, 0].to_numpy() == classes.labels[classes.positive_index]


def evaluate_predictions(
    model: Any, table: TrainingTable, validation: ValidationPredictions, classes: ClassSetup | None
) -> dict[str, Any]:
    """Fit the baselines on the folds of `validation`, and return the evaluation record.

    `model` was fitted on all rows of `table`. `classes` is None for regression.
    """
    all_y = encode_targets(table, classes)
    likelihood = None if classes else deviance.select_likelihood(model, all_y, table.factors)
    predictions = {
        MODEL_NAME: validation.predictions,
        **_predict_fold_baselines(model, table, all_y, validation.split.folds, likelihood),
    }

    factors = table.factors.select_rows(validation.row_indices)
    y = table.y.iloc[validation.row_indices]
    cluster_ids = validation.split.compute_cluster_ids(validation.row_indices)
    if classes:
        weights = factors.get_weights(len(y))
        targets = [
            evaluate_classification(predictions, y.iloc[:, 0], classes, cluster_ids, weights)
        ]
    else:
        assert validation.bounds is not None
        targets = assessment.evaluate_regression(
            predictions, validation.bounds, y, cluster_ids, factors, likelihood
        )
    return {
        "rows": len(y),
        "split": validation.split.strategy,
        "folds": int(validation.fold_indices.max()) + 1,
        "folds_dealt": validation.split.total_fold_count,
        "weighted": factors.weights is not None,
        "targets": targets,
    }


def write_predictions(
    path: Path,
    source: TableSource,
    table: TrainingTable,
    validation: ValidationPredictions,
    classes: ClassSetup | None,
) -> None:
    """Write out-of-fold predictions in the format of `vacua predict`, with a "fold" column.

    Args:
        path: The file to write.
        source: The training file. All its rows are written, with empty cells for untested ones.
        table: The table that was read from `source`.
        validation: The predictions.
        classes: The classes, or None for regression.
    """
    predictions = validation.predictions
    if classes:
        labels = np.array(classes.labels)
        predicted_labels = labels[classes.rule.predict_class_indices(predictions)]
        columns = outputs.build_classification_columns(predicted_labels, predictions, labels)
    else:
        assert validation.bounds is not None
        intervals = validation.bounds[:, :, REPORTED_LEVEL_INDEX]
        columns = outputs.build_regression_columns(predictions, intervals, list(table.y))
    columns["fold"] = validation.fold_indices + 1
    arrays = {name: pa.array(values) for name, values in columns.items()}
    tested_row_numbers = pd.Index(table.row_numbers[validation.row_indices])

    def iter_output_batches() -> Iterator[pa.Table]:
        for batch in source.iter_batches():
            indices = tested_row_numbers.get_indexer(batch.row_numbers)
            nullable_indices = pa.array(indices, mask=indices < 0)
            batch_columns = {name: array.take(nullable_indices) for name, array in arrays.items()}
            yield outputs.append_columns(source, batch, batch_columns)

    write_table(path, iter_output_batches(), is_private=True)
