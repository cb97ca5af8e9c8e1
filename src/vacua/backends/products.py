"""Gram matrices, and products with them that never store one, on the current backend.

`a` and `b` are two sets of points under the same kernel. `order` replaces each profile by its
derivative of that order. Where that derivative diverges at r = 0, coincident pairs count as 0.
"""

import numpy as np

from vacua.backends.arrays import DeviceArray, convert_like, is_on_host, to_host
from vacua.backends.cpu import pair_loops
from vacua.backends.devices import get_backend
from vacua.backends.linalg import solve_triangular
from vacua.backends.packing import FORM, QUANTIZATION_LEVELS
from vacua.backends.points import Points
from vacua.backends.protocol import WeightRows


def compute_gram(a: Points, b: Points | None = None, order: int = 0) -> np.ndarray:
    """Return the (len(a), len(b)) matrix k(a_i, b_j) on the host. `b` defaults to `a`."""
    return to_host(get_backend().compute_gram(a, a if b is None else b, order, upper_only=False))


def compute_distances(a: Points, b: Points) -> np.ndarray:
    """Return the first term's r for each pair (a_i, b_j), computed on one thread of the host."""
    distances = np.empty((len(a), len(b)), a.dtype)
    pair_loops.fill_distances(a.rows, b.tiles, b.layout[0], distances)
    return distances


def compute_lower_gram(points: Points, ridge: DeviceArray) -> DeviceArray:
    """Return K + diag(`ridge`) for `points`, on the backend's device and in Fortran order.

    On the host only the lower triangle is computed, with zeros above it.
    """
    matrix = get_backend().compute_gram(points, points, order=0, upper_only=True)
    matrix.reshape(-1)[:: len(points) + 1] += convert_like(ridge, matrix)
    return matrix.T


def compute_whitened_gram(a: Points, b: Points, factor: DeviceArray) -> DeviceArray:
    """Return the rows L⁻¹ k(b, a_i), where `factor` is the Cholesky factor L of a matrix on `b`."""
    gram = get_backend().compute_gram(a, b, order=0, upper_only=False)
    if not is_on_host(gram):
        factor = convert_like(factor, gram)
    return solve_triangular(factor, gram)


def multiply_gram(a: Points, b: Points, vectors: np.ndarray, order: int = 0) -> np.ndarray:
    """Return Σ_j k(a_i, b_j) vectors[j] in float64, for real `vectors` of shape (len(b), k)."""
    return get_backend().multiply_gram(a, b, vectors, order)


def compute_normal_product(
    a: Points, b: Points, vectors: np.ndarray, weights: np.ndarray, targets: np.ndarray | None
) -> np.ndarray:
    """Return Kᵀ diag(weights) (K vectors − targets), (len(b), k), with K = k(a_i, b_j).

    Args:
        a: The rows of K.
        b: The columns of K.
        vectors: (len(b), k).
        weights: (len(a),).
        targets: (len(a), k), or None for zeros.
    """
    return get_backend().compute_normal_product(a, b, vectors, weights, targets)


def estimate_quantization_error(points: Points) -> float:
    """Return about the spectral norm of the error of a quantized `GramOperator` on `points`.

    It is ∞ if the kernel may be negative, which unsigned integers cannot represent.
    """
    kernel = points.get_packed_kernel()
    has_table = (kernel.layout[:, FORM] >= 0).any()
    if has_table or (kernel.coefficients < 0).any():
        return np.inf
    return points.variance / QUANTIZATION_LEVELS * (len(points) / 3) ** 0.5


class GramOperator:
    """The Gram matrix K of `points` as a linear operator, on the backend at its construction.

    Args:
        points: n points.
        cache_bytes: The memory in which the CPU backend keeps kernel values between products. It
            evaluates only one triangle of K.
        quantized: Whether the CPU backend rounds all values to 16 bits, so that more fit there.
    """

    def __init__(self, points: Points, cache_bytes: float = 0, quantized: bool = False) -> None:
        self.points = points
        self._gram = get_backend().make_symmetric_gram(points, cache_bytes, quantized)

    def find_preceding_neighbors(self, count: int) -> np.ndarray:
        """Return each point's `count` nearest neighbors among the points before it, (n, count).

        Missing neighbors are −1. The search also fills the cache.
        """
        return self._gram.find_preceding_neighbors(count)

    def __matmul__(self, vectors: np.ndarray) -> np.ndarray:
        """Return K times `vectors`, (n, k), in float64."""
        return self._gram.multiply_vectors(vectors)


def make_outer_weights(left: np.ndarray, right: np.ndarray) -> WeightRows:
    """Return W = `left` · `right`ᵀ for `compute_feature_gradients`, as rows on demand."""
    return get_backend().make_outer_weights(left, right)


def compute_feature_gradients(
    a: Points,
    b: Points,
    weights: WeightRows,
    coordinates: tuple[Points, Points] | None = None,
    order: int = 1,
) -> list[DeviceArray]:
    """Return Σ_j W_ij η𝒦′_ij (z_i − z_j) for each term, as (len(a), feature count).

    At power 1 the difference is replaced by its sign. So the term's power times the result is the
    gradient of Σ_j W_ij k(a_i, b_j) with respect to the features of a_i.

    Args:
        a: The points i.
        b: The points j.
        weights: `weights(rows)` returns that slice of the rows of W, (len(a), len(b)).
        coordinates: The z of `a` and of `b`, if they are not the points' own features.
        order: The order of the derivative 𝒦′.
    """
    coordinates = coordinates or (a, b)
    gradients = get_backend().compute_feature_gradients(a, b, weights, coordinates, order)
    return [gradients[:, columns] for columns in coordinates[0].term_slices]
