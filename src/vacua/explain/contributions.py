"""The result type of the estimators' `explain` method."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Contributions:
    """The Shapley (SHAP) value of each column for each row, under the names that SHAP uses.

    Attributes:
        values: Shape (rows, input columns), with a last axis if there are several `output_names`.
        base_values: The mean prediction for the training rows, repeated for each row. A row's
            base value and its `values` sum to its prediction.
        data: The rows' cells, of shape (rows, input columns): floats if all columns are numeric,
            and otherwise objects.
        feature_names: The names of the input columns.
        output_names: The targets or classes that are explained.
    """

    values: np.ndarray
    base_values: np.ndarray
    data: np.ndarray
    feature_names: list[str]
    output_names: list[Any]

    def to_shap(self) -> Any:
        """Return these values as a `shap.Explanation`, for SHAP's own plots.

        Its `data` is numeric, since SHAP computes colors and positions from it. Categories and
        dates are ranks there, and `display_data` holds their labels.

        Raises:
            ImportError: If the package `shap` is not installed. Nothing else in vacua needs it.
        """
        try:
            import shap
        except ImportError:
            raise ImportError("to_shap needs the package shap: pip install shap.") from None
        data, display_data = self.data, None
        if self.data.dtype.kind != "f":
            data = np.column_stack([_convert_to_numbers(column) for column in self.data.T])
            display_data = _escape_cells(self.data)
        output_names = [_escape_mathtext(name) for name in self.output_names]
        return shap.Explanation(
            self.values,
            self.base_values,
            data,
            display_data=display_data,
            feature_names=[_escape_mathtext(name) for name in self.feature_names],
            output_names=output_names if self.values.ndim == 3 else None,
        )


def _convert_to_numbers(cells: np.ndarray) -> np.ndarray:
    """Return a column of floats as it is, and any other as dense ranks, with NaN if missing."""
    if all(isinstance(cell, float) for cell in cells):
        return cells.astype(float)
    ranks, _ = pd.factorize(cells, sort=True)
    return np.where(ranks < 0, np.nan, ranks)


def _escape_mathtext(value: Any) -> str:
    """Return `value` as text in which Matplotlib, which SHAP calls, finds no $…$ formula."""
    return str(value).replace("$", r"\$")


def _escape_cells(cells: ArrayLike) -> np.ndarray:
    """Escape every cell that is not a float."""

    def escape_cell(cell: Any) -> Any:
        return cell if isinstance(cell, float) else _escape_mathtext(cell)

    return np.vectorize(escape_cell, [object])(np.array(cells, object))
