"""Nearest neighbors by kernel value, and regression on them, on the current backend."""

import numpy as np

from vacua.backends.arrays import DeviceArray
from vacua.backends.devices import get_backend
from vacua.backends.packing import TILE_SIZE
from vacua.backends.points import Points
from vacua.backends.protocol import NoisyPoints


def find_nearest_neighbors(a: Points, b: Points, count: int) -> np.ndarray:
    """Return, for each point of `a`, the `count` indices into `b` with the largest kernel values.

    The result is (len(a), count), in no particular order. Missing neighbors are −1.
    """
    return get_backend().find_nearest_neighbors(a, b, count)


def regress_on_neighbors(
    queries: tuple[Points, DeviceArray, np.ndarray],
    references: tuple[Points, DeviceArray, np.ndarray],
    neighbors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Regress each query on its neighbors, under the covariance that `NoisyPoints` describes.

    Args:
        queries: The points, factors and noise of n queries.
        references: The same for the points that `neighbors` indexes.
        neighbors: (n, count) indices, or −1 for none.

    Returns:
        The regression weights, (n, count), and the conditional variances, (n,).

    Raises:
        ValueError: If a query and its neighbors do not fit in one tile.
    """
    if neighbors.shape[1] >= TILE_SIZE:
        raise ValueError(
            f"A point can have at most {TILE_SIZE - 1} neighbors, not {neighbors.shape[1]}."
        )
    return get_backend().regress_on_neighbors(
        NoisyPoints._make(queries), NoisyPoints._make(references), neighbors
    )
