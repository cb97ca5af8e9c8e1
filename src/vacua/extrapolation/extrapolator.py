"""The ranges of a model's numeric inputs, and the change to its predictions beyond them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vacua.extrapolation.continuation import Boundary, Continuation

_MAX_LOG_FACTOR = 30.0


class Excursion(NamedTuple):
    """The rows that lie beyond one boundary.

    Attributes:
        column: The kernel input of that boundary.
        rows: Their indices.
        horizons: Their distances beyond the edge.
        is_multiplicative: As in `Continuation`.
        differences: What is added to their targets or the logarithms of those, (rows, targets).
        variances: The variances of the differences.
    """

    column: int
    rows: np.ndarray
    horizons: np.ndarray
    is_multiplicative: np.ndarray
    differences: np.ndarray
    variances: np.ndarray

    @property
    def correlations(self) -> np.ndarray:
        """Those of the rows' errors, taken to be a random walk's, of shape (rows, rows)."""
        ratios = self.horizons[:, None] / self.horizons
        return np.sqrt(np.minimum(ratios, ratios.T))

    def convert_variances(self, means: np.ndarray, is_logarithmic: np.ndarray) -> np.ndarray:
        """Return the variances of the targets, or of their logarithms where `is_logarithmic`.

        `means` are the predictions at all rows, as (rows, targets).
        """
        squared_means = means[self.rows] ** 2
        absolute = np.where(self.is_multiplicative, squared_means, 1) * self.variances
        relative = np.log1p(absolute / (squared_means + 1e-100))
        logarithmic = np.where(self.is_multiplicative, self.variances, relative)
        return np.where(is_logarithmic, logarithmic, absolute)


class ClippedRows(NamedTuple):
    """Kernel inputs `X` that are clipped at the boundaries' limits, and their `excursions`."""

    X: np.ndarray
    excursions: list[Excursion]

    def continue_means(self, means: np.ndarray) -> np.ndarray:
        """Return the means (rows, targets) at the unclipped rows, from the `means` at `X`."""
        shifts = np.zeros(means.shape)
        for excursion in self.excursions:
            shifts[excursion.rows] += np.where(
                excursion.is_multiplicative, 0, excursion.differences
            )
        return self.compute_factors(means.shape[1]) * means + shifts

    def compute_factors(self, target_count: int) -> np.ndarray:
        """Return the product of the multiplicative continuations, as (rows, targets)."""
        logs = np.zeros((len(self.X), target_count))
        for excursion in self.excursions:
            logs[excursion.rows] += np.where(excursion.is_multiplicative, excursion.differences, 0)
        return np.exp(logs.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))


@dataclass(frozen=True)
class Extrapolator:
    """Continues a model's predictions beyond the ranges of its most influential inputs.

    Attributes:
        low: For each kernel input, the value below which it is out of range, or −∞.
        high: The value above which it is out of range, or ∞.
        boundaries: The ends of ranges beyond which predictions are continued.
        continuations: That of each boundary, or None until a row first lies beyond it.
    """

    low: np.ndarray
    high: np.ndarray
    boundaries: list[Boundary]
    continuations: list[Continuation | None] = field(repr=False)

    def get_continuation(
        self, index: int, fit_continuation: Callable[[Boundary], Continuation]
    ) -> Continuation:
        """Return the continuation of the boundary at `index`, which is fitted on first use."""
        continuation = self.continuations[index] or fit_continuation(self.boundaries[index])
        self.continuations[index] = continuation
        return continuation

    def clip_rows(
        self, X: np.ndarray, fit_continuation: Callable[[Boundary], Continuation]
    ) -> ClippedRows:
        """Return the kernel inputs `X` as the kernels read them, with what they leave out.

        A continuation fades in over the outer half of its boundary's margin.
        """
        low, high = self._thresholds
        cells = np.flatnonzero((low > X) | (high < X))
        if not len(cells):
            return ClippedRows(X, [])
        cell_rows, cell_columns = np.divmod(cells, X.shape[1])
        is_above = X[cell_rows, cell_columns] > high[cell_columns]
        clipped = X.copy()
        excursions = []
        for index, boundary in enumerate(self.boundaries):
            rows = cell_rows[(cell_columns == boundary.column) & (is_above == (boundary.span > 0))]
            if not len(rows):
                continue
            continuation = self.get_continuation(index, fit_continuation)
            horizons = boundary.compute_horizons(X[rows])
            clipped[rows[horizons > boundary.margin], boundary.column] = boundary.limit
            weights = np.clip(2 * horizons / boundary.margin - 1, 0, 1)[:, None]
            excursion = Excursion(
                column=boundary.column,
                rows=rows,
                horizons=horizons,
                is_multiplicative=continuation.is_multiplicative,
                differences=weights * continuation.compute_differences(horizons, boundary.margin),
                variances=weights * continuation.compute_variances(horizons),
            )
            excursions.append(excursion)
        return ClippedRows(clipped, excursions)

    @cached_property
    def _thresholds(self) -> np.ndarray:
        """Where each input's lower and upper continuation starts, or ∓∞, of shape (2, inputs)."""
        thresholds = np.outer([-np.inf, np.inf], np.ones(len(self.low)))
        for column, edge, span, margin in self.boundaries:
            thresholds[int(span > 0), column] = edge + margin * span / 2
        return thresholds
