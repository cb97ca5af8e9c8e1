"""Decoding of the encoder's numeric representation to cell values, and their formatting."""

from typing import Any

import numpy as np
import pandas as pd

from vacua.preprocessing.columns import UNSEEN_CODE, Column
from vacua.preprocessing.encoder import Encoder

MISSING_LABEL = "(blank)"
_MILLISECONDS_PER_DAY = 86_400_000


def decode_column(column: Column, raw_values: np.ndarray) -> np.ndarray | pd.DatetimeIndex:
    """Return the `raw_values` (n,) of a `column` as numbers, dates in UTC or category names.

    A missing or unseen category is None.
    """
    if column.kind == "text":
        # The codes of missing and unseen categories are negative, so they index the two Nones.
        return np.array([*column.categories, None, None], object)[raw_values.astype(int)]
    if column.kind == "date":
        # A float64 count of days is accurate to about a microsecond.
        milliseconds = np.round(raw_values * _MILLISECONDS_PER_DAY)
        return pd.DatetimeIndex(milliseconds.astype("datetime64[ms]"))
    return raw_values


def format_cell(cell: Any) -> str:
    """Return a short text for the decoded value `cell`."""
    if pd.isna(cell):
        return MISSING_LABEL
    if isinstance(cell, pd.Timestamp):
        return cell.isoformat(" ", "minutes").removesuffix(" 00:00")
    if isinstance(cell, float):
        if 1e6 <= abs(cell) < 1e15:
            return f"{cell:.0f}"
        return f"{cell:z.6g}"
    return str(cell)


def format_range(column: Column, raw_values: np.ndarray) -> str:
    """Return "minimum to maximum" for the `raw_values` of a `column`, or one value if equal."""
    extremes = decode_column(column, np.array([raw_values.min(), raw_values.max()]))
    minimum, maximum = map(format_cell, extremes)
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def decode_table(encoder: Encoder, raw_rows: np.ndarray, source_table: Any) -> np.ndarray:
    """Return the cell values of parsed rows.

    Args:
        encoder: The encoder that parsed the rows.
        raw_rows: The result of `encoder.parse_table`.
        source_table: The table that was parsed, which supplies the names of unseen categories.
            With None, those cells are None.

    Returns:
        Shape (rows, input columns): floats if all columns are numeric, and otherwise objects.
    """
    if all(column.kind in ("number", "empty") for column in encoder.columns):
        return raw_rows.copy()
    table = np.empty((len(raw_rows), len(encoder.columns)), object)
    for j, column in enumerate(encoder.columns):
        table[:, j] = np.asarray(decode_column(column, raw_rows[:, j]).astype(object))
        if column.kind != "text" or source_table is None:
            continue
        is_unseen = raw_rows[:, j] == UNSEEN_CODE
        if is_unseen.any():
            aligned_table = pd.DataFrame(encoder.align_columns(source_table, "the model"))
            table[is_unseen, j] = aligned_table.iloc[:, j].to_numpy(object)[is_unseen]
    return table
