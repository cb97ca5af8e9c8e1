"""The option `monotonic_cst` of the estimators."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from vacua.ensemble.preparation import InputRows
from vacua.io.strings import find_column_indices


def resolve_directions(monotonic_cst: Any, rows: InputRows) -> np.ndarray | None:
    """Return 1, −1 or 0 for each input column of `rows`, or None if nothing is constrained.

    Raises:
        ValueError: If `monotonic_cst` is malformed or names an unknown or unordered column, or if
            `rows` have several targets or more than two classes.
    """
    if monotonic_cst is None:
        return None
    columns = rows.schema.columns
    names = [column.name for column in columns]
    if isinstance(monotonic_cst, Mapping):
        keys = [str(key) for key in monotonic_cst]
        values = [0] * len(names)
        for j, value in zip(
            find_column_indices(keys, names, "X"), monotonic_cst.values(), strict=True
        ):
            values[j] = value
    elif np.shape(monotonic_cst) == (len(names),):
        values = list(monotonic_cst)
    else:
        raise ValueError(
            "monotonic_cst must be a dict by column name, or have an entry for each of the "
            f"{len(names)} columns, not {monotonic_cst!r}."
        )
    for column, value in zip(columns, values, strict=True):
        if not isinstance(value, Real) or value not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst must be 1, -1 or 0, not {value!r} for {column.name!r}."
            )
        if value and column.kind == "text" and not column.is_ordered:
            raise ValueError(
                f"Column {column.name!r} has unordered categories, so its effect cannot be "
                "monotonic. Give it numbers, or an ordered categorical dtype."
            )
    if not any(values):
        return None
    if rows.y.shape[1] > 1:
        raise ValueError("A monotonic constraint needs one numeric target, or two classes.")
    return np.array(values, int)
