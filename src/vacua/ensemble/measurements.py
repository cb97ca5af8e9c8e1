"""The held-out measurements by which an ensemble is stacked and calibrated."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vacua.ensemble.dataset import Dataset


@dataclass(frozen=True)
class Measurements:
    """Held-out measurements, of which several may have been merged into one row of a dataset.

    Attributes:
        row_indices: The dataset row of each measurement.
        y: The standardized targets for an exposure of 1, of shape (measurements, targets).
        weights: Their weights, in units of a typical measurement.
        exposures: Their exposures, which are 1 unless the fit was given any.
    """

    row_indices: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    exposures: np.ndarray

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(
            self.row_indices[index], self.y[index], self.weights[index], self.exposures[index]
        )

    def select_targets(self, dataset: Dataset, targets: np.ndarray) -> Self:
        """Return the measurements of `targets`, indexed as in `dataset.select_targets(targets)`."""
        has_targets = ~np.isnan(dataset.y[:, targets[0]])
        selected = self[has_targets[self.row_indices]]
        row_indices = has_targets.cumsum()[selected.row_indices] - 1
        return replace(selected, row_indices=row_indices, y=selected.y[:, targets])
