"""The output columns of `vacua predict --explain`: each row's reason codes and SHAP values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.backends.threads import compute_chunk_ranges
from vacua.explain.cells import format_cell
from vacua.explain.contributions import Contributions
from vacua.report import inspection
from vacua.report.examples import find_top_columns
from vacua.report.feature_effects import select_outputs
from vacua.report.inspection import get_target_names, is_classifier

_REASON_COUNT = 3
_CHUNK_ROWS = 256  # between two progress updates

type Columns = dict[str, np.ndarray]


def build_reason_columns(
    model: Any,
    X: pd.DataFrame,
    exposures: np.ndarray,
    predicted_classes: np.ndarray | None,
    positive_index: int | None,
    on_rows_explained: Callable[[int], None],
) -> dict[str, np.ndarray | pa.Array]:
    """Explain each row's prediction.

    A regressor is explained for every target. A classifier is explained for the positive class of
    its report if it has one, and otherwise for each row's predicted class.

    Args:
        model: A fitted estimator.
        X: The rows to explain.
        exposures: Each row's exposure, by which a regressor's values are multiplied.
        predicted_classes: A classifier's prediction for each row, or None for a regressor.
        positive_index: The index of the positive class, if it overrides the model's.
        on_rows_explained: Called after each chunk, with the number of rows explained so far.

    Returns:
        The output columns by name, each of length `len(X)`.
    """
    positive_class = _find_positive_class(model, positive_index) if is_classifier(model) else None
    chunks = []
    # An empty batch still needs its columns.
    for start, stop in compute_chunk_ranges(len(X), _CHUNK_ROWS) or [(0, 0)]:
        explanation = model.explain(X.iloc[start:stop], target=positive_class)
        if predicted_classes is None:
            chunks.append(
                _build_regression_columns(
                    explanation, exposures[start:stop], get_target_names(model)
                )
            )
        else:
            class_indices = model.classes_.searchsorted(predicted_classes[start:stop])
            chunks.append(_build_classification_columns(explanation, class_indices))
        on_rows_explained(stop)

    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    # Every batch must have the same Arrow types, even one in which no row has a reason code.
    return {
        name: pa.array(values, pa.string()) if values.dtype == object else values
        for name, values in columns.items()
    }


def _find_positive_class(model: Any, positive_index: int | None) -> Any:
    """Return the label of the class to explain, or None if there is no single such class."""
    if positive_index is None and model.rule_.positive is None:
        evaluation = inspection.get_fit_record(model).get("test")
        positive_index = inspection.get_evaluated_class_index(model, evaluation)
    outputs = select_outputs(model, positive_index)
    return model.classes_[outputs[0]] if len(outputs) == 1 else None


def _unpack_outputs(explanation: Contributions) -> tuple[np.ndarray, np.ndarray]:
    """Return SHAP values of shape (rows, columns, outputs) and base values of (rows, outputs)."""
    output_count = len(explanation.output_names)
    shap_values = explanation.values.reshape(*explanation.data.shape, output_count)
    return shap_values, explanation.base_values.reshape(-1, output_count)


def _build_regression_columns(
    explanation: Contributions, exposures: np.ndarray, target_names: list[str]
) -> Columns:
    shap_values, base_values = _unpack_outputs(explanation)
    shap_values = shap_values * exposures[:, None, None]
    base_values = base_values * exposures[:, None]
    columns: Columns = {}
    for k, name in enumerate(target_names):
        prefix = f"{name}_" if len(target_names) > 1 else ""
        columns |= _build_columns(prefix, explanation, shap_values[:, :, k], base_values[:, k])
    return columns


def _build_classification_columns(explanation: Contributions, class_indices: np.ndarray) -> Columns:
    shap_values, base_values = _unpack_outputs(explanation)
    rows = np.arange(len(class_indices))
    outputs = np.zeros_like(rows) if len(explanation.output_names) == 1 else class_indices
    labels = np.array([str(label) for label in explanation.output_names], object)
    columns = _build_columns(
        "", explanation, shap_values[rows, :, outputs], base_values[rows, outputs]
    )
    return {"explained_class": labels[outputs], **columns}


def _build_columns(
    prefix: str, explanation: Contributions, shap_values: np.ndarray, base_values: np.ndarray
) -> Columns:
    """Return the columns for one output. A reason code whose SHAP value is 0 is left empty."""
    columns = {f"{prefix}average": base_values}
    remainders = shap_values.sum(axis=1)
    for rank, column_indices in enumerate(find_top_columns(shap_values, _REASON_COUNT).T, 1):
        effects = shap_values[np.arange(len(shap_values)), column_indices]
        reason_codes = [
            f"{explanation.feature_names[j]} = {format_cell(row[j])}" if effect else None
            for row, j, effect in zip(explanation.data, column_indices, effects, strict=True)
        ]
        columns[f"{prefix}reason_{rank}"] = np.array(reason_codes, object)
        columns[f"{prefix}reason_{rank}_effect"] = effects
        remainders = remainders - effects
    columns[f"{prefix}other_effects"] = remainders
    return columns
