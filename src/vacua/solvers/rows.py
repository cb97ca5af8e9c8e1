"""The rows that a posterior is conditioned on."""

from typing import Protocol, Self

import numpy as np


class WeightedRows(Protocol):
    """Standardized rows in random order, so that the first ones are a sample of all."""

    @property
    def X(self) -> np.ndarray:
        """Kernel inputs of shape (rows, columns)."""

    @property
    def y(self) -> np.ndarray:
        """Targets of shape (rows, targets)."""

    @property
    def weights(self) -> np.ndarray:
        """Sample weights of shape (rows,), typically 1."""

    @property
    def groups(self) -> np.ndarray | None:
        """The index of each row's group, whose rows share a random intercept, or None."""

    @property
    def jitter_factors(self) -> np.ndarray | None:
        """Each row's factor of at least 1 on the kernel's jitter, or None for ones."""

    def replace_targets(self, y: np.ndarray, weights: np.ndarray) -> Self:
        """Return the same inputs with these targets `y` and `weights`."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray | slice, /) -> Self: ...
