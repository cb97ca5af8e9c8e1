"""A model's error and calibration on test rows, as a record of JSON values.

The record's keys are part of the `--json` output, and `vacua fit` stores the record in the model
file, so they must not change. `summaries` turns a record into text.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from vacua.distributed.partitions import take_rows
from vacua.io.row_factors import RowFactors
from vacua.likelihoods import TweedieLikelihood
from vacua.preprocessing.schema import convert_to_table
from vacua.report import baselines, deviance, inspection, metrics, summaries
from vacua.report.class_assessment import ClassSetup, evaluate_classification
from vacua.report.comparison import Estimates, build_scores
from vacua.report.summaries import MODEL_NAME
from vacua.report.training_overlap import OverlapCounter

INTERVAL_LEVELS = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95)
REPORTED_LEVEL = 0.9
REPORTED_LEVEL_INDEX = INTERVAL_LEVELS.index(REPORTED_LEVEL)
MAX_INTERVAL_ROWS = 3000  # on which coverage is measured
_MAX_PLOTTED_ROWS = 1000


def predict_sampled_intervals(
    model: Any, X: Any, max_rows: int, exposures: np.ndarray | None = None
) -> np.ndarray:
    """Return the prediction intervals of a regressor `model` for up to `max_rows` rows of X.

    `exposures` has shape (rows,), and defaults to ones.

    Returns:
        The bounds at `INTERVAL_LEVELS`, of shape (rows, targets, levels, 2). They are NaN in the
        rows that were not sampled.
    """
    sample_indices = np.random.default_rng(0).permutation(len(X))[:max_rows]
    raw_rows = model._parse_rows(take_rows(convert_to_table(X), sample_indices))
    sample_exposures = None if exposures is None else exposures[sample_indices]
    # `predict_interval` would compute the predictive variance again for each level.
    _, sample_bounds, _ = model._predict_intervals(
        raw_rows, INTERVAL_LEVELS, exposure=sample_exposures
    )
    bounds = np.full((len(X), *sample_bounds.shape[1:]), np.nan)
    bounds[sample_indices] = sample_bounds
    return bounds


def predict_totals(model: Any, X: Any, factors: RowFactors) -> np.ndarray:
    """Return a regressor's means for the rows X and their exposures, as (rows, targets)."""
    return model.predict(X).reshape(len(X), -1) * factors.get_exposures(len(X))[:, None]


def evaluate_model(
    model: Any, X: Any, y: Any, positive_index: int | None, factors: RowFactors
) -> dict[str, Any]:
    """Evaluate a fitted model and the baselines on a test set.

    A warning is issued if the test set contains training rows.

    Args:
        model: A fitted estimator.
        X: The test inputs.
        y: The true targets, of shape (rows,) or (rows, targets).
        positive_index: The index in `classes_` of the class to report on, or None for the
            model's positive class.
        factors: The rows' weights and exposures, which must be positive.

    Returns:
        The evaluation record, with a record for each target under "targets".

    Raises:
        ValueError: If y has the wrong shape or missing values, or none of the model's classes.
    """
    target_names = inspection.get_target_names(model)
    y = np.asarray(y)
    if len(y) != len(X) or y.size != len(X) * len(target_names):
        raise ValueError(f"y must have shape {(len(X), len(target_names))}, and has {y.shape}.")
    y_true = pd.DataFrame(y.reshape(len(X), -1), columns=target_names)
    if y_true.isna().any(axis=None):
        raise ValueError("y has missing values.")

    cluster_ids = np.arange(len(X))
    if inspection.is_classifier(model):
        if factors.exposures is not None:
            raise ValueError("exposure is for regression, but the model is a classifier.")
        baseline_predictions = baselines.predict_baselines_for_model(model, X)
        weights = factors.get_weights(len(X))
        if positive_index is None:
            positive_index = model.rule_.positive
        classes = ClassSetup(inspection.get_class_labels(model), model.rule_, positive_index)
        probabilities = {MODEL_NAME: model.predict_proba(X), **baseline_predictions}
        targets = [
            evaluate_classification(probabilities, y_true.iloc[:, 0], classes, cluster_ids, weights)
        ]
    else:
        likelihood = deviance.select_likelihood(model, y_true.to_numpy(float), factors)
        rates = baselines.predict_baselines_for_model(model, X, likelihood)
        exposures = factors.get_exposures(len(X))[:, None]
        predictions = {MODEL_NAME: predict_totals(model, X, factors)}
        predictions |= {name: values * exposures for name, values in rates.items()}
        bounds = predict_sampled_intervals(model, X, MAX_INTERVAL_ROWS, factors.exposures)
        targets = evaluate_regression(predictions, bounds, y_true, cluster_ids, factors, likelihood)

    overlap = OverlapCounter(model)
    overlap.add_rows(model.encoder_.parse_table(X))
    overlap_fraction = overlap.match_count / len(X)
    if overlap.exceeds_chance:
        warnings.warn(summaries.describe_training_overlap(overlap_fraction), stacklevel=2)
    return {
        "rows": len(X),
        "split": "given",
        "weighted": factors.weights is not None,
        "targets": targets,
        "seen": overlap_fraction,
        "memorised": overlap.exceeds_chance,
    }


def strip_plot_data(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `evaluation` without each target's "detail", which only the figures use."""
    targets = [
        {key: value for key, value in target.items() if key != "detail"}
        for target in evaluation["targets"]
    ]
    return {**evaluation, "targets": targets}


def evaluate_regression(
    predictions: Mapping[str, np.ndarray],
    bounds: np.ndarray,
    y: pd.DataFrame,
    cluster_ids: np.ndarray,
    factors: RowFactors,
    likelihood: TweedieLikelihood | None = None,
) -> list[dict[str, Any]]:
    """Return a record of metrics and interval coverage for each regression target.

    Args:
        predictions: The predictions of the model and of each baseline by name, each of shape
            (rows, targets).
        bounds: The model's prediction intervals, as from `predict_sampled_intervals`.
        y: The true targets, of shape (rows, targets). Each is evaluated where it is not NaN.
        cluster_ids: The clusters of dependent rows, of shape (rows,).
        factors: The rows' weights and exposures. Predictions and targets are totals over those.
        likelihood: The likelihood whose deviance is measured too, or None.
    """
    targets = []
    for j, (name, y_true) in enumerate(zip(y, y.to_numpy(float).T, strict=True)):
        is_labeled = ~np.isnan(y_true)
        record = _evaluate_regression_target(
            {model_name: values[is_labeled, j] for model_name, values in predictions.items()},
            bounds[is_labeled, j],
            y_true[is_labeled],
            cluster_ids[is_labeled],
            factors.select_rows(is_labeled),
            likelihood,
        )
        targets.append({"name": str(name), **record})
    return targets


def _evaluate_regression_target(
    predictions: Mapping[str, np.ndarray],
    bounds: np.ndarray,
    y_true: np.ndarray,
    cluster_ids: np.ndarray,
    factors: RowFactors,
    likelihood: TweedieLikelihood | None,
) -> dict[str, Any]:
    weights = factors.get_weights(len(y_true))
    estimates_by_model = {
        name: _estimate_regression_metrics(prediction, y_true, weights)
        for name, prediction in predictions.items()
    }
    record: dict[str, Any] = {}
    if likelihood is not None:
        record["deviance_loss"] = likelihood.name
        for name, estimates in estimates_by_model.items():
            estimates["deviance"] = deviance.estimate_deviance(
                likelihood, predictions[name], y_true, factors
            )

    lower, upper = bounds[:, :, 0], bounds[:, :, 1]
    has_interval = ~np.isnan(lower[:, 0])
    is_covered = (lower <= y_true[:, None]) & (y_true[:, None] <= upper)
    coverage = metrics.estimate_proportion(
        is_covered[:, REPORTED_LEVEL_INDEX], has_interval, weights
    )
    interval_weights = weights[has_interval]
    plotted_indices = np.random.default_rng(0).permutation(len(y_true))[:_MAX_PLOTTED_ROWS]
    return record | {
        "scores": build_scores(estimates_by_model, "mae", cluster_ids),
        **metrics.serialize_estimates({"coverage_90": coverage}, cluster_ids),
        "detail": {
            "actual": y_true[plotted_indices].tolist(),
            "predicted": predictions[MODEL_NAME][plotted_indices].tolist(),
            # The calibration curve: nominal and empirical coverage.
            "promised": list(INTERVAL_LEVELS),
            "kept": np.average(is_covered[has_interval], 0, interval_weights).tolist(),
            "counts": [metrics.compute_effective_row_count(interval_weights)]
            * len(INTERVAL_LEVELS),
        },
    }


def _estimate_regression_metrics(
    prediction: np.ndarray, y_true: np.ndarray, weights: np.ndarray
) -> Estimates:
    errors = prediction - y_true
    return {
        "rmse": metrics.estimate_rmse(errors, weights),
        "mae": metrics.estimate_mean_loss(np.abs(errors), weights),
        "r2": metrics.estimate_r2(errors, y_true, weights),
    }
