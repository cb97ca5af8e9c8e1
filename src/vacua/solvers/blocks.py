"""A block of training rows, which is sent to a solver or reduced to sums on a remote worker."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vacua import backends
from vacua.backends import Points


@dataclass(frozen=True)
class RowBlock:
    """Training rows, together with the Nyström centers that they are evaluated against.

    Attributes:
        points: The n rows, transformed by the kernel.
        y: The targets, of shape (n, k).
        ridge: The noise variance of each row, of shape (n,).
        centers: The m Nyström centers.
    """

    points: Points
    y: np.ndarray
    ridge: np.ndarray
    centers: Points

    def __sizeof__(self) -> int:
        """Return the size in bytes, by which Dask chooses between moving a block and a task."""
        return self.points.rows.nbytes + self.y.nbytes + self.ridge.nbytes

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        """Return the block of the selected `rows`, with the same centers."""
        return type(self)(self.points[rows], self.y[rows], self.ridge[rows], self.centers)

    def compute_total_weight(self) -> np.ndarray:
        """Return the sum of the row weights 1 / ridge, as an array of shape (1,)."""
        return (1 / self.ridge).sum(keepdims=True)

    def compute_normal_product(self, beta: np.ndarray, subtract_targets: bool) -> np.ndarray:
        """Multiply by the block's normal equations, with K = k(points, centers) and W = 1 / ridge.

        Args:
            beta: The coefficients of two fits, concatenated to shape (m, 2k).
            subtract_targets: Whether to subtract the right-hand side KᵀWy.

        Returns:
            KᵀW(Kβ − y) if `subtract_targets` is true, and otherwise KᵀWKβ. The shape is (m, 2k).
        """
        targets = np.hstack([self.y, self.y]) if subtract_targets else None
        weights = 1 / self.ridge
        return backends.compute_normal_product(self.points, self.centers, beta, weights, targets)
