"""Detection of columns whose values have mostly left a model's training range."""

from typing import Any

import numpy as np

from vacua.io.strings import quote_text


class OutOfRangeCounter:
    """Counts, for each input column of `model`, its values and those beyond the training range."""

    def __init__(self, model: Any) -> None:
        self._ensemble = model.ensemble_
        self._names = [column.name for column in model.encoder_.columns]
        self._value_counts = np.zeros(len(self._names), int)
        self._outside_counts = np.zeros(len(self._names), int)

    def add_rows(self, raw_rows: np.ndarray) -> None:
        """Count `raw_rows`, a table as parsed by the model's encoder."""
        has_value = ~self._ensemble.marginalizer.find_missing_cells(raw_rows)
        is_outside = self._ensemble.find_out_of_range_cells(raw_rows) & has_value
        self._value_counts += has_value.sum(axis=0)
        self._outside_counts += is_outside.sum(axis=0)

    def list_notes(self) -> list[str]:
        """Return a note for each column that has more than half of its values out of range."""
        return [
            f"Column {quote_text(self._names[j])} is outside its training range in "
            f"{self._outside_counts[j]:,} of {self._value_counts[j]:,} values, so the model "
            "extrapolates. If that is unexpected, check the column's unit."
            for j in np.flatnonzero(2 * self._outside_counts > self._value_counts)
        ]
