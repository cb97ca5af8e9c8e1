"""The columns of weights and of exposures, which say how much each row counts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from vacua.io.strings import format_count, quote_text
from vacua.preprocessing.errors import RowError

# The roles of such columns, which are also the names of their options.
WEIGHT = "weight"
EXPOSURE = "exposure"


class RowFactors(NamedTuple):
    """The weights and the exposures of some rows. Each has shape (rows,), or is None."""

    weights: np.ndarray | None = None
    exposures: np.ndarray | None = None

    @classmethod
    def from_columns(cls, values: Mapping[str, np.ndarray], names: Mapping[str, str]) -> RowFactors:
        """Select from `values` the columns that `names` gives for each role."""
        columns = {role: values[name] for role, name in names.items()}
        return cls(columns.get(WEIGHT), columns.get(EXPOSURE))

    def select_rows(self, rows: np.ndarray | slice) -> RowFactors:
        """Return the factors of `rows`, which may be indices, a mask or a slice."""
        return RowFactors(*(None if values is None else values[rows] for values in self))

    def get_weights(self, row_count: int) -> np.ndarray:
        """Return the weights, which are 1 by default."""
        return np.ones(row_count) if self.weights is None else self.weights

    def get_exposures(self, row_count: int) -> np.ndarray:
        """Return the exposures, which are 1 by default."""
        return np.ones(row_count) if self.exposures is None else self.exposures


def require_valid_factors(
    role: str, name: str, values: np.ndarray, row_numbers: np.ndarray
) -> None:
    """Raise a ValueError unless all `values` of the column `name` are nonnegative numbers."""
    subject = f"The {role} {quote_text(name)}"
    is_missing = pd.isna(values)
    if values.dtype.kind != "f" and not is_missing.all():
        index = is_missing.argmin()
        prefix = f"{subject} must hold numbers, but is {quote_text(values[index])} in row"
        raise RowError(prefix, row_numbers[index])
    is_invalid = is_missing if is_missing.all() else is_missing | (values < 0)
    if is_invalid.any():
        index = is_invalid.argmax()
        value = "missing" if is_missing[index] else f"{values[index]:g}"
        raise RowError(
            f"{subject} is {value} in row", row_numbers[index], ". It must be at least 0."
        )


def find_counted_rows(
    values: Mapping[str, np.ndarray],
    factor_names: Mapping[str, str],
    target_names: Sequence[str],
    row_numbers: np.ndarray,
    warnings: list[str],
) -> np.ndarray:
    """Return a mask of the rows whose weight and exposure are positive.

    Args:
        values: The values of each column, by name.
        factor_names: The name of the column with each role, if there is one.
        target_names: The names of the targets.
        row_numbers: The number of each row in the file.
        warnings: A list to which messages about the other rows are appended.

    Raises:
        ValueError: If a factor is invalid or 0 in all rows, or a target is not 0 at exposure 0.
    """
    is_counted = np.ones(len(row_numbers), bool)
    for role in (WEIGHT, EXPOSURE):
        if role not in factor_names:
            continue
        name = factor_names[role]
        require_valid_factors(role, name, values[name], row_numbers)
        subject = f"The {role} {quote_text(name)}"
        is_zero = is_counted & (values[name] == 0)
        if role == EXPOSURE:
            for target_name in target_names:
                _require_zero_target(
                    subject, target_name, values[target_name], is_zero, row_numbers
                )
        is_counted &= ~is_zero
        if not is_counted.any():
            raise ValueError(f"{subject} is 0 in every row.")
        if is_zero.any():
            warnings.append(
                f"{subject} is 0 in {format_count(int(is_zero.sum()), 'row')}, first in row "
                f"{row_numbers[is_zero.argmax()]}: left out."
            )
    return is_counted


def _require_zero_target(
    subject: str, name: str, y: np.ndarray, is_unexposed: np.ndarray, row_numbers: np.ndarray
) -> None:
    is_invalid = is_unexposed & pd.notna(y) & (y != 0)
    if is_invalid.any():
        index = is_invalid.argmax()
        suffix = f", but the target {quote_text(name)} is not."
        raise RowError(f"{subject} is 0 in row", row_numbers[index], suffix)
