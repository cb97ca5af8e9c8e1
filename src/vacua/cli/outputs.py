"""The prediction columns that commands append to the rows of an input table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from vacua.io.sources import CellBatch, TableSource


def build_classification_columns(
    predictions: np.ndarray, probabilities: np.ndarray, classes: np.ndarray
) -> dict[str, np.ndarray]:
    """Return columns by name for `predictions` (rows,) and `probabilities` (rows, `classes`)."""
    columns = {"prediction": predictions}
    for label, class_probabilities in zip(classes, probabilities.T, strict=True):
        columns[f"probability_{label}"] = class_probabilities
    return columns


def build_regression_columns(
    predictions: np.ndarray, intervals: np.ndarray, target_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the prediction, lower bound and upper bound of each target, as columns by name.

    `predictions` has shape (rows, targets) and `intervals` has shape (rows, targets, 2). If
    `target_names` has one entry, the axis of targets may be absent.
    """
    predictions = predictions.reshape(-1, len(target_names))
    intervals = intervals.reshape(-1, len(target_names), 2)
    columns = {}
    for j, name in enumerate(_list_prediction_names(target_names)):
        columns[name] = predictions[:, j]
        columns[f"{name}_lower"] = intervals[:, j, 0]
        columns[f"{name}_upper"] = intervals[:, j, 1]
    return columns


def build_quantile_columns(
    quantiles: np.ndarray, probabilities: Sequence[float], target_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return columns by name for `quantiles`, of shape (rows, targets, `probabilities`).

    If `target_names` has one entry, the axis of targets may be absent.
    """
    quantiles = quantiles.reshape(-1, len(target_names), len(probabilities))
    return {
        f"{name}_q{probability}": quantiles[:, j, k]
        for j, name in enumerate(_list_prediction_names(target_names))
        for k, probability in enumerate(probabilities)
    }


def _list_prediction_names(target_names: Sequence[str]) -> list[str]:
    if len(target_names) == 1:
        return ["prediction"]
    return [f"prediction_{name}" for name in target_names]


def append_columns(source: TableSource, batch: CellBatch, columns: Mapping[str, Any]) -> pa.Table:
    """Return the cells of a `batch` from `source`, followed by the new `columns`."""
    input_names = _deduplicate_names(source.labels, reserved_names=list(columns))
    arrays = [*batch.columns, *map(pa.array, columns.values())]
    return pa.table(arrays, [*input_names, *columns])


def _deduplicate_names(names: Sequence[str], reserved_names: Sequence[str]) -> list[str]:
    """Append "_input" to each name until it differs from the reserved and the earlier names."""
    used_names = set(reserved_names)
    unique_names = []
    for name in names:
        while name in used_names:
            name += "_input"
        used_names.add(name)
        unique_names.append(name)
    return unique_names
